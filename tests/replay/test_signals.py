"""A signal's handler runs within a long replay, and finds a state that eager could have."""

import _thread
import functools
import operator
import signal

import pytest
import torch

import slipstream
from support import assert_same, handling, replaying, warm

ROUNDS = 600
EYE = torch.eye(256)


class Stop(Exception):
    pass


def stop(number, frame):
    raise Stop


@pytest.fixture(autouse=True)
def few_threads():
    """However many cores there are, each call outlasts the 10 ms for which handlers wait."""
    threads = torch.get_num_threads()
    torch.set_num_threads(min(threads, 2))
    yield
    torch.set_num_threads(threads)


def signalled(handler, compiled, *args):
    """Calls with a signal pending. No instruction runs first, so only the replay can handle it."""
    signal_now = functools.partial(_thread.interrupt_main, signal.SIGUSR1)
    with handling(signal.SIGUSR1, handler):
        return list(map(operator.call, [signal_now, functools.partial(compiled, *args)]))[1]


def products(x):
    for _ in range(ROUNDS):
        x = x @ EYE
    return x


def sorts(x):
    for _ in range(ROUNDS // 2):
        x = x.sort(1)[0]
    return x


def one_loop(x):
    y = x.view(-1, 1) + x.view(-1)[:64]
    for _ in range(20):
        y = y.sin().exp()
    return y


def tasks(x):
    return slipstream.wait(slipstream.fork(products, x))


@pytest.mark.parametrize("work", [products, sorts, one_loop, tasks])
def test_an_exception_ends_the_call_early(work):
    ended, x = [], torch.rand(256, 256)
    compiled = slipstream.compile(lambda x: (work(x), ended.append(True)))
    warm(compiled, x)
    ended.clear()
    with pytest.raises(Stop):
        signalled(stop, compiled, x)
    assert not ended
    assert [each.reason for each in slipstream.explain(compiled).fallbacks] == ["signalled"]
    with replaying(compiled):
        compiled(x)


@pytest.mark.parametrize("rounds", [range(ROUNDS), (None,) * ROUNDS], ids=["rolled", "unrolled"])
def test_writes_and_stores_stop_in_step(rounds):
    def simulate(state, steps, log):
        for _ in rounds:
            state.copy_(state @ EYE + 1)
            steps.add_(1)
            log.append(None)

    compiled = slipstream.compile(simulate)
    warm(compiled, torch.zeros(256, 256), torch.zeros(()), [])
    state, steps, log = torch.zeros(256, 256), torch.zeros(()), []
    with pytest.raises(Stop):
        signalled(stop, compiled, state, steps, log)
    assert 0 <= state.min() - len(log) <= 1
    assert len(log) <= steps <= state.min() == state.max() < ROUNDS
    assert [each.reason for each in slipstream.explain(compiled).fallbacks] == ["signalled"]


def test_the_calls_own_handler_catches_it():
    def guarded(x):
        x = x + 1
        try:
            return products(x)
        except Stop:
            return "stopped"

    compiled, x = slipstream.compile(guarded), torch.ones(256, 256)
    warm(compiled, x)
    assert signalled(stop, compiled, x) == "stopped"


def test_a_handler_that_changes_nothing_lets_the_replay_go_on():
    ended, seen, x = [], [], torch.ones(256, 256)
    compiled = slipstream.compile(lambda x: (products(x), ended.append(True))[0])
    warm(compiled, x)
    ended.clear()
    with replaying(compiled):
        assert_same(signalled(lambda *_: seen.append(bool(ended)), compiled, x), x)
    assert seen == [False]


def test_a_flag_that_a_handler_sets_is_seen():
    class Job:
        cancelled = False

    def run(x):
        for done in range(ROUNDS):
            if job.cancelled:
                return done, x
            x = x @ EYE
        return ROUNDS, x

    job, compiled, x = Job(), slipstream.compile(run), torch.ones(256, 256)
    assert warm(compiled, x)[0] == ROUNDS
    assert signalled(lambda *_: setattr(job, "cancelled", True), compiled, x)[0] < ROUNDS
