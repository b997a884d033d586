#include "entry/export.h"

#include <algorithm>
#include <string>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "cpython/lists.h"
#include "guards/paths.h"
#include "ir/compute.h"
#include "ir/tensor_work.h"
#include "saved/file.h"
#include "saved/read_graph.h"

namespace slipstream::entry {
namespace {

using cpython::Ref;
using guards::Source;
using guards::Test;

// These give new references, for the "N" of Py_BuildValue.
PyObject* text_object(std::string_view text) {
  // NOLINTNEXTLINE(bugprone-suspicious-stringview-data-usage): it is given the size
  return PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "replace");
}

template <class Range, class Convert>
PyObject* list_object(const Range& range, Convert convert) {
  return cpython::list_of(range, [&](const auto& each) { return Ref::steal(convert(each)); })
      .release();
}

PyObject* or_none(PyObject* object) { return object != nullptr ? object : Py_None; }

PyObject* line_data(const trace::Site& site) {
  if (site.user_code == nullptr) return Py_NewRef(Py_None);
  return Py_BuildValue("Oi", site.user_code, trace::Site{site.user_code, site.user_unit}.line());
}

// Runs the guards that lead from the target, and marks the slots that lead from an argument.
class GuardWalk {
 public:
  explicit GuardWalk(const guards::Program& guards)
      : guards_(guards), slots_(guards.slots), is_given_(guards.slots) {}

  bool holds(PyObject* target) {
    const guards::Step& signature = guards_.steps[0];
    const Py_ssize_t keywords = signature.key != nullptr ? PyTuple_GET_SIZE(signature.key) : 0;
    slots_[0] = target;
    std::fill_n(is_given_.begin() + 1, signature.count + keywords, true);
    return std::ranges::all_of(guards_.steps,
                               [&](const guards::Step& step) { return follow(step); });
  }

  [[nodiscard]] PyObject* data() const {
    const guards::Paths paths(guards_, guards_.steps.size());
    const auto step_data = [&](const guards::Step& step) {
      const bool has_object = step.test < Test::Signature;
      const std::vector<guards::Slot> none;
      return Py_BuildValue(
          "ssiiiiiOONN", name_of(step.source), name_of(step.test), step.from, step.into,
          step.number, step.count, step.site, or_none(step.key), or_none(step.expected),
          text_object(has_object ? paths.of(step) : ""),
          list_object(step.test == Test::Distinct ? step.detail->slots : none, PyLong_FromLong));
    };
    return Py_BuildValue(
        "NNN", list_object(guards_.steps, step_data),
        list_object(slots_, [](PyObject* each) { return Py_NewRef(or_none(each)); }),
        list_object(is_given_, [](bool each) { return PyBool_FromLong(each ? 1 : 0); }));
  }

 private:
  static const char* name_of(Source source) {
    switch (source) {
      case Source::Slot: return "slot";
      case Source::Field: return "field";
      case Source::Item: return "item";
      case Source::DictItem: return "dict item";
      case Source::InstanceDict: return "instance dict";
      case Source::OwnAttribute: return "attribute";
      default: return "other";
    }
  }

  static const char* name_of(Test test) {
    switch (test) {
      case Test::Absent: return "absent";
      case Test::Inert: return "inert";
      case Test::HasType: return "type";
      case Test::Is:
      case Test::Equals: return "equals";
      case Test::SameAs: return "same";
      case Test::NotSameAs: return "not same";
      case Test::Tensor: return "tensor";
      case Test::Length: return "length";
      case Test::Entries: return "entries";
      case Test::Signature: return "signature";
      case Test::Distinct: return "distinct";
      default: return "other";
    }
  }

  bool follow(const guards::Step& step) {
    if (step.test >= Test::Signature) return true;
    const bool leads_from_argument = step.from != guards::kNoSlot && is_given_[step.from];
    if (leads_from_argument && step.into != guards::kNoSlot)
      std::fill_n(is_given_.begin() + step.into, step.test == Test::Entries ? 2 * step.count : 1,
                  true);
    const bool compares = step.test == Test::SameAs || step.test == Test::NotSameAs;
    // An argument that was also a part of the model is no case that a caller could repeat.
    if (compares && is_given_[step.count] != leads_from_argument)
      return step.test == Test::NotSameAs;
    return leads_from_argument || guards::run({&step, 1}, {}, slots_.data());
  }

  const guards::Program& guards_;
  std::vector<PyObject*> slots_;
  std::vector<bool> is_given_;
};

// Numbers only the values that the file declares: tensors, and numbers that vary.
class GraphExport {
 public:
  explicit GraphExport(const ir::TensorWork& work) : work_(work), graph_(work.graph) {}

  PyObject* data() {
    const Ref held = Ref::steal(PyDict_New());
    const Ref made = Ref::steal(PyDict_New());
    const Ref numbers = Ref::steal(PyDict_New());
    const auto note = [&](const Ref& dict, std::int32_t key, ir::ValueId id) {
      const Ref entry = Ref::steal(Py_BuildValue("ii", key, position(id)));
      if (dict && entry)
        PyDict_SetItem(dict.get(), PyTuple_GET_ITEM(entry.get(), 0),
                       PyTuple_GET_ITEM(entry.get(), 1));
    };
    for (const ir::ValueId id : graph_.inputs)
      note(held, work_.held_of_tensor[work_.tensor_of_value[id]], id);
    for (ir::ValueId id = 0; id < std::ssize(graph_.values); ++id) {
      if (graph_[id].number != ir::kNoNumber) note(numbers, graph_[id].number, id);
    }
    for (const ir::Node& node : graph_.nodes) {
      for (const ir::ValueId id : node.writes) written_.insert(graph_[id].storage);
      ir::for_each_result(graph_, node, [&](ir::ValueId id) {
        if (graph_[id].kind == ir::ValueKind::Tensor) note(made, work_.tensor_of_value[id], id);
      });
    }
    PyObject* nodes =
        list_object(graph_.nodes, [&](const ir::Node& node) { return node_data(node); });
    return Py_BuildValue("NNOOO", nodes,
                         list_object(declared_, [&](ir::ValueId id) { return value_data(id); }),
                         held.get(), made.get(), numbers.get());
  }

 private:
  std::int32_t position(ir::ValueId id) {
    const auto [entry, is_new] = positions_.try_emplace(id, declared_.size());
    if (is_new) declared_.push_back(id);
    return entry->second;
  }

  PyObject* value_data(ir::ValueId id) {
    const ir::Value& value = graph_[id];
    if (value.kind == ir::ValueKind::Scalar) return text_object("number");
    ir::TensorType fixed = value.type;
    fixed.dynamic = false;
    const std::int32_t storage =
        storages_.try_emplace(value.storage, storages_.size()).first->second;
    return Py_BuildValue("{sN sN sN sN si sN}", "dtype",
                         text_object(fixed.is_plain() ? saved::name_of(fixed.dtype) : ""), "sizes",
                         list_object(fixed.sizes, PyLong_FromLongLong), "strides",
                         list_object(fixed.strides, PyLong_FromLongLong), "dynamic",
                         PyBool_FromLong(value.type.dynamic ? 1 : 0), "storage", storage, "written",
                         PyBool_FromLong(written_.contains(value.storage) ? 1 : 0));
  }

  // What no file can hold becomes Ellipsis.
  static PyObject* constant_data(const c10::IValue& constant) {
    if (constant.isList()) return list_object(constant.toListRef(), constant_data);
    if (constant.isNone() || (constant.isTensor() && !constant.toTensor().defined()))
      return Py_NewRef(Py_None);
    if (constant.isTensor()) {
      const at::Tensor& tensor = constant.toTensor();
      if (!tensor.unsafeGetTensorImpl()->is_wrapped_number()) return bridge::wrap(tensor);
      return Py_BuildValue("{sN}", "wrapped", constant_data(ir::number_in(tensor)));
    }
    if (constant.isBool()) return PyBool_FromLong(constant.toBool() ? 1 : 0);
    if (constant.isInt()) return PyLong_FromLongLong(constant.toInt());
    if (constant.isDouble()) return PyFloat_FromDouble(constant.toDouble());
    if (constant.isComplexDouble())
      return PyComplex_FromDoubles(constant.toComplexDouble().real(),
                                   constant.toComplexDouble().imag());
    if (constant.isString()) return text_object(constant.toStringRef());
    return constant.isDevice() && constant.toDevice().is_cpu() ? text_object("cpu")
                                                               : Py_NewRef(Py_Ellipsis);
  }

  PyObject* operand_data(ir::ValueId id) {
    const ir::Value& value = graph_[id];
    if (value.kind == ir::ValueKind::Constant) return constant_data(value.constant);
    if (value.kind == ir::ValueKind::List)
      return list_object(value.items, [&](ir::ValueId item) { return operand_data(item); });
    return Py_BuildValue("{si}", "value", position(id));
  }

  PyObject* result_data(ir::ValueId id) {
    if (graph_[id].kind == ir::ValueKind::List)
      return list_object(graph_[id].items, [&](ir::ValueId item) { return result_data(item); });
    return graph_[id].kind == ir::ValueKind::Constant ? Py_NewRef(Py_None)
                                                      : PyLong_FromLong(position(id));
  }

  PyObject* call_data(const ir::Node& node, const ops::Operator& op) {
    std::size_t next = 0;
    const auto argument_data = [&](ir::ValueId id) {
      const bool is_dtype =
          op.schema().arguments()[next++].real_type()->str().starts_with("ScalarType");
      const c10::IValue& constant = graph_[id].constant;
      return is_dtype && constant.isInt() ? text_object(saved::name_of(constant.toScalarType()))
                                          : operand_data(id);
    };
    const std::string name = op.name();
    return Py_BuildValue(
        "{sN sN sN sN si sz}", "call", text_object(name.substr(name.rfind(':') + 1)), "operands",
        list_object(node.inputs, argument_data), "results",
        list_object(node.outputs, [&](ir::ValueId id) { return result_data(id); }), "derivable",
        PyBool_FromLong(node.derivable ? 1 : 0), "site", node.site, "objection",
        node.effect == ir::Effect::Custom ? "may run Python" : saved::objection_to(op));
  }

  PyObject* node_data(const ir::Node& node) {
    if (node.op) return call_data(node, *node.op);
    if (node.kind == ir::NodeKind::Check) {
      return Py_BuildValue("{si sN si}", "check", position(node.inputs[0]), "equals",
                           operand_data(node.inputs[1]), "site", node.site);
    }
    return Py_BuildValue("{sN sN si si}", "compute",
                         text_object(ir::kComputeNames[static_cast<std::size_t>(node.compute)]),
                         "operands",
                         list_object(node.inputs, [&](ir::ValueId id) { return operand_data(id); }),
                         "result", position(node.outputs[0]), "site", node.site);
  }

  const ir::TensorWork& work_;
  const ir::Graph& graph_;
  std::vector<ir::ValueId> declared_;
  std::unordered_map<ir::ValueId, std::int32_t> positions_;
  std::unordered_map<std::int32_t, std::int32_t> storages_;
  std::unordered_set<std::int32_t> written_;  // storages
};

PyObject* script_operand_data(const trace::Operand& operand) {
  constexpr const char* kKinds[] = {"null", "constant", "held", "temporary", "tensor", "number"};
  return Py_BuildValue("siO", kKinds[static_cast<int>(operand.kind)], operand.index,
                       or_none(operand.constant));
}

PyObject* script_data(const trace::Script& script) {
  constexpr const char* kActions[] = {
      "call",   "tuple",    "list",      "dict",        "function", "generator", "instance dict",
      "append", "set item", "set field", "set through", "advance",  "keep"};
  static_assert(std::size(kActions) == static_cast<std::size_t>(trace::Action::Keep) + 1);
  return list_object(script, [&](const trace::Statement& each) {
    return Py_BuildValue("sLN", kActions[static_cast<int>(each.action)],
                         static_cast<long long>(each.number),
                         list_object(each.operands, script_operand_data));
  });
}

PyObject* links_data(const std::vector<trace::Epoch::Link>& links) {
  return list_object(links,
                     [](const auto& link) { return Py_BuildValue("ii", link.first, link.second); });
}

// Why it cannot be saved, and where.
PyObject* obstacle_data(const trace::Recording& recording) {
  for (const trace::Barrier& barrier : recording.barriers) {
    if (barrier.epoch == 0) continue;
    const bool is_cut = barrier.call && barrier.call->is_cut;
    return Py_BuildValue("sN", is_cut ? "cut" : "real call",
                         line_data(recording.sites[barrier.site]));
  }
  if (const std::optional<trace::Junction>& end = recording.junction)
    return Py_BuildValue("sN", "cut", line_data({.user_code = end->code, .user_unit = end->unit}));
  return Py_BuildValue("sO", recording.differentiates ? "backward" : "too long", Py_None);
}

}  // namespace

Ref traces_to_save(const Cache& cache, PyObject* target) {
  const cpython::PausedCollector no_finalisers;  // one could call the callable, and drop an entry
  Ref all = Ref::steal(PyList_New(0));
  for (const Entry* entry : cache.entries()) {
    if (!all || !entry->trace || entry->guards().steps[0].number != 0) continue;
    const trace::Recording& recording = entry->trace->recording();
    GuardWalk walk(recording.guards());
    if (recording.lost_an_operator() || !walk.holds(target)) continue;
    const replay::Original* original = entry->trace->original();
    const Ref data = Ref::steal(
        original == nullptr
            ? obstacle_data(recording)
            : Py_BuildValue("NNNNNNN", walk.data(), GraphExport(*original->work).data(),
                            links_data(original->taken), links_data(recording.epochs[0].numbers),
                            list_object(original->scripts, script_data),
                            script_operand_data(original->result),
                            list_object(recording.sites, line_data)));
    if (!data || PyList_Append(all.get(), data.get()) < 0) return {};
  }
  return all;
}

}  // namespace slipstream::entry
