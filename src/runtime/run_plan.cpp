#include "runtime/run_plan.h"

#include <c10/core/CPUAllocator.h>
#include <c10/util/SmallVector.h>

#include <algorithm>
#include <span>
#include <utility>

#include "runtime/boxed.h"
#include "runtime/freezer.h"
#include "runtime/launch.h"
#include "runtime/memory/arena.h"
#include "runtime/memory/small_blocks.h"
#include "runtime/slides.h"

namespace slipstream::runtime {
namespace {

// The state of one call. Each step returns false to leave the plan.
class Run {
 public:
  Run(const Plan& plan, std::span<const std::optional<Slide>> slides, Host& host)
      : plan_(plan),
        slides_(slides),
        host_(host),
        arena_(plan.arena_bytes),
        registers_(plan.registers) {
    bases_.resize_for_overwrite(plan.bases);
    bases_[kArenaBase] = arena_.data();
    bases_[kNullBase] = nullptr;
    for (const auto& [base, constant] : plan.constant_bases) {
      bases_[base] = static_cast<std::byte*>(const_cast<void*>(constant.const_data_ptr()));
    }
  }

  bool take_inputs(const at::Tensor* const* inputs) {
    inputs_ = inputs;
    for (std::size_t i = 0; i < plan_.input_positions.size(); ++i) {
      registers_[plan_.calls.inputs[i]] = *inputs[plan_.input_positions[i]];
    }
    for (const Binding& binding : plan_.input_bindings) {
      if (!bind(binding, *inputs[binding.source])) return false;
    }
    if (plan_.work < kLongWork && !host_.released) return true;
    pinned_.reserve(plan_.input_bindings.size());
    for (const Binding& binding : plan_.input_bindings) {
      pinned_.push_back(inputs[binding.source]->storage());
    }
    host_.release_interpreter();
    return true;
  }

  [[gnu::flatten]] bool take_steps(std::span<const Step> steps) {
    for (const Step& step : steps) {
      if (!host_.goes_on() || !std::visit(*this, step)) return false;
    }
    return true;
  }

  void give_outputs(at::Tensor* outputs) {
    for (const ir::ValueId id : plan_.calls.outputs) {
      *outputs++ = std::move(registers_[id]).toTensor();
    }
  }

  // As at::empty_strided, without working out again what the plan knows.
  bool operator()(const AllocateStep& step) {
    const ir::TensorType& type = plan_.calls[step.target].type;
    c10::Allocator* allocator = c10::GetCPUAllocator();
    static const c10::Allocator* const usual = c10::GetDefaultCPUAllocator();
    c10::DataPtr data = allocator == usual && !host_.profiled ? allocate_quickly(step.bytes)
                                                              : allocator->allocate(step.bytes);
    if (step.base != kNullBase) bases_[step.base] = static_cast<std::byte*>(data.get());
    auto storage = c10::make_intrusive<c10::StorageImpl>(
        c10::StorageImpl::use_byte_size_t(), step.bytes, std::move(data), allocator, true);
    auto tensor = c10::make_intrusive<c10::TensorImpl, c10::UndefinedTensorImpl>(
        std::move(storage), c10::DispatchKeySet(c10::DispatchKey::CPU),
        c10::scalarTypeToTypeMeta(type.dtype));
    tensor->set_sizes_and_strides(c10::IntArrayRef(type.sizes), c10::IntArrayRef(type.strides));
    const bool as_recorded = tensor->key_set() == type.keys;
    registers_[step.target] = at::Tensor(std::move(tensor));
    return as_recorded;
  }

  [[gnu::noinline]] bool operator()(const CallStep& step) {
    const std::optional<Slide> none;
    if (const std::optional<Slide>& slide = slides_.empty() ? none : slides_[step.node]) {
      if (const std::optional<std::int64_t> bytes = slide->bytes(host_.numbers))
        return bind_view(step, *bytes);
    }
    if (!run_boxed(plan_.calls, plan_.calls.nodes[step.node], registers_, stack_, host_)) {
      return false;
    }
    return std::ranges::all_of(step.bindings, [&](const Binding& binding) {
      return bind(binding, registers_[binding.source].toTensor());
    });
  }

  bool operator()(const ReleaseStep& step) {
    registers_[step.target] = c10::IValue();
    return true;
  }

  [[gnu::noinline]] bool operator()(const PackStep& step) {
    const kernels::Packing& packing = step.packing;
    c10::SmallVector<std::int64_t, 16> recipe{reinterpret_cast<std::intptr_t>(packing.pack),
                                              step.weight.offset};
    recipe.append(packing.sizes.begin(), packing.sizes.end());
    const at::Tensor packed = plan_.freezer->recall(recipe, {inputs_ + step.input, 1}, [&] {
      at::Tensor copy = room_for_packing(packing.floats);
      const std::byte* weight = bases_[step.weight.base] + step.weight.offset;
      packing.pack(packing.sizes, reinterpret_cast<const float*>(weight), copy.data_ptr<float>());
      return copy;
    });
    bases_[step.base] =
        static_cast<std::byte*>(pinned_.emplace_back(packed.storage()).mutable_data());
    return true;
  }

  bool operator()(const CommitStep& /*step*/) { return host_.commit(); }

  bool operator()(const NumberStep& step) { return exchange(step, bases_.data(), host_.numbers); }

  bool operator()(const RoutineStep& step) { return attempt(plan_.isa, step, bases_.data()); }

  bool operator()(const BandStep& step) {
    for (std::int64_t row = 0; row < step.rows; row += step.slice_rows) {
      if (row != 0 && !host_.goes_on()) return false;
      if (!launch(plan_.isa, step, bases_.data(), row, std::min(step.rows, row + step.slice_rows)))
        return false;
    }
    return true;
  }

  template <class Kernel>
  bool operator()(const Kernel& step) {
    launch(plan_.isa, step, bases_.data());
    return true;
  }

 private:
  // The view's register takes the whole tensor, and so keeps its memory.
  bool bind_view(const CallStep& step, std::int64_t bytes) {
    const ir::Node& node = plan_.calls.nodes[step.node];
    const at::Tensor& whole = (registers_[node.outputs[0]] = registers_[node.inputs[0]]).toTensor();
    return std::ranges::all_of(step.bindings,
                               [&](const Binding& binding) { return bind(binding, whole, bytes); });
  }

  // Fails if the storage has been shrunk under the tensor, which leaves the tensor's type as it
  // was.
  bool bind(const Binding& binding, const at::Tensor& tensor, std::int64_t skipped = 0) {
    const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
    const c10::Storage& storage = impl.storage();
    const std::size_t start = (impl.storage_offset() * impl.dtype().itemsize()) + skipped;
    if (start + binding.bytes > storage.nbytes()) return false;
    void* data = binding.written ? storage.mutable_data() : const_cast<void*>(storage.data());
    bases_[binding.base] = static_cast<std::byte*>(data) + start;
    return data != nullptr;
  }

  const Plan& plan_;
  std::span<const std::optional<Slide>> slides_;
  Host& host_;
  const at::Tensor* const* inputs_ = nullptr;
  Arena arena_;
  c10::SmallVector<c10::IValue, 16> registers_;
  c10::SmallVector<std::byte*, 64> bases_;
  std::vector<c10::Storage> pinned_;
  torch::jit::Stack stack_;
};

template <class Item>
std::size_t bytes_of(const std::vector<Item>& items) {
  return items.capacity() * sizeof(Item);
}

std::size_t bytes_of(const BoundLoop& bound) {
  const kernels::Loop& loop = bound.loop;
  return bytes_of(bound.streams) + bytes_of(loop.nest().streams) +
         bytes_of(loop.code().instructions) + bytes_of(loop.code().constants);
}

std::size_t bytes_of(const Plan& plan) {
  std::size_t bytes = sizeof(Plan) + bytes_of(plan.steps) + bytes_of(plan.labels) +
                      bytes_of(plan.input_bindings) + bytes_of(plan.calls.values) +
                      bytes_of(plan.calls.nodes);
  for (const Label& label : plan.labels)
    bytes += bytes_of(label.operators) + bytes_of(label.inputs);
  for (const auto& [base, constant] : plan.constant_bases) bytes += constant.storage().nbytes();
  for (const ir::Value& value : plan.calls.values) {
    if (value.storage >= 0 && value.constant.isTensor()) bytes += value.type.span_in_bytes();
  }
  for (const Step& step : plan.steps) {
    const auto* band = std::get_if<BandStep>(&step);
    if (band == nullptr) continue;
    bytes += bytes_of(band->members);
    for (const auto& member : band->members) {
      if (const auto* loop = std::get_if<BoundLoop>(&member)) bytes += bytes_of(*loop);
    }
  }
  return bytes;
}

class PlanProgram final : public Program {
 public:
  explicit PlanProgram(Plan plan) : plan_(std::move(plan)), slides_(find_slides(plan_.calls)) {
    calls_operators = !plan_.calls.nodes.empty();
    work = plan_.work;
    bytes = bytes_of(plan_);
  }

  bool run(const at::Tensor* const* inputs, at::Tensor* outputs, Host& host) const override {
    Run run(plan_, slides_, host);
    if (!run.take_inputs(inputs)) return false;
    if (!(host.profiled ? run_profiled(run) : run.take_steps(plan_.steps))) return false;
    run.give_outputs(outputs);
    return true;
  }

  [[nodiscard]] std::string describe() const override { return to_string(plan_); }
  [[nodiscard]] std::vector<KernelText> kernels() const override { return kernels_of(plan_); }

 private:
  // A boxed call makes its own event.
  [[gnu::noinline]] bool run_profiled(Run& run) const {
    const std::span<const Step> steps = plan_.steps;
    std::size_t done = 0;
    for (const Label& label : plan_.labels) {
      if (!run.take_steps(steps.subspan(done, label.step - done))) return false;
      const Event event(label);
      if (!run.take_steps(steps.subspan(label.step, 1))) return false;
      done = label.step + 1;
    }
    return run.take_steps(steps.subspan(done));
  }

  Plan plan_;
  std::vector<std::optional<Slide>> slides_;
};

}  // namespace

std::unique_ptr<Program> make_program(Plan plan) {
  return std::make_unique<PlanProgram>(std::move(plan));
}

}  // namespace slipstream::runtime
