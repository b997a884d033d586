"""The shortcut that skips the guards of unchanged dicts and classes, and all that it cannot see."""

import collections
import gc
import sys
import types

import pytest
import torch
from torch import nn

import slipstream
from slipstream import _core
from support import assert_same, replaying, run_python

pytestmark = pytest.mark.usefixtures("no_grad")

X = torch.linspace(-1, 1, 4)
ATTRIBUTES_ARE_WATCHED = sys.version_info[:3] != (3, 13, 0)
needs_attributes = pytest.mark.skipif(
    not ATTRIBUTES_ARE_WATCHED, reason="Python 3.13.0 does not report attribute stores"
)


@pytest.fixture
def no_grad():
    with torch.no_grad():
        yield


class Scale(nn.Module):
    offset = 0.0

    def __init__(self, gain=1.5):
        super().__init__()
        self.gain = gain

    def forward(self, x):
        return x * self.gain + self.offset


class Negate(Scale):
    def forward(self, x):
        return -x


class Affine(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4))

    def forward(self, x):
        return x * self.weight


def coverage(compiled):
    return _core.guard_coverage(compiled)


def settled(target, *args, calls=40):
    """A compiled callable whose last call ran no section in full."""
    compiled = slipstream.compile(lambda *args: target(*args), fullgraph=True)
    assert_settles(compiled, target, *args, calls=calls)
    return compiled


def assert_settles(compiled, target, *args, calls=40):
    for _ in range(calls):
        compiled(*args)
    before = coverage(compiled)["full_runs"]
    with replaying(compiled):
        got = compiled(*args)
    assert coverage(compiled)["full_runs"] == before > 0
    assert_same(got, target(*args))


def assert_notices(target, change, *args):
    """Asserts that `change()` alters the result, and that a settled callable follows it."""
    args = args or (X,)
    compiled = settled(target, *args)
    before = target(*args)
    change()
    after = target(*args)
    with pytest.raises(AssertionError):
        assert_same(before, after)
    assert_same(compiled(*args), after)
    assert_settles(compiled, target, *args)


def test_the_self_test_finds_what_this_interpreter_reports():
    assert _core.watch_support() == (True, ATTRIBUTES_ARE_WATCHED)


@needs_attributes
def test_unchanged_modules_leave_no_steps_to_run():
    few, many = (settled(nn.Sequential(*(Scale() for _ in range(n))), X) for n in (2, 200))
    assert coverage(many)["steps"] > 20 * coverage(few)["steps"]
    assert coverage(many)["steps_left"] == coverage(few)["steps_left"]


def test_it_can_be_switched_off_and_on(monkeypatch):
    model = nn.Sequential(Scale(), Scale())
    compiled = settled(model, X)
    monkeypatch.setattr(slipstream.config, "use_recursive_dict_tags_for_guards", False)
    with replaying(compiled):
        compiled(X)
    assert coverage(compiled)["sections"] == 0
    model[0].gain = 3.0
    assert_same(compiled(X), model(X))
    monkeypatch.undo()
    assert_settles(compiled, model, X)


@needs_attributes
@pytest.mark.parametrize("cap", [1, 7, 256])
def test_a_tree_larger_than_the_cap_is_covered_in_parts(cap, monkeypatch):
    monkeypatch.setattr(slipstream.config, "max_saved_pointers_for_recursive_dict_tags_check", cap)
    model = nn.Sequential(*(Scale() for _ in range(120)))
    found = coverage(settled(model, X))
    assert found["sections"] >= 5 * 120 // cap  # a module has its own dict, and four of hooks
    assert found["steps_left"] < found["steps"] / 4
    assert_notices(model, lambda: setattr(model[77], "gain", -1.0))


@pytest.mark.parametrize(("value", "error"), [(0, ValueError), (-3, ValueError), (True, TypeError)])
def test_the_cap_must_be_a_positive_int(value, error):
    with pytest.raises(error, match="max_saved_pointers_for_recursive_dict_tags_check"):
        slipstream.config.max_saved_pointers_for_recursive_dict_tags_check = value
    assert slipstream.config.max_saved_pointers_for_recursive_dict_tags_check == 256


@needs_attributes
def test_a_harmless_change_runs_one_section_in_full_once():
    model = nn.Sequential(*(Scale() for _ in range(200)))
    compiled = settled(model, X)
    before = coverage(compiled)
    assert before["sections"] > 3
    model[101].note = "unread"
    with replaying(compiled):
        for _ in range(5):
            compiled(X)
    assert coverage(compiled) == before | {"full_runs": before["full_runs"] + 1}


@needs_attributes
def test_a_module_that_always_changes_costs_only_its_own_steps_until_it_rests():
    model = nn.Sequential(*(Scale() for _ in range(30)))
    compiled = settled(model, X)
    quiet = coverage(compiled)

    def run(calls):
        for count in range(calls):
            model[7].calls = [count]
            compiled(X)
        return coverage(compiled)

    with replaying(compiled):
        early, late = run(10), run(100)
        assert late == early
        assert 0 < late["steps_left"] - quiet["steps_left"] < quiet["steps"] / 30
        for _ in range(1100):
            compiled(X)
    assert coverage(compiled)["steps_left"] == quiet["steps_left"]
    model[7].gain = -2.0
    assert_same(compiled(X), model(X))


def test_new_arguments_on_each_call_settle():
    def total(batch):
        return batch["x"] + batch["more"][0].x

    compiled = slipstream.compile(total)
    batches = [{"x": X + n, "more": [types.SimpleNamespace(x=X * n)]} for n in range(30)]
    for batch in batches[:20]:
        compiled(batch)
    before = coverage(compiled)["full_runs"]
    with replaying(compiled):
        for batch in batches[20:]:
            assert_same(compiled(batch), total(batch))
    assert coverage(compiled)["full_runs"] == before


def replace_dict(module):
    module.__dict__ = vars(module) | {"gain": -4.0}


MODULE_CHANGES = {
    "attribute": lambda m: setattr(m[1], "gain", 2.0),
    "vars": lambda m: vars(m[1]).update(gain=2.0),
    "shadowing": lambda m: setattr(m[1], "offset", 1.0),
    "forward": lambda m: setattr(m[1], "forward", torch.sin),
    "hook": lambda m: m[1].register_forward_hook(lambda _, args, out: out + 1),
    "pre-hook": lambda m: m[1].register_forward_pre_hook(lambda _, args: args[0] + 1),
    "child": lambda m: m.append(Negate()),
    "__class__": lambda m: setattr(m[1], "__class__", Negate),
    "__dict__": lambda m: replace_dict(m[1]),
    "to": lambda m: m.to(torch.float64),
    "data": lambda m: setattr(m[0].weight, "data", torch.ones(2, 4)),
    "swap": lambda m: torch.utils.swap_tensors(m[0].weight, nn.Parameter(torch.ones(2, 4))),
    "parameter": lambda m: setattr(m[0], "weight", nn.Parameter(torch.ones(4))),
}


@pytest.mark.parametrize("change", MODULE_CHANGES)
def test_a_change_to_a_module_is_noticed(change):
    model = nn.Sequential(Affine(), Scale(), Scale())
    assert_notices(model, lambda: MODULE_CHANGES[change](model))


def test_requires_grad_is_noticed():
    model = nn.Sequential(Affine()).requires_grad_(False)
    with torch.enable_grad():
        assert_notices(model, model.requires_grad_)


def test_a_specialised_attribute_store_is_noticed():
    def store(holder, gain):
        holder.gain = gain

    class Holder:
        pass

    holder = Holder()
    for _ in range(100):
        store(Holder(), 1.0)
        store(holder, 1.0)
    assert_notices(lambda x: x * holder.gain, lambda: store(holder, 2.0))


def test_an_attribute_set_on_a_parameter_is_noticed():
    model = Affine()
    assert_notices(
        lambda x: x * getattr(model.weight, "gain", 1), lambda: setattr(model.weight, "gain", 2)
    )


def test_slots_are_noticed():
    class Slotted:
        __slots__ = ("gain", "inner")

    outer = Slotted()
    outer.inner = Slotted()
    outer.inner.gain = 2.0
    assert_notices(lambda x: x * outer.inner.gain, lambda: setattr(outer.inner, "gain", 3.0))


@pytest.mark.parametrize(
    "change",
    [list.reverse, list.pop, lambda items: items.extend([1.0] * 50)],
    ids=["reverse", "pop", "reallocate"],
)
def test_a_change_to_a_list_is_noticed(change):
    holder = types.SimpleNamespace(items=[2.0, 3.0])
    assert_notices(lambda x: x * holder.items[0] + len(holder.items), lambda: change(holder.items))


def test_a_change_to_a_set_is_noticed():
    flags = {"a"}

    def swap():
        flags.remove("a")
        flags.add("b")

    assert_notices(lambda x: x + len(flags) + ("a" in flags), swap)


def test_move_to_end_is_noticed():
    steps = collections.OrderedDict(first=torch.sin, second=torch.exp)

    def chain(x):
        for step in steps.values():
            x = step(x)
        return x

    assert_notices(chain, lambda: steps.move_to_end("first"))


@pytest.mark.parametrize("part", ["cell", "defaults", "kwdefaults", "code"])
def test_a_change_to_a_function_is_noticed(part):
    shift = 1

    def function(x, gain=2, *, power=1):
        return (x * gain + shift) ** power

    def other(x, gain=2, *, power=1):
        return x - shift

    changes = {
        "cell": lambda: setattr(function.__closure__[0], "cell_contents", 5),
        "defaults": lambda: setattr(function, "__defaults__", (3,)),
        "kwdefaults": lambda: function.__kwdefaults__.update(power=2),
        "code": lambda: setattr(function, "__code__", other.__code__),
    }
    assert_notices(function, changes[part])


@pytest.mark.parametrize("where", ["class", "base", "bases", "metaclass"])
def test_a_change_to_a_class_is_noticed(where):
    meta = type("Meta", (type,), {"shift": 0})
    base, other = meta("Base", (), {"gain": 2}), meta("Other", (), {"gain": 3})
    derived = meta("Derived", (base,), {})
    thing = derived()
    changes = {
        "class": lambda: setattr(derived, "gain", 4),
        "base": lambda: setattr(base, "gain", 4),
        "bases": lambda: setattr(derived, "__bases__", (other,)),
        "metaclass": lambda: setattr(meta, "shift", 1),
    }
    assert_notices(lambda x: x * thing.gain + derived.shift, changes[where])


def test_a_class_modified_thousands_of_times():
    class Worn(Scale):
        pass

    model = Worn()
    compiled = slipstream.compile(model)
    for count in range(3000):
        Worn.offset = float(count % 2)
        assert torch.equal(compiled(X), X * 1.5 + count % 2)
    assert slipstream.stats(compiled).replays == 2998
    assert_notices(model, lambda: setattr(Worn, "offset", 7.0))


def reborn(holder, make):
    """Frees `holder[0]`, and puts there a new object with the same address if one turns up."""
    address = id(holder[0])
    holder[0] = None
    spares = [make() for _ in range(64)]
    holder[0] = next((spare for spare in spares if id(spare) == address), spares[0])


REBIRTHS = {
    "dict": (lambda n: {"gain": n}, lambda found: found["gain"]),
    "instance": (lambda n: types.SimpleNamespace(gain=n), lambda found: found.gain),
    "tuple": (lambda n: (n,) * 2, lambda found: found[0]),
    "list": (lambda n: [n], lambda found: found[0]),
    "int": (lambda n: 1000 + n, lambda found: found),
    "tensor": (lambda n: torch.full((n, 1), 2.0), lambda found: found),
}


@pytest.mark.parametrize("kind", REBIRTHS)
@pytest.mark.parametrize("make_holder", [lambda x: [x], lambda x: {0: x}], ids=["list", "dict"])
def test_a_freed_object_whose_address_is_reused(kind, make_holder):
    make, read = REBIRTHS[kind]
    holder = make_holder(make(2))
    assert_notices(lambda x: x * read(holder[0]), lambda: reborn(holder, lambda: make(3)))


def test_freed_modules_are_not_followed():
    model = nn.Sequential(*(Scale() for _ in range(300)))

    def drop():
        del model[1:]
        gc.collect()

    assert_notices(model, drop)


def test_tensors_that_become_aliases():
    holder = types.SimpleNamespace(a=torch.ones(4), b=torch.ones(4))

    def grow(x):
        holder.a.fill_(1).unsqueeze_(0)
        result = x + holder.b.dim() + (holder.a is holder.b)
        holder.a.squeeze_(0)
        return result

    assert_notices(grow, lambda: setattr(holder, "b", holder.a))


def test_calls_during_shutdown():
    output = run_python("""
        import os, torch, slipstream

        class Late:
            def __init__(self):
                self.settings = settings = {"gain": 2}
                self.scale = slipstream.compile(lambda x: x * settings["gain"])
                self.x, self.write = torch.ones(1), os.write
                for _ in range(5):
                    self.scale(self.x)

            def __del__(self):
                for gain in (2, 3, 3, 2):
                    self.settings["gain"] = gain
                    self.write(1, b"%d " % self.scale(self.x).item())

        late = Late()
        late.cycle = late
        survivor = Late().scale
    """)
    assert output == "2 3 3 2 " * 2


@pytest.mark.skipif(sys.version_info < (3, 12), reason="watchers need Python 3.12")
def test_no_free_watcher_slot():
    run_python("""
        import ctypes, torch

        callback = ctypes.PYFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 4)(lambda *_: 0)
        try:
            while True:
                ctypes.pythonapi.PyDict_AddWatcher(callback)
        except RuntimeError:
            pass

        import slipstream

        assert slipstream._core.watch_support() == (False, False)
        model = torch.nn.Sequential(torch.nn.LeakyReLU(0.5))
        compiled, x = slipstream.compile(model), -torch.ones(2)
        for slope in [0.5] * 5 + [0.25] * 5:
            model[0].negative_slope = slope
            assert torch.equal(compiled(x), x * slope)
        assert slipstream.stats(compiled).replays == 8
    """)


@pytest.mark.parametrize("name", ["__class__", "__dict__", "gain"])
def test_a_change_is_noticed_while_no_other_dict_changes(name):
    model = nn.Sequential(*(Scale(1.0) for _ in range(30)))
    victim, store = model[17], object.__setattr__
    value = {"__class__": Negate, "__dict__": vars(Scale(3.0)), "gain": 2.0}[name]
    compiled = settled(model, X)
    compiled(X)
    before = compiled(X)
    store(victim, name, value)
    after = compiled(X)
    assert_same((before, after), (X, model(X)))
    assert not torch.equal(before, after)
