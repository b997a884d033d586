"""A JIT for PyTorch that records one real call, guards it and replays it natively."""

# First, because under another PyTorch the extension fails to load, or loads and crashes.
from slipstream import _torch_check  # noqa: F401

# isort: split
from slipstream import _log, _recompute, debug  # noqa: F401
from slipstream._api import _rebuild as _rebuild
from slipstream._api import compile, disable, reset
from slipstream._compare import Comparison, compare
from slipstream._config import config
from slipstream._core import NotCaptured
from slipstream._explain import Report, explain
from slipstream._fork import Future, fork, wait
from slipstream._install import install, uninstall
from slipstream._saved import Loaded, NotCovered, cmake_prefix_path, load, save
from slipstream._stance import set_stance
from slipstream._stats import Stats, stats

__all__ = [
    "Comparison",
    "Future",
    "Loaded",
    "NotCaptured",
    "NotCovered",
    "Report",
    "Stats",
    "cmake_prefix_path",
    "compare",
    "compile",
    "config",
    "debug",
    "disable",
    "explain",
    "fork",
    "install",
    "load",
    "reset",
    "save",
    "set_stance",
    "stats",
    "uninstall",
    "wait",
]
__version__ = "0.1.0"

_log.start_from_environment()
