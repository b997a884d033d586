"""The build refuses an interpreter that Slipstream does not know."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from manual import ROOT

VERSION = "{}.{}".format(*sys.version_info)

# Each makes the running interpreter describe itself as another.
DISGUISES = {
    f"free-threaded CPython {VERSION}": "sysconfig.get_config_vars()['Py_GIL_DISABLED'] = 1",
    f"PyPy {VERSION}": "platform.python_implementation = lambda: 'PyPy'",
    "CPython 3.10": "sys.version_info = (3, 10, 0, 'final', 0)",
    "CPython 3.15": "sys.version_info = (3, 15, 0, 'final', 0)",
}


@pytest.mark.parametrize("interpreter", DISGUISES)
def test_an_unknown_interpreter_is_refused(interpreter, tmp_path):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    cmake = shutil.which("cmake", path=path)
    if cmake is None:
        pytest.skip("cmake is not installed; `make test` installs it")
    disguise = f"import platform, sys, sysconfig\n{DISGUISES[interpreter]}\n"
    (tmp_path / "sitecustomize.py").write_text(disguise)
    python = tmp_path / "python"
    python.write_text(f'#!/bin/sh\nPYTHONPATH="{tmp_path}" exec "{sys.executable}" "$@"\n')
    python.chmod(0o755)

    command = [cmake, "-S", ROOT, "-B", tmp_path / "build", f"-DPython_EXECUTABLE={python}"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    message = " ".join(done.stderr.split())
    assert done.returncode != 0
    assert "needs CPython 3.11, 3.12, 3.13 or 3.14, built with the GIL" in message
    assert f"is {interpreter}." in message
