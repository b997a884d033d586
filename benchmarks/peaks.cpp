// Prints what one core can do: float32 operations a second, and bytes read from memory a second.
#include <algorithm>
#include <array>
#include <chrono>
#include <cstddef>
#include <cstdio>
#include <vector>

namespace {

#if defined(__AVX512F__)
constexpr std::size_t kLanes = 16;
#elif defined(__AVX__)
constexpr std::size_t kLanes = 8;
#else
constexpr std::size_t kLanes = 4;
#endif
using Vector = float __attribute__((vector_size(kLanes * sizeof(float))));

// What the compiler cannot know, or leave out.
volatile float opaque = 0.5F;

template <std::size_t Count>
void keep(const std::array<Vector, Count>& vectors) {
  Vector sum = {};
  for (const Vector& vector : vectors) sum += vector;
  for (std::size_t lane = 0; lane < kLanes; ++lane) opaque = std::min(sum[lane], 0.5F);
}

double multiply_and_add() {
  constexpr std::size_t kChains = 14;  // enough to hide the latency, and few enough for registers
  constexpr std::size_t kSteps = 10'000'000;
  std::array<Vector, kChains> chains = {};
  for (Vector& chain : chains) chain += opaque;
  const Vector factor = Vector{} + opaque;
  for (std::size_t step = 0; step < kSteps; ++step) {
#pragma GCC unroll 16
    for (Vector& chain : chains) chain = chain * factor + factor;
  }
  keep(chains);
  return 2.0 * kLanes * kChains * kSteps;
}

double read(const std::vector<Vector>& memory) {
  constexpr std::size_t kStreams = 4;  // one alone leaves the prefetchers short of work
  const std::size_t length = memory.size() / kStreams;
  std::array<Vector, kStreams> sums = {};
  for (std::size_t at = 0; at < length; ++at) {
#pragma GCC unroll 4
    for (std::size_t stream = 0; stream < kStreams; ++stream)
      sums[stream] += memory[stream * length + at];
  }
  keep(sums);
  return static_cast<double>(memory.size() * sizeof(Vector));
}

double best_rate(const auto& work) {
  double best = 0;
  for (int round = 0; round < 20; ++round) {
    const auto start = std::chrono::steady_clock::now();
    const double amount = work();
    const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
    best = std::max(best, amount / taken.count());
  }
  return best;
}

}  // namespace

int main() {
  const std::vector<Vector> memory((std::size_t{500} * 1000 * 1000) / sizeof(Vector),
                                   Vector{} + opaque);
  std::printf("%g %g\n", best_rate(multiply_and_add), best_rate([&] { return read(memory); }));
}
