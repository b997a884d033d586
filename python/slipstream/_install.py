"""Serves `torch.compile` with Slipstream, for code that has no line to change."""

import functools
import inspect
from typing import Any

import torch
from torch import fx, nn

from slipstream._api import compile
from slipstream._backend import NATIVE
from slipstream._function import AnyCallable

_REPLACED = "_slipstream_replaces"


def install() -> None:
    """Makes `torch.compile` and `nn.Module.compile` use Slipstream. A second call does nothing."""
    if hasattr(torch.compile, _REPLACED):
        return
    original = torch.compile

    @functools.wraps(original)
    def served(*args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        model = given.pop("model", None)
        return functools.partial(served, **given) if model is None else _compile(model, given)

    setattr(served, _REPLACED, original)
    torch.compile = served


def uninstall() -> None:
    """Undoes `install`. What has been compiled meanwhile stays as it is."""
    torch.compile = getattr(torch.compile, _REPLACED, torch.compile)


def dynamo_backend(graph: fx.GraphModule, example_inputs: object, **settings: Any) -> AnyCallable:
    """What `torch.compile(model, backend="slipstream")` gives each of Dynamo's graphs to."""
    # Dynamo's own module writes its code only when it is first called.
    return compile(fx.GraphModule(graph, graph.graph).forward, **settings)


def _compile(model: AnyCallable, given: dict[str, Any]) -> AnyCallable:
    settings = {name: given[name] for name in ("fullgraph", "dynamic", "disable") if name in given}
    backend = given.get("backend") or "inductor"
    if backend == "slipstream" or (backend == "inductor" and _is_for_cpu(model)):
        # Inductor's other options mean nothing here.
        freezing = bool((given.get("options") or {}).get("freezing"))
        return compile(model, backend=NATIVE, options={"freezing": freezing}, **settings)
    return compile(
        model, backend=backend, mode=given.get("mode"), options=given.get("options"), **settings
    )


def _is_for_cpu(model: object) -> bool:
    """A function shows no device, so it is taken to use a GPU if the machine has one."""
    owner = getattr(model, "__self__", model)
    tensors = [*owner.parameters(), *owner.buffers()] if isinstance(owner, nn.Module) else []
    return all(each.is_cpu for each in tensors) if tensors else not torch.accelerator.is_available()
