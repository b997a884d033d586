#include "runtime/slides.h"

namespace slipstream::runtime {
namespace {

std::optional<Slide> slide_of(const ir::Graph& graph, const ir::Node& node) {
  const bool is_slice = node.op == ops::known().slice;
  if (!is_slice && node.op != ops::known().select) return std::nullopt;
  const ir::Value& base = graph[node.inputs[0]];
  const ir::Value& view = graph[node.outputs[0]];
  const c10::IValue& dim = graph[node.inputs[1]].constant;
  Slide slide{.start = graph[node.inputs[2]].number};
  if (base.kind != ir::ValueKind::Tensor || !base.type.is_plain() || !view.type.is_plain() ||
      !dim.isInt() || slide.start == ir::kNoNumber)
    return std::nullopt;
  const std::int64_t along = dim.toInt() + (dim.toInt() < 0 ? std::ssize(base.type.sizes) : 0);
  slide.size = base.type.sizes[along];
  slide.step_bytes =
      base.type.strides[along] * static_cast<std::int64_t>(c10::elementSize(base.type.dtype));
  if (!is_slice) return slide;
  slide.end = graph[node.inputs[3]].number;
  slide.length = view.type.sizes[along];
  const c10::IValue& step = graph[node.inputs[4]].constant;
  if (slide.end == ir::kNoNumber || !step.isInt() || step.toInt() != 1) return std::nullopt;
  return slide;
}

}  // namespace

std::optional<std::int64_t> Slide::bytes(const ir::Number* numbers) const {
  std::int64_t first = numbers[start].bits;
  if (end == ir::kNoNumber && first < 0) first += size;
  if (numbers[start].kind != ir::Number::Kind::Int || first < 0 || first > size - length ||
      (end != ir::kNoNumber && numbers[end] != ir::Number::of(first + length)))
    return std::nullopt;
  return first * step_bytes;
}

std::vector<std::optional<Slide>> find_slides(const ir::Graph& calls) {
  std::vector<std::optional<Slide>> slides;
  for (std::size_t index = 0; index < calls.nodes.size(); ++index) {
    const std::optional<Slide> slide = slide_of(calls, calls.nodes[index]);
    if (!slide) continue;
    slides.resize(calls.nodes.size());
    slides[index] = slide;
  }
  if (slides.empty()) return slides;
  std::vector<bool> is_needed(calls.values.size());
  for (const ir::ValueId id : calls.outputs) is_needed[id] = true;
  for (const ir::Node& node : calls.nodes)
    node.for_each_read(calls, [&](ir::ValueId id) { is_needed[id] = true; });
  for (std::size_t index = 0; index < slides.size(); ++index) {
    if (slides[index] && is_needed[calls.nodes[index].outputs[0]]) slides[index].reset();
  }
  return slides;
}

}  // namespace slipstream::runtime
