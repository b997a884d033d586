"""Tells whether a difference is one that eager's own rounding could make."""

import collections
import contextlib
import re

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fuzz.outcomes import differences, distance

TRIALS = 6
# Operators that round more than once, and those among them whose terms may cancel.
ROUNDS = re.compile(
    r"exp|log|erf|sin|cos|tan|sigmoid|sqrt|pow|elu|silu|mish|soft|hards|glu|lerp|addc|sum|mean|var|"
    r"std|norm|mm|mv|dot|conv|avg_|upsample_\w*linear|attention|loss|entropy|rnn|reciprocal"
)
CANCELS = re.compile(
    r"sum|mean|norm|mm|mv|dot|conv|avg_|upsample|attention|soft|gelu|add|lerp|entropy|backward"
)


def has_floats(value):
    return torch.is_tensor(value) and value.is_floating_point() and value.numel() > 0


def magnitudes(tensor):
    return tensor.abs().nan_to_num(0, 0)


class Noise(TorchDispatchMode):
    """Moves the results of inexact operators by a few ulps.

    Without a seed it moves them to round numbers, where a kernel that is more exact may land.
    """

    def __init__(self, seed=None):
        super().__init__()
        self.source = None if seed is None else torch.Generator().manual_seed(seed)

    def shift(self, x, step):
        if self.source is not None:
            return step * torch.randn(x.shape, generator=self.source, dtype=torch.float64)
        grid = (2 * step).log2().ceil().exp2()
        return ((x / grid).round() * grid - x).nan_to_num(0, 0, 0)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        result = op(*args, **kwargs)
        name = op.__name__
        if op.is_view or "normal" in name or not (ROUNDS.search(name) or "alpha" in kwargs):
            return result
        terms = filter(has_floats, args) if CANCELS.search(name) else []
        largest = max((magnitudes(each).max().item() for each in terms), default=0)
        if name.startswith("sum") and has_floats(args[0]) and has_floats(result):
            # Its partial sums are larger than its terms.
            largest = max(
                largest, magnitudes(args[0]).double().norm().item() / result.numel() ** 0.5
            )
        for each in result if isinstance(result, tuple | list) else [result]:
            if has_floats(each) and 0 not in each.stride():
                info = torch.finfo(each.dtype)
                size = (magnitudes(each) + largest / 4).double() + info.tiny
                each.data.add_(self.shift(each, 2 * info.eps * size).to(each.dtype))
        return result


def last_in_eager(program, mode=contextlib.nullcontext()):
    return collections.deque(program.run(lambda function: function, mode), 1)[0]


def is_rounding(program, want, difference):
    """Whether noise moves eager's last outcome, `want`, as far, or changes its path."""
    for seed in [*range(TRIALS), None]:
        shaken = last_in_eager(program, Noise(seed))
        moved = differences(shaken, want)
        if any(each.excess is None and each.category != "versions" for each in moved):
            return True
        if difference.excess is not None and torch.is_tensor(want.values[difference.name]):
            reach = distance(shaken.values[difference.name], want.values[difference.name]).max()
            if difference.excess.max() <= 10 * reach:
                return True
    return False
