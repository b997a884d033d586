"""How many of the operators in real traces have their types derived, and what that costs.

Each program runs compiled, and the recorder compares every operator's results with those of its
type function. It then runs in eager, where each call's type function is timed. The programs are the
first requests of each job, and small architectures of Transformers.
"""

import argparse
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch

import slipstream

ROOT = Path(__file__).parent.parent
sys.path[:0] = [str(ROOT / folder) for folder in ("benchmarks/jobs", "tests/ops", "tests")]

from architectures import ARCHITECTURES, build  # noqa: E402
from kit import GROUPS, Fn, Steps, jobs_of  # noqa: E402
from type_audit import audited, take_tallies, total  # noqa: E402

REQUESTS = 3
Program = Callable[[Fn], Steps]


@torch.no_grad()
def architecture(name: str, compile: Fn) -> Steps:
    model, make_inputs = build(name)
    model = compile(model)
    yield
    for batch in (2, 3, 4):
        yield model(**make_inputs(batch))


def traces_in(report: slipstream.Report) -> Iterator[Any]:
    yield from report.traces
    for callee in report.callees:
        yield from traces_in(callee)


def count_operators(program: Program) -> tuple[int, Counter[str]]:
    """All those in its traces, and the names of those whose types were not derived."""
    compiled = []

    def compile(target: Any) -> Any:
        compiled.append(slipstream.compile(target))
        return compiled[-1]

    list(islice(program(compile), REQUESTS + 1))
    traces = [trace for each in compiled for trace in traces_in(slipstream.explain(each))]
    underived = Counter(name for trace in traces for name in trace._underived)
    return sum(len(trace.operators) for trace in traces), underived


def time_functions(program: Program) -> tuple[int, float]:
    """The calls of one request, and the nanoseconds that their type functions take."""
    steps = program(lambda target: target)
    next(steps)
    with audited(times=True):
        next(steps)
    whole = total(list(take_tallies("outermost").values()))
    return whole.calls, whole.nanoseconds


def measure(group: str, programs: dict[str, Program]) -> None:
    operators, underived, calls, nanoseconds = 0, Counter[str](), 0, 0.0
    for program in programs.values():
        own_operators, own_underived = count_operators(program)
        own_calls, own_nanoseconds = time_functions(program)
        operators, underived = operators + own_operators, underived + own_underived
        calls, nanoseconds = calls + own_calls, nanoseconds + own_nanoseconds
    share = 1 - underived.total() / operators
    print(
        f"{group}: {len(programs)} programs, {operators} operators, {share:.2%} derived, "
        f"{nanoseconds / calls:.0f} ns a call"
    )
    print("  not derived:", ", ".join(f"{n} x {name}" for name, n in underived.most_common(12)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", default=["architectures", *GROUPS])
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    for group in parser.parse_args().groups:
        if group == "architectures":
            measure(group, {name: partial(architecture, name) for name in ARCHITECTURES})
        else:
            measure(group, {name: job.run for name, job in jobs_of(group).items()})


if __name__ == "__main__":
    main()
