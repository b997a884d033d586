"""The recorder's models of built-ins agree with CPython on generated values, or decline."""

import collections
import copy
import functools
import itertools
import math
import operator
import os
import random
import types
import warnings

import pytest
import torch

import slipstream

ROUNDS = int(os.environ.get("SLIPSTREAM_MODEL_ROUNDS", "3"))
X = torch.ones(2)

# Many of these are equal without being alike, or collide in a small table.
INTEGERS = [0, 1, 2, 3, -1, -2, 8, 16, 24, 32, True, False]
NUMBERS = [*INTEGERS, 1.0, 2.0, -0.0, 0.1, 1e16, -1e16, 2.5, math.inf, 1 << 70]
KEYS = [*INTEGERS, 1.0, 8.0, "a", "b", "", None, (1, 2), (1.0, 2)]


def some(rng, pool):
    return rng.choices(pool, k=rng.randint(0, 6))


def worn(rng):
    """A set with the gaps that removals leave."""
    members = set(some(rng, KEYS) + some(rng, INTEGERS))
    for key in some(rng, KEYS):
        members.discard(key)
    return members


def table(rng):
    kind = rng.choice([dict, dict, collections.OrderedDict])
    return kind((key, rng.choice(NUMBERS)) for key in some(rng, KEYS))


# The first letter of a variable says what it is given.
MAKERS = {
    "i": lambda rng: rng.choice(INTEGERS[:6] + INTEGERS[-2:]),
    "n": lambda rng: rng.choice(NUMBERS),
    "k": lambda rng: rng.choice(KEYS),
    "l": lambda rng: some(rng, NUMBERS),
    "t": lambda rng: tuple(some(rng, NUMBERS)),
    "s": worn,
    "f": lambda rng: frozenset(worn(rng)),
    "d": table,
    "w": lambda rng: "".join(some(rng, "ab 1")),
}
VARIABLES = [letter + digit for letter in MAKERS for digit in "12"]

PROGRAMS = """
abs(n1), bool(n1), float(n1), complex(n1, n2), hash(n1), repr(n1), str(n1), format(n1, "8.2f")
int(n1), round(n1), round(n1, i1)
divmod(n1, n2), n1 // n2, n1 % n2, n1 / n2
pow(i1, i2), i1 << i2, i1 & i2, i1 | i2, i1 ^ i2, ~int(i1), -i1, +i1
n1 + n2, n1 - n2, n1 * n2, n1 < n2, n1 == n2, n1 >= n2
max(n1, n2), min(n1, n2), max(l1, default=None), min(l1, key=abs, default=n1), max(t1, key=abs)
sum(l1), sum(l1, n1), sum(v for v in t1), sum([l1, l2], []), math.fsum(l1), math.prod(l1)
all(l1), any(l1), all(v > 0 for v in l1), any(d1), any(d1.values())
sorted(l1), sorted(l1, reverse=True), sorted(t1, key=abs), sorted(l1, key=bool, reverse=True)
l1.sort(key=abs, reverse=i1), l1.reverse()
list(range(i1, i2)), list(reversed(range(i1, 9, i2))), range(9)[i1:i2], i1 in range(i2)
l1[i1], t1[i2]
l1[i1:i2], t1[::i1], l1[i1::i2], w1[i1:i2]
l1[i1] = n1; del l2[i2]; None
l1[i1:i2] = t1; del l2[i1:i2]; None
l1[::2] = t1; None
del l1[::i1]; None
l1.insert(i1, n1), l2.extend(l2), l1.append(k1), l1.extend(d1), l1.pop(i2)
l1.remove(n1), l2.clear()
l1.index(n1), t1.index(n2, i1)
l1.count(n1), t1.count(n1), n1 in l1, n1 not in t1, l1.copy(), copy.copy(l2)
l1 + l2, l1 * i1, i2 * t1, t1 + t2, l1 == l2, l1 < l2, t1 >= t2, l1 != list(t1), l1 == t1
a = l1; a += t1; b = l2; b *= i1; a, b
a, *b, c = l1; a, b, c
a, b = t1; a, b
list(zip(l1, t1)), list(enumerate(t1, i1)), list(map(max, l1, l2)), list(filter(None, l1))
list(zip(l1, t1, strict=True))
a = iter(l1); list(zip(a, t1)), list(a)
a = iter(l1); next(a, None), l1.append(n1), list(a), l1.append(n2), next(a, None)
a = reversed(l1); next(a, None), l1.pop() if l1 else 0, l1.append(n1), list(a)
a = iter(l1); next(a, None); a
a = reversed(l1); next(a, None), l1.clear(); a
a = iter(l1); list(itertools.islice(a, i1, i2)), list(a)
a = iter(l1); list(itertools.islice(a, 1, None, 2)), list(itertools.islice(t1, i1))
list(itertools.chain(l1, d1, s1)), list(itertools.chain.from_iterable([t1, t2]))
list(itertools.product(t1[:2], l1[:3], repeat=i1 % 2)), list(itertools.repeat(n1, i2))
list(itertools.combinations(l1[:4], i1)), list(itertools.permutations(t1[:3], i1))
list(itertools.combinations_with_replacement(l1[:3], i1))
functools.reduce(operator.sub, l1, n1), functools.reduce(operator.mul, t1)
functools.partial(max, n1, key=abs)(n2), operator.itemgetter(i1, 0)(l1), operator.index(i2)
d1.get(k1), d1.get(k1, n1), k1 in d1, len(d1), d1[k2]
d1[k1] = n1; d1.setdefault(k2, n2), d1.pop(k1), d1.pop(k2, None), d1.setdefault(k1)
del d1[k1]; None
d1.update(d2), d2.update([(k1, n1), (k2, n2)], z=1), d1.copy(), dict(d1), dict(d2, a=n1)
d1 | d2, {**d1, k1: n1, **d2}, d1 == d2, d1 != dict(d2), d1 == dict(reversed(d1.items()))
a = d1; a |= d2; d2.clear(); a
list(d1), list(d1.items()), list(reversed(d1)), list(reversed(d1.values())), repr(d1)
a = d1.items(); d1[k1] = n1; list(a), len(a), (k1, n1) in a, k2 in d1.keys(), n1 in d1.values()
a = reversed(d1.items()); d1.update({k: n1 for k in d1}); list(a)
a = iter(d1); d1[k1] = n1; list(a)
a = iter(d1.values()); next(a, None); a
d1.keys() & d2.keys(), d1.keys() | s1, d1.keys() - d2.keys(), d1.keys() == d2.keys()
dict.fromkeys(l1, n1), dict.fromkeys(s1), dict(zip(l1, t1)), {k1: 1, k2: 2}, {k: k for k in l1}
d1.popitem()
a = collections.OrderedDict(d1); a[k1] = n1; a.move_to_end(k1, i1); a, a == d1
a = collections.defaultdict(list); [a[k].append(k) for k in l1]; a, a.get(k1), a.copy()
a = types.MappingProxyType(d1); d1[k1] = n1; list(a.items()), a.get(k2), len(a)
a = types.SimpleNamespace(p=n1); a.q = n2; del a.p; vars(a), hasattr(a, "p")
list(f1), list(set(l1)), list(set(s1)), list(frozenset(t1)), list(set(d1)), list(s1.copy())
list({k1, k2, i1}), list({v for v in l1}), list({*l1, *s1}), list({1, 8, 16, 0})
s1 & s2, s1 | s2, s1 - s2, s1 ^ s2
list(s1 & f1), list(f1 | s1), list(f1 - f2), list(s1 ^ f1)
list(set(l1) & set(l2)), list(set(l1) | set(t1)), list(set(l1) - set(l2)), list(set(l1) ^ set(l2))
s1.intersection(l1), s1.union(l1, d1), s1.difference(l1), s1.symmetric_difference(l1)
s1 == s2, s1 <= f1, s1 > s2, s1.issubset(l1), s1.issuperset(t1), s1.isdisjoint(l1), k1 in s1
s1.add(k1), s1.discard(k2), s2.update(l1), list(s1), list(s2), s1.remove(i1)
s1.update(s2), s2.clear(), s2.add(k1), list(s1)
a = set(l1); a.discard(i1); a.add(k1); a.update(s1); a.update(d1); a, list(a)
a = s1; a &= s2; b = set(l1); b -= f1; c = set(l2); c ^= s2; c |= f2; a, b, c
s1.pop()
a = iter(s1); s1.add(k1); list(a)
w1.split(), w1.strip(), w1.join([w2, w2]), w1 in w2, w1 * i1, w1 % (), f"{n1!r:>6}{k1}", len(w1)
isinstance(k1, int | str), type(n1), callable(k1), issubclass(type(i1), bool), k1 is None
repr(l1), str(t1), repr(s1), repr(f1), hash(t1), hash(f1), copy.deepcopy([l1, d1, l1])
""".strip().splitlines()


def shown(value):
    """All that a program could tell about a value: types, signs of zero and orders too."""
    if isinstance(value, dict):
        return type(value), [(shown(key), shown(item)) for key, item in value.items()]
    if isinstance(value, list | tuple | set | frozenset) or hasattr(value, "__next__"):
        return type(value), [shown(item) for item in value]
    return repr(value)


def outcome(function, names, seed):
    rng = random.Random(seed)
    arguments = [MAKERS[name[0]](rng) for name in names]
    try:
        result = shown(function(X, *arguments)[1])
    except Exception as error:
        result = type(error), str(error)
    return result, shown(arguments)


def check(program):
    """Gives the number of replays."""
    names = [name for name in VARIABLES if name in program]
    statements, _, result = program.rpartition("; ")
    scope = {
        module.__name__: module
        for module in (collections, copy, functools, itertools, math, operator, types)
    }
    exec(f"def f(x, {', '.join(names)}):\n {statements}\n return x + 1, ({result})", scope)
    replays = 0
    for turn in range(ROUNDS):
        compiled = slipstream.compile(scope["f"])
        for index in (0, 0, 1, 1, 0, 2, 3, 2, 3):
            seed = f"{program}/{turn}/{index}"
            assert outcome(compiled, names, seed) == outcome(scope["f"], names, seed), seed
        replays += slipstream.stats(compiled).replays
    return replays


@pytest.mark.parametrize("part", range(4))
def test_models_agree_with_cpython(part):
    programs = PROGRAMS[part::4]
    with warnings.catch_warnings(action="ignore"):
        replayed = [program for program in programs if check(program) > 0]
    assert len(replayed) > 0.7 * len(programs), set(programs) - set(replayed)
