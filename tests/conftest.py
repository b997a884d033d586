"""Options and fixtures for every test."""

import pytest
import torch

pytest.register_assert_rewrite("support")


def pytest_addoption(parser):
    parser.addoption(
        "--parity-compiler",
        default="slipstream",
        choices=["slipstream", "dynamo", "eager"],
        help="what the parity cases compare with eager",
    )


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
