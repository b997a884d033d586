// Saved programs, for `slipstream.load`.
#pragma once

#include <Python.h>

namespace slipstream::entry {

extern PyMethodDef loading_functions[];

}  // namespace slipstream::entry
