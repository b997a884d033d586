"""Writes a program of operators. Each statement is tried in eager, and kept only if it runs."""

import dataclasses
import itertools
import math
import re

import torch

from fuzz import statements
from fuzz.inputs import INF, LARGEST, NAN, Call, Input, make_inputs
from fuzz.programs import OUTSIDE, Program
from fuzz.scope import new_scope

COMPARISON = "<<|<=|>|>=|==|!=>"
DTYPES = ["float32"] * 4 + ["float64", "int64", "int64", "int32", "bool", "uint8"]
RARE_DTYPES = ["float16", "bfloat16", "int8", "int16", "complex64"]
LAYOUTS = ["dense"] * 5 + ["reversed", "channels_last", "stepped", "offset", "expanded"]
BACKWARDS = ["inside", "inside", "inside", "twice", "grad", "second", *OUTSIDE]

# In a program's text.
INTS = "0, 1, 2, -1, -2, 3, n, n, n - 1, n // 2, -n".split(", ")
NUMBERS = "0, 1, 2, -1, 0.5, -1.5, 3.0, True, k, k, k, n, k * 2, n / 4".split(", ")
WILD_NUMBERS = "INF, -INF, NAN, 1e39, 1e-46, 2**24 + 1, 2**31, 2**53 + 1, 300, 1e-40".split(", ")

# As its argument `k`.
FLOATS = [0.5, 2.0, -1.0, 0.0, 1.0, 3.0, 0.25, -2.5]
ODD_ARGUMENTS = [2, 0, 1, True, False, -3]
WILD_ARGUMENTS = [1e39, INF, NAN, 2**62, 2**63, 2**70, 1e-50, 2**24 + 1]

# What may change between calls, and in what share of programs.
CHANGES = {"sizes": 0.6, "numbers": 0.5, "layout": 0.2, "alias": 0.25}


def size_pools(rng, style):
    if style == "layers":
        return {
            "A": [1, 1, 2, 3],
            "B": [1, 2, 3, 4, 6, 8, 16, 17, 32],
            "C": [1, 2, 5, 8, 9, 13, 19],
            "D": [1, 3, 4, 7, 8, 16, 17, 33],
            "E": [1, 2, 5],
        }
    if style == "fused":
        side = rng.choice([2, 4, 8, 12, 36, 92, 96, 128])
        return {"A": [side, side, 2 * side], "B": [side], "C": [side], "D": [2, 3]}
    long = [2, 4, 7, 9, 16, 17, 33, 64, 70, 130] + [700, 2100] * (rng.random() < 0.3)
    chosen = rng.choice("ABC")
    return {letter: long if letter == chosen else [1, 2, 2, 3, 3, 4, 5, 8] for letter in "ABCDE"}


def write_calls(rng, style, wild):
    """3 calls, or 43 of which some change and some repeat, so that each tier gets its turn."""
    pools = size_pools(rng, style)
    sizes = {letter: rng.choice(pool) for letter, pool in pools.items()}
    first = Call(sizes, 2, rng.choice(FLOATS), 0)
    changes = [what for what, odds in CHANGES.items() if rng.random() < odds]

    def vary():
        call = dataclasses.replace(first, sizes=dict(sizes))
        for what in rng.sample(changes, rng.randint(1, len(changes))):
            if what == "sizes":
                for letter in rng.sample("ACD" if style == "layers" else "ABC", rng.randint(1, 2)):
                    pool = [0, 1, 1] if rng.random() < 0.2 else pools[letter]
                    call.sizes[letter] = rng.choice(pool)
            elif what == "numbers":
                odd = ([True] + [2**31, 2**62] * wild) * (rng.random() < 0.2)
                call.n = rng.choice([0, 1, 2, 3, 4, 5, -1, 9] + odd)
                odd = ODD_ARGUMENTS + WILD_ARGUMENTS * wild
                call.k = rng.choice(odd if rng.random() < 0.3 else FLOATS)
            elif what == "layout":
                call.layout = rng.choice(["dense", "reversed", "stepped", "expanded", "offset"])
            else:
                call.alias = rng.choice(["same", "detached", "shifted"])
        return call

    is_steady = rng.random() < {"layers": 0.85, "fused": 1}.get(style, 0.3)
    calls = [first] * 3
    if style == "fused":
        calls[2] = dataclasses.replace(first, alias=rng.choice(["", "same", "detached", "shifted"]))
    if changes and not is_steady:
        others = [vary() for _ in range(7)]
        calls += others + [others[-1]] * 18 + [first] * 2
        for each in rng.sample(others, 3):
            calls += [each] * 3
        calls += [vary() for _ in range(4)]
    return [dataclasses.replace(call, seed=rng.randrange(2**30)) for call in calls]


def write_inputs(rng, kind, style, wild):
    layers = style == "layers"
    shapes = {"layers": ["ABCD"] * 4 + ["ABD", "ABECD"], "fused": ["AB", "AB", "DAB"]}
    main = rng.choice(shapes.get(style, ["AB", "AB", "ABC", "ABC", "B", "BB", "DABC"]))
    others = [main[1:], main[:-1] + "1", "", main[::-1], "1"]
    mixed = style == "ops" and rng.random() < (0.5 if kind == "ops" else 0.2)
    inputs = []
    for at in range(rng.randint(1, 2) if layers else rng.randint(2, 3)):
        dims = main if at == 0 or rng.random() < 0.6 else rng.choice(others)
        dtype = rng.choice(RARE_DTYPES if rng.random() < 0.08 else DTYPES) if mixed else "float32"
        if wild and rng.random() < 0.7:
            values = "wild"
        else:
            values = "real" if layers or rng.random() < 0.4 else "halves"
        layout = rng.choice(LAYOUTS)
        may_learn = kind == "grad" and dtype.startswith("float")
        grad = may_learn and rng.random() < (0.6 if at else 0.85)
        inputs.append(Input(f"x{at}", dims, dtype, values, layout, grad))
    return inputs


def choose_tables(rng, kind, style):
    """A table comes as often as it is to be used."""
    s = statements
    tables = {
        "layers": [s.LAYERS] * 6 + [s.LAYER_WRITES],
        "fused": [s.FUSED, s.FUSED, s.FUSED_WRITES],
        "ops": [s.VIEWS, s.EXACT] + [s.VIEWS, s.EXACT, s.INEXACT, s.WRITES] * 2,
    }[style]
    if kind == "grad" and rng.random() < 0.4:
        tables = [s.SMOOTH] * 12 + rng.choice([[], tables[-2:]])
    if kind == "grad" and rng.random() < 0.6:
        tables += [s.AUTOGRAD, s.AUTOGRAD_WRITES] * (1 + len(tables) // 5)
    return tables


def broadcasts(a, b):
    pairs = list(itertools.zip_longest(a.shape[::-1], b.shape[::-1], fillvalue=1))
    fits = all(i == j or 1 in (i, j) for i, j in pairs)
    return a is b or (fits and math.prod(map(max, pairs)) < LARGEST)


def fill(template, rng, live, wild):
    """`live` has the tensors so far, by their names."""
    names = list(live)
    subject = rng.choice(names[-3:] if rng.random() < 0.6 else names)
    x = live[subject]
    rank = max(x.dim(), 1)
    dim = rng.randrange(-rank, rank)
    channels = x.shape[1] if x.dim() > 1 else 1
    groups = [1, 1] + [count for count in (2, 3, 4, channels) if count and channels % count == 0]

    def partner():
        return rng.choice([name for name in names if broadcasts(x, live[name])])

    def mask():
        name = rng.choice([subject, partner()])
        return name if live[name].dtype == torch.bool else f"({name} > 0)"

    holes = {
        "x": lambda: subject,
        "y": partner,
        "t": lambda: rng.choice(names),
        "m": mask,
        "d": lambda: dim,
        "e": lambda: rng.randrange(rank),
        "i": lambda: f"indices({subject}, {dim})",
        "n": lambda: f"({rng.choice(INTS)})",
        "k": lambda: f"({rng.choice(WILD_NUMBERS if wild and rng.random() < 0.25 else NUMBERS)})",
        "p": lambda: rng.randint(1, 3),
        "z": lambda: rng.randint(0, 2),
        "b": lambda: rng.random() < 0.5,
        "T": lambda: "torch." + rng.choice(DTYPES + RARE_DTYPES[:2]),
        "c": lambda: rng.choice([1, 2, 3, 5, 8, 16, 19, 32]),
        "g": lambda: rng.choice(groups),
        "K": lambda: rng.choice([1, 2, 3, 3, 4, 5, 7] + [(1, 3), (3, 2)] * (x.dim() == 4)),
        "R": lambda: f"{min(max(x.dim() - 2, 1), 3)}d",
        "L": lambda: ["linear", "bilinear", "trilinear"][min(max(x.dim() - 3, 0), 2)],
    }
    # A comparison's sign and an einsum's arrow would read as the end of a choice.
    text = template.replace(COMPARISON, rng.choice(COMPARISON[1:-1].split("|"))).replace("->", "\0")
    text = re.sub(r"<([^<>]*\|[^<>]*)>", lambda found: rng.choice(found[1].split("|")), text)
    return re.sub(r"\$(\w)", lambda found: str(holes[found[1]]()), text).replace("\0", "->")


def try_line(line, name, scope, live):
    """Whether it runs. The tensor that it names, if any, is added to `live`."""
    trial = scope | live
    try:
        exec(line, trial)
    except Exception:
        return False
    if name:
        made = trial[name]
        if type(made) is not torch.Tensor or made.numel() >= LARGEST or made.dim() > 8:
            return False
        live[name] = made
    return True


def write_program(rng, kind):
    """`kind` is "ops", "fused" or "layers", or "grad" or "beneath" in the style of one of those."""
    is_beneath = kind == "beneath"
    if is_beneath:
        kind = rng.choice(["ops", "ops", "fused", "layers", "grad"])
    style = "layers" if kind == "grad" and rng.random() < 0.35 else kind
    wild = rng.random() < {"ops": 0.3, "layers": 0.1}.get(kind, 0)
    if style == "grad":
        style = "fused" if rng.random() < 0.4 else "ops"
    inputs = write_inputs(rng, kind, style, wild)
    calls = write_calls(rng, style, wild)
    scope = new_scope(kind == "grad") | {"n": calls[0].n, "k": calls[0].k}
    live = dict(zip((spec.name for spec in inputs), make_inputs(inputs, calls[0])[0]))
    tables = choose_tables(rng, kind, style)
    lines = []
    for _ in range(rng.randint(*{"layers": (2, 6), "fused": (3, 24), "ops": (3, 12)}[style])):
        table = rng.choice(tables)
        template = rng.choice(table)
        name = "" if table in statements.WRITING else f"v{len(lines)}"
        if is_beneath and name and rng.random() < 0.3:
            template = rng.choice(statements.BENEATH).replace("$E", template)
        for _ in range(4):
            line = (f"{name} = " if name else "") + fill(template, rng, live, wild)
            if try_line(line, name, scope, live):
                lines.append(line)
                break
    made = list(live)[len(inputs) :] or list(live)
    results = made[-1:] + [name for name in made[:-1] if rng.random() < 0.3]
    backward = rng.choice(BACKWARDS) if kind == "grad" else ""
    weights = [(name, shape) for name in "WV" for shape in scope[name]]
    return Program(inputs, lines, results, calls, backward, weights)
