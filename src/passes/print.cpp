// The text form of a plan.
#include <cmath>
#include <iterator>
#include <sstream>
#include <utility>

#include "passes/plan.h"

namespace slipstream::passes {
namespace {

constexpr const char* kReductions[] = {"Sum", "SumOfSquares", "Mean", "Max", "Min"};
constexpr const char* kRoutines[] = {"gather",   "fold",  "locate", "scan",  "spread",
                                     "resample", "peaks", "forbid", "solve", "matmul Double"};
static_assert(std::size(kRoutines) == std::variant_size_v<kernels::Routine>);

class Printer {
 public:
  explicit Printer(const Plan& plan) : plan_(plan) {}

  std::string print() {
    out_ << "plan(" << kernels::name_of(plan_.isa) << ", " << plan_.arena_bytes
         << " bytes of arena):\n";
    for (const Step& step : plan_.steps) {
      if (std::holds_alternative<ReleaseStep>(step)) continue;
      out_ << "  ";
      std::visit(*this, step);
      out_ << '\n';
    }
    return out_.str();
  }

  std::string print(const Label& label) {
    const char* separator = "";
    for (const c10::OperatorHandle& op : label.operators) {
      out_ << std::exchange(separator, ", ") << op.operator_name().name;
    }
    out_ << ": ";
    std::visit(*this, plan_.steps[label.step]);
    return out_.str();
  }

  void operator()(const ReleaseStep& /*step*/) {}

  void operator()(const CommitStep& /*step*/) { out_ << "commit"; }

  void operator()(const NumberStep& step) {
    out_ << (step.work.from_memory ? "read" : "write") << " a number";
  }

  void operator()(const AllocateStep& step) {
    const ir::TensorType& type = plan_.calls[step.target].type;
    out_ << "allocate " << c10::toString(type.dtype) << c10::IntArrayRef(type.sizes);
  }

  void operator()(const CallStep& step) {
    const ir::Node& node = plan_.calls.nodes[step.node];
    out_ << (node.op ? "call " : "") << ir::name_of(node);
  }

  void operator()(const LoopStage& stage) {
    const std::vector<std::int64_t>& sizes = stage.loop.nest().sizes;
    out_ << "loop " << c10::IntArrayRef(std::vector(sizes.rbegin(), sizes.rend()));
    if (const kernels::Format domain = stage.loop.code().domain; domain != kernels::Format::Float) {
      out_ << (domain == kernels::Format::Double ? " in Double" : " in Long");
    }
    for (const kernels::Instruction& instruction : stage.loop.code().instructions) {
      if (kernels::op_of(instruction.opcode) == kernels::Op::Constant) continue;
      out_ << ' ' << kernels::info(kernels::op_of(instruction.opcode)).name;
    }
  }

  void operator()(const ReduceStage& stage) {
    out_ << "reduce [" << stage.work.rows.count << ", " << stage.work.rows.width << "] "
         << kReductions[static_cast<int>(stage.work.reduction)];
  }

  void operator()(const BandStep& step) {
    if (step.stages.size() == 1) return std::visit(*this, step.stages[0]);
    out_ << "band of " << step.rows << " rows, " << step.block_rows << " at a time";
    for (const auto& stage : step.stages) {
      out_ << "\n    ";
      std::visit(*this, stage);
    }
  }

  void operator()(const ProductStep& step) {
    const kernels::MatmulShape& shape = step.matmul.shape();
    out_ << "matmul " << shape.outer.size * shape.inner.size << " x [" << shape.m << ", " << shape.k
         << "] @ [" << shape.k << ", " << shape.n << ']';
    if (!step.epilogue) return;
    out_ << " with epilogue\n    ";
    (*this)(*step.epilogue);
  }

  void operator()(const AttentionStep& step) {
    const kernels::AttentionShape& shape = step.shape;
    out_ << "attention " << shape.batch * shape.heads << " heads, " << shape.queries << " queries, "
         << shape.keys << " keys";
  }

  void operator()(const ConvolutionStep& step) {
    const kernels::ConvolutionShape& shape = step.convolution.shape();
    constexpr const char* kKinds[] = {"convolution", "pool Sum", "pool Max"};
    out_ << kKinds[static_cast<int>(shape.combine)] << ' ' << step.convolution.method() << ", "
         << shape.groups << " x " << shape.inputs << " to " << shape.outputs << " channels, "
         << shape.depth.window * shape.height.window * shape.width.window << " taps, "
         << shape.images * shape.depth.output * shape.height.output * shape.width.output
         << " pixels";
    if (step.operands[3].base != kNullBase) out_ << ", scaled";
    if (step.operands[5].base != kNullBase) out_ << ", with residual";
    if (std::isfinite(shape.low) || std::isfinite(shape.high)) out_ << ", bounded";
  }

  void operator()(const RoutineStep& step) { out_ << kRoutines[step.routine.index()]; }

 private:
  const Plan& plan_;
  std::ostringstream out_;
};

}  // namespace

std::string to_string(const Plan& plan) { return Printer(plan).print(); }

std::vector<KernelText> kernels_of(const Plan& plan) {
  std::vector<KernelText> kernels;
  kernels.reserve(plan.labels.size());
  for (const Label& label : plan.labels) {
    kernels.push_back({Printer(plan).print(label), label.sites});
  }
  return kernels;
}

}  // namespace slipstream::passes
