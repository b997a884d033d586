"""A branch that follows much work cuts a call into several traces. `save` joins them again."""

import copy
import itertools

import pytest
import torch
from torch import nn

import slipstream
from support import assert_same

WIDTH = 384
CLOSE = {"rtol": 1e-4, "atol": 1e-5}


class Body(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(2, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH))
        self.left, self.right = nn.Linear(WIDTH, 2), nn.Linear(WIDTH, 2)
        self.register_buffer("total", torch.zeros(2))


class Late(Body):
    def forward(self, x):
        hidden = self.layers(x)
        return self.left(hidden).softmax(-1) if x[0, 0] > 0 else self.right(hidden) + x


class Twice(Body):
    def forward(self, x, gain=2.0):
        rows, _ = x.shape
        parts, head = [self.layers(x)], self.right
        if x[0, 0] > 0:
            parts.append(parts[0].relu())
            head = self.left
        hidden = self.layers[2](sum(parts))
        scale = gain if x[0, 1] > 0 else 1 / rows
        return {"scores": head(hidden).view(rows, 1, 2) * scale, "parts": len(parts), "given": x}


class Nested(Body):
    def __init__(self):
        super().__init__()
        self.first, self.second = Late(), Late()

    def forward(self, x):
        before = x.sin()
        found = self.first(x) + before
        return self.second(x=x.flip(1)) * found, before


class Writing(Body):
    def forward(self, x):
        hidden = self.layers(x)
        self.total += self.left(hidden).sum(0)
        view = hidden[:, :2]
        if x[0, 0] > 0:
            hidden.mul_(2)
            self.total.mul_(0.5)
        return view + self.total


class Replacing(Body):
    def forward(self, x):
        old, hidden = self.total, self.layers(x)
        head = self.left if x[0, 0] > 0 else self.right
        self.total = old * 0.5 + head(hidden).mean(0)
        return old + x


class Rereading(Body):
    def forward(self, x):
        self.total = self.total + self.left(self.layers(x)).sum(0)
        return self.total * 2 if x[0, 0] > 0 else -self.total


def requests(*sizes):
    signs = list(itertools.product((1, -1), repeat=2))
    return [torch.rand(rows, 2) * torch.tensor(sign) for rows in sizes for sign in signs]


def warmed(model, calls):
    compiled = slipstream.compile(model)
    for x in calls:
        compiled(x)
    report = slipstream.explain(compiled)
    causes = [trace.cause for each in (report, *report.callees) for trace in each.traces]
    assert any("junction" in cause for cause in causes)
    return compiled


@pytest.mark.parametrize("kind", [Late, Twice, Nested, Writing, Replacing])
@pytest.mark.parametrize(("seen", "new"), [((2, 2), 2), ((2, 3, 4, 2), 7)], ids=["fixed", "free"])
@torch.no_grad()
def test_each_way_that_was_seen_is_saved(kind, seen, new, tmp_path):
    model = kind()
    slipstream.save(warmed(model, requests(*seen)), tmp_path / "program")
    loaded, twin = slipstream.load(tmp_path / "program"), copy.deepcopy(model)
    for x in requests(*seen, new):
        assert_same(loaded(x), twin(x), **CLOSE)


@torch.no_grad()
def test_a_way_that_was_not_seen_names_its_line(tmp_path):
    calls = [x for x in requests(2, 2) if x[0, 1] > 0]
    slipstream.save(warmed(Twice(), calls), tmp_path / "program")
    with pytest.raises(slipstream.NotCovered, match=r"scale = gain if x\[0, 1\] > 0"):
        slipstream.load(tmp_path / "program")(-torch.ones(2, 2))


@torch.no_grad()
def test_a_state_that_is_replaced_and_read_again_after_the_cut_is_refused(tmp_path):
    with pytest.raises(
        ValueError, match=r"after a branch it reads .*total.*, which it has changed"
    ):
        slipstream.save(warmed(Rereading(), requests(2, 2)), tmp_path / "program")
