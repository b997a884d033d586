"""Races a Hugging Face language model, through `generate`, with llama.cpp on the same weights.

Each round has a prompt of a length that no contender has seen. It is run to its first token, and
then again to 64 more. The difference is the time of decoding, which is greedy on every side.
"""

import argparse
import random
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import gguf
import llama_cpp
import numpy as np
import torch
from torchao.quantization import Int8WeightOnlyConfig, quantize_
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

import slipstream
from shares import peaks

Generate = Callable[[list[int], int], object]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FORMATS = {
    "float32": gguf.GGMLQuantizationType.F32,
    "bfloat16": gguf.GGMLQuantizationType.BF16,
    "int8": gguf.GGMLQuantizationType.Q8_0,
}
WARM_LENGTHS = (40, 41, 42)
LENGTHS = range(56, 73)
NEW_TOKENS = 64
SCORED_TOKENS = 256


def load(name: str, kind: str) -> PreTrainedModel:
    dtype = torch.bfloat16 if kind == "bfloat16" else torch.float32
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    if kind == "int8":
        quantize_(model, Int8WeightOnlyConfig())
    return model


def write_gguf(name: str, kind: str, path: Path) -> None:
    """It has no vocabulary, and its heads are not permuted, so it serves only for timing."""
    model = load(name, "float32")
    config = model.config
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("no_vocab")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for key, weight in model.named_parameters():
        stored = FORMATS[kind if weight.dim() == 2 else "float32"]
        data = gguf.quantize(weight.detach().numpy(), stored)
        writer.add_tensor(names.get_name(key, try_suffixes=[".weight"]), data, raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def through_llama_cpp(path: Path) -> Generate:
    threads = torch.get_num_threads()
    model = llama_cpp.Llama(str(path), n_threads=threads, n_threads_batch=threads, verbose=False)

    def generate(prompt: list[int], count: int) -> None:
        model.reset()
        for _ in range(count):
            model.eval(prompt)
            logits = llama_cpp.llama_get_logits_ith(model.ctx, -1)
            prompt = [int(np.ctypeslib.as_array(logits, [model.n_vocab()]).argmax())]

    return generate


def through_generate(model: PreTrainedModel) -> Generate:
    def generate(prompt: list[int], count: int) -> object:
        ids = torch.tensor([prompt])
        return model.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, eos_token_id=None
        )

    return generate


def speeds(generate: Generate, prompt: list[int]) -> tuple[float, float]:
    """Tokens a second, for the prompt and for decoding."""
    times = []
    for count in (1, 1 + NEW_TOKENS):
        start = time.perf_counter()
        generate(prompt, count)
        times.append(time.perf_counter() - start)
    return len(prompt) / times[0], NEW_TOKENS / (times[1] - times[0])


@torch.no_grad()
def perplexity(model: PreTrainedModel, tokens: list[int]) -> float:
    """The first half is one prompt, and the rest is fed a token at a time."""
    ids, cache, logits = torch.tensor([tokens]), None, []
    half = len(tokens) // 2
    for part in ids[:, :-1].split([half] + [1] * (len(tokens) - half - 1), 1):
        result = model(part, past_key_values=cache)
        cache = result.past_key_values
        logits.append(result.logits[0].float())
    return torch.nn.functional.cross_entropy(torch.cat(logits), ids[0, 1:]).exp().item()


def race(name: str, kind: str, rounds: int, with_eager: bool, bandwidth: float) -> None:
    text = Path(__file__).parents[1].joinpath("LICENSE").read_text()
    tokens = AutoTokenizer.from_pretrained(name)(" ".join(text.split())).input_ids
    model = load(name, kind)
    compiled = slipstream.compile(model)
    with tempfile.TemporaryDirectory() as folder:
        write_gguf(name, kind, path := Path(folder, "model.gguf"))
        sides = {"slipstream": through_generate(compiled), "llama.cpp": through_llama_cpp(path)}
        weight_bytes = path.stat().st_size
    for generate in sides.values():
        for length in WARM_LENGTHS:
            generate(tokens[:length], 4)
    if with_eager:
        sides["eager"] = through_generate(model)
    seen: dict[str, list[tuple[float, float]]] = {side: [] for side in sides}
    for length in random.Random(0).sample(LENGTHS, rounds):
        for side, generate in sides.items():
            if side != "eager" or not seen[side]:
                seen[side].append(speeds(generate, tokens[:length]))
    for side, pairs in seen.items():
        prompt, decoding = map(median, zip(*pairs, strict=True))
        print(
            f"{kind:<9} {side:<11} prompt {prompt:6.1f}, decoding {decoding:5.1f} tokens a second, "
            f"{decoding * weight_bytes / bandwidth:.0%} of one core's bandwidth"
        )
    ratios = np.median(np.divide(seen["slipstream"], seen["llama.cpp"]), 0)
    print(f"{kind:<9} over llama.cpp: prompt {ratios[0]:.2f}x, decoding {ratios[1]:.2f}x")
    if with_eager:
        ours, theirs = (perplexity(each, tokens[:SCORED_TOKENS]) for each in (compiled, model))
        print(f"{kind:<9} perplexity {ours:.4f}, eager's {theirs:.4f}: {ours / theirs - 1:+.3%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", default=list(FORMATS), help=", ".join(FORMATS))
    parser.add_argument("--model", default=MODEL, help="one with Llama's architecture")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--eager", action="store_true", help="also its speed and its perplexity")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    _, bandwidth = peaks()
    print(f"One core reads {bandwidth / 1e9:.1f} GB/s")
    for kind in args.types:
        race(args.model, kind, args.rounds, args.eager, bandwidth)


if __name__ == "__main__":
    main()
