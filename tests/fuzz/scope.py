"""The global names of a program: its weights, and the functions that its statements call."""

import math

import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_map_only

import slipstream
from fuzz.inputs import INF, LARGEST, NAN, fenced


class Weights(dict):
    """One lasting tensor for each shape. A missing one is made, as by a lazy module."""

    def __init__(self, positive=False, grad=False):
        self.positive, self.grad = positive, grad

    @slipstream.disable
    def make(self, shape):
        if math.prod(shape) > LARGEST:
            raise ValueError("too large")
        source = torch.Generator().manual_seed(sum(shape) + self.positive)
        drawn = torch.randn(shape, generator=source) / math.sqrt(max(1, math.prod(shape[1:])))
        self[shape] = fenced(drawn.abs() + 0.5 if self.positive else drawn)
        self[shape].requires_grad_(self.grad and len(shape) > 1)

    def __call__(self, *shape):
        if shape not in self:
            self.make(shape)
        return self[shape]


class Tagged(torch.Tensor):
    """It has the default `__torch_function__`, which gives its class to every result."""


class Halved(torch.Tensor):
    """It stands for half of another tensor, through `__torch_dispatch__`."""

    @staticmethod
    def __new__(cls, double):
        return torch.Tensor._make_wrapper_subclass(cls, double.shape, dtype=double.dtype)

    def __init__(self, double):
        self.double_value = double

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        args, kwargs = tree_map_only(Halved, lambda x: x.double_value / 2, (args, kwargs or {}))
        return func(*args, **kwargs)


def pull_back(function, x):
    result, back = torch.func.vjp(function, x)
    return back(result)[0]


def mixed(x, dim):
    """Each position once."""
    return torch.arange(x.shape[dim]).flip(0).roll(2)


def indices(x, dim):
    return (torch.arange(3) * 5 + 1) % max(x.shape[dim], 1)


def fit(value, count):
    return (value * 2)[:count] if isinstance(value, tuple) else value


def window(size, count):
    return fit(size, count) if isinstance(size, tuple) else (size,) * count


def new_scope(grad):
    W = Weights(grad=grad)

    def conv(x, width, groups, size, stride, padding, dilation, bias):
        count = x.dim() - 2
        width = -(-width // groups) * groups
        return (F.conv1d, F.conv2d, F.conv3d)[count - 1](
            x,
            W(width, x.shape[1] // groups, *window(size, count)),
            W(width) if bias else None,
            fit(stride, count),
            fit(padding, count),
            fit(dilation, count),
            groups,
        )

    def deconv(x, width, groups, size, stride, padding, extra, dilation, bias):
        count = x.dim() - 2
        function = (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)[count - 1]
        weight = W(x.shape[1], width, *window(size, count))
        bias = W(width * groups) if bias else None
        return function(x, weight, bias, stride, padding, extra, groups, dilation)

    def attend(q, k, v, kind, **options):
        mask = None
        if kind not in (None, "causal"):
            noise = W(q.shape[-2], k.shape[-2]).detach()
            mask = {
                "bool": lambda: noise > 0,
                "float": lambda: noise,
                "row": lambda: noise[:1] > 0,
                "hole": lambda: noise.masked_fill(noise[:, :1] > 0, -INF),
                "min": lambda: (noise > 0) * torch.finfo(torch.float32).min,
            }[kind]()
        return F.scaled_dot_product_attention(q, k, v, mask, is_causal=kind == "causal", **options)

    def recur(kind, x, width, both, batch_first):
        gates = width * (4 if kind == "lstm" else 3)
        weights = [W(gates, x.shape[2]), W(gates, width), W(gates), W(gates)] * (1 + both)
        h = W(1 + both, x.shape[0 if batch_first else 1], width)
        state = (h, h) if kind == "lstm" else h
        train = torch.is_grad_enabled()
        return getattr(torch, kind)(x, state, weights, True, 1, 0.0, train, both, batch_first)[0]

    scope = {"torch": torch, "F": F, "INF": INF, "NAN": NAN, "W": W, "V": Weights(positive=True)}
    named = (indices, mixed, conv, deconv, attend, recur, pull_back, Tagged, Halved)
    return scope | {each.__name__: each for each in named}
