#include "trace/reasons.h"

namespace slipstream::trace {

using cpython::Ref;

namespace {

std::string source_line(PyCodeObject* code, int line) {
  const Ref module = Ref::steal(PyImport_ImportModule("linecache"));
  const Ref text = Ref::steal(
      module ? PyObject_CallMethod(module.get(), "getline", "Oi", code->co_filename, line)
             : nullptr);
  const Ref stripped = Ref::steal(text ? PyObject_CallMethod(text.get(), "strip", "") : nullptr);
  PyErr_Clear();
  return stripped ? cpython::text(stripped.get()) : "";
}

}  // namespace

std::string Refusal::message() const {
  std::string text(info(reason).what);
  if (!culprit.empty()) text += " (" + culprit + ")";
  text += ". " + std::string(info(reason).advice);
  for (const auto& [object, line] : place) {
    auto* code = cpython::as<PyCodeObject>(object.get());
    text += "\n  " + cpython::text(code->co_filename) + ":" + std::to_string(line) + ", in " +
            cpython::text(code->co_name);
    if (const std::string source = source_line(code, line); !source.empty()) {
      text += "\n    " + source;
    }
  }
  return text;
}

}  // namespace slipstream::trace
