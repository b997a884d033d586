"""Constructs that libraries use, and what a construct costs that cannot be recorded."""

import collections
import contextlib
import dataclasses
import functools
import itertools
import operator
import pickle
import sys
import threading
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import slipstream
from support import assert_replays_like_eager, assert_same, replaying, warm


@dataclasses.dataclass
class Point:
    x: object
    y: object


def classify(x, subject):
    match subject:
        case Point(0, y) | Point(x=1, y=y):
            return x + y
        case Point(z=_):
            return x
        case {"scale": float(scale), **rest}:
            return x * scale + len(rest)
        case [first, *_, last] if first < last:
            return x * first - last
        case int(count):
            return x.repeat(count)
    return -x


SUBJECTS = [Point(0, 2), Point(1, 3), Point(2, 3), {"scale": 0.5, "a": 1}, {"scale": 1}, {}]
SUBJECTS += [[1, 2, 3], (3, 1), [1], "ab", 2, None]


def test_each_kind_of_pattern_is_matched():
    for subject in SUBJECTS:
        assert_replays_like_eager(classify, lambda: (torch.randn(3), subject))


class Bound(functools.partial):
    pass


def uses_the_standard_library(x):
    recent = collections.deque([x], maxlen=2)
    recent.append(x + 1)
    recent.append(x + 2)
    recent.appendleft(x + 3)
    options = {"b": x, "a": x * 2}
    with contextlib.ExitStack() as stack:
        stack.callback(options.pop, "b")
        names = [name for name, _ in sorted(options.items())]
    shifted = Bound(functools.partial(torch.add, x), alpha=2)
    return (
        recent.pop() * len(recent),
        recent[0],
        names,
        len(options.keys()),
        list(itertools.accumulate([x, x, x], operator.mul)),
        operator.attrgetter("x.shape", "y")(Point(x, 1)),
        operator.itemgetter(0)(x),
        shifted(x),
        shifted.keywords,
        pickle.dumps({"upper": False}),
        weakref.ref(x)() is x,
        functools.reduce(torch.promote_types, [x.dtype, torch.int64, torch.float64]),
    )


def test_the_standard_library_is_modelled():
    compiled = assert_replays_like_eager(uses_the_standard_library, lambda: (torch.randn(3),))
    assert "real call" not in slipstream.explain(compiled).traces[-1].ir


def test_a_deque_and_a_chain_outlive_an_exit():
    def fn(x):
        recent, total = collections.deque(maxlen=2), 0
        for number in itertools.chain([1, 2], (3, 4)):
            recent.append(number)
            x.add_(number)
            total += number if x.sum() > 0 else 0
        return total, recent

    compiled = slipstream.compile(fn)
    for start in (0.0, 0.0, 0.0, -2.0, -7.0):
        assert compiled(torch.full((2,), start)) == fn(torch.full((2,), start))
    assert slipstream.stats(compiled).replays >= 2


def test_attributes_of_tensors_are_stored():
    def fn(x, other):
        y = x + 1
        y.source, x.uses = x, x.uses + 1
        return y, y.source is x, other.uses

    compiled = slipstream.compile(fn)
    for is_same in (False, False, False, True, True):
        x, other = torch.ones(2), torch.ones(2)
        x.uses = other.uses = 1
        y, *rest = compiled(x, x if is_same else other)
        assert y.source is x and x.uses == 2 and rest == [True, 2 if is_same else 1]
    assert slipstream.stats(compiled).replays >= 2


@pytest.mark.parametrize("length", [1, 3])
def test_unpacking_for_real_raises_as_in_eager(length):
    def fn(x, state):
        x.add_(1)
        first, second = state
        return x * float(first) + float(second)

    compiled, x = slipstream.compile(fn), torch.zeros(2)
    assert_same(warm(compiled, x, np.array([0.0, 2.0])), torch.full((2,), 2.0))
    x.zero_()
    with pytest.raises(ValueError, match="values to unpack"):
        compiled(x, np.zeros(length))
    assert_same(x, torch.ones(2))


def test_stores_that_undo_each_other_keep_the_order_of_keys():
    def fn(x, table):
        kept = table["a"]
        table["a"], table["new"], table["gone"] = 5, 1, 2
        table["other"], table["new"], table["a"] = 3, 4, kept
        del table["gone"], table["b"]
        table["b"] = 6
        return x + 1

    compiled = slipstream.compile(fn)
    for _ in range(3):
        ours, theirs = {"b": 0, "a": 1}, {"b": 0, "a": 1}
        compiled(torch.ones(1), ours), fn(torch.ones(1), theirs)
        assert list(ours.items()) == list(theirs.items())
    assert slipstream.stats(compiled).replays == 2


def test_a_write_in_a_property_replays():
    def build():
        torch.manual_seed(0)
        return nn.utils.parametrizations.spectral_norm(nn.Linear(3, 3))

    ours, theirs, x = build(), build(), torch.randn(2, 3)
    compiled = slipstream.compile(ours)
    for _ in range(5):
        got, want = compiled(x), theirs(x)
        assert_same(got, want)
        assert_same(list(ours.buffers()), list(theirs.buffers()))
        assert_same(
            *(
                torch.autograd.grad(y.sum(), [*net.parameters()])
                for y, net in [(got, ours), (want, theirs)]
            )
        )
    assert slipstream.stats(compiled).replays >= 3


def test_only_the_function_that_cannot_be_recorded_stays_in_cpython():
    def awkward(x):
        class Local:
            scale = 2

        return x * Local.scale

    def fn(x):
        return awkward(x.sin()).cos()

    compiled, x = slipstream.compile(fn), torch.randn(3)
    assert_same(warm(compiled, x), fn(x))
    assert slipstream.explain(compiled).traces[0].operators == ("aten::sin", "aten::cos")


def test_a_function_with_nothing_but_real_calls_becomes_one():
    def simulate(state):
        for _ in range(8):
            state = np.sin(state)
        return state

    def fn(x, state):
        return x.exp(), simulate(state)

    compiled, x, state = slipstream.compile(fn), torch.randn(3), np.ones(2)
    assert (warm(compiled, x, state)[1] == simulate(state)).all()
    assert slipstream.explain(compiled).traces[0].ir.count("real call") == 1


def test_checkpointing_still_runs_the_function_again():
    runs = []

    def layer(x):
        runs.append(None)
        return x.tanh().square()

    compiled = slipstream.compile(lambda x: checkpoint(layer, x.sin(), use_reentrant=False).sum())
    x = torch.randn(3, requires_grad=True)
    warm(compiled, x)
    runs.clear()
    with replaying(compiled):
        got = torch.autograd.grad(compiled(x), x)
    assert len(runs) == 2
    assert_same(got, torch.autograd.grad(layer(x.sin()).sum(), x))


def test_a_lock_is_taken_for_real_and_released_on_every_way_out():
    lock = threading.Lock()

    def fn(x, index):
        for _ in range(10):
            x = x.sin()
        with lock:
            assert lock.locked()
            return x[index].cos()

    compiled, x = slipstream.compile(fn), torch.randn(3)
    assert_same(warm(compiled, x, torch.tensor([1])), fn(x, torch.tensor([1])))
    assert not lock.locked()
    with pytest.raises(IndexError):
        compiled(x, torch.tensor([5]))
    assert not lock.locked()


def test_a_function_asks_where_it_was_called_from():
    def place():
        frame = sys._getframe(1)
        return frame.f_globals["__name__"], frame.f_code.co_filename, frame.f_lineno

    def fn(x):
        first = place()
        return x.sin(), first, [place() for _ in range(2)], sys._getframe().f_lineno

    assert_replays_like_eager(fn, lambda: (torch.randn(2),))


@pytest.mark.parametrize("then", [torch.relu, torch.relu_])
@pytest.mark.parametrize("is_whole", [False, True])
def test_hooks_on_a_result_run_in_order(is_whole, then):
    def hooked(x, seen):
        y = x.sin()
        y.register_hook(lambda gradient: seen.append(gradient) or gradient * 2)
        y.register_hook(lambda gradient: seen.append(gradient))
        for _ in range(20):
            y = then(y).cos()
        return y.sum()

    def whole(x, seen):
        hooked(x, seen).backward()

    def run(fn, x):
        x, seen = x.clone().requires_grad_(), []
        if (loss := fn(x, seen)) is not None:
            loss.backward()
        return x.grad, seen

    compiled = slipstream.compile(whole if is_whole else hooked)
    for _ in range(6):
        x = torch.randn(5)
        assert_same(run(compiled, x), run(whole, x))
    assert slipstream.stats(compiled).replays >= 3


def test_the_longest_zip_fills_in_and_is_rebuilt_half_used():
    def fn(x, items):
        rows = itertools.zip_longest(items, reversed(x.shape), "abcd", fillvalue=x)
        return [next(rows), next(rows)], list(itertools.zip_longest(items, ())), rows

    compiled, x = slipstream.compile(fn, fullgraph=True), torch.randn(2, 3, 4)
    (*got, rest), (*want, theirs) = warm(compiled, x, [1]), fn(x, [1])
    assert_same((got, list(rest)), (want, list(theirs)))
