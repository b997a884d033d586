from collections.abc import Callable
from types import CodeType
from typing import Any, Self, TypeAlias, TypedDict, final, type_check_only

_Place: TypeAlias = list[tuple[CodeType, int]]
"""Code objects and their line numbers, outermost first."""

_Reason: TypeAlias = tuple[str, str, str, bool]
"""A name, what it means, advice, and whether `fullgraph` raises for it."""

@type_check_only
class _TraceData(TypedDict):
    cause: str
    place: _Place
    differentiates: bool  # it runs a backward pass
    guards: list[str]
    # The flags say that autograd must see it, and that its type function gave its results. The
    # number stands for its work.
    operators: list[tuple[str, _Place, bool, bool, int]]
    kernels: list[tuple[str, _Place]]  # with the lines of its operators, in no order
    boxed: list[tuple[str, _Place]]  # the operators that go through the dispatcher
    notes: list[tuple[_Reason, str, _Place]]  # with the culprit
    ir: str
    replays: int
    exits: int

@type_check_only
class _FallbackData(TypedDict):
    reason: _Reason
    culprit: str
    place: _Place
    calls: int

_Counts: TypeAlias = tuple[int, int, int, int, int]
"""Replays, recordings, fallbacks, side exits and C++ exceptions."""

_Contents: TypeAlias = tuple[
    list[_TraceData], list[_FallbackData], list[tuple[CodeType, _Counts, _Contents]]
]
"""The last part is the callees that were captured on their own."""

class NotCaptured(RuntimeError): ...

class Compiled:
    """Records and replays calls of `target`. What its `__dict__` lacks is `target`'s.

    `reduce(target)` tells pickle how to make it again. With `only_forwards`, `target` stays in
    CPython, and the `forward` methods that it reaches are captured. With `recomputes`, a call under
    hooks is taken for the first run of a checkpointed function.
    """

    def __new__(
        cls,
        target: Callable[..., Any],
        reduce: Callable[[Any], object],
        /,
        *,
        fullgraph: bool = False,
        dynamic: bool | None = None,
        backend: Callable[[], object] | None = None,
        only_forwards: bool = False,
        freezing: bool = False,
        recomputes: bool = False,
    ) -> Self: ...
    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...
    def __reduce__(self) -> Any: ...

@final
class CompiledFunction(Compiled):
    def __get__(self, instance: object, owner: type | None = None, /) -> Any: ...

class Disabled:
    """Calls `target` in CPython, unrecorded. Its attributes are as those of `Compiled`."""

    def __new__(cls, target: Callable[..., Any], /) -> Self: ...
    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...
    def __reduce__(self) -> Any: ...

@final
class DisabledFunction(Disabled):
    def __get__(self, instance: object, owner: type | None = None, /) -> Any: ...

def after_fork() -> None:
    """In a child, ends the recordings and the frame hook that its parent had under way."""

def begin_task(future: object, fn: object, /) -> object:
    """A copy of this thread's settings, for `end_task` to restore."""

def end_task(settings: object, /) -> None: ...
def join_task(future: object, /) -> None: ...
def counts(compiled: Compiled | None, /) -> _Counts:
    """Of one callable or of the process."""

def describe(compiled: Compiled, /) -> str:
    """The programs of the callable's traces, as text."""

def export_traces(
    compiled: Compiled, callee: CodeType | None, code: CodeType | None, unit: int, /
) -> tuple[object, list[tuple[Any, ...]]]:
    """Its target, and the traces that begin at one place in it or in one of its callees."""

def walk_guards(
    guards: object, slots: dict[int, object], stand_in: type, /
) -> tuple[list[tuple[Any, ...]], list[Any]] | None:
    """The steps and the slots, unless a step fails. Those that meet a stand-in are not run."""

def load_program(path: bytes, /) -> object: ...
def call_program(
    program: object, arguments: tuple[object, object], not_covered: type[Exception], /
) -> Any: ...
def contents(compiled: Compiled, /) -> _Contents: ...
def guard_coverage(compiled: Compiled, /) -> dict[str, int]:
    """The `sections` of its guards, their `steps`, the `steps_left` to run, and `full_runs`."""

def inspect(subject: object, error: object, /) -> None:
    """Runs `INSPECT(subject, error)`. If `error` is an exception, it is pending meanwhile."""

def reasons() -> list[_Reason]: ...
def watch_support() -> tuple[bool, bool]:
    """Whether the self-test saw changes to dicts reported, and changes to attributes."""

def set_listener(listener: Callable[[str, Any, Any], object] | None, /) -> None:
    """It is given "trace" or "fallback", the target, and the data of each new one."""

def set_max_tags(count: int, /) -> None: ...
def set_recompile_limit(count: int, /) -> None: ...
def set_shortcut(value: bool, /) -> None: ...
def reset() -> None:
    """Drops every trace, and zeroes every count."""

def set_warm_up_over(value: bool, /) -> bool: ...
def set_yield_to_tracers(value: bool, /) -> None: ...
