"""Times two equal branches, compiled in sequence and compiled with one of them forked.

It uses one intra-op thread, so with two idle cores the best possible ratio is 2.
"""

import time
from collections.abc import Callable
from statistics import median

import torch
from torch import Tensor

import slipstream
from report import duration

ROUNDS = 21
ROUND_SECONDS = 0.05
LAYERS = 4
SIZES = ((8, 64), (64, 256), (256, 256), (256, 1024))  # rows and features


def branch(x: Tensor, weights: list[Tensor]) -> Tensor:
    for weight in weights:
        x = torch.tanh(x @ weight)
    return x


def in_sequence(x: Tensor, left: list[Tensor], right: list[Tensor]) -> Tensor:
    return branch(x, left) + branch(x, right)


def forked(x: Tensor, left: list[Tensor], right: list[Tensor]) -> Tensor:
    future = slipstream.fork(branch, x, left)
    other = branch(x, right)
    return slipstream.wait(future) + other


def seconds_per_call(call: Callable[[], Tensor], count: int) -> float:
    start = time.perf_counter()
    for _ in range(count):
        call()
    return (time.perf_counter() - start) / count


def compare(rows: int, features: int) -> tuple[float, ...]:
    sides = [[torch.randn(features, features) / features**0.5 for _ in range(LAYERS)] for _ in "lr"]
    args = (torch.randn(rows, features), *sides)
    compiled = [slipstream.compile(fn, fullgraph=True) for fn in (in_sequence, forked)]
    calls = [lambda fn=fn: fn(*args) for fn in compiled]
    for call in calls * 3:
        torch.testing.assert_close(call(), in_sequence(*args), rtol=1e-4, atol=1e-4)
    count = max(1, round(ROUND_SECONDS / seconds_per_call(calls[0], 3)))
    rounds = [[seconds_per_call(call, count) for call in calls] for _ in range(ROUNDS)]
    assert all(slipstream.stats(fn).replays == slipstream.stats(fn).calls - 1 for fn in compiled)
    return tuple(map(median, zip(*rounds, strict=True)))


def main() -> None:
    torch.set_num_threads(1)
    print(f"{'input':<12}{'in sequence':>12}{'forked':>10}{'ratio':>8}")
    for rows, features in SIZES:
        sequence, fork = compare(rows, features)
        label = f"{rows} x {features}"
        print(f"{label:<12}{duration(sequence):>12}{duration(fork):>10}{sequence / fork:>7.2f}x")


if __name__ == "__main__":
    main()
