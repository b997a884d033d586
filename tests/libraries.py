"""Real code of other libraries replays, and gives what eager gives. `make test-libraries` runs it.

Each case builds a step twice from one seed. Only one of the two is compiled.
"""

import re
import subprocess
import sys

import pytest
import torch
from torch import nn

import slipstream
from support import assert_same

CALLS = 12
REPLAYED = 4  # of the last calls
ROUGHLY = {"rtol": 2e-3, "atol": 2e-4}
SMALL = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
CASES = {}


def case(build):
    """`build()` gives a function to compile, and one that makes its arguments."""
    CASES[build.__name__] = build
    return build


def training(module, loss_of):
    optimizer = torch.optim.SGD(module.parameters(), lr=1e-3)

    def step(*batch):
        optimizer.zero_grad()
        loss = loss_of(*batch)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def llama():
    import transformers

    config = transformers.LlamaConfig(**SMALL, intermediate_size=64, num_key_value_heads=2)
    return transformers.LlamaForCausalLM(config).eval()


def logits_of(model):
    return torch.no_grad()(lambda ids: model(ids).logits), lambda: (torch.randint(64, (2, 6)),)


@case
def einops_heads():
    from einops import einsum, rearrange, reduce

    def attend(x):
        heads = rearrange(x, "b t (h d) -> b h t d", h=2)
        scores = einsum(heads, heads, "b h i d, b h j d -> b h i j")
        return reduce(scores.softmax(-1) @ heads, "b h t d -> b (h d)", "mean")

    return attend, lambda: (torch.randn(2, 5, 8),)


@case
def peft_adapter():
    import peft

    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    return logits_of(peft.get_peft_model(llama(), config).eval())


@case
def torchao_int8_weights():
    import torchao.quantization as ao

    ao.quantize_(model := llama(), ao.Int8WeightOnlyConfig())
    return logits_of(model)


@case
def torchao_int8_activations():
    import torchao.quantization as ao

    ao.quantize_(layer := nn.Linear(64, 32), ao.Int8DynamicActivationInt8WeightConfig())
    return torch.no_grad()(lambda x: layer(x)), lambda: (torch.randn(2, 5, 64),)


@case
def diffusers_denoising():
    import diffusers

    net = diffusers.UNet2DModel(
        sample_size=8,
        layers_per_block=1,
        block_out_channels=(8, 8),
        norm_num_groups=4,
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
    ).eval()
    scheduler = diffusers.DDIMScheduler()
    scheduler.set_timesteps(50)
    times = iter(scheduler.timesteps)

    @torch.no_grad()
    def denoise(x, time):
        return scheduler.step(net(x, time).sample, time, x).prev_sample

    return denoise, lambda: (torch.randn(1, 3, 8, 8), next(times))


@case
def pyro_elbo():
    import pyro
    import pyro.distributions as dist
    from pyro.infer import Trace_ELBO
    from pyro.infer.autoguide import AutoNormal

    def model(x, y):
        slope = pyro.sample("slope", dist.Normal(torch.zeros(3), 1.0).to_event(1))
        noise = pyro.sample("noise", dist.HalfNormal(1.0))
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Normal(x @ slope, noise), obs=y)

    def batch():
        return torch.randn(10, 3), torch.randn(10)

    pyro.settings.set(module_local_params=True)
    elbo = Trace_ELBO()(model, AutoNormal(model))
    elbo(*batch())
    return training(elbo, elbo), batch


@case
def gpytorch_evidence():
    import gpytorch as gp

    class Process(gp.models.ExactGP):
        def __init__(self, x, y):
            super().__init__(x, y, gp.likelihoods.GaussianLikelihood())
            self.mean = gp.means.ConstantMean()
            self.kernel = gp.kernels.ScaleKernel(gp.kernels.RBFKernel())

        def forward(self, x):
            return gp.distributions.MultivariateNormal(self.mean(x), self.kernel(x))

    x, y = torch.linspace(0, 1, 12), torch.randn(12)
    model = Process(x, y)
    evidence = gp.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
    return training(model, lambda x, y: -evidence(model(x), y)), lambda: (x, y)


@case
def torchdiffeq_solution():
    from torchdiffeq import odeint

    net = nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 2))

    def loss(start):
        path = odeint(lambda t, y: net(y), start, torch.linspace(0, 1, 4), method="rk4")
        return path.square().mean()

    return training(net, loss), lambda: (torch.randn(5, 2),)


@case
def pyg_convolutions():
    from torch_geometric.nn import GATConv, GCNConv, global_mean_pool

    layers = nn.ModuleList([GCNConv(4, 8), GATConv(8, 4, heads=2)])
    edges, graphs = torch.randint(9, (2, 20)), torch.arange(9) // 3

    def loss(x):
        return global_mean_pool(layers[1](layers[0](x, edges).relu(), edges), graphs).square().sum()

    return training(layers, loss), lambda: (torch.randn(9, 4),)


@case
def stable_baselines_policy():
    import stable_baselines3

    policy = stable_baselines3.PPO("MlpPolicy", "CartPole-v1", seed=0, device="cpu").policy
    return torch.no_grad()(lambda observation: policy(observation)), lambda: (torch.randn(1, 4),)


@case
def gymnasium_rollout():
    import gymnasium

    env, policy = gymnasium.make("CartPole-v1"), nn.Linear(4, 2)
    env.reset(seed=0)

    @torch.no_grad()
    def step(observation):
        return torch.as_tensor(env.step(policy(observation).argmax().item())[0])

    return step, lambda: (torch.randn(4),)


def run(build, wrap):
    torch.manual_seed(0)
    step, make_args = build()
    step = wrap(step)
    for _ in range(CALLS):
        yield step, step(*make_args())


@pytest.mark.parametrize("name", CASES)
def test_a_library_replays(name):
    want = [result for _, result in run(CASES[name], lambda step: step)]
    replays = []
    for (compiled, got), result in zip(run(CASES[name], slipstream.compile), want, strict=True):
        assert_same(got, result, **ROUGHLY)
        replays.append(slipstream.stats(compiled).replays)
    report = slipstream.explain(compiled)
    assert replays[-1] - replays[-1 - REPLAYED] == REPLAYED, report
    assert any(trace.operators for each in (report, *report.callees) for trace in each.traces)


def test_lightning_trains_a_compiled_network():
    import lightning

    class Regression(lightning.LightningModule):
        def __init__(self, wrap):
            super().__init__()
            self.net = wrap(nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1)))

        def training_step(self, batch):
            guess = self.net(batch[0])
            self.node = guess.grad_fn.name()
            loss = nn.functional.mse_loss(guess, batch[1])
            self.log("loss", loss)
            return loss

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    def fit(wrap):
        torch.manual_seed(0)
        module = Regression(wrap)
        batches = [(torch.randn(6, 4), torch.randn(6, 1)) for _ in range(CALLS)]
        trainer = lightning.Trainer(max_epochs=1, accelerator="cpu", barebones=True)
        trainer.fit(module, torch.utils.data.DataLoader(batches, None))
        return module

    ours, theirs = fit(slipstream.compile), fit(lambda net: net)
    assert_same(list(ours.parameters()), list(theirs.parameters()), **ROUGHLY)
    assert slipstream.stats(ours.net).replays >= CALLS - 2
    assert ours.node == "SlipstreamBackward"


def test_the_trainer_of_transformers_trains_a_compiled_model(tmp_path):
    import transformers

    def fit(wrap):
        torch.manual_seed(0)
        config = transformers.BertConfig(**SMALL, intermediate_size=64)
        model = wrap(transformers.BertForSequenceClassification(config))
        data = [
            {"input_ids": torch.randint(64, (4 + index // 8,)), "labels": index % 2}
            for index in range(8 * CALLS)
        ]
        nodes = []

        class Trainer(transformers.Trainer):
            def compute_loss(self, *args, **kwargs):
                loss, outputs = super().compute_loss(*args, return_outputs=True, **kwargs)
                nodes.append(outputs.logits.grad_fn.name())
                return loss

        settings = transformers.TrainingArguments(
            tmp_path,
            num_train_epochs=1,
            use_cpu=True,
            save_strategy="no",
            train_sampling_strategy="sequential",
        )
        loss = Trainer(model, settings, train_dataset=data).train().training_loss
        return nodes[-1], (torch.tensor(loss), list(model.parameters()))

    (node, ours), (_, theirs) = fit(slipstream.compile), fit(lambda model: model)
    assert_same(ours, theirs, **ROUGHLY)
    assert node == "SlipstreamBackward"


TRAINER_SCRIPT = """
import sys, torch, transformers

torch.manual_seed(0)
config = transformers.BertConfig(
    vocab_size=64, hidden_size=32, num_hidden_layers=2, num_attention_heads=4, intermediate_size=64
)
model = transformers.BertForSequenceClassification(config)
data = [{"input_ids": torch.randint(64, (9,)), "labels": index % 2} for index in range(96)]
settings = transformers.TrainingArguments(
    "out", use_cpu=True, save_strategy="no", logging_steps=1, torch_compile=sys.argv[1] == "yes"
)
trainer = transformers.Trainer(model, settings, train_dataset=data)
trainer.train()
torch.save([each["loss"] for each in trainer.state.log_history[:-1]], sys.argv[1])
"""


def test_an_unchanged_trainer_script_replays(tmp_path):
    (tmp_path / "train.py").write_text(TRAINER_SCRIPT)
    for command in ["train.py", "no"], ["-m", "slipstream", "train.py", "yes"]:
        done = subprocess.run(
            [sys.executable, *command], cwd=tmp_path, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
    assert int(re.search(r"This process: 36 calls, (\d+) replays", done.stderr)[1]) >= 34
    assert torch.load(tmp_path / "yes") == pytest.approx(torch.load(tmp_path / "no"), abs=2e-4)
