// Makes Python lists of C++ ranges.
#pragma once

#include <Python.h>

#include "cpython/ref.h"

namespace slipstream::cpython {

// `convert` gives a Ref. Null, with an error set, if that does.
template <class Range, class Convert>
Ref list_of(const Range& range, Convert convert) {
  Ref list = Ref::steal(PyList_New(0));
  for (const auto& each : range) {
    const Ref item = list ? convert(each) : Ref();
    if (!item || PyList_Append(list.get(), item.get()) < 0) return {};
  }
  return list;
}

}  // namespace slipstream::cpython
