"""What `fullgraph=True` raises for, and what it lets pass."""

import pickle
import sys

import pytest
import torch
from torch import nn

import slipstream
from support import assert_same, replaying, warm

X = torch.arange(1.0, 7.0).view(2, 3)


@slipstream.disable
def never_recorded(x):
    return x + 1


def uncapturable(x):
    x.mul_(2)
    return never_recorded(x)


class Uncapturable(nn.Module):
    def forward(self, x):
        return never_recorded(x)


def test_it_names_the_line_and_the_reason():
    with pytest.raises(slipstream.NotCaptured) as caught:
        slipstream.compile(uncapturable, fullgraph=True)(X.clone())
    assert f"test_fullgraph.py:{uncapturable.__code__.co_firstlineno + 2}" in str(caught.value)
    assert "disable" in str(caught.value)


def test_it_raises_after_each_call_has_run():
    compiled, x = slipstream.compile(uncapturable, fullgraph=True), X.clone()
    for calls in range(1, 13):
        with pytest.raises(slipstream.NotCaptured):
            compiled(x)
        assert_same(x, X * 2**calls)


def test_without_it_the_disabled_function_runs_inside_the_replay():
    compiled = slipstream.compile(uncapturable)
    assert_same([compiled(X.clone()) for _ in range(4)], [X * 2 + 1] * 4)
    assert slipstream.stats(compiled).replays == 3


@pytest.mark.parametrize("target", [uncapturable, Uncapturable()], ids=["function", "module"])
def test_it_survives_pickle(target):
    loaded = pickle.loads(pickle.dumps(slipstream.compile(target, fullgraph=True)))
    with pytest.raises(slipstream.NotCaptured):
        loaded(X.clone())


def test_it_covers_the_forward_of_a_module():
    with pytest.raises(slipstream.NotCaptured):
        slipstream.compile(Uncapturable(), fullgraph=True).forward(X)


def test_the_error_can_cross_processes():
    error = pickle.loads(pickle.dumps(slipstream.NotCaptured("why")))
    assert (type(error), str(error)) == (slipstream.NotCaptured, "why")


def test_a_first_import_passes(tmp_path, monkeypatch):
    (tmp_path / "imported_late.py").write_text("GAIN = 3.0\n")
    monkeypatch.syspath_prepend(tmp_path)

    def scale(x):
        import imported_late

        return x * imported_late.GAIN

    try:
        assert_same(warm(slipstream.compile(scale, fullgraph=True), X), X * 3)
    finally:
        sys.modules.pop("imported_late", None)


def test_lazy_initialisation_passes():
    class Cached(nn.Module):
        table = None

        def forward(self, x):
            if self.table is None:
                self.table = torch.arange(3.0)
            return x + self.table

    assert_same(warm(slipstream.compile(Cached(), fullgraph=True), X), X + torch.arange(3.0))


def test_a_lazy_module_passes():
    lazy = nn.LazyLinear(2)
    assert_same(warm(slipstream.compile(lazy, fullgraph=True), X), lazy(X))


def test_guard_misses_pass():
    compiled = slipstream.compile(lambda x, k: x * k, fullgraph=True)
    for x, k in [(X, 2), (X, 2.5), (X.double(), 2), (X[0], 2)]:
        assert_same(warm(compiled, x, k), x * k)


def test_side_exits_pass():
    def fold(x):
        x.add_(1)
        return x * 2 if x.sum() > 0 else -x

    compiled = slipstream.compile(fold, fullgraph=True)
    for _ in range(2):
        compiled(X.clone())
    for _ in range(2):
        assert_same(compiled(-X), fold(-X))
    assert slipstream.stats(compiled).side_exits == 1
    compiled(X.clone())
    with replaying(compiled):
        for x in (X, -X):
            assert_same(compiled(x.clone()), fold(x.clone()))


def test_custom_operators_pass():
    runs = []

    @torch.library.custom_op("slipstream_fullgraph_test::triple", mutates_args=())
    def triple(x: torch.Tensor) -> torch.Tensor:
        runs.append(1)
        return x * 3

    compiled = slipstream.compile(lambda x: triple(x) + 1, fullgraph=True)
    assert_same([compiled(X) for _ in range(4)], [X * 3 + 1] * 4)
    assert len(runs) == 4


@pytest.mark.parametrize("warmed", [False, True])
def test_the_exceptions_of_the_user_pass(warmed):
    def pick(x, index):
        if index.dim() > 1:
            raise KeyError("too deep")
        return x.index_select(0, index)

    compiled = slipstream.compile(pick, fullgraph=True)
    if warmed:
        warm(compiled, X, torch.tensor([0]))
    for _ in range(3):
        with pytest.raises(KeyError, match="too deep"):
            compiled(X, torch.tensor([[0]]))
        with pytest.raises(IndexError):
            compiled(X, torch.tensor([9]))
    assert_same(warm(compiled, X, torch.tensor([1])), X[1:].clone())


def test_a_refusal_past_a_cut_raises_only_once_the_call_has_ended():
    def loop(x, peeks):
        for row in range(len(x)):
            x = x + row
        return locals() if peeks else x

    def outer(x, peeks, log):
        try:
            return loop(x, peeks)
        except RuntimeError:
            log.append("caught")
        finally:
            log.append("ended")

    compiled, log = slipstream.compile(outer, fullgraph=True), []
    for size in range(2, 9):
        compiled(torch.ones(size), False, [])
    compiled(torch.ones(3), True, [])  # this records the caller alone
    with pytest.raises(slipstream.NotCaptured, match="locals"):
        compiled(torch.ones(3), True, log)
    assert log == ["ended"]
