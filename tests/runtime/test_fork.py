"""`fork` and `wait`: the same results, errors and settings, in parallel or not."""

import contextlib
import random
import warnings

import pytest
import torch
from torch import nn

import slipstream
from profiles import events_of, named, running_thread
from slipstream import fork, wait
from support import assert_replays_like_eager, assert_same, replaying, run_python, warm

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.(fork|wait)` is deprecated")


def branch(x, scale=2.0):
    return torch.tanh(x @ x.T * scale)


def uses_pool(compiled):
    with replaying(compiled):
        events = events_of(compiled, *square())
    return any(event.thread != running_thread() for event in events)


def square():
    return (torch.randn(4, 4),)


def runs_on_pool(compiled, name, *args):
    """For each event of that name in a replay, whether another thread began it."""
    with replaying(compiled):
        events = events_of(compiled, *args)
    return [event.thread != running_thread() for event in named(events, name)]


# ---- In CPython


def test_a_task_runs_at_once():
    log = []
    future = fork(lambda fn, *, x: log.append(fn) or x, "first", x=3)
    log.append("second")
    assert log == ["first", "second"]
    assert isinstance(future, slipstream.Future)
    assert wait(future) == wait(future) == 3


def test_an_error_is_held_until_each_wait():
    future = fork(int, "x")
    for _ in range(2):
        with pytest.raises(ValueError, match="invalid literal"):
            wait(future)


def test_an_interrupt_is_not_held():
    def interrupted():
        torch.set_grad_enabled(False)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fork(interrupted)
    assert torch.is_grad_enabled()


def test_wrong_arguments_are_type_errors():
    with pytest.raises(TypeError, match="callable"):
        fork(3)
    with pytest.raises(TypeError, match="Tensor"):
        wait(torch.ones(1))
    with pytest.raises(TypeError, match="only slipstream"):
        slipstream.Future()


def settings():
    return (
        torch.is_grad_enabled(),
        torch.is_autocast_enabled("cpu"),
        torch.get_autocast_dtype("cpu"),
        torch.is_autocast_cache_enabled(),
        (torch.tensor(1e-40) * 0.5).item(),
    )


def unsettle():
    seen = settings()
    torch.set_grad_enabled(not torch.is_grad_enabled())
    torch.set_autocast_enabled("cpu", not torch.is_autocast_enabled("cpu"))
    torch.set_autocast_dtype("cpu", torch.float16)
    torch.set_autocast_cache_enabled(False)
    torch.set_flush_denormal(True)
    torch.autograd._enable_record_function(False)
    return seen


@pytest.mark.parametrize("compile", [lambda fn: fn, slipstream.compile])
def test_a_task_starts_with_its_parents_settings_and_keeps_its_changes_to_itself(compile):
    @compile
    def parent(x):
        return wait(fork(unsettle)), settings(), x.cumsum(0)

    with torch.autocast("cpu"):
        before = settings()
        for _ in range(3):
            assert parent(torch.ones(2))[:2] == (before, before)
        assert any("aten::cumsum" in event.name for event in events_of(parent, torch.ones(2)))


def test_a_recording_that_stops_inside_a_task_leaves_the_next_one_unharmed():
    inner = slipstream.compile(lambda x: x.cumsum(0) + 1, fullgraph=True)

    @slipstream.compile
    def outer(x):
        fork(lambda: locals())
        return inner(x)

    outer(torch.ones(3))
    with replaying(inner):
        assert_same(inner(torch.ones(3)), torch.tensor([2.0, 3.0, 4.0]))


# ---- Replayed


def two_branches(x):
    future = fork(branch, x, scale=0.5)
    return branch(x + 1) + wait(future)


def waited_twice(x):
    future = fork(branch, x)
    return wait(future), wait(future) * 2, wait(future) is wait(future)


def never_waited(x):
    fork(branch, x)
    return x + 1


def waited_by_a_sibling(x):
    first = fork(branch, x)
    second = fork(lambda: branch(x + 1) + wait(first))
    return wait(second)


def returns_a_future(x):
    return wait(wait(fork(lambda: fork(branch, x))))


def result_passed_without_a_wait(x):
    results = []
    fork(lambda: results.append(branch(x)))
    return results[0] + 1


def operand_overwritten_before_the_wait(x):
    y = x + 1
    future = fork(branch, y[1:])
    y.zero_()
    return wait(future), y


def argument_overwritten_before_the_wait(x):
    future = fork(branch, x)
    x.mul_(2)
    return wait(future)


def result_overwritten(x):
    y = wait(fork(branch, x))
    view = y[0]
    y += 1
    return view.exp(), y


def writes_its_own_tensors(x):
    return wait(fork(lambda: branch(x).relu_().t_()))


def draws_beside_a_task(x):
    future = fork(branch, x)
    return torch.rand(4) + wait(future)


def branches_beside_a_task(x):
    future = fork(branch, x)
    return wait(future) + (1 if x.abs().sum() > 0 else 2)


def returns_views_and_containers(x):
    result = wait(fork(lambda: {"view": x[1], "same": x, "rest": [branch(x), 3]}))
    return result, result["same"] is x


def turns_off_gradients(x):
    def task():
        torch.set_grad_enabled(False)
        return branch(weight)

    return wait(fork(task)), x * weight


def catches_a_tasks_error(x):
    def task():
        branch(x)
        raise KeyError("no")

    future = fork(task)
    y = x + 1
    try:
        return wait(future)
    except KeyError:
        return y


weight = torch.randn(4, 4, requires_grad=True)

PARALLEL = [
    two_branches,
    waited_twice,
    never_waited,
    waited_by_a_sibling,
    returns_a_future,
    result_passed_without_a_wait,
    operand_overwritten_before_the_wait,
    argument_overwritten_before_the_wait,
    result_overwritten,
    writes_its_own_tensors,
    draws_beside_a_task,
    branches_beside_a_task,
    returns_views_and_containers,
    turns_off_gradients,
    catches_a_tasks_error,
]


@pytest.mark.parametrize("program", PARALLEL)
def test_tasks_run_on_the_pool_and_match_eager(program):
    compiled = assert_replays_like_eager(program, square, calls=20)
    assert uses_pool(compiled)
    assert "program order" not in str(slipstream.explain(compiled))


def test_modules_methods_and_bindings_can_be_forked():
    model, other = nn.Sequential(nn.Linear(4, 4), nn.GELU()), nn.Tanh()

    def program(x):
        futures = [fork(model, x), fork(other.forward, x), fork(torch.cumsum, x, 0), fork(x.exp)]
        return sum(wait(future) for future in futures)

    compiled = assert_replays_like_eager(program, square)
    for name in ("Sequential", "forward", "cumsum", "exp"):
        assert runs_on_pool(compiled, name, *square()) == [True]


def test_gradients_flow_through_tasks():
    compiled = slipstream.compile(two_branches, fullgraph=True)
    x = torch.randn(4, 4, requires_grad=True)
    got, want = (torch.autograd.grad(y.sum(), x) for y in (warm(compiled, x), two_branches(x)))
    assert_same(got, want)


def test_the_caller_can_wait_after_the_call_has_returned():
    compiled = slipstream.compile(lambda x: fork(branch, x), fullgraph=True)
    x = torch.randn(4, 4)
    future = warm(compiled, x)
    assert_same(wait(future), branch(x))
    assert_same(warm(slipstream.compile(lambda f: wait(f) + 1), future), branch(x) + 1)


@pytest.mark.parametrize(
    "context", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
def test_a_task_on_the_pool_has_its_parents_settings(context):
    def program(x):
        return wait(fork(lambda: wait(fork(torch.mm, x, weight)) @ weight))

    with context():
        compiled = assert_replays_like_eager(program, square)
        assert runs_on_pool(compiled, "mm", *square()) == [True]
        assert compiled(*square()).is_inference() == program(*square()).is_inference()


def test_autocast_on_the_pool_sees_a_weight_change():
    layer = nn.Linear(4, 4)
    compiled = slipstream.compile(lambda x: wait(fork(layer, x)), fullgraph=True)
    x = torch.ones(4)
    for _ in range(6):
        with torch.autocast("cpu"):
            results = []
            events_of(lambda: results.append(compiled(x)))
            assert_same(results[0], layer(x))
        layer.weight.data.add_(1)
    assert slipstream.stats(compiled).replays == 5


counter = {"calls": 0}
total = torch.zeros(4, 4)


def stores(x):
    counter["calls"] = 1
    return x + 1


def draws(x):
    return x + torch.rand(4)


def checks(x):
    return x + 1 if x.abs().sum() > 0 else x


def writes_an_argument(x):
    return x.add_(1)


@pytest.mark.parametrize(
    ("task", "argument", "reason"),
    [
        (stores, lambda x: x, "task-has-effects"),
        (draws, lambda x: x, "task-draws"),
        (checks, lambda x: x, "task-reads-data"),
        (writes_an_argument, lambda x: x, "task-writes"),
        (writes_an_argument, lambda x: (x * 2)[1], "task-writes"),
        (branch, lambda x: x.to("meta"), "task-on-device"),
    ],
)
def test_a_task_that_could_tell_keeps_program_order(task, argument, reason):
    def program(x):
        other = fork(torch.cumsum, x, 0)
        future = fork(task, argument(x))
        return torch.rand(2), x * 2, wait(future), wait(other)

    compiled = assert_replays_like_eager(program, square)
    assert runs_on_pool(compiled, task.__name__, *square()) == [False]
    assert runs_on_pool(compiled, "cumsum", *square()) == [True]
    advice = slipstream.explain(compiled).traces[-1].advice[-1]
    assert advice.startswith(f"{reason}: a task runs in program order")
    assert "future = fork(task, argument(x))" in advice


@pytest.mark.parametrize("before", [lambda: None, lambda: torch.rand(1)], ids=["restart", "resume"])
def test_an_operators_error_is_raised_by_wait_as_in_eager(before):
    log = []

    def program(x, index):
        before()
        future = fork(lambda: wait(fork(torch.index_select, x, 0, index)))
        log.append("forked")
        return branch(x) + wait(future)

    compiled = slipstream.compile(program)
    x = torch.randn(4, 4)
    warm(compiled, x, torch.tensor([0]))
    errors = []
    for fn in (compiled, program):
        log.clear()
        with pytest.raises(IndexError) as caught:
            fn(x, torch.tensor([9]))
        assert log == ["forked"]
        errors.append((str(caught.value), [entry.name for entry in caught.traceback]))
    assert errors[0] == errors[1]


def test_the_error_of_a_task_that_nobody_waits_for_is_dropped():
    def program(x, index):
        fork(torch.index_select, x, 0, index)
        return x + 1

    compiled = slipstream.compile(program)
    x = torch.randn(4, 4)
    warm(compiled, x, torch.tensor([0]))
    assert_same(compiled(x, torch.tensor([9])), x + 1)


@pytest.mark.parametrize("index", [0, 9], ids=["exit", "error"])
def test_a_call_resumes_inside_a_task(index):
    def task(x, index):
        torch.set_grad_enabled(False)
        x.index_add_(0, index, torch.ones(1))
        return x * 2 if x.sum() > 0 else x * 3

    def program(x, index):
        future = fork(task, x, index)
        grad_enabled = torch.is_grad_enabled()
        with contextlib.suppress(IndexError):
            return wait(future), grad_enabled
        return "failed", grad_enabled

    compiled = slipstream.compile(program)
    warm(compiled, torch.ones(3), torch.tensor([0]))
    got, want = (fn(torch.full((3,), -5.0), torch.tensor([index])) for fn in (compiled, program))
    assert_same(got, want)
    assert got[1] and slipstream.stats(compiled).fallbacks == 1


def test_a_tasks_warning_is_given_at_its_line():
    def task(x):
        return x.std(0)

    compiled = slipstream.compile(lambda x: wait(fork(task, x)))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warm(compiled, torch.ones(1, 2))
        caught.clear()
        assert runs_on_pool(compiled, "task", torch.ones(1, 2)) == [True]
    ours = [w.lineno for w in caught if "degrees of freedom" in str(w.message)]
    assert ours == [task.__code__.co_firstlineno + 1]


def random_program(seed):
    """Tasks that share tensors and futures freely, and view them and write to them."""

    def plan(rng, depth):
        kinds = ["add", "view", "write", "wait", "range"] + ["fork"] * (2 if depth < 3 else 0)
        picks = [rng.choice(kinds) for _ in range(rng.randint(2, 6))]
        return [
            (k, rng.randrange(99), rng.randrange(99), plan(rng, depth + 1) if k == "fork" else ())
            for k in picks
        ]

    def run(steps, tensors, futures):
        for kind, i, j, body in steps:
            a, b = tensors[i % len(tensors)], tensors[j % len(tensors)]
            if kind == "add":
                tensors.append(torch.sin(a + b))
            elif kind == "view":
                tensors.append(a.T)
            elif kind == "write":
                tensors[-1].mul_(0.5)
            elif kind == "range":
                with torch.profiler.record_function("range"):
                    tensors.append(a.cumsum(0))
            elif kind == "wait" and futures:
                tensors.append(wait(futures[i % len(futures)]) + 1)
            elif kind == "fork":
                futures.append(fork(run, body, tensors, futures))
        return tensors[-1]

    steps = plan(random.Random(seed), 0)

    def program(x):
        tensors = [x + 1]
        run(steps, tensors, [])
        return tensors

    return program


@pytest.mark.parametrize("seed", range(40))
def test_random_programs_match_eager(seed):
    program = random_program(seed)
    compiled = assert_replays_like_eager(program, lambda: (torch.randn(48, 48),), atol=1e-3, rtol=0)
    x, results = torch.randn(48, 48), []
    with replaying(compiled):
        events_of(lambda: results.append(compiled(x)))
    assert_same(results[0], program(x), atol=1e-3, rtol=0)


# ---- TorchScript's


def jit_tuple(x):
    future = torch.jit.fork(lambda: (branch(x), [x, x + 1], {"a": x}, 1, None))
    first, second = torch.jit.wait(future), future.wait()
    first[1].append(x)
    return first, second


def jit_nested(x):
    def outer():
        return torch.jit.wait(torch.jit.fork(branch, x, scale=3.0)) + 1

    return torch.jit.wait(torch.jit.fork(outer))


def jit_leaks_grad_mode(x):
    def task():
        torch.set_grad_enabled(False)
        return branch(x)

    with torch.enable_grad():
        future = torch.jit.fork(task)
        return x * weight, torch.jit.wait(future)


def jit_draws_meanwhile(x):
    future = torch.jit.fork(branch, x)
    return torch.rand(4) + torch.jit.wait(future)


@pytest.mark.parametrize(
    "program", [jit_tuple, jit_nested, jit_leaks_grad_mode, jit_draws_meanwhile]
)
def test_jit_tasks_run_on_the_pool_and_match_eager(program):
    compiled = assert_replays_like_eager(program, square)
    assert uses_pool(compiled)


def test_a_jit_future_outlives_the_call():
    compiled = slipstream.compile(lambda x: torch.jit.fork(lambda: [x + 1]), fullgraph=True)
    x = torch.randn(3)
    assert_same(torch.jit.wait(warm(compiled, x)), [x + 1])


def test_a_jit_tasks_error_is_raised_at_the_fork():
    log = []

    def program(x, index):
        future = torch.jit.fork(torch.index_select, x, 0, index)
        log.append("forked")
        return torch.jit.wait(future)

    compiled = slipstream.compile(program)
    warm(compiled, torch.ones(2), torch.tensor([0]))
    log.clear()
    with pytest.raises(IndexError):
        compiled(torch.ones(2), torch.tensor([9]))
    assert log == []


def test_jit_deprecation_warnings_follow_the_filters():
    compiled = slipstream.compile(jit_nested)
    x = torch.randn(4, 4)
    warm(compiled, x)

    def given(fn, action):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter(action)
            fn(x)
        return [(str(w.message), w.category, w.filename, w.lineno) for w in caught]

    for action in ("always", "default", "ignore"):
        with replaying(compiled):
            assert given(compiled, action) == given(jit_nested, action)
    with pytest.raises(Warning, match=r"jit\.fork"):
        given(compiled, "error")
    with replaying(compiled):
        compiled(x)


# ---- The process

TREE = """
    import os, resource, signal, sys, threading, time
    import torch, slipstream
    from slipstream import fork, wait

    def tree(x, depth):
        if depth == 0:
            return x.sin()
        left, right = fork(tree, x + 1, depth - 1), fork(tree, x * 0.5, depth - 1)
        return wait(left) + wait(right)

    compiled = slipstream.compile(tree, fullgraph=True)
    x = torch.randn(8)
    torch.set_num_threads(1)
"""


def test_a_deep_tree_finishes_on_a_pool_of_one_thread():
    printed = run_python(f"""{TREE}
    torch.set_num_interop_threads(1)
    for _ in range(20):
        torch.testing.assert_close(compiled(x, 7), tree(x, 7))
    # Under the profiler the caller leaves every task to the pool.
    with torch.profiler.profile() as profile:
        result = compiled(x, 7)
    torch.testing.assert_close(result, tree(x, 7))
    threads = [event.thread for event in profile.events() if event.name == "tree"]
    print(slipstream.stats(compiled).replays, sorted(map(threads.count, set(threads))))
    """)
    assert printed == "20 [1, 254]\n"


def test_many_rounds_from_many_threads_match_eager_with_flat_memory():
    printed = run_python(f"""{TREE}
    inputs = [torch.randn(2048) for _ in range(4)]
    wrong = []

    def work(x, rounds):
        want = tree(x, 3)
        wrong.extend(i for i in range(rounds) if (compiled(x, 3) - want).abs().max() > 1e-4)

    def peak_after(rounds):
        threads = [threading.Thread(target=work, args=(x, rounds)) for x in inputs]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

    compiled(inputs[0], 3)
    settled = peak_after(500)
    print(peak_after(2500) - settled, len(wrong), slipstream.stats(compiled).replays)
    """)
    kilobytes, wrong, replays = map(int, printed.split())
    assert (wrong, replays) == (0, 12_000)
    assert kilobytes < 4096


def test_interrupts_forks_and_exit_neither_hang_nor_crash():
    printed = run_python(f"""{TREE}
    # A shell's background job starts with SIGINT ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # PyTorch itself aborts if a daemon thread frees a tensor while the interpreter shuts down.
    kept = []

    def forever():
        while True:
            kept.append(compiled(x, 4))

    for _ in range(3):
        compiled(x, 4)
    for _ in range(5):
        try:
            threading.Timer(0.02, os.kill, (os.getpid(), signal.SIGINT)).start()
            forever()
        except KeyboardInterrupt:
            torch.testing.assert_close(compiled(x, 4), tree(x, 4))

    for _ in range(2):
        threading.Thread(target=forever, daemon=True).start()
    for _ in range(4):
        time.sleep(0.01)
        if (child := os.fork()) == 0:
            signal.alarm(60)
            replays = slipstream.stats(compiled).replays
            for _ in range(50):
                torch.testing.assert_close(compiled(x, 4), tree(x, 4))
            sys.exit(slipstream.stats(compiled).replays - replays)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
    """)
    assert printed.split() == ["50"] * 4
