"""Operands that eager's operators take, or raise for, and that a lowering might not foresee."""

import torch
import torch.nn.functional as F

from parity.kit import CALLS, T, attempt, case, repeat

aten = torch.ops.aten
MANY = 24


def many(fn, *args):
    return [attempt(fn, *args) for _ in range(MANY)]


def each(compile, *calls):
    """Compiles the function of each `(function, *arguments)`, and calls it with those."""
    return [repeat(compile(lambda *args: fn(*args)), *args) for fn, *args in calls]


def constant_rows(*shape, dtype=torch.float32):
    return [torch.full(shape, 0.1 * call**3, dtype=dtype) for call in range(1, 2 * CALLS)]


@case(replays=True)
def layer_norm_of_a_constant_row_is_zero(compile):
    norm = compile(lambda x: F.layer_norm(x, (768,), eps=1e-12))
    rows = (torch.full((2, 768), 0.1 * call) for call in range(1, 2 * CALLS))
    return [norm(x).abs().max().item() for x in rows]


@case(replays=True)
def constant_rows_have_no_spread(compile):
    def spreads(x):
        return (
            F.layer_norm(x, x.shape[-1:], eps=1e-12),
            F.layer_norm(x.mT, x.mT.shape[-1:], eps=1e-12),
            F.layer_norm(x, x.shape[1:], eps=1e-12),
            torch.native_layer_norm(x, x.shape[-1:], None, None, 1e-12)[0],
            F.group_norm(x, 2, eps=1e-12),
            (x.var(-1), x.std(0), x.var()),
            (torch.var_mean(x, -1)[1] - x[..., 0]) * 1e12,
            (torch.std_mean(x, 1)[1] - x[:, 0]) * 1e12,
        )

    sizes = [(2, 6, 3), (2, 6, 77), (3, 2, 1031)]
    batches = [constant_rows(*size) for size in sizes] + [
        constant_rows(2, 6, 7, dtype=torch.double)
    ]
    compiled = [compile(lambda x: spreads(x)) for _ in batches]
    return [[f(x) for x in batch] for f, batch in zip(compiled, batches)]


@case(replays=True)
def norms_along_channels_round_a_constant_row_as_in_eager(compile):
    def norms(x, weight, bias, eps):
        return (
            F.group_norm(x, 2, weight, bias, eps),
            F.group_norm(x, 3, None, bias, eps),
            F.instance_norm(x, eps=eps),
            F.instance_norm(x, weight=weight, bias=bias, eps=0.0),
            F.batch_norm(x, None, None, weight, bias, True, eps=eps),
            F.batch_norm(x, x[0, :, 0] + 0, weight * 0, weight, bias, eps=eps),
            F.batch_norm(x[..., ::2], x[0, :, 0] + 0, weight * 0, weight, bias, eps=eps),
        )

    seen, weight, bias = [], T(6).abs(), T(6)
    for eps in (1e-5, 1e-6, 1e-12):
        f = compile(lambda *args: norms(*args))
        seen += [f(x, weight, bias, eps) for x in constant_rows(2, 6, 37)]
    return seen


@case()
def weight_norm_takes_flat_lengths(compile):
    return many(compile(lambda v, g: torch._weight_norm(v, g, 0)), T(4, 4), T(4))


@case(replays=True)
def weight_norm_takes_lengths_of_any_shape(compile):
    return each(
        compile,
        (torch._weight_norm, T(4, 4), T(1, 4), 0),
        (torch._weight_norm, T(4, 4), T(4, 1), 1),
        (torch._weight_norm, T(4, 3, 4), T(2, 2).T, 0),
        (torch._weight_norm, T(4, 3, 4), T(4), 1),
        (torch._weight_norm, T(4), T(4), 0),
    )


@case(replays=True)
def norms_take_parameters_of_any_shape(compile):
    def batch_norm(x, weight, bias, training):
        return F.batch_norm(x, torch.zeros(4), torch.ones(4), weight, bias, training)

    return each(
        compile,
        (batch_norm, T(4, 4, 4), T(4, 1), T(1, 4), False),
        (batch_norm, T(4, 4, 4), T(2, 2), None, False),
        (batch_norm, T(4, 4, 4), T(4, 1), T(4, 1, 1), True),
        (batch_norm, T(4, 4), T(4, 1), T(4, 1), True),
        (batch_norm, T(4, 1, 4).expand(4, 4, 4), T(4), T(4), True),
        (F.instance_norm, T(2, 1, 5), None, None, T(1)[0], T(1)[0]),
    )


@case(replays=True)
def recurrent_layers_broadcast_their_operands(compile):
    x, h = T(3, 5), T(3, 2)
    layer = lambda x, h, *weights: torch.gru(x, h, weights, False, 1, 0.0, False, False, False)
    calls = (
        (torch.gru_cell, x, h, T(6, 5), T(6, 2), T(1), T(3, 6)),
        (torch.gru_cell, x, h, T(6, 5), T(3, 2), T(6), T(3)),
        (torch.lstm_cell, x, (h, h), T(8, 5), T(8, 2), T(1)[0], T(3, 1)),
        (torch.lstm_cell, x, (h, h), T(1, 5), T(8, 2)),
        (layer, T(4, 1, 5), T(1, 3, 2), T(6, 5), T(6, 2)),
    )
    return [many(compile(lambda *args, fn=fn: fn(*args)), *args) for fn, *args in calls]


@case(replays=True)
def products_take_unusual_addends(compile):
    return each(
        compile,
        (F.linear, T(3, 1, 5), T(2, 5), T(3, 1)),
        (F.linear, T(2, 3, 5), T(4, 5), T(6, 1)),
        (F.linear, T(2, 3, 5), T(4, 5), T(1)[0]),
        (torch.addmv, T(1), T(4, 5), T(5)),
    )


@case(replays=True)
def losses_take_what_their_wrappers_refuse(compile):
    p, bytes = T(3, 1).sigmoid(), torch.tensor([0, 1, 2], dtype=torch.uint8)
    return each(
        compile,
        (aten.binary_cross_entropy, p, T(3).sigmoid()),
        (aten.l1_loss, T(3), T(3), 3),
        (aten.mse_loss, T(3, 1), T(3)),
        (aten.binary_cross_entropy_with_logits, T(3), T(3), None, bytes),
    )


@case(replays=True)
def gradient_operators_broadcast(compile):
    mean, rstd = T(3, 1), T(3, 1).abs()
    of_norm = lambda *args: aten.native_layer_norm_backward(*args, None, None, [True, False, False])
    return each(
        compile,
        (aten.slice_backward, T(1, 3), [6, 3], 0, 1, 5, 2),
        (aten.slice_backward, T(3), [6, 3], 0, -4, 99, 1),
        (aten.slice_backward, T(1, 3), [6, 3], 0, 2, 99, 2**40),
        (aten.select_backward, T(1), [6, 3], 0, -1),
        (of_norm, T(3, 3), T(3, 3), [3], mean.flatten(), rstd),
        (of_norm, T(3, 3), T(3, 3), [3], mean.T, rstd.T),
    )


@case(replays=True)
def pool_to_one_pixel_takes_any_rank(compile):
    shapes = [(3, 4), (2, 2, 2, 3, 4), (2, 2, 2, 3, 1, 4), (2, 2, 2, 3, 4, 5)]
    return each(compile, *[(aten.adaptive_avg_pool2d, T(*shape), (1, 1)) for shape in shapes])


@case(replays=True)
def triangles_take_any_diagonal(compile):
    return each(compile, *[(torch.triu, T(3, 4), k) for k in (2**62, -(2**62), 4, -3, 3, -2)])


@case()
def bool_add_with_negative_alpha(compile):
    f = compile(lambda x: x.add_(x, alpha=-1))
    return [attempt(f, torch.tensor([True, False])) for _ in range(CALLS)]


@case(replays=True)
def numbers_take_the_type_of_a_tensor_first(compile):
    truths, bytes = torch.tensor([True, False]), torch.tensor([1, 0], dtype=torch.uint8)
    return each(
        compile,
        (lambda x: (x.add(x, alpha=-1), x.add(True, alpha=-1), x.add(~x, alpha=0)), truths),
        (torch.logical_and, bytes, torch.tensor(256)),
        (torch.logical_xor, torch.tensor(2**32), bytes.int()),
        (
            lambda x, y: x.clone().logical_or_(y),
            T(2).relu(),
            torch.tensor(1e-60, dtype=torch.double),
        ),
    )


@case(replays=True)
def any_byte_but_zero_is_true(compile):
    def uses(mask, x):
        return mask * x, mask.sum(), mask.float(), mask == (x > 0), mask ^ (x > 0), mask.cumsum(0)

    mask = torch.tensor([0, 255, 1, 2] * 20, dtype=torch.uint8).view(torch.bool)
    return each(
        compile,
        (uses, mask, T(80)),
        (uses, mask[1::2], T(40).double()),
        (uses, mask[1].expand(9), T(9)),
    )


@case(replays=True)
def integers_meet_a_fraction_in_the_default_type(compile):
    torch.set_default_dtype(torch.float64)
    try:
        return repeat(compile(lambda x: (x == 1 + 1e-9, x < 1e-60)), torch.tensor([True, False]))
    finally:
        torch.set_default_dtype(torch.float32)


@case(replays=True)
def bytes_under_a_view_of_truths_stay_as_they_are(compile):
    def f(x):
        y = x - 2
        y.view(torch.bool).triu_(2)
        return y

    return repeat(compile(f), torch.arange(12).view(3, 4))


@case(replays=True)
def value_that_was_broadcast_becomes_its_own_target(compile):
    @compile
    def f(x):
        x[:2] = x[:1]
        return x

    return [many(f, T(2 * size)[::2]) for size in (3, 4, 5, 1)]
