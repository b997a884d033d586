"""PyTorch's settings and registrations, and what its bindings do that the dispatcher cannot see."""

import contextlib
import functools
import warnings

import numpy as np
import torch
import torch.autograd.forward_ad as forward_ad
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

import slipstream
from parity.kit import CALLS, T, attempt, case, layout, repeat, shares, snap

MANY = 24


def many(fn, *args):
    return [attempt(fn, *args) for _ in range(MANY)]


def few(fn, *args):
    return [attempt(fn, *args) for _ in range(CALLS)]


@contextlib.contextmanager
def replaced(name, kernel, key="CPU"):
    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings(action="ignore"):
            library.impl(name, kernel, key)
        yield


def around(context, observe):
    """Observations before, inside and after a block."""
    seen = [observe()]
    with context:
        seen.append(observe())
    return [*seen, observe()]


def warned(fn, *args, action="always"):
    with warnings.catch_warnings(record=True, action=action) as log:
        seen = few(fn, *args)
    return [seen, [(str(each.message), each.category.__name__, each.lineno) for each in log]]


# ---- Kernels and operators that come and go.


@case()
def aten_kernel_is_replaced_later(compile):
    f, x = compile(lambda x: x.sin() + 1), T()
    seen = many(f, x)
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("sin", lambda x: torch.zeros_like(x), "CPU")
        return seen + many(f, x)


@case(replays=True)
def aten_kernel_is_replaced_first_and_then_restored(compile):
    f, x = compile(lambda x: x.sin() + 1), T()
    with replaced("sin", torch.cos):  # it runs no Python code
        seen = few(f, x)
    return seen + few(f, x)


@case(replays=True)
def kernel_is_replaced_under_each_key(compile):
    f, x = compile(lambda x: x.sin() + 1), T()
    seen = few(f, x)
    keys = ["Meta", "CPU", "AutogradCPU", "ADInplaceOrView", "BackendSelect", "CUDA", "Autograd"]
    for scale, key in enumerate(keys):
        with replaced("sin", lambda x, scale=scale: x * scale, key):
            seen += few(f, x)
    return seen + few(f, x)


@case(replays=True)
def kernel_inside_a_composite_is_replaced(compile):
    f, x, w = compile(lambda x, w: F.linear(x, w).relu()), T(), T(4, 3)
    return around(replaced("mm", lambda a, b: torch.ones(2, 4)), lambda: few(f, x, w))


@case(replays=True)
def composite_itself_is_replaced(compile):
    f, x = compile(lambda x: x.square() + 1), T()
    return around(replaced("square", torch.neg, "CompositeImplicitAutograd"), lambda: few(f, x))


@case(replays=True)
def kernel_of_a_factory_is_replaced(compile):
    f, x = compile(lambda x: x + torch.ones(3)), T()
    return around(replaced("fill_.Scalar", lambda t, v: t.zero_()), lambda: few(f, x))


@case(replays=True)
def kernel_that_other_sizes_reach_is_replaced(compile):
    f = compile(lambda a, b: (a @ b) + 1)
    with replaced("bmm", lambda a, b: a.new_zeros(a.shape[0], a.shape[1], b.shape[2])):
        seen = [few(f, T(2, rows, 3), T(3, 4)) for rows in (3, 4, 5)]
        return seen + few(f, T(6, 2, 3).transpose(0, 1), T(3, 4))


@case(replays=True)
def kernel_that_only_a_replay_would_run_is_replaced(compile):
    f, x = compile(lambda x: x + torch.tensor([1.0, 2.0, 3.0])), T()
    zeros = replaced("clone", lambda x, memory_format=None: torch.zeros_like(x))
    return around(zeros, lambda: few(f, x))


@case(replays=True)
def kernel_of_a_backward_operator_is_replaced(compile):
    calls = []

    @compile
    def step(x):
        x.grad = None
        x.tanh().sum().backward()
        return x.grad * len(calls), x.grad

    def kernel(gradient, result):
        calls.append(None)
        return gradient * 7

    x = T(grad=True)
    return around(replaced("tanh_backward", kernel), lambda: few(step, x))


@case(replays=True)
def replacement_is_called_as_often_as_in_eager(compile):
    calls = []

    @compile
    def f(x):
        x.sin()
        return x.sin() + x.sin() + len(calls)

    x = T()
    return around(replaced("sin", lambda x: calls.append(None) or x * 2), lambda: few(f, x))


@case()
def kernel_is_replaced_inside_the_call(compile):
    blocks, wanted = contextlib.ExitStack(), []

    @slipstream.disable
    def prepare():
        if wanted:
            blocks.enter_context(replaced("sin", torch.cos))

    @compile
    def f(x):
        x = x.sin()
        prepare()
        return x.sin() + 1

    seen = few(f, T())
    wanted.append(True)
    with blocks:
        return [*seen, attempt(f, T())]


@case()
def explained_after_its_operator_is_gone(compile):
    with torch.library._scoped_library("parity", "FRAGMENT") as library:
        library.define("double(Tensor x) -> Tensor")
        library.impl("double", lambda x: x * 2, "CPU")
        plain = lambda x: torch.ops.parity.double(x) + 1
        f = compile(plain)
        seen = many(f, T())
    if f is not plain:
        assert "parity::double" in str(slipstream.explain(f))
        slipstream._core.describe(f)
    return seen


@case(replays=True)
def operator_is_defined_again_with_another_schema(compile):
    f, x = compile(lambda x: torch.ops.parity.scale(x) + 1), T()
    seen = []
    for schema in ["Tensor x", "Tensor x, float by=3.", "Tensor x, int by=5, bool unused=False"]:
        with torch.library._scoped_library("parity", "FRAGMENT") as library:
            library.define(f"scale({schema}) -> Tensor")
            library.impl("scale", lambda x, *by, size=len(schema): x * size, "CPU")
            seen += few(f, x)
        with torch.profiler.profile():
            seen += few(f, x)
    return seen


@case(replays=True)
def operator_in_atens_namespace_is_removed(compile):
    plain = lambda x: torch.ops.aten.parity_negate(x) + 1
    f, x = compile(plain), T()
    with torch.library._scoped_library("aten", "FRAGMENT") as library:
        library.define("parity_negate(Tensor x) -> Tensor")
        library.impl("parity_negate", torch.neg, "CPU")
        seen = few(f, x)
    if f is not plain:
        str(slipstream.explain(f))
    return seen + few(f, x)


@case()
def operator_lasts_only_as_long_as_the_call(compile):
    @slipstream.disable
    def define():
        library = torch.library.Library("parity", "FRAGMENT")
        library.define("brief(Tensor x) -> Tensor")
        library.impl("brief", torch.neg, "CPU")
        return library, torch.ops.parity.brief.default

    @compile
    def f(x):
        library, op = define()
        y = op(x + 1)
        slipstream.disable(library._destroy)()
        return y * 2

    return few(f, T())


# ---- Settings.


@case()
def attention_back_end_is_chosen_later(compile):
    f, q = compile(lambda q: F.scaled_dot_product_attention(q, q, q)), T(1, 4, 2, 8).transpose(1, 2)
    seen = many(f, q)
    with sdpa_kernel(SDPBackend.MATH):
        return seen + [layout(f(q)) for _ in range(MANY)]


@case(replays=True)
def attention_has_no_back_end_or_other_priorities(compile):
    f, q = compile(lambda q: F.scaled_dot_product_attention(q, q, q)), T(1, 4, 2, 8).transpose(1, 2)
    observe = lambda: few(lambda: (f(q), layout(f(q))))
    both = [SDPBackend.MATH, SDPBackend.FLASH_ATTENTION]
    with warnings.catch_warnings(action="ignore"):
        seen = around(sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION), observe)
    return seen + around(sdpa_kernel(both, set_priority=True), observe)


@case()
def attention_back_end_is_chosen_inside_the_call(compile):
    @compile
    def f(q, backend):
        with sdpa_kernel(backend):
            inside = F.scaled_dot_product_attention(q, q, q)
        return inside, F.scaled_dot_product_attention(q, q, q)

    q = T(1, 4, 2, 8).transpose(1, 2)
    backends = [SDPBackend.FLASH_ATTENTION] * CALLS + [SDPBackend.MATH] * CALLS
    return [[(snap(y), layout(y)) for y in f(q, backend)] for backend in backends]


@case(replays=True)
def onednn_is_switched_off_later(compile):
    f = compile(lambda x, w: F.conv3d(x, w))
    x, w = T(2, 4, 6, 6, 6).to(memory_format=torch.channels_last_3d), T(4, 4, 3, 3, 3)
    off = torch.backends.mkldnn.flags(enabled=False, allow_tf32=None)
    return around(off, lambda: [layout(f(x, w)) for _ in range(CALLS)])


@case(replays=True)
def determinism_is_asked_for_later(compile):
    fresh = compile(lambda x: (torch.empty_like(x) + x).isnan())
    put = compile(lambda x, index: (x * 2).put(index, x[0, :2]))
    x, index = T(), torch.tensor([0, 1])
    few(fresh, x)
    seen = few(put, x, index)
    torch.use_deterministic_algorithms(True)
    return seen + few(fresh, x) + few(put, x, index)


@case(replays=True)
def denormals_are_flushed_later(compile):
    f, x = compile(lambda x, tiny: (x * 1e-30 * 1e-10 != 0, tiny * 1e-10 != 0)), T()
    seen = few(f, x, 1e-300)
    torch.set_flush_denormal(True)
    return seen + few(f, x, 1e-300)


@case()
def device_block_ends_with_the_call(compile):
    def f(x):
        with torch.device("meta"):
            count = torch.zeros(3).numel()
        return x + count

    try:
        return many(compile(f), T()) + [torch.zeros(1).device]
    finally:
        while torch._C._len_torch_function_stack():
            torch._C._pop_torch_function_stack()


@case()
def modes_begin_and_end_inside_calls(compile):
    class Negating(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            return -result if func is torch.sin else result

    blocks = [
        lambda: torch.device("cpu"),
        Negating,
        torch.inference_mode,
        lambda: torch.autocast("cpu"),
        lambda: torch.autograd.graph.saved_tensors_hooks(torch.neg, torch.neg),
        torch._C.DisableTorchFunction,
        forward_ad.dual_level,
        lambda: torch.random.fork_rng(devices=[]),
    ]

    def within(x, block):
        with block():
            y = torch.sin(x @ x.T) + torch.rand(2)
        return y, torch.sin(x), torch._C._len_torch_function_stack()

    def begin(x, block):
        block.__enter__()
        return torch.sin(x @ x.T)

    seen = []
    for make in blocks:
        seen += few(compile(within), T(), make)
        f = compile(begin)
        for _ in range(CALLS):
            block = make()
            y = f(T(), block)
            depth = torch._C._len_torch_function_stack()
            block.__exit__(None, None, None)
            seen += [snap(y), depth]
    return seen


# ---- What a tensor's type does not say.


@case()
def view_takes_its_tangent_from_its_base(compile):
    f = compile(lambda v: v * 2)
    seen = many(f, torch.zeros(2, 3)[0])
    with forward_ad.dual_level():
        base = torch.zeros(2, 3)
        row = base[0]
        base += forward_ad.make_dual(T(), T())
        return seen + [snap(forward_ad.unpack_dual(f(row)).tangent)]


@case()
def view_made_without_grad_is_a_leaf(compile):
    f, base = compile(lambda v: v * (2 if v.is_leaf else 3)), T(grad=True)
    seen = many(f, base[0])
    with torch.no_grad():
        view = base[0]
    return seen + many(f, view)


@case(replays=True)
def history_is_asked_of_each_kind_of_tensor(compile):
    def kinds():
        base, late = T(grad=True), T()
        with torch.no_grad():
            view = base[0]
        row = late[0]
        late += base
        return [base[0] * 2, view, row, T(3, grad=True), T(3), base[0]]

    def set_flag(v):
        v.requires_grad = True
        return v.is_leaf

    def call_for_flag(v):
        (v.requires_grad_() * 2).sum().backward()
        return v.grad if v.is_leaf else None

    questions = [lambda v: (v.is_leaf, v.grad_fn is None), set_flag, call_for_flag]
    seen = []
    for question in questions:
        for order in (1, -1):
            f = compile(question)
            for kind in range(6)[::order]:
                seen += [attempt(f, kinds()[kind]) for _ in range(3)]
    return seen


@case()
def argument_stops_being_a_leaf_in_the_call(compile):
    weight = T(grad=True)

    @compile
    def f(x):
        before = x.grad, x.is_leaf
        x.mul_(weight)
        return before, x.is_leaf, x.grad_fn is None

    return [attempt(f, T()) for _ in range(CALLS)]


# ---- What the dispatcher does not see.


@case()
def tensors_are_swapped_in_the_call(compile):
    def f(x):
        a, b = x * 2, x + 1
        torch.utils.swap_tensors(a, b)
        return a - b

    return many(compile(f), T())


@case()
def tensors_are_swapped_by_a_real_call(compile):
    swap = slipstream.disable(torch.utils.swap_tensors)

    def made(x, y):
        a, b = x * 2, y + 1
        swap(a, b)
        return a - b

    def given(x, y):
        z = x - y
        swap(x, y)
        return z * x

    return few(compile(made), T(), T()) + few(compile(given), T(), T())


@case()
def module_is_converted_in_the_call(compile):
    def f(model, x):
        y = model.float()(x)
        return model.double()(y.double())

    seen = []
    for swaps in (False, True):
        torch.__future__.set_swap_module_params_on_conversion(swaps)
        with torch.no_grad():
            seen += few(compile(f), torch.nn.Linear(3, 3), T())
    return seen


@case()
def view_of_a_lazy_clone_follows_its_copy(compile):
    def f(x):
        y = x._lazy_clone()
        row = y[0]
        y.cumprod_(1)
        return row * 2

    return many(compile(f), T())


@case(replays=True)
def lazy_clone_and_its_source_part_at_a_write(compile):
    def source_is_written(x):
        a = x * 2
        b = torch.ops.aten._lazy_clone(a)
        a.add_(1)
        return a * 1, b * 1

    def clone_is_given(x, y):
        row = y[0]
        y.mul_(2).cumsum_(1)
        return row * 2, x + 1

    f, x = compile(clone_is_given), T()
    return few(compile(source_is_written), T()) + [attempt(f, x, x._lazy_clone()) for _ in range(9)]


def _set_data(a, x):
    a.data = x + 5


def _set_class(a, x):
    a.__class__ = torch.nn.Parameter


def _through_numpy(a, x):
    a.numpy()[0] = 7


UNSEEN = [
    _set_data,
    _set_class,
    _through_numpy,
    lambda a, x: a.data.mul_(3),
    lambda a, x: a.set_(x + 5),
    lambda a, x: a.resize_(3, 2),
    lambda a, x: a.share_memory_().add_(1),
    lambda a, x: a.apply_(lambda v: v + 1),
    lambda a, x: a.map_(x, max),
    lambda a, x: torch._C._set_neg(a, True),
    lambda a, x: a.untyped_storage().fill_(0),
    lambda a, x: a.untyped_storage().resize_(64),
    lambda a, x: torch.from_dlpack(a).add_(1),
    lambda a, x: torch.from_numpy(np.asarray(a)).add_(1),
    lambda a, x: torch.frombuffer(a.numpy(), dtype=torch.float32).add_(1),
    lambda a, x: torch.asarray(a).add_(1),
    lambda a, x: torch.add(x[0], 1, out=a.resize_(0)),
    lambda a, x: torch.ops.aten.set_data(a, x + 5),
    lambda a, x: torch.ops.aten.set_(a, x + 5),
    lambda a, x: torch.ops.aten.resize_(a, [1, 3]),
    lambda a, x: torch.ops.aten.requires_grad_(a),
    lambda a, x: torch.ops.aten.is_set_to(a, a.view(2, 3)),
    lambda a, x: torch.ops.aten.storage_offset(a[1]),
    lambda a, x: torch._assert_async(x[0, 0] > 0),
]


def _changed_unseen(compile, make):
    def f(x, change):
        a = make(x)
        row, before = a[1], a + 1
        result = change(a, x)
        return a, a * 2, row * 2, before, a.shape, a.requires_grad, result, shares(a, row)

    seen = []
    for change in UNSEEN:
        compiled = compile(f)
        seen.append([attempt(compiled, T(), change) for _ in range(CALLS + 2)])
    return seen


@case(replays=True)
def new_tensor_is_changed_unseen(compile):
    return _changed_unseen(compile, lambda x: x * 2)


@case(replays=True)
def argument_is_changed_unseen(compile):
    return _changed_unseen(compile, lambda x: x)


@case(replays=True)
def tensors_move_between_devices(compile):
    def f(x, buffer):
        y = (x * 2).to("meta")
        buffer.copy_(x + 1)
        z = torch.ones(3, device="meta") + y + torch.rand(3, device="meta")
        return z, (x + 1).to(y), x.to("meta", torch.float64), torch.zeros_like(x, device="meta"), x

    compiled, buffer = compile(f), torch.empty(2, 3, device="meta")
    return [[(y.device, y.dtype, layout(y)) for y in compiled(T(), buffer)] for _ in range(CALLS)]


# ---- Caches and warnings.


@case(replays=True)
def hit_keeps_its_entry_in_a_bounded_cache(compile):
    computed = []

    @functools.lru_cache(maxsize=2)
    def scale(name):
        computed.append(name)
        return float(len(computed))

    f, x = compile(lambda x: x * scale("hot") + scale("hot")), T()
    seen = few(f, x)
    for name in "abcdefg":
        scale(name)
        seen += [snap(f(x)), tuple(scale.cache_info())]
    return [*seen, computed]


@case(replays=True)
def entry_that_left_the_cache_is_computed_again(compile):
    seen = []
    for size in (2, None):
        counter = iter(range(100))
        scale = functools.lru_cache(size)(lambda *key, counter=counter: next(counter))
        f, x = compile(lambda x, scale=scale: x * scale(1, 2) + scale(3) * scale(1, 2)), T()
        for disturb in (scale.cache_clear, lambda scale=scale: scale("other"), scale.cache_clear):
            seen += repeat(f, x)
            disturb()
            seen += [*repeat(f, x), tuple(scale.cache_info())]
    return seen


@case(replays=True)
def warning_of_a_binding_is_repeated(compile):
    functions = [
        lambda x: x[[[0, 1], [1, 2]]] * 2,
        lambda x: x + torch.range(0, 2),
        lambda x: torch.tensor(data=x) * 2,
        lambda x: x.new_tensor(x) * 2,
    ]
    actions = ["ignore", "always", "error", "default", "always"]
    return [[warned(f, T(), action=each) for each in actions] for f in map(compile, functions)]


@case(replays=True)
def warning_that_a_binding_gives_once(compile):
    f, x = compile(lambda x: torch.add(x, 2, x) * 2), T()
    seen = [warned(f, x), warned(f, x, action="error")]
    torch.set_warn_always(True)
    return [*seen, warned(f, x), warned(f, x, action="error")]


@case(replays=True)
def warning_of_an_operator_is_repeated(compile):
    def unused(x):
        x[0, :1].var()
        return x + 1

    functions = [
        unused,
        lambda x: x[0, :1].var() + x[1, :1].var(),
        lambda x: x[torch.ones(2, dtype=torch.uint8)] * 2,
        lambda x: torch.add(x, 1, out=torch.empty(1)) * 2,
        lambda x: x[0].T * 2,
        lambda x: F.conv1d(x, torch.ones(1, 2, 2), padding="same"),
    ]
    seen = []
    compiled = list(map(compile, functions))
    for always in (False, True):
        torch.set_warn_always(always)
        seen += [[warned(f, T(), action=each) for each in ("always", "error")] for f in compiled]
    return seen
