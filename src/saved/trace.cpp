#include "saved/trace.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/ops/empty_strided.h>

#include <algorithm>
#include <mutex>
#include <unordered_set>

#include "compile/pipeline.h"
#include "ir/compute.h"
#include "runtime/derivative.h"
#include "saved/errors.h"
#include "saved/read_graph.h"

namespace slipstream::saved {
namespace {

constexpr std::int32_t kNowhere = -1;
// So much is copied sooner than a call's checks are looked through.
constexpr std::size_t kSmallBackup = std::size_t{1} << 16;

// The same elements, with no history, and usable outside inference mode.
at::Tensor plain_alias(const at::Tensor& tensor) {
  at::Tensor alias = at::detail::make_tensor<c10::TensorImpl>(
      c10::Storage(tensor.storage()), c10::DispatchKeySet(c10::DispatchKey::CPU), tensor.dtype());
  alias.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(),
                                                     tensor.storage_offset());
  return alias;
}

// A view that can be copied into, even if some of the tensor's elements share their memory.
at::Tensor memory_of(const at::Tensor& tensor) {
  if (at::has_internal_overlap(tensor) != at::MemOverlap::Yes) return tensor;
  return tensor.as_strided({ir::TensorType::of(tensor).span_in_bytes() / tensor.element_size()},
                           {1});
}

bool is_usable(const at::Tensor& tensor) {
  if (!tensor.defined() || tensor.layout() != c10::kStrided || tensor.is_nested()) return false;
  const ir::TensorType type = ir::TensorType::of(tensor);
  return type.is_plain() && std::cmp_greater_equal(tensor.storage().nbytes(),
                                                   type.span_in_bytes() + (tensor.storage_offset() *
                                                                           tensor.element_size()));
}

}  // namespace

class Trace::Call {
 public:
  Call(const Trace& trace, std::span<at::Tensor> weights)
      : trace_(trace),
        graph_(trace.graph_),
        weights_(weights),
        tensors_(graph_.inputs.size() + graph_.outputs.size()),
        inputs_(graph_.inputs.size()),
        identities_(trace.distinct_.empty() ? 0 : inputs_.size()),
        numbers_(trace.numbers_) {}

  std::optional<Miss> run(std::span<const c10::IValue> given, c10::IValue& result) {
    for (std::size_t index = 0; index < given.size(); ++index) {
      const Tree& leaf = *trace_.leaves_[index];
      if (const char* detail = bind(leaf, given[index]))
        return Miss{&leaf, detail, leaf.site, index + 1};
    }
    for (const std::size_t index : trace_.handed_back_) {
      if (!given[index].isTensor() || !is_usable(given[index].toTensor()))
        return Miss{trace_.leaves_[index], "", trace_.leaves_[index]->site, index + 1};
    }
    for (const auto& [weight, id] : trace_.weights_) {
      if (trace_.has_state_ && !graph_[id].type.matches(weights_[weight]))
        return Miss{nullptr, "the program's state has other sizes than it was recorded with"};
      inputs_[trace_.places_[id]] = &weights_[weight];
    }
    if (has_one_tensor_twice())
      return Miss{nullptr, "two arguments are one tensor, and were recorded as two", 0,
                  given.size()};

    runtime::EngineHost host;
    host.numbers = numbers_.data();
    if (trace_.draws_ || !trace_.written_.empty()) back_up();
    if (!trace_.program_->run(inputs_.data(), tensors_.data() + inputs_.size(), host)) {
      undo();
      const char* detail = host.mistyped ? "a result has other sizes than the recorded one"
                                         : "a check of a size or of data goes the other way";
      return Miss{nullptr, detail, host.site, given.size() + 1 + host.site};
    }
    result = build(trace_.result_, given);
    update_state();
    return std::nullopt;
  }

 private:
  [[nodiscard]] const at::Tensor& tensor(ir::ValueId id) const {
    const std::size_t place = trace_.places_[id];
    return place < inputs_.size() ? *inputs_[place] : tensors_[place];
  }

  // Null if it fits.
  const char* bind(const Tree& leaf, const c10::IValue& given) {
    if (leaf.kind == Tree::Kind::Any) return nullptr;
    if (leaf.kind == Tree::Kind::Literal)
      return is_same_literal(leaf.literal, given) ? nullptr : "";
    const ir::Value& value = graph_[leaf.value];
    if (value.kind == ir::ValueKind::Tensor)
      return given.isTensor()
                 ? bind_tensor(trace_.places_[leaf.value], value.type, given.toTensor())
                 : "";
    const std::optional<ir::Number> number = ir::to_number(given);
    if (!number || number->kind != ir::to_number(leaf.literal).value_or(ir::Number()).kind)
      return "";
    numbers_[value.number] = *number;
    return nullptr;
  }

  const char* bind_tensor(std::size_t place, const ir::TensorType& type, const at::Tensor& given) {
    if (!is_usable(given)) return "";
    if (const at::Tensor* earlier = inputs_[place]) {
      const bool is_same = earlier->const_data_ptr() == given.const_data_ptr() &&
                           earlier->dtype() == given.dtype() && earlier->sizes() == given.sizes() &&
                           earlier->strides() == given.strides();
      return is_same ? nullptr
                     : ", and the very tensor that an earlier argument is, as when it was recorded";
    }
    inputs_[place] = &given;
    if (!trace_.distinct_.empty()) identities_[place] = given.unsafeGetTensorImpl();
    if (type.matches(given)) return nullptr;
    const at::Tensor& own = *(inputs_[place] = &(tensors_[place] = plain_alias(given)));
    if (type.matches(own)) return nullptr;
    if (own.scalar_type() != type.dtype || !own.sizes().equals(type.sizes)) return "";
    const at::Tensor arranged = at::empty_strided(type.sizes, type.strides, own.options());
    // A copy would miss a write, also one through another argument.
    if (trace_.writes_argument_ || !arranged.is_non_overlapping_and_dense())
      return ", and the recorded strides";
    tensors_[place] = arranged.copy_(own);
    return nullptr;
  }

  [[nodiscard]] bool has_one_tensor_twice() const {
    c10::SmallVector<const void*, 8> all;
    for (const ir::ValueId id : trace_.distinct_) all.push_back(identities_[trace_.places_[id]]);
    std::ranges::sort(all);
    return std::ranges::adjacent_find(all) != all.end();
  }

  // No Python code can take over from a failed check, so what precedes one must be undone.
  void back_up() {
    std::size_t bytes = 0;
    for (const std::size_t place : trace_.written_) bytes += inputs_[place]->nbytes();
    if (bytes > kSmallBackup && !compile::may_fail_after_an_effect(graph_, inputs_, numbers_))
      return;
    for (const std::size_t place : trace_.written_)
      backups_.push_back(memory_of(*inputs_[place]).clone());
    if (!trace_.draws_) return;
    at::Generator generator = at::detail::getDefaultCPUGenerator();
    const std::scoped_lock lock(generator.mutex());
    random_state_ = generator.get_state();
  }

  void undo() const {
    for (std::size_t index = 0; index < backups_.size(); ++index)
      memory_of(*inputs_[trace_.written_[index]]).copy_(backups_[index]);
    if (!random_state_.defined()) return;
    at::Generator generator = at::detail::getDefaultCPUGenerator();
    const std::scoped_lock lock(generator.mutex());
    generator.set_state(random_state_);
  }

  [[nodiscard]] c10::IValue build(const Tree& tree, std::span<const c10::IValue> given) const {
    using Kind = Tree::Kind;
    if (tree.kind == Kind::Value) {
      const ir::NumberId number = graph_[tree.value].number;
      return number != ir::kNoNumber ? ir::to_ivalue(numbers_[number]) : tensor(tree.value);
    }
    if (tree.kind == Kind::Any) return given[tree.leaf];
    if (tree.kind < Kind::Tuple) return tree.literal;
    std::vector<c10::IValue> items;
    items.reserve(tree.items.size());
    for (const Tree& item : tree.items) items.push_back(build(item, given));
    if (tree.kind == Kind::Tuple) return c10::ivalue::Tuple::create(std::move(items));
    if (tree.kind == Kind::List) {
      c10::impl::GenericList list(c10::AnyType::get());
      for (c10::IValue& item : items) list.push_back(std::move(item));
      return list;
    }
    c10::impl::GenericDict dict(c10::StringType::get(), c10::AnyType::get());
    for (std::size_t index = 0; index < items.size(); ++index)
      dict.insert(tree.keys[index], std::move(items[index]));
    return dict;
  }

  // The memory of an argument is the caller's, and may be gone by the next call.
  void update_state() {
    c10::SmallVector<at::Tensor, 4> states;
    for (const auto& [weight, id] : trace_.updates_) {
      const at::Tensor& state = tensor(id);
      const bool is_borrowed = std::ranges::any_of(trace_.leaves_, [&](const Tree* leaf) {
        return leaf->kind == Tree::Kind::Value && trace_.places_[leaf->value] != kNowhere &&
               state.is_alias_of(tensor(leaf->value));
      });
      states.push_back(is_borrowed ? state.clone() : state);
    }
    for (std::size_t index = 0; index < states.size(); ++index)
      weights_[trace_.updates_[index].first] = std::move(states[index]);
  }

  const Trace& trace_;
  const ir::Graph& graph_;
  std::span<at::Tensor> weights_;
  c10::SmallVector<at::Tensor, 16> tensors_;  // for each place; an input's is unused as a rule
  c10::SmallVector<const at::Tensor*, 16> inputs_;
  c10::SmallVector<const void*, 16> identities_;  // of the arguments
  c10::SmallVector<ir::Number, 16> numbers_;
  std::vector<at::Tensor> backups_;
  at::Tensor random_state_;
};

Trace::Trace(const Json& json, std::span<const at::Tensor> weights, std::size_t sites)
    : graph_(read_graph(json, weights, sites)),
      values_(json["values"].items().size()),
      arguments_(Tree::read(json["arguments"], values_, sites)),
      result_(Tree::read(json["result"], values_, sites)),
      places_(values_, kNowhere) {
  const auto tensor_at = [&](const Json& position) {
    const ir::ValueId id = position.index(values_);
    insist(graph_[id].kind == ir::ValueKind::Tensor, "value ", id, " is no tensor");
    return id;
  };
  for (const auto& [name, pairs] :
       {std::pair("weights", &weights_), std::pair("updates", &updates_)}) {
    for (const Json& each : json[name].items())
      pairs->emplace_back(each["weight"].index(weights.size()), tensor_at(each["value"]));
  }
  for (const Json& each : json["distinct"].items()) distinct_.push_back(tensor_at(each));
  connect(weights);
  verify_graph(graph_);
}

void Trace::connect(std::span<const at::Tensor> weights) {
  const auto place = [&](ir::ValueId id, std::vector<ir::ValueId>& among) {
    if (graph_[id].kind != ir::ValueKind::Tensor || places_[id] != kNowhere) return false;
    places_[id] = static_cast<std::int32_t>(graph_.inputs.size() + graph_.outputs.size());
    among.push_back(id);
    return true;
  };
  arguments_.for_each_leaf([&](const Tree& leaf) {
    leaves_.push_back(&leaf);
    if (leaf.kind == Tree::Kind::Value) place(leaf.value, graph_.inputs);
  });
  for (const ir::ValueId id : distinct_)
    insist(places_[id] != kNowhere, "value ", id, " is no argument");
  for (const auto& [weight, id] : weights_) {
    insist(place(id, graph_.inputs), "value ", id, " has two sources");
    insist(graph_[id].type.matches(weights[weight]), "weight ", weight,
           " has another type than a trace says");
  }
  result_.for_each_leaf([&](const Tree& leaf) {
    if (leaf.kind == Tree::Kind::Value) place(leaf.value, graph_.outputs);
    if (leaf.kind != Tree::Kind::Any) return;
    insist(leaf.leaf < leaves_.size(), "a result is an argument that there is not");
    handed_back_.push_back(leaf.leaf);
  });
  for (const auto& [weight, id] : updates_) place(id, graph_.outputs);

  std::unordered_set<std::int32_t> written;
  for (const ir::Node& node : graph_.nodes) {
    draws_ |= node.effect == ir::Effect::Draws;
    for (const ir::ValueId id : node.writes) written.insert(graph_[id].storage);
  }
  for (const ir::ValueId id : graph_.inputs) {
    if (written.contains(graph_[id].storage)) written_.push_back(places_[id]);
  }
  writes_argument_ = !written_.empty() && written_[0] < graph_.inputs.size() - weights_.size();
  numbers_ = std::ranges::count(graph_.values, ir::ValueKind::Scalar, &ir::Value::kind);
}

void Trace::note_state(std::vector<bool>& is_state) const {
  for (const auto& [weight, id] : updates_) is_state[weight] = true;
  for (const auto& [weight, id] : weights_) {
    if (std::ranges::count(written_, places_[id]) != 0) is_state[weight] = true;
  }
}

void Trace::prepare(const std::vector<bool>& is_state, std::shared_ptr<runtime::Freezer> freezer) {
  for (const auto& [weight, id] : weights_) {
    has_state_ |= is_state[weight];
    graph_.values[id].is_weight = !is_state[weight];
  }
  program_ = compile::plan_unverified(graph_, {.freezer = std::move(freezer)});
}

std::optional<Miss> Trace::run(std::span<const c10::IValue> given, std::span<at::Tensor> weights,
                               c10::IValue& result) const {
  return Call(*this, weights).run(given, result);
}

}  // namespace slipstream::saved
