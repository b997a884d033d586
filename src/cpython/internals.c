#define Py_BUILD_CORE_MODULE
#include "cpython/internals.h"

#include <internal/pycore_code.h>
#include <internal/pycore_frame.h>
#include <internal/pycore_interp.h>
#include <internal/pycore_pystate.h>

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

PyObject** slipstream_frame_slots(Frame* frame) { return frame->localsplus; }

void slipstream_frame_set_depth(Frame* frame, int depth) {
  frame->stacktop = FRAME_CODE(frame)->co_nlocalsplus + depth;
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
}

int slipstream_collecting(PyThreadState* thread) { return thread->interp->gc.collecting; }

#if PY_VERSION_HEX >= 0x030C0000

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

#else

void slipstream_set_trace(PyThreadState* thread, Py_tracefunc function) {
  thread->c_tracefunc = function;
  _PyThreadState_UpdateTracingState(thread);
}

unsigned slipstream_registered_tools(PyThreadState* Py_UNUSED(thread)) { return 0; }
unsigned slipstream_global_tools(PyThreadState* Py_UNUSED(thread)) { return 0; }
unsigned slipstream_local_tools(PyCodeObject* Py_UNUSED(code)) { return 0; }

#endif
