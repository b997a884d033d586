"""`compare`. Nothing here depends on how long anything takes."""

import copy
import itertools
import re

import pytest
import torch
from torch import nn

import slipstream
from support import assert_same
from training import batch, mlp, state_of


@torch.no_grad()
def test_the_answer_is_one_line():
    answer = slipstream.compare(mlp(), batch(0)[0])
    pattern = (
        r"Sequential: eager \S+ .?s a call; Slipstream \S+x after \S+ .?s of warm-up, results agree"
    )
    assert re.fullmatch(pattern, str(answer))
    assert answer.slipstream.agrees
    assert (answer.torch_compile, answer.fallback) == (None, "")


def test_torch_compile_is_measured_on_request():
    with torch.compiler.set_stance("force_eager"):
        answer = slipstream.compare(lambda x: x.sin(), torch.ones(3), torch_compile=True)
    assert answer.torch_compile.agrees
    assert "; torch.compile " in str(answer)


@pytest.mark.parametrize("compile", [lambda model: model, slipstream.compile])
def test_a_module_is_left_as_it_was(compile):
    class Counting(nn.Sequential):
        def forward(self, x):
            self.calls.append(1)
            return super().forward(x.mul_(0.5))

    model = Counting(mlp(), nn.BatchNorm1d(3), nn.Dropout(), nn.LazyLinear(2))
    model.calls, (x, _) = [], batch(0)
    before = copy.deepcopy((x, state_of([model[0], model[1]])))
    assert slipstream.compare(compile(model), x).slipstream.agrees
    assert_same((x, state_of([model[0], model[1]])), before, rtol=0, atol=0)
    assert model.calls == []
    assert model[3].has_uninitialized_params()


def test_a_functions_writes_and_gradients_are_undone():
    model = mlp()

    def step(x, y):
        loss = (model(x) - y).square().mean()
        loss.backward()
        with torch.no_grad():
            for parameter in model.parameters():
                parameter -= 1e-6 * parameter.grad
        return loss.item()

    before = state_of([model])
    assert slipstream.compare(step, *batch(0)).slipstream.agrees
    assert_same(state_of([model]), before, rtol=0, atol=0)


def test_a_difference_shows():
    counter = itertools.count()
    answer = slipstream.compare(lambda x: x + next(counter), torch.ones(2))
    assert not answer.slipstream.agrees
    assert "DIFFER" in str(answer)


def test_a_fallback_is_named():
    answer = slipstream.compare(lambda x: x + len(locals()), torch.ones(2))
    assert "locals" in answer.fallback
    assert answer.fallback in str(answer)


def test_an_error_passes_through_and_leaves_nothing():
    def fn(x):
        x.add_(1)
        raise KeyError("mine")

    x = torch.zeros(2)
    with pytest.raises(KeyError, match="mine"):
        slipstream.compare(fn, x)
    assert x.tolist() == [0, 0]


def test_a_non_callable_is_refused():
    with pytest.raises(TypeError, match="'int'"):
        slipstream.compare(3)


def test_it_takes_keywords_and_traffic():
    seen = []

    def fn(x, y=1, *, scale):
        seen.append((len(x), y, scale))
        return x * scale + y

    traffic = [torch.ones(2), (torch.ones(3), 4), {"x": torch.ones(5), "scale": 6}]
    result = slipstream.compare(fn, traffic=traffic, scale=2)
    assert result.slipstream.agrees
    assert set(seen) == {(2, 1, 2), (3, 4, 2), (5, 1, 6)}
    with pytest.raises(ValueError, match="at least one call"):
        slipstream.compare(fn, traffic=[])
