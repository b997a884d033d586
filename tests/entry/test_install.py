"""`install`, `python -m slipstream` and the back end for `torch.compile`."""

import os
import subprocess
import sys
import tomllib

import pytest
import torch
from torch import nn

import slipstream
from manual import ROOT
from support import assert_same

X = torch.ones(4)
SCRIPT = """
import sys, torch
import neighbour

double = torch.compile(neighbour.double, mode="reduce-overhead")
print(sys.argv[1:], __name__, [double(torch.ones(1)).item() for _ in range(3)])
sys.exit(int(sys.argv[1]))
"""


@pytest.fixture
def installed():
    original = torch.compile
    slipstream.install()
    slipstream.install()
    yield
    slipstream.uninstall()
    assert torch.compile is original


def python(*arguments, **settings):
    command = [sys.executable, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **settings)


def test_each_way_to_compile_is_served(installed):
    layer, other = nn.Linear(4, 4), nn.Linear(4, 4)
    other.compile(options={"max_autotune": True})
    decorated = torch.compile(dynamic=False)(lambda x: x.sin())
    before = slipstream.stats().replays
    for each in torch.compile(layer), other, decorated:
        results = [each(X) for _ in range(3)]
        assert_same(results[0], results[2])
    assert slipstream.stats().replays == before + 6


def test_another_back_end_is_kept(installed):
    graphs = []
    compiled = torch.compile(torch.sin, backend=lambda graph, _: graphs.append(graph) or graph)
    assert_same([compiled(X), compiled(X)], [X.sin()] * 2)
    assert len(graphs) == 1


def test_a_module_on_another_device_keeps_inductor(installed):
    backends = [
        torch.compile(nn.Linear(4, 4, device=device)).__reduce_ex__(2)[1][5]
        for device in ("cpu", "meta")
    ]
    assert backends == ["native", "inductor"]


def test_an_unknown_argument_still_raises(installed):
    with pytest.raises(TypeError, match="speed"):
        torch.compile(torch.sin, speed=11)


@pytest.mark.parametrize(("program", "status"), [(["folder/main.py"], 0), (["-m", "main"], 3)])
def test_a_script_runs_unchanged(tmp_path, program, status):
    (folder := tmp_path / "folder").mkdir()
    (folder / "main.py").write_text(SCRIPT)
    (folder / "neighbour.py").write_text("def double(x): return x * 2")
    where = folder if "-m" in program else tmp_path
    done = python("-m", "slipstream", *program, str(status), "-h", cwd=where)
    assert done.returncode == status
    assert done.stdout == f"['{status}', '-h'] __main__ [2.0, 2.0, 2.0]\n"
    assert "[slipstream] This process: 3 calls, 2 replays" in done.stderr


@pytest.mark.parametrize(("arguments", "message"), [([], "usage"), (["absent.py"], "no file")])
def test_bad_arguments_get_a_message(arguments, message):
    done = python("-m", "slipstream", *arguments)
    assert done.returncode == 2
    assert message in done.stderr


def test_torch_compile_finds_the_back_end(tmp_path):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    (group, entries), *_ = project["entry-points"].items()
    (info := tmp_path / "torch_slipstream-0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: torch-slipstream\nVersion: 0\n")
    (info / "entry_points.txt").write_text(f"[{group}]\nslipstream = {entries['slipstream']}\n")
    source = """
import torch
model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.GELU())
compiled = torch.compile(model, backend="slipstream")
for rows in 2, 2, 2, 3, 4, 5, 6:
    x = torch.randn(rows, 4)
    got, want = (torch.autograd.grad(each(x).sum(), model[0].weight) for each in (compiled, model))
    torch.testing.assert_close(got, want)
import slipstream
assert slipstream.stats().replays >= 4, slipstream.explain()
"""
    path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    done = python("-c", source, env=os.environ | {"PYTHONPATH": path}, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
