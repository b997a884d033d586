"""Programs whose peak memory is small in eager. Each works on 64 chunks of 4 MB, or their like."""

import ctypes
import re
import threading
from pathlib import Path

import torch

from parity.kit import Skip, case

LIBC = ctypes.CDLL(None)
M_MMAP_THRESHOLD = -3


def megabytes(field):
    if hasattr(LIBC, "__asan_init"):
        raise Skip("the sanitizer keeps freed memory")
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) >> 10


def stays_under(limit, fn, *args, exact=True):
    """For each of four calls, whether it raised the peak by less than `limit` MB."""
    if exact:
        LIBC.mallopt(M_MMAP_THRESHOLD, 1 << 16)  # freed blocks go back to the system
    seen = []
    for _ in range(4):
        LIBC.malloc_trim(0)
        before = megabytes("VmRSS")
        Path("/proc/self/clear_refs").write_text("5")
        fn(*args)
        seen.append(megabytes("VmHWM") - before < limit)
    return seen


@case(replays=True)
def recording_does_not_fragment_the_heap(compile):
    def chain(x):
        for _ in range(100):
            x = x + 1
        return x

    x = torch.ones(1 << 20)
    chain(x)
    return stays_under(80, compile(chain), x, exact=False)


@case(replays=True)
def chunks_are_recomputed_in_a_second_pass(compile):
    def f(x, y):
        chunks = x.split(1024)
        top = torch.stack([(chunk @ y).amax() for chunk in chunks]).amax()
        return sum(((chunk @ y) - top).exp().sum() for chunk in chunks)

    return stays_under(64, compile(f), torch.randn(64 * 1024, 2), torch.randn(2, 1024))


@case(replays=True)
def chunks_are_added_to_an_argument(compile):
    def f(total, x):
        for chunk in x.split(4):
            chunk = chunk.sort(1)[0]
            total += chunk.T @ chunk

    return stays_under(64, compile(f), torch.ones(1024, 1024), torch.randn(256, 1024))


@case(replays=True)
def one_column_is_kept_of_each_chunk(compile):
    f = compile(lambda x, y: torch.stack([(chunk @ y)[:, 0] * 2 for chunk in x.split(1024)]))
    return stays_under(64, f, torch.randn(64 * 1024, 2), torch.randn(2, 1024))


@case(replays=True)
def idle_threads_hold_no_large_arena(compile):
    f, w, x = compile(lambda x, w: (x @ w) @ w.T), torch.ones(2, 1024), torch.ones(25000, 2)
    f(x, w)
    before, one_at_a_time, idle = megabytes("VmRSS"), threading.Lock(), threading.Barrier(7)

    def work():
        with one_at_a_time:
            f(x, w)
        idle.wait()
        idle.wait()

    for _ in range(6):
        threading.Thread(target=work).start()
    idle.wait()
    held = megabytes("VmRSS") - before
    idle.wait()
    return [held < 200]


@case(replays=True)
def chunks_are_written_to_slices_of_an_argument(compile):
    def f(out, x, y):
        for index, chunk in enumerate(x.split(1024)):
            out[index] = (chunk @ y).cumprod(1)[:, 0]

    return stays_under(
        64, compile(f), torch.ones(32, 1024), torch.ones(32 * 1024, 1), torch.ones(1, 1024)
    )


@case(replays=True)
def gradients_are_accumulated_over_chunks(compile):
    w = torch.randn(1024, 1024, requires_grad=True)

    def f(x):
        for chunk in x.split(4):
            (chunk.sort(1)[0] @ w).square().sum().backward()

    return stays_under(64, compile(f), torch.randn(256, 1024))


@case(replays=True)
def one_column_of_each_chunk_is_summed(compile):
    def f(x, y):
        total = 0
        for chunk in x.split(1024):
            total = total + (chunk @ y)[:, 0]
        return total

    return stays_under(64, compile(f), torch.randn(64 * 1024, 2), torch.randn(2, 1024))
