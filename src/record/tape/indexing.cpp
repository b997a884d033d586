// Subscripts. Their binding chooses its operators, and some of their arguments, by the sizes that
// it meets. This makes those operators right for other sizes, or checks what they assume.
#include <algorithm>
#include <limits>
#include <string_view>

#include "record/tape/state.h"

namespace slipstream::record {
namespace {

using ir::Compute;
using ir::Number;
using Kind = Given::Kind;

class Subscript {
 public:
  Subscript(Tape::State& tape, ValueId self)
      : tape_(tape), graph_(tape.graph), self_(self), view_(self), next_(tape.taken_end) {}

  // False if it cannot follow the binding. What it has done by then is still right.
  bool follow(std::span<const Given> items) {
    std::int64_t named = 0;
    for (const Given& item : items) {
      const std::optional<std::int64_t> dims = dims_taken_by(item);
      if (!dims) return false;
      named += *dims;
    }
    for (const Given& item : items) {
      bool followed = true;
      if (item.kind == Kind::Ellipsis) {
        dim_ += rank(self_) - named;
      } else if (item.kind == Kind::None) {
        followed = take(ops::known().unsqueeze);
        ++dim_;
      } else if (item.kind == Kind::Slice) {
        followed = slice(item.items);
        ++dim_;
      } else if (item.kind == Kind::Number) {
        followed = take(ops::known().select) && replace(2, item);
      } else if (item.kind == Kind::Tensor && rank(latest(item)) == 0) {
        followed = take(ops::known().select);
        if (followed) free_index(latest(item));
      } else {
        past_wide_mask_ |= dims_taken_by(item) > 1;
        ++dim_;
      }
      if (!followed) return false;
    }
    return true;
  }

  // The value is stripped of leading ones and expanded, unless it already has the right sizes.
  bool follow_store() {
    for (std::size_t at = next_; at < graph_.nodes.size(); ++at) {
      if (!graph_.nodes[at].op) continue;
      const ops::Operator op = *graph_.nodes[at].op;
      const std::vector<ValueId> inputs = graph_.nodes[at].inputs;
      if (op == ops::known().view) {
        const std::int64_t stripped = rank(inputs[0]) - rank(graph_.nodes[at].outputs[0]);
        for (std::int64_t dim = 0; dim < stripped; ++dim) require_size(inputs[0], dim, 1, at);
        require_broadcast(inputs[0], at);
        give_sizes(inputs[0], stripped, at);
      } else if (op == ops::known().expand) {
        give_sizes(view_, 0, at);
      } else if (op == ops::known().copy && rank(inputs[0]) == rank(inputs[1])) {
        for (std::int64_t dim = 0; dim < rank(view_); ++dim) {
          const ValueId own = tape_.size_of(inputs[0], dim, at);
          const ValueId other = tape_.size_of(inputs[1], dim, at);
          tape_.check(tape_.compute(Compute::Equal, own, other, at), Number::of(true), at);
        }
      } else if (op == ops::known().copy) {
        return false;
      }
    }
    return true;
  }

 private:
  [[nodiscard]] std::int64_t rank(ValueId tensor) const {
    return std::ssize(graph_[tensor].type.sizes);
  }
  [[nodiscard]] ValueId latest(const Given& item) const {
    return tape_.tensors[item.tensor].latest;
  }

  [[nodiscard]] std::optional<std::int64_t> dims_taken_by(const Given& item) const {
    const auto is_index = [](const Given& each) {
      return each.kind == Kind::Number && each.term.now.kind == Number::Kind::Int;
    };
    if (item.kind == Kind::None || item.kind == Kind::Ellipsis) return 0;
    if (item.kind == Kind::Slice || is_index(item)) return 1;
    if (item.is_sequence() && !item.varies() && std::ranges::all_of(item.items, is_index)) return 1;
    if (item.kind != Kind::Tensor) return std::nullopt;
    const c10::ScalarType dtype = graph_[latest(item)].type.dtype;
    if (dtype != at::kBool && dtype != at::kByte) return 1;
    return rank(latest(item)) != 0 ? std::optional(rank(latest(item))) : std::nullopt;
  }

  // Moves past the next operator on the view, if it is this one and on the present dimension.
  bool take(const ops::Operator& op) {
    for (std::size_t at = next_; at < graph_.nodes.size(); ++at) {
      const ir::Node& node = graph_.nodes[at];
      if (node.op != op || node.inputs[0] != view_) continue;
      if (!past_wide_mask_ && graph_[node.inputs[1]].constant.toInt() != dim_) return false;
      view_ = node.outputs[0];
      next_ = at + 1;
      return true;
    }
    return false;
  }

  // Of the operator that was just taken.
  bool replace(std::size_t position, const Given& item) {
    if (item.kind == Kind::None) return true;
    ValueId& input = graph_.nodes[next_ - 1].inputs[position];
    const c10::IValue& seen = graph_[input].constant;
    if (item.kind != Kind::Number || !seen.isInt() || Number::of(seen.toInt()) != item.term.now) {
      return false;
    }
    input = tape_.value_of(item.term);
    return true;
  }

  // The binding has taken the index out of this tensor, just before it selected.
  void free_index(ValueId tensor) {
    if (next_ < first_ + 3) return;
    const ir::Node& reading = graph_.nodes[next_ - 3];
    if (reading.op != ops::known().item || reading.inputs[0] != tensor) return;
    const ValueId index = reading.outputs[0];
    if (tape_.free_number(next_ - 2) != ir::kNoNumber) graph_.nodes[--next_ - 1].inputs[2] = index;
  }

  // Whether one of the last few nodes gave `end`, by adding a constant to `start`.
  [[nodiscard]] bool is_offset_from(ValueId start, ValueId end) const {
    constexpr std::size_t kNodesSearched = 16;
    return std::ranges::any_of(
        std::span(graph_.nodes).last(std::min(graph_.nodes.size(), kNodesSearched)),
        [&](const ir::Node& node) {
          return node.kind == ir::NodeKind::Compute && node.compute == Compute::Add &&
                 node.outputs[0] == end && node.inputs[0] == start &&
                 graph_[node.inputs[1]].kind == ValueKind::Constant;
        });
  }

  // With checks that it lies within the tensor, the sizes of `x[t : t + 4]` do not depend on `t`.
  void note_window(const Term& start, const Term& end) {
    const std::vector<ValueId> inputs = graph_.nodes[next_ - 1].inputs;
    const std::int64_t length = graph_[view_].type.sizes[dim_];
    if (!tape_.dynamic || !is_offset_from(inputs[2], inputs[3]) || start.now.bits < 0 ||
        length == 0 || length != end.now.bits - start.now.bits ||
        length > std::numeric_limits<std::int32_t>::max())
      return;
    graph_.nodes[next_ - 1].window = static_cast<std::int32_t>(length);
    std::size_t at = next_ - 1;
    const ValueId size = tape_.size_of(inputs[0], dim_, at);
    for (const auto& [low, high] :
         {std::pair(graph_.add_constant(0), inputs[2]), {inputs[3], size}})
      tape_.check(tape_.compute(Compute::LessEqual, low, high, at), Number::of(true), at);
    next_ = at + 1;
    first_ = tape_.taken_end;
  }

  bool slice(const std::vector<Given>& bounds) {
    const auto is_none = [](const Given& bound) { return bound.kind == Kind::None; };
    const bool is_whole = std::ranges::all_of(bounds, is_none);
    if (past_wide_mask_) return is_whole;
    if (take(ops::known().slice)) {
      if (!replace(2, bounds[0]) || !replace(3, bounds[1]) || !replace(4, bounds[2])) return false;
      if (bounds[0].term.varies() && is_none(bounds[2]))
        note_window(bounds[0].term, bounds[1].term);
      return true;
    }
    // The binding has left out a slice that took everything.
    std::size_t at = tape_.taken_end;
    for (const Given& bound : bounds) {
      if (is_none(bound)) continue;
      if (bound.kind != Kind::Number) return false;
      const ValueId number = tape_.value_of(bound.term);
      if (&bound == &bounds[1]) {
        const ValueId size = tape_.size_of(self_, rank(self_) - rank(view_) + dim_, at);
        tape_.check(tape_.compute(Compute::LessEqual, size, number, at), Number::of(true), at);
      } else if (bound.varies()) {
        tape_.check(number, bound.term.now, at);
      }
    }
    next_ += at - first_;
    first_ = at;
    return true;
  }

  void require_size(ValueId tensor, std::int64_t dim, std::int64_t size, std::size_t& at) {
    if (graph_[tensor].type.dynamic)
      tape_.check(tape_.size_of(tensor, dim, at), Number::of(size), at);
  }

  // A value that had the right sizes would keep its strides, which decide whether it overlaps.
  void require_broadcast(ValueId value, std::size_t& at) {
    const ir::TensorType& type = graph_[value].type;
    if (!tape_.dynamic || rank(value) != rank(view_) || type.numel() == graph_[view_].type.numel())
      return;
    const ValueId unused = graph_.add_constant(0);
    const ValueId own = tape_.compute(Compute::Numel, value, unused, at);
    const ValueId other = tape_.compute(Compute::Numel, view_, unused, at);
    tape_.check(tape_.compute(Compute::Equal, own, other, at), Number::of(false), at);
  }

  // To the view or expansion at `at`.
  void give_sizes(ValueId model, std::int64_t first_dim, std::size_t& at) {
    std::vector<ValueId> sizes;
    for (std::int64_t dim = first_dim; dim < rank(model); ++dim) {
      sizes.push_back(tape_.size_of(model, dim, at));
    }
    graph_.nodes[at].inputs[1] = tape_.list_of(c10::IntType::get(), std::move(sizes));
  }

  Tape::State& tape_;
  ir::Graph& graph_;
  ValueId self_;
  ValueId view_;  // what the items so far have made of it
  std::int64_t dim_ = 0;
  std::size_t next_;             // a node
  std::size_t first_ = next_;    // the first node of the subscript itself
  bool past_wide_mask_ = false;  // releases of PyTorch count the dimensions after one differently
};

}  // namespace

bool Tape::bind_subscript(TensorId self, const Given& index, bool stores) {
  // The binding takes some lists for tuples.
  const auto is_number = [](const Given& item) { return item.kind == Kind::Number; };
  if (index.kind == Kind::List && !std::ranges::all_of(index.items, is_number)) return false;
  Subscript subscript(*state_, state_->as_taken(self));
  return subscript.follow(index.kind == Kind::Tuple ? std::span(index.items)
                                                    : std::span(&index, 1)) &&
         (!stores || subscript.follow_store());
}

}  // namespace slipstream::record
