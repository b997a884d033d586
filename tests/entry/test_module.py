"""A compiled module stands in for the original."""

import abc
import copy
import gc
import inspect
import sys
import weakref

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

import slipstream
from support import assert_same, replaying, warm

X = torch.linspace(-1, 1, 6).view(2, 3)


class Net(nn.Module):
    """A layer and a gain."""

    def __init__(self, gain=2.0):
        super().__init__()
        self.layer, self.gain = nn.Linear(3, 3), gain

    def forward(self, x, shift=0.0):
        return self.layer(x) * (self.gain if self.training else -self.gain) + shift

    def by_call(self, x):
        return self(x)

    def by_forward(self, x):
        return self.forward(x)

    def sibling(self):
        return type(self)(gain=self.gain + 1)


class Doubled(nn.Module):
    def forward(self, weight):
        return weight * 2


@pytest.fixture
def net():
    return Net()


@pytest.fixture
def compiled(net):
    compiled = slipstream.compile(net)
    warm(compiled, X)
    return compiled


def test_it_looks_like_the_original(net, compiled):
    assert isinstance(compiled, Net)
    assert compiled.__class__ is Net
    assert compiled._orig_mod is net
    for name in ("__name__", "__qualname__", "__module__", "__doc__"):
        assert getattr(type(compiled), name) == getattr(Net, name)
    assert repr(compiled) == repr(net)
    assert set(dir(compiled)) == set(dir(net))
    assert inspect.signature(compiled) == inspect.signature(net)
    assert inspect.signature(compiled.forward) == inspect.signature(net.forward)
    assert [name for name, _ in compiled.named_modules()] == ["", "layer"]


def test_the_original_is_unchanged_and_uncompiled(net):
    before = dict(vars(net)), dict(vars(Net))
    compiled = slipstream.compile(net)
    for fn in (compiled, compiled.forward):
        warm(fn, X)
    calls = slipstream.stats().calls
    net(X), net.forward(X), net.by_call(X)
    assert slipstream.stats().calls == calls
    assert type(net) is Net
    assert (dict(vars(net)), dict(vars(Net))) == before


def test_attributes_go_both_ways(net, compiled):
    compiled.gain = 5.0
    net.layer = nn.Linear(3, 3)
    compiled.extra = nn.Parameter(torch.ones(1))
    assert (net.gain, compiled.layer) == (5.0, net.layer)
    assert dict(net.named_parameters())["extra"] is compiled.extra
    assert_same(warm(compiled, X), net.layer(X) * 5)
    del compiled.extra
    with pytest.raises(AttributeError, match="'Net' object has no attribute 'extra'"):
        compiled.extra


def test_slots_go_both_ways():
    class Slotted(nn.Module):
        __slots__ = ("gain",)

        def forward(self, x):
            return x * self.gain

    net = Slotted()
    net.gain = 2.0
    compiled = slipstream.compile(net)
    compiled.gain += 1
    assert compiled.gain == net.gain == 3.0
    assert_same(warm(compiled, X), X * 3)


def test_replacing_the_dict(net, compiled):
    compiled.__dict__ = vars(net) | {"gain": 7.0}
    assert compiled.gain == net.gain == 7.0
    assert_same(warm(compiled, X), net.layer(X) * 7)


def test_train_and_to_return_the_compiled_module(net, compiled):
    assert compiled.eval().to(torch.float64) is compiled
    assert not net.training
    assert_same(warm(compiled, X.double()), net.layer(X.double()) * -2)


@pytest.mark.parametrize("on_original", [False, True])
def test_hooks_run_once_a_call(net, compiled, on_original):
    plain, owner = net(X), net if on_original else compiled
    handles = [
        owner.register_forward_pre_hook(lambda module, args: (args[0], 1.0)),
        owner.register_forward_hook(lambda module, args, output: output * 10),
    ]
    assert_same(warm(compiled, X), (plain + 1) * 10)
    assert_same(warm(compiled.forward, X), plain)
    for handle in handles:
        handle.remove()
    assert_same(warm(compiled, X), plain)


def test_gradients_reach_the_original(net, compiled):
    with replaying(compiled):
        compiled(X).sum().backward()
    assert_same(net.layer.bias.grad, torch.full((3,), 4.0))


def test_containers():
    net = nn.Sequential(nn.Linear(3, 3), nn.Tanh())
    compiled = slipstream.compile(net)
    assert compiled.append(nn.Linear(3, 1)) is compiled
    assert (len(compiled), list(compiled), compiled[1]) == (3, list(net), net[1])
    assert type(compiled[:2]) is nn.Sequential
    assert_same(compiled[:1](X), net[0](X))
    assert_same(warm(compiled, X), net(X))


def test_a_method_that_builds_its_own_class_gets_a_plain_module(compiled):
    sibling = compiled.sibling()
    assert (type(sibling), sibling.gain, compiled.gain) == (Net, 3.0, 2.0)
    del sibling
    with replaying(compiled):
        compiled(X)


def test_a_data_parallel_replica_runs_on_its_own_state(net, compiled):
    replica = compiled._replicate_for_data_parallel()
    replica.gain = 9.0
    assert_same(replica(X), net.layer(X) * 9)


@pytest.mark.parametrize("method", ["by_call", "by_forward"])
def test_its_own_methods_reach_the_compiled_forward(net, compiled, method):
    getattr(compiled, method)(X)
    with replaying(compiled):
        assert_same(getattr(compiled, method)(X), net(X))


def test_stats_cover_the_call_and_forward(net):
    compiled = slipstream.compile(net)
    for fn in (compiled, compiled, compiled.forward):
        fn(X)
    assert (slipstream.stats(compiled).calls, slipstream.stats(compiled.forward).calls) == (3, 1)


def test_forward_can_be_wrapped_and_restored(net, compiled):
    plain, previous = net(X), compiled.forward
    compiled.forward = lambda x: previous(x) + 1
    assert_same([warm(compiled, X), warm(compiled.forward, X), net(X)], [plain + 1] * 3)
    del compiled.forward
    assert_same([warm(compiled, X), warm(compiled.forward, X)], [plain] * 2)


def test_forward_alone_can_be_compiled_in_place(net):
    plain = net(X)
    net.forward = slipstream.compile(net.forward)
    twin = copy.deepcopy(net)
    twin.gain *= 2
    net(X), twin(X)
    with replaying(net.forward), replaying(twin.forward):
        assert_same([net(X), twin(X)], [plain, plain * 2])


def test_a_replay_runs_no_python(compiled, monkeypatch):
    monkeypatch.setattr(slipstream.config, "yield_to_tracers", False)
    entered = []
    with replaying(compiled):
        sys.setprofile(lambda frame, event, arg: event == "call" and entered.append(frame.f_code))
        try:
            compiled(X)
        finally:
            sys.setprofile(None)
    assert entered == []


@pytest.mark.parametrize("route", ["call", "forward", "attribute"])
def test_a_compiled_caller_inlines_it(net, compiled, route):
    routes = {
        "call": lambda module, x: module(x),
        "forward": lambda module, x: module.forward(x),
        "attribute": lambda module, x: module.layer(x) * module.gain,
    }
    assert_same(warm(slipstream.compile(routes[route], fullgraph=True), compiled, X), net(X))


def test_as_a_child_of_a_compiled_module(net, compiled):
    parent = slipstream.compile(nn.Sequential(compiled, nn.Tanh()), fullgraph=True)
    assert_same(warm(parent.eval(), X), (net.layer(X) * -2).tanh())


def test_compiling_again_starts_from_the_original(net, compiled):
    again = slipstream.compile(compiled, fullgraph=True)
    assert again._orig_mod is net
    assert_same(warm(again, X), net(X))


@pytest.mark.parametrize("wrap", [slipstream.disable, slipstream.compile(disable=True)])
def test_a_disabled_module_is_still_a_module(net, wrap):
    parent = copy.deepcopy(nn.Sequential(wrap(net)))
    assert list(parent.state_dict()) == ["0.layer.weight", "0.layer.bias"]
    assert_same([parent(X), parent(X), parent[0].forward(X)], [net(X)] * 3)
    assert slipstream.stats(parent[0]).calls == 0


def test_disable_outranks_a_later_compile(net):
    with pytest.raises(slipstream.NotCaptured):
        slipstream.compile(slipstream.disable(net), fullgraph=True)(X)


def test_the_hooks_of_its_class_do_not_run():
    events = []

    class Registering(abc.ABCMeta):
        def __init__(cls, *args):
            events.append("metaclass")

    class Base(nn.Module, metaclass=Registering):
        def __init_subclass__(cls):
            events.append("subclass")

        def __del__(self):
            events.append("finalised")

    net = Base()
    compiled = slipstream.compile(net)
    assert isinstance(compiled, Base)
    assert not isinstance(net, type(compiled))
    del compiled, net
    assert events == ["metaclass", "finalised"]


def test_a_lazy_module_becomes_its_final_class():
    compiled = slipstream.compile(nn.LazyLinear(4))
    assert_same(warm(compiled, X), nn.functional.linear(X, compiled.weight, compiled.bias))
    assert isinstance(compiled, nn.Linear)
    assert repr(compiled) == repr(nn.Linear(3, 4))
    assert type(copy.deepcopy(compiled)._orig_mod) is nn.Linear


@pytest.mark.parametrize("on_original", [False, True])
def test_parametrizing_after_compiling(on_original):
    layer = nn.Linear(3, 3, bias=False)
    compiled, weight, plain = slipstream.compile(layer), layer.weight, layer(X)
    owner = layer if on_original else compiled
    parametrize.register_parametrization(owner, "weight", Doubled())
    assert_same([compiled.weight, layer.weight], [weight * 2] * 2)
    assert_same([warm(compiled, X), layer(X)], [plain * 2] * 2)
    parametrize.remove_parametrizations(owner, "weight", leave_parametrized=False)
    assert type(layer) is nn.Linear
    assert_same(warm(compiled, X), plain)


@pytest.mark.parametrize("convert", [torch.fx.symbolic_trace, torch.jit.script])
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_generated_modules_stay_correct(convert):
    net = nn.Sequential(nn.Linear(3, 3), nn.Tanh())
    compiled = slipstream.compile(convert(net))
    for fn in (compiled, compiled.forward, copy.deepcopy(compiled)):
        assert_same([fn(X) for _ in range(3)], [net(X)] * 3)
    assert list(compiled.state_dict()) == list(net.state_dict())


def test_dropping_it_frees_the_weights_without_the_collector():
    compiled = slipstream.compile(Net())
    for _ in range(3):
        compiled(X), compiled.forward(X)
    refs = [weakref.ref(item) for item in (compiled, compiled._orig_mod, compiled.layer.weight)]
    gc.disable()
    try:
        del compiled
        assert [ref() for ref in refs] == [None] * 3
    finally:
        gc.enable()


def test_a_cycle_through_it_is_collected():
    compiled = slipstream.compile(Net())
    compiled.callback = compiled.by_call
    warm(compiled, X)
    refs = [weakref.ref(item) for item in (compiled, type(compiled), compiled._orig_mod)]
    del compiled
    gc.collect()
    assert [ref() for ref in refs] == [None] * 3


def test_a_finaliser_in_a_cycle_can_still_use_it(net):
    results = []

    class Trainer:
        def __del__(self):
            results.append(self.model(X))

    model, trainer = slipstream.compile(net), Trainer()
    trainer.model, trainer.itself = model, trainer
    del model, trainer
    gc.collect()
    assert_same(results, [net(X)])


@pytest.fixture
def language_model():
    import transformers

    config = transformers.GPT2Config(
        n_layer=1, n_head=2, n_embd=16, vocab_size=64, bos_token_id=0, eos_token_id=0
    )
    return transformers.GPT2LMHeadModel(config).eval()


def test_generate_reaches_the_compiled_forward(language_model):
    compiled, prompt = slipstream.compile(language_model), torch.tensor([[5, 6, 7]])
    settings = {"min_new_tokens": 3, "max_new_tokens": 3, "use_cache": False, "pad_token_id": 0}
    want = language_model.generate(prompt, **settings)
    for _ in range(2):
        assert_same(compiled.generate(prompt, **settings), want)
    with replaying(compiled):
        assert_same(compiled.generate(prompt, **settings), want)


def test_save_pretrained(language_model, tmp_path):
    compiled = slipstream.compile(language_model)
    compiled.save_pretrained(tmp_path)
    loaded = compiled.from_pretrained(tmp_path)
    assert type(loaded) is type(language_model)
    assert loaded.config.architectures == ["GPT2LMHeadModel"]
    assert_same(loaded.state_dict(), language_model.state_dict())
