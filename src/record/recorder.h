// One recording. It keeps a model of the call in step with the interpreter, which does the real
// work: the model runs each instruction just before the interpreter does, and on any difference
// between the two the recording is dropped while the call goes on.
#pragma once

#include <coroutine>
#include <unordered_map>

#include "cpython/observer.h"
#include "record/frame.h"
#include "record/heap.h"
#include "record/outliner.h"
#include "record/record.h"

namespace slipstream::record {

class Recorder final : public Heap, private cpython::Observer {
 public:
  static constexpr std::size_t kMaxOperators = 200'000;
  static constexpr std::size_t kMaxFrames = 400;

  explicit Recorder(const guards::Call& call);
  ~Recorder();

  Watched watch(bool planned, const guards::Program* doubted);

  // ---- Keeping in step.

  struct NextEvent {
    Recorder& recorder;

    [[nodiscard]] bool await_ready() const noexcept { return recorder.event_ != nullptr; }
    void await_suspend(std::coroutine_handle<> waiter) const noexcept { recorder.waiter_ = waiter; }
    // It stays pending until `consume`. Its code is null once the whole call has ended.
    [[nodiscard]] const cpython::Event* await_resume() const noexcept { return recorder.event_; }
  };
  NextEvent next_event() { return {*this}; }
  void consume() { event_ = nullptr; }

  // Consumes the pending event. True if it is that of the frame's current instruction. If not, it
  // was one to ignore, or the recording is now refused.
  bool arrive(Frame& frame);
  // The unfinished generator that the interpreter is closing, if the pending event belongs to one.
  Value* closing_generator();
  // The real result of the current instruction, which the pending event must follow. None for a
  // store. Null, with the recording refused, if the instruction did not end in the usual way.
  PyObject* real_result();
  // Refuses, because the pending event is not what the model expected.
  Value* diverged();

  // ---- The state of the program.

  const cpython::Bytecode& decode(PyCodeObject* code);
  [[nodiscard]] Frame* frame() const { return frames_.empty() ? nullptr : frames_.back(); }
  void enter(Frame& frame);
  void leave();

  // Unfinished generators, by their real frames.
  std::unordered_map<cpython::FrameId, Value*> suspended;
  Value* handled = nullptr;  // the exception whose handler is running
  bool grad_enabled;
  // For each ContextVar, the tokens that are not yet reset, oldest first.
  std::unordered_map<Value*, Values> context_tokens;
  int shields = 0;  // open DisableTorchFunctionSubclass blocks, which a replay does not enter
  Outliner outliner{*this};

  // ---- Tensor work.

  // The current instruction, in the frame that lies so far outward from the innermost one.
  ir::SiteId site(std::size_t outward = 0);
  // Accounts for operators that the current instruction ran, and whose result is `result`.
  void absorb(const Work& work, const Tail& tail, Value* result);

 private:
  void on_instruction(const cpython::Event& event) override;
  Place place() override;
  void deliver(const cpython::Event& event);
  // ---- Signal handlers and finalisers (interruptions.cpp).
  // True if the event begins one. It is then left out, with all that it calls.
  bool set_aside(const cpython::Event& event);
  bool closes_older_generator(const cpython::Event& event);
  // Refuses if those that have just run changed anything that the recording has read.
  void check_interruptions();
  // Refuses unless it is known that the call's finalisers change nothing that it reads after them.
  // `doubted`, if given, passed when the call began.
  void check_finalisers(const guards::Program* doubted);

  void advance();
  void abandon();
  Task run_call();
  Args load_arguments();
  void name_arguments(const Frame& frame);
  bool agrees(Value* value, PyObject* real, bool look_inside);
  void add_barrier(const Work& work, const Tail& tail, Value* result);

  const guards::Call& call_;
  std::optional<Task> root_;
  std::coroutine_handle<> waiter_;
  const cpython::Event* event_ = nullptr;
  PyObject* call_result_ = nullptr;
  std::vector<Frame*> frames_;
  std::unordered_map<PyCodeObject*, cpython::Bytecode> decoded_;
  std::unordered_set<PyCodeObject*> entered_;
  const bool began_in_collector_;
  std::optional<Fingerprint> before_interruption_;
  std::size_t steps_compared_ = 0;
  bool just_interrupted_ = false;
  std::optional<Place> finalised_at_;  // where the call first set off a finaliser
  bool read_data_ = false;
  bool complete_ = false;
};

}  // namespace slipstream::record
