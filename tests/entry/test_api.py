"""`compile`, `stats`, `disable`, `reset` and `config`, on functions and methods."""

import copy
import dataclasses
import functools
import inspect
import pickle

import pytest
import torch

import slipstream
from support import assert_replays_like_eager, assert_same, replaying, warm

X = torch.arange(6.0).view(2, 3)


def affine(x, slope: float = 2.0, *, offset=1.0):
    """Scales and shifts."""
    return x * slope + offset


@slipstream.compile
def decorated(x):
    return x.sin()


@slipstream.compile(disable=True)
def switched_off(x):
    return x.cos()


@slipstream.disable
def excluded(x):
    return x.exp()


class Scaler:
    def __init__(self, k):
        self.k = k

    def __call__(self, x):
        return x * self.k

    @slipstream.compile(fullgraph=True)
    def method(self, x):
        return x * self.k

    @slipstream.compile(disable=True)
    def switched_off(self, x):
        return x * self.k

    @staticmethod
    @slipstream.compile
    def static_outside(x):
        return x * 3

    @slipstream.compile
    @staticmethod
    def static_inside(x):
        return x * 3

    @classmethod
    @slipstream.compile
    def class_outside(cls, x):
        return x * 3

    @slipstream.compile
    @classmethod
    def class_inside(cls, x):
        return x * 3


def counts(compiled=None):
    stats = slipstream.stats(compiled)
    return stats.replays, stats.recordings, stats.fallbacks


def test_the_public_names_are_those_listed():
    assert {name for name in vars(slipstream) if name[0] != "_"} == set(slipstream.__all__)


@pytest.mark.parametrize(
    "target",
    [affine, lambda x: x + 1, Scaler(2), Scaler(2).__call__, functools.partial(affine, slope=3.0)],
    ids=["function", "lambda", "object", "bound method", "partial"],
)
def test_any_callable_compiles(target):
    assert_replays_like_eager(target, lambda: (torch.randn(2, 3),))


def test_decorator_with_and_without_arguments():
    assert_same(warm(decorated, X), X.sin())
    assert_same(warm(slipstream.compile()(affine), X, offset=5.0), X * 2 + 5)
    assert_same(warm(slipstream.compile(model=affine), X), affine(X))


def test_a_method_binds_to_each_instance():
    assert_same(warm(Scaler(2).method, X), X * 2)
    assert_same(warm(Scaler(5).method, X), X * 5)
    assert_same(warm(Scaler.method, Scaler(7), X), X * 7)


@pytest.mark.parametrize("owner", [Scaler, Scaler(0)], ids=["class", "instance"])
@pytest.mark.parametrize(
    "name", ["static_outside", "static_inside", "class_outside", "class_inside"]
)
def test_static_and_class_methods(owner, name):
    assert_same(warm(getattr(owner, name), X), X * 3)


@pytest.mark.parametrize(
    "wrap", [slipstream.compile, slipstream.compile(disable=True), slipstream.disable]
)
def test_name_docstring_and_signature_are_kept(wrap):
    wrapped = wrap(affine)
    assert (wrapped.__name__, wrapped.__module__) == ("affine", __name__)
    assert wrapped.__doc__ == "Scales and shifts."
    assert inspect.signature(wrapped) == inspect.signature(affine)
    assert inspect.unwrap(wrapped) is affine


def test_a_compiled_callee_is_inlined():
    inner = slipstream.compile(affine)
    outer = slipstream.compile(lambda x: inner(x).relu(), fullgraph=True)
    warm(outer, X)
    before = counts(inner)
    with replaying(outer):
        assert_same(outer(-X), affine(-X).relu())
    assert counts(inner) == before


def test_compiling_twice():
    assert_same(warm(slipstream.compile(slipstream.compile(affine)), X), affine(X))


@pytest.mark.parametrize(
    "settings",
    [
        {"mode": "default"},
        {"mode": "lite"},
        {"mode": "reduce-overhead"},
        {"mode": "max-autotune"},
        {"mode": "max-autotune-no-cudagraphs"},
        {"dynamic": True},
        {"dynamic": False},
        {"backend": "native", "options": {}},
    ],
    ids=str,
)
def test_accepted_settings(settings):
    assert_same(warm(slipstream.compile(affine, **settings), X), affine(X))


@pytest.mark.parametrize("model", [affine, None])
@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"backend": "tmv"}, ValueError, "unknown backend 'tmv'.*'native'"),
        ({"mode": "fast"}, ValueError, "unknown mode 'fast'.*'default'.*'max-autotune'"),
        ({"options": {"turbo": 1}}, ValueError, "unknown option 'turbo'.*valid options"),
        ({"options": ["turbo"]}, TypeError, "options must be"),
        ({"dynamic": "yes"}, TypeError, "dynamic must be"),
    ],
)
def test_bad_settings_are_refused_at_once(model, settings, error, message):
    with pytest.raises(error, match=message):
        slipstream.compile(model, **settings)


@pytest.mark.parametrize("wrap", [slipstream.compile, slipstream.compile(), slipstream.disable])
@pytest.mark.parametrize("target", [0, "model", X])
def test_a_non_callable_is_refused(wrap, target):
    with pytest.raises(TypeError, match=f"'{type(target).__name__}' is not callable"):
        wrap(target)


def test_stats_count_each_kind_of_call():
    compiled = slipstream.compile(lambda x, leave: excluded(x) if leave else x + 1)
    assert counts(compiled) == (0, 0, 0)
    for leave in (False, False, False, True):
        compiled(X, leave)
    stats = dataclasses.asdict(slipstream.stats(compiled))
    kinds = {"replays": 2, "recordings": 1, "fallbacks": 1}
    assert stats == {"calls": 4, **kinds, "side_exits": 0, "cpp_exceptions": 0}
    assert {type(count) for count in stats.values()} == {int}


def test_stats_of_the_process_outlive_the_callables():
    slipstream.reset()
    for calls in (2, 3):
        compiled = slipstream.compile(affine)
        for _ in range(calls):
            compiled(X)
        del compiled
    assert counts() == (3, 2, 0)


def test_stats_of_something_uncompiled_is_an_error():
    with pytest.raises(TypeError, match="uncompiled 'function'"):
        slipstream.stats(affine)


def test_reset_drops_traces_and_counts():
    compiled = slipstream.compile(affine)
    warm(compiled, X)
    slipstream.reset()
    assert counts(compiled) == counts() == (0, 0, 0)
    assert_same([compiled(X), compiled(X)], [affine(X)] * 2)
    assert counts(compiled) == (1, 1, 0)


def test_a_disabled_function_runs_in_cpython_on_every_call():
    frames = []

    @slipstream.disable
    def spy(x):
        frames.append(inspect.currentframe().f_code.co_name)
        return x + 1

    compiled = slipstream.compile(lambda x: spy(x * 2))
    assert_same([compiled(X) for _ in range(4)], [X * 2 + 1] * 4)
    assert frames == ["spy"] * 4


def test_disable_argument_records_nothing():
    before = counts()
    for _ in range(3):
        assert_same([switched_off(X), Scaler(2).switched_off(X)], [X.cos(), X * 2])
    assert counts() == before
    assert counts(switched_off) == counts(Scaler(2).switched_off) == (0, 0, 0)


def test_disable_argument_does_not_stop_a_compiled_caller():
    assert_replays_like_eager(lambda x: switched_off(x) + 1, lambda: (torch.randn(3),))


@pytest.mark.parametrize(("value", "replays"), [("1", 0), ("0", 2), ("", 2)])
def test_disable_variable(monkeypatch, value, replays):
    monkeypatch.setenv("SLIPSTREAM_DISABLE", value)
    compiled = slipstream.compile(affine, fullgraph=True)
    assert_same([compiled(X) for _ in range(3)], [affine(X)] * 3)
    assert slipstream.stats(compiled).replays == replays


@pytest.mark.parametrize("named", [decorated, switched_off, excluded, Scaler.method])
def test_a_decorated_function_is_pickled_by_name(named):
    assert pickle.loads(pickle.dumps(named)) is named
    assert copy.deepcopy(named) is named


@pytest.mark.parametrize("target", [affine, Scaler(4), Scaler(4).__call__])
def test_a_compiled_callable_is_pickled_with_its_target(target):
    loaded = pickle.loads(pickle.dumps(slipstream.compile(target)))
    assert_same(warm(loaded, X), target(X))


@pytest.mark.parametrize("wrap", [slipstream.compile(disable=True), slipstream.disable])
def test_a_pickle_stays_disabled(wrap):
    loaded = pickle.loads(pickle.dumps(wrap(affine)))
    assert_same([loaded(X) for _ in range(3)], [affine(X)] * 3)
    assert counts(loaded) == (0, 0, 0)


def test_config_refuses_a_misspelt_setting():
    with pytest.raises(AttributeError, match=r"'yield_to_tracer'.*yield_to_tracers"):
        slipstream.config.yield_to_tracer = False
    assert not hasattr(slipstream.config, "yield_to_tracer")


def test_config_refuses_a_wrong_type():
    with pytest.raises(TypeError, match="must be of type bool"):
        slipstream.config.yield_to_tracers = "no"
    assert slipstream.config.yield_to_tracers is True
