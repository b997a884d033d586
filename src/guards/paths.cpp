#include "guards/paths.h"

#include <structmember.h>

#include <algorithm>
#include <cstddef>
#include <string_view>
#include <utility>

#include "cpython/ref.h"
#include "guards/literal.h"

namespace slipstream::guards {

using cpython::as;

namespace {

constexpr std::size_t kMaxShown = 80;
constexpr std::size_t kMaxPath = 200;
constexpr std::size_t kCode = offsetof(PyFunctionObject, func_code);

// Where `nn.Module` keeps what it gives as attributes.
constexpr std::string_view kRegistries[] = {"_buffers", "_modules", "_parameters"};

// Function fields that are not members.
constexpr std::pair<std::size_t, const char*> kFunctionFields[] = {
    {kCode, "__code__"},
    {offsetof(PyFunctionObject, func_name), "__name__"},
    {offsetof(PyFunctionObject, func_qualname), "__qualname__"},
    {offsetof(PyFunctionObject, func_defaults), "__defaults__"},
    {offsetof(PyFunctionObject, func_kwdefaults), "__kwdefaults__"},
    {offsetof(PyFunctionObject, func_annotations), "__annotations__"}};

bool starts_character(char byte) { return (byte & 0xC0) != 0x80; }

bool has_safe_repr(PyObject* object) {
  const bridge::TorchTypes& torch = bridge::torch_types();
  PyTypeObject* type = Py_TYPE(object);
  return is_value_type(type) || PyBool_Check(object) || object == Py_None || type == torch.dtype ||
         type == torch.layout || type == torch.memory_format;
}

std::string member_name(PyTypeObject* type, std::size_t offset) {
  if (type == &PyFunction_Type) {
    for (const auto& [own, name] : kFunctionFields) {
      if (own == offset) return name;
    }
  }
  if (PyType_HasFeature(type, Py_TPFLAGS_TYPE_SUBCLASS) &&
      offset == offsetof(PyTypeObject, tp_mro)) {
    return "__mro__";
  }
  for (; type != nullptr; type = type->tp_base) {
    for (const PyMemberDef* row = type->tp_members; row != nullptr && row->name != nullptr; ++row) {
      if (std::cmp_equal(row->offset, offset)) return row->name;
    }
  }
  return "__wrapped__";  // what a weak reference, a cache's entry or a compiled callable stands for
}

}  // namespace

std::string shown(PyObject* object) {
  if (object == nullptr) return "absent";
  if (PyType_Check(object)) return as<PyTypeObject>(object)->tp_name;
  if (PyCFunction_Check(object)) {
    return std::string("<built-in ") + as<PyCFunctionObject>(object)->m_ml->ml_name + ">";
  }
  if (PyCode_Check(object)) {
    const auto* code = as<PyCodeObject>(object);
    return "<code " + cpython::text(code->co_qualname) + ", line " +
           std::to_string(code->co_firstlineno) + ">";
  }
  if (!has_safe_repr(object)) return std::string("<") + Py_TYPE(object)->tp_name + ">";
  const cpython::PausedCollector no_finalisers;
  std::string text = cpython::text(cpython::Ref::steal(PyObject_Repr(object)).get());
  if (text.size() <= kMaxShown) return text;
  text.erase(std::find_if(text.begin() + kMaxShown, text.end(), starts_character), text.end());
  return text + "...";
}

Paths::Paths(const Program& program, std::size_t end) : slots_(program.slots) {
  const std::span<const Step> steps(program.steps.data(), end);
  if (steps.empty()) return;
  std::vector<PyObject*> values(program.slots);
  for (const Step& step : program.steps) {
    if (step.source == Source::Slot && (step.test == Test::Equals || step.test == Test::Is)) {
      values[step.from] = step.expected;
    }
  }
  for (std::size_t slot = 0; slot < program.names.size(); ++slot) {
    slots_[slot].text = program.names[slot];
    if (slots_[slot].text.empty()) slots_[slot].text = "args[" + std::to_string(slot - 1) + "]";
  }
  for (const Step& step : steps) {
    if (step.test == Test::Entries) name_entries(step, values);
    if (step.source == Source::Field && step.number == kCode && step.test == Test::Is &&
        PyCode_Check(step.expected)) {
      slots_[step.from].code = as<PyCodeObject>(step.expected);
    }
    if (step.test != Test::HasType) continue;
    Path& path = slots_[step.into] = follow(step);
    path.type = as<PyTypeObject>(step.expected);
    if (path.text.size() <= kMaxPath) continue;
    path.text.replace(path.text.begin(),
                      std::find_if(path.text.end() - kMaxPath, path.text.end(), starts_character),
                      "...");
  }
}

void Paths::name_entries(const Step& step, std::span<PyObject* const> values) {
  const Path& table = slots_[step.from];
  const bool is_dict = PyType_HasFeature(table.type, Py_TPFLAGS_DICT_SUBCLASS);
  Slot slot = step.into;
  for (int index = 0; index < step.count; ++index) {
    const std::string position = ")[" + std::to_string(index) + "]";
    PyObject* key = values[slot];
    slots_[slot++].text = "list(" + table.text + position;
    if (!is_dict) continue;
    slots_[slot++] =
        key != nullptr ? item(table, key) : Path{"list(" + table.text + ".values()" + position};
  }
}

Paths::Path Paths::item(const Path& dict, PyObject* key) {
  if (dict.role == Role::Plain || !PyUnicode_Check(key)) {
    return {dict.text + "[" + shown(key) + "]"};
  }
  const std::string name = cpython::text(key);
  if (dict.role == Role::Variables) return {name};
  if (!name.empty() && name.find_first_not_of("0123456789") == std::string::npos) {
    return {dict.owner + "[" + name + "]"};
  }
  const bool is_registry = std::ranges::find(kRegistries, name) != std::end(kRegistries);
  return {dict.owner + "." + name, is_registry ? Role::Attributes : Role::Plain, dict.owner};
}

Paths::Path Paths::field(const Step& step) const {
  const Path& from = slots_[step.from];
  if (from.role == Role::Cell) return {from.owner};
  const std::string name = member_name(from.type, step.number);
  Path path{from.text + "." + name};
  if (step.from == 0 && name == "__self__") path.text = "self";
  if (name == "__globals__" || name == "__builtins__") path.role = Role::Variables;
  if (name == "__closure__" && from.code != nullptr) {
    path.role = Role::Closure;
    path.code = from.code;
  }
  return path;
}

Paths::Path Paths::follow(const Step& step) const {
  if (step.source == Source::Constant) return {shown(step.key)};
  if (step.source == Source::TypeAttribute) {
    return {step.type->tp_name + ("." + cpython::text(step.key))};
  }
  if (step.source == Source::FunctionMode) return {"torch.overrides._get_current_function_mode()"};
  if (step.from == kNoSlot) return {};
  const Path& from = slots_[step.from];
  switch (step.source) {
    case Source::Field: return field(step);
    case Source::DictItem: return item(from, step.key);
    case Source::InstanceDict: return {from.text + ".__dict__", Role::Attributes, from.text};
    case Source::OwnAttribute: return {from.text + "." + cpython::text(step.key)};
    case Source::Gradient: return {from.text + ".grad"};
    case Source::History: return {from.text + ".grad_fn"};
    case Source::PlainLeaf: return {from.text + "._backward_hooks"};
    case Source::ContextValue: return {from.text + ".get()"};
    case Source::Item: {
      Path path{from.text + "[" + std::to_string(step.number) + "]"};
      if (from.role != Role::Closure || step.number >= from.code->co_nfreevars) return path;
      const int local = from.code->co_nlocalsplus - from.code->co_nfreevars + step.number;
      return {path.text, Role::Cell,
              cpython::text(PyTuple_GET_ITEM(from.code->co_localsplusnames, local))};
    }
    default: return from;
  }
}

}  // namespace slipstream::guards
