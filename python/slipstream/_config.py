"""The settings of the process."""

from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, final

from slipstream import _core

_APPLY = {"yield_to_tracers": _core.set_yield_to_tracers}


@final
@dataclass
class Config:
    """Settings that hold for every thread. A change takes effect at the next call."""

    yield_to_tracers: bool = True
    """Run compiled code in CPython while a debugger, profiler or coverage tool watches."""

    if not TYPE_CHECKING:  # a type checker that saw this would accept any attribute

        def __setattr__(self, name: str, value: object) -> None:
            kinds = {field.name: field.type for field in fields(self)}
            if name not in kinds:
                raise AttributeError(
                    f"slipstream.config has no setting {name!r}; it has: {', '.join(kinds)}"
                )
            if type(value) is not kinds[name]:
                raise TypeError(f"config.{name} must be a {kinds[name].__name__}, not {value!r}")
            _APPLY[name](value)
            super().__setattr__(name, value)

        def __delattr__(self, name: str) -> None:
            raise AttributeError(f"config.{name} cannot be deleted")


config = Config()
