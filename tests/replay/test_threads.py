"""Random programs that have no race in eager lose no update when several threads run them."""

import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import slipstream
from support import replaying, run_python

THREADS = 3
CALLS = 40

# CPython switches threads only at a call or a backward jump, so each of these lines is atomic.
# Tensors are written only where they are the thread's own, or by autograd, which has a lock.
STEPS = [
    "shared.count += 1",
    "shared.total += 0.5",
    "slotted.count += 2",
    "table['count'] += 1",
    "cells[1] += 1",
    "count += 1",
    "Shared.instances += 1",
    "log.append(row)",
    "shared.swapped = not shared.swapped",
    "x = x @ eye",
    "x = x @ eye",
    "x = x + 0 * x.topk(1)[0]",
    "rows[row] += 1",
    "rows[row, :8] += x[0, :8]; x = x + 0 * rows[row].topk(1)[0]",
    "own.add_(1)",
    "torch.rand(1)",
    "elsewhere()",
    "(x @ weight).sum().backward()",
    "buffer = pool.pop(); buffer.copy_(x * row); ids = buffer @ eye; pool.append(buffer); "
    "own.add_(ids[0, 0])",
]


class Slotted:
    __slots__ = ("count",)


def make_state():
    class Shared:
        instances = 0

    shared, slotted = Shared(), Slotted()
    shared.count, shared.total, shared.swapped, slotted.count = 0, 0.0, False, 0
    return {
        "torch": torch,
        "Shared": Shared,
        "shared": shared,
        "slotted": slotted,
        "table": {"count": 0},
        "cells": [0, 0],
        "count": 0,
        "log": [],
        "eye": torch.eye(128),
        "rows": torch.zeros(THREADS, 128),
        "weight": torch.zeros(128, 128, requires_grad=True),
        "pool": [torch.zeros(64, 128) for _ in range(THREADS)],
        "elsewhere": slipstream.disable(lambda: None),
    }


def outcome(source, wrap):
    state, owns = make_state(), [torch.zeros(1) for _ in range(THREADS)]
    exec(source, state)
    step, errors = wrap(state["step"]), []

    def work(row):
        try:
            for _ in range(CALLS):
                step(torch.ones(64, 128), row, owns[row])
        except Exception as error:
            errors.append(error)

    work(0)
    threads = [threading.Thread(target=work, args=(row,)) for row in range(THREADS)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    gradient = state["weight"].grad
    return step, [
        errors,
        vars(state["shared"]),
        state["Shared"].instances,
        state["slotted"].count,
        [state[name] for name in ("table", "cells", "count")],
        sorted(state["log"]),
        state["rows"].tolist(),
        [own.item() for own in owns],
        None if gradient is None else gradient.unique().tolist(),
        len({id(buffer) for buffer in state["pool"]}),
    ]


@pytest.fixture
def frequent_switches():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(before)


@pytest.mark.usefixtures("frequent_switches")
@pytest.mark.parametrize("seed", range(30))
def test_no_update_is_lost(seed):
    rng = random.Random(seed)
    lines = ["global count", *rng.choices(STEPS, k=rng.randint(3, 8)), "return x @ eye"]
    source = "def step(x, row, own):\n" + "".join(f"    {line}\n" for line in lines)
    compiled, got = outcome(source, slipstream.compile)
    assert got == outcome(source, lambda step: step)[1], source
    assert slipstream.stats(compiled).replays > 0, source


def test_a_clash_is_explained_and_costs_no_trace():
    class Usage:
        calls = 0

    def counted(x):
        usage.calls += 1
        return x @ x

    def disturb():
        while not done.is_set():
            usage.others = usage.calls = usage.calls + 1000

    usage, done, x = Usage(), threading.Event(), torch.ones(512, 512)
    compiled = slipstream.compile(counted)
    for _ in range(4):
        compiled(x)
    before = slipstream.stats(compiled)
    thread = threading.Thread(target=disturb)
    thread.start()
    for _ in range(30):
        compiled(x)
    done.set()
    thread.join()
    assert usage.calls % 1000 == 34
    assert {each.reason for each in slipstream.explain(compiled).fallbacks} == {"contended"}
    assert slipstream.stats(compiled).recordings == before.recordings
    for _ in range(32):
        compiled(x)
    with replaying(compiled):
        compiled(x)


def test_threads_with_objects_of_their_own_always_replay():
    class Cache:
        pass

    def decode(cache, x):
        cache.steps += 1
        cache.last = x @ x
        return cache.last

    def work():
        cache = Cache()
        cache.steps, cache.last = 1000, x
        for _ in range(50):
            compiled(cache, x)

    compiled, x = slipstream.compile(decode), torch.ones(128, 128)
    work()
    threads = [threading.Thread(target=work) for _ in range(THREADS)]
    with replaying(compiled):
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()


def test_threads_record_at_once():
    def work(row):
        compiled = slipstream.compile(lambda x: (x * rows[row].add_(1)).topk(1))
        start.wait()
        for _ in range(3):
            compiled(torch.ones(8))

    rows, start = torch.zeros(THREADS, 8), threading.Barrier(THREADS)
    for _ in range(50):
        with ThreadPoolExecutor(THREADS) as pool:
            list(pool.map(work, range(THREADS)))
    assert rows.unique().tolist() == [150]


def test_a_recording_that_is_dropped_in_mid_statement_runs_no_python_code():
    script = """
    import sys, torch, slipstream

    def f(x):
        global count, inside
        y = x + 1
        inside = True
        count += len(locals())
        inside = False
        return y

    count, inside, seen = 0, False, []
    sys.addaudithook(lambda event, _: inside and seen.append(event))
    compiled = slipstream.compile(f)
    compiled(torch.ones(2))
    print(seen, slipstream.stats(compiled).fallbacks)
    """
    assert run_python(script) == "[] 1\n"
