"""A call that stays in CPython still has its callees captured."""

import ctypes
import gc
import sys
import threading
import traceback
import weakref

import pytest
import torch
from torch import nn

import slipstream
from support import assert_same

X = torch.linspace(-1, 1, 4)


def staying(body):
    """A function that calls `body`, and that can never be captured."""

    def loop(*args, **kwargs):
        locals()
        return body(*args, **kwargs)

    return loop


def repeated(step):
    def loop(x, rounds):
        for _ in range(rounds):
            locals()
            x = step(x)
        return x

    return loop


def replays_of(compiled):
    callees = slipstream.explain(compiled).callees
    return {each.name.split(".")[-1]: each.stats.replays for each in callees if each.stats.replays}


def hook_is_installed():
    api = ctypes.pythonapi
    api.PyInterpreterState_Get.restype = ctypes.c_void_p
    api._PyInterpreterState_GetEvalFrameFunc.restype = ctypes.c_void_p
    hook = api._PyInterpreterState_GetEvalFrameFunc(ctypes.c_void_p(api.PyInterpreterState_Get()))
    return hook != ctypes.cast(api._PyEval_EvalFrameDefault, ctypes.c_void_p).value


def step(x):
    return torch.tanh(x * 2) + 1


def test_the_first_call_already_replays_its_callee():
    loop = repeated(step)
    compiled, before = slipstream.compile(loop), slipstream.stats().calls
    assert_same(compiled(X, 10), loop(X, 10))
    assert replays_of(compiled) == {"step": 9}
    assert_same(compiled(X, 10), loop(X, 10))
    assert replays_of(compiled) == {"step": 19}
    assert slipstream.stats(compiled).fallbacks == slipstream.stats().calls - before == 2
    assert "step: 20 calls, 19 replays" in str(slipstream.explain(compiled))
    assert not hook_is_installed()


@torch.no_grad()
def test_a_module_under_another_frame_that_stays():
    loop = staying(repeated(nn.Sequential(nn.Linear(4, 4), nn.Tanh())))
    compiled = slipstream.compile(loop)
    assert_same(compiled(X, 10), loop(X, 10))
    assert replays_of(compiled) == {"_wrapped_call_impl": 9}


def test_every_kind_of_parameter():
    def mixed(a, /, b, c=2, *rest, d, e=5, **more):
        return (lambda: a * b + c + sum(rest) + d * e + more["a"])()

    loop = staying(lambda x: (locals(), mixed(x, 1, 2, 3, 4, d=x, a=7))[1])
    compiled = slipstream.compile(loop)
    for _ in range(3):
        assert_same(compiled(X), loop(X))
    assert replays_of(compiled) == {"mixed": 2}


def test_an_exception_has_eagers_traceback():
    def pick(x, index):
        return (x + 1)[index] * 2

    def frames(target):
        with pytest.raises(IndexError) as caught:
            target(X, torch.tensor([9]))
        return [(each.name, each.lineno) for each in traceback.extract_tb(caught.tb)[1:]]

    loop = staying(pick)
    compiled = slipstream.compile(loop)
    compiled(X, torch.tensor([1])), compiled(X, torch.tensor([1]))
    assert replays_of(compiled) == {"pick": 1}
    assert frames(compiled) == frames(loop)


@pytest.mark.parametrize("disable", [slipstream.disable, torch.compiler.disable])
def test_a_disabled_callee_is_left_alone(disable):
    compiled = slipstream.compile(repeated(disable(lambda x: step(x))))
    assert_same(compiled(X, 5), repeated(step)(X, 5))
    assert replays_of(compiled) == {}


def test_the_hook_is_given_up_if_it_gains_nothing():
    def probe():
        locals()
        return hook_is_installed()

    compiled = slipstream.compile(staying(probe))
    seen = [compiled() for _ in range(80_000)]
    assert all(seen[1:4]) and sum(seen[40_000:]) < 1000


def test_deep_recursion_is_as_in_eager():
    def count(depth):
        locals()
        return 1 + count(depth - 1) if depth else 0

    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(200_000)
    try:
        assert slipstream.compile(count)(100_000) == 100_000
    finally:
        sys.setrecursionlimit(limit)


def test_other_threads_are_not_captured():
    def elsewhere(x):
        thread = threading.Thread(target=repeated(step), args=(x, 5))
        thread.start()
        thread.join()

    compiled = slipstream.compile(staying(elsewhere))
    compiled(X), compiled(X)
    assert replays_of(compiled) == {}


def test_the_callees_keep_nothing_alive():
    layer = nn.Linear(4, 4)
    compiled = slipstream.compile(staying(lambda layer: repeated(layer)(X, 3)))
    compiled(layer)
    assert replays_of(compiled)
    alive = weakref.ref(layer)
    del layer
    gc.collect()
    assert alive() is None
