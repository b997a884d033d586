"""A program of loops and branches that sizes and data steer, with effects and errors in them.

All its numbers are small and whole, so no rounding can choose another path.
"""

import contextlib
import dataclasses
import random
import traceback
import types

import torch

from fuzz.outcomes import Outcome, relations, summary_of

CALLS = 20

CONDITIONS = [
    "h.sum() % 3 == 0",
    "h[0] > h[1]",
    "h.max().item() > 4",
    "bool((h == 0).any())",
    "t % 3 == k",
    "len(items) > 2",
    "h[h > 2].numel() > 1",
    "total > 9 or h[2] < 2",
    "is_odd(h)",
    "rng.random() < 0.4",
    "state.count % 4 == 1",
]

# `$c` stands for a condition, and `$w` for a counter of this depth.
LOOPS = [
    "for t in range(x.shape[0]):",
    "for t in range(len(x)):",
    "for t in reversed(range(x.size(0))):",
    "for t in range(n):",
    "for t in range(1, n + len(x), 2):",
    "for t in range(int(h.sum()) % 5):",
    "for t in range(3):",
    "for t, row in enumerate(x):",
    "for t, row in zip(range(n), x.unbind(0)):",
    "for row in x.flip(0):",
    "for t in h.long().unique().tolist():",
    "for t in (h > 2).nonzero()[:, 0]:",
    "for t in given:",
    "for t in sizes:",
    "for t in counting(n, log):",
    "while ($c) and ($w := $w + 1) < 7:",
    "while h.sum() % 5 != 0 and ($w := $w + 1) < 9:",
    "while ($w := $w + 1) < n:",
]

BLOCKS = ["if $c:", "if $c:", "try:", "with torch.no_grad():", "with noting(log):"]
SEQUELS = {
    "if": ["", "else:"],
    "try": ["except (IndexError, ValueError):", "finally:"],
    "for": ["", "", "else:"],
}

STATEMENTS = [
    "h = (h + x[t % len(x)]) % 7",
    "h = (h * 2 + row + t) % 7",
    "h = (h.roll(1) + 1) % 7",
    "h = (h @ weight + k) % 7",
    "h = (h + x[h.argmax() % len(x)]) % 7",
    "h = (h + x[t : t + 1].sum(0)) % 7",
    "h = (h + 1 if $c else h * 3) % 7",
    "h = (h + torch.rand(3).mul(4).floor()) % 7",
    "h = shifts[int(h[0]) % 3](h)",
    "h = inner(h, x, n, k, state, log, given, sizes)[0]",
    "h = (h + torch.stack(items).sum(0)) % 7 if items else h",
    "h = (h + sum([x[i] for i in range(n % len(x))])) % 7",
    "h = (lambda: (h + t) % 7)()",
    "h = h.clone(); h[t % 3] = k",
    "h = h + 0; h += 1; h %= 7",
    "total = min(total + h[0].item(), 20.0)",
    "total = max(abs(total - h[1].item()), 1)",
    "items.append(h)",
    "items.append(x[t % len(x)])",
    "items.append(h if $c else -h % 7)",
    "items = items[-2:]",
    "log.append(int(t))",
    "log.append(h.sum().item())",
    "log.append(sorted(locals()))",
    "state.count += 1",
    "state.last = h",
    "state.sum.add_(h).remainder_(7)",
    "x[t % len(x), 0] = k",
    "h = (h + x[t + k]) % 7",
    "total += 6 // (int(t) - n - k)",
    "assert h.sum() < 16",
    "if $c: raise ValueError(int(t))",
    "if $c: return h, total, items",
    "spare = h * 2",
    "h = (h + spare) % 7",
]
IN_LOOPS = ["if $c: break", "if $c: break", "if $c: continue"]

HEADING = """\
def {name}(h, x, n, k, state, log, given, sizes):
    t, row, total, items, w0, w1, w2 = 0, x[0], 0.0, [], 0, 0, 0
    if k: spare = h
"""


def counting(count, log):
    try:
        yield from range(count)
    finally:
        log.append("closed")


@contextlib.contextmanager
def noting(log):
    log.append("in")
    try:
        yield
    finally:
        log.append("out")


def new_scope():
    return {
        "torch": torch,
        "counting": counting,
        "noting": noting,
        "rng": random.Random(0),
        "weight": torch.arange(9.0).view(3, 3) % 4,
        "shifts": [lambda h: (h + 1) % 7, lambda h: h.flip(0), lambda h: h * h % 7],
        "is_odd": lambda h: h.sum().item() % 2 == 1,
    }


@dataclasses.dataclass(frozen=True)
class Block:
    clauses: tuple  # each is a heading, and a tuple of statements and blocks


def lines_of(body):
    for each in body or ["pass"]:
        if isinstance(each, str):
            yield each
            continue
        for heading, inner in each.clauses:
            yield heading
            yield from (f"    {line}" for line in lines_of(inner))


def smaller_than(body):
    for at, each in enumerate(body):
        yield body[:at] + body[at + 1 :]
        for index, (heading, inner) in enumerate(each.clauses if isinstance(each, Block) else ()):
            for less in smaller_than(inner):
                clauses = (*each.clauses[:index], (heading, less), *each.clauses[index + 1 :])
                yield (*body[:at], Block(clauses), *body[at + 1 :])


@dataclasses.dataclass
class Loops:
    inner: tuple
    outer: tuple
    seed: int
    calls: range

    floor = 0

    def source(self):
        text = ""
        for name, body in (("inner", self.inner), ("program", self.outer)):
            lines = [*lines_of(body), "return h, total, items"]
            text += HEADING.format(name=name) + "".join(f"    {line}\n" for line in lines)
        return text

    def describe(self, call):
        return f"{self.source()}#   seed {self.seed}, call {call}"

    def leading_to(self, call):
        return dataclasses.replace(self, calls=self.calls[: call + 1])

    def smaller(self):
        for field in ("outer", "inner"):
            for less in smaller_than(getattr(self, field)):
                yield dataclasses.replace(self, **{field: less})

    def run(self, wrap, mode):
        """Yields the outcome of each call of `wrap(program)`, made within the context `mode`."""
        scope, rng = new_scope(), random.Random(self.seed)
        exec(self.source(), scope)
        program = wrap(scope["program"])
        state = types.SimpleNamespace(count=0, last=None, sum=torch.zeros(3))
        torch.default_generator.manual_seed(self.seed)
        for _ in self.calls:
            h, x = torch.randint(7, (3,)).float(), torch.randint(7, (rng.randint(1, 6), 3)).float()
            n, k, log = rng.randint(0, 6), rng.randint(0, 2), []
            sizes = [rng.randint(0, 3) for _ in range(rng.randint(0, 4))]
            given = rng.choice([iter(sizes), counting(n, log)])
            total, items, raised = None, [], None
            try:
                with mode:
                    h, total, items = program(h, x, n, k, state, log, given, sizes)
            except Exception as error:
                stack = traceback.extract_tb(error.__traceback__)[1:]
                raised = summary_of(error), [(each.name, each.lineno) for each in stack]
            seen = {"h": h, "x": x, "last": state.last, "sum": state.sum.clone()}
            seen |= {f"items[{at}]": each for at, each in enumerate(items)}
            facts = {"exception": raised, "total": repr(total), "count": state.count}
            facts |= {"left": list(given), "log": log, "draw": scope["rng"].random()}
            yield Outcome(facts | {"grad mode": torch.is_grad_enabled()} | relations(seen), seen)


def write_body(rng, statements, depth=0, in_loop=False):
    def filled(text):
        return text.replace("$c", rng.choice(CONDITIONS)).replace("$w", f"w{depth}")

    body = []
    for _ in range(rng.randint(1, 3)):
        if depth == 3 or rng.random() > (0.7, 0.3, 0.15)[depth]:
            body.append(filled(rng.choice(statements + IN_LOOPS * in_loop)))
            continue
        is_loop = rng.random() < (0.35 if in_loop else 0.7)
        heading = filled(rng.choice(LOOPS if is_loop else BLOCKS))
        clauses = [(heading, write_body(rng, statements, depth + 1, in_loop or is_loop))]
        if sequel := rng.choice(SEQUELS.get(heading.split()[0].rstrip(":"), [""])):
            clauses.append((sequel, write_body(rng, statements, depth + 1, in_loop)))
        body.append(Block(tuple(clauses)))
    return tuple(body)


def write_loops(rng):
    plain = [each for each in STATEMENTS if "inner" not in each]
    calls = [each for each in STATEMENTS if "inner" in each]
    return Loops(
        inner=write_body(rng, plain),
        outer=write_body(rng, plain + 4 * calls),
        seed=rng.randrange(1000),
        calls=range(CALLS),
    )
