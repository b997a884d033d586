"""Runs a script or a module with `torch.compile` served by Slipstream, and then sums up."""

import runpy
import sys
from pathlib import Path

import slipstream

_USAGE = "usage: python -m slipstream (script.py | -m module) [arguments]"


def _run(arguments: list[str]) -> object:
    """Gives the program's globals, which keep what it has compiled alive."""
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        return runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    sys.argv = arguments
    if not sys.flags.safe_path:
        sys.path[0] = str(Path(arguments[0]).resolve().parent)
    return runpy.run_path(arguments[0], run_name="__main__")


def _sum_up() -> None:
    report = slipstream.explain()
    lines = report.summary if report.stats.calls or report.compiled else ["Nothing was compiled."]
    print(*(f"[slipstream] {line}" for line in lines), sep="\n", file=sys.stderr)


def main(arguments: list[str]) -> None:
    if not arguments or (
        arguments[0].startswith("-") and (arguments[0] != "-m" or not arguments[1:])
    ):
        print(_USAGE, file=sys.stderr)
        sys.exit(0 if arguments[:1] in (["-h"], ["--help"]) else 2)
    if arguments[0] != "-m" and not Path(arguments[0]).exists():
        print(f"python -m slipstream: there is no file {arguments[0]!r}", file=sys.stderr)
        sys.exit(2)
    slipstream.install()
    try:
        _program = _run(arguments)
    finally:
        _sum_up()


if __name__ == "__main__":
    main(sys.argv[1:])
