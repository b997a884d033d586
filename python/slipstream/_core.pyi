from collections.abc import Callable
from typing import Any, Self, final

class NotCaptured(RuntimeError): ...

@final
class Compiled:
    """Records and replays calls of `target`. Binds like a function, and has a `__dict__`."""

    def __new__(
        cls, target: Callable[..., Any], /, *, fullgraph: bool = False, planned: bool = True
    ) -> Self: ...
    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...
    def __get__(self, instance: object, owner: type | None = None, /) -> Any: ...
    def __reduce__(self) -> Any: ...

@final
class Disabled:
    """Calls `target` in CPython, unrecorded. Binds like a function, and has a `__dict__`."""

    def __new__(cls, target: Callable[..., Any], /) -> Self: ...
    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...
    def __get__(self, instance: object, owner: type | None = None, /) -> Any: ...
    def __reduce__(self) -> Any: ...

def counts(compiled: Compiled | None, /) -> tuple[int, int, int]:
    """Replays, recordings and fallbacks, of one callable or of the process."""

def describe(compiled: Compiled, /) -> str:
    """The guards, programs and refusals that the callable holds, as text."""

def reset() -> None:
    """Drops every trace, and zeroes every count."""

def set_yield_to_tracers(value: bool, /) -> None: ...
