"""The settings of the process."""

import sys
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, final

from slipstream import _core

_APPLY = {
    "max_saved_pointers_for_recursive_dict_tags_check": _core.set_max_tags,
    "recompile_limit": _core.set_recompile_limit,
    "use_recursive_dict_tags_for_guards": _core.set_shortcut,
    "yield_to_tracers": _core.set_yield_to_tracers,
}


@final
@dataclass
class Config:
    """Settings that hold for every thread. A change takes effect at the next call."""

    yield_to_tracers: bool = True
    """Run compiled code in CPython while a debugger, profiler or coverage tool watches."""

    recompile_limit: int = 64
    """The most traces and lasting refusals that one callable keeps for one place."""

    use_recursive_dict_tags_for_guards: bool = True
    """Skip the guards of dicts and classes that watchers or version tags show to be unchanged."""

    max_saved_pointers_for_recursive_dict_tags_check: int = 256
    """The most dicts and classes in one such subtree. A larger tree is covered as several."""

    if not TYPE_CHECKING:  # a type checker that saw this would accept any attribute

        def __setattr__(self, name: str, value: object) -> None:
            kinds = {field.name: field.type for field in fields(self)}
            if name not in kinds:
                raise AttributeError(
                    f"slipstream.config has no setting {name!r}; it has: {', '.join(kinds)}"
                )
            if type(value) is not kinds[name]:
                raise TypeError(
                    f"config.{name} must be of type {kinds[name].__name__}, not {value!r}"
                )
            if kinds[name] is int and value < 1:
                raise ValueError(f"config.{name} must be at least 1, not {value}")
            _APPLY[name](min(value, sys.maxsize))
            super().__setattr__(name, value)

        def __delattr__(self, name: str) -> None:
            raise AttributeError(f"config.{name} cannot be deleted")


config = Config()
