"""Differences that are no faults, because eager's own result is arbitrary.

`test_fuzz.py` shows for each that eager gives two answers to one question.
"""

import re

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from fuzz.inputs import NAN
from fuzz.outcomes import distance
from fuzz.rounding import last_in_eager

OVERFLOWING = r"(-?inf|nan|-?[\d.]+e\+3[678])"  # or so large that a partial sum may overflow
NAN_BITS = r"(2143289344|-4194304|-1)"  # those that arithmetic and reductions give, as int32

# Patterns for the finding, and for the text of the shrunk program.
PATTERNS = {
    "infinity or NaN from a sum": (
        rf"^non-finite.*: {OVERFLOWING} but eager {OVERFLOWING},",
        r"_norm|attend|mean|sum|var|std|avg_|mm|linear|conv| @ ",
    ),
    "NaN from a position that a causal mask hides": (
        r"^non-finite.* but eager nan,",
        r"(?s)attend\([^\n]*'causal'.*'wild'",
    ),
    "gelu of infinity": (r"^non-finite.*: inf but eager nan,", r"(?s)gelu\(.*'wild'"),
    "the bits of a NaN": (
        rf"^values.*: {NAN_BITS} but eager {NAN_BITS},",
        r"(?s)view\(torch\.int32\).*'wild'",
    ),
    "attention to scores that are not finite": (
        r"^non-finite.*: nan but eager -?\d",
        r"(?s)attend\(.*'wild'",
    ),
}


def excuse_for(finding, text):
    for name, (in_finding, in_text) in PATTERNS.items():
        if re.search(in_finding, finding) and re.search(in_text, text):
            return name
    return None


def converted(tree, dtype):
    convert = lambda each: each.to(dtype) if each.is_floating_point() else each
    return tree_map_only(torch.Tensor, convert, tree)


class Otherwise(TorchDispatchMode):
    """Asks eager in another way for each norm, variance or sum that may overflow on its way."""

    def __init__(self, ask):
        super().__init__()
        self.ask = ask

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        squares = re.search(r"_norm\.|^(var|std)", op.__name__)
        x = args[0] if squares or re.match(r"sum|mean", op.__name__) else None
        if x is not None and x.is_floating_point():
            if (x.isfinite() & (x.abs() > (1e18 if squares else 1e38))).any():
                return self.ask(op, args, kwargs)
        return op(*args, **kwargs)


def in_float64(op, args, kwargs):
    return converted(op(*converted(args, torch.float64), **kwargs), args[0].dtype)


def contiguous(op, args, kwargs):
    return op(args[0].contiguous(), *args[1:], **kwargs)


def by_sign(op, args, kwargs):
    if not re.match(r"sum|mean", op.__name__):
        return op(*args, **kwargs)
    halves = args[0].clamp(max=0), args[0].clamp(min=0)
    return torch.add(*(op(half, *args[1:], **kwargs) for half in halves))


def as_nan(op, args, kwargs):
    """Eager gives NaN for such a norm at some lengths, and a number at others."""
    results = op(*args, **kwargs)
    if "_norm." in op.__name__ and isinstance(results, tuple):
        exact = in_float64(op, args, kwargs)[0]
        results[0].data.masked_fill_(distance(results[0], exact) > 1e-3 * (1 + exact.abs()), NAN)
    return results


def decided_by_overflow(program, want, difference):
    """The elements of eager's last outcome that an overflow decides."""
    decided = torch.zeros_like(difference.excess, dtype=torch.bool)
    for ask in (in_float64, contiguous, by_sign, as_nan):
        other = last_in_eager(program, Otherwise(ask)).values.get(difference.name)
        if not torch.is_tensor(other) or other.shape != difference.excess.shape:
            continue
        allowed = 1e-3 * other.detach().abs().nan_to_num(0, 0) if other.is_floating_point() else 0
        decided |= distance(other, want.values[difference.name]) > allowed
    return decided


class TwoPasses(TorchDispatchMode):
    """Computes a variance from its definition in float64, where eager takes one pass."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if op.__name__ == "native_group_norm.default":
            return in_float64(op, args, kwargs)
        result = op(*args, **kwargs)
        if op.__name__ not in ("var.correction", "std.correction") or not result.numel():
            return result
        x, dims = args[0].double(), args[1] if len(args) > 1 else None
        squares = (x - x.mean(dims, keepdim=True)).square().sum(dims).reshape(result.shape)
        correction = kwargs.get("correction")
        variance = squares / (
            x.numel() // result.numel() - (1 if correction is None else correction)
        )
        return result.copy_(variance.sqrt() if op.__name__.startswith("std") else variance)


def within_drift(program, want, difference):
    """The elements whose difference eager's own error in a variance accounts for."""
    exact = last_in_eager(program, TwoPasses()).values.get(difference.name)
    if not torch.is_tensor(exact) or exact.shape != difference.excess.shape:
        return torch.zeros_like(difference.excess, dtype=torch.bool)
    return difference.excess <= 2 * distance(exact, want.values[difference.name])


# Each gives the elements that it excuses.
BY_ELEMENT = {
    "a variance or a sum that overflows": decided_by_overflow,
    "the drift of a variance": within_drift,
}
