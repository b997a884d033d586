"""Generates text with a Hugging Face model, in eager and compiled."""

import argparse
import time

import torch
import transformers

import slipstream

PROMPTS = [
    "The weather in Lisbon is",
    "A good compiler",
    "She opened the door and",
    "In the year 1851,",
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder"
    )
    parser.add_argument("--tokens", type=int, default=32)
    args = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)

    # `generate` stays in CPython, and each forward that it calls replays.
    compiled = slipstream.compile(model)

    lengths = {"min_new_tokens": args.tokens, "max_new_tokens": args.tokens}
    outputs = {}
    for name, each in ("eager", model), ("compiled", compiled):
        start = time.perf_counter()
        outputs[name] = [
            each.generate(
                **tokenizer(prompt, return_tensors="pt"),
                **lengths,
                do_sample=False,
                pad_token_id=tokenizer.eos_token_id,
            )[0].tolist()
            for prompt in PROMPTS
        ]
        rate = len(PROMPTS) * args.tokens / (time.perf_counter() - start)
        print(f"{name}: {rate:.0f} tokens a second, warm-up included")

    for tokens in outputs["compiled"]:
        print(repr(tokenizer.decode(tokens)))
    print("The tokens are the same." if outputs["compiled"] == outputs["eager"] else "They differ.")
    print(slipstream.stats(compiled))


if __name__ == "__main__":
    main()
