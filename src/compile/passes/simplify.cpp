// Constant folding and common subexpressions.
#include <c10/core/GradMode.h>

#include <algorithm>
#include <bit>
#include <numeric>
#include <span>
#include <string>
#include <unordered_map>
#include <utility>

#include "compile/passes.h"
#include "ir/compute.h"

namespace slipstream::compile {
namespace {

constexpr std::int64_t kLargestFoldedElements = std::int64_t{1} << 18;
constexpr std::int64_t kFoldedBytes = std::int64_t{16} << 20;  // for one graph
// What may be kept alive, at any one node, only so that it need not be computed again.
constexpr std::int64_t kSharedBytes = std::int64_t{2} << 20;
constexpr std::int64_t kSmallBytes = 4096;  // which are not counted

struct WarningFlag final : c10::WarningHandler {
  bool raised = false;
  void process(const c10::Warning& /*warning*/) override { raised = true; }
};

class Simplifier {
 public:
  Simplifier(ir::Graph& graph, const Storages& storages)
      : graph_(graph),
        storages_(storages),
        values_(graph.values.size()),
        homes_(storages.size()),
        lives_(storages.size()),
        shared_(graph.nodes.size()) {
    std::iota(values_.begin(), values_.end(), 0);
    std::iota(homes_.begin(), homes_.end(), 0);
    for (std::size_t index = 0; index < graph_.nodes.size(); ++index) {
      const auto use = [&](ir::ValueId id) {
        if (!is_tensor(graph_[id])) return;
        Life& life = lives_[graph_[id].storage];
        life.bytes = std::max(life.bytes, graph_[id].type.span_in_bytes());
        life.last = storages_[graph_[id].storage].escapes ? graph_.nodes.size() : index;
      };
      graph_.nodes[index].for_each_read(graph_, use);
      ir::for_each_result(graph_, graph_.nodes[index], use);
    }
  }

  void run() {
    std::vector<ir::Node> kept;
    kept.reserve(graph_.nodes.size());
    for (ir::Node& node : graph_.nodes) {
      rename(node);
      if (node.op ? !(is_replaceable(node) && (fold(node) || merge(node))) : !always_holds(node)) {
        kept.push_back(std::move(node));
      }
      ++now_;
    }
    graph_.nodes = std::move(kept);
  }

 private:
  struct Life {
    std::int64_t bytes = 0;
    std::size_t last = 0;  // the last node that uses it
  };

  void rename(ir::Node& node) {
    for (ir::ValueId& id : node.inputs) {
      id = values_[id];
      for (ir::ValueId& item : graph_.values[id].items) item = values_[item];
    }
    for (const ir::ValueId id : node.outputs) {
      graph_.for_each_leaf(id, [&](ir::ValueId leaf) {
        ir::Value& value = graph_.values[leaf];
        if (is_tensor(value)) value.storage = homes_[value.storage];
      });
    }
  }

  [[nodiscard]] bool always_holds(const ir::Node& check) const {
    const ir::Value& actual = graph_[check.inputs[0]];
    return check.kind == ir::NodeKind::Check && actual.kind == ir::ValueKind::Constant &&
           ir::same_scalar(actual.constant, graph_[check.inputs[1]].constant);
  }

  // Whether the node has one result, which never changes and depends on nothing that does.
  [[nodiscard]] bool is_replaceable(const ir::Node& node) const {
    if (node.effect != ir::Effect::Pure || node.outputs.size() != 1) return false;
    const ir::Value& result = graph_[node.outputs[0]];
    bool steady = is_tensor(result)
                      ? !storages_[result.storage].written && result.type.is_plain() &&
                            !result.type.requires_grad
                      : result.kind == ir::ValueKind::Scalar && result.number == ir::kNoNumber;
    node.for_each_read(graph_, [&](ir::ValueId id) {
      steady &= !is_tensor(graph_[id]) || !storages_[graph_[id].storage].written;
    });
    return steady;
  }

  [[nodiscard]] c10::IValue constant_argument(ir::ValueId id) const {
    const ir::Value& value = graph_[id];
    if (value.kind != ir::ValueKind::List) return value.constant;
    c10::impl::GenericList list(value.constant.toList().elementType());
    for (const ir::ValueId item : value.items) list.push_back(graph_[item].constant);
    return list;
  }

  // None if the operator warns or fails, which it must then do on every call.
  [[nodiscard]] c10::IValue evaluate(const ir::Node& node) const {
    torch::jit::Stack stack;
    for (const ir::ValueId id : node.inputs) stack.push_back(constant_argument(id));
    WarningFlag warning;
    const c10::WarningUtils::WarningHandlerGuard listen(&warning);
    const c10::AutoGradMode no_grad(false);
    try {
      if (node.op) node.op->handle().callBoxed(stack);
    } catch (const std::exception&) {
      return {};
    }
    return warning.raised ? c10::IValue() : std::move(stack[0]);
  }

  bool fold(const ir::Node& node) {
    bool known = true;
    node.for_each_read(
        graph_, [&](ir::ValueId id) { known &= graph_[id].kind == ir::ValueKind::Constant; });
    if (!known) return false;
    ir::Value& result = graph_.values[node.outputs[0]];
    if (is_tensor(result)) {
      const std::int64_t elements = result.type.numel();
      const auto bytes = elements * static_cast<std::int64_t>(c10::elementSize(result.type.dtype));
      if (storages_[result.storage].escapes || elements > kLargestFoldedElements ||
          bytes > bytes_left_) {
        return false;
      }
      bytes_left_ -= bytes;
    }
    c10::IValue value = evaluate(node);
    const bool as_recorded = is_tensor(result)
                                 ? value.isTensor() && result.type.matches(value.toTensor())
                                 : value.isScalar();
    if (!as_recorded) return false;
    result.kind = ir::ValueKind::Constant;
    result.constant = std::move(value);
    return true;
  }

  bool merge(const ir::Node& node) {
    const ir::ValueId id = node.outputs[0];
    const ir::Value& result = graph_[id];
    if (!node.op || !is_tensor(result)) return false;
    key_.clear();
    append('o', reinterpret_cast<std::intptr_t>(&node.op->schema()));
    for (const ir::ValueId input : node.inputs) append_argument(input);
    const auto [entry, is_new] = seen_.try_emplace(key_, id);
    const StorageFacts& facts = storages_[result.storage];
    const ir::Value& earlier = graph_[entry->second];
    if (is_new || facts.escapes || facts.autograd || earlier.type != result.type) return false;
    if (!prolong(earlier.storage, result.storage)) {
      entry->second = id;
      return false;
    }
    values_[id] = entry->second;
    homes_[result.storage] = earlier.storage;
    return true;
  }

  // Lets one storage live until the other would have died. A program that works through its data
  // twice, a chunk at a time, does so because the chunks do not fit in memory together.
  bool prolong(std::int32_t kept, std::int32_t dropped) {
    Life& life = lives_[kept];
    if (kept != dropped && life.last < now_ && life.bytes > kSmallBytes) {
      const std::span<std::int64_t> gap =
          std::span(shared_).subspan(life.last + 1, now_ - life.last - 1);
      if (!gap.empty() && std::ranges::max(gap) + life.bytes > kSharedBytes) return false;
      for (std::int64_t& bytes : gap) bytes += life.bytes;
    }
    life.last = std::max(life.last, lives_[dropped].last);
    return true;
  }

  void append(char tag, std::int64_t word) {
    key_.push_back(tag);
    key_.append(reinterpret_cast<const char*>(&word), sizeof word);
  }

  // Equal constants are separate values, so the common kinds go into the key by content.
  void append_argument(ir::ValueId id) {
    const ir::Value& value = graph_[id];
    if (value.kind == ir::ValueKind::List) {
      append('[', std::ssize(value.items));
      for (const ir::ValueId item : value.items) append_argument(item);
    } else if (value.kind != ir::ValueKind::Constant || is_tensor(value) ||
               !append_constant(value.constant)) {
      append('%', id);
    }
  }

  bool append_constant(const c10::IValue& value) {
    if (value.isNone()) {
      append('n', 0);
    } else if (value.isBool()) {
      append('b', static_cast<std::int64_t>(value.toBool()));
    } else if (value.isInt()) {
      append('i', value.toInt());
    } else if (value.isDouble()) {
      append('d', std::bit_cast<std::int64_t>(value.toDouble()));
    } else if (value.isIntList()) {
      append('(', std::ssize(value.toListRef()));
      for (const c10::IValue& item : value.toListRef()) append('i', item.toInt());
    } else if (value.isTensor() && value.toTensor().defined()) {
      return append_constant(ir::number_in(value.toTensor()));
    } else {
      return false;
    }
    return true;
  }

  ir::Graph& graph_;
  const Storages& storages_;
  std::vector<ir::ValueId> values_;   // what stands for each value
  std::vector<std::int32_t> homes_;   // what stands for each storage
  std::vector<Life> lives_;           // for each storage
  std::vector<std::int64_t> shared_;  // for each node, the bytes that are kept alive across it
  std::size_t now_ = 0;
  std::unordered_map<std::string, ir::ValueId> seen_;
  std::string key_;
  std::int64_t bytes_left_ = kFoldedBytes;
};

}  // namespace

void simplify(ir::Graph& graph, const Storages& storages) { Simplifier(graph, storages).run(); }

}  // namespace slipstream::compile
