#define Py_BUILD_CORE_MODULE
#include "cpython/internals.h"

#include <internal/pycore_code.h>
#include <internal/pycore_frame.h>
#include <internal/pycore_interp.h>
#include <internal/pycore_pystate.h>
#include <opcode.h>
#if PY_VERSION_HEX >= 0x030D0000
#include <internal/pycore_opcode_utils.h>
#endif
#if PY_VERSION_HEX >= 0x030E0000
#include <internal/pycore_interpframe.h>
#include <internal/pycore_stackref.h>
#endif

#if PY_VERSION_HEX < 0x030B0000 || PY_VERSION_HEX >= 0x030F0000 || defined(Py_GIL_DISABLED)
#error "These are not the headers of CPython 3.11 to 3.14 with the GIL."
#endif

typedef struct _PyInterpreterFrame Frame;

#if PY_VERSION_HEX >= 0x030D0000
#define CURRENT_FRAME(thread) ((thread)->current_frame)
#define FRAME_CODE(frame) _PyFrame_GetCode(frame)
#define INSTRUCTION_POINTER(frame) ((frame)->instr_ptr)
enum { kPointerLag = 0 };
#else
#define CURRENT_FRAME(thread) ((thread)->cframe->current_frame)
#define FRAME_CODE(frame) ((frame)->f_code)
#define INSTRUCTION_POINTER(frame) ((frame)->prev_instr)
enum { kPointerLag = 1 };  // a frame that is entered goes on one unit past its pointer
#endif

Frame* slipstream_current_frame(PyThreadState* thread) { return CURRENT_FRAME(thread); }

PyCodeObject* slipstream_frame_code(Frame* frame) { return FRAME_CODE(frame); }

int slipstream_frame_unit(Frame* frame) { return _PyInterpreterFrame_LASTI(frame); }

Frame* slipstream_frame_caller(Frame* frame) { return frame->previous; }

Frame* slipstream_frame_of(PyFrameObject* object) { return object->f_frame; }

char* slipstream_opcode_flag(PyFrameObject* frame) { return &frame->f_trace_opcodes; }

#if PY_VERSION_HEX >= 0x030E0000

PyObject* slipstream_frame_get(Frame* frame, int slot) {
  const _PyStackRef entry = frame->localsplus[slot];
  return PyStackRef_IsTaggedInt(entry) ? NULL : PyStackRef_AsPyObjectBorrow(entry);
}

void slipstream_frame_put(Frame* frame, int slot, PyObject* object) {
  frame->localsplus[slot] = object != NULL ? PyStackRef_FromPyObjectSteal(object) : PyStackRef_NULL;
}

void slipstream_frame_clear_locals(Frame* frame) {
  for (int slot = 0; slot < FRAME_CODE(frame)->co_nlocalsplus; ++slot) {
    PyStackRef_CLEAR(frame->localsplus[slot]);
  }
}

void slipstream_frame_set_depth(Frame* frame, int depth) {
  frame->stackpointer = frame->localsplus + FRAME_CODE(frame)->co_nlocalsplus + depth;
}

PyObject* slipstream_frame_pop(Frame* frame) {
  return PyStackRef_AsPyObjectSteal(*--frame->stackpointer);
}

PyObject* slipstream_common_constant(int index) {
  return PyInterpreterState_Get()->common_consts[index];
}

#else

PyObject* slipstream_frame_get(Frame* frame, int slot) { return frame->localsplus[slot]; }

void slipstream_frame_put(Frame* frame, int slot, PyObject* object) {
  frame->localsplus[slot] = object;
}

void slipstream_frame_clear_locals(Frame* frame) {
  for (int slot = 0; slot < FRAME_CODE(frame)->co_nlocalsplus; ++slot) {
    Py_CLEAR(frame->localsplus[slot]);
  }
}

void slipstream_frame_set_depth(Frame* frame, int depth) {
  frame->stacktop = FRAME_CODE(frame)->co_nlocalsplus + depth;
}

PyObject* slipstream_frame_pop(Frame* frame) { return frame->localsplus[--frame->stacktop]; }

PyObject* slipstream_common_constant(int Py_UNUSED(index)) { return NULL; }

#endif

PyObject* slipstream_frame_function(Frame* frame) {
#if PY_VERSION_HEX >= 0x030E0000
  return PyStackRef_AsPyObjectBorrow(frame->f_funcobj);
#elif PY_VERSION_HEX >= 0x030C0000
  return frame->f_funcobj;
#else
  return (PyObject*)frame->f_func;
#endif
}

Frame* slipstream_generator_frame(PyObject* generator) {
  return (Frame*)&((PyGenObject*)generator)->gi_iframe;
}

void slipstream_generator_suspend(PyObject* generator, int next_unit) {
  ((PyGenObject*)generator)->gi_frame_state = FRAME_SUSPENDED;
#if PY_VERSION_HEX >= 0x030D0000
  // Earlier versions look at that instruction, which is a RESUME, each time.
  const int argument =
      _PyCode_CODE(FRAME_CODE(slipstream_generator_frame(generator)))[next_unit].op.arg;
  if ((argument & RESUME_OPARG_LOCATION_MASK) == RESUME_AFTER_YIELD_FROM)
    ((PyGenObject*)generator)->gi_frame_state = FRAME_SUSPENDED_YIELD_FROM;
#else
  (void)next_unit;
#endif
}

void slipstream_frame_wait_at(Frame* frame, int unit) {
  INSTRUCTION_POINTER(frame) = _PyCode_CODE(FRAME_CODE(frame)) + unit;
}

void slipstream_frame_continue_at(Frame* frame, int unit) {
  slipstream_frame_wait_at(frame, unit - kPointerLag);
}

void slipstream_frame_link(PyThreadState* thread, Frame* frame) {
  frame->previous = CURRENT_FRAME(thread);
  CURRENT_FRAME(thread) = frame;
}

void slipstream_frame_unlink(PyThreadState* thread, Frame* frame) {
  CURRENT_FRAME(thread) = frame->previous;
  frame->previous = NULL;
}

int slipstream_collecting(PyThreadState* thread) { return thread->interp->gc.collecting; }

int slipstream_is_main_thread(void) {
  return PyThread_get_thread_ident() == _PyRuntime.main_thread;
}

#if PY_VERSION_HEX >= 0x030C0000

unsigned long slipstream_gil_switches(PyThreadState* thread) {
  return thread->interp->ceval.gil->switch_number;
}

const volatile int* slipstream_signal_flag(void) {
  return (const volatile int*)&_PyRuntime.signals.is_tripped;
}

// The tools after these stand for sys.settrace and sys.setprofile.
enum { kUserTools = 6 };

static unsigned union_of(const uint8_t* tools_by_event, size_t events) {
  unsigned tools = 0;
  for (size_t event = 0; event < events; ++event) tools |= tools_by_event[event];
  return tools & ((1U << kUserTools) - 1);
}

unsigned slipstream_registered_tools(PyThreadState* thread) {
  unsigned tools = 0;
  for (int tool = 0; tool < kUserTools; ++tool) {
    if (thread->interp->monitoring_tool_names[tool] != NULL) tools |= 1U << tool;
  }
  return tools;
}

unsigned slipstream_global_tools(PyThreadState* thread) {
  return union_of(thread->interp->monitors.tools, sizeof thread->interp->monitors.tools);
}

unsigned slipstream_local_tools(PyCodeObject* code) {
  const _PyCoMonitoringData* data = code->_co_monitoring;
  return data ? union_of(data->local_monitors.tools, sizeof data->local_monitors.tools) : 0;
}

PyObject* slipstream_next_callback(PyThreadState* thread, PyCodeObject* code, unsigned except,
                                   int* position) {
  const PyInterpreterState* interpreter = thread->interp;
  const _PyCoMonitoringData* data = code != NULL ? code->_co_monitoring : NULL;
  enum {
    kEvents = sizeof interpreter->monitors.tools,
    kLocalEvents = sizeof data->local_monitors.tools,
  };
  while (*position < kUserTools * kEvents) {
    const int tool = *position / kEvents;
    const int event = (*position)++ % kEvents;
    unsigned tools = interpreter->monitors.tools[event];
    if (data != NULL && event < kLocalEvents) tools |= data->local_monitors.tools[event];
    PyObject* callback = interpreter->monitoring_callables[tool][event];
    if (((tools & ~except) >> tool & 1U) != 0 && callback != NULL) return callback;
  }
  return NULL;
}

// The layout of `lines` changed within Python 3.12 and 3.13. The new one begins with the size of an
// entry, and the old one with the zero of a first instruction, which starts no line.
static int opcode_beneath_line(const _PyCoMonitoringData* data, Py_ssize_t unit) {
  const uint8_t* bytes = (const uint8_t*)data->lines;
  return bytes[0] != 0 ? bytes[1 + (unit * bytes[0])] : bytes[2 * unit];
}

static void tabulate(uint8_t* tools, int is_instrumented, uint8_t subscribed) {
  if (!is_instrumented) {
    *tools = 0;
  } else if (*tools == 0) {
    *tools = subscribed;
  }
}

// An inline cache may look like any opcode, but its entries are never read.
int slipstream_tabulate_tools(PyCodeObject* code) {
  _PyCoMonitoringData* data = code->_co_monitoring;
  if (data == NULL) return 1;
  if (data->line_tools == NULL) data->line_tools = PyMem_Calloc(Py_SIZE(code), 1);
  if (data->per_instruction_tools == NULL) {
    data->per_instruction_tools = PyMem_Calloc(Py_SIZE(code), 1);
  }
  const uint8_t* subscribed = data->active_monitors.tools;
  for (Py_ssize_t unit = 0; unit < Py_SIZE(code); ++unit) {
    int opcode = _PyCode_CODE(code)[unit].op.code;
    const int starts_line = opcode == INSTRUMENTED_LINE && data->lines != NULL;
    if (starts_line) opcode = opcode_beneath_line(data, unit);
    if (data->line_tools != NULL) {
      tabulate(&data->line_tools[unit], starts_line, subscribed[PY_MONITORING_EVENT_LINE]);
    }
    if (data->per_instruction_tools != NULL) {
      tabulate(&data->per_instruction_tools[unit], opcode == INSTRUMENTED_INSTRUCTION,
               subscribed[PY_MONITORING_EVENT_INSTRUCTION]);
    }
  }
  return data->line_tools != NULL && data->per_instruction_tools != NULL;
}

void slipstream_tabulate_watched_tools(PyCodeObject* code) {
  const _PyCoMonitoringData* data = code->_co_monitoring;
  if (data != NULL && (data->active_monitors.tools[PY_MONITORING_EVENT_LINE] != 0 ||
                       data->active_monitors.tools[PY_MONITORING_EVENT_INSTRUCTION] != 0)) {
    slipstream_tabulate_tools(code);
  }
}

void slipstream_tabulate_running_tools(PyThreadState* thread) {
  PyThreadState* each = PyInterpreterState_ThreadHead(thread->interp);
  for (; each != NULL; each = PyThreadState_Next(each)) {
    for (Frame* frame = CURRENT_FRAME(each); frame != NULL; frame = frame->previous) {
      if (!_PyFrame_IsIncomplete(frame)) slipstream_tabulate_watched_tools(FRAME_CODE(frame));
    }
  }
}

#else

unsigned long slipstream_gil_switches(PyThreadState* Py_UNUSED(thread)) {
  return _PyRuntime.ceval.gil.switch_number;
}

const volatile int* slipstream_signal_flag(void) {
  return (const volatile int*)&_PyRuntime.ceval.signals_pending;
}

void slipstream_set_trace(PyThreadState* thread, Py_tracefunc function) {
  thread->c_tracefunc = function;
  _PyThreadState_UpdateTracingState(thread);
}

unsigned slipstream_registered_tools(PyThreadState* Py_UNUSED(thread)) { return 0; }
unsigned slipstream_global_tools(PyThreadState* Py_UNUSED(thread)) { return 0; }
unsigned slipstream_local_tools(PyCodeObject* Py_UNUSED(code)) { return 0; }

PyObject* slipstream_next_callback(PyThreadState* Py_UNUSED(thread), PyCodeObject* Py_UNUSED(code),
                                   unsigned Py_UNUSED(except), int* Py_UNUSED(position)) {
  return NULL;
}

#endif
