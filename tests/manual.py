"""The examples in the manual."""

import re
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def examples_in(page):
    """The page's blocks of Python, as one script."""
    return "\n".join(
        re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    )
