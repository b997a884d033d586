"""A compiled forward whose caller runs `backward`: its fused nodes, and what autograd allows."""

import copy
import gc

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import grad
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.flop_counter import FlopCounterMode

import slipstream
from plans import boxed_calls
from support import assert_same, warm

FUSED = "SlipstreamBackward"
PLACES = torch.tensor([[2, 0, 2], [1, 1, 0], [0, 2, 1]])

# Each takes three square matrices, whose elements are positive.
FORMULAS = {
    "sums": lambda x, y, z: (2 - x).add(y[0], alpha=3).sub(z[:, :1], alpha=0.5) + 1,
    "products": lambda x, y, z: x * y[1] / z * 3 / 7,
    "powers": lambda x, y, z: x**3 + y.square() * z.sqrt() - x.rsqrt() * y.reciprocal() + z**0.3,
    "functions": lambda x, y, z: (x - y).abs().exp() * z.log() + x.log1p().sin() * (-y).cos(),
    "activations": lambda x, y, z: (
        F.gelu(x - 1).tanh()
        + F.silu(y).sigmoid() * F.softplus(F.leaky_relu(z - 1))
        + (x - y).relu()
    ),
    "choices": lambda x, y, z: torch.where(x > 1, y * x, z[0]).masked_fill(y > 1, 3),
    "totals": lambda x, y, z: (x * y).sum(0) * z.mean() + (z * z).mean(-1, keepdim=True) + x.sum(),
    "softmax": lambda x, y, z: (x * y).softmax(0) * z.log_softmax(-1),
    "views": lambda x, y, z: (
        x.t()[1:]
        .unsqueeze(0)
        .permute(1, 2, 0)
        .squeeze(-1)
        .expand(4, 2, 3)
        .transpose(0, 1)
        .flatten()
        * (y * z).mT.contiguous().view(9).reshape(3, 3).clone()[0, 1]
    ),
    "joins": lambda x, y, z: torch.stack(
        [torch.cat([x, y * 2], -1), torch.cat([z, z], 1)], 1
    ).sin(),
    "lookups": lambda x, y, z: (F.embedding(PLACES, x).sum(1) * y.gather(0, PLACES)).scatter_add(
        1, PLACES, z.index_select(0, PLACES[0])
    ),
    "linear": lambda x, y, z: (
        F.linear(F.linear(torch.stack([x, z]), y, z[0]), x) + F.linear(z[1], y)
    ),
    "matrices": lambda x, y, z: (
        torch.stack([x, y]) @ z.t() @ torch.stack([z, x]) + torch.addmm(x[0], y, z).mm(y)
    ),
    "layer_norm": lambda x, y, z: F.layer_norm(x * y, (3,), y[0], z[1]) + F.layer_norm(z, (3, 3)),
    "batch_norm": lambda x, y, z: F.batch_norm(
        x * y, PLACES[0] * 1.0 * z.new_ones(1), z.new_ones(3), y[0], z[1]
    ),
    "images": lambda x, y, z: F.max_pool2d(
        F.conv2d((x * z).view(1, 1, 3, 3), y.view(1, 1, 3, 3), z[0, :1], padding=2), 2
    ),
    "parts": lambda x, y, z: (
        torch.cat((x * y).chunk(3, 1)[::-1], 1) * sum(each.sin() for each in z.unbind()) * x[-1:]
    ),
    "subscripts": lambda x, y, z: x[PLACES].sum(0) * y[:, PLACES[0]].index_add(1, PLACES[1], z),
    "writes": lambda x, y, z: F.hardtanh((x - y).add_(z).relu_() * z.clone().mul_(x), 0.1, 0.9),
    "batch_statistics": lambda x, y, z: F.batch_norm(x * y, None, None, y[0], z[1], True),
    "pools": lambda x, y, z: (
        F.avg_pool2d((x * y)[None, 1:, 1:], 2) * F.adaptive_avg_pool2d(z[None], 1)
        + F.adaptive_avg_pool2d(x[None], (1, 3))
    ),
    "bounds": lambda x, y, z: (
        (x * y).clamp(0.8, 1.2) * x.clamp_min(1) + torch.max(y, z) * x.minimum(z.erf())
    ),
    "ties": lambda x, y, z: (
        (x - x.detach()).clamp(0, 1) * y + (y - y.detach()).clamp_max(0) + z.maximum(z.detach())
    ),
    "gates": lambda x, y, z: F.elu(x - 1, 2.0) * F.relu6(5 * y) + F.hardswish(6 * z - 6),
    "leaks": lambda x, y, z: F.leaky_relu(x - y, 0.2, True) * F.hardswish(y - z, True),
    "extremes": lambda x, y, z: (x * y).max(1).values * z.amin(0) + y.logsumexp(-1, True),
    "spreads": lambda x, y, z: x.var(0) * y.std(1, False, True) + F.normalize(z).cumsum(0),
    "moves": lambda x, y, z: (
        F.pad(x.flip(0), (1, 2)) * y.roll(1, 1).repeat(2, 1, 2) * z[0, 0].expand_as(x).sum()
    ),
    "enlargements": lambda x, y, z: (
        F.interpolate(x[None, None], scale_factor=2)
        * F.pixel_shuffle(torch.stack([x, y, z, x]), 2)
        * F.conv_transpose2d(y[None, None], z[None, None], x[0, :1], 2, 1, 1)
    ),
    "contractions": lambda x, y, z: torch.einsum("ij,kj->ki", x.sin(), y.cos()).baddbmm(
        y[None], z[None], beta=2, alpha=3
    ),
    "other_norms": lambda x, y, z: (
        F.rms_norm(x, (3,), y[0]) * F.group_norm(z[None], 1, x[0], y[1]) + F.instance_norm(y[None])
    ),
    "types": lambda x, y, z: (x.double() * y).sin() + z,
    "losses": lambda x, y, z: F.cross_entropy(x * y, PLACES[0], ignore_index=0) + F.mse_loss(z, x),
}


def matrices(dtype=torch.float32):
    return [(torch.rand(3, 3, dtype=dtype) + 0.5).requires_grad_() for _ in range(3)]


def both(fn, use, make_args=matrices):
    """Gives the same arguments to a replay and to eager, and compares what `use` makes of each."""
    compiled, args = slipstream.compile(fn, fullgraph=True), make_args()
    warm(compiled, *copy.deepcopy(args))
    found = []
    for each in (compiled, fn):
        own = copy.deepcopy(args)
        found.append((use(each(*own), *own), [getattr(x, "grad", None) for x in own]))
    assert_same(*found, rtol=1e-4, atol=1e-5)
    return compiled


@pytest.mark.parametrize("name", FORMULAS)
def test_a_formula_has_one_node_and_eager_s_gradients(name):
    compiled = both(FORMULAS[name], lambda out, *_: (out * out.detach().cos()).sum().backward())
    history = compiled(*matrices()).grad_fn
    assert history.name() == FUSED
    assert {each.name() for each, _ in history.next_functions} <= {
        "torch::autograd::AccumulateGrad",
        FUSED,
    }


@pytest.mark.parametrize("name", sorted(FORMULAS.keys() - {"ties"}))
def test_its_second_derivatives_are_right(name):
    compiled, args = slipstream.compile(FORMULAS[name]), matrices(torch.float64)
    warm(compiled, *args)
    assert torch.autograd.gradgradcheck(compiled, args, fast_mode=True)


def layers(x, y, z):
    hidden = (x @ y).tanh()
    return hidden, (hidden * z).sin().sum(), (hidden + 1).exp()


def test_a_returned_intermediate_has_its_whole_gradient():
    def use(out, *_):
        hidden, loss, other = out
        seen = []
        hidden.retain_grad()
        hidden.register_hook(lambda gradient: seen.append(gradient.clone()) or gradient * 2)
        own = grad(loss, hidden, retain_graph=True)
        (loss + other.sum()).backward()
        return own, seen, hidden.grad

    both(layers, use)


def test_a_second_derivative_passes_through_a_returned_intermediate():
    both(layers, lambda out, x, *_: grad(grad(out[1], x, create_graph=True)[0].sum(), out[0]))


def test_an_unused_result_gives_no_gradient():
    both(layers, lambda out, *_: out[2].sum().backward())


def test_a_pass_uses_up_only_what_it_goes_through():
    def use(loss, x, y, z):
        loss.backward(inputs=[x])
        loss.backward(inputs=[y], retain_graph=True)
        loss.backward(inputs=[y])
        for leaf in (x, y, z):
            if leaf is z:
                loss.backward(inputs=[leaf])
            with pytest.raises(RuntimeError, match="a second time"):
                loss.backward(inputs=[leaf])

    both(lambda x, y, z: (x.sin() + y.exp() + z * 2).sum(), use)


@pytest.mark.parametrize("changed", range(4))
def test_only_a_change_to_a_saved_tensor_raises(changed):
    def use(out, *args):
        with torch.no_grad():
            (*args, out)[changed].add_(1)
        try:
            grad(out.sum(), args)
        except RuntimeError as error:
            return "modified by an inplace operation" in str(error)
        return False

    both(lambda x, y, z: (x.t() @ y + z).relu(), use)


def test_frozen_parameters_and_accumulation():
    model = nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.LayerNorm(8), nn.Linear(8, 2))
    model[0].weight.requires_grad_(False)
    other = copy.deepcopy(model)
    compiled = slipstream.compile(lambda x: model(x))
    for rows in (3, 3, 5, 1, 7, 7):
        x = torch.randn(rows, 4)
        compiled(x).square().sum().backward()
        other(x).square().sum().backward()
    assert_same(*([p.grad for p in each.parameters()] for each in (model, other)))
    assert set(boxed_calls(compiled)) == {"give_history"}
    assert slipstream.stats(compiled).recordings == 2


def test_a_pass_frees_what_was_saved():
    compiled, (x, y, z) = slipstream.compile(lambda x, y: (x * y).sin().sum()), matrices()
    warm(compiled, x * z, y)
    given = x * z
    saved, loss = StorageWeakRef(given.untyped_storage()), compiled(given, y)
    del given
    gc.collect()
    assert not saved.expired()
    loss.backward()
    assert saved.expired()


def test_a_batch_of_gradients_and_a_mode_get_each_operator():
    def use(out, x, y, z):
        with FlopCounterMode(display=False) as counter:
            out.sum().backward(retain_graph=True)
        seeds = torch.eye(9).view(9, 3, 3)
        return counter.get_total_flops(), grad(out, y, seeds, is_grads_batched=True)

    both(lambda x, y, z: (x @ y).tanh() * z, use)


def test_a_result_that_is_a_view_or_is_written_keeps_autograd_s_rules():
    def fn(x, y, z):
        hidden = (x * y).sin() + z
        return hidden.relu_()[1:], (x * 2 + y).t()

    def use(out, *_):
        out[1].mul_(3)
        (out[0].sum() + out[1].square().sum()).backward()
        return [each._is_view() for each in out]

    both(fn, use)


@pytest.mark.parametrize("mask", [None, "causal", PLACES > 0, PLACES > 1, PLACES * 0.5])
def test_attention_saves_its_operands_and_not_its_weights(mask):
    def attend(*args):
        settings = {"is_causal": True} if isinstance(mask, str) else {"attn_mask": mask}
        heads = (torch.stack([x, x * 2])[None] for x in args)
        return F.scaled_dot_product_attention(*heads, **settings).sin()

    compiled = both(attend, lambda out, *_: out.square().sum().backward())
    assert set(boxed_calls(compiled)) == {"give_history"}


def test_a_batch_norm_updates_its_statistics_once_for_any_passes():
    def use(out, x, y, z):
        grad(out.square().sum(), x, create_graph=True)[0].sum().backward()
        return z

    fn = lambda x, y, z: F.batch_norm(x.sin(), z[0], z[1], y[0], y[1], True).tanh()
    both(
        fn, use, lambda: [*matrices(torch.float64)[:2], [torch.ones(3).double() for _ in range(2)]]
    )


def test_a_weight_that_is_also_a_batch_norm_s_statistic():
    def fn(x, mean, variance):
        return F.batch_norm(x * 2, mean, variance, mean, training=True).sin()

    def use(out, x, *_):
        grad(out.sum(), x, create_graph=True)[0].square().sum().backward()

    both(fn, use, lambda: [matrices()[0], torch.rand(3), torch.rand(3)])


def test_a_tensor_may_be_resized_after_it_is_given_a_gradient():
    def fn(x):
        out = torch.ones(0)
        out.grad = x[:0] * 3
        return torch.mul(x, x, out=out)

    compiled = slipstream.compile(fn)
    for _ in range(3):
        x = torch.rand(5)
        got = compiled(x)
        assert_same((got, got.grad), (x * x, x[:0] * 3))


@pytest.mark.parametrize(
    "layer",
    [
        lambda x, w: F.batch_norm(x, w[0, 0], w[1, 0]),
        lambda x, w: F.conv_transpose1d(x[None], w),
    ],
)
def test_a_constant_gradient_has_a_graph_where_it_has_in_eager(layer):
    def use(out, x, _):
        grad(out.sum(), x, create_graph=True)[0].sum().backward()

    both(lambda x, w: layer(x * 2, w) + 1, use, lambda: [matrices()[0], torch.rand(3, 3, 3)])


@pytest.mark.parametrize("convolve", [F.conv1d, F.conv_transpose1d])
@pytest.mark.parametrize("create_graph", [False, True])
def test_the_gradient_of_a_bias_alone(convolve, create_graph):
    both(
        lambda x, y, z: convolve(x[None], y[..., None], z[0]).sin(),
        lambda out, x, y, z: grad(out.sum(), z, create_graph=create_graph),
    )


@pytest.mark.parametrize(
    "equation",
    ["ij,kj->ik", "ij,kj->ki", "bqhd,bkhd->bhqk", "bhqk,bkhd->bqhd", "azb,bcz->ca", "ij,j->i"],
)
def test_the_gradients_of_an_einsum_have_eager_s_strides(equation):
    def operands():
        sides = equation.split("->")[0].split(",")
        return [torch.rand([2 + ord(c) % 3 for c in side], requires_grad=True) for side in sides]

    def use(out, *leaves):
        return [(each, each.stride()) for each in grad(out.sum(), leaves)]

    compiled = both(lambda x, y: torch.einsum(equation, x * 2, y * 3).sin(), use, operands)
    assert compiled(*operands()).grad_fn.name() == FUSED


def test_batch_norms_are_fused_under_changing_sizes():
    layers = nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.BatchNorm2d(4, momentum=0.3)
    model = nn.Sequential(*layers)
    twin = copy.deepcopy(model)
    compiled = slipstream.compile(twin, dynamic=True)
    for size in range(5, 10):
        x = torch.randn(size, 2, size, 7)
        results = [each(x) for each in (compiled, model)]
        for result in results:
            result.sin().sum().backward()
        assert_same(*results, rtol=1e-4, atol=1e-4)
    assert results[0].grad_fn.name() == FUSED
    assert_same(twin[0].weight.grad, model[0].weight.grad, rtol=1e-3, atol=1e-2)
    assert_same(list(twin.buffers()), list(model.buffers()), rtol=1e-4, atol=1e-5)
    assert [x._version for x in twin.buffers()] == [x._version for x in model.buffers()]


@pytest.mark.parametrize("trouble", ["a failed check", "an error", "an alias"])
def test_statistics_change_once_when_such_a_replay_is_given_up(trouble):
    def fn(x, mean, variance, other):
        hidden = F.batch_norm(x * 2, mean, variance, training=True).sin()
        return hidden[:, other.long() + 2] * other if x.sum() > 0 else hidden

    def outcome(target, rows, trouble=None):
        torch.manual_seed(rows)
        x, mean, variance = torch.rand(rows, 3), torch.zeros(3), torch.ones(3)
        other = {"an error": variance * 9, "an alias": mean}.get(trouble, torch.zeros(3))
        x = (-x if trouble == "a failed check" else x).requires_grad_()
        try:
            return target(x, mean, variance, other), mean, variance
        except IndexError:
            return None, mean, variance

    compiled = slipstream.compile(fn, dynamic=True)
    for rows in 4, 5, 6:
        outcome(compiled, rows)
    assert "taken 2 times" in slipstream.explain(compiled).traces[0].ir
    assert_same(outcome(compiled, 7, trouble), outcome(fn, 7, trouble), rtol=1e-4, atol=1e-5)


def test_a_write_over_a_saved_result_still_raises():
    def use(out, *_):
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            out.sum().backward()

    both(lambda x, y, z: (x * y).sigmoid().add_(z), use)


def test_work_whose_gradient_nothing_can_ask_for_is_fused():
    fn = lambda x, y, z: (x @ y).erf().cumsum(0).argmax(1)
    assert boxed_calls(both(fn, lambda out, *_: out)) == []
