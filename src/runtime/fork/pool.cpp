#include "runtime/fork/pool.h"

#include <ATen/PTThreadPool.h>
#include <ATen/Parallel.h>
#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <exception>
#include <memory>
#include <mutex>
#include <thread>
#include <utility>

namespace slipstream::runtime::pool {
namespace {

// Offers pile up only while other code holds every thread of the pool.
constexpr int kMaxQueued = 1024;
constexpr std::chrono::seconds kLongestExit{10};

std::atomic<int> leases = 0;
std::atomic<int> queued = 0;
std::atomic<bool> closing = false;
std::atomic<bool> started = false;

// A forked child has none of its parent's threads, and the parent's pool may be locked for ever. So
// the child makes a pool of its own, and never destroys it.

bool inherits_pool = false;
struct Child {
  std::once_flag once;
  std::unique_ptr<at::PTThreadPool> pool;
};
Child* child = nullptr;

void after_fork() {
  inherits_pool |= started && child == nullptr;
  child = new Child;
  leases = queued = 0;
}

[[maybe_unused]] const int watching_forks = pthread_atfork(nullptr, nullptr, after_fork);

at::PTThreadPool& own_pool() {
  std::call_once(child->once, [] {
    // Each new thread does this too. The first time after a fork, two at once would abort.
    std::thread(at::init_num_threads).join();
    child->pool = std::make_unique<at::PTThreadPool>(static_cast<int>(size()));
  });
  return *child->pool;
}

// It is registered after the pool was made, so it runs before the pool or any operator is
// destroyed. A daemon thread may still be in a call.
void before_exit(int status, void* /*unused*/) {
  closing = true;
  const auto deadline = std::chrono::steady_clock::now() + kLongestExit;
  while (leases != 0 && std::chrono::steady_clock::now() < deadline) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  if (!inherits_pool) return;
  // The destructor of the parent's pool would wait for threads that this process does not have.
  std::fflush(nullptr);
  _exit(status);
}

}  // namespace

Lease::Lease() { ++leases; }

Lease::~Lease() { --leases; }

bool is_closing() { return closing; }

std::size_t size() { return at::get_num_interop_threads(); }

void offer(std::function<void()> work) {
  if (closing || queued >= kMaxQueued) return;
  ++queued;
  try {
    auto counted = [work = std::move(work)] {
      --queued;
      work();
    };
    if (child != nullptr) {
      own_pool().run(std::move(counted));
    } else {
      at::launch(std::move(counted));
    }
  } catch (const std::exception&) {  // the system has no thread to give
    --queued;
  }
  if (!started && !started.exchange(true)) on_exit(before_exit, nullptr);
}

}  // namespace slipstream::runtime::pool
