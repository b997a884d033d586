"""The object that stands in for a compiled module.

A stand-in shares the original's `__dict__`, and is the only instance of a new subclass of the
original's class. So the module's own methods run with the stand-in as `self`, and reach the
compiled entries through `self(...)` and `self.forward(...)`. Those entries run the original, which
is never changed. The class's `__call__` is the entry itself, so a replay has no Python frame.

A method such as `generate` may also call the module's children. So each public method that is not
`nn.Module`'s own runs under an entry too, which captures the `forward` methods that it reaches.
"""

import abc
import copy
import inspect
import weakref
from collections.abc import Mapping
from types import FunctionType, MethodType
from typing import Any, ClassVar, cast

from torch import nn

from slipstream import _checkpoint
from slipstream._function import AnyCallable, Reduced, Treatment, wrap_function

_set_class = vars(object)["__class__"].__set__


class Link:
    """What a stand-in has of its own. It hangs on the class, since the `__dict__` is shared."""

    def __init__(self, original: nn.Module, treatment: Treatment) -> None:
        self.original = original
        self.treatment = treatment
        self.call = treatment.entry(original)
        self._forward: tuple[AnyCallable, AnyCallable] | None = None  # a target and its entry
        self.methods: dict[str, _Method] = {}
        if hasattr(original, "forward"):
            self.forward()  # now, since a compiled caller could not record the making of an entry

    def forward(self) -> AnyCallable:
        """The entry for the present `forward`. Code that saves it may then replace `forward`."""
        target, cached = self.original.forward, self._forward
        if cached is None or not _same_callable(cached[0], target):
            cached = self._forward = target, wrap_function(target, self.treatment)
        return cached[1]

    def entries(self) -> list[AnyCallable]:
        forward = [] if self._forward is None else [self._forward[1]]
        return [self.call, *forward, *(method.entry for method in self.methods.values())]


def wrap_module(original: nn.Module, treatment: Treatment) -> nn.Module:
    """A stand-in for `original`."""
    stand_in: nn.Module = object.__new__(_make_class(Link(original, treatment)))
    _unlink_when_dropped(stand_in)
    object.__setattr__(stand_in, "__dict__", vars(original))
    return stand_in


def link_of(module: object) -> Link | None:
    """The link of a stand-in, or None for anything else."""
    return module._slipstream_link if isinstance(module, _StandIn) else None


def _same_callable(a: object, b: object) -> bool:
    if isinstance(a, MethodType) and isinstance(b, MethodType):  # made anew by each lookup
        return a.__func__ is b.__func__ and a.__self__ is b.__self__
    return a is b


class _Method:
    """Gives the entry for a method, for as long as the original's class has that very function."""

    def __init__(self, base: type, name: str, function: AnyCallable, treatment: Treatment) -> None:
        self.base, self.name, self.function = base, name, function
        self.entry = wrap_function(function, treatment)

    def __get__(self, stand_in: Any, owner: Any = None) -> Any:
        present = getattr(self.base, self.name)
        if stand_in is None:
            return present
        if present is self.function:
            return MethodType(self.entry, stand_in)
        return getattr(super(_StandIn, stand_in), self.name)


def _methods_of(base: type, treatment: Treatment | None) -> dict[str, _Method]:
    members = {name: each for cls in reversed(base.__mro__) for name, each in vars(cls).items()}
    return {
        name: _Method(base, name, member, treatment)
        for name, member in members.items()
        if treatment
        and type(member) is FunctionType
        and name[0] != "_"
        and name not in vars(nn.Module)
    }


def _make_class(link: Link) -> type[Any]:
    base = link.original.__class__
    link.methods = _methods_of(base, link.treatment.for_methods())
    namespace = link.methods | {
        "__module__": base.__module__,
        "__qualname__": base.__qualname__,
        "__doc__": base.__doc__,
        "__call__": staticmethod(link.call),
        "_slipstream_link": link,
    }
    # The user's metaclass is not run, since it may register the class or demand arguments.
    # ABCMeta is, or the new class would write to its base's `issubclass` caches.
    maker: Any = abc.ABCMeta if isinstance(base, abc.ABCMeta) else type
    return cast(type[Any], maker.__new__(type(base), base.__name__, (_StandIn, base), namespace))


def _unlink_when_dropped(stand_in: object) -> None:
    """Frees the original at once. The class that holds it is a cycle, which could wait long.

    `__del__` would not do: within a cycle it may run before a finaliser that uses the stand-in.
    This weak reference is then garbage too, so its callback is skipped.
    """
    cls: Any = type(stand_in)
    cls._slipstream_watch = weakref.ref(stand_in, lambda _: _unlink(cls))


def _unlink(cls: Any) -> None:
    del cls.__call__, cls._slipstream_link, cls._slipstream_watch


class _Forward(property):
    """The compiled `forward`. On the class it is the original's, which `torch.fx` traces."""

    def __get__(self, stand_in: Any, owner: Any = None) -> Any:
        if stand_in is not None:
            return stand_in._slipstream_link.forward()
        return self if owner is _StandIn else owner.__bases__[1].forward


class _StandIn:
    """Comes before the original's class among a stand-in's bases."""

    _slipstream_link: ClassVar[Link]

    def __init_subclass__(cls) -> None:
        """Keeps the hooks of the original's class from running."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """Makes `type(self)(...)`, in a method or a class method, build a plain module."""
        _set_class(self, self.__class__)
        type(self).__init__(self, *args, **kwargs)

    def __del__(self) -> None:
        """Keeps a finaliser of the original's class from running twice."""

    @property  # type: ignore[misc]
    def __class__(self) -> type[nn.Module]:  # type: ignore[override]
        """The original's class, for code that builds on it, edits it or uses it as a key."""
        return self._slipstream_link.original.__class__

    @property
    def _orig_mod(self) -> nn.Module:
        """The original, under the name that `torch.compile` gives it."""
        return self._slipstream_link.original

    forward = _Forward()

    def __prepare_scriptable__(self) -> Any:
        original = self._slipstream_link.original
        return getattr(original, "__prepare_scriptable__", lambda: original)()

    # The original's class may change after this one is made, as a lazy module's does, so the
    # original answers for attributes. That covers `__slots__` too.

    def __getattr__(self, name: str) -> Any:
        original = type(self)._slipstream_link.original
        return inspect.signature(original) if name == "__signature__" else getattr(original, name)

    def __setattr__(self, name: str, value: object) -> None:
        link = self._slipstream_link
        setattr(link.original, name, value)
        if name == "__class__":
            retired = type(self)
            _set_class(self, _make_class(link))
            _unlink_when_dropped(self)
            _unlink(retired)
        elif name == "__dict__":
            object.__setattr__(self, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._slipstream_link.original, name)

    def __reduce_ex__(self, protocol: object) -> Reduced:
        link = self._slipstream_link
        return link.treatment.reduce(link.original)

    def __copy__(self) -> nn.Module:
        link = self._slipstream_link
        return wrap_module(copy.copy(link.original), link.treatment)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        link = self._slipstream_link
        original = copy.deepcopy(link.original, memo)
        # If the module's state refers to this stand-in, that has copied it already.
        return memo[id(self)] if id(self) in memo else wrap_module(original, link.treatment)

    def _replicate_for_data_parallel(self) -> Any:
        """A replica gets its own parameters, so it must not share this class's entry."""
        original: Any = self._slipstream_link.original
        return original._replicate_for_data_parallel()

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        original = self._slipstream_link.original
        return original.load_state_dict(_checkpoint.renamed(state_dict, original), *args, **kwargs)

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        """Runs when a parent loads. The dict is PyTorch's copy, and our children's come from it."""
        original: Any = self._slipstream_link.original
        _checkpoint.rename_in_place(state_dict, prefix, original)
        original._load_from_state_dict(state_dict, prefix, *args, **kwargs)
