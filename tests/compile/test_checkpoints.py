"""A function under `checkpoint` replays fused, keeps only its inputs, and later runs again."""

import copy

import pytest
import torch
from torch import nn
from torch.autograd import grad
from torch.profiler import profile
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import slipstream
from support import assert_same

RECOMPUTES = "SlipstreamRecomputeBackward"
STEPS = 5


def block():
    return nn.Sequential(nn.Linear(6, 12), nn.GELU(), nn.Dropout(0.3), nn.Linear(12, 6), nn.Tanh())


def follow(model, use, rows=(4,) * STEPS, **settings):
    """Compares each step with eager's, and gives the name of the last one's node."""
    settings = {"use_reentrant": False} | settings
    runs = []
    for wrap in (slipstream.compile, lambda each: each):
        own = copy.deepcopy(model)
        forward = wrap(lambda x, own=own: checkpoint(own, x.sin(), **settings))
        torch.manual_seed(0)
        seen = []
        for count in rows:
            x = torch.randn(count, 6, requires_grad=True)
            out = forward(x)
            seen += [use(out, x, own), out, x.grad, torch.get_rng_state()]
        runs.append(
            (out.grad_fn.name(), seen, [p.grad for p in own.parameters()], own.state_dict())
        )
    detached = torch.utils._pytree.tree_map_only(torch.Tensor, torch.detach, runs)
    assert_same(detached[0][1:], detached[1][1:], rtol=1e-4, atol=1e-5)
    return runs[0][0]


def backward(out, *_):
    out.square().sum().backward()


def twice(out, x, model):
    out.sum().backward(retain_graph=True, inputs=[model[0].bias])
    out.square().sum().backward()
    with pytest.raises(RuntimeError, match="a second time"):
        out.sum().backward()


def second_order(out, x, model):
    grad(out.sum(), x, create_graph=True)[0].square().sum().backward()


def hooked(out, x, model):
    seen = []
    handle = model[0].weight.register_hook(lambda gradient: seen.append(gradient) or gradient * 2)
    backward(out)
    handle.remove()
    return seen


def counted(out, x, model):
    with FlopCounterMode(display=False) as counter:
        backward(out)
    return counter.get_total_flops()


def after_an_update(out, x, model):
    with torch.no_grad():
        model[0].bias.mul_(1)
    backward(out)


@pytest.mark.parametrize("use", [backward, twice, second_order, hooked, counted, after_an_update])
def test_it_behaves_as_in_eager(use):
    assert follow(block(), use) == RECOMPUTES


def test_a_view_that_was_taken_without_gradients_passes_none_on():
    def blind(x):
        hidden = x.sin()
        with torch.no_grad():
            return hidden[1:]

    compiled = slipstream.compile(lambda x: checkpoint(blind, x, use_reentrant=False) * 2)
    for _ in range(STEPS):
        x = torch.ones(3, requires_grad=True)
        compiled(x).sum().backward()
        assert x.grad is None


def test_it_takes_any_sizes():
    assert follow(block(), backward, rows=(4, 4, 4, 2, 3, 5, 7, 1, 9)) == RECOMPUTES


def test_the_reentrant_kind_replays_both_runs():
    before = slipstream.stats().replays
    follow(block(), backward, use_reentrant=True)
    assert slipstream.stats().replays - before >= 3 * (STEPS - 2)


class Counter(nn.Linear):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x).tanh() + self.calls


class Overwriter(nn.Linear):
    def forward(self, x):
        return super().forward(x).exp().mul_(2)


class Router(nn.Linear):
    def forward(self, x):
        y = super().forward(x)
        return y.sin() if y.sum() > 0 else y.cos()


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        (lambda: nn.Sequential(block(), nn.BatchNorm1d(6), nn.Tanh()), {}),
        (lambda: Counter(6, 6), {}),
        (lambda: Overwriter(6, 6), {}),
        (lambda: Router(6, 6), {}),
        (block, {"preserve_rng_state": False}),
    ],
)
def test_a_second_run_that_would_show_is_left_to_pytorch(model, settings):
    assert follow(model(), backward, **settings) != RECOMPUTES


def test_a_changed_argument_raises():
    model = block()
    forward = slipstream.compile(lambda x: checkpoint(model, x, use_reentrant=False).sum() * 2)
    for _ in range(STEPS):
        x = torch.randn(4, 6)
        loss = forward(x)
        x.add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_it_keeps_nothing_from_within():
    model = nn.Sequential(nn.Linear(8, 4096), nn.GELU(), nn.Dropout(), nn.Linear(4096, 8))
    forward = slipstream.compile(lambda x: checkpoint(model, x.sin(), use_reentrant=False))
    x = torch.randn(64, 8)
    for _ in range(STEPS):
        forward(x)
    with profile(profile_memory=True) as events:
        out = forward(x)
    assert out.grad_fn.name() == RECOMPUTES
    assert sum(each.self_cpu_memory_usage for each in events.key_averages()) < 64 * 4096
