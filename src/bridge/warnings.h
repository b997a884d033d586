// PyTorch's C++ warnings, as Python shows them.
#pragma once

#include <c10/util/Exception.h>

#include <string>
#include <variant>

namespace slipstream::bridge {

inline std::string text_of(const c10::Warning& warning) {
  const c10::SourceLocation& origin = warning.source_location();
  if (origin.file == nullptr || warning.verbatim()) return warning.msg();
  return c10::str(warning.msg(), " (Triggered internally at ", origin.file, ":", origin.line, ".)");
}

inline bool is_deprecation(const c10::Warning& warning) {
  return std::holds_alternative<c10::Warning::DeprecationWarning>(warning.type());
}

}  // namespace slipstream::bridge
