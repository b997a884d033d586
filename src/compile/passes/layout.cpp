// From groups of kernels to steps: where each buffer lies and for how long, and how loops are
// nested.
#include <algorithm>
#include <utility>

#include "compile/passes.h"
#include "compile/passes/calls.h"
#include "compile/passes/labels.h"
#include "compile/passes/offsets.h"

namespace slipstream::compile {
namespace {

// Work is counted as for runtime::kLongWork.
constexpr std::int64_t kWorkForAThread = std::int64_t{1} << 17;
constexpr std::int64_t kWorkForASlice = std::int64_t{1} << 27;
constexpr std::int64_t kFewestSliceRows = 64;  // so that threads can still share one
constexpr std::int64_t kBoxedWorkPerElement = 16;
constexpr std::int64_t kWorkPerLookup = 16;

// Of the largest operand in a band. A few such blocks fit the first-level cache. A band with many
// members does better to start each less often.
constexpr std::int64_t kBlockBytes = 16384;
constexpr std::size_t kFewMembers = 6;

// A band with an operand this large waits on memory, which takes a while to get up to speed after
// each member that does not use it. Its blocks are sized for the second-level cache instead.
constexpr std::int64_t kLargeBandBytes = std::int64_t{1} << 20;
constexpr std::int64_t kLargeBlockBytes = 65536;

std::int64_t bytes_in(const Kernel& kernel) {
  if (const auto* lookup = std::get_if<kernels::Lookup>(&kernel.work))
    return lookup->pieces * lookup->bytes;
  const auto* loop = std::get_if<LoopWork>(&kernel.work);
  const std::int64_t item = info(loop != nullptr ? loop->domain : kernel.operands[0].format).size;
  return kernel.elements * item;
}

kernels::LoopNest nest_of(const Kernel& kernel) {
  const kernels::LoopNest& given = std::get<LoopWork>(kernel.work).nest;
  if (!given.regions.empty()) return given;
  Cuts cuts;
  for (const Access& access : kernel.operands) cuts.add(access);
  return nest_for(kernel.operands, cuts);
}

class Layout {
 public:
  Layout(const Schedule& schedule, const std::vector<Group>& groups, kernels::Isa isa,
         std::shared_ptr<runtime::Freezer> freezer)
      : schedule_(schedule),
        groups_(groups),
        plan_{.isa = isa, .freezer = std::move(freezer)},
        registers_(extract_calls(schedule, plan_)),
        homes_(schedule.buffers.size()),
        buffer_of_(schedule.graph.values.size(), kNone),
        last_uses_(plan_.registers, kNone),
        filled_(plan_.registers) {}

  runtime::Plan run() && {
    find_lifetimes();
    const ir::Graph& graph = schedule_.graph;
    for (std::size_t position = 0; position < graph.inputs.size(); ++position) {
      bind(graph.inputs[position], static_cast<std::int32_t>(position), plan_.input_bindings);
    }
    for (const ir::ValueId id : plan_.calls.inputs) filled_[id] = true;
    for (now_ = 0; now_ < std::ssize(groups_); ++now_) add_group(groups_[now_]);
    for (const ir::ValueId id : graph.outputs) allocate(id);
    plan_.arena_bytes = arena_.peak();
    plan_.work = work_;
    return std::move(plan_);
  }

 private:
  // The groups in which kernels touch a buffer, and where they find it.
  struct Home {
    int first = kNone;
    int last = kNone;
    bool written = false;
    std::optional<runtime::Address> address;
  };

  [[nodiscard]] std::span<const Kernel> kernels_of(const Group& group) const {
    return std::span(schedule_.kernels).subspan(group.first, group.count);
  }

  [[nodiscard]] ir::ValueId register_of(BufferId buffer) const {
    const ir::ValueId value = schedule_.buffers[buffer].value;
    return value == kNone ? kNone : registers_[value];
  }

  template <class Visit>
  void for_each_buffer(const Group& group, Visit visit) const {
    for (const Kernel& kernel : kernels_of(group)) {
      for (const Access& access : kernel.operands) {
        if (access.buffer != kNone) visit(access.buffer);
      }
    }
  }

  template <class Visit>
  void for_each_register(const Group& group, Visit visit) const {
    const auto visit_value = [&](ir::ValueId id) {
      if (id != kNone && registers_[id] != kNone) visit(registers_[id]);
    };
    for_each_buffer(group, [&](BufferId id) { visit_value(schedule_.buffers[id].value); });
    if (const auto* boxed = std::get_if<BoxedWork>(&kernels_of(group)[0].work)) {
      const ir::Node& node = schedule_.graph.nodes[boxed->node];
      node.for_each_read(schedule_.graph, visit_value);
      ir::for_each_result(schedule_.graph, node, visit_value);
    }
  }

  void find_lifetimes() {
    for (BufferId id = 0; id < std::ssize(schedule_.buffers); ++id) {
      if (schedule_.buffers[id].value != kNone) buffer_of_[schedule_.buffers[id].value] = id;
    }
    for (int time = 0; time < std::ssize(groups_); ++time) {
      for_each_buffer(groups_[time], [&](BufferId id) {
        if (homes_[id].first == kNone) homes_[id].first = time;
        homes_[id].last = time;
      });
      for_each_register(groups_[time], [&](ir::ValueId id) { last_uses_[id] = time; });
      for (const Kernel& kernel : kernels_of(groups_[time])) {
        for (const Access& access : kernel.writes()) homes_[access.buffer].written = true;
      }
    }
    for (const ir::ValueId id : plan_.calls.outputs) last_uses_[id] = kNone;
  }

  // A base pointer for the buffer, or kNone if no kernel touches it.
  std::int32_t add_base(BufferId buffer) {
    if (buffer == kNone || homes_[buffer].first == kNone) return runtime::kNullBase;
    const auto base = static_cast<std::int32_t>(plan_.bases++);
    homes_[buffer].address = runtime::Address{.base = base};
    return base;
  }

  void bind(ir::ValueId value, std::int32_t source, std::vector<runtime::Binding>& bindings) {
    const BufferId buffer = buffer_of_[value];
    if (const std::int32_t base = add_base(buffer); base != runtime::kNullBase) {
      bindings.push_back({source, base, schedule_.buffers[buffer].bytes, homes_[buffer].written});
    }
  }

  // Does nothing for a number, for a value that has no register, or if its tensor exists already.
  void allocate(ir::ValueId value) {
    const ir::ValueId target = registers_[value];
    if (target == kNone || filled_[target] || buffer_of_[value] == kNone) return;
    filled_[target] = true;
    const BufferId buffer = buffer_of_[value];
    plan_.steps.emplace_back(
        runtime::AllocateStep{target, add_base(buffer), schedule_.buffers[buffer].bytes});
  }

  // Whether only the present group touches it.
  [[nodiscard]] bool lives_in_band(BufferId id) const {
    const Home& home = homes_[id];
    return home.written && home.first == now_ && home.last == now_ &&
           !schedule_.buffers[id].given && register_of(id) == kNone;
  }

  void place(BufferId id, runtime::BandStep* band) {
    const Buffer& buffer = schedule_.buffers[id];
    Home& home = homes_[id];
    if (home.address) return;
    if (buffer.given) {
      const at::Tensor& constant = schedule_.graph[buffer.value].constant.toTensor();
      plan_.constant_bases.emplace_back(add_base(id), constant);
    } else if (register_of(id) != kNone) {
      allocate(buffer.value);
    } else if (band != nullptr && lives_in_band(id)) {
      const std::int64_t row_bytes = buffer.bytes / band->rows;
      home.address = runtime::Address{runtime::kBlockBase, band->block_bytes, row_bytes};
      band->block_bytes += Offsets::padded(row_bytes * (band->block_rows + band->lag));
      if (band->lag != 0) band->carried.push_back(*home.address);
    } else {
      home.address = runtime::Address{runtime::kArenaBase, arena_.take(buffer.bytes)};
    }
  }

  void retire(const Group& group) {
    for_each_buffer(group, [&](BufferId id) {
      Home& home = homes_[id];
      if (home.last != now_ || !home.address || home.address->base != runtime::kArenaBase) return;
      arena_.give_back(home.address->offset, schedule_.buffers[id].bytes);
      home.address.reset();
    });
    for_each_register(group, [&](ir::ValueId id) {
      if (last_uses_[id] != now_) return;
      last_uses_[id] = kNone;
      if (plan_.calls[id].kind == ir::ValueKind::Tensor)
        plan_.steps.emplace_back(runtime::ReleaseStep{id});
    });
  }

  [[nodiscard]] runtime::Address address_of(const Access& access) const {
    if (access.buffer == kNone) return {};
    runtime::Address address = homes_[access.buffer].address.value_or(runtime::Address());
    address.offset += access.offset;
    return address;
  }

  template <std::size_t Count>
  [[nodiscard]] std::array<runtime::Address, Count> addresses_of(const Kernel& kernel) const {
    std::array<runtime::Address, Count> addresses;
    for (std::size_t i = 0; i < Count; ++i) addresses[i] = address_of(kernel.operands[i]);
    return addresses;
  }

  void add_group(const Group& group) {
    const std::span<const Kernel> kernels = kernels_of(group);
    const auto writes_outside = [&](const Kernel& kernel) {
      return schedule_.writes_outside(kernel);
    };
    if (std::ranges::any_of(kernels, writes_outside) && !std::exchange(committed_, true)) {
      for (const ir::ValueId id : schedule_.graph.outputs) allocate(id);
      plan_.steps.emplace_back(runtime::CommitStep());
    }
    if (const auto* boxed = std::get_if<BoxedWork>(&kernels[0].work)) {
      add_call(*boxed);
    } else if (group.rows != 0) {
      add_band(group);
    } else {
      for_each_buffer(group, [&](BufferId id) { place(id, nullptr); });
      add_kernel(kernels);
    }
    if (!std::holds_alternative<runtime::CallStep>(plan_.steps.back()) &&
        !std::holds_alternative<runtime::NumberStep>(plan_.steps.back())) {
      plan_.labels.push_back(label_of(schedule_.graph, kernels, plan_.steps.size() - 1));
    }
    retire(group);
  }

  void add_call(const BoxedWork& work) {
    const ir::Graph& graph = schedule_.graph;
    const ir::Node& node = graph.nodes[work.node];
    node.for_each_read(graph, [&](ir::ValueId id) {
      allocate(id);
      if (!work.is_view) work_ += kBoxedWorkPerElement * graph[id].type.numel();
    });
    runtime::CallStep step{.node = calls_++};
    for (const ir::ValueId output : node.outputs) {
      graph.for_each_leaf(output, [&](ir::ValueId id) {
        if (registers_[id] == kNone) return;
        filled_[registers_[id]] = true;
        bind(id, registers_[id], step.bindings);
        if (!work.is_view) work_ += kBoxedWorkPerElement * graph[id].type.numel();
      });
    }
    // A custom operator may wait for a thread that needs the interpreter.
    if (node.effect == ir::Effect::Custom) work_ += runtime::kLongWork;
    plan_.steps.emplace_back(std::move(step));
  }

  runtime::BoundLoop bound_loop(const Kernel& kernel, std::int64_t rows) {
    const auto& work = std::get<LoopWork>(kernel.work);
    kernels::Code code =
        kernels::assemble(work.terms, static_cast<int>(kernel.operands.size()), work.domain);
    work_ += kernel.elements * code.cost;
    kernels::LoopNest nest = nest_of(kernel);
    std::vector<runtime::Address> streams(kernel.operands.size());
    for (std::size_t i = 0; i < streams.size(); ++i) {
      streams[i] = address_of(kernel.operands[i]);
      nest.streams[i].is_cached = streams[i].base == runtime::kBlockBase;
    }
    return {
        {plan_.isa, std::move(code), std::move(nest)}, std::move(streams), kernel.elements / rows};
  }

  runtime::BoundLookup bound_lookup(const Kernel& kernel, std::int64_t rows) {
    const auto& shape = std::get<kernels::Lookup>(kernel.work);
    work_ += 2 * kernel.elements + kWorkPerLookup * shape.pieces;
    runtime::BoundLookup member{shape, address_of(kernel.operands[0]),
                                address_of(kernel.operands[1 + shape.indices])};
    for (int i = 0; i < shape.indices; ++i) member.indices[i] = address_of(kernel.operands[1 + i]);
    member.pieces_per_row = shape.pieces / rows;
    return member;
  }

  [[nodiscard]] std::int64_t block_rows_for(const Group& group) const {
    std::int64_t largest = 0;
    std::int64_t outside = 0;  // the most that a kernel touches of a buffer that outlives the band
    for (const Kernel& kernel : kernels_of(group)) {
      largest = std::max(largest, bytes_in(kernel));
      for (const Access& access : kernel.operands) {
        if (lives_in_band(access.buffer)) continue;
        outside =
            std::max(outside, std::min(schedule_.buffers[access.buffer].bytes, bytes_in(kernel)));
      }
    }
    std::int64_t block = group.count > kFewMembers ? 2 * kBlockBytes : kBlockBytes;
    if (outside >= kLargeBandBytes) block = kLargeBlockBytes;
    return std::clamp<std::int64_t>(block / (largest / group.rows), 1, group.rows);
  }

  void add_band(const Group& group) {
    const std::span<const Kernel> kernels = kernels_of(group);
    runtime::BandStep band{.rows = group.rows, .block_rows = group.rows, .lag = group.lag};
    if (group.count > 1) band.block_rows = std::max(block_rows_for(group), 4 * group.lag);
    for_each_buffer(group, [&](BufferId id) { place(id, group.count > 1 ? &band : nullptr); });
    const std::int64_t work_before = work_;
    for (const Kernel& kernel : kernels) {
      if (const auto* reduce = std::get_if<ReduceWork>(&kernel.work)) {
        const auto [source, result] = addresses_of<2>(kernel);
        band.members.emplace_back(
            runtime::BoundReduction{*reduce, source, result, reduce->results() / group.rows});
        work_ += 2 * kernel.elements;
      } else if (std::holds_alternative<kernels::Lookup>(kernel.work)) {
        band.members.emplace_back(bound_lookup(kernel, group.rows));
      } else {
        band.members.emplace_back(bound_loop(kernel, group.rows));
      }
    }
    const std::int64_t work_per_row = 1 + ((work_ - work_before) / group.rows);
    band.thread_rows = 1 + (kWorkForAThread / work_per_row);
    if (std::ranges::any_of(kernels, &Kernel::scatters)) band.thread_rows = band.rows;
    band.slice_rows =
        group.lag != 0 ? group.rows : std::max(kFewestSliceRows, kWorkForASlice / work_per_row);
    plan_.steps.emplace_back(std::move(band));
  }

  [[nodiscard]] bool is_frozen(const Access& weight) const {
    if (!plan_.freezer || weight.buffer == kNone) return false;
    const ir::ValueId value = schedule_.buffers[weight.buffer].value;
    return value != kNone && schedule_.graph[value].is_weight;
  }

  // Gives where the packed copy will lie.
  runtime::Address add_packing(const kernels::Packing& packing, const Access& weight) {
    const std::vector<ir::ValueId>& inputs = schedule_.graph.inputs;
    const auto input = std::ranges::find(inputs, schedule_.buffers[weight.buffer].value);
    const auto base = static_cast<std::int32_t>(plan_.bases++);
    plan_.steps.emplace_back(runtime::PackStep{
        packing, static_cast<std::size_t>(input - inputs.begin()), address_of(weight), base});
    return {.base = base};
  }

  void add_convolution(kernels::ConvolutionShape shape, const Kernel& kernel) {
    shape.weight_is_frozen = is_frozen(kernel.operands[1]);
    runtime::ConvolutionStep step{{plan_.isa, shape}};
    std::ranges::copy(addresses_of<7>(kernel), step.operands.begin());
    if (step.convolution.packing().pack != nullptr)
      step.operands.back() = add_packing(step.convolution.packing(), kernel.operands[1]);
    work_ += step.convolution.multiply_adds();
    plan_.steps.emplace_back(step);
  }

  void add_kernel(std::span<const Kernel> kernels) {
    const Kernel& kernel = kernels[0];
    if (const auto* product = std::get_if<kernels::MatmulShape>(&kernel.work)) {
      kernels::MatmulShape shape = *product;
      shape.b_is_frozen = is_frozen(kernel.operands[1]);
      runtime::ProductStep step{{plan_.isa, shape}, addresses_of<4>(kernel)};
      if (step.matmul.packing().pack != nullptr)
        step.operands[1] = add_packing(step.matmul.packing(), kernel.operands[1]);
      if (kernels.size() > 1) step.epilogue = bound_loop(kernels[1], 1);
      work_ += kernel.elements * product->k;
      plan_.steps.emplace_back(std::move(step));
    } else if (const auto* number = std::get_if<NumberWork>(&kernel.work)) {
      plan_.steps.emplace_back(
          runtime::NumberStep{*number, address_of(kernel.operands[0]), kernel.operands[0].format});
    } else if (const auto* attention = std::get_if<kernels::AttentionShape>(&kernel.work)) {
      work_ += 2 * kernel.elements * attention->keys;
      plan_.steps.emplace_back(runtime::AttentionStep{*attention, addresses_of<5>(kernel)});
    } else if (const auto* windows = std::get_if<kernels::ConvolutionShape>(&kernel.work)) {
      add_convolution(*windows, kernel);
    } else {
      runtime::RoutineStep step{std::get<kernels::Routine>(kernel.work)};
      for (const Access& access : kernel.operands) step.operands.push_back(address_of(access));
      work_ += 2 * kernel.elements;
      plan_.steps.emplace_back(std::move(step));
    }
  }

  const Schedule& schedule_;
  const std::vector<Group>& groups_;
  runtime::Plan plan_;
  std::vector<ir::ValueId> registers_;  // for each value
  std::vector<Home> homes_;             // for each buffer
  std::vector<BufferId> buffer_of_;     // for each value that a buffer starts at
  std::vector<int> last_uses_;          // for each register
  std::vector<bool> filled_;            // for each register
  Offsets arena_;
  int now_ = 0;
  bool committed_ = false;
  std::size_t calls_ = 0;
  std::int64_t work_ = 0;
};

}  // namespace

runtime::Plan lay_out(const Schedule& schedule, const std::vector<Group>& groups, kernels::Isa isa,
                      std::shared_ptr<runtime::Freezer> freezer) {
  return Layout(schedule, groups, isa, std::move(freezer)).run();
}

}  // namespace slipstream::compile
