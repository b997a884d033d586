#include "entry/callees.h"

#include <exception>

#include "bridge/exceptions.h"
#include "bridge/origins.h"
#include "bridge/torch_objects.h"
#include "cpython/names.h"

namespace slipstream::entry {

using trace::Reason;

namespace {

constexpr std::size_t kMaxCallees = 512;
constexpr int kMaxLosingCalls = 4;
// A callee may miss this often, and once more for each two replays.
constexpr std::uint64_t kFreeMisses = 8;

// Rough times in nanoseconds.
constexpr std::int64_t kFrameCost = 60;
constexpr std::int64_t kCallCost = 500;
constexpr std::int64_t kMaxLoss = 2'000'000;

}  // namespace

Callees::Watch::Watch(Callees& callees, PyObject* target, bool is_outermost)
    : judged_(is_outermost ? &callees : nullptr),
      scope_(&callees, PyMethod_Check(target) ? PyMethod_GET_FUNCTION(target) : target) {}

Callees::Watch::~Watch() {
  if (judged_ == nullptr) return;
  judged_->losing_calls_ = std::exchange(judged_->balance_, 0) > 0 ? 0 : judged_->losing_calls_ + 1;
}

bool Callees::may_help(Reason reason) {
  return info(reason).permanence != trace::Permanence::OneOff && reason != Reason::Hooked &&
         reason != Reason::Raised && reason != Reason::Import && reason != Reason::TooDeep &&
         reason != Reason::ToolActive && reason != Reason::InsideTool;
}

bool Callees::pays() const { return losing_calls_ < kMaxLosingCalls && balance_ > -kMaxLoss; }

bool Callees::wants(PyFunctionObject* function) {
  balance_ -= kFrameCost;
  if (!pays()) {
    stand_down();
    return false;
  }
  if (options_.only_forwards && function->func_name != SLIPSTREAM_NAME("forward")) return false;
  const auto known = index_of_code_.find(function->func_code);
  if (known == index_of_code_.end()) return callees_.size() < kMaxCallees;
  return !callees_[known->second].dropped;
}

PyObject* Callees::call(PyObject* function, PyObject* const* args, Py_ssize_t positional,
                        PyObject* keyword_names) {
  const guards::Call call{function, args, positional, keyword_names,
                          bridge::ThreadState::current()};
  if (call.state.hooked || bridge::is_hidden_from_dynamo(cpython::as<PyFunctionObject>(function)))
    return call.run();
  try {
    PyObject* code = PyFunction_GET_CODE(function);
    const auto [entry, is_new] = index_of_code_.try_emplace(code, callees_.size());
    const std::size_t index = entry->second;  // the call may add callees
    if (is_new)
      callees_.push_back({cpython::Ref::borrow(code), std::make_unique<Cache>(options_, this)});
    Cache& cache = *callees_[index].cache;
    const std::uint64_t replays = cache.counts().replays;
    PyObject* result = cache.call(call);
    judge(callees_[index], cache.counts().replays != replays);
    return result;
  } catch (const std::exception&) {
    ++bridge::cpp_exceptions;
    bridge::raise_in_python(std::current_exception());
    return nullptr;
  }
}

void Callees::judge(Callee& callee, bool replayed) {
  const Counts& counts = callee.cache->counts();
  const std::span<const Cache::Entry> entries = callee.cache->entries();
  const replay::Trace* latest = entries.empty() ? nullptr : entries.back().trace.get();
  const std::int64_t gain = latest != nullptr ? latest->recording().gain : 0;
  balance_ += (replayed ? gain : 0) - kCallCost;
  const bool is_idle = latest != nullptr && counts.replays == 0 && gain <= kCallCost;
  callee.dropped |=
      is_idle || counts.recordings + counts.fallbacks > kFreeMisses + (counts.replays / 2);
}

}  // namespace slipstream::entry
