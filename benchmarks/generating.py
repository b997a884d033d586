"""Times one Python thread and two, each generating text with one compiled language model.

Each has one intra-op thread, so with two idle cores the best possible ratio is 2.
"""

import argparse
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median

import torch
from transformers import AutoModelForCausalLM, PreTrainedModel

import slipstream

ROUNDS = 5
PROMPT_TOKENS = 16
NEW_TOKENS = 32


def generate(model: PreTrainedModel, prompt: torch.Tensor) -> torch.Tensor:
    return model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        min_new_tokens=NEW_TOKENS,
        max_new_tokens=NEW_TOKENS,
        do_sample=False,
        pad_token_id=0,
    )


def tokens_per_second(model: PreTrainedModel, prompts: list[torch.Tensor]) -> float:
    """Each prompt has a thread of its own."""
    with ThreadPoolExecutor(len(prompts), initializer=torch.set_num_threads, initargs=(1,)) as pool:
        start = time.perf_counter()
        list(pool.map(lambda prompt: generate(model, prompt), prompts))
        return len(prompts) * NEW_TOKENS / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    name = parser.parse_args().model
    torch.set_num_threads(1)
    torch.manual_seed(0)
    eager = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    prompts = list(torch.randint(1, eager.config.vocab_size, (2, 1, PROMPT_TOKENS)))
    compiled = slipstream.compile(eager)
    for prompt in prompts * 2:
        assert generate(compiled, prompt).equal(generate(eager, prompt))
    for label, model in (("eager", eager), ("slipstream", compiled)):
        rounds = [[tokens_per_second(model, prompts[:n]) for n in (1, 2)] for _ in range(ROUNDS)]
        one, two = map(median, zip(*rounds, strict=True))
        print(
            f"{label}: {one:.1f} tokens a second on one thread, {two:.1f} on two, {two / one:.2f}x"
        )
    print(slipstream.stats(compiled))


if __name__ == "__main__":
    main()
