"""Watches eager operators, and compares what each gives with what its type function says."""

import importlib.util
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache

import torch

torch.ops.load_library(importlib.util.find_spec("type_checks").origin)
checks = torch.ops.type_checks


@dataclass
class Tally:
    known: int
    raises: int
    unknown: int
    odd: int  # of the unknown, those that raised or had an empty or unusual tensor
    nanoseconds: float
    unknown_example: str

    @property
    def calls(self):
        return self.known + self.raises + self.unknown


@contextmanager
def audited(times=False):
    checks.start(times)
    try:
        yield
    finally:
        checks.stop()
        checks.settle("an error that was caught")


def attempt(function, /, *args, **kwargs):
    """Gives None if the call raises. That is a fault if a type function promised a result."""
    try:
        return function(*args, **kwargs)
    except Exception as error:
        checks.settle(str(error))
        return None


def take_tallies(which):
    """By overload: of "outermost" calls, their "parts", other "inner" calls, or "varied" ones."""
    return {
        name: Tally(*map(int, figures[:4]), figures[4], example)
        for name, figures, example in zip(*checks.take_tallies(which), strict=True)
    }


def total(tallies):
    fields = ("known", "raises", "unknown", "odd", "nanoseconds")
    worst = max(tallies, key=lambda tally: tally.unknown - tally.odd, default=None)
    sums = (sum(getattr(tally, field) for tally in tallies) for field in fields)
    return Tally(*sums, worst.unknown_example if worst else "")


@cache
def aten_schemas():
    names = sorted(n for n in torch._C._dispatch_get_all_op_names() if n.startswith("aten::"))
    return {name: torch._C._get_schema(*name.partition(".")[::2]) for name in names}


@cache
def typed_overloads():
    """Each overload that has a type function, and the name of its row."""
    rows = {name: checks.row_of(name) for name in aten_schemas()}
    return {
        name: row
        for name, (row, has_function, _) in rows.items()
        if has_function and not any(argument.is_out for argument in aten_schemas()[name].arguments)
    }
