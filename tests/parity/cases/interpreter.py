"""What the interpreter itself shows: its built-in types, its frames and its tools."""

import cProfile
import sys

import torch

from parity.kit import Skip, T, attempt, case

X = torch.arange(4.0)


def many(fn, *args):
    return [attempt(fn, *args) for _ in range(6)]


def frame_named(name):
    frame = sys._getframe()
    while frame.f_code.co_name != name:
        frame = frame.f_back
    return frame


def monitoring():
    if not hasattr(sys, "monitoring"):
        raise Skip("needs sys.monitoring")
    return sys.monitoring, sys.monitoring.events


@case()
def sum_is_compensated_after_a_resume(compile):
    steps = torch.zeros(1)

    def shares(x):
        steps.add_(1)
        count = 10 if x.sum() > 0 else 20
        for _ in range(count):
            yield 1 / count

    f = compile(lambda x: x + 1 if sum(shares(x)) == 1.0 else x - 1)
    return many(f, X) + many(f, -X)


@case()
def real_call_writes_its_callers_local(compile):
    on = []

    @torch.compiler.disable
    def poke():
        if on:
            frame_named("f").f_locals["k"] = 10.0

    @compile
    def f(x):
        k, y = 2.0, x.sin().cos()
        poke()
        return y * k

    seen = many(f, X)
    on.append(1)
    return seen + many(f, X)


@case()
def disabled_instruction_events_stay_disabled(compile):
    m, events = monitoring()
    seen, f = [], compile(lambda x, key: x + len(key))

    def caller():
        for i in range(4):
            f(X, "a" * i)

    m.use_tool_id(2, "tool")
    m.register_callback(2, events.INSTRUCTION, lambda code, at: seen.append(at) or m.DISABLE)
    m.set_local_events(2, caller.__code__, events.INSTRUCTION)
    caller()
    return [len(seen), len(seen) - len(set(seen))]


@case()
def profiler_started_in_the_call_sees_callees(compile):
    def g(x):
        return (x + 1) * 2

    @compile
    def f(x):
        y, profile = x.sin().cos(), cProfile.Profile()
        profile.enable()
        y = g(y)
        profile.disable()
        return y, sum(s.callcount for s in profile.getstats() if s.code is g.__code__)

    return many(f, X)


@case()
def intersection_is_zipped_in_its_own_order(compile):
    f = compile(lambda x, a, b: dict(zip(set(a) & set(b), x.unbind())))
    return many(f, T(3), [0, 8, 16, 24], [16, 8, 0])


@case()
def intersection_takes_members_of_the_smaller_set(compile):
    return many(compile(lambda x, a, b: (x + 1, a & b)), T(), {1, 2}, {1.0})


@case()
def reversed_dict_shows_later_stores(compile):
    @compile
    def f(x, a, b):
        table = {"p": a, "q": a}
        for value in reversed(table.values()):
            table["p"] = b
            x = x * 2 + value
        return x

    return many(f, T(), 1.5, 1.5) + many(f, T(), 1.5, 2.5)


@case()
def real_call_writes_a_cell_of_an_outer_caller(compile):
    on = []

    @torch.compiler.disable
    def poke():
        if on:
            frame_named("f").f_locals["k"] = 10.0

    def inner(y):
        poke()
        return y + 1

    @compile
    def f(x):
        k = 2.0
        scaled = lambda y: y * k
        return scaled(inner(x.sin().cos()))

    seen = many(f, X)
    on.append(1)
    return seen + many(f, X)


@case()
def tool_is_started_by_a_later_call(compile):
    on, seen = [], []

    @torch.compiler.disable
    def start():
        if on:
            sys.setprofile(
                lambda frame, event, _: frame.f_code is g.__code__ and seen.append(event)
            )

    def g(x):
        return (x + 1) * 2

    @compile
    def f(x):
        y = x.sin().cos()
        start()
        return g(y)

    many(f, X)
    on.append(1)
    for _ in range(3):
        f(X)
        sys.setprofile(None)
    return seen
