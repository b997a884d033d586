// The Python expressions by which a guard program reaches its objects.
#pragma once

#include <Python.h>

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "guards/step.h"

namespace slipstream::guards {

// A short text for any object, or for a null. It runs no repr that a user wrote.
std::string shown(PyObject* object);

class Paths {
 public:
  // Only the steps before `end` are followed.
  Paths(const Program& program, std::size_t end);

  const std::string& operator[](Slot slot) const { return slots_[slot].text; }
  // Of the object that the step looks at.
  [[nodiscard]] std::string of(const Step& step) const { return follow(step).text; }

 private:
  enum class Role : std::uint8_t {
    Plain,
    Attributes,  // a dict whose items the user knows as attributes of `owner`
    Variables,   // a dict of globals
    Closure,     // of the function whose code is `code`
    Cell,
  };
  struct Path {
    std::string text;
    Role role = Role::Plain;
    std::string owner;
    PyTypeObject* type = nullptr;
    PyCodeObject* code = nullptr;
  };

  [[nodiscard]] Path follow(const Step& step) const;
  [[nodiscard]] Path field(const Step& step) const;
  static Path item(const Path& dict, PyObject* key);
  void name_entries(const Step& step, std::span<PyObject* const> values);

  std::vector<Path> slots_;
};

}  // namespace slipstream::guards
