"""Sizes as registers: one trace for many shapes."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import slipstream
from plans import steps
from support import assert_same, replaying

SHAPES = [(4, 6), (5, 8), (3, 6), (7, 10), (6, 6), (9, 4)]


def stores_slices(x):
    out = torch.zeros(x.size(0) + 1, x.size(1))
    out[1:] = x
    out[0, : x.size(1) // 2] = 3.0
    out[:, -1] = x.sum()
    out[:2] = x[0]
    out[0] = x[None, None, 1]
    return out


def broadcasts(x):
    a, b = torch.broadcast_tensors(x, x * 2)
    return a + b, a is x


def writes_to_a_reshape(x):
    x.reshape(-1).mul_(2)
    return x + 1


PROGRAMS = {
    "view": lambda x: x.view(x.size(0), -1, 2).transpose(1, 2).reshape(x.shape[0] * 2, -1),
    "size tuple": lambda x: x.view(x.shape[:-1] + (2, x.shape[-1] // 2)),
    "size list": lambda x: x.new_ones([*x.shape, 2]) * len(x),
    "keywords": lambda x: torch.full(size=(x.size(1),), fill_value=x.numel()).roll(
        shifts=x.size(0)
    ),
    "arange": lambda x: x + torch.arange(1, x.size(1) + 1) / x.size(0),
    "scale": lambda x: (x @ x.T) * x.size(-1) ** -0.5 - x.shape.numel(),
    "rounding": lambda x: x[: divmod(len(x), 2)[0], : round(x.size(1) / 3)] + divmod(len(x), 3)[1],
    "padding to a multiple": lambda x: F.pad(
        x, (0, ((x.size(1) + 7) & ~7) - x.size(1), len(x) >> 1, 0)
    ),
    "slices": lambda x: (x[: x.size(0) - 1, 1:], x[..., :: x.size(0) - 1], x[x.size(0) // 2, None]),
    "whole slice": lambda x: x[:, : x.size(1)] + x[0 : x.size(0)],
    "index": lambda x: x[torch.arange(x.size(0)), x.argmax(1)] + x[[0, 2], x.size(1) - 1].sum(),
    "stores": stores_slices,
    "pad": lambda x: F.pad(x, (0, x.size(0), 1, 0)),
    "pool": lambda x: F.avg_pool1d(x, x.size(1)),
    "interpolate": lambda x: F.interpolate(x[None], size=x.size(1) * 2),
    "mask": lambda x: x[x > 0].sum() + x.nonzero().size(0),
    "returns sizes": lambda x: (x.shape, x.size(0) * 2, torch.Size([1, x.size(1)]), f"{x.shape}"),
    "compares": lambda x: x * 2 if x.shape == (x + 1).shape and 1 not in x.shape else x,
    "contiguous": lambda x: x.contiguous() + x.t().contiguous().t(),
    "broadcasts": broadcasts,
    "writes": writes_to_a_reshape,
    "draws": lambda x: F.dropout(x, 0.5) + torch.rand(x.size(1)),
}


def check(compiled, function, shape, seed=0):
    results = []
    for target in (compiled, function):
        torch.manual_seed(seed)
        x = torch.randn(shape)
        results.append((target(x), x))
    assert_same(*results)


@pytest.mark.parametrize("name", PROGRAMS)
def test_one_trace_serves_every_shape(name):
    compiled = slipstream.compile(PROGRAMS[name], dynamic=True, fullgraph=True)
    check(compiled, PROGRAMS[name], SHAPES[0])
    with replaying(compiled):
        for seed in range(4):
            for shape in SHAPES:
                check(compiled, PROGRAMS[name], shape, seed)


@pytest.mark.parametrize(("dynamic", "recordings"), [(None, 2), (True, 1), (False, len(SHAPES))])
def test_dynamic_says_when_to_generalise(dynamic, recordings):
    compiled = slipstream.compile(PROGRAMS["view"], dynamic=dynamic)
    for shape in SHAPES:
        check(compiled, PROGRAMS["view"], shape)
    assert slipstream.stats(compiled).recordings == recordings


def writes_to_a_copy_or_a_view(x):
    x.t().reshape(-1).add_(1)
    return x.sum()


# What these do depends on a size in a way that no operator shows.
TRAPS = {
    "clamped slice": lambda x: x[:, :6] * 1,
    "loop": lambda x: sum(x[row] for row in range(x.size(0))),
    "rows": lambda x: [row.sum() for row in x],
    "squeeze": lambda x: x.squeeze().dim() + x,
    "split": lambda x: len(x.split(3)) + x,
    "strides": lambda x: x * x.stride(0),
    "contiguous": lambda x: x.t().contiguous().view(-1),
    "identity": lambda x: (y := x.t()).contiguous() is y,
    "key": lambda x: x + {1: 1.0, 4: 2.0}.get(x.size(0), 3.0),
    "view or copy": writes_to_a_copy_or_a_view,
    "broadcast": lambda x: torch.broadcast_tensors(x[:1], x)[0] + 0,
    "store": lambda x: torch.zeros(4, 6).__setitem__(slice(0, len(x)), x[:4, :1]),
}


@pytest.mark.parametrize("name", TRAPS)
@pytest.mark.parametrize("first", [(4, 6), (1, 6)])
def test_a_size_that_changes_the_program_is_checked(name, first):
    compiled = slipstream.compile(TRAPS[name], dynamic=True, fullgraph=True)
    for shape in [first, (1, 6), (4, 6), (2, 8), (4, 1)] * 3:
        check(compiled, TRAPS[name], shape)
    with replaying(compiled):
        check(compiled, TRAPS[name], first)


def test_a_bad_shape_raises_as_in_eager():
    def halves(x):
        return x.view(2, x.size(0) // 2)

    compiled = slipstream.compile(halves, dynamic=True)
    compiled(torch.ones(4))
    with pytest.raises(RuntimeError, match=r"shape '\[2, 2\]' is invalid for input of size 5"):
        compiled(torch.ones(5))


def test_gradients_with_changing_shapes():
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Flatten(0))
    compiled = slipstream.compile(model, dynamic=True)
    for rows in [2, 3, 5, 3, 3, 3]:
        x = torch.randn(rows, 4)
        grads = [
            torch.autograd.grad(each(x).sum(), model.parameters()) for each in (compiled, model)
        ]
        assert_same(*grads)
    assert slipstream.stats(compiled).replays == 5


@pytest.mark.parametrize("data", [[], [[1.0, 2.0, 3.0, 4.0]]])
@torch.no_grad()
def test_a_tensor_made_from_a_list_leaves_the_rest_fused(data):
    def start(x):
        cache = torch.tensor(data)
        return cache, torch.cat([cache, x.tanh()])

    compiled = slipstream.compile(start, dynamic=True)
    for rows in 3, 3, 3, 3, 5, 3:
        x = torch.randn(rows, 4)
        assert_same(compiled(x), start(x))
    assert slipstream.stats(compiled).replays == 5
    assert any("Tanh" in loop for loop in steps(compiled, "loop"))


@torch.no_grad()
def test_a_reshape_in_place_follows_the_sizes_of_each_call():
    def squeezes(x):
        return (x * 2).squeeze_(0) + 1

    compiled = slipstream.compile(squeezes, dynamic=True)
    for rows in 3, 3, 3, 3, 1, 1, 1, 1, 3:
        x = torch.randn(rows, 4)
        assert_same(compiled(x), squeezes(x))
    assert slipstream.stats(compiled).replays >= 4
