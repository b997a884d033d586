"""Differences that are no faults, because eager's own result is arbitrary.

`test_fuzz.py` shows for each that eager gives two answers to one question. A lack of memory needs
no such test, as it depends on the machine.
"""

import re
from functools import partial

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from fuzz.inputs import NAN
from fuzz.outcomes import differences, distance
from fuzz.rounding import has_floats, last_in_eager

OVERFLOWING = r"(-?inf|nan|-?[\d.]+e\+3[678])"  # or so large that a partial sum may overflow
# Those that arithmetic and reductions give, as int32 and as int64.
NAN_BITS = r"(2143289344|-4194304|9221120237041090560|-2251799813685248|-1)"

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
    "no memory for a result that nothing reads": (
        r"^exception.*None but eager.*can't allocate",
        "",
    ),
    "the offset of a tangent": (r"^offsets", r"func\.(jvp|jacfwd|hessian)"),
    "the second derivative of attention": (
        r"^exception.*None but eager RuntimeError: derivative for aten::_scaled_dot_product_flash",
        "",
    ),
    "gelu of infinity": (r"^non-finite.*: inf but eager nan,", r"(?s)gelu\(.*'wild'"),
    "the bits of a NaN": (
        rf"^values.*: {NAN_BITS} but eager {NAN_BITS},",
        r"(?s)view\(torch\.int(32|64)\)",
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
    """Asks eager in another way for each norm, variance, sum or product that may overflow."""

    def __init__(self, ask):
        super().__init__()
        self.ask = ask

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        multiplies = re.search(r"_norm\.|^(var|std)|mm\.", op.__name__)
        if "_mean." in op.__name__ and args[0].isinf().any():
            return self.ask(op, args, kwargs)
        if multiplies or re.match(r"sum|mean", op.__name__):
            limit = 1e18 if multiplies else 1e38
            for x in filter(has_floats, args if "mm." in op.__name__ else args[:1]):
                if (x.isfinite() & (x.abs() > limit)).any():
                    return self.ask(op, args, kwargs)
        return op(*args, **kwargs)


def in_float64(op, args, kwargs):
    return converted(op(*converted(args, torch.float64), **kwargs), args[0].dtype)


def contiguous(op, args, kwargs):
    return op(args[0].contiguous(), *args[1:], **kwargs)


def by_sign(op, args, kwargs):
    if "_mean." in op.__name__:  # a running mean turns an infinity into NaN, unless that comes last
        spread, mean = op(*args, **kwargs)
        return spread, mean.copy_(
            args[0].mean(*args[1:2], keepdim=True).reshape(mean.shape)
        ) if args[1:] else mean.copy_(args[0].mean())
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


ASKS = (in_float64, contiguous, by_sign, as_nan)


def overflow_decides_path(program, want, difference):
    """Whether an overflow decides a fact of eager's last outcome, such as a result's size."""
    others = (last_in_eager(program, Otherwise(ask)) for ask in ASKS)
    found = (each[:2] for other in others for each in differences(other, want))
    return difference[:2] in found


def decided_by_overflow(program, want, difference):
    """The elements of eager's last outcome that an overflow decides."""
    decided = torch.zeros_like(difference.excess, dtype=torch.bool)
    for ask in ASKS:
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


class DenseSums(TorchDispatchMode):
    """Gives a sum contiguous terms. Eager adds short, separate rows one by one, and drifts."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        is_total = op.__name__ in ("sum.default", "mean.default")
        return contiguous(op, args, kwargs or {}) if is_total else op(*args, **(kwargs or {}))


class DenseGradients(TorchDispatchMode):
    """Gives a batch norm's backward a contiguous gradient, which eager is sure to read rightly."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        is_norm = op.__name__ == "native_batch_norm_backward.default"
        return contiguous(op, args, kwargs or {}) if is_norm else op(*args, **(kwargs or {}))


def within_error(mode, program, want, difference):
    """The elements whose difference is no more than the error of eager's that `mode` takes away."""
    exact = last_in_eager(program, mode()).values.get(difference.name)
    if not torch.is_tensor(exact) or exact.shape != difference.excess.shape:
        return torch.zeros_like(difference.excess, dtype=torch.bool)
    return difference.excess <= 2 * distance(exact, want.values[difference.name])


# Each gives the elements that it excuses.
BY_ELEMENT = {
    "a variance or a sum that overflows": decided_by_overflow,
    "the drift of a variance": partial(within_error, TwoPasses),
    "the drift of a strided sum": partial(within_error, DenseSums),
    "the strides of a batch norm's gradient": partial(within_error, DenseGradients),
}
