"""How recording grows with a trace, what replays leave behind, and what a fallback costs."""

import argparse
import resource
import subprocess
import sys
import time
import timeit
from collections.abc import Callable

import torch

import slipstream


def turns(operators: int) -> list[None]:
    """A loop over a list is unrolled however long it is."""
    return [None] * (operators // 2)


def pure(x: torch.Tensor, operators: int) -> torch.Tensor:
    for _ in turns(operators):
        x = x.sin() + x
    return x


def writing(x: torch.Tensor, operators: int) -> torch.Tensor:
    for _ in turns(operators):
        x.add_(x.sin())
    return x


def collecting(x: torch.Tensor, operators: int) -> torch.Tensor:
    steps = []
    for _ in turns(operators):
        x = x + torch.rand(4)
        steps.append(x)
    return torch.stack(steps)


PROGRAMS = {program.__name__: program for program in (pure, writing, collecting)}


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def record(name: str, operators: int) -> None:
    """Prints the seconds and megabytes of one recording, which needs a process of its own."""
    slipstream.compile(PROGRAMS[name])(torch.ones(4), 10)
    compiled = slipstream.compile(PROGRAMS[name], fullgraph=True)
    megabytes, start = peak_megabytes(), time.perf_counter()
    compiled(torch.ones(4), operators)
    print(time.perf_counter() - start, peak_megabytes() - megabytes)


def report_growth(name: str) -> None:
    def measure(operators: int) -> list[float]:
        command = [sys.executable, __file__, "--record", name, str(operators)]
        return list(map(float, subprocess.check_output(command).split()))

    (short_time, short_memory), (long_time, long_memory) = measure(10_000), measure(100_000)
    print(
        f"recording {name}, 100,000 operators: {long_time:.2f} s and {long_memory:.0f} MB, "
        f"or {long_time / short_time:.1f} and {long_memory / short_memory:.1f} times that of 10,000"
    )


def report_replays() -> None:
    compiled = slipstream.compile(lambda x, step: {"y": (x * step).tanh(), "step": step + 1})
    x = torch.ones(4)
    for step in range(1000):
        compiled(x, step)
    megabytes = peak_megabytes()
    for step in range(1_000_000):
        compiled(x, step)
    replays = slipstream.stats(compiled).replays
    print(f"{replays:,} replays: the peak grew by {peak_megabytes() - megabytes:.2f} MB")


def report_fallback(name: str, body: Callable[[torch.Tensor], object]) -> None:
    def uncapturable(x: torch.Tensor) -> object:
        locals()
        return body(x)

    compiled, x = slipstream.compile(uncapturable), torch.ones(4)
    best = {uncapturable: 1.0, compiled: 1.0}
    for _ in range(20):
        for target in best:
            seconds = timeit.timeit(lambda target=target: target(x), number=1000) / 1000
            best[target] = min(best[target], seconds)
    eager, ours = (1e6 * seconds for seconds in best.values())
    print(f"never captured, {name}: {ours:.2f} µs beside eager's {eager:.2f} µs")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--record", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    torch.set_num_threads(1)
    if options.record:
        record(options.record[0], int(options.record[1]))
        return
    report_replays()
    report_fallback("one operator", torch.sin)
    report_fallback("100 small Python calls", lambda x: [abs((lambda: 1)()) for _ in range(100)])
    for name in PROGRAMS:
        report_growth(name)


if __name__ == "__main__":
    main()
