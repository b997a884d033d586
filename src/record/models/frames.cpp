// `sys._getframe`, as far as libraries use it to say where a warning comes from. A replay cannot
// build the object, so any other use of it leaves the function to CPython.
#include "record/models/models.h"

namespace slipstream::record {
namespace {

// Its parts are the frame's globals and its code.
Coroutine get_frame(Recorder& r, Args a) {
  const std::optional<Py_ssize_t> depth = a.size() == 0 ? 0 : r.index(a[0]);
  const Frame* frame = depth && *depth >= 0 ? r.frame_at(*depth) : nullptr;
  if (frame == nullptr) return r.refuse(Reason::NoModel, name_of(a.callee));
  Value* object =
      r.make(&PyFrame_Type, Form::Plain, nullptr,
             values(frame->globals, r.constant(cpython::as_object(frame->code->code()))));
  object->position = static_cast<Py_ssize_t>(frame->serial);
  return object;
}

template <std::size_t part>
Coroutine part_of_frame(Recorder& r, Args a) {
  return a[0]->origin == Origin::Made ? a[0]->parts[part] : r.unsupported("reading it", a[0]);
}

Coroutine line_of_frame(Recorder& r, Args a) {
  for (std::size_t depth = 0; const Frame* frame = r.frame_at(depth); ++depth) {
    const int line = PyCode_Addr2Line(frame->code->code(), 2 * frame->current->unit);
    if (a[0]->origin == Origin::Made && std::cmp_equal(frame->serial, a[0]->position) && line >= 0)
      return r.integer(line);
  }
  return r.unsupported("reading its line", a[0]);
}

constexpr Row kFrameRows[] = {
    {"sys:_getframe", get_frame, 0, 1},
    {"types:FrameType.f_code", part_of_frame<1>},
    {"types:FrameType.f_globals", part_of_frame<0>},
    {"types:FrameType.f_lineno", line_of_frame},
};

}  // namespace

std::span<const Row> frame_rows() { return kFrameRows; }

}  // namespace slipstream::record
