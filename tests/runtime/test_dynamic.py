"""A trace that takes any sizes is planned for each set at first sight."""

import itertools
import random
import re

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import slipstream
from plans import boxed_calls, steps
from slipstream import _core
from support import assert_same, replaying, run_python


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


def dispatched(compiled, *args, **kwargs):
    """The result of one replay, and the operators that it ran through the dispatcher."""
    with replaying(compiled), torch.autograd.profiler.profile() as profile:
        result = compiled(*args, **kwargs)
    events = profile.function_events
    return result, {event.name[6:] for event in events if event.name.startswith("aten::")}


def pieces(compiled):
    """How often each distinct piece of the graph runs in one call."""
    return list(map(int, re.findall(r"piece \d+, run (\d+)", _core.describe(compiled))))


def test_six_hundred_shapes_run_fused_through_bert():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    model = transformers.BertModel(transformers.BertConfig(num_hidden_layers=2, **sizes)).eval()
    compiled, fused = slipstream.compile(model, fullgraph=True), 0
    shapes = list(itertools.product(range(2, 8), range(3, 103)))
    for shape in shapes[:3]:
        compiled(torch.randint(99, shape))
    for shape in shapes[3:]:
        tokens = torch.randint(99, shape)
        got, operators = dispatched(compiled, tokens)
        fused += not operators & {"linear", "layer_norm", "scaled_dot_product_attention", "add"}
        assert_same(got.pooler_output, model(tokens).pooler_output, rtol=1e-3, atol=1e-4)
    assert fused >= 0.99 * len(shapes)


def test_plans_are_bounded_by_their_bytes():
    script = """
        import resource, torch, slipstream

        def mask(x):
            for _ in range(20):
                x = x.softmax(-1) * 2
            return x @ torch.ones(x.size(1), 128).tril()  # each plan keeps this as a constant

        compiled, peaks = slipstream.compile(mask, dynamic=True), []
        for length in range(600, 1000):
            compiled(torch.ones(1, length))
            peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10)
        ir = slipstream.explain(compiled).traces[0].ir
        print(slipstream.stats(compiled).replays, ir.count("plan("), peaks[-1] - peaks[0])
    """
    # Blocks that keep growing would leave holes in the heap, which are not ours to count.
    output = run_python(script, MALLOC_MMAP_THRESHOLD_="65536")
    replays, plans, megabytes = map(int, output.split())
    assert replays == 399
    assert 20 < plans < 100
    assert megabytes < 50  # they come to 160 in all


def blocks(count):
    def block():
        layers = (each for _ in range(9) for each in (nn.Linear(8, 8), nn.GELU(), nn.LayerNorm(8)))
        return nn.Sequential(*layers, nn.Softmax(-1))

    return nn.Sequential(*(block() for _ in range(count)))


def test_layers_that_are_alike_share_their_plans():
    model = blocks(5)
    compiled = slipstream.compile(model.forward, dynamic=True)
    for rows in (3, 4, 7):
        x = torch.randn(rows, 8)
        assert_same(compiled(x), model(x), rtol=1e-3, atol=1e-4)
    assert pieces(compiled) == [5]
    assert len(steps(compiled, "matmul")) == 2 * 9
    assert sum("matmul" in each for each in slipstream.explain(compiled).traces[0].kernels) == 5 * 9


@pytest.mark.parametrize("change", ["eps", "stride", "bias"])
def test_a_layer_that_differs_gets_its_own_plans(change):
    model = blocks(5)
    if change == "eps":
        model[2][5].eps = 0.5
    elif change == "stride":
        model[2][3].weight.data = model[2][3].weight.data.t()
    else:
        model[2][3].bias = None
    compiled = slipstream.compile(model.forward, dynamic=True)
    compiled(torch.randn(3, 8))
    with replaying(compiled):
        x = torch.randn(4, 8)
        assert_same(compiled(x), model(x), rtol=1e-3, atol=1e-4)
    assert len(pieces(compiled)) > 1


def test_no_cut_between_layers_parts_a_write_from_its_tensor():
    def total(x):
        kept = x * 0
        for _ in range(4):
            for _ in range(14):
                x = (x + 1).sin()
            kept += x
        return kept

    compiled = slipstream.compile(total, dynamic=True)
    compiled(torch.randn(3))
    x = torch.randn(5)
    got, operators = dispatched(compiled, x)
    assert_same(got, total(x))
    assert not operators


STEPS = [
    "a = (a + b).tanh()",
    "b = a.softmax(0) - b / len(a)",
    "a, b = b.t().contiguous().t(), a",
    "a = a @ weight",
    "b = torch.cat([b, a])[1 : len(a) + 1]",
    "a = a.reshape(-1).view_as(b).sin()",
    "a = (a * 2).sub_(first).cos_()",
    "b = b - b[b[:, 0] > 9].sum() * scale",
    "kept.append(a[::2])",
    "total += b",
]


@pytest.mark.parametrize("seed", range(12))
def test_random_layers_that_repeat(seed):
    rng = random.Random(seed)
    body = rng.choices(rng.sample(STEPS, 7), k=24)
    head = (
        "def run(a, scale):\n b, first, kept, total = -a, a.exp(), [], a * 0\n for _ in range(4):"
    )
    scope = {"torch": torch, "weight": torch.randn(3, 3) / 3}
    exec("\n  ".join([head, *body]) + "\n return a, b, kept, total", scope)
    compiled = slipstream.compile(scope["run"], dynamic=True, fullgraph=True)
    for turn, rows in enumerate([4, 5, 2, 9, 5, 1, 4]):
        x = torch.randn(rows, 3)
        assert_same(compiled(x, turn / 2), scope["run"](x, turn / 2), rtol=1e-3, atol=1e-3)
    assert slipstream.stats(compiled).replays >= 5


def test_a_growing_cache_runs_fused():
    project = nn.Linear(8, 8)

    def step(x, cache):
        cache = torch.cat([cache, project(x).tanh()])
        return torch.sigmoid(project(cache.mean(0, keepdim=True))) * 2, cache

    compiled = slipstream.compile(step)
    x, cache = compiled(*compiled(torch.randn(1, 8), torch.randn(2, 8)))
    for _ in range(10):
        want = step(x, cache)
        (x, cache), operators = dispatched(compiled, x, cache)
        assert_same((x, cache), want)
        assert not operators


def assigns_chosen_rows(x):
    out, rows = torch.zeros_like(x), (x[:, 0] > 0).nonzero()[:, 0]
    out[rows] = x[rows].tanh()
    return out.exp()


DEPENDS_ON_DATA = {
    "mask": lambda x: x[x > 0].tanh().exp(),
    "nonzero": lambda x: (x > 0).nonzero().float().tanh().exp(),
    "unique": lambda x: x.round().unique().tanh().exp(),
    "item": lambda x: x[: (x[:, 0] > 0).sum().item()].tanh().exp(),
    "two masks": lambda x: (y := x[x > -1].tanh())[y > 0].exp(),
    "a write to an earlier tensor": assigns_chosen_rows,
    "no type function": lambda x: torch.fft.hfft(x, dim=0).tanh().exp(),
}


@pytest.mark.parametrize("name", DEPENDS_ON_DATA)
def test_what_follows_a_size_that_must_be_seen_is_fused(name):
    function = DEPENDS_ON_DATA[name]
    compiled = slipstream.compile(function, dynamic=True, fullgraph=True)
    compiled(torch.randn(20, 3))
    for rows in range(21, 26):
        x = torch.randn(rows, 3)
        got, operators = dispatched(compiled, x)
        assert_same(got, function(x))
        assert not operators & {"tanh", "exp"}


def test_a_number_that_keeps_changing_needs_no_new_plan():
    def scale(x, rate):
        return x * rate + x.sum().item()

    compiled = slipstream.compile(scale, dynamic=True)
    for step in range(30):
        x = torch.randn(3 + step % 2)
        assert_same(compiled(x, step / 7), scale(x, step / 7))
    assert _core.describe(compiled).count("plan(") == 2
    assert boxed_calls(compiled) == []


@pytest.mark.parametrize("in_place", [False, True])
def test_a_number_that_is_out_of_range_raises_as_in_eager(in_place):
    compiled = slipstream.compile(lambda x, a: F.celu(x * 2, a, in_place), dynamic=True)
    compiled(torch.ones(3), 2.0)
    with replaying(compiled):
        compiled(torch.ones(4), 3.0)
    with pytest.raises(RuntimeError, match="without overflow"):
        compiled(torch.ones(5), 1e-50)


def test_empty_and_single_rows_follow_eager():
    model = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Softmax(0))
    compiled = slipstream.compile(model, dynamic=True)
    compiled(torch.randn(3, 4))
    with replaying(compiled):
        for rows in (0, 1, 5, 0):
            x = torch.randn(rows, 4)
            assert_same(compiled(x), model(x))
