"""`SLIPSTREAM_LOG`: the parts of a report, as they happen."""

import functools
import logging
import os
from collections.abc import Callable, Set
from typing import Any

from slipstream import _core
from slipstream._explain import name_of, read_fallback, read_trace
from slipstream._findings import indented

_WORDS = ("recompiles", "fallbacks", "guards", "ir")


def start_from_environment() -> None:
    words = {word.strip() for word in os.environ.get("SLIPSTREAM_LOG", "").split(",")} - {""}
    if unknown := sorted(words.difference(_WORDS)):
        raise ValueError(
            f"SLIPSTREAM_LOG has the unknown word {unknown[0]!r}; "
            f"the valid words are: {', '.join(_WORDS)}"
        )
    if not words:
        return
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("[%(name)s] %(message)s"))
    handler.addFilter(lambda _: not logging.root.handlers)  # or each message would show twice
    logging.getLogger("slipstream").addHandler(handler)
    for word in words:
        logging.getLogger(f"slipstream.{word}").setLevel(logging.INFO)
    _core.set_listener(functools.partial(_listen, words))


def _listen(words: Set[str], kind: str, target: Callable[..., object], data: Any) -> None:
    def log(word: str, what: str, text: object) -> None:
        if word in words:
            logger = logging.getLogger(f"slipstream.{word}")
            logger.info("%s %s:\n%s", name_of(target), what, indented(text))

    if kind == "fallback":
        log("fallbacks", "ran in CPython", read_fallback(data, target))
        return
    trace = read_trace(data)
    if trace.cause:
        log("recompiles", "was recorded again", trace.cause)
    log("guards", "has a new trace, with these guards", "\n".join(trace.guards))
    log("ir", "has a new trace, which runs", trace.ir.rstrip())
