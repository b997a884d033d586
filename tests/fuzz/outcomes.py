"""What one call leaves behind, and how two such outcomes differ."""

import re
from typing import NamedTuple

import torch

from fuzz.inputs import INF


class Outcome(NamedTuple):
    facts: dict  # these must be equal
    values: dict  # tensors, which must be close


class Difference(NamedTuple):
    category: str
    name: str
    detail: str
    excess: torch.Tensor | None = None  # for values: each element's distance, if that is too large


def summary_of(error):
    """Without the version and the node of a changed tensor, which a replay may have made."""
    if re.search("modified by an inplace operation|is a view and its base", str(error)):
        return "RuntimeError: a saved tensor was changed"
    return f"{type(error).__name__}: {str(error)[:200]}"


def relations(named):
    tensors = [each for each in named.values() if torch.is_tensor(each)]
    memory = [each.untyped_storage()._cdata for each in tensors]
    ids = [id(each) for each in tensors]
    return {
        "aliasing": [memory.index(each) for each in memory],
        "identity": [ids.index(each) for each in ids],
        "offsets": [each.storage_offset() for each in tensors if each.numel()],
        "random stream": hash(bytes(torch.get_rng_state()[:64].tolist())),
    }


def distance(got, want):
    """For each element, by how much they differ. Infinite if only one is finite."""
    got, want = (each.detach().resolve_conj() for each in (got, want))
    if not (want.is_floating_point() or want.is_complex()):
        return (got != want).double()
    wide = torch.complex128 if want.is_complex() else torch.float64
    gap = (got.to(wide) - want.to(wide)).abs().nan_to_num(INF, INF)
    return gap.masked_fill((got == want) | (got.isnan() & want.isnan()), 0)


def difference_in_values(name, got, want):
    if torch.equal(got, want):
        return None
    gap = distance(got, want)
    if want.is_floating_point() or want.is_complex():
        size = want.detach().abs().double().nan_to_num(0, 0)
        share = min(100 * torch.finfo(want.dtype).eps, 0.02)
        gap = gap.masked_fill(gap <= share * (size + size.flatten().median()) + 1e-37, 0)
    if not gap.any():
        return None
    at = gap.flatten().argmax()
    pair = f"{got.flatten()[at].item()} but eager {want.flatten()[at].item()}"
    category = "non-finite" if gap.flatten()[at] == INF else "values"
    return Difference(category, name, f"{pair}, at {at} of {tuple(want.shape)}", gap)


def differences(got, want):
    for name, fact in want.facts.items():
        if got.facts[name] != fact:
            yield Difference(name, name, f"{got.facts[name]} but eager {fact}")
    if got.values.keys() != want.values.keys():
        yield Difference("structure", "", f"{list(got.values)} but eager {list(want.values)}")
        return
    for name, b in want.values.items():
        a = got.values[name]
        if not (torch.is_tensor(a) and torch.is_tensor(b)):
            if torch.is_tensor(a) or torch.is_tensor(b) or a != b:
                yield Difference("structure", name, f"{a} but eager {b}")
            continue
        for what in ("dtype", "shape", "requires_grad"):
            if getattr(a, what) != getattr(b, what):
                yield Difference(what, name, f"{getattr(a, what)} but eager {getattr(b, what)}")
                return
        dims = [at for at, size in enumerate(b.shape) if size != 1 or not name.endswith(".grad")]
        if any(a.stride(at) != b.stride(at) for at in dims):
            detail = f"{a.stride()} but eager {b.stride()}, for {tuple(b.shape)}"
            yield Difference("strides", name, detail)
        if found := difference_in_values(name, a, b):
            yield found
