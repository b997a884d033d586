"""Signal handlers and finalisers that run in the middle of a recording stay out of it."""

import functools
import gc
import signal
import sys
import types
import weakref

import pytest
import torch

import slipstream
from slipstream.debug import raise_sigtrap
from support import assert_same, handling, replaying, run_python, warm

X = torch.arange(3.0)


@pytest.fixture(autouse=True)
def ignoring_traps():
    """`raise_sigtrap` sends a signal from a known point. Replays send it too, to no effect."""
    with handling(signal.SIGTRAP, signal.SIG_IGN):
        yield


def trapped(x):
    y = x + 1
    raise_sigtrap()
    return y * 2


class Handler:
    def __init__(self, action):
        self.action = action

    def __call__(self, number, frame):
        self.action()


def capturing(action):
    def handler(number, frame):
        return action(), lambda: (number, frame)

    return handler


HANDLERS = {
    "function": lambda action: lambda number, frame: action(),
    "varargs": lambda action: lambda *args: action(),
    "instance": Handler,
    "method": lambda action: Handler(action).__call__,
    "partial": lambda action: functools.partial(lambda run, number, frame: run(), action),
    "cells": capturing,
    "compiled": lambda action: slipstream.compile(lambda number, frame: action()),
}


@pytest.mark.parametrize("make", HANDLERS.values(), ids=HANDLERS)
def test_a_signal_handler_is_not_recorded(make):
    compiled, total, log = slipstream.compile(trapped, fullgraph=True), torch.zeros(1), []
    with handling(signal.SIGTRAP, make(lambda: log.append(str(total.add_(1).tolist())))):
        assert_same(compiled(X), (X + 1) * 2)
    with replaying(compiled):
        assert_same(compiled(X + 5), (X + 6) * 2)
    assert (log, total.item()) == (["[1.0]"], 1)


def test_a_handler_may_call_the_function_that_is_being_recorded():
    compiled, results = slipstream.compile(trapped, fullgraph=True), []

    def handler(number, frame):
        signal.signal(signal.SIGTRAP, signal.SIG_IGN)
        results.append(compiled(X * 10))

    with handling(signal.SIGTRAP, handler):
        results.append(compiled(X))
    with replaying(compiled):
        results.append(compiled(X + 5))
    assert_same(results, [trapped(X * 10), trapped(X), trapped(X + 5)])


def make_state():
    return types.SimpleNamespace(
        scale=2, shape=[3, 2], options={"alpha": 2}, weight=torch.ones(2, 3), late=1
    )


# Only the C code of a binding reads most of these again, where the recorder cannot compare.
def reads_twice(state):
    def read():
        return torch.add(state.weight.reshape(state.shape), state.scale, **state.options)

    first = read()
    raise_sigtrap()
    return first, read() * state.late


CHANGES = {
    "attribute": lambda state: setattr(state, "scale", 5),
    "list": lambda state: state.shape.reverse(),
    "shorter list": lambda state: state.shape.__setitem__(slice(None), [6]),
    "dict": lambda state: state.options.update(alpha=7),
    "tensor metadata": lambda state: state.weight.t_(),
    "tensor data": lambda state: state.weight.add_(1),
    "not yet read": lambda state: setattr(state, "late", 9),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_handler_may_change_what_the_call_reads(change):
    def run(function):
        state = make_state()
        with handling(signal.SIGTRAP, lambda *_: change(state)):
            results = [function(state)]
        return results + [function(each) for each in (make_state(), state) * 2]

    compiled = slipstream.compile(reads_twice, fullgraph=True)
    assert_same(run(compiled), run(reads_twice))
    assert slipstream.stats(compiled).replays >= 2


def test_a_handler_may_change_the_grad_mode():
    weight = torch.ones(3, requires_grad=True)
    compiled = slipstream.compile(trapped, fullgraph=True)
    with torch.enable_grad(), handling(signal.SIGTRAP, lambda *_: torch.set_grad_enabled(False)):
        assert not compiled(weight).requires_grad
    assert_same(warm(compiled, weight), trapped(weight))


def catching(x):
    try:
        return trapped(x)
    except TimeoutError:
        return -x


@pytest.mark.parametrize("body", [trapped, catching])
def test_a_handler_may_raise(body):
    def handler(number, frame):
        raise TimeoutError

    def outcome(function):
        try:
            return function(X)
        except TimeoutError:
            return "raised"

    compiled = slipstream.compile(body, fullgraph=True)
    with handling(signal.SIGTRAP, handler):
        assert_same([outcome(compiled) for _ in range(3)], [outcome(body)] * 3)
    assert_same(warm(compiled, X), body(X))


@pytest.mark.parametrize("install", [sys.settrace, sys.setprofile])
def test_a_handler_may_start_a_tool(install):
    events = []

    def tool(frame, event, arg):
        if frame.f_code is trapped.__code__:
            events.append(event)
        torch.ones(1).neg_()

    def handler(number, frame):
        while frame is not None:  # as a debugger does
            frame.f_trace, frame = tool, frame.f_back
        install(tool)

    def run(function):
        previous = sys.gettrace(), sys.getprofile()
        events.clear()
        try:
            with handling(signal.SIGTRAP, handler):
                return function(X), events[:]
        finally:
            sys.settrace(previous[0])
            sys.setprofile(previous[1])

    compiled = slipstream.compile(trapped, fullgraph=True)
    assert_same(run(compiled), run(trapped))
    assert "return" in events
    assert_same(warm(compiled, X), trapped(X))


def test_signals_at_arbitrary_points_are_neither_recorded_nor_lost():
    printed = run_python("""
        import signal, torch, slipstream

        class Stop(Exception):
            pass

        def body(x):
            for n in range(150):  # repr() runs pending handlers, in the recorder too
                x = x + len(f"{[n] * 40}") % 2
            return x

        def count(number, frame):
            total.add_(1)

        def stop(number, frame):
            sent.append(number)
            raise Stop

        x, total, sent, caught = torch.zeros(2), torch.zeros(1), [], 0
        expected = body(x)
        for turn in range(1, 41):
            compiled = slipstream.compile(body, fullgraph=True)
            signal.signal(signal.SIGALRM, count)
            signal.setitimer(signal.ITIMER_REAL, turn * 5e-5)
            assert torch.equal(compiled(x), expected)
            signal.setitimer(signal.ITIMER_REAL, 0)
            before = total.item()
            assert torch.equal(compiled(x), expected)
            assert (slipstream.stats(compiled).replays, total.item()) == (1, before)

            compiled = slipstream.compile(body)
            signal.signal(signal.SIGALRM, stop)
            try:
                signal.setitimer(signal.ITIMER_REAL, turn * 5e-5)
                compiled(x)
                signal.setitimer(signal.ITIMER_REAL, 0)
            except Stop:
                caught += 1
            assert torch.equal(compiled(x), expected)
        print(total.item() > 0, len(sent) == caught > 0)
    """)
    assert printed == "True True\n"


class Holder:
    __slots__ = ("content",)


class Mortal:
    def __init__(self, action):
        self.action = action

    def __del__(self):
        self.action()


def with_callback(action, references=[]):
    content = Handler(None)
    references.append(weakref.ref(content, lambda reference: action()))
    return content


def with_finalize(action):
    content = Handler(None)
    weakref.finalize(content, action)
    return content


def suspended_generator(action):
    def generate():
        try:
            yield
        finally:
            action()

    generator = generate()
    next(generator)
    return [generator]


MORTALS = {
    "__del__": lambda action: [Mortal(action)],
    "weak reference": with_callback,
    "finalize": with_finalize,
    "generator": suspended_generator,
}
each_mortal = pytest.mark.parametrize("mortal", MORTALS.values(), ids=MORTALS)


@each_mortal
def test_a_finaliser_is_not_recorded(mortal):
    def drop(holder, x):
        y = x + 1
        holder.content = None
        return y * 2

    compiled, helper = slipstream.compile(drop, fullgraph=True), slipstream.compile(torch.neg)
    holder, total, log = Holder(), torch.zeros(1), []
    for _ in range(4):
        holder.content = mortal(lambda: log.append(helper(total.add_(1)).tolist()))
        assert_same(compiled(holder, X), (X + 1) * 2)
    assert slipstream.stats(compiled).replays == 2
    with replaying(compiled):
        compiled(holder, X)
    assert log == [[-1], [-2], [-3], [-4]]


@each_mortal
@pytest.mark.parametrize("name", ["scale", "weight"])
def test_a_finaliser_may_change_what_the_call_reads_next(mortal, name):
    def drop(holder, state):
        holder.content = None
        return state.weight * state.scale

    def run(function):
        holder, state, results = Holder(), make_state(), []

        def bump():
            value = getattr(state, name)
            value += 1
            setattr(state, name, value)

        for _ in range(6):
            holder.content = mortal(bump)
            results.append(function(holder, state))
        return results

    assert_same(run(slipstream.compile(drop)), run(drop))


def test_a_finaliser_may_raise(monkeypatch):
    def drop(holder, x):
        holder.content = None
        return x + 1

    compiled, holder, errors = slipstream.compile(drop, fullgraph=True), Holder(), []
    monkeypatch.setattr(sys, "unraisablehook", lambda report: errors.append(report.exc_type))
    for _ in range(4):
        holder.content = [Mortal(lambda: 1 / 0)]
        assert_same(compiled(holder, X), X + 1)
    assert slipstream.stats(compiled).replays == 2
    assert errors == [ZeroDivisionError] * 4


def test_a_finaliser_that_the_program_calls_is_recorded():
    log = []
    mortal = Mortal(lambda: log.append(1))
    compiled = slipstream.compile(lambda: mortal.__del__(), fullgraph=True)
    compiled()
    with replaying(compiled):
        compiled()
    assert log == [1, 1]


@each_mortal
def test_a_finaliser_that_the_collector_runs_is_not_recorded(mortal):
    def allocate(x):
        started.append(1)
        kept = [[n] for n in range(3000)]
        return x + len(kept)

    compiled, total, started, log = slipstream.compile(allocate), torch.zeros(1), [], []
    thresholds = gc.get_threshold()
    gc.collect()
    gc.set_threshold(1000, 1)
    try:
        cycle = [mortal(lambda: log.append((len(started), total.add_(1).item())))]
        cycle.append(cycle)
        del cycle
        assert_same(compiled(X), X + 3000)
    finally:
        gc.set_threshold(*thresholds)
    assert log == [(1, 1)]
    with replaying(compiled):
        assert_same(compiled(X), X + 3000)
    assert total.item() == 1
