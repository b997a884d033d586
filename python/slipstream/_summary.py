"""The first lines of a report: how much replayed, how much was fused, and what costs the most."""

import sysconfig
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import torch

if TYPE_CHECKING:
    from slipstream._findings import Findings, Location, Trace

_CAUSES_SHOWN = 3
# Roughly, in eager calls.
_COST_OF_RECORDING = 4.0
_COST_OF_NOTE = 0.3
_COST_OF_EXIT = 0.5
_LEAST_SHARE = 0.05  # of all calls; a cheaper cause is not worth the reader's time
_LIBRARIES = (
    str(Path(torch.__file__).parent),
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib")),
)

_UNREACHED = (
    "was never reached. Call the object that compile returned, not the original. "
    "A compiled caller counts the calls that it takes in."
)
_FOR_RECORDINGS = "Keep that the same from call to call, or pass it as a tensor."
_FOR_EXITS = "Compute both sides and choose with torch.where, or keep the branch out of the call."
_FOR_GRADIENTS = "If you do not need gradients, call under torch.no_grad()."
_FOR_OPERATORS = "It runs as in eager. Those that fuse are listed in docs/kernels.md."


class _Cause(NamedTuple):
    what: str
    where: str
    advice: str


def summary_of(report: "Findings") -> list[str]:
    parts = list(_parts(report))
    counts = report.stats
    unreached = [each.name for each in report.compiled or [report] if not each.stats.calls]
    lines = [f"{name} {_UNREACHED}" for name in unreached[:_CAUSES_SHOWN]]
    if not counts.calls:
        return lines

    traces = [trace for part in parts for trace in part.traces]
    work = sum(trace.replays * trace._work for trace in traces)
    unfused = sum(trace.replays * each.work for trace in traces for each in trace._unfused)
    fused = f", and {1 - unfused / work:.0%} of the replays' work was fused" if work else ""
    lines.insert(0, f"{counts.replays / counts.calls:.0%} of the calls replayed{fused}.")
    for each in report.compiled or (report,):
        own = [trace for part in _parts(each) for trace in part.traces if trace.replays]
        if own and not any(trace.kernels for trace in own):
            lines.append(f"{each.name} replays with nothing fused.")

    costs: dict[_Cause, float] = defaultdict(float)
    for part in parts:
        for cause, cost in _causes(part):
            costs[cause] += cost
    dear = [cause for cause, cost in costs.items() if cost >= _LEAST_SHARE * counts.calls]
    for rank, cause in enumerate(sorted(dear, key=lambda each: -costs[each])[:_CAUSES_SHOWN], 1):
        lines += [f"{rank}. {cause.what}", *(f"   {each}" for each in cause[1:] if each)]
    return lines


def _parts(report: "Findings") -> Iterator["Findings"]:
    yield report
    for each in (*report.compiled, *(each for each in report.callees if each.stats.replays)):
        yield from _parts(each)


def _causes(part: "Findings") -> Iterator[tuple[_Cause, float]]:
    for each in part.fallbacks:
        what = f"{each.calls} calls ran in CPython: {each.message}"
        yield _Cause(what, _users_line(each.stack), each.advice), each.calls
    exits = sum(trace.exits for trace in part.traces)
    if branch := next((each._place for each in reversed(part.traces) if each._place), None):
        what = f"{exits} replays were left midway, where a call went another way than its trace"
        yield _Cause(what, _users_line(branch), _FOR_EXITS), exits * _COST_OF_EXIT
    # Sizes and numbers that change take a few recordings, and then no more.
    if len(again := [each for each in part.traces if each.cause and not each._place]) > 2:
        what = f"It was recorded again {len(again)} times, last because {again[-1].cause}"
        line = _users_line(again[-1]._operator_places[:1])
        yield _Cause(what, line, _FOR_RECORDINGS), len(again) * _COST_OF_RECORDING
    for trace in part.traces:
        yield from _causes_within(trace)


def _causes_within(trace: "Trace") -> Iterator[tuple[_Cause, float]]:
    for what, place, advice in dict.fromkeys(trace._notes):
        yield _Cause(what, _users_line(place), advice), trace.replays * _COST_OF_NOTE
    for each in trace._unfused:
        how = "is left to autograd" if each.is_differentiated else "is not fused"
        advice = _FOR_GRADIENTS if each.is_differentiated else _FOR_OPERATORS
        cause = _Cause(f"{each.name} {how}", _users_line([each.place]), advice)
        yield cause, trace.replays * each.work / trace._work


def _users_line(stack: Sequence["Location"]) -> str:
    """The innermost that is in no library, on one line."""
    own = [each for each in stack if each.file and not each.file.startswith(_LIBRARIES)]
    return str((own or stack)[-1]).replace("\n ", ":") if stack else ""
