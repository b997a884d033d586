// What one compiled callable has learnt: its traces, and the calls that leave none.
#pragma once

#include <Python.h>
#include <c10/util/SmallVector.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "entry/account.h"
#include "entry/anchor.h"
#include "entry/journal.h"

namespace slipstream::entry {

struct Counts {
  std::uint64_t replays = 0;
  std::uint64_t recordings = 0;
  std::uint64_t fallbacks = 0;
  std::uint64_t side_exits = 0;
  std::uint64_t cpp_exceptions = 0;  // for the process, bridge::cpp_exceptions has them
};

struct Options {
  bool fullgraph = false;
  // The callable stays in CPython. The `forward` methods that it reaches, and their like, are
  // captured and counted.
  bool only_forwards = false;
  bool freezing = false;
  bool recomputes = false;      // if a call is hooked, that is by `checkpoint`, for its first run
  std::optional<bool> dynamic;  // by default, what has been seen to change is generalised
  cpython::Ref backend;         // what makes its FX graphs; null for our own kernels
  cpython::Ref reduce;          // given the target, it tells pickle how to make the callable
};

// The state of the whole process. The GIL guards it.
struct Process {
  Counts counts;
  bool yield_to_tracers = true;
  bool warm_up_is_over = false;
  std::size_t recompile_limit = 64;  // traces and lasting refusals of one anchor, together
  bool warned_of_tracer = false;
  PyObject* not_captured = nullptr;  // the exception class
  PyObject* listener = nullptr;      // is told of each new trace, and each new cause of a fallback
};
extern Process process;

// Empty for a null site, or one that is not in Python code.
trace::Place place_of(const trace::Site* site);

class Cache;
class Callees;

// One call of a cache, which may go through many traces.
struct Visit final : replay::Owner {
  enum class Way : std::uint8_t { Replayed, Recorded, FellBack };  // the last that applies counts

  Visit(Cache& own_cache, bool is_profiled);

  PyObject* call_part(PyObject* callee, PyObject* const* args, Py_ssize_t positional,
                      PyObject* keyword_names) override;
  void note(Way other) { way = std::max(way, other); }
  // Takes over the frame that a trace has ended in. It steals the trace's result.
  void pause(const trace::Junction& junction, PyObject* result);

  Cache& cache;
  const bool profiled;
  bool is_under_hook = false;  // its caller runs in CPython
  bool is_paused = false;      // `frame` is still to be run, with any error that is pending
  Way way = Way::Replayed;
  Time eager = 0;
  Time saved = 0;
  cpython::PausedFrame frame;
  std::unique_ptr<trace::Refusal>
      complaint;  // what `fullgraph` raises for, once the call has ended
};

// A call may run any Python code, which may call it again or drop it. So callers share it, and
// nothing here keeps a reference into it across such code, but to an anchor or a running entry.
class Cache {
 public:
  // With `family`, it is the cache of one of those callees.
  explicit Cache(Options options, Callees* family = nullptr);
  Cache(const Cache&) = delete;
  Cache& operator=(const Cache&) = delete;
  ~Cache();

  PyObject* call(const guards::Call& call);
  // For a callee.
  PyObject* call(const guards::Call& call, Visit& visit);

  [[nodiscard]] const Counts& counts() const { return counts_; }
  // With `only_forwards`, those of the callees.
  [[nodiscard]] Counts counts_for_user() const;
  [[nodiscard]] const Options& options() const { return options_; }
  // Those of the call's start come first.
  [[nodiscard]] std::vector<const Entry*> entries() const;
  // Of the call's start if there is no code. Null if no trace has ended there.
  [[nodiscard]] const Anchor* find_anchor(PyObject* code, int unit) const;
  [[nodiscard]] const Journal& journal() const { return journal_; }
  [[nodiscard]] guards::Coverage coverage() const { return start_.tree.coverage(); }
  // Null for a callee.
  [[nodiscard]] const Callees* callees() const { return callees_.get(); }
  // Whether it has never replayed, and its recordings show that it would gain nothing.
  [[nodiscard]] bool is_idle() const;
  int traverse(visitproc visit, void* arg) const;

 private:
  friend struct Visit;

  // An exit wastes the work done before it.
  static constexpr std::size_t kMaxExits = 6;

  struct Exit {
    ir::SiteId site = 0;
    trace::Site place;
    cpython::Ref constants;        // they own its code
    bool splits_training = false;  // a backward pass follows
  };
  // The look for a trace at one anchor.
  struct Search {
    Anchor& anchor;
    const guards::Call& call;
    Visit& visit;
    c10::SmallVector<Leaf, kMaxExits> left;
    bool by_sizes = false;  // some traces passed their guards, and only pin other sizes
    // Where it left the trace that it got furthest in.
    std::optional<Exit> exit;

    [[nodiscard]] trace::Place place_of_exit() const {
      return place_of(exit ? &exit->place : nullptr);
    }
  };
  struct Attempt {
    bool is_over = false;
    PyObject* result = nullptr;
  };

  // ---- Replaying (cache.cpp).

  void count(std::uint64_t Counts::* which) {
    ++(counts_.*which);
    if (!is_callee() || options_.only_forwards) ++(process.counts.*which);
  }
  [[nodiscard]] bool is_callee() const { return !callees_; }
  PyObject* run(const guards::Call& call, Visit& visit);
  // From junction to junction, until the frame returns.
  PyObject* go_on(Visit& visit);
  Anchor& anchor_at(PyCodeObject* code, int unit);
  PyObject* dispatch(Anchor& anchor, const guards::Call& call, Visit& visit);
  Attempt try_entry(Search& search, Leaf leaf);
  PyObject* dispatch_by_sizes(Search& search, Leaf first);
  void note_saving(Visit& visit, Time saving);

  // ---- Staying in CPython (fallbacks.cpp).

  void count_fallback(const guards::Call& call, Visit& visit, std::size_t line);
  void claim_exceptions();
  // Whether the callees of a call that stays in CPython for this reason are worth capturing.
  [[nodiscard]] bool watches_callees(trace::Reason reason) const;
  PyObject* run_watching_callees(const guards::Call& call, Visit& visit, trace::Reason reason);
  PyObject* fall_back(const guards::Call& call, Visit& visit, std::size_t line);
  PyObject* fall_back(const guards::Call& call, Visit& visit, trace::Reason reason);
  PyObject* yield_to_tool(const guards::Call& call, Visit& visit,
                          std::span<PyCodeObject* const> codes);
  PyObject* give_way(Search& search, const Entry& entry, const replay::Outcome& outcome);
  void complain(Visit& visit, std::size_t line) const;
  static PyObject* raise_complaint(const Visit& visit, PyObject* result);

  // ---- Exits, and the cuts that they lead to (exits.cpp).

  // `known` is the count of changes from before the replay.
  Attempt note_exit(Search& search, Leaf leaf, Entry& entry, const replay::Outcome& outcome,
                    std::size_t known);
  static void note_place(Search& search, const Entry& entry, ir::SiteId site);
  // Each makes the cut that the exit proposes, once not making it has cost more than it would.
  void weigh_waste(Search& search, const Entry& entry, const replay::Outcome& outcome);
  void weigh_recording(Search& search);
  [[nodiscard]] bool keeps_whole(const Exit& exit) const;
  void make_cut(Anchor& anchor, const trace::Cut& cut);

  // ---- Recording (recording.cpp).

  [[nodiscard]] bool affords_recording(const Anchor& anchor) const;
  PyObject* miss(Search& search);
  bool make_room(Search& search);
  PyObject* record(Search& search);
  [[nodiscard]] Entry explain_miss(Search& search) const;
  void learn_changes(const Anchor& anchor, const guards::Call& call);
  [[nodiscard]] guards::Changes changes_to_allow(const Anchor& anchor) const;
  // Gives the failure, if it cannot be compiled.
  std::optional<record::Failure> compile(replay::Trace& trace) const;
  void pay_for_recording(Search& search, const trace::Costs& costs);
  void drop_dead_traces(const Entry& newest);
  void note_failure(Search& search, record::Failure failure, bool returned);

  Options options_;
  std::unique_ptr<Callees> callees_;
  Callees& family_;
  std::shared_ptr<backends::Backend> backend_;
  Counts counts_;
  Allowance allowance_;
  Anchor start_;
  std::vector<std::unique_ptr<Anchor>> junctions_;
  guards::Changes changes_;
  Journal journal_;
  Time usual_eager_ = 0;      // of a whole call
  Time last_recording_ = 0;   // what it cost
  Time missed_at_limit_ = 0;  // eager's time, since that
  std::uint64_t replays_at_recording_ = 0;
  // Lines of the journal.
  std::size_t last_fallback_ = 0;
  std::optional<std::size_t> last_refusal_;  // unless a recording has succeeded since
  std::optional<std::size_t> unsettled_;
  std::string last_cause_;  // of a recording
  bool is_plain_;           // it replays its own calls, on our own kernels
  bool inlines_functions_ = true;
  bool records_backward_ = true;
  bool uses_transforms_ = false;  // so each trace is for fixed sizes
  bool refused_last_time_ = false;
  bool warned_of_limit_ = false;
};

}  // namespace slipstream::entry
