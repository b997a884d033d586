"""`explain`, which reads a report out of a compiled callable."""

import inspect
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import CodeType
from typing import TYPE_CHECKING

from torch import nn
from torch.optim import Optimizer

from slipstream import _core, _html
from slipstream._findings import Fallback, Findings, Location, Trace, Unfused, indented
from slipstream._stats import Stats, entries_of, living, stats, total

if TYPE_CHECKING:
    from slipstream._core import _Contents, _FallbackData, _Place, _TraceData

_NOWHERE = Location(name="No Python source", file="", line=0)


@dataclass(frozen=True, kw_only=True)
class Report(Findings):
    """What a compiled callable has done so far. `print` it, or read its fields."""

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the report as one HTML page, which needs no other file."""
        Path(path).write_text(_html.page(self), encoding="utf-8", errors="replace")

    def _repr_html_(self) -> str:
        return _html.fragment(self)


def explain(compiled: Callable[..., object] | Optimizer | None = None) -> Report:
    """Reports the traces of a compiled object, and why any call did not replay.

    With no argument it covers the whole process.

    Raises:
        TypeError: `compiled` is not something that `slipstream.compile` returned.
    """
    if compiled is None:
        each = tuple(map(explain, list(living.values())))
        return Report(
            name="This process", stats=stats(), traces=(), fallbacks=(), callees=(), compiled=each
        )
    contents = [_core.contents(entry) for entry in entries_of(compiled)]
    return _read_report(compiled, stats(compiled), contents)


def _read_report(target: object, counts: Stats, contents: Sequence["_Contents"]) -> Report:
    return Report(
        name=name_of(target),
        stats=counts,
        traces=tuple(read_trace(data) for traces, _, _ in contents for data in traces),
        fallbacks=tuple(read_fallback(data, target) for _, lines, _ in contents for data in lines),
        callees=tuple(
            _read_report(code, total([own_counts]), [own])
            for _, _, callees in contents
            for code, own_counts, own in callees
        ),
    )


def read_trace(data: "_TraceData") -> Trace:
    cause = data["cause"] + "".join(f", at {at.file}:{at.line}" for at in _read(data["place"]))
    advice = []
    differentiated = sum(flag for _, _, flag, *_ in data["operators"])
    if differentiated and not data["differentiates"]:
        advice.append(
            f"Gradients keep {differentiated} of the {len(data['operators'])} operators out of "
            "fused kernels. If you do not need them, call under torch.no_grad()."
        )
    for (reason, what, remedy, _), culprit, place in data["notes"]:
        lines = [f"{reason}: {what} ({culprit}). {remedy}", *map(indented, _read(place))]
        advice.append("\n".join(lines))
    boxed = {(name, *place) for name, place in data["boxed"]}
    return Trace(
        cause=cause,
        guards=tuple(data["guards"]),
        operators=tuple(name for name, *_ in data["operators"]),
        kernels=tuple(text for text, _ in data["kernels"]),
        ir=data["ir"],
        advice=tuple(dict.fromkeys(advice)),
        replays=data["replays"],
        exits=data["exits"],
        _underived=tuple(name for name, _, _, derivable, _ in data["operators"] if not derivable),
        _operator_places=tuple(
            (_read(place) or (_NOWHERE,))[0] for _, place, *_ in data["operators"]
        ),
        _work=sum(work for *_, work in data["operators"]),
        _unfused=tuple(
            Unfused(
                name, (_read(place) or (_NOWHERE,))[0], work, flag and not data["differentiates"]
            )
            for name, place, flag, _, work in data["operators"]
            if work and (name, *place) in boxed
        ),
        _place=_read(data["place"]),
        _notes=tuple(
            (
                f"{what[0].upper()}{what[1:]}" + (f" ({culprit})" if culprit else ""),
                _read(place),
                remedy,
            )
            for (_, what, remedy, _), culprit, place in data["notes"]
        ),
        _kernel_places=tuple(
            frozenset(_read(places) or (_NOWHERE,)) for _, places in data["kernels"]
        ),
    )


def read_fallback(data: "_FallbackData", target: object) -> Fallback:
    reason, what, advice, _ = data["reason"]
    stack = _read(data["place"]) or (_start_of(target),)
    return Fallback(
        name=stack[-1].name,
        file=stack[-1].file,
        line=stack[-1].line,
        reason=reason,
        message=f"{what} ({data['culprit']})" if data["culprit"] else what,
        advice=advice,
        calls=data["calls"],
        stack=stack,
    )


def name_of(target: object) -> str:
    if isinstance(target, CodeType):
        return target.co_qualname
    name = None if isinstance(target, nn.Module) else getattr(target, "__qualname__", None)
    return name if isinstance(name, str) else type(target).__qualname__


def _read(place: "_Place") -> tuple[Location, ...]:
    return tuple(
        Location(name=code.co_qualname, file=code.co_filename, line=line) for code, line in place
    )


def _start_of(target: object) -> Location:
    function = target.forward if isinstance(target, nn.Module) else target
    code = getattr(inspect.unwrap(function), "__code__", None) if callable(function) else target
    if isinstance(code, CodeType):
        return _read([(code, code.co_firstlineno)])[0]
    return Location(name=name_of(target), file="", line=0)
