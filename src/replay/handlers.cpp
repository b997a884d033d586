#include "replay/handlers.h"

#include <c10/core/GradMode.h>

#include <vector>

#include "cpython/internals.h"
#include "guards/reading.h"

namespace slipstream::replay {
namespace {

constexpr std::chrono::milliseconds kInterval{10};

guards::Reading read(const trace::Epoch& epoch, const guards::Call& call, PyObject* const* held) {
  std::vector<PyObject*> slots(epoch.guards.slots);
  for (const auto& [index, slot] : epoch.given) slots[slot] = held[index];
  guards::Reading reading;
  reading.add(epoch.guards, call, slots);
  for (const auto& [index, slot] : epoch.numbers) {
    if (slots[slot] != nullptr && PyList_Check(slots[slot]))
      reading.words.push_back(PyList_GET_SIZE(slots[slot]));
  }
  return reading;
}

}  // namespace

bool Handlers::are_due() {
  if (slipstream_is_main_thread() == 0) return false;
  note_start();
  return Clock::now() - since_.value_or(Clock::time_point()) >= kInterval;
}

bool Handlers::run(const trace::Epoch& epoch, const guards::Call& call, PyObject* const* held) {
  const c10::AutoGradMode as_called(call.state.grad_enabled);
  const bridge::ThreadState settings = bridge::ThreadState::current();
  const guards::Reading before = read(epoch, call, held);
  if (Py_MakePendingCalls() < 0) return false;
  since_ = Clock::now();
  return bridge::ThreadState::current() == settings &&
         read(epoch, call, held).words == before.words;
}

}  // namespace slipstream::replay
