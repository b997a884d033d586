// What one compiled callable has learnt: its traces, and the calls that leave none.
#pragma once

#include <Python.h>
#include <c10/util/SmallVector.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "entry/journal.h"
#include "entry/policy.h"
#include "guards/tree.h"
#include "record/record.h"
#include "replay/trace.h"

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
  // The callable stays in CPython. The `forward` methods that it reaches are captured, and counted.
  bool only_forwards = false;
  std::optional<bool> dynamic;  // by default, what has been seen to change is generalised
  cpython::Ref backend;         // what makes its FX graphs; null for our own kernels
  cpython::Ref reduce;          // given the target, it tells pickle how to make the callable
};

// The state of the whole process. The GIL guards it.
struct Process {
  Counts counts;
  bool yield_to_tracers = true;
  std::size_t recompile_limit = 64;  // traces and lasting refusals of one callable, together
  bool warned_of_tracer = false;
  PyObject* not_captured = nullptr;  // the exception class
  PyObject* listener = nullptr;      // is told of each new trace, and each new cause of a fallback
};
extern Process process;

// Empty for a null site, or one that is not in Python code.
trace::Place place_of(const trace::Site* site);

class Callees;

// A call may run any Python code, which may call it again or drop it. So callers share it, and
// nothing here keeps a reference into it across such code.
class Cache {
 public:
  struct Entry {
    std::shared_ptr<replay::Trace> trace;
    std::string cause;   // why the older traces would not do
    trace::Place place;  // where the call left one of them, if that is why
    Standing standing;
    bool has_kin = false;  // another trace runs the same way up to a barrier
    bool pins_sizes =
        false;  // it has been seen to serve only some of the sizes that its guards admit
    // If there is no trace.
    std::optional<record::Failure> failure;
    std::size_t line = 0;  // in the journal
  };

  // With `family`, it is the cache of one of those callees.
  explicit Cache(Options options, Callees* family = nullptr);
  Cache(const Cache&) = delete;
  Cache& operator=(const Cache&) = delete;
  ~Cache();

  PyObject* call(const guards::Call& call);

  [[nodiscard]] const Counts& counts() const { return counts_; }
  // With `only_forwards`, those of the callees.
  [[nodiscard]] Counts counts_for_user() const;
  [[nodiscard]] const Options& options() const { return options_; }
  [[nodiscard]] std::span<const Entry> entries() const { return entries_; }
  [[nodiscard]] const Journal& journal() const { return journal_; }
  [[nodiscard]] guards::Coverage coverage() const { return tree_.coverage(); }
  // Null if no call has stayed in CPython.
  [[nodiscard]] const Callees* callees() const { return callees_.get(); }
  int traverse(visitproc visit, void* arg) const;

 private:
  using Leaf = guards::Tree::Leaf;
  using Leaves = c10::SmallVector<Leaf, kMaxExitsPerCall>;
  class Kin;
  struct Hint {
    Leaf leaf = guards::Tree::kNoLeaf;  // the trace that last served those sizes
    Leaf tried = 0;                     // if there is none, how many entries have not
  };
  struct Attempt {
    bool is_over = false;
    PyObject* result = nullptr;
    bool replayed = false;
  };

  void count(std::uint64_t Counts::* which) {
    ++(counts_.*which);
    if (family_ == nullptr || options_.only_forwards) ++(process.counts.*which);
  }
  void count_fallback(const guards::Call& call, std::size_t line);
  PyObject* dispatch(const guards::Call& call, bool profiled);
  Attempt try_entry(const guards::Call& call, Leaf leaf, Leaves& left, bool profiled);
  PyObject* dispatch_by_sizes(const guards::Call& call, Leaf first, Leaves& left, bool profiled);
  PyObject* call_with_care(const guards::Call& call);
  void claim_exceptions();
  // Null if a call that stays in CPython for this reason is best left alone.
  Callees* callees_for(trace::Reason reason);
  PyObject* run_watching_callees(const guards::Call& call, trace::Reason reason);
  PyObject* fall_back(const guards::Call& call, std::size_t line);
  PyObject* fall_back(const guards::Call& call, trace::Reason reason);
  PyObject* yield_to_tool(const guards::Call& call, std::span<PyCodeObject* const> codes);
  // With `by_sizes`, some traces passed their guards, and only pin other sizes.
  PyObject* miss(const guards::Call& call, std::size_t exits, bool by_sizes);
  [[nodiscard]] std::optional<trace::Reason> why_not_record(bool by_sizes) const;
  PyObject* record(const guards::Call& call, bool by_sizes);
  [[nodiscard]] Entry explain_last_exit() const;
  [[nodiscard]] Entry explain_miss(const guards::Call& call) const;
  void learn_changes(const guards::Call& call);
  [[nodiscard]] guards::Changes changes_to_allow() const;
  [[nodiscard]] bool has_twin(const replay::Trace& trace) const;
  // Gives the failure, if it cannot be compiled.
  std::optional<record::Failure> compile(replay::Trace& trace) const;
  PyObject* failed(const guards::Call& call, record::Failure failure, PyObject* result);
  PyObject* complain(std::size_t line, PyObject* result) const;
  void note_exit(const guards::Call& call, Leaf leaf, const replay::Outcome& outcome);
  PyObject* give_way(const guards::Call& call, Leaf leaf, const replay::Outcome& outcome);
  void add(Entry entry);
  [[nodiscard]] std::vector<Leaf> possible_kin(const guards::Call& call) const;
  // Of the newest entry.
  void link_kin(std::span<const Leaf> candidates);

  Options options_;
  Callees* family_;
  std::shared_ptr<backends::Backend> backend_;
  std::unique_ptr<Callees> callees_;
  Counts counts_;
  std::vector<Entry> entries_;  // indexed by leaf; they own the constants that the tree borrows
  guards::Tree tree_;
  std::unordered_map<std::uint64_t, Hint> by_sizes_;  // by the hash of a call's sizes
  guards::Changes changes_;
  Journal journal_;
  std::optional<std::size_t> last_refusal_;         // a line of the journal
  std::shared_ptr<const record::Failure> doubted_;  // the last one for Reason::Finaliser
  const trace::Site* last_exit_ = nullptr;
  bool is_plain_;  // it replays its own calls, on our own kernels
  bool inlines_functions_ = true;
  bool records_backward_ = true;
  bool refused_last_time_ = false;
  bool warned_of_limit_ = false;
  Policy policy_;
};

}  // namespace slipstream::entry
