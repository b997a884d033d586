"""Compares the type functions with eager on PyTorch's own samples, and on variations of those.

Every operator that runs is compared, also inside another or in a backward pass. Some calls of each
are kept, and run again with other layouts, sizes, dtypes, arguments and modes. This is a script
because importing `torch.testing._internal` changes settings of the whole process.
"""

import argparse
import random
import sys
import warnings
import zlib
from collections import Counter, defaultdict

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves

from type_audit import attempt, audited, checks, take_tallies, total, typed_overloads
from type_seeds import run_seeds

DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16, torch.complex64]
DTYPES += [torch.int64, torch.int32, torch.uint8, torch.bool]
# A row fails if less than this share of its sampled calls has a verdict.
LEAST_SHARE = 0.25


def differentiate(function, sample):
    result = function(sample.input, *sample.args, **sample.kwargs)
    wanted = lambda tree: [x for x in tree_leaves(tree) if torch.is_tensor(x) and x.requires_grad]
    if results := wanted(result):
        inputs = wanted((sample.input, sample.args, sample.kwargs))
        torch.autograd.grad(results, inputs, list(map(torch.ones_like, results)), allow_unused=True)


def has_row(info):
    """Whether an entry of `op_db` is likely to run an operator that has a type function."""
    rows = set(typed_overloads().values())
    names = {info.name.rpartition(".")[2], info.name.replace(".", "_"), info.aten_name}
    return bool(names & rows) or info.name.startswith(("nn.functional.", "__"))


def run_samples(info, rng, most):
    """Runs at most so many samples of each kind, or all, and gives their number."""

    def some(samples):
        samples = list(samples)
        return samples if most is None else rng.sample(samples, min(most, len(samples)))

    supported = [dtype for dtype in DTYPES if info.supports_dtype(dtype, "cpu")]
    dtypes = supported if most is None else supported[:1] + some(supported[1:])[:1]
    differentiable = info.supported_backward_dtypes("cpu") if info.supports_autograd else ()
    calls = []
    for dtype in dtypes:
        for sample in some(info.sample_inputs("cpu", dtype)):
            calls.append((info.op, (sample.input, *sample.args), sample.kwargs))
            if info.inplace_variant and torch.is_tensor(sample.input):
                arguments = (sample.input.clone(), *sample.args)
                calls.append((info.inplace_variant, arguments, sample.kwargs))
        if dtype in differentiable and (most is None or dtype == dtypes[0]):
            for sample in some(info.sample_inputs("cpu", dtype, requires_grad=True)):
                calls.append((differentiate, (info.op, sample), {}))
    if info.error_inputs_func:
        for sample in (error.sample_input for error in some(info.error_inputs("cpu"))):
            calls.append((info.op, (sample.input, *sample.args), sample.kwargs))
    with audited():
        for function, args, kwargs in calls:
            attempt(function, *args, **kwargs)
    return len(calls)


def thin_rows(tallies, least):
    """The rows that never had a known result, or too seldom a verdict on ordinary calls."""
    by_row = defaultdict(list)
    for name, row in typed_overloads().items():
        by_row[row] += [each[name] for each in tallies if name in each]
    for row, own in by_row.items():
        whole = total(own)
        ordinary = whole.calls - whole.odd
        if whole.known == 0 or whole.known + whole.raises < least * ordinary:
            yield f"{row}: {whole.known} of {ordinary} calls known. {whole.unknown_example}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="entries of op_db; by default, those with rows")
    parser.add_argument("--all", action="store_true", help="every sample, in every dtype")
    parser.add_argument("--samples", type=int, default=4, help="of each kind, for each entry")
    parser.add_argument("--variations", type=int, default=200, help="for each overload")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--show", type=int, default=3, help="faults, for each overload")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)

    rng = random.Random(options.seed)
    infos = [i for i in op_db if (i.name in options.names if options.names else has_row(i))]
    samples = sum(
        run_samples(info, rng, None if options.all else options.samples) for info in infos
    )
    with audited():
        run_seeds()
    sampled = [take_tallies(which) for which in ("outermost", "parts", "inner")]
    for name in typed_overloads():
        checks.vary(name, zlib.crc32(name.encode()) + options.seed, options.variations)
    varied = take_tallies("varied")

    faults, shown = checks.take_faults(), Counter()
    for fault in dict.fromkeys(faults):
        shown[name := fault.partition("(")[0]] += 1
        if shown[name] <= options.show:
            print(fault)
    thin = [*thin_rows(sampled, LEAST_SHARE), *thin_rows([varied], 0)]
    thin = [] if options.names else thin
    for line in thin:
        print("Too little is known of", line)
    print(f"{samples} samples of {len(infos)} entries; {len(faults)} disagreements")
    for label, tallies in (("outermost calls", sampled[0]), ("variations", varied)):
        whole = total([tallies[name] for name in typed_overloads() if name in tallies])
        print(f"{label}: {whole.known} known, {whole.raises} raise, {whole.unknown} unknown")
    return bool(faults or thin)


if __name__ == "__main__":
    sys.exit(main())
