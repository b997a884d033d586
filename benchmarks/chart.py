"""Draws the CSV of a race or of whole jobs: `python benchmarks/chart.py race.csv race.svg`."""

import csv
import math
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from html import escape
from pathlib import Path

from report import duration

Line = dict[str, str]

# In the order of drawing. The colours stay apart under the common kinds of colour blindness.
SERIES = {
    "slipstream": ("Slipstream", "#0072b2"),
    "slipstream-freeze": ("Slipstream, freezing", "#56b4e9"),
    "inductor": ("torch.compile", "#e69f00"),
    "inductor-freeze": ("torch.compile, freezing", "#d55e00"),
    "onnxruntime": ("ONNX Runtime", "#009e73"),
    "openvino": ("OpenVINO", "#cc79a7"),
    "jit": ("TorchScript", "#9a9a9a"),
}
WIDTH, TOP, BAR, GAP, GROUP_GAP = 900, 78, 9, 7, 12


@dataclass
class Panel:
    """Bars on a logarithmic axis. They start at `origin`, or else at the left edge."""

    title: str
    column: str
    left: int
    width: int
    label: Callable[[float], str]
    origin: float | None = None
    low: int = 0
    high: int = 1

    def fit(self, lines: list[Line]) -> None:
        values = [float(line[self.column]) for line in lines if line[self.column]]
        values += [self.origin] if self.origin else []
        self.low = math.floor(math.log10(min(values, default=1)))
        self.high = max(self.low + 1, math.ceil(math.log10(max(values, default=1))))

    def x(self, value: float) -> float:
        return self.left + self.width * (math.log10(value) - self.low) / (self.high - self.low)

    def axis(self, bottom: int) -> Iterator[str]:
        yield text(self.left, TOP - 28, self.title, 'font-size="13" font-weight="600"')
        for value in (10.0**power for power in range(self.low, self.high + 1)):
            x, colour = self.x(value), "#444" if value == self.origin else "#ddd"
            yield f'<path d="M{x:.1f} {TOP - 6}V{bottom}" stroke="{colour}"/>'
            yield text(x, TOP - 10, self.label(value), 'text-anchor="middle" fill="#555"')

    def bar(self, line: Line, y: int) -> Iterator[str]:
        start = self.x(self.origin) if self.origin else self.left
        if line["status"] != "ok":
            yield text(start + 4, y + BAR - 1, line["status"], 'font-size="9" fill="#777"')
            return
        value = float(line[self.column])
        left, right = sorted((start, self.x(value)))
        colour = SERIES[line["contender"]][1]
        size = f'width="{max(right - left, 1):.1f}" height="{BAR - 1}"'
        yield f'<rect x="{left:.1f}" y="{y}" {size} fill="{colour}"/>'
        yield text(right + 4, y + BAR - 1, self.label(value), 'font-size="9"')


def text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" {style}>{escape(words)}</text>'


def ratio(value: float) -> str:
    return f"{float(f'{value:.2g}'):g}x"


def legend(names: list[str]) -> Iterator[str]:
    for index, name in enumerate(names):
        x, (title, colour) = 150 + 170 * index, SERIES[name]
        yield f'<rect x="{x}" y="14" width="12" height="12" fill="{colour}"/>'
        yield text(x + 18, 24, title, 'font-size="13"')


def draw(table: Path) -> str:
    with table.open(newline="") as file:
        lines = [line for line in csv.DictReader(file) if line["contender"] in SERIES]
    names = [name for name in SERIES if any(line["contender"] == name for line in lines)]
    panels = [
        Panel("Speed, relative to eager (higher is better)", "speedup", 150, 380, ratio, origin=1),
        Panel("Warm-up (lower is better)", "warmup_s", 600, 250, duration),
    ]
    if "warmup_s" not in lines[0]:
        title = "Speed of the whole job, relative to eager (higher is better)"
        panels = [Panel(title, "speedup", 150, 700, ratio, origin=1)]
    for panel in panels:
        panel.fit(lines)

    bars, y, group = [], TOP - GROUP_GAP, None
    for workload in dict.fromkeys(line["workload"] for line in lines):
        own = [line for line in lines if line["workload"] == workload]
        y += GROUP_GAP if own[0]["group"] != group else 0
        group = own[0]["group"]
        bars.append(text(138, y + BAR * len(own) / 2 + 3, workload, 'text-anchor="end"'))
        for line in sorted(own, key=lambda line: names.index(line["contender"])):
            bars += [part for panel in panels for part in panel.bar(line, y)]
            y += BAR
        y += GAP

    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {y + 10}" '
        'font-family="sans-serif" font-size="11" fill="#222">',
        '<rect width="100%" height="100%" fill="#fff"/>',
        *legend(names),
        *(part for panel in panels for part in panel.axis(y)),
        *bars,
        "</svg>\n",
    ]
    return "\n".join(parts)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    Path(sys.argv[2]).write_text(draw(Path(sys.argv[1])))
