"""What plans fuse, fold and drop, and what they must leave as eager has it."""

import re
import threading

import pytest
import torch
import torch.nn.functional as F

import slipstream
from plans import boxed_calls, steps
from slipstream import _core
from support import assert_replays_like_eager, assert_same, replaying, warm


def randn(*shapes):
    return lambda: tuple(torch.randn(shape) for shape in shapes)


def test_a_chain_through_views_is_one_loop():
    def fn(x, y):
        low, high = x.chunk(2, -1)
        return (low.sin() * high + y).view(-1).relu().view(2, 3, 4) * 2

    compiled = assert_replays_like_eager(fn, randn((6, 8), (4,)))
    assert len(steps(compiled, "loop")) == len(steps(compiled, "allocate")) == 1
    assert boxed_calls(compiled) == []


def test_a_chain_too_long_for_one_loop_is_split():
    def fn(*xs):
        total = xs[0]
        for i in range(200):
            total = total * 0.5 + xs[i % len(xs)]
        return total

    compiled = assert_replays_like_eager(fn, randn(*[(33,)] * 30), rtol=0, atol=0)
    assert 1 < len(steps(compiled, "loop")) < 20


def test_large_intermediates_stay_in_a_band():
    def fn(x, weight):
        low, high = x.chunk(2, -1)
        y = torch.cat([-high, low], -1) + x
        return y * torch.rsqrt(y.pow(2).mean(-1, keepdim=True) + 1e-6) * weight

    compiled = assert_replays_like_eager(fn, randn((301, 250), (250,)))
    assert len(steps(compiled, "band")) == 1
    assert " 0 bytes of arena" in _core.describe(compiled)


def test_a_large_product_has_an_epilogue():
    def fn(x, weight, residual):
        return F.gelu(F.linear(x, weight)) + residual

    compiled = assert_replays_like_eager(fn, randn((2, 35, 8), (300, 8), (2, 35, 300)))
    assert steps(compiled, "matmul")[0].endswith("with epilogue")


def test_a_convolution_absorbs_its_padding_norm_residual_and_activation():
    def fn(x, weight, mean, var):
        y = F.batch_norm(F.conv2d(F.pad(x, (2, 0, 1, 1)), weight), mean, var.abs())
        y += F.conv2d(x, weight[:, :, :1, :1].contiguous())
        return F.relu6(y, inplace=True)

    compiled = assert_replays_like_eager(
        fn, randn((2, 3, 9, 9), (5, 3, 3, 3), 5, 5), atol=1e-4, rtol=0
    )
    assert steps(compiled, "convolution")[-1].endswith("scaled, with residual, bounded")
    assert len(steps(compiled, "loop")) == 2  # the norm's factors, and the sliced weight


def test_a_convolution_sees_writes_around_it():
    def fn(x, weight):
        y = x * 2
        padded = F.pad(y, (1, 1))
        y += 1
        first = F.conv1d(padded, weight)
        padded[..., 0] = 3
        second = F.conv1d(padded, weight)
        padded.neg_()
        third = F.conv1d(y, weight, padding=1)
        y += third
        return first.relu(), second.relu() + second, y, third.add_(third)

    assert_replays_like_eager(fn, randn((2, 3, 20), (3, 3, 3)))


def test_routines_leave_errors_to_aten():
    def fn(a, index):
        return torch.linalg.solve(a, a[index].T)

    compiled = slipstream.compile(fn, fullgraph=True)
    warm(compiled, torch.eye(2), torch.tensor([-2]))
    assert boxed_calls(compiled) == []
    for index in (2, -3):
        with pytest.raises(IndexError):
            compiled(torch.eye(2), torch.tensor([index]))
    with pytest.raises(torch.linalg.LinAlgError, match="singular"):
        compiled(torch.tensor([[1.0, 2], [2, 4]]), torch.tensor([0]))


def test_a_loss_leaves_its_range_check_to_aten():
    compiled = slipstream.compile(
        lambda x: F.binary_cross_entropy(x, x.round().abs()), fullgraph=True
    )
    warm(compiled, torch.rand(3))
    assert boxed_calls(compiled) == []
    for bad in (-0.1, 1.1, float("nan")):
        with pytest.raises(RuntimeError, match="between 0 and 1"):
            compiled(torch.tensor([0.5, bad, 0.5]))


def test_a_running_total_does_not_keep_its_terms():
    def fn(x, weights):
        total = x
        for weight in weights.unbind():
            total = total + x @ weight
        return total

    compiled = assert_replays_like_eager(fn, randn((4096, 8), (12, 8, 8)), atol=1e-4, rtol=0)
    arena = int(re.search(r"(\d+) bytes of arena", _core.describe(compiled))[1])
    assert arena <= 3 * 4096 * 8 * 4


def test_what_depends_on_no_input_is_folded():
    def fn(x):
        positions = torch.arange(len(x))
        if (positions.cumsum(0) >= 0).all():
            x = x.masked_fill(positions[:, None] < positions, 0)
        return x

    compiled = assert_replays_like_eager(fn, randn((5, 5)))
    assert boxed_calls(compiled) == steps(compiled, "check") == []


def test_repeated_work_is_done_once_but_outputs_stay_apart():
    def fn(x):
        return x.logcumsumexp(0) * x.logcumsumexp(0), x.exp(), x.exp()

    compiled = assert_replays_like_eager(fn, randn((5,)))
    assert boxed_calls(compiled) == ["logcumsumexp"]
    _, first, second = warm(compiled, torch.randn(5))
    assert first.data_ptr() != second.data_ptr()


def test_repeated_work_sees_a_write_in_between():
    def fn(x):
        y = x * 2
        before = y.exp()
        y[1:] += 1
        return before + y.exp()

    assert_replays_like_eager(fn, randn((5,)))


def test_unused_work_is_dropped_unless_it_can_raise():
    def fn(x, ids, divisors):
        (x @ x).tanh()
        F.embedding(ids, x)
        ids // divisors
        return x + 1

    x, ids = torch.randn(3, 3), torch.tensor([1, 2])
    compiled = slipstream.compile(fn, fullgraph=True)
    warm(compiled, x, ids, ids + 1)
    assert steps(compiled, "matmul") == []
    for bad_ids in (ids + 1, ids - 2):
        with pytest.raises(IndexError):
            compiled(x, bad_ids, ids + 1)
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        compiled(x, ids, ids - 1)


def test_kernels_and_boxed_calls_write_to_the_same_memory():
    def fn(x, weight):
        y = F.conv1d(x, weight).asinh().relu_()
        row = y[0]
        old = row * 2
        y[:, :, 1:] = x[:, :2, :4]
        row.asinh_()
        y[1].mul_(row)
        return y, row, old

    compiled = assert_replays_like_eager(fn, randn((2, 3, 7), (2, 3, 3)))
    assert not {"relu_", "copy_"} & set(boxed_calls(compiled))
    y, row, _ = warm(compiled, *randn((2, 3, 7), (2, 3, 3))())
    assert row._base is y


def test_a_tensor_that_changes_shape_in_place():
    def fn(x):
        y = x * 2
        flat = y.view(-1)
        y.t_()
        y.unsqueeze_(0)
        y += 1
        return y * 3, flat - 1

    assert_replays_like_eager(fn, randn((2, 3)))


def test_inputs_are_read_where_they_lie_now():
    line = torch.randn(40)
    compiled = slipstream.compile(lambda x: x[2:].exp(), fullgraph=True)
    warm(compiled, line[:10])
    for start in (1, 7, 30):
        line.data.add_(1)
        with replaying(compiled):
            assert_same(compiled(line[start : start + 10]), line[start + 2 : start + 10].exp())


def test_lazily_negated_inputs_are_left_to_aten():
    def make_args():
        return (torch.randn(5, dtype=torch.complex64).conj().imag,)

    assert boxed_calls(assert_replays_like_eager(lambda x: x + 1, make_args)) == ["add"]


def test_autograd_saves_what_kernels_made():
    weight = torch.randn(6, requires_grad=True)

    def fn(x):
        return ((x.sin() + 1) * weight * 0.1).sum()

    compiled = slipstream.compile(fn, fullgraph=True)
    warm(compiled, torch.randn(6))
    xs = torch.randn(3, 6)
    with replaying(compiled):
        losses = [compiled(x) for x in xs]
    for x, loss in zip(xs, losses, strict=True):
        assert_same(torch.autograd.grad(loss, weight), torch.autograd.grad(fn(x), weight))
    assert boxed_calls(compiled) == ["give_history"]


def test_a_write_to_a_saved_tensor_still_fails_backward():
    weight = torch.randn(6, requires_grad=True)

    def fn(x):
        y = x + 1
        loss = (y * weight).sum()
        y.mul_(2)
        return loss

    loss = warm(slipstream.compile(fn, fullgraph=True), torch.randn(6))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_outputs_in_inference_mode_are_inference_tensors():
    compiled = slipstream.compile(lambda x: x + 1, fullgraph=True)
    x = torch.randn(3)
    with torch.inference_mode():
        assert warm(compiled, x).is_inference()
    assert not warm(compiled, x).is_inference()
    assert boxed_calls(compiled) == []


def test_threads_run_one_plan_in_their_own_arenas():
    def fn(x):
        return ((x @ x.t()).softmax(-1) @ x).tanh()

    xs = torch.randn(4, 200, 64)
    compiled = slipstream.compile(fn, fullgraph=True)
    expected = [warm(compiled, x) for x in xs]
    agreed = []

    def work(x, want):
        agreed.append(all(torch.equal(compiled(x), want) for _ in range(30)))

    threads = [threading.Thread(target=work, args=pair) for pair in zip(xs, expected, strict=True)]
    with replaying(compiled):
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert agreed == [True] * 4
