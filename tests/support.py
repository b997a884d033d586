"""Helpers that the tests share."""

import contextlib
import os
import signal
import subprocess
import sys
import textwrap

import torch
from torch.utils._pytree import tree_flatten

import slipstream


def assert_same(got, want, **tolerances):
    """Asserts that two results have one structure, and agree in values, dtypes and strides."""
    got_leaves, got_structure = tree_flatten(got)
    want_leaves, want_structure = tree_flatten(want)
    assert got_structure == want_structure
    for a, b in zip(got_leaves, want_leaves, strict=True):
        assert type(a) is type(b)
        if isinstance(b, torch.Tensor):
            torch.testing.assert_close(a, b, equal_nan=True, check_stride=True, **tolerances)
            assert a.requires_grad == b.requires_grad
        else:
            assert a == b or (a != a and b != b)


@contextlib.contextmanager
def replaying(compiled):
    """Asserts that the block calls `compiled`, and that each of those calls replays."""
    before = slipstream.stats(compiled)
    yield
    after = slipstream.stats(compiled)
    assert after.replays - before.replays == after.calls - before.calls > 0, (before, after)


def warm(compiled, *args, **kwargs):
    """Calls `compiled` until it replays, and returns the result of that replay."""
    for _ in range(3):  # a first call may do one-off work, and leave no trace
        before = slipstream.stats(compiled).replays
        result = compiled(*args, **kwargs)
        if slipstream.stats(compiled).replays > before:
            return result
    raise AssertionError(f"no call replayed: {slipstream.stats(compiled)}")


def assert_replays_like_eager(fn, make_args, *, calls=3, fullgraph=True, **tolerances):
    """Compiles `fn`, warms it up, and compares replays on new arguments with eager.

    `make_args()` returns a tuple. Each side calls it under the same seed and so gets its own
    arguments, which are compared afterwards, as is the RNG stream. Returns the compiled callable.
    """

    def run(target, seed):
        torch.manual_seed(seed)
        args = make_args()
        result = target(*args)
        tensors = [leaf for leaf in tree_flatten(args)[0] if isinstance(leaf, torch.Tensor)]
        return result, tensors, torch.get_rng_state()

    compiled = slipstream.compile(fn, fullgraph=fullgraph)
    for seed in range(2):
        assert_same(run(compiled, seed), run(fn, seed), **tolerances)
    for seed in range(2, 2 + calls):
        with replaying(compiled):
            got = run(compiled, seed)
        assert_same(got, run(fn, seed), **tolerances)
    return compiled


@contextlib.contextmanager
def handling(number, handler):
    """Installs a signal handler for the block."""
    previous = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, previous)


def run_python(source, **env):
    """Runs a script in a new interpreter, asserts that it succeeds, and returns its stdout."""
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(source)],
        env=os.environ | env,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout
