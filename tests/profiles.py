"""Profiles a call, and reads the events back from its Chrome trace."""

import json
import tempfile
import threading
from dataclasses import dataclass
from pathlib import Path

import torch

running_thread = threading.get_native_id


@dataclass
class Event:
    name: str
    thread: int
    start: float
    end: float
    shapes: list | None

    def spans(self, other):
        return other is not self and self.start <= other.start and other.end <= self.end + 0.01

    def holds(self, other):
        return self.thread == other.thread and self.spans(other)


def events_of(fn, *args, **settings):
    """The events of `fn(*args)`, by their start."""
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, acc_events=True, **settings) as profile:
        fn(*args)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trace.json")
        profile.export_chrome_trace(str(path))
        trace = json.loads(path.read_text())["traceEvents"]
    events = [
        Event(e["name"], e["tid"], e["ts"], e["ts"] + e["dur"], e["args"].get("Input Dims"))
        for e in trace
        if e.get("cat") in ("cpu_op", "user_annotation")
    ]
    return sorted(events, key=lambda event: (event.start, -event.end))


def named(events, name):
    return [event for event in events if event.name == name]


def inside(events, outer):
    """The names of the events that `outer` holds."""
    return [event.name for event in events if outer.holds(event)]
