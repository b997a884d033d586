"""The first lines of `explain` name what makes a program slow, at the user's own line."""

import pytest
import torch
from torch import nn

import slipstream

X = torch.randn(64, 64)


def introspective(x, step):
    y = x.sin()
    return y * len(locals())


def printing(x, step):
    y = x.sin().cos().exp().tanh()
    print(end="")
    return y.sin().cos().exp().tanh()


def sorting(x, step):
    y = x.sin()
    return y.sort().values


def labelled(x, step):
    return x.sin() * len(step[0])


def branching(x, step):
    y = x.sin()
    if (y.sum() * 0 + step[1]) > 0:
        return y.cos()
    return y.exp()


def differentiated(x, step):
    return (x * step[2]).atan().cumprod(0)


SLOW = {
    introspective: ("ran in CPython", "return y * len(locals())"),
    printing: ("print", 'print(end="")'),
    sorting: ("aten::sort is not fused", "return y.sort().values"),
    labelled: ("recorded again", "return x.sin() * len(step[0])"),
    branching: ("left midway", "if (y.sum() * 0 + step[1]) > 0:"),
    differentiated: ("is left to autograd", "return (x * step[2]).atan().cumprod(0)"),
}


@pytest.mark.parametrize("fn", SLOW, ids=lambda fn: fn.__name__)
def test_the_first_cause_is_the_right_one(fn):
    compiled, gain = slipstream.compile(fn), torch.ones((), requires_grad=True)
    for index in range(12):
        compiled(X, ("a" * (index // 2), torch.tensor((-1.0) ** index), gain))
    lines = str(slipstream.explain(compiled)).split("\n\n")[0].splitlines()
    first = next(at for at, line in enumerate(lines) if line.startswith("1. "))
    cause, source = SLOW[fn]
    assert len(lines) <= 12
    assert cause in lines[first]
    assert lines[first + 1].endswith(f"in {fn.__name__}: {source}")
    assert lines[first + 2].strip()


def test_a_fast_program_has_shares_and_no_cause():
    compiled = slipstream.compile(lambda x: x.sin() * 2)
    for _ in range(10):
        compiled(X)
    summary = slipstream.explain(compiled).summary
    assert summary[1:] == ["90% of the calls replayed, and 100% of the replays' work was fused."]


def test_the_whole_process_shows_what_is_unreached_or_unfused():
    class Bypassed(nn.Linear):
        pass

    def ordered(x):
        return x.sort()

    kept = [slipstream.compile(original := Bypassed(64, 2)), slipstream.compile(ordered)]
    for _ in range(3):
        kept[1](original(X).detach())
    report = slipstream.explain()
    names = [each.name.rpartition(".")[2] for each in report.compiled]
    assert {"Bypassed", "ordered"} <= set(names)
    assert "Bypassed was never reached" in str(slipstream.explain(kept[0]))
    assert "ordered replays with nothing fused" in str(slipstream.explain(kept[1]))
    assert "ordered replays with nothing fused" in str(report)
