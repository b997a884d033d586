"""Programs with threads or processes that have no race in eager."""

import multiprocessing
import os
import signal
import sys
import threading

import torch

from parity.kit import Box, case


def in_threads(work, count=4):
    threads = [threading.Thread(target=work, args=(index,)) for index in range(count)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def long_polynomial(x):
    y = x
    for _ in range(20):
        y = (y * x + 1).clamp(-2, 2)
    return y


def observers():
    tools = (
        [sys.monitoring.get_tool(tool) for tool in range(6)] if hasattr(sys, "monitoring") else []
    )
    return [*tools, sys.gettrace() is None]


@case(replays=True)
def each_thread_updates_its_own_row(compile):
    state, w, x = torch.zeros(4, 256), torch.eye(256), torch.ones(64, 256)

    def work(row):
        @compile
        def step(x):
            state[row] += 1
            return ((x * state[row]) @ w).topk(1)

        for _ in range(500):
            step(x)

    in_threads(work)
    return [state[:, 0]]


@case(replays=True)
def threads_share_a_counter(compile):
    usage, w, x = Box(calls=0), torch.eye(256), torch.ones(64, 256)

    @compile
    def counted(x):
        usage.calls += 1  # CPython does not switch threads within this line
        return x @ w

    in_threads(lambda _: [counted(x) for _ in range(500)])
    return [usage.calls]


@case(replays=True)
def threads_accumulate_one_gradient(compile):
    w, x, sums = torch.zeros(256, 256, requires_grad=True), torch.ones(2048, 256), []

    def collect():
        sums.append(w.grad[0, 0].item())
        w.grad = None

    f, round_ends = compile(lambda: (x @ w).sum().backward()), threading.Barrier(4, collect)
    for _ in range(3):
        f()
        collect()
    in_threads(lambda _: [(f(), round_ends.wait()) for _ in range(20)])
    return sums


@case()
def forked_child_of_a_threaded_parent_ends(compile):
    torch.set_num_threads(2)
    torch.ones(1 << 20).add_(1)
    polynomial = compile(long_polynomial)
    if (child := os.fork()) == 0:
        signal.alarm(6)
        for _ in range(3):
            polynomial(torch.rand(8192))
        os._exit(0)
    return [os.waitpid(child, 0)[1]]


@case()
def worker_forked_in_the_first_call_is_not_observed(
    compile,
):  # as a DataLoader's persistent workers are
    pools = []
    start = torch.compiler.disable(
        lambda: pools or pools.append(multiprocessing.get_context("fork").Pool(1))
    )
    f = compile(lambda x: (x.sin().cos(), start()))
    for _ in range(3):
        f(torch.ones(3))
    with pools[0] as pool:
        return [pool.apply(observers)]


@case(replays=True)
def threads_count_in_each_kind_of_place(compile):
    class Usage:
        __slots__ = ("calls",)
        total = 0

    usage, table, row, cell = Usage(), {"calls": 0}, [0, 0], 0
    usage.calls, w, x, steps = 0, torch.eye(256), torch.ones(64, 256), torch.zeros(4)

    def counted(x, steps):
        nonlocal cell
        usage.calls += 1
        y = x @ w
        steps.add_(1)
        table["calls"] += 1
        cell += 1
        y = y @ w
        row[1] += 1
        Usage.total += 1
        return y

    def work(index):
        for _ in range(150):
            f(x, steps[index])

    f = compile(counted)
    for _ in range(8):
        f(x, steps[0])
    in_threads(work)
    return [usage.calls, table, row, cell, Usage.total, steps]


def _borrow_from_a_pool(compile):
    pool, w, wrong = [torch.zeros(64, 256) for _ in range(4)], torch.eye(256), []

    @compile
    def borrow(x):
        buffer = pool.pop()
        buffer.copy_(x)
        y = buffer @ w
        pool.append(buffer)
        return y

    def work(index):
        with torch.inference_mode(pool_is_inference):
            x = torch.full((64, 256), float(index))
            wrong.extend(index for _ in range(200) if not borrow(x).equal(x))

    pool_is_inference = torch.is_inference_mode_enabled()
    work(0)
    in_threads(work)
    return [wrong, len(pool), len({id(buffer) for buffer in pool})]


@case(replays=True)
def threads_borrow_from_a_pool(compile):
    return _borrow_from_a_pool(compile)


@case(replays=True)
def threads_borrow_inference_tensors_from_a_pool(compile):
    with torch.inference_mode():
        return _borrow_from_a_pool(compile)


@case(replays=True)
def threads_fill_their_own_masks(compile):
    state, w, x = torch.zeros(4, 1 << 14), torch.eye(256), torch.ones(64, 256)
    fill, lost = compile(lambda mask, value: (x @ w, state.masked_fill_(mask, value))), []

    def work(row):
        mask = (torch.arange(4) == row)[:, None]
        for step in range(200):
            fill(mask, torch.tensor(float(step)))
            lost.extend([row] * (state[row] != step).any().item())

    in_threads(work)
    return [lost]


@case(replays=True)
def compiled_and_eager_threads_accumulate_one_gradient(compile):
    w, x = torch.zeros(256, 256, requires_grad=True), torch.ones(64, 256)
    plain = lambda: (x @ w).sum().backward()
    f = compile(plain)
    for _ in range(4):
        f()
    in_threads(lambda index: [(f if index % 2 else plain)() for _ in range(100)])
    return [w.grad.min(), w.grad.max()]


@case(replays=True)
def each_process_updates_its_own_row(compile):
    state, w, x = torch.zeros(2, 256).share_memory_(), torch.eye(256), torch.ones(64, 256)

    @compile
    def step(row):
        state[row] += 1
        return ((x * state[row]) @ w).topk(1)

    child = os.fork()
    for _ in range(500):
        step(int(child == 0))
    if child == 0:
        os._exit(0)
    os.waitpid(child, 0)
    return [state[:, 0]]


@case(replays=True)
def child_is_forked_after_a_threaded_replay(compile):
    torch.set_num_threads(2)
    x = torch.rand(8192)
    polynomial = compile(long_polynomial)
    seen = [polynomial(x) for _ in range(3)]
    if (child := os.fork()) == 0:
        signal.alarm(20)
        polynomial(x)
        torch.ones(1 << 20).add_(1)
        os._exit(0)
    return [*seen, os.waitpid(child, 0)[1], polynomial(x)]
