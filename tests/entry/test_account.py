"""What a callable that does not settle can cost, and what becomes of its old traces."""

import collections
import gc
import itertools
import weakref

import pytest
import torch
from torch import nn

import slipstream
from support import assert_same, replaying

X = torch.ones(4)


def named(x, name):
    for _ in range(20):
        x = x * 0.5 + 1
    return x + len(name.strip())


def chosen(x, bits):
    return torch.stack(list(map(lambda bit: x + 1 if bit else x - 1, bits)))


def calls_with_new_names():
    return ((X, str(number)) for number in itertools.count())


def calls_with_new_paths():
    return ((X, list(torch.rand(24) < 0.5)) for _ in itertools.count())


@pytest.mark.filterwarnings("ignore:slipstream has stopped")
@pytest.mark.parametrize(
    ("function", "calls"), [(named, calls_with_new_names), (chosen, calls_with_new_paths)]
)
def test_a_program_that_never_settles_is_rarely_recorded_until_it_does(function, calls):
    compiled, calls = slipstream.compile(function), calls()
    for arguments in itertools.islice(calls, 1000):
        compiled(*arguments)
    early = slipstream.stats(compiled)
    for arguments in itertools.islice(calls, 3000):
        assert_same(compiled(*arguments), function(*arguments))
    late = slipstream.stats(compiled)
    assert early.recordings < 100 and late.recordings - early.recordings < 10
    for _ in range(20_000):
        compiled(*arguments)
    with replaying(compiled):
        assert_same(compiled(*arguments), function(*arguments))


def test_the_reason_names_what_keeps_changing():
    def deep(x, name):
        for _ in range(10):
            x = named(x, name)
        return x

    compiled = slipstream.compile(deep)
    for number in range(40):
        compiled(X, str(number))
    (fallback,) = slipstream.explain(compiled).fallbacks
    assert fallback.reason == "unsettled" and "name: '" in fallback.message


def test_sizes_that_never_recur_are_not_all_planned():
    compiled = slipstream.compile(lambda x: (x + x).relu())
    for size in range(2, 4000):
        compiled(torch.ones(size))
    report = slipstream.explain(compiled)
    assert report.stats.fallbacks == 0 and report.traces[-1].ir.count("plan(") < 3000
    for _ in range(2):
        compiled(torch.ones(5000))
    assert "loop [5000]" in slipstream.explain(compiled).traces[-1].kernels[0]


def test_traces_that_gain_nothing_are_tried_ever_more_rarely():
    def drain(items):
        for _ in items:
            pass

    compiled = slipstream.compile(drain)
    for _ in range(10):
        compiled(iter(range(100_000)))
    report = slipstream.explain(compiled)
    assert [each.reason for each in report.fallbacks] == ["no-gain"]
    assert sum(trace.replays for trace in report.traces) < 300_000


CELL = """
class Model(nn.Module):
    def forward(self, x):
        return super().__call__ and x * 2
def helper(x):
    return x * 2
"""


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("fresh_globals", [False, True])
@pytest.mark.parametrize("make", ["Model()", "helper"])
def test_traces_of_replaced_definitions_go(make, fresh_globals):
    compiled, scope, classes = slipstream.compile(lambda f, x: f(x) + 1), {"nn": nn}, []
    for _ in range(150):
        scope = {"nn": nn} if fresh_globals else scope
        exec(CELL, scope)
        classes.append(weakref.ref(scope["Model"]))
        model = eval(make, scope)
        compiled(model, X)
        with replaying(compiled):
            assert_same(compiled(model, X), 3 * X)
    gc.collect()
    assert len(slipstream.explain(compiled).traces) <= 3
    assert sum(each() is not None for each in classes) <= 3


def test_the_traces_of_a_replaced_function_that_had_cuts_go_too():
    cell = "def forward(x):\n    for row in iter(ROWS):\n        x = x + row\n    return x"
    compiled, scope = slipstream.compile(lambda f, x: f(x) + 1), {"ROWS": collections.deque([X])}
    for _ in range(10):
        exec(cell, scope)
        for _ in range(4):
            compiled(scope["forward"], X)
    (callee,) = slipstream.explain(compiled).callees
    assert callee.stats.replays > 0


def test_traces_of_living_namesakes_stay():
    scopes = [{"nn": nn} for _ in range(5)]
    for scope in scopes:
        exec(CELL, scope)
    models = [scope["Model"]() for scope in scopes]
    del scopes, scope
    compiled = slipstream.compile(lambda f, x: f(x) + 1)
    for model in models:
        compiled(model, X)
    with replaying(compiled):
        for model in models:
            compiled(model, X)


def test_after_warm_up_a_miss_is_one_eager_call():
    total = torch.zeros(())

    def step(x):
        total.add_(1)
        return x.sin() if x.sum() > 0 else x.cos()

    compiled = slipstream.compile(step)
    compiled(X)
    with slipstream.set_stance("eager_on_recompile"):
        for _ in range(30):
            assert_same(compiled(-X), X.cos())
            assert_same(compiled(X.double()), X.double().sin())
        with replaying(compiled):
            compiled(X)
    report = slipstream.explain(compiled)
    assert (report.stats.recordings, total.item(), report.callees) == (1, 62, ())
    assert "warm-up-over" in [each.reason for each in report.fallbacks]
    compiled(X.double())
    assert slipstream.stats(compiled).recordings == 2


def test_warm_up_may_end_just_after_a_trace_was_cut():
    def step(x):
        x = x + torch.rand(())
        return x.sin() if x.sum() > 0 else x.cos()

    compiled = slipstream.compile(step)
    compiled(X), compiled(-9 * X)
    with slipstream.set_stance("eager_on_recompile"):
        compiled(X)
        with replaying(compiled):
            compiled(X)


def test_a_stance_that_is_not_a_block_lasts():
    compiled = slipstream.compile(lambda x: x + 1)
    slipstream.set_stance("eager_on_recompile")
    gc.collect()
    compiled(X)
    slipstream.set_stance("default")
    compiled(X)
    counts = slipstream.stats(compiled)
    assert (counts.fallbacks, counts.recordings) == (1, 1)


@pytest.mark.parametrize("stance", ["frozen", None, []])
def test_an_unknown_stance_is_refused(stance):
    with pytest.raises(ValueError, match="the valid stances are: 'default', 'eager_on_recompile'"):
        slipstream.set_stance(stance)
