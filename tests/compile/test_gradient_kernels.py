"""Backward passes that run on kernels alone, against ATen and a float64 reference."""

import re

import pytest
import torch
import torch.nn.functional as F

import slipstream
from support import assert_same, replaying, warm
from training import assert_one_transaction, transactions

VIEWS = {"detach", "t", "view", "reshape", "squeeze", "unsqueeze", "transpose", "expand", "slice"}
ULP = torch.finfo(torch.float32).eps

CASES = {
    "smooth": (lambda x: x.tanh() + x.sigmoid() + F.silu(x), [(9, 37)]),
    "gelu": (lambda x: F.gelu(3 * x), [(9, 37)]),
    "gelu_by_tanh": (lambda x: F.gelu(3 * x, approximate="tanh"), [(9, 37)]),
    "rectifiers": (lambda x: x.relu() + F.leaky_relu(x, 0.2), [(9, 37)]),
    "softmax": (lambda x: x.softmax(0) + x.log_softmax(-1), [(9, 37)]),
    "mse_loss": (F.mse_loss, [(9, 37), (9, 37)]),
    "parts": (lambda x: x[:, -1, 1:30:4] * x[:, 0, -8:], [(3, 4, 37)]),
    "linear": (F.linear, [(5, 9, 37), (20, 37), (20,)]),
    "layer_norm": (lambda x, w, b: F.layer_norm(x, (5, 37), w, b), [(9, 5, 37), (5, 37), (5, 37)]),
    "batch_norm": (
        lambda x, w, b: F.batch_norm(x, None, None, w, b, True),
        [(9, 5, 6, 7), (5,), (5,)],
    ),
    "conv1d": (lambda x, w, b: F.conv1d(x, w, b, 2, 3), [(3, 4, 30), (5, 4, 5), (5,)]),
    "conv2d": (
        lambda x, w, b: F.conv2d(x, w, b, padding=1),
        [(4, 16, 9, 12), (24, 16, 3, 3), (24,)],
    ),
    "conv2d_strided": (lambda x, w: F.conv2d(x, w, stride=(2, 3)), [(2, 3, 12, 11), (5, 3, 3, 4)]),
    "conv2d_dilated": (lambda x, w: F.conv2d(x, w, None, 1, 2, 2), [(2, 1, 12, 11), (5, 1, 3, 2)]),
    "conv2d_one_image": (F.conv2d, [(1, 6, 5, 7), (3, 6, 1, 1)]),
    "conv2d_many_images": (F.conv2d, [(19, 2, 33, 33), (3, 2, 2, 2)]),
    "conv2d_grouped": (lambda x, w: F.conv2d(x, w, groups=3), [(2, 6, 7, 8), (12, 2, 3, 3)]),
    "conv2d_depthwise": (lambda x, w: F.conv2d(x, w, groups=5), [(2, 5, 7, 8), (5, 1, 3, 3)]),
    "max_pool": (lambda x: F.max_pool2d(x, 2) * F.max_pool2d(x, 3, 2, 1), [(2, 3, 6, 8)]),
    "average_pool": (
        lambda x: F.avg_pool2d(x, (2, 4)) * F.adaptive_avg_pool2d(x, (3, 2)),
        [(2, 3, 6, 8)],
    ),
    "hardtanh": (F.hardtanh, [(9, 37)]),
    "attention": (
        lambda *heads: F.scaled_dot_product_attention(*heads, is_causal=True),
        [(2, 3, 9, 8)] * 3,
    ),
    "conv3d": (lambda x, w: F.conv3d(x, w, padding=1), [(2, 3, 4, 5, 6), (4, 3, 3, 2, 3)]),
}


@pytest.mark.parametrize("name", CASES)
def test_gradients_are_as_accurate_as_atens(name):
    fn, shapes = CASES[name]
    make = lambda: [torch.randn(shape, requires_grad=True) for shape in shapes]
    seed = torch.randn_like(fn(*make()))

    def run(*leaves):
        return torch.autograd.grad(fn(*leaves), leaves, seed.to(leaves[0].dtype))

    run(*make())  # the first one imports modules
    compiled = slipstream.compile(run, fullgraph=True)
    warm(compiled, *make())
    leaves = make()
    with replaying(compiled):
        ours = compiled(*leaves)
    assert_one_transaction(compiled)
    assert set(re.findall(r"call aten::(\w+)", transactions(compiled)[0])) <= VIEWS
    exact = run(*(leaf.detach().double().requires_grad_() for leaf in leaves))
    for got, aten, want in zip(ours, run(*leaves), exact, strict=True):
        assert got.stride() == aten.stride()
        allowed = max(2 * (aten - want).abs().max(), 4 * ULP * want.abs().max())
        assert (got - want).abs().max() <= allowed


@pytest.mark.parametrize("settings", [(2,), (3, 2, 1), ((2, 4), 1, (1, 2)), (3, 3, 0, 1, True)])
def test_the_indices_of_a_pool(settings):
    def pool(x):
        return F.max_pool2d(x, *settings, return_indices=True)

    def make():
        values = torch.tensor([-float("inf"), -float("inf"), 0, 1, 1, 2, float("nan")])
        return values[torch.randint(len(values), (3, 5, 10, 13))]

    compiled, x = slipstream.compile(pool, fullgraph=True), make()
    warm(compiled, make())
    with replaying(compiled):
        assert_same(compiled(x), pool(x))
    assert "peaks" in slipstream.explain(compiled).traces[0].kernels[-1]
