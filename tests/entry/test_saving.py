"""Copies, pickles and checkpoints of compiled modules."""

import copy
import io
import pickle
from collections import OrderedDict

import pytest
import torch
from torch import nn

import slipstream
from support import assert_same, warm

X = torch.linspace(-1, 1, 6).view(2, 3)


def make_net():
    return nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)).eval()


def via_pickle(value):
    return pickle.loads(pickle.dumps(value))


def via_torch_save(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def as_torch_compile_wraps(module):
    return nn.ModuleDict({"_orig_mod": module})


clones = pytest.mark.parametrize("clone", [copy.deepcopy, via_pickle, via_torch_save])


@clones
def test_a_clone_is_compiled_and_has_its_own_weights(clone):
    net = make_net()
    compiled, want = slipstream.compile(net), net(X)
    warm(compiled, X)
    twin = clone(compiled)
    assert slipstream.stats(twin).calls == 0
    assert_same(warm(twin, X), want)
    twin[1].bias.data.add_(1)
    assert_same([warm(twin, X), warm(compiled, X)], [want + 1, want])


@clones
def test_a_clone_keeps_identities(clone):
    net = make_net()
    compiled = slipstream.compile(net)
    net.callback = compiled.train
    parent, original = clone((nn.Sequential(compiled, compiled), net))
    assert parent[0] is parent[1] is original.callback.__self__
    assert parent[0]._orig_mod is original is not net
    assert_same(warm(parent[0], X), net(X))


def test_a_shallow_copy_shares_weights_but_not_attributes():
    compiled = slipstream.compile(make_net())
    twin = copy.copy(compiled)
    twin.label = "twin"
    assert twin[0] is compiled[0]
    assert not hasattr(compiled, "label")
    assert_same(warm(twin, X), compiled(X))


def test_the_disable_variable_is_not_stored(monkeypatch):
    net = make_net()
    with monkeypatch.context() as patch:
        patch.setenv("SLIPSTREAM_DISABLE", "1")
        stored = pickle.dumps(slipstream.compile(net))
        loaded = pickle.loads(stored)
        assert_same(loaded(X), net(X))
        assert slipstream.stats(loaded).calls == 0
    assert_same(warm(pickle.loads(stored), X), net(X))


# Every later release must load these bytes. Protocol 0 is text: `c` names a global, `(` and `t`
# enclose arguments, `R` calls, and `I00` and `I01` are False and True.
TANH = b"ctorch.nn.modules.activation\nTanh\n(tR"
VERSION_1 = {
    "function": b"cslipstream\n_rebuild\n(ctorch.nn.functional\ntanh\nI00\ntR.",
    "module": b"cslipstream\n_rebuild\n(" + TANH + b"I01\nI1\nI00\ntR.",
    "module with disable=True": b"cslipstream\n_rebuild\n(" + TANH + b"I00\nI1\nI01\ntR.",
    "disabled module": b"cslipstream\ndisable\n(" + TANH + b"tR.",
}


@pytest.mark.parametrize("kind", VERSION_1)
def test_version_1_pickles_load(kind):
    loaded = pickle.loads(VERSION_1[kind])
    assert isinstance(loaded, nn.Tanh) == ("module" in kind)
    assert_same([loaded(X) for _ in range(3)], [X.tanh()] * 3)
    assert (slipstream.stats(loaded).replays == 0) == ("disable" in kind)


@pytest.mark.parametrize(
    ("wrap", "name"), [(slipstream.compile, b"_rebuild"), (slipstream.disable, b"disable")]
)
def test_a_pickle_names_one_stable_function(wrap, name):
    stored = pickle.dumps(wrap(nn.Tanh()), protocol=0)
    assert stored.startswith(b"cslipstream\n" + name + b"\n")
    assert stored.count(b"slipstream") == 1


def test_a_pickle_from_a_later_release_is_refused():
    with pytest.raises(ValueError, match=r"format 99.*upgrade"):
        pickle.loads(b"cslipstream\n_rebuild\n(" + TANH + b"I00\nI99\nI00\nI7\ntR.")


def test_checkpoint_keys_are_unchanged():
    net = make_net()
    compiled = slipstream.compile(net)
    assert_same(compiled.state_dict(), net.state_dict())
    assert_same(nn.Sequential(compiled).state_dict(), nn.Sequential(net).state_dict())


@pytest.mark.parametrize("disable", [False, True])
@pytest.mark.parametrize("assign", [False, True])
def test_a_checkpoint_from_torch_compile_loads(assign, disable):
    source = make_net()
    checkpoint = torch.compile(source, backend="eager").state_dict()
    keys = list(checkpoint)
    compiled = slipstream.compile(make_net(), disable=disable)
    compiled(X), compiled(X)
    compiled.load_state_dict(checkpoint, strict=True, assign=assign)
    assert_same(compiled(X), source(X))
    assert list(checkpoint) == keys
    assert keys[0] == "_orig_mod.0.weight"


@pytest.mark.parametrize("compiled_part", ["child", "parent", "both"])
def test_a_checkpoint_with_a_wrapped_child_loads(compiled_part):
    source = make_net()
    checkpoint = nn.Sequential(as_torch_compile_wraps(source)).state_dict()
    child = make_net() if compiled_part == "parent" else slipstream.compile(make_net())
    parent = nn.Sequential(child)
    if compiled_part != "child":
        parent = slipstream.compile(parent)
    parent.load_state_dict(checkpoint, strict=True)
    assert_same(parent(X), source(X))


def test_a_child_that_is_still_wrapped_keeps_its_keys():
    source, target = (nn.Sequential(as_torch_compile_wraps(make_net())) for _ in range(2))
    slipstream.compile(target).load_state_dict(as_torch_compile_wraps(source).state_dict())
    assert_same(target.state_dict(), source.state_dict())


def test_strict_loading_still_finds_wrong_keys():
    weight = torch.ones(1, 1)
    checkpoint = OrderedDict.fromkeys(["weight", "_orig_mod.weight", "_orig_mod.stray"], weight)
    result = slipstream.compile(nn.Linear(1, 1)).load_state_dict(checkpoint, strict=False)
    assert result.missing_keys == ["bias"]
    assert result.unexpected_keys == ["_orig_mod.weight", "stray"]


def test_the_versions_in_a_wrapped_checkpoint_reach_their_modules():
    class Versioned(nn.Linear):
        _version = 7

        def _load_from_state_dict(self, state_dict, prefix, metadata, *args):
            self.loaded_version = metadata.get("version")

    checkpoint = as_torch_compile_wraps(Versioned(1, 1)).state_dict()
    compiled = slipstream.compile(Versioned(1, 1))
    compiled.load_state_dict(checkpoint)
    assert compiled.loaded_version == 7
