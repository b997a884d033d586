#include "saved/checksum.h"

// PyTorch's header has the definitions too, so no other file may include it.
#include <caffe2/serialize/crc_alt.h>

namespace slipstream::saved {

std::uint32_t crc32_of(std::string_view bytes) {
  // NOLINTNEXTLINE(bugprone-suspicious-stringview-data-usage): it is given the size
  return crc32_fast(bytes.data(), bytes.size());
}

}  // namespace slipstream::saved
