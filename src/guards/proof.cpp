#include "guards/proof.h"

#include <algorithm>
#include <cstring>
#include <unordered_map>

#include "cpython/objects.h"
#include "cpython/ref.h"

namespace slipstream::guards {
namespace {

std::uintptr_t word_at(const void* address) {
  std::uintptr_t value = 0;
  std::memcpy(&value, address, sizeof value);
  return value;
}

// A class's version is narrower than a word, and only padding follows it.
static_assert(offsetof(PyTypeObject, tp_finalize) - offsetof(PyTypeObject, tp_version_tag) ==
              sizeof(std::uintptr_t));

bool class_is_assignable(PyObject* object) {
  return !PyType_HasFeature(Py_TYPE(object), Py_TPFLAGS_IMMUTABLETYPE) || PyModule_Check(object);
}

// Equal tensor types are shared, to keep them in cache. This many are searched.
constexpr std::size_t kSharedTypes = 16;

constexpr std::size_t kLookAhead = 24;

// Reading fewer takes no longer than asking whether any dict has changed.
constexpr std::size_t kFewTags = 64;

}  // namespace

// Writes a proof, one step at a time.
class Prover {
 public:
  Prover(Proof& proof, PyObject** slots, const std::unordered_set<Subject>& restless)
      : proof_(proof), slots_(slots), restless_(restless) {}

  void add(const Step& step, std::size_t index) {
    own_ = ~static_cast<Subject>(index);
    if (covers(step)) return;
    for_each_read(step, [&](Slot slot) { fill(slot); });
    proof_.steps_.push_back(step);
    for (Proof::Walk* walk : {&proof_.whole_, &proof_.untagged_}) {
      if (walk->legs.empty() || walk->legs.back().words_end != walk->words.size())
        walk->legs.push_back({walk->words.size()});
      walk->legs.back().steps_end = proof_.steps_.size();
    }
  }

  void finish(std::span<const Slot> wanted) {
    for (const Slot slot : wanted) fill(slot);
    for (Proof::Walk* walk : {&proof_.whole_, &proof_.untagged_}) {
      walk->legs.push_back({walk->words.size(), proof_.steps_.size()});
      walk->words.resize(walk->words.size() + kLookAhead, {&proof_});
    }
    if (proof_.whole_.words.size() < proof_.untagged_.words.size() + kFewTags)
      proof_.untagged_ = {};
    proof_.digests_.assign(digests_.begin(), digests_.end());
    std::ranges::sort(proof_.digests_);
  }

 private:
  // What the proof so far says of an object.
  enum class Standing : std::uint8_t {
    Dynamic,   // nothing: a step finds it on each call
    Located,   // it is alive at the same address, though that may have been freed and reused
    Anchored,  // it is the very same object
  };
  struct SlotState {
    Standing standing = Standing::Dynamic;
    bool unfilled = false;  // the step that fills it is skipped
    bool vouched = false;
  };

  void compare(const void* address, Subject subject) {
    proof_.untagged_.words.push_back({address, word_at(address)});
    compare_tag(address, subject);
  }

  void compare_tag(const void* address, Subject subject) {
    proof_.whole_.words.push_back({address, word_at(address)});
    std::uintptr_t& digest = digests_[subject];
    digest = (digest * 31) + reinterpret_cast<std::uintptr_t>(address) + (word_at(address) * 7);
  }

  void fill(Slot slot) {
    const auto state = states_.find(slot);
    if (state != states_.end() && std::exchange(state->second.unfilled, false)) {
      proof_.fills_.emplace_back(slot, slots_[slot]);
    }
  }

  void define(Slot slot, Standing standing) { states_[slot] = {standing, true}; }

  bool is(Slot slot, Standing standing) { return states_[slot].standing == standing; }

  bool locate(Slot slot) {
    if (!is(slot, Standing::Dynamic)) return true;
    if (restless_.contains(slot)) return false;
    compare(&slots_[slot], slot);
    states_[slot].standing = Standing::Located;
    return true;
  }

  // For a word of the object in `slot`, which the present step reads.
  bool compare_inside(Slot slot, const void* address) {
    if (restless_.contains(own_) || !locate(slot)) return false;
    compare(address, own_);
    return true;
  }

  bool vouch_for_dict(Slot slot) {
    if (states_[slot].vouched) return true;
    if (restless_.contains(slot) || !cpython::can_watch(slots_[slot])) return false;
    locate(slot);
    if (const void* tag = proof_.watch_.add(slots_[slot])) compare_tag(tag, slot);
    proof_.watched_.push_back(slot);
    return states_[slot].vouched = true;
  }

  bool vouch_for_class(PyTypeObject* type) {
    const auto subject = reinterpret_cast<Subject>(type);
    if (restless_.contains(subject) || cpython::type_version(type) == 0) return false;
    if (!digests_.contains(subject)) compare(&type->tp_version_tag, subject);
    return true;
  }

  bool is_fixed_tuple(Slot slot) {
    return is(slot, Standing::Anchored) && PyTuple_Check(slots_[slot]);
  }

  bool compare_item(const Step& step) {
    PyObject* sequence = slots_[step.from];
    return (!PyList_Check(sequence) ||
            compare_inside(step.from, &cpython::as<PyListObject>(sequence)->ob_item)) &&
           compare_inside(step.from, PySequence_Fast_ITEMS(sequence) + step.number);
  }

  // Where an object of variable size keeps its dict may depend on the size.
  bool compare_dict_pointer(Slot slot) {
    PyObject* object = slots_[slot];
    PyObject** pointer = cpython::instance_dict_pointer(object);
    return Py_TYPE(object)->tp_itemsize == 0 && pointer != nullptr && compare_inside(slot, pointer);
  }

  // Shows that the step would find the same again, or the same absence.
  Standing reach(const Step& step) {
    const auto located_if = [](bool shown) {
      return shown ? Standing::Located : Standing::Dynamic;
    };
    const auto anchored_if = [](bool shown) {
      return shown ? Standing::Anchored : Standing::Dynamic;
    };
    switch (step.source) {
      case Source::Slot: return states_[step.from].standing;
      case Source::Constant: return Standing::Anchored;
      case Source::Field:
        return located_if(
            compare_inside(step.from, &cpython::field_at(slots_[step.from], step.number)));
      case Source::Item:
        if (step.number < 0) break;
        return is_fixed_tuple(step.from) ? Standing::Anchored : located_if(compare_item(step));
      case Source::DictItem: return anchored_if(vouch_for_dict(step.from));
      case Source::InstanceDict: return located_if(compare_dict_pointer(step.from));
      case Source::OwnAttribute:
        // Another object at this address could keep attributes inline, with no dict yet.
        return anchored_if(is(step.from, Standing::Anchored) &&
                           cpython::existing_instance_dict(slots_[step.from]) == nullptr &&
                           compare_dict_pointer(step.from));
      case Source::TypeAttribute: return anchored_if(vouch_for_class(step.type));
      case Source::Gradient:
      case Source::PlainLeaf:
      case Source::History:
      case Source::FunctionMode:
      case Source::ContextValue: break;
    }
    return Standing::Dynamic;
  }

  bool covers_type(const Step& step) {
    const Standing standing = restless_.contains(own_) ? Standing::Dynamic : reach(step);
    if (standing == Standing::Dynamic) return false;
    if (step.source != Source::Slot) define(step.into, standing);
    PyObject* object = slots_[step.into];
    // Whatever replaces an instance's dict is a dict too, so its tag can be read.
    const bool same = standing == Standing::Anchored ||
                      (step.source == Source::InstanceDict && vouch_for_dict(step.into));
    if (!same || class_is_assignable(object)) compare(&object->ob_type, own_);
    return true;
  }

  bool covers_length(Slot slot) {
    PyObject* container = slots_[slot];
    if (PyDict_Check(container)) return vouch_for_dict(slot);
    if (is_fixed_tuple(slot)) return true;
    if (PyAnySet_Check(container)) {
      return compare_inside(slot, &cpython::as<PySetObject>(container)->used);
    }
    return compare_inside(slot, &cpython::as<PyVarObject>(container)->ob_size);
  }

  // `move_to_end` leaves no trace in an OrderedDict's tag.
  bool covers_entries(const Step& step) {
    PyObject* container = slots_[step.from];
    if (!PyDict_Check(container) || (step.count > 1 && PyODict_Check(container)) ||
        !vouch_for_dict(step.from)) {
      return false;
    }
    for (Slot slot = 0; slot < 2 * step.count; ++slot) define(step.into + slot, Standing::Anchored);
    return true;
  }

  bool covers_tensor(const Step& step) {
    if (is(step.from, Standing::Dynamic)) return false;
    const ir::TensorType* type = step.detail->tensor.get();
    const auto equal = std::ranges::find_if(
        types_, [&](const ir::TensorType* other) { return bridge::same_type(*type, *other); });
    if (equal != types_.end()) {
      type = *equal;
    } else if (types_.size() < kSharedTypes) {
      types_.push_back(type);
    }
    proof_.tensors_.push_back({slots_[step.from], type});
    return true;
  }

  // Whether the step can be left out.
  bool covers(const Step& step) {
    switch (step.test) {
      case Test::Absent:
      case Test::Is: return reach(step) != Standing::Dynamic;
      case Test::HasType: return covers_type(step);
      case Test::Equals: {
        // The expected object is kept alive, so nothing else can have its address.
        const Standing standing = reach(step);
        return standing == Standing::Anchored ||
               (standing == Standing::Located && fetch(step, slots_) == step.expected);
      }
      case Test::SameAs:
      case Test::NotSameAs: return reach(step) != Standing::Dynamic && locate(step.count);
      case Test::Tensor: return covers_tensor(step);
      case Test::Length: return covers_length(step.from);
      case Test::Entries: return covers_entries(step);
      case Test::Distinct:
        return std::ranges::all_of(step.detail->slots, [&](Slot slot) { return locate(slot); });
      case Test::Inert:
      case Test::Layout:
      case Test::Contains:
      case Test::Returns:
      case Test::Registered:
      case Test::Signature: break;
    }
    return false;
  }

  Proof& proof_;
  PyObject** slots_;
  const std::unordered_set<Subject>& restless_;
  Subject own_ = 0;  // of the present step
  std::unordered_map<Slot, SlotState> states_;
  std::unordered_map<Subject, std::uintptr_t> digests_;
  std::vector<const ir::TensorType*> types_;
};

Proof::Proof(std::span<const Step> steps, PyObject** slots, std::span<const Slot> wanted,
             const std::unordered_set<Subject>& restless) {
  Prover prover(*this, slots, restless);
  for (std::size_t index = 0; index < steps.size(); ++index) prover.add(steps[index], index);
  prover.finish(wanted);
}

Proof::Verdict Proof::check(const Call& call, PyObject** slots) const {
  if (watch_.fired()) return Verdict::Stale;
  for (const auto& [slot, object] : fills_) slots[slot] = object;
  if (untagged_.legs.empty()) return follow(whole_, call, slots);
  const std::uint64_t now = cpython::dict_changes();
  const Verdict verdict = follow(now == held_at_ ? untagged_ : whole_, call, slots);
  if (verdict == Verdict::Passes) held_at_ = now;
  return verdict;
}

Proof::Verdict Proof::follow(const Walk& walk, const Call& call, PyObject** slots) const {
  const Word* word = walk.words.data();
  std::size_t steps_done = 0;
  for (const Leg& leg : walk.legs) {
    for (const Word* end = walk.words.data() + leg.words_end; word != end; ++word) {
      // The words lie all over the heap. A prefetch, unlike a read, may name freed memory.
      __builtin_prefetch(word[kLookAhead].address);
      if (word_at(word->address) != word->value) [[unlikely]] {
        return Verdict::Stale;
      }
    }
    if (steps_done == leg.steps_end) continue;
    if (!run({steps_.data() + steps_done, steps_.data() + leg.steps_end}, call, slots)) {
      return Verdict::Fails;
    }
    steps_done = leg.steps_end;
  }
  return tensors_.empty() || bridge::tensors_match(tensors_) ? Verdict::Passes : Verdict::Fails;
}

std::vector<Subject> Proof::changed_since(const Proof& earlier) const {
  std::vector<Subject> changed;
  for (const auto& entry : earlier.digests_) {
    if (!std::ranges::binary_search(digests_, entry)) changed.push_back(entry.first);
  }
  for (std::size_t index = 0; index < earlier.watched_.size(); ++index) {
    if (earlier.watch_.fired(index)) changed.push_back(earlier.watched_[index]);
  }
  std::ranges::sort(changed);
  changed.erase(std::ranges::unique(changed).begin(), changed.end());
  return changed;
}

}  // namespace slipstream::guards
