"""What cannot be saved, what a loaded program does not cover, and files that must not load."""

import dataclasses
import functools
import os
import subprocess
import sys

import pytest
import safetensors
import torch
from torch import nn

import slipstream
from manual import ROOT
from saved.files import STORED, put_together, take_apart
from support import assert_same

POLICY = (STORED / "policy.slipstream").read_bytes()
X = torch.ones(3)
WHOLE = torch.zeros(3)
PART = WHOLE[1:2]


@pytest.fixture
def ship(tmp_path):
    def ship(target, *calls, **keywords):
        compiled = slipstream.compile(target)
        for args in calls:
            compiled(*args, **keywords)
        slipstream.save(compiled, tmp_path / "program")
        return slipstream.load(tmp_path / "program")

    return ship


def branching(x, settings, *, scale):
    if x.sum() > 0:
        return x * scale + settings.get("shift", 0)
    return -x


@pytest.mark.parametrize(
    ("args", "keywords", "message"),
    [
        ((-X, {}), {"scale": 2}, r"goes the other way\n.*, in branching\n  if x.sum\(\) > 0:"),
        (
            (X.double(), {}),
            {"scale": 2},
            r"x must be a CPU tensor of Float with sizes \[3\]\n.*py:",
        ),
        ((X[:2], {}), {"scale": 2}, r"x must be a CPU tensor of Float with sizes \[3\]"),
        ((X, {}), {"scale": 3}, "scale must be 2"),
        ((X, {}), {"scale": 2.0}, "scale must be 2"),
        ((X, {"shift": 1}), {"scale": 2}, r"settings\['shift'\] must be absent"),
        ((X, []), {"scale": 2}, "settings must be a dict"),
        ((X,), {"scale": 2}, "the positional arguments must be a tuple of 2"),
        ((X, {}), {}, r"the keyword arguments must be just \[scale\]"),
    ],
)
def test_a_call_that_is_not_covered_names_the_check(ship, args, keywords, message):
    loaded = ship(branching, (X, {}), scale=2)
    assert_same(loaded(X * 3, {"other": object()}, scale=2), X * 6)
    with pytest.raises(slipstream.NotCovered, match=message):
        loaded(*args, **keywords)


def test_such_a_call_has_written_and_drawn_nothing(ship):
    def fn(x, log):
        log.add_(torch.rand_like(log))
        return x + 1 if x.sum() > 0 else x

    for size in 4, 1 << 16:
        loaded, log = ship(fn, (X, torch.zeros(size))), torch.zeros(size)
        state = torch.get_rng_state()
        with pytest.raises(slipstream.NotCovered):
            loaded(-X, log)
        assert not log.any()
        assert torch.get_rng_state().equal(state)
        loaded(X, log)
        torch.set_rng_state(state)
        assert log.equal(torch.rand(size))


def test_the_caller_s_modes_and_strides_do_not_matter(ship):
    layer = nn.Linear(3, 2)
    loaded, x = ship(layer, (torch.ones(4, 3),)), torch.randn(3, 4).t()
    with torch.inference_mode(), torch.autocast("cpu"):
        got = loaded(x.clone())
    assert_same([got, loaded(x.requires_grad_())], [layer(x).detach()] * 2)


def test_arguments_that_were_one_tensor_must_be_again(ship):
    loaded = ship(lambda a, b: a + 2 * b, (X, X))
    assert_same(loaded(X, X), 3 * X)
    with pytest.raises(slipstream.NotCovered, match="the very tensor"):
        loaded(X, X + 1)


def test_a_tensor_that_is_only_handed_back_must_be_a_tensor(ship):
    loaded = ship(lambda x, pair: (x * 2, pair[1], pair[0] + 1), (X, [X + 1, X + 2]))
    other = torch.arange(5)
    assert_same(loaded(X, [X * 3, other]), (2 * X, other, 4 * X))
    with pytest.raises(slipstream.NotCovered, match=r"pair\[1\] must be a CPU tensor"):
        loaded(X, [X * 3, object()])


def test_a_write_through_a_view_reaches_the_argument_or_the_state(ship):
    state = torch.zeros(3)

    def fn(x):
        x[1:].add_(1)
        state[:2] += x[1:]
        return state * 1

    loaded, x = ship(fn, (torch.zeros(3),)), torch.ones(3)
    assert_same([loaded(x), x], [torch.tensor([3.0, 3, 0]), torch.tensor([1.0, 2, 2])])


def test_a_result_may_be_written_on_both_sides_of_a_write_to_an_argument(ship):
    def fn(x):
        out = x.neg().abs_()
        x.mul_(2)
        return out.add_(x)

    assert_same(ship(fn, (torch.ones(3),))(torch.ones(3)), 3 * X)


def test_a_cached_function_is_no_state(ship):
    gain = functools.cache(lambda size: 1 / size)
    assert_same(ship(lambda x: x * gain(len(x)), *[(X,)] * 3)(X), X / 3)


def printing(x):
    y = x.sin()
    print(end="")
    return y.cos()


class Counting:
    calls = 0

    def __call__(self, x):
        self.calls = (self.calls + 1) % 2
        return x * self.calls


@dataclasses.dataclass
class Settings:
    gain: float = 2.0


@pytest.mark.parametrize(
    ("target", "args", "message"),
    [
        (printing, (X,), r'only Python can make\n.*, in printing\n  print\(end=""\)'),
        (Counting(), (X,), "it changes 'calls'"),
        (lambda x, own: x * own.gain, (X, Settings()), "an attribute of an argument|is a Settings"),
        (lambda x, log: log.append(x * 2), (X, []), "changes a .* that is older"),
        (lambda x: (x * 2, Counting()), (X,), "it returns a Counting"),
        (lambda x: x.as_strided((2,), (1,)) * 2, (X,), "as_strided does not check its arguments"),
        (
            lambda x: WHOLE * PART.copy_(x[:1]),
            (X,),
            "writes to PART, which shares memory with WHOLE",
        ),
        (lambda x: x * 2, (X.to("meta"),), "not an ordinary one on the CPU"),
        (
            lambda x: torch.autograd.grad(x.sin().sum(), x),
            (X.clone().requires_grad_(),),
            "backward",
        ),
    ],
)
def test_a_trace_that_needs_python_is_refused(ship, tmp_path, target, args, message):
    with pytest.raises(ValueError, match=message):
        ship(target, *[args] * 4)
    assert not list(tmp_path.iterdir())


def test_there_must_be_a_trace(ship):
    with pytest.raises(ValueError, match="no trace to save"):
        ship(torch.sin)


def test_a_failure_leaves_the_older_file(ship, tmp_path, monkeypatch):
    ship(torch.sin, (X,))
    monkeypatch.setattr(os, "fsync", lambda _: (_ for _ in ()).throw(OSError("the disk is full")))
    with pytest.raises(OSError, match="the disk is full"):
        ship(torch.cos, (X,))
    assert [each.name for each in tmp_path.iterdir()] == ["program"]
    assert_same(slipstream.load(tmp_path / "program")(X), X.sin())


def test_any_reader_of_safetensors_finds_the_weights(ship, tmp_path):
    layer = nn.Linear(3, 2)
    ship(layer, (X,))
    with safetensors.safe_open(tmp_path / "program", "pt") as file:
        assert_same(file.get_tensor("self.weight"), layer.weight.detach())


def edited(change):
    header, data = take_apart(POLICY)
    change(header["__metadata__"], header["__metadata__"]["slipstream_program"]["traces"][0])
    return put_together(header, data)


def naming(operator):
    return edited(lambda _, trace: trace["nodes"][0].update(call=operator))


BAD_FILES = {
    "it has only 0 bytes": b"",
    "not a saved Slipstream program": b"PK" + POLICY,
    "truncated within its header": POLICY[:200],
    "it is truncated: a tensor ends": POLICY[:-4],
    "its checksum is wrong": POLICY[:-1] + bytes([POLICY[-1] ^ 1]),
    "format 2, .* upgrade": edited(lambda metadata, _: metadata.update(slipstream_version="2")),
    "does more than compute": naming("from_file"),
    "does not check its arguments": naming("_unsafe_index.Tensor"),
    "has no operator": naming("system"),
    "used before it is defined": edited(lambda _, trace: trace["nodes"].reverse()),
    "more than 4294967296 elements": edited(
        lambda _, trace: trace["values"][0].update(sizes=[2**20] * 2, strides=[1, 1])
    ),
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_file_is_refused_with_the_cause(tmp_path, cause):
    (tmp_path / "bad").write_bytes(BAD_FILES[cause])
    with pytest.raises(ValueError, match=f"cannot load .*bad: .*{cause}"):
        slipstream.load(tmp_path / "bad")


def test_what_is_no_file_is_refused(tmp_path):
    with pytest.raises(FileNotFoundError):
        slipstream.load(tmp_path / "absent")
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(ValueError, match="not a regular file"):
        slipstream.load(tmp_path / "pipe")


def test_no_mutated_file_crashes_or_hangs():
    command = [sys.executable, "-m", "saved.mutate", "--count", "1500"]
    done = subprocess.run(command, cwd=ROOT / "tests", capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
    assert all(outcome in done.stdout for outcome in ("refused", "raised", "ran"))
