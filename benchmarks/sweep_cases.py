"""The rows of sweep.py. Each family has shapes from well-known models, and draws more at random."""

import math
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Sizes = tuple[int, ...]
LAYOUTS = ("planar", "last")
LARGEST_WORK = 6e8  # multiply-adds in a random row
LARGEST_TENSOR = 3e6


@dataclass(frozen=True)
class Case:
    label: str
    make: Callable[[], tuple[Callable[..., Any], tuple[Any, ...]]]  # an operator and its operands
    is_small_enough: bool = True


def tensor(sizes: Sizes, layout: str = "planar") -> Tensor:
    """In memory, "last" has its channels last, and "turned" its last two dimensions swapped."""
    x = torch.randn(sizes)
    if layout == "last":
        return x.movedim(1, -1).contiguous().movedim(-1, 1)
    return x.mT.contiguous().mT if layout == "turned" else x


def label(name: str, *parts: object, **options: object) -> str:
    words = ["x".join(map(str, part)) if isinstance(part, tuple) else str(part) for part in parts]
    return " ".join([name, *words, *(f"{key}={value}" for key, value in options.items())])


def spread(rng: random.Random, least: int, most: int) -> int:
    """Evenly on a logarithmic scale."""
    return round(least * (most / least) ** rng.random())


def channels(rng: random.Random, most: int = 512) -> int:
    count = spread(rng, 2, most)
    return count if rng.random() < 0.25 else -(-count // 16) * 16


def images(rng: random.Random, axes: int, count: int) -> Sizes:
    side = spread(rng, *{1: (16, 8000), 2: (7, 160), 3: (7, 40)}[axes])
    return rng.choice([1, 1, 2, 8]), count, *(side + rng.randrange(4) for _ in range(axes))


# ---- Convolutions ----


def conv(
    x: Sizes, outputs: int, window: int | Sizes, layout: str, up: bool = False, **options: int
) -> Case:
    axes, groups, stride = len(x) - 2, options.get("groups", 1), options.get("stride", 1)
    taps = (window,) * axes if isinstance(window, int) else window
    name = f"conv{'_transpose' * up}{axes}d"
    padding = tuple((size - 1) // 2 * options.get("dilation", 1) for size in taps)
    weight = (x[1], outputs // groups, *taps) if up else (outputs, x[1] // groups, *taps)
    pixels = x[0] * math.prod(x[2:])
    results = pixels * outputs * stride ** (axes if up else -axes)
    work = pixels * math.prod(weight) / (1 if up else stride**axes)

    def make() -> Any:
        filters = tensor(weight, layout if layout == "last" and axes > 1 else "planar")
        operands = tensor(x, layout), filters, torch.randn(outputs)
        return partial(getattr(F, name), padding=padding, **options), operands

    largest = max(results, math.prod(x), math.prod(weight))
    fits = work <= LARGEST_WORK and largest <= LARGEST_TENSOR
    return Case(label(name, x, "to", outputs, "by", taps, layout, **options), make, fits)


def draw_conv(rng: random.Random, axes: int, up: bool = False) -> Case:
    groups = rng.choice([1] * 6 + [2, 4, 32])
    inputs, outputs = (groups * channels(rng, 512 // groups) for _ in range(2))
    options = {"groups": groups} if groups > 1 else {}
    window = rng.choice([2, 3, 4] if up else [1, 3, 3, 3, 5, 7])
    if rng.random() < (0.8 if up else 0.25):
        options["stride"] = 2
    elif rng.random() < 0.2:
        options["dilation"] = rng.choice([2, 4])
    return conv(images(rng, axes, inputs), outputs, window, rng.choice(LAYOUTS), up, **options)


def conv1d() -> Iterator[Case]:
    for layout in LAYOUTS:
        yield conv((1, 80, 3000), 384, 3, layout)
        yield conv((1, 384, 1500), 384, 3, layout, stride=2)
        yield conv((1, 1, 16000), 512, 10, layout, stride=5)
        yield conv((4, 64, 1001), 64, 7, layout, dilation=3)
        yield conv((1, 768, 99), 768, 31, layout, groups=16)
        yield conv((32, 128, 50), 100, 5, layout)
        yield conv((1, 32, 8000), 1, 7, layout)


def conv2d() -> Iterator[Case]:
    for layout in LAYOUTS:
        yield conv((1, 3, 224, 224), 64, 7, layout, stride=2)
        yield conv((1, 3, 224, 224), 384, 16, layout, stride=16)
        yield conv((1, 3, 223, 225), 32, 3, layout, stride=2)
        yield conv((1, 64, 56, 56), 64, 3, layout)
        yield conv((1, 64, 56, 56), 256, 1, layout)
        yield conv((1, 256, 56, 56), 64, 1, layout)
        yield conv((1, 128, 55, 57), 128, 3, layout, stride=2)
        yield conv((1, 512, 28, 28), 1024, 1, layout, stride=2)
        yield conv((4, 256, 14, 14), 256, 3, layout)
        yield conv((1, 512, 7, 7), 512, 3, layout)
        yield conv((1, 2048, 7, 7), 512, 1, layout)
        yield conv((1, 256, 28, 28), 256, 3, layout, groups=32)
        yield conv((1, 128, 33, 33), 128, 3, layout, dilation=6)
        yield conv((1, 128, 17, 17), 192, (1, 7), layout)
        yield conv((8, 16, 32, 32), 16, 3, layout)
        yield conv((16, 6, 14, 14), 16, 5, layout)
        yield conv((1, 64, 128, 128), 3, 3, layout)
        yield conv((1, 16, 112, 112), 96, 1, layout)
    yield conv((2, 32, 40, 60), 48, 3, "turned")


def conv3d() -> Iterator[Case]:
    for layout in LAYOUTS:
        yield conv((1, 32, 16, 24, 24), 32, 3, layout)
        yield conv((1, 32, 16, 16, 16), 64, 3, layout)
        yield conv((2, 64, 8, 14, 14), 64, 3, layout)
        yield conv((1, 64, 15, 27, 27), 128, 3, layout, stride=2)
        yield conv((1, 3, 8, 56, 56), 64, (3, 7, 7), layout, stride=2)
        yield conv((1, 1, 32, 32, 32), 16, 3, layout)
        yield conv((1, 16, 24, 24, 24), 16, 3, layout)
        yield conv((1, 128, 8, 14, 14), 64, (3, 1, 1), layout)
        yield conv((1, 256, 4, 7, 7), 256, 3, layout)


def depthwise() -> Iterator[Case]:
    for layout in LAYOUTS:
        for x, window, options in [
            ((1, 32, 112, 112), 3, {}),
            ((1, 96, 112, 112), 3, {"stride": 2}),
            ((1, 144, 56, 56), 3, {}),
            ((8, 384, 14, 14), 3, {}),
            ((1, 960, 7, 7), 3, {}),
            ((1, 240, 27, 29), 5, {}),
            ((1, 96, 56, 56), 7, {}),
            ((1, 768, 7, 7), 7, {}),
            ((1, 256, 33, 33), 3, {"dilation": 4}),
            ((2, 256, 500), 31, {}),
            ((1, 1536, 64), 4, {}),
            ((1, 48, 8, 28, 28), 3, {}),
        ]:
            yield conv(x, x[1], window, layout, groups=x[1], **options)
        yield conv((1, 32, 56, 56), 64, 3, layout, groups=32)


def draw_depthwise(rng: random.Random) -> Case:
    x = images(rng, rng.choice([1, 2, 2, 2, 3]), channels(rng, 1024))
    options = rng.choice([{}, {}, {"stride": 2}, {"dilation": 2}])
    window, outputs = rng.choice([3, 3, 5, 7, 9]), x[1] * rng.choice([1] * 7 + [2])
    return conv(x, outputs, window, rng.choice(LAYOUTS), groups=x[1], **options)


def transposed() -> Iterator[Case]:
    for layout in LAYOUTS:
        yield conv((1, 128, 32, 32), 64, 2, layout, True, stride=2)
        yield conv((8, 256, 8, 8), 128, 4, layout, True, stride=2)
        yield conv((1, 512, 4, 4), 256, 4, layout, True, stride=2)
        yield conv((4, 64, 32, 32), 3, 4, layout, True, stride=2)
        yield conv((1, 64, 31, 33), 64, 3, layout, True)
        yield conv((1, 64, 28, 28), 64, 4, layout, True, stride=2, groups=64)
        yield conv((1, 256, 100), 128, 16, layout, True, stride=8)
        yield conv((1, 64, 8, 12, 12), 32, 2, layout, True, stride=2)


# ---- Products ----


def product(batch: Sizes, m: int, k: int, n: int, left: str, right: str) -> Case:
    def make() -> Any:
        return torch.matmul, (tensor((*batch, m, k), left), tensor((*batch, k, n), right))

    count = math.prod(batch)
    fits = count * m * k * n <= LARGEST_WORK and count * max(m * k, k * n, m * n) <= LARGEST_TENSOR
    return Case(label("matmul", (*batch, m, k), left, "by", (k, n), right), make, fits)


def linear(m: int, k: int, n: int) -> Case:
    def make() -> Any:
        return F.linear, (tensor((m, k)), tensor((n, k)), tensor((n,)))

    return Case(label("linear", (m, k), "to", n), make)


def products() -> Iterator[Case]:
    for m in (1, 3, 7, 12, 20, 37, 100, 515):
        yield linear(m, 384, 1536)
        yield linear(m, 1536, 384)
        yield product((), m, 768, 768, "planar", "planar")
    for m, k, n in [(100, 64, 64), (4096, 32, 32), (2000, 3, 64), (2000, 256, 2), (16, 4096, 10)]:
        yield linear(m, k, n)
    for left in ("planar", "turned"):
        for right in ("planar", "turned"):
            yield product((), 700, 900, 800, left, right)
            yield product((), 64, 5000, 48, left, right)
            yield product((), 1000, 1000, 1, left, right)
            yield product((12,), 128, 64, 128, left, right)
            yield product((4, 4), 17, 8, 17, left, right)
            yield product((2000,), 3, 3, 3, left, right)


def draw_product(rng: random.Random) -> Case:
    batch = rng.choice([(), (), (spread(rng, 2, 500),)])
    sizes = (spread(rng, 1, 200 if batch else 3000) for _ in range(3))
    return product(batch, *sizes, *rng.choices(["planar", "turned"], k=2))


def attend(batch: int, heads: int, queries: int, keys: int, width: int, mask: str) -> Case:
    def make() -> Any:
        rows = queries, keys, keys
        q, k, v = (tensor((batch, count, heads, width)).transpose(1, 2) for count in rows)
        masks = {
            "padding": torch.rand(batch, 1, 1, keys) < 0.9,
            "bias": tensor((1, heads, queries, keys)) if mask == "bias" else None,
        }
        operator = partial(F.scaled_dot_product_attention, is_causal=mask == "causal")
        return operator, (q, k, v, masks.get(mask))

    fits = 2 * batch * heads * queries * keys * max(width, 64) <= LARGEST_WORK
    return Case(label("attention", (batch, heads, queries, width), "on", keys, mask), make, fits)


def attention() -> Iterator[Case]:
    yield attend(1, 6, 1500, 1500, 64, "unmasked")
    yield attend(4, 12, 67, 67, 32, "padding")
    yield attend(1, 12, 197, 197, 64, "unmasked")
    yield attend(1, 8, 512, 512, 64, "causal")
    yield attend(1, 8, 200, 200, 128, "causal")
    yield attend(16, 3, 49, 49, 32, "bias")
    yield attend(1, 8, 1024, 77, 40, "unmasked")
    yield attend(1, 12, 1, 1000, 64, "unmasked")
    yield attend(3, 8, 5, 300, 64, "padding")
    yield attend(4, 4, 13, 13, 8, "unmasked")


def draw_attention(rng: random.Random) -> Case:
    keys, width = spread(rng, 4, 1500), rng.choice([8, 16, 24, 32, 64, 80, 128, 256])
    queries = rng.choice([keys, keys, spread(rng, 1, 300)])
    mask = rng.choice(["unmasked", "causal", "padding", "bias"])
    return attend(spread(rng, 1, 8), spread(rng, 1, 16), queries, keys, width, mask)


# ---- Operators on one image ----


def on_image(name: str, x: Sizes, layout: str, *arguments: Any, **options: Any) -> Case:
    def make() -> Any:
        operator = getattr(F, name)
        return lambda image: operator(image, *arguments, **options), (tensor(x, layout),)

    growth = max(options.get("scale_factor", 1), 1) ** (len(x) - 2)
    fits = math.prod(x) * growth <= LARGEST_TENSOR
    return Case(label(name, x, layout, *arguments, **options), make, fits)


def pools() -> Iterator[Case]:
    for layout in LAYOUTS:
        yield on_image("max_pool2d", (1, 64, 112, 112), layout, 3, 2, 1)
        yield on_image("max_pool2d", (8, 32, 28, 28), layout, 2)
        yield on_image("max_pool2d", (1, 256, 20, 20), layout, 13, 1, 6)
        yield on_image("max_pool2d", (2, 32, 56, 56), layout, 2, return_indices=True)
        yield on_image("avg_pool2d", (1, 128, 56, 56), layout, 2)
        yield on_image("avg_pool2d", (1, 192, 35, 35), layout, 3, 1, 1, count_include_pad=False)
        yield on_image("avg_pool2d", (4, 512, 7, 7), layout, 7)
        yield on_image("max_pool1d", (8, 64, 1000), layout, 4)
        yield on_image("max_pool1d", (32, 100, 50), layout, 50)
        yield on_image("max_pool3d", (1, 32, 16, 32, 32), layout, 2)
        yield on_image("avg_pool3d", (1, 64, 8, 14, 14), layout, 3, 2, 1)
        yield on_image("adaptive_avg_pool2d", (2, 2048, 7, 7), layout, 1)
        yield on_image("adaptive_avg_pool2d", (1, 256, 60, 60), layout, 6)
        yield on_image("adaptive_max_pool2d", (2, 64, 28, 28), layout, 1)


def draw_pool(rng: random.Random) -> Case:
    axes, window = rng.choice([1, 2, 2, 3]), rng.choice([2, 3, 3, 5, 7])
    name, stride = f"{rng.choice(['max', 'avg'])}_pool{axes}d", rng.choice([1, 2, window])
    x, padding = images(rng, axes, channels(rng)), rng.choice([0, window // 2])
    return on_image(name, x, rng.choice(LAYOUTS), window, stride, padding)


def resampling() -> Iterator[Case]:
    for layout in LAYOUTS:
        for mode in ("nearest", "bilinear"):
            yield on_image("interpolate", (1, 128, 40, 40), layout, scale_factor=2, mode=mode)
            yield on_image("interpolate", (1, 3, 480, 640), layout, size=(224, 224), mode=mode)
            yield on_image("interpolate", (1, 21, 33, 33), layout, size=(257, 257), mode=mode)
        yield on_image("interpolate", (2, 80, 500), layout, scale_factor=4, mode="linear")
        yield on_image("interpolate", (1, 16, 12, 16, 16), layout, scale_factor=2, mode="trilinear")
        yield on_image("pad", (1, 64, 64, 64), layout, (1, 1, 1, 1), "reflect")
        yield on_image("pad", (1, 3, 256, 256), layout, (3, 3, 3, 3), "replicate")


def draw_resampling(rng: random.Random) -> Case:
    axes, factor = rng.choice([1, 2, 2, 2, 3]), rng.choice([0.25, 0.5, 1.5, 2, 2, 4])
    mode = rng.choice(["nearest", ("linear", "bilinear", "trilinear")[axes - 1]])
    x = images(rng, axes, channels(rng, 256))
    return on_image("interpolate", x, rng.choice(LAYOUTS), scale_factor=factor, mode=mode)


# ---- Layers ----


def layer(kind: str, arguments: tuple[int, ...], x: Sizes, layout: str, **options: Any) -> Case:
    def make() -> Any:
        return getattr(nn, kind)(*arguments, **options).eval(), (tensor(x, layout),)

    name = f"{kind}({', '.join(map(str, arguments))})"
    return Case(label(name, x, layout, **options), make, math.prod(x) <= LARGEST_TENSOR)


def recurrent() -> Iterator[Case]:
    for kind in ("LSTM", "GRU"):
        yield layer(kind, (64, 128), (100, 1, 64), "planar")
        yield layer(kind, (256, 256, 2), (30, 16, 256), "planar")
        yield layer(kind, (128, 512), (20, 4, 128), "planar")
        yield layer(kind, (40, 64), (64, 50, 40), "planar", batch_first=True, bidirectional=True)
        yield layer(f"{kind}Cell", (256, 256), (8, 256), "planar")


def draw_recurrent(rng: random.Random) -> Case:
    inputs, hidden = channels(rng), channels(rng)
    x = spread(rng, 4, 60), spread(rng, 1, 48), inputs
    return layer(rng.choice(["LSTM", "GRU"]), (inputs, hidden), x, "planar")


def norms() -> Iterator[Case]:
    for x in [(197, 768), (4096, 32), (8, 4096)]:
        yield layer("LayerNorm", x[-1:], x, "planar")
        yield layer("RMSNorm", x[-1:], x, "planar")
    yield layer("LayerNorm", (96,), (2, 3136, 96), "turned")
    for layout in LAYOUTS:
        for x in [(1, 64, 56, 56), (8, 512, 7, 7)]:
            yield layer("BatchNorm2d", x[1:2], x, layout)
            yield layer("GroupNorm", (32, x[1]), x, layout)
            yield layer("InstanceNorm2d", x[1:2], x, layout)


def draw_norm(rng: random.Random) -> Case:
    count = 8 * spread(rng, 1, 128)
    if rng.random() < 0.3:
        return layer("LayerNorm", (count,), (spread(rng, 1, 4000), count), "planar")
    kind, arguments = rng.choice([("BatchNorm2d", (count,)), ("GroupNorm", (8, count))])
    return layer(kind, arguments, images(rng, 2, count), rng.choice(LAYOUTS))


def bag(rows: int, width: int, count: int, each: int, mode: str) -> Case:
    def make() -> Any:
        indices, offsets = torch.randint(rows, (count * each,)), torch.arange(count) * each
        return partial(F.embedding_bag, mode=mode), (indices, tensor((rows, width)), offsets)

    return Case(label("embedding_bag", (rows, width), count, "bags of", each, mode), make)


def bags() -> Iterator[Case]:
    for mode in ("sum", "mean", "max"):
        yield bag(50_000, 64, 256, 20, mode)
        yield bag(1000, 16, 2048, 2, mode)


def draw_bag(rng: random.Random) -> Case:
    sizes = spread(rng, 100, 20_000), channels(rng, 256), spread(rng, 1, 1000), spread(rng, 1, 50)
    return bag(*sizes, rng.choice(["sum", "mean", "max"]))


FAMILIES = {
    "conv1d": (conv1d, partial(draw_conv, axes=1)),
    "conv2d": (conv2d, partial(draw_conv, axes=2)),
    "conv3d": (conv3d, partial(draw_conv, axes=3)),
    "depthwise": (depthwise, draw_depthwise),
    "transposed": (transposed, lambda rng: draw_conv(rng, rng.choice([1, 2, 2, 3]), up=True)),
    "products": (products, draw_product),
    "attention": (attention, draw_attention),
    "pools": (pools, draw_pool),
    "resampling": (resampling, draw_resampling),
    "recurrent": (recurrent, draw_recurrent),
    "norms": (norms, draw_norm),
    "bags": (bags, draw_bag),
}


def cases_of(family: str, drawn: int, seed: int) -> list[Case]:
    known, draw = FAMILIES[family]
    rng = random.Random(f"{family} {seed}")
    fitting = (case for case in iter(lambda: draw(rng), None) if case.is_small_enough)
    return [*known(), *islice(fitting, drawn)]
