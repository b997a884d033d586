"""Which tensors share memory, and who sees a write."""

import numpy as np
import torch
from torch import nn

from parity.kit import CALLS, Box, T, attempt, case, feed, layout, repeat, shares, snap


def _bump_then_mix(a, b):
    a.add_(1)
    return a * b


@case(replays=True)
def distinct_arguments_then_same_tensor(compile):
    f = compile(_bump_then_mix)
    x = T()
    return feed(f, T()) + repeat(f, x, x) + [x]


@case(replays=True)
def same_tensor_then_distinct_arguments(compile):
    f = compile(_bump_then_mix)
    x, y = T(), T()
    return repeat(f, x, x) + repeat(f, x, y) + [x, y]


@case(replays=True)
def separate_inputs_then_overlapping_views(compile):
    f = compile(_bump_then_mix)
    obs = feed(f, T(5), shape=(5,))
    line = T(7)
    return obs + repeat(f, line[2:], line[:5]) + [line]


@case(replays=True)
def argument_turns_out_to_be_captured_state(compile):
    state = Box(total=T())

    def accumulate(x):
        state.total.mul_(0.5)
        return x + state.total

    f = compile(accumulate)
    return feed(f) + repeat(f, state.total) + [state.total]


@case(replays=True)
def outputs_alias_input_and_each_other(compile):
    def views(x):
        y = x * 2
        return x, x[1], y, y.t(), y, x.clone(), x + 0

    f = compile(views)
    obs = []
    for _ in range(CALLS):
        x = T()
        same, row, y, flipped, again, copy, plus_zero = f(x)
        obs += [same is x, again is y, shares(row, x), shares(flipped, y), layout(row)]
        obs += [shares(copy, x), shares(plus_zero, x)]
        row.zero_()
        flipped[0].fill_(7)
        obs += [x, y, copy, plus_zero]
    return obs


@case(replays=True)
def outputs_survive_later_calls(compile):
    f = compile(lambda x: ((x * 2).relu() + 1, (x - 1)[0]))
    kept = [f(T()) for _ in range(3 * CALLS)]
    return kept + [len({out.data_ptr() for pair in kept for out in pair})]


@case(replays=True)
def inner_constant_mutated_inside(compile):
    def tally(x):
        bins = torch.tensor([1.0, 2.0, 3.0])
        bins += x[0]
        return bins

    f = compile(tally)
    return [f(T()) for _ in range(2 * CALLS)]


@case(replays=True)
def returned_constants_mutated_by_caller(compile):
    f = compile(lambda x: (x + 1, torch.tensor([4.0, 5.0]), torch.zeros(2), [1, 2], {"n": 0}))
    obs = []
    for _ in range(2 * CALLS):
        out = f(T())
        obs.append(snap(out))
        out[1].mul_(3)
        out[2].add_(1)
        out[3].append(3)
        out[4]["n"] += 1
    return obs


@case(replays=True)
def reshape_is_view_or_copy_by_layout(compile):
    def flatten_and_clear(x):
        flat = x.reshape(-1)
        flat[0] = 0
        return flat

    f = compile(flatten_and_clear)
    obs = []
    for x in [T(2, 3) for _ in range(CALLS)] + [T(3, 2).t() for _ in range(CALLS)]:
        flat = f(x)
        obs += [flat, x, shares(flat, x)]
    return obs


def input_shape_changed_in_place(compile):
    def lift(x):
        x.float().unsqueeze_(0)  # .float() of a float tensor is the tensor itself
        return x.sum(0)

    f = compile(lift)
    inputs = [T() for _ in range(2 * CALLS)]
    return [f(x) for x in inputs] + inputs


@case(replays=True)
def captured_tensor_written_through_numpy(compile):
    array = np.ones(3, dtype=np.float32)
    table = torch.from_numpy(array)
    f = compile(lambda x: x * table.exp())
    obs = feed(f)
    array[1] = -2
    return obs + feed(f)


@case(replays=True)
def weights_tied_then_untied(compile):
    net = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    net[1].weight = net[0].weight
    f = compile(net)
    obs = feed(f)
    net[1].weight = nn.Parameter(T(3, 3))
    obs += feed(f)
    f(T()).sum().backward()
    return obs + [net[0].weight.grad, net[1].weight.grad]


@case(replays=True)
def in_place_write_to_expanded_input_raises(compile):
    f = compile(lambda x: x.mul_(2) + 1)
    row = T(1, 3)
    return feed(f) + [attempt(f, row.expand(2, 3)), row] + feed(f)
