"""Something the function read changes between calls."""

import collections
import contextvars
import os

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from parity.kit import CALLS, Box, T, attempt, case, feed, repeat, snap

GAIN = 2.0


@case(replays=True)
def global_rebound_then_deleted(compile):
    global GAIN
    f = compile(lambda x: x * GAIN)  # noqa: F821 (it is deleted below)
    obs = feed(f)
    GAIN = 5.0
    obs += feed(f)
    GAIN = T(3)
    obs += feed(f)
    del GAIN
    return obs + [attempt(f, T())]


@case(replays=True)
def closure_cell_rebound(compile):
    shift, act = 1, torch.tanh
    f = compile(lambda x: act(x + shift))
    obs = feed(f)
    shift = -3
    obs += feed(f)
    act = torch.sigmoid
    return obs + feed(f)


@case(replays=True)
def callee_defaults_changed(compile):
    def affine(x, slope=2.0, *, offset=1.0):
        return x * slope + offset

    f = compile(lambda x: affine(x).abs())
    obs = feed(f)
    affine.__defaults__ = (7.0,)
    obs += feed(f)
    affine.__kwdefaults__["offset"] = -4.0
    return obs + feed(f)


@case(replays=True)
def method_body_hot_reloaded(compile):
    class Filter:
        def apply(self, x):
            return x.cos()

    def edited(self, x):
        return x.exp()

    tool = Filter()
    f = compile(lambda x: tool.apply(x) - 1)
    obs = feed(f)
    Filter.apply.__code__ = edited.__code__
    return obs + feed(f)


@case(replays=True)
def class_attribute_changed_then_shadowed(compile):
    class Base:
        rate = 0.5

    class Child(Base):
        pass

    cfg = Child()
    f = compile(lambda x: x * cfg.rate)
    obs = feed(f)
    for owner, rate in ((Base, 1.5), (Child, 2.5), (cfg, 3.5)):
        owner.rate = rate
        obs += feed(f)
    del cfg.rate, Child.rate
    return obs + feed(f)


@case(replays=True)
def forward_patched_on_class_then_instance(compile):
    class Act(nn.Module):
        def forward(self, x):
            return x.relu()

    net = nn.Sequential(nn.Linear(3, 3), Act())
    f = compile(net)
    obs = feed(f)
    Act.forward = lambda self, x: x.sin()
    obs += feed(f)
    net[1].forward = lambda x: x * 10
    return obs + feed(f)


@case(replays=True)
def instance_class_reassigned(compile):
    class Up:
        def move(self, x):
            return x + 1

    class Down:
        def move(self, x):
            return x - 1

    state = Up()
    f = compile(lambda x: state.move(x))
    obs = feed(f)
    state.__class__ = Down
    return obs + feed(f)


@case(replays=True)
def instance_dict_replaced(compile):
    cfg = Box(scale=2)
    f = compile(lambda x: x * cfg.scale)
    obs = feed(f)
    old = cfg.__dict__
    cfg.__dict__ = {"scale": 9}
    obs += feed(f)
    old["scale"] = -1
    vars(cfg)["scale"] = 4
    return obs + feed(f)


@case(replays=True)
def attribute_stored_by_hot_code(compile):
    """The interpreter's specialised attribute store may bypass dict watchers."""

    class Knob:
        def __init__(self):
            self.level = 1

    def turn(knob, level):
        knob.level = level

    plain, with_dict = Knob(), Knob()
    vars(with_dict)
    for level in range(200):
        turn(Knob(), level)
    f = compile(lambda x: x * plain.level + with_dict.level)
    obs = feed(f)
    turn(plain, 3)
    obs += feed(f)
    turn(with_dict, 8)
    return obs + feed(f)


@case(replays=True)
def slot_changed_then_deleted(compile):
    class Packed:
        __slots__ = ("power", "weight")

    p = Packed()
    p.weight, p.power = T(3), 2
    f = compile(lambda x: (x * p.weight) ** getattr(p, "power", 1))
    obs = feed(f)
    p.weight = T(3)
    obs += feed(f)
    p.power = 3
    obs += feed(f)
    del p.power
    return obs + feed(f)


@case(replays=True)
def property_installed_over_instance_attribute(compile):
    class Config(Box):
        pass

    cfg = Config(width=2.0, base=10.0)
    f = compile(lambda x: x / cfg.width)
    obs = feed(f)
    Config.width = property(lambda self: self.base * 2)
    obs += feed(f)
    cfg.base = 0.25
    return obs + feed(f)


@case(replays=True)
def getattr_fallback_then_real_attribute(compile):
    table = {"bias": 1.0}

    class Lazy:
        def __getattr__(self, name):
            if name in table:
                return table[name]
            raise AttributeError(name)

    cfg = Lazy()
    f = compile(lambda x: x + cfg.bias + (100 if hasattr(cfg, "extra") else 0))
    obs = feed(f)
    table["bias"] = 2.0
    obs += feed(f)
    cfg.bias = 3.0
    obs += feed(f)
    table["extra"] = None
    return obs + feed(f)


@case(replays=True)
def forward_hook_added_later_then_removed(compile):
    net = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))
    f = compile(net)
    obs = feed(f)
    handle = net[0].register_forward_hook(lambda module, args, out: out * -2)
    obs += feed(f)
    handle.remove()
    return obs + feed(f)


@case(replays=True)
def train_eval_toggled(compile):
    net = nn.Sequential(nn.BatchNorm1d(3), nn.Dropout(0.5))
    f = compile(net)
    obs = feed(f, shape=(6, 3))
    net.eval()
    obs += feed(f, shape=(6, 3))
    net[1].train()
    return obs + feed(f, shape=(6, 3)) + [net.state_dict()]


@case(replays=True)
def parameter_data_edited_then_swapped(compile):
    """Neither change touches the parameter's identity or version counter."""
    layer = nn.Linear(3, 2, bias=False)
    f = compile(lambda x: x @ (layer.weight * 2).t())
    with torch.no_grad():
        obs = feed(f)
        layer.weight.data.mul_(-3)
        obs += feed(f)
        layer.weight.data = T(2, 3)
        obs += feed(f)
        layer.weight.data = T(5, 3)
        return obs + feed(f)


@case(replays=True)
def module_cast_in_place(compile):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = nn.Linear(3, 3)

        def forward(self, x):
            return self.inner(x.to(self.inner.weight.dtype))

    net = Net()
    f = compile(net)
    obs = feed(f)
    net.to(torch.float64)
    return obs + feed(f)


@case(replays=True)
def deeply_nested_module_edited(compile):
    """No dict near the root changes, so a shortcut on the root misses these."""
    leaf = nn.Sequential(nn.Linear(3, 3), nn.LeakyReLU(0.1))
    f = compile(nn.Sequential(nn.Sequential(nn.Sequential(leaf))))
    obs = feed(f)
    leaf[1].negative_slope = 0.9
    obs += feed(f)
    leaf[0].weight = nn.Parameter(T(3, 3))  # frees the old one
    obs += feed(f)
    leaf[0].bias = None
    obs += feed(f)
    leaf.append(nn.Softplus())
    return obs + feed(f)


@case(replays=True)
def parameters_frozen_later(compile):
    net = nn.Linear(3, 2)
    f = compile(net)
    obs = feed(f)
    net.requires_grad_(False)
    obs += feed(f)
    net.bias.requires_grad_(True)
    obs += feed(f)
    f(T()).sum().backward()
    return obs + [net.weight.grad, net.bias.grad]


@case(replays=True)
def dict_reordered_with_equal_contents(compile):
    parts = {"a": T(3), "b": T(3)}
    f = compile(lambda x: torch.stack([x[0] * v for v in parts.values()]))
    obs = feed(f)
    parts["a"] = parts.pop("a")
    return obs + feed(f)


@case(replays=True)
def ordered_dict_move_to_end(compile):
    """move_to_end leaves the underlying dict untouched."""
    steps = collections.OrderedDict(first=torch.exp, second=torch.neg)

    def pipeline(x):
        for step in steps.values():
            x = step(x)
        return x

    f = compile(pipeline)
    obs = feed(f)
    steps.move_to_end("first")
    return obs + feed(f)


@case(replays=True)
def list_edited_in_place(compile):
    coefficients = [1.0, 2.0]

    def horner(x):
        total = torch.zeros_like(x)
        for c in coefficients:
            total = total * x + c
        return total

    f = compile(horner)
    obs = feed(f)
    coefficients[0] = -5.0
    obs += feed(f)
    coefficients.reverse()
    obs += feed(f)
    coefficients.append(0.5)
    return obs + feed(f)


@case(replays=True)
def set_member_swapped_at_same_size(compile):
    enabled = {"clip", "log"}
    f = compile(lambda x: x.clamp(0, 1) if "clip" in enabled else x * len(enabled))
    obs = feed(f)
    enabled.symmetric_difference_update({"clip", "other"})
    return obs + feed(f)


@case(replays=True)
def address_reused_after_free(compile):
    def make(k):
        return lambda x: x * k

    f = compile(lambda x, fn, cfg: fn(x) + cfg.shift)
    obs = []
    for k in range(2, 6):
        fn, cfg = make(k), Box(shift=k * 10)
        obs += feed(f, fn, cfg)
        del cfg, fn  # the next pair very likely lands on the same addresses
    return obs


@case(replays=True)
def equal_scalars_of_different_type(compile):
    f = compile(lambda x, k: (x * k, k, type(k).__name__))
    x = torch.tensor([True, False])
    return [repeat(f, x, k) for k in (1, 1.0, True, 1)]


@case(replays=True)
def signed_zero_and_nan_arguments(compile):
    f = compile(lambda x, k: (1 / (x.abs() * k), x + 1 if k != k else x - 1))
    return [feed(f, k) for k in (0.0, -0.0, float("nan"), 0.0)]


def environment_variable_changed(compile):
    f = compile(lambda x: x * int(os.environ.get("PARITY_SCALE", "1")))
    os.environ.pop("PARITY_SCALE", None)
    obs = feed(f)
    for value in ("3", "8"):
        os.environ["PARITY_SCALE"] = value
        obs += feed(f)
    return obs


def context_variable_changed(compile):
    heat = contextvars.ContextVar("heat", default=1.0)
    f = compile(lambda x: (x / heat.get()).softmax(-1))
    obs = feed(f)
    token = heat.set(0.1)
    obs += feed(f)
    obs += contextvars.Context().run(feed, f)
    heat.reset(token)
    return obs + feed(f)


@case(replays=True)
def default_dtype_changed(compile):
    f = compile(lambda n: (n / 3, n + torch.ones(3), torch.tensor(0.1)))
    obs = repeat(f, torch.arange(3))
    torch.set_default_dtype(torch.float64)
    return obs + repeat(f, torch.arange(3))


@case(replays=True)
def autocast_entered_outside(compile):
    w = T(3, 3)
    f = compile(lambda x: x @ w)
    obs = feed(f)
    for dtype in (torch.bfloat16, torch.float16):
        with torch.autocast("cpu", dtype=dtype):
            obs += feed(f)
    return obs + feed(f)


@case(replays=True)
def grad_mode_changed_outside(compile):
    w = T(3, grad=True)
    f = compile(lambda x: x * w + (1 if torch.is_grad_enabled() else -1))
    with torch.no_grad():
        obs = feed(f)
    obs += feed(f)
    with torch.inference_mode():
        obs += feed(f) + [f(T()).is_inference()]
    return obs + [f(T()).is_inference()]


@case(replays=True)
def function_mode_entered_later(compile):
    class SinIsCos(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return (torch.cos if func is torch.sin else func)(*args, **(kwargs or {}))

    f = compile(lambda x: torch.sin(x) * 2)
    obs = feed(f)
    with SinIsCos():
        obs += feed(f)
    return obs + feed(f)


@case(replays=True)
def dispatch_mode_entered_later(compile):
    ops = []

    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            ops.append(str(func))
            return func(*args, **(kwargs or {}))

    f = compile(lambda x: (x.exp() + 1).log())
    obs, x = feed(f), T()
    with Spy():
        results = [f(x) for _ in range(CALLS)]
    return obs + [results, snap(ops)] + feed(f)


@case(replays=True)
def subclass_passed_after_plain_tensor(compile):
    class Loud(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            out = super().__torch_function__(func, types, args, kwargs or {})
            return out + 100 if func is torch.tanh else out

    f = compile(lambda x: torch.tanh(x) * 2)
    return feed(f) + repeat(f, T().as_subclass(Loud)) + feed(f)
