"""Syntax and library features that differ between the versions of CPython."""

import functools
import inspect
import operator
import sys
import textwrap
import typing

import pytest
import torch

import slipstream
from support import assert_replays_like_eager, assert_same, replaying, warm

FROM_314 = pytest.mark.skipif(sys.version_info < (3, 14), reason="needs Python 3.14")


def annotations(x):
    size = len(x)

    def scaled(value: torch.Tensor, by: int | None = None) -> size:
        return value

    @functools.wraps(scaled)
    def wrapper(*args):
        return scaled(*args)

    def replaced(value: int):
        return value

    replaced.__annotations__ = {"value": float}
    found = [dict(each.__annotations__) for each in (scaled, wrapper, replaced)]
    return wrapper(x) + 1, found, inspect.signature(wrapper).parameters["by"].default


def docstrings(x):
    def documented():
        """Says something."""

    def plain():
        return "only a constant"

    return x + 1, documented.__doc__, plain.__doc__, (lambda: "nor this").__doc__


def unions(x):
    kind = int | str | None
    return x + 1, isinstance(1.5, kind), isinstance(x, torch.Tensor | None), kind


def subscripted_unions(x):
    kinds = typing.Union[int, float], typing.Optional[str]  # noqa: UP007, UP045
    return x + 1, isinstance(1.5, kinds[0]), kinds


def constant_slices(x):
    return x[:, :2], x[1:, ::2], [1, 2, 3][1:], "abc"[::-1], x.shape[:1]


def inlined_builtins(x):
    rows = tuple(row + 1 for row in x)
    return rows, any(len(row) == 3 for row in x), all(len(row) == 2 for row in x)


def shadowed_builtins(x, any=sum, tuple=list):
    return tuple(row + 1 for row in x), any(len(row) for row in x)


def define(source):
    """For what pytest would rewrite, or an older interpreter could not parse."""
    namespace = {}
    exec(textwrap.dedent(source), namespace)
    return namespace.popitem()[1]


assertions = define("""
    def assertions(x):
        try:
            assert x.dim() == 5
        except AssertionError:
            return x + 1
""")


def placeholders(x):
    halve = functools.partial(operator.truediv, functools.Placeholder, 2)
    return halve(x), halve(5)


class Scaler:
    gain = 3
    scale = functools.partial(lambda offset, self, x: x * self.gain + offset, 1)


def partial_as_method(x):
    return Scaler().scale(x)


@pytest.mark.parametrize(
    "fn",
    [
        annotations,
        docstrings,
        unions,
        constant_slices,
        inlined_builtins,
        shadowed_builtins,
        assertions,
        pytest.param(subscripted_unions, marks=FROM_314),
        pytest.param(placeholders, marks=FROM_314),
        pytest.param(partial_as_method, marks=FROM_314),
    ],
)
def test_replay_matches_cpython(fn):
    assert_replays_like_eager(fn, lambda: (torch.randn(2, 3),))


def test_a_function_that_escapes_keeps_its_annotations():
    def make(kind):
        def made(value: kind) -> int:
            """Does nothing."""

        return made

    made = warm(slipstream.compile(make, fullgraph=True), str)
    assert (made.__annotations__, made.__doc__) == ({"value": str, "return": int}, "Does nothing.")


@FROM_314
def test_a_partial_that_escapes_keeps_its_placeholders():
    def make(x):
        return functools.partial(operator.sub, functools.Placeholder, x + 1)

    subtract = warm(slipstream.compile(make, fullgraph=True), torch.ones(1))
    assert_same(subtract(5), torch.tensor([3.0]))


def test_frames_are_rebuilt_inside_with_blocks_and_inlined_builtins():
    def run(x, total):
        with torch.no_grad():
            return all(row.sum() > 0 for row in total.add_(x)), max(x.shape)

    compiled = slipstream.compile(run, fullgraph=True, dynamic=True)
    x = torch.ones(2, 2)
    compiled(x, x.clone())
    with replaying(compiled):
        assert compiled(x, x.clone()) == (True, 2)
    total = x * -5
    assert compiled(x, total) == (False, 2)
    assert_same(total, x * -4)
    assert slipstream.stats(compiled).fallbacks == 1


@FROM_314
def test_a_template_string_runs_in_cpython():
    compiled = slipstream.compile(define("def template(x): return t'{x + 1}'.values[0]"))
    assert_same([compiled(torch.ones(1)) for _ in range(2)], [torch.tensor([2.0])] * 2)
    assert slipstream.stats(compiled).fallbacks == 2
