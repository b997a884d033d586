"""Reads the plans that a compiled callable holds."""

import re

from slipstream import _core


def steps(compiled, kind):
    """The lines that describe steps of one kind, such as "loop" or "call"."""
    text = _core.describe(compiled)
    assert "plan(" in text, text
    lines = (line.strip().removeprefix("generated ") for line in text.splitlines())
    return [line for line in lines if line.split(" ")[0] == kind]


def boxed_calls(compiled):
    """The operators that go through the dispatcher, without namespace or overload."""
    return [re.split(r"::|\.", line)[1] for line in steps(compiled, "call")]
