"""Trace trees: other outcomes of a check, before and after a step that cannot be undone."""

import random

import pytest
import torch

import slipstream
from support import assert_same, replaying


def after_a_draw(x, log):
    kept = [x * 2]
    log.append(kept)
    noise = torch.rand(3)
    if x.sum() > 0:
        return x + noise
    kept.append(noise)
    return kept[0] - noise


def after_a_write(x, log):
    total = x.sum().item()
    x.mul_(2)
    log.append(total > 0)
    y = x.relu() if x[0] > 0 else x.exp()
    x.add_(1)
    return y * total if x[1] > 1 else y - total


def after_real_calls(x, log):
    y = x + random.random()
    log.append(y)
    if random.random() < 0.5:
        return y * random.random()
    return [y, random.choice([None, 1.5])]


@pytest.mark.parametrize("function", [after_a_draw, after_a_write, after_real_calls])
def test_each_branch_comes_to_replay_with_each_effect_once(function):
    compiled = slipstream.compile(function)

    def check(seed):
        results = []
        for target in (compiled, function):
            torch.manual_seed(seed)
            random.seed(seed)
            x, log = torch.randn(3), []
            results.append((target(x, log), x, log, torch.get_rng_state(), random.random()))
        assert_same(*results)

    for seed in range(80):
        check(seed)
    with replaying(compiled):
        for seed in range(80, 110):
            check(seed)
    counts = slipstream.stats(compiled)
    assert 0 < counts.side_exits <= counts.recordings + counts.fallbacks < 40


def test_a_side_exit_counts_as_a_recording_or_a_fallback_too():
    def early(x):
        return x + 1 if x.sum() > 0 else x - 1

    def late(x):
        return early(x + torch.rand(()))

    for function, recordings in [(early, 2), (late, 1)]:
        compiled = slipstream.compile(function)
        compiled(torch.ones(2)), compiled(-5 * torch.ones(2))
        counts = slipstream.stats(compiled)
        assert (counts.calls, counts.side_exits, counts.recordings) == (2, 1, recordings)


@pytest.mark.parametrize("period", [3, 50, 200])
@pytest.mark.parametrize("regular", [True, False])
def test_a_rare_branch_that_comes_late_gets_its_trace(period, regular):
    total, rng = torch.zeros(1), random.Random(0)

    def add(x):
        total.add_(x)
        return x.exp() if x > 1 else x.sin()

    compiled, usual, rare = slipstream.compile(add), torch.ones(1), torch.full((1,), 2.0)
    for call in range(1000 + 80 * period):
        is_due = call % period == 0 if regular else rng.randrange(period) == 0
        compiled(rare if call >= 1000 and is_due else usual)
    with replaying(compiled):
        assert_same(compiled(rare), rare.exp())
    stats = slipstream.stats(compiled)
    assert stats.recordings < stats.calls / 16
