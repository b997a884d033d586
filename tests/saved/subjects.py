"""Models that are saved and loaded. Each gives a callable, calls to record, and calls to check."""

import torch
import torch.nn.functional as F
from torch import nn

SUBJECTS = {}


def subject(build):
    SUBJECTS[build.__name__] = build
    return build


def tokens(rows, length, vocabulary=50):
    return torch.randint(vocabulary, (rows, length))


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))

    def forward(self, observation, temperature):
        if observation.sum() > 0:
            return (self.net(observation) / temperature).softmax(-1), len(observation)
        return -self.net(observation), 0


@subject
def policy():
    def calls(*rows):
        return [(sign * torch.rand(n, 4), 0.5 * n) for n in rows for sign in (1, -1)]

    return Policy(), calls(2, 3), calls(1, 7, 5)


class Recurrent(nn.Module):
    """One part of its state is written in place, and the other is replaced."""

    def __init__(self):
        super().__init__()
        self.cell = nn.GRUCell(3, 5)
        self.register_buffer("hidden", torch.zeros(1, 5))
        self.register_buffer("steps", torch.zeros((), dtype=torch.long))

    def forward(self, chunk):
        self.steps += 1
        self.hidden = self.cell(chunk.mean(0, keepdim=True), self.hidden)
        return self.hidden * self.steps


@subject
def recurrent():
    def calls(*lengths):
        return [(sign * torch.rand(n, 3),) for n in lengths for sign in (1, -1)]

    return Recurrent(), calls(2, 3), calls(9, 4, 6)


class Mixture(nn.Module):
    """A little of everything, in a few kilobytes."""

    def __init__(self):
        super().__init__()
        self.words, self.norm = nn.Embedding(50, 8), nn.LayerNorm(8)
        self.image = nn.Conv2d(2, 4, 3, padding=1).to(memory_format=torch.channels_last)
        self.statistics = nn.BatchNorm2d(4)

    def forward(self, ids, picture):
        heads = self.norm(self.words(ids)).unflatten(-1, (2, 4)).transpose(1, 2)
        mixed = F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
        seen = F.max_pool2d(self.statistics(self.image(picture)).relu_(), 2).mean((2, 3))
        first, second = (mixed + seen[:, None, None]).chunk(2, -1)
        scores = torch.cat([second, first.masked_fill(first < 0, -torch.inf)], -1).softmax(-1)
        places = torch.arange(ids.shape[1]) * torch.tensor([1.5]) ** 2
        return {"scores": scores[:, :, -1], "rare": ids[ids > 40], "rest": [places.double(), None]}


@subject
def mixture():
    def calls(*sizes):
        return [(tokens(n, n + 2), torch.randn(n, 2, 2 * n, 6)) for n in sizes]

    return Mixture(), calls(2, 3), calls(1, 5, 4)


@subject
def minilm():
    import transformers

    config = transformers.BertConfig(
        vocab_size=50, hidden_size=384, num_hidden_layers=6, intermediate_size=1536
    )
    model = transformers.BertModel(config)

    def calls(*sizes):
        padded = lambda rows, length: (torch.arange(length) < length - 1).long().repeat(rows, 1)
        return [(tokens(*each), padded(*each)) for each in sizes]

    return model, calls((2, 5), (3, 7)), calls((4, 9), (2, 17))


@subject
def resnet18():
    import transformers

    config = transformers.ResNetConfig(
        layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512], num_labels=10
    )

    def calls(*sizes):
        return [(torch.randn(count, 3, side, side + 8),) for count, side in sizes]

    model = transformers.ResNetForImageClassification(config)
    return model, calls((1, 32), (2, 40)), calls((3, 64), (1, 48))


class Decoder(nn.Module):
    def __init__(self):
        import transformers

        super().__init__()
        sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4}
        config = transformers.LlamaConfig(
            vocab_size=50, num_hidden_layers=2, num_key_value_heads=2, **sizes
        )
        self.model, self.new_cache = (
            transformers.LlamaForCausalLM(config),
            transformers.DynamicCache,
        )

    def forward(self, ids, past):
        cache = self.new_cache()
        for layer, (keys, values) in enumerate(past):
            cache.update(keys, values, layer)
        logits = self.model(ids, None, None, cache).logits
        return logits, [(layer.keys, layer.values) for layer in cache.layers]


@subject
def decode_step():
    def calls(*lengths):
        past = lambda n: [(torch.randn(1, 2, n, 8), torch.randn(1, 2, n, 8)) for _ in range(2)]
        return [(tokens(1, 1), past(n)) for n in lengths]

    return Decoder(), calls(3, 4), calls(5, 6, 30)
