"""The parts of a report, and their text."""

import linecache
import textwrap
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from slipstream._stats import Stats
from slipstream._summary import summary_of

_LINES_SHOWN = 24


@dataclass(frozen=True, kw_only=True)
class Location:
    """A line of a function. The file is empty, and the line 0, if there is no Python source."""

    name: str
    file: str
    line: int

    def __str__(self) -> str:
        if not self.file:
            return f"in {self.name}"
        source = linecache.getline(self.file, self.line).strip()
        return f"{self.file}:{self.line}, in {self.name}" + (f"\n  {source}" if source else "")


class Unfused(NamedTuple):
    """An operator that goes through the dispatcher."""

    name: str
    place: Location
    work: int
    is_differentiated: bool


@dataclass(frozen=True, kw_only=True)
class Trace:
    """One recording."""

    cause: str
    """Why the older traces would not do, such as the guard that failed. Empty for the first."""
    guards: tuple[str, ...] = field(repr=False)
    """What must hold for it to replay."""
    operators: tuple[str, ...] = field(repr=False)
    """What the recorded call ran, in order."""
    kernels: tuple[str, ...] = field(repr=False)
    """The fused kernels that run in place of operators."""
    ir: str = field(repr=False)
    """All that a replay runs, as text whose form may change."""
    advice: tuple[str, ...]
    replays: int
    exits: int
    """How often it was left midway."""
    # The operators whose results no type function gave.
    _underived: tuple[str, ...] = field(default=(), repr=False)
    # The user's line for each operator, and the lines of each kernel.
    _operator_places: tuple[Location, ...] = field(default=(), repr=False)
    _kernel_places: tuple[frozenset[Location], ...] = field(default=(), repr=False)
    _work: int = field(default=0, repr=False)
    _unfused: tuple[Unfused, ...] = field(default=(), repr=False)
    # Where an older trace was left, and each note as what, where and what to do.
    _place: tuple[Location, ...] = field(default=(), repr=False)
    _notes: tuple[tuple[str, tuple[Location, ...], str], ...] = field(default=(), repr=False)

    def __str__(self) -> str:
        operators = [f"{count} x {name}" for name, count in Counter(self.operators).most_common()]
        parts = [
            f"{self.replays} replays, {self.exits} exits",
            *([f"Recorded because {self.cause}"] if self.cause else []),
            _listed(f"{len(self.guards)} guards", self.guards),
            _listed(f"{len(self.operators)} operators", operators),
            _listed(f"{len(self.kernels)} fused kernels", self.kernels),
            *(f"Advice: {advice}" for advice in self.advice),
        ]
        return "\n".join(parts)


@dataclass(frozen=True, kw_only=True)
class Fallback(Location):
    """One cause of calls that ran in CPython, at the innermost line that had a part in it."""

    reason: str
    """A name from docs/reasons.md."""
    message: str
    advice: str
    calls: int
    stack: tuple[Location, ...] = field(repr=False)
    """Outermost first. A deep one has only its first frame and its last few."""

    def __str__(self) -> str:
        lines = [f"{self.reason}: {self.message}", *map(str, self.stack), f"Advice: {self.advice}"]
        return "\n".join(lines)


@dataclass(frozen=True, kw_only=True)
class Findings:
    """All that a report says."""

    name: str
    stats: Stats
    traces: tuple[Trace, ...]
    fallbacks: tuple[Fallback, ...]
    callees: tuple[Self, ...] = field(repr=False)
    """The functions that were tried on their own: at a cut, or under a call in CPython."""
    compiled: tuple[Self, ...] = field(default=(), repr=False)
    """For the whole process, a report on each compiled object that is alive."""

    @property
    def summary(self) -> list[str]:
        """The lines that its text opens with."""
        counts = self.stats
        return [
            f"{self.name}: {counts.calls} calls, {counts.replays} replays, "
            f"{counts.recordings} recordings, {counts.fallbacks} fallbacks",
            *summary_of(self),
        ]

    def __str__(self) -> str:
        return "\n\n".join(["\n".join(self.summary), *self._details()])

    def _details(self) -> list[str]:
        parts = [each.summary[0] for each in self.compiled]
        parts += [f"Trace {n}:\n{indented(trace)}" for n, trace in enumerate(self.traces)]
        parts += [f"Fallback, {each.calls} calls:\n{indented(each)}" for each in self.fallbacks]
        for each in self.callees:
            text = "\n\n".join([each.summary[0], *each._details()])
            parts += [f"Callee:\n{indented(text)}"] if each.stats.replays else []
        return parts


def indented(part: object) -> str:
    return textwrap.indent(str(part), "  ")


def _listed(title: str, lines: Sequence[str]) -> str:
    shown = list(lines[:_LINES_SHOWN])
    if len(lines) > _LINES_SHOWN:
        shown.append(f"... and {len(lines) - _LINES_SHOWN} more")
    return "\n".join([title, *map(indented, shown)])
