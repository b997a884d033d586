#include "compile/backward/pass_writer.h"

#include <algorithm>

#include "compile/schedule.h"

namespace slipstream::compile {

PassWriter::PassWriter(ir::Graph& graph, std::int32_t& next_storage,
                       const runtime::Derivative& derivative, const ops::Modes& modes,
                       runtime::Derivative* unfinished, const std::vector<bool>& wanted)
    : GraphWriter(graph, next_storage, modes),
      derivative_(derivative),
      unfinished_(unfinished),
      forward_(derivative.forward),
      passed_(derivative.values_on_the_way(wanted)),
      makers_(forward_.values.size(), kNone),
      gradients_(forward_.values.size(), kNone),
      copies_(forward_.values.size(), kNone) {
  for (std::int32_t index = 0; index < std::ssize(forward_.nodes); ++index) {
    for (const ir::ValueId id : forward_.nodes[index].outputs) makers_[id] = index;
  }
}

std::optional<std::size_t> PassWriter::write(const ir::TensorType& gradient,
                                             runtime::Derivative::Pass& pass) {
  const ir::ValueId given = gradients_[forward_.outputs[0]] = add_input(gradient, 0);
  for (index_ = forward_.nodes.size(); index_-- > 0;) {
    if (!passed_[node().outputs[0]]) continue;
    site_ = node().site;
    gradient_ = whole_gradient_of(node().outputs[0]);
    derivative_of(node())(*this);
    // It has given a gradient to each operand that wants one.
    node().for_each_read(forward_, [&](ir::ValueId id) {
      require(!passed_[id] || gradients_[id] != kNone || parts_.contains(id));
    });
    if (failed()) return index_;
  }
  for (std::size_t edge = 0; edge < derivative_.edges; ++edge) {
    const ir::ValueId id = whole_gradient_of(forward_.inputs[edge]);
    if (failed()) return 0;
    if (id == kNone || id == given) {
      pass.gradients.push_back(id == given ? pass.kGiven : pass.kUnwanted);
      continue;
    }
    const auto position = std::ranges::find(graph_.outputs, id) - graph_.outputs.begin();
    if (position == std::ssize(graph_.outputs)) graph_.outputs.push_back(id);
    pass.gradients.push_back(static_cast<int>(position));
  }
  pass.outputs = graph_.outputs.size();
  pass.saved = std::move(taken_);
  graph_.nodes = std::move(nodes_);
  return std::nullopt;
}

bool PassWriter::has(std::string_view name) const {
  if (!node().op.value().schema().argumentIndexWithName(name)) return false;
  const ir::Value& value = forward_[operand(name)];
  return value.kind != ir::ValueKind::Constant ||
         (value.constant.isTensor() ? value.constant.toTensor().defined()
                                    : !value.constant.isNone());
}

const c10::IValue& PassWriter::constant(std::string_view name) const {
  return forward_[operand(name)].constant;
}

const ir::TensorType& PassWriter::type(std::string_view name) const {
  return forward_[operand(name)].type;
}

Ints PassWriter::sizes_of(std::string_view name) const {
  return {type(name).sizes.begin(), type(name).sizes.end()};
}

const ir::Node* PassWriter::view_that_gives(ir::ValueId id) const {
  const ir::Node* maker = makers_[id] != kNone ? &forward_.nodes[makers_[id]] : nullptr;
  return maker != nullptr && ir::gives_view(forward_, *maker) ? maker : nullptr;
}

bool PassWriter::is_private(ir::ValueId id) const {
  while (const ir::Node* view = view_that_gives(id)) id = view->inputs[0];
  return makers_[id] != kNone;
}

ir::ValueId PassWriter::add_input(ir::TensorType type, std::int64_t offset) {
  type.requires_grad = false;
  return graph_.inputs.emplace_back(graph_.add({.kind = ir::ValueKind::Tensor,
                                                .type = std::move(type),
                                                .storage = next_storage_++,
                                                .offset = offset}));
}

ir::ValueId PassWriter::save(ir::ValueId id) {
  const ir::Value& own = forward_[id];
  if (own.kind == ir::ValueKind::Constant) {
    if (unfinished_ != nullptr && own.constant.isTensor() && own.constant.toTensor().defined())
      unfinished_->keeps_number[index_] = true;
    return value(own.constant);
  }
  if (own.kind == ir::ValueKind::List) {
    std::vector<ir::ValueId> items = own.items;
    for (ir::ValueId& item : items) item = save(item);
    return list_of(std::move(items), own.constant.toList().elementType());
  }
  if (const ir::Node* view = view_that_gives(id)) {
    std::vector<ir::ValueId> inputs = view->inputs;
    for (ir::ValueId& each : inputs) each = save(each);
    return call(view->op.value(), std::move(inputs));
  }
  const auto is_it = [&](const runtime::Derivative::Saved& each) {
    return each.node == index_ && each.value == id;
  };
  const std::size_t entry =
      std::ranges::find_if(derivative_.saved, is_it) - derivative_.saved.begin();
  if (entry == derivative_.saved.size() && require(unfinished_ != nullptr) &&
      unfinished_ != nullptr)
    unfinished_->saved.push_back({index_, id});
  if (copies_[id] == kNone) {
    copies_[id] = add_input(own.type, own.offset);
    taken_.push_back(entry);
  }
  return copies_[id];
}

void PassWriter::give(ir::ValueId operand, ir::ValueId gradient) {
  if (!passed_[operand] || failed()) return;
  const c10::DimVector& own = forward_[operand].type.sizes;
  const Ints given = sizes(gradient);
  const std::int64_t leading = std::ssize(given) - std::ssize(own);
  Ints dims;
  for (std::int64_t dim = 0; dim < std::ssize(given); ++dim) {
    if (dim < leading || (own[dim - leading] == 1 && given[dim] != 1)) dims.push_back(dim);
  }
  if (!dims.empty()) {
    const bool keeps = dims.back() >= leading;
    gradient = call("sum.dim_IntList", {gradient, value(dims), value(keeps)});
    gradient = reshaped(gradient, {own.begin(), own.end()});
  }
  const c10::ScalarType dtype = forward_[operand].type.dtype;
  if (type_of(gradient).dtype != dtype) gradient = call("to.dtype", {gradient, value(dtype)});
  require(type_of(gradient).sizes == own);
  ir::ValueId& total = gradients_[operand];
  total = total == kNone ? gradient : call("add.Tensor", {total, gradient});
}

void PassWriter::give_part(std::int64_t dim, std::int64_t start, ir::ValueId gradient) {
  parts_[operand("self")].push_back({dim, start, gradient});
}

ir::ValueId PassWriter::whole_gradient_of(ir::ValueId id) {
  const auto found = parts_.find(id);
  if (found == parts_.end()) return gradients_[id];
  std::vector<Part>& parts = found->second;
  const Ints whole(forward_[id].type.sizes.begin(), forward_[id].type.sizes.end());
  const auto end_of = [&](const Part& part) { return part.start + sizes(part.gradient)[part.dim]; };
  std::ranges::stable_sort(parts, {}, &Part::start);
  const auto has_gap = [&](const Part& part, const Part& next) {
    return part.dim != next.dim || end_of(part) != next.start;
  };
  if (parts[0].start == 0 && end_of(parts.back()) == whole[parts[0].dim] &&
      std::ranges::adjacent_find(parts, has_gap) == parts.end()) {
    std::vector<ir::ValueId> items;
    items.reserve(parts.size());
    for (const Part& part : parts) items.push_back(part.gradient);
    give(id, items.size() == 1
                 ? items[0]
                 : call("cat", {list_of(items, c10::TensorType::get()), value(parts[0].dim)}));
    return gradients_[id];
  }
  for (const Part& part : parts) {
    give(id, call("slice_backward", {part.gradient, value(whole), value(part.dim),
                                     value(part.start), value(end_of(part)), value(1)}));
  }
  return gradients_[id];
}

ir::ValueId PassWriter::list_of(std::vector<ir::ValueId> items, const c10::TypePtr& type) {
  return graph_.add({.kind = ir::ValueKind::List,
                     .constant = c10::impl::GenericList(type),
                     .items = std::move(items)});
}

ir::ValueId PassWriter::arithmetic(const std::string& name, ir::ValueId a, ir::ValueId b) {
  return call(name + (graph_[b].constant.isScalar() ? ".Scalar" : ".Tensor"), {a, b});
}

ir::ValueId PassWriter::reshaped(ir::ValueId x, const Ints& sizes) {
  return this->sizes(x) == sizes ? x : call("reshape", {x, value(sizes)});
}

}  // namespace slipstream::compile
