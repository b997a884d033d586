#include "record/tape/trimmer.h"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <utility>

#if defined(__GLIBC__)
#include <malloc.h>
#endif

namespace slipstream::record {
namespace {

constexpr std::size_t kLargeBlock = std::size_t{16} << 10;
// The holes may come to this, or to a share of the most that has been alive at once.
constexpr std::size_t kFreeBytes = std::size_t{1} << 20;
constexpr std::size_t kShare = 8;
// A recording that keeps coming back for those pages is allowed more.
constexpr std::size_t kFreeBytesPerTrim = std::size_t{256} << 10;

// Of the process, without the pages of files. Zero where that cannot be read.
std::int64_t resident_bytes() {
  std::int64_t mapped = 0;
  std::int64_t resident = 0;
  std::int64_t of_files = 0;
  std::ifstream("/proc/self/statm") >> mapped >> resident >> of_files;
  return (resident - of_files) * sysconf(_SC_PAGESIZE);
}

}  // namespace

void Trimmer::note(const c10::Storage& storage) {
  if (storage.nbytes() < kLargeBlock || storage.device_type() != c10::kCPU) return;
  if (!floor_) floor_ = resident_bytes();
  live_.push_back({storage.getWeakStorageImpl(), storage.nbytes()});
  made_ += storage.nbytes();
}

void Trimmer::trim() {
  const std::size_t allowed = std::max(kFreeBytes, peak_ / kShare) + (trims_ * kFreeBytesPerTrim);
  if (made_ < allowed / 2) return;
  made_ = 0;
  std::size_t alive = 0;
  std::erase_if(live_, [&](const Block& block) {
    const bool is_dead = block.storage.expired();
    (is_dead ? dead_ : alive) += block.bytes;
    return is_dead;
  });
  peak_ = std::max(peak_, alive);
  if (dead_ < allowed) return;
  dead_ = 0;
  // Pages that are handed back must be faulted in again, so holes that were reused are left alone.
  if (std::cmp_less_equal(resident_bytes() - floor_.value_or(0), peak_ + allowed)) return;
#if defined(__GLIBC__)
  malloc_trim(0);
#endif
  ++trims_;
  floor_ = resident_bytes() - static_cast<std::int64_t>(alive);
}

}  // namespace slipstream::record
