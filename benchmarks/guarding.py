"""What the guards of an unchanged module cost, with the shortcut and without it."""

import timeit

import torch
from torch import nn

import slipstream


class Idle(nn.Module):
    """It is read on every call, and adds no operator."""

    def __init__(self) -> None:
        super().__init__()
        self.active = False

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return -x if self.active else x


def microseconds(modules: int, *, shortcut: bool = True, busy: bool = False) -> float:
    """If `busy`, a dict is made between calls, after which Python 3.11 must read every tag."""
    slipstream.config.use_recursive_dict_tags_for_guards = shortcut
    model = nn.Sequential(*(Idle() for _ in range(modules)), nn.Tanh())
    compiled, x = slipstream.compile(model, fullgraph=True), torch.ones(4)
    call = (lambda: ({}, compiled(x))) if busy else (lambda: compiled(x))
    return 1e6 * min(timeit.repeat(call, number=100, repeat=30)) / 100


@torch.no_grad()
def main() -> None:
    for busy in (False, True):
        print("With a new dict between calls:" if busy else "With no other work:")
        base = microseconds(0, busy=busy)
        for modules in (100, 1000, 3000):
            short = microseconds(modules, busy=busy)
            full = microseconds(modules, shortcut=False, busy=busy)
            each = 1000 * (short - base) / modules
            print(
                f"  {modules} modules: {short:.1f} µs a call, {each:.1f} ns a module, "
                f"{full / short:.1f}x faster than the full tree"
            )


if __name__ == "__main__":
    main()
