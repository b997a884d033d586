"""Fits a small network, in eager and with the whole training step compiled."""

import time
from collections.abc import Callable

import torch
from torch import Tensor, nn

import slipstream

STEPS = 1000

Step = Callable[[Tensor, Tensor], Tensor]


def train(name: str, prepare: Callable[[Step], Step]) -> None:
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(2, 64), nn.GELU(), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 1)
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)

    @prepare
    def step(x: Tensor, y: Tensor) -> Tensor:
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(x), y)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return loss.detach()

    start = time.perf_counter()
    for x in 4 * torch.rand(STEPS, 64, 2) - 2:
        loss = step(x, x.prod(1, keepdim=True).sin())
        scheduler.step()
    print(f"{name}: loss {loss:.6f} after {STEPS} steps in {time.perf_counter() - start:.2f} s")


if __name__ == "__main__":
    train("eager", lambda step: step)
    train("compiled", slipstream.compile)
    print(slipstream.stats())
