"""Times each heavy operator alone, over many shapes and layouts, beside PyTorch's own kernel."""

import argparse
import ctypes
import math
import re
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from statistics import geometric_mean, median

import torch
from torch.utils._pytree import tree_leaves

import slipstream
from sweep_cases import FAMILIES, Case, cases_of

FLOOR = 0.95
TOLERANCE = 2e-4  # as a share of the result's largest element
TURN_SECONDS = 0.004


def keep_freed_memory() -> None:
    """Otherwise page faults make a time depend on who ran before. It needs glibc."""
    trim_threshold, mmap_threshold = -1, -3
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(trim_threshold, 1 << 30)
        mallopt(mmap_threshold, 32 << 20)


def seconds_of(call: Callable[[], object], repeats: int) -> float:
    clock = time.thread_time if torch.get_num_threads() == 1 else time.perf_counter
    start = clock()
    for _ in range(repeats):
        call()
    return max(clock() - start, 1e-9) / repeats


def agree(got: object, wanted: object) -> bool:
    return all(
        ours.shape == theirs.shape and (ours - theirs).abs().max() <= TOLERANCE * theirs.abs().max()
        for ours, theirs in zip(tree_leaves(got), tree_leaves(wanted), strict=True)
    )


@torch.no_grad()
def measure(case: Case, turns: int) -> tuple[float, float, str]:
    """Eager's seconds, our speed over eager's, and who did the work."""
    torch.manual_seed(0)
    operator, operands = case.make()

    def fn(*operands: object) -> object:
        return operator(*operands)

    compiled = slipstream.compile(fn)
    compiled(*operands)
    is_right = agree(compiled(*operands), fn(*operands))
    eager, ours = (lambda: fn(*operands)), (lambda: compiled(*operands))
    repeats = math.ceil(TURN_SECONDS / seconds_of(eager, 1))

    def take_turns(count: int) -> list[tuple[float, float]]:
        return [(seconds_of(eager, repeats), seconds_of(ours, repeats)) for _ in range(count)]

    times = take_turns(turns)
    # A row near the floor is worth more turns, whichever side of it they lead to.
    if median(a / b for a, b in times) < 1.05:
        times += take_turns(2 * turns)
    plan = slipstream.explain(compiled).traces[-1].ir.partition("plan(")[2]
    slipstream.reset()
    who = "PyTorch's" if not plan or re.search(r"^ *call ", plan, re.MULTILINE) else "ours"
    return (
        median(a for a, _ in times),
        median(a / b for a, b in times),
        who if is_right else "WRONG",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", help=f"of {', '.join(FAMILIES)}; all by default")
    parser.add_argument("--only", default="", help="a regular expression that picks rows")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--turns", type=int, default=5, help="that each side takes on a row")
    parser.add_argument("--drawn", type=int, default=12, help="random rows in each family")
    parser.add_argument("--seed", type=int, default=0, help="of the random rows")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    keep_freed_memory()

    ratios, failures = defaultdict(list), []
    for family in options.families or FAMILIES:
        for case in cases_of(family, options.drawn, options.seed):
            if not re.search(options.only, case.label):
                continue
            seconds, ratio, who = measure(case, options.turns)
            line = f"{ratio:6.2f}x {1e6 * seconds:8.0f} µs  {who:<9}  {family:<10} {case.label}"
            print(line, flush=True)
            ratios[family].append(ratio)
            if ratio < FLOOR or who == "WRONG":
                failures.append(line)

    print(f"\n{'family':<10} {'rows':>5} {'least':>7} {'geomean':>8}")
    for family, each in ratios.items():
        print(f"{family:<10} {len(each):5} {min(each):6.2f}x {geometric_mean(each):7.2f}x")
    print(f"\nRows that are wrong or below {FLOOR}x: {len(failures)}", *failures, sep="\n")
    sys.exit(1 if failures else 0)


if __name__ == "__main__":
    main()
