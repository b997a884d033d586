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


def microseconds(modules: int, *, shortcut: bool) -> float:
    slipstream.config.use_recursive_dict_tags_for_guards = shortcut
    model = nn.Sequential(*(Idle() for _ in range(modules)), nn.Tanh())
    compiled, x = slipstream.compile(model, fullgraph=True), torch.ones(4)
    return 1e6 * min(timeit.repeat(lambda: compiled(x), number=100, repeat=30)) / 100


@torch.no_grad()
def main() -> None:
    base = microseconds(0, shortcut=True)
    for modules in (100, 1000, 3000):
        short, full = (microseconds(modules, shortcut=shortcut) for shortcut in (True, False))
        print(
            f"{modules} modules: {short:.1f} µs a call, or {1000 * (short - base) / modules:.1f} "
            f"ns a module; {full / short:.1f}x faster than the full tree"
        )


if __name__ == "__main__":
    main()
