// A function's frame between two instructions, while the interpreter does not have it.
#pragma once

#include <Python.h>

#include <cstdint>
#include <optional>
#include <vector>

namespace slipstream::cpython {

// It owns its objects, but only `release` lets go of them: at shutdown, a daemon thread is unwound
// without the GIL.
struct PausedFrame {
  PyObject* function = nullptr;
  PyCodeObject* code = nullptr;
  int unit = 0;                  // of the instruction that is next
  std::vector<PyObject*> slots;  // the locals, then the stack; some are null

  // Each keeps the slots that it does not speak of. `set` steals its reference.
  void move_to(PyObject* own_function, PyCodeObject* own_code, int next_unit);
  void resize(std::size_t size);
  void set(std::size_t slot, PyObject* object) { Py_XSETREF(slots[slot], object); }

  // Does what the head of a `for` loop does, and goes on at one of the two units. False with an
  // error set.
  bool turn(int body_unit, int end_unit);

  // Hands the frame to CPython, and gives what it returns. A pending error is raised in it.
  PyObject* finish();
  // The same with a copy, which this thread's observer watches.
  [[nodiscard]] PyObject* run_watched() const;

  void release();
};

// Whether advancing this iterator is sure to run no Python code.
bool is_plain_iterator(PyObject* iterator);

// The numbers that an iterator over a range has yet to give.
struct RangeRest {
  std::int64_t next = 0;
  std::int64_t step = 0;
  std::int64_t count = 0;

  [[nodiscard]] std::int64_t at(std::int64_t index) const {
    return static_cast<std::int64_t>(static_cast<std::uint64_t>(next) +
                                     (static_cast<std::uint64_t>(index) * step));
  }
  bool operator==(const RangeRest&) const = default;
};
// Nothing for any other iterator.
std::optional<RangeRest> rest_of_range(PyObject* iterator);
void skip_in_range(PyObject* iterator, std::int64_t count);

// Lets the interpreter do what it does between two turns of a loop: run signal handlers, the
// collector and other threads. False with an error set.
bool let_interpreter_attend();

}  // namespace slipstream::cpython
