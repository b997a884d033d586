"""PyTorch's settings: each costs a recording that names it, and determinism gives eager's bits."""

import contextlib
import warnings
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import slipstream
from support import assert_same, replaying, warm
from training import batch, mlp

EXACT = {"rtol": 0, "atol": 0}


@contextlib.contextmanager
def switched(setter, value, back):
    setter(value)
    try:
        yield
    finally:
        setter(back)


@contextlib.contextmanager
def replaced_sine():
    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings(action="ignore"):
            library.impl("sin", torch.cos, "CPU")
        yield


deterministic = partial(switched, torch.use_deterministic_algorithms, True, False)
set_precision = partial(setattr, torch.backends.mkldnn.matmul, "fp32_precision")


@pytest.mark.parametrize(
    ("block", "name"),
    [
        (deterministic, "are_deterministic_algorithms_enabled"),
        (partial(sdpa_kernel, SDPBackend.MATH), "FLASH_ATTENTION"),
        (partial(switched, torch._C._set_mkldnn_enabled, False, True), "mkldnn.enabled"),
        (partial(switched, set_precision, "bf16", "none"), "matmul.fp32_precision"),
        (partial(switched, torch._C._set_cudnn_benchmark, True, False), "torch.backends"),
        (partial(switched, torch.set_flush_denormal, True, False), "set_flush_denormal"),
        (partial(switched, torch.set_warn_always, True, False), "is_warn_always_enabled"),
        (partial(switched, torch._C._set_view_replay_enabled, True, False), "view replay"),
        (replaced_sine, "the CPU kernel of aten::sin"),
    ],
)
def test_a_setting_has_its_own_trace(block, name):
    compiled, x = slipstream.compile(lambda x: x.sin() + 1), torch.randn(3)
    warm(compiled, x)
    with block():
        assert_same(warm(compiled, x), x.sin() + 1)
    with replaying(compiled):
        assert_same(compiled(x), x.sin() + 1)
    _, second = slipstream.explain(compiled).traces
    assert name in second.cause


@pytest.mark.parametrize("backend", ["native", "aot_eager"])
@torch.no_grad()
def test_determinism_gives_eagers_bits_at_every_size(backend):
    layer = nn.TransformerEncoderLayer(24, 2, 40, activation="gelu", batch_first=True).train()

    def fn(x, scale):
        y = F.gelu(layer.linear2(layer.linear1(layer.norm1(x)).sigmoid()))
        y = F.scaled_dot_product_attention(y, y, x) / scale
        return (scale / y).tanh().softmax(-1), (y * 0.3 + x).exp().sum(), y.var(1) ** scale

    compiled = slipstream.compile(fn, backend=backend, fullgraph=True)
    with deterministic():
        for rows, scale in [(9, 3.0)] * 3 + [(17, 0.7), (5, 1.1), (17, 0.7)] * 4:
            x = torch.randn(2, rows, 24)
            assert_same(compiled(x, scale), fn(x, scale), **EXACT)
    assert slipstream.stats(compiled).replays >= 10
    assert "deterministic" in " ".join(slipstream.explain(compiled).traces[0].advice)


def test_determinism_gives_eagers_bits_in_training():
    def train(compile):
        torch.manual_seed(0)
        model = mlp()
        optimizer = torch.optim.Adam(model.parameters())

        @compile
        def step(x, target):
            optimizer.zero_grad()
            halves = [slipstream.fork(model, x * scale) for scale in (0.5, 0.25)]
            loss = F.cross_entropy(F.dropout(sum(map(slipstream.wait, halves))), target)
            loss.backward()
            optimizer.step()
            return loss.detach()

        return step, [[step(*batch(index)) for index in range(8)], model.state_dict()]

    with deterministic():
        (step, got), (_, want) = train(slipstream.compile), train(lambda step: step)
    assert_same(got, want, **EXACT)
    assert slipstream.stats(step).replays >= 4
