"""Programs that need a trace for each size."""

import random

import einops
import pytest
import torch

import slipstream
from support import assert_same, replaying


def scan(x):
    state = x[:, 0]
    for t in range(x.size(1)):
        state = torch.tanh(state + x[:, t])
    return state


def heads(x):
    return einops.rearrange(x.exp(), "b n (h d) -> b h n d", h=2).softmax(2)


SHAPES = [(batch, length, 4) for batch in range(1, 5) for length in range(2, 22)]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("function", "traces"), [(scan, 21), (heads, 80)])
def test_each_size_finds_its_trace(function, traces):
    compiled = slipstream.compile(function)
    for _ in range(2):
        for shape in SHAPES:
            function(torch.randn(shape))  # this fills the cache that einops has
            compiled(torch.randn(shape))
    with replaying(compiled):
        for shape in random.Random(0).sample(SHAPES, len(SHAPES)):
            x = torch.randn(shape)
            assert_same(compiled(x), function(x))
    stats = slipstream.stats(compiled)
    assert (stats.recordings, stats.side_exits) == (traces, 0)


def test_no_work_is_done_in_a_trace_for_other_sizes():
    weight = torch.randn(4, 4)
    compiled = slipstream.compile(lambda x: scan(x @ weight), dynamic=True)
    for length in (3, 4, 5):
        compiled(torch.randn(2, length, 4))
    with replaying(compiled), torch.autograd.profiler.profile() as profile:
        compiled(torch.randn(7, 3, 4))
    assert sum("matmul" in event.name for event in profile.function_events) == 1


def test_sizes_that_never_recur_stop_being_recorded_until_one_does():
    compiled = slipstream.compile(scan)
    for length in range(100, 160):
        x = torch.randn(1, length, 2)
        assert_same(compiled(x), scan(x))
    report = slipstream.explain(compiled)
    assert report.stats.recordings < 16
    assert [each.reason for each in report.fallbacks] == ["pinned-sizes"]
    for _ in range(300):
        compiled(torch.randn(1, 7, 2))
    with replaying(compiled):
        compiled(torch.randn(1, 7, 2))


def test_a_size_and_data_may_both_choose_the_path():
    def walk(x):
        return scan(x) if x.sum() > 0 else -scan(x)

    compiled = slipstream.compile(walk, dynamic=True)
    inputs = [torch.full((2, length, 3), sign) for length in (2, 3, 4) for sign in (1.0, -1.0)]
    for x in inputs:
        compiled(x)
    with replaying(compiled):
        for x in inputs * 5:
            assert_same(compiled(x), walk(x))
