"""`options={"freezing": True}`: what is packed and folded, and that results stay eager's."""

import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

import slipstream
from plans import boxed_calls, steps
from slipstream import _core
from support import assert_same, replaying, warm

CLOSE = {"rtol": 1e-4, "atol": 1e-4}


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def frozen(target):
    return slipstream.compile(
        lambda *args: target(*args), fullgraph=True, options={"freezing": True}
    )


def check(target, *args):
    compiled = frozen(target)
    warm(compiled, *args)
    with replaying(compiled):
        assert_same(compiled(*args), target(*args), **CLOSE)
    return compiled


def folds(compiled):
    return "folded from weights" in _core.describe(compiled)


@pytest.mark.parametrize("rows", [5, 13, 200])
@pytest.mark.parametrize(("depth", "width"), [(5, 128), (200, 131), (1700, 200)])
@pytest.mark.parametrize("is_turned", [False, True])
def test_a_product_reads_a_packed_weight(is_turned, depth, width, rows):
    layer = nn.Linear(depth, width)
    weight = nn.Parameter(layer.weight.T.contiguous())
    fn = (lambda x: (x @ weight).relu()) if is_turned else (lambda x: layer(x).relu())
    compiled = check(fn, torch.randn(rows, depth))
    assert steps(compiled, "packed") or (is_turned and depth == 5)


CONVOLUTIONS = {
    "winograd": lambda: nn.Conv2d(80, 52, 3, padding=1),
    "winograd in groups": lambda: nn.Conv2d(128, 100, 3, groups=2),
    "winograd in depth": lambda: nn.Conv3d(40, 48, 3),
    "packed": lambda: nn.Conv2d(19, 70, 5, stride=2),
    "packed in groups": lambda: nn.Conv2d(24, 51, 5, groups=3, padding=2),
    "few outputs": lambda: nn.Conv2d(40, 3, 5),
    "transposed": lambda: nn.ConvTranspose2d(20, 36, 4, stride=2, groups=2),
}


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_a_convolution_reads_a_packed_weight(name):
    layer, packed = CONVOLUTIONS[name](), []
    x = torch.randn(2, layer.in_channels, *[5, 18, 17][-len(layer.kernel_size) :])
    last = torch.channels_last if x.dim() == 4 else torch.channels_last_3d
    for layout in (torch.contiguous_format, last):
        layer.to(memory_format=layout)
        packed += steps(check(layer, x.contiguous(memory_format=layout)), "packed")
    assert packed


def test_winograd_s_reserve_has_the_weight_as_it_lies():
    x = torch.randn(1, 80, 18, 18)
    x[0, 0, 5, 5] = float("inf")
    layer = nn.Conv2d(80, 52, 3)
    assert "winograd" in steps(check(layer, x), "convolution")[0]


def test_layers_that_share_a_plan_keep_their_own_weights():
    layer = lambda: nn.TransformerEncoderLayer(128, 4, 256, batch_first=True, activation=F.silu)
    model = nn.Sequential(*(layer() for _ in range(5))).eval()
    compiled = frozen(model)
    for length in (5, 6, 1, 30, 7):
        x = torch.randn(2, length, 128)
        assert_same(compiled(x), model(x), **CLOSE)
    assert slipstream.stats(compiled).replays >= 2 and steps(compiled, "packed")


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.down, self.up = (
            nn.Parameter(torch.randn(sizes) / 8) for sizes in [(128, 64), (2, 64), (128, 2)]
        )

    def forward(self, x, scale=0.5):
        return F.linear(x, self.weight + self.up @ self.down * scale)


def test_work_on_weights_alone_is_done_once():
    compiled = check(Adapted(), torch.randn(8, 64))
    assert folds(compiled) and len(steps(compiled, "matmul")) == 1 and steps(compiled, "packed")


def test_a_number_that_changes_is_not_folded():
    model, x = Adapted(), torch.randn(8, 64)
    compiled = frozen(model)
    for scale in (0.5, 0.5, 0.25, 2.0, 3.0, 0.5):
        assert_same(compiled(x, scale), model(x, scale), **CLOSE)
    assert slipstream.stats(compiled).replays >= 4


def test_folds_that_differ_in_a_constant_are_told_apart():
    w = nn.Parameter(torch.randn(6, 6))
    fn = lambda x: x * (w + 1) * (w + 1.5) + (w[1:] * 2).sum(0) + (w[:5] * 2).sum(0) + (w.T + 1)
    assert folds(check(fn, torch.randn(6, 6)))


def test_autocast_s_casts_are_kept():
    layer = nn.Linear(200, 100)
    fn = torch.autocast("cpu")(lambda x: layer(x))
    compiled, x = frozen(fn), torch.randn(3, 200)
    assert_same(warm(compiled, x), fn(x), rtol=1e-2, atol=1e-2)
    assert folds(compiled) and boxed_calls(compiled) == []


def test_a_result_of_weights_alone_is_the_caller_s_own():
    w = nn.Parameter(torch.ones(4))

    def fn(x):
        scratch = w * 3
        scratch += x
        return (w * 2)[1:], scratch.sum()

    compiled = frozen(fn)
    for _ in range(4):
        result = compiled(torch.ones(4))
        assert_same(result, fn(torch.ones(4)))
        result[0].zero_()


CHANGES = {
    "in place": lambda model: model.up.mul_(2),
    "load_state_dict": lambda model: model.load_state_dict(Adapted().state_dict()),
    "data": lambda model: setattr(model.weight, "data", torch.randn(128, 64)),
    "replaced": lambda model: setattr(model, "down", nn.Parameter(torch.randn(2, 64))),
    "swapped": lambda model: torch.utils.swap_tensors(model.weight, Adapted().weight),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_that_shows_is_seen(change):
    model, x = Adapted(), torch.randn(8, 64)
    compiled = check(model, x)
    CHANGES[change](model)
    with replaying(compiled):
        assert_same(compiled(x), model(x), **CLOSE)


def test_one_function_serves_several_models_and_keeps_none():
    compiled, x = frozen(lambda model, x: model(x)), torch.randn(8, 64)
    for _ in range(4):
        model = Adapted()
        assert_same(warm(compiled, model, x), model(x), **CLOSE)
    weight = StorageWeakRef(model.weight.untyped_storage())
    del model
    gc.collect()
    assert weight.expired()


def test_gradients_still_reach_the_weights():
    model, x = Adapted(), torch.randn(8, 64)
    compiled = frozen(model)
    with torch.enable_grad():
        got = torch.autograd.grad(warm(compiled, x).sum(), list(model.parameters()))
        assert_same(got, torch.autograd.grad(model(x).sum(), list(model.parameters())), **CLOSE)


def test_threads_share_one_callable():
    model, x = Adapted(), torch.randn(300, 64)
    compiled = frozen(model)
    compiled(x)
    with ThreadPoolExecutor(4) as pool:
        for result in pool.map(torch.no_grad()(lambda _: compiled(x)), range(40)):
            assert_same(result, model(x), **CLOSE)
    assert slipstream.stats(compiled).replays >= 30


def test_nothing_is_kept_without_it():
    model, x = Adapted(), torch.randn(8, 64)
    compiled = slipstream.compile(lambda x: model(x))
    warm(compiled, x)
    model.weight.data.zero_()
    assert_same(compiled(x), model(x), **CLOSE)
    assert not folds(compiled) and not steps(compiled, "packed")
