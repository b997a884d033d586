"""Resampling, pools and products at the sizes and layouts that choose among their methods."""

import pytest
import torch
import torch.nn.functional as F

from plans import boxed_calls
from support import assert_replays_like_eager


def image(sizes, channels_last):
    x = torch.randn(sizes)
    return x.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else x


def boxed(fn, make_args):
    return boxed_calls(assert_replays_like_eager(fn, make_args, rtol=1e-4, atol=1e-4))


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("sizes", [(2, 3, 23, 45), (1, 20, 9, 70), (2, 1, 1, 33), (1, 70, 12, 1)])
def test_resampling_long_rows(sizes, channels_last):
    layout = torch.channels_last_3d if channels_last else torch.contiguous_format

    def fn(x):
        height, width = (size - 1 for size in x.shape[2:])
        volume = x.unflatten(2, (1, -1)).expand(-1, -1, 3, -1, -1).contiguous(memory_format=layout)
        targets = (50, 101), (7, 19), (3, 9)
        return (
            [F.pad(x, (min(width, 2), 0, 0, height), mode) for mode in ("reflect", "circular")],
            F.pad(x, (width, width, height, 0), "reflect"),
            F.pad(x, (1, 3, 2, 2), "replicate"),
            [F.interpolate(x, size, mode=m) for size in targets for m in ("nearest", "bilinear")],
            [F.interpolate(volume, (5, 11, 13), mode=m) for m in ("nearest", "trilinear")],
        )

    assert boxed(fn, lambda: (image(sizes, channels_last),)) == []


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("channels", [3, 80, 300])
def test_pools_with_wide_steps_and_whole_windows(channels, channels_last):
    def fn(x):
        return (
            [pool(x, window) for pool in (F.max_pool3d, F.avg_pool3d) for window in (2, (1, 3, 5))],
            [pool(x, 3, (1, 2, 4), 1) for pool in (F.max_pool3d, F.avg_pool3d)],
            [pool(x, (4, 6, 1)) for pool in (F.max_pool3d, F.avg_pool3d)],
            F.avg_pool3d(x, (4, 6, 50), divisor_override=7),
        )

    assert boxed(fn, lambda: (image((2, channels, 4, 6, 50), channels_last),)) == []


DECLINED = {
    "a wide depthwise window with a stride": (
        lambda x: F.conv2d(x, x[0, :, None, :9, :9], stride=2, groups=16),
        (1, 16, 20, 20),
        False,
    ),
    "a huge depthwise window": (
        lambda x: F.conv3d(x, x[0, :, None, :8, :8, :8] / 4, groups=4),
        (1, 4, 9, 9, 9),
        True,
    ),
    "a long pool in one dimension": (lambda x: F.max_pool1d(x, 3, 1), (2, 16, 1000), False),
    "a pool to very few pixels": (lambda x: F.max_pool2d(x, 7), (4, 25, 10, 15), False),
    "a volume that shrinks much": (
        lambda x: F.interpolate(x, scale_factor=0.25, mode="trilinear"),
        (1, 4, 12, 12, 12),
        False,
    ),
    "resampling across memory": (lambda x: F.interpolate(x, 300), (2, 16, 1000), True),
}


@pytest.mark.parametrize("name", DECLINED)
def test_what_aten_does_faster_is_left_to_it(name):
    fn, sizes, channels_last = DECLINED[name]
    assert boxed(fn, lambda: (image(sizes, channels_last),)) != []


def test_a_large_product_of_a_transposed_matrix_is_left_to_aten():
    def fn(a, b):
        return a.mT @ b

    assert boxed(fn, lambda: (torch.randn(256, 256) / 4, torch.randn(256, 256))) != []
    assert boxed(fn, lambda: (torch.randn(256, 99) / 4, torch.randn(256, 256))) == []
