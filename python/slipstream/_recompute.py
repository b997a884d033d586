"""What a replay calls in place of `torch.utils.checkpoint.checkpoint`."""

from typing import Any

from slipstream import _core
from slipstream._function import AnyCallable, Reduced

# With one of these, the second run of the function is not just the first one again.
_SPECIAL = frozenset({"context_fn", "debug", "preserve_rng_state"})


def _call(function: AnyCallable, /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def _reduce(target: AnyCallable) -> Reduced:
    raise TypeError("a part of a trace cannot be pickled")


class Checkpointer:
    """Gives `checkpoint` a compiled form of the function. Each trace that needs one has its own."""

    def __init__(self) -> None:
        self._compiled = _core.Compiled(_call, _reduce)
        self._recomputing = _core.Compiled(_call, _reduce, recomputes=True)

    def __call__(self, checkpoint: AnyCallable, /, *args: Any, **kwargs: Any) -> Any:
        if not args or not callable(args[0]) or not _SPECIAL.isdisjoint(kwargs):
            return checkpoint(*args, **kwargs)
        function = args[0]
        is_reentrant = kwargs.get("use_reentrant") is not False
        next_run: AnyCallable = self._compiled if is_reentrant else self._recomputing

        # A replay shows PyTorch's hooks nothing. So they ask for a second run only after one in
        # CPython, and must then see the same operators.
        def run(*given: Any, **named: Any) -> Any:
            nonlocal next_run
            this_run, next_run = next_run, next_run if is_reentrant else _call
            return this_run(function, *given, **named)

        return checkpoint(run, *args[1:], **kwargs)
