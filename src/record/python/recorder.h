// One recording. It keeps a model of the call in step with the interpreter, which does the real
// work: the model runs each instruction just before the interpreter does, and on any difference
// between the two the recording is dropped while the call goes on.
#pragma once

#include <coroutine>
#include <set>
#include <unordered_map>

#include "cpython/observer.h"
#include "record/python/frame.h"
#include "record/python/heap.h"
#include "record/python/outliner.h"
#include "record/record.h"

namespace slipstream::record {

class ScriptWriter;

class Recorder final : public Heap, private cpython::Observer {
 public:
  static constexpr std::size_t kMaxOperators = 200'000;
  static constexpr std::size_t kMaxFrames = 400;

  Recorder(const guards::Call& call, Options options);
  ~Recorder();

  Watched watch();

  // ---- Keeping in step.

  struct NextEvent {
    Recorder& recorder;

    [[nodiscard]] bool await_ready() const noexcept { return recorder.event_ != nullptr; }
    void await_suspend(std::coroutine_handle<> waiter) const noexcept { recorder.waiter_ = waiter; }
    // It stays pending until `consume`. Its code is null once the whole call has ended.
    [[nodiscard]] const cpython::Event* await_resume() const noexcept { return recorder.event_; }
  };
  NextEvent next_event() { return {*this}; }
  void consume() {
    event_ = nullptr;
    ++events_;
  }

  // Consumes the pending event. True if it is that of the frame's current instruction. If not, it
  // was one to ignore, or the recording is now refused.
  bool arrive(Frame& frame);
  // The unfinished generator that the interpreter is closing, if the pending event belongs to one.
  Value* closing_generator();
  // The real result of the current instruction, which the pending event must follow. None for a
  // store. Null, with the recording refused, if the instruction did not end in the usual way.
  PyObject* real_result();
  // Consumes it, and leaves out the rest of its frame.
  void skip_frame() {
    look_away(*event_);
    consume();
  }
  // Refuses, because the pending event is not what the model expected.
  Value* diverged();

  // ---- The state of the program.

  const cpython::Bytecode& decode(PyCodeObject* code);
  [[nodiscard]] Frame* frame() const { return frames_.empty() ? nullptr : frames_.back(); }
  // The one that lies so far outward from the innermost, or null.
  [[nodiscard]] const Frame* frame_at(std::size_t depth) const {
    return depth < frames_.size() ? frames_[frames_.size() - 1 - depth] : nullptr;
  }
  void enter(Frame& frame);
  void leave();

  // All that the frames hold, and the current instruction with them.
  [[nodiscard]] Values roots(const Tail& tail = {}, Value* result = nullptr) const;
  // Whether the frames could be rebuilt, after a barrier at the current instruction.
  [[nodiscard]] bool can_resume(const Tail& tail);

  // Whether the program has state of `torch.func`'s, which no replay has.
  [[nodiscard]] bool is_transforming();

  // Unfinished generators, by their real frames.
  std::unordered_map<cpython::FrameId, Value*> suspended;
  bool calls_checkpoint = false;  // the next real call does
  bool differentiates = false;    // it has begun a backward pass
  bool in_backward = false;       // one is being recorded
  Value* handled = nullptr;       // the exception whose handler is running
  bool grad_enabled;
  // For each ContextVar, the tokens that are not yet reset, oldest first.
  std::unordered_map<Value*, Values> context_tokens;
  int shields = 0;  // open DisableTorchFunctionSubclass blocks, which a replay does not enter
  bool autocasts = false;                  // it has switched autocast on
  bool transforms = false;                 // it has begun one of `torch.func`'s
  std::vector<PyObject*> open_transforms;  // the functions that began them, outermost first
  // The forwards of `autograd.Function`s and the handlers of subclasses that are being recorded.
  int open_functions = 0;
  Values task_settings;  // what each open task will restore
  Outliner outliner{*this};

  // ---- Tensor work.

  // The current instruction, in the frame that lies so far outward from the innermost one.
  ir::SiteId site(std::size_t outward = 0);
  // Accounts for operators that the current instruction ran, and whose result is `result`.
  void absorb(const Work& work, const Tail& tail, Value* result);

  // The last barrier is a backward pass, and the engine has made the stores since.
  void credit_stores_to_engine();

  // The program takes a number out of a tensor.
  void note_data_read();

  // ---- Cuts (junctions.cpp).

  // A variable of the frame, or null.
  Value* local(Frame& frame, int index);
  // Whether the current instruction, which calls this function, could be a real call of it.
  [[nodiscard]] bool can_stand_alone(Value* function, PyCodeObject* code);
  // If so, and if the function has traces of its own, this refuses, for that real call.
  bool sets_apart(PyCodeObject* code);
  // The cut that would make a real call of the frame that is about to begin, if there is one.
  [[nodiscard]] trace::Cut cut_for_call(const PyCodeObject* code);
  // The frame has arrived at an instruction. True if the recording ends there.
  bool ends_before(Frame& frame);
  // A loop of the frame goes round, to the instruction `target`.
  void note_turn(Frame& frame, int target);
  // Where a check of the length of a list that an operator gave belongs.
  ir::SiteId site_of_length() { return site_for(Purpose::PinLength); }

  // ---- Real calls (real_calls.cpp).

  // Says that the current instruction is this call. It must come before the instruction's model.
  void offer(Value* callee, const Args& arguments);
  // Whether the call could still stand in for the model, and whether the model has left it to.
  [[nodiscard]] bool has_offer();
  [[nodiscard]] bool can_call_for_real();
  Coroutine call_for_real();
  [[nodiscard]] bool inlines_functions() const { return options_.inlines_functions; }
  [[nodiscard]] bool records_backward() const { return options_.records_backward; }
  [[nodiscard]] bool may_call_python() const { return !options_.fullgraph; }
  // Leaves out whatever runs until one of the recorded frames goes on.
  // With `listens`, the tape goes on.
  Coroutine look_away_until_return(bool listens = false);

 private:
  void on_instruction(const cpython::Event& event) override;
  void on_fork() override;
  Place place() override;
  void deliver(const cpython::Event& event);
  // If so, it is left out, with all that it calls.
  bool is_rule_of_transform(const cpython::Event& event);
  bool is_hook_of_checkpoint(const cpython::Event& event);
  Value* checkpointer();
  bool is_device_handler(const cpython::Event& event);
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
  Coroutine run_call();
  Args load_arguments();
  void name_arguments(const Frame& frame);
  bool agrees(Value* value, PyObject* real, bool look_inside);
  bool entries_agree(const Value* dict, PyObject* real);
  void complete(ScriptWriter& writer);
  [[nodiscard]] trace::Costs costs();

  // ---- Cuts (junctions.cpp).

  std::shared_ptr<Frame> load_frame();
  ir::SiteId site_for(Purpose purpose) override;
  // Of the guards that follow the current instruction.
  ir::SiteId sequel_site();
  // `unit` is where the innermost frame would be cut by a junction.
  [[nodiscard]] trace::Cut cut_here(int unit, bool by_real_call) const;
  [[nodiscard]] bool is_barred(const trace::Cut& cut) const;
  void mark_repeats();
  void refuse_for_cut(std::string culprit);
  // The loop that has this instruction is not to be unrolled. False if it must be.
  bool roll(Frame& frame, int unit);
  [[nodiscard]] bool can_pause();
  // Whether the recording ends before the instruction after the current one.
  [[nodiscard]] bool ends_next();
  Values slots_for_pause(const Frame& frame);
  void pause(Frame& frame);

  // ---- Barriers (barriers.cpp).

  // Writes its scripts. If it begins an epoch, gives the objects that it may change.
  std::optional<Values> prepare(trace::Barrier& barrier, ScriptWriter& commit, const Tail& tail,
                                Value* result, bool begins_epoch);
  void close(trace::Barrier barrier, const std::optional<Values>& exposed);
  Value* push_unpacked(std::int32_t held);
  // The frame ends, and the next recording may do better to make a real call of it.
  void consider_leaving(const Frame& frame);
  // Refuses if the trace would only get in the way of its real calls.
  void weigh_real_calls();

  struct Unwatched {
    bool ran_python = false;
    bool ran_operators = false;
  };

  const guards::Call& call_;
  const Options options_;
  Values arguments_;
  std::optional<Coroutine> root_;
  std::coroutine_handle<> waiter_;
  const cpython::Event* event_ = nullptr;
  PyObject* call_result_ = nullptr;
  std::vector<Frame*> frames_;
  std::size_t frames_begun_ = 0;
  std::unordered_map<PyCodeObject*, cpython::Bytecode> decoded_;
  std::unordered_set<PyCodeObject*> entered_;
  const bool began_in_collector_;
  std::optional<Fingerprint> before_interruption_;
  std::size_t steps_compared_ = 0;
  bool just_interrupted_ = false;
  std::optional<Place> finalised_at_;  // where the call first set off a finaliser
  Values large_containers_;            // in the last barrier's frames
  std::int64_t events_ = 0;
  std::size_t data_reads_ = 0;
  std::optional<Unwatched> unwatched_;
  Unwatched last_unwatched_;
  std::optional<Refusal> first_real_call_;  // the first that hides tensor work, if any does
  bool hides_work_ = false;
  bool has_cut_ = false;  // a real call stands for one
  std::int64_t real_call_cost_ = 0;
  Value* checkpointer_ = nullptr;
  bool complete_ = false;
  Values first_slots_;                                // of the frame that it began in the middle of
  std::set<std::pair<PyCodeObject*, int>> repeated_;  // instructions
  trace::Cut remedy_;                                 // for the refusal
  std::map<std::size_t, trace::Cut> idle_calls_;      // by the number of epochs before each
  trace::Cut tried_;     // the last one that the recording set out to make
  cpython::Ref paused_;  // what it gives, once it has stopped at a junction
};

}  // namespace slipstream::record
