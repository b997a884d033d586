// What `slipstream.fork` and `slipstream.wait` call when CPython runs them. The recorder knows a
// task by these calls, which is why they take arguments that they do not use.
#pragma once

#include <Python.h>

namespace slipstream::entry {

extern PyMethodDef task_functions[];

}  // namespace slipstream::entry
