"""Random module trees, changed between calls: the shortcut, the full guards and eager agree."""

import collections
import gc
import random

import pytest
import torch
from torch import nn

import slipstream
from slipstream import _core
from support import assert_same

X = torch.linspace(-1, 1, 3)


class Slotted:
    __slots__ = ("value",)


def adder(shift):
    return lambda x, gain=1.0, *, tilt=0.0: x * gain + shift + tilt


def node_class():
    """A new class for each tree, since the changes wear it out."""

    class Node(nn.Module):
        offset = 0.0

        def __init__(self, children):
            super().__init__()
            self.weight = nn.Parameter(torch.randn(3), requires_grad=False)
            self.a, self.b = torch.randn(3), torch.randn(3)
            self.gain, self.options, self.terms = 0.5, {"shift": 0.25}, [0.5, 0.25]
            self.order = collections.OrderedDict(sin=torch.sin, tanh=torch.tanh)
            self.slotted, self.finish = Slotted(), adder(0.5)
            self.slotted.value = 1.0
            self.parts = nn.ModuleList(children)

        def forward(self, x):
            x = x * self.gain + self.offset + self.options["shift"] + self.terms[-1]
            for function in self.order.values():
                x = function(x)
            x = x + (self.a if self.a is self.b else self.a - self.b) * self.slotted.value
            for part in self.parts:
                x = part(x)
            return self.finish(x * self.weight + self.training)

    return Node


def grow(cls, rng, depth):
    return cls([grow(cls, rng, depth - 1) for _ in range(rng.randint(1, 2) if depth else 0)])


def free_and_refill(node, name, make):
    """The old object dies first, so the new one is likely to have its address."""
    setattr(node, name, None)
    setattr(node, name, make())


def toggle_hook(node, value):
    if node._forward_hooks:
        node._forward_hooks.clear()
    else:
        node.register_forward_hook(lambda _, args, out: out + value)


def wear_out(node, value):
    for count in range(1100):
        type(node).offset = count
        assert node.offset == count
    type(node).offset = value


def replace_child(node, value):
    cls = type(node)
    del node.parts[:1]
    gc.collect(0)
    node.parts.append(cls([]))


CHANGES = [
    lambda n, v: setattr(n, "gain", v),
    lambda n, v: setattr(n, "unread", v),
    lambda n, v: n.train(not n.training),
    lambda n, v: n.options.update(shift=v),
    lambda n, v: n.terms.append(v),
    lambda n, v: n.terms.reverse(),
    lambda n, v: n.order.move_to_end(next(iter(n.order))),
    lambda n, v: setattr(n.slotted, "value", v),
    lambda n, v: setattr(n.finish.__closure__[0], "cell_contents", v),
    lambda n, v: setattr(n.finish, "__defaults__", (v,)),
    lambda n, v: n.finish.__kwdefaults__.update(tilt=v),
    lambda n, v: setattr(type(n), "offset", v),
    lambda n, v: setattr(n, "__class__", type("Shifted", (type(n),), {"offset": v})),
    lambda n, v: setattr(n, "__dict__", vars(n) | {"gain": v}),
    lambda n, v: n.weight.requires_grad_(not n.weight.requires_grad),
    lambda n, v: n.to(torch.float64 if n.weight.dtype == torch.float32 else torch.float32),
    lambda n, v: setattr(n.weight, "data", torch.full((int(v * 4), 1, 3), v)[:1]),
    lambda n, v: n.weight.data.mul_(v),
    lambda n, v: setattr(n, "b", torch.randn(3) if n.b is n.a else n.a),
    lambda n, v: free_and_refill(n, "options", lambda: {"shift": v}),
    lambda n, v: free_and_refill(n, "a", lambda: torch.full((1, 3), v)),
    toggle_hook,
    wear_out,
    replace_child,
]


def answers(seed, compile):
    """Grows and changes the same tree for each compiler, and gives every result."""
    torch.manual_seed(seed)
    rng = random.Random(seed)
    model = grow(node_class(), rng, depth=2)
    compiled, results = compile(model), []
    for change in rng.sample(CHANGES, len(CHANGES)):
        node = rng.choice([each for each in model.modules() if hasattr(each, "finish")])
        # Quiet spells of any length, and spells in which the node changes on every call.
        restless = rng.random() < 0.3
        for _ in range(rng.choice([1, 3, 20])):
            if restless:
                node.noise = object()
            result = compiled(X)
        results.append(result)
        change(node, rng.choice([0.25, 0.75, 1.5]))
        results.append(compiled(X))
    return [*results, compiled(X)], compiled


@pytest.mark.parametrize("seed", range(12))
def test_random_changes_give_eager_answers(seed, monkeypatch):
    cap = [256, 16, 3][seed % 3]
    monkeypatch.setattr(slipstream.config, "max_saved_pointers_for_recursive_dict_tags_check", cap)
    want, _ = answers(seed, lambda model: model)
    counts = []
    for shortcut in (True, False):
        monkeypatch.setattr(slipstream.config, "use_recursive_dict_tags_for_guards", shortcut)
        got, compiled = answers(seed, lambda model: slipstream.compile(lambda x: model(x)))
        assert_same(got, want, rtol=1e-4, atol=1e-4)
        assert (_core.guard_coverage(compiled)["sections"] > 0) == shortcut
        counts.append(slipstream.stats(compiled))
    assert counts[0] == counts[1]
    assert counts[0].fallbacks == 0
    assert counts[0].replays > counts[0].recordings > len(CHANGES) / 2
