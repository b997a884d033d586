#include "kernels/x86/generated.h"

#include <pthread.h>
#include <sys/mman.h>

#include <cstring>
#include <mutex>
#include <string>
#include <unordered_map>

namespace slipstream::kernels::x86 {
namespace {

std::mutex sharing;
[[maybe_unused]] const int watching_forks =
    pthread_atfork([] { sharing.lock(); }, [] { sharing.unlock(); }, [] { sharing.unlock(); });

// All that `generate` reads.
std::string key_of(const Code& code, Streams streams) {
  const std::int64_t facts[] = {
      static_cast<int>(code.domain), code.streams,     code.first_temporary(),
      code.in_place ? 1 : 0,         streams.repeated, streams.displaced};
  return std::string(reinterpret_cast<const char*>(facts), sizeof facts)
      .append(reinterpret_cast<const char*>(code.instructions.data()),
              code.instructions.size() * sizeof(Instruction));
}

// The pages are never writable and executable at once.
std::shared_ptr<void> executable(const std::vector<std::uint8_t>& bytes) {
  const std::size_t size = bytes.size();
  void* start = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) return nullptr;
  std::shared_ptr<void> pages(start, [size](void* mapped) { munmap(mapped, size); });
  std::memcpy(start, bytes.data(), size);
  return mprotect(start, size, PROT_READ | PROT_EXEC) == 0 ? pages : nullptr;
}

}  // namespace

Generated::Generated(const Code& code, Streams streams) {
  // A thread may still be planning when the process exits, so this is never destroyed.
  static auto& known = *new std::unordered_map<std::string, std::weak_ptr<void>>();
  static std::size_t after_sweep = 0;

  std::string key = key_of(code, streams);
  const std::scoped_lock lock(sharing);
  if (const auto found = known.find(key); found != known.end()) pages_ = found->second.lock();
  if (pages_ != nullptr) return;
  pages_ = executable(generate(code, streams));
  if (known.size() > 2 * after_sweep) {
    std::erase_if(known, [](const auto& entry) { return entry.second.expired(); });
    after_sweep = known.size();
  }
  known[std::move(key)] = pages_;
}

}  // namespace slipstream::kernels::x86
