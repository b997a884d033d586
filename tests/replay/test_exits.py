"""Leaving a trace midway: by restarting the call, or by rebuilding its frames and resuming."""

import contextlib
import contextvars
import sys
import traceback
import warnings

import pytest
import torch

import slipstream
from support import assert_replays_like_eager, assert_same, replaying, warm

DEPTH = contextvars.ContextVar("depth", default=0)


class Section:
    def __init__(self, log):
        self.log = log

    def __enter__(self):
        self.log.append("enter")

    def __exit__(self, kind, value, tb):
        self.log.append(("exit", kind))


class Cell:
    def __init__(self, visit):
        self.noise = visit("init")

    def __call__(self, visit, *, name):
        return visit(name) + self.noise

    def __setitem__(self, key, visit):
        self.noise = visit("store")


def journey(flags, hits, log):
    """Passes a barrier and then a check at each of many kinds of place."""
    count = 0

    def visit(name):
        nonlocal count
        hits.add_(1)
        noise = torch.rand(2)
        log.append((name, DEPTH.get(), torch.is_grad_enabled()))
        if flags[count]:
            log.append([frame.name for frame in traceback.extract_stack()[-3:]])
            noise = -noise
        count += 1
        return noise

    total = visit("start")
    for index, (key, weight) in enumerate({"a": 1, "b": 2}.items()):
        for row in reversed([total, total * weight]):
            total = [index, row + visit(key)][1]
    token = DEPTH.set(1)
    with Section(log), torch.no_grad():
        try:
            cell = Cell(visit)
            total = total + cell(visit, name="call")
            cell[0] = visit
        finally:
            DEPTH.reset(token)
    parts = [visit(name) for name in "pq"]
    return total, cell.noise, parts, visit(**{"name": "end"}), count


VISITS = 11


def observe(fn, flags):
    torch.manual_seed(0)
    hits, log = torch.zeros(1), []
    return fn(flags, hits, log), hits, log, torch.rand(1), DEPTH.get(), torch.is_grad_enabled()


@pytest.mark.parametrize("flipped", range(VISITS))
def test_resuming_anywhere_matches_cpython(flipped):
    # With fixed sizes it would be one transaction, which restarts.
    f = slipstream.compile(journey, fullgraph=True, dynamic=True)
    flags = torch.zeros(VISITS, dtype=torch.bool)
    observe(f, flags)
    with replaying(f):
        assert_same(observe(f, flags), observe(journey, flags))
    flags[flipped] = True
    got = observe(f, flags)
    want = observe(lambda *args: journey(*args), flags)
    for log in got[2], want[2]:  # the frames above `journey` are the test's own
        names = next(entry for entry in log if isinstance(entry, list))
        del names[: names.index("journey") if "journey" in names else 0]
    assert_same(got, want)
    stats = slipstream.stats(f)
    assert (stats.replays, stats.recordings, stats.fallbacks) == (1, 1, 1)


@pytest.mark.parametrize("leaves_at", [3, 90, None])
def test_a_list_that_grows_past_many_barriers(leaves_at):
    def rollout(flags):
        steps = []
        for flag in flags:
            steps.append(torch.rand(2))
            if flag:
                steps.reverse()
        return torch.stack(steps)

    compiled, flags = slipstream.compile(rollout, fullgraph=True), torch.zeros(100, dtype=bool)
    warm(compiled, flags)
    if leaves_at:
        flags[leaves_at] = True
    results = []
    for target in (compiled, rollout):
        torch.manual_seed(0)
        results.append(target(flags))
    assert_same(*results)
    assert slipstream.stats(compiled).side_exits == bool(leaves_at)


def steps(x, log, rounds):
    try:
        for index in range(rounds):
            x = x + torch.rand(2)
            log.append(index)
            if x[0] < 0:
                if x[1] < 0:
                    raise KeyError(index)
                return
            if x[1] < 0:
                x = -x
            yield x
    finally:
        log.append("closed")


@contextlib.contextmanager
def shifting(x, log):
    x.add_(1)
    log.append(bool(x[0] < 0))
    yield x
    x.sub_(2)
    log.append(bool(x[1] < 0))


def under_a_manager(x, log):
    with shifting(x, log) as y:
        return y * 2


DRIVERS = {
    "for": lambda x, log: [y * 2 for y in steps(x, log, 2)],
    "nested": lambda x, log: [y for y in (z * 2 for z in steps(x, log, 2))],
    "next": lambda x, log: next(steps(x, log, 2)) * 2,
    "sum": lambda x, log: sum(steps(x, log, 3)),
    "sum of draws": lambda x, log: sum(y * torch.rand(()) for y in steps(x, log, 2)),
    "manager": under_a_manager,
}


@pytest.mark.parametrize("name", DRIVERS)
@pytest.mark.parametrize("start", [(5, 5), (-5, 5), (5, -5), (-5, -5)])
def test_resuming_inside_a_generator(name, start):
    def outcome(target, start):
        torch.manual_seed(0)
        x, log = torch.tensor(start, dtype=torch.float32), []
        try:
            result = target(x, log)
        except (KeyError, StopIteration) as error:
            result = [
                (each.name, each.lineno) for each in traceback.extract_tb(error.__traceback__)
            ]
        return result, x, log, torch.get_rng_state()

    compiled = slipstream.compile(DRIVERS[name], fullgraph=True)
    outcome(compiled, (5, 5))
    assert_same(outcome(compiled, start), outcome(DRIVERS[name], start))
    counts = slipstream.stats(compiled)
    assert (counts.replays, counts.side_exits) == ((1, 0) if start == (5, 5) else (0, 1))


def test_an_operator_that_fails_inside_a_generator_raises_there():
    def scatter(x, index, log):
        try:
            yield x.index_add_(0, index, x[:1].clone())
        except IndexError:
            log.append("caught")
            yield -x

    compiled, log = slipstream.compile(lambda *args: sum(scatter(*args)), fullgraph=True), []
    compiled(torch.ones(2), torch.tensor([1]), log)
    assert_same(compiled(torch.ones(2), torch.tensor([7]), log), -torch.ones(2))
    assert log == ["caught"] and slipstream.stats(compiled).side_exits == 1


def test_resuming_leaks_no_reference():
    marker = object()

    def run(x, held):
        kept = [held, (held,)]
        torch.rand(1)
        return len(kept) if x.sum() > 0 else -1

    before = sys.getrefcount(marker)
    for _ in range(20):
        f = slipstream.compile(run)
        assert (f(torch.ones(1), marker), f(-torch.ones(1), marker)) == (2, -1)
        assert slipstream.stats(f).fallbacks == 1
    assert sys.getrefcount(marker) == before


def test_each_branch_before_any_effect_gets_a_trace():
    f = slipstream.compile(lambda x: x * 2 if x.sum() > 0 else x - 1, fullgraph=True)
    up, down = torch.ones(2), -torch.ones(2)
    f(up), f(down)
    with replaying(f):
        for x, want in [(up, 2), (down, -2), (down, -2), (up, 2)]:
            assert f(x).tolist() == [want, want]


def test_a_branch_after_an_effect_is_recorded_once_it_persists():
    def run(x, hits):
        hits.add_(1)
        return x * 2 if x.sum() > 0 else x - 1

    f, hits = slipstream.compile(run, fullgraph=True), torch.zeros(1)
    warm(f, torch.ones(1), hits)
    for _ in range(3):
        f(-torch.ones(1), hits)
    with replaying(f):
        assert f(-torch.ones(1), hits).item() == -2
    assert hits.item() == slipstream.stats(f).calls


def test_a_failed_write_is_raised_in_its_frame_and_not_repeated():
    def scatter(target, index):
        target.add_(1)
        try:
            target.index_add_(0, index, torch.ones(2))
        except (IndexError, RuntimeError) as error:
            return type(error), str(error), traceback.extract_tb(error.__traceback__)[0].line
        return None

    f = slipstream.compile(scatter, fullgraph=True)
    warm(f, torch.zeros(3), torch.tensor([0, 1]))
    mine, theirs, bad = torch.zeros(3), torch.zeros(3), torch.tensor([0, 9])
    assert f(mine, bad) == scatter(theirs, bad) is not None
    assert_same(mine, theirs)
    assert slipstream.stats(f).recordings == 1


def test_a_restart_restores_grad_mode():
    def run(x):
        seen = torch.is_grad_enabled()
        with torch.no_grad():
            return seen, bool(x.sum() > 0)

    f = slipstream.compile(run, fullgraph=True)
    warm(f, torch.ones(1))
    assert f(-torch.ones(1)) == (True, False)
    assert torch.is_grad_enabled()


def test_a_result_of_another_size_leaves_the_trace():
    def run(x):
        noise = torch.rand(1)
        return (x[x > 0] * 2).shape, noise.shape

    f = slipstream.compile(run, fullgraph=True)
    warm(f, torch.tensor([1.0, -1.0, 1.0]))
    assert f(torch.tensor([1.0, 1.0, 1.0]))[0] == (3,)


def test_an_operators_warning_is_given_on_every_call_at_its_line():
    def spread(x):
        return x.var(0)

    def messages(fn):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            fn(torch.ones(1, 2))
        return [(str(w.message), w.category, w.filename, w.lineno) for w in caught]

    f = slipstream.compile(spread, fullgraph=True)
    messages(f)
    with replaying(f):
        assert messages(f) == messages(spread) != []
    with warnings.catch_warnings(), pytest.raises(UserWarning, match="degrees of freedom"):
        warnings.simplefilter("error")
        f(torch.ones(1, 2))


def test_state_that_a_custom_operator_changes_is_read_again():
    state = {"gain": 1.0, "next": 1.0}

    @torch.library.custom_op("slipstream_tests::retune", mutates_args=())
    def retune(x: torch.Tensor) -> torch.Tensor:
        state["gain"] = state["next"]
        return x + 1

    f = slipstream.compile(lambda x: retune(x) * state["gain"], fullgraph=True)
    assert warm(f, torch.ones(1)).item() == 2
    state["next"] = 5.0
    assert f(torch.ones(1)).item() == 10


def test_a_custom_operators_error_keeps_its_type():
    @torch.library.custom_op("slipstream_tests::picky", mutates_args=())
    def picky(x: torch.Tensor) -> torch.Tensor:
        if x.sum() < 0:
            raise KeyError("negative")
        return x + 1

    f = slipstream.compile(lambda x: picky(x) * 2, fullgraph=True)
    warm(f, torch.ones(1))
    with pytest.raises(KeyError, match="negative"):
        f(-torch.ones(1))


def test_a_custom_operator_with_lists_keywords_and_several_results():
    @torch.library.custom_op("slipstream_tests::blend", mutates_args=("total",))
    def blend(
        parts: list[torch.Tensor], total: torch.Tensor, sizes: list[int], *, gain: float = 2.0
    ) -> tuple[torch.Tensor, torch.Tensor]:
        total.add_(1)
        return sum(parts) * gain, total.new_ones(sizes)

    def run(x, total):
        return blend([x, x.sin()], total, [2, 1], gain=3.0), blend([x], total, x.shape), total * 2

    assert_replays_like_eager(run, lambda: (torch.randn(3), torch.zeros(1)))


@pytest.mark.parametrize("sign", [1, -1])
def test_resuming_under_a_context_manager_that_is_a_generator(sign):
    log = []

    @contextlib.contextmanager
    def scope(name, *, gain=2):
        log.append("enter")
        try:
            yield gain
        finally:
            log.append(name)

    def run(x):
        later = (x * k for k in (1, 2, 3))
        first = next(later)
        with scope("exit") as gain:
            warnings.warn("looks at the stack")
            x.add_(1)
            y = x * gain if x.sum() > 0 else x - gain
        return y, first, list(later)

    compiled = slipstream.compile(run, fullgraph=True)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warm(compiled, torch.ones(2))
        log.clear()
        assert_same(compiled(torch.full((2,), 5.0 * sign)), run(torch.full((2,), 5.0 * sign)))
    assert log == ["enter", "exit"] * 2
    assert slipstream.stats(compiled).side_exits == (sign < 0)
