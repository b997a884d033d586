"""Loads and calls files that have been changed at random. Any error will do, but no crash or hang.

python -m saved.mutate --seed 1 --count 100000
"""

import argparse
import collections
import faulthandler
import json
import random
import resource
import sys
import tempfile
import warnings
from pathlib import Path

import torch

import slipstream
from saved.files import SMALL, STORED, put_together, take_apart, with_checksum

SECONDS_FOR_A_FILE = 60
MOST_BYTES = 8 << 30
NUMBERS = [-(2**63), -(2**31), -2, -1, 0, 1, 2, 3, 7, 64, 1000, 2**31, 2**32, 2**62, 2**63 - 1]
OTHERS = [None, True, False, 0.5, 1e308, "", "number", "F64", "BOOL", "I64", [], [[]], {}]
OPERATORS = ["from_file", "as_strided", "resize_", "add.out", "_unsafe_index.Tensor", "set_"]


def places_in(container):
    for key in container if isinstance(container, dict) else range(len(container)):
        yield container, key
        if isinstance(container[key], dict | list):
            yield from places_in(container[key])


def change_json(rng, header):
    places = list(places_in(header))
    container, key = rng.choice(places[3:])
    old, way = container[key], rng.random()
    if isinstance(old, bool) and way < 0.8:
        container[key] = not old
    elif isinstance(old, int) and way < 0.85:
        container[key] = rng.choice([old - 1, old + 1, rng.randrange(40), rng.choice(NUMBERS)])
    elif isinstance(old, list) and old and way < 0.6:
        at = rng.randrange(len(old))
        item = old.pop(at) if way < 0.4 else old[at]
        if way > 0.2:
            old.insert(rng.randrange(len(old) + 1), item)
    elif key == "call" and way < 0.1:
        container[key] = rng.choice(OPERATORS)
    elif way < 0.95:
        alike = [each[at] for each, at in places if at == key or type(each[at]) is type(old)]
        container[key] = json.loads(json.dumps(rng.choice(alike)))
    else:
        container[key] = rng.choice(OTHERS)


def mutated(rng, content):
    if rng.random() < 0.85:
        header, data = take_apart(content)
        for _ in range(rng.choice([1, 1, 1, 2, 3])):
            change_json(rng, header)
        return put_together(header, data)
    changed = bytearray(content[: rng.randrange(len(content))] if rng.random() < 0.2 else content)
    for _ in range(rng.randrange(4) if changed else 0):
        changed[rng.randrange(len(changed))] = rng.randrange(256)
    return with_checksum(bytes(changed)) if rng.random() < 0.7 else bytes(changed)


def outcome_of(path, calls):
    try:
        loaded = slipstream.load(path)
    except ValueError:
        return "refused"
    ran = False
    for args, _ in calls:
        try:
            loaded(*args)
            ran = True
        except (RuntimeError, IndexError, ValueError, TypeError, MemoryError):
            continue
    return "ran" if ran else "raised"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--verbose", action="store_true", help="name each file before it is tried")
    args = parser.parse_args()
    if "libasan" not in Path("/proc/self/maps").read_text():  # which has a cap of its own
        resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    calls = torch.load(STORED / "calls.pt")
    contents = {name: (STORED / f"{name}.slipstream").read_bytes() for name in SMALL}
    outcomes = collections.Counter()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "mutated")
        for index in range(args.first, args.first + args.count):
            rng = random.Random(f"{args.seed} {index}")
            name = rng.choice(SMALL)
            path.unlink(missing_ok=True)
            path.write_bytes(mutated(rng, contents[name]))
            if args.verbose:
                print(index, name, file=sys.stderr)
            faulthandler.dump_traceback_later(SECONDS_FOR_A_FILE, exit=True)
            outcomes[outcome_of(path, calls[name][:2])] += 1
    print(dict(outcomes))


if __name__ == "__main__":
    main()
