"""Attention that is written out as two products and a softmax becomes one kernel."""

import pytest
import torch

from plans import boxed_calls, steps
from support import assert_replays_like_eager

INF = float("inf")


def operands(queries=13, keys=17, width=8, batch=(2, 3)):
    """Each head is a slice of its position's row, as after a projection."""

    def heads(count):
        return torch.randn(*batch[:-1], count, *batch[-1:], width).movedim(-2, len(batch) - 1)

    if not batch:
        return lambda: [torch.randn(count, width) for count in (queries, keys, keys)]
    return lambda: [heads(count) for count in (queries, keys, keys)]


def kernels_of(fn, make_args):
    compiled = assert_replays_like_eager(fn, make_args, rtol=1e-4, atol=1e-5)
    assert boxed_calls(compiled) == []
    return len(steps(compiled, "attention")), len(steps(compiled, "matmul"))


def in_place(q, k, v):
    scores = q @ k.mT
    scores *= 0.3
    scores += k[..., 0].unsqueeze(-2)
    return scores.softmax(-1) @ v


FORMS = {
    "plain": lambda q, k, v: (q @ k.mT).softmax(-1) @ v,
    "scaled": lambda q, k, v: torch.softmax(q @ k.mT * 0.25, q.dim() - 1) @ v,
    "divided": lambda q, k, v: (q @ k.mT / 3).softmax(-1) @ v,
    "scaled first": lambda q, k, v: (q * 0.5 @ k.mT).softmax(-1) @ v[..., :5],
    "masked": lambda q, k, v: (q @ k.mT / 2 + k[..., :1].mT).softmax(-1) @ v,
    "in place": in_place,
}
SIZES = {
    "tiny": operands(),
    "one query": operands(1, 40),
    "long": operands(150, 300, 32, (1, 2)),
    "heads only": operands(batch=(4,)),
    "one matrix": operands(batch=()),
}


@pytest.mark.parametrize("sizes", SIZES)
@pytest.mark.parametrize("form", FORMS)
def test_it_is_one_kernel(form, sizes):
    assert kernels_of(FORMS[form], SIZES[sizes]) == (1, 0)


def test_products_by_other_names():
    def fn(q, k, v):
        weights = torch.bmm(q, k.mT).softmax(2)
        return torch.bmm(weights, v)

    assert kernels_of(fn, operands(batch=(4,))) == (1, 0)


@pytest.mark.parametrize("shape", [(2, 1, 1, 17), (3, 13, 17), (13, 1), (2, 3, 13, 17)])
@pytest.mark.parametrize("queries", [1, 13])
def test_a_query_that_sees_no_key_gives_nan(shape, queries):
    def make_args():
        mask = torch.randn(shape).masked_fill(torch.rand(shape) < 0.3, -INF)
        mask[0] = -INF
        return *(x.contiguous() for x in operands(queries)()), mask[..., :queries, :]

    def fn(q, k, v, mask):
        return (mask + q @ k.mT).softmax(-1) @ v

    assert kernels_of(fn, make_args) == (1, 0)


def returns_weights(q, k, v):
    weights = (q @ k.mT).softmax(-1)
    return weights @ v, weights


def reads_scores_again(q, k, v):
    scores = q @ k.mT
    return scores.softmax(-1) @ v, scores.sum()


def changes_keys_between(q, k, v):
    k = k + 1
    weights = (q @ k.mT).softmax(-1)
    return weights @ k.mul_(2)


def changes_mask_between(q, k, v):
    mask = k[..., :1].mT + 1
    weights = (q @ k.mT + mask).softmax(-1)
    return mask.neg_(), weights @ v


def changes_some_scores(q, k, v):
    scores = q @ k.mT
    scores[..., 0] = 0
    return scores.softmax(-1) @ v


@pytest.mark.parametrize(
    "fn",
    [
        returns_weights,
        reads_scores_again,
        changes_keys_between,
        changes_mask_between,
        changes_some_scores,
        lambda q, k, v: (q @ k.mT).softmax(-2) @ v,
        lambda q, k, v: (q @ k.mT).mT.softmax(-1) @ v,
        lambda q, k, v: (q @ k.mT).softmax(-1).mT @ v,
        lambda q, k, v: (q @ k.mT).log_softmax(-1) @ v,
        lambda q, k, v: (1 / (q @ k.mT + 50)).softmax(-1) @ v,
        lambda q, k, v: ((q @ k.mT + k[..., :1].mT) * 2).softmax(-1) @ v,
    ],
)
def test_what_only_resembles_it_stays_two_products(fn):
    assert kernels_of(fn, operands(13, 13)) == (0, 2)
