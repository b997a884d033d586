"""Runs a case twice with the same seeds, uncompiled and compiled, each in a forked process.

The observations that it returns must agree, and so must its stdout and the global state that it
leaves: the RNG streams of torch, random and numpy, the grad mode and the default dtype.
"""

import contextlib
import gc
import importlib
import inspect
import io
import multiprocessing
import os
import pkgutil
import random
import signal
import traceback
import zlib

import numpy as np
import torch

from parity import cases
from parity.compare import difference
from parity.kit import Skip, snap

TIMEOUT = 60  # seconds for each side of a case


def _discover():
    for info in pkgutil.iter_modules(cases.__path__):
        module = importlib.import_module(f"{cases.__name__}.{info.name}")
        for name, fn in vars(module).items():
            if (
                inspect.isfunction(fn)
                and fn.__module__ == module.__name__
                and not name.startswith("_")
                and list(inspect.signature(fn).parameters) == ["compile"]
            ):
                yield f"{info.name}.{name}", fn


CASES = dict(_discover())


def prepare(compiler):
    """Readies a new process to call `judge`. It pays for lazy imports once, not once per fork."""
    torch.set_num_threads(1)  # thread pools do not survive fork
    importlib.import_module("torch._dynamo")
    importlib.import_module("torch.utils.checkpoint")
    if compiler == "dynamo":
        warm = torch.compile(lambda x: x.sin() + 1, backend="aot_eager")
        warm(torch.ones(2))
        warm(torch.ones(3))
        torch.compiler.reset()
    gc.collect()
    gc.freeze()


def judge(label, compiler):
    """A verdict on one case, and its detail.

    The verdict is "pass", "skip", or how the case failed:
      silent       it behaves differently, with no error
      loud         it raises an error that eager does not
      crash, hang
      no-replay    it is marked `replays=True`, and nothing in it ever replayed
      broken-case  it does not run uncompiled
    """
    status, reference = _observe_in_fork(CASES[label], "eager")
    if status != "ok":
        return ("skip" if status == "skip" else "broken-case"), reference
    status, result = _observe_in_fork(CASES[label], compiler)
    if status == "skip":
        return "loud", f"skipped only when compiled: {result}"
    if status != "ok":
        return status, result
    seen, replayed = result
    for name, want in reference[0].items():
        if found := difference(want, seen[name], name):
            return found
    return ("pass", "") if replayed else ("no-replay", "no compiled callable ever replayed")


def _observe(fn, compiler):
    """What one side of a case shows, and whether it replayed as much as it has to."""
    must_replay = compiler == "slipstream" and getattr(fn, "replays", False)
    kept = []  # filled only when needed: the leak cases must see objects die
    if compiler == "slipstream":
        import slipstream  # only here, so that the eager side is free of it

    def compile(target):
        if compiler == "eager":
            return target
        if compiler == "dynamo":
            return torch.compile(target, backend="aot_eager")
        compiled = slipstream.compile(target)
        if must_replay:
            kept.append(compiled)
        return compiled

    torch.manual_seed(0)
    random.seed(0)
    np.random.seed(0)
    with contextlib.redirect_stdout(io.StringIO()) as stdout:
        observations = fn(compile)
    if not isinstance(observations, list) or not observations:
        raise TypeError("a case must return a non-empty list")
    seen = {
        "obs": snap(observations),
        "stdout": stdout.getvalue(),
        "torch RNG state": zlib.crc32(torch.get_rng_state().numpy().tobytes()),
        "random state": random.getrandbits(32),
        "numpy RNG state": int(np.random.randint(1 << 30)),
        "grad mode": torch.is_grad_enabled(),
        "default dtype": str(torch.get_default_dtype()),
    }
    return seen, not must_replay or any(slipstream.stats(f).replays > 0 for f in kept)


def _report(fn, compiler, pipe):
    try:
        result = "ok", _observe(fn, compiler)
    except Skip as why:
        result = "skip", str(why)
    except BaseException as error:
        traceback.print_exc()
        result = "loud", f"raised {type(error).__name__}: {error}"
    pipe.send(result)
    os._exit(0)  # without waiting for threads that the case left


def _observe_in_fork(fn, compiler):
    """A status and its payload, even after a crash or a hang."""
    context = multiprocessing.get_context("fork")
    reader, writer = context.Pipe(duplex=False)
    child = context.Process(target=_report, args=(fn, compiler, writer))
    child.start()
    writer.close()
    with reader:
        if not reader.poll(TIMEOUT):
            child.kill()
            child.join()
            return "hang", f"no result after {TIMEOUT} s"
        try:
            result = reader.recv()
        except EOFError:
            result = None
    child.join()
    if child.exitcode < 0:
        return "crash", f"killed by signal {-child.exitcode} ({signal.strsignal(-child.exitcode)})"
    if child.exitcode or result is None:
        return "crash", f"exited with status {child.exitcode} and no result"
    return result
