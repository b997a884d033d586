// The interpreter's private structures. Their headers compile only as C, so internals.c alone
// includes them.
#pragma once

#include <Python.h>

#ifdef __cplusplus
extern "C" {
#endif

struct _PyInterpreterFrame;  // NOLINT(bugprone-reserved-identifier)

struct _PyInterpreterFrame* slipstream_current_frame(PyThreadState* thread);
PyCodeObject* slipstream_frame_code(struct _PyInterpreterFrame* frame);
// The code unit that is executing.
int slipstream_frame_unit(struct _PyInterpreterFrame* frame);
// The locals, then the value stack. Each entry owns its reference.
PyObject** slipstream_frame_slots(struct _PyInterpreterFrame* frame);
void slipstream_frame_set_depth(struct _PyInterpreterFrame* frame, int depth);
// Makes it look as if `unit` is executing: for tracebacks, and to throw from there.
void slipstream_frame_wait_at(struct _PyInterpreterFrame* frame, int unit);
void slipstream_frame_continue_at(struct _PyInterpreterFrame* frame, int unit);
// Puts a frame that is not running on top of the thread's chain, and takes it off again.
void slipstream_frame_link(PyThreadState* thread, struct _PyInterpreterFrame* frame);
void slipstream_frame_unlink(PyThreadState* thread, struct _PyInterpreterFrame* frame);

// Sets the trace function and nothing else: sys.gettrace() is unchanged, and no audit hook runs.
// Only before Python 3.12.
void slipstream_set_trace(PyThreadState* thread, Py_tracefunc function);

// Whether the cycle collector is running, on any thread.
int slipstream_collecting(PyThreadState* thread);

// Bit sets of `sys.monitoring` tools; empty before Python 3.12.
unsigned slipstream_registered_tools(PyThreadState* thread);
unsigned slipstream_global_tools(PyThreadState* thread);
unsigned slipstream_local_tools(PyCodeObject* code);

#ifdef __cplusplus
}
#endif
