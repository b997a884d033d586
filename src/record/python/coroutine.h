// The recorder's models are coroutines, because the Python code that a model calls runs in the
// interpreter, which reports it one instruction at a time. A model that must wait for the
// interpreter is suspended, with its callers, and the next event resumes it.
//
// A task gives a Value, or fails with null: the program raised, or the recording was refused.
// `co_await` passes a failure on to the caller, as a C++ exception would; `attempt` receives it.
#pragma once

#include <coroutine>
#include <exception>
#include <utility>

namespace slipstream::record {

struct Value;

// How the outcome of a task reaches the instruction that started it. A frame can be resumed only
// if nothing else stands between the two.
struct Tail {
  bool direct = false;
  Value* substitute = nullptr;  // the instance after `__init__`, or for a generator, its sum so far
};

class [[nodiscard]] Coroutine {
 public:
  struct promise_type;
  using Handle = std::coroutine_handle<promise_type>;

  struct promise_type {
    Value* result = nullptr;
    Handle caller;
    Tail tail;
    bool caller_takes_failure = false;

    Coroutine get_return_object() { return Coroutine(Handle::from_promise(*this)); }
    static std::suspend_always initial_suspend() noexcept { return {}; }
    static auto final_suspend() noexcept {
      struct Leave : std::suspend_always {
        static void await_suspend(Handle done) noexcept { leave(done); }
      };
      return Leave{};
    }
    void return_value(Value* value) { result = value; }
    static void unhandled_exception() { throw; }
  };

  // A model that had no need to wait. This lets a plain function return a Coroutine.
  Coroutine(Value* ready) : ready_(ready) {}  // NOLINT(google-explicit-constructor)
  Coroutine(Coroutine&& other) noexcept
      : handle_(std::exchange(other.handle_, nullptr)), ready_(other.ready_), link_(other.link_) {}
  Coroutine& operator=(Coroutine&&) = delete;
  ~Coroutine() {
    if (handle_) handle_.destroy();
  }

  // Gives null on failure, instead of failing the caller.
  friend Coroutine attempt(Coroutine task) {
    task.link_.takes_failure = true;
    return task;
  }
  // Declares that the caller returns this outcome as its own, success or failure.
  friend Coroutine tail(Coroutine task, Value* substitute = nullptr) {
    task.link_.tail = {true, substitute};
    return task;
  }
  // Declares that this outcome is that of the current instruction.
  friend Coroutine as_instruction(Coroutine task) {
    task.link_.starts_instruction = true;
    return task;
  }

  // For the outermost task.
  [[nodiscard]] Handle handle() const { return handle_; }

  // Resumes a task, and each that takes over from it, until one waits or the outermost ends.
  // Handing over by symmetric transfer would need tail calls, which a debug or sanitised build
  // lacks.
  static void run(std::coroutine_handle<> task) {
    for (; task; task = std::exchange(successor, nullptr)) task.resume();
  }

  [[nodiscard]] bool await_ready() const noexcept {
    return !handle_ && (ready_ != nullptr || link_.takes_failure);
  }
  void await_suspend(Handle caller) noexcept {
    if (!handle_) return leave(caller);
    promise_type& promise = handle_.promise();
    promise.caller = caller;
    promise.caller_takes_failure = link_.takes_failure;
    const Tail& outer = caller.promise().tail;
    if (link_.starts_instruction) {
      promise.tail = {.direct = true};
    } else if (link_.tail.direct && outer.direct) {
      promise.tail = {true, outer.substitute != nullptr ? outer.substitute : link_.tail.substitute};
    }
    successor = handle_;
  }
  [[nodiscard]] Value* await_resume() const noexcept {
    return handle_ ? handle_.promise().result : ready_;
  }

 private:
  struct Link {
    Tail tail;
    bool starts_instruction = false;
    bool takes_failure = false;
  };

  explicit Coroutine(Handle handle) : handle_(handle) {}

  // Chooses the coroutine to continue once `done` has ended. Those that a failure skips stay
  // suspended until the Coroutine that owns them is destroyed.
  static void leave(Handle done) noexcept {
    if (done.promise().result == nullptr) {
      while (done.promise().caller && !done.promise().caller_takes_failure) {
        done = done.promise().caller;
      }
    }
    successor = done.promise().caller;
  }

  // The GIL guards it: no Python code runs between a task's setting it and `run` taking it.
  static inline std::coroutine_handle<> successor;

  Handle handle_;
  Value* ready_ = nullptr;
  Link link_;
};

// `co_await OwnTail{}` tells a task its Tail.
struct OwnTail : std::suspend_always {
  Tail tail;

  bool await_suspend(Coroutine::Handle self) noexcept {
    tail = self.promise().tail;
    return false;
  }
  [[nodiscard]] Tail await_resume() const noexcept { return tail; }
};

}  // namespace slipstream::record
