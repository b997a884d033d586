"""Whole models are captured with fullgraph=True, and match eager."""

import inspect

import pytest
import torch
import transformers
from torch import nn

import slipstream
from support import assert_replays_like_eager, assert_same, replaying

TOLERANCES = {"rtol": 1e-4, "atol": 1e-5}
SMALL = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}


def tokens(length=6):
    return torch.randint(3, 64, (2, length))


def padded():
    return tokens(), torch.tensor([[1, 1, 1, 1, 1, 1], [1, 1, 1, 1, 0, 0]])


def llama():
    config = transformers.LlamaConfig(**SMALL, intermediate_size=48, num_key_value_heads=2)
    return transformers.LlamaForCausalLM(config)


def bert():
    return transformers.BertModel(transformers.BertConfig(**SMALL, intermediate_size=48))


def gpt2():
    config = transformers.GPT2Config(**SMALL, bos_token_id=0, eos_token_id=0)
    return transformers.GPT2LMHeadModel(config)


def t5():
    config = transformers.T5Config(vocab_size=64, d_model=32, d_kv=8, d_ff=48, num_layers=2)
    return transformers.T5ForConditionalGeneration(config)


def cache_tensors(cache):
    return [(layer.keys, layer.values) for layer in cache.layers]


@pytest.mark.parametrize("training", [False, True], ids=["eval", "train"])
@pytest.mark.parametrize("build", [llama, bert, gpt2, t5])
def test_transformer_forward(build, training):
    model = build().train(training)

    def forward(ids, mask):
        extra = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
        return model(input_ids=ids, attention_mask=mask, **extra)[0]

    with torch.set_grad_enabled(training):
        assert_replays_like_eager(forward, padded, **TOLERANCES)


def test_a_mask_without_padding_takes_its_own_branch():
    model = bert().eval()
    compiled = slipstream.compile(model, fullgraph=True)
    ids, mask = padded()
    with torch.no_grad():
        for _ in range(3):
            compiled(ids, mask), compiled(ids, torch.ones_like(mask))
        for given in mask, torch.ones_like(mask), mask:
            with replaying(compiled):
                assert_same(compiled(ids, given), model(ids, given), **TOLERANCES)


@pytest.mark.parametrize("build", [llama, gpt2])
def test_decode_step_on_an_existing_cache(build):
    model = build().eval()
    compiled = slipstream.compile(model, fullgraph=True)
    parameters = inspect.signature(model.forward).parameters
    cache_name = "cache" if "cache" in parameters else "past_key_values"

    def step(target, seed):
        torch.manual_seed(seed)
        cache = target(tokens(), use_cache=True)[1]
        output = target(tokens(1), use_cache=True, **{cache_name: cache})
        assert output[1] is cache
        return output.logits, cache_tensors(cache)

    with torch.no_grad():
        step(compiled, 0), step(compiled, 1)
        with replaying(compiled):
            got = step(compiled, 2)
        assert_same(got, step(model, 2), **TOLERANCES)


def test_generate_gives_eagers_tokens():
    model = llama().eval()
    compiled, prompt = slipstream.compile(model), tokens()
    options = {"max_new_tokens": 4, "do_sample": False, "pad_token_id": 0}
    compiled.generate(prompt, **options), compiled.generate(prompt, **options)
    with replaying(compiled):
        got = compiled.generate(prompt, **options)
    assert_same(got, model.generate(prompt, **options))


def test_policy_with_validated_distributions():
    body = nn.Sequential(nn.Linear(5, 16), nn.Tanh(), nn.Linear(16, 3))

    def act(observation):
        logits = body(observation)
        choice = torch.distributions.Categorical(logits=logits)
        normal = torch.distributions.Normal(logits, 0.5)
        action, push = choice.sample(), normal.sample()
        return action, choice.log_prob(action), choice.entropy(), normal.log_prob(push)

    with torch.no_grad():
        assert_replays_like_eager(act, lambda: (torch.randn(4, 5),), **TOLERANCES)


LAYERS = {
    "attention": lambda: nn.TransformerEncoderLayer(8, 2, 16, batch_first=True),
    "gru": lambda: nn.GRU(8, 4),
    "lstm": lambda: nn.LSTM(8, 4, num_layers=2),
    "convolution": lambda: nn.Sequential(nn.Conv1d(3, 4, 3), nn.BatchNorm1d(4), nn.ReLU(True)),
    "sliced": lambda: nn.Sequential(nn.GroupNorm(1, 3), nn.PReLU(), nn.Flatten())[1:],
}


@pytest.mark.parametrize("name", LAYERS)
def test_standard_layers(name):
    with torch.no_grad():
        layer = LAYERS[name]().eval()
        assert_replays_like_eager(layer, lambda: (torch.randn(2, 3, 8),), **TOLERANCES)


@torch.no_grad()
def test_a_llama_serves_many_shapes_with_few_recordings():
    model = llama().eval()
    compiled = slipstream.compile(model, fullgraph=True)
    shapes = [(batch, length) for length in range(1, 16) for batch in (2, 1, 3, 5)][:58]
    for shape in shapes:
        ids = torch.randint(3, 64, shape)
        assert_same(compiled(ids).logits, model(ids).logits, **TOLERANCES)
    counts = slipstream.stats(compiled)
    assert counts.recordings <= 5 and counts.fallbacks <= 1


SEARCHES = {"greedy": {}, "sampling": {"do_sample": True}, "beams": {"num_beams": 3}}


@pytest.mark.parametrize("search", SEARCHES)
@pytest.mark.parametrize("whole", [False, True], ids=["forward", "generate"])
def test_generation_with_a_growing_cache(search, whole):
    model = gpt2().eval()
    compiled = slipstream.compile(model.generate if whole else model)

    def check(length):
        prompt, results = tokens(length), []
        for generate in (compiled if whole else compiled.generate, model.generate):
            torch.manual_seed(length)
            options = {"min_new_tokens": 8, "max_new_tokens": 8, "pad_token_id": 0}
            results.append(generate(prompt, **options, **SEARCHES[search]))
        assert_same(*results)

    def replays():
        report = slipstream.explain(compiled)
        return max(each.stats.replays for each in (report, *report.callees))

    for length in (3, 5, 4, 3):
        check(length)
    report = slipstream.explain(compiled)
    assert max(each.stats.recordings for each in ([report] if whole else report.callees)) <= 5
    for length in (5, 4, 3, 5, 4):  # the loop of `generate` settles later than its `forward`
        check(length)
    before = replays()
    check(6)
    assert replays() - before >= 7  # each token after the first
