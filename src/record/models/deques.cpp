// Deques that only the call can reach. The parts of one are a tuple of its items, and its bound.
#include "record/models/models.h"

namespace slipstream::record {
namespace {

enum class End : std::uint8_t { Left, Right };

void fill(Recorder& r, Value* deque, Values items, End dropped) {
  const Py_ssize_t excess = std::ssize(items) - r.index(deque->parts[1]).value_or(PY_SSIZE_T_MAX);
  if (excess > 0 && dropped == End::Left) items.erase(items.begin(), items.begin() + excess);
  if (excess > 0 && dropped == End::Right) items.resize(items.size() - excess);
  r.touch(deque);
  deque->parts[0] = r.make_tuple(std::move(items));
}

template <Model model>
Coroutine if_own(Recorder& r, Args a) {
  // Each change copies the items.
  constexpr Py_ssize_t kMaxItems = 256;
  if (a[0]->is_shared() || a[0]->parts.size() != 2 || r.size(a[0]->parts[0]) > kMaxItems)
    return r.refuse(Reason::NoModel, qualified_name(a.callee));
  return model(r, std::move(a));
}

template <End end>
Coroutine deque_append(Recorder& r, Args a) {
  Values items = r.items(a[0]->parts[0]);
  items.insert(end == End::Left ? items.begin() : items.end(), a[1]);
  fill(r, a[0], std::move(items), end == End::Left ? End::Right : End::Left);
  return r.none();
}

template <End end>
Coroutine deque_pop(Recorder& r, Args a) {
  Values items = r.items(a[0]->parts[0]);
  if (items.empty()) return r.raise(PyExc_IndexError);
  const auto place = end == End::Left ? items.begin() : items.end() - 1;
  Value* item = *place;
  items.erase(place);
  fill(r, a[0], std::move(items), end);
  return item;
}

Coroutine deque_size(Recorder& r, Args a) { return r.integer(r.size(a[0]->parts[0])); }

Coroutine deque_truth(Recorder& r, Args a) { return r.boolean(r.size(a[0]->parts[0]) != 0); }

Coroutine deque_item(Recorder& r, Args a) { return get_item(r, a[0]->parts[0], a[1]); }

Coroutine new_deque(Recorder& r, Args a) {
  Value* bound = a.find(1, SLIPSTREAM_NAME("maxlen"));
  if (bound == nullptr) bound = r.none();
  if (!bound->is_none() && r.index(bound).value_or(-1) < 0)
    co_return r.unsupported("as a bound", bound);
  Value* items = a.find(0, SLIPSTREAM_NAME("iterable"));
  items = co_await collect(r, items != nullptr ? items : r.make_tuple(Values()), false);
  Value* deque =
      r.make(cpython::as<PyTypeObject>(a.callee), Form::Plain, a.callee, values(items, bound));
  fill(r, deque, r.items(items), End::Left);
  co_return deque;
}

constexpr Row kDequeRows[] = {
    {"collections:deque", new_deque, 0, 2, true},
    {"collections:deque.__bool__", if_own<deque_truth>},
    {"collections:deque.__getitem__", if_own<deque_item>, 2},
    {"collections:deque.__len__", if_own<deque_size>},
    {"collections:deque.append", if_own<deque_append<End::Right>>, 2},
    {"collections:deque.appendleft", if_own<deque_append<End::Left>>, 2},
    {"collections:deque.pop", if_own<deque_pop<End::Right>>},
    {"collections:deque.popleft", if_own<deque_pop<End::Left>>},
};

}  // namespace

std::span<const Row> deque_rows() { return kDequeRows; }

}  // namespace slipstream::record
