// Finds attention that is written out, as `(q @ k.mT * scale + mask).softmax(-1) @ v` with or
// without the scale and the mask, and puts one kernel in the place of its last product. Nothing
// then reads the scores, so `fuse` drops the kernels that make them.
#include <algorithm>
#include <cmath>
#include <optional>

#include "compile/passes.h"

namespace slipstream::compile {
namespace {

using kernels::AttentionShape;
using kernels::HeadStrides;
using kernels::MatmulShape;

// The kernel sums a whole head in one go, and keeps a band of queries in the first-level cache.
constexpr std::int64_t kWidestHead = 256;
// Fewer queries are fast only if every operand has its rows dense.
constexpr std::int64_t kFewestStridedQueries = 4;

// How an access goes through [batch, head, row, column], if it has those sizes and that is even.
std::optional<HeadStrides> head_strides(const Access& access,
                                        const std::array<std::int64_t, 4>& sizes) {
  std::array<std::int64_t, 4> strides = {};
  std::size_t next = 0;
  Extent left{1, 0};
  for (std::size_t dim = sizes.size(); dim-- > 0;) {
    if (sizes[dim] == 1) {
      strides[dim] = 1;
      continue;
    }
    if (left.size == 1 && next < access.extents.size()) left = access.extents[next++];
    if (left.size % sizes[dim] != 0) return std::nullopt;
    strides[dim] = left.stride / kFloatBytes;
    left = {left.size / sizes[dim], left.stride * sizes[dim]};
  }
  if (left.size != 1 || next != access.extents.size()) return std::nullopt;
  return HeadStrides{strides[0], strides[1], strides[2], strides[3]};
}

// How many matrices of that many elements an access visits before it first jumps, or else `most`.
std::int64_t evenly_spaced(const Access& access, std::int64_t elements, std::int64_t most) {
  std::int64_t count = 1;
  for (const Extent& extent : access.extents) {
    if ((count *= extent.size) > elements) return std::min(most, count / elements);
  }
  return most;
}

bool is_softmax(const Schedule& schedule, const Kernel& kernel) {
  static const ops::Row* const rows[] = {ops::row_named("softmax"), ops::row_named("_softmax")};
  if (kernel.nodes.empty() || std::holds_alternative<BoxedWork>(kernel.work)) return false;
  const ir::Node& node = schedule.graph.nodes[kernel.nodes[0]];
  return node.op && std::ranges::count(rows, &node.op->row()) != 0;
}

// The kernels that touch a storage, in order.
struct StorageUses {
  std::vector<std::size_t> all;
  std::vector<std::size_t> writes;
};

// Walks back from one product, through the kernels that made its left operand.
class AttentionMatch {
 public:
  AttentionMatch(const Schedule& schedule, const std::vector<StorageUses>& uses, std::size_t last)
      : schedule_(schedule),
        uses_(uses),
        last_(last),
        at_(last),
        product_(std::get<MatmulShape>(schedule.kernels[last].work)),
        batches_(product_.outer.size * product_.inner.size),
        scores_(batches_ * product_.m * product_.k) {}

  std::optional<Kernel> find() {
    const Kernel& last = current();
    if (last.operands[2].buffer != kNone || !step_back(last.operands[0]) || !pass_softmax()) {
      return std::nullopt;
    }
    pass_mask();
    pass_scale();
    const auto* first = std::get_if<MatmulShape>(&current().work);
    if (first == nullptr || current().operands[2].buffer != kNone || first->m != product_.m ||
        first->n != product_.k || std::max(first->k, product_.n) > kWidestHead) {
      return std::nullopt;
    }
    Kernel kernel{.elements = last.elements,
                  .operands = {current().operands[0], current().operands[1], last.operands[1],
                               mask_, last.operands.back()},
                  .read_count = 4,
                  .nodes = last.nodes};
    kernel.nodes.append(nodes_);
    if (!is_intact(kernel.operands[0]) || !is_intact(kernel.operands[1]) ||
        !set_shape(kernel.operands, first->k)) {
      return std::nullopt;
    }
    kernel.work = shape_;
    return kernel;
  }

 private:
  [[nodiscard]] const Kernel& current() const { return schedule_.kernels[at_]; }

  // Whether it goes straight through a buffer that holds the scores and nothing else.
  [[nodiscard]] bool is_whole(const Access& access) const {
    return access.buffer != kNone && access.offset == 0 && access.is_adjacent_floats() &&
           (access.extents.empty() ? 1 : access.extents[0].size) == scores_ &&
           schedule_.buffers[access.buffer].bytes == scores_ * kFloatBytes &&
           !schedule_.buffers[access.buffer].given;
  }

  // Whether what the current kernel reads is still there for the last one.
  [[nodiscard]] bool is_intact(const Access& read) const {
    const std::vector<std::size_t>& writes = uses_[schedule_.storage_of(read)].writes;
    const auto next = std::ranges::lower_bound(writes, at_);
    return next == writes.end() || *next > last_;
  }

  // Goes to the kernel that last wrote a storage, if it wrote all the scores and nothing but the
  // kernels up to `reader` has a use for them.
  bool step_back(std::int32_t storage, std::size_t reader) {
    const StorageUses& uses = uses_[storage];
    const auto later = std::ranges::lower_bound(uses.writes, at_);
    if (later == uses.writes.begin() || schedule_.storages[storage].escapes) return false;
    const std::size_t writer = *(later - 1);
    const Kernel& kernel = schedule_.kernels[writer];
    const bool is_rewritten = later != uses.writes.end() && *later == reader;
    const auto is_other = [&](std::size_t use) {
      return use > writer && (use < at_ || (use > reader && !is_rewritten));
    };
    if (kernel.writes().size() != 1 || !is_whole(kernel.operands.back()) ||
        std::ranges::any_of(uses.all, is_other)) {
      return false;
    }
    at_ = writer;
    nodes_.append(kernel.nodes);
    return true;
  }

  bool step_back(const Access& read) {
    return is_whole(read) && step_back(schedule_.storage_of(read), at_);
  }

  bool pass_softmax() {
    if (!is_softmax(schedule_, current())) return false;
    const std::size_t end = at_;
    while (at_ > 0 && schedule_.kernels[at_ - 1].nodes == schedule_.kernels[end].nodes) --at_;
    const ir::Graph& graph = schedule_.graph;
    const ir::Node& node = graph.nodes[current().nodes[0]];
    const ir::Value& input = graph[node.inputs[0]];
    const c10::IValue& dim = graph[node.inputs[1]].constant;
    const ir::TensorType& result = graph[node.outputs[0]].type;
    // The result is dense and row-major, so an input of the same type is too.
    return dim.isInt() && (dim.toInt() == -1 || dim.toInt() + 1 == std::ssize(result.sizes)) &&
           !result.sizes.empty() && result.sizes.back() == product_.k &&
           input.type.dtype == at::kFloat && input.type.strides == result.strides &&
           step_back(input.storage, end);
  }

  [[nodiscard]] const PointwiseWork* pointwise() const {
    const auto* work = std::get_if<PointwiseWork>(&current().work);
    return work != nullptr && work->domain == kernels::Format::Float ? work : nullptr;
  }

  void pass_mask() {
    if (pointwise() == nullptr || pointwise()->op != kernels::Op::Add) return;
    const std::span<const Access> reads = current().reads();
    for (const std::size_t side : {0, 1}) {
      const Access& mask = reads[1 - side];
      if (mask.buffer != kNone && mask.format == kernels::Format::Float && is_intact(mask) &&
          step_back(reads[side])) {
        mask_ = mask;
        shape_.mask_kind = kernels::MaskKind::Float;
        return;
      }
    }
  }

  void pass_scale() {
    const PointwiseWork* work = pointwise();
    if (work == nullptr || (work->op != kernels::Op::Mul && work->op != kernels::Op::Div) ||
        current().operands[1].buffer != kNone) {
      return;
    }
    const auto number = static_cast<float>(work->constants[1]);
    const float scale = work->op == kernels::Op::Mul ? number : 1 / number;
    if (std::isnormal(scale) && step_back(current().operands[0])) shape_.scale = scale;
  }

  bool set_shape(const std::vector<Access>& operands, std::int64_t key_width) {
    const std::int64_t queries = product_.m;
    const std::int64_t keys = product_.k;
    const std::int64_t matrices[][2] = {{queries, key_width},
                                        {key_width, keys},
                                        {keys, product_.n},
                                        {queries, keys},
                                        {queries, product_.n}};
    std::int64_t heads = batches_;
    for (std::size_t i = 0; i < operands.size(); ++i) {
      heads = evenly_spaced(operands[i], matrices[i][0] * matrices[i][1], heads);
    }
    if (batches_ % heads != 0) return false;
    HeadStrides* const targets[] = {&shape_.query, &shape_.key, &shape_.value, &shape_.mask,
                                    &shape_.out};
    for (std::size_t i = 0; i < operands.size(); ++i) {
      if (operands[i].buffer == kNone) continue;
      const std::optional<HeadStrides> strides =
          head_strides(operands[i], {batches_ / heads, heads, matrices[i][0], matrices[i][1]});
      if (!strides) return false;
      *targets[i] = *strides;
    }
    std::swap(shape_.key.row, shape_.key.column);
    shape_.batch = batches_ / heads;
    shape_.heads = shape_.key_heads = heads;
    shape_.queries = queries;
    shape_.keys = keys;
    shape_.key_width = key_width;
    shape_.value_width = product_.n;
    return queries >= kFewestStridedQueries ||
           (shape_.query.column == 1 && shape_.key.column == 1 && shape_.value.column == 1);
  }

  const Schedule& schedule_;
  const std::vector<StorageUses>& uses_;
  std::size_t last_;
  std::size_t at_;
  const MatmulShape& product_;
  std::int64_t batches_;
  std::int64_t scores_;
  AttentionShape shape_{.nan_if_blind = true};
  Access mask_;
  decltype(Kernel::nodes) nodes_;
};

}  // namespace

void find_attention(Schedule& schedule) {
  std::vector<Kernel>& kernels = schedule.kernels;
  const auto softens = [&](const Kernel& kernel) { return is_softmax(schedule, kernel); };
  if (std::ranges::none_of(kernels, softens)) return;
  std::vector<StorageUses> uses(schedule.storages.size());
  for (std::size_t index = 0; index < kernels.size(); ++index) {
    schedule.for_each_storage(kernels[index], [&](std::int32_t storage, bool written) {
      uses[storage].all.push_back(index);
      if (written) uses[storage].writes.push_back(index);
    });
  }
  for (std::size_t index = 0; index < kernels.size(); ++index) {
    if (!std::holds_alternative<MatmulShape>(kernels[index].work)) continue;
    if (std::optional<Kernel> found = AttentionMatch(schedule, uses, index).find()) {
      kernels[index] = std::move(*found);
    }
  }
}

}  // namespace slipstream::compile
