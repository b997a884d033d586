"""Each program here is captured whole, and its replay gives what CPython gives."""

import abc
import collections
import contextlib
import contextvars
import copy
import dataclasses
import enum
import functools
import inspect
import itertools
import math
import operator
import os
import re
import types
import typing
from collections.abc import Iterable, Mapping

import pytest
import torch
import torch.nn.functional as F

import slipstream
from support import assert_replays_like_eager, assert_same

PROGRAMS = []


def program(fn):
    PROGRAMS.append(fn)
    return fn


TABLE = {"scale": 2.0, "names": ("a", "b"), "nested": [1, [2, 3]], 7: None}
ORDERED = collections.OrderedDict(b=2, a=1)
MEMBERS = {"x", "y", "z"}
PATTERN = re.compile(r"layer(\d+)")
LEVEL = contextvars.ContextVar("level", default=1)
Pair = collections.namedtuple("Pair", "left right")


class Colour(enum.Enum):
    RED = 1
    BLUE = 2


class Rank(enum.IntEnum):
    LOW = 1
    HIGH = 5


class Shape(abc.ABC):
    sides = 0

    @abc.abstractmethod
    def area(self): ...

    @classmethod
    def describe(cls):
        return f"{cls.__name__} has {cls.sides} sides"

    @staticmethod
    def unit():
        return 1.0


class Square(Shape):
    sides = 4

    def __init__(self, edge):
        super().__init__()
        self.edge = edge

    def area(self):
        return self.edge**2

    @property
    def perimeter(self):
        return self.edge * self.sides

    @perimeter.setter
    def perimeter(self, value):
        self.edge = value / self.sides


class Vector:
    __slots__ = ("items",)

    def __init__(self, *items):
        self.items = list(items)

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        return self.items[index]

    def __setitem__(self, index, value):
        self.items[index] = value

    def __iter__(self):
        yield from self.items

    def __add__(self, other):
        if not isinstance(other, Vector):
            return NotImplemented
        return Vector(*(a + b for a, b in zip(self, other, strict=True)))

    def __rmul__(self, factor):
        return Vector(*[factor * item for item in self])

    def __eq__(self, other):
        return len(self) == len(other)

    __hash__ = None


@dataclasses.dataclass(frozen=True)
class Settings:
    rate: float = 0.5
    tags: list = dataclasses.field(default_factory=list)


class Point(typing.NamedTuple):
    x: torch.Tensor
    y: int = 3


class Countdown:
    def __init__(self, start):
        self.left = start

    def __iter__(self):
        return self

    def __next__(self):
        if not self.left:
            raise StopIteration
        self.left -= 1
        return self.left


SQUARE = Square(3)
SETTINGS = Settings(0.25, ["a"])


@functools.lru_cache(maxsize=8)
def cached_gain(name, power=1):
    return len(name) ** power


@functools.cache
def cached_offset():
    return 0.5


@program
def arithmetic(x):
    n = 7
    n //= 2
    numbers = (
        n % 2,
        -n,
        ~n,
        +n,
        n**-1,
        n << 70,
        n & 6 | 8 ^ 1,
        divmod(n, 2),
        abs(-2.5),
        round(2.675, 2),
    )
    return x * math.sqrt(n), numbers, 1 < n <= 3, not n, int("12") + float("0.5"), complex(1, 2)


@program
def strings(x):
    name = f"{'layer'!r}-{3:03d}-{0.25:.1%}-{x.dtype}-{tuple(x.shape)}-{[1, 'a']}"
    found = PATTERN.match("layer12").group(1)
    pieces = "-".join(str(i) for i in range(3)), "%s=%d" % ("a", 1), "a.b".split(".")
    return x + len(name), name.upper()[::2], found, pieces, "b" in "abc", list("ab"), repr(type(x))


@program
def lists(x):
    items = [3, 1, 2] * 2
    items += (9,)
    items.insert(1, x)
    items[2:4] = [0]
    del items[-2]
    last = items.pop()
    first, *middle, end = items
    items.remove(3)
    items.reverse()
    plain = [5, 2, 8]
    plain.sort(reverse=True)
    return items, last, first, middle, end, plain.index(2), plain.count(8), plain[::-2], [1] < [2]


@program
def dicts(x):
    merged = {**TABLE, "x": x} | {"scale": 3}
    merged.setdefault("new", []).append(x)
    merged.update([("p", 1)], q=2)
    del merged[7]
    merged[7] = merged.pop("names")
    groups = collections.defaultdict(list)
    for key in ORDERED:
        groups[key < "b"].append(key)
    flipped = {value: key for key, value in reversed(ORDERED.items())}
    return (
        merged,
        dict(groups),
        flipped,
        dict.fromkeys("ab", 0),
        merged.get("no", 1),
        {1: 2} == {1: 2},
    )


@program
def sets(x):
    own = {"x", "q"}
    own.add("r")
    own.discard("q")
    answers = own <= MEMBERS, "y" in MEMBERS, own.isdisjoint(["k"]), x.dim() in {1, 2}
    return (
        x + len(own | MEMBERS),
        sorted(own & MEMBERS),
        sorted(MEMBERS - own),
        answers,
        list(MEMBERS),
    )


@program
def iterators(x):
    rows = list(map(torch.sum, x))
    pairs = list(zip(range(5), reversed(rows), strict=False))
    kept = tuple(filter(lambda pair: pair[0], enumerate("abc")))
    chained = list(itertools.islice(itertools.chain([1, 2], Countdown(4)), 1, 5, 2))
    flat = list(itertools.chain.from_iterable([[1], [2, 3]]))
    return pairs, kept, chained, flat, next(iter(()), "none"), list(itertools.repeat(1, 2))


@program
def reductions(x):
    total = sum(row * 2 for row in x)
    product = functools.reduce(operator.mul, x.shape, 1)
    extremes = max(3, 9, 4), min(["bb", "a"], key=len), max([], default=0), sum([0.1] * 10)
    return total, product, extremes, any(n > 2 for n in x.shape), all([]), math.prod(x.shape)


@program
def generators(x):
    def running(total):
        while True:
            total = total + (yield total)

    def twice(items):
        count = yield from items
        yield count

    def three():
        yield 1
        return 3

    stream = running(x)
    next(stream)
    return stream.send(1), stream.send(x), list(twice(three())), list(twice([4]))


@program
def dropped_generators(x):
    trail = []

    def inner():
        try:
            yield 1
            yield 2
        finally:
            trail.append("inner")

    def outer():
        with contextlib.nullcontext():
            try:
                yield from inner()
            except GeneratorExit:
                trail.append("outer")

    first = next(outer())
    trail.append("after")
    left = inner()
    return x + first + next(left), trail


@program
def closures(x):
    count = 0

    def scale(value, by=2, *rest, plus: int = 1, **named):
        nonlocal count
        count += 1
        return value * by + plus + len(rest) + len(named)

    bound = functools.partial(scale, by=3)
    return scale(x), bound(x, plus=0), scale(*(x, 1, 2), **{"k": 0}), count, scale.__name__


@program
def classes(x):
    square = Square(x)
    square.perimeter = x * 8
    vector = 2 * (Vector(x, 1) + Vector(2, x))
    vector[1] = 0
    facts = square.describe(), Square.unit(), isinstance(square, Shape), issubclass(Square, Shape)
    return (
        square.area(),
        SQUARE.perimeter,
        list(vector),
        vector != Vector(1, 2),
        bool(Vector()),
        facts,
    )


@program
def records(x):
    settings = dataclasses.replace(SETTINGS, rate=2.0)
    pair = Pair(x, right=2)
    space = types.SimpleNamespace(value=x * settings.rate)
    names = [field.name for field in dataclasses.fields(settings)]
    return pair._replace(right=pair.left + 1), Point(space.value), settings == SETTINGS, names


@program
def enums(x):
    weights = {Colour.RED: 1, Colour.BLUE: 2}
    facts = Colour.RED.name, Colour.RED is Colour.BLUE, Rank.LOW < Rank.HIGH, Rank(5).value
    return x * weights[Colour(2)] + Rank.HIGH, facts


@program
def exceptions(x):
    trail = []
    for key in ("scale", "missing"):
        try:
            try:
                x = x * TABLE[key]
            except KeyError as error:
                raise ValueError(key) from error
            else:
                trail.append("found")
            finally:
                trail.append("finally")
        except (TypeError, ValueError):
            trail.append("caught")
    with contextlib.suppress(ValueError):
        int("not a number")
    return x, trail


@program
def context_managers(x):
    trail = []

    @contextlib.contextmanager
    def section(name):
        trail.append(name)
        try:
            yield len(trail)
        finally:
            trail.append("end")

    with section("a") as depth, torch.no_grad(), contextlib.nullcontext(2) as two:
        return x * depth * two, trail, torch.is_grad_enabled()


@program
def reflection(x):
    def sample(a, b=2, *, c):
        return a, b, c

    facts = (
        list(inspect.signature(sample).parameters),
        hasattr(SQUARE, "edge"),
        getattr(SQUARE, "nothing", 4),
        dict(vars(SQUARE)),
        callable(SQUARE),
        isinstance(TABLE, Mapping),
        isinstance(3, Iterable),
        isinstance(3, int | str),
        type(x).__name__,
    )
    return x + 1, facts


@program
def copies(x):
    clone = copy.deepcopy(SQUARE)
    clone.edge += 1
    return x * clone.edge, SQUARE.edge, copy.deepcopy(TABLE), copy.copy(TABLE["nested"])


@program
def hidden_state(x):
    from os import path

    import torch.nn.functional

    token = LEVEL.set(LEVEL.get() + 1)
    inside = LEVEL.get()
    LEVEL.reset(token)
    gain = cached_gain("abc", power=2) + cached_offset() + int(os.environ.get("NO_SUCH_NAME", "2"))
    return torch.nn.functional.relu(x) * gain, inside, LEVEL.get(), path.sep


@program
def tensor_metadata(x):
    facts = x.shape, x.size(-1), x.ndim, x.stride(), x.is_contiguous(), len(x), x.device.type
    sized = x.shape[:1] + (2,), x.shape.numel(), x.shape == (2, 3), torch.is_tensor(x), x.type()
    return x.new_zeros(x.shape[::-1]) + torch.finfo(x.dtype).eps, facts, sized


@program
def tensor_indexing(x):
    y = x.clone()
    y[0, 1:] = 5
    y[:, [0, 2]] += x[:, :2]
    y[y > 4] = -1.0
    return y, x[None, ..., ::2], x[torch.tensor([1, 0])], x.T, x.data + 1, x[-1][0]


@program
def tensor_operators(x):
    y = 2 - x
    y *= 2
    y **= 2
    named = x.max(dim=1)
    absent = x == None  # noqa: E711
    results = -y, abs(x) ** 0.5, 2**x, 1 / x, x // 0.3, x % 2, ~(x > 0) | (x < -1), x @ x.mT
    return results, named.indices, named, absent, torch.ops.aten.sin.default(x), F.pad(x, (1, 1))


@program
def tensor_values(x):
    size = torch.tensor(2)
    positive = x.abs().sum() > 0
    return (x[:size] if positive else x), int(size), float(size), size.item(), [0, 1, 2][size]


@pytest.mark.parametrize("fn", PROGRAMS, ids=lambda fn: fn.__name__)
def test_replay_matches_cpython(fn):
    assert_replays_like_eager(fn, lambda: (torch.randn(2, 3),))


def test_long_code_with_wide_arguments():
    lines = [f"    v{i} = x + {i}.5 if {i} % 7 else x" for i in range(300)]
    body = "\n".join(["def wide(x):", "  for _ in range(2):", *lines, "  return v299 + v256"])
    namespace = {}
    exec(body, namespace)
    assert_replays_like_eager(namespace["wide"], lambda: (torch.randn(2),))


def test_a_generator_within_a_yield_from_is_rebuilt():
    def inner(x):
        try:
            yield x + 1
            yield x + 2
            yield x + 3
        except KeyError:
            yield x * 0

    def outer(x):
        yield from inner(x)

    def fn(x):
        numbers = outer(x)
        return next(numbers), numbers

    compiled, x = slipstream.compile(fn, fullgraph=True), torch.ones(2)
    for _ in range(3):
        first, numbers = compiled(x)
        assert numbers.gi_yieldfrom.gi_code is inner.__code__
        assert_same([first, next(numbers), numbers.throw(KeyError())], [x + 1, x + 2, x * 0])
    assert slipstream.stats(compiled).replays == 2
