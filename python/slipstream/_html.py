"""A report as HTML: the user's source, and beside each line its operators and their kernels."""

import linecache
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from html import escape

from slipstream._findings import Fallback, Findings, Location, Trace

_CONTEXT = 2  # lines of source around each that ran an operator
_MOST_ITEMS = 2000  # in one list

# Every rule starts with the class, since in a notebook the page is not ours.
_STYLE = """
.slipstream { font: 14px/1.45 system-ui, sans-serif; color: #1d232a; background: #fff;
  padding: 1em }
.slipstream h1 { font-size: 1.4em; margin: 0 }
.slipstream h2 { font-size: 1.15em; margin: 1.3em 0 .3em; border-bottom: 1px solid #d5dae0 }
.slipstream p { margin: .3em 0 }
.slipstream pre, .slipstream li, .slipstream td { font: 12.5px/1.5 ui-monospace, monospace }
.slipstream pre, .slipstream li { white-space: pre-wrap; overflow-wrap: anywhere; margin: 0 }
.slipstream table { border-collapse: collapse; table-layout: fixed; width: 100%; margin: .6em 0 }
.slipstream th { text-align: left; background: #eef1f4; padding: .2em .5em;
  overflow-wrap: anywhere }
.slipstream td { text-align: left; vertical-align: top; padding: 0 .5em }
.slipstream .line { color: #66707c; text-align: right }
.slipstream .ran { border-block: 1px solid #eef1f4; background: #fafbfc }
.slipstream .op, .slipstream .kernel { display: inline-block; margin: 1px 3px 1px 0;
  padding: 0 .4em; border-radius: 3px; background: #e6e9ed }
.slipstream .kernel { background: hsl(var(--hue) 70% 84%) }
.slipstream .note { border-left: 3px solid #d98a00; background: #fff7e8; padding: .4em .7em;
  margin: .5em 0 }
.slipstream summary { cursor: pointer; margin: .3em 0 }
.slipstream ul { list-style: none; margin: 0; padding-left: 1em }
"""


def fragment(report: Findings) -> str:
    return f'<style>{_STYLE}</style><div class="slipstream">{_report(report)}</div>'


def page(report: Findings) -> str:
    return (
        '<!doctype html><html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{escape(report.name)} under Slipstream</title></head>"
        f"<body>{fragment(report)}</body></html>\n"
    )


def _report(report: Findings) -> str:
    counts = report.stats
    parts = [
        f"<h1>{escape(report.name)}</h1><p>{counts.calls} calls: {counts.replays} replays, "
        f"{counts.recordings} recordings, {counts.fallbacks} fallbacks</p>",
        *(f"<pre>{escape(line)}</pre>" for line in report.summary[1:]),
        *(_trace(number, trace) for number, trace in enumerate(report.traces)),
        *map(_fallback, report.fallbacks),
        *(f"<h2>Callee</h2>{_report(each)}" for each in report.callees if each.stats.replays),
    ]
    return "".join(parts)


def _trace(number: int, trace: Trace) -> str:
    cause = f" Recorded because <code>{escape(trace.cause)}</code>." if trace.cause else ""
    kernels = [f"{_badge(n, text)}{escape(text)}" for n, text in enumerate(trace.kernels)]
    parts = [
        f"<h2>Trace {number}</h2><p>{trace.replays} replays, {trace.exits} exits.{cause}</p>",
        *(f'<pre class="note">{escape(advice)}</pre>' for advice in trace.advice),
        _listings(trace),
        _folded(f"{len(kernels)} fused kernels", kernels),
        _folded(f"{len(trace.guards)} guards", [escape(guard) for guard in trace.guards]),
        _folded("The program", [escape(line) for line in trace.ir.splitlines()]),
    ]
    return "".join(parts)


def _fallback(fallback: Fallback) -> str:
    return (
        f'<h2>Fallback, {fallback.calls} calls</h2><pre class="note">{escape(str(fallback))}</pre>'
    )


def _listings(trace: Trace) -> str:
    """A table for each function, in the order in which they first ran an operator."""
    operators: dict[Location, Counter[str]] = defaultdict(Counter)
    for name, place in zip(trace.operators, trace._operator_places, strict=True):
        operators[place][name.partition("::")[2].partition(".")[0]] += 1
    badges: dict[Location, list[str]] = defaultdict(list)
    for number, places in enumerate(trace._kernel_places):
        for place in places:
            badges[place].append(_badge(number, trace.kernels[number]))

    functions: dict[tuple[str, str], dict[int, str]] = defaultdict(dict)
    for place, counts in operators.items():
        names = (escape(name) + (f" &times;{n}" if n > 1 else "") for name, n in counts.items())
        chips = "".join(f'<span class="op">{name}</span>' for name in names)
        cells = f"<td>{chips}</td><td>{''.join(badges[place][:_MOST_ITEMS])}</td>"
        functions[place.file, place.name][place.line] = cells
    return "".join(_listing(file, name, lines) for (file, name), lines in functions.items())


def _listing(file: str, name: str, cells: dict[int, str]) -> str:
    rows = []
    for line in _with_context(cells):
        source = linecache.getline(file, line)
        if not source and line not in cells:
            continue
        rows.append(
            ('<tr class="ran">' if line in cells else "<tr>")
            + f'<td class="line">{line or ""}</td><td><pre>{escape(source.rstrip())}</pre></td>'
            + cells.get(line, "<td></td><td></td>")
            + "</tr>"
        )
    title = f"{name} in {file}" if file else name
    return (
        '<table><col style="width:4em"><col><col style="width:28%"><col style="width:18%">'
        f'<tr><th colspan="2">{escape(title)}</th><th>Operators</th><th>Kernels</th></tr>'
        f"{''.join(rows)}</table>"
    )


def _with_context(lines: Iterable[int]) -> list[int]:
    return sorted({near for line in lines for near in range(line - _CONTEXT, line + _CONTEXT + 1)})


def _badge(number: int, text: str) -> str:
    hue = number * 137 % 360  # the golden angle keeps neighbours apart
    return f'<span class="kernel" style="--hue:{hue}" title="{escape(text)}">{number + 1}</span>'


def _folded(title: str, items: Sequence[str]) -> str:
    shown = list(items[:_MOST_ITEMS])
    if len(items) > _MOST_ITEMS:
        shown.append(f"... and {len(items) - _MOST_ITEMS} more")
    listed = "".join(f"<li>{item}</li>" for item in shown)
    return f"<details><summary>{title}</summary><ul>{listed}</ul></details>"
