"""Where only the first or the last position of a result is read, only that one is computed."""

import re

import pytest
import torch
import torch.nn.functional as F

import slipstream
from plans import boxed_calls, steps
from support import assert_replays_like_eager, assert_same, replaying

TOLERANCES = {"rtol": 1e-4, "atol": 1e-5}
WIDE, NARROW, HEAD = torch.randn(24, 8) / 3, torch.randn(8, 24) / 5, torch.randn(3, 8)


def block(x, y):
    x = F.layer_norm(x + y, (8,))
    return x + F.linear(F.gelu(F.linear(x, WIDE, WIDE[:, 0])), NARROW)


def written_norm(x, y):
    x = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-3)
    return F.rms_norm(F.linear(F.silu(F.linear(x, WIDE)), NARROW) * y, (8,))


def rows_of_wide_products(compiled):
    found = (re.search(r"(\d+) x \[(\d+), 8\] @ \[8, 24\]", s) for s in steps(compiled, "matmul"))
    return [int(match[1]) * int(match[2]) for match in found if match]


PICKS = {
    "first": lambda x: x[:, 0],
    "last": lambda x: x[:, -1],
    "first as a slice": lambda x: x[:, :1],
    "last as a slice": lambda x: x[..., -1:, :],
    "before a norm": lambda x: F.layer_norm(x[:, 0], (8,)),
}


@pytest.mark.parametrize("other", [(2, 9, 8), (9, 1), (2, 1, 8), (8,), ()])
@pytest.mark.parametrize("body", [block, written_norm])
@pytest.mark.parametrize("pick", PICKS)
def test_one_position_is_computed(pick, body, other):
    def fn(x, y):
        return F.linear(PICKS[pick](body(x, y)), HEAD)

    compiled = assert_replays_like_eager(
        fn, lambda: (torch.randn(2, 9, 8), torch.randn(other)), **TOLERANCES
    )
    assert rows_of_wide_products(compiled) == [2] and boxed_calls(compiled) == []


@pytest.mark.parametrize("pick", PICKS)
def test_at_any_sizes(pick):
    def fn(x, y):
        hidden = block(x, y)
        return F.linear(PICKS[pick](hidden), HEAD), hidden.shape[1]

    compiled = slipstream.compile(fn, fullgraph=True)

    def check(x, y):
        assert_same(compiled(x, y), fn(x, y), **TOLERANCES)

    for batch, length in [(2, 9), (3, 11), (3, 11)]:
        check(torch.randn(batch, length, 8), torch.randn(batch, length, 8))
    with replaying(compiled):
        for length, other in [(17, 17), (17, 1), (1, 17), (2, 2), (1, 1)]:
            check(torch.randn(4, length, 8), torch.randn(4, other, 8))
    assert set(rows_of_wide_products(compiled)) == {2, 3, 4}
    with pytest.raises(RuntimeError, match="must match"):
        compiled(torch.randn(4, 5, 8), torch.randn(4, 6, 8))


def test_no_positions_raise_as_in_eager():
    compiled = slipstream.compile(lambda x: F.linear(block(x, x)[:, 0], HEAD))
    for length in (5, 6, 7):
        compiled(torch.randn(2, length, 8))
    with pytest.raises(IndexError):
        compiled(torch.randn(2, 0, 8))


def writes_between(hidden):
    first = hidden[:, 0]
    hidden.mul_(2)
    return F.linear(first, HEAD)


@pytest.mark.parametrize(
    "read",
    [
        writes_between,
        lambda x: (F.linear(x[:, 0], HEAD), x),
        lambda x: F.linear(x[:, 0], HEAD) + F.linear(x[:, -1], HEAD),
        lambda x: F.linear(x[:, 0], HEAD) + x.sum(),
        lambda x: x[:, 0],
        lambda x: F.linear(x[:, 3], HEAD),
        lambda x: F.linear(x[:, :2], HEAD),
        lambda x: (F.linear(x[:, -1:5], HEAD), F.linear(x[:, -1:], HEAD)),
        lambda x: F.linear(x[..., 0][:, :8], HEAD),
        lambda x: F.linear(F.layer_norm(x, (9, 8))[:, 0], HEAD),
        lambda x: F.linear((x - x.mean(1, keepdim=True))[:, 0], HEAD),
        lambda x: F.linear(x.cumsum(1)[:, -1], HEAD),
    ],
)
def test_all_are_computed_if_more_shows(read):
    compiled = assert_replays_like_eager(
        lambda x: read(block(x, x)), lambda: (torch.randn(2, 9, 8),), **TOLERANCES
    )
    assert rows_of_wide_products(compiled) == [18]


def test_a_write_to_an_operand_keeps_its_place():
    def fn(x):
        x = x + 1
        hidden = block(x, x)
        x.zero_()
        return F.linear((hidden + x)[:, 0], HEAD)

    compiled = assert_replays_like_eager(fn, lambda: (torch.randn(2, 9, 8),), **TOLERANCES)
    assert rows_of_wide_products(compiled) == [2]
