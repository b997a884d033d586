"""Installs the last commit by each route into a new environment, and runs the README's example.

Each route is a whole build, which takes some minutes.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from manual import ROOT, examples_in

ROUTES = ("wheel", "wheel-isolated", "git", "git-isolated", "uv")
CHECKS = """
from importlib import metadata, resources
assert metadata.requires("torch-slipstream") == [f"torch=={metadata.version('torch')}"]
assert "site-packages" in slipstream.__file__
assert all((resources.files("slipstream") / name).is_file() for name in ("py.typed", "_core.pyi"))
assert slipstream.stats(model).replays == 99
assert "slipstream" in torch.compiler.list_backends()

import subprocess, sys
slipstream.save(model, "model")
library = f"ctypes.CDLL('{slipstream.cmake_prefix_path}/lib/libslipstream.so')"
loading = f"import ctypes; assert {library}.slipstream_load(b'model')"
subprocess.run([sys.executable, "-c", loading], check=True)
assert all(
    (resources.files("slipstream") / name).is_file()
    for name in ("include/slipstream.h", "cmake/SlipstreamConfig.cmake")
)
"""


def run(*command, folder):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    subprocess.run(command, cwd=folder, env=env, check=True)


def new_environment(folder, name, *packages):
    run(sys.executable, "-m", "venv", name, folder=folder)
    python = folder / name / "bin/python"
    run(python, "-m", "pip", "install", "--quiet", "pip>=25.3", *packages, folder=folder)
    return python


def install(route, torch, folder):
    """Returns the interpreter that has Slipstream."""
    source = f"git+file://{ROOT}"
    if route.endswith("isolated"):
        # Or the build would take the newest PyTorch.
        (folder / "torch.txt").write_text(f"torch=={torch}\n")
        python, flags = new_environment(folder, "first"), ["--build-constraint", "torch.txt"]
    else:
        tools = f"torch=={torch}", "scikit-build-core", "cmake", "ninja"
        python, flags = new_environment(folder, "first", *tools), ["--no-build-isolation"]
    if route == "uv":
        run(python, "-m", "pip", "install", "--quiet", "uv", folder=folder)
        run(python, "-m", "uv", "pip", "install", "--quiet", *flags, source, folder=folder)
        return python
    if route.startswith("git"):
        run(python, "-m", "pip", "install", "--quiet", *flags, source, folder=folder)
        return python
    run(python, "-m", "pip", "wheel", "--quiet", "--no-deps", *flags, source, folder=folder)
    return new_environment(folder, "second", *folder.glob("*.whl"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--torch", required=True)
    parser.add_argument("--route", action="append", choices=ROUTES)
    args = parser.parse_args()
    for route in args.route or ROUTES:
        with tempfile.TemporaryDirectory() as folder:
            python = install(route, args.torch, Path(folder))
            run(python, "-c", examples_in(ROOT / "README.md") + CHECKS, folder=folder)
        print(f"{route}: passed", flush=True)


if __name__ == "__main__":
    main()
