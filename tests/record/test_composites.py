"""A custom operator whose one kernel is a composite in Python stands for the operators it calls."""

import pytest
import torch

import slipstream
from plans import boxed_calls
from support import assert_replays_like_eager, assert_same, warm

SCHEMA = "shifted(Tensor x, int[] sizes, *, float by=1.) -> Tensor"


def shifted(x, sizes, *, by=1.0):
    return x.view(sizes).sin() + by


@pytest.fixture
def define():
    with torch.library._scoped_library("composites", "FRAGMENT") as library:

        def define(kernel):
            library.define(SCHEMA)
            library.impl("shifted", kernel, "CompositeImplicitAutograd")
            return library

        yield define


def fn(x):
    return torch.ops.composites.shifted(x * 2, [-1, x.shape[1]], by=3.0).relu()


def test_it_is_fused(define):
    define(shifted)
    assert boxed_calls(assert_replays_like_eager(fn, lambda: (torch.randn(3, 4),))) == []


def test_sizes_may_change_and_gradients_flow(define):
    define(shifted)
    compiled = slipstream.compile(fn)
    for sizes in [(2, 4), (3, 4), (4, 4), (5, 4), (4, 2), (3, 2)]:
        x = torch.randn(sizes, requires_grad=True)
        assert_same(*[(y := f(x), torch.autograd.grad(y.sum(), x)) for f in (compiled, fn)])
    assert slipstream.stats(compiled).replays >= 2


def test_a_later_kernel_takes_its_place(define):
    library, compiled, x = define(shifted), slipstream.compile(fn), torch.randn(3, 4)
    warm(compiled, x)
    library.impl("shifted", lambda x, sizes, by: x.view(sizes) - by, "CPU")
    for _ in range(3):
        assert_same(compiled(x), (x * 2 - 3).relu())


def test_one_that_cannot_be_followed_is_called_each_time(define, capsys):
    define(lambda x, sizes, by: print("called") or torch.from_numpy(x.numpy() + by))
    compiled = slipstream.compile(fn)
    for _ in range(6):
        x = torch.randn(3, 4)
        assert_same(compiled(x), (x * 2 + 3).relu())
    assert capsys.readouterr().out == "called\n" * 6
    assert slipstream.stats(compiled).replays >= 3
