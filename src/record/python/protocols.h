// Python's object protocols, over Values. Each makes the same special-method calls as CPython, in
// the same order. Errors that programs do not catch need no model: the interpreter then departs
// from the model, which drops the recording.
#pragma once

#include <memory>

#include "record/python/recorder.h"

namespace slipstream::record {

// ---- calls.cpp

Coroutine call(Recorder& r, Value* callee, Args arguments);
// Calls what was found on the type of `self`.
Coroutine call_special(Recorder& r, Value* found, Value* self, Args arguments);
// The same, by name. Raises TypeError if the type has no such method.
Coroutine call_special(Recorder& r, Value* self, PyObject* name, Args arguments);
Coroutine call_method(Recorder& r, Value* object, PyObject* name, Args arguments);
// What `type.__call__` does.
Coroutine construct(Recorder& r, Value* type, Args arguments);

// ---- frames.cpp

Coroutine call_function(Recorder& r, Value* function, Args arguments);
// Runs until the frame returns, yields or raises. It shares the frame, which a generator may keep.
Coroutine run_frame(Recorder& r, std::shared_ptr<Frame> shared);
Value* make_function(Recorder& r, Value* code, Value* globals);
// Gives what the generator yields next, or `nothing()` once it has returned.
Coroutine resume_generator(Recorder& r, Value* generator, Value* sent);
// Runs the handlers of a generator that was dropped unfinished.
Coroutine close_generator(Recorder& r, Value* generator);

// ---- instructions.cpp

// Performs one instruction that stays in its frame. Gives the value to push, or `nothing()`.
Coroutine perform(Recorder& r, Frame& frame, const cpython::Instruction& instruction);

// ---- equivalents.cpp

// Offers the function that does what the instruction does, if there is one and it is not a call.
void offer_equivalent(Recorder& r, const Frame& frame, const cpython::Instruction& instruction);

// ---- patterns.cpp

// `operands` are the subject, the class and the names of the attributes that follow `positional`.
Coroutine match_class(Recorder& r, Values operands, int positional);
Value* has_pattern_flag(Recorder& r, Value* subject, unsigned long flag);
Coroutine match_keys(Recorder& r, Value* subject, Value* keys);

// ---- imports.cpp

Coroutine import_name(Recorder& r, Frame& frame, PyObject* name, Value* level, Value* from_list);
Coroutine import_from(Recorder& r, Value* module, PyObject* name);
// Refuses if the module is not loaded.
Value* loaded_module(Recorder& r, PyObject* name);

// ---- attributes.cpp

Coroutine get_attribute(Recorder& r, Value* object, PyObject* name);
// Gives `nothing()` instead of AttributeError.
Coroutine find_attribute(Recorder& r, Value* object, PyObject* name);
// A null value deletes.
Coroutine set_attribute(Recorder& r, Value* object, PyObject* name, Value* value);
// What a built-in `__getattribute__` or `__setattr__` slot does. Refuses for an unknown slot.
Coroutine builtin_get_attribute(Recorder& r, PyObject* slot, Value* object, PyObject* name);
Coroutine builtin_set_attribute(Recorder& r, PyObject* slot, Value* object, PyObject* name,
                                Value* value);
Value* make_super(Recorder& r, Value* type, Value* object);

// ---- descriptors.cpp

bool is_data_descriptor(Recorder& r, Value* found);
// `found.__get__(object, type)`, or `found` if it has no such method. `object` may be null.
Coroutine bind(Recorder& r, Value* found, Value* object, PyTypeObject* type);
Coroutine set_through(Recorder& r, Value* descriptor, Value* object, Value* value);
// Where a built-in type keeps the object that its member of this name gives.
Py_ssize_t member_offset(PyTypeObject* type, const char* name);

// ---- operators.cpp

// `op` is an NB_ constant.
Coroutine binary(Recorder& r, int op, Value* left, Value* right);
Coroutine compare(Recorder& r, int op, Value* left, Value* right);
// The names of their methods, such as `__iadd__` and `__lt__`.
PyObject* binary_method(int op);
PyObject* comparison_method(int op);
// Whether it is the name of a binary operator's or a comparison's method.
bool is_binary_method(PyObject* name);
// These give True or False.
Coroutine truth(Recorder& r, Value* value);
Coroutine equal(Recorder& r, Value* left,
                Value* right);  // by identity first, as containers compare
Coroutine contains(Recorder& r, Value* container, Value* item);
Coroutine is_instance(Recorder& r, Value* object, Value* classes);
Coroutine is_subclass(Recorder& r, Value* type, Value* classes);

Coroutine length(Recorder& r, Value* value);
Coroutine to_index(Recorder& r, Value* value);
Coroutine get_item(Recorder& r, Value* container, Value* key);
// Runs whatever Python code hashing the key runs.
Coroutine hash_key(Recorder& r, Value* key);
// `conversion` is 1 for str, 2 for repr.
Coroutine to_text(Recorder& r, Value* value, int conversion);
Coroutine format(Recorder& r, Value* value, Value* spec);

// ---- iteration.cpp

Coroutine get_iterator(Recorder& r, Value* iterable);
// Gives `nothing()` when the iterator is exhausted.
Coroutine next_item(Recorder& r, Value* iterator);
// The same, for a caller with which a rebuilt generator can go on: `next`, a `for` loop, or with
// its `total` so far, `sum`.
Coroutine next_directly(Recorder& r, Value* iterator, Value* total = nullptr);
Coroutine extend_list(Recorder& r, Value* list, Value* iterable, bool asks_length = true);
// CPython does this to size a list, and it shows if `__len__` is Python code.
Coroutine ask_length(Recorder& r, Value* iterable);
// Gives a new list.
Coroutine collect(Recorder& r, Value* iterable, bool asks_length = true);
// The same, where CPython makes a tuple.
Coroutine collect_for_tuple(Recorder& r, Value* iterable);
// An iterator over a built-in sequence, a set or a view, whatever its class overrides.
Value* builtin_iterator(Recorder& r, Value* container);
Value* reverse_iterator(Recorder& r, Value* container);
Value* make_view(Recorder& r, Value* dict, Form form);

// ---- models/dicts.cpp and models/sets.cpp

// What `dict.update` does with one positional argument. With `unique`, a repeated key is an error.
Coroutine update_dict(Recorder& r, Value* dict, Value* source, bool unique = false);
Coroutine put_item(Recorder& r, Value* table, Value* key, Value* value);
Coroutine update_set(Recorder& r, Value* set, Value* iterable);

// ---- models/tensors.cpp

// A getset descriptor of PyTorch's tensor base class.
Coroutine tensor_attribute(Recorder& r, PyObject* descriptor, Value* tensor);

}  // namespace slipstream::record
