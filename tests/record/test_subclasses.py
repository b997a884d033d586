"""Subclasses of Tensor: the recorder follows their handlers, down to operators on plain tensors."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_map_only

import slipstream
from support import assert_replays_like_eager, assert_same, replaying, warm


class Tagged(torch.Tensor):
    """It has the default `__torch_function__`, which gives its class to every result."""


class Counted(torch.Tensor):
    calls = 0

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        Counted.calls += 1
        if func is torch.sin:
            func = torch.cos
        return super().__torch_function__(func, types, args, kwargs or {})


class Scaled(torch.Tensor):
    """Integers and a scale, which stand for their product."""

    @staticmethod
    def __new__(cls, codes, scale):
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=scale.dtype)

    def __init__(self, codes, scale):
        self.codes, self.scale = codes, scale

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if func in SHAPE_ONLY:
            return Scaled(func(args[0].codes, *args[1:]), args[0].scale)
        args, kwargs = tree_map_only(Scaled, lambda x: x.codes * x.scale, (args, kwargs or {}))
        return func(*args, **kwargs)


SHAPE_ONLY = {torch.ops.aten.t.default, torch.ops.aten.detach.default}


def scaled(*sizes):
    return Scaled(torch.randint(-9, 9, sizes, dtype=torch.int8), torch.rand(()))


class Diagonal:
    """No tensor at all."""

    def __init__(self, entries):
        self.entries = entries

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func.__name__ not in ("matmul", "__matmul__"):
            return NotImplemented
        return args[0] * args[1].entries


def mixed(x, y):
    z = F.relu(2 - x * y)[1:].t()
    z += x.shape[0]
    return z, torch.cat([y, x], dim=0).max(1), x.sum() > 0 and x.dtype, y + 1


@pytest.mark.parametrize("kind", [Tagged, Counted])
def test_results_have_their_class(kind):
    compiled = slipstream.compile(mixed, fullgraph=True)
    for turn in range(5):
        x, y = torch.rand(3, 4).as_subclass(kind), torch.randn(3, 4)
        assert_same(compiled(x, y), mixed(x, y))
        assert turn < 4 or slipstream.stats(compiled).replays >= 2


def test_a_handler_s_effects_are_made_on_each_call():
    def fn(x):
        return torch.sin(x).exp()

    compiled, x = slipstream.compile(fn), torch.rand(3).as_subclass(Counted)
    for _ in range(5):
        compiled(x)
    with replaying(compiled):
        before = Counted.calls
        got = compiled(x)
        assert Counted.calls == before + 2
    assert_same(got, fn(x))


def test_an_instance_that_the_call_makes_keeps_its_attributes():
    def fn(x):
        y = (x + 1).as_subclass(Tagged)
        y.unit = "metre"
        print(end="")
        y.source = x
        return y, y * 2

    compiled, x = slipstream.compile(fn), torch.rand(3)
    y, doubled = warm(compiled, x)
    assert_same((y, doubled), fn(x))
    assert vars(y) == {"unit": "metre", "source": x} and not vars(doubled)


def test_gradients_pass_through():
    def fn(x, weight):
        return (x.as_subclass(Tagged) @ weight).tanh().sum()

    compiled, x = slipstream.compile(fn), torch.rand(2, 3)
    weight = torch.rand(3, 3, requires_grad=True)
    got = torch.autograd.grad(warm(compiled, x, weight), weight)
    assert_same(got, torch.autograd.grad(fn(x, weight), weight))


def test_switching_handlers_off_is_guarded():
    compiled, x = slipstream.compile(lambda x: torch.sin(x)), torch.rand(3).as_subclass(Counted)
    plain = x.as_subclass(torch.Tensor)
    for _ in range(3):
        assert_same(compiled(x), plain.cos().as_subclass(Counted))
        with torch._C.DisableTorchFunctionSubclass():
            assert_same(compiled(x), plain.sin())


def test_a_subclass_of_parameter_is_an_ordinary_tensor():
    class Weight(nn.Parameter):
        pass

    weight = Weight(torch.rand(4, 4))
    assert_replays_like_eager(lambda x: (weight @ x).relu() + weight, lambda: (torch.rand(4, 4),))


def test_an_object_that_is_no_tensor_takes_over():
    assert_replays_like_eager(
        lambda x, entries: torch.matmul(x + 1, Diagonal(entries)),
        lambda: (torch.rand(2, 3), torch.rand(3)),
    )


@pytest.mark.parametrize("sizes", [(4,), (2, 4), (3, 2, 4)])
def test_torch_dispatch_is_followed(sizes):
    def fn(x, weight):
        return F.linear(x, weight, x.new_ones(weight.shape[0])).relu(), weight.exp()

    compiled = slipstream.compile(fn, fullgraph=True)
    for _ in range(5):
        x, weight = torch.randn(sizes), scaled(5, 4)
        assert_same(compiled(x, weight), fn(x, weight))
    assert slipstream.stats(compiled).replays >= 2
    assert "aten::mul.Tensor" in slipstream.explain(compiled).traces[0].operators


def test_sizes_may_change_around_torch_dispatch():
    def fn(x, weight):
        return F.linear(x, weight).sum(0), x[..., :1, :] * weight

    compiled, weight = slipstream.compile(fn), scaled(5, 4)
    for rows in (2, 3, 4, 2, 3, 4, 5):
        x = torch.randn(rows, rows, 4)
        assert_same(compiled(x, weight), fn(x, weight))
    assert slipstream.stats(compiled).replays > 0


@pytest.mark.parametrize("wrap", [torch.autocast("cpu"), lambda fn: torch.vmap(fn, (0, None))])
def test_torch_dispatch_beneath_autocast_or_a_transform_is_right(wrap):
    fn = wrap(lambda x, weight: F.linear(x, weight).relu())
    compiled = slipstream.compile(fn)
    for _ in range(5):
        x, weight = torch.randn(2, 4), scaled(5, 4)
        assert_same(compiled(x, weight), fn(x, weight))


def test_a_shell_that_leaves_is_built():
    compiled, weight = slipstream.compile(lambda x: Scaled(x.codes + 1, x.scale)), scaled(2, 3)
    got = warm(compiled, weight)
    assert type(got) is Scaled and got.shape == (2, 3) and got.scale is weight.scale
    assert_same(got.codes, weight.codes + 1)


def test_autograd_above_torch_dispatch_is_eager_s():
    def fn(x, weight):
        return F.linear(x.sin(), weight).sum()

    compiled, weight = slipstream.compile(fn), scaled(5, 4)
    for _ in range(5):
        x = torch.randn(2, 4, requires_grad=True)
        got = torch.autograd.grad(compiled(x, weight), x)
        assert_same(got, torch.autograd.grad(fn(x, weight), x))
    assert slipstream.stats(compiled).replays > 0


def test_a_handler_that_cannot_be_recorded_is_called_for_real(capsys):
    class Loud(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            print(func.__name__)
            return torch.zeros(2)

    compiled = slipstream.compile(lambda x, loud: torch.add(x.sin(), loud).cos())
    loud = torch.ones(2).as_subclass(Loud)
    for _ in range(5):
        assert_same(compiled(torch.ones(2), loud), torch.ones(2))
    assert capsys.readouterr().out == "add\n" * 5
    assert slipstream.stats(compiled).replays > 0
