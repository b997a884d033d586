"""A slice of PyTorch's own samples. `make test-samples` runs them all."""

import re
import subprocess
import sys

from manual import ROOT

SLICE = """
    cat cumsum:gradients fft.ihfftn linalg.lu_solve:gradients logcumsumexp lu:gradients matmul
    nn.LayerNorm nn.MaxPool1d nn.functional.hardsigmoid nn.functional.selu permute:gradients softmax
    special.modified_bessel_k1 tensordot:gradients
"""


def test_operators_and_modules_match_eager():
    command = [sys.executable, ROOT / "tests" / "samples.py", *SLICE.split()]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    calls, replays = map(int, re.search(r"(\d+) calls, (\d+) replays", done.stdout).groups())
    # Each sample is run three or four times, and only its first call may have to be recorded.
    assert replays >= 2 / 3 * calls
