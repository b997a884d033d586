#include "cpython/paused_frame.h"

#include <optional>
#include <utility>

#include "cpython/errors.h"
#include "cpython/observer.h"
#include "cpython/resume.h"

namespace slipstream::cpython {
namespace {

// No header has this before Python 3.12.
struct RangeIterator {
  PyObject base;
#if PY_VERSION_HEX < 0x030C0000
  long given;
#else
  static constexpr long given = 0;
#endif
  long start;
  long step;
  long length;
};

WaitingFrame copy_of(const PausedFrame& paused) {
  WaitingFrame frame{.function = Ref::borrow(paused.function),
                     .code = paused.code,
                     .first_unit = paused.unit,
                     .unit = paused.unit,
                     .next_unit = paused.unit,
                     .wants_result = false};
  for (PyObject* slot : paused.slots) frame.slots.push_back(Ref::borrow(slot));
  return frame;
}

// The iterator's own code finds the frame beneath it, as in eager.
PyObject* next_within(PausedFrame& paused) {
  WaitingFrame frame = copy_of(paused);
  std::vector<Edit> edits;
  PyObject* item =
      call_within({&frame, 1}, [&] { return PyIter_Next(paused.slots.back()); }, edits);
  for (const Edit& edit : edits) {
    PyObject* old = paused.slots[edit.slot];
    if (old == nullptr || !PyCell_Check(old)) paused.set(edit.slot, Ref(edit.value).release());
  }
  return item;
}

}  // namespace

void PausedFrame::move_to(PyObject* own_function, PyCodeObject* own_code, int next_unit) {
  if (own_function != function) Py_XSETREF(function, Py_NewRef(own_function));
  if (own_code != code) Py_XSETREF(code, as<PyCodeObject>(Py_NewRef(own_code)));
  unit = next_unit;
}

void PausedFrame::resize(std::size_t size) {
  for (; slots.size() > size; slots.pop_back()) Py_CLEAR(slots.back());
  slots.resize(size);
}

bool PausedFrame::turn(int body_unit, int end_unit) {
  PyObject* item = is_plain_iterator(slots.back()) ? PyIter_Next(slots.back()) : next_within(*this);
  if (item != nullptr) {
    slots.push_back(item);
    unit = body_unit;
    return true;
  }
  if (PyErr_Occurred() != nullptr) return false;
  resize(slots.size() - 1);
  unit = end_unit;
  return true;
}

PyObject* PausedFrame::finish() {
  std::optional<SavedError> error;
  if (PyErr_Occurred() != nullptr) error.emplace();
  WaitingFrame frame = copy_of(*this);
  resize(0);
  return resume({&frame, 1}, [&] {
    PyObject* outcome = error ? nullptr : Py_NewRef(Py_None);
    error.reset();
    return outcome;
  });
}

PyObject* PausedFrame::run_watched() const {
  WaitingFrame frame = copy_of(*this);
  return resume({&frame, 1}, [] {
    Observer::watch_current_frame();
    return Py_NewRef(Py_None);
  });
}

void PausedFrame::release() {
  resize(0);
  Py_CLEAR(function);
  Py_CLEAR(code);
}

bool is_plain_iterator(PyObject* iterator) {
  const PyTypeObject* type = Py_TYPE(iterator);
  return type == &PyRangeIter_Type || type == &PyListIter_Type || type == &PyTupleIter_Type ||
         type == &PyListRevIter_Type;
}

std::optional<RangeRest> rest_of_range(PyObject* iterator) {
  if (!Py_IS_TYPE(iterator, &PyRangeIter_Type)) return std::nullopt;
  const RangeIterator& own = *as<RangeIterator>(iterator);
  const RangeRest whole{own.start, own.step, own.length};
  return RangeRest{whole.at(own.given), own.step, own.length - own.given};
}

void skip_in_range(PyObject* iterator, std::int64_t count) {
  for (; count > 0; --count) Py_XDECREF(PyIter_Next(iterator));
}

bool let_interpreter_attend() {
  static PyObject* const idle =
      Py_CompileString("None", "<a turn of a compiled loop>", Py_eval_input);
  static PyObject* const globals = PyDict_New();
  return static_cast<bool>(Ref::steal(PyEval_EvalCode(idle, globals, globals)));
}

}  // namespace slipstream::cpython
