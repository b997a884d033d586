"""Small forms of what keeps well-known libraries from replaying."""

import collections
from collections.abc import Callable

import numpy as np
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from parity.kit import CALLS, T, case, feed, snap


@case(replays=True)
def mapping_is_unpacked(compile):  # model(**tokenizer(text)), and all of sentence-transformers
    f = compile(lambda features: torch.add(**features) * {**features}["other"])
    return [snap(f(collections.UserDict(input=T(), other=T()))) for _ in range(CALLS)]


@case(replays=True)
def types_are_promoted(compile):  # torchdiffeq
    return feed(compile(lambda x: x.to(torch.promote_types(x.dtype, torch.float64)) + 1))


@case(replays=True)
def class_is_matched(compile):  # linear_operator, under gpytorch
    def f(x):
        match x:
            case torch.Tensor():
                return x + 1

    return feed(compile(f))


@case(replays=True)
def nested_function_is_annotated(compile):  # torch.utils._pytree
    def f(x):
        def inner(test: Callable[[int], bool] | None = None):
            return x.sin()

        return inner().cos()

    return feed(compile(f))


@case(replays=True)
def numpy_state_is_unpacked(compile):  # gymnasium
    def f(x, state):
        position, speed = state
        return (x.sin() * float(position)).cos() + float(speed)

    return feed(compile(f), np.array([0.5, 2.0]))


@case(replays=True)
def spectral_norm_in_training(compile):
    return feed(compile(nn.utils.parametrizations.spectral_norm(nn.Linear(3, 3))))


@case(replays=True)
def gradient_transform(compile):
    return feed(compile(torch.func.grad(lambda x: x.sin().sum())))


@case(replays=True)
def vectorising_transform(compile):
    return feed(compile(torch.vmap(lambda x: x.sin().sum())))


@case(replays=True)
def activations_are_checkpointed(compile):
    w = T(3, 3, grad=True)
    layer = lambda x: (x @ w).tanh()
    return feed(
        compile(lambda x: torch.autograd.grad(checkpoint(layer, x, use_reentrant=False).sum(), w))
    )


@case(replays=True)
def module_is_imported_relatively(compile):  # diffusers
    scope = {"__name__": "torch.nn", "__package__": "torch.nn", "__spec__": nn.__spec__}
    exec("def f(x):\n    from .functional import relu\n    return relu(x)", scope)
    return feed(compile(scope["f"]))


@case(replays=True)
def table_is_indexed_by_a_tensor_of_no_dimensions(compile):  # diffusers' schedulers
    table = T(100)
    f = compile(lambda x, time: x * table[time])
    return [snap(f(T(), time)) for time in torch.arange(0, 100, 5)]
