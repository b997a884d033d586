// One run of a stretch's tasks. The caller runs the first task, and the pool the others. A task
// that must wait gives up its thread, and is ready again once the task that it waits for has
// ended.
//
// Only the caller ever blocks, and first it takes ready tasks itself. So a run ends even if the
// pool is busy, or if the caller is the pool's only thread.
#include <c10/util/Exception.h>
#include <c10/util/SmallVector.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <exception>
#include <mutex>
#include <thread>
#include <utility>

#include "runtime/fork/pool.h"
#include "runtime/fork/tasks.h"
#include "runtime/fork/thread_locals.h"

namespace slipstream::runtime {
namespace {

using Op = Instruction::Op;
using Lock = std::unique_lock<std::mutex>;

constexpr std::int32_t kNone = -1;
constexpr std::int32_t kCaller = 0;

// In a profile, a task that the caller ran would seem to be a part of whatever the caller waits in.
// So a profiled caller takes a task only after the pool has done nothing for this long.
constexpr std::chrono::milliseconds kPatience{500};
constexpr std::chrono::milliseconds kLookForSignals{10};

struct PendingWarning {
  std::int32_t piece;
  ir::SiteId site;
  c10::Warning warning;
};

// The caller's host serves one thread, so each piece gets its own.
class PieceHost final : public Host, public c10::WarningHandler {
 public:
  // On the caller's thread it attends to signals. Elsewhere it stops once `stop` is set.
  PieceHost(std::int32_t piece, Host* caller, const int* stop) : piece_(piece), caller_(caller) {
    alarm = caller != nullptr ? caller->alarm : stop;
  }

  void process(const c10::Warning& warning) override {
    warnings.push_back({piece_, site, warning});
  }
  void release_interpreter() override {}
  bool attend() override {
    interrupted = caller_ == nullptr || !caller_->attend();
    return !interrupted;
  }

  std::vector<PendingWarning> warnings;

 private:
  std::int32_t piece_;
  Host* caller_;
};

// The pool may hold it after the run has ended, and then finds nothing ready.
class Scheduler : public std::enable_shared_from_this<Scheduler> {
 public:
  Scheduler(const Tasks& code, Host& host, at::Tensor* registers)
      : code_(code),
        host_(host),
        registers_(registers),
        readers_(code.readers.size()),
        tasks_(code.tasks.size()),
        unfinished_(code.tasks.size() - 1) {
    std::ranges::copy(code.readers, readers_.begin());
  }

  bool run() {
    advance(kCaller);
    help_until([&] { return unfinished_ == 0; });
    host_.exceptions += exceptions_;
    if (failed_) return false;
    std::ranges::stable_sort(warnings_, {}, &PendingWarning::piece);
    for (const PendingWarning& pending : warnings_) {
      host_.site = pending.site;
      c10::warn(pending.warning);
    }
    return true;
  }

 private:
  struct Task {
    std::size_t next = 0;  // an instruction
    SavedLocals locals;    // while it is not running
    bool ended = false;
    std::int32_t first_waiter = kNone;
    std::int32_t next_waiter = kNone;  // for the same task
  };

  // Runs the task to its end, or until it is suspended. Another thread may then have it.
  bool advance(std::int32_t index) {
    Task& task = tasks_[index];
    const std::vector<Instruction>& instructions = code_.tasks[index].instructions;
    while (task.next < instructions.size()) {
      const auto [op, operand] = instructions[task.next++];
      switch (op) {
        case Op::Run: run_piece(operand); break;
        case Op::Fork: fork(operand); break;
        case Op::Wait:
          if (!wait(index, operand)) return false;
          break;
        case Op::Begin:
          if (host_.profiled && !failed_) host_.events[operand] = Event((*code_.spans)[operand]);
          break;
        case Op::End:
          if (host_.profiled) host_.events[operand] = {};
          break;
      }
    }
    return true;
  }

  // True the first time.
  bool fail() {
    std::atomic_ref<int>{stop_}.store(1);
    return !failed_.exchange(true);
  }

  // After a failure tasks go on, but skip their pieces, so that every wait still ends.
  void run_piece(std::int32_t index) {
    if (pool::is_closing()) failed_ = true;
    if (failed_) return;
    const Piece& piece = code_.pieces[index];
    c10::SmallVector<const at::Tensor*, 32> inputs;
    for (const std::int32_t input : piece.inputs) inputs.push_back(&registers_[input]);
    PieceHost host(index, std::this_thread::get_id() == caller_ ? &host_ : nullptr, &stop_);
    host.profiled = host_.profiled;
    host.numbers = host_.numbers;
    bool as_recorded = false;
    try {
      const c10::WarningUtils::WarningHandlerGuard collect(&host);
      as_recorded = piece.program->run(inputs.data(), registers_ + piece.first_output, host);
    } catch (const std::exception&) {
      ++exceptions_;
    }
    if (!as_recorded && fail()) host_.site = host.site;
    for (const std::int32_t input : piece.inputs) {
      if (--readers_[input] == 0) registers_[input].reset();
    }
    if (host.warnings.empty()) return;
    const Lock lock(mutex_);
    warnings_.insert(warnings_.end(), host.warnings.begin(), host.warnings.end());
  }

  void fork(std::int32_t index) {
    tasks_[index].locals = save_locals();
    Lock lock(mutex_);
    ready_.push_back(index);
    call_for_threads(lock, 0);
  }

  // False if the task is now suspended.
  bool wait(std::int32_t index, std::int32_t awaited) {
    if (index == kCaller) {
      help_until([&] { return tasks_[awaited].ended; });
      return true;
    }
    const Lock lock(mutex_);
    if (tasks_[awaited].ended) return true;
    tasks_[index].locals = save_locals();
    tasks_[index].next_waiter = std::exchange(tasks_[awaited].first_waiter, index);
    return false;
  }

  // Some tasks have become ready, and this thread is about to take `taken` of them.
  void call_for_threads(Lock& lock, std::size_t taken) {
    changed_.notify_one();
    while (offered_ + taken < ready_.size() && offered_ + serving_ < pool_size_) {
      ++offered_;
      lock.unlock();
      pool::offer([self = shared_from_this()] { self->serve(); });
      lock.lock();
    }
  }

  // Runs the first ready task, with that task's thread-local state.
  void take_task(Lock& lock, void (*install)(const ThreadLocals&), std::size_t takes_next) {
    const std::int32_t index = ready_.front();
    ready_.pop_front();
    lock.unlock();
    const SavedLocals own = save_locals();
    install(*std::exchange(tasks_[index].locals, nullptr));
    const bool ended = advance(index);
    restore(*own);
    lock.lock();
    if (!ended) return;
    tasks_[index].ended = true;
    for (auto next = tasks_[index].first_waiter; next != kNone; next = tasks_[next].next_waiter) {
      ready_.push_front(next);
    }
    call_for_threads(lock, takes_next);
    // Last, as the lock was open meanwhile, and the caller's lease must cover each offer.
    if (--unfinished_ == 0) changed_.notify_one();
  }

  // On a thread of the pool.
  void serve() noexcept {
    Lock lock(mutex_);
    --offered_;
    ++serving_;
    while (!ready_.empty()) take_task(lock, borrow, 1);
    --serving_;
  }

  // On the caller's thread.
  template <class Done>
  void help_until(Done done) {
    Lock lock(mutex_);
    while (!done()) {
      if (ready_.empty()) {
        if (changed_.wait_for(lock, kLookForSignals) != std::cv_status::timeout) continue;
        lock.unlock();
        if (!host_.goes_on()) fail();
        lock.lock();
      } else if (!is_patient_) {
        take_task(lock, restore, 0);
      } else if (changed_.wait_for(lock, kPatience) == std::cv_status::timeout) {
        is_patient_ = serving_ != 0;
      }
    }
  }

  // These three are valid while any task is unfinished.
  const Tasks& code_;
  Host& host_;
  at::Tensor* registers_;

  std::vector<std::atomic<std::int32_t>> readers_;  // for each register, those still to come
  std::atomic<bool> failed_ = false;
  int stop_ = 0;  // the same, for the pieces that are running
  const std::thread::id caller_ = std::this_thread::get_id();
  std::atomic<int> exceptions_ = 0;
  const std::size_t pool_size_ = pool::size();

  std::mutex mutex_;  // for the rest, but a running task has its own `next` and `locals` to itself
  std::condition_variable changed_;
  std::vector<Task> tasks_;
  std::deque<std::int32_t> ready_;
  std::size_t unfinished_;   // apart from the caller's
  std::size_t offered_ = 0;  // to the pool, and not yet begun
  std::size_t serving_ = 0;
  bool is_patient_ = host_.profiled;
  std::vector<PendingWarning> warnings_;
};

}  // namespace

bool run_tasks(const Tasks& tasks, const at::Tensor* const* inputs, at::Tensor* outputs,
               Host& host) {
  // PyTorch takes the GIL when a tensor or a storage that has a Python object gains its second
  // owner, or loses it. With these references, no task does either.
  std::vector<at::Tensor> registers(tasks.readers.size());
  std::vector<c10::Storage> storages(tasks.inputs);
  for (std::size_t i = 0; i < tasks.inputs; ++i) {
    registers[i] = *inputs[i];
    storages[i] = inputs[i]->storage();
  }
  if (!tasks.pieces.empty()) host.release_interpreter();
  bool as_recorded = false;
  {
    const pool::Lease lease;
    as_recorded =
        !pool::is_closing() && std::make_shared<Scheduler>(tasks, host, registers.data())->run();
  }
  host.regain_interpreter();
  for (const std::int32_t output : tasks.outputs) *outputs++ = std::move(registers[output]);
  return as_recorded;
}

}  // namespace slipstream::runtime
