"""Jobs of training.py in which the optimiser is compiled as well as the model."""

from kit import Fn, Steps, job, train
from training import GPT, classify, labelled, next_token, residual_mlp, text


@job(compared=5)
def mlp_both(compile: Fn) -> Steps:
    return train(compile, "both", residual_mlp(), classify, labelled(600, 64, 32))


@job(compared=5)
def gpt_both(compile: Fn) -> Steps:
    return train(compile, "both", GPT(4, 128, 0.1), next_token, text(12, [64] * 40))
