"""Whole training steps: zero_grad, forward, backward, clipping and the optimiser."""

import copy
import gc
import threading
import weakref
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim

import slipstream
from manual import ROOT
from support import assert_replays_like_eager, assert_same, replaying, warm
from training import (
    CLOSE,
    assert_one_transaction,
    assert_trains_like_eager,
    batch,
    mlp,
    state_of,
    train,
    transactions,
)


def plain_step(make_optimizer=optim.Adam, make_model=mlp, *, clip=False, set_to_none=True):
    model = make_model()
    optimizer = make_optimizer(model.parameters(), lr=0.01)

    def step(x, y):
        optimizer.zero_grad(set_to_none=set_to_none)
        loss = F.mse_loss(model(x), y)
        loss.backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        return loss.detach()

    return step, model, optimizer


OPTIMIZERS = {
    "sgd": optim.SGD,
    "momentum": partial(optim.SGD, momentum=0.9, nesterov=True, weight_decay=0.01),
    "adam": optim.Adam,
    "adamw": optim.AdamW,
    "rmsprop": partial(optim.RMSprop, momentum=0.5),
}


@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_step_is_one_plan(name, foreach):
    make = partial(OPTIMIZERS[name], foreach=foreach)
    assert_one_transaction(assert_trains_like_eager(partial(plain_step, make, clip=True)))


@pytest.mark.parametrize("name", ["momentum", "adam", "adamw"])
def test_fused_optimizers(name):
    step = assert_trains_like_eager(partial(plain_step, partial(OPTIMIZERS[name], fused=True)))
    assert "tanh_backward" in "".join(slipstream.explain(step).traces[-1].kernels)


@pytest.mark.parametrize("make", [partial(optim.Adam, amsgrad=True), optim.Adagrad, optim.NAdam])
def test_other_optimizers(make):
    assert_trains_like_eager(partial(plain_step, make))


@pytest.mark.parametrize("fused", [False, True])
def test_optimizers_that_torch_compile_has_patched(fused):
    torch.compile(lambda x: x + 1, backend="eager")(torch.ones(2))
    assert optim.Adam._init_group._torchdynamo_disable
    assert_trains_like_eager(partial(plain_step, partial(optim.Adam, fused=fused)))


def test_gradients_that_are_zeroed_and_kept():
    assert_one_transaction(assert_trains_like_eager(partial(plain_step, set_to_none=False)))


class Attend(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(6, 2, 8, dropout, "gelu", batch_first=True)

    def forward(self, x):
        return self.layer(x.view(2, -1, 6)).flatten(0, 1)[:, 1:4]


class Recur(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.cell = kind(6, 3)

    def forward(self, x):
        return self.cell(x[:, None])[0][:, 0]


MODELS = {
    "batch_norm": lambda: nn.Sequential(nn.Linear(6, 3, bias=False), nn.BatchNorm1d(3)),
    "dropout": lambda: nn.Sequential(nn.Dropout(0.2), nn.Linear(6, 3), nn.Dropout(0.3)),
    "in_place": lambda: nn.Sequential(
        nn.Linear(6, 8), nn.SiLU(True), nn.Linear(8, 3), nn.ReLU(True)
    ),
    "convolution": lambda: nn.Sequential(
        nn.Unflatten(1, (1, 2, 3)),
        nn.Conv2d(1, 3, 3, padding=1, bias=False),
        nn.BatchNorm2d(3),
        nn.ReLU(),
        nn.MaxPool2d((2, 3)),
        nn.Flatten(),
    ),
    "pool": lambda: nn.Sequential(nn.Linear(6, 6), nn.MaxPool1d(2)),
    "attention": partial(Attend, 0.0),
    "attention_dropout": partial(Attend, 0.1),
    "lstm": partial(Recur, nn.LSTM),
    "gru": partial(Recur, nn.GRU),
}


@pytest.mark.parametrize("name", MODELS)
def test_layers(name):
    make = partial(optim.SGD, momentum=0.9)
    assert_one_transaction(assert_trains_like_eager(partial(plain_step, make, MODELS[name])))


@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize(
    "schedule",
    [
        partial(optim.lr_scheduler.StepLR, step_size=7, gamma=0.5),
        partial(optim.lr_scheduler.CosineAnnealingLR, T_max=60),
        partial(optim.lr_scheduler.LambdaLR, lr_lambda=lambda n: 1 / (1 + n)),
        partial(optim.lr_scheduler.OneCycleLR, max_lr=0.01, total_steps=60),
    ],
)
def test_schedulers(schedule, inside):
    def run(compile):
        torch.manual_seed(0)
        step, _, optimizer = plain_step()
        scheduler = schedule(optimizer)

        def scheduled(x, y):
            return step(x, y), scheduler.step()

        compiled = compile(scheduled if inside else step)
        losses = []
        for index in range(40):
            losses.append(compiled(*batch(index)))
            if not inside:
                scheduler.step()
        return compiled, (losses, scheduler.get_last_lr())

    compiled, got = run(slipstream.compile(fullgraph=True))
    assert_same(got, run(lambda step: step)[1], **CLOSE)
    assert slipstream.stats(compiled).recordings <= 4
    assert slipstream.stats(compiled).replays >= 35
    assert_one_transaction(compiled)


def test_gradient_accumulation():
    def build():
        model = mlp()
        optimizer = optim.Adam(model.parameters())
        count = 0

        def step(x, y):
            nonlocal count
            loss = F.mse_loss(model(x), y) / 3
            loss.backward()
            count += 1
            if count % 3 == 0:
                optimizer.step()
                optimizer.zero_grad()
            return loss.item()

        return lambda x, y: torch.tensor(step(x, y)), model, optimizer

    step = assert_trains_like_eager(build, [batch(i) for i in range(30)], recordings=6)
    assert slipstream.stats(step).replays >= 23


def test_a_smaller_last_batch_is_fused_too():
    batches = [batch(i, rows=5 if i % 4 == 3 else 8) for i in range(16)]
    step = assert_trains_like_eager(plain_step, batches)
    usual, others = slipstream.explain(step).traces[1:]
    assert usual.ir.startswith("transaction")
    assert "give_history" in others.ir
    assert "transaction" in others.ir.partition("real call")[2]


def test_batches_of_every_size_settle():
    batches = [batch(i, rows=2 + i) for i in range(30)]
    assert_trains_like_eager(plain_step, batches, recordings=3)


def test_a_loss_weight_that_changes():
    def build():
        model = mlp()
        optimizer = optim.SGD(model.parameters(), lr=0.1)

        def step(x, y, weight):
            optimizer.zero_grad()
            out = model(x)
            (F.mse_loss(out, y) + weight * out.abs().mean() / (1 + weight)).backward()
            optimizer.step()

        return step, model

    assert_one_transaction(assert_trains_like_eager(build, [(*batch(i), i / 7) for i in range(8)]))


def test_a_changing_number_that_the_backward_pass_keeps():
    def build():
        model = mlp()

        def step(x, y, slope):
            model.zero_grad()
            F.leaky_relu(model(x) - y, slope).pow(2).sum().backward()

        return step, model

    step = assert_trains_like_eager(build, [(*batch(i), i / 7) for i in range(8)])
    (advice,) = slipstream.explain(step).traces[-1].advice
    assert advice.startswith("unfused-backward") and "aten::leaky_relu" in advice


@pytest.mark.parametrize("make_model", [mlp, MODELS["batch_norm"], MODELS["dropout"]])
def test_a_step_that_skips_on_nan(make_model):
    def build():
        model = make_model()
        optimizer = optim.Adam(model.parameters())

        def step(x, y):
            optimizer.zero_grad()
            loss = F.mse_loss(model(x), y)
            if torch.isnan(loss):
                return None
            loss.backward()
            optimizer.step()
            return loss.detach()

        return step, model, optimizer

    batches = [
        (x, y * float("nan") if i in (4, 9) else y)
        for i, (x, y) in enumerate(map(batch, range(16)))
    ]
    assert_trains_like_eager(build, batches, recordings=8)


def test_an_exit_hands_over_a_loss_that_can_run_backward():
    def build():
        model = MODELS["dropout"]()

        def step(x, y):
            model.zero_grad()
            loss = F.mse_loss(model(x), y)
            if y.mean() > 50:
                loss = loss.log()
            loss.backward()

        return step, model

    batches = [batch(i) for i in range(5)] + [(batch(5)[0], torch.full((8, 3), 99.0))]
    step = assert_trains_like_eager(build, batches)
    assert slipstream.stats(step).side_exits == 1


def test_a_loss_that_is_returned_undetached():
    def build():
        model = mlp()
        optimizer = optim.Adam(model.parameters())

        def step(x, y):
            optimizer.zero_grad()
            loss = F.mse_loss(model(x), y)
            loss.backward()
            optimizer.step()
            return loss

        return step, model, optimizer

    step = assert_trains_like_eager(build)
    with replaying(step):
        loss = step(*batch(0))
    assert_one_transaction(step)
    assert loss.grad_fn.name() == "MseLossBackward0"
    assert "grad_fn=<MseLossBackward0>" in repr(loss)
    with pytest.raises(RuntimeError, match="backward through the graph a second time"):
        loss.backward()


@pytest.mark.parametrize("case", ["retained", "nothing_saved", "another_head"])
def test_a_graph_that_can_still_be_used_is_built(case):
    def run(compile):
        weight = torch.linspace(-1, 1, 4, requires_grad=True)

        @compile
        def step(x):
            weight.grad = None
            loss = (weight + x).sum() if case == "nothing_saved" else (weight * x).sin().sum()
            loss.backward(retain_graph=case == "retained")
            return weight.cos().sum() if case == "another_head" else loss

        for index in range(5):
            step(torch.full((4,), index / 2)).backward()
        return step, weight.grad

    step, got = run(slipstream.compile(fullgraph=True))
    assert_same(got, run(lambda step: step)[1])
    assert slipstream.stats(step).replays >= 3


@pytest.mark.parametrize("make_leaf", ["argument", "detached", "attribute"])
def test_forces_from_an_energy(make_leaf):
    def build():
        model = mlp()
        optimizer = optim.SGD(model.parameters(), lr=0.1)

        def step(x, _):
            optimizer.zero_grad()
            if make_leaf == "attribute":
                x = x * 1
                x.requires_grad = True
            else:
                x = (x.detach() if make_leaf == "detached" else x).requires_grad_(True)
            (forces,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
            loss = (forces.norm(dim=1) - 1).square().mean()
            loss.backward()
            optimizer.step()
            return loss.detach(), forces.detach(), x.grad

        return step, model

    def fresh():
        return [batch(index) for index in range(8)]

    _, want = train(build, fresh(), lambda step: step)
    step, got = train(build, fresh(), slipstream.compile(fullgraph=True))
    assert_same(got, want, **CLOSE)
    assert slipstream.stats(step).replays >= 5
    assert "slipstream::backward" not in transactions(step)[0]
    assert "tanh_backward" in "".join(slipstream.explain(step).traces[-1].kernels)


def test_gradients_that_leave_with_a_graph():
    model = mlp()

    def forces(x):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(model(x).square().sum(), x, create_graph=True)[0]

    def second(fn):
        return torch.autograd.grad(fn(batch(1)[0]).square().sum(), model[0].weight)

    compiled = slipstream.compile(forces, fullgraph=True)
    warm(compiled, batch(0)[0])
    with replaying(compiled):
        assert_same(second(compiled), second(forces), **CLOSE)


def test_two_leaves_that_become_one():
    def fn(a, b):
        return torch.autograd.grad((a * b.sin()).sum(), a)

    compiled = slipstream.compile(fn, fullgraph=True)
    a, b = (torch.randn(3, requires_grad=True) for _ in range(2))
    warm(compiled, a, b)
    assert_same(compiled(a, a), fn(a, a))


@pytest.mark.parametrize("kind", ["tensor", "accumulated", "accumulator", "module"])
def test_a_hook_that_is_added_later_runs(kind):
    step, model, _ = plain_step()
    compiled = slipstream.compile(step)
    warm(compiled, *batch(0))
    seen = []
    weight = model[2].weight
    node = torch.autograd.graph.get_gradient_edge(weight).node
    register = {
        "tensor": weight.register_hook,
        "accumulated": weight.register_post_accumulate_grad_hook,
        "accumulator": node.register_hook,
        "module": model[2].register_full_backward_hook,
    }[kind]
    register(lambda *_: seen.append(1))
    before = slipstream.stats(compiled).replays
    for index in range(5):
        compiled(*batch(index))
    assert len(seen) == 5
    assert slipstream.stats(compiled).replays > before


def test_a_python_function_in_the_graph():
    class Reverse(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            return -gradient

    class Flip(nn.Module):
        def forward(self, x):
            return Reverse.apply(x)

    step = assert_trains_like_eager(
        partial(plain_step, optim.Adam, lambda: nn.Sequential(mlp(), Flip()))
    )
    assert "addcdiv_" in "".join(slipstream.explain(step).traces[-1].kernels)


def test_printing_between_forward_and_backward(capsys):
    def build():
        model = mlp()

        def step(x, y):
            loss = F.mse_loss(model(x), y)
            print(f"{loss.item():.2f}")
            loss.backward()

        return step, model

    assert_trains_like_eager(build)
    lines = capsys.readouterr().out.split()
    assert lines[:8] == lines[8:]


def test_sparse_gradients():
    def build():
        table = nn.Embedding(5, 3, sparse=True)
        optimizer = optim.SGD(table.parameters(), lr=0.1)

        def step(x, y):
            table(x[:, 0].abs().long()).sub(y).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()

        return step, table

    batches = [batch(index) for index in range(6)]
    assert_trains_like_eager(build, batches, fullgraph=False)


def test_an_error_in_a_step_leaves_what_eager_leaves():
    def eager(step):
        return step

    def run(compile):
        torch.manual_seed(0)
        model = MODELS["batch_norm"]()
        optimizer = optim.Adam(model.parameters())

        @compile
        def step(x, labels):
            optimizer.zero_grad()
            F.cross_entropy(F.dropout(model(x)), labels).backward()
            optimizer.step()

        for index in range(4):
            step(batch(index)[0], torch.arange(8) % 3)
        assert compile is eager or slipstream.stats(step).replays == 2
        with pytest.raises(IndexError, match="out of bounds"):
            step(batch(9)[0], torch.arange(8))
        return state_of([model, optimizer])

    assert_same(run(slipstream.compile(fullgraph=True)), run(eager), **CLOSE)


def test_a_step_keeps_no_model_alive():
    def step(model, optimizer, x):
        optimizer.zero_grad()
        loss = model(x).square().sum()
        loss.backward()
        optimizer.step()
        return loss

    compiled, model = slipstream.compile(step, fullgraph=True), mlp()
    warm(compiled, model, optim.SGD(model.parameters(), lr=0.1), batch(0)[0])
    other, weight = copy.deepcopy(model), weakref.ref(model[0].weight)
    del model
    gc.collect()
    assert weight() is None
    twin = copy.deepcopy(other)
    with replaying(compiled):
        for each, fn in ((other, compiled), (twin, step)):
            for _ in range(2):
                fn(each, optim.SGD(each.parameters(), lr=0.1), batch(1)[0])
    assert_same(other.state_dict(), twin.state_dict(), **CLOSE)


@pytest.mark.parametrize("create_graph", [False, True])
def test_a_compiled_module_whose_caller_runs_backward(create_graph):
    def run(compile):
        torch.manual_seed(0)
        model, seen = MODELS["convolution"](), []
        model[1].weight.register_hook(lambda gradient: seen.append(gradient.detach().clone()))
        model = compile(model)
        for index in range(4):
            x = batch(index)[0].requires_grad_()
            loss = model(x).square().sum()
            (gradient,) = torch.autograd.grad(loss, x, retain_graph=True, create_graph=create_graph)
            (loss + gradient.square().sum()).backward()
        return model, (seen, state_of([model]))

    model, got = run(slipstream.compile(fullgraph=True))
    assert_same(got, run(lambda model: model)[1], **CLOSE)
    assert slipstream.stats(model).replays >= 2


# ---- Writes to older tensors, in any program ----


def test_writes_are_fused():
    def update(position, speed, force):
        speed.mul_(0.9).add_(force, alpha=0.1)
        position += speed
        return position.sum()

    compiled = assert_replays_like_eager(update, lambda: tuple(torch.randn(50) for _ in range(3)))
    assert_one_transaction(compiled)
    assert transactions(compiled)[0].count("loop") == 1


def test_written_arguments_that_come_to_overlap():
    def update(a, b):
        a.add_(1)
        return b * 2

    compiled = slipstream.compile(update, fullgraph=True)
    warm(compiled, torch.zeros(4), torch.zeros(4))
    for start in (0, 2, 4):
        memory, twin = torch.arange(8.0), torch.arange(8.0)
        with replaying(compiled):
            got = compiled(memory[:4], memory[start : start + 4])
        assert_same((got, memory), (update(twin[:4], twin[start : start + 4]), twin))


def test_a_write_through_data_raises_no_version():
    def update(a, b):
        a.data.add_(1)
        b[:2].mul_(2).add_(1)

    compiled, a, b = slipstream.compile(update, fullgraph=True), torch.zeros(3), torch.zeros(3)
    for _ in range(4):
        compiled(a, b)
    assert (a._version, b._version) == (0, 8)
    assert_one_transaction(compiled)


def test_threads_never_draw_the_same_numbers():
    def draw(total):
        noise = torch.rand(1 << 17, dtype=torch.float64)
        total.add_(1)
        return noise[:4].clone()

    compiled, seen = slipstream.compile(draw, fullgraph=True), []
    warm(compiled, torch.zeros(1))

    def work():
        total = torch.zeros(1)
        seen.extend(compiled(total) for _ in range(40))
        assert total == 40

    threads = [threading.Thread(target=work) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(torch.cat(seen).unique()) == 3 * 40 * 4


@pytest.mark.parametrize("name", ["train_step", "transformer_step", "cnn_step"])
def test_two_hundred_steps_of_a_workload(name, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    from workloads import WORKLOADS

    def run(compile):
        torch.manual_seed(0)
        case = WORKLOADS[name].build()
        scheduler = optim.lr_scheduler.CosineAnnealingLR(case.optimizer, 200)
        step, losses = compile(case.fn), []
        for index in range(200):
            result = step(*case.inputs[index % len(case.inputs)])
            losses.append(result[0] if isinstance(result, tuple) else result)
            scheduler.step()
        return step, torch.stack(losses)

    step, got = run(slipstream.compile(fullgraph=True))
    want = run(lambda step: step)[1]
    assert_same(got, want, rtol=2e-3, atol=1e-4)
    assert slipstream.stats(step).recordings <= 4
    assert slipstream.stats(step).replays >= 195
    assert_one_transaction(step)
