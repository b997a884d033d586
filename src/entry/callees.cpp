#include "entry/callees.h"

#include <algorithm>
#include <exception>

#include "bridge/exceptions.h"
#include "bridge/origins.h"
#include "bridge/torch_objects.h"
#include "cpython/names.h"
#include "runtime/events.h"
#include "runtime/freezer.h"

namespace slipstream::entry {

using trace::Reason;

namespace {

constexpr std::size_t kMaxCallees = 512;
// Each takes room on the C stack, which a recursion through a cut would use up.
constexpr int kMaxNestedParts = 32;
// With less, the hook would be given up before it came to a callee that gains.
constexpr Time kLeastForHook = 200'000;

thread_local int nested_parts = 0;

PyObject* function_of(PyObject* callable) {
  return callable != nullptr && PyMethod_Check(callable) ? PyMethod_GET_FUNCTION(callable)
                                                         : callable;
}

// A `forward`, or the `__call__` of a library's object that is given a tensor, as a sampler's is.
bool is_like_forward(const guards::Call& call) {
  const auto* function = cpython::as<PyFunctionObject>(call.target);
  const auto is_tensor = [](PyObject* each) { return bridge::is_plain_tensor(Py_TYPE(each)); };
  return function->func_name == SLIPSTREAM_NAME("forward") ||
         (std::any_of(call.args, call.args + call.size(), is_tensor) &&
          !bridge::is_part_of_pytorch(function->func_globals));
}

}  // namespace

Callees::Callees(const Options& options)
    : freezer(options.freezing ? std::make_shared<runtime::Freezer>() : nullptr),
      options_(options) {}

Callees::Watch::Watch(Callees& callees, PyObject* target) : scope_(&callees, function_of(target)) {}

bool Callees::may_help(Reason reason) {
  return (info(reason).permanence != trace::Permanence::OneOff || reason == Reason::NewLoop) &&
         reason != Reason::Hooked && reason != Reason::Raised && reason != Reason::Import &&
         reason != Reason::TooDeep && reason != Reason::ToolActive && reason != Reason::InsideTool;
}

bool Callees::affords_hook() const {
  return account.hook.has(kLeastForHook) && nested_parts < kMaxNestedParts &&
         !(process.warm_up_is_over && callees_.empty());
}

Cache* Callees::part_for(PyObject* callee) {
  PyObject* function = function_of(callee);
  if (!PyFunction_Check(function) || nested_parts >= kMaxNestedParts) return nullptr;
  PyObject* code = PyFunction_GET_CODE(function);
  if (const auto known = known_.find(code); known != known_.end()) return known->second.cache;
  if (callees_.size() >= kMaxCallees && !cuts.has_any(cpython::as<PyCodeObject>(code)))
    return nullptr;
  callees_.push_back({cpython::Ref::borrow(code), std::make_unique<Cache>(options_, this)});
  return known_[code].cache = callees_.back().cache.get();
}

// No C++ exception may pass through the interpreter's frames.
PyObject* Callees::call_part(const guards::Call& call, Visit& visit) {
  PyObject* result = nullptr;
  ++nested_parts;
  try {
    result = visit.cache.call(call, visit);
  } catch (const std::exception&) {
    ++bridge::cpp_exceptions;
    bridge::raise_in_python(std::current_exception());
  }
  --nested_parts;
  return result;
}

bool Callees::wants(PyFunctionObject* function) {
  account.hook.spend(trace::cost::kHookedFrame);
  if (!account.hook.has()) {
    stand_down();
    return false;
  }
  if (options_.only_forwards && function->func_name != SLIPSTREAM_NAME("forward") &&
      function->func_name != SLIPSTREAM_NAME("__call__"))
    return false;
  const auto known = known_.find(function->func_code);
  if (known != known_.end()) return !known->second.is_idle;
  return callees_.size() < kMaxCallees && !process.warm_up_is_over;
}

PyObject* Callees::call(PyObject* function, PyObject* const* args, Py_ssize_t positional,
                        PyObject* keyword_names) {
  const guards::Call call{function, args, positional, keyword_names,
                          bridge::ThreadState::current()};
  const bool is_hidden = bridge::is_hidden_from_dynamo(cpython::as<PyFunctionObject>(function));
  const bool is_left = options_.only_forwards && !is_like_forward(call);
  Cache* cache = call.state.hooked || is_hidden || is_left ? nullptr : part_for(function);
  if (cache == nullptr) return call.run();
  Visit visit(*cache, runtime::is_profiling());
  visit.is_under_hook = true;
  PyObject* code = PyFunction_GET_CODE(function);
  PyObject* result = call_part(call, visit);
  if (cache->is_idle()) known_[code].is_idle = true;
  account.hook.add(visit.saved - trace::cost::kOfferedCall);
  eager_of_callees += visit.eager;
  return result;
}

void Callees::drop(const Objects& orphans) {
  const auto dead = std::ranges::stable_partition(
      callees_, [&](const Callee& callee) { return !orphans.contains(callee.code.get()); });
  const std::vector<Callee> dropped(std::move_iterator(dead.begin()),
                                    std::move_iterator(dead.end()));
  callees_.erase(dead.begin(), dead.end());
  for (const Callee& callee : dropped) {
    known_.erase(callee.code.get());
    cuts.forget(cpython::as<PyCodeObject>(callee.code.get()));
  }
}

int Callees::traverse(visitproc visit, void* arg) const {
  for (const auto& [cut, entry] : cuts.all()) Py_VISIT(entry.code.get());
  for (const Callee& callee : callees_) {
    Py_VISIT(callee.code.get());
    if (const int status = callee.cache->traverse(visit, arg)) return status;
  }
  return 0;
}

}  // namespace slipstream::entry
