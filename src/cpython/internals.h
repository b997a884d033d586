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
PyObject* slipstream_frame_function(struct _PyInterpreterFrame* frame);
// The code unit that is executing.
int slipstream_frame_unit(struct _PyInterpreterFrame* frame);
// Null below the first frame.
struct _PyInterpreterFrame* slipstream_frame_caller(struct _PyInterpreterFrame* frame);
struct _PyInterpreterFrame* slipstream_frame_of(PyFrameObject* object);

// A frame's slots are its locals, then its value stack. Gives a borrowed reference, or null for a
// slot that holds no object.
PyObject* slipstream_frame_get(struct _PyInterpreterFrame* frame, int slot);
// Fills a slot that owns nothing. It steals the reference, which may be null.
void slipstream_frame_put(struct _PyInterpreterFrame* frame, int slot, PyObject* object);
// Gives a new reference to what was on top of the stack.
PyObject* slipstream_frame_pop(struct _PyInterpreterFrame* frame);
void slipstream_frame_clear_locals(struct _PyInterpreterFrame* frame);
void slipstream_frame_set_depth(struct _PyInterpreterFrame* frame, int depth);
// Makes it look as if `unit` is executing: for tracebacks, and to throw from there.
void slipstream_frame_wait_at(struct _PyInterpreterFrame* frame, int unit);
void slipstream_frame_continue_at(struct _PyInterpreterFrame* frame, int unit);
struct _PyInterpreterFrame* slipstream_generator_frame(PyObject* generator);
// Makes a generator that has not begun seem to have yielded.
void slipstream_generator_suspend(PyObject* generator, int next_unit);
// Puts a frame that is not running on top of the thread's chain, and takes it off again.
void slipstream_frame_link(PyThreadState* thread, struct _PyInterpreterFrame* frame);
void slipstream_frame_unlink(PyThreadState* thread, struct _PyInterpreterFrame* frame);

// Sets the trace function and nothing else: sys.gettrace() is unchanged, and no audit hook runs.
// Only before Python 3.12.
void slipstream_set_trace(PyThreadState* thread, Py_tracefunc function);

// The flag behind `f_trace_opcodes`. Python code stores only 0 or 1 in it.
char* slipstream_opcode_flag(PyFrameObject* frame);

// Borrowed. Only from Python 3.14, whose bytecode names a few objects by number.
PyObject* slipstream_common_constant(int index);

// Whether the cycle collector is running, on any thread.
int slipstream_collecting(PyThreadState* thread);

// How often the GIL has gone from one thread to another.
unsigned long slipstream_gil_switches(PyThreadState* thread);

// Not zero while a signal waits for its Python handler. These two need no GIL.
const volatile int* slipstream_signal_flag(void);
int slipstream_is_main_thread(void);

// Bit sets of `sys.monitoring` tools; empty before Python 3.12.
unsigned slipstream_registered_tools(PyThreadState* thread);
unsigned slipstream_global_tools(PyThreadState* thread);
unsigned slipstream_local_tools(PyCodeObject* code);

// Gives the next callback, borrowed, for an event that some tool but `except` wants from all code
// or from `code`, which may be null. `position` starts at 0. Null at the end.
PyObject* slipstream_next_callback(PyThreadState* thread, PyCodeObject* code, unsigned except,
                                   int* position);

// The interpreter notes which tools want each line and instruction only once a code object has two
// tools, and then guesses: it revives disabled lines, and loses instructions. This writes both
// tables from what is instrumented. False if memory runs out. Only from Python 3.12.
int slipstream_tabulate_tools(PyCodeObject* code);
// The same, if a tool wants its lines or instructions; and that for all running code.
void slipstream_tabulate_watched_tools(PyCodeObject* code);
void slipstream_tabulate_running_tools(PyThreadState* thread);

#ifdef __cplusplus
}
#endif
