"""Threads, object lifetimes, copying, tooling and custom operators."""

import copy
import gc
import inspect
import pickle
import sys
import threading
import weakref

import torch
from torch import nn

from parity.kit import CALLS, Box, Skip, T, attempt, case, feed, repeat


def _in_threads(jobs):
    results, gate = [None] * len(jobs), threading.Barrier(len(jobs))

    def work(slot):
        gate.wait()
        results[slot] = attempt(jobs[slot])

    sys.setswitchinterval(1e-4)
    threads = [threading.Thread(target=work, args=(slot,)) for slot in range(len(jobs))]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return results


@case(replays=True)
def threads_share_one_warm_function(compile):
    w = T(16, 16) / 4
    f = compile(lambda x: ((x @ w).tanh() @ w).sum(0))
    obs = feed(f, shape=(8, 16))
    batches = [[T(8, 16) for _ in range(40)] for _ in range(4)]
    return obs + _in_threads([lambda b=b: [f(x) for x in b] for b in batches])


def threads_race_on_the_first_call(compile):
    done = []

    def step(x):
        done.append(1)
        return x.cumsum(0) / len(x)

    f = compile(step)
    inputs = [T(n) for n in (2, 3, 4, 5)]
    return _in_threads([lambda x=x: repeat(f, x) for x in inputs]) + [len(done)]


def function_calls_its_own_compiled_form(compile):
    def nest(x, depth):
        mine = x.sin()
        return mine if depth == 0 else f(x + 1, depth - 1) * 2 + mine

    f = compile(nest)
    return feed(f, 2) + feed(f, 0) + feed(f, 3)


def inputs_and_outputs_are_not_kept(compile):
    f = compile(lambda x, cfg: (x * cfg.weight).exp())
    refs = []
    for _ in range(2 * CALLS):
        x, cfg = T(), Box(weight=T(3))
        y = f(x, cfg)
        refs += [weakref.ref(item) for item in (x, cfg, cfg.weight, y)]
    del x, cfg, y
    gc.collect()
    return [ref() is None for ref in refs]


def module_is_freed_with_its_compiled_form(compile):
    net = nn.Sequential(nn.Linear(3, 3), nn.ReLU())
    f = compile(net)
    obs = feed(f)
    refs = [weakref.ref(item) for item in (net, net[0], net[0].weight)]
    del net, f
    gc.collect()
    return obs + [ref() is None for ref in refs]


@case(replays=True)
def reference_counts_do_not_drift(compile):
    token, weight, slot = Box(), T(3), Box(last=None)

    def passthrough(x, tag):
        slot.last = tag
        return x * weight, tag, weight

    f = compile(passthrough)
    x = T()

    def counts_after(calls):
        for _ in range(calls):
            f(x, token)
        gc.collect()
        return [sys.getrefcount(item) for item in (x, token, weight, slot)]

    before, after = counts_after(300), counts_after(300)
    return [b - a for a, b in zip(before, after)] + [f(x, token)[0]]


@case(replays=True)
def deep_copy_has_its_own_weights(compile):
    f = compile(nn.Sequential(nn.Linear(3, 3), nn.Tanh()))
    obs = feed(f)
    twin = copy.deepcopy(f)
    with torch.no_grad():
        for p in twin.parameters():
            p.mul_(-2)
    return obs + feed(twin) + feed(f)


@case(replays=True)
def compiled_module_survives_pickle(compile):
    f = compile(nn.Sequential(nn.Linear(3, 3), nn.Tanh()))
    obs = feed(f)
    return obs + feed(pickle.loads(pickle.dumps(f))) + feed(f)


@case(replays=True)
def checkpoint_keys_are_unchanged(compile):
    f = compile(nn.Sequential(nn.Linear(3, 2)))
    obs = feed(f) + [list(f.state_dict())]
    f.load_state_dict(nn.Sequential(nn.Linear(3, 2)).state_dict())
    return obs + feed(f)


@case(replays=True)
def method_binding_and_metadata(compile):
    class Scaler(Box):
        @compile
        def scale(self, x, power=1):
            """Scale x."""
            return x * self.k**power

    a, b = Scaler(k=2), Scaler(k=3)
    obs = feed(a.scale) + feed(b.scale) + feed(a.scale, power=2)
    return obs + [a.scale.__name__, a.scale.__doc__, str(inspect.signature(a.scale))]


def _two_steps(x):
    y = x + 1
    z = y * 2
    return z


@case(replays=True)
def line_tracer_attached_later_sees_the_body(compile):
    f = compile(_two_steps)
    obs, lines = feed(f), []

    def tracer(frame, event, arg):
        if frame.f_code.co_name != "_two_steps":
            return None
        if event == "line":
            lines.append(frame.f_lineno - _two_steps.__code__.co_firstlineno)
        return tracer

    sys.settrace(tracer)
    obs += feed(f)
    intact = sys.gettrace() is tracer
    sys.settrace(None)
    return obs + [intact, lines] + feed(f)


def profiler_active_from_the_first_call(compile):
    f = compile(lambda x: _two_steps(x) - 1)
    events = []

    def profiler(frame, event, arg):
        if event in ("call", "return") and frame.f_code.co_name == "_two_steps":
            events.append(event)

    sys.setprofile(profiler)
    obs = feed(f)
    intact = sys.getprofile() is profiler
    sys.setprofile(None)
    return obs + [intact, events] + feed(f)


@case(replays=True)
def monitoring_tool_attached_later(compile):
    if not hasattr(sys, "monitoring"):
        raise Skip("sys.monitoring needs Python 3.12")
    mon, starts = sys.monitoring, []
    f = compile(lambda x: _two_steps(x) - 1)
    obs = feed(f)

    def on_start(code, offset):
        if code.co_name == "_two_steps":
            starts.append(code.co_name)

    mon.use_tool_id(mon.PROFILER_ID, "parity")
    mon.register_callback(mon.PROFILER_ID, mon.events.PY_START, on_start)
    mon.set_events(mon.PROFILER_ID, mon.events.PY_START)
    obs += feed(f)
    mon.set_events(mon.PROFILER_ID, 0)
    return obs + [starts] + feed(f)


def custom_op_body_runs_on_every_call(compile):
    cfg = Box(step=1.0, runs=0)

    @torch.library.custom_op("parity::advance", mutates_args=("state",))
    def advance(state: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        cfg.runs += 1
        state.add_(cfg.step)
        return x * state

    advance.register_fake(lambda state, x: torch.empty_like(x))
    state = torch.zeros(3)
    f = compile(lambda x: advance(state, x) + state)
    obs = feed(f)
    cfg.step = -4.0
    return obs + feed(f) + [state, cfg.runs]
