"""Measures one workload: time and correctness, growth of memory, or Slipstream's counts."""

import ctypes
import importlib.util
import multiprocessing
import re
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

Fn = Callable[..., Any]
Row = dict[str, Any]
Scope = Callable[[], AbstractContextManager[Any]]

CONTENDERS = (
    "eager",
    "inductor",
    "inductor-freeze",
    "jit",
    "onnxruntime",
    "slipstream",
    "slipstream-freeze",
)
CALL_COUNTS = ("calls", "replays", "recordings", "fallbacks")
WARM_CALLS = 3
ROUND_SECONDS = 0.03
TOLERANCE = 1e-4  # relative to each element, plus the same share of the tensor's largest element


def load_workloads(path: Path) -> dict[str, Any]:
    sys.path.insert(0, str(path.resolve().parent))
    return importlib.import_module(path.stem).WORKLOADS


def trace_and_freeze(fn: Fn, example: tuple[Any, ...]) -> Fn:
    traced = torch.jit.trace(fn, example, check_trace=False)
    return (
        torch.jit.freeze(traced) if isinstance(fn, torch.nn.Module) and not fn.training else traced
    )


def export_to_onnx(fn: Fn, example: tuple[Any, ...]) -> Fn:
    import onnxruntime

    if not isinstance(fn, torch.nn.Module):
        raise TypeError("only a module can be exported")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Or its idle threads would take time from the next contender.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    exported = torch.onnx.export(fn, example, dynamo=True, verbose=False)
    session = onnxruntime.InferenceSession(exported.model_proto.SerializeToString(), options)
    names = [each.name for each in session.get_inputs()]

    def run(*args: torch.Tensor) -> list[torch.Tensor]:
        feeds = {name: arg.numpy() for name, arg in zip(names, args, strict=True)}
        return [torch.from_numpy(array) for array in session.run(None, feeds)]

    return run


def load(name: str) -> tuple[Fn, Scope]:
    """Imports a contender; returns `compiler(fn, example)` and the scope its calls must run in."""
    if name == "eager":
        return lambda fn, _: fn, nullcontext
    if name == "jit":
        return trace_and_freeze, nullcontext
    if name == "onnxruntime":
        return export_to_onnx, nullcontext
    if name.startswith("slipstream"):
        import slipstream

        options = {"freezing": name == "slipstream-freeze"}
        return lambda fn, _: slipstream.compile(fn, options=options), nullcontext
    from torch._dynamo import pgo
    from torch._inductor import compile_fx, config  # noqa: F401 (keeps the import out of warm-up)

    pgo.reset_code_state()  # forget which shapes an earlier contender found to be dynamic
    freeze = name == "inductor-freeze"
    # Dynamo reads the global flag, and would otherwise share graphs between copies of one code.
    extra = {"options": {"freezing": True}, "isolate_recompiles": True} if freeze else {}
    return lambda fn, _: torch.compile(fn, **extra), lambda: config.patch(freezing=freeze)


def build(workload: Any) -> Any:
    torch.manual_seed(0)
    return workload.build()


@dataclass
class Runner:
    """One contender on one workload. After any error it has a status and no steady time."""

    name: str
    result: Row = field(default_factory=lambda: {"status": "ok"})
    scope: Scope = nullcontext

    @property
    def ok(self) -> bool:
        return self.result["status"] == "ok"

    @contextmanager
    def attempt(self, status: str = "failed") -> Iterator[None]:
        try:
            with self.scope():
                yield
        except Exception as error:
            self.result = {"status": status, "error": f"{type(error).__name__}: {error}"[:2000]}

    def warm_up(self, workload: Any, case: Any = None) -> None:
        if self.name == "slipstream" and importlib.util.find_spec("slipstream") is None:
            self.result = {"status": "not installed"}
            return
        with self.attempt():
            compiler, self.scope = load(self.name)
            self.case = case or build(workload)
            self.inputs = self.case.inputs[WARM_CALLS:]
            with self.scope(), workload.grad_mode():
                start = time.perf_counter()
                self.compiled = compiler(self.case.fn, self.case.inputs[0])
                self.call = self.case.drive(self.compiled)
                for args in self.case.inputs[:WARM_CALLS]:
                    self.call(*args)
                self.result["warmup_s"] = time.perf_counter() - start

    def check(self, expected: list[Any]) -> None:
        """Collects every output before comparing, which catches reused output buffers."""
        with self.attempt():
            outputs = [self.call(*args) for args in self.inputs]
        if self.ok:
            with self.attempt("wrong"):
                for got, want in zip(tree_leaves(outputs), tree_leaves(expected), strict=True):
                    rtol = TOLERANCE if want.is_floating_point() else 0
                    atol = rtol * want.nan_to_num(0, 0, 0).abs().max().item() if rtol else 0
                    torch.testing.assert_close(got, want, rtol=rtol, atol=atol)
                    assert got.requires_grad == want.requires_grad, "requires_grad differs"

    def outputs(self) -> list[Any]:
        return [tree_map_only(torch.Tensor, torch.clone, self.call(*a)) for a in self.inputs]

    def stats(self) -> dict[str, int]:
        """Slipstream's counts. Exceptions are those of the process, which runs one workload."""
        stats = sys.modules["slipstream"].stats
        own = {key: getattr(stats(self.compiled), key) for key in CALL_COUNTS}
        return own | {"cpp_exceptions": stats().cpp_exceptions}

    def time_calls(self, count: int) -> float:
        """Seconds per call, cycling through the unseen inputs."""
        call, batch = self.call, (self.inputs * count)[:count]
        start = time.perf_counter()
        for args in batch:
            call(*args)
        return (time.perf_counter() - start) / count


def race(workload: Any, names: list[str], rounds: int) -> Row:
    runners = [Runner(name) for name in names]
    eager = runners[0]
    for runner in runners:
        runner.warm_up(workload)
    if not eager.ok:
        return {"eager": eager.result}

    def alive() -> list[Runner]:
        return [runner for runner in runners if runner.ok]

    with workload.grad_mode():
        expected = eager.outputs()
        for runner in alive()[1:]:
            runner.check(expected)
        counts, samples = dict.fromkeys(names, 1), {name: [] for name in names}
        for turn in range(-2, rounds):  # the first two rounds only size the batches
            shift = turn % len(alive())
            for runner in alive()[shift:] + alive()[:shift]:
                with runner.attempt():
                    seconds = runner.time_calls(counts[runner.name])
                    if turn < 0:
                        counts[runner.name] = max(1, round(ROUND_SECONDS / seconds))
                    else:
                        samples[runner.name].append(seconds)
        if not eager.case.stateful:  # a contender may have switched to other code once hot
            for runner in alive():
                runner.check(expected)
    for runner in alive():
        runner.result.update(steady_s=median(samples[runner.name]), rounds_s=samples[runner.name])
        if runner.name.startswith("slipstream"):
            runner.result["stats"] = runner.stats()
        elif runner.name.startswith("inductor"):
            runner.result["simd"] = str(torch._inductor.cpu_vec_isa.pick_vec_isa())
    return {runner.name: runner.result for runner in runners}


def in_child(job: Callable[[], Any]) -> Any:
    """Runs `job` in a forked process, and raises if that fails or crashes."""
    fork = multiprocessing.get_context("fork")
    with ProcessPoolExecutor(1, fork, _jobs.append, (job,)) as pool:  # so `job` is not pickled
        return pool.submit(_run_job).result()


_jobs: list[Callable[[], Any]] = []


def _run_job() -> Any:
    return _jobs[-1]()


def resident_bytes(field: str) -> int:
    status = Path("/proc/self/status").read_text()
    return 1024 * int(re.findall(rf"{field}:\s+(\d+) kB", status)[0])


def forget_peak() -> None:
    ctypes.CDLL(None).malloc_trim(0)  # or what follows could reuse freed pages unseen
    Path("/proc/self/clear_refs").write_text("5")


def memory_growth(workload: Any, name: str) -> Row:
    """How far the resident size rises in the warm-up, how much of that stays, and how far it rises
    again in the calls after that. The workload is built, and the contender imported, before."""
    case, runner = build(workload), Runner(name)
    load(name)
    forget_peak()
    built = resident_bytes("VmRSS")
    runner.warm_up(workload, case)
    growth = {"warmup_growth_bytes": resident_bytes("VmHWM") - built}
    forget_peak()
    warm = resident_bytes("VmRSS")
    growth["kept_bytes"] = warm - built
    with runner.attempt(), workload.grad_mode():
        for args in runner.inputs:
            runner.call(*args)
    return growth | {"steady_growth_bytes": resident_bytes("VmHWM") - warm} if runner.ok else {}


def count(workload: Any) -> Row:
    """Slipstream's status and counts after one call on each input. Nothing depends on time."""
    eager, runner = Runner("eager"), Runner("slipstream")
    eager.warm_up(workload)
    if not eager.ok:
        return eager.result
    runner.warm_up(workload)
    if runner.ok:
        with workload.grad_mode():
            runner.check(eager.outputs())
    return runner.result | (runner.stats() if runner.ok else {})
