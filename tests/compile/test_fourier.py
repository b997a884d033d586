"""Fourier transforms: that they run as kernels, and are as close to the truth as eager's."""

import pytest
import torch
from torch import fft

import slipstream
from plans import boxed_calls, steps
from support import assert_replays_like_eager, assert_same, warm

TOLERANCES = {torch.float32: 2e-5, torch.float64: 4e-14}


def complex_like(x):
    return torch.complex(x, x.flip(-1) + 1)


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("points", [2, 4, 6, 10, 18, 50, 128, 256, 360])
def test_each_length_is_as_exact_as_in_eager(points, dtype):
    def fn(x, z):
        return fft.fft(z), fft.ifft(z), fft.rfft(x), fft.irfft(z[:, : points // 2 + 1])

    x = torch.randn(11, points, dtype=dtype)
    z = complex_like(x)
    compiled = slipstream.compile(fn, fullgraph=True)
    warm(compiled, x, z)
    assert len(steps(compiled, "fourier")) == 4
    truths = fn(x.double(), z.cdouble())
    for got, truth in zip(compiled(x, z), truths, strict=True):
        assert (got - truth).norm() <= 4 * torch.finfo(dtype).eps * truth.norm()


LAYOUTS = {
    "dense": lambda x: x,
    "permuted": lambda x: x.permute(2, 0, 1),
    "stepped": lambda x: x[:, :, ::2],
    "expanded": lambda x: x[:1].expand(x.shape),
}
TRANSFORMS = {
    "first": lambda x, z: (fft.fft(z, dim=0), fft.rfft(x, dim=0, norm="ortho")),
    "middle": lambda x, z: (fft.ifft(z, dim=1, norm="forward"), fft.rfft(x, dim=-2)),
    "planes": lambda x, z: (fft.fft2(z, norm="forward"), fft.rfft2(x), fft.ifft2(z, dim=(2, 0))),
    "all": lambda x, z: (fft.fftn(z), fft.ifftn(z, norm="ortho"), fft.rfftn(x, s=x.shape[1:])),
    "real input": lambda x, z: (fft.fft(x), fft.fft2(x)),
    "no symmetry": lambda x, z: (fft.irfft2(z[..., :6]), fft.irfftn(z[:, :7], dim=(0, 1))),
}


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", TRANSFORMS)
def test_any_dimensions_and_strides(name, layout, dtype):
    def make_args():
        x = torch.randn(10, 12, 20, dtype=dtype) / 8
        return LAYOUTS[layout](x), LAYOUTS[layout](complex_like(x) / 8)

    tolerance = TOLERANCES[dtype]
    compiled = assert_replays_like_eager(
        TRANSFORMS[name], make_args, rtol=tolerance, atol=tolerance
    )
    assert boxed_calls(compiled) == []


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: fft.fft(x[:, :14]),
        lambda x: fft.fft(x[:2]),
        lambda x: fft.fft(x.repeat(8, 8)),
        lambda x: fft.rfft(x[:, :15]),
        lambda x: fft.rfft(x, 17),
        lambda x: fft.rfft(x[:, :15], 16),
        lambda x: fft.rfft2(x, (16, 17)),
        lambda x: fft.fft2(x, (8, 16)),
        lambda x: fft.irfft(x[:, :9], 17),
        lambda x: fft.irfft(x[:, :9], 20),
    ],
)
def test_other_sizes_are_left_to_aten(fn):
    compiled = assert_replays_like_eager(fn, lambda: (torch.randn(16, 16),))
    assert steps(compiled, "fourier") == []


@pytest.mark.parametrize("wild", [float("inf"), float("nan"), 3e38])
def test_what_is_not_finite_comes_out_as_in_eager(wild):
    x = torch.randn(16, 32)
    compiled = slipstream.compile(lambda x: fft.rfft(x) * 2, fullgraph=True)
    warm(compiled, x)
    assert steps(compiled, "fourier")
    x[3, 4:6] = wild
    assert_same(compiled(x), fft.rfft(x) * 2)
