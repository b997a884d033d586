"""Runs workloads through torch.compile's back ends, under Slipstream and under torch.compile."""

import timeit
from typing import Any

import torch

import measure
import slipstream
from report import duration
from workloads import WORKLOADS


def pass_through(graph: torch.fx.GraphModule, _examples: list[torch.Tensor]) -> measure.Fn:
    return graph.forward


def seconds(name: str, backend: Any) -> list[float]:
    """For a call under each compiler, whose results are checked first."""
    case, timers = measure.build(WORKLOADS[name]), []
    for compile in slipstream.compile, torch.compile:
        compiled = compile(case.fn, backend=backend)
        for args in case.inputs:
            torch.testing.assert_close(compiled(*args), case.fn(*args), rtol=1e-4, atol=1e-4)
        timers.append(timeit.Timer(lambda compiled=compiled: compiled(*case.inputs[0])))
    calls = max(1, round(measure.ROUND_SECONDS / timers[0].timeit(1)))
    rounds = [[timer.timeit(calls) / calls for timer in timers] for _ in range(15)]
    return [min(column) for column in zip(*rounds, strict=True)]


@torch.no_grad()
def main() -> None:
    torch.set_num_threads(1)
    for name in "add1", "minilm", "resnet18":
        for title, backend in ("pass-through", pass_through), ("inductor", "inductor"):
            torch.compiler.reset()
            ours, theirs = map(duration, seconds(name, backend))
            print(f"{name}, {title}: {ours} under Slipstream, {theirs} under torch.compile")


if __name__ == "__main__":
    main()
