"""What each rank runs for test_distributed.py. It saves what it saw, in eager and compiled."""

import dataclasses
import datetime
import runpy
import sys
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import slipstream
from manual import ROOT
from training import batch, mlp

STEPS = 24
ODD_STEP = 18  # at which rank 1 alone gets other data


def batches():
    return [batch(2 * index + dist.get_rank()) for index in range(STEPS)]


def train(model, compile_step, batches):
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

    @compile_step
    def step(x, y):
        optimizer.zero_grad()
        loss = F.mse_loss(model(x), y)
        if loss > 100:
            loss = loss.log()
        loss.backward()
        optimizer.step()
        total = loss.detach().clone()
        dist.all_reduce(total)
        return total

    return [step(*args) for args in batches]


def unchanged(target):
    return target


def example(compile):
    return runpy.run_path(ROOT / "examples/distributed.py")["train"](compile)


def inside(compile):
    model = DistributedDataParallel(compile(mlp()))
    losses = train(model, unchanged, batches())
    is_fused = model(batch(0)[0]).grad_fn.name() == "SlipstreamBackward"
    assert is_fused == (compile is not unchanged)
    return losses


def around(compile):
    return train(compile(DistributedDataParallel(mlp())), unchanged, batches())


def buffers(compile):
    model = DistributedDataParallel(nn.Sequential(mlp(), nn.Tanh(), nn.BatchNorm1d(3)))
    return train(model, compile, batches()), model.state_dict()


def one_rank_exits(compile):
    data = batches()
    if dist.get_rank() == 1:
        data[ODD_STEP][1].add_(50)
    return train(DistributedDataParallel(mlp()), compile, data)


def one_rank_records(compile):
    data = batches()
    if dist.get_rank() == 1:
        data[ODD_STEP] = batch(0, rows=5)
    return train(DistributedDataParallel(mlp()), compile, data)


def collectives(compile):
    @compile
    def mix(x):
        total = x.sin()
        work = dist.all_reduce(total, async_op=True)
        own = x * 2
        work.wait()
        if x.sum() > 100:
            own = own.sqrt()
        parts = [torch.empty_like(own) for _ in range(dist.get_world_size())]
        dist.all_gather(parts, own + total)
        last = torch.stack(parts).sum(0) + x
        dist.broadcast(last, 1)
        dist.barrier()
        return last + 1

    inputs = [x for x, _ in batches()]
    if dist.get_rank() == 1:
        inputs[ODD_STEP].add_(50)
    return [mix(x) for x in inputs]


def functional_collectives(compile):
    from torch.distributed import _functional_collectives as functional

    mix = compile(lambda x: functional.all_reduce(x.sin(), "sum", dist.group.WORLD).wait().cos())
    return [mix(x) for x, _ in batches()]


def sharded(compile, whole_step):
    model, mesh = mlp(), init_device_mesh("cpu", (dist.get_world_size(),))
    for part in model[0], model[2], model:
        fully_shard(part, mesh=mesh)
    if whole_step:
        return train(model, compile, batches())
    return train(compile(model), unchanged, batches())


CASES = {
    "example": example,
    "inside": inside,
    "around": around,
    "buffers": buffers,
    "one_rank_exits": one_rank_exits,
    "one_rank_records": one_rank_records,
    "collectives": collectives,
    "functional_collectives": functional_collectives,
    "sharded_module": partial(sharded, whole_step=False),
    "sharded_step": partial(sharded, whole_step=True),
}


def observe(case, compile):
    slipstream.reset()
    torch.manual_seed(0)
    before = dist.group.WORLD._get_sequence_number_for_group()
    result = case(compile)
    issued = dist.group.WORLD._get_sequence_number_for_group() - before
    return {"result": result, "collectives": issued} | dataclasses.asdict(slipstream.stats())


def main():
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=120))
    seen = {
        name: [observe(case, compile) for compile in (unchanged, slipstream.compile)]
        for name, case in CASES.items()
    }
    torch.save(seen, Path(sys.argv[1], f"{dist.get_rank()}.pt"))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
