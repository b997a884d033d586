// The text form of a plan.
#include <sstream>

#include "passes/plan.h"

namespace slipstream::passes {
namespace {

constexpr const char* kReductions[] = {"Sum", "SumOfSquares", "Max", "Min"};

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

  void operator()(const ReleaseStep& /*step*/) {}

  void operator()(const AllocateStep& step) {
    const ir::TensorType& type = plan_.calls[step.target].type;
    out_ << "allocate " << c10::toString(type.dtype) << c10::IntArrayRef(type.sizes);
  }

  void operator()(const CallStep& step) {
    const ir::Node& node = plan_.calls.nodes[step.node];
    out_ << (node.op ? "call " + c10::toString(node.op->operator_name()) : "check");
  }

  void operator()(const LoopStage& stage) {
    const std::vector<std::int64_t>& sizes = stage.loop.nest().sizes;
    out_ << "loop " << c10::IntArrayRef(std::vector(sizes.rbegin(), sizes.rend()));
    for (const kernels::Instruction& instruction : stage.loop.code().instructions) {
      if (instruction.opcode == kernels::kEndOfCode) break;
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

  void operator()(const LookupStep& step) {
    out_ << "lookup " << step.work.count << " of " << step.work.table_rows << " rows";
  }

 private:
  const Plan& plan_;
  std::ostringstream out_;
};

}  // namespace

std::string to_string(const Plan& plan) { return Printer(plan).print(); }

}  // namespace slipstream::passes
