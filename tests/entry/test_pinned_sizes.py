"""Programs that pin sizes."""

import random

import einops
import pytest
import torch

import slipstream
from support import assert_same, replaying


def rows(x):
    """No trace can be cut within `map`, so this needs one for each length."""
    return torch.stack(list(map(lambda t: x[:, t].tanh(), range(x.size(1)))))


def heads(x):
    return einops.rearrange(x.exp(), "b n (h d) -> b h n d", h=2).softmax(2)


def keyed(x):
    return x * {size: size / 2 for size in range(30)}[x.size(1)]


def padded(x):
    return torch.tensor([1.0] * x.size(1)) @ x


def unbound(x):
    return torch.stack(x.unbind(1)[::-1], 1)


SHAPES = [(batch, length, 4) for batch in range(1, 5) for length in range(2, 22)]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("function", [rows, heads, keyed, padded, unbound])
def test_each_size_replays(function):
    compiled = slipstream.compile(function)
    for _ in range(2):
        for shape in SHAPES:
            compiled(torch.randn(shape))
    with replaying(compiled):
        for shape in random.Random(0).sample(SHAPES, len(SHAPES)):
            x = torch.randn(shape)
            assert_same(compiled(x), function(x))
    assert slipstream.stats(compiled).recordings <= (25 if function is rows else 12)


def test_no_work_is_done_in_a_trace_for_other_sizes():
    weight = torch.randn(4, 4)
    compiled = slipstream.compile(lambda x: keyed(x @ weight), dynamic=True)
    for length in (3, 4, 5):
        compiled(torch.randn(2, length, 4))
    with replaying(compiled), torch.autograd.profiler.profile() as profile:
        compiled(torch.randn(7, 3, 4))
    assert sum("matmul" in event.name for event in profile.function_events) == 1


def test_a_size_and_data_may_both_choose_the_path():
    def walk(x):
        return keyed(x) if x.sum() > 0 else -keyed(x)

    compiled = slipstream.compile(walk, dynamic=True)
    inputs = [torch.full((2, length, 3), sign) for length in (2, 3, 4) for sign in (1.0, -1.0)]
    for x in inputs * 2:
        compiled(x)
    with replaying(compiled):
        for x in inputs * 5:
            assert_same(compiled(x), walk(x))


def test_a_size_that_is_an_argument_is_an_input():
    def ramp(shape):
        return torch.arange(shape.numel()).view(shape) * shape[-1], shape

    compiled = slipstream.compile(ramp)
    for shape in map(torch.Size, SHAPES):
        assert_same(compiled(shape), ramp(shape))
    assert slipstream.stats(compiled).recordings <= 3
