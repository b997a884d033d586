"""`compile`, `disable` and `reset`, and the form in which their results are pickled."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar, cast, overload

from torch import nn
from torch.optim import Optimizer

from slipstream import _core
from slipstream._backend import NATIVE, Backend, graph_maker
from slipstream._function import AnyCallable, Reduced, Treatment, Uncompiled, binds, wrap_function
from slipstream._module import link_of, wrap_module
from slipstream._optimizer import wrap_optimizer
from slipstream._stats import living

_Target = TypeVar("_Target", bound=AnyCallable)
_Compilable = TypeVar("_Compilable", bound=AnyCallable | Optimizer)

_MODES = ("default", "lite", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")
_OPTIONS = ("freezing",)
_PICKLE_VERSION = 1

os.register_at_fork(after_in_child=_core.after_fork)


@overload
def compile(
    model: _Compilable,
    *,
    fullgraph: bool = False,
    dynamic: bool | None = None,
    backend: Backend = "native",
    mode: str | None = None,
    options: Mapping[str, object] | None = None,
    disable: bool = False,
) -> _Compilable: ...


@overload
def compile(
    model: None = None,
    *,
    fullgraph: bool = False,
    dynamic: bool | None = None,
    backend: Backend = "native",
    mode: str | None = None,
    options: Mapping[str, object] | None = None,
    disable: bool = False,
) -> Callable[[_Target], _Target]: ...


def compile(
    model: AnyCallable | Optimizer | None = None,
    *,
    fullgraph: bool = False,
    dynamic: bool | None = None,
    backend: Backend = "native",
    mode: str | None = None,
    options: Mapping[str, object] | None = None,
    disable: bool = False,
) -> AnyCallable | Optimizer:
    """Compiles a function, method, module or optimiser. Use it as a call or as a decorator.

    The first call runs in CPython and is recorded. Later calls replay natively for as long as
    nothing that it read has changed.

    Args:
        model: What to compile. It is left as it is, unless it is an optimiser.
        fullgraph: Raise `NotCaptured` after a call that could not be captured as one trace.
        dynamic: When a trace takes sizes and Python numbers as inputs: once they have been seen to
            change (None), from the first call (True), or never (False).
        backend: What runs the trace's operators: "native", any name that `torch.compile` takes,
            or a callable `(GraphModule, example_inputs) -> callable`.
        mode: Any of `torch.compile`'s mode names. Under "native" they all do the same.
        options: Settings for the backend. "native" has `freezing`.
        disable: Record and replay nothing, as under `SLIPSTREAM_DISABLE=1`.

    Returns:
        A callable that stands in for `model`. A module's stand-in shares all its state.
        An optimiser is returned itself, with `step` and `zero_grad` compiled.

    Raises:
        TypeError: `model` is not callable, or another argument has the wrong type.
        ValueError: The backend, the mode or an option is unknown.
    """
    if mode is not None and backend in (NATIVE, "inductor"):
        _check_choice("mode", mode, _MODES)
    if not isinstance(dynamic, bool | None):
        raise TypeError(f"dynamic must be None, True or False, not {dynamic!r}")
    if not isinstance(options, Mapping | None):
        raise TypeError(f"options must be a dict or None, not {options!r}")
    settings = dict(options or {})
    for option, value in settings.items() if backend == NATIVE else ():
        _check_choice("option", option, _OPTIONS)
        if not isinstance(value, bool):
            raise TypeError(f"the option {option!r} must be True or False, not {value!r}")
    treatment = _Compile(
        bool(fullgraph),
        bool(disable),
        dynamic,
        (backend, mode, settings),
        None if backend == NATIVE else graph_maker(backend, mode, settings),
    )

    def decorate(model: AnyCallable) -> AnyCallable:
        compiled = _wrap(model, treatment)
        inner = compiled.__func__ if isinstance(compiled, staticmethod | classmethod) else compiled
        if not treatment.is_off():
            living[id(inner)] = inner
        return cast(AnyCallable, compiled)

    if isinstance(model, Optimizer):
        living[id(model)] = model
        return wrap_optimizer(model, treatment)
    return decorate if model is None else decorate(model)


def disable(fn: _Target) -> _Target:
    """Makes a function, method or module run in CPython, even when compiled code calls it."""
    return cast(_Target, _wrap(fn, _Disable()))


def reset() -> None:
    """Drops every trace and zeroes every count. Compiled callables record again when called."""
    _core.reset()


def _rebuild(
    target: AnyCallable,
    fullgraph: bool,
    version: int = 1,
    disable: bool = False,
    dynamic: bool | None = None,
    backend: Backend = NATIVE,
    mode: str | None = None,
    options: Mapping[str, object] | None = None,
    *_: object,
) -> AnyCallable:
    """Unpickles what `compile` returned. Stored files call this, so its arguments only grow."""
    if version > _PICKLE_VERSION:
        raise ValueError(
            f"this pickle has format {version}, and this Slipstream reads formats up to "
            f"{_PICKLE_VERSION}; upgrade Slipstream to load it"
        )
    return compile(
        target,
        fullgraph=fullgraph,
        dynamic=dynamic,
        backend=backend,
        mode=mode,
        options=options,
        disable=disable,
    )


# Pickles refer to these two by module and name, and must outlive this file's name.
_rebuild.__module__ = disable.__module__ = "slipstream"


@dataclass(frozen=True)
class _Compile:
    fullgraph: bool
    disable: bool
    dynamic: bool | None
    tuning: tuple[Backend, str | None, dict[str, object]]  # the backend, its mode and its options
    new_graph: Callable[[], object] | None
    only_forwards: bool = False

    def is_off(self) -> bool:
        return self.disable or os.environ.get("SLIPSTREAM_DISABLE", "") not in ("", "0")

    def for_methods(self) -> Treatment | None:
        return None if self.is_off() else replace(self, fullgraph=False, only_forwards=True)

    def entry(self, target: AnyCallable) -> AnyCallable:
        if self.is_off():
            return Uncompiled(target, self)
        return (_core.CompiledFunction if binds(target) else _core.Compiled)(
            target,
            self.reduce,
            fullgraph=self.fullgraph,
            dynamic=self.dynamic,
            backend=self.new_graph,
            only_forwards=self.only_forwards,
            freezing=self.new_graph is None and self.tuning[2].get("freezing") is True,
        )

    def reduce(self, target: AnyCallable) -> Reduced:
        return _rebuild, (
            target,
            self.fullgraph,
            _PICKLE_VERSION,
            self.disable,
            self.dynamic,
            *self.tuning,
        )


class _Disable:
    def for_methods(self) -> None:
        return None

    def entry(self, target: AnyCallable) -> AnyCallable:
        return (_core.DisabledFunction if binds(target) else _core.Disabled)(target)

    def reduce(self, target: AnyCallable) -> Reduced:
        return disable, (target,)


def _wrap(target: object, treatment: Treatment) -> Any:
    if (link := link_of(target)) and isinstance(link.treatment, _Compile):
        target = link.original  # so that `model = compile(model)` can be repeated
    if isinstance(target, nn.Module):
        return wrap_module(target, treatment)
    if isinstance(target, staticmethod | classmethod):
        return type(target)(_wrap(target.__func__, treatment))
    if callable(target):
        return wrap_function(target, treatment)
    raise TypeError(
        f"expected a function, method or module, but {type(target).__name__!r} is not callable"
    )


def _check_choice(what: str, value: object, valid: tuple[str, ...]) -> None:
    if value not in valid:
        choices = ", ".join(map(repr, valid)) or "none"
        raise ValueError(f"unknown {what} {value!r}; the valid {what}s are: {choices}")
