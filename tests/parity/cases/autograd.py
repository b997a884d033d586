"""Gradients, hooks and the autograd graph."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from parity.kit import CALLS, Box, T, attempt, case, feed, snap


def _gradients(f):
    obs = []
    for _ in range(CALLS):
        x = T(grad=True)
        y = f(x)
        y.sum().backward()
        obs.append(snap((y, x.grad)))
    return obs


@case(replays=True)
def training_loop_matches(compile):
    net = nn.Sequential(nn.Linear(3, 4), nn.LayerNorm(4), nn.GELU(), nn.Linear(4, 1))
    optimizer = torch.optim.SGD(net.parameters(), lr=0.05, momentum=0.9)
    f = compile(net)
    obs = []
    for _ in range(2 * CALLS):
        optimizer.zero_grad()
        loss = f(T(5, 3)).square().mean()
        loss.backward()
        optimizer.step()
        obs.append(snap(loss))
    return obs + [net.state_dict()]


def custom_backward_reads_current_state(compile):
    cfg = Box(strength=1.0)

    class Reverse(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            return grad * -cfg.strength

    f = compile(lambda x: Reverse.apply(x * x))
    obs = _gradients(f)
    x = T(grad=True)
    y = f(x)
    cfg.strength = 4.0  # between forward and backward
    y.sum().backward()
    return obs + [x.grad] + _gradients(f)


def custom_function_given_one_tensor_twice(compile):
    class Lopsided(torch.autograd.Function):
        @staticmethod
        def forward(ctx, left, right):
            return left - right

        @staticmethod
        def backward(ctx, grad):
            return grad * 2, grad * 5

    f = compile(lambda x: Lopsided.apply(x, x))
    return _gradients(f) + _gradients(f)


def hook_and_retain_grad_on_intermediate(compile):
    seen, hidden = [], []

    def hook(grad):
        seen.append(grad)
        return grad.clamp(-0.5, 0.5)

    def net(x):
        h = x * 3
        h.register_hook(hook)
        h.retain_grad()
        hidden.append(h)
        return h.square()

    return _gradients(compile(net)) + [seen, [h.grad for h in hidden]]


@case(replays=True)
def module_backward_hook_added_later(compile):
    net = nn.Sequential(nn.Tanh(), nn.Linear(3, 2))
    f = compile(net)
    obs = _gradients(f)
    net[1].register_full_backward_hook(lambda module, into, out: (into[0] * -7,))
    return obs + _gradients(f)


@case(replays=True)
def double_backward(compile):
    f = compile(lambda x: (x.sin() * x).sum())
    obs = _gradients(f)
    for _ in range(CALLS):
        x = T(grad=True)
        (slope,) = torch.autograd.grad(f(x), x, create_graph=True)
        obs += [slope, torch.autograd.grad(slope.square().sum(), x)]
    return obs


@case(replays=True)
def no_grad_and_detach_inside(compile):
    def normalise(x):
        with torch.no_grad():
            scale = x.abs().max()
        return x / scale + x.detach() * x

    f = compile(normalise)
    return _gradients(f) + feed(f) + _gradients(f)


def checkpoint_reuses_the_dropout_mask(compile):
    block = nn.Sequential(nn.Linear(3, 3), nn.Dropout(0.5), nn.Tanh())
    f = compile(lambda x: checkpoint(block, x, use_reentrant=False) * 2)
    return _gradients(f) + _gradients(f) + [block[0].weight.grad]


@case(replays=True)
def many_forwards_before_any_backward(compile):
    w = T(3, 3, grad=True)
    f = compile(lambda x: (x @ w).tanh().exp())
    inputs = [T(grad=True) for _ in range(2 * CALLS)]
    outputs = [f(x) for x in inputs]
    for y in outputs:
        y.sum().backward()
    return [x.grad for x in inputs] + [w.grad]


@case(replays=True)
def outputs_have_independent_graphs(compile):
    f = compile(lambda a, b: (a.exp(), b.sin()))
    obs = []
    for _ in range(2 * CALLS):
        a, b = T(grad=True), T(grad=True)
        first, second = f(a, b)
        first.sum().backward()
        obs.append(snap((a.grad, b.grad)))
        obs += [attempt(second.sum().backward), b.grad]
    return obs


@case(replays=True)
def write_inside_invalidates_a_saved_tensor(compile):
    f = compile(lambda x: x.mul_(2).add_(1).sum())
    obs = feed(f)
    w, x = T(grad=True), T()
    loss = (w * x).sum()
    f(x)
    try:
        loss.backward()
    except RuntimeError as error:
        obs.append("modified by an inplace operation" in str(error))
    return obs + [w.grad]
