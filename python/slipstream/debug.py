"""Aids for debugging Slipstream, or other native code, from a Python program."""

import torch

from slipstream import _core  # noqa: F401  (it defines the operator)

__all__ = ["raise_sigtrap"]

_sigtrap = torch.ops.slipstream.sigtrap.default


def raise_sigtrap() -> None:
    """Stops a native debugger, such as gdb, here. In compiled code, each replay stops too.

    With no debugger attached and no handler for SIGTRAP, the signal ends the process.
    """
    _sigtrap()
