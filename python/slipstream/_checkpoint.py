"""Reads checkpoints of modules that `torch.compile` wrapped, whose keys have `_orig_mod` parts."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

from torch import nn

_WRAPPER = "_orig_mod"


def renamed(state_dict: Mapping[str, Any], module: nn.Module) -> Mapping[str, Any]:
    """The checkpoint with the keys that `module` expects. The argument is not changed."""
    if not isinstance(state_dict, Mapping) or not any(_WRAPPER in key for key in state_dict):
        return state_dict
    result = OrderedDict(state_dict)
    rename_in_place(result, "", module)
    if (metadata := getattr(state_dict, "_metadata", None)) is not None:
        # A wrapper's row comes before that of the module inside it, which therefore wins.
        vars(result)["_metadata"] = {_plain_key(key, module): row for key, row in metadata.items()}
    return result


def rename_in_place(state_dict: dict[str, Any], prefix: str, module: nn.Module) -> None:
    """Renames the keys of a module that lies at `prefix`. A clash is left for `strict` to find."""
    for key in [key for key in state_dict if key.startswith(prefix) and _WRAPPER in key]:
        plain = prefix + _plain_key(key.removeprefix(prefix), module)
        if plain not in state_dict:
            state_dict[plain] = state_dict.pop(key)


def _plain_key(key: str, root: nn.Module) -> str:
    """Drops each wrapper's part, except where `root` has such a wrapper too."""
    kept = []
    module: nn.Module | None = root
    for part in key.split("."):
        children = {} if module is None else module._modules
        if part != _WRAPPER or part in children:
            kept.append(part)
            module = children.get(part)
    return ".".join(kept)
