#include "exec/warnings.h"

#include <algorithm>
#include <variant>

namespace slipstream::exec {
namespace {

using cpython::Ref;

bool warn(const c10::Warning& warning, const Site& site) {
  PyObject* category = is_deprecation(warning) ? PyExc_DeprecationWarning : PyExc_UserWarning;
  const c10::SourceLocation& origin = warning.source_location();
  const std::string message = text_of(warning);
  if (origin.file != nullptr && warning.verbatim()) {
    return PyErr_WarnExplicit(category, message.c_str(), origin.file, static_cast<int>(origin.line),
                              nullptr, nullptr) == 0;
  }
  if (site.code == nullptr) return PyErr_WarnEx(category, message.c_str(), 1) == 0;
  const Ref text = Ref::steal(PyUnicode_FromString(message.c_str()));
  const Ref empty = Ref::steal(PyDict_New());
  if (!text || !empty) return false;
  const Ref registry = Ref::borrow(
      PyDict_SetDefault(site.globals, SLIPSTREAM_NAME("__warningregistry__"), empty.get()));
  const Ref module = Ref::borrow(PyDict_GetItem(site.globals, SLIPSTREAM_NAME("__name__")));
  return registry && PyErr_WarnExplicitObject(category, text.get(), site.code->co_filename,
                                              site.line(), module.get(), registry.get()) == 0;
}

}  // namespace

std::string text_of(const c10::Warning& warning) {
  const c10::SourceLocation& origin = warning.source_location();
  if (origin.file == nullptr || warning.verbatim()) return warning.msg();
  return c10::str(warning.msg(), " (Triggered internally at ", origin.file, ":", origin.line, ".)");
}

bool is_deprecation(const c10::Warning& warning) {
  return std::holds_alternative<c10::Warning::DeprecationWarning>(warning.type());
}

bool Warnings::issue_pending(std::span<const Site> sites) {
  return std::ranges::all_of(std::exchange(pending_, {}), [&](const auto& entry) {
    return warn(entry.first, sites[entry.second]);
  });
}

}  // namespace slipstream::exec
