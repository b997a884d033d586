"""The prompt that the C++ macro INSPECT opens."""

import pdb
import sys
from types import FrameType


class _Prompt(pdb.Pdb):
    """There is no Python code to step through, so any command that resumes just leaves.

    The trace function is left alone: it may be the recorder's, or a tool's.
    """

    def set_continue(self) -> None:
        pass

    def set_quit(self) -> None:
        pass

    def set_step(self) -> None:
        pass

    def set_stepinstr(self) -> None:
        pass

    def set_next(self, frame: FrameType) -> None:
        pass

    def set_return(self, frame: FrameType) -> None:
        pass

    def set_until(self, frame: FrameType, lineno: int | None = None) -> None:
        pass


def _interact() -> None:
    prompt = _Prompt(nosigint=True)
    prompt.reset()
    prompt.interaction(sys._getframe(1), None)


def inspect(file: str, line: int, spelling: str, values: list[object]) -> None:
    """Prompts in a frame that stands for the C++ line, and has `values` as its variables."""
    names = [name.strip() for name in spelling.split(",")]
    variables: dict[str, object] = {"objects": tuple(values), "_interact": _interact}
    if len(names) == len(values):  # otherwise some argument has a comma of its own
        variables |= {n: v for n, v in zip(names, values, strict=True) if n.isidentifier()}
    print(f"INSPECT({spelling})")
    try:
        exec(compile("\n" * (line - 1) + "_interact()", file, "exec"), variables)
    finally:
        variables.clear()
