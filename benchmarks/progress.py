"""Shows how far a long run has come, on stderr."""

import sys
import time
from collections.abc import Iterator, Sequence
from typing import Any

WIDTH = 24


def with_progress(workloads: Sequence[Any]) -> Iterator[Any]:
    """Yields the workloads. A terminal gets one line that is redrawn, and a log a line for each."""
    start, total, live = time.monotonic(), len(workloads), sys.stderr.isatty()
    for done, workload in enumerate(workloads):
        minutes, seconds = divmod(int(time.monotonic() - start), 60)
        bar = ("#" * (WIDTH * done // total)).ljust(WIDTH, ".")
        line = f"[{bar}] {done + 1}/{total} {minutes}:{seconds:02} {workload.name}"
        sys.stderr.write(f"\r\033[K{line}" if live else f"{line}\n")
        sys.stderr.flush()
        yield workload
    if live:
        sys.stderr.write("\r\033[K")
        sys.stderr.flush()
