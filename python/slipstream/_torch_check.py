"""Importing this loads PyTorch, and fails unless the extension was built against that release."""

import sys

import torch

_REBUILD = (
    "In Slipstream's source folder, run:\n"
    f"    {sys.executable} -m pip install --no-build-isolation --force-reinstall --no-deps ."
)

try:
    from slipstream._build import TORCH_VERSION
except ModuleNotFoundError:
    raise ImportError(f"Slipstream's extension has not been built. {_REBUILD}") from None

# `torch.__version__` has its own `==`, which ignores suffixes such as `+cpu`.
if str(torch.__version__) != TORCH_VERSION:
    raise ImportError(
        f"Slipstream was built against torch {TORCH_VERSION}, but torch {torch.__version__} is "
        f"installed. PyTorch has no stable C++ ABI, so Slipstream needs a rebuild. {_REBUILD}"
    )
