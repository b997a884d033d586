"""The benchmark suite's own machinery. Nothing here depends on a time."""

import csv
import re
import subprocess
import sys
import textwrap
from xml.etree import ElementTree

from manual import ROOT

BENCHMARKS = ROOT / "benchmarks"

WORKLOADS = """
    import contextlib
    import torch
    from workloads import Case, Registry, draws

    WORKLOADS = Registry()

    @WORKLOADS.add("test")
    def lookup():
        def fn(x):
            with contextlib.suppress(IndexError):
                x.index_fill(0, torch.tensor([{index}]), 1)
            return x + 1

        return Case(fn, draws(lambda: (torch.randn(3),)))
"""


def test_the_check_of_counts_fails_for_a_planted_exception_or_a_missing_row(tmp_path):
    expected = tmp_path / "expected.csv"

    def check(index, *options):
        workloads = tmp_path / f"planted{index}.py"
        workloads.write_text(textwrap.dedent(WORKLOADS.format(index=index)))
        command = [BENCHMARKS / "counts.py", "--workloads", workloads, "--expected", expected]
        return subprocess.run([sys.executable, *command, *options], capture_output=True, text=True)

    assert "lookup: it has no row" in check(0, "--update").stdout
    assert expected.read_text().splitlines()[1:] == ["lookup,ok,1,0,0"]
    assert check(0).returncode == 0

    expected.write_text(expected.read_text() + "gone,ok,1,0,0\n")
    failed = check(9)
    assert failed.returncode == 1
    assert re.search(r"lookup: cpp_exceptions is [1-9], expected 0", failed.stdout)
    assert "gone: it has a row" in failed.stdout
    assert "make counts-update" in failed.stdout


def test_no_workload_is_expected_to_be_wrong_or_to_throw():
    rows = [line.split(",") for line in (BENCHMARKS / "expected.csv").read_text().splitlines()[1:]]
    assert {(row[1], row[-1]) for row in rows} == {("ok", "0")}


def test_the_sweep_checks_each_row_and_says_whose_kernel_ran():
    rows = "conv2d 16x6x14x14|max_pool1d 8x64x1000 planar"
    command = [sys.executable, BENCHMARKS / "sweep.py", "--only", rows, "--turns", "1"]
    done = subprocess.run(command, capture_output=True, text=True)
    table, _, failures = done.stdout.partition("Rows that are wrong or below 0.95x: ")
    assert re.findall(r"µs +(\S+)", table) == ["ours", "ours", "PyTorch's"]
    assert done.returncode == (not failures.startswith("0"))


def test_a_race_writes_its_table_and_its_chart(tmp_path):
    table, chart = tmp_path / "race.csv", tmp_path / "race.svg"
    command = [sys.executable, BENCHMARKS / "race.py", "--only", "ensemble", "--vs", "slipstream"]
    command += ["--rounds", "1", "--csv", table, "--chart", chart]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "1/1" in done.stderr and "cpp_exceptions" in done.stdout

    eager, ours = csv.DictReader(table.read_text().splitlines())
    assert (eager["contender"], eager["speedup"], ours["status"]) == ("eager", "1", "ok")
    assert [ours[key] for key in ("recordings", "fallbacks", "cpp_exceptions")] == ["1", "0", "0"]
    assert int(ours["warmup_growth_bytes"]) > 0 and int(ours["kept_bytes"]) > 0
    assert {"ensemble", "Slipstream"} <= set(ElementTree.parse(chart).getroot().itertext())
