"""A seeded slice of PyTorch's own samples. `make test-samples` runs them all."""

import re
import subprocess
import sys

from manual import ROOT


def test_operators_and_modules_match_eager():
    script = ROOT / "tests" / "samples.py"
    done = subprocess.run([sys.executable, script, "--pick", "20"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    calls, replays = map(int, re.search(r"(\d+) calls, (\d+) replays", done.stdout).groups())
    assert replays > 0.6 * calls  # the rest are the first calls with each rank, dtype or option
