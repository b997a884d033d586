"""A training run: a step with its optimisers, and what happens between the steps."""

import copy
import dataclasses

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm, weight_norm

from fuzz import steps
from fuzz.outcomes import Outcome, relations, summary_of

STEPS = 22
PARTS = {
    **dict.fromkeys(["a", "b", "frozen", "rare", "tied"], lambda: nn.Linear(8, 8)),
    "unused": lambda: nn.Parameter(torch.ones(3)),
    "norm": lambda: nn.LayerNorm(8),
    "batch": lambda: nn.BatchNorm1d(8, eps=1e-2),
    "table": lambda: nn.Embedding(8, 8, padding_idx=0),
    "bounded": lambda: nn.Embedding(8, 8, max_norm=1.0),
    "weighted": lambda: weight_norm(nn.Linear(8, 8)),
    "spectral": lambda: spectral_norm(nn.Linear(8, 8)),
    "cell": lambda: nn.GRUCell(8, 8),
    "lstm": lambda: nn.LSTM(8, 8),
    "conv": lambda: nn.Conv1d(1, 3, 3, padding=1),
    "attention": lambda: nn.MultiheadAttention(8, 2, dropout=0.1),
    "wide": lambda: nn.Linear(8, 8).double(),
    "halves": lambda: nn.ParameterList(nn.Parameter(each) for each in torch.randn(8, 2).unbind(1)),
    "gain": lambda: nn.Parameter(torch.tensor(1.0)),
    "q": lambda: nn.Parameter(torch.randn(8) / 4),
    "p": lambda: nn.Parameter(torch.randn(8) / 4),
}
USUAL_PARTS = ("a", "b", "unused", "table", "gain", "q", "p")


def new_scope(text):
    """The global names of a run, with a model that has the parts which `text` names."""
    m = nn.Module()
    for name, make in PARTS.items():
        if name in USUAL_PARTS or f"m.{name}" in text:
            setattr(m, name, make())
    shared = m.p.detach().numpy() if "shared" in text or "numpy" in text else None
    m.register_buffer("mean", torch.zeros(8))
    if hasattr(m, "tied"):
        m.tied.weight = m.table.weight
    if hasattr(m, "frozen"):
        m.frozen.requires_grad_(False)
    scope = {"torch": torch, "nn": nn, "F": F, "copy": copy, "m": m, "shared": shared}
    scope |= {"ema": copy.deepcopy(m).requires_grad_(False), "every": list(m.parameters())}
    return scope | {"log": [], "kept": [], "rows": 6, "label": None}


def frozen(value):
    if not torch.is_tensor(value):
        return value
    return value.detach().clone().requires_grad_(value.requires_grad)


def outcome_of(scope, result, raised):
    model = scope["m"]
    parameters = dict(model.named_parameters())
    seen = {"result": result, "log": torch.tensor(scope["log"])}
    seen |= parameters | dict(model.named_buffers())
    versions = {name: each._version for name, each in seen.items() if "." in name}
    seen |= {f"{name}.grad": each.grad for name, each in parameters.items()}
    seen |= {f"ema.{name}": each for name, each in scope["ema"].a.named_parameters()}
    seen |= {f"kept[{at}]": each for at, each in enumerate(scope["kept"][-3:])}
    for number, optimiser in enumerate(scope["opts"]):
        for at, state in enumerate(optimiser.state.values()):
            seen |= {f"opts[{number}].state[{at}].{key}": each for key, each in state.items()}
    facts = {"exception": raised, "versions": versions} | relations(seen)
    return Outcome(facts, {name: frozen(each) for name, each in seen.items()})


@dataclasses.dataclass
class Training:
    optimisers: list
    blocks: list
    loss: str
    zeroing: str  # the argument of `zero_grad`
    period: int  # backward passes for each update
    after_backward: list
    after_step: list
    events: list  # (call, statement)
    result: str
    calls: range

    floor = 1e-5  # differences below this are rounding

    def source(self):
        lines = ["h = m.a(x)", *self.blocks, f"loss = {self.loss}", "loss.backward()"]
        lines += self.after_backward
        update = ["for o in opts: o.step()", *self.after_step]
        zero = f"for o in opts: o.zero_grad({self.zeroing})"
        if self.period == 1:
            lines = [zero, *lines, *update]
        else:
            lines += [f"if t % {self.period} == 0:", *(f"    {line}" for line in [*update, zero])]
        lines.append(f"return {self.result}")
        return "def step(x, y, t):\n" + "".join(f"    {line}\n" for line in lines)

    def setup(self):
        shares = ["every[::2]", "every[1::2] + every[:1]"]
        if len(self.optimisers) == 1:
            shares = ["[{'params': every[:3], 'lr': 0.02}, {'params': every[3:]}]"]
        made = ", ".join(
            "torch.optim." + each.replace("(P", f"({share}")
            for each, share in zip(self.optimisers, shares)
        )
        schedule = "torch.optim.lr_scheduler.CosineAnnealingLR(opts[0], 40)"
        return f"opts = [{made}]\nschedule = {schedule}\n"

    def describe(self, call):
        events = [f"#   before call {at}: {text}" for at, text in self.events if at <= call]
        return "\n".join([self.setup() + self.source().rstrip(), *events])

    def leading_to(self, call):
        return dataclasses.replace(self, calls=self.calls[: call + 1])

    def smaller(self):
        for field in ("events", "after_step", "after_backward", "blocks", "optimisers"):
            items = getattr(self, field)
            for at in range(len(items) if field != "optimisers" or len(items) > 1 else 0):
                yield dataclasses.replace(self, **{field: items[:at] + items[at + 1 :]})
        for plain in (
            {"optimisers": steps.OPTIMISERS[:1]},
            {"loss": steps.LOSSES[2]},
            {"period": 1},
        ):
            if dataclasses.replace(self, **plain) != self:
                yield dataclasses.replace(self, **plain)

    def run(self, wrap, mode):
        """Yields the outcome of each call of `wrap(step)`, made within the context `mode`."""
        torch.default_generator.manual_seed(0)
        scope = new_scope(self.source() + str(self.events))
        exec(f"{self.setup()}{steps.SAVE}\n{self.source()}", scope)
        step = wrap(scope["step"])
        for t in self.calls:
            raised, result = [], None
            x, y = torch.randn(scope["rows"], 8), torch.randint(8, (scope["rows"],))
            if scope["label"]:
                y[0], scope["label"] = scope["label"], None
            for event in [text for at, text in self.events if at == t] + [None]:
                try:
                    with mode:
                        result = exec(event, scope) if event else step(x, y, t)
                except Exception as error:
                    raised.append(summary_of(error))
            yield outcome_of(scope, result, raised)


def write_training(rng):
    some = lambda items, most: rng.sample(items, rng.randint(0, most))
    return Training(
        optimisers=rng.sample(steps.OPTIMISERS, rng.choice([1, 1, 2])),
        blocks=some(steps.BLOCKS, 4),
        loss=rng.choice(steps.LOSSES),
        zeroing=rng.choice(["", "", "False"]),
        period=rng.choice([1, 1, 2, 3]),
        after_backward=some(steps.AFTER_BACKWARD, 2),
        after_step=some(steps.AFTER_STEP, 2),
        events=sorted((rng.randrange(4, 19), each) for each in some(steps.EVENTS, 4)),
        result=rng.choice(["loss", "loss.detach()", "h.detach()"]),
        calls=range(STEPS),
    )
