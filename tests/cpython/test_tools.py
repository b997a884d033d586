"""Recording and replay beside pdb, coverage.py, cProfile and the callbacks of other tools."""

import bdb
import contextlib
import cProfile
import io
import pdb
import pstats
import signal
import sys
import threading

import coverage
import pytest
import torch

import slipstream
from slipstream.debug import raise_sigtrap
from support import assert_same, handling, replaying, warm

pytestmark = pytest.mark.filterwarnings("ignore:.*yield_to_tracers")

X = torch.arange(3.0)
MONITORING = pytest.mark.skipif(not hasattr(sys, "monitoring"), reason="needs Python 3.12")


def inner(x, scale):
    y = scale * x
    return y + 1


def outer(x):
    for scale in (2, 3):
        x = inner(x, scale)
    return x


def branch(x):
    x.add_(1)  # with dynamic sizes, a replay can leave after this only by rebuilding the frames
    if x.sum() > 0:
        return x * 2
    return x * 3


def calls_branch(x):
    return branch(x) + 1


def afterwards():
    return None


def line(function, offset):
    return function.__code__.co_firstlineno + offset


@pytest.fixture(params=[True, False], ids=["yielding", "not yielding"])
def yielding(request, monkeypatch):
    monkeypatch.setattr(slipstream.config, "yield_to_tracers", request.param)
    return request.param


@pytest.fixture
def not_yielding(monkeypatch):
    monkeypatch.setattr(slipstream.config, "yield_to_tracers", False)


def assert_counts(compiled, yielding):
    stats = slipstream.stats(compiled)
    assert (stats.recordings, stats.replays) == ((0, 0) if yielding else (1, stats.calls - 1))


# ---- pdb


@pytest.fixture(params=["settrace", "monitoring"])
def debug(request):
    """Runs a function under pdb with the given commands. Gives its result, and what pdb printed."""
    has_backends = hasattr(pdb, "set_default_backend")
    if request.param == "monitoring" and not has_backends:
        pytest.skip("pdb uses sys.monitoring from Python 3.14")

    def run(function, *commands):
        printed, previous = io.StringIO(), sys.gettrace()
        debugger = pdb.Pdb(
            stdin=io.StringIO("\n".join(commands) + "\ncontinue" * 20),
            stdout=printed,
            nosigint=True,
            readrc=False,
            **({"backend": request.param} if has_backends else {}),
        )
        try:
            return debugger.runcall(function), printed.getvalue()
        finally:
            bdb.Breakpoint.clearBreakpoints()
            sys.settrace(previous)

    return run


def test_a_breakpoint_hits_unless_the_call_is_replayed(debug, yielding):
    compiled = slipstream.compile(outer, fullgraph=True)
    results, printed = debug(
        lambda: [compiled(X) for _ in range(3)],
        f"break {__file__}:{line(inner, 2)}",
        *("continue", "p (y * 10).tolist()", "next", "step"),
    )
    assert_same(results, [outer(X)] * 3)
    assert "[0.0, 20.0, 40.0]" in printed
    assert printed.count(f"({line(inner, 2)})inner()\n") == (6 if yielding else 2)
    assert_counts(compiled, yielding)


def test_pdb_may_leave_during_a_recording(debug, not_yielding):
    compiled = slipstream.compile(outer, fullgraph=True)
    result, printed = debug(lambda: compiled(X), f"tbreak {__file__}:{line(inner, 2)}")
    assert "inner()" in printed
    with replaying(compiled):
        assert_same([result, compiled(X)], [outer(X)] * 2)


def test_a_variable_that_pdb_changes_is_not_recorded(debug, not_yielding):
    compiled = slipstream.compile(outer)
    commands = f"tbreak {__file__}:{line(inner, 1)}", "continue", "!scale = 50"
    assert_same(debug(lambda: compiled(X), *commands)[0], inner(inner(X, 50), 3))
    assert_same(warm(compiled, X), outer(X))


def test_breakpoint_in_compiled_code(monkeypatch):
    def body(x):
        y = x + 1
        breakpoint()
        return y * 2

    printed, previous = io.StringIO(), sys.gettrace()
    commands = io.StringIO("p y.tolist()\nnext\ncontinue\n" * 3)
    debugger = lambda: pdb.Pdb(stdin=commands, stdout=printed, nosigint=True, readrc=False)
    monkeypatch.setattr(sys, "breakpointhook", lambda: debugger().set_trace(sys._getframe(1)))
    compiled = slipstream.compile(body)
    try:
        assert_same([compiled(X) for _ in range(3)], [(X + 1) * 2] * 3)
    finally:
        sys.settrace(previous)
    assert printed.getvalue().count("[1.0, 2.0, 3.0]") == 3


# ---- coverage.py


@pytest.fixture(params=["ctrace", "pytrace", pytest.param("sysmon", marks=MONITORING)])
def measure(request):
    """Runs a function under coverage.py. Gives the lines of this file that were covered."""

    def run(function):
        tool = coverage.Coverage(data_file=None, config_file=False, include=[__file__])
        tool.set_option("run:core", request.param)
        with tool.collect():
            function()
        assert dict(tool.sys_info())["core"].lower().startswith(request.param[:3])
        return set(tool.get_data().lines(__file__))

    return run


def test_coverage_counts_a_recorded_or_yielded_call(measure, yielding):
    compiled = slipstream.compile(outer, fullgraph=True)

    def job():
        assert_same([compiled(X) for _ in range(3)], [expected] * 3)
        afterwards()

    expected = outer(X)
    lines = {line(outer, n) for n in (1, 2, 3)} | {line(inner, 1), line(inner, 2)}
    assert measure(job) >= lines | {line(afterwards, 1)}
    assert_counts(compiled, yielding)


def test_coverage_counts_a_function_that_had_been_replaying(measure):
    compiled = slipstream.compile(outer)
    warm(compiled, X)
    assert measure(lambda: compiled(X)) >= {line(outer, 3), line(inner, 2)}
    with replaying(compiled):
        compiled(X)


def test_coverage_goes_on_after_a_side_exit(measure, not_yielding):
    compiled = slipstream.compile(calls_branch, dynamic=True)

    def job():
        warm(compiled, X.clone())
        result = compiled(X - 9)
        assert_same(result, (X - 8) * 3 + 1)

    assert measure(job) >= {line(job, n) for n in (1, 2, 3)}
    assert slipstream.stats(compiled).fallbacks == 1


# ---- cProfile


def profile(function):
    """For each function of this file that ran: its number of calls, and its callers' names."""
    with cProfile.Profile() as profiler:
        function()
    return {
        name: (calls, {caller[2] for caller in callers})
        for (file, _, name), (_, calls, _, _, callers) in pstats.Stats(profiler).stats.items()
        if file == __file__
    }


def test_cprofile_counts_each_call_that_runs_in_cpython(yielding):
    compiled = slipstream.compile(outer, fullgraph=True)

    def job():
        for _ in range(3):
            compiled(X)
        afterwards()

    report = profile(job)
    assert report["inner"] == (6 if yielding else 2, {"outer"})
    assert report["afterwards"] == (1, {"job"})
    assert_counts(compiled, yielding)


def test_cprofile_keeps_its_stack_after_a_side_exit(not_yielding):
    compiled = slipstream.compile(calls_branch, dynamic=True)

    def job():
        warm(compiled, X.clone())
        compiled(X - 9)
        afterwards()

    assert profile(job)["afterwards"] == (1, {"job"})
    assert slipstream.stats(compiled).fallbacks == 1


# ---- Callbacks


@contextlib.contextmanager
def legacy(install, installed, action, opcodes=False):
    def callback(frame, event, arg):
        if frame.f_code is inner.__code__:
            if opcodes:
                frame.f_trace_opcodes = True
            action(event)
        return callback

    previous = installed()
    sys._getframe().f_trace_opcodes = opcodes  # Python 3.12 sends none unless some frame has asked
    sys._getframe().f_trace_opcodes = False
    install(callback)
    try:
        yield
    finally:
        install(previous)


@contextlib.contextmanager
def monitoring(event_name, action, local=False):
    monitoring = sys.monitoring
    tool, event = monitoring.PROFILER_ID, getattr(monitoring.events, event_name)

    def callback(code, place):
        if code is inner.__code__:
            action(place)

    def subscribe(events):
        if local:
            monitoring.set_local_events(tool, inner.__code__, events)
        else:
            monitoring.set_events(tool, events)

    monitoring.use_tool_id(tool, "test")
    monitoring.register_callback(tool, event, callback)
    subscribe(event)
    try:
        yield
    finally:
        subscribe(0)
        monitoring.register_callback(tool, event, None)
        monitoring.free_tool_id(tool)


MONITORS = {
    "starts": lambda action: monitoring("PY_START", action),
    "lines": lambda action: monitoring("LINE", action),
    "instructions": lambda action: monitoring("INSTRUCTION", action),
    "local lines": lambda action: monitoring("LINE", action, local=True),
}
TOOLS = {
    "trace": lambda action: legacy(sys.settrace, sys.gettrace, action),
    "opcodes": lambda action: legacy(sys.settrace, sys.gettrace, action, opcodes=True),
    "profile": lambda action: legacy(sys.setprofile, sys.getprofile, action),
    **(MONITORS if hasattr(sys, "monitoring") else {}),
}
each_tool = pytest.mark.parametrize("tool", TOOLS.values(), ids=TOOLS)


@pytest.fixture
def new_code(monkeypatch):
    """The interpreter keeps the tools of each code object, so their history would matter."""
    for function in (inner, outer):
        monkeypatch.setattr(function, "__code__", function.__code__.replace())


@each_tool
def test_a_tool_sees_a_recording_as_it_sees_eager(tool, not_yielding, new_code):
    compiled, events = slipstream.compile(outer, fullgraph=True), []
    with tool(events.append):
        outer(X)
        eager = events[:]
        compiled(X)
        outer(X)
    assert eager
    assert events == eager * 3
    assert slipstream.stats(compiled).recordings == 1


@each_tool
def test_a_function_that_was_recorded_alone_is_recorded_beside_a_tool(tool, not_yielding, new_code):
    compiled = slipstream.compile(outer, fullgraph=True)
    warm(compiled, X)
    with tool(lambda event: None):
        compiled(X[:2])
        with replaying(compiled):
            assert_same(compiled(X[1:]), outer(X[1:]))


@each_tool
def test_a_callback_is_neither_recorded_nor_compiled(tool, not_yielding, new_code):
    compiled, total, events = slipstream.compile(outer, fullgraph=True), torch.zeros(1), []
    bump = slipstream.compile(lambda: total.add_(1), fullgraph=True)
    with tool(lambda event: (bump(), events.append(event))):
        results = [compiled(X)]
        seen = len(events)
        with replaying(compiled):
            results.append(compiled(X + 1))
    assert total.item() == len(events) == seen > 0
    assert_same(results, [outer(X), outer(X + 1)])
    assert slipstream.stats(bump).recordings == slipstream.stats(bump).replays == 0
    warm(bump)


@each_tool
def test_a_callback_runs_a_warm_function_in_cpython(tool, not_yielding, new_code):
    compiled, results = slipstream.compile(lambda x: x * 2, fullgraph=True), []
    warm(compiled, X)
    with tool(lambda event: results.append(compiled(X))):
        outer(X)
    assert slipstream.stats(compiled).fallbacks == len(results) > 0
    assert_same(results, [X * 2] * len(results))
    with replaying(compiled):
        compiled(X)


@MONITORING
@pytest.mark.parametrize("tool", MONITORS.values(), ids=MONITORS)
def test_a_callback_that_another_thread_registers_in_mid_call(tool, new_code):
    total, events, stack = torch.zeros(1), [], contextlib.ExitStack()

    def register():
        stack.enter_context(tool(lambda event: events.append(total.add_(1).item())))

    def handler(number, frame):
        thread = threading.Thread(target=register)
        thread.start()
        thread.join()

    def body(x):
        x = inner(x, 2)
        raise_sigtrap()
        return inner(x, 3)

    compiled = slipstream.compile(body, fullgraph=True)
    with stack, handling(signal.SIGTRAP, handler):
        assert_same(compiled(X), X * 6 + 4)
    seen = len(events)
    with handling(signal.SIGTRAP, signal.SIG_IGN):
        assert_same(warm(compiled, X), outer(X))
    assert total.item() == seen > 0
