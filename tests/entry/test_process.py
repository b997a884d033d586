"""Slipstream among other code: importing it, threads, and what it leaves untouched."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import slipstream
from support import assert_same, replaying, run_python, warm

THREADS = 4


def test_importing_and_using_it_changes_nothing():
    printed = run_python("""
        import builtins, gc, logging, os, signal, sys, threading, warnings
        import torch
        from torch import nn

        model, x = nn.Sequential(nn.Linear(3, 3), nn.GELU()), torch.ones(2, 3)
        model(x).sum().backward()

        def state():
            tools = range(6) if hasattr(sys, "monitoring") else ()
            spaces = [builtins, torch, torch.Tensor, nn.Module, nn.Linear, nn.functional]
            return {
                "namespaces": [{k: id(v) for k, v in vars(space).items()} for space in spaces],
                "tracers": (sys.gettrace(), sys.getprofile(), threading.gettrace()),
                "monitoring": [sys.monitoring.get_tool(tool) for tool in tools],
                "interpreter": (sys.getrecursionlimit(), sys.getswitchinterval(), gc.isenabled()),
                "hooks": (sys.meta_path[:], gc.callbacks[:], signal.getsignal(signal.SIGINT)),
                "reporting": (warnings.filters[:], logging.root.handlers[:]),
                "environment": dict(os.environ),
                "threads": (torch.get_num_threads(), threading.active_count()),
                "modes": (torch.is_grad_enabled(), torch.get_default_dtype()),
                "dispatch": str(torch._C._dispatch_tls_local_include_set()),
                "denormals": (torch.tensor(1e-40) * 0.5).item(),
                "validation": torch.distributions.Distribution._validate_args,
                "rng": torch.get_rng_state().tolist(),
                "compilers": [m for m in sys.modules if m.startswith("torch._dynamo")],
            }

        before = state()
        import slipstream

        compiled = slipstream.compile(model, fullgraph=True)
        for grad in (True, False):
            with torch.set_grad_enabled(grad):
                for _ in range(3):
                    compiled(x)
        assert slipstream.stats(compiled).replays >= 2
        print([key for key, value in state().items() if value != before[key]])
    """)
    assert printed == "[]\n"


def test_another_torch_is_refused_with_advice():
    printed = run_python("""
        import sys, torch

        torch.__version__ = "1.2.3"
        try:
            import slipstream
        except ImportError as error:
            print(error)
        assert "slipstream._core" not in sys.modules
    """)
    assert f"built against torch {torch.__version__}, but torch 1.2.3" in printed
    assert "pip install --no-build-isolation" in printed


def test_the_interpreter_exits_cleanly_with_compiled_things_alive():
    printed = run_python("""
        import torch, slipstream

        model = slipstream.compile(torch.nn.Linear(3, 3))
        model.itself = [model]
        step = slipstream.compile(lambda x: model(x).relu())
        kept = [fn(torch.ones(3)) for fn in (model, model.forward, step) * 3]
        print(slipstream.stats(step).replays > 0)
    """)
    assert printed == "True\n"


def test_libraries_are_not_told_that_they_are_being_compiled():
    compiled = slipstream.compile(lambda x: (x + 1, torch.compiler.is_compiling()))
    assert compiled(torch.ones(1))[1] is False
    assert warm(compiled, torch.ones(1))[1] is False


@pytest.fixture
def in_threads():
    """Runs `job(index)` on each of several threads, which start together and switch often."""
    gate = threading.Barrier(THREADS)

    def run(job):
        def start(index):
            gate.wait()
            return job(index)

        with ThreadPoolExecutor(THREADS) as pool:
            return list(pool.map(start, range(THREADS)))

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield run
    sys.setswitchinterval(interval)


@pytest.fixture
def model():
    layers = nn.Linear(16, 64), nn.GELU(), nn.LayerNorm(64), nn.Linear(64, 4)
    return nn.Sequential(*layers).requires_grad_(False)


def test_threads_replay_one_trace(in_threads, model):
    compiled, batches = slipstream.compile(model), torch.randn(THREADS, 200, 8, 16)
    warm(compiled, batches[0, 0])
    with replaying(compiled):
        results = in_threads(lambda index: [compiled(x) for x in batches[index]])
    assert_same(results, [[model(x) for x in batch] for batch in batches])


def test_threads_record_at_the_same_time(in_threads, model):
    compiled = slipstream.compile(model, fullgraph=True)
    inputs = [torch.randn(2 + index, 16) for index in range(THREADS)]
    results = in_threads(lambda index: [compiled(inputs[index]) for _ in range(50)])
    assert_same(results, [[model(x)] * 50 for x in inputs])
    assert slipstream.stats(compiled).calls == THREADS * 50
    assert_same([warm(compiled, x) for x in inputs], [model(x) for x in inputs])


def test_each_thread_keeps_its_own_grad_mode(in_threads):
    weight = torch.randn(3, requires_grad=True)
    compiled = slipstream.compile(lambda x: x * weight)

    def job(index):
        with torch.set_grad_enabled(index % 2 == 0):
            return {compiled(torch.ones(3)).requires_grad for _ in range(200)}

    assert in_threads(job) == [{index % 2 == 0} for index in range(THREADS)]
    assert slipstream.stats(compiled).replays > 0


def test_reset_while_other_threads_run(in_threads, model):
    compiled, x = slipstream.compile(model), torch.randn(8, 16)

    def job(index):
        results = []
        for turn in range(100):
            if index == 0 and turn % 10 == 0:
                slipstream.reset()
            results.append(compiled(x))
        return results

    assert_same(in_threads(job), [[model(x)] * 100] * THREADS)
    assert_same(warm(compiled, x), model(x))


def test_threads_start_and_stop_recording_under_an_audit_hook():
    run_python("""
        import sys, threading, time, torch, slipstream

        def hook(event, args):
            if event.startswith("sys."):
                time.sleep(1e-4)

        def job():
            for _ in range(30):
                slipstream.compile(lambda x: x + 1)(torch.ones(1))

        sys.addaudithook(hook)
        threads = [threading.Thread(target=job) for _ in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        f = slipstream.compile(lambda x: x + 1)
        f(torch.ones(1)), f(torch.ones(1))
        assert slipstream.stats(f).replays == 1
    """)


def test_modules_that_a_call_makes_are_captured_after_torch_compile_has_run():
    printed = run_python("""
        import torch, slipstream

        torch.compile(lambda x: x + 1, backend="eager")(torch.ones(2))
        layers = torch.nn.Sequential(torch.nn.Tanh(), torch.nn.ReLU())
        compiled = slipstream.compile(lambda x: layers[:1](x) + 1, dynamic=True)
        compiled(torch.ones(1))
        before = slipstream.stats(compiled).replays
        for size in range(2, 7):
            compiled(torch.ones(size))
        print(slipstream.stats(compiled).replays - before)
    """)
    assert int(printed) >= 4
