"""MiniLM's forward alone, on the traffic of two serving jobs. The text is tokenised beforehand."""

import torch

from kit import Fn, Steps, batches, job, sentences
from serving import MINILM


def forward(compile: Fn, texts: list[str] | list[list[str]]) -> Steps:
    from transformers import AutoModel, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MINILM)
    model = compile(AutoModel.from_pretrained(MINILM))
    requests = [tokenizer(each, padding=True, return_tensors="pt") for each in texts]
    yield
    for request in requests:
        with torch.inference_mode():
            result = model(**request).last_hidden_state
        yield result


@job()
def forward_queries(compile: Fn) -> Steps:
    return forward(compile, sentences(200))


@job()
def forward_batches(compile: Fn) -> Steps:
    return forward(compile, batches(80, 8))
