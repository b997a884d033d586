"""The examples in the manual."""

import re
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def blocks_in(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def examples_in(page):
    """The page's blocks of Python, as one script."""
    return "\n".join(blocks_in(page, "python"))


def printed_in(page):
    """The lines that the page says that script prints. In them, `...` stands for any text."""
    return "".join(blocks_in(page, "text")).splitlines()
