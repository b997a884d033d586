#include "exec/backend.h"

#include <ATen/ops/empty_strided.h>
#include <c10/core/GradMode.h>

#include <algorithm>
#include <span>
#include <unordered_map>
#include <unordered_set>

#include "bridge/torch_objects.h"
#include "exec/tensor/boxed.h"
#include "exec/tensor/general.h"
#include "ir/compute.h"

namespace slipstream::exec {

using cpython::Ref;
using ir::ValueId;
using ir::ValueKind;

namespace {

// A task's program may run on any thread.
class HeldInterpreter {
 public:
  HeldInterpreter() : state_(PyGILState_Ensure()) {}
  HeldInterpreter(const HeldInterpreter&) = delete;
  HeldInterpreter& operator=(const HeldInterpreter&) = delete;
  ~HeldInterpreter() { PyGILState_Release(state_); }

 private:
  PyGILState_STATE state_;
};

Ref take_error() {
  PyObject* type = nullptr;
  PyObject* error = nullptr;
  PyObject* traceback = nullptr;
  PyErr_Fetch(&type, &error, &traceback);
  PyErr_NormalizeException(&type, &error, &traceback);
  if (traceback != nullptr) PyException_SetTraceback(error, traceback);
  Py_XDECREF(type);
  Py_XDECREF(traceback);
  return Ref::steal(error);
}

template <class Range, class Convert>
Ref list_of(const Range& range, Convert convert) {
  Ref list = Ref::steal(PyList_New(0));
  for (const auto& each : range) {
    const Ref item = list ? convert(each) : Ref();
    if (!item || PyList_Append(list.get(), item.get()) < 0) return {};
  }
  return list;
}

// Each method gives null, or false, with an error set.
class FxWriter {
 public:
  FxWriter(const ir::Graph& graph, PyObject* fx) : graph_(graph), fx_(fx) {}

  bool write(std::span<const ValueId> inputs, std::span<const ir::Node> nodes,
             std::span<const ValueId> outputs) {
    for (const ValueId id : inputs) {
      if (!(nodes_[id] = Ref::steal(PyObject_CallMethod(fx_, "add_input", nullptr)))) return false;
    }
    if (!std::ranges::all_of(nodes, [&](const ir::Node& node) { return add(node); })) return false;
    const Ref results = list_of(outputs, [&](ValueId id) { return nodes_.at(id); });
    return results && Ref::steal(PyObject_CallMethod(fx_, "finish", "O", results.get()));
  }

 private:
  Ref operand(ValueId id, const c10::Argument& argument) {
    const ir::Value& value = graph_[id];
    if (value.kind == ValueKind::Tensor) return nodes_.at(id);
    if (value.kind == ValueKind::Constant)
      return Ref::steal(bridge::to_object(value.constant, argument));
    return list_of(value.items, [&](ValueId item) { return operand(item, argument); });
  }

  bool add(const ir::Node& node) {
    const c10::FunctionSchema& schema = node.op->schema();
    std::size_t position = 0;
    const Ref arguments = list_of(
        node.inputs, [&](ValueId id) { return operand(id, schema.arguments()[position++]); });
    const Ref call =
        Ref::steal(arguments ? PyObject_CallMethod(fx_, "add_call", "ssO", schema.name().c_str(),
                                                   schema.overload_name().c_str(), arguments.get())
                             : nullptr);
    return call && (node.outputs.size() == 1 ? define(node.outputs[0], call)
                                             : define_each(node.outputs, call));
  }

  bool define(ValueId id, const Ref& node) {
    nodes_[id] = node;
    return define_each(graph_[id].items, node);
  }

  bool define_each(std::span<const ValueId> ids, const Ref& sequence) {
    for (Py_ssize_t index = 0; index < std::ssize(ids); ++index) {
      const Ref item =
          Ref::steal(PyObject_CallMethod(fx_, "add_item", "On", sequence.get(), index));
      if (!item || !define(ids[index], item)) return false;
    }
    return true;
  }

  const ir::Graph& graph_;
  PyObject* fx_;
  std::unordered_map<ValueId, Ref> nodes_;
};

}  // namespace

// Neighbouring nodes that make one FX graph. All but its constructor needs the GIL.
class FxPiece {
 public:
  FxPiece(Backend& backend, const ir::Graph& graph, std::span<const ir::Node> nodes,
          const bridge::ThreadState& state)
      : backend_(backend), graph_(graph), nodes_(nodes), state_(state) {
    state_.grad_enabled = nodes[0].grad_enabled;
  }

  void compile_ahead(const std::function<at::Tensor(const ir::Value&)>& example) {
    const c10::AutoGradMode mode(state_.grad_enabled);
    if (bridge::ThreadState::current() != state_) return;
    compile(list_of(inputs, [&](ValueId id) {
      const ir::TensorType& type = graph_[id].type;
      at::Tensor tensor = example(graph_[id]);
      if (!tensor.defined()) {
        tensor =
            at::empty_strided(type.sizes, type.strides, at::dtype(type.dtype).device(type.device));
        tensor
            .as_strided({static_cast<std::int64_t>(tensor.storage().nbytes() / tensor.itemsize())},
                        {1})
            .zero_();
        tensor.set_requires_grad(type.requires_grad);
      }
      return Ref::steal(bridge::wrap(tensor));
    }));
  }

  bool run(Registers registers, torch::jit::Stack& stack, Host& host) {
    c10::GradMode::set_enabled(state_.grad_enabled);
    Ref error;
    if (!failed_) {
      const Ref arguments = list_of(
          inputs, [&](ValueId id) { return Ref::steal(bridge::wrap(registers[id].toTensor())); });
      if (callable_ == nullptr) compile(arguments);
      if (!failed_ && call(arguments, registers)) return true;
      if (!failed_) error = take_error();
    }
    // The error is the back end's only if the operators themselves raise none.
    for (const ir::Node& node : nodes_) {
      if (!run_boxed(graph_, node, registers, stack, host)) return false;
    }
    if (error) {
      PyErr_SetObject(PyExceptionInstance_Class(error.get()), error.get());
      // An interrupt is no fault of the graph's.
      failed_ = PyErr_ExceptionMatches(PyExc_Exception) != 0;
      backend_.blame(fx_);
    }
    return true;
  }

  [[nodiscard]] std::size_t size() const { return nodes_.size(); }

  std::vector<ValueId> inputs;
  std::vector<ValueId> outputs;

 private:
  void compile(const Ref& examples) {
    if (stands_alone_.empty()) find_lone_outputs();
    fx_ = backend_.keep(
        Ref::steal(examples ? PyObject_CallNoArgs(backend_.new_graph_.get()) : nullptr));
    if (fx_ != nullptr && FxWriter(graph_, fx_).write(inputs, nodes_, outputs)) {
      callable_ =
          backend_.keep(Ref::steal(PyObject_CallMethod(fx_, "compile", "O", examples.get())));
    }
    failed_ = callable_ == nullptr;
    if (failed_) backend_.blame(fx_);
  }

  bool call(const Ref& arguments, Registers registers) {
    const Ref given = Ref::steal(
        arguments ? PyObject_Vectorcall(callable_, PySequence_Fast_ITEMS(arguments.get()),
                                        inputs.size(), nullptr)
                  : nullptr);
    if (!given) return false;
    if ((!PyTuple_Check(given.get()) && !PyList_Check(given.get())) ||
        Py_SIZE(given.get()) != std::ssize(outputs)) {
      PyErr_Format(PyExc_TypeError, "expected a sequence of %zu tensors as its result",
                   outputs.size());
      return false;
    }
    for (std::size_t i = 0; i < outputs.size(); ++i) {
      PyObject* object = PySequence_Fast_GET_ITEM(given.get(), i);
      const bool is_tensor = bridge::is_plain_tensor(Py_TYPE(object));
      const bool must_copy = is_tensor && stands_alone_[i] && is_kept(given.get(), object);
      const at::Tensor result =
          is_tensor ? as_recorded(bridge::unwrap(object), graph_[outputs[i]].type, must_copy)
                    : at::Tensor();
      if (!result.defined()) {
        PyErr_Format(PyExc_TypeError, "result %zu is not a tensor of the type that eager gives", i);
        return false;
      }
      registers[outputs[i]] = result;
    }
    return true;
  }

  // Whether the back end still holds the result, and so may write its next one there. Autograd
  // holds results too, and notices a write itself.
  static bool is_kept(PyObject* results, PyObject* object) {
    const at::Tensor& tensor = bridge::unwrap(object);
    if (tensor.requires_grad() || !tensor.has_storage()) return false;
    const bool has_base = tensor.is_view();
    return Py_REFCNT(results) > 1 || Py_REFCNT(object) > 1 || tensor.use_count() > 1 ||
           (has_base && tensor._base().use_count() > 1) ||
           tensor.storage().use_count() > (has_base ? 2U : 1U);
  }

  void find_lone_outputs() {
    std::unordered_map<std::int32_t, int> sharers;
    for (const auto* ids : {&inputs, &outputs}) {
      for (const ValueId id : *ids) ++sharers[graph_[id].storage];
    }
    for (const ValueId id : outputs) {
      const ir::TensorType& type = graph_[id].type;
      const bool is_expanded = std::ranges::count(type.strides, 0) != 0;
      stands_alone_.push_back(sharers[graph_[id].storage] == 1 && !is_expanded);
    }
  }

  // A back end may choose other strides. Undefined if more than those differ.
  static at::Tensor as_recorded(const at::Tensor& tensor, const ir::TensorType& type,
                                bool must_copy) {
    if (!must_copy && type.matches(tensor)) return tensor;
    if (!tensor.sizes().equals(type.sizes) || tensor.scalar_type() != type.dtype) return {};
    const at::Tensor restrided =
        !must_copy && same_steps(tensor, type)
            ? tensor.as_strided(type.sizes, type.strides)
            : at::empty_strided(type.sizes, type.strides, tensor.options()).copy_(tensor);
    return type.matches(restrided) ? restrided : at::Tensor();
  }

  static bool same_steps(const at::Tensor& tensor, const ir::TensorType& type) {
    for (std::int64_t dim = 0; dim < tensor.dim(); ++dim) {
      if (type.sizes[dim] > 1 && tensor.stride(dim) != type.strides[dim]) return false;
    }
    return true;
  }

  Backend& backend_;
  const ir::Graph& graph_;
  std::span<const ir::Node> nodes_;
  bridge::ThreadState state_;
  PyObject* fx_ = nullptr;
  PyObject* callable_ = nullptr;
  std::vector<bool> stands_alone_;  // for each output: a copy could take its place
  bool failed_ = false;
};

// FX graphs, and between them the checks and whatever else depends on data or on changing numbers.
class BackendProgram final : public Program {
 public:
  BackendProgram(std::shared_ptr<Backend> backend, ir::Graph graph,
                 const bridge::ThreadState& state)
      : backend_(std::move(backend)), graph_(std::move(graph)), last_read_(graph_.values.size()) {
    for (std::size_t index = 0; index < graph_.nodes.size(); ++index) {
      const ir::Node& node = graph_.nodes[index];
      node.for_each_read(graph_, [&](ValueId id) { last_read_[id] = index; });
      if (!node.op && node.compute == ir::Compute::Wrap) wrapped_.insert(node.outputs[0]);
    }
    for (const ValueId id : graph_.outputs) last_read_[id] = graph_.nodes.size();
    for (std::size_t first = 0; first < graph_.nodes.size();) first = add_step(first, state);
  }

  bool run(const at::Tensor* const* inputs, at::Tensor* outputs, Host& host) const override {
    const HeldInterpreter held;
    c10::SmallVector<c10::IValue, 16> registers(graph_.values.size());
    for (std::size_t i = 0; i < graph_.inputs.size(); ++i) registers[graph_.inputs[i]] = *inputs[i];
    torch::jit::Stack stack;
    for (const Step& step : steps_) {
      if (!(step.piece ? step.piece->run(registers, stack, host)
                       : run_boxed(graph_, graph_.nodes[step.node], registers, stack, host))) {
        return false;
      }
      for (const ValueId id : step.last_uses) registers[id] = c10::IValue();
    }
    for (const ValueId id : graph_.outputs) *outputs++ = std::move(registers[id]).toTensor();
    return true;
  }

  [[nodiscard]] std::string describe() const override {
    std::string text = ir::to_string(graph_);
    for (const Step& step : steps_) {
      if (step.piece)
        text += c10::str("nodes ", step.node, " to ", step.node + step.piece->size() - 1,
                         " are one FX graph\n");
    }
    return text;
  }

 private:
  struct Step {
    std::size_t node = 0;  // the first
    std::shared_ptr<FxPiece> piece;
    std::vector<ValueId> last_uses;
  };

  // A graph writes only to what it has made, so it can be run again if the back end fails.
  [[nodiscard]] bool suits_fx(const ir::Node& node,
                              const std::unordered_set<std::int32_t>& own) const {
    bool fits = node.op && node.op->schema().name().starts_with("aten::") && !node.reads_data &&
                !node.varies && std::ranges::all_of(node.writes, [&](ValueId id) {
                  return own.contains(graph_[id].storage);
                });
    const auto check = [&](ValueId id) {
      fits &=
          graph_[id].kind != ValueKind::Scalar && !graph_[id].type.loose && !wrapped_.contains(id);
    };
    node.for_each_read(graph_, check);
    ir::for_each_result(graph_, node, check);
    return fits;
  }

  // Gives the node that follows the step.
  std::size_t add_step(std::size_t first, const bridge::ThreadState& state) {
    std::unordered_set<std::int32_t> given;  // storages, as is the next
    std::unordered_set<std::int32_t> own;
    std::unordered_set<ValueId> met;
    std::vector<ValueId> read;
    std::vector<ValueId> made;
    const auto meet = [&](const ir::Node& node) {
      node.for_each_read(graph_, [&](ValueId id) {
        if (graph_[id].kind != ValueKind::Tensor || !met.insert(id).second) return;
        read.push_back(id);
        given.insert(graph_[id].storage);
      });
      ir::for_each_result(graph_, node, [&](ValueId id) {
        if (graph_[id].kind != ValueKind::Tensor || !met.insert(id).second) return;
        made.push_back(id);
        if (!given.contains(graph_[id].storage)) own.insert(graph_[id].storage);
      });
    };
    const std::span<const ir::Node> nodes = graph_.nodes;
    std::size_t end = first;
    while (end < nodes.size() && suits_fx(nodes[end], own) &&
           nodes[end].grad_enabled == nodes[first].grad_enabled) {
      meet(nodes[end++]);
    }
    Step& step = steps_.emplace_back(Step{first});
    if (end == first) {
      meet(nodes[end++]);
    } else {
      step.piece =
          std::make_shared<FxPiece>(*backend_, graph_, nodes.subspan(first, end - first), state);
      step.piece->inputs = std::move(read);
      std::ranges::copy_if(made, std::back_inserter(step.piece->outputs),
                           [&](ValueId id) { return last_read_[id] >= end; });
    }
    std::ranges::copy_if(met, std::back_inserter(step.last_uses),
                         [&](ValueId id) { return last_read_[id] < end; });
    return end;
  }

  friend class Backend;

  std::shared_ptr<Backend> backend_;
  ir::Graph graph_;
  std::vector<std::size_t> last_read_;  // for each value, a node
  std::unordered_set<ValueId> wrapped_;
  std::vector<Step> steps_;
};

Planner Backend::planner(const bridge::ThreadState& state) {
  return [self = shared_from_this(), state](ir::Graph graph) -> std::unique_ptr<Program> {
    if (ir::is_general(graph)) {
      return make_general(std::move(graph), [self, state](ir::Graph fixed) {
        return std::make_unique<BackendProgram>(self, std::move(fixed), state);
      });
    }
    auto program = std::make_unique<BackendProgram>(self, std::move(graph), state);
    for (const BackendProgram::Step& step : program->steps_) self->waiting_.push_back(step.piece);
    return program;
  };
}

void Backend::compile_waiting(const std::function<at::Tensor(const ir::Value&)>& example) {
  for (const std::weak_ptr<FxPiece>& waiting : std::exchange(waiting_, {})) {
    if (const std::shared_ptr<FxPiece> piece = waiting.lock()) piece->compile_ahead(example);
  }
}

void Backend::blame(PyObject* graph) {
  Ref error = take_error();
  if (graph != nullptr && PyErr_GivenExceptionMatches(error.get(), PyExc_Exception) != 0) {
    error = Ref::steal(PyObject_CallMethod(graph, "blame", "(O)", error.get()));
    if (!error) error = take_error();
  }
  if (!error_) error_ = std::move(error);
}

void Backend::raise_error() {
  const Ref error = std::exchange(error_, {});
  PyErr_SetObject(PyExceptionInstance_Class(error.get()), error.get());
}

int Backend::traverse(visitproc visit, void* arg) const {
  Py_VISIT(new_graph_.get());
  Py_VISIT(error_.get());
  for (const Ref& object : kept_) Py_VISIT(object.get());
  return 0;
}

}  // namespace slipstream::exec
