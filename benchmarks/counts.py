"""Compares each workload's correctness and Slipstream's counts with expected.csv. It times nothing.

Each workload is called once on each of its five inputs, in a process of its own.
"""

import argparse
import csv
import importlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

import measure
from progress import with_progress

COLUMNS = ("status", "recordings", "fallbacks", "cpp_exceptions")
UPDATE_COMMAND = "make counts-update"

Table = dict[str, dict[str, str]]


def observe(workload: Any) -> dict[str, str]:
    try:
        result = measure.in_child(lambda: measure.count(workload))
    except Exception as error:
        result = {"status": "crashed", "error": repr(error)}
    if "error" in result:
        print(f"{workload.name}: {result['error']}", file=sys.stderr)
    return {column: str(result.get(column, "")) for column in COLUMNS}


def read(path: Path) -> Table:
    if not path.exists():
        return {}
    with path.open(newline="") as file:
        return {line.pop("workload"): line for line in csv.DictReader(file)}


def write(path: Path, table: Table) -> None:
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, ("workload", *COLUMNS), lineterminator="\n")
        writer.writeheader()
        writer.writerows({"workload": name} | line for name, line in table.items())


def differences(expected: Table, found: Table) -> Iterator[str]:
    for name in expected | found:
        if name not in expected:
            yield f"{name}: it has no row"
        elif name not in found:
            yield f"{name}: it has a row, but there is no such workload"
        else:
            for column, value in found[name].items():
                if (wanted := expected[name].get(column)) != value:
                    yield f"{name}: {column} is {value or 'unknown'}, expected {wanted}"


def main() -> int:
    here = Path(__file__).parent
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--update", action="store_true", help="rewrite the file")
    parser.add_argument("--workloads", type=Path, default=here / "workloads.py")
    parser.add_argument("--expected", type=Path, default=here / "expected.csv")
    args = parser.parse_args()

    torch.set_num_threads(1)
    workloads = measure.load_workloads(args.workloads)
    for module in getattr(sys.modules[args.workloads.stem], "SLOW_IMPORTS", ()):
        importlib.import_module(module)
    found = {each.name: observe(each) for each in with_progress(list(workloads.values()))}
    problems = list(differences(read(args.expected), found))
    for problem in problems:
        print(problem)
    if args.update:
        write(args.expected, found)
    elif problems:
        print(f"\nThe counts differ from {args.expected.name}. If that is intended, run:\n")
        print(f"    {UPDATE_COMMAND}")
        return 1
    print(f"{args.expected.name} has the counts of all {len(found)} workloads.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
