// C functions that read or write hidden state: PyTorch's settings, context variables and caches.
#include <algorithm>

#include "cpython/objects.h"
#include "guards/literal.h"
#include "record/models/models.h"

namespace slipstream::record {

using cpython::Ref;
using guards::Source;

namespace {

// On a machine with no driver it raises, and always will.
Coroutine device_setting(Recorder& r, Args a) {
  const Ref answer = Ref::steal(PyObject_CallNoArgs(a.callee));
  return answer ? fixed_setting(r, std::move(a)) : r.adopt(answer);
}

// PyTorch switches torch.compile off around some of its functions, such as `zero_grad`. That does
// nothing while it is off already.
Coroutine set_frame_callback(Recorder& r, Args a) {
  static PyObject* const getter = resolve("torch._C._dynamo.eval_frame:get_eval_frame_callback");
  const Value* present = a[0]->is_none() && getter != nullptr ? r.query(getter, {}) : nullptr;
  return present != nullptr && present->is_none() ? r.none()
                                                  : r.refuse(Reason::NoModel, name_of(a.callee));
}

Coroutine is_grad_enabled(Recorder& r, Args /*a*/) { return r.boolean(r.grad_enabled); }

Coroutine set_grad_enabled(Recorder& r, Args a) {
  if (a[0]->type != &PyBool_Type) return r.raise(PyExc_TypeError);
  r.grad_enabled = a[0]->is_true();
  return r.none();
}

// A token's parts are the variable and the value that was set.
Values& open_tokens(Recorder& r, Value* variable) {
  variable->distinct = true;
  return r.context_tokens[variable];
}

Coroutine context_get(Recorder& r, Args a) {
  if (a[0]->origin != Origin::Outside) return r.unsupported("reading it", a[0]);
  const Values& tokens = open_tokens(r, a[0]);
  if (!tokens.empty() && tokens.back()->epoch == r.epochs()) return tokens.back()->parts[1];
  if (a[0]->written) return r.unsupported("reading it after a reset", a[0]);
  Value* value =
      r.load({.source = Source::ContextValue, .from = a[0]->slot, .number = a.size() == 1 ? 1 : 0});
  if (value != nullptr) return value;
  return a.size() == 2 ? a[1] : r.raise(PyExc_LookupError);
}

Coroutine context_set(Recorder& r, Args a) {
  Value* token = r.make(&PyContextToken_Type, Form::Token, nullptr, a.positional);
  token->epoch = r.epochs();
  open_tokens(r, a[0]).push_back(token);
  r.store({.operands = {r.constant(a.callee), a[0], a[1]}, .result = token});
  return token;
}

// A set that is undone before any commit need not happen at all.
Coroutine context_reset(Recorder& r, Args a) {
  Values& tokens = open_tokens(r, a[0]);
  if (tokens.empty() || tokens.back() != a[1]) return r.unsupported("resetting out of order", a[0]);
  // The guards since a real call see the variable as it was before this.
  if (a[1]->epoch != r.epochs()) a[0]->written = true;
  tokens.pop_back();
  if (std::erase_if(r.stores(), [&](const Store& store) { return store.result == a[1]; }) == 0) {
    r.store({.operands = {r.constant(a.callee), a[0], a[1]}});
  }
  return r.none();
}

bool hashes_by_identity(Recorder& r, Value* value) {
  PyObject* name = SLIPSTREAM_NAME("__hash__");
  return value->real != nullptr &&
         r.lookup(value->type, name) == r.lookup(&PyBaseObject_Type, name);
}

PyObject* note_hits(PyObject* /*self*/, PyObject* const* given, Py_ssize_t /*count*/) {
  cpython::LruCache::note_hits(given[0], given[1], PyLong_AsSsize_t(given[2]));
  Py_RETURN_NONE;
}

// No read of the program's can depend on it, so it is not counted as a store that was made.
void buffer_hit(Recorder& r, Value* wrapper, PyObject* key) {
  static PyMethodDef definition{"note_hits", _PyCFunction_CAST(note_hits), METH_FASTCALL, nullptr};
  static PyObject* const function = PyCFunction_New(&definition, nullptr);
  Value* noter = r.constant(function);
  r.outliner.excuse(noter);
  // A loop may hit one entry many times, and only the last hit decides its place.
  constexpr std::size_t kStoresSearched = 32;
  std::vector<Store>& stores = r.stores();
  Py_ssize_t hits = 1;
  for (std::size_t back = 1; back <= std::min(stores.size(), kStoresSearched); ++back) {
    const auto earlier = stores.end() - static_cast<std::ptrdiff_t>(back);
    const Values& operands = earlier->operands;
    // An open task knows its stores by their positions.
    if (operands[0] != noter || operands[1] != wrapper || r.outliner.in_task() ||
        !guards::same_literal(operands[2]->real, key)) {
      continue;
    }
    hits += PyLong_AsSsize_t(operands[3]->real);
    stores.erase(earlier);
    break;
  }
  stores.push_back({.operands = {noter, wrapper, r.constant(key), r.integer(hits)}});
}

// A hit is a read of the cache's dict, and a store into its counts and its order.
Coroutine call_cached(Recorder& r, Args a) {
  const cpython::LruCache cache = cpython::LruCache::of(r.pin(a[0]));
  if (r.refused() || cache.entries == nullptr || cache.typed) {
    return r.unsupported("calling a typed cache", a[0]);
  }
  std::vector<Ref> parts;
  const auto add = [&](Value* value) {
    Ref real = r.is_literal(value) ? r.concrete(value) : Ref();
    if (!real && hashes_by_identity(r, value)) real = Ref::borrow(r.pin(value));
    if (!real) r.unsupported("a cached function's argument", value);
    parts.push_back(std::move(real));
  };
  std::for_each(a.positional.begin() + 1, a.positional.end(), add);
  if (!a.keywords.empty()) parts.push_back(Ref::borrow(cache.keyword_mark));
  for (const auto& [name, value] : a.keywords) {
    parts.push_back(Ref::borrow(name));
    add(value);
  }
  if (r.refused()) return nullptr;
  const bool bare = parts.size() == 1 &&
                    (PyUnicode_CheckExact(parts[0].get()) || PyLong_CheckExact(parts[0].get()));
  const Ref key = bare ? parts[0] : Ref::steal(PyTuple_New(std::ssize(parts)));
  if (!key) return r.adopt(key);
  for (std::size_t i = 0; !bare && i < parts.size(); ++i) {
    PyTuple_SET_ITEM(key.get(), i, parts[i].release());
  }
  Value* entries = r.load_global(cache.entries);
  Value* entry = r.load({.source = Source::DictItem, .from = entries->slot, .key = key.get()});
  if (entry == nullptr) return r.refuse(Reason::FirstUse, "functools.lru_cache");
  buffer_hit(r, a[0], key.get());
  const bool linked = cpython::LruCache::is_link(entry->real);
  return linked ? r.field(entry, cpython::LruCache::kResultOffset) : entry;
}

// A device is a literal, but its block pushes a mode.
Coroutine changes_modes(Recorder& r, Args a) {
  return r.refuse(Reason::NoModel, qualified_name(a.callee));
}

// A task's end would restore the modes.
Coroutine pop_mode(Recorder& r, Args a) {
  return r.outliner.in_task() ? changes_modes(r, std::move(a)) : r.pop_mode(a.callee);
}

Coroutine push_mode(Recorder& r, Args a) {
  return r.outliner.in_task() ? changes_modes(r, std::move(a)) : r.push_mode(a.callee, a[0]);
}

Coroutine count_modes(Recorder& r, Args /*a*/) { return r.integer(r.is_device_mode_on() ? 1 : 0); }

Coroutine has_mode(Recorder& r, Args /*a*/) { return r.boolean(r.is_device_mode_on()); }

Coroutine mode_at(Recorder& r, Args a) {
  return r.is_device_mode_on() && r.index(a[0]) == 0 ? r.device_mode()
                                                     : changes_modes(r, std::move(a));
}

// Outside its own handlers, the call sees the exception that its caller is handling.
Coroutine handled_exception(Recorder& r, Args a) {
  return r.handled == nullptr ? r.query(a.callee, {})
                              : r.refuse(Reason::NoModel, name_of(a.callee));
}

constexpr Row kStateRows[] = {
    {"contextvars:ContextVar.get", context_get, 1, 2},
    {"contextvars:ContextVar.reset", context_reset, 2},
    {"contextvars:ContextVar.set", context_set, 2},
    {"functools:_lru_cache_wrapper.__call__", call_cached, 1, kAny, true},
    {"sys:exc_info", handled_exception, 0},
    {"sys:exception", handled_exception, 0},
    {"sys:getrecursionlimit", fixed_setting, 0},
    {"torch._C._dynamo.eval_frame:set_eval_frame", set_frame_callback},
    {"torch._C:_accelerator_getAccelerator", device_setting, 0},
    {"torch._C:_cuda_getDeviceCount", device_setting, 0},
    {"torch._C:_cuda_isCurrentStreamCapturing", device_setting, 0},
    {"torch._C:_xpu_getDeviceCount", device_setting, 0},
    {"torch._C:_xpu_isCurrentStreamCapturing", device_setting, 0},
    {"torch._C:_get_cudnn_enabled", fixed_setting, 0},
    {"torch._C:_get_deterministic_algorithms", fixed_setting, 0},
    {"torch._C:_get_function_stack_at", mode_at},
    {"torch._C:_get_mkldnn_enabled", fixed_setting, 0},
    {"torch._C:_get_privateuse1_backend_name", fixed_setting, 0},
    {"torch._C:_is_autocast_available", fixed_setting},
    {"torch._C:_is_torch_function_mode_enabled", has_mode, 0},
    {"torch._C:_len_torch_function_stack", count_modes, 0},
    {"torch._C:_log_api_usage_once", returns_none},
    {"torch._C:_peek_should_skip_torch_function", fixed_setting, 0},
    {"torch._C:_pop_torch_function_stack", pop_mode, 0},
    {"torch._C:_push_on_torch_function_stack", push_mode},
    {"torch._C:_set_grad_enabled", set_grad_enabled},
    {"torch._C:get_num_threads", fixed_setting, 0},
    {"torch._C:is_grad_enabled", is_grad_enabled, 0},
    // The thread state that every trace guards decides these.
    {"torch._C:_are_functorch_transforms_active", fold, 0},
    {"torch._C:_get_tracing_state", fold, 0},
    {"torch._C:_is_any_autocast_enabled", fold, 0},
    {"torch._C:_is_tracing", fold, 0},
    {"torch._C:_len_torch_dispatch_stack", fold, 0},
    {"torch._C:get_default_dtype", fold, 0},
    {"torch._C:is_autocast_enabled", fold, 0, 1},
    {"torch._C:is_inference_mode_enabled", fold, 0},
    {"torch:can_cast", fold, 2},
    {"torch:device.__enter__", changes_modes, 1, kAny},
    {"torch:device.__exit__", changes_modes, 1, kAny},
    {"torch:finfo", fold, 0, 1},
    {"torch:iinfo", fold},
    {"torch:promote_types", fold, 2},
};

}  // namespace

Coroutine fixed_setting(Recorder& r, Args a) {
  for (Value* argument : a.positional) {
    if (!Heap::is_literal_type(argument->type)) return r.unsupported("asking a setting", argument);
  }
  return r.query(a.callee, a.positional);
}

std::span<const Row> state_rows() { return kStateRows; }

}  // namespace slipstream::record
