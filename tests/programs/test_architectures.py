"""Transformers architectures, from small configs, are captured whole and match eager."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

import slipstream
from architectures import ARCHITECTURES, build
from support import assert_same, replaying

TOLERANCES = {"rtol": 1e-3, "atol": 1e-4}


def tensors_of(output):
    return [leaf for leaf in tree_leaves(output) if torch.is_tensor(leaf)]


@pytest.mark.parametrize("name", ARCHITECTURES)
@torch.no_grad()
def test_architecture(name):
    model, make_inputs = build(name)
    compiled = slipstream.compile(model, fullgraph=True)

    def check(batch):
        inputs = make_inputs(batch)
        assert_same(tensors_of(compiled(**inputs)), tensors_of(model(**inputs)), **TOLERANCES)

    for batch in (2, 2, 2, 3, 3, 2, 2, 2, 3):  # a loop over the length takes all these
        check(batch)
    with replaying(compiled):
        check(2), check(3)
    check(4)
