#pragma once

#include <cstdint>
#include <string_view>

namespace slipstream::saved {

// As zlib's.
std::uint32_t crc32_of(std::string_view bytes);

}  // namespace slipstream::saved
