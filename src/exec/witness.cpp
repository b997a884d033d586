#include "exec/witness.h"

#include <ATen/core/Tensor.h>

#include <utility>

#include "cpython/internals.h"

namespace slipstream::exec {

void Witness::abandon() {
  for (guards::Reading* reading : {&objects_, &gradients_}) {
    for (cpython::Ref& object : reading->objects) static_cast<void>(object.release());
  }
}

void Witness::refresh() {
  if (epoch_ == nullptr) return;
  PyThreadState* thread = PyThreadState_Get();
  switches_ = slipstream_gil_switches(thread);
  has_company_ = has_company_ || thread->prev != nullptr || thread->next != nullptr;
  if (!has_company_) return;
  const guards::Reading older = std::exchange(objects_, read(false));
  refresh_gradients();
}

void Witness::refresh_gradients() {
  if (has_company_) std::exchange(gradients_, read(true));
}

std::uint64_t Witness::stamp(const at::Tensor& tensor) const {
  return tensor.is_inference() && epoch_->removes ? slipstream_gil_switches(PyThreadState_Get())
                                                  : bridge::version_of(tensor);
}

// The engine changes gradients without the GIL, so the count of switches is no shortcut in company.
bool Witness::compare() const {
  if (!has_company_) return switches_ == slipstream_gil_switches(PyThreadState_Get());
  return read(false).words == objects_.words && read(true).words == gradients_.words;
}

guards::Reading Witness::read(bool gradients) const {
  guards::Reading reading;
  for (const Target& target : epoch_->targets) {
    for (const guards::Step& step : target.reads) {
      if ((step.source == guards::Source::Gradient) == gradients)
        reading.add(step, &held_[target.held]);
    }
  }
  return reading;
}

}  // namespace slipstream::exec
