"""Compares compiled calls with eager on PyTorch's own samples of its operators and modules.

Each operator or module is compiled once and then called on all its samples, several times with
other values, so one trace meets shapes and numbers that it was not recorded with. This is a script
because importing `torch.testing._internal` changes settings of the whole process.
"""

import argparse
import copy
import multiprocessing
import random
import sys
import warnings
from collections import Counter
from functools import partial
from itertools import product

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import module_db
from torch.utils._pytree import tree_flatten, tree_map_only

import slipstream

ROUNDS = 4
MOST_GRADIENT_SAMPLES = 40
DTYPES = [torch.float32, torch.float64, torch.int64, torch.bool]


def outcome(target, make_arguments, seed):
    """All that a call leaves behind: its result or its error, its arguments and the RNG state."""
    args, kwargs = make_arguments()
    torch.manual_seed(seed)
    try:
        result = target(*args, **kwargs)
    except Exception as error:
        result = f"{type(error).__name__}: {error}"
    tensors = [leaf for leaf in tree_flatten((args, kwargs))[0] if torch.is_tensor(leaf)]
    return result, tensors, torch.get_rng_state()


def assert_alike(got, want, *, values=True):
    (got, got_structure), (want, want_structure) = tree_flatten(got), tree_flatten(want)
    assert got_structure == want_structure, f"{got_structure} is not {want_structure}"
    for a, b in zip(got, want, strict=True):
        assert type(a) is type(b), f"{a!r} is not {b!r}"
        if not torch.is_tensor(b):
            if isinstance(b, float | complex):
                torch.testing.assert_close(a, b, rtol=1e-4, atol=1e-5, equal_nan=True)
            else:
                assert a == b, f"{a!r} is not {b!r}"
            continue
        assert (a.dtype, a.shape, a.requires_grad) == (b.dtype, b.shape, b.requires_grad)
        assert b.layout != torch.strided or a.stride() == b.stride(), (a.stride(), b.stride())
        if values and b.layout == torch.strided:
            torch.testing.assert_close(a, b, equal_nan=True, **tolerances(b))


def tolerances(want):
    """Rounding errors in a sum grow with its terms, not with what is left of them."""
    if want.dtype not in (torch.float32, torch.float64) or want.numel() == 0:
        return {}
    rtol = 1e-4 if want.dtype == torch.float32 else 1e-9
    largest = want.detach().nan_to_num(0, 0, 0).abs().max().item()
    return {"rtol": rtol, "atol": rtol * max(largest / 10, 0.5)}


def copied(tensor):
    """A copy with the same strides and offset, whatever they are."""
    if tensor.layout != torch.strided:
        return tensor.clone()
    return copy.deepcopy(tensor.detach()).requires_grad_(tensor.requires_grad)


def check_operator(info):
    # These give memory that nothing has written.
    values = "empty" not in info.name and not info.name.startswith("resize")
    supported = [dtype for dtype in DTYPES if info.supports_dtype(dtype, "cpu")]
    for dtype in supported or sorted(info.supported_dtypes("cpu"), key=str)[:1]:
        for function in filter(None, [info.op, info.inplace_variant]):
            compiled = slipstream.compile(function)
            for seed in range(ROUNDS):
                torch.manual_seed(seed)
                for sample in list(info.sample_inputs("cpu", dtype, set_seed=False)):
                    given = ((sample.input, *sample.args), sample.kwargs)
                    make = lambda: tree_map_only(torch.Tensor, copied, given)
                    yield (
                        f"{dtype} {sample.summary()}",
                        outcome(compiled, make, seed),
                        outcome(function, make, seed),
                        values,
                    )


def differentiated(function):
    """Gives a function's results and their gradients, and lets no graph escape."""

    def run(*args, **kwargs):
        def wanted(tree):
            return [x for x in tree_flatten(tree)[0] if torch.is_tensor(x) and x.requires_grad]

        results = wanted(function(*args, **kwargs))
        if not results:
            return None
        seeds = [(torch.arange(x.numel()).sin() + 0.5).view(x.shape).to(x.dtype) for x in results]
        gradients = torch.autograd.grad(results, wanted((args, kwargs)), seeds, allow_unused=True)
        return [each.detach() for each in results], gradients

    return run


def is_well_conditioned(function, make, seed, want):
    """False if eager's own rounding, beside a run in float64, uses up much of the tolerance."""
    widen = lambda x: x.detach().double().requires_grad_() if x.requires_grad else x
    exact = outcome(function, lambda: tree_map_only(torch.Tensor, widen, make()), seed)
    for a, b in zip(tree_flatten(want[0])[0], tree_flatten(exact[0])[0]):
        if torch.is_tensor(a) and torch.is_tensor(b) and a.layout == b.layout == torch.strided:
            tighter = {name: value / 4 for name, value in tolerances(a).items()}
            if a.shape == b.shape and not torch.allclose(
                a, b.to(a.dtype), equal_nan=True, **tighter
            ):
                return False
    return True


def amid_others(function):
    """Other operators on both sides let the function join a fused node."""
    touched = partial(tree_map_only, torch.Tensor, lambda x: x * 1 if x.requires_grad else x)
    return lambda *args, **kwargs: touched(function(*touched(args), **touched(kwargs)))


def check_gradients(info):
    """With the backward pass inside the compiled call, and outside it."""
    functions = [info.op]
    if info.inplace_variant and info.supports_inplace_autograd:
        functions.append(
            lambda x, /, *args, **kwargs: info.inplace_variant(x.clone(), *args, **kwargs)
        )
    for is_inside, given_function in product((True, False), functions):
        forward = given_function if is_inside else amid_others(given_function)
        function = differentiated(forward)
        rounds = []
        for seed in range(3):
            torch.manual_seed(seed)
            rounds.append(list(info.sample_inputs("cpu", torch.float32, True, set_seed=False)))
        for samples in list(zip(*rounds))[:MOST_GRADIENT_SAMPLES]:
            compiled = slipstream.compile(function if is_inside else forward, dynamic=False)
            compiled = compiled if is_inside else differentiated(compiled)
            for seed, sample in enumerate(samples):
                given = ((sample.input, *sample.args), sample.kwargs)
                make = lambda: tree_map_only(torch.Tensor, copied, given)
                got, want = outcome(compiled, make, seed), outcome(function, make, seed)
                yield sample.summary(), got, want, is_well_conditioned(function, make, seed, want)


def check_module(info):
    for training in (False, True):
        rounds = []
        for seed in range(ROUNDS):
            torch.manual_seed(seed)
            rounds.append(info.module_inputs_func(info, "cpu", torch.float32, False, training))
        # One compiled function takes every instance, and so meets all their shapes.
        compiled = slipstream.compile(lambda module, /, *args, **kwargs: module(*args, **kwargs))
        for samples in zip(*rounds, strict=True):
            given = samples[0].constructor_input
            modules = []
            for _ in range(2):
                torch.manual_seed(0)
                args, kwargs = copy.deepcopy((given.args, given.kwargs))
                modules.append(info.module_cls(*args, **kwargs).train(training))
            targets = [lambda *a, **k: compiled(modules[0], *a, **k), modules[1]]
            for seed, sample in enumerate(samples):
                given = (sample.forward_input.args, sample.forward_input.kwargs)
                make = lambda: tree_map_only(torch.Tensor, copied, given)
                with torch.set_grad_enabled(training):
                    got, want = (
                        (outcome(target, make, seed), dict(module.state_dict()))
                        for target, module in zip(targets, modules, strict=True)
                    )
                yield f"{sample.desc}, training={training}", got, want, True


CHECKS = {info.full_name: (check_operator, info) for info in op_db} | {
    info.name: (check_module, info) for info in module_db
}


CHECKS |= {
    f"{info.full_name}:gradients": (check_gradients, info)
    for info in op_db
    if info.supports_autograd and info.supports_dtype(torch.float32, "cpu")
}


def judge(name, results):
    check, info = CHECKS[name]
    faults = []
    for label, got, want, values in check(info):
        try:
            assert_alike(got, want, values=values)
        except AssertionError as error:
            faults.append(f"{label}: {error}")
    results.send((slipstream.stats(), faults[:1]))


def run_apart(name):
    """In a process of its own, so that a crash names its operator."""
    receiver, sender = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.get_context("fork").Process(target=judge, args=(name, sender))
    child.start()
    sender.close()
    try:
        return receiver.recv()
    except EOFError:
        return slipstream.stats(), ["the process died"]
    finally:
        child.join()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="operators and modules; by default, all")
    parser.add_argument("--pick", type=int, help="how many of them to choose at random")
    parser.add_argument("--seed", type=int, default=0, help="for that choice")
    parser.add_argument("--gradients", action="store_true", help="only backward passes")
    options = parser.parse_args()
    names = options.names or sorted(CHECKS)
    if options.gradients:
        names = [name for name in names if name.endswith(":gradients")]
    if options.pick:
        names = random.Random(options.seed).sample(names, options.pick)

    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    slipstream.config.recompile_limit = 1000
    totals = Counter()
    for name in names:
        stats, faults = run_apart(name)
        totals.update(calls=stats.calls, replays=stats.replays, differ=len(faults))
        for fault in faults:
            print(f"{name} differs on {fault}", flush=True)
    print(
        f"{len(names)} operators and modules: {totals['calls']} calls, "
        f"{totals['replays']} replays, {totals['differ']} differ"
    )
    return totals["differ"] != 0


if __name__ == "__main__":
    sys.exit(main())
