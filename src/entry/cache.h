// What one compiled callable has learnt, and its policy: when to replay, record or stand aside.
#pragma once

#include <Python.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "entry/journal.h"
#include "guards/tree.h"
#include "record/record.h"

namespace slipstream::entry {

struct Counts {
  std::uint64_t replays = 0;
  std::uint64_t recordings = 0;
  std::uint64_t fallbacks = 0;
  std::uint64_t cpp_exceptions = 0;  // for the process, bridge::cpp_exceptions has them
};

struct Options {
  bool fullgraph = false;
  bool planned = true;
};

// The state of the whole process. The GIL guards it.
struct Process {
  Counts counts;
  bool yield_to_tracers = true;
  bool warned_of_tracer = false;
  PyObject* not_captured = nullptr;  // the exception class
  PyObject* listener = nullptr;      // is told of each new trace, and each new cause of a fallback
};
extern Process process;

// Empty for a null site, or one that is not in Python code.
record::Place place_of(const exec::Site* site);

// A call may run any Python code, which may call it again or drop it. So callers share it, and
// nothing here keeps a reference into it across such code.
class Cache {
 public:
  // Traces and lasting refusals, together.
  static constexpr std::size_t kMaxEntries = 64;

  struct Entry {
    std::shared_ptr<exec::Trace> trace;
    std::string cause;    // why the older traces would not do
    record::Place place;  // where the call left one of them, if that is why
    std::uint64_t replays = 0;
    std::uint64_t exits = 0;
    // If there is no trace.
    std::optional<record::Failure> failure;
    std::size_t line = 0;  // in the journal
  };

  explicit Cache(Options options) : options_(options) {}

  PyObject* call(const guards::Call& call);

  [[nodiscard]] const Counts& counts() const { return counts_; }
  [[nodiscard]] const Options& options() const { return options_; }
  [[nodiscard]] std::span<const Entry> entries() const { return entries_; }
  [[nodiscard]] const Journal& journal() const { return journal_; }
  [[nodiscard]] guards::Coverage coverage() const { return tree_.coverage(); }
  int traverse(visitproc visit, void* arg) const;

 private:
  using Leaf = guards::Tree::Leaf;

  void count(std::uint64_t Counts::* which) {
    ++(counts_.*which);
    ++(process.counts.*which);
  }
  void count_fallback(const guards::Call& call, std::size_t line);
  PyObject* dispatch(const guards::Call& call, bool profiled);
  void claim_exceptions();
  PyObject* fall_back(const guards::Call& call, std::size_t line);
  PyObject* fall_back(const guards::Call& call, record::Reason reason);
  PyObject* yield_to_tool(const guards::Call& call);
  PyObject* miss(const guards::Call& call, std::size_t exits);
  PyObject* record(const guards::Call& call);
  [[nodiscard]] Entry explain_miss(const guards::Call& call) const;
  PyObject* failed(const guards::Call& call, record::Failure failure, PyObject* result);
  PyObject* complain(std::size_t line, PyObject* result) const;
  void note_exit(const guards::Call& call, Leaf leaf, const exec::Outcome& outcome);
  void add(Entry entry);

  Options options_;
  Counts counts_;
  std::vector<Entry> entries_;  // indexed by leaf; they own the constants that the tree borrows
  guards::Tree tree_;
  Journal journal_;
  std::optional<std::size_t> last_refusal_;         // a line of the journal
  std::shared_ptr<const record::Failure> doubted_;  // the last one for Reason::Finaliser
  const exec::Site* last_exit_ = nullptr;
  bool refused_last_time_ = false;
  bool warned_of_limit_ = false;
  int fruitless_ = 0;       // recordings in a row that added no entry
  int pause_ = 0;           // misses to let pass before the next recording
  int never_replayed_ = 0;  // traces that were retired without one replay
  int resumes_ = 0;         // in a row
  int resumes_before_recording_ = 2;
};

}  // namespace slipstream::entry
