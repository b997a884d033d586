"""The fuzzer's programs, with a branch put in, have eager's values once saved and loaded."""

import contextlib
import random

import pytest
import torch

import slipstream
from fuzz.checking import explanation
from fuzz.outcomes import differences
from fuzz.writing import write_program

PROGRAMS = 30
# So much work comes before the branch that the call is cut there.
BRANCH = [
    "heavy = (torch.ones(200, 200) * x0.numel()).sin().sum()",
    "if x0.flatten()[:1].sum() + heavy * 0 > 0: n = n + 1",
]


def saved(program, path):
    """None if the program has something that no file can hold."""
    compiled = []

    def compile(function):
        compiled.append(slipstream.compile(function))
        return compiled[0]

    list(program.run(compile, contextlib.nullcontext()))
    with contextlib.suppress(ValueError):
        slipstream.save(compiled[0], path)
        return slipstream.load(path)


@pytest.mark.filterwarnings("ignore")
@torch.no_grad()
def test_what_is_covered_has_eager_s_values(tmp_path):
    covered = []

    def or_eager(loaded, function, *args):
        with contextlib.suppress(slipstream.NotCovered):
            results = loaded(*args)
            covered.append(True)
            return results
        return function(*args)

    for seed in range(PROGRAMS):
        rng = random.Random(seed)
        program = write_program(rng, "fused")
        at = rng.randrange(len(program.lines) + 1)
        program.lines[at:at] = BRANCH
        if (loaded := saved(program, tmp_path / "program")) is None:
            continue
        ways = lambda f: f, lambda f: lambda *args: or_eager(loaded, f, *args)
        runs = [list(program.run(way, contextlib.nullcontext())) for way in ways]
        for call, (want, got) in enumerate(zip(*runs, strict=True)):
            # Eager may raise for strides that the loaded program rearranges.
            for difference in () if want.facts["exception"] else differences(got, want):
                if difference.category in ("values", "exception"):
                    assert explanation(program.leading_to(call), difference), (
                        f"{difference.name}: {difference.detail}\n{program.describe(call)}"
                    )
    assert len(covered) > PROGRAMS
