"""Control flow that depends on data, and Python's own control structures."""

import contextlib
import traceback

import torch

from parity.kit import CALLS, T, attempt, case, feed, repeat


def branch_on_tensor_value(compile):
    def pick(x):
        if x.max() > 10:
            return x / x.max()
        return x if (x >= 0).all() else x.abs() + 1

    f = compile(pick)
    inputs = [1.0, 2.0], [1.0, 50.0], [-1.0, 2.0], [3.0, 4.0]
    return [repeat(f, torch.tensor(values)) for values in inputs]


def while_loop_until_small(compile):
    def halve(x):
        rounds = 0
        while x.abs().max() > 1:
            x, rounds = x / 2, rounds + 1
        return x, rounds

    f = compile(halve)
    return [repeat(f, torch.full((2,), start)) for start in (7.0, 100.0, 0.5, 7.5)]


def item_feeds_arithmetic_and_sizes(compile):
    def head(x, count):
        n = count.item()
        return x[:n] * (n + 0.5), torch.ones(n), n

    f = compile(head)
    return [feed(f, torch.tensor(n), shape=(6,)) for n in (2, 5, 0)]


def nonzero_count_drives_python(compile):
    def positives(x):
        where = (x > 0).nonzero()
        return where, x[x > 0].sum() / max(len(where), 1), where.shape[0]

    f = compile(positives)
    return (
        repeat(f, torch.tensor([1.0, -1.0, 2.0])) + repeat(f, -torch.ones(3)) + feed(f, shape=(3,))
    )


def handler_catches_op_that_starts_failing(compile):
    def factor(m):
        try:
            return torch.linalg.cholesky(m), "exact"
        except torch.linalg.LinAlgError:
            return torch.linalg.cholesky(m + 5 * torch.eye(2)), "jittered"

    f = compile(factor)
    return repeat(f, torch.eye(2)) + repeat(f, -torch.eye(2)) + repeat(f, 4 * torch.eye(2))


def handler_catches_op_that_stops_failing(compile):
    def third_row(x):
        try:
            return x[2] * 2
        except IndexError:
            return x[-1] * 0

    f = compile(third_row)
    return feed(f, shape=(2, 3)) + feed(f, shape=(4, 3))


@case(replays=True)
def user_exception_keeps_type_payload_and_cause(compile):
    class BadMode(Exception):
        pass

    def run(x, mode):
        try:
            return x * {"half": 0.5}[mode]
        except KeyError as error:
            raise BadMode(mode, x + 1) from error

    f = compile(run)
    obs = feed(f, "half")
    for _ in range(CALLS):
        try:
            obs.append(f(T(), "full"))
        except BadMode as error:
            obs += [error.args, repr(error.__cause__)]
    return obs + feed(f, "half")


@case(replays=True)
def traceback_names_the_failing_line(compile):
    def fetch(x, index):
        x = x * 2
        return x[index]

    def outer(x, index):
        return fetch(x, index) + 1

    f = compile(outer)
    obs = feed(f, torch.tensor([0]))
    try:
        obs.append(f(T(), torch.tensor([7])))
    except IndexError as error:
        frames = traceback.extract_tb(error.__traceback__)
        obs.append([(fr.name, fr.lineno) for fr in frames if fr.name in ("outer", "fetch")])
    return obs


def returned_generator_stays_lazy(compile):
    trail = []

    def rows(x):
        for i in range(2):
            trail.append(i)
            yield x[i] * 2

    f = compile(lambda x: rows(x))
    obs = []
    for _ in range(2 * CALLS):
        x = T()
        stream = f(x)
        obs += [len(trail), next(stream)]
        x.zero_()
        obs += [len(trail), list(stream)]
    return obs


def outside_iterator_advances_once_per_call(compile):
    rates = iter([0.5**k for k in range(2 * CALLS)])
    f = compile(lambda x: x * next(rates, -1.0))
    return feed(f) + feed(f) + feed(f)


@case(replays=True)
def recursion_over_a_changing_tree(compile):
    def fold(x, tree):
        if isinstance(tree, tuple):
            return fold(x, tree[0]) - 2 * fold(x, tree[1])
        return x * tree

    f = compile(fold)
    return [feed(f, tree) for tree in (((1, 2), 3), (1, (2, 3)), 4)]


def with_block_exits_when_op_fails(compile):
    trail = []

    @contextlib.contextmanager
    def section():
        trail.append("in")
        try:
            yield
        finally:
            trail.append("out")

    def take(x, index):
        with section(), torch.no_grad():
            return x.index_select(0, index)

    f = compile(take)
    obs = feed(f, torch.tensor([0])) + [attempt(f, T(), torch.tensor([5]))]
    return obs + [torch.is_grad_enabled(), trail]


def returned_closures_have_their_own_cells(compile):
    def start(x):
        total = x * 2

        def add(amount):
            nonlocal total
            total = total + amount
            return total

        return add

    f = compile(start)
    adders = [f(T()) for _ in range(2 * CALLS)]
    return [add(1) for add in adders + adders[::-1]]


@case(replays=True)
def call_spelling_changes(compile):
    def blend(a, b=None, *more, weight=0.5, **named):
        out = a if b is None else a * weight - b
        return out + len(more), list(named)

    f = compile(blend)
    a, b = T(), T()
    obs = repeat(f, a, b) + repeat(f, b=a, a=b) + repeat(f, a) + repeat(f, a, b, 0)
    obs += repeat(f, a, b, p=1, q=2) + repeat(f, a, b, q=2, p=1)
    return obs + [attempt(f, a, a=b), attempt(f)]
