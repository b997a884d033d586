"""Wrappers that pass for the function inside them."""

import contextlib
import functools
import sys
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any, Protocol, TypeAlias, cast

AnyCallable: TypeAlias = Callable[..., Any]
Reduced: TypeAlias = tuple[AnyCallable, tuple[Any, ...]]

_RUN_BY = ("__code__", "__defaults__", "__kwdefaults__")


class Treatment(Protocol):
    """What `compile` or `disable` was asked to do."""

    def entry(self, target: AnyCallable) -> AnyCallable:
        """A new callable, with a `__dict__`, that runs `target` in this way."""

    def for_methods(self) -> "Treatment | None":
        """What a module's methods get, other than `forward`. None leaves them alone."""

    def reduce(self, target: AnyCallable) -> Reduced:
        """Tells pickle how to give `target` this treatment again."""


def wrap_function(target: AnyCallable, treatment: Treatment) -> AnyCallable:
    """An entry with the name, docstring and signature of `target`."""
    entry = treatment.entry(target)
    own = vars(entry)
    # A function's attributes are labels. Another callable's are state, and a copy would go stale.
    if isinstance(target, FunctionType | MethodType):
        own.update(getattr(target, "__dict__", {}))
    for name in functools.WRAPPER_ASSIGNMENTS:
        with contextlib.suppress(AttributeError):
            own[name] = getattr(target, name)
    own["__wrapped__"] = target
    if isinstance(target, MethodType):  # code that binds it again must not lose the treatment
        cast(Any, entry).__func__ = wrap_function(target.__func__, treatment)
    return entry


def binds(target: AnyCallable) -> bool:
    """Whether it takes the instance as its first argument, when it is kept on a class."""
    if isinstance(target, functools.partial):
        return sys.version_info >= (3, 14)
    return hasattr(type(target), "__get__") and not isinstance(target, MethodType)


class Uncompiled:
    """The entry when compiling is switched off. A compiled caller still records through it."""

    __slots__ = ("__dict__", "__func__", "__weakref__", "_target", "_treatment")
    _target: AnyCallable
    _treatment: Treatment

    def __init__(self, target: AnyCallable, treatment: Treatment) -> None:
        object.__setattr__(self, "_target", target)
        object.__setattr__(self, "_treatment", treatment)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._target(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> AnyCallable:
        return self if instance is None or not binds(self._target) else MethodType(self, instance)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._target, name)

    def __setattr__(self, name: str, value: object) -> None:
        is_label = isinstance(self._target, FunctionType | MethodType) and name not in _RUN_BY
        if is_label or name in vars(self):
            object.__setattr__(self, name, value)
        else:
            setattr(self._target, name, value)

    def __reduce__(self) -> str | Reduced:
        # A decorator takes over its function's name, so pickle could not find the function.
        name: str = getattr(self, "__qualname__", "")
        found: object = sys.modules.get(self.__module__)
        for part in name.split("."):
            found = getattr(found, part, None)
        return name if found is self else self._treatment.reduce(self._target)
