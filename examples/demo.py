"""Runs three models eagerly and compiled, and prints their agreement, warm-up and speed."""

import sys
import time
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from statistics import median
from typing import Any

import huggingface_hub
import torch
import transformers
from torch import Tensor, nn

import slipstream

SENTENCES = [  # as real requests do, they differ in length
    "The weather in Lisbon is lovely in the",
    "A good compiler stays out of your",
    "She opened the door, took off her coat and walked into the",
    "Thank you very",
    "The cat that lives next door fell asleep on top of the car again, and so we had to take the",
    "My favourite thing to eat for breakfast, on a cold day, is",
    "The President of the United",
    "If you miss the train to Edinburgh that leaves at half past six, there is another one at "
    "seven, but that stops at every station between here and the",
]
WARM_CALLS = 3
ROUNDS = 9
ROUND_SECONDS = 0.05
TOLERANCE = 1e-4  # as a share of the largest output

Inputs = dict[str, Any]


@dataclass
class Job:
    title: str
    model: nn.Module
    inputs: list[Inputs]  # the first few warm up, and the rest are checked and timed
    answer: Callable[[Any], Tensor]  # picks the tensor to compare from the model's output


def on_the_hub(name: str) -> bool:
    """Asks once. Without a network, `from_pretrained` would retry for a minute."""
    try:
        huggingface_hub.get_hf_file_metadata(huggingface_hub.hf_hub_url(name, "config.json"))
    except Exception:  # its type depends on the HTTP library that this release of the hub uses
        return False
    return True


def load(name: str, kind: Any, config: Any) -> tuple[str, nn.Module, list[Inputs]]:
    """A title, a model and its inputs. The model has random weights if the download fails."""
    cached_only = not on_the_hub(name)
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, local_files_only=cached_only)
        model = kind.from_pretrained(name, local_files_only=cached_only)
    except OSError:
        print(f"Cannot download {name} (offline?), so it runs with seeded random weights.")
        torch.manual_seed(0)
        inputs = [hash_words(sentence, config.vocab_size) for sentence in SENTENCES]
        return f"{name}, random weights", kind(config), inputs
    return name, model, [dict(tokenizer(sentence, return_tensors="pt")) for sentence in SENTENCES]


def hash_words(sentence: str, vocabulary: int) -> Inputs:
    """Does a tokenizer's job without its files."""
    words = [1 + zlib.crc32(word.encode()) % (vocabulary - 1) for word in sentence.split()]
    ids = torch.tensor([words])
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def sentence_encoder() -> Job:
    config = transformers.BertConfig(hidden_size=384, intermediate_size=1536, num_hidden_layers=6)
    loaded = load("sentence-transformers/all-MiniLM-L6-v2", transformers.BertModel, config)
    return Job(*loaded, answer=lambda output: output.last_hidden_state)


def language_model() -> Job:
    config = transformers.GPT2Config(n_layer=6)
    title, model, inputs = load("distilbert/distilgpt2", transformers.GPT2LMHeadModel, config)
    inputs = [tokens | {"use_cache": False} for tokens in inputs]
    return Job(title, model, inputs, answer=lambda output: output.logits)


class Policy(nn.Module):
    """Maps a robot's sensor readings to bounded motor commands."""

    def __init__(self) -> None:
        super().__init__()
        self.body = nn.Sequential(nn.Linear(17, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh())
        self.head = nn.Linear(64, 6)
        self.mean, self.spread = nn.Buffer(torch.randn(17)), nn.Buffer(torch.rand(17) + 0.5)

    def forward(self, readings: Tensor) -> Tensor:
        normalised = ((readings - self.mean) / self.spread).clamp(-5, 5)
        return 0.4 * self.head(self.body(normalised)).tanh()


def policy_network() -> Job:
    torch.manual_seed(0)
    inputs = [{"readings": torch.randn(1, 17)} for _ in range(8)]
    return Job("policy network", Policy(), inputs, answer=lambda output: output)


def seconds_for(model: nn.Module, inputs: list[Inputs]) -> float:
    start = time.perf_counter()
    for arguments in inputs:
        model(**arguments)
    return time.perf_counter() - start


def seconds_per_call(models: list[nn.Module], inputs: list[Inputs]) -> list[float]:
    """Medians over interleaved rounds, so that a busy machine slows each model alike."""
    batch = inputs * max(1, round(ROUND_SECONDS / seconds_for(models[0], inputs)))
    rounds = [[seconds_for(model, batch) / len(batch) for model in models] for _ in range(ROUNDS)]
    return [median(times) for times in zip(*rounds, strict=True)]


def duration(seconds: float) -> str:
    return f"{seconds * 1e6:.1f} us" if seconds < 1e-3 else f"{seconds * 1e3:.1f} ms"


@torch.no_grad()
def run(job: Job) -> bool:
    """Prints one model's figures, and returns whether compiled and eager agree."""
    eager = job.model.eval()
    seen, unseen = job.inputs[:WARM_CALLS], job.inputs[WARM_CALLS:]
    seconds_for(eager, seen)  # reads the weights from disk, so that neither side pays for it
    eager_warm_up = seconds_for(eager, seen)

    start = time.perf_counter()
    compiled = slipstream.compile(eager)
    seconds_for(compiled, seen)
    warm_up = time.perf_counter() - start

    want = torch.cat([job.answer(eager(**arguments)).flatten() for arguments in unseen])
    got = torch.cat([job.answer(compiled(**arguments)).flatten() for arguments in unseen])
    error = ((got - want).abs().max() / want.abs().max()).item()
    agrees = error <= TOLERANCE
    slow, fast = seconds_per_call([eager, compiled], unseen)
    stats = slipstream.stats(compiled)

    print(
        f"{job.title}\n"
        f"  agreement  {'yes' if agrees else 'NO'}: on new inputs, the largest difference is "
        f"{error:.1e} of the largest value\n"
        f"  warm-up    {duration(warm_up)} to compile and make {WARM_CALLS} calls, "
        f"which take eager {duration(eager_warm_up)}\n"
        f"  speed      {slow / fast:.2f}x: {duration(fast)} a call, and eager {duration(slow)}\n"
        f"  calls      {stats.replays} replayed, {stats.recordings} recorded, "
        f"{stats.fallbacks} fell back\n",
        flush=True,
    )
    return agrees


def main() -> int:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print(f"torch {torch.__version__}, threads: {torch.get_num_threads()}\n", flush=True)
    agreements = [run(make()) for make in (sentence_encoder, language_model, policy_network)]
    return 0 if all(agreements) else 1


if __name__ == "__main__":
    sys.exit(main())
