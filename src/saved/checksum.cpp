#include "saved/checksum.h"

// PyTorch's header has the definitions too, so no other file may include it.
#include <caffe2/serialize/crc_alt.h>

#include <algorithm>

namespace slipstream::saved {

std::uint32_t crc32_of(std::string_view bytes) {
  // It reads whole words, so the bytes before the first one go apart.
  const char* start = bytes.data();  // NOLINT(bugprone-suspicious-stringview-data-usage)
  const std::size_t head = std::min(-reinterpret_cast<std::uintptr_t>(start) % 4, bytes.size());
  return crc32_fast(start + head, bytes.size() - head, crc32_1byte(start, head));
}

}  // namespace slipstream::saved
