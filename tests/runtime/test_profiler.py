"""What `torch.profiler` shows of compiled code."""

import os
import sys

import pytest
import torch
from torch import nn
from torch.profiler import record_function

import slipstream
from profiles import events_of, inside, named, running_thread
from slipstream import fork, wait
from support import assert_replays_like_eager, assert_same, replaying, run_python, warm


def branch(x):
    return torch.tanh(x @ x).cumsum(0)


def replayed_events(fn, *args, **settings):
    compiled = slipstream.compile(fn, fullgraph=True)
    warm(compiled, *args)
    with replaying(compiled):
        return events_of(compiled, *args, **settings)


def mentions(names, op):
    return any(op in name for name in names)


def test_a_call_is_one_event_that_holds_its_guards_and_operators():
    events = replayed_events(branch, torch.randn(4, 4))
    [call] = named(events, "branch")
    names = inside(events, call)
    assert len(names) == len(events) - 1
    assert names[0] == "slipstream::guards"
    assert all(mentions(names, op) for op in ("aten::matmul", "aten::tanh", "aten::cumsum"))


def test_a_module_is_named_after_its_class():
    with torch.no_grad():
        assert replayed_events(nn.Linear(4, 4), torch.randn(4))[0].name == "Linear"


def test_recording_is_an_event_and_a_recording_made_under_the_profiler_replays_without_it():
    compiled = slipstream.compile(branch, fullgraph=True)
    x = torch.randn(4, 4)
    events = events_of(compiled, x)
    [recording] = named(events, "slipstream::record")
    assert named(events, "branch")[0].holds(recording)
    assert "aten::cumsum" in inside(events, recording)
    with replaying(compiled):
        assert_same(compiled(x), branch(x))


def test_a_kernel_names_its_operators_and_their_shapes():
    def fused(x, bias):
        return torch.tanh(x + bias) * 2 + 1

    events = replayed_events(fused, torch.randn(3, 5), torch.randn(5), record_shapes=True)
    [kernel] = named(events, "slipstream::kernel(aten::add, aten::tanh, aten::mul)")
    assert kernel.shapes == [[3, 5], [5]]


def test_a_function_that_is_forked_is_a_frame_wherever_it_is_called():
    def both(x):
        future = fork(branch, x)
        return branch(x + 1) + wait(future)

    events = replayed_events(both, torch.randn(16, 16))
    frames = named(events, "branch")
    assert sorted(frame.thread == running_thread() for frame in frames) == [False, True]
    for frame in frames:
        names = inside(events, frame)
        assert all(mentions(names, op) for op in ("aten::matmul", "aten::tanh", "aten::cumsum"))
        assert not mentions(names, "aten::add")
        assert named(events, "both")[0].spans(frame)


def test_only_the_module_that_is_forked_is_a_frame():
    first, second = nn.Linear(4, 4), nn.Linear(4, 4)
    events = replayed_events(lambda x: wait(fork(first, x)) + first(x) + second(x), torch.ones(4))
    assert len(named(events, "Linear")) == 2


def test_a_suspended_frame_keeps_its_event_and_its_settings():
    """On a pool of one thread, `inner` can lie within `outer` only if `outer` was suspended."""
    printed = run_python(
        """
        import torch, slipstream
        from profiles import events_of, named, running_thread
        from slipstream import fork, wait

        torch.set_num_interop_threads(1)
        weight = torch.randn(4, 4, requires_grad=True)

        def inner(x):
            torch.set_grad_enabled(False)
            return x @ weight

        def outer(x):
            early = wait(fork(inner, x))
            return early, torch.mm(early.float(), weight)

        compiled = slipstream.compile(lambda x: wait(fork(outer, x)), fullgraph=True)
        results = []
        with torch.autocast("cpu"):
            compiled(torch.ones(4, 4))
            events = events_of(lambda: results.extend(compiled(torch.ones(4, 4))))
        [waiter], [task] = named(events, "outer"), named(events, "inner")
        after = named(events, "aten::mm")[-1]
        assert waiter.holds(task) and waiter.thread != running_thread()
        assert waiter.holds(after) and after.start >= task.end
        print(slipstream.stats(compiled).replays, [(y.requires_grad, y.dtype) for y in results])
        """,
        PYTHONPATH=os.pathsep.join(sys.path),
    )
    assert printed == "1 [(False, torch.bfloat16), (True, torch.bfloat16)]\n"


def ranges(x):
    y = x.sin()
    with record_function("outer"):
        y = y.exp()
        with record_function("inner", "details"):
            y = y + torch.rand(4)
        with record_function("empty"):
            pass
        y = y.tanh()
    return y.cos()


def test_ranges_keep_their_place():
    assert_replays_like_eager(ranges, lambda: (torch.randn(4),))
    events = replayed_events(ranges, torch.randn(4))
    held = {name: inside(events, *named(events, name)) for name in ("outer", "inner", "empty")}
    ops = ("sin", "exp", "rand", "add", "tanh", "cos")
    found = {name: [op for op in ops if mentions(held[name], f"aten::{op}")] for name in held}
    assert found == {"outer": list(ops[1:5]), "inner": ["rand", "add"], "empty": []}
    assert {"inner", "empty"} <= set(held["outer"])


def test_a_range_stops_no_fusion_while_nothing_profiles():
    def program(x):
        with record_function("range"):
            y = x.sin()
        return y.cos()

    compiled = slipstream.compile(program, fullgraph=True)
    warm(compiled, torch.randn(4))
    assert len(slipstream.explain(compiled).traces[-1].kernels) == 1


def test_a_range_as_a_decorator_inside_a_task():
    decorated = record_function("range")(branch)
    events = replayed_events(lambda x: wait(fork(decorated, x)), torch.randn(4, 4))
    [span] = named(events, "range")
    assert span.thread != running_thread()
    assert mentions(inside(events, span), "aten::cumsum")


def test_a_range_goes_on_after_a_resume():
    def program(x):
        with record_function("range"):
            x.add_(1)
            y = x.cumsum(0) if x.sum() > 0 else x.cumprod(0)
        return y.flip(0)

    compiled = slipstream.compile(program)
    warm(compiled, torch.ones(3))
    events = events_of(compiled, torch.full((3,), -5.0))
    names = [name for span in named(events, "range") for name in inside(events, span)]
    assert names.count("aten::add_") == names.count("aten::cumprod") == 1
    assert "aten::flip" not in names


def test_a_range_that_outlasts_the_call_is_not_captured():
    compiled = slipstream.compile(lambda: record_function("open").__enter__(), fullgraph=True)
    with pytest.raises(slipstream.NotCaptured, match="outlasts the call"):
        for _ in range(2):
            compiled()


def test_a_call_may_step_the_profiler():
    @slipstream.compile
    def step(profile, x):
        profile.step()
        return x.cumsum(0)

    schedule = torch.profiler.schedule(wait=0, warmup=1, active=1)
    with torch.profiler.profile(schedule=schedule, acc_events=True) as profile:
        for _ in range(9):
            step(profile, torch.ones(3))
    assert "aten::cumsum" in {event.name for event in profile.events()}
