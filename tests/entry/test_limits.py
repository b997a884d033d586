"""Past a limit, a call runs in CPython and says why."""

import pytest
import torch

import slipstream
from support import replaying, warm


def test_a_trace_that_is_too_long():
    def spin(x):
        return x + sum(1 for _ in range(1_000_000))

    f = slipstream.compile(spin, fullgraph=True)
    with pytest.raises(slipstream.NotCaptured, match="too long"):
        f(torch.ones(1))


def test_recursion_that_is_too_deep():
    def descend(x, depth):
        return descend(x, depth - 1) if depth else x + 1

    assert warm(slipstream.compile(descend, fullgraph=True), torch.ones(1), 300).item() == 2
    assert slipstream.compile(descend)(torch.ones(1), 600).item() == 2
    with pytest.raises(slipstream.NotCaptured, match="nested too deeply"):
        slipstream.compile(descend, fullgraph=True)(torch.ones(1), 600)


def test_endless_recursion_through_a_compiled_function():
    @slipstream.compile
    def forever(x):
        return forever(x)

    for _ in range(2):
        with pytest.raises(RecursionError):
            forever(1)


def test_data_that_is_nested_too_deeply():
    def nest(x):
        chain = ()
        for _ in range(5000):
            chain = (chain,)
        return chain

    with pytest.raises(slipstream.NotCaptured, match="nested too deeply"):
        slipstream.compile(nest, fullgraph=True)(0)


def test_recording_stops_at_the_limit_and_old_traces_still_replay():
    f = slipstream.compile(lambda x: x + 1, fullgraph=True, dynamic=False)
    with pytest.warns(UserWarning, match="limit on recordings") as caught:
        for size in range(1, 80):
            assert f(torch.zeros(size)).sum() == size
    assert len(caught) == 1
    assert slipstream.stats(f).recordings == 64
    with replaying(f):
        f(torch.zeros(3))


def test_a_refusal_applies_only_to_calls_that_read_the_same():
    def run(x, noisy):
        if noisy:
            locals()
        return x + 1

    f = slipstream.compile(run)
    f(torch.ones(1), True), f(torch.ones(1), True)
    assert warm(f, torch.ones(1), False).item() == 2


def test_errors_do_not_use_up_the_recordings():
    f = slipstream.compile(lambda x, index: x[index])
    for _ in range(6):
        with pytest.raises(IndexError):
            f(torch.ones(2), torch.tensor([5]))
    for _ in range(6):
        f(torch.ones(2), torch.tensor([1]))
    assert slipstream.stats(f).replays > 0
