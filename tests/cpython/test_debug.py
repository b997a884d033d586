"""The aids for debugging the core: `raise_sigtrap` under gdb, and the macro INSPECT."""

import contextlib
import ctypes
import io
import os
import re
import shutil
import signal
import subprocess
import sys
import textwrap
import weakref

import pytest
import torch

import slipstream
from slipstream import _core
from slipstream.debug import raise_sigtrap
from support import assert_same, handling, replaying, warm

X = torch.arange(3.0)


def test_gdb_stops_in_eager_code_in_a_recording_and_in_a_replay(tmp_path):
    if shutil.which("gdb") is None:
        pytest.skip("gdb is not installed, and `make test` found no micromamba to install it with")
    script = tmp_path / "trapped.py"
    script.write_text(
        textwrap.dedent("""
        import torch, slipstream

        def body(x):
            y = x + 1
            slipstream.debug.raise_sigtrap()
            return y * 2

        compiled = slipstream.compile(body, fullgraph=True)
        for name, function in [("eager", body), ("recording", compiled), ("replay", compiled)]:
            print("@", name, flush=True)
            print("@", function(torch.ones(1)).item(), flush=True)
        print("@", slipstream.stats(compiled), flush=True)
        """)
    )
    # Reading the symbols of PyTorch's libraries would take most of the time.
    commands = ["set auto-solib-add off", "run", "sharedlibrary slipstream/_core"]
    # A sanitiser's library is for the program alone: gdb can hang under it.
    environment = dict(os.environ)
    commands.insert(0, f"set environment LD_PRELOAD={environment.pop('LD_PRELOAD', '')}")
    commands += ["sharedlibrary libc.so"] + ["backtrace 8", "continue"] * 3
    done = subprocess.run(
        ["gdb", "-batch", "-nx", "-iex", "set debuginfod enabled off"]
        + [word for command in commands for word in ("-ex", command)]
        + ["--args", sys.executable, script],
        env=environment,
        capture_output=True,
        stdin=subprocess.DEVNULL,
        text=True,
        timeout=200,
    )
    if "ptrace: Operation not permitted" in done.stderr:
        pytest.skip("this system does not let one process trace another")
    stats = slipstream.Stats(calls=2, replays=1, recordings=1, fallbacks=0)
    assert re.findall(r"(?:^@|received signal) (SIGTRAP|.*)", done.stdout, re.MULTILINE) == [
        *("eager", "SIGTRAP", "4.0"),
        *("recording", "SIGTRAP", "4.0"),
        *("replay", "SIGTRAP", "4.0"),
        str(stats),
    ], done.stdout + done.stderr
    assert "exited normally" in done.stdout


def after_a_store(x, seen=[]):
    seen.append(1)
    raise_sigtrap()
    return x + 1


def in_a_generator(x):
    return sum(raise_sigtrap() or row for row in x)


def in_a_handler(x):
    try:
        raise KeyError
    except KeyError:
        raise_sigtrap()
    return x


def between_writes(x):
    y = x * 2
    raise_sigtrap()
    return y.add_(1).mul_(torch.rand(()) < 2)


@pytest.mark.parametrize("body", [after_a_store, in_a_generator, in_a_handler, between_writes])
def test_the_trap_never_prevents_capture(body):
    compiled, traps = slipstream.compile(body, fullgraph=True), []
    with handling(signal.SIGTRAP, lambda number, frame: traps.append(number)):
        expected = body(X)
        compiled(X)
        traps.clear()
        with replaying(compiled):
            result = compiled(X)
        assert_same(result, expected)
    assert traps


@contextlib.contextmanager
def typing(*commands):
    """Feeds the commands to each prompt, and yields what the prompts print."""
    printed, stdin = io.StringIO(), sys.stdin
    sys.stdin = io.StringIO("".join(f"{command}\n" for command in commands))
    try:
        with contextlib.redirect_stdout(printed):
            yield printed
    finally:
        sys.stdin = stdin


def trapped(x):
    y = x + 1
    raise_sigtrap()
    return y * 2


@pytest.mark.parametrize("leave", ["continue", "quit", "next", "step", "return", "until", "EOF"])
def test_inspect_during_a_recording(leave):
    compiled = slipstream.compile(trapped, fullgraph=True)
    commands = ["p int(subject)", "import torch", "p torch.ones(2).add_(20).sum().item()", "where"]
    # As the handler, the C function runs in the middle of the recorded call, with no frame.
    with handling(signal.SIGTRAP, _core.inspect), typing(*commands, leave) as printed:
        assert_same(compiled(X), (X + 1) * 2)
    assert f"(Pdb) {signal.SIGTRAP.value}\n" in printed.getvalue()
    assert "(Pdb) 42.0\n" in printed.getvalue()
    assert "trapped()" in printed.getvalue()
    assert "module.cpp(" in printed.getvalue()
    assert slipstream.stats(compiled).recordings == 1
    with handling(signal.SIGTRAP, signal.SIG_IGN), replaying(compiled):
        assert_same(compiled(X + 5), (X + 6) * 2)


def test_a_compiled_function_runs_in_cpython_at_the_prompt():
    compiled = slipstream.compile(lambda x: x + 1)
    warm(compiled, X)
    with typing("p subject(error).tolist()", "continue") as printed:
        _core.inspect(compiled, X)
    assert "[1.0, 2.0, 3.0]" in printed.getvalue()
    assert slipstream.stats(compiled).fallbacks == 1


def test_inspect_keeps_a_pending_exception():
    error = KeyError("pending")
    with typing("1 / 0", "p error", "continue") as printed, pytest.raises(KeyError) as raised:
        _core.inspect(None, error)
    assert raised.value is error
    assert error.__context__ is None
    assert "ZeroDivisionError" in printed.getvalue()
    assert "KeyError('pending')" in printed.getvalue()


def test_inspect_keeps_nothing_alive():
    subject = torch.ones(1)
    reference = weakref.ref(subject)
    with typing("subject", "p objects", "other = subject", "continue"):
        _core.inspect(subject, None)
    del subject
    assert reference() is None


def test_inspect_leaves_a_tool_in_place_and_unaware():
    files = set()

    def tool(frame, event, arg):
        files.add(frame.f_code.co_filename)

    previous = sys.gettrace()
    with typing("continue"):
        sys.settrace(tool)
        try:
            _core.inspect(None, None)
            assert sys.gettrace() is tool
            (lambda: None)()
        finally:
            sys.settrace(previous)
    assert files == {__file__}


def test_inspect_suspends_a_frame_hook():
    interpreter = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyInterpreterState_Get", ctypes.pythonapi))()
    get_hook = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(
        ("_PyInterpreterState_GetEvalFrameFunc", ctypes.pythonapi)
    )
    hooks = []

    def note():
        hooks.append(get_hook(interpreter))

    note()
    with typing("subject()", "continue"):
        previous = torch._C._dynamo.eval_frame.set_eval_frame(False)  # a hook that compiles nothing
        try:
            note()
            _core.inspect(note, None)
            note()
        finally:
            torch._C._dynamo.eval_frame.set_eval_frame(previous)
    default, before, inside, after = hooks
    assert inside == default != before == after
