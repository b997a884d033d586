"""Each model's share of one core's peaks: `python benchmarks/shares.py race.csv`."""

import csv
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import measure
from workloads import WORKLOADS

aten = torch.ops.aten
WEIGHT_POSITIONS = {aten.mm.default: 1, aten.addmm.default: 2, aten.convolution.default: 1}


class WeightCounter(TorchDispatchMode):
    """Adds up the bytes of the weights that products and convolutions read."""

    total = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op in WEIGHT_POSITIONS:
            self.total += args[WEIGHT_POSITIONS[op]].nbytes
        return op(*args, **(kwargs or {}))


def peaks() -> list[float]:
    """Operations and bytes a second."""
    source = Path(__file__).with_name("peaks.cpp")
    flags = ["-std=c++20", "-O2", "-march=native", "-ffp-contract=fast"]
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder, "peaks")
        subprocess.run([os.environ.get("CXX", "c++"), *flags, source, "-o", program], check=True)
        return [float(word) for word in subprocess.check_output([program]).split()]


@torch.no_grad()
def work_of(name: str) -> tuple[int, int]:
    case = measure.build(WORKLOADS[name])
    with FlopCounterMode(display=False) as operations, WeightCounter() as weights:
        case.drive(case.fn)(*case.inputs[0])
    return operations.get_total_flops(), weights.total


def main() -> None:
    (table,) = sys.argv[1:]
    arithmetic, bandwidth = peaks()
    print(f"Peaks: {arithmetic / 1e9:.0f} GFLOP/s, {bandwidth / 1e9:.1f} GB/s")
    for line in csv.DictReader(Path(table).read_text().splitlines()):
        if (line["group"], line["contender"], line["status"]) == ("model", "slipstream", "ok"):
            (flops, read), seconds = work_of(line["workload"]), float(line["steady_s"])
            print(
                f"{line['workload']}: {flops / 1e9:.2f} GFLOP, {flops / seconds / arithmetic:.0%}; "
                f"{read / 1e6:.0f} MB of weights, {read / seconds / bandwidth:.0%}"
            )


if __name__ == "__main__":
    main()
