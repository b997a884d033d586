#include "kernels/parallel.h"

#include <mutex>
#include <set>
#include <thread>
#include <vector>

#include "testing.h"

namespace slipstream::kernels {
namespace {

// Checks that each index is visited once, and returns how many threads took part.
int threads_used(std::int64_t count, std::int64_t grain) {
  std::mutex mutex;
  std::set<std::thread::id> threads;
  std::vector<int> visits(count);
  parallel_for(count, grain, [&](std::int64_t begin, std::int64_t end) {
    const std::scoped_lock lock(mutex);
    threads.insert(std::this_thread::get_id());
    for (std::int64_t i = begin; i < end; ++i) ++visits[i];
  });
  EXPECT(visits == std::vector<int>(count, 1));
  return static_cast<int>(threads.size());
}

TEST(parallel_for_honours_set_num_threads) {
  for (const int count : {1, 3, 2}) {
    const testing::Threads threads(count);
    EXPECT_EQ(thread_count(), count);
    EXPECT_EQ(threads_used(100, 1), count);
  }
}

TEST(parallel_for_keeps_small_work_on_few_threads) {
  const testing::Threads threads(3);
  EXPECT_EQ(threads_used(0, 10), 0);
  EXPECT_EQ(threads_used(10, 10), 1);
  EXPECT_EQ(threads_used(20, 10), 2);
}

TEST(parallel_for_does_not_nest) {
  const testing::Threads threads(2);
  std::vector<int> inner_counts(2);
  parallel_for(2, 1, [&](std::int64_t i, std::int64_t) { inner_counts[i] = thread_count(); });
  EXPECT(inner_counts == std::vector{1, 1});
}

}  // namespace
}  // namespace slipstream::kernels
