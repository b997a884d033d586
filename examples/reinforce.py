"""Learns to balance a pole on a cart. The policy, the simulator and the update are all compiled."""

import time

import torch
from torch import Tensor, nn
from torch.distributions import Categorical

import slipstream

CARTS, HORIZON, UPDATES = 64, 100, 40
TICK = 0.02  # seconds

torch.manual_seed(0)
policy = nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 2))
optimizer = torch.optim.Adam(policy.parameters(), lr=0.02)


def simulate(state: Tensor, action: Tensor) -> Tensor:
    _, speed, angle, spin = state.unbind(-1)
    push = (20.0 * action - 10.0 + 0.05 * spin**2 * angle.sin()) / 1.1
    turn = (9.8 * angle.sin() - angle.cos() * push) / (2 / 3 - angle.cos() ** 2 / 22)
    return state + TICK * torch.stack([speed, push - turn * angle.cos() / 22, spin, turn], -1)


@slipstream.compile(fullgraph=True)
@torch.no_grad()
def act(state: Tensor, upright: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    action = Categorical(logits=policy(state)).sample()
    following = simulate(state, action)
    upright = upright & (following[:, 2].abs() < 0.21) & (following[:, 0].abs() < 2.4)
    return action, torch.where(upright[:, None], following, state), upright


@slipstream.compile(fullgraph=True)
def learn(states: Tensor, actions: Tensor, rewards: Tensor) -> None:
    to_come = rewards.flip(0).cumsum(0).flip(0)
    advantage = (to_come - to_come.mean(1, keepdim=True)) * rewards
    optimizer.zero_grad()
    loss = -(Categorical(logits=policy(states)).log_prob(actions) * advantage).mean()
    loss.backward()
    optimizer.step()


def main() -> None:
    start = time.perf_counter()
    for update in range(UPDATES + 1):
        state, upright = 0.05 * torch.randn(CARTS, 4), torch.ones(CARTS, dtype=torch.bool)
        steps = []
        for _ in range(HORIZON):
            action, following, upright = act(state, upright)
            steps.append((state, action, upright))
            state = following
        states, actions, rewards = map(torch.stack, zip(*steps, strict=True))
        learn(states, actions, rewards.float())
        if update % 10 == 0:
            print(f"update {update}: {rewards.sum() / CARTS:.1f} steps upright")
    print(f"{time.perf_counter() - start:.2f} s; set SLIPSTREAM_DISABLE=1 to compare with eager")
    print(slipstream.stats())


if __name__ == "__main__":
    main()
