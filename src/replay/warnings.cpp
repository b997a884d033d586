#include "replay/warnings.h"

#include <algorithm>
#include "bridge/warnings.h"

namespace slipstream::replay {
namespace {

using cpython::Ref;

bool warn(const c10::Warning& warning, const trace::Site& site) {
  PyObject* category =
      bridge::is_deprecation(warning) ? PyExc_DeprecationWarning : PyExc_UserWarning;
  const c10::SourceLocation& origin = warning.source_location();
  const std::string message = bridge::text_of(warning);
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

bool Warnings::issue_pending(std::span<const trace::Site> sites) {
  return std::ranges::all_of(std::exchange(pending_, {}), [&](const auto& entry) {
    return warn(entry.first, sites[entry.second]);
  });
}

}  // namespace slipstream::replay
