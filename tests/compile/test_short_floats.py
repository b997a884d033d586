"""bfloat16 and float16: that they fuse, and round where eager does."""

import re

import pytest
import torch
import torch.nn.functional as F

import slipstream
from plans import boxed_calls, steps
from support import assert_replays_like_eager, assert_same, warm

INF = float("inf")
short_floats = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
HAS_NATIVE_PRODUCTS = any(
    has and re.search("bf16|fp16", name) for name, has in torch.cpu.get_capabilities().items()
)


def every_value(dtype, count=1 << 16):
    return (torch.randperm(1 << 16)[:count] - (1 << 15)).short().view(dtype)


def fused(fn, *args):
    compiled = slipstream.compile(fn, fullgraph=True)
    warm(compiled, *args)
    assert boxed_calls(compiled) == []
    return compiled


EXACT = {
    "arithmetic": lambda x, y: (x + y, x - y, x * y, x / y, x * y + x, -x.abs(), x.square(), x**2),
    "numbers": lambda x, y: (x + 0.1, x - 1001, 0.1 - x, x * 0.1, 1001 * x, x / 0.3),
    "comparisons": lambda x, y: (x < y, x == 0.1, x > 0.1, x <= 0.3, x != 1001, x.isfinite()),
    "choices": lambda x, y: (
        x.where(x > y, 0.1),
        x.masked_fill(y < 0, -INF),
        x.clamp(-0.1, 0.3),
        x.maximum(y),
        x.relu(),
        x.floor(),
    ),
    "casts": lambda x, y: (
        x.float() * 0.1,
        (x.float() * y.float()).to(x.dtype),
        (x.double() / 3).to(x.dtype),
        x.half().bfloat16(),
        x.bool(),
        (x > y).to(x.dtype),
        x * (y > 0),
        x + y.float(),
    ),
    "copies": lambda x, y: (
        torch.cat([x, y.float().to(x.dtype)]),
        x.flip(0),
        x.roll(3, 0) + y,
        x.view(8, -1).T.contiguous(),
        x.view(8, -1).triu(2),
        torch.full_like(x, 0.1) - y,
    ),
    "in place": lambda x, y: x.clone().mul_(y).add_(0.1)[::2].div_(y[1::2]) + 1,
}


@short_floats
@pytest.mark.parametrize("count", [1000, 1 << 16])
@pytest.mark.parametrize("name", EXACT)
def test_each_value_gives_what_eager_gives(name, count, dtype):
    x, y = every_value(dtype, count), every_value(dtype, count)
    assert_same(fused(EXACT[name], x, y)(x, y), EXACT[name](x, y), rtol=0, atol=0)


@short_floats
def test_a_number_that_changes_is_rounded_as_a_constant_is(dtype):
    def fn(x, n):
        return x + n, x * n

    x, compiled = every_value(dtype), slipstream.compile(fn, fullgraph=True)
    for n in (0.1, 0.2, 0.3, 0.7, 1001.5):
        assert_same(compiled(x, n), fn(x, n), rtol=0, atol=0)
    assert slipstream.stats(compiled).replays >= 3


def assert_as_exact_as_eager(fn, *args):
    """Against float64, the error is within eager's or within a rounding."""
    compiled = fused(fn, *args)
    got, eager = compiled(*args), fn(*args)
    truth = fn(*(x.double() if x.is_floating_point() else x for x in args))
    assert (got.dtype, got.stride()) == (eager.dtype, eager.stride())
    rounding = torch.finfo(got.dtype).eps / 2 * truth.abs() + 2e-6 * truth.abs().max()
    assert ((got - truth).abs() <= (eager - truth).abs() + rounding).all()
    return compiled


FUNCTIONS = {
    **{
        name: getattr(torch, name)
        for name in ["exp", "expm1", "erf", "sin", "cos", "tanh", "sigmoid"]
    },
    **{name: getattr(F, name) for name in ["silu", "gelu", "leaky_relu", "hardswish"]},
    "rsqrt": lambda x: x.abs().rsqrt(),
    "log": lambda x: x.abs().log(),
    "cube": lambda x: x**3,
    "sum": lambda x: x.sum(0),
    "mean": lambda x: x.mean(-1),
    "max": lambda x: x.max(-1).values,
    "softmax": lambda x: x.softmax(-1),
    "log_softmax": lambda x: x.T.log_softmax(0),
    "layer_norm": lambda x: F.layer_norm(x, x.shape[1:], x[0], x[1]),
    "rms_norm": lambda x: F.rms_norm(x, x.shape[1:], x[0], 1e-5),
    "attention": lambda x: F.scaled_dot_product_attention(*x[:36].view(3, 1, 2, 6, -1)),
}


@short_floats
@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_round_once(name, dtype):
    assert_as_exact_as_eager(FUNCTIONS[name], torch.randn(40, 300).to(dtype))


@short_floats
@pytest.mark.parametrize("rows", [1, 2, 5, 7, 10, 16, 41, 130])
@pytest.mark.parametrize(("depth", "width"), [(3, 2), (75, 37), (200, 5), (1700, 70)])
@pytest.mark.parametrize("is_turned", [False, True])
def test_a_product_reads_its_weight_where_it_lies(is_turned, depth, width, rows, dtype):
    if rows > 16 and HAS_NATIVE_PRODUCTS:
        pytest.skip("PyTorch's own kernel is faster")
    x, bias = torch.randn(rows, depth).to(dtype), torch.randn(width).to(dtype)
    weight = torch.randn((depth, width) if is_turned else (width, depth)).to(dtype)
    product = (lambda x, w, b: torch.addmm(b, x, w)) if is_turned else F.linear
    compiled = assert_as_exact_as_eager(lambda *args: product(*args), x, weight, bias)
    assert re.search(" of (BFloat16|Half)", steps(compiled, "matmul")[0])


@short_floats
def test_batches_of_products_with_any_strides(dtype):
    x, y = torch.randn(3, 4, 9, 20).to(dtype), torch.randn(3, 4, 11, 40).to(dtype)
    assert_as_exact_as_eager(lambda x, y: x @ y[..., ::2].mT, x, y)
    assert_as_exact_as_eager(lambda x, y: x.mT[..., :16, :] @ y[1, :, :9], x, y)
    assert_as_exact_as_eager(lambda x, y: x @ y[1:2].view(4, 22, 20).mT, x, y)


LAYERS = {
    "conv1d": lambda x, w: F.conv1d(x[:, :, 0], w[:, :, 0], w[:, 0, 0, 0]),
    "conv2d": lambda x, w: F.conv2d(x, w, w[:, 0, 0, 0], padding=1),
    "depthwise": lambda x, w: F.conv2d(x, w[:8, :1], stride=2, groups=8),
    "conv3d": lambda x, w: F.conv3d(x[:, None], w[:, None, :2]),
    "max_pool": lambda x, w: F.max_pool2d(x, 3, 2),
    "avg_pool": lambda x, w: F.avg_pool2d(x, 2),
    "group_norm": lambda x, w: F.group_norm(x, 2, w[0, :, 0, 0], w[1, :, 0, 0]),
    "batch_norm": lambda x, w: F.batch_norm(x, w[0, :, 0, 0], w[1, :, 0, 0].abs()),
}


@short_floats
@pytest.mark.parametrize("name", LAYERS)
def test_layers_of_images_round_once(name, dtype):
    if HAS_NATIVE_PRODUCTS and name.startswith(("conv", "depth")):
        pytest.skip("PyTorch's own kernel is faster")
    x, weight = torch.randn(2, 8, 9, 10).to(dtype), torch.randn(12, 8, 3, 3).to(dtype)
    assert_as_exact_as_eager(LAYERS[name], x, weight)


@short_floats
def test_a_batch_norm_in_training_updates_its_statistics(dtype):
    assert_replays_like_eager(
        lambda x, mean, variance: F.batch_norm(x, mean, variance, training=True),
        lambda: tuple(torch.rand(sizes).to(dtype) for sizes in [(5, 3), 3, 3]),
    )


def test_a_product_sees_a_widened_weight_as_it_was():
    def fn(x, weight):
        narrow = weight + 1
        wide = narrow.float()
        narrow.mul_(2)
        other = narrow.float()
        other[0] = 0
        return x @ wide, x @ other

    def make_args():
        return torch.randint(5, (3, 20)).float(), torch.randint(5, (20, 30)).bfloat16()

    assert boxed_calls(assert_replays_like_eager(fn, make_args, rtol=0, atol=0)) == []


@short_floats
@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x.add(x, alpha=0.1),
        lambda x: x + x[0].float() / 3,
        lambda x: x + (x * 1000).long(),
        lambda x: torch.div(0.1, x),
        lambda x: x.div(0.1, rounding_mode="floor"),
        lambda x: x.half() == x.bfloat16()[0],
        lambda x: (x.float() / 3).sum(dtype=x.dtype),
        lambda x: x.lerp(x.flip(0), 0.1),
        lambda x: x.cumsum(0),
    ],
)
def test_what_rounds_on_its_way_is_left_to_aten(fn, dtype):
    compiled = assert_replays_like_eager(fn, lambda: (torch.randn(99).to(dtype),), rtol=0, atol=0)
    assert len(boxed_calls(compiled)) >= 1
