"""Compares a compiled program with eager, and shrinks one that differs."""

import collections
import contextlib
import dataclasses
import os
from typing import NamedTuple

import torch

import slipstream
from fuzz import excuses
from fuzz.outcomes import differences
from fuzz.rounding import is_rounding, last_in_eager

MOST_KEPT = 20_000_000  # elements in the outcomes of a program; later calls are left out


class Finding(NamedTuple):
    category: str
    call: int
    detail: str

    def __str__(self):
        return f"{self.category} in call {self.call}: {self.detail}"


def outcomes_in_eager(program):
    outcomes, kept = [], 0
    for outcome in program.run(lambda function: function, contextlib.nullcontext()):
        kept += sum(each.numel() for each in outcome.values.values() if torch.is_tensor(each))
        if outcomes and kept > MOST_KEPT:
            break
        outcomes.append(outcome)
    return outcomes


def explanation(program, difference):
    """Why a difference in the program's last call is no fault, if eager's arithmetic shows that."""
    want = last_in_eager(program)
    # A weight that an earlier call made is not there to be shaken.
    if difference.excess is not None and difference.name not in want.values:
        return None
    if is_rounding(program, want, difference):
        return "rounding"
    if difference.excess is None and excuses.overflow_decides_path(program, want, difference):
        return "excused (a variance or a sum that overflows)"
    for name, excused in excuses.BY_ELEMENT.items() if difference.excess is not None else ():
        rest = difference.excess.masked_fill(excused(program, want, difference), 0)
        if not rest.any() or is_rounding(program, want, difference._replace(excess=rest)):
            return f"excused ({name})"
    return None


def check(program, tally=None, compile=slipstream.compile):
    """The first difference from eager, or None. Calls and replays are counted in `tally`."""
    tally = collections.Counter() if tally is None else tally
    wanted = outcomes_in_eager(program)
    before = slipstream.stats()
    # All calls are made first, so that one which spoils an earlier result is caught.
    pairs = list(zip(wanted, program.run(compile, contextlib.nullcontext())))
    after = slipstream.stats()
    tally.update(calls=after.calls - before.calls, replays=after.replays - before.replays)
    for call, (want, got) in enumerate(pairs):
        for difference in differences(got, want):
            if difference.excess is not None and difference.excess.max() < program.floor:
                continue
            if reason := explanation(program.leading_to(call), difference):
                tally[reason] += 1
                return None
            return Finding(difference.category, call, f"{difference.name}: {difference.detail}")
    return None


def shrink(program, finding, seconds, check=check):
    """The smallest program with a finding of that category that so much CPU time turns up."""
    spent = lambda: sum(os.times()[:4])
    deadline = spent() + seconds
    while True:
        program = dataclasses.replace(program, calls=program.calls[: finding.call + 1])
        for candidate in program.smaller():
            if spent() > deadline:
                return program, finding
            if (again := check(candidate)) and again.category == finding.category:
                program, finding = candidate, again
                break
        else:
            return program, finding
