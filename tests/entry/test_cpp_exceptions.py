"""`stats().cpp_exceptions`."""

import re
import shutil
import subprocess
import sys
import textwrap

import pytest
import torch

import slipstream
from support import warm


def test_each_callable_has_its_own_count_and_reset_zeroes_all():
    failing, other = (slipstream.compile(lambda x, i: x.index_add_(0, i, x[:1] + 1)) for _ in "ab")
    for compiled in (failing, other):
        warm(compiled, torch.ones(2), torch.tensor([0]))
    before = slipstream.stats().cpp_exceptions
    with pytest.raises(IndexError):
        failing(torch.ones(2), torch.tensor([9]))
    assert slipstream.stats().cpp_exceptions == before + 1
    assert [slipstream.stats(each).cpp_exceptions for each in (failing, other)] == [1, 0]
    slipstream.reset()
    assert slipstream.stats().cpp_exceptions == 0


# Each phase ends by telling both the debugger, through `getppid`, and its reader.
PHASES = """
    import contextlib, os, random
    import torch, slipstream
    from slipstream import fork, wait

    def phase(name):
        os.getppid()
        print("phase", name, slipstream.stats().cpp_exceptions, flush=True)
        slipstream.reset()

    @torch.library.custom_op("phases::double", mutates_args=())
    def double(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    def fail(fn):
        compiled = slipstream.compile(fn)
        for index in (0, 0, 9):
            with contextlib.suppress(IndexError, RuntimeError):
                compiled(torch.ones(2), torch.tensor([index]))

    double(torch.ones(1))
    phase("start")

    layer = torch.nn.Linear(3, 3)
    programs = [
        layer,
        lambda x: double(x) + 1,
        lambda x: x + random.random(),
        lambda x: x.sin() if x.sum() > 0 else x.cos(),
        lambda x: x.add_(1).sin() if x.add_(0).sum() > 0 else x.cos(),
        lambda x: wait(fork(layer, x)) + torch.jit.wait(torch.jit.fork(lambda: (x, [x])))[0],
    ]
    for compiled in map(slipstream.compile, programs):
        for rows, fill in [(1, 1.0), (1, 1.0), (2, 1.0), (2, -9.0), (2, -9.0), (1, 1.0)]:
            compiled(torch.full((rows, 3), fill))
    counts = slipstream.stats()
    assert min(counts.replays, counts.recordings, counts.fallbacks) > 0
    phase("success")

    fail(lambda x, index: x.index_add_(0, index, torch.ones(1)))
    phase("barrier")
    fail(lambda x, index: torch.linalg.cholesky((x - index).diag()))
    phase("stretch")
    fail(lambda x, index: wait(fork(torch.linalg.cholesky, (x - index).diag())))
    phase("task")
"""


@pytest.mark.skipif(shutil.which("gdb") is None, reason="needs gdb")
def test_the_count_is_what_a_debugger_sees_thrown(tmp_path):
    (tmp_path / "phases.py").write_text(textwrap.dedent(PHASES))
    (tmp_path / "count.gdb").write_text(
        textwrap.dedent("""
        set breakpoint pending on
        set auto-solib-add off
        set print thread-events off
        set $thrown = 0
        catch load libtorch_python
        run
        delete
        sharedlibrary libstdc
        sharedlibrary libc.so
        catch throw
        commands
          silent
          set $thrown = $thrown + 1
          continue
        end
        break getppid
        commands
          silent
          printf "thrown %d\\n", $thrown
          set $thrown = 0
          continue
        end
        continue
        """)
    )
    command = ["gdb", "-batch", "-nx", "-iex", "set debuginfod enabled off", "-x", "count.gdb"]
    command += ["--args", sys.executable, "phases.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    counted = {name: int(n) for name, n in re.findall(r"^phase (\w+) (\d+)", done.stdout, re.M)}
    thrown = [int(n) for n in re.findall(r"^thrown (\d+)", done.stdout, re.M)]
    # A pure operator that fails throws twice: in the replay, and when CPython runs it again.
    expected = {"start": 0, "success": 0, "barrier": 1, "stretch": 2, "task": 2}
    assert counted == expected, done.stdout + done.stderr
    assert thrown[1:] == list(expected.values())[1:]
