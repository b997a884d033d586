"""The manual's examples run, and so do the programs in examples/."""

import re
import subprocess
import sys

import pytest
import transformers

from manual import ROOT, examples_in, printed_in

PAGES = [
    page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if examples_in(page)
]
# One example stops a debugger, and would otherwise end the process.
PROLOGUE = "import signal\nsignal.signal(signal.SIGTRAP, signal.SIG_IGN)\n"
EPILOGUE = "\nassert slipstream.stats().replays > 0\n"


def run(script, *args, folder):
    command = [sys.executable, script, *args]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return done.stdout


def replays_in(output):
    return int(re.search(r"replays=(\d+)", output)[1])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_runs(page, tmp_path):
    (tmp_path / "page.py").write_text(PROLOGUE + examples_in(page) + EPILOGUE)
    output = run("page.py", folder=tmp_path).splitlines()
    for line in printed_in(page):
        pattern = re.escape(line).replace(re.escape("..."), ".*")
        assert any(re.fullmatch(pattern, each) for each in output), line


def test_generation(tmp_path):
    config = transformers.GPT2Config(
        vocab_size=259, n_embd=16, n_layer=2, n_head=2, bos_token_id=1, eos_token_id=1
    )
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path)
    transformers.ByT5Tokenizer().save_pretrained(tmp_path)
    output = run(ROOT / "examples/generate.py", "--model", tmp_path, folder=tmp_path)
    assert "The tokens are the same." in output
    assert replays_in(output) > 100


def test_reinforcement_learning(tmp_path):
    output = run(ROOT / "examples/reinforce.py", folder=tmp_path)
    lengths = [float(each) for each in re.findall(r"([\d.]+) steps upright", output)]
    assert lengths[-1] > 2 * lengths[0]
    assert replays_in(output) > 1000


def test_training(tmp_path):
    output = run(ROOT / "examples/train.py", folder=tmp_path)
    eager, compiled = map(float, re.findall(r"loss ([\d.]+)", output))
    assert compiled == pytest.approx(eager, rel=0.1)
    assert compiled < 0.01
    assert replays_in(output) >= 996
