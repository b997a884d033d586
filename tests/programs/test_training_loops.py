"""Ordinary training loops, on batches that change in size, beside eager."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import slipstream
from support import assert_same

STEPS = 200


class Residual(nn.Sequential):
    def forward(self, x):
        out = super().forward(x)
        out += x
        return out.relu_()


class Attention(nn.Module):
    def __init__(self, rate):
        super().__init__()
        self.rate, self.project = rate, nn.Linear(16, 48)

    def forward(self, x):
        heads = (each.unflatten(-1, (2, 8)).transpose(1, 2) for each in self.project(x).chunk(3, 2))
        mixed = F.scaled_dot_product_attention(*heads, dropout_p=self.rate, is_causal=True)
        return F.dropout(mixed.transpose(1, 2).flatten(2), 0.1)


def perceptron():
    hidden = Residual(nn.LayerNorm(16), nn.Linear(16, 16), nn.GELU(), nn.Dropout(0.2))
    model = nn.Sequential(nn.Linear(8, 16), hidden, nn.Linear(16, 3))
    return model, lambda step: torch.randn(4 + step % 5, 8)


def convolutional():
    hidden = Residual(nn.Conv2d(4, 4, 3, padding=1, groups=2), nn.BatchNorm2d(4))
    layers = nn.Conv2d(2, 4, 3), nn.MaxPool2d(2), nn.Dropout(0.1), hidden, nn.AvgPool2d(2)
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(16, 3))
    return model, lambda step: torch.randn(8, 2, 10, 10)


def transformer():
    blocks = (Residual(nn.LayerNorm(16), Attention(rate)) for rate in (0.1, 0.0))
    model = nn.Sequential(nn.Embedding(20, 16), *blocks, nn.Linear(16, 3), nn.Flatten(0, 1))
    return model, lambda step: torch.randint(20, (2, 3 + step % 11))


def train(build, wrap_module, wrap_step):
    torch.manual_seed(0)
    model, batch = build()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    model = wrap_module(model)

    @wrap_step
    def step(x):
        optimizer.zero_grad()
        scores = model(x)
        loss = F.cross_entropy(scores, torch.arange(len(scores)) % 3)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return loss.detach()

    losses = torch.stack([step(batch(index)) for index in range(STEPS)])
    return model, step, (losses, torch.get_rng_state())


def unchanged(target):
    return target


@pytest.mark.parametrize("build", [perceptron, convolutional, transformer])
@pytest.mark.parametrize("whole_step", [False, True])
def test_it_follows_eager(build, whole_step):
    wraps = (unchanged, slipstream.compile) if whole_step else (slipstream.compile, unchanged)
    model, step, got = train(build, *wraps)
    assert_same(got, train(build, unchanged, unchanged)[2], rtol=1e-3, atol=1e-4)
    counts = slipstream.stats(step if whole_step else model)
    assert counts.recordings <= 4
    assert counts.replays >= STEPS - 4


@pytest.mark.parametrize("build", [perceptron, convolutional, transformer])
def test_no_operator_of_the_module_is_left_to_autograd(build):
    model, batch = build()
    compiled = slipstream.compile(model, dynamic=False)
    for _ in range(2):
        out = compiled(batch(0))
    names, nodes = set(), [out.grad_fn]
    while nodes:
        names.add((node := nodes.pop()).name())
        nodes += [each for each, _ in node.next_functions if each is not None]
    assert names - {"ViewBackward0"} == {"SlipstreamBackward", "torch::autograd::AccumulateGrad"}


def test_the_update_of_a_step_with_changing_sizes_is_one_transaction():
    _, step, _ = train(transformer, unchanged, slipstream.compile)
    text = slipstream.explain(step).traces[-1].ir
    assert text[text.index("real call") :].count("transaction over") == 1


def test_under_autocast_the_pass_is_fused_too():
    model, batch = perceptron()
    found, x = [], batch(0)
    for forward in (slipstream.compile(lambda x: model(x)), model):
        for _ in range(3):
            torch.manual_seed(0)
            with torch.autocast("cpu"):
                out = forward(x)
        found.append((out.grad_fn.name(), torch.autograd.grad(out.sum(), model.parameters())))
    assert found[0][0] == "SlipstreamBackward"
    assert_same(found[0][1], found[1][1], rtol=0.05, atol=0.02)
