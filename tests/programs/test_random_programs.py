"""Seeded random programs with views, writes, aliases, branches, exceptions and outside state."""

import os
import random
import types

import pytest
import torch

import slipstream
from support import assert_same

PROGRAMS = int(os.environ.get("SLIPSTREAM_RANDOM_PROGRAMS", "150"))
CALLS = 14
NAMES = ["a", "b", "c", "d"]

# In these, T stands for a tensor, V for a variable that holds one, and N for a number. Every tensor
# is a matrix of one shape. The arithmetic is exact, so that branches cannot turn on rounding.
NUMBERS = [
    "2", "-1", "0.5", "n", "n % 3", "state.step % 4", "state.gain", "V.size(0)", "V.shape[1] // 2",
    "len(state.log) % 3", "V[0, 0].item()", "int(V.max())",
]  # fmt: skip
TENSORS = [
    "(T + T)", "(T - N)", "(T * N)", "T.neg()", "T.relu()", "T.clone()", "T.detach()", "T.flip(0)",
    "torch.where(T > 0, T, T)", "torch.maximum(T, T)", "T.t().contiguous().t()", "T.contiguous()",
    "T[:]", "T[None][0]", "T.reshape(-1).view(a.shape)", "T.t().t()", "T.long().float()",
    "(T - T.amax(1, keepdim=True))", "(T + T.sum(0))", "torch.cat([T[1:], T[:1]])",
    "T[torch.arange(len(a)).flip(0)]", "(T + torch.randint_like(a, 3))", "state.memory(a)",
    "T.masked_fill(T < 0, N)", "helper(T, N)", "Box(T).value", "sum(each for each in (T, T))",
]  # fmt: skip
CONDITIONS = [
    "T.sum() > 0", "(T > 1).any()", "N > 1", "state.flag", "V is V", "V.is_contiguous()",
    "len((T > 0).nonzero()) % 2",
]  # fmt: skip
SIMPLE = [
    "V = T.clamp(-8, 8)", "V = T.clamp(-8, 8)", "V = V", "V = V[:]", "V = V.detach()",
    "V, V = V, V", "V.add_(T.sign())", "V.neg_()", "V.t()[0].fill_(N)", "V[0] = V[-1].clone()",
    "V[1:, ::2] -= 1", "V[V > 2] = 0", "V.copy_(T.clamp(-8, 8))", "V.reshape(-1).clamp_(-2, 3)",
    "state.step += 1", "state.flag = not state.flag", "state.log.append(N)", "state.kept = V",
    "state.table[n % 2] = V", "note(N)", "meddle(V)", "V.add_(int(generator.random() * 3))",
    "if C: raise KeyError(N)", "if C: return V, N", "V[5].add_(1)",
]  # fmt: skip
COMPOUND = [
    ("if C:", "else:"), ("for _ in range(2):",), ("for each in [V, V]:",), ("with Scope():",),
    ("try:", "except (KeyError, IndexError):"), ("try:", "finally:"), ("with scope():",),
    ("with torch.no_grad():",),
]  # fmt: skip

PRELUDE = """
import contextlib

def helper(x, k):
    return x + 1 if k > 0 else x

@slipstream.disable
def meddle(x):
    x[0, 0] += 1
    state.gain = 1 - state.gain

class Box:
    def __init__(self, value):
        self.value = value.clone()
        self.value += 1

class Scope:
    def __enter__(self):
        state.log.append("in")

    def __exit__(self, kind, error, traceback):
        state.log.append(kind)

@contextlib.contextmanager
def scope():
    state.step += 1
    try:
        yield
    finally:
        state.step += 2
"""


def write_program(rng):
    def fill(text, depth=0):
        words = {
            "V": lambda: rng.choice(NAMES),
            "N": lambda: f"({fill(rng.choice(NUMBERS))})",
            "C": lambda: fill(rng.choice(CONDITIONS)),
            "T": lambda: fill(rng.choice(TENSORS) if rng.random() < 0.6**depth else "V", depth + 1),
        }
        return "".join(
            words[letter]() if is_word(text, at) else letter for at, letter in enumerate(text)
        )

    def block(depth):
        for _ in range(rng.randint(1, 3) if depth else rng.randint(3, 7)):
            if depth < 2 and rng.random() < 0.25:
                for header in rng.choice(COMPOUND):
                    yield fill(header)
                    yield from ("    " + line for line in block(depth + 1))
            else:
                yield fill(rng.choice(SIMPLE))

    lines = ["c, d = a + b, b.flip(1)", *block(0), "return a, b, c, d"]
    return "def program(a, b, n):\n" + "".join(f"    {line}\n" for line in lines)


def is_word(text, at):
    return text[at] in "VNCT" and not text[at + 1 : at + 2].isalpha()


class Memory(dict):
    """One lasting tensor for each shape."""

    def __call__(self, like):
        return self[like.shape]


def run_calls(source, seed, wrap):
    """Gives all that each call leaves behind, and the function that was called."""
    rng, notes = random.Random(seed), []
    shapes = [(3, 4), (6, 2), (1, 4), (7, 5)]
    state = types.SimpleNamespace(step=0, gain=1, flag=False, log=[], table={}, kept=None)
    state.memory = Memory({shape: torch.ones(shape) for shape in shapes})
    scope = {"torch": torch, "slipstream": slipstream, "state": state}
    scope |= {"generator": random.Random(seed), "note": lambda each: notes.insert(0, each)}
    exec(PRELUDE + source, scope)
    program = wrap(scope["program"])
    torch.manual_seed(seed)
    shape, n, history = shapes[0], 1, []
    for _ in range(CALLS):
        if rng.random() < 0.2:
            shape = rng.choice(shapes)
        if rng.random() < 0.2:
            n = rng.randint(0, 5)
        if rng.random() < 0.1:
            state.gain, state.flag = rng.randint(0, 2), rng.random() < 0.5
        a = torch.randint(-3, 4, shape).float()
        others = [a, a[:], state.memory[shape], torch.ones(shape[::-1]).t()]
        b = rng.choice(others) if rng.random() < 0.2 else torch.randint(-3, 4, shape).float()
        try:
            result = program(a, b, n)
        except (KeyError, IndexError, RuntimeError) as error:
            result = repr(error)
        left = [a, b, state.kept, *state.table.values(), *state.memory.values()]
        tensors = [each for each in (*left, *result) if torch.is_tensor(each)]
        storages = [each.untyped_storage().data_ptr() for each in tensors]
        history.append(
            (
                [each for each in result if not torch.is_tensor(each)],
                [(each.clone(), each.stride()) for each in tensors],
                [storages.index(each) for each in storages],
                [[other is each for other in tensors].index(True) for each in tensors],
                (state.step, state.gain, state.flag, list(state.log), list(notes)),
                torch.get_rng_state(),
            )
        )
    return history, program


@pytest.mark.filterwarnings("ignore:slipstream has stopped recording")
def test_random_programs_match_eager():
    calls = replays = 0
    for seed in range(PROGRAMS):
        source = write_program(random.Random(seed))
        want, _ = run_calls(source, seed, lambda function: function)
        dynamic = [None, True][seed % 2]
        got, compiled = run_calls(source, seed, slipstream.compile(dynamic=dynamic))
        for call in range(CALLS):
            try:
                assert_same(got[call], want[call])
            except AssertionError as error:
                error.add_note(f"call {call} of program {seed}:\n{source}")
                raise
        calls += CALLS
        replays += slipstream.stats(compiled).replays
    assert replays > calls / 4
