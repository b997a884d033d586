"""`config.yield_to_tracers`: compiled code beside debuggers, profilers and coverage tools."""

import contextlib
import sys

import pytest
import torch

import slipstream
from support import assert_same, replaying, run_python, warm

pytestmark = pytest.mark.filterwarnings("ignore:.*yield_to_tracers")

X = torch.arange(3.0)


def body(x):
    return x * 2 + 1


@contextlib.contextmanager
def legacy_tool(install, installed):
    starts = []

    def tool(frame, event, arg):
        if event == "call" and frame.f_code is body.__code__:
            starts.append(event)

    previous = installed()
    install(tool)
    try:
        yield starts
        assert installed() is tool
    finally:
        install(previous)


@contextlib.contextmanager
def monitoring_tool():
    if not hasattr(sys, "monitoring"):
        pytest.skip("sys.monitoring needs Python 3.12")
    monitoring, starts = sys.monitoring, []
    tool, event = monitoring.DEBUGGER_ID, monitoring.events.PY_START

    def on_start(code, offset):
        if code is body.__code__:
            starts.append("call")

    monitoring.use_tool_id(tool, "test")
    monitoring.register_callback(tool, event, on_start)
    monitoring.set_events(tool, event)
    try:
        yield starts
    finally:
        monitoring.set_events(tool, 0)
        monitoring.register_callback(tool, event, None)
        monitoring.free_tool_id(tool)


TOOLS = {
    "trace": lambda: legacy_tool(sys.settrace, sys.gettrace),
    "profile": lambda: legacy_tool(sys.setprofile, sys.getprofile),
    "monitoring": monitoring_tool,
}


@pytest.fixture(params=TOOLS)
def watching(request):
    """A context manager that attaches a tool, and yields the list of calls to `body` it saw."""
    return TOOLS[request.param]


@pytest.mark.parametrize("warmed", [False, True])
def test_a_tool_sees_every_call(watching, warmed):
    compiled = slipstream.compile(body, fullgraph=True)
    if warmed:
        warm(compiled, X)
    with watching() as starts:
        results = [compiled(X) for _ in range(3)]
    assert_same(results, [body(X)] * 3)
    assert len(starts) == slipstream.stats(compiled).fallbacks == 3


def test_replay_comes_back_when_the_tool_leaves(watching):
    compiled = slipstream.compile(body)
    warm(compiled, X)
    with watching():
        for _ in range(100):
            compiled(X)
    with replaying(compiled):
        assert_same(compiled(X), body(X))


def test_replay_goes_on_when_told_not_to_yield(watching, monkeypatch):
    compiled = slipstream.compile(body, fullgraph=True)
    warm(compiled, X)
    monkeypatch.setattr(slipstream.config, "yield_to_tracers", False)
    with replaying(compiled), watching() as starts:
        result = compiled(X)
    assert_same(result, body(X))
    assert starts == []


def test_it_warns_once():
    printed = run_python("""
        import sys, warnings, torch, slipstream

        functions = [slipstream.compile(lambda x: x + 1), slipstream.compile(lambda x: x - 1)]
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            sys.settrace(lambda *event: None)
            for function in functions * 3:
                function(torch.ones(1))
        print(sum("yield_to_tracers" in str(warning.message) for warning in caught))
    """)
    assert printed == "1\n"
