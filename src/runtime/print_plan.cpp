// The text form of a plan.
#include <algorithm>
#include <cmath>
#include <iterator>
#include <sstream>
#include <utility>

#include "runtime/plan.h"

namespace slipstream::runtime {
namespace {

constexpr const char* kRoutines[] = {"bags",   "scan",  "resample",      "peaks",
                                     "forbid", "solve", "matmul Double", "fourier"};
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
    for (const ops::Operator& op : label.operators) {
      out_ << std::exchange(separator, ", ") << op.schema().name();
    }
    out_ << ": ";
    std::visit(*this, plan_.steps[label.step]);
    return out_.str();
  }

  void operator()(const ReleaseStep& /*step*/) {}

  void operator()(const CommitStep& /*step*/) { out_ << "commit"; }

  void operator()(const PackStep& step) {
    out_ << "packed weight of " << step.packing.floats << " floats";
  }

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

  void operator()(const BoundLoop& member) {
    const std::vector<std::int64_t>& sizes = member.loop.nest().sizes;
    out_ << (member.loop.is_generated() ? "generated loop " : "loop ")
         << c10::IntArrayRef(std::vector(sizes.rbegin(), sizes.rend()));
    print_domain(member.loop.code().domain);
    if (const std::size_t regions = member.loop.nest().regions.size(); regions != 0)
      out_ << " through " << regions << " regions";
    for (const kernels::Instruction& instruction : member.loop.code().instructions) {
      if (kernels::op_of(instruction.opcode) == kernels::Op::Constant) continue;
      out_ << ' ' << kernels::info(kernels::op_of(instruction.opcode)).name;
    }
  }

  void operator()(const BoundReduction& member) {
    const kernels::Lines& lines = member.shape.lines;
    out_ << "reduce [" << lines.outer << ", " << lines.length;
    if (lines.inner != 1) out_ << ", " << lines.inner;
    out_ << ']';
    print_domain(lines.format);
    constexpr const char* kResults[] = {"", "Position of ", "Variance about ", "Deviation about "};
    out_ << ' ' << kResults[static_cast<int>(member.shape.result)]
         << info(member.shape.reduction).name;
  }

  void operator()(const BoundLookup& member) {
    constexpr const char* kMoves[] = {"gather", "locate", "scatter", "scatter Add"};
    out_ << kMoves[static_cast<int>(member.shape.move)] << ' ' << member.shape.pieces << " x "
         << member.shape.bytes << " bytes";
  }

  void operator()(const BandStep& step) {
    if (step.members.size() == 1) return std::visit(*this, step.members[0]);
    out_ << "band of " << step.rows << " rows, " << step.block_rows << " at a time";
    if (step.lag != 0) out_ << ", the last member " << step.lag << " behind";
    for (const auto& member : step.members) {
      out_ << "\n    ";
      std::visit(*this, member);
    }
  }

  void operator()(const ProductStep& step) {
    const kernels::MatmulShape& shape = step.matmul.shape();
    out_ << "matmul " << shape.outer.size * shape.inner.size << " x [" << shape.m << ", " << shape.k
         << "] @ [" << shape.k << ", " << shape.n << ']';
    if (shape.b_format != kernels::Format::Float) out_ << " of " << info(shape.b_format).name;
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
  void print_domain(kernels::Format domain) {
    if (domain != kernels::Format::Float) out_ << " in " << info(domain).name;
  }

  const Plan& plan_;
  std::ostringstream out_;
};

}  // namespace

std::string Label::text() const {
  std::vector<std::string_view> names;
  for (const ops::Operator& op : operators) {
    const std::string_view name = op.schema().name();
    if (std::ranges::find(names, name) == names.end()) names.push_back(name);
  }
  return c10::Join(", ", names);
}

std::string to_string(const Plan& plan) { return Printer(plan).print(); }

std::vector<KernelText> kernels_of(const Plan& plan) {
  std::vector<KernelText> kernels;
  kernels.reserve(plan.labels.size());
  for (const Label& label : plan.labels) {
    kernels.push_back({Printer(plan).print(label), label.sites});
  }
  for (const ir::Node& node : plan.calls.nodes) {
    if (node.op) kernels.push_back({node.op->name(), {node.site}, true});
  }
  return kernels;
}

}  // namespace slipstream::runtime
