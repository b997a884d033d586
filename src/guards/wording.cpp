#include "guards/wording.h"

#include <cstddef>
#include <optional>
#include <unordered_map>

#include "cpython/ref.h"
#include "guards/paths.h"

namespace slipstream::guards {
namespace {

bool is_about_history(const Step& step) {
  return step.source == Source::Gradient || step.source == Source::PlainLeaf;
}

using bridge::Fact;
using cpython::as_object;
using cpython::Ref;

std::string truth(bool value) { return value ? "True" : "False"; }

std::string change(const std::string& subject, const std::string& was, const std::string& is) {
  return subject + ": " + was + " -> " + is;
}

std::string listed(PyObject* tuple) {
  std::string text;
  for (Py_ssize_t index = 0; tuple != nullptr && index < PyTuple_GET_SIZE(tuple); ++index) {
    text += (index > 0 ? ", " : "") + shown(PyTuple_GET_ITEM(tuple, index));
  }
  return "(" + text + ")";
}

std::vector<Fact> facts_of(Py_ssize_t positional, PyObject* keywords,
                           const bridge::ThreadState& state) {
  return {
      {"positional arguments", std::to_string(positional)},
      {"keyword arguments", listed(keywords)},
      {"torch.is_grad_enabled()", truth(state.grad_enabled)},
      {"torch.is_inference_mode_enabled()", truth(state.inference_mode)},
      {"autocast", truth(state.autocast)},
      {"CPU autocast dtype", state.autocast ? bridge::dtype_name(state.cpu_autocast_dtype) : "-"},
      {"torch.get_default_dtype()", bridge::dtype_name(state.default_dtype)},
      {"a default device", truth(state.has_default_device)},
      {"a mode, transform or hook", truth(state.hooked)}};
}

std::string stated(const std::vector<Fact>& facts) {
  std::string text;
  for (const Fact& fact : facts) {
    if (fact.value == "False" || fact.value == "-") continue;
    text += (text.empty() ? "" : ", ") + (fact.attribute + (" " + fact.value));
  }
  return text;
}

// The first fact that differs.
std::string contrast(const std::string& prefix, const std::vector<Fact>& was,
                     const std::vector<Fact>& is, const std::string& otherwise) {
  for (std::size_t index = 0; index < is.size(); ++index) {
    if (was[index].value == is[index].value) continue;
    return change(prefix + is[index].attribute, was[index].value, is[index].value);
  }
  return otherwise;
}

std::string requirement(const Step& step, const Paths& paths) {
  if (step.source == Source::History)
    return paths.of(step) + (step.test == Test::Absent ? " is None" : " is not None");
  const std::string subject = paths.of(step);
  switch (step.test) {
    case Test::Absent:
      if (is_about_history(step)) return paths[step.from] + " has hooks, or is no leaf";
      if (step.source != Source::DictItem) return subject + " is absent";
      return shown(step.key) + " not in " + paths[step.from];
    case Test::Inert: return subject + " has no finaliser";
    case Test::HasType: return "type(" + subject + ") is " + shown(step.expected);
    case Test::Is: return subject + " is " + shown(step.expected);
    case Test::Equals: return subject + " == " + shown(step.expected);
    case Test::SameAs: return subject + " is " + paths[step.count];
    case Test::NotSameAs: return subject + " is not " + paths[step.count];
    case Test::Tensor: return subject + " has " + stated(bridge::facts_of(*step.detail->tensor));
    case Test::Length:
    case Test::Entries: return "len(" + subject + ") == " + std::to_string(step.count);
    case Test::Layout: return subject + " has its members in the same slots";
    case Test::Contains: return shown(step.key) + (step.count != 0 ? " in " : " not in ") + subject;
    case Test::Returns: return subject + listed(step.key) + " == " + shown(step.expected);
    case Test::Signature:
      return "the call has " + stated(facts_of(step.count, step.key, step.detail->state));
    case Test::Registered: return "its operators and their kernels are registered as they were";
    case Test::Distinct: break;
  }
  return std::to_string(step.detail->slots.size()) + " of these objects are distinct";
}

std::string new_alias(const Step& step, const Paths& paths, PyObject* const* slots) {
  std::unordered_map<PyObject*, Slot> seen;
  for (const Slot slot : step.detail->slots) {
    const auto [entry, is_new] = seen.try_emplace(slots[slot], slot);
    if (!is_new) return change(paths[slot] + " is " + paths[entry->second], "False", "True");
  }
  return requirement(step, paths);
}

std::string violation(const Step& step, const Paths& paths, const Call& call,
                      PyObject* const* slots) {
  if (step.test == Test::Signature) {
    return contrast("", facts_of(step.count, step.key, step.detail->state),
                    facts_of(call.positional, call.keyword_names, call.state),
                    contrast("", step.detail->state.rare_facts(), call.state.rare_facts(),
                             "the thread's dispatch keys or autocast dtypes changed"));
  }
  if (step.test == Test::Registered) return step.detail->registrations.first_change() + " changed";
  if (step.source == Source::History) return change(requirement(step, paths), "True", "False");
  if (step.test == Test::Distinct) return new_alias(step, paths, slots);
  const std::string subject = paths.of(step);
  PyObject* found = fetch(step, slots);
  if (is_about_history(step) && found == nullptr)
    return change(paths[step.from] + " has hooks, or is no leaf", "False", "True");
  switch (step.test) {
    case Test::HasType:
      if (found == nullptr || found == Py_None) {
        return change(subject, "<" + shown(step.expected) + ">", shown(found));
      }
      return change("type(" + subject + ")", shown(step.expected),
                    shown(as_object(Py_TYPE(found))));
    case Test::Absent:
    case Test::Is:
    case Test::Equals: {
      const std::string was = shown(step.expected);
      const std::string is = shown(found);
      return change(subject, was, is == was ? "another " + is : is);
    }
    case Test::Tensor:
      return contrast(subject + ".", bridge::facts_of(*step.detail->tensor),
                      bridge::facts_of(found, *step.detail->tensor),
                      subject + " has another layout, or a forward-mode tangent");
    case Test::Length:
    case Test::Entries:
      return change("len(" + subject + ")", std::to_string(step.count),
                    std::to_string(length(found)));
    case Test::Returns: {
      const Ref answer = Ref::steal(PyObject_Call(found, step.key, nullptr));
      PyErr_Clear();
      return change(subject + listed(step.key), shown(step.expected), shown(answer.get()));
    }
    default: return change(requirement(step, paths), "True", "False");
  }
}

// The index of the first step that fails.
std::size_t progress(const Program& program, const Call& call, std::vector<PyObject*>& slots) {
  slots.resize(program.slots);
  std::size_t index = 0;
  while (index < program.steps.size() && run({&program.steps[index], 1}, call, slots.data())) {
    ++index;
  }
  return index;
}

}  // namespace

std::vector<std::string> describe(const Program& program) {
  const Paths paths(program, program.steps.size());
  std::vector<std::string> lines;
  lines.reserve(program.steps.size());
  for (const Step& step : program.steps) lines.push_back(requirement(step, paths));
  return lines;
}

Miss describe_miss(std::span<const Program* const> programs, const Call& call) {
  const cpython::PausedCollector no_finalisers;
  std::optional<std::size_t> closest;
  std::size_t furthest = 0;
  std::vector<PyObject*> slots;
  for (std::size_t index = 0; index < programs.size(); ++index) {
    const std::size_t reached = progress(*programs[index], call, slots);
    if (reached == programs[index]->steps.size() || reached < furthest) continue;
    closest = index;
    furthest = reached;
  }
  if (!closest) return {};
  const Program& program = *programs[*closest];
  progress(program, call, slots);
  const Step& step = program.steps[furthest];
  return {*closest, &step, violation(step, Paths(program, furthest), call, slots.data())};
}

}  // namespace slipstream::guards
