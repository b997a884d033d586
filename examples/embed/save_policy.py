"""Saves a policy that has a branch, for act.cpp to run."""

import sys

import torch
from torch import Tensor, nn

import slipstream


class Policy(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(
            nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 2)
        )

    def forward(self, observation: Tensor) -> Tensor:
        if observation[0, 2].abs() > 1:  # the pole is falling
            return self.net(observation).sign()
        return self.net(observation).softmax(-1)


if __name__ == "__main__":
    policy = slipstream.compile(Policy(), fullgraph=True)
    with torch.no_grad():
        for angle in 2.0, 0.3:
            actions = policy(torch.tensor([[0.1, -0.2, angle, 0.4]]))
    slipstream.save(policy, sys.argv[1])
    print(*actions[0].tolist())
