"""Programs that no trace can settle, beside eager, and the slowest call of a streaming model.

Each program runs for some seconds of eager's CPU time, from its first call on. Eager and Slipstream
take turns on the same calls, so that both meet the same noise.
"""

import argparse
import gc
import itertools
import random
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

import slipstream

Calls = Iterator[tuple[Any, ...]]
Program = tuple[Callable[..., Any], Calls]

CALLS_IN_TURN = 20


def layers(depth: int) -> nn.ModuleList:
    return nn.ModuleList(nn.Sequential(nn.Linear(32, 32), nn.Tanh()) for _ in range(depth))


def inputs() -> Iterator[Tensor]:
    return itertools.cycle(torch.randn(1009, 4, 32))


def new_path() -> Program:
    """Data chooses each of 24 branches."""
    weights = torch.randn(24, 32, 32) / 6

    def walk(x: Tensor) -> Tensor:
        for weight in weights:
            x = (x @ weight).sin() if x[0, 0] > 0 else (x * 3).cos() - 0.5
        return x

    return walk, ((torch.randn(4, 32),) for _ in itertools.count())


def new_path_in_generator() -> Program:
    """The same, where no trace can be cut."""
    weights = torch.randn(24, 32, 32) / 6

    def steps(x: Tensor) -> Iterator[Tensor]:
        for weight in weights:
            x = (x @ weight).sin() if x[0, 0] > 0 else (x * 3).cos() - 0.5
            yield x

    return lambda x: torch.stack(list(steps(x))), ((torch.randn(4, 32),) for _ in itertools.count())


def restless_state() -> Program:
    """A dict that it walks has another key on each call."""
    state, rng = {"0": 1.0}, random.Random(0)

    def tally(x: Tensor, key: str) -> Tensor:
        for name, scale in state.items():
            for _ in range(10):
                x = (x * scale + len(name.strip())).tanh()
        state.clear()
        state[key] = 0.5
        return x

    return tally, ((x, str(rng.random())) for x in inputs())


def last_guard() -> Program:
    """The last thing that it reads, after a whole model, is a new string."""
    weights = [(torch.randn(32, 32) / 6, torch.randn(32)) for _ in range(30)]

    def tagged(x: Tensor, tag: str) -> tuple[Tensor, str]:
        for weight, bias in weights:
            x = torch.addmm(bias, x, weight).tanh()
        return x, tag.upper()

    return tagged, ((x, f"request {number}") for number, x in enumerate(inputs()))


def last_guard_of_modules() -> Program:
    """The same, with callees that can be captured."""
    model = nn.Sequential(*layers(20))
    return (
        lambda x, tag: (model(x), tag.upper()),
        ((x, f"request {number}") for number, x in enumerate(inputs())),
    )


def new_sizes() -> Program:
    """No set of sizes comes twice."""

    def chain(x: Tensor) -> Tensor:
        for _ in range(6):
            x = (x - x.mean(1, keepdim=True)).relu().transpose(0, 1)
        return x

    memory = torch.randn(1 << 20)
    shapes = itertools.product(range(4, 1 << 17), range(2, 8), range(2, 8))
    return chain, ((memory.as_strided((a, b), (gap, 1)),) for gap, a, b in shapes)


def new_classes() -> Program:
    """Each call is given an instance of a new class."""

    def scaled(x: Tensor, options: Any) -> Tensor:
        for _ in range(15):
            x = (x * options.scale).tanh()
        return x

    return scaled, ((x, type("Options", (), {"scale": 2.0})()) for x in inputs())


PROGRAMS = [
    new_path,
    new_path_in_generator,
    restless_state,
    last_guard,
    last_guard_of_modules,
    new_sizes,
    new_classes,
]


def seconds_for(function: Callable[..., Any], calls: list[tuple[Any, ...]]) -> float:
    start = time.process_time()
    for arguments in calls:
        function(*arguments)
    return time.process_time() - start


def speeds(make: Callable[[], Program], marks: list[float]) -> Iterator[float]:
    """Over eager, by the time that eager has run for each of those seconds."""
    (eager, eager_calls), (function, own_calls) = make(), make()
    seconds_for(eager, list(itertools.islice(eager_calls, CALLS_IN_TURN)))
    compiled, theirs, ours = slipstream.compile(function), 0.0, 0.0
    for mark in marks:
        while theirs < mark:
            theirs += seconds_for(eager, list(itertools.islice(eager_calls, CALLS_IN_TURN)))
            ours += seconds_for(compiled, list(itertools.islice(own_calls, CALLS_IN_TURN)))
        yield theirs / ours


class Stream(nn.Module):
    """It keeps a state, and starts that afresh after a rare loud frame."""

    def __init__(self) -> None:
        super().__init__()
        self.cells = nn.ModuleList(nn.GRUCell(128, 128) for _ in range(6))
        self.register_buffer("state", torch.zeros(6, 1, 128))

    def forward(self, frame: Tensor) -> Tensor:
        x = frame
        for cell, state in zip(self.cells, self.get_buffer("state"), strict=True):
            x = state.copy_(cell(x, state))
        if frame.abs().max() > 100:
            self.get_buffer("state").zero_()
        return x.softmax(-1)


def slowest_calls(count: int) -> tuple[float, float]:
    """Of eager and of Slipstream, once warm-up is over."""
    eager, compiled = Stream(), slipstream.compile(Stream())
    frames = torch.randn(count, 1, 128)
    for model, frame in itertools.product((eager, compiled), frames[:20]):
        model(frame)
    frames[count // 10 :: count // 7] *= 1000
    with slipstream.set_stance("eager_on_recompile"):
        times = [[seconds_for(model, [(x,)]) for model in (eager, compiled)] for x in frames]
    if slipstream.stats(compiled).replays < 0.9 * count:
        raise RuntimeError(f"the streaming model did not replay:\n{slipstream.explain(compiled)}")
    theirs, ours = zip(*times, strict=True)
    return max(theirs), max(ours)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, nargs="+", default=[1, 10])
    parser.add_argument("--calls", type=int, default=10_000, help="of the streaming model")
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "slipstream has stopped")
    gc.freeze()
    print(f"{'Speed over eager':24}", *(f"{each:6g} s" for each in options.seconds))
    for make in PROGRAMS:
        print(f"{make.__name__:24}", *(f"{each:7.3f}x" for each in speeds(make, options.seconds)))
    theirs, ours = slowest_calls(options.calls)
    print(f"Slowest streaming call: {1e3 * ours:.2f} ms, {ours / theirs:.2f} of eager's slowest")


if __name__ == "__main__":
    main()
