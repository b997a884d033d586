"""Objects that a call makes, and stores that it makes, are real after a replay."""

import collections
import contextlib
import contextvars
import functools
import weakref

import pytest
import torch

import slipstream
from support import assert_same, replaying, warm


class Box:
    def __init__(self, **attributes):
        self.__dict__.update(attributes)


class Slotted:
    __slots__ = ("value",)


def replay_of(fn, *args):
    return warm(slipstream.compile(fn, fullgraph=True), *args)


def test_cycles_and_shared_objects_keep_their_identity():
    def knot(x):
        inner = []
        outer = (inner, x + 1)
        inner.append(outer)
        box = Box(outer=outer)
        box.me = box
        return box, vars(box), outer

    box, attributes, outer = replay_of(knot, torch.ones(1))
    assert box.me is box
    assert attributes is vars(box)
    assert box.outer is outer
    assert outer[0][0] is outer


def test_returned_functions_and_partials_work():
    def make(x):
        total = x * 2

        def add(amount=1, *, twice=False):
            """Adds to the total."""
            nonlocal total
            total = total + amount * (2 if twice else 1)
            return total

        return add, functools.partial(add, twice=True)

    add, double = replay_of(make, torch.ones(1))
    assert [add().item(), double(2).item(), add(0).item()] == [3, 7, 7]
    assert (add.__name__, add.__doc__, add.__module__) == ("add", "Adds to the total.", __name__)


def test_a_returned_iterator_is_half_consumed():
    def begin(x):
        rows = enumerate(zip([x, x + 1, x + 2], {"a": 1, "b": 2, "c": 3}, strict=True))
        next(rows)
        return rows

    rest = [(i, row.item(), key) for i, (row, key) in replay_of(begin, torch.zeros(1))]
    assert rest == [(1, 1, "b"), (2, 2, "c")]


def test_containers_keep_their_classes():
    def make(x):
        counts = collections.defaultdict(int)
        counts["a"] += 1
        slotted = Slotted()
        slotted.value = x
        return counts, collections.OrderedDict(z=1, y=2), {1, 2}, frozenset("a"), slotted

    x = torch.ones(1)
    counts, ordered, members, frozen, slotted = replay_of(make, x)
    assert (counts["a"], counts["new"]) == (1, 0)
    assert type(ordered) is collections.OrderedDict
    assert list(ordered) == ["z", "y"]
    assert (members, frozen, type(frozen)) == ({1, 2}, {"a"}, frozenset)
    assert slotted.value is x


def test_stores_reach_every_kind_of_outside_object():
    def mutate(x, items, table, ordered, members, box, slotted):
        items[0] = items.pop()
        table["new"] = table.pop("old")
        ordered["last"] = len(ordered)
        members.add("in")
        members.discard("out")
        del box.gone
        slotted.value = x + 1
        return list(table)

    def make():
        return [1, 2, 3], {"old": 1, "kept": 2}, collections.OrderedDict(a=1), {"out"}, Box(gone=1)

    f, x = slipstream.compile(mutate, fullgraph=True), torch.zeros(1)
    f(x, *make(), Slotted())
    state, slotted = make(), Slotted()
    with replaying(f):
        assert f(x, *state, slotted) == ["kept", "new"]
    assert state[:4] == ([3, 2], {"kept": 2, "new": 1}, {"a": 1, "last": 1}, {"in"})
    assert (vars(state[4]), slotted.value.item()) == ({}, 1)


@pytest.mark.parametrize("make", [lambda: [0], lambda: {0: 0}], ids=["list", "dict"])
def test_a_store_is_seen_through_an_alias_that_appears_later(make):
    def relay(source, target):
        target[0] = 5
        return source[0]

    f = slipstream.compile(relay, fullgraph=True)
    f(make(), make())
    with replaying(f):
        assert f(make(), make()) == 0
    shared = make()
    assert f(shared, shared) == 5


def test_a_shape_change_is_seen_through_an_alias_that_appears_later():
    def lift(a, b):
        a.unsqueeze_(0)
        return b.dim()

    f = slipstream.compile(lift, fullgraph=True)
    f(torch.ones(2), torch.ones(2))
    with replaying(f):
        assert f(torch.ones(2), torch.ones(2)) == 1
    shared = torch.ones(2)
    assert f(shared, shared) == 2


def test_an_object_stored_before_a_barrier_sees_later_writes():
    holder = Box(log=None)

    def run(x):
        holder.log = log = [Box()]
        noise = torch.rand(1)
        log.append(noise)
        log[0].tag = "late"
        return log

    log = replay_of(run, torch.ones(1))
    assert log is holder.log
    assert (len(log), log[0].tag) == (2, "late")


def test_a_context_variable_that_stays_set():
    level = contextvars.ContextVar("level")
    f = slipstream.compile(lambda: level.set(3), fullgraph=True)
    level.reset(f())
    with replaying(f):
        token = f()
    assert level.get() == 3
    level.reset(token)
    assert level.get("unset") == "unset"


def test_an_object_with_a_finaliser_is_not_optimised_away():
    deaths = []

    class Mortal:
        def __del__(self):
            deaths.append(1)

    def run(x):
        Mortal()
        return x + 1

    f = slipstream.compile(run)
    for _ in range(4):
        f(torch.ones(1))
    assert len(deaths) == 4


def test_a_finaliser_that_a_store_triggers_runs_before_the_next_read():
    holder, deaths = Box(content=None), []

    class Mortal:
        def __del__(self):
            deaths.append(1)

    def drop():
        holder.content = None
        return len(deaths)

    f = slipstream.compile(drop)
    assert warm(f) == 0
    for _ in range(3):
        deaths.clear()
        holder.content = Mortal()
        assert f() == 1


def test_a_weak_reference_is_dead_after_the_store_that_drops_its_object():
    holder = Box()

    def drop(reference):
        holder.content = None
        return reference() is None

    f = slipstream.compile(drop)
    for _ in range(4):
        holder.content = Box()
        reference = weakref.ref(holder.content)
        assert f(reference)


def test_a_store_to_a_class_is_buffered():
    def run(compile):
        class Base:
            active, count = None, 0

        class Child(Base):
            def read(self):
                return super().active

        class Shadowing(Base):
            active = 5

        names, child = vars(Base), Child()

        @contextlib.contextmanager
        def activating(value):
            before, Base.active = Base.active, value
            try:
                yield
            finally:
                Base.active = before

        @compile
        def fn(x):
            Base.count += 1
            with activating(x + 1):
                seen = Child.active, child.active, child.read(), names["active"], Shadowing.active
            Child.last = x * Base.count
            return seen, Child.active, child.last

        results = [(fn(torch.ones(2) * n), child.count, Child.last) for n in range(8)]
        Shadowing.active, Base.active = 6, 7
        return fn, [*results, fn(torch.ones(2)), Base.active]

    fn, got = run(slipstream.compile(fullgraph=True))
    assert_same(got, run(lambda fn: fn)[1])
    assert slipstream.stats(fn).replays >= 5
    assert not any("real call" in trace.ir for trace in slipstream.explain(fn).traces)
