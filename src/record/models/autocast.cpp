// Entering and leaving autocast for the CPU. The tape has its casts, so its settings matter to a
// replay only if other code runs within the block.
#include "record/models/models.h"
#include "runtime/autocast_state.h"

namespace slipstream::record {
namespace {

bool names_cpu(Recorder& r, Value* device) { return r.name(device) == SLIPSTREAM_NAME("cpu"); }

Value* cpu(Recorder& r) { return r.constant(SLIPSTREAM_NAME("cpu")); }

// A task's end restores the settings, which only a real call follows.
Value* change(Recorder& r, const Args& a, PyObject* getter, const Values& asked) {
  Value* value = a.positional.back();
  if (r.outliner.in_task() || !Heap::is_literal_type(value->type) ||
      (a.size() == 2 && !names_cpu(r, a[0])))
    return r.refuse(Reason::NoModel, name_of(a.callee));
  r.change_setting(getter, asked, value, Args(a).after(r.constant(a.callee)).positional);
  return r.none();
}

Coroutine set_autocast(Recorder& r, Args a) {
  static PyObject* const getter = resolve("torch._C:is_autocast_enabled");
  r.autocasts = true;
  return change(r, a, getter, {cpu(r)});
}

Coroutine get_cast_dtype(Recorder& r, Args a) {
  return names_cpu(r, a[0]) ? r.setting(a.callee, {cpu(r)}) : fixed_setting(r, std::move(a));
}

Coroutine set_cast_dtype(Recorder& r, Args a) {
  static PyObject* const getter = resolve("torch._C:get_autocast_dtype");
  return change(r, a, getter, {cpu(r)});
}

Coroutine get_caching(Recorder& r, Args a) { return r.setting(a.callee); }

Coroutine set_caching(Recorder& r, Args a) {
  static PyObject* const getter = resolve("torch._C:is_autocast_cache_enabled");
  return change(r, a, getter, {});
}

// PyTorch can only count up and down. Without an argument, this leaves the count as it is.
PyObject* count_blocks(PyObject* /*self*/, PyObject* const* given, Py_ssize_t count) {
  long blocks = at::autocast::increment_nesting();
  const long wanted = count != 0 ? PyLong_AsLong(given[0]) : blocks - 1;
  while (blocks > wanted) blocks = at::autocast::decrement_nesting();
  while (blocks < wanted) blocks = at::autocast::increment_nesting();
  return PyLong_FromLong(blocks);
}

PyObject* block_counter() {
  static PyMethodDef definition{"autocast_nesting", _PyCFunction_CAST(count_blocks), METH_FASTCALL,
                                nullptr};
  static PyObject* const function = PyCFunction_New(&definition, nullptr);
  return function;
}

Py_ssize_t open_blocks(Recorder& r) {
  Value* blocks = r.setting(block_counter());
  return blocks != nullptr ? r.index(blocks).value_or(0) : 0;
}

template <int step>
Coroutine nest(Recorder& r, Args a) {
  if (r.outliner.in_task()) return r.refuse(Reason::NoModel, name_of(a.callee));
  const Py_ssize_t before = open_blocks(r);
  if (before == 0 && step > 0 && !r.began_with_autocast()) r.tape().own_casts(true);
  Value* blocks = r.integer(before + step);
  r.change_setting(block_counter(), {}, blocks, {r.constant(block_counter()), blocks});
  return blocks;
}

// A replay keeps no casts for a block of its own.
Coroutine drop_casts(Recorder& r, Args a) {
  if (!r.tape().owns_casts()) return r.refuse(Reason::NoModel, name_of(a.callee));
  r.tape().own_casts(open_blocks(r) != 0);
  return r.none();
}

constexpr Row kAutocastRows[] = {
    {"torch._C:autocast_decrement_nesting", nest<-1>, 0},
    {"torch._C:autocast_increment_nesting", nest<1>, 0},
    {"torch._C:clear_autocast_cache", drop_casts, 0},
    {"torch._C:get_autocast_dtype", get_cast_dtype},
    {"torch._C:is_autocast_cache_enabled", get_caching, 0},
    {"torch._C:set_autocast_cache_enabled", set_caching},
    {"torch._C:set_autocast_dtype", set_cast_dtype, 2},
    {"torch._C:set_autocast_enabled", set_autocast, 2},
};

}  // namespace

std::span<const Row> autocast_rows() { return kAutocastRows; }

}  // namespace slipstream::record
