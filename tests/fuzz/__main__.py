"""Runs random programs under `slipstream.compile` and in eager, and prints those that differ.

After each call the two must agree in values, dtypes, shapes, strides, aliasing, identity, written
inputs, versions, gradients, the random stream and exceptions. Batches of programs run in forked
children, so a crash or a hang is a finding too. The exit status is 1 if there is any finding.
"""

import argparse
import collections
import contextlib
import gc
import json
import math
import os
import random
import resource
import signal
import sys
import time
import traceback
import warnings

import torch

import slipstream
from fuzz import inputs
from fuzz.checking import Finding, check, shrink
from fuzz.excuses import excuse_for
from fuzz.loops import write_loops
from fuzz.rounding import Noise
from fuzz.training import write_training
from fuzz.writing import write_program

# And how often each comes.
KINDS = {"ops": 8, "fused": 8, "layers": 4, "grad": 5, "train": 1, "loops": 5, "beneath": 4}
WRITERS = {"train": write_training, "loops": write_loops}
BATCH = 100
PATIENCE = 300  # seconds for one program
MOST_MEMORY = 1 << 30  # a program that asks for more gets an error
OWN_ERROR = 3  # the exit status of a child in which the fuzzer itself has raised


def generate(options, index):
    rng = random.Random(f"{options.seed}/{index}")
    kind = rng.choices(options.kind, [KINDS[each] for each in options.kind])[0]
    return WRITERS[kind](rng) if kind in WRITERS else write_program(rng, kind)


def show(options, index, what, text):
    again = f"--seed {options.seed} --only {index} --threads {threads_for(options, index)}"
    print(f"\n== {again}: {what}\n{text}", flush=True)


def start_child(job):
    if child := os.fork():
        return child
    try:
        job()
        os._exit(0)
    except BaseException:
        traceback.print_exc()
        os._exit(OWN_ERROR)


def status_of(child):
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def threads_for(options, index):
    return options.threads[index // BATCH % len(options.threads)]


def prepare_to_run(threads):
    """Only in a process that will not fork, since OpenMP's threads would not follow."""
    torch.set_num_threads(threads)
    # AddressSanitizer reserves terabytes. It is given its own limit, in ASAN_OPTIONS.
    if not hasattr(inputs.LIBC, "__asan_init"):
        with open("/proc/self/statm") as status:
            limit = int(status.read().split()[0]) * resource.getpagesize() + MOST_MEMORY
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))


def work(options, indices, report):
    prepare_to_run(threads_for(options, indices[0]))
    for index in indices:
        if time.monotonic() > options.deadline:
            break
        signal.alarm(PATIENCE)
        tally = collections.Counter(programs=1)
        report(index=index, stage="writing")
        program = generate(options, index)
        if options.only is not None:
            print(program.describe(0), flush=True)
        report(index=index, stage="running")
        if finding := check(program, tally):
            program, finding = shrink(program, finding, options.shrink)
            text = program.describe(finding.call)
            if excuse := excuse_for(str(finding), text):
                tally[f"excused ({excuse})"] += 1
            else:
                tally["findings"] += 1
            if not excuse or options.show_excused:
                show(options, index, f"{finding} ({excuse})" if excuse else finding, text)
        report(index=index, stage="done", tally=tally)


def run_batch(options, indices, total):
    """Gives the child's last report and its exit status."""
    read, write = os.pipe()
    report = lambda **fields: os.write(write, json.dumps(fields).encode() + b"\n")
    child = start_child(lambda: work(options, indices, report))
    os.close(write)
    last = {"index": indices[-1], "stage": "done"}
    with os.fdopen(read) as pipe:
        for line in pipe:
            last = json.loads(line)
            total.update(last.get("tally", {}))
    return last, status_of(child)


def crashes(threads, program, wrap=slipstream.compile):
    """As `check`, for crashes. A damaged heap may take some runs to show."""

    def run():
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
        prepare_to_run(threads)
        signal.alarm(PATIENCE)
        for _ in range(4):
            collections.deque(program.run(wrap, contextlib.nullcontext()), 0)

    ended = status_of(start_child(run)) not in (0, OWN_ERROR)
    return Finding("crash", len(program.calls) - 1, "") if ended else None


def look_into(options, last, status):
    """Shows the program in which a child ended, and returns what to count it as."""
    what = {OWN_ERROR: "error in the fuzzer", -signal.SIGALRM: "hang"}.get(status, "crash")
    text, counter = "", "findings"
    if last["stage"] == "writing" and what == "crash":
        what = counter = "eager crashes"
    elif last["stage"] != "writing":
        program, threads = generate(options, last["index"]), threads_for(options, last["index"])
        if what == "crash" and crashes(threads, program, lambda function: function):
            what = counter = "eager crashes"
        elif what == "crash" and (finding := crashes(threads, program)):
            again = lambda candidate: crashes(threads, candidate)
            program, _ = shrink(program, finding, 5 * options.shrink, again)
        text = program.describe(len(program.calls) - 1)
    show(options, last["index"], f"{what} (status {status})", text)
    return counter


def parse_options():
    parser = argparse.ArgumentParser(prog="python -m fuzz", description=__doc__)
    add = parser.add_argument
    numbers = lambda text: [int(each) for each in text.split(",")]
    add("--seed", type=int, default=0)
    add("--count", type=int, default=500, help="how many programs")
    add("--threads", type=numbers, default=[1], help="intra-op threads; batches take 1,2 in turn")
    add("--kind", type=lambda text: text.split(","), default=list(KINDS), help=",".join(KINDS))
    add("--only", type=int, help="run only this program of the seed; give the same --kind")
    add("--seconds", type=float, default=math.inf, help="start no program after this long")
    add("--shrink", type=float, default=2, help="CPU seconds for shrinking one finding")
    add("--fence", action="store_true", help="make a kernel crash if it leaves its operands")
    add("--show-excused", action="store_true", help="print the excused programs too")
    options = parser.parse_args()
    options.deadline = time.monotonic() + options.seconds
    return options


def main():
    options = parse_options()
    inputs.fencing = options.fence
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    # These import much, which each child would otherwise do again.
    torch.optim.SGD([torch.zeros(1)]).step()
    with Noise(0):
        torch.zeros(1).sum()
    gc.freeze()

    total = collections.Counter(findings=0, programs=0)
    index, end = (0, options.count) if options.only is None else (options.only, options.only + 1)
    while index < end and time.monotonic() < options.deadline:
        batch = range(index, min(index - index % BATCH + BATCH, end))
        last, status = run_batch(options, batch, total)
        index = last["index"] + 1
        if status != 0:
            total[look_into(options, last, status)] += 1
    print(f"seed {options.seed}: " + ", ".join(f"{count} {name}" for name, count in total.items()))
    return total["findings"] != 0


if __name__ == "__main__":
    sys.exit(main())
