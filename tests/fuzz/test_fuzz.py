"""A short run of the fuzzer, that it finds faults, and the grounds for its excuses."""

import dataclasses
import pathlib
import re
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from fuzz.checking import check, shrink
from fuzz.inputs import INF, NAN, Call, Input
from fuzz.programs import Program


def test_a_short_run_is_clean():
    command = [sys.executable, "-m", "fuzz", "--seed=1", "--count=200", "--threads=1,2", "--fence"]
    folder = pathlib.Path(__file__).parents[1]
    run = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    counts = {name: int(count) for count, name in re.findall(r"(\d+) ([a-z]+)", run.stdout)}
    assert counts["programs"] == 200
    assert counts["replays"] > counts["calls"] / 2


PROGRAM = Program(
    inputs=[Input("x0", "AB", "float32", "real", "dense")],
    lines=["v0 = x0.sin()", "v1 = v0.softmax(0)", "v2 = v1 * k"],
    results=["v2"],
    calls=[Call({"A": 3, "B": 4}, 2, 0.5, seed) for seed in range(3)],
    backward="",
    weights=[],
)

# What a wrong compiler might make of the argument and the result.
FAULTS = {
    "values": lambda x, out: out * 1.001,
    "non-finite": lambda x, out: out / 0,
    "dtype": lambda x, out: out.double(),
    "strides": lambda x, out: out.T.contiguous().T,
    "aliasing": lambda x, out: x.data.copy_(out),
    "versions": lambda x, out: out + 0 * x.add_(0),
    "random stream": lambda x, out: out + 0 * torch.rand(1),
    "exception": lambda x, out: out[9],
}


@pytest.mark.parametrize("category", FAULTS)
def test_a_fault_is_found_and_shrunk(category):
    def compile(function):
        return lambda x, n, k: [FAULTS[category](x, *function(x, n, k))]

    finding = check(PROGRAM, compile=compile)
    assert finding.category == category
    smaller, _ = shrink(PROGRAM, finding, 10, lambda program: check(program, compile=compile))
    assert len(smaller.lines) < len(PROGRAM.lines)


def test_rounding_is_no_finding_even_where_it_is_magnified():
    lines = ["v0 = x0.sum(0) + 0.0", "v1 = (v0 * 1e5).sin()"]
    program = dataclasses.replace(PROGRAM, lines=lines, results=["v1"])
    in_another_order = lambda function: lambda x, n, k: function(x.flip(0), n, k)
    assert check(program, compile=in_another_order) is None
    assert check(program, compile=lambda f: lambda x, n, k: [f(x, n, k)[0] / 0]) is not None


def test_eager_gives_infinity_or_nan_by_the_order_of_a_sum():
    terms = torch.tensor([3e38, 3e38, -INF])
    assert {str(terms.roll(by).sum().item()) for by in range(3)} == {"nan", "-inf"}
    terms[2] = -3e38
    assert {terms.roll(by).sum().isinf().item() for by in range(3)} == {True, False}


def test_eager_lays_a_tangent_out_by_where_its_primal_lies():
    primals = torch.zeros(6)[:3], torch.zeros(6)[3:]
    tangents = [torch.func.jvp(lambda x: x[1:], (x,), (torch.ones(3),))[1] for x in primals]
    assert tangents[0].equal(tangents[1])
    assert tangents[0].storage_offset() != tangents[1].storage_offset()


def test_eager_gives_zero_or_nan_for_a_norm_whose_variance_overflows():
    rows = [F.pad(torch.tensor([1e20]), (0, length - 1)) for length in (4, 64)]
    assert {str(F.layer_norm(row, row.shape)[0].item()) for row in rows} == {"nan", "0.0"}


def test_eager_gives_infinity_or_nan_for_gelu_by_the_strides():
    dense, strided = (F.gelu(torch.full((64,), INF)[::step])[0] for step in (1, 2))
    if dense == INF:
        pytest.skip("oneDNN's kernel for this processor agrees with ATen's")
    assert dense.isnan()
    assert strided == INF


def test_eager_gives_infinity_or_nan_for_a_running_mean_by_the_order():
    terms = torch.tensor([1, 2, INF])
    assert {str(torch.var_mean(terms.roll(by))[1].item()) for by in range(3)} == {"nan", "inf"}


def test_eager_gives_a_batch_norm_another_gradient_by_the_strides():
    x, seed = torch.randn(1, 4, 5, 1, requires_grad=True), torch.randn(1, 4, 5, 1)
    strided = torch.empty_strided(seed.shape, (4, 1, 4, 1)).copy_(seed)
    first, second = (
        torch.autograd.grad(F.instance_norm(x), x, each)[0] for each in (seed, strided)
    )
    if torch.allclose(first, second, atol=1e-4):
        pytest.skip("this PyTorch reads both rightly")
    assert (first - second).abs().max() > 0.1


def test_eager_gives_a_nan_other_bits_by_the_length():
    assert len({torch.full((n,), NAN).max().view(torch.int32).item() for n in (1, 64)}) == 2


def test_eager_gives_a_constant_column_a_spread_or_none_by_its_neighbours():
    columns = torch.full((70, 2), 1.3)
    assert columns.std(0)[0] == 0 != columns[:, 0].std()


def test_eager_takes_the_variance_of_a_group_in_another_way_for_channels_last():
    x = 100 + torch.randn(1, 4, 3, 3) / 10
    last = x.contiguous(memory_format=torch.channels_last)
    assert (F.group_norm(x, 2) - F.group_norm(last, 2)).abs().max() > 1e-3


def test_eager_sums_short_separate_rows_with_more_error():
    x = torch.full((50_000, 8), 0.1)[:, :3]
    assert (x.sum() - x.contiguous().sum()).abs() > 0.1


def by_each_back_end(query, key, value, **options):
    firsts = set()
    for back_end in (SDPBackend.MATH, SDPBackend.FLASH_ATTENTION):
        with sdpa_kernel(back_end):
            out = F.scaled_dot_product_attention(query, key, value, **options)
        firsts.add(str(out.flatten()[0].item()))
    return firsts


@pytest.mark.parametrize("spoilt", [1, 2], ids=["key", "value"])
def test_eager_may_or_may_not_see_what_a_causal_mask_hides(spoilt):
    operands = torch.ones(3, 1, 1, 600, 4)
    operands[spoilt, ..., -1, :] = NAN
    assert by_each_back_end(*operands, is_causal=True) == {"nan", "1.0"}


def test_eager_gives_zero_or_nan_for_scores_that_are_not_finite():
    operands = torch.ones(3, 1, 1, 2, 4)
    operands[0, ..., 0, :] = NAN
    assert by_each_back_end(*operands) == {"nan", "0.0"}


def test_eager_has_a_second_derivative_of_attention_only_on_one_back_end():
    def differentiate_twice(back_end):
        x = torch.ones(1, 1, 2, 4, requires_grad=True)
        with sdpa_kernel(back_end):
            out = F.scaled_dot_product_attention(x, x, x)
        torch.autograd.grad(out.sum(), x, create_graph=True)[0].sum().backward()

    differentiate_twice(SDPBackend.MATH)
    with pytest.raises(RuntimeError, match="is not implemented"):
        differentiate_twice(SDPBackend.FLASH_ATTENTION)


def test_a_score_overflows_in_eager_only_if_it_is_scaled_last():
    query, key, value = torch.ones(3, 1, 1, 2, 16)
    query[..., 0], key[..., 0, 0] = 3e38, 2
    assert by_each_back_end(query, key, value) == {"nan", "1.0"}
