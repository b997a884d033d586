"""Libraries and parts of PyTorch that programs use now and then."""

import collections
import itertools
import types

import einops
import einops.layers.torch
import pytest
import torch
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

import slipstream
from support import assert_replays_like_eager, assert_same, replaying, warm


def matrix():
    return (torch.randn(4, 6),)


class Swish(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gain):
        ctx.save_for_backward(x)
        ctx.gain = gain
        return x * x.sigmoid() * gain, x

    @staticmethod
    def backward(ctx, first, second):
        return first * ctx.gain + second, None


class Square(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x * x

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)


class Noisy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.add_(torch.rand(6))


def advice_of(compiled):
    return "".join(slipstream.explain(compiled).traces[-1].advice)


def test_an_autograd_function_is_recorded_where_no_gradient_is_wanted():
    def run(x):
        y, same = Swish.apply(x, 2)
        return Square.apply(y), same, same is x

    compiled = assert_replays_like_eager(run, matrix)
    assert "real-call" not in advice_of(compiled)

    x = torch.ones(2, requires_grad=True)
    compiled = slipstream.compile(lambda x: Swish.apply(x + 1, 3)[0].sum())
    with torch.no_grad():
        assert not warm(compiled, x).requires_grad
    assert_same(torch.autograd.grad(warm(compiled, x), x)[0], torch.full((2,), 3.0))


def test_an_autograd_function_that_cannot_be_recorded_is_called():
    compiled = assert_replays_like_eager(lambda x: Noisy.apply(x) * 2, matrix)
    assert "Noisy.apply" in advice_of(compiled)


PROGRAMS = {
    "tuple of rows": lambda x: (tuple(x), torch.maximum(*x[:2])),
    "product": lambda x: [a * b for a, b in itertools.product(x[:2], [1, 2])],
    "repeated product": lambda x: [a - b for a, b in itertools.product(x[:2], repeat=2)],
    "permutations": lambda x: [a - b for a, b in itertools.permutations(x, 2)],
    "combinations": lambda x: [
        i * a * b for i, (a, b) in enumerate(itertools.combinations(x, r=2))
    ],
    "rearrange": lambda x: einops.rearrange(x, "a (b c) -> c (a b)", c=2),
    "reduce": lambda x: einops.reduce(einops.repeat(x, "a b -> a k b", k=3), "a k b -> b", "max"),
    "layer": einops.layers.torch.Rearrange("a b -> b a"),
    "grad": lambda x: torch.autograd.grad((y := x.clone().requires_grad_()).sin().sum(), y),
    "distributions": lambda x: torch.distributions.Beta(x.exp(), 2.0).rsample(),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_it_is_captured_whole(name):
    assert_replays_like_eager(PROGRAMS[name], matrix)


def test_a_recurrent_layer_after_a_store():
    layer = nn.LSTM(6, 3)

    def run(x):
        layer.last = x.sum()
        return layer(x)

    assert_replays_like_eager(run, matrix, rtol=1e-4, atol=1e-5)


def test_a_buffer_that_comes_to_require_grad_through_a_view():
    def fill(x, weight):
        out = torch.zeros_like(x)
        rest = out[2:]
        out[:2] = x[:2] * weight
        out[2:] = nn.functional.dropout(x[2:] * weight)
        return out * 2, rest

    weight = torch.randn(6, requires_grad=True)
    compiled = assert_replays_like_eager(fill, lambda: (*matrix(), weight))
    gradients = []
    for target in (compiled, fill):
        torch.manual_seed(0)
        gradients.append(torch.autograd.grad(target(*matrix(), weight)[0].sum(), weight))
    assert_same(*gradients)


def test_a_lazy_module_is_captured_once_it_has_its_weights():
    layer = nn.LazyLinear(3)
    compiled = slipstream.compile(layer, fullgraph=True)
    (x,) = matrix()
    assert_same(warm(compiled, x), layer(x))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_gives_eagers_gradients(reentrant):
    layer = nn.Sequential(nn.Linear(6, 6), nn.Dropout(), nn.Tanh())

    def loss(x):
        return checkpoint(layer, x * 2, use_reentrant=reentrant).sum()

    compiled = slipstream.compile(loss)
    for seed in range(4):
        results = []
        for target in (compiled, loss):
            torch.manual_seed(seed)
            x = torch.randn(4, 6, requires_grad=True)
            layer.zero_grad()
            target(x).backward()
            results.append([x.grad, layer[0].weight.grad])
        assert_same(*results)
    assert slipstream.stats(compiled).replays >= 2


def test_a_large_while_loop_that_cannot_be_cut_leaves_its_body_to_the_callees():
    def shrink(x):
        for _ in range(80):
            x = x * 0.999
        return x

    def shrinking(x):
        while x.max() > 0.5:
            x = shrink(x)
        yield x

    def settle(x):
        return next(shrinking(x))

    compiled, whole = slipstream.compile(settle), slipstream.compile(settle, fullgraph=True)
    for size in (2, 3, 4):
        assert_same(compiled(torch.ones(size)), settle(torch.ones(size)))
    report = slipstream.explain(compiled)
    assert [each.reason for each in report.fallbacks] == ["data-loop"]
    assert max(each.stats.replays for each in report.callees) > 15
    whole(torch.ones(2))
    with replaying(whole):
        assert_same(whole(torch.ones(2)), settle(torch.ones(2)))


class Pair(collections.abc.Mapping):
    def __init__(self, x):
        self.x = x

    def __len__(self):
        raise AssertionError("unpacking asks for no length")

    def __iter__(self):
        return iter(("x", "y"))

    def __getitem__(self, key):
        return self.x + len(key)


MAPPINGS = {
    "user dict": lambda x: collections.UserDict(x=x, y=x + 1),
    "mapping": Pair,
    "proxy": lambda x: types.MappingProxyType({"x": x, "y": x}),
    "chain": lambda x: collections.ChainMap({"x": x}, {"y": x + 1}),
    "tokenised": lambda x: transformers.BatchEncoding({"x": x, "y": x + 1}),
}


@pytest.mark.parametrize("name", MAPPINGS)
def test_any_mapping_is_unpacked(name):
    def run(inputs):
        ordered = collections.OrderedDict()
        ordered.update(inputs)
        return (lambda x, y: x * y)(**inputs), {**inputs, "z": 1}, dict(inputs), ordered

    assert_replays_like_eager(run, lambda: (MAPPINGS[name](torch.randn(3)),))
