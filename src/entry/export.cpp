#include "entry/export.h"

#include <algorithm>
#include <string>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "cpython/lists.h"
#include "entry/callees.h"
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

constexpr const char* kGuardsCapsule = "slipstream.guards";

// A copy, since the trace may be dropped while Python code runs.
struct KeptGuards {
  guards::Program program;
  Ref constants;
};

PyObject* guards_capsule(const guards::Program& program, const Ref& constants) {
  const auto free = [](PyObject* capsule) {
    delete static_cast<KeptGuards*>(PyCapsule_GetPointer(capsule, kGuardsCapsule));
  };
  auto* kept = new KeptGuards{program, Ref::borrow(constants.get())};
  PyObject* capsule = PyCapsule_New(kept, kGuardsCapsule, free);
  if (capsule == nullptr) delete kept;
  return capsule;
}

// Runs the steps that look at real objects, and leaves to Python those that lead from a stand-in.
class GuardWalk {
 public:
  GuardWalk(const guards::Program& guards, PyTypeObject* stand_in)
      : slots(guards.slots), guards_(guards), stand_in_(stand_in), is_given_(guards.slots) {}

  std::vector<PyObject*> slots;

  bool holds() {
    return std::ranges::all_of(guards_.steps,
                               [&](const guards::Step& step) { return follow(step); });
  }

  [[nodiscard]] PyObject* data() const {
    const guards::Paths paths(guards_, guards_.steps.size());
    const auto step_data = [&](const guards::Step& step) {
      const bool has_object = step.test < Test::Signature;
      const std::vector<guards::Slot> none;
      return Py_BuildValue(
          "ssiiiiiOONNO", name_of(step.source), name_of(step.test), step.from, step.into,
          step.number, step.count, step.site, or_none(step.key), or_none(step.expected),
          text_object(has_object ? paths.of(step) : ""),
          list_object(step.test == Test::Distinct ? step.detail->slots : none, PyLong_FromLong),
          or_none(found_[&step - guards_.steps.data()]));
    };
    return Py_BuildValue(
        "NN", list_object(guards_.steps, step_data),
        list_object(slots, [](PyObject* each) { return Py_NewRef(or_none(each)); }));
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

  [[nodiscard]] bool is_stand_in(PyObject* object) const {
    return object != nullptr && PyObject_TypeCheck(object, stand_in_);
  }

  [[nodiscard]] bool is_given(guards::Slot slot) const {
    return slot != guards::kNoSlot && (is_given_[slot] || is_stand_in(slots[slot]));
  }

  bool follow(const guards::Step& step) {
    PyObject*& found = found_.emplace_back();
    if (step.test >= Test::Signature) return true;
    if (!is_given(step.from)) {
      PyObject* object = guards::fetch(step, slots.data());
      if (is_stand_in(object)) found = object;
    }
    const bool is_left = found != nullptr || is_given(step.from);
    if (is_left && step.into != guards::kNoSlot)
      std::fill_n(is_given_.begin() + step.into, step.test == Test::Entries ? 2 * step.count : 1,
                  true);
    const bool compares = step.test == Test::SameAs || step.test == Test::NotSameAs;
    // An argument that was also a part of the model is no case that a caller could repeat.
    if (compares && is_given(step.count) != is_left) return step.test == Test::NotSameAs;
    return is_left || guards::run({&step, 1}, {}, slots.data());
  }

  const guards::Program& guards_;
  PyTypeObject* stand_in_;
  std::vector<bool> is_given_;
  std::vector<PyObject*> found_;  // for each step, any stand-in that it finds in a real object
};

// Numbers only the values that the file declares: tensors, and numbers that vary.
class GraphExport {
 public:
  explicit GraphExport(const ir::TensorWork& work) : work_(work), graph_(work.graph) {}

  PyObject* data() {
    PyObject* inputs = list_object(graph_.inputs, [&](ir::ValueId id) {
      return Py_BuildValue("ii", position(id), work_.held_of_tensor[work_.tensor_of_value[id]]);
    });
    const Ref made = Ref::steal(PyDict_New());
    const Ref numbers = Ref::steal(PyDict_New());
    const Ref older = Ref::steal(PyDict_New());  // for a result that is one of its own operands
    const auto note = [&](const Ref& dict, std::int32_t key, ir::ValueId id) {
      const Ref entry = Ref::steal(Py_BuildValue("ii", key, position(id)));
      if (dict && entry)
        PyDict_SetDefault(dict.get(), PyTuple_GET_ITEM(entry.get(), 0),
                          PyTuple_GET_ITEM(entry.get(), 1));
    };
    for (ir::ValueId id = 0; id < std::ssize(graph_.values); ++id) {
      if (graph_[id].number != ir::kNoNumber) note(numbers, graph_[id].number, id);
    }
    for (const ir::Node& node : graph_.nodes) {
      for (const ir::ValueId id : node.writes) written_.insert(graph_[id].storage);
      ir::for_each_result(graph_, node, [&](ir::ValueId id) {
        if (graph_[id].kind != ir::ValueKind::Tensor) return;
        note(made, work_.tensor_of_value[id], id);
        node.for_each_read(graph_, [&](ir::ValueId operand) {
          if (graph_[operand].kind == ir::ValueKind::Tensor &&
              work_.tensor_of_value[operand] == work_.tensor_of_value[id])
            note(older, position(id), operand);
        });
      });
    }
    PyObject* nodes =
        list_object(graph_.nodes, [&](const ir::Node& node) { return node_data(node); });
    return Py_BuildValue("NNONOO", nodes,
                         list_object(declared_, [&](ir::ValueId id) { return value_data(id); }),
                         older.get(), inputs, made.get(), numbers.get());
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
    if (barrier.epoch != 0 && !(barrier.call && barrier.call->is_cut))
      return Py_BuildValue("sN", "real call", line_data(recording.sites[barrier.site]));
  }
  if (const std::optional<trace::Junction>& end = recording.junction; end && end->heads_loop())
    return Py_BuildValue("sN", "loop", line_data({.user_code = end->code, .user_unit = end->unit}));
  return Py_BuildValue("sO", recording.differentiates ? "backward" : "too long", Py_None);
}

PyObject* barrier_data(const replay::Original::Stop& barrier) {
  const std::optional<trace::RealCall>& call = barrier.call;
  return Py_BuildValue("niNN", barrier.first_node, barrier.site, script_data(barrier.commit),
                       call ? Py_BuildValue("NOi", list_object(call->operands, script_operand_data),
                                            or_none(call->keyword_names), call->result)
                            : Py_NewRef(Py_None));
}

PyObject* junction_data(const std::optional<trace::Junction>& end) {
  if (!end) return Py_NewRef(Py_None);
  return Py_BuildValue("OinNN", end->code, end->unit, end->slots,
                       list_object(end->assigned, PyLong_FromSize_t),
                       list_object(end->cleared, PyLong_FromSize_t));
}

PyObject* work_data(const trace::Recording& recording, const replay::Original& original) {
  const auto epoch_data = [&](const replay::Original::Links& links) {
    const trace::Epoch& epoch = recording.epochs[&links - original.epochs.data()];
    return Py_BuildValue("NNNN", guards_capsule(epoch.guards, recording.constants),
                         links_data(links.given), links_data(links.taken),
                         links_data(epoch.numbers));
  };
  return Py_BuildValue(
      "NNNNNNN", GraphExport(*original.work).data(), list_object(original.epochs, epoch_data),
      list_object(original.barriers, barrier_data), script_data(original.result.script),
      script_operand_data(original.result.value), junction_data(recording.junction),
      list_object(recording.sites, line_data));
}

}  // namespace

Ref traces_to_save(const Cache& cache, PyObject* callee, PyObject* code, int unit) {
  const cpython::PausedCollector no_finalisers;  // one could call the callable, and drop an entry
  const Cache* owner = callee == nullptr ? &cache : nullptr;
  for (const Callees::Callee& each : cache.callees()->all()) {
    if (each.code.get() == callee) owner = each.cache.get();
  }
  const Anchor* anchor = owner != nullptr ? owner->find_anchor(code, unit) : nullptr;
  Ref all = Ref::steal(PyList_New(0));
  if (anchor == nullptr) return all;
  for (const std::unique_ptr<Entry>& entry : anchor->entries()) {
    if (!all || !entry->trace || entry->trace->recording().lost_an_operator()) continue;
    const trace::Recording& recording = entry->trace->recording();
    const guards::Step& signature = recording.guards().steps[0];
    const replay::Original* original = entry->trace->original();
    const Ref data = Ref::steal(Py_BuildValue(
        "iONN", signature.count, or_none(signature.key),
        guards_capsule(recording.guards(), recording.constants),
        original != nullptr ? work_data(recording, *original) : obstacle_data(recording)));
    if (!data || PyList_Append(all.get(), data.get()) < 0) return {};
  }
  return all;
}

PyObject* walk_guards(PyObject* /*module*/, PyObject* args) {
  PyObject* capsule = nullptr;
  PyObject* given = nullptr;
  PyTypeObject* stand_in = nullptr;
  if (PyArg_ParseTuple(args, "OO!O!:walk_guards", &capsule, &PyDict_Type, &given, &PyType_Type,
                       &stand_in) == 0)
    return nullptr;
  const auto* kept = static_cast<KeptGuards*>(PyCapsule_GetPointer(capsule, kGuardsCapsule));
  if (kept == nullptr) return nullptr;
  const cpython::PausedCollector no_finalisers;  // one could free what a slot borrows
  GuardWalk walk(kept->program, stand_in);
  for (std::size_t slot = 0; slot < walk.slots.size(); ++slot) {
    const Ref key = Ref::steal(PyLong_FromSize_t(slot));
    if (!key) return nullptr;
    walk.slots[slot] = PyDict_GetItem(given, key.get());
  }
  return walk.holds() ? walk.data() : Py_NewRef(Py_None);
}

}  // namespace slipstream::entry
