"""torch.compile's back ends, and tensors on other devices."""

import gc
import pickle
import random
import types
import weakref
from functools import partial

import pytest
import torch
import transformers
from torch import nn

import slipstream
from support import assert_same, replaying, warm
from training import CLOSE, assert_trains_like_eager, batch, mlp


class Spy:
    """A back end that runs each graph as it is."""

    def __init__(self):
        self.graphs, self.settings, self.runs = [], [], 0

    def __call__(self, graph, examples, **settings):
        assert isinstance(graph, torch.fx.GraphModule)
        graph(*examples)
        self.graphs.append(graph)
        self.settings.append(settings)

        def run(*args):
            self.runs += 1
            return graph(*args)

        return run

    def operators(self):
        nodes = [node for graph in self.graphs for node in graph.graph.nodes]
        return [node.target.__name__ for node in nodes if node.op == "call_function"]


def pass_through(graph, examples):
    return graph.forward


def encoder():
    config = transformers.BertConfig(
        vocab_size=50,
        hidden_size=24,
        num_attention_heads=2,
        intermediate_size=32,
        num_hidden_layers=1,
    )
    mask = (torch.arange(7) < 5).long()[None]
    return transformers.BertModel(config), lambda: (torch.randint(50, (1, 7)), mask)


def resnet():
    config = transformers.ResNetConfig(
        layer_type="basic", embedding_size=8, depths=[1], hidden_sizes=[16]
    )
    return transformers.ResNetForImageClassification(config), lambda: (torch.randn(1, 3, 32, 32),)


@pytest.mark.parametrize("backend", ["inductor", "aot_eager", "eager", pass_through])
@pytest.mark.parametrize("build", [encoder, resnet])
@torch.no_grad()
def test_models(build, backend):
    model, make_args = build()
    compiled = slipstream.compile(model.eval(), backend=backend, fullgraph=True)
    compiled(*make_args())  # Inductor's first use raises the recursion limit, which is guarded
    warm(compiled, *make_args())
    args = make_args()
    with replaying(compiled):
        assert_same(dict(compiled(*args)), dict(model(*args)), **CLOSE)
    assert "one FX graph" in slipstream.explain(compiled).traces[-1].ir


def test_guards_checks_and_effects_stay_around_the_graphs():
    def run(compile):
        torch.manual_seed(0)
        seen, total = [], torch.zeros(3)

        @compile
        def fn(x):
            y = x.sin() + torch.rand(3)
            total.add_(y)
            seen.append(len(x))
            return y.cos() if x.sum() > 0 else y.exp()

        return fn, ([fn(torch.full((3,), (-1.0) ** n)) for n in range(16)], seen, total)

    spy = Spy()
    fn, got = run(slipstream.compile(backend=spy, fullgraph=True))
    assert_same(got, run(lambda fn: fn)[1])
    assert slipstream.stats(fn).replays >= 10
    assert spy.runs >= 20
    assert {"sin.default", "cos.default", "exp.default"} <= set(spy.operators())
    assert not {"rand.default", "add_.Tensor"} & set(spy.operators())


@pytest.mark.parametrize("backend", ["aot_eager", pass_through])
def test_gradients(backend):
    def build():
        model = mlp()
        optimizer = torch.optim.Adam(model.parameters())

        def step(x, y):
            optimizer.zero_grad()
            (model(x) - y).square().mean().backward()
            optimizer.step()

        return step, model, optimizer

    assert_trains_like_eager(build, backend=backend)


def test_each_recurring_size_gets_a_graph():
    spy = Spy()
    compiled = slipstream.compile(lambda x: x.view(-1, 2).softmax(0) * len(x), backend=spy)
    for size in [2, 4, 6] * 8:
        x = torch.randn(size)
        assert_same(compiled(x), x.view(-1, 2).softmax(0) * size)
    runs = spy.runs
    with replaying(compiled):
        compiled(torch.randn(6))
    assert spy.runs == runs + 1


def test_a_callable_gets_the_mode_and_the_options():
    spy = Spy()
    warm(
        slipstream.compile(lambda x: -x, backend=spy, mode="mine", options={"a": 1}), torch.ones(2)
    )
    assert spy.settings == [{"mode": "mine", "options": {"a": 1}}]


def test_a_registered_name():
    spy = Spy()
    torch._dynamo.register_backend(spy, name="spy_for_slipstream")
    warm(slipstream.compile(lambda x: -x, backend="spy_for_slipstream"), torch.ones(2))
    assert spy.runs == 1


def refuses(graph, examples):
    raise NotImplementedError("no sines")


def breaks(graph, examples):
    return lambda x: 1 / 0


def gives_nothing(graph, examples):
    return None


def gives_another_type(graph, examples):
    return lambda x: [x.double()]


@pytest.mark.parametrize(
    ("backend", "cause"),
    [
        (refuses, "no sines"),
        (breaks, "ZeroDivisionError"),
        (gives_nothing, "not callable"),
        (gives_another_type, "type that eager gives"),
    ],
)
def test_a_failure_names_the_back_end_and_the_graph(backend, cause):
    seen, x = [], torch.ones(2)

    def fn(x):
        seen.append(x.sin())

    compiled = slipstream.compile(fn, backend=backend)
    with pytest.raises(RuntimeError, match=f"(?s)'{backend.__name__}'.*{cause}.*aten.sin"):
        for calls in range(1, 3):
            compiled(x)
    compiled(x)
    assert_same(seen, [x.sin()] * (calls + 1))


def test_an_operators_own_error_is_eagers():
    compiled = slipstream.compile(lambda x, at: x[at] + 1, backend=pass_through)
    warm(compiled, torch.ones(3), torch.tensor([1]))
    with pytest.raises(IndexError, match="out of bounds"):
        compiled(torch.ones(3), torch.tensor([7]))
    with replaying(compiled):
        compiled(torch.ones(3), torch.tensor([2]))


@pytest.mark.parametrize("backend", ["eager", pass_through])
@torch.no_grad()
def test_a_pickle_keeps_its_back_end(backend):
    compiled = pickle.loads(pickle.dumps(slipstream.compile(mlp(), backend=backend)))
    warm(compiled, batch(0)[0])
    assert "one FX graph" in slipstream.explain(compiled).traces[0].ir


def test_a_cycle_through_a_back_end_is_collected():
    spy = Spy()
    spy.compiled = slipstream.compile(lambda x: -x, backend=spy)
    warm(spy.compiled, torch.ones(2))
    watch = weakref.ref(spy)
    del spy
    gc.collect()
    assert watch() is None


@pytest.mark.parametrize("backend", ["native", pass_through])
def test_meta_tensors(backend):
    model = nn.Sequential(mlp(), nn.Dropout(), nn.BatchNorm1d(3)).to("meta")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

    def step(x):
        optimizer.zero_grad()
        out = model(x).t()
        out.sum().backward()
        optimizer.step()
        return out.detach()

    facts = lambda tensor: (tensor.device, tensor.shape, tensor.stride(), tensor.dtype)
    make = partial(torch.empty, 8, 6, device="meta")
    compiled = slipstream.compile(step, backend=backend)
    for _ in range(3):
        compiled(make())
    with replaying(compiled):
        assert facts(compiled(make())) == facts(step(make()))
    assert facts(model[2].weight.grad) == facts(model[2].weight)
    assert not slipstream.explain(compiled).traces[-1].kernels


@pytest.mark.parametrize("view", [lambda buffer: buffer, torch.detach, lambda buffer: buffer[:]])
def test_a_result_survives_a_back_end_that_reuses_its_memory(view):
    def reuses(graph, examples):
        buffers = graph(*examples)
        return lambda *args: [view(a.copy_(b)) for a, b in zip(buffers, graph(*args), strict=True)]

    compiled = slipstream.compile(lambda x: x * 2, backend=reuses)
    warm(compiled, torch.ones(3))
    with replaying(compiled):
        results = [compiled(torch.full([3], value)) for value in (1.0, 2.0)]
    assert_same(results, [torch.full([3], 2.0), torch.full([3], 4.0)])


def test_a_new_result_is_not_copied():
    addresses = []

    def notes(graph, examples):
        def run(*args):
            results = graph(*args)
            addresses.append(results[0].data_ptr())
            return results

        return run

    compiled = slipstream.compile(lambda x: x * 2, backend=notes)
    assert warm(compiled, torch.ones(3)).data_ptr() == addresses[-1]


@pytest.mark.parametrize(
    "settings", [{"mode": "reduce-overhead"}, {"options": {"triton.cudagraphs": True}}]
)
def test_inductor_gets_no_cuda_graphs(settings, monkeypatch):
    from torch._dynamo.backends import registry

    spy = Spy()
    monkeypatch.setattr(registry, "lookup_backend", {"inductor": spy}.get)
    warm(slipstream.compile(lambda x: -x, backend="inductor", **settings), torch.ones(2))
    assert spy.settings[0]["config_patches"]["triton.cudagraphs"] is False


def test_compiling_moves_no_random_stream(monkeypatch):
    states = {torch.device("meta"): 0}
    module = types.SimpleNamespace(
        get_rng_state=states.get, set_rng_state=lambda state, device: states.update({device: state})
    )
    monkeypatch.setattr(torch, "meta", module, raising=False)

    def draws(graph, examples):
        states[torch.device("meta")] += 1
        torch.rand(1), random.random()
        return graph.forward

    before = torch.get_rng_state(), random.getstate(), dict(states)
    warm(slipstream.compile(lambda x: (x + 1).to("meta"), backend=draws), torch.ones(2))
    assert_same((torch.get_rng_state(), random.getstate(), states), before)
