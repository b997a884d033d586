#include "compile/strip_autograd.h"

#include <algorithm>
#include <iterator>

#include "compile/pipeline.h"
#include "runtime/autograd.h"

namespace slipstream::compile {

using ir::ValueId;
using ir::ValueKind;

namespace {

bool sets_requires_grad(const ir::Node& node) { return node.op == ops::known().require_grad; }

}  // namespace

AutogradStripper::AutogradStripper(const ir::TensorWork& work, std::span<const ir::Node> nodes,
                                   std::span<const ir::TensorId> outputs)
    : slicer(work, false), work_(work), graph_(work.graph), nodes_(nodes), history_(graph_, nodes) {
  std::unordered_map<ir::TensorId, ValueId> latest;
  for (const ir::Node& node : nodes_) {
    ir::for_each_result(graph_, node, [&](ValueId id) {
      defined_.insert(id);
      if (graph_[id].kind == ValueKind::Tensor) latest[work_.tensor_of_value[id]] = id;
      if (!node.op && node.compute == ir::Compute::Wrap) wrapped_.insert(id);
    });
  }
  for (const ir::TensorId tensor : outputs) outputs_.push_back(latest.at(tensor));
  study();
}

void AutogradStripper::study() {
  std::vector<ValueId> roots;
  std::vector<ValueId> spends;
  std::vector<ValueId> live;
  for (const ir::Node& node : nodes_) {
    if (node.effect == ir::Effect::Backward) {
      std::ranges::copy(graph_[node.inputs[runtime::kRoots]].items, std::back_inserter(roots));
      std::ranges::copy(node.spends, std::back_inserter(spends));
    } else if (node.varies) {  // its types will be derived as they were recorded, under autograd
      node.for_each_read(graph_, [&](ValueId id) { live.push_back(id); });
      ir::for_each_result(graph_, node, [&](ValueId id) { live.push_back(id); });
    } else if (gives_history_to_older(node)) {
      live.push_back(node.writes[0]);
      ir::for_each_result(graph_, node, [&](ValueId id) { live.push_back(id); });
    }
  }
  differentiated_ = history_.ancestors(roots);
  spent_ = history_.descendants(spends);
  for (const ValueId id : outputs_) {
    if (graph_[id].type.requires_grad && !leaves_spent(id)) live.push_back(id);
  }
  kept_ = history_.ancestors(live);
  // A later pass through both kinds would meet a stand-in's error at another point than eager's.
  const bool has_both =
      !live.empty() && std::ranges::any_of(outputs_, [&](ValueId id) { return leaves_spent(id); });
  // A view that was taken under `no_grad` requires grad, but has no history to stand in for.
  const bool has_blind_view = std::ranges::any_of(nodes_, [&](const ir::Node& node) {
    return node.op && !node.grad_enabled && node.writes.empty() && node.outputs.size() == 1 &&
           ir::gives_view(graph_, node) && leaves_spent(node.outputs[0]) &&
           std::ranges::count(outputs_, node.outputs[0]) != 0;
  });
  needs_engine_ = has_both || has_blind_view || leaves_part_unspent({spends.begin(), spends.end()});
}

bool AutogradStripper::leaves_spent(ValueId id) const { return is_among(id, spent_); }

// A stand-in raises for every later pass. That is wrong if one can still get from such an output to
// a tensor that the program holds, without going through a node that is used up.
bool AutogradStripper::leaves_part_unspent(const ir::Families& spends) const {
  ir::Families targets;  // apart from the inputs
  for (const ValueId id : outputs_) {
    if (!graph_[id].type.sizes.empty()) targets.insert(history_.family(id));
  }
  std::unordered_map<ValueId, bool> is_open;  // for each family that a node has given or written
  for (const ir::Node& node : nodes_) {
    if (!ir::is_differentiated(graph_, node) || node.effect == ir::Effect::Backward) continue;
    bool is_spent = false;
    ir::for_each_result(graph_, node, [&](ValueId id) { is_spent |= spends.contains(id); });
    ir::for_each_result(graph_, node, [&](ValueId result) {
      const ValueId own = history_.family(result);
      bool open = sets_requires_grad(node);
      node.for_each_read(graph_, [&](ValueId operand) {
        if (!graph_[operand].type.requires_grad) return;
        const ValueId family = history_.family(operand);
        const auto known = is_open.find(family);
        open |=
            known == is_open.end() || known->second || (family != own && targets.contains(family));
      });
      is_open[own] = open && !is_spent;
    });
  }
  return std::ranges::any_of(
      outputs_, [&](ValueId id) { return leaves_spent(id) && is_open[history_.family(id)]; });
}

bool AutogradStripper::add(const ir::Node& node, std::size_t segment) {
  bool requires_grad = false;
  bool is_kept = false;
  bool is_read_back = false;
  ir::for_each_result(graph_, node, [&](ValueId id) {
    requires_grad |= graph_[id].type.requires_grad;
    is_kept |= is_among(id, kept_);
    is_read_back |= is_among(id, differentiated_);
  });
  segment_of_site[node.site] = segment;
  const bool is_backward = node.effect == ir::Effect::Backward;
  if (ir::gives_unseen_history(graph_, node) ||
      (is_backward && (needs_engine_ || unknown_to(node) != nullptr || !has_graph_of(node)))) {
    return false;
  }
  const bool hides_draw = node.effect == ir::Effect::Draws && !drops_out(graph_, node);
  const bool opens = is_backward || ((is_read_back || hides_draw) && !node.parts.empty() &&
                                     has_fixed_operands(node));
  // Beneath autograd a write raises no version, so a graph that has saved the tensor would miss it.
  // A transaction raises those of its inputs itself.
  const auto is_saved = [&](ValueId id) {
    return defined_.contains(history_.family(id)) && saved_.contains(graph_[id].storage);
  };
  const bool is_bare = (requires_grad || is_backward) && !is_kept;
  if (builds_graph_ && is_bare && !sets_requires_grad(node) &&
      std::ranges::any_of(node.writes, is_saved))
    return false;
  if (is_backward) written_early_ = written_;
  for (const ir::Node& each : opens ? std::span(node.parts) : std::span(&node, 1)) {
    add_one(each, node.site, is_bare);
    for (const ValueId id : each.writes) written_.insert(graph_[id].storage);
    if (is_backward || is_kept)
      each.for_each_read(graph_, [&](ValueId id) { saved_.insert(graph_[id].storage); });
  }
  builds_graph_ |= is_kept;
  return true;
}

const ir::Node* AutogradStripper::unknown_to(const ir::Node& pass) const {
  if (pass.effect != ir::Effect::Backward) return &pass;
  for (const ir::Node* node :
       forward_of(pass, history_.ancestors(graph_[pass.inputs[runtime::kRoots]].items))) {
    if (node->hides_parts || !has_fixed_operands(*node)) return node;
  }
  return pass.hides_parts ? &pass : nullptr;
}

AutogradDuties AutogradStripper::duties() const {
  AutogradDuties duties;
  duties.builds_graph = builds_graph_;
  duties.written_early = inputs_in(builds_graph_ ? written_ : written_early_);
  if (!duties.written_early.empty()) duties.saved = inputs_in(saved_);
  add_stand_ins(duties);
  std::unordered_set<ir::TensorId> leaves;
  for (const ir::Node& node : nodes_) {
    if (node.effect != ir::Effect::Backward ||
        !graph_[node.inputs[runtime::kAccumulate]].constant.toBool())
      continue;
    duties.accumulates = true;
    for (const ValueId id : graph_[node.inputs[runtime::kLeaves]].items) {
      const ir::TensorId tensor = work_.tensor_of_value[id];
      if (work_.held_of_tensor[tensor] >= 0 && leaves.insert(tensor).second)
        duties.leaves.push_back(tensor);
    }
  }
  return duties;
}

void AutogradStripper::add_stand_ins(AutogradDuties& duties) const {
  for (std::size_t position = 0; position < outputs_.size(); ++position) {
    const ValueId id = outputs_[position];
    if (!leaves_spent(id)) continue;
    const auto name = work_.grad_fns.find(id);
    const bool is_named = name != work_.grad_fns.end() && !name->second.empty();
    AutogradDuties::Spent& spent = duties.spent.emplace_back(
        AutogradDuties::Spent{.output = position, .name = is_named ? name->second : "CopySlices"});
    const ir::Families ancestors = history_.ancestors({&id, 1});
    for (std::size_t input = 0; input < inputs_.size(); ++input) {
      if (is_among(inputs_[input], ancestors)) spent.input_ancestors.push_back(input);
    }
    for (std::size_t earlier = 0; earlier < position; ++earlier) {
      if (is_among(outputs_[earlier], ancestors)) spent.output_ancestors.push_back(earlier);
    }
  }
}

std::vector<std::size_t> AutogradStripper::inputs_in(const Storages& storages) const {
  std::vector<std::size_t> positions;
  for (std::size_t position = 0; position < inputs_.size(); ++position) {
    if (storages.contains(graph_[inputs_[position]].storage)) positions.push_back(position);
  }
  return positions;
}

bool AutogradStripper::gives_history_to_older(const ir::Node& node) const {
  if (node.writes.empty() || defined_.contains(history_.family(node.writes[0]))) return false;
  bool gains = false;
  ir::for_each_result(graph_, node, [&](ValueId id) {
    gains |= graph_[id].storage == graph_[node.writes[0]].storage &&
             graph_[id].type.requires_grad &&
             (node.grad_enabled || !graph_[node.writes[0]].type.requires_grad);
  });
  return gains;
}

// Parts and backward operators have the numbers of the recorded call as constants.
bool AutogradStripper::has_fixed_operands(const ir::Node& node) const {
  bool fixed = true;
  node.for_each_read(graph_, [&](ValueId id) {
    fixed &= graph_[id].kind != ValueKind::Scalar &&
             (!wrapped_.contains(id) || node.op->converts_number());
  });
  return fixed;
}

// The nodes whose gradients the pass computes.
std::vector<const ir::Node*> AutogradStripper::forward_of(const ir::Node& pass,
                                                          const ir::Families& families) const {
  std::vector<const ir::Node*> forward;
  for (const ir::Node* node = nodes_.data(); node != &pass; ++node) {
    bool is_ancestor = false;
    ir::for_each_result(graph_, *node, [&](ValueId id) { is_ancestor |= is_among(id, families); });
    if (is_ancestor && node->grad_enabled) forward.push_back(node);
  }
  return forward;
}

bool AutogradStripper::is_among(ValueId id, const ir::Families& families) const {
  return graph_[id].type.requires_grad && families.contains(history_.family(id));
}

// Whether the whole graph that the pass runs through is made here.
bool AutogradStripper::has_graph_of(const ir::Node& pass) const {
  const std::vector<ValueId>& roots = graph_[pass.inputs[runtime::kRoots]].items;
  const ir::Families families = history_.ancestors(roots);
  std::unordered_set<ir::TensorId> leaves;
  for (const ValueId id : graph_[pass.inputs[runtime::kLeaves]].items)
    leaves.insert(work_.tensor_of_value[id]);
  bool known = true;
  const auto read = [&](ValueId id) {
    known &= !is_among(id, families) || defined_.contains(id) ||
             leaves.contains(work_.tensor_of_value[id]);
  };
  std::ranges::for_each(roots, read);
  for (const ir::Node* node : forward_of(pass, families)) node->for_each_read(graph_, read);
  return known;
}

void AutogradStripper::add_one(ir::Node node, ir::SiteId site, bool bare) {
  if (bare && sets_requires_grad(node)) {
    node = {.op = ops::known().identity,
            .inputs = {node.inputs[0], node.inputs[0]},
            .outputs = node.outputs};
  }
  node.site = site;
  node.bare = bare;
  slicer.add(node);
  ir::Graph& slice = slicer.slice;
  node.for_each_read(graph_, [&](ValueId id) {
    const std::size_t next = inputs_.size();
    if (next == slice.inputs.size() || slice.inputs[next] != slicer.copy_of(id)) return;
    inputs_.push_back(id);
    input_types.push_back(graph_[id].type);
    input_segments.push_back(segment_of_site.at(site));
    slice.values[slice.inputs[next]].type.requires_grad &= kept_.contains(history_.family(id));
  });
  ir::for_each_result(slice, slice.nodes.back(),
                      [&](ValueId id) { slice.values[id].type.requires_grad &= !bare; });
}

}  // namespace slipstream::compile
