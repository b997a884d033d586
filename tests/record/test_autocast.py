"""Autocast for the CPU, around the compiled call and inside it. Its casts are ordinary nodes."""

import copy

import pytest
import torch
from torch import nn

import slipstream
from support import assert_replays_like_eager, assert_same, replaying, warm

ROUGHLY = {"rtol": 0.03, "atol": 0.03}


def autocast(dtype=torch.bfloat16, **options):
    return torch.autocast("cpu", dtype, **options)


def settings():
    nesting = torch.autocast_increment_nesting()
    torch.autocast_decrement_nesting()
    return (
        torch.is_autocast_enabled("cpu"),
        torch.get_autocast_dtype("cpu"),
        torch.is_autocast_cache_enabled(),
        nesting,
    )


def mixed(x, w):
    with autocast():
        low = (x @ w).relu()
        with autocast(enabled=False):
            high = x @ w
        with autocast(torch.float16):
            half = x @ w
        return low, high, half, nn.functional.mse_loss(low, high), torch.cat([low, high])


def test_entering_it_is_no_barrier():
    before = settings()
    compiled = assert_replays_like_eager(
        mixed, lambda: (torch.randn(4, 8), torch.randn(8, 8)), **ROUGHLY
    )
    (trace,) = slipstream.explain(compiled).traces
    assert trace.ir.count("stretch:") == 1 and "real call" not in trace.ir
    assert "aten::to.dtype" in trace.operators
    assert settings() == before


def test_what_it_leaves_alone_is_fused():
    compiled = slipstream.compile(lambda x: (x + 1).tanh().sum(1))
    with autocast():
        warm(compiled, torch.randn(4, 8))
    assert "call aten" not in slipstream.explain(compiled).traces[0].ir


@pytest.mark.parametrize("is_inside", [False, True])
def test_it_acts_within_a_composite_operator(is_inside):
    cell = nn.GRUCell(8, 8)

    @autocast(enabled=is_inside)
    def inner(x):
        return cell(x), torch.tensordot(x, x, ([1], [1]))

    with torch.no_grad(), autocast(enabled=not is_inside):
        fn = inner if is_inside else inner.__wrapped__
        assert_replays_like_eager(fn, lambda: (torch.randn(4, 8),), **ROUGHLY)


def test_sizes_may_change():
    net = nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 2))

    def fn(x):
        return net(x), torch.einsum("ij,ik->jk", x, x)

    compiled = slipstream.compile(fn, dynamic=True)
    for rows in (1, 3, 4, 5, 6):
        x = torch.randn(rows, 8)
        with torch.no_grad(), autocast():
            assert_same(compiled(x), fn(x), **ROUGHLY)
    assert slipstream.stats(compiled).replays >= 3


def test_a_block_around_the_call_keeps_its_casts_of_weights():
    def run(wrap):
        torch.manual_seed(0)
        layer, x, results = nn.Linear(8, 8), torch.randn(4, 8), []
        call = wrap(layer)
        for _ in range(4):
            with autocast():
                results.append(call(x))
                layer.weight.data.mul_(2)  # which the block does not notice
                results += [call(x), layer(x)]
        return results, call

    (got, compiled), (want, _) = run(slipstream.compile), run(lambda layer: layer)
    assert_same(got, want, **ROUGHLY)
    assert slipstream.stats(compiled).replays >= 6


def test_a_block_inside_the_call_keeps_none():
    layer, x = nn.Linear(8, 8), torch.randn(4, 8)
    fn = autocast()(lambda x: layer(layer(x)))
    compiled = slipstream.compile(fn)
    warm(compiled, x)
    layer.weight.data.mul_(2)
    with replaying(compiled):
        got = compiled(x)
    assert_same(got, fn(x), **ROUGHLY)


def test_a_real_call_and_an_exit_find_it_on():
    seen = []

    @slipstream.disable
    def look():
        seen.append(settings())

    def fn(x):
        with autocast(torch.float16, cache_enabled=False):
            y = x @ x
            look()
            return y @ x if y.sum() > 0 and x[0, 0] > 0 else x @ y + 1

    compiled, before = slipstream.compile(fn), settings()
    for sign in (1, 1, 1, -1, -1, 1):
        x = sign * torch.rand(4, 4)
        assert_same(compiled(x), fn(x), **ROUGHLY)
        assert settings() == before
    assert set(seen) == {(True, torch.float16, False, 2)}
    assert slipstream.stats(compiled).replays >= 2


def test_a_setting_that_is_left_changed_stays_so():
    def fn(x):
        torch.set_autocast_dtype("cpu", torch.float16)
        return x + 1

    compiled = slipstream.compile(fn)
    try:
        for _ in range(3):
            torch.set_autocast_dtype("cpu", torch.bfloat16)
            compiled(torch.ones(2))
            assert torch.get_autocast_dtype("cpu") == torch.float16
    finally:
        torch.set_autocast_dtype("cpu", torch.bfloat16)
    assert slipstream.stats(compiled).replays == 2


def test_a_training_step_is_one_transaction():
    def step(net, x):
        with autocast():
            loss = net(x).float().square().mean()
        loss.backward()
        with torch.no_grad():
            for weight in net.parameters():
                weight -= 0.1 * weight.grad
                weight.grad = None
        return loss.detach()

    ours = nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.1), nn.Tanh(), nn.Linear(8, 2))
    theirs, compiled = copy.deepcopy(ours), slipstream.compile(step, fullgraph=True)
    for seed in range(5):
        x = torch.randn(4, 8)
        torch.manual_seed(seed)
        got = compiled(ours, x)
        torch.manual_seed(seed)
        assert_same(got, step(theirs, x), **ROUGHLY)
    assert_same(list(ours.parameters()), list(theirs.parameters()), **ROUGHLY)
    assert "taken 4 times" in slipstream.explain(compiled).traces[0].ir


def test_it_composes_with_a_transform():
    layer = nn.Linear(8, 8)
    each = autocast()(torch.vmap(torch.func.grad(lambda x: layer(x).float().square().sum())))
    assert_replays_like_eager(each, lambda: (torch.randn(4, 8),), **ROUGHLY)
