#include "replay/witness.h"

#include <ATen/core/Tensor.h>

#include "cpython/internals.h"

namespace slipstream::replay {

void Witness::refresh() {
  if (epoch_ == nullptr) return;
  PyThreadState* thread = PyThreadState_Get();
  switches_ = slipstream_gil_switches(thread);
  if (has_company() || thread->prev != nullptr || thread->next != nullptr)
    readings_ = std::make_unique<Readings>(Readings{read(false), read(true)});
}

void Witness::refresh_gradients() {
  if (has_company()) readings_->gradients = read(true);
}

std::uint64_t Witness::stamp(const at::Tensor& tensor) const {
  return tensor.is_inference() && epoch_->removes ? slipstream_gil_switches(PyThreadState_Get())
                                                  : bridge::version_of(tensor);
}

// The engine changes gradients without the GIL, so the count of switches is no shortcut in company.
bool Witness::compare() const {
  if (!has_company()) return switches_ == slipstream_gil_switches(PyThreadState_Get());
  return read(false).words == readings_->objects.words &&
         read(true).words == readings_->gradients.words;
}

guards::Reading Witness::read(bool gradients) const {
  guards::Reading reading;
  for (const trace::Target& target : epoch_->targets) {
    for (const guards::Step& step : target.reads) {
      if ((step.source == guards::Source::Gradient) == gradients)
        reading.add(step, &held_[target.held]);
    }
  }
  return reading;
}

}  // namespace slipstream::replay
