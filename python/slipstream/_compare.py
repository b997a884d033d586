"""`compare`: whether compiling a model helps."""

import copy
import math
import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils import _pytree as pytree

from slipstream._api import compile
from slipstream._explain import explain, name_of
from slipstream._function import AnyCallable
from slipstream._module import link_of
from slipstream._snapshot import Snapshot

_WARM_CALLS = 3
_ROUNDS = 7
_ROUND_SECONDS = 0.02
_TOLERANCE = 1e-3  # relative to each element, plus the same share of the tensor's largest


@dataclass(frozen=True, kw_only=True)
class Timing:
    """How one way to run the model did."""

    agrees: bool
    """Whether its result, once warm, was eager's to rounding."""
    warmup_seconds: float
    """Compiling, and the first three calls, or the first pass through the traffic."""
    call_seconds: float


@dataclass(frozen=True, kw_only=True, repr=False)
class Comparison:
    """`print` it for one line, or read its fields."""

    name: str
    eager: Timing
    slipstream: Timing
    torch_compile: Timing | None
    fallback: str
    """Why calls did not replay. Empty if they did."""

    def __repr__(self) -> str:
        parts = [f"{self.name}: eager {_duration(self.eager.call_seconds)} a call"]
        for title, timing in ("Slipstream", self.slipstream), ("torch.compile", self.torch_compile):
            if timing is None:
                continue
            parts.append(
                f"{title} {self.eager.call_seconds / timing.call_seconds:.2f}x after "
                f"{_duration(timing.warmup_seconds)} of warm-up, results "
                f"{'agree' if timing.agrees else 'DIFFER'}"
            )
        return "; ".join(parts + ([f"not captured: {self.fallback}"] if self.fallback else []))


def compare(
    model: AnyCallable,
    *example_inputs: Any,
    torch_compile: bool = False,
    traffic: Iterable[object] | None = None,
    **example_keywords: Any,
) -> Comparison:
    """Runs a model in eager and compiled, in the present grad mode, and compares the two.

    A module runs as a copy. Whatever the calls write to tensors is undone, and the random stream is
    put back. Any other effect of a function happens on each of the many calls.

    Args:
        model: A function, method or module.
        example_inputs: Its arguments.
        torch_compile: Measure `torch.compile` too, which may take a minute.
        traffic: Calls that differ. Each is a tuple of further arguments, a mapping of further
            keywords, or else one argument.
        example_keywords: Its keyword arguments.

    Raises:
        TypeError: `model` is not callable.
        ValueError: `traffic` is empty.
    """
    if not callable(model):
        raise TypeError(f"expected a function, method or module, not {type(model).__name__!r}")
    if link := link_of(model):
        model = link.original
    calls = [
        _Call(example_inputs, example_keywords | dict(each))
        if isinstance(each, Mapping)
        else _Call(example_inputs + (each if type(each) is tuple else (each,)), example_keywords)
        for each in ([()] if traffic is None else traffic)
    ]
    if not calls:
        raise ValueError("traffic must have at least one call")
    compilers: list[Callable[[AnyCallable], AnyCallable]] = [lambda target: target, compile]
    if torch_compile:
        compilers.append(torch.compile)

    snapshot = Snapshot()
    with snapshot.undoing(), snapshot:
        _serve(_copy_of(model), copy.deepcopy(calls, _sharing_tensors(calls)))
    runs = []
    for compiler in compilers:
        with snapshot.undoing():
            runs.append(_Run(compiler, _copy_of(model), calls))
    for _ in range(_ROUNDS):
        for run in runs:
            with snapshot.undoing():
                run.time_round()

    eager, ours, *others = (run.timing(runs[0].result) for run in runs)
    report = explain(runs[1].call)
    is_captured = report.stats.replays > report.stats.fallbacks or not report.fallbacks
    return Comparison(
        name=name_of(model),
        eager=eager,
        slipstream=ours,
        torch_compile=others[0] if others else None,
        fallback="" if is_captured else max(report.fallbacks, key=lambda each: each.calls).message,
    )


class _Call(NamedTuple):
    args: tuple[Any, ...]
    keywords: dict[str, Any]


def _serve(model: AnyCallable, calls: list[_Call]) -> None:
    for args, keywords in calls:
        model(*args, **keywords)


class _Run:
    def __init__(
        self,
        compiler: Callable[[AnyCallable], AnyCallable],
        model: AnyCallable,
        inputs: list[_Call],
    ) -> None:
        self._inputs = copy.deepcopy(inputs, _sharing_tensors(inputs))
        start = time.perf_counter()
        self.call = compiler(model)
        for _ in range(math.ceil(_WARM_CALLS / len(inputs))):
            _serve(self.call, self._inputs)
        self._warmup = time.perf_counter() - start
        self.result = [
            leaf.detach().clone() if isinstance(leaf, torch.Tensor) else leaf
            for args, keywords in self._inputs
            for leaf in pytree.tree_leaves(self.call(*args, **keywords))
        ]
        self._seconds: list[float] = []

    def time_round(self) -> None:
        calls = max(1, round(_ROUND_SECONDS / self._seconds[-1])) if self._seconds else 1
        start = time.perf_counter()
        for _ in range(calls):
            _serve(self.call, self._inputs)
        if torch.accelerator.is_available():
            torch.accelerator.synchronize()
        self._seconds.append((time.perf_counter() - start) / calls)

    def timing(self, expected: list[object]) -> Timing:
        agrees = len(self.result) == len(expected) and all(map(_agree, self.result, expected))
        seconds = statistics.median(self._seconds) / len(self._inputs)
        return Timing(agrees=agrees, warmup_seconds=self._warmup, call_seconds=seconds)


def _sharing_tensors(tree: object) -> dict[int, Any]:
    """A memo for `deepcopy`, with which a copy has its own containers and the same tensors."""
    return {id(leaf): leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)}


def _copy_of(model: AnyCallable) -> AnyCallable:
    owner = model.__self__ if isinstance(model, MethodType) else model
    if not isinstance(owner, nn.Module):
        return model
    # A lazy parameter changes when it is first used, so the copy needs its own.
    memo = _sharing_tensors([vars(module) for module in owner.modules()])
    shared = {key: tensor for key, tensor in memo.items() if not nn.parameter.is_lazy(tensor)}
    return copy.deepcopy(model, shared)


def _agree(got: object, want: object) -> bool:
    if isinstance(want, float) and isinstance(got, float):
        got, want = torch.tensor(got), torch.tensor(want)
    if not isinstance(want, torch.Tensor) or not isinstance(got, torch.Tensor):
        return type(got) is type(want) and (not isinstance(want, int | str) or got == want)
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        return False
    if not (want.is_floating_point() or want.is_complex()) or not want.numel():
        return torch.equal(got, want)
    tolerance = max(_TOLERANCE, 4 * torch.finfo(want.dtype).eps)
    largest = float(want.abs().nan_to_num(0, 0, 0).max())
    return torch.allclose(got, want, tolerance, tolerance * largest, equal_nan=True)


def _duration(seconds: float) -> str:
    scale, unit = (1e6, "µs") if seconds < 1e-3 else (1e3, "ms") if seconds < 1 else (1, "s")
    return f"{float(f'{seconds * scale:.3g}'):g} {unit}"
