"""`slipstream.compile(optimizer)`."""

import copy
import gc
import pickle
import warnings
import weakref

import pytest
import torch
from torch import nn

import slipstream
from support import assert_same


def trained(prepare, steps=8):
    torch.manual_seed(0)
    model = nn.Linear(3, 2)
    optimizer = torch.optim.AdamW(model.parameters())
    step = prepare(optimizer)
    for _ in range(steps):
        optimizer.zero_grad()
        step(lambda: model(torch.randn(4, 3)).square().sum())
    return optimizer


def plainly(optimizer):
    return lambda loss: (loss().backward(), optimizer.step())


def with_a_scheduler(optimizer):
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    return lambda loss: (plainly(optimizer)(loss), scheduler.step())


def with_a_scaler(optimizer):
    scaler = torch.amp.GradScaler("cpu")
    return lambda loss: (scaler.scale(loss()).backward(), scaler.step(optimizer), scaler.update())


def with_a_closure(optimizer):
    return lambda loss: optimizer.step(lambda: loss().backward())


@pytest.mark.parametrize("is_first", [False, True])
@pytest.mark.parametrize("way", [plainly, with_a_scheduler, with_a_scaler, with_a_closure])
def test_it_steps_as_in_eager(way, is_first):
    def prepare(optimizer):
        if is_first:
            return way(slipstream.compile(optimizer))
        step = way(optimizer)
        assert slipstream.compile(optimizer) is optimizer
        return step

    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*scheduler")
        ours, theirs = trained(prepare), trained(way)
    assert_same(ours.state_dict(), theirs.state_dict())
    assert_same(*(each.param_groups[0]["params"] for each in (ours, theirs)))
    assert slipstream.stats(ours).replays >= 9


def test_its_state_is_saved_and_loaded():
    optimizer = trained(lambda each: plainly(slipstream.compile(each)))
    state = copy.deepcopy(optimizer.state_dict())
    assert_same(pickle.loads(pickle.dumps(optimizer)).state_dict(), state)
    optimizer.step()
    optimizer.load_state_dict(state)
    assert_same(optimizer.state_dict(), state)
    optimizer.step()
    assert optimizer.state_dict()["state"][0]["step"] == 9


def test_it_is_collected():
    optimizer = weakref.ref(trained(lambda each: plainly(slipstream.compile(each))))
    gc.collect()
    assert optimizer() is None
