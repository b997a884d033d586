"""Dtypes and edge values that a rewrite or a fused kernel gets wrong."""

import torch

from parity.kit import T, attempt, case, feed, repeat

INF, NAN = float("inf"), float("nan")


@case(replays=True)
def type_promotion_follows_the_inputs(compile):
    f = compile(lambda a, b: (a + b, a * 2, a * 2.5, torch.where(a > b, a, b), a.sum()))
    pairs = [
        (T(3), T(3)),
        (T(3), torch.tensor(2.0, dtype=torch.float64)),
        (T(3), T(3, dtype=torch.float64)),
        (torch.arange(3, dtype=torch.uint8), torch.arange(3, dtype=torch.int8)),
        (T(3, dtype=torch.float16), T(3, dtype=torch.bfloat16)),
    ]
    return [repeat(f, a, b) for a, b in pairs]


@case(replays=True)
def integer_division_signs_and_zero(compile):
    f = compile(lambda a, b: (a // b, a % b, a.fmod(b), a.div(b, rounding_mode="trunc"), a / b))
    a = torch.tensor([7, -7, 7, -7])
    obs = repeat(f, a, torch.tensor([2, 2, 3, 3])) + repeat(f, a, torch.tensor([-2, -2, 2, -3]))
    return obs + [attempt(f, a, torch.tensor([1, 0, 1, 1]))]


@case(replays=True)
def narrow_integers_wrap_at_each_step(compile):
    f = compile(lambda x: ((x * 3) // 3, x + 100 > x, (x - 5).long(), x.sum()))
    obs = repeat(f, torch.tensor([6, 7, 8], dtype=torch.uint8))
    return obs + repeat(f, torch.tensor([200, 255, 0], dtype=torch.uint8))


def python_integers_do_not_wrap(compile):
    f = compile(lambda x, n: (x + (n * n) % 7, n * n, -n // 4, n << 40))
    return [feed(f, n) for n in (3, 5, 2**33 + 1, 2**70 + 1)]


@case(replays=True)
def nan_and_inf_through_max_min_clamp(compile):
    def extremes(x):
        zero = torch.zeros_like(x)
        return (
            x.max(),
            x.amin(0),
            x.clamp(-1, 1),
            x.relu(),
            x.maximum(zero),
            zero.minimum(x),
            x.fmax(zero),
        )

    f = compile(extremes)
    return feed(f, shape=(20,)) + repeat(f, torch.tensor([1.0, NAN, -INF, INF, -2.0] * 4))


@case(replays=True)
def softmax_of_masked_and_huge_rows(compile):
    f = compile(lambda x: (x.softmax(-1), x.log_softmax(-1), x.logsumexp(-1)))
    rows = torch.tensor([[-INF, -INF, -INF], [1e30, 0.0, -INF], [INF, 0.0, 1.0], [NAN, 0.0, 0.0]])
    return feed(f, shape=(4, 3)) + repeat(f, rows)


@case(replays=True)
def algebraic_identities_do_not_hold(compile):
    f = compile(
        lambda x: (x * 0, x - x, x / x, x == x, 1 / (x + 0.0), (x + 1e8) - 1e8, x.exp().log())
    )
    return feed(f, shape=(5,)) + repeat(f, torch.tensor([NAN, INF, -0.0, 1.0, 200.0]))


@case(replays=True)
def half_precision_rounds_after_each_op(compile):
    f = compile(lambda x: ((x + 4096) - 4096, (x * 60000) / 60000))
    values = torch.tensor([0.75, 1.5, 3.0])
    return [repeat(f, values.to(dtype)) for dtype in (torch.float32, torch.float16, torch.bfloat16)]


@case(replays=True)
def empty_reductions(compile):
    total = compile(lambda x: (x.sum(), x.prod(), x.mean(), (x > 0).all(), (x > 0).any()))
    peak = compile(lambda x: x.amax(0))
    obs = feed(total, shape=(3,)) + feed(peak, shape=(3,))
    return obs + feed(total, shape=(0,)) + [attempt(peak, T(0))]
