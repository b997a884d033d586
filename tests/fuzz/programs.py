"""A program of operators, with the calls that are made to it."""

import dataclasses
import re

import torch
from torch.utils.checkpoint import checkpoint

from fuzz.inputs import make_inputs
from fuzz.outcomes import Outcome, relations, summary_of
from fuzz.scope import new_scope

LOSS = "loss = sum((t * t.detach().cos()).sum() for t in out if t.requires_grad)"
DETACH = "out = [t.detach() for t in out]"
LEAVES = "leaves = [t for t in [{names}] if t.requires_grad]"

# How a program ends, for each way of taking gradients.
ENDINGS = {
    "": [],
    "inside": [LOSS, "loss.backward()", DETACH],
    "twice": [LOSS, "loss.backward(retain_graph=True)", "loss.backward()", DETACH],
    "grad": [LOSS, LEAVES, "out = torch.autograd.grad(loss, leaves, allow_unused=True)"],
    "second": [
        LOSS,
        LEAVES,
        "out = torch.autograd.grad(loss, leaves, allow_unused=True, create_graph=True)",
        "sum(g.square().sum() for g in out if g is not None).backward()",
        "out = [g.detach() for g in out if g is not None]",
    ],
}


def loss_of(out):
    return sum((t * t.detach().cos()).sum() for t in out if t.requires_grad)


def twice(out, leaves):
    loss_of(out).backward(retain_graph=True)
    loss_of(out[:1]).backward()
    loss_of(out).backward()


def one_at_a_time(out, leaves):
    for leaf in leaves[:3]:
        loss_of(out).backward(inputs=[leaf])


def hooked(out, leaves):
    hook = lambda gradient: None if gradient is None else gradient * 2 + 1
    targets = [t for t in out if t.grad_fn] + leaves
    handles = [t.register_hook(hook) for t in targets]
    found = torch.autograd.grad(loss_of(out[:1]), targets, allow_unused=True)
    for handle in handles:
        handle.remove()
    return found


def second_order(out, leaves):
    found = torch.autograd.grad(loss_of(out), leaves, allow_unused=True, create_graph=True)
    sum(g.square().sum() for g in found if g is not None).backward()


def after_a_write(out, leaves):
    loss = loss_of([t * 1 for t in out])
    with torch.no_grad():
        (out + leaves)[len(out[0].shape) % (len(out) + 1)].mul_(1)
    loss.backward()


def checkpointed(program):
    first = lambda *args: program(*args)[0]
    return lambda *args: [checkpoint(first, *args, use_reentrant=False) * 2]


# The ways in which a caller takes gradients. One may give further tensors to compare.
OUTSIDE = {
    "a sum's backward": lambda out, leaves: sum(t.sum() for t in out if t.requires_grad).backward(),
    "the first result's backward": lambda out, leaves: loss_of(out[:1]).backward(),
    "checkpointed": twice,
    "checkpointed, to second order": second_order,
    **{way.__name__: way for way in (twice, one_at_a_time, hooked, second_order, after_a_write)},
}


def renamed(texts, old, new):
    return [re.sub(rf"\b{old}\b", new, each) for each in texts]


@dataclasses.dataclass
class Program:
    inputs: list
    lines: list
    results: list
    calls: list
    backward: str  # a key of ENDINGS or of OUTSIDE
    weights: list  # (name, shape) of those that the first call needs

    floor = 0  # differences below this are rounding

    def source(self):
        names = ", ".join(spec.name for spec in self.inputs)
        ending = [line.format(names=names) for line in ENDINGS.get(self.backward, [])]
        lines = [*self.lines, f"out = [{', '.join(self.results)}]", *ending, "return out"]
        return f"def program({names}, n, k):\n" + "".join(f"    {line}\n" for line in lines)

    def describe(self, call):
        near = [f"call {at}: {self.calls[at]}" for at in sorted({0, max(call - 1, 0), call})]
        notes = [*self.inputs, *near] + [f"and then {self.backward}"] * (self.backward in OUTSIDE)
        return self.source() + "\n".join(f"#   {each}" for each in notes)

    def leading_to(self, call):
        """With only the calls that eager needs for the outcome of this one, which comes last."""
        first = 0 if "batch_norm" in self.source() else call
        return dataclasses.replace(self, calls=self.calls[first : call + 1])

    def smaller(self):
        for at in reversed(range(len(self.lines))):
            lines = self.lines[:at] + self.lines[at + 1 :]
            name = self.lines[at].split(" = ")[0]
            uses = (re.search(rf"\b{name}\b", each) for each in lines + self.results)
            if not re.fullmatch(r"v\d+", name) or not any(uses):
                yield dataclasses.replace(self, lines=lines)
                continue
            for other in dict.fromkeys(re.findall(r"\b(?:v\d+|x\d)\b", self.lines[at])[1:]):
                results = renamed(self.results, name, other)
                yield dataclasses.replace(self, lines=renamed(lines, name, other), results=results)
        for at in range(len(self.results) if len(self.results) > 1 else 0):
            yield dataclasses.replace(self, results=self.results[:at] + self.results[at + 1 :])
        if self.backward:
            yield dataclasses.replace(self, backward="")

    def run(self, wrap, mode):
        """Yields the outcome of each call of `wrap(function)`, made within the context `mode`."""
        scope = new_scope(bool(self.backward))
        for name, shape in self.weights:
            scope[name].make(shape)
        exec(self.source(), scope)
        is_checkpointed = self.backward.startswith("checkpointed")
        function = wrap(checkpointed(scope["program"]) if is_checkpointed else scope["program"])
        names = [spec.name for spec in self.inputs]
        for call in self.calls:
            tensors, bases = make_inputs(self.inputs, call)
            torch.default_generator.manual_seed(call.seed)
            more = out = []
            try:
                with mode:
                    out = list(function(*tensors, call.n, call.k))
                    if self.backward in OUTSIDE:
                        given = [*tensors, *scope["W"].values()]
                        leaves = [t for t in given if t.requires_grad and t.is_leaf]
                        more = OUTSIDE[self.backward](out, leaves) or []
                raised, has_gradients = None, True
            except Exception as error:
                # A pass that raises has given some gradients, and a fused one gives them later.
                has_gradients = not out
                out, raised = [], summary_of(error)
            seen = {f"out[{at}]": each for at, each in enumerate(out)} | dict(zip(names, tensors))
            facts = {"exception": raised, "versions": [each._version for each in tensors]}
            facts |= relations(seen)
            seen |= {f"gradient {at}": g if g is None else g.flatten() for at, g in enumerate(more)}
            seen |= {f"memory of {name}": each for name, each in zip(names, bases)}
            weights = {f"{name}{shape}": w for name in "WV" for shape, w in scope[name].items()}
            seen |= {name: w.detach().clone() for name, w in weights.items() if w.dim() == 1}
            for name, leaf in [*zip(names, tensors), *weights.items()]:
                if leaf.requires_grad and leaf.is_leaf:
                    seen[f"{name}.grad"], leaf.grad = leaf.grad if has_gradients else None, None
            yield Outcome(facts, seen)
