"""The table of operators, against PyTorch's schemas and against real results."""

import re
import subprocess
import sys
from pathlib import Path

import torch

import slipstream
from type_audit import aten_schemas, checks


def test_every_row_serves_an_operator():
    served = {checks.row_of(name)[0] for name in aten_schemas()}
    assert {name for name in checks.row_names() if "::" not in name} <= served


def test_no_operator_has_two_rows():
    names = checks.row_names()
    assert len(set(names)) == len(names)


def test_traits_agree_with_schema_info():
    differences = {
        (name.removeprefix("aten::"), difference)
        for name in aten_schemas()
        for switched_on in (False, True)
        for difference in checks.differences_from_oracle(name, switched_on)
    }
    undeclared_views = ["_unsafe_view", "data", "type_as", "unsafe_chunk", "unsafe_split.Tensor"]
    assert differences == {(name, "aliases") for name in undeclared_views}


def test_type_functions_agree_with_eager_on_samples_and_their_variations():
    script = Path(__file__).with_name("type_samples.py")
    done = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    known, raising = map(
        int, re.search(r"variations: (\d+) known, (\d+) raise", done.stdout).groups()
    )
    assert known > 100_000 and raising > 10_000


def test_the_recorder_compares_each_operator_with_its_type_function():
    compiled = slipstream.compile(lambda x: torch.fft.rfft(x.t().relu()).abs() + x.nonzero().sum())
    compiled(torch.ones(4, 6))
    (trace,) = slipstream.explain(compiled).traces
    assert len(trace.operators) == 7
    assert trace._underived == ("aten::fft_rfft", "aten::abs", "aten::nonzero")
