"""Python numbers as registers."""

import math
import operator
import types

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import slipstream
from support import assert_same, replaying

X = torch.linspace(-1, 1, 4)


def test_a_step_count_and_a_learning_rate_become_inputs():
    def make():
        state = types.SimpleNamespace(step=0, weight=torch.ones(4))

        def update(gradient, rate):
            state.step += 1
            correction = 1 - 0.9**state.step
            state.weight = state.weight - rate / math.sqrt(correction) * gradient
            return state.weight.add(gradient, alpha=-rate), state.step

        return update

    eager, compiled = make(), slipstream.compile(make(), fullgraph=True)
    for step in range(30):
        assert_same(compiled(X, 0.1 * 0.9**step), eager(X, 0.1 * 0.9**step))
    assert slipstream.stats(compiled).recordings == 2


def test_a_growing_list():
    def make():
        history = [X]

        def remember(x):
            history.append(history[-1] + x)
            return history[-1] / len(history) + history[-2] if history else x

        return remember

    eager, compiled = make(), slipstream.compile(make(), fullgraph=True)
    for step in range(20):
        assert_same(compiled(X * step), eager(X * step))
    assert slipstream.stats(compiled).recordings <= 3


def test_a_list_that_empties_raises_as_in_eager():
    items = []
    compiled = slipstream.compile(lambda: items[-1] + 1)
    for _ in range(4):
        items.append(X)
        compiled()
    assert slipstream.stats(compiled).replays == 2
    items.clear()
    with pytest.raises(IndexError):
        compiled()


def stores_a_number(x, n):
    x[0] = n
    x[1:][x[1:] > 1] = -n
    return x


USES = {
    "tensor": lambda x, n: x + torch.tensor(n),
    "nested": lambda x, n: x.new_tensor([[n, 1, 2], [3, n * 2, int(n)]]) + x,
    "long": lambda x, n: torch.as_tensor([int(n), 7], dtype=torch.int32),
    "store": stores_a_number,
    "math": lambda x, n: x * math.tanh(n) + round(n),
    "operands": lambda x, n: (n - x, n / x, x**n, x.clamp(max=n), torch.full_like(x, n)),
}


@pytest.mark.parametrize("name", USES)
def test_a_changing_number_needs_no_new_recording(name):
    compiled = slipstream.compile(USES[name], fullgraph=True)
    for step in range(8):
        x = torch.rand(3) + 0.5
        assert_same(compiled(x.clone(), step + 0.75), USES[name](x, step + 0.75))
    assert slipstream.stats(compiled).replays == 6


def test_a_position_in_a_static_cache():
    def attend(cache, x, position):
        cache[:, position] = x
        return cache[:, : position + 1].sum(1)

    compiled, caches = slipstream.compile(attend), torch.zeros(2, 2, 20, 3).unbind()
    for position in range(20):
        x = torch.randn(2, 3)
        assert_same(compiled(caches[0], x, position), attend(caches[1], x, position))
    assert slipstream.stats(compiled).replays >= 15


def test_item_is_a_register():
    log = []

    def normalise(x):
        peak = x.abs().max().item()
        log.append(f"peak {peak:.2f}" + ", at %d" % x.argmax().item())
        return x / peak, int(peak * 10), x[: int(x.argmax()) + 1].sum()

    compiled = slipstream.compile(normalise, fullgraph=True, dynamic=True)
    compiled(torch.randn(6))
    with replaying(compiled):
        for _ in range(10):
            x = torch.randn(6)
            assert_same(compiled(x), normalise(x))
            assert log[-1] == log[-2]


def test_a_loop_on_a_tensor_gets_a_trace_for_each_count():
    def halve(x):
        while x.norm() > 1:
            x = x / 2
        return x

    compiled = slipstream.compile(halve)
    scales = [0.1, 1, 2, 4]
    for scale in scales:
        compiled(X * scale)
    with replaying(compiled):
        for scale in scales * 2:
            assert_same(compiled(X * scale), halve(X * scale))


def test_a_probability_of_zero_is_not_an_input():
    def drop(x, p):
        return torch.dropout(x, p, True)

    compiled = slipstream.compile(drop, dynamic=True)
    for p in [0.0, 0.0, 0.5, 0.5, 0.0, 0.25, 1.0, 0.0]:
        results = []
        for target in (compiled, drop):
            torch.manual_seed(0)
            results.append((target(X, p), torch.get_rng_state()))
        assert_same(*results)
    assert slipstream.stats(compiled).replays >= 2


def test_dynamic_false_pins_numbers():
    compiled = slipstream.compile(lambda x, n: x + n, dynamic=False)
    for n in range(4):
        compiled(X, n)
    assert slipstream.stats(compiled).recordings == 4
    with replaying(compiled):
        for n in range(4):
            assert_same(compiled(X, n), X + n)


FUNCTIONS = {
    **{
        name: getattr(operator, name)
        for name in ["add", "sub", "mul", "truediv", "floordiv", "mod", "lt", "ge", "eq", "ne"]
    },
    "pow": lambda a, b: a ** max(min(b, 70), -70),
    "unary": lambda a, b: (-a, abs(b), +a, bool(b), float(a)),
    "rounding": lambda a, b: (int(a), math.floor(b), math.ceil(a)),
    "round": lambda a, b: (round(a), round(b / 2)),
    "divmod": divmod,
    "bits": lambda a, b: (int(a) & int(b), int(a) | 5, 3 ^ int(b), ~int(a)),
    "shifts": lambda a, b: (int(a) << min(int(b), 70), int(a) >> min(int(b), 70)),
    "log2": lambda a, b: math.log2(abs(a) + abs(b)),
    "functions": lambda a, b: (math.sin(a), math.cos(b), math.exp(a), math.log(b), math.sqrt(b)),
    "text": lambda a, b: "{} {:>4}".format(a, b) + str(a) + "%d" % b,
}
EDGES = [0, -1, 2**53 + 1, 2**63 - 1, -(2**63), 2**64]
NUMBERS = st.one_of(st.integers(-9, 9), st.sampled_from(EDGES), st.floats(-9, 9), st.floats())


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.filterwarnings("ignore:slipstream has stopped")
def test_arithmetic_keeps_pythons_meaning(name):
    function = FUNCTIONS[name]

    def outcome(target, a, b):
        try:
            return repr(target(a, b))
        except (ArithmeticError, ValueError) as error:
            return repr(error)

    @settings(max_examples=120, derandomize=True, deadline=None, database=None)
    @given(NUMBERS, NUMBERS)
    def agrees(a, b):
        compiled = slipstream.compile(lambda a, b: function(a, b), dynamic=True)
        compiled(type(a)(3), type(b)(2))
        assert outcome(compiled, a, b) == outcome(function, a, b)

    before = slipstream.stats().replays
    agrees()
    assert slipstream.stats().replays - before >= 25


@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.parametrize("dropout", [F.alpha_dropout, F.feature_alpha_dropout, F.dropout1d])
def test_a_draw_that_gives_back_its_argument_for_some_calls(dropout, dynamic):
    compiled = slipstream.compile(dropout, dynamic=dynamic, fullgraph=True)
    for rows, p in 8 * [(4, 0.25), (4, 0.0), (4, 0.5), (0, 0.5), (6, 0.5)]:
        x = torch.randn(rows, 3, 2)
        results = []
        for fn in compiled, dropout:
            torch.manual_seed(rows)
            result = fn(x, p, True)
            results.append((result, result is x))
        assert_same(*results)
    assert slipstream.stats(compiled).replays >= 9
