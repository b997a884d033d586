"""`torch.func` inside a compiled call: a replay runs the plain operators beneath it."""

import re
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import (
    functional_call,
    grad,
    grad_and_value,
    hessian,
    jacfwd,
    jacrev,
    jvp,
    stack_module_state,
    vjp,
    vmap,
)

import slipstream
from support import assert_replays_like_eager, assert_same, replaying, warm

WEIGHT = torch.linspace(-1, 1, 12).view(4, 3)


def layer(x):
    return (x @ WEIGHT).tanh()


def energy(x):
    return layer(x).square().sum() + x.sin().prod()


def pull_back_twice(x):
    y, back = vjp(layer, x)
    return back(y)[0] + back(torch.ones_like(y))[0]


def without_gradients(x):
    with torch.no_grad():
        scale = x.exp()
    return (x * scale).sum()


def branch(x):
    return x.sum() if x.square().sum() >= 0 else x.prod()


def write_to_own(x):
    y = x * 2
    y[0] = 1.0
    return y.add_(x).cumsum(0)


TRANSFORMED = {
    "vmap": vmap(layer),
    "vmap_dims": vmap(torch.cumsum, (1, None), 1),
    "vmap_nested": vmap(vmap(lambda a: a.cos() * 2)),
    "vmap_chunks": vmap(energy, chunk_size=2),
    "vmap_constant": vmap(lambda x: (WEIGHT, torch.tensor([1.0, 2.0]))),
    "vmap_tree": vmap(lambda x: {"a": x.max(0), "b": [x.argsort(), x[1:] - x[:-1]]}),
    "vmap_writes": vmap(write_to_own),
    "vmap_gathers": vmap(lambda x: x[x.argmax()[None]] + x[torch.tensor([0, 2])]),
    "grad": grad(energy),
    "grad_and_value": grad_and_value(lambda x: (energy(x), x.exp()), has_aux=True),
    "grad_of_grad": grad(lambda x: grad(energy)(x).square().sum()),
    "grad_unused": grad(lambda x: WEIGHT.sum()),
    "grad_no_grad": grad(without_gradients),
    "grad_branch": grad(branch),
    "vmap_grad": vmap(grad(energy)),
    "grad_vmap": grad(lambda x: vmap(energy)(x).mean()),
    "vjp": pull_back_twice,
    "jvp": lambda x: jvp(layer, (x,), (x.cos(),)),
    "jacrev": vmap(jacrev(layer)),
    "jacrev_chunks": jacrev(layer, chunk_size=4),
    "jacfwd": vmap(jacfwd(layer)),
    "hessian": vmap(hessian(energy)),
}


@pytest.mark.parametrize("name", TRANSFORMED)
def test_a_transform_replays(name):
    rest = (0,) if name == "vmap_dims" else ()
    assert_replays_like_eager(TRANSFORMED[name], lambda: (torch.randn(5, 4), *rest))


def network():
    return nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.GELU(), nn.Linear(8, 3))


def weights_of(net):
    return {name: torch.randn_like(weight) for name, weight in net.named_parameters()}


@pytest.mark.parametrize("loss", [F.cross_entropy, lambda y, t: F.mse_loss(y[0, 0], t[0].float())])
def test_gradients_of_each_sample_leave_the_module_as_it_was(loss):
    net = network()
    before = list(net.parameters())
    each = vmap(
        grad(lambda w, x, t: loss(functional_call(net, w, (x[None],)), t[None])), (None, 0, 0)
    )
    assert_replays_like_eager(
        each, lambda: (weights_of(net), torch.randn(6, 4), torch.randint(3, (6,)))
    )
    assert all(a is b for a, b in zip(net.parameters(), before, strict=True))


def test_the_operators_beneath_are_fused():
    compiled = slipstream.compile(vmap(grad(lambda x: layer(x).square().sum())))
    warm(compiled, torch.randn(5, 4))
    plan = slipstream.explain(compiled).traces[0].ir
    assert plan.startswith("stretch:\nplan(")
    assert re.findall(r"call (\S+)", plan) == ["aten::squeeze.dims"]  # the result is a view


def test_an_ensemble_replays():
    nets = [network() for _ in range(3)]
    weights, _ = stack_module_state(nets)
    ensemble = vmap(lambda w, x: functional_call(nets[0], w, (x,)), (0, None))
    assert_replays_like_eager(ensemble, lambda: (weights, torch.randn(6, 4)))


def test_autograd_sees_the_operators_beneath():
    def step(weight, x):
        slopes = vmap(grad(lambda x: (x @ weight).tanh().sum()))(x)
        slopes.square().mean().backward()
        return weight.grad

    assert_replays_like_eager(
        step, lambda: (torch.randn(4, 3, requires_grad=True), torch.randn(5, 4))
    )


@pytest.mark.parametrize("randomness", ["different", "same"])
def test_random_numbers_are_eager_s(randomness):
    noisy = vmap(grad(lambda x: (F.dropout(x) * torch.randn(4)).sum()), randomness=randomness)
    assert_replays_like_eager(noisy, lambda: (torch.randn(5, 4),))


def test_a_write_to_an_argument_is_made():
    assert_replays_like_eager(vmap(lambda x: x.mul_(2).sum()), lambda: (torch.randn(5, 4),))


def test_a_failure_after_a_write_leaves_it_made_once():
    def update(x, index):
        return x.add_(1).index_select(0, index)

    compiled, x = slipstream.compile(vmap(update, (0, None))), torch.zeros(2, 3)
    warm(compiled, x.clone(), torch.tensor([1]))
    with pytest.raises((IndexError, RuntimeError), match="out of"):
        compiled(x, torch.tensor([7]))
    assert_same(x, torch.ones(2, 3))


def test_a_branch_under_a_transform_is_checked():
    slope = grad(lambda x: x.square().sum() if x.sum() > 0 else x.exp().sum())
    compiled = slipstream.compile(slope)
    for sign in (1, 1, -1, -1, 1, -1):
        assert_same(compiled(sign * torch.ones(3)), slope(sign * torch.ones(3)))
    assert slipstream.stats(compiled).replays >= 3


@pytest.mark.parametrize("dynamic", [None, True])
def test_each_size_gets_a_trace(dynamic):
    each = vmap(grad(lambda x: x.square().mean()))
    compiled = slipstream.compile(each, dynamic=dynamic)
    inputs = [torch.randn(rows, columns) for rows, columns in [(2, 3), (4, 3), (4, 5)]]
    for x in inputs:
        warm(compiled, x)
    for x in inputs:
        with replaying(compiled):
            assert_same(compiled(x), each(x))


def test_a_number_that_changes_is_right():
    each = vmap(grad(lambda x, scale: (x * scale).square().sum()), (0, None))
    compiled, x = slipstream.compile(each), torch.randn(3, 2)
    for scale in (1.0, 2.0, 3.0, 3.0, 4.0):
        assert_same(compiled(x, scale), each(x, scale))
    assert slipstream.stats(compiled).replays > 0


def test_a_function_that_vjp_gives_may_leave():
    compiled = slipstream.compile(lambda x: vjp(layer, x)[1])
    for _ in range(3):
        x = torch.randn(4)
        assert_same(compiled(x)(torch.ones(3)), vjp(layer, x)[1](torch.ones(3)))


def test_an_effect_under_a_transform_happens_on_each_call(capsys):
    compiled = slipstream.compile(vmap(lambda x: print("turn") or x + 1))
    for _ in range(4):
        assert_same(compiled(torch.zeros(2)), torch.ones(2))
    assert capsys.readouterr().out == "turn\n" * 4


def test_the_warning_of_a_missing_rule_is_given_on_each_call():
    compiled = slipstream.compile(vmap(lambda x: x.histc(3, -1, 1)))
    with warnings.catch_warnings(record=True) as given:
        warnings.simplefilter("always")
        vmap(lambda x: x.histc(3, -1, 1))(torch.zeros(2, 4))
        in_eager = len(given)
        for _ in range(4):
            compiled(torch.zeros(2, 4))
    assert len(given) == 5 * in_eager


@pytest.mark.parametrize("transform", [vmap, grad, jacfwd])
def test_a_transform_around_a_compiled_call_is_right(transform):
    compiled, x = slipstream.compile(energy), torch.randn(5, 4)
    warm(compiled, x)
    for _ in range(3):
        assert_same(transform(compiled)(x), transform(energy)(x))
