"""Dropout's masks, which a replay draws itself from PyTorch's generator."""

import pytest
import torch
import torch.nn.functional as F

import slipstream
from plans import boxed_calls
from support import assert_replays_like_eager, assert_same, replaying, warm

LAYOUTS = {
    "one": lambda: torch.randn(()),
    "short": lambda: torch.randn(5),
    "many_renewals": lambda: torch.randn(37, 101),
    "permuted": lambda: torch.randn(3, 5, 7).permute(1, 2, 0),
    "gaps": lambda: torch.randn(9, 8).t()[::2],
    "expanded": lambda: torch.randn(4, 1, 3).expand(4, 6, 3),
    "float64": lambda: torch.randn(7, 9, dtype=torch.float64),
}


def drawn_both_ways(compiled, fn, *args, skipped=0):
    found = []
    for each in (compiled, fn):
        torch.manual_seed(3)
        torch.rand(skipped)  # each takes half as much of the stream as a toss
        found.append((each(*args), torch.get_rng_state()))
    return found


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("skipped", [0, 1, 622, 623, 624])
def test_dropout_gives_eager_s_bits_and_state(layout, skipped):
    fn = lambda x: F.dropout(F.dropout(x, 0.3), 1e-3)
    compiled, x = slipstream.compile(fn, fullgraph=True), LAYOUTS[layout]()
    warm(compiled, x)
    with replaying(compiled):
        assert_same(*drawn_both_ways(compiled, fn, x, skipped=skipped), rtol=0, atol=0)
    assert "dropout" not in boxed_calls(compiled)


@pytest.mark.parametrize("chance", [0.0, 1e-7, 0.5, 1 - 1e-7, 1.0])
def test_millions_of_tosses_are_eager_s(chance):
    fn = lambda x: torch.empty_like(x).bernoulli_(chance)
    compiled, x = slipstream.compile(fn), torch.empty(1 << 22, dtype=torch.bool)
    warm(compiled, x)
    with replaying(compiled):
        (got, state), (want, eager_state) = drawn_both_ways(compiled, fn, x)
    assert got.equal(want)
    assert state.equal(eager_state)


def test_a_toss_that_its_low_bits_decide():
    torch.manual_seed(3)
    first = torch.rand((), dtype=torch.float64).item()
    for chance in (first, first + 2**-53):
        fn = lambda x, chance=chance: x.clone().bernoulli_(chance)
        compiled = slipstream.compile(fn)
        warm(compiled, torch.ones(9))
        with replaying(compiled):
            got, want = drawn_both_ways(compiled, fn, torch.ones(9))
        assert_same(got, want)


def test_attention_with_dropout_is_fused_at_any_length():
    def attend(x, keep):
        heads = x.unflatten(-1, (2, 4)).transpose(1, 2)
        hidden = F.scaled_dot_product_attention(heads, heads, heads, keep, 0.2)
        return F.scaled_dot_product_attention(hidden, heads, heads, None, 0.4, is_causal=True)

    lengths = iter(range(3, 99))

    def make_args():
        length = next(lengths)
        return torch.randn(2, length, 8), torch.rand(2, 1, length, length) > 0.5

    compiled = slipstream.compile(attend, fullgraph=True)
    for _ in range(8):
        assert_same(*drawn_both_ways(compiled, attend, *make_args()), rtol=1e-4, atol=1e-5)
    assert slipstream.stats(compiled).recordings == 2
    assert set(boxed_calls(compiled)) - {"unflatten", "transpose"} == {"bernoulli"}


def test_a_dropout_at_a_rate_of_one_is_left_to_pytorch():
    assert_replays_like_eager(lambda x: F.dropout(x, 1.0), lambda: (torch.randn(4),))
