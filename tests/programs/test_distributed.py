"""Two processes under torchrun, over gloo on loopback."""

import os
import subprocess
import sys

import pytest
import torch

from manual import ROOT
from ranks import CASES, STEPS
from support import assert_same
from training import CLOSE

WITH_TENSOR_SUBCLASSES = {"functional_collectives", "sharded_module", "sharded_step"}


def torchrun(script, *args):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(
        [*command, script, *args], env=env, capture_output=True, text=True, timeout=900
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    torchrun(ROOT / "tests/ranks.py", folder)
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


@pytest.mark.parametrize("case", CASES)
def test_each_rank_sees_what_it_sees_in_eager(ranks, case):
    for seen in ranks:
        want, got = seen[case]
        assert_same(
            *(
                torch.tensor(each["result"]) if case == "example" else each["result"]
                for each in (got, want)
            ),
            **CLOSE,
        )
        assert got["collectives"] == want["collectives"] >= STEPS
        assert case in WITH_TENSOR_SUBCLASSES or got["replays"] >= STEPS // 2


@pytest.mark.parametrize("case", ["one_rank_exits", "collectives"])
def test_only_one_rank_takes_the_side_exit(ranks, case):
    first, second = (seen[case][1] for seen in ranks)
    assert second["side_exits"] == first["side_exits"] + 1


def test_only_one_rank_records_again(ranks):
    first, second = (seen["one_rank_records"][1] for seen in ranks)
    assert second["recordings"] > first["recordings"]


def test_the_example_runs():
    assert "The loss went from" in torchrun(ROOT / "examples/distributed.py")
