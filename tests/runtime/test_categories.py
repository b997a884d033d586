"""`multinomial` of one sample, which a replay draws itself."""

import pytest
import torch

import slipstream
from support import assert_replays_like_eager, warm


@pytest.mark.parametrize("sizes", [(1,), (2,), (1, 7), (50, 3), (3, 5000)])
@pytest.mark.parametrize("replacement", [False, True])
def test_it_draws_what_eager_draws(sizes, replacement):
    def make_args():
        chances = torch.randn(sizes).relu()
        chances[..., -1] += 1e-3
        return (chances,)

    assert_replays_like_eager(lambda x: x.multinomial(1, replacement), make_args, calls=20)


def test_it_takes_a_generator_of_the_caller_s():
    compiled = slipstream.compile(lambda x, own: x.multinomial(1, generator=own))
    x, ours, theirs = torch.rand(9, 9), torch.Generator(), torch.Generator()
    for _ in range(5):
        assert compiled(x, ours).equal(x.multinomial(1, generator=theirs))
    assert slipstream.stats(compiled).replays > 0


@pytest.mark.parametrize("bad", [-1.0, float("inf"), float("nan"), 0.0])
def test_a_row_that_is_no_distribution_raises(bad):
    compiled = slipstream.compile(lambda x: x.multinomial(1))
    warm(compiled, torch.ones(2, 2))
    with pytest.raises(RuntimeError, match=r"probability|distribution"):
        compiled(torch.tensor([[1.0, 1.0], [0.0, bad]]))
