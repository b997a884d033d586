"""A loop whose count changes replays its body any number of times."""

import random
import signal
import sys
import threading
import traceback

import pytest
import torch
from torch import nn

import slipstream
from support import assert_same, handling, replaying

WEIGHT = torch.eye(4) / 2


def scan(x):
    state, states = torch.zeros(4), []
    for t in range(x.shape[0]):
        state = 0.5 * state + x[t]
        states.append(state)
    return torch.stack(states)


def backwards(x):
    total = torch.zeros(4)
    for t in reversed(range(len(x))):
        total = total @ WEIGHT + x[t] * t
    return total


def windows(x):
    with torch.no_grad():
        best = x[:2]
        for t in range(len(x) - 1):
            best = torch.maximum(best, x[t : t + 2])
    return best


def in_place(x):
    out = torch.zeros_like(x)
    for t in range(1, len(x)):
        out[t] = out[t - 1] + x[t] + torch.rand(4)
    return out


def over_rows(x):
    total = torch.zeros(4)
    for t, row in enumerate(x):
        total = total + row * t
    return total


def comprehension(x):
    return torch.cat([x[t].exp() for t in range(len(x))])


def solver(x):
    guess, steps = x.abs() * len(x) ** 3 + 1, 0
    while guess.max() > 1:
        guess, steps = guess / 2, steps + 1
    return guess, steps


def decoder(x):
    token, tokens = x[0].argmax(), []
    for _ in range(100):
        token = (token + x[token % len(x)].argmax() + len(tokens)) % 11
        if token == 0:
            break
        tokens.append(token.item())
    return tokens


def suppress(x):
    order, kept = x[:, 0].argsort(), []
    while order.numel() > 0:
        best, rest = order[0], order[1:]
        kept.append(best.item())
        order = rest[(x[rest, 1] - x[best, 1]).abs() > 0.1]
    return torch.tensor(kept)


LOOPS = [scan, backwards, windows, in_place, over_rows, comprehension, solver, decoder, suppress]


class Holder(nn.Module):
    def __init__(self, loop):
        super().__init__()
        self.loop = loop

    def forward(self, x):
        return self.loop(x * 2), x.sum()


def check(compiled, function, lengths):
    for length in lengths:
        results = []
        for target in (compiled, function):
            torch.manual_seed(length)
            results.append((target(torch.randn(length, 4)), torch.get_rng_state()))
        assert_same(*results)


@pytest.mark.parametrize("fullgraph", [False, True])
@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("loop", LOOPS)
def test_any_count_replays(loop, nested, fullgraph):
    function = Holder(loop) if nested else loop
    compiled = slipstream.compile(function, fullgraph=fullgraph)
    check(compiled, function, random.Random(0).sample(range(3, 40), 30))
    assert slipstream.stats(compiled).recordings <= 10
    with replaying(compiled):
        check(compiled, function, range(40, 60))


def test_a_scan_takes_four_recordings_and_runs_fused():
    compiled = slipstream.compile(scan)
    check(compiled, scan, range(5, 60))
    report = slipstream.explain(compiled)
    assert (report.stats.recordings, report.stats.fallbacks) == (4, 0)
    body = max(report.traces, key=lambda trace: trace.replays)
    assert body.replays > 1000 and len(body.kernels) == 1


@pytest.mark.parametrize("loop", [scan, windows])
def test_a_body_is_not_planned_for_each_turn(loop):
    compiled = slipstream.compile(loop)
    check(compiled, loop, [5, 6, 7, 8, 90])
    body = max(slipstream.explain(compiled).traces, key=lambda trace: trace.replays)
    assert body.replays > 90 and body.ir.count("plan(") <= 6


def test_a_short_fixed_count_stays_unrolled():
    compiled = slipstream.compile(backwards)
    check(compiled, backwards, [6] * 5)
    (trace,) = slipstream.explain(compiled).traces
    assert trace.replays == 4


def test_a_long_count_is_rolled_in_the_first_call():
    def simulate(x):
        for _ in range(5000):
            x = x * 0.999 + 1
        return x

    compiled = slipstream.compile(simulate)
    assert_same(compiled(torch.ones(3)), simulate(torch.ones(3)), rtol=1e-3, atol=0)
    traces = slipstream.explain(compiled).traces
    assert max(len(trace.operators) for trace in traces) < 10
    assert max(trace.replays for trace in traces) > 4990


def test_a_large_body_that_data_ends_is_rolled_in_the_first_call():
    def settle(x):
        while x.max() > 0.5:
            for _ in range(80):
                x = x * 0.999
        return x

    compiled = slipstream.compile(settle)
    assert_same(compiled(torch.ones(2)), settle(torch.ones(2)))
    assert max(trace.replays for trace in slipstream.explain(compiled).traces) > 3
    with replaying(compiled):
        assert_same(compiled(3 * torch.ones(2)), settle(3 * torch.ones(2)))


def test_a_loop_over_an_older_iterator():
    def total(batches):
        result = torch.zeros(2)
        for batch in batches:
            result = result + batch
        return result

    def batches(count, callers):
        for index in range(count):
            callers.append(sys._getframe(1).f_code.co_name)
            yield torch.full((2,), float(index))

    compiled, callers = slipstream.compile(total), []
    compiled(batches(3, callers))
    with replaying(compiled):
        assert compiled(batches(10, callers)).tolist() == [45, 45]
    assert callers == ["total"] * 13


def test_gradients_flow_through_it():
    compiled = slipstream.compile(scan)
    for length in range(3, 12):
        x = torch.randn(length, 4, requires_grad=True)
        assert_same(*(torch.autograd.grad(f(x).square().sum(), x) for f in (compiled, scan)))
    assert slipstream.stats(compiled).replays >= 4


def test_an_error_in_mid_loop_finds_eagers_frame_and_effects():
    def walk(x, count, log):
        total = torch.zeros(())
        try:
            for t in range(count):
                log.append(t)
                total = total + x[t]
        finally:
            log.append(total.item())

    def failure(target):
        log = []
        with pytest.raises(IndexError) as caught:
            target(torch.ones(5), 9, log)
        (frame, line), *_ = list(traceback.walk_tb(caught.tb))[1:]
        return log, line, frame.f_locals["t"], str(caught.value)

    compiled = slipstream.compile(walk)
    for count in range(1, 6):
        compiled(torch.ones(5), count, [])
    with replaying(compiled):
        compiled(torch.ones(5), 4, [])
    assert failure(compiled) == failure(walk)


def spin(x, state):
    while not state["stop"] and x.sum() < 1e30:
        x = x + 1
        state["turns"] += 1
        if state["turns"] == state["limit"]:
            break
    return x


def warm_spin():
    compiled = slipstream.compile(spin)
    for limit in range(3, 12):
        compiled(torch.ones(1), {"stop": False, "turns": 0, "limit": limit})
    return compiled


def test_another_thread_can_end_it():
    compiled, state = warm_spin(), {"stop": False, "turns": 0, "limit": -1}
    timer = threading.Timer(0.05, state.update, kwargs={"stop": True})
    timer.start()
    assert compiled(torch.zeros(1, dtype=torch.float32), state).item() == state["turns"] > 0
    timer.join()


def test_a_signal_can_end_it():
    def stop(*_):
        raise TimeoutError

    compiled = warm_spin()
    with handling(signal.SIGALRM, stop), pytest.raises(TimeoutError):
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        compiled(torch.ones(1), {"stop": False, "turns": 0, "limit": -1})
    assert [each.reason for each in slipstream.explain(compiled).fallbacks][-1] == "signalled"


def test_another_backend_gets_the_body_once():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    compiled = slipstream.compile(windows, backend=backend)
    check(compiled, windows, [5, 6, 7] + [50] * 3)
    assert slipstream.stats(compiled).replays >= 3 and len(graphs) < 8


def swapping(x):
    a, b, total, seen = x[0], x[1], 0, []
    for t in range(len(x) * 9, -5, -2):
        a, b, total = b + 0, (a + b + t).sin() / 2, total + t
        seen.append(total)
        last = a * 2
    return a, b, total, seen, t, last


def counting_its_list(x):
    states = []
    for t in range(len(x)):
        states.append(x[t] * len(states))
    return states


def changing_its_types(x):
    state, scale = x[0].int(), 1
    for t in range(len(x)):
        state, scale = (state + 1).unsqueeze(0).squeeze() / 2 + x[t], scale * 1.5
    return state, scale


def leaving_early(x):
    total, totals = torch.zeros(()), []
    for t in range(len(x) * 4):
        total = total + x[t // 4].abs().sum()
        totals.append(total)
        if t == 70:
            break
    return totals


@pytest.mark.parametrize("loop", [swapping, counting_its_list, changing_its_types, leaving_early])
def test_turns_that_run_together_are_eagers(loop):
    compiled = slipstream.compile(loop)
    for length in [*range(2, 30), 63, 64, 65, 66, 129]:
        x = torch.randn(length, 4, dtype=torch.float64)
        assert_same(compiled(x), loop(x), rtol=1e-4, atol=1e-4)
    assert slipstream.stats(compiled).replays > 20
