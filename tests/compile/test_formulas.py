"""Formulas in every type and layout: that they agree with eager, and what they never store."""

import re

import pytest
import torch
import torch.nn.functional as F

import slipstream
from plans import boxed_calls, steps
from slipstream import _core
from support import assert_replays_like_eager, warm

INF, NAN = float("inf"), float("nan")
REALS = [torch.float32, torch.float64]
INTEGERS = [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8]


def check(fn, make_args, **tolerances):
    compiled = assert_replays_like_eager(fn, make_args, **tolerances)
    assert boxed_calls(compiled) == []
    return compiled


@pytest.fixture
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def arena_bytes(compiled):
    return int(re.search(r"(\d+) bytes of arena", _core.describe(compiled))[1])


def whole(*shape, dtype=torch.float32):
    """Small whole numbers, whose sums are exact in any order."""
    return torch.randint(-4, 5, shape).to(dtype)


def any_bits(*shape, dtype):
    limits = torch.iinfo(dtype)
    edges = torch.tensor([limits.min, limits.max, 0, 1, -1]).to(dtype)
    x = torch.randint(limits.min, limits.max, shape, dtype=dtype)
    return torch.where(torch.rand(shape) < 0.3, edges[torch.randint(5, shape)], x)


@pytest.mark.skipif(
    torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"), reason="needs AVX2"
)
@pytest.mark.parametrize(("size", "generated"), [(100, False), (10_000, True)])
def test_only_a_large_loop_gets_machine_code(size, generated):
    compiled = check(lambda x: (x * x + 1).sqrt(), lambda: (torch.randn(size),))
    assert ("generated loop" in _core.describe(compiled)) == generated


# ---- Types ----


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers_wrap_as_in_eager(dtype):
    def fn(a, b):
        count = b & 127
        return (
            (a + b, a - 3 * b, -a, a.abs(), a**3, a.add(b, alpha=5), (a * b).maximum(b) >= a + 1),
            (a & b, a | 9, a ^ b, ~a, a << 3, a >> 2, a << count, a >> count),
            (a // 8, a % 16, a // 7, a % 7, a.fmod(5), a.div(3, rounding_mode="trunc")),
            (a // (count | 1), a % b.where(b.abs() > 1, 3)),
            (a.sum(), a.amax(0), a.argmin(1), a.prod(1), a.cumsum(1), (a * b).float(), a.long()),
            ((a + b).to(torch.int8) + 1, (a * b).to(torch.uint8) // 2, a.int() * 77),
        )

    check(fn, lambda: [any_bits(7, 45, dtype=dtype) for _ in "ab"], rtol=0, atol=0)


def test_an_integer_divisor_of_zero_raises():
    compiled = slipstream.compile(lambda a, b: a % b + 1, fullgraph=True)
    warm(compiled, torch.arange(9), torch.arange(9) + 1)
    assert boxed_calls(compiled) == []
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        compiled(torch.arange(9), torch.arange(9))


def test_types_mix_as_in_eager():
    def fn(byte, long, single, double):
        third = (byte / 3).double() * double + single
        return third, (byte + long) * single, (single > double) | (byte == long), (third * 9).int()

    def make_args():
        return (
            whole(90, 130).byte(),
            whole(130).long(),
            torch.randn(90, 1),
            torch.randn(130).double(),
        )

    check(fn, make_args, rtol=0, atol=0)


def test_logic_joins_a_loop_of_any_type():
    compiled = check(
        lambda a: ((a == 3) | ((a > 0) & ~(a == 2))).long(), lambda: (whole(99).long(),)
    )
    assert len(steps(compiled, "loop")) == 1


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128])
@pytest.mark.parametrize("size", [5, 900])
def test_complex_numbers(dtype, size):
    def fn(z, w, x):
        return (
            (z + w, z - 2 * w, 1 - z, z * w * x, 1j * x * z, z / w, z / (1 + x * x), -z, z**2),
            (z.abs(), z.angle(), (1j * x).exp(), torch.polar(x.abs(), x), torch.complex(x, -x) * w),
            (z.real * w.imag, torch.where(x > 0, z, w), z.sum(0), z.clone().mul_(w).add_(x)),
        )

    def make_args():
        return *torch.randn(2, 3, size, dtype=dtype), torch.randn(size, dtype=dtype.to_real())

    check(fn, make_args)


def test_complex_numbers_that_are_not_finite():
    def make_args():
        parts = torch.tensor([0.0, 1.5, -2, INF, -INF, NAN], dtype=torch.float64)
        z = torch.view_as_complex(torch.cartesian_prod(parts, parts))
        return z[:, None], z

    check(
        lambda z, w: [torch.view_as_real(y) * 1 for y in (z + w, z * w, z * 2, z / w, z / w.real)],
        make_args,
    )


@pytest.mark.parametrize(
    ("m", "k", "n"), [(1, 1, 1), (50, 2, 32), (32, 300, 33), (203, 32, 1), (2, 40, 9)]
)
def test_products_in_float64(m, k, n):
    def fn(a, b):
        return [x @ y for x in (a, a.mT.contiguous().mT) for y in (b, b.mT.contiguous().mT)]

    check(fn, lambda: (whole(2, m, k).double(), whole(k, n).double()), rtol=0, atol=0)


# ---- Short dimensions and reductions ----


@pytest.mark.parametrize("dtype", REALS)
@pytest.mark.parametrize("components", [2, 3, 4, 7])
def test_a_broadcast_that_is_only_summed_is_never_stored(components, dtype):
    def fn(x, y):
        offset = x[:, None] - y
        distance = offset.square().sum(-1)
        return (offset * distance[..., None]).sum(1), distance.argmin(1)

    compiled = check(
        fn, lambda: [whole(n, components, dtype=dtype) for n in (150, 131)], rtol=0, atol=0
    )
    assert arena_bytes(compiled) < 150 * 131
    assert steps(compiled, "loop")[0].startswith("loop [150, 131]")


@pytest.mark.parametrize("planes", [2, 5, 9])
def test_a_sum_over_a_few_planes_is_one_loop(planes):
    def fn(x, weights):
        y = x * weights[:, None, None]
        return y - (y + 1).sum(1, keepdim=True) * y.amax(1, keepdim=True)

    compiled = check(fn, lambda: (whole(2, planes, 30, 41), whole(planes)), rtol=0, atol=0)
    assert steps(compiled, "reduce") == []


def test_a_matrix_for_each_point():
    def fn(m, p):
        turned = (m[:, :, :, None] * m[:, None]).sum(2)
        return (turned * p[:, None]).sum(-1).flip(-1) + p

    check(fn, lambda: (whole(700, 3, 3), whole(700, 3)), rtol=0, atol=0)


def test_components_are_taken_apart_and_put_together_in_one_loop():
    def fn(p):
        x, y, z = (p * 2).unbind(-1)
        return F.normalize(torch.stack([y * z, z + x, x - y], -1), dim=-1)

    assert len(steps(check(fn, lambda: (torch.randn(1500, 3),)), "loop")) == 1


@pytest.mark.parametrize("dtype", [*REALS, torch.int64, torch.int32])
@pytest.mark.parametrize(
    "shape", [(13, 5, 7), (3, 70, 65), (2100, 3, 16), (2, 36000, 3), (77, 1031, 2)]
)
def test_reductions_over_any_dimensions(shape, dtype):
    def fn(x):
        y = x + 1
        return [
            (y.sum(dims), x.amax(dims), y.amin(dims))
            for dims in (0, 1, 2, (0, 1), (0, 2), (1, 2), (0, 1, 2))
        ], [(x.argmax(dim), y.min(dim), x.long().prod(dim)) for dim in range(3)]

    check(fn, lambda: (whole(*shape, dtype=dtype),), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", REALS)
def test_a_spread_far_from_zero(dtype):
    check(
        lambda x: (x.std(0), x.var(1), x.std()), lambda: (1e4 + torch.randn(301, 77, dtype=dtype),)
    )


def test_a_long_sum_is_taken_in_parts_as_its_terms_are_made():
    compiled = check(lambda x: ((x * x).sum(), (x + 1).sum(0)), lambda: (whole(2000, 100),))
    assert arena_bytes(compiled) < 2000 * 100


# ---- Index maps ----

STENCILS = {
    "rolls": lambda u: u.roll(1, 0) + u.roll(-2, 1) * u.roll((3, 1), (0, -1)) - u,
    "padding": lambda u: (p := F.pad(u, (1, 1, 2, 0), value=2))[..., 2:, 2:] * p[..., :-2, :-2],
    "cat": lambda u: torch.cat([u[..., 5:], u[..., 1:10:2]], -1) * u[..., :1],
    "stack": lambda u: torch.stack([u, u.flip(0)]) + u,
}


@pytest.mark.parametrize("dtype", [*REALS, torch.int64])
@pytest.mark.parametrize("shape", [(200, 37), (9, 1500), (11, 13, 40), (3, 21, 131)])
@pytest.mark.parametrize("name", STENCILS)
def test_index_maps_cost_no_copy(name, shape, dtype):
    compiled = check(STENCILS[name], lambda: (whole(*shape, dtype=dtype),), rtol=0, atol=0)
    assert len(steps(compiled, "loop")) == 1
    assert arena_bytes(compiled) == 0


def test_an_index_map_sees_its_source_as_it_was():
    def fn(u):
        v = u * 2
        before = v.roll(1, 1)
        v += v.roll(1, 0)
        return v, before - v

    check(fn, lambda: (whole(90, 80),), rtol=0, atol=0)


@pytest.mark.parametrize("mode", ["reflect", "replicate", "circular"])
@pytest.mark.parametrize("shape", [(2, 5, 4), (1, 70, 50), (2, 19, 150)])
def test_borders_in_float64(mode, shape):
    def fn(u):
        p = F.pad(u, (1, 1, 2, 0), mode)
        return (
            p[:, 2:, 2:] - p[:, :-2, :-2],
            F.pad(u, (0, 3), mode),
            F.pad(u[None], (1,) * 4 + (0, 0), mode),
        )

    check(fn, lambda: (torch.randn(shape, dtype=torch.float64),), rtol=0, atol=0)


@pytest.mark.usefixtures("one_thread")
@pytest.mark.parametrize("shape", [(30011,), (301, 47), (67, 19, 23)])
def test_a_stencil_in_place_is_one_pass(shape):
    middle, before, after = (
        (part,) * len(shape) for part in (slice(2, -1), slice(-3), slice(3, None))
    )

    def fn(u):
        u[middle] += 3 * u[before] - u[after]

    compiled = assert_replays_like_eager(fn, lambda: (whole(*shape),), rtol=0, atol=0)
    assert steps(compiled, "band")[0].endswith("behind")
    assert arena_bytes(compiled) == 0


# ---- Gathers and scatters ----


@pytest.mark.parametrize("dtype", [*REALS, torch.int64])
@pytest.mark.parametrize("width", [1, 5, 37])
def test_scatters(width, dtype):
    def fn(x, rows, values, places):
        put = x.clone()
        put[rows - 9] = values
        put[:, places[0, :1]] += 1
        put[put > 3] = 0
        return (
            put,
            x.index_add(0, rows.int(), values, alpha=2),
            x.index_copy(0, rows[:1], values[:1]),
            x.index_put((rows,), values[0], accumulate=True),
            x.scatter_add(0, rows[:, None].expand_as(values), values),
            x.scatter(1, places, values),
            x.scatter(-1, places, 7),
            F.one_hot(rows, 9),
        )

    def make_args():
        x, values = whole(9, width, dtype=dtype), whole(20, width, dtype=dtype)
        return x, torch.randint(9, (20,)), values, torch.randint(width, (8, width))

    check(fn, make_args, rtol=0, atol=0)


def pass_messages(nodes, edges):
    return torch.zeros_like(nodes).index_add(
        0, edges[1], (nodes[edges[0]] - nodes[edges[1]]).relu()
    )


@pytest.mark.usefixtures("one_thread")
@pytest.mark.parametrize("width", [5, 24])
def test_messages_are_never_stored(width):
    compiled = check(pass_messages, lambda: (whole(50, width), torch.randint(50, (2, 3000))))
    assert arena_bytes(compiled) == 3000 * 8 * len(steps(compiled, "locate"))


ROWS = {
    "negative": lambda x, i, w: (x[i - 40] * w).sum(1),
    "strided": lambda x, i, w: (
        x[::2].index_select(0, i // 2) + x.flip(0)[i.view(2, -1).T.flatten()]
    ),
    "batched": lambda x, i, w: x.view(2, 20, -1)[:, i // 2] * w,
    "heads": lambda x, i, w: x.view(40, 2, -1)[i] * w[:, None, :1].expand(-1, 2, 1).contiguous(),
    "assigned": lambda x, i, w: torch.ones_like(x).index_copy(0, i, x[i] * 2 + 1),
    "added": lambda x, i, w: x.index_add(0, i, x[i.flip(0)].abs() * w),
    "added_to_source": lambda x, i, w: (y := x + 1).index_add_(0, i, y[i.flip(0)] * w),
}


@pytest.mark.usefixtures("one_thread")
@pytest.mark.parametrize("dtype", [*REALS, torch.int32])
@pytest.mark.parametrize("width", [38, 300])
@pytest.mark.parametrize("name", ROWS)
def test_loops_reach_the_rows_of_a_table_where_they_lie(name, width, dtype):
    def make_args():
        return whole(40, width, dtype=dtype), torch.randint(40, (202,)), whole(202, 1, dtype=dtype)

    assert steps(check(ROWS[name], make_args, rtol=0, atol=0), "locate")


def test_a_gather_sees_its_table_as_it_was():
    def fn(x, rows):
        table = x * 2
        picked = table[rows]
        table += 1
        return picked * table.sum()

    check(fn, lambda: (whole(40, 32), torch.randint(40, (300,))), rtol=0, atol=0)


@pytest.mark.usefixtures("one_thread")
@pytest.mark.parametrize("bad", [(0, 50), (0, -51), (1, -1)])
def test_a_bad_index_in_a_band_raises(bad):
    nodes, edges = whole(50, 24), torch.randint(50, (2, 3000))
    compiled = slipstream.compile(pass_messages, fullgraph=True)
    warm(compiled, nodes, edges)
    edges[bad[0], -1] = bad[1]
    with pytest.raises((IndexError, RuntimeError)) as in_eager:
        pass_messages(nodes, edges)
    with pytest.raises(in_eager.type, match=re.escape(str(in_eager.value))):
        compiled(nodes, edges)


@pytest.mark.parametrize("dtype", REALS)
@pytest.mark.parametrize("width", [3, 16, 125])
@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_embedding_bags(mode, width, dtype):
    def fn(table, ids, offsets, weights):
        bag = lambda *args, **options: F.embedding_bag(*args, mode=mode, **options)
        return (
            bag(ids, table, offsets[:-1], per_sample_weights=weights if mode == "sum" else None),
            bag(ids.int(), table, offsets.int(), include_last_offset=True),
            bag(ids, table, offsets, padding_idx=-2),
            bag(ids.view(6, 5), table),
        )

    def make_args():
        table, weights = torch.randn(7, width, dtype=dtype), torch.randn(30, dtype=dtype)
        return table, torch.randint(7, (30,)), torch.tensor([0, 0, 1, 9, 9, 22, 30]), weights

    check(fn, make_args)


@pytest.mark.parametrize(
    ("ids", "offsets"), [([0, 7], [0, 1]), ([-1, 0], [0, 1]), ([0, 1], [1, 1]), ([0, 1], [0, 3])]
)
def test_a_bad_bag_raises(ids, offsets):
    table = torch.randn(7, 4)
    fn = lambda ids, offsets: F.embedding_bag(ids, table, offsets)
    compiled = slipstream.compile(fn, fullgraph=True)
    warm(compiled, torch.tensor([0, 1]), torch.tensor([0, 1]))
    with pytest.raises((IndexError, RuntimeError)) as in_eager:
        fn(torch.tensor(ids), torch.tensor(offsets))
    with pytest.raises(in_eager.type, match=re.escape(str(in_eager.value))):
        compiled(torch.tensor(ids), torch.tensor(offsets))


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@pytest.mark.parametrize("shape", [(5,), (9, 5), (3, 5, 4, 2)])
def test_losses_of_classes(shape, reduction):
    def fn(scores, target, weight):
        return [
            loss(scores, target, given, ignore_index=ignored, reduction=reduction)
            for loss in (F.cross_entropy, F.nll_loss)
            for given, ignored in ((None, -100), (weight, 2))
        ]

    def make_args():
        samples = shape[:1] + shape[2:] if len(shape) > 1 else ()
        return torch.randn(shape), torch.randint(5, samples), torch.rand(5)

    check(fn, make_args)


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.float32, torch.float64])
def test_membership_of_a_few_numbers_is_a_loop(dtype):
    def fn(x, few):
        return torch.isin(x, few), torch.isin(x.T, few[0]), torch.isin(x[0, 0], few, invert=True)

    def make_args():
        return torch.randint(9, (5, 40)).to(dtype), torch.randint(9, (3,)).to(dtype)

    assert boxed_calls(assert_replays_like_eager(fn, make_args)) == []


@pytest.mark.usefixtures("one_thread")
@pytest.mark.parametrize("width", [1, 32])
def test_a_loop_after_a_scatter_sees_all_of_it(width):
    def fn(x, order):
        places = order[:, None].expand_as(x)
        return x.scatter(0, places, x) * x, x.index_add(0, order, x + 1).relu()

    assert_replays_like_eager(fn, lambda: (torch.randn(20_000, width), torch.randperm(20_000)))


def test_a_power_too_small_for_a_float_is_not_zero():
    assert_replays_like_eager(lambda x: x**1e-46, lambda: (torch.arange(3.0),))
