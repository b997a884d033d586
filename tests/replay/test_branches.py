"""Other outcomes of a check, before and after a step that cannot be undone."""

import functools
import random

import pytest
import torch
from torch import nn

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
    assert counts.side_exits > 0 and counts.recordings + counts.fallbacks < 16


def test_each_trace_that_is_left_is_counted():
    compiled = slipstream.compile(lambda x: x + 1 if x.sum() > 0 else x - 1)
    for sign in (1, -1) * 5:
        compiled(sign * torch.ones(2))
    report = slipstream.explain(compiled)
    assert (report.stats.replays, report.stats.side_exits) == (8, 9)
    assert sum(trace.exits for trace in report.traces) == 9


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


def products_in(call):
    """Counts those of our own kernels, and PyTorch's."""
    with torch.autograd.profiler.profile() as profile:
        call()
    outermost = [each for each in profile.function_events if "conv" in each.name]
    return sum("conv" not in getattr(each.cpu_parent, "name", "") for each in outermost)


def detector(choose):
    backbone = nn.Sequential(*(nn.Conv2d(8, 8, 3, padding=1) for _ in range(5)))

    @torch.no_grad()
    def detect(image):
        return choose(backbone(image))

    return detect


@functools.lru_cache(1)
def position(shape, mask):
    return mask.cumsum(-1).sin()


@pytest.mark.parametrize(
    "choose",
    [
        lambda x: x + position(x.shape, torch.ones(x.shape[2:])),
        lambda x: x.relu() if x[0, 0, 0, 0] > 0 else x.tanh(),
        lambda x: x[:, [0, 1, 2, 3, 4, 5, 6, 7][x[0, :, 0, 0].argmax()]],
    ],
)
def test_no_heavy_work_is_done_twice(choose):
    detect, rng = detector(choose), random.Random(0)
    compiled = slipstream.compile(detect)
    images = [torch.randn(1, 8, 32, rng.randint(32, 64)) * 9 for _ in range(50)]
    counts = [products_in(functools.partial(compiled, image)) for image in images[:30]]
    assert products_in(lambda: detect(images[0])) == 5 <= min(counts) and max(counts) <= 10
    with replaying(compiled):
        assert {products_in(functools.partial(compiled, image)) for image in images[30:]} == {5}
    assert_same(compiled(images[0]), detect(images[0]), rtol=1e-4, atol=1e-4)


def test_a_check_on_a_number_is_made_before_the_work():
    detect = detector(lambda x: x)
    compiled = slipstream.compile(lambda x, step: detect(x) * (2 if step % 2 else 3))
    image = torch.randn(1, 8, 32, 32)
    assert {products_in(functools.partial(compiled, image, step)) for step in range(8)} == {5}
    assert slipstream.stats(compiled).replays >= 5


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.experts = (
            nn.Linear(8, 80),
            nn.ModuleList(nn.Linear(8, 8) for _ in range(80)),
        )

    def forward(self, x):
        chosen, y = self.gate(x).argmax(-1), torch.zeros_like(x)
        for index in chosen.unique().tolist():
            rows = (chosen == index).nonzero()[:, 0]
            y[rows] = self.experts[index](x[rows])
        return x + y


@torch.no_grad()
def test_a_router_costs_only_itself():
    model = nn.Sequential(Experts(), nn.Linear(8, 8), nn.GELU(), Experts(), nn.Linear(8, 8))
    compiled = slipstream.compile(model)
    for _ in range(30):
        compiled(torch.randn(4, 8))
    with replaying(compiled):
        for x in torch.randn(100, 4, 8):
            assert_same(compiled(x), model(x))
    report = slipstream.explain(compiled)
    assert report.stats.recordings < 10
    assert report.traces[-1].operators == ("aten::linear", "aten::gelu", "aten::linear")
    assert "cut: " in report.traces[-1].advice[0]
    (router,) = report.callees
    assert router.name == "Experts.forward" and router.stats.replays > 200


def test_branches_in_a_row_do_not_multiply():
    def gate(x, column):
        return x.sin() if x[column] > 0 else -x.cos()

    def walk(x):
        for column in range(16):
            x = gate(x * 7, column)
        return x

    compiled = slipstream.compile(walk)
    for _ in range(30):
        compiled(torch.randn(16))
    with replaying(compiled):
        for _ in range(100):
            compiled(torch.randn(16))


def test_a_rare_branch_in_a_training_step_leaves_its_backward_fused():
    model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def step(x):
        optimizer.zero_grad()
        loss = model(x).square().mean()
        if x.max() > 100:
            loss = loss * 0
        loss.backward()
        optimizer.step()

    compiled = slipstream.compile(step)
    for call in range(60):
        compiled(torch.randn(3, 4) + (1000 if call % 20 == 19 else 0))
    report = slipstream.explain(compiled)
    assert "side-exit" not in [each.reason for each in report.fallbacks]
    assert all(trace.ir.startswith("transaction") and not trace.advice for trace in report.traces)


def test_min_max_and_an_index_are_not_branches():
    def clip(x):
        size = x.norm().item()
        return x[x.argmax()] * x * min(1.0, 2 / max(size, 1e-3)) * abs(size - 2), max(
            x.argmin().item(), 1
        )

    compiled = slipstream.compile(clip)
    compiled(torch.randn(4))
    with replaying(compiled):
        for x in [*torch.randn(40, 4), torch.zeros(4), torch.full((4,), torch.nan)]:
            assert_same(compiled(x), clip(x))
    assert slipstream.stats(compiled).side_exits == 0


@torch.no_grad()
def test_an_early_branch_with_two_ways_keeps_two_whole_traces():
    layers = torch.nn.Sequential(*(torch.nn.LayerNorm(64) for _ in range(100)))

    def mask_of(keep):
        return None if keep.all() else keep

    def model(x, keep):
        x = x.tanh()
        mask = mask_of(keep)
        return layers(x if mask is None else x * mask)

    compiled = slipstream.compile(model)
    for call in range(24):
        x, keep = torch.randn(600 + call, 64), torch.ones(600 + call, 1, dtype=torch.bool)
        keep[0] = call % 4 == 3
        assert_same(compiled(x, keep), model(x, keep), rtol=1e-3, atol=1e-3)
    counts = slipstream.stats(compiled)
    assert counts.recordings <= 3 and counts.fallbacks == 0
    assert not slipstream.explain(compiled).callees
