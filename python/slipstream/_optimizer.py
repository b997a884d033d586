"""An optimiser whose own methods are compiled."""

from torch.optim import Optimizer

from slipstream._function import AnyCallable, Treatment, wrap_function

_METHODS = ("step", "zero_grad")
_ENTRIES = "_slipstream_entries"


def wrap_optimizer(optimizer: Optimizer, treatment: Treatment) -> Optimizer:
    """Shadows the methods on the instance, as a scheduler does. A second call changes nothing."""
    own = vars(optimizer)
    if _ENTRIES not in own:
        entries = {name: wrap_function(getattr(optimizer, name), treatment) for name in _METHODS}
        own.update(entries, **{_ENTRIES: tuple(entries.values())})
    return optimizer


def entries_of_optimizer(candidate: object) -> tuple[AnyCallable, ...]:
    """Empty unless it is a compiled optimiser. A scheduler may since have wrapped `step` again."""
    return tuple(vars(candidate).get(_ENTRIES, ())) if isinstance(candidate, Optimizer) else ()
