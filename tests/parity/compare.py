"""Finds the first difference between two frozen observations."""

import math

import torch

from parity.kit import Group, Raised, Values


def brief(value):
    if isinstance(value, Raised):
        text = f"{value.kind}({value.message!r})"
    elif isinstance(value, Values):
        data = ", ".join(f"{v:.7g}" if isinstance(v, float) else str(v) for v in value.data[:8])
        text = f"{value.dtype}{list(value.shape)} [{data}]"
    elif isinstance(value, Group):
        text = f"{value.kind}({', '.join(map(brief, value.items[:8]))})"
    else:
        text = repr(value)
    return text if len(text) <= 150 else text[:147] + "..."


def same_scalar(want, got):
    if isinstance(want, float):
        if math.isnan(want) or math.isnan(got):
            return math.isnan(want) and math.isnan(got)
        if want == got == 0:
            return math.copysign(1, want) == math.copysign(1, got)
        return math.isclose(want, got, rel_tol=1e-5, abs_tol=1e-6)
    return want == got


def difference(want, got, where):
    """The first difference as (tag, text), or None."""
    tag = "loud" if isinstance(got, Raised) else "silent"
    mismatch = tag, f"{where}: eager {brief(want)}, compiled {brief(got)}"
    if type(want) is not type(got):
        return mismatch
    if isinstance(want, Group):
        if want.kind != got.kind:
            return mismatch
        for index, (a, b) in enumerate(zip(want.items, got.items)):
            if found := difference(a, b, f"{where}[{index}]"):
                return found
        if len(want.items) != len(got.items):
            return tag, f"{where}: eager has {len(want.items)} items, compiled {len(got.items)}"
        return None
    if isinstance(want, Values):
        for field in ("kind", "dtype", "shape", "requires_grad"):
            a, b = getattr(want, field), getattr(got, field)
            if a != b:
                return tag, f"{where}.{field}: eager {a}, compiled {b}"
        dtype = getattr(torch, want.dtype)
        try:
            torch.testing.assert_close(
                torch.tensor(got.data, dtype=dtype),
                torch.tensor(want.data, dtype=dtype),
                equal_nan=True,
            )
        except AssertionError:
            return mismatch
        return None
    return None if same_scalar(want, got) else mismatch
