"""Each operator that has a kernel, against eager, and that the kernel is what ran."""

import pytest
import torch
import torch.nn.functional as F

from plans import boxed_calls
from support import assert_replays_like_eager

INF, NAN = float("inf"), float("nan")
EDGES = torch.tensor([0.0, -0.0, 1.0, -1.0, 0.5, 2.5, 30.0, -30.0, INF, -INF, NAN])


def with_edges(*shape):
    x = 2 * torch.randn(shape)
    return torch.where(torch.rand(shape) < 0.3, EDGES[torch.randint(len(EDGES), shape)], x)


LAYOUTS = {
    "dense": lambda: (with_edges(5, 37), with_edges(5, 37)),
    "broadcast": lambda: (with_edges(4, 3, 70), with_edges(3, 1)),
    "strided": lambda: (with_edges(9, 6).t(), with_edges(6, 20)[:, 1:19:2]),
    "short_rows": lambda: (with_edges(2, 19, 64)[..., 32:], with_edges(19, 32)),
    "scalar": lambda: (with_edges(), with_edges()),
}

POINTWISE = {
    "arithmetic": lambda x, y: (x + y, x - y, x * y, x / y, -x, x.abs(), x.square()),
    "numbers": lambda x, y: (x + 1, 2 - x, x * 0.1, x / 3, 1 / x, x * 0, x + True),
    "alpha": lambda x, y: (x.add(y, alpha=0.3), x.sub(y, alpha=2), torch.rsub(x, y, alpha=3)),
    "ternary": lambda x, y: (x.addcmul(x, y, value=0.5), x.addcdiv(x, y, value=2)),
    "lerp": lambda x, y: (x.lerp(y, 0.25), x.lerp(y, 0.75)),
    "powers": lambda x, y: [x**p for p in (1, 2, 3, 4, 0.5, -0.5, -1, -2)],
    "more_powers": lambda x, y: [x**p for p in (0, 5, -6, 12, 1.5, -1.5, 2.5, 0.3, 40)],
    "any_powers": lambda x, y: (x**y, 2**x, x.exp2(), x.log2(), x.log10()),
    "angles": lambda x, y: (x.tan(), x.asin(), x.acos(), x.atan(), x.atan2(y), x.hypot(y)),
    "degrees": lambda x, y: (x.deg2rad(), x.rad2deg()),
    "specials": lambda x, y: (x.sinh(), x.cosh(), torch.special.ndtr(x), x.xlogy(y)),
    "remainders": lambda x, y: (x % y, x % -0.75, x.fmod(y), x // y, x // 0.1, x.frac()),
    "odd_numbers": lambda x, y: (x.nan_to_num(2), x.fmax(y), x.fmin(y), x.logaddexp(y)),
    "signs": lambda x, y: (x.copysign(y.nan_to_num()), x.div(y, rounding_mode="trunc")),
    "roots": lambda x, y: (x.sqrt(), x.rsqrt(), x.reciprocal()),
    "exponentials": lambda x, y: (x.exp(), x.expm1(), x.log(), x.log1p(), x.erf()),
    "waves": lambda x, y: (x.sin(), x.cos(), (x * 1e7).sin(), (x * 1e30).cos()),
    "rounding": lambda x, y: (x.floor(), x.ceil(), x.round(), x.trunc(), x.sign()),
    "extremes": lambda x, y: (x.maximum(y), x.minimum(y), torch.max(x, y), torch.min(x, y)),
    "clamps": lambda x, y: (x.clamp(-1, 1), x.clamp(max=0), x.clamp_min(y), x.clip(2, 1)),
    "clamps_to_nan": lambda x, y: (x.clamp(NAN, 1), x.clamp(max=NAN), x.clamp(y, y + 1)),
    "smooth": lambda x, y: (x.tanh(), x.sigmoid(), F.silu(x), F.mish(x), F.softplus(x, 2, 5)),
    "gelu": lambda x, y: (F.gelu(x.clamp(-50, 50)), F.gelu(x, approximate="tanh")),
    "rectifiers": lambda x, y: (x.relu(), F.relu6(x), F.leaky_relu(x, 0.2), F.elu(x, 1.5)),
    "units": lambda x, y: (F.selu(x), F.celu(x, 2), F.logsigmoid(x), F.prelu(x, y.flatten()[:1])),
    "hard": lambda x, y: (F.hardtanh(x), F.hardsigmoid(x), F.hardswish(x), F.threshold(x, 1, 7)),
    "comparisons": lambda x, y: (x < y, x <= y, x > y, x >= 1, x == y, x != 0.5),
    "classes": lambda x, y: (x.isnan(), x.isinf(), x.isfinite()),
    "logic": lambda x, y: ((x > 0) & (y > 0), (x > 0) | (y > 0), (x > 0) ^ (y > 0), ~(x > 0)),
    "truthiness": lambda x, y: (x.logical_and(y), x.logical_xor(y), x.logical_not(), x.bool()),
    "bool_arithmetic": lambda x, y: ((x > 0) + (y > 0), (x > 0) * y, (x > 0).float()),
    "choices": lambda x, y: (x.where(y > 0, y), torch.where(x > 0, 1.0, -INF)),
    "masks": lambda x, y: (x.masked_fill(y > 0, -INF), (x > 0).masked_fill(y > 0, True)),
    "fills": lambda x, y: (torch.zeros_like(x), x.new_full((3,), 2.5), torch.ones(2) * x.sum()),
    "in_place": lambda x, y: (x * 2).add_(y).relu_().clamp_(max=5).masked_fill_(y > 1, 3),
}


def check(fn, make_args, **tolerances):
    assert boxed_calls(assert_replays_like_eager(fn, make_args, **tolerances)) == []


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", POINTWISE)
def test_pointwise(name, layout):
    check(POINTWISE[name], LAYOUTS[layout])


@pytest.mark.parametrize("name", [name for name in POINTWISE if name != "choices"])
def test_pointwise_in_float64(name):
    def make_args():
        return with_edges(7, 9).double().t() / 3, with_edges(9, 1).double()

    check(POINTWISE[name], make_args, rtol=1e-13, atol=1e-15)


def test_sums_of_products_round_each_product():
    def fn(a, b, c, d):
        return a * b + c * d, a * c - b * d, a * d + b.abs(), b * c - a.abs()

    check(fn, lambda: [with_edges(5, 37) for _ in range(4)], rtol=0, atol=0)


ROWS = {
    "sums": lambda x: (x.sum(), x.sum(-1), x.sum(0, keepdim=True), x.mean((1, 2)), x.mean()),
    "extremes": lambda x: (x.amax(-1), x.amin((0, 2)), x.max(), x.min()),
    "places": lambda x: (x.argmax(), x.argmin(1), x.max(-1), x.min(0, True), x.round().argmax(-1)),
    "spreads": lambda x: (x.var(), x.std(-1), x.var((0, 2), False), torch.std_mean(x[:2], 1)),
    "norms": lambda x: (x.norm(), x.norm(1, 1), x.norm(INF, (0, 2)), F.normalize(x, dim=-1)),
    "directions": lambda x: (
        F.cosine_similarity(x, x.flip(0)),
        torch._weight_norm(x, x[:, :1, :1].clone()),
    ),
    "group_norm": lambda x: (
        F.group_norm(x, 1),
        F.group_norm(x.repeat(1, 2, 1), 2, x[0, :, 0].repeat(2), x[1, :, 0].repeat(2)),
        F.instance_norm(x, weight=x[0, :, 0]),
    ),
    "running_sums": lambda x: (x.cumsum(-1), x.cumsum(0), (x > 0).cumsum(1)),
    "odd_ones": lambda x: (x.aminmax(dim=1), x.nansum(-1), F.cosine_similarity(x, x[:1], -1)),
    "running_extremes": lambda x: (x.cummax(-1).values, x.cummin(0).values),
    "neighbours": lambda x: (x.diff(), x.diff(2, 0), x[..., :3].cross(x.flip(0)[:, :1, -3:], -1)),
    "more_norms": lambda x: (
        (x.norm(3, 1), x.norm(-INF, 0), torch.linalg.norm(x, dim=-1), torch.linalg.norm(x[0])),
        (F.pairwise_distance(x, x[0]), x.relu().count_nonzero(1)),
    ),
    "products": lambda x: (x.cumprod(-1), x.cumprod(0), x.prod(-1), x.prod(1)),
    "truths": lambda x: ((x > 3).any(-1), (x > -3).all(1), x.all(), (x > 0).amax(0)),
    "softmax": lambda x: (x.softmax(-1), x.softmax(1), x.log_softmax(-1), x.logsumexp(-1)),
    "layer_norm": lambda x: (
        F.layer_norm(x, x.shape[1:]),
        F.layer_norm(x, x.shape[2:], x[0, 0], x[1, 0]),
        F.layer_norm(x, x.shape[2:], None, x[1, 1]),
    ),
    "rms_norm": lambda x: (F.rms_norm(x, x.shape[2:]), F.rms_norm(x, x.shape[2:], x[0, 0], 1e-3)),
}


def with_odd_rows():
    x = torch.randn(3, 4, 21)
    x[2, 0], x[2, 1, 3], x[2, 2, 20], x[2, 3, 5:] = -INF, INF, NAN, -INF
    return (x,)


@pytest.mark.parametrize(
    "make_args",
    [
        with_odd_rows,
        lambda: (torch.randn(5, 2, 3),),
        lambda: (torch.randn(9, 3, 4).mT[::2],),
        lambda: (torch.randn(4, 5, 3).double().permute(2, 0, 1),),
    ],
    ids=["odd_rows", "short_rows", "strided", "float64"],
)
@pytest.mark.parametrize("name", ROWS)
def test_rows(name, make_args):
    check(ROWS[name], make_args)


def test_large_reductions_across_memory():
    def fn(x):
        return x.sum(0), x.mean((0, 2)), x.amax(1), x.mT.amin((0, 1)), x.softmax(1)

    check(
        fn, lambda: (with_edges(37, 11, 1).where(torch.rand(531) < 1e-3, torch.rand(37, 11, 531)),)
    )


def test_integer_arithmetic():
    def fn(a, b, x):
        return (
            (a + 2 * b - 1).abs().clamp(-3, 2**40) ** 2,
            torch.where(a > b, -a, b.maximum(a[0])).masked_fill(x > 1, -100),
            (a.sum(), a.amax(0), a.max(1), a.cumsum(-1), (x > 0).sum(1), a.sign()),
            ((10 * x).long(), (x > 0).long() + a, a.double() / 3, torch.full_like(a, 7)),
        )

    def make_args():
        return *torch.randint(-(2**58), 2**58, (2, 5, 9)), torch.randn(5, 9)

    check(fn, make_args, rtol=0, atol=0)


def test_integer_operators_in_other_types():
    def fn(a, x):
        return a & a[0], ~a, a.int() + 1, a.clone().lt_(x), a.masked_fill(x > 0, 2.5)

    assert_replays_like_eager(fn, lambda: (torch.randint(-9, 9, (3, 4)), torch.randn(3, 4)))


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.bool])
def test_integers_meet_floats_and_small_numbers(dtype):
    def fn(n, x):
        return n * x, n.float(), n / 2, n == 1, n > -3, n < 0.5, n.bool() & (x > 0), n.sin()

    check(fn, lambda: (torch.randint(-4, 5, (3, 41)).to(dtype), torch.randn(41)))


def test_integers_that_floats_cannot_tell_apart():
    def fn(a, b, byte):
        return a == b, a == 2**24, a + 1, a * a, a == 2.0**24, byte == -1, byte < 300

    def make_args():
        a = torch.tensor([2**24, 2**24 + 1, 2**62 + 1])
        return a, a - 1, torch.tensor([255, 44, 43], dtype=torch.uint8)

    assert boxed_calls(assert_replays_like_eager(fn, make_args)) == ["eq", "lt"]


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.bool, torch.int32, torch.int64, torch.float64, torch.complex128]
)
def test_copies(dtype):
    def fn(x, nothing):
        return (
            x.clone(),
            x.mT.contiguous(),
            x.mT.reshape(-1, 3),
            x.repeat(2, 1, 3, 1),
            x.tile(2),
            x.repeat_interleave(3, 1),
            x.mT.repeat_interleave(2),
            torch.cat([x, nothing, x[:, 1:]], 1),
            torch.stack([x, x], -1),
            F.pad(x, (1, 2, 0, 3)),
            x.flip(0, -1),
            x.roll((1, -37), (1, 2)),
            F.pixel_shuffle(torch.cat([x, x]), 2),
            F.pixel_unshuffle(x[:, 1:, 1:], 2),
        )

    def make_args():
        bits = torch.randint(-(2**62), 2**62, (2, 3, 35))
        x = bits > 0 if dtype == torch.bool else bits.to(dtype)
        return x, x.new_empty(0)

    check(fn, make_args, rtol=0, atol=0)


def test_casts_to_float():
    def fn(x, wide):
        return wide.float(), torch.cat([x, x > 0]), torch.ones_like(x).copy_(wide[0])

    check(fn, lambda: (torch.randn(4, 9), torch.randn(2, 9, dtype=torch.float64)), rtol=0, atol=0)


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("affine", [True, False])
def test_batch_norm_in_eval_mode(memory_format, affine):
    norm = torch.nn.BatchNorm2d(5, affine=affine).eval().requires_grad_(False)
    for tensor in (*norm.parameters(), norm.running_mean, norm.running_var):
        tensor.uniform_(0.5, 2)
    check(
        lambda x: norm(x),
        lambda: (torch.randn(2, 5, 7, 7).contiguous(memory_format=memory_format),),
    )


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_pools(memory_format):
    def fn(x):
        return (
            F.max_pool2d(x, 2),
            F.max_pool2d(x.relu(), 3, 2, 1),
            F.max_pool2d(x[0], (1, 3), (2, 1), (0, 1), 2),
            F.max_pool2d(x, 3, 2, ceil_mode=True),
            F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False),
            F.avg_pool2d(x, 2, divisor_override=3),
            F.adaptive_avg_pool2d(x, (3, 7)),
            F.adaptive_avg_pool1d(x[0], 1),
            F.adaptive_max_pool2d(x, (None, 1)),
            F.adaptive_max_pool2d(x, (4, 2)),
            F.dropout(F.adaptive_avg_pool2d(x, 1), training=False, inplace=True),
        )

    check(fn, lambda: (with_edges(2, 3, 9, 14).contiguous(memory_format=memory_format),))


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_resampling(memory_format):
    def fn(x):
        return (
            [F.pad(x, (2, 1, 0, 3), mode) for mode in ("reflect", "replicate", "circular")],
            [F.interpolate(x, scale_factor=factor) for factor in (2, 0.5, 1.7)],
            [F.interpolate(x, size, mode="bilinear") for size in ((4, 30), (5, 9), 1)],
            F.interpolate(x, scale_factor=2, mode="bilinear", align_corners=True),
            F.interpolate(x, scale_factor=1.5, mode="bilinear"),
            F.interpolate(x[0], 21, mode="linear"),
            F.interpolate(x[None], (2, 7, 3)),
            F.interpolate(x[None], scale_factor=2, mode="trilinear"),
        )

    check(fn, lambda: (torch.randn(2, 11, 5, 9).contiguous(memory_format=memory_format),))


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.bool])
def test_triangles(dtype):
    def fn(x):
        return [(x.triu(k), x.mT.tril(k), x.clone().tril_(k)) for k in (-9, -1, 0, 2, 9)]

    check(fn, lambda: (torch.randn(2, 4, 7).mul(9).to(dtype),))


def test_gates_along_channels():
    check(lambda x, w: (F.prelu(x, w), F.glu(x, 1)), lambda: (with_edges(2, 4, 9), torch.randn(4)))


REDUCTIONS = ["none", "mean", "sum"]


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_losses(reduction):
    def fn(x, y):
        losses = [F.l1_loss, F.mse_loss, F.smooth_l1_loss, F.huber_loss, F.binary_cross_entropy]
        return (
            [loss(x, y, reduction=reduction) for loss in losses],
            F.smooth_l1_loss(x, y, reduction=reduction, beta=0.2),
            F.huber_loss(x, y, reduction=reduction, delta=0.2),
            [
                torch.kl_div(x, y.round(), REDUCTIONS.index(reduction), log_target=log)
                for log in (False, True)
            ],
            F.binary_cross_entropy(x.round(), y, y[0], reduction=reduction),
            F.binary_cross_entropy_with_logits(9 * x - 4, y, y[1], None, None, reduction, y[0]),
        )

    check(fn, lambda: (torch.rand(3, 19), torch.rand(3, 19)))


@pytest.mark.parametrize(
    ("equation", "left", "right"),
    [
        ("bhid,bhjd->bhij", (2, 3, 5, 4), (2, 3, 6, 4)),
        ("b i h d, b j h d -> h j b i", (2, 5, 3, 4), (2, 6, 3, 4)),
        ("...ij,jk->...k i", (2, 3, 5, 4), (4, 6)),
        ("abc,cb->a", (2, 3, 4), (4, 3)),
        ("i,i->", (7,), (7,)),
        ("bi,jb->ijb", (2, 3), (4, 2)),
    ],
)
def test_einsum(equation, left, right):
    check(
        lambda a, b: torch.einsum(equation, a, b), lambda: (torch.randn(left), torch.randn(right))
    )


@pytest.mark.parametrize(
    "options", [{}, {"num_layers": 2, "bidirectional": True}, {"batch_first": True, "bias": False}]
)
@pytest.mark.parametrize("kind", [torch.nn.LSTM, torch.nn.GRU])
def test_recurrent_layers(kind, options):
    layer = kind(5, 9, **options).eval().requires_grad_(False)
    check(lambda x: layer(x, layer(x)[1]), lambda: (torch.randn(4, 3, 5),))


@pytest.mark.parametrize("kind", [torch.nn.LSTMCell, torch.nn.GRUCell])
def test_recurrent_cells(kind):
    cell = kind(5, 9).requires_grad_(False)
    check(lambda x: cell(x, cell(x)), lambda: (torch.randn(3, 5),))


def test_lookups():
    def fn(table, ids):
        return F.embedding(ids, table) + 1, table.index_select(0, ids[:, 0])

    check(fn, lambda: (torch.randn(20, 40)[:, 3:16], torch.randint(20, (2, 6))))


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.bool])
def test_indexing(dtype):
    def fn(x, i, j):
        return (
            x[i],
            x[:, -1 - j],
            x[i[:, :1], j],
            x[j, :, j],
            x.mT[i, j, j],
            x.index_select(-1, j),
            x.gather(1, i.expand(3, 2, 4)),
        )

    def make_args():
        x = torch.randn(4, 5, 6).mul(9).to(dtype)
        return x, torch.randint(4, (2, 4)), torch.randint(4, (4,))

    check(fn, make_args)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_small_linear_algebra(dtype):
    def fn(a, b):
        solve = torch.linalg.solve
        return (
            (solve(a[0], b[0]), solve(a, b), solve(a, b[..., 0]), solve(a[0], b[0, :, 0])),
            (solve(a[0], b), solve(a, b.mT, left=False), torch.linalg.inv(a), a[0].inverse()),
            (a @ b, F.linear(b.mT, a[0], a[1, 0])),
        )

    def make_args():
        a = torch.randn(2, 5, 5, dtype=dtype) + 9 * torch.eye(5)[torch.randperm(5)]
        return a, torch.randn(2, 5, 3, dtype=dtype)

    check(fn, make_args)


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_convolutions(memory_format):
    def fn(x, weight, bias):
        return (
            F.conv2d(x, weight, bias, padding="same", dilation=(1, 2)),
            F.conv2d(x[0], weight[:4, :1], None, 2, 1, groups=4),
            F.conv2d(x.mean((2, 3), keepdim=True), weight[:, :, :1, :1], bias),
            F.conv1d(x[:, :, 0], weight[:, :, 0], bias, padding="valid"),
            F.conv3d(x[None].transpose(1, 2), weight[:, :, None], bias, (1, 2, 1), 1),
            F.conv_transpose2d(x, weight.transpose(0, 1), bias, 2, 1, 1),
        )

    def make_args():
        x = torch.randn(2, 4, 9, 11).contiguous(memory_format=memory_format)
        return x, torch.randn(6, 4, 3, 3) / 6, torch.randn(6)

    check(fn, make_args)


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((7,), (7,)),
        ((7,), (7, 5)),
        ((5, 7), (7,)),
        ((5, 7), (7, 1)),
        ((3, 1, 7), (7, 5)),
        ((7,), (2, 7, 5)),
        ((5, 7), (2, 3, 7, 4)),
        ((2, 1, 5, 7), (3, 7, 4)),
    ],
)
def test_matmul(left, right):
    check(lambda a, b: (a @ b).tanh(), lambda: (torch.randn(left), torch.randn(right)))


def test_products_with_addends_and_strides():
    def fn(x, weight, bias):
        return (
            F.linear(x, weight, bias),
            F.linear(x.transpose(0, 1), weight),
            F.linear(x[0, 0], weight, bias[:1]),
            torch.addmm(bias, x[0], weight.t()),
            torch.addmm(x[0, :, :6], x[1], weight.t()),
            torch.addmv(bias, weight, x[0, 0]),
            torch.baddbmm(bias[:4], x, x.mT),
        )

    check(fn, lambda: (torch.randn(3, 4, 9), torch.randn(6, 9), torch.randn(6)))


def test_attention():
    def fn(q, k, v, mask):
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        attend = F.scaled_dot_product_attention
        return (
            attend(q, k, v, is_causal=True, enable_gqa=True),
            attend(q, k, v, mask > 0, enable_gqa=True),
            attend(q[0, :2], k[0], v[0], mask[0], scale=0.3),
        )

    def make_args():
        k, v = torch.randn(2, 2, 11, 2, 16)
        return torch.randn(2, 11, 4, 16), k, v, torch.randn(2, 1, 11, 11)

    check(fn, make_args)
