"""Every case under `cases/` behaves as in eager. Pick some with `pytest tests/parity -k NAME`."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest

from parity import runner

# Cases that are correct but never replay, as `"file.case": "reason"`. One that starts to replay
# fails until its row is removed.
NO_REPLAY = {}


@pytest.fixture(scope="module")
def judge(request):
    """Cases fork from a new interpreter, which has none of this one's threads, hooks or filters."""
    compiler = request.config.getoption("--parity-compiler")
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, runner.prepare, (compiler,)) as pool:
        yield lambda label: pool.submit(runner.judge, label, compiler).result()


@pytest.mark.parametrize("label", runner.CASES)
def test_case(label, judge, request):
    verdict, detail = judge(label)
    if verdict == "skip":
        pytest.skip(detail)
    if label in NO_REPLAY and request.config.getoption("--parity-compiler") == "slipstream":
        if verdict == "no-replay":
            pytest.xfail(NO_REPLAY[label])
        assert verdict != "pass", "this case replays: remove it from NO_REPLAY"
    if verdict != "pass":
        pytest.fail(f"[{verdict}] {detail}", pytrace=False)


def test_expected_failures_name_cases_that_should_replay():
    marked = {label for label, fn in runner.CASES.items() if getattr(fn, "replays", False)}
    assert set(NO_REPLAY) <= marked
