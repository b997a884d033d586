"""`explain` and `SLIPSTREAM_LOG`."""

import inspect
import runpy
import sys

import pytest
import torch
from torch import nn

import slipstream
from manual import ROOT
from support import replaying, run_python

X = torch.linspace(-1, 1, 4)
GAIN = 2


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return first + next(number for number, line in enumerate(lines) if text in line)


def last_cause(compiled):
    return slipstream.explain(compiled).traces[-1].cause


class Layer(nn.Module):
    limit = 1.0

    def __init__(self):
        super().__init__()
        self.active, self.options = False, {"shifts": [0.5]}
        self.weight = nn.Parameter(torch.ones(4))

    def forward(self, x):
        x = (x * self.weight + self.options["shifts"][0]).clamp(max=self.limit)
        return x * GAIN if self.active else x


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(Layer() for _ in range(5))

    def forward(self, hidden, scale=1):
        for layer in self.layers:
            hidden = layer(hidden)
        return hidden * scale


def test_a_trace_shows_its_guards_operators_and_kernels():
    def bias_tanh(x, bias):
        return torch.tanh(x + bias).sort().values

    compiled = slipstream.compile(bias_tanh)
    for _ in range(3):
        compiled(X, X + 1)
    report = slipstream.explain(compiled)
    (trace,) = report.traces
    assert report.stats == slipstream.stats(compiled)
    assert (trace.cause, trace.replays, trace.exits, trace.advice) == ("", 2, 0, ())
    assert any(
        guard.startswith("bias has dtype torch.float32, shape (4,)") for guard in trace.guards
    )
    assert trace.operators == ("aten::add.Tensor", "aten::tanh", "aten::sort")
    (kernel,) = trace.kernels
    assert "add" in kernel.lower() and "tanh" in kernel.lower()
    text = str(report)
    assert all(part in text for part in ("bias_tanh: 3 calls", "1 x aten::sort", kernel))


CHANGES = {
    "self.layers[3].active: False -> True": lambda m: setattr(m.layers[3], "active", True),
    "self.layers[1].options['shifts'][0]: 0.5 -> 2.0": (
        lambda m: m.layers[1].options["shifts"].__setitem__(0, 2.0)
    ),
    "type(self.layers[0].options['shifts']): list -> tuple": (
        lambda m: m.layers[0].options.update(shifts=(0.5,))
    ),
    "self.layers[2].limit: absent -> 3.0": lambda m: setattr(m.layers[2], "limit", 3.0),
    "self.layers[4].weight.dtype: torch.float32 -> torch.float64": lambda m: m.layers[4].double(),
    "len(self.layers._modules): 5 -> 6": lambda m: m.layers.append(Layer()),
    "len(self.layers[0]._forward_hooks): 0 -> 1": (
        lambda m: m.layers[0].register_forward_hook(lambda *_: None)
    ),
}


@pytest.mark.parametrize("cause", CHANGES)
def test_a_new_recording_names_the_state_that_changed(cause):
    compiled = slipstream.compile(Stack())
    compiled(X)
    CHANGES[cause](compiled)
    compiled(X)
    assert last_cause(compiled) == cause
    assert f"Recorded because {cause}" in str(slipstream.explain(compiled))


CALLS = {
    "hidden.shape: (4,) -> (2, 4)": lambda f: f(X.expand(2, 4), 1),
    "hidden.stride(): (1,) -> (2,)": lambda f: f(torch.ones(8)[::2], 1),
    "scale: 1 -> 3": lambda f: f(X, 3),
    "positional arguments: 2 -> 1": lambda f: f(X),
    "torch.is_grad_enabled(): True -> False": torch.no_grad()(lambda f: f(X, 1)),
}


@pytest.mark.parametrize("cause", CALLS)
@pytest.mark.parametrize("target", [Stack, lambda: Stack().forward], ids=["module", "method"])
def test_a_new_recording_names_the_argument_that_changed(cause, target):
    compiled = slipstream.compile(target())
    compiled(X, 1)
    CALLS[cause](compiled)
    assert last_cause(compiled) == cause


def test_globals_cells_and_class_attributes_have_their_own_names(monkeypatch):
    shift, layer = "a", Layer()
    compiled = slipstream.compile(lambda x: layer(x) * GAIN + len(shift))
    compiled(X)
    shift = "bc"
    compiled(X)
    monkeypatch.setitem(globals(), "GAIN", 3)
    compiled(X)
    monkeypatch.setattr(Layer, "limit", 0.25)
    compiled(X)
    causes = [trace.cause for trace in slipstream.explain(compiled).traces]
    assert causes == ["", "shift: 'a' -> 'bc'", "GAIN: 2 -> 3", "Layer.limit: 1.0 -> 0.25"]


def test_the_cause_is_the_state_before_the_call():
    class Counter:
        count = 0

        def step(self, x):
            self.count += 1
            return x * 2 if self.count % 2 else x

    counter = Counter()
    counter.count = 0
    compiled = slipstream.compile(counter.step)
    compiled(X), compiled(X)
    assert last_cause(compiled) == "self.count: 0 -> 1"


def test_no_repr_of_the_users_runs():
    class Loud:
        def __repr__(self):
            raise AssertionError

    compiled = slipstream.compile(lambda x, flag: x + 1 if flag is None else x)
    compiled(X, None), compiled(X, Loud())
    assert last_cause(compiled) == "flag: None -> <Loud>"


def test_another_branch_names_its_line():
    def pick(x):
        y = x + 1
        if y.sum() > 0:
            return y
        return -y

    compiled = slipstream.compile(pick)
    compiled(X), compiled(X - 5)
    assert last_cause(compiled).endswith(f"a check failed, at {__file__}:{line_of(pick, 'if y')}")
    assert slipstream.explain(compiled).traces[0].exits == 1


def test_a_fallback_has_its_name_file_line_reason_and_advice():
    def inner(x):
        class Local:
            pass

        return x

    def outer(x):
        return inner(x) + 1

    compiled = slipstream.compile(outer)
    for _ in range(5):
        compiled(X)
    report = slipstream.explain(compiled)
    (fallback,) = report.fallbacks
    where = inner.__qualname__, __file__, line_of(inner, "class Local")
    assert (fallback.name, fallback.file, fallback.line) == where
    assert (fallback.reason, fallback.calls) == ("unsupported-instruction", 5)
    assert [each.name for each in fallback.stack] == [outer.__qualname__, inner.__qualname__]
    assert fallback.advice.startswith("Move")
    assert all(part in str(report) for part in (fallback.advice, fallback.message, "class Local:"))


def test_a_call_from_a_tools_callback_is_a_reason():
    def double(x):
        return x * 2

    compiled = slipstream.compile(double)

    def tool(frame, event, arg):
        sys.setprofile(None)
        compiled(X)

    sys.setprofile(tool)
    len("an event")
    (fallback,) = slipstream.explain(compiled).fallbacks
    assert (fallback.reason, fallback.name) == ("inside-tool", double.__qualname__)
    assert (fallback.file, fallback.line) == (__file__, line_of(double, "def double"))
    compiled(X)
    with replaying(compiled):
        compiled(X)


@pytest.mark.filterwarnings("ignore:slipstream has stopped")
def test_every_fallback_is_accounted_for():
    def noisy(x, name):
        noise = torch.rand(())
        return (x + noise if x.sum() > 0 else x), name.upper()

    compiled = slipstream.compile(noisy)
    for count in range(80):
        compiled(X + 1, str(count)), compiled(X - 1, str(count))
    report = slipstream.explain(compiled)
    assert "too-many-recordings" in {fallback.reason for fallback in report.fallbacks}
    assert sum(fallback.calls for fallback in report.fallbacks) == report.stats.fallbacks


def test_it_advises_no_grad():
    layer = Layer()
    compiled = slipstream.compile(lambda x: layer(x).cumprod(0))  # which has no fused gradient
    compiled(X)
    with torch.no_grad():
        compiled(X)
    with_gradients, without = slipstream.explain(compiled).traces
    assert "torch.no_grad()" in with_gradients.advice[0]
    assert without.advice == ()


def test_it_takes_only_compiled_callables():
    with pytest.raises(TypeError, match="uncompiled 'Layer'"):
        slipstream.explain(Layer())
    assert slipstream.explain(slipstream.compile(Layer(), disable=True)).traces == ()


def test_the_page_of_reasons_is_current():
    script = runpy.run_path(str(ROOT / "docs" / "make_reasons.py"))
    assert script["PAGE"].read_text() == script["page"](), "run: python docs/make_reasons.py"


def test_the_log():
    """One process for all, since each would import PyTorch again."""
    output = run_python("""
        import contextlib, io, logging, os, sys, torch

        os.environ["SLIPSTREAM_LOG"] = "guards,recompile"
        try:
            import slipstream
        except ValueError as error:
            print(error)
        os.environ["SLIPSTREAM_LOG"] = "recompiles, fallbacks,ir"
        sys.stderr = sys.stdout
        import slipstream

        def scale(x, mode):
            if mode == "class":
                class Local: ...
            return x * len(mode)

        compiled = slipstream.compile(scale)
        for mode in ["a", "a", "bc", "class", "class"]:
            compiled(torch.ones(2), mode)
        logging.basicConfig(stream=sys.stdout, format="root %(name)s")
        compiled(torch.ones(2), "def")
    """)
    assert "'recompile'; the valid words are: recompiles, fallbacks, guards, ir" in output
    assert "[slipstream.recompiles] scale was recorded again:\n  mode: 'a' -> 'bc'\n" in output
    assert output.count("[slipstream.fallbacks] scale ran in CPython:\n  unsupported-instr") == 1
    assert output.count("[slipstream.ir]") == 2
    assert "slipstream.guards" not in output
    assert output.endswith("\nroot slipstream.recompiles\nroot slipstream.ir\n")


def test_the_log_of_guards():
    output = run_python(
        """
        import sys, torch
        sys.stderr = sys.stdout
        import slipstream
        slipstream.compile(lambda x: x + 1)(torch.ones(2))
        """,
        SLIPSTREAM_LOG="guards",
    )
    assert output.startswith("[slipstream.guards] <lambda> has a new trace")
    assert "\n  type(x) is Tensor\n" in output
