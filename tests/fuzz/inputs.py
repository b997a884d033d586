"""The tensors that a program is called with."""

import ctypes
import dataclasses
import math
import mmap

import torch

INF, NAN = math.inf, math.nan
LARGEST = 100_000  # elements in a tensor
WILD_FLOATS = [0.0, INF, -INF, NAN, 1e-40, 1e-20, 1e20, -3e38, 88.5, -104.0, 1e5, 2.0**24, 1e10]
WILD_INTS = [2**24 + 1, 2**31 - 1, -(2**31), 2**53 + 1, 2**63 - 1, -(2**63), 255, 2**40]
LIBC = ctypes.CDLL(None)

fencing = False


@dataclasses.dataclass
class Input:
    name: str
    dims: str  # letters of `Call.sizes`, or 1
    dtype: str
    values: str  # "real", "halves" or "wild"
    layout: str
    grad: bool = False


@dataclasses.dataclass
class Call:
    sizes: dict
    n: object
    k: object
    seed: int
    layout: str = ""  # in place of the first input's
    alias: str = ""  # how the second input lies in the first


def fenced(x):
    """While `fencing` is on, a copy that begins or ends at a page which cannot be touched."""
    if not fencing or not x.numel():
        return x
    inside = -(-x.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = mmap.mmap(-1, inside + 2 * mmap.PAGESIZE)
    start = mmap.PAGESIZE + (inside - x.nbytes if (x.numel() + x.dim()) % 3 else 0)
    moved = torch.frombuffer(memory, dtype=x.dtype, count=x.numel(), offset=start)
    for page in (0, mmap.PAGESIZE + inside):
        LIBC.mprotect(ctypes.c_void_p(moved.data_ptr() - start + page), mmap.PAGESIZE, 0)
    return moved.view(x.shape).copy_(x).data


def draw(shape, spec, source):
    dtype = getattr(torch, spec.dtype)
    if dtype == torch.bool:
        return fenced(torch.rand(shape, generator=source) < 0.5)
    if dtype.is_floating_point or dtype.is_complex:
        x, wild = torch.randn(shape, generator=source), WILD_FLOATS
        if spec.values != "real":
            x = (x * 4).round() / 2 + 0.0
    else:
        x, wild = torch.randint(-3, 5, shape, generator=source), WILD_INTS
    if spec.values == "wild":
        picks = torch.tensor(wild, dtype=x.dtype)[torch.randint(len(wild), shape, generator=source)]
        x = torch.where(torch.rand(shape, generator=source) < 0.15, picks, x)
    return fenced(x.to(dtype))


def make_input(spec, call, layout, source):
    """The tensor, and one that shows all its memory."""
    shape = [call.sizes.get(letter, 1) for letter in spec.dims]
    if math.prod(shape) > 10 * LARGEST:
        shape = [min(size, 150) for size in shape]
    if not shape or layout == "dense":
        base = view = draw(shape, spec, source)
    elif layout == "reversed":
        base = draw(shape[::-1], spec, source)
        view = base.permute(*reversed(range(len(shape))))
    elif layout == "channels_last" and len(shape) > 2:
        base = draw([shape[0], *shape[2:], shape[1]], spec, source)
        view = base.movedim(-1, 1)
    elif layout == "expanded":
        base = draw([1, *shape[1:]], spec, source)
        view = base.expand(shape)
    elif layout == "stepped":
        base = draw([*shape[:-1], 2 * shape[-1] + 1], spec, source)
        view = base[..., 1::2]
    else:
        base = draw([*shape[:-1], shape[-1] + 3], spec, source)
        start = call.seed % 3
        view = base[..., start : start + shape[-1]]
    if spec.grad:
        view = view.detach().requires_grad_()
    return view, base.detach()


def make_inputs(specs, call):
    """The tensors, and those that show all their memory."""
    source = torch.Generator().manual_seed(call.seed)
    made = [
        make_input(spec, call, (call.layout if at == 0 else "") or spec.layout, source)
        for at, spec in enumerate(specs)
    ]
    tensors = [view for view, _ in made]
    if call.alias and len(tensors) > 1 and specs[0].dims == specs[1].dims:
        first, base = made[0]
        if call.alias == "shifted" and first.numel() and base.numel() > first.numel() + 1:
            start = first.storage_offset()
            tensors[1] = base.as_strided(first.shape, first.stride(), start - 1 if start else 1)
        else:
            tensors[1] = first if call.alias == "same" else first.detach()
    return tensors, [base for _, base in made]
