"""A compiled module's other methods reach its children, and those are captured."""

import inspect
import pickle

import pytest
import torch
import transformers
from torch import nn

import slipstream
from architectures import build
from support import assert_same, replaying

X = torch.ones(2, 4)


class Wrapper(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))

    def forward(self, x):
        return self.inner(x)

    def unroll(self, x, steps=3):
        """Never calls the module itself."""
        for _ in range(steps):
            x = self.inner(x)
        return x


@torch.no_grad()
def test_a_child_that_a_method_calls_replays():
    model = Wrapper()
    compiled = slipstream.compile(model)
    compiled.unroll(X)
    with replaying(compiled):
        assert_same(compiled.unroll(X, steps=5), model.unroll(X, 5))
    assert slipstream.stats(compiled).replays == 7
    assert "Sequential.forward: 8 calls, 7 replays" in str(slipstream.explain(compiled))


@torch.no_grad()
def test_an_object_that_a_method_calls_on_tensors_replays():
    class Sharpen:
        def __call__(self, scores):
            return scores.upper() if isinstance(scores, str) else (scores / 0.5).softmax(-1)

    class Sampler(Wrapper):
        def sample(self, x):
            return Sharpen()(self.inner(x)), Sharpen()("text")

    model = Sampler()
    compiled = slipstream.compile(model)
    for _ in range(4):
        assert_same(compiled.sample(X), model.sample(X))
    assert "Sharpen.__call__: 4 calls, 3 replays" in str(slipstream.explain(compiled))


def test_a_method_looks_like_the_originals():
    compiled = slipstream.compile(Wrapper())
    assert str(inspect.signature(compiled.unroll)) == "(x, steps=3)"
    assert compiled.unroll.__doc__ == Wrapper.unroll.__doc__
    assert compiled.unroll.__self__ is compiled and compiled.unroll == compiled.unroll
    assert type(compiled).unroll is Wrapper.unroll
    assert_same(pickle.loads(pickle.dumps(compiled.unroll))(X), compiled.unroll(X))


def test_a_method_that_is_replaced_is_followed(monkeypatch):
    compiled = slipstream.compile(Wrapper())
    caller = slipstream.compile(lambda: compiled.unroll(X), fullgraph=True)
    caller()
    with replaying(caller):
        caller()
    monkeypatch.setattr(Wrapper, "unroll", lambda self, x: "the class's")
    assert compiled.unroll(X) == caller() == "the class's"
    compiled.unroll = lambda x: "its own"
    assert compiled.unroll(X) == caller() == "its own"


def test_fullgraph_and_disable_do_not_reach_a_method():
    model = Wrapper()
    model.inner.forward = slipstream.disable(model.inner.forward)
    assert_same(slipstream.compile(model, fullgraph=True).unroll(X), model.unroll(X))
    off = slipstream.compile(Wrapper(), disable=True)
    off.unroll(X)
    assert slipstream.stats(off).calls == 0


@pytest.mark.parametrize("name", ["t5", "whisper"])
@torch.no_grad()
def test_generate_replays_an_encoder(name):
    base, make_inputs = build(name)
    base.config.decoder_start_token_id = 1
    maker = {"t5": "T5", "whisper": "Whisper"}[name] + "ForConditionalGeneration"
    model = getattr(transformers, maker)(base.config).eval()
    model.generation_config.begin_suppress_tokens = None
    compiled = slipstream.compile(model)
    for _ in range(4):
        inputs = make_inputs(2)
        del inputs["decoder_input_ids"]
        got, want = (each.generate(**inputs, max_new_tokens=3) for each in (compiled, model))
        assert_same(got, want)
    assert max(each.stats.replays for each in slipstream.explain(compiled).callees) >= 2
