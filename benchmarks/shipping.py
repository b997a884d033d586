"""Times saved programs from C++: a policy beside TorchScript, and two models beside AOTInductor."""

import runpy
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch._inductor import aoti_compile_and_package

import slipstream
from report import duration
from workloads import WORKLOADS

HERE = Path(__file__).parent


def build(folder: Path) -> Path:
    tools = Path(sys.executable).parent
    settings = {
        "CMAKE_BUILD_TYPE": "Release",
        "CMAKE_MAKE_PROGRAM": tools / "ninja",
        "CMAKE_PREFIX_PATH": slipstream.cmake_prefix_path,
        "TORCH": Path(torch.__file__).parent,
    }
    flags = [f"-D{name}={value}" for name, value in settings.items()]
    for command in ["-S", str(HERE / "shipping"), "-GNinja", *flags, "-B"], ["--build"]:
        subprocess.run([tools / "cmake", *command, folder], check=True, stdout=subprocess.DEVNULL)
    return folder / "time_calls"


def race(
    timer: Path, name: str, model: nn.Module, calls: list[tuple[Tensor, ...]], peer: Path
) -> None:
    """The last call is the one that is timed."""
    ours, arguments = timer.with_name("ours.slipstream"), timer.with_name("arguments.pt")
    compiled = slipstream.compile(model, fullgraph=True)
    for args in calls * 2:
        compiled(*args)
    slipstream.save(compiled, ours)
    torch.testing.assert_close(slipstream.load(ours)(*args), model(*args), rtol=1e-3, atol=1e-4)
    torch.save(args, arguments)
    start = time.perf_counter()
    size = len(ours.read_bytes())
    reading = time.perf_counter() - start
    output = subprocess.check_output([timer, ours, peer, arguments])
    loading, first, call, theirs = map(float, output.split())
    print(
        f"{name:<9} {size / 1e6:5.1f} MB, read in {duration(reading)}, "
        f"loaded in {duration(loading)}; first call {duration(first)}, then {duration(call)}; "
        f"{peer.stem} {duration(theirs)}: {theirs / call:.2f}x",
        flush=True,
    )


@torch.no_grad()
def main() -> None:
    torch.set_num_threads(1)
    policy = runpy.run_path(str(HERE.parent / "examples/embed/save_policy.py"), None, "example")[
        "Policy"
    ]().eval()
    with tempfile.TemporaryDirectory() as folder:
        timer = build(Path(folder))
        scripted = torch.jit.script(policy)
        calls: list[tuple[Tensor, ...]] = [(torch.full((1, 4), angle),) for angle in (2.0, 0.3)]
        for title, module in ("TorchScript", scripted), ("frozen", torch.jit.freeze(scripted)):
            module.save(peer := Path(folder, f"{title}.pt"))
            race(timer, "policy", policy, calls, peer)
        for name in sys.argv[1:]:
            case: Any = WORKLOADS[name].build()
            exported = torch.export.export(case.fn.eval(), case.inputs[0])
            aoti_compile_and_package(
                exported, package_path=str(peer := Path(folder, "AOTInductor.pt2"))
            )
            race(timer, name, case.fn, case.inputs[:1], peer)


if __name__ == "__main__":
    main()
