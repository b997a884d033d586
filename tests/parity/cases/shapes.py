"""Sizes, ranks and memory layouts that differ from the recorded call."""

import torch
from torch import nn

from parity.kit import CALLS, T, attempt, case, feed, layout, snap


@case(replays=True)
def size_used_as_a_number(compile):
    def center(x):
        n, width = x.shape
        return (x - x.sum(0) / n).view(n * width) * width**-0.5, torch.arange(n), n

    f = compile(center)
    return [feed(f, shape=shape) for shape in ((2, 3), (4, 3), (5, 3), (7, 2), (3, 2))]


@case(replays=True)
def sizes_zero_and_one(compile):
    f = compile(lambda x: (x.squeeze() * 2, x.sum(0), x[1:], x.expand(2, -1, -1) + 1))
    return [feed(f, shape=(n, 3)) for n in (4, 5, 1, 0, 6)]


@case(replays=True)
def branch_on_size(compile):
    def pad_even(x):
        if len(x) % 2:
            x = torch.cat([x, x[-1:]])
        return x.view(-1, 2).mean(1) if len(x) > 6 else x

    f = compile(pad_even)
    return [feed(f, shape=(n,)) for n in (2, 4, 6, 8, 3, 7)]


@case(replays=True)
def number_of_pieces_follows_size(compile):
    f = compile(lambda x: ([piece.sum() for piece in x.split(2)], [row * 2 for row in x]))
    return [feed(f, shape=(n, 2)) for n in (3, 4, 5, 2)]


@case(replays=True)
def rank_changes(compile):
    w = T(3, 3)
    f = compile(lambda x: (x @ w).transpose(0, -1).sum(x.dim() - 1))
    return [feed(f, shape=shape) for shape in ((2, 3), (3,), (2, 2, 3), (1, 2, 3))]


@case(replays=True)
def same_shape_different_strides(compile):
    f = compile(lambda x: (x * 2 + 1, x.is_contiguous(), x.contiguous() is x))
    makers = (
        lambda: T(3, 3),
        lambda: T(3, 3).t(),
        lambda: T(3, 6)[:, ::2],
        lambda: T(3).expand(3, 3),
    )
    results = [f(make()) for make in makers for _ in range(CALLS)]
    return results + [layout(out[0]) for out in results]


@case(replays=True)
def channels_last_is_propagated(compile):
    f = compile(nn.Sequential(nn.Conv2d(3, 4, 2), nn.ReLU(), nn.AvgPool2d(2)))
    obs = []
    for fmt in (torch.contiguous_format, torch.channels_last):
        for _ in range(CALLS):
            y = f(T(2, 3, 5, 5).contiguous(memory_format=fmt))
            obs += [snap(y), layout(y)]
    return obs


@case(replays=True)
def equal_sizes_then_broadcast_then_mismatch(compile):
    f = compile(lambda a, b: (a + b).relu())
    obs = [feed(f, T(n), shape=(n,)) for n in (3, 4, 5)]
    return obs + feed(f, T(1), shape=(5,)) + [attempt(f, T(5), T(4))]


def cache_grows_on_every_call(compile):
    cache = {"keys": torch.zeros(0, 3)}

    def decode(token):
        cache["keys"] = keys = torch.cat([cache["keys"], token])
        return (token @ keys.t() / len(keys)).softmax(-1) @ keys

    f = compile(decode)
    obs = [feed(f, shape=(1, 3)) for _ in range(4)]
    cache["keys"] = cache["keys"][:2]
    return obs + feed(f, shape=(1, 3)) + [cache]
