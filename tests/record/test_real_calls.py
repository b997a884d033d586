"""Calls that a replay makes for real."""

import collections
import logging
import random
import sys
import time
import traceback
import types
import warnings

import numpy as np
import pytest
import torch
from torch import nn

import slipstream
from support import assert_replays_like_eager, assert_same, replaying, warm

X = torch.linspace(-1, 1, 4)


def test_print_runs_once_and_in_order(capsys):
    def chatty(x, step):
        print("before", step, end="; ")
        y = x.add_(1).sum()
        print(f"sum {y:.1f}", y)
        return y * 2

    compiled = slipstream.compile(chatty, fullgraph=True)
    outputs = []
    for target in (compiled, chatty):
        x = torch.zeros(2)
        results = [target(x, step) for step in range(6)]
        outputs.append((results, capsys.readouterr().out))
    assert_same(*outputs)
    assert slipstream.stats(compiled).replays >= 4


def test_random_and_time_are_not_frozen():
    def noisy(x):
        start = time.perf_counter()
        return x * random.uniform(1, 2) + random.random(), time.perf_counter() - start

    compiled = slipstream.compile(noisy, fullgraph=True)
    warm(compiled, X)
    random.seed(0)
    want = [noisy(X)[0] for _ in range(5)]
    random.seed(0)
    with replaying(compiled):
        got = [compiled(X) for _ in range(5)]
    assert_same([y for y, _ in got], want)
    assert all(elapsed > 0 for _, elapsed in got)


PROGRAMS = {
    "numpy": lambda x: torch.from_numpy(np.cumsum(x.numpy() * 2)[::-1].copy()) + x,
    "numpy scalars": lambda x: (x * np.sqrt(2)).view(np.prod(x.shape), -1),
    "numpy truth": lambda x: x + 1 if np.ones(2).sum() > 0 else x,
    "new leaf": lambda x: torch.ones(4, requires_grad=True) * x,
    "tolist": lambda x: [value * 2 for value in (x + 1).tolist()],
    "legacy": lambda x: torch.autograd.Variable(torch.FloatTensor(4).fill_(1)) + x,
    "deque": lambda x: collections.deque([x + 1, x + 2], maxlen=1)[0] * 2,
    "requires_grad_": lambda x: (x + 1).requires_grad_() * 2,
    "resize_": lambda x: (y := x + 1).resize_(2, 2).sum(0) + y.dim(),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_it_replays_like_eager(name):
    assert_replays_like_eager(PROGRAMS[name], lambda: (torch.randn(4),))


def test_autocast_and_inference_mode_inside_the_call():
    layer = nn.Linear(4, 4).requires_grad_(False)

    def mixed(x):
        with torch.autocast("cpu", dtype=torch.bfloat16):
            low = layer(x)
        with torch.inference_mode():
            frozen = layer(x) + 1
        return low, layer(x), frozen.is_inference()

    assert_replays_like_eager(mixed, lambda: (torch.randn(2, 4),))
    assert not torch.is_autocast_enabled("cpu") and not torch.is_inference_mode_enabled()


def test_it_sees_earlier_stores_and_its_own_are_seen():
    state = types.SimpleNamespace(seen=None, gain=1)

    @slipstream.disable
    def meddle(items, y):
        state.gain = 2 if state.seen is items else 0
        items.append(y * 3)
        y.unsqueeze_(0)

    def run(x):
        state.gain = 1
        state.seen = items = [x + 1]
        y = x * state.gain
        meddle(items, y)
        return torch.cat(items) * state.gain, y.shape, y * 2, state.seen is items

    assert_replays_like_eager(run, lambda: (torch.randn(4),), fullgraph=False)


def test_what_it_changes_in_one_call_only_is_followed():
    class Plain:
        def gain(self):
            return 1

    class Loud(Plain):
        def gain(self):
            return 5

    thing, changes = Plain(), []

    @slipstream.disable
    def meddle():
        thing.__class__ = changes.pop() if changes else Plain

    def run(x, thing):
        y = x + 1
        meddle()
        return y * thing.gain()

    compiled = slipstream.compile(run)
    warm(compiled, X, thing)
    changes.append(Loud)
    assert_same(compiled(X, thing), (X + 1) * 5)
    assert changes == []
    assert slipstream.stats(compiled).side_exits == 1


def test_its_exception_has_eagers_traceback_and_handlers():
    log = []

    def frames(target):
        with pytest.raises(ValueError, match="could not convert") as caught:
            target(X, "word")
        return [(each.name, each.lineno) for each in traceback.extract_tb(caught.tb)[1:]]

    @slipstream.disable
    def check(text):
        return np.loadtxt([text]).size

    def run(x, text):
        try:
            return (x + 1) * check(text)
        finally:
            log.append("finally")

    compiled = slipstream.compile(run)
    warm(compiled, X, "1 2")
    log.clear()
    assert frames(compiled) == frames(run)
    assert log == ["finally"] * 2


def test_a_warning_names_the_users_line():
    def inner(x):
        warnings.warn("careful", stacklevel=2)
        return x + 1

    def outer(x):
        return inner(x) * 2

    compiled = slipstream.compile(outer, fullgraph=True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        outer(X), warm(compiled, X)
    assert len(caught) >= 3
    assert len({(each.filename, each.lineno) for each in caught}) == 1


def test_logging_names_the_users_line(caplog):
    logger = logging.getLogger("test_real_calls")

    def noted(x):
        y = x.sum()
        logger.warning("sum %s", y.item())
        return y * 2

    compiled = slipstream.compile(noted)
    warm(compiled, X)
    caplog.clear()
    noted(X + 1)
    with replaying(compiled):
        compiled(X + 1)
    want, got = [(each.funcName, each.lineno, each.getMessage()) for each in caplog.records]
    assert got == want


@pytest.mark.parametrize("disable", [slipstream.disable, torch.compiler.disable])
def test_a_disabled_function_runs_in_cpython_inside_the_replay(disable):
    callers = []

    @disable
    def note(y):
        callers.append([frame.name for frame in traceback.extract_stack()].count("around"))
        return y + 1

    def around(x):
        return note(x * 2) * 3

    assert_replays_like_eager(around, lambda: (torch.randn(4),), fullgraph=False)
    assert set(callers) == {1}
    with pytest.raises(slipstream.NotCaptured, match="disable"):
        slipstream.compile(around, fullgraph=True)(X)


def test_a_call_whose_tensor_work_is_all_hidden_is_a_fallback():
    hidden = slipstream.disable(lambda x: x + 1)
    compiled = slipstream.compile(lambda x: hidden(x))
    for _ in range(3):
        assert_same(compiled(X), X + 1)
    assert slipstream.stats(compiled).fallbacks == 3


def test_a_function_that_reads_its_callers_variables_is_not_replayed():
    def peek(x):
        items = [x]
        sys._getframe().f_locals["items"].append(x + 1)
        return torch.cat(items)

    compiled = slipstream.compile(peek)
    for _ in range(3):
        assert_same(compiled(X), peek(X))


def test_an_autograd_function_keeps_its_backward():
    class Reverse(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, gain):
            ctx.gain = gain
            return x.view_as(x)

        @staticmethod
        def backward(ctx, gradient):
            return -ctx.gain * gradient, None

    compiled = slipstream.compile(lambda x: Reverse.apply(x * 2, 3).sum(), fullgraph=True)
    x = torch.ones(2, requires_grad=True)
    assert_same(torch.autograd.grad(warm(compiled, x), x)[0], torch.full((2,), -6.0))
