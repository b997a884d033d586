"""PyTorch's own fused operators run on our kernels."""

import pytest
import torch
from torch import nn

import slipstream
from plans import boxed_calls
from support import assert_same, replaying


def masks(kind, batch, length):
    """An attention mask and a padding mask."""
    padding = torch.arange(length) >= torch.randint(1, length + 1, (batch, 1))
    later = torch.ones(length, length, dtype=torch.bool).triu(1)
    return {
        "none": (None, None),
        "padding": (None, padding),
        "causal": (later, None),
        "both": (later, padding),
        "a row hidden wholly": (None, padding | (torch.arange(batch) == 0)[:, None]),
    }[kind]


KINDS = ["none", "padding", "causal", "both", "a row hidden wholly"]


@torch.no_grad()
def check(module, call, kind, operator):
    for parameter in module.eval().parameters():
        parameter.add_(torch.randn_like(parameter) / 8)
    compiled = slipstream.compile(call, fullgraph=True)
    for batch, length in [(2, 5), (2, 5), (3, 7), (4, 19), (1, 3)]:
        arguments = torch.randn(batch, length, 16), *masks(kind, batch, length)
        assert_same(compiled(*arguments), call(*arguments), rtol=1e-4, atol=1e-5)
    with replaying(compiled):
        compiled(*arguments)
    assert all(operator in trace.operators for trace in slipstream.explain(compiled).traces)
    assert not [name for name in boxed_calls(compiled) if name.startswith("_") or name == "linear"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("options", [{}, {"activation": "gelu", "norm_first": True}])
def test_an_encoder_layer(kind, options):
    layer = nn.TransformerEncoderLayer(16, 4, 24, batch_first=True, layer_norm_eps=0.01, **options)
    check(layer, lambda *args: layer(*args), kind, "aten::_transformer_encoder_layer_fwd")


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("weighs", "averages"), [(False, True), (True, True), (True, False)])
def test_multi_head_attention(kind, weighs, averages):
    attention = nn.MultiheadAttention(16, 2, batch_first=True)

    def attend(x, mask, padding):
        return attention(x, x, x, padding, weighs, mask, averages)

    check(attention, attend, kind, "aten::_native_multi_head_attention")
