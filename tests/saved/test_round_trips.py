"""What is saved runs as eager does, with no source, in Python and in C++."""

import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
from torch.utils._pytree import tree_leaves

import slipstream
from manual import ROOT
from saved.files import SMALL, STORED, save_subject
from saved.subjects import SUBJECTS
from support import assert_same

CLOSE = {"rtol": 1e-3, "atol": 1e-4}
DTYPES = {torch.float32: 0, torch.float64: 1, torch.int64: 4}
IN_PYTHON = """
import sys, torch, slipstream
from pathlib import Path

for file in Path().glob("*.slipstream"):
    loaded, calls = slipstream.load(file), torch.load(file.with_suffix(".calls"))
    torch.save([loaded(*args) for args in calls], file.with_suffix(".results"))
assert not {"transformers", "saved"} & sys.modules.keys()
"""


def run(*command, **settings):
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, **settings)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    calls = {name: save_subject(name, folder / f"{name}.slipstream") for name in SUBJECTS}
    for name, each in calls.items():
        torch.save([args for args, _ in each], folder / f"{name}.calls")
    run(sys.executable, "-c", IN_PYTHON, cwd=folder)
    return folder, calls


def build(source, folder):
    tools = Path(sys.executable).parent
    settings = f"-DCMAKE_PREFIX_PATH={slipstream.cmake_prefix_path}", "-GNinja"
    run(
        tools / "cmake",
        "-S",
        source,
        "-B",
        folder,
        f"-DCMAKE_MAKE_PROGRAM={tools}/ninja",
        *settings,
    )
    run(tools / "cmake", "--build", folder)
    return folder


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    return build(ROOT / "tests/saved/driver", tmp_path_factory.mktemp("driver")) / "driver"


def as_text(leaf):
    tensor = torch.as_tensor(leaf, dtype=torch.float64 if isinstance(leaf, float) else None)
    rank = tensor.dim() if torch.is_tensor(leaf) else -1
    return " ".join(
        map(str, [DTYPES[tensor.dtype], rank, *tensor.shape, *tensor.flatten().tolist()])
    )


def call_in_cpp(driver, path, calls, threads=1):
    lines = [
        f"{len(leaves)} " + " ".join(map(as_text, leaves)) for leaves in map(tree_leaves, calls)
    ]
    output = run(driver, path, str(threads), input="\n".join(lines))
    return [torch.tensor([float(each) for each in line.split()]) for line in output.splitlines()]


def as_numbers(result):
    leaves = [each for each in tree_leaves(result) if each is not None]
    return torch.tensor([float(word) for each in leaves for word in as_text(each).split()])


@pytest.mark.parametrize("name", SUBJECTS)
def test_a_new_process_gets_eager_s_results_at_new_sizes(saved, name):
    folder, calls = saved
    assert_same(torch.load(folder / f"{name}.results"), [want for _, want in calls[name]], **CLOSE)


@pytest.mark.parametrize("name", SUBJECTS)
def test_so_does_cpp(saved, driver, name):
    folder, calls = saved
    threads = 1 if name == "recurrent" else 3
    got = call_in_cpp(
        driver, folder / f"{name}.slipstream", [args for args, _ in calls[name]], threads
    )
    assert_same(got, [as_numbers(want) for _, want in calls[name]] * threads, **CLOSE)


def test_the_library_needs_no_python():
    linked = run("ldd", Path(slipstream.cmake_prefix_path, "lib/libslipstream.so"))
    assert "libtorch_cpu" in linked
    assert "python" not in " ".join(line.split()[0] for line in linked.splitlines())


def test_the_example_runs(tmp_path):
    folder, path = ROOT / "examples/embed", tmp_path / "policy.slipstream"
    want = run(sys.executable, folder / "save_policy.py", path).split()
    act = build(folder, tmp_path / "build") / "act"
    got = run(act, path, "0.1", "-0.2", "0.3", "0.4").split()
    assert list(map(float, got)) == pytest.approx(list(map(float, want)), abs=1e-5)
    failed = subprocess.run([act, path, "0.1"], capture_output=True, text=True)
    assert "observation must be a CPU tensor of Float with sizes [1, 4]" in failed.stderr


@pytest.mark.parametrize("name", SMALL)
def test_a_file_of_version_1_opens(name):
    loaded = slipstream.load(STORED / f"{name}.slipstream")
    for args, want in torch.load(STORED / "calls.pt")[name]:
        assert_same(loaded(*args), want, **CLOSE)


def test_threads_lose_no_update_of_the_state(tmp_path):
    count = torch.zeros(())
    compiled = slipstream.compile(lambda x: count.add_(x) * 1)
    compiled(torch.zeros(()))
    slipstream.save(compiled, tmp_path / "counter")
    loaded = slipstream.load(tmp_path / "counter")
    work = lambda: [loaded(torch.ones(())) for _ in range(500)]
    threads = [threading.Thread(target=work) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert loaded(torch.zeros(())) == 2000
    assert slipstream.load(tmp_path / "counter")(torch.zeros(())) == count == 0
