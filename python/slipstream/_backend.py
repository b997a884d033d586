"""torch.compile's back ends, and the FX graphs that they are given."""

import contextlib
import functools
import operator
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import fx

from slipstream._function import AnyCallable

NATIVE = "native"
Backend: TypeAlias = str | Callable[..., AnyCallable]


def graph_maker(
    backend: Backend, mode: str | None, options: Mapping[str, object]
) -> Callable[[], "Graph"]:
    """What the extension calls for each new graph. It checks the three arguments."""
    if backend == "cudagraphs":  # each of its runs would overwrite the results of the one before
        backend = "aot_eager"
    if callable(backend):
        name, compiler = getattr(backend, "__name__", repr(backend)), backend
    else:
        name, compiler = backend, _look_up(backend)
    settings: dict[str, object] = {}
    if backend == "inductor":
        settings["config_patches"] = _inductor_settings(mode, options)
    else:  # as under torch.compile, it gets only those that were given
        if mode not in (None, "default"):
            settings["mode"] = mode
        if options:
            settings["options"] = dict(options)
    return functools.partial(Graph, name, functools.partial(compiler, **settings))


def _look_up(name: object) -> Callable[..., AnyCallable]:
    from torch._dynamo.backends import registry

    if not isinstance(name, str):
        raise TypeError(f"backend must be a name or a callable, not {name!r}")
    if name not in registry.list_backends(exclude_tags=()):
        choices = ", ".join(map(repr, [NATIVE, *registry.list_backends()]))
        raise ValueError(f"unknown backend {name!r}; the valid backends are: {choices}")
    compiler: Callable[..., AnyCallable] = registry.lookup_backend(name)
    return compiler


def _inductor_settings(mode: str | None, options: Mapping[str, object]) -> dict[str, object]:
    from torch import _inductor

    given = {name.replace("-", "_"): value for name, value in options.items()}
    if unknown := sorted(given.keys() - set(_inductor.list_options())):
        raise ValueError(
            f"unknown option {unknown[0]!r}; torch._inductor.list_options() gives the valid ones"
        )
    # A CUDA graph's next run overwrites its results, and all that it has saved for a backward pass.
    return _inductor.list_mode_options(mode or "default") | given | {"triton.cudagraphs": False}


class Graph:
    """Some operators of a trace. The extension adds them, and then has them compiled."""

    def __init__(self, name: str, compiler: Callable[..., AnyCallable]) -> None:
        self._name = name
        self._compiler = compiler
        self._graph = fx.Graph()
        self._constants: dict[str, torch.Tensor] = {}
        self._devices: set[torch.device] = set()  # those that its operators name
        self._text = ""

    def add_input(self) -> fx.Node:
        return self._graph.placeholder(f"input_{len(self._graph.nodes)}")

    def add_call(self, name: str, overload: str, values: Sequence[object]) -> fx.Node:
        packet = getattr(torch.ops.aten, name.partition("::")[2])
        op = getattr(packet, overload or "default")
        args, kwargs = [], {}
        for argument, value in zip(op._schema.arguments, values, strict=True):
            if not argument.kwarg_only:
                args.append(self._operand(value))
            elif not argument.has_default_value() or not _is_default(value, argument.default_value):
                kwargs[argument.name] = self._operand(value)
        return self._graph.call_function(op, tuple(args), kwargs)

    def add_item(self, sequence: fx.Node, index: int) -> fx.Node:
        return self._graph.call_function(operator.getitem, (sequence, index))

    def finish(self, outputs: Sequence[fx.Node]) -> None:
        self._graph.output(tuple(outputs))

    def compile(self, examples: list[torch.Tensor]) -> AnyCallable:
        module = fx.GraphModule(self._constants, self._graph)
        self._text = module.code.strip()  # now, since the back end may rewrite the graph
        # Compiling must not move a random stream, even if the back end runs or tunes the graph.
        with _kept_random_states(self._devices | {example.device for example in examples}):
            compiled = self._compiler(module, examples)
        if not callable(compiled):
            raise TypeError(f"it returned {compiled!r}, which is not callable")
        return compiled

    def blame(self, cause: Exception) -> RuntimeError:
        error = RuntimeError(
            f"the call ran, but the backend {self._name!r} failed with "
            f"{type(cause).__name__}: {cause}\n\non this graph:\n\n{self._text or self._graph}"
        )
        error.__cause__ = cause
        return error

    def _operand(self, value: object) -> Any:
        if isinstance(value, list):
            return [self._operand(item) for item in value]
        if isinstance(value, torch.device):
            self._devices.add(value)
        if not isinstance(value, torch.Tensor):
            return value
        name = f"constant_{len(self._constants)}"
        self._constants[name] = value
        return self._graph.get_attr(name)


@contextlib.contextmanager
def _kept_random_states(devices: Iterable[torch.device]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        for device in devices:
            module = getattr(torch, device.type, None)
            if module is not None and hasattr(module, "get_rng_state"):
                stack.callback(module.set_rng_state, module.get_rng_state(device), device)
        yield


def _is_default(value: object, default: object) -> bool:
    return type(value) is type(default) and value == default
