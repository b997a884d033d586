"""Products with weights in 8 and 4 bits."""

import re

import pytest
import torch

from plans import boxed_calls, steps
from slipstream import _core
from support import assert_replays_like_eager

HAS_NATIVE_PRODUCTS = any(
    has and re.search("bf16|fp16|avx512_vnni|amx|i8mm", name)
    for name, has in torch.cpu.get_capabilities().items()
)
floats = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])


@pytest.fixture(params=[1, 9, 40])
def rows(request):
    if request.param > 16 and HAS_NATIVE_PRODUCTS:
        pytest.skip("PyTorch's own kernel is faster")
    return request.param


def codes(*sizes):
    return torch.randint(-128, 128, sizes, dtype=torch.int8)


def assert_reads_bytes(compiled):
    assert all(" of Int8" in step for step in steps(compiled, "matmul"))
    assert steps(compiled, "matmul") and boxed_calls(compiled) == []


@floats
def test_no_wide_copy_is_made_of_a_weight_that_is_cast(rows, dtype):
    def make_args():
        x = torch.randint(-1, 2, (rows, 500)).to(dtype)
        return x, codes(2, 600, 500), torch.rand(600).to(dtype)

    def fn(x, weights, scale):
        return torch.mm(x, weights[1].t().to(x.dtype)) * scale

    compiled = assert_replays_like_eager(fn, make_args, rtol=0, atol=0)
    assert_reads_bytes(compiled)
    assert int(re.search(r"(\d+) bytes of arena", _core.describe(compiled))[1]) < 600 * 500


@floats
def test_pytorch_s_product_with_a_weight_in_int8(rows, dtype):
    def make_args():
        scales = 0.5 ** torch.randint(5, (37,))
        return torch.randint(-1, 2, (rows, 96)).to(dtype), codes(37, 96), scales.to(dtype)

    fn = lambda *args: torch._weight_int8pack_mm(*args)
    assert_reads_bytes(assert_replays_like_eager(fn, make_args, rtol=0, atol=0))


@pytest.mark.parametrize("depth", [7, 1024, 2500])
@pytest.mark.parametrize("left", [torch.int8, torch.uint8])
def test_a_product_of_integers_is_exact(left, depth, rows):
    def make_args():
        x, weight = codes(rows, depth).to(left), codes(33, depth)
        x[0], weight[0], weight[1] = (255 if left == torch.uint8 else -127), -128, 127
        return x, weight

    def fn(x, weight):
        return torch._int_mm(x, weight.t()) + 1

    assert_reads_bytes(assert_replays_like_eager(fn, make_args, rtol=0, atol=0))


def test_pytorch_s_product_in_int4_lies_within_a_plan():
    weight = torch._convert_weight_to_int4pack_for_cpu(torch.randint(16, (64, 64)).int(), 1)
    scales = torch.rand(2, 64, 2)

    def fn(x):
        return torch._weight_int4pack_mm_for_cpu(x * 2, weight, 32, scales).relu()

    compiled = assert_replays_like_eager(fn, lambda: (torch.randn(3, 64),))
    assert boxed_calls(compiled) == ["_weight_int4pack_mm_for_cpu"]
