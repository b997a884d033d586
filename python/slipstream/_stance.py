"""`set_stance`, which says when warm-up is over."""

from contextlib import AbstractContextManager, ExitStack

from slipstream import _core

_WARM_UP_IS_OVER = {"default": False, "eager_on_recompile": True}


def set_stance(stance: str = "default") -> AbstractContextManager[object]:
    """Sets what every compiled callable does with a call that none of its traces fits.

    It takes effect at once, on all threads. In a `with` statement it lasts until the block ends.

    Args:
        stance: "default" records such a call. "eager_on_recompile" runs it in CPython, so that no
            call waits for a recording.

    Raises:
        ValueError: The stance is unknown.
    """
    if not isinstance(stance, str) or stance not in _WARM_UP_IS_OVER:
        choices = ", ".join(map(repr, _WARM_UP_IS_OVER))
        raise ValueError(f"unknown stance {stance!r}; the valid stances are: {choices}")
    block = ExitStack()
    block.callback(_core.set_warm_up_over, _core.set_warm_up_over(_WARM_UP_IS_OVER[stance]))
    return block
