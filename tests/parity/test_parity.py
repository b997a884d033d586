"""Every case under `cases/` behaves as in eager. Pick some with `pytest tests/parity -k NAME`."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest

from parity import runner


@pytest.fixture(scope="module")
def judge(request):
    """Cases fork from a new interpreter, which has none of this one's threads, hooks or filters."""
    compiler = request.config.getoption("--parity-compiler")
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, runner.prepare, (compiler,)) as pool:
        yield lambda label: pool.submit(runner.judge, label, compiler).result()


@pytest.mark.parametrize("label", runner.CASES)
def test_case(label, judge):
    verdict, detail = judge(label)
    if verdict == "skip":
        pytest.skip(detail)
    if verdict != "pass":
        pytest.fail(f"[{verdict}] {detail}", pytrace=False)
