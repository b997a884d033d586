"""Calls of the overloads that PyTorch's samples do not reach, or reach only by chance."""

import torch
import torch.nn.functional as F
from torch import nn

from type_audit import aten_schemas, attempt, checks, typed_overloads


def plain_argument(argument, shape, dtype):
    tensor = lambda: torch.ones(shape, dtype=dtype)
    if argument.has_default_value():
        return argument.default_value
    return {
        "Tensor": tensor,
        "List[Tensor]": lambda: [tensor(), tensor()],
        "number": lambda: 2,
        "List[number]": lambda: [2, 3],
        "int": lambda: 1,
        "List[int]": lambda: [1],
        "float": lambda: 0.5,
        "bool": lambda: True,
    }.get(str(argument.type), lambda: None)()


def call_by_schema():
    """Most overloads accept the plainest value of each argument's type."""
    for name in typed_overloads():
        # A gradient's kernel trusts the sizes that it is given.
        if "backward" in name:
            continue
        base, _, overload = name.removeprefix("aten::").partition(".")
        op = getattr(getattr(torch.ops.aten, base), overload or "default")
        formals = aten_schemas()[name].arguments
        for shape in ((), (3, 4), (2, 3, 4, 5)):
            for dtype in (torch.float32, torch.int64):
                values = [(each, plain_argument(each, shape, dtype)) for each in formals]
                args = [value for each, value in values if not each.kwarg_only]
                attempt(
                    op, *args, **{each.name: value for each, value in values if each.kwarg_only}
                )


def run_quantised_products():
    x, weight = torch.ones(3, 64), torch.ones(32, 64, dtype=torch.int8)
    torch._int_mm(x.char(), weight.T)
    torch._weight_int8pack_mm(x, weight, torch.ones(32))
    nibbles = torch._convert_weight_to_int4pack_for_cpu(weight.int(), 1)
    torch._weight_int4pack_mm_for_cpu(x, nibbles, 32, torch.ones(2, 32, 2))


def train(layer, *inputs):
    outputs = layer(*inputs)
    outputs = outputs[0] if isinstance(outputs, tuple) else outputs
    outputs.sum().backward()


def run_layers():
    for batch in (1, 2):
        for cell in (nn.LSTMCell, nn.GRUCell):
            train(cell(3, 5, bias=batch == 1), torch.ones(batch, 3))
        for layers in (nn.LSTM, nn.GRU):
            for options in ({}, {"batch_first": True}, {"bidirectional": True, "num_layers": 2}):
                train(layers(3, 5, **options), torch.ones(7, batch, 3))
        query, key = (torch.ones(batch, heads, 5, 8, requires_grad=True) for heads in (4, 2))
        train(F.scaled_dot_product_attention, query, query, query, torch.ones(5, 5))
        train(lambda: F.scaled_dot_product_attention(query, key, key, enable_gqa=True))


@torch.no_grad()
def run_transformers():
    x, padding = torch.rand(2, 5, 8), torch.arange(10).view(2, 5) > 7
    attention = nn.MultiheadAttention(8, 2, batch_first=True).eval()
    for index, masks in enumerate([(None, None), (None, padding), (torch.eye(5) > 0, padding)]):
        options = {"activation": "gelu", "norm_first": True} if index % 2 else {}
        nn.TransformerEncoderLayer(8, 2, 12, batch_first=True, **options).eval()(x, *masks)
        attention(x, x, x, masks[1], index > 0, masks[0], index > 1)


def run_others():
    image = torch.rand(2, 3, 4, 5, requires_grad=True)
    torch.clip(image, 0, 1), torch.clip(image, max=image), image.detach().clone().clip_(min=0)
    for lower, upper in ((image, image[0]), (0.25, None)):
        image.detach().clone().clamp_(lower, upper)
    for shape in ((3, 1, 1, 1), (1, 1, 1, 5)):
        dim = 0 if shape[0] > 1 else 3
        train(torch._weight_norm, torch.rand(3, 2, 4, 5), torch.rand(shape).requires_grad_(), dim)
    torch.inverse(torch.eye(3).repeat(2, 1, 1))
    for count in (1, 2):
        train(F.rms_norm, image, image.shape[-count:], torch.rand(image.shape[-count:]))
        image.repeat_interleave(count, 1), image.repeat_interleave(count)
    for equation in ("abcd,abed->abce", "abcd,ecbf->fdea", "...i,...j->...ji", "abcd,dcef,bf->ae"):
        sizes = dict(zip("abcdefij.", (2, 3, 4, 5, 6, 7, 2, 3, 4), strict=True))
        terms = equation.partition("->")[0].split(",")
        torch.einsum(equation, *(torch.rand([sizes[label] for label in term]) for term in terms))


def run_seeds():
    call_by_schema()
    run_layers()
    run_quantised_products()
    run_transformers()
    run_others()
    checks.settle("an error in a seed")
