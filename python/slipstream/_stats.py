"""Counts of how calls ran."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import MethodType
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

from torch.optim import Optimizer

from slipstream import _core
from slipstream._function import Uncompiled
from slipstream._module import link_of
from slipstream._optimizer import entries_of_optimizer

if TYPE_CHECKING:
    from slipstream._core import _Counts

living: WeakValueDictionary[int, Any] = WeakValueDictionary()
"""What `compile` has returned, by identity."""


@dataclass(frozen=True, kw_only=True)
class Stats:
    """How calls ran, as of one moment."""

    calls: int
    """The sum of the next three."""
    replays: int
    """Calls that ran natively to their end."""
    recordings: int
    """Calls that ran in CPython and left a trace."""
    fallbacks: int
    """Calls that ran in CPython, wholly or in part, and left no trace."""
    side_exits: int = 0
    """Traces that were tried and left midway, also by calls that then replayed another."""
    cpp_exceptions: int = 0
    """C++ exceptions that operators threw in replays and recordings, on any thread."""


def stats(compiled: Callable[..., object] | Optimizer | None = None) -> Stats:
    """Counts the calls of one compiled function, method or module, or of the whole process."""
    return total(map(_core.counts, [None] if compiled is None else entries_of(compiled)))


def total(rows: Iterable["_Counts"]) -> Stats:
    totals = map(sum, zip((0,) * 5, *rows, strict=True))
    replays, recordings, fallbacks, side_exits, exceptions = totals
    return Stats(
        calls=replays + recordings + fallbacks,
        replays=replays,
        recordings=recordings,
        fallbacks=fallbacks,
        side_exits=side_exits,
        cpp_exceptions=exceptions,
    )


def entries_of(compiled: object) -> list[_core.Compiled]:
    """The native callables behind something that `compile` or `disable` returned."""
    if link := link_of(compiled):
        return [each for entry in link.entries() for each in entries_of(entry)]
    if methods := entries_of_optimizer(compiled):
        return [each for method in methods for each in entries_of(method)]
    if isinstance(compiled, MethodType):
        return entries_of(compiled.__func__)
    if isinstance(compiled, _core.Compiled):
        function = getattr(compiled, "__func__", None)
        return [compiled, function] if isinstance(function, _core.Compiled) else [compiled]
    if isinstance(compiled, _core.Disabled | Uncompiled):
        return []
    raise TypeError(
        "expected what slipstream.compile returned, "
        f"not an uncompiled {type(compiled).__name__!r} object"
    )
