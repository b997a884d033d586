"""Times forward and backward where only the module is compiled, and the caller runs `backward`."""

import timeit
from functools import partial
from statistics import median

import torch
from torch import Tensor, nn

import measure
import slipstream
from report import duration
from workloads import SmallTransformer, mlp, small_cnn


def both_passes(model: nn.Module, x: Tensor) -> None:
    model(x).sum().backward()


def main() -> None:
    torch.set_num_threads(1)
    cases = {
        "one linear layer": (nn.Linear(4, 4), torch.randn(1, 4)),
        "small MLP": (mlp(16, 64, 4), torch.randn(32, 16)),
        "wide MLP": (mlp(512, 1024, 512), torch.randn(64, 512)),
        "small CNN": (small_cnn(), torch.randn(16, 1, 28, 28)),
        "small transformer": (SmallTransformer(256, 32, 64), torch.randint(256, (8, 32))),
    }
    for name, (model, x) in cases.items():
        timers = [
            timeit.Timer(partial(both_passes, each, x))
            for each in (model, slipstream.compile(model))
        ]
        calls = max(1, round(3 * measure.ROUND_SECONDS / min(timer.timeit(3) for timer in timers)))
        rounds = [[timer.timeit(calls) / calls for timer in timers] for _ in range(60)]
        eager = median(each[0] for each in rounds)
        print(f"{name}: eager {duration(eager)}, compiled {median(a / b for a, b in rounds):.2f}x")


if __name__ == "__main__":
    main()
