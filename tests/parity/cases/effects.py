"""Side effects happen once, in order, with this call's values."""

import logging
import random
import time
import warnings

import numpy as np
import torch
from torch import nn

from parity.kit import CALLS, Box, T, attempt, case, feed, repeat, snap

STEPS = 0


@case(replays=True)
def list_append_keeps_each_result(compile):
    history = []

    def record(x):
        y = x.sin()
        history.append(y)
        return y

    f = compile(record)
    outs = [f(T()) for _ in range(2 * CALLS)]
    obs = [snap(history), [a is b for a, b in zip(history, outs)]]
    history.clear()
    return obs + feed(f) + [history]


@case(replays=True)
def attribute_carries_state_between_calls(compile):
    class Smoother(nn.Module):
        def __init__(self):
            super().__init__()
            self.level = torch.zeros(2, 3)

        def forward(self, x):
            before = self.level
            self.level = 0.9 * before + x
            return before, self.level

    net = Smoother()
    f = compile(net)
    obs = feed(f)
    net.level = torch.ones(2, 3)
    return obs + feed(f) + [net.level]


def counters_of_every_kind(compile):
    box, table, cell = Box(n=0), {"n": 0}, 0

    def tick(x):
        global STEPS
        nonlocal cell
        STEPS += 1
        cell += 2
        box.n += 3
        table["n"] += 4
        return x * box.n + STEPS

    f = compile(tick)
    obs = feed(f) + feed(f)
    box.n = -50
    return obs + feed(f) + [STEPS, cell, box.n, table]


@case(replays=True)
def store_of_an_unchanged_value_still_happens(compile):
    flags = Box(dirty=True)

    def touch(x):
        flags.dirty = True
        return x + 1

    f = compile(touch)
    obs = feed(f)
    for _ in range(CALLS):
        flags.dirty = False
        obs += [f(T()), flags.dirty]
    return obs


def class_level_state_mutated(compile):
    class Probe(nn.Module):
        seen = []
        uses = 0

        def forward(self, x):
            Probe.seen.append(x.sum())
            type(self).uses += 1
            return -x

    f = compile(Probe())
    return feed(f) + feed(f) + [Probe.seen, Probe.uses]


def object_built_inside_writes_to_closure(compile):
    events = []

    class Span:
        def __init__(self, label):
            self.label = label

        def close(self):
            events.append(self.label)

    def work(x):
        Span("work").close()
        return x.cos()

    f = compile(work)
    return feed(f) + feed(f) + [events]


@case(replays=True)
def write_then_read_through_another_name(compile):
    def relay(x, source, target):
        target.value = x + 1
        return source.value * 2

    f = compile(relay)
    a, b = Box(value=T()), Box(value=T())
    return feed(f, a, b) + feed(f, a, a) + feed(f, a, b) + [a.value, b.value]


def prints_interleave_with_mutation(compile):
    def narrate(x, tag):
        print("before", tag, x.tolist())
        x.add_(1)
        print(f"after {x.sum().item():.0f}")
        return x * 2

    f = compile(narrate)
    x = torch.zeros(2)
    obs = repeat(f, x, "a")
    print("between")
    return obs + repeat(f, x, "b")


def python_random_draws(compile):
    def jitter(x):
        order = [0, 1, 2]
        random.shuffle(order)
        return x[:, order] * random.random() + random.randint(0, 9)

    f = compile(jitter)
    obs = feed(f)
    random.seed(5)
    return obs + feed(f)


def numpy_random_draws(compile):
    f = compile(lambda x: x + float(np.random.rand()))
    obs = feed(f)
    np.random.seed(5)
    return obs + feed(f)


@case(replays=True)
def unused_torch_draw_still_advances_the_stream(compile):
    def noisy(x):
        torch.rand(4)
        return x + torch.randn_like(x)

    f = compile(noisy)
    obs = feed(f) + [torch.rand(2)]
    torch.manual_seed(5)
    return obs + feed(f)


def clock_is_read_on_every_call(compile):
    f = compile(lambda x: (x + 1, time.perf_counter_ns()))
    obs = []
    for _ in range(2 * CALLS):
        start = time.perf_counter_ns()
        y, stamp = f(T())
        obs += [y, start <= stamp <= time.perf_counter_ns()]
    return obs


def warning_repeats_then_becomes_an_error(compile):
    def old_api(x):
        warnings.warn("parity: old api", UserWarning)
        return x + 1

    f = compile(old_api)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        obs = feed(f) + [sum(str(w.message) == "parity: old api" for w in caught)]
        warnings.filterwarnings("error", message="parity: old api")
        return obs + [attempt(f, T())]


def log_level_lowered_later(compile):
    lines = []

    class Collect(logging.Handler):
        def emit(self, record):
            lines.append(record.getMessage())

    log = logging.getLogger("parity.effects")
    log.addHandler(Collect())
    log.setLevel(logging.WARNING)

    def step(x):
        log.debug("rows=%d", x.shape[0])
        return x * 3

    f = compile(step)
    obs = feed(f)
    log.setLevel(logging.DEBUG)
    return obs + feed(f) + [lines]


@case(replays=True)
def effects_before_a_failing_op_happen_once(compile):
    trail, hits = [], torch.zeros(1)

    def lookup(x, index):
        trail.append("start")
        hits.add_(1)
        y = x.index_select(0, index)
        trail.append("done")
        hits.add_(100)
        return y

    f = compile(lookup)
    obs = feed(f, torch.tensor([1]))
    obs += [attempt(f, T(), torch.tensor([9])), snap(trail), snap(hits)]
    return obs + feed(f, torch.tensor([0])) + [trail, hits]


def effects_before_a_flipped_branch_happen_once(compile):
    trail, hits = [], torch.zeros(1)

    def route(x):
        trail.append("enter")
        hits.add_(1)
        noise = torch.rand(2)
        if x.sum() > 0:
            trail.append("up")
            return x + noise
        trail.append("down")
        return x - noise

    f = compile(route)
    up, down = torch.ones(2), -torch.ones(2)
    return repeat(f, up) + repeat(f, down) + repeat(f, up) + [trail, hits]
