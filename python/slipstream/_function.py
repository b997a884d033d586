"""Wrappers that pass for the function inside them."""

import functools
import sys
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any, Protocol, TypeAlias

AnyCallable: TypeAlias = Callable[..., Any]
Reduced: TypeAlias = tuple[AnyCallable, tuple[Any, ...]]


class Treatment(Protocol):
    """What `compile` or `disable` was asked to do."""

    def entry(self, target: AnyCallable) -> AnyCallable:
        """A new callable, with a `__dict__`, that runs `target` in this way."""

    def reduce(self, target: AnyCallable) -> Reduced:
        """Tells pickle how to give `target` this treatment again."""


def wrap_function(target: AnyCallable, treatment: Treatment) -> AnyCallable:
    """An entry with the name, docstring and signature of `target`."""
    # A function's attributes are labels. Another callable's are state, and a copy would go stale.
    updated = ("__dict__",) if isinstance(target, FunctionType | MethodType) else ()
    return functools.update_wrapper(treatment.entry(target), target, updated=updated)


class Uncompiled:
    """The entry when compiling is switched off. A compiled caller still records through it."""

    __slots__ = ("__dict__", "__weakref__", "_target", "_treatment")

    def __init__(self, target: AnyCallable, treatment: Treatment) -> None:
        self._target = target
        self._treatment = treatment

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._target(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> AnyCallable:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> str | Reduced:
        # A decorator takes over its function's name, so pickle could not find the function.
        name: str = getattr(self, "__qualname__", "")
        found: object = sys.modules.get(self.__module__)
        for part in name.split("."):
            found = getattr(found, part, None)
        return name if found is self else self._treatment.reduce(self._target)
