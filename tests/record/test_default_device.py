"""`torch.set_default_device` and `with torch.device(...)`, beside modes that are there to watch."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack

import slipstream
from plans import boxed_calls
from support import assert_replays_like_eager, assert_same, replaying, warm


@pytest.fixture
def on_the_cpu():
    torch.set_default_device("cpu")
    yield
    assert len(_get_current_function_mode_stack()) == 1
    torch.set_default_device(None)


def test_a_model_is_fused(on_the_cpu):
    model = nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.ReLU(), nn.Dropout()).eval()
    fn = torch.no_grad()(lambda x: model(x).softmax(-1) + torch.ones(x.shape[0], 1))
    assert boxed_calls(assert_replays_like_eager(fn, lambda: (torch.randn(3, 4),))) == []


def test_sizes_change_around_draws_and_writes(on_the_cpu):
    def fn(x):
        return F.dropout(F.relu(x, inplace=True)) + torch.arange(len(x))

    compiled = slipstream.compile(fn, fullgraph=True)
    for size in range(2, 9):
        results = []
        for each in (compiled, fn):
            torch.manual_seed(size)
            x = torch.randn(size)
            results.append((each(x), x))
        assert_same(*results)
    assert slipstream.stats(compiled).replays >= 4


def test_a_step_trains(on_the_cpu):
    def train(wrap):
        torch.manual_seed(0)
        model = nn.Linear(4, 2)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

        @wrap
        def step(x):
            optimizer.zero_grad()
            F.mse_loss(model(x), torch.zeros(3, 2)).backward()
            optimizer.step()

        for _ in range(8):
            step(torch.randn(3, 4))
        return step, model.weight

    step, weight = train(slipstream.compile)
    assert_same(weight, train(lambda fn: fn)[1])
    assert slipstream.stats(step).replays >= 4


def test_the_device_is_guarded():
    compiled = slipstream.compile(lambda: F.relu(torch.ones(2)), fullgraph=True)
    for _ in range(4):
        assert compiled().is_cpu
        for device in ("meta", "cpu"):
            with torch.device(device):
                assert compiled().device.type == device
    assert slipstream.stats(compiled).replays >= 7


def test_a_block_inside_the_call():
    def fn(x):
        y = functools.reduce(torch.add, [x.sin()] * 30)
        with torch.device("meta"):
            shell = F.relu(torch.empty(3))
        return y.cos() + torch.ones(2), shell.device, torch.get_default_device()

    assert_replays_like_eager(fn, lambda: (torch.randn(2),), fullgraph=False)
    assert not _get_current_function_mode_stack()


def test_an_error_while_the_mode_is_popped_leaves_it_in_place(on_the_cpu):
    def fn(x, index):
        return F.embedding(index, x, max_norm=1.0)

    compiled, x = slipstream.compile(fn), torch.randn(3, 2)
    for _ in range(3):
        compiled(x, torch.tensor([1]))
    assert slipstream.stats(compiled).replays > 0
    with pytest.raises((IndexError, RuntimeError)):
        compiled(x, torch.tensor([7]))


def test_a_mode_that_watches_sees_each_call(on_the_cpu):
    class Watching(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func.__name__)
            return func(*args, **(kwargs or {}))

    compiled, x, seen = slipstream.compile(lambda x: x.sin().cos()), torch.ones(2), []
    warm(compiled, x)
    with Watching():
        for _ in range(3):
            compiled(x)
    assert seen == ["sin", "cos"] * 3
    with replaying(compiled):
        compiled(x)
