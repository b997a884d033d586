// A schedule as text, for the tests of passes.
#pragma once

#include <ranges>
#include <sstream>
#include <string>
#include <utility>

#include "compile/schedule.h"
#include "testing.h"

namespace slipstream::testing {

// One line for each kernel: what it writes, its work, and what it reads. A buffer is named after
// its value, as `%3`, or else numbered, as `t5`. An operand that does not go straight through its
// buffer also shows its offset and its `size:stride` pairs, in elements and outermost first.
class ScheduleText {
 public:
  static std::string of(const compile::Schedule& schedule) {
    ScheduleText text(schedule);
    for (const compile::Kernel& kernel : schedule.kernels) text.line(kernel);
    return text.out_.str();
  }

  void operator()(const compile::BoxedWork& work) {
    out_ << (work.is_view ? "view " : "call ") << ir::name_of(schedule_.graph.nodes[work.node]);
  }
  void operator()(const compile::PointwiseWork& work) { out_ << info(work.op).name; }
  void operator()(const compile::LoopWork& work) {
    out_ << "loop";
    for (const kernels::Term& term : work.terms) {
      if (term.op > kernels::Op::Constant) out_ << ' ' << info(term.op).name;
    }
  }
  void operator()(const compile::ReduceWork& work) {
    out_ << "reduce " << info(work.reduction).name;
  }
  void operator()(const kernels::Lookup& lookup) {
    out_ << (lookup.scatters() ? "scatter" : "gather");
  }
  void operator()(const compile::NumberWork& /*work*/) { out_ << "number"; }
  void operator()(const kernels::MatmulShape& /*shape*/) { out_ << "matmul"; }
  void operator()(const kernels::AttentionShape& /*shape*/) { out_ << "attention"; }
  void operator()(const kernels::Routine& /*routine*/) { out_ << "routine"; }
  void operator()(const kernels::ConvolutionShape& shape) {
    out_ << "convolution from " << shape.low << " to " << shape.high;
  }

 private:
  explicit ScheduleText(const compile::Schedule& schedule) : schedule_(schedule) {}

  void line(const compile::Kernel& kernel) {
    list(kernel.writes(), "", " = ");
    std::visit(*this, kernel.work);
    list(kernel.reads(), " of ", "");
    out_ << '\n';
  }

  void list(std::span<const compile::Access> accesses, const char* before, const char* after) {
    bool any = false;
    for (const compile::Access& access : accesses) {
      if (access.buffer == compile::kNone) continue;
      out_ << (std::exchange(any, true) ? ", " : before);
      operand(access);
    }
    if (any) out_ << after;
  }

  void operand(const compile::Access& access) {
    const ir::ValueId value = schedule_.buffers[access.buffer].value;
    out_ << (value != compile::kNone ? join('%', value) : join('t', access.buffer));
    if (access.offset != 0) out_ << '+' << access.offset / compile::kFloatBytes;
    if (access.is_adjacent(compile::kFloatBytes)) return;
    const char* separator = "[";
    for (const compile::Extent& extent : std::views::reverse(access.extents)) {
      out_ << std::exchange(separator, " ") << extent.size << ':'
           << extent.stride / compile::kFloatBytes;
    }
    out_ << ']';
  }

  const compile::Schedule& schedule_;
  std::ostringstream out_;
};

}  // namespace slipstream::testing
