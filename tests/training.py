"""Runs a training step compiled and in eager, on twin models, and compares all that it changes."""

import torch
from torch import nn

import slipstream
from support import assert_same

CLOSE = {"rtol": 2e-4, "atol": 2e-5}


def mlp():
    return nn.Sequential(
        nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 3)
    )


def batch(index, rows=8):
    generator = torch.Generator().manual_seed(index)
    return torch.randn(rows, 6, generator=generator), torch.randn(rows, 3, generator=generator)


def state_of(parts):
    """Weights, gradients, buffers, optimiser state, their versions, and the RNG stream."""
    tensors = []
    for part in parts:
        if isinstance(part, nn.Module):
            tensors += [*part.parameters(), *part.buffers(), *(p.grad for p in part.parameters())]
        elif isinstance(part, torch.optim.Optimizer):
            tensors += [value for state in part.state.values() for value in state.values()]
    kept = [t for part in parts if isinstance(part, nn.Module) for t in part.state_dict().values()]
    copies = [t.detach().clone() if isinstance(t, torch.Tensor) else t for t in tensors]
    return copies, [t._version for t in kept], torch.get_rng_state()


def train(build, batches, compile):
    """`build()` gives the step, then the modules and optimisers that it changes."""
    torch.manual_seed(0)
    step, *parts = build()
    step = compile(step)
    return step, [(step(*args), state_of(parts)) for args in batches]


def assert_trains_like_eager(build, batches=None, *, recordings=3, fullgraph=True, **settings):
    """Returns the compiled step."""
    batches = batches or [batch(index) for index in range(8)]
    _, want = train(build, batches, lambda step: step)
    step, got = train(build, batches, slipstream.compile(fullgraph=fullgraph, **settings))
    assert_same(got, want, **CLOSE)
    stats = slipstream.stats(step)
    assert stats.replays > 0, slipstream.explain(step)
    assert stats.recordings <= recordings, slipstream.explain(step)
    return step


def transactions(step):
    """The programs of the transactions in the trace that replayed most."""
    trace = max(slipstream.explain(step).traces, key=lambda trace: trace.replays)
    texts = trace.ir.split("transaction over")[1:]
    return [text.split("stretch:")[0].split("barrier:")[0] for text in texts]


def assert_one_transaction(step):
    """The whole step, backward pass included, is one plan, and builds no autograd graph."""
    trace = max(slipstream.explain(step).traces, key=lambda trace: trace.replays)
    segments = trace.ir.count("stretch:\n") + trace.ir.count("barrier:\n")
    assert trace.ir.startswith(f"transaction over the next {segments} segments"), trace.ir[:3000]
    assert not trace.advice
    assert f"taken {trace.replays} times" in trace.ir.splitlines()[0]
