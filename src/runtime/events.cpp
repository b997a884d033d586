#include "runtime/events.h"

#include <ATen/EmptyTensor.h>
#include <ATen/record_function.h>
#include <c10/util/ThreadLocalDebugInfo.h>

#include <string>
#include <utility>
#include <vector>

#include "runtime/label.h"

namespace slipstream::runtime {

struct Event::Open {
  explicit Open(at::RecordScope scope = at::RecordScope::FUNCTION) : function(scope) {}

  at::RecordFunction function;
  // The profiler lives in here.
  std::shared_ptr<c10::ThreadLocalDebugInfo> session = c10::ThreadLocalDebugInfo::current();
};

bool is_profiling() {
  return at::getStepCallbacksUnlessEmpty(at::RecordScope::FUNCTION).has_value();
}

Event::Event(std::string_view name) : open_(new Open) { open_->function.before(name); }

Event::Event(const ir::Span& span)
    : open_(span.kind == ir::Span::Kind::Range ? new Open(at::RecordScope::USER_SCOPE) : new Open) {
  std::vector<c10::IValue> inputs;
  if (span.arguments) inputs.emplace_back(*span.arguments);
  open_->function.before(span.name, &inputs);
}

Event::Event(const Label& kernel) : open_(new Open) {
  // Most of a kernel's operands are not tensors, so tensors without data stand for them.
  std::vector<c10::IValue> inputs;
  if (open_->function.needsInputs()) {
    for (const Label::Operand& input : kernel.inputs) {
      inputs.emplace_back(
          at::Tensor(at::detail::empty_strided_meta(input.sizes, input.strides, input.dtype)));
    }
  }
  open_->function.before("slipstream::kernel(" + kernel.text() + ")", &inputs);
}

// Code that CPython ran meanwhile may have stopped the profiler and started another, as its `step`
// does. The new one would write the end of this event into memory that the old one has freed.
void Event::Close::operator()(Open* open) const {
  const std::unique_ptr<Open> owned(open);
  std::shared_ptr<c10::ThreadLocalDebugInfo> present = c10::ThreadLocalDebugInfo::current();
  if (present == open->session) return;
  c10::ThreadLocalDebugInfo::_forceCurrentDebugInfo(nullptr);
  open->function.end();
  c10::ThreadLocalDebugInfo::_forceCurrentDebugInfo(std::move(present));
}

}  // namespace slipstream::runtime
