"""Trains on two processes, with the whole step compiled. Run it as:

torchrun --standalone --nproc-per-node 2 examples/distributed.py
"""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import slipstream

STEPS = 40

Step = Callable[[Tensor, Tensor], Tensor]


def train(prepare: Callable[[Step], Step]) -> list[float]:
    """Returns each step's loss, as the mean over all ranks."""
    torch.manual_seed(0)
    model = DistributedDataParallel(nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1)))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)

    @prepare
    def step(x: Tensor, y: Tensor) -> Tensor:
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(x), y)
        loss.backward()
        optimizer.step()
        total = loss.detach()
        dist.all_reduce(total)
        return total / dist.get_world_size()

    torch.manual_seed(1 + dist.get_rank())
    return [step(x, x.mean(1, keepdim=True)).item() for x in torch.randn(STEPS, 32, 8)]


def main() -> None:
    dist.init_process_group("gloo")
    losses = train(slipstream.compile)
    if dist.get_rank() == 0:
        print(f"The loss went from {losses[0]:.4f} to {losses[-1]:.4f}.")
        print(slipstream.stats())
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
