"""`fork` and `wait`, as CPython runs them. A replay runs none of this."""

from collections.abc import Callable
from typing import Generic, ParamSpec, TypeVar, final

from slipstream._core import begin_task, end_task, join_task

_P = ParamSpec("_P")
_T = TypeVar("_T")
_T_co = TypeVar("_T_co", covariant=True)


@final
class Future(Generic[_T_co]):
    """The outcome of a task. `fork` makes one, and `wait` opens it."""

    __module__ = "slipstream"
    __slots__ = ("_error", "_value")

    _error: Exception | None
    _value: _T_co

    def __init__(self) -> None:
        raise TypeError("only slipstream.fork makes a Future")


def fork(fn: Callable[_P, _T], /, *args: _P.args, **kwargs: _P.kwargs) -> Future[_T]:
    """Starts `fn(*args, **kwargs)` as a task, which a replay runs on another thread.

    Otherwise the task runs at once. Either way it starts with the caller's grad mode, autocast and
    other thread-local settings, its changes to them end with it, and its error is held for `wait`.

    Raises:
        TypeError: `fn` is not callable.
    """
    if not callable(fn):
        raise TypeError(f"fork needs a callable, not {type(fn).__name__!r}")
    future: Future[_T] = object.__new__(Future)
    future._error = None
    settings = begin_task(future, fn)
    try:
        future._value = fn(*args, **kwargs)
    except Exception as error:
        future._error = error
    finally:
        end_task(settings)
    return future


def wait(future: Future[_T]) -> _T:
    """Returns the result of a task, or raises its error. A future can be waited on many times.

    Raises:
        TypeError: `future` did not come from `fork`.
    """
    if type(future) is not Future:
        raise TypeError(f"wait needs what slipstream.fork returned, not {type(future).__name__!r}")
    join_task(future)
    if future._error is not None:
        raise future._error
    return future._value
