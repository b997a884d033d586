"""The results of a race, as tables and as CSV."""

import csv
from pathlib import Path
from statistics import geometric_mean
from typing import Any

Row = dict[str, Any]

COUNTS = ("calls", "recordings", "fallbacks", "cpp_exceptions")
GROWTHS = ("warmup_growth_bytes", "kept_bytes", "steady_growth_bytes")
MEASURES = ("steady_s", "speedup", "warmup_s", *GROWTHS)


def duration(seconds: float) -> str:
    scale, unit = (1e6, "us") if seconds < 1e-3 else (1e3, "ms") if seconds < 1 else (1, "s")
    return f"{float(f'{seconds * scale:.3g}'):g}{unit}"


def speedup(row: Row, name: str) -> float | None:
    times = [row["results"].get(who, {}).get("steady_s") for who in ("eager", name)]
    return times[0] / times[1] if all(times) else None


def cell(row: Row, name: str) -> str:
    result, ratio = row["results"].get(name, {}), speedup(row, name)
    if ratio is None:
        return result.get("status", "-")
    steady = duration(result["steady_s"])
    return (
        steady
        if name == "eager"
        else f"{steady:<7} {ratio:6.2f}x  ({duration(result['warmup_s'])})"
    )


def print_times(rows: list[Row], names: list[str]) -> None:
    def line(label: str, cells: list[str]) -> None:
        print((f"{label:<20}{cells[0]:<10}" + "".join(f"{c:<28}" for c in cells[1:])).rstrip())

    line("workload", ["eager", *(f"{name} (warm-up)" for name in names[1:])])
    for group in dict.fromkeys(row["group"] for row in rows):
        members = [row for row in rows if row["group"] == group]
        for row in members:
            line(row["name"], [cell(row, name) for name in names])
        ratios = [[r for row in members if (r := speedup(row, name))] for name in names[1:]]
        means = [
            f"{geometric_mean(r):14.2f}x  {len(r)} of {len(members)}" if r else "-" for r in ratios
        ]
        line(f"= {group} geomean", ["", *means])


def print_footprints(rows: list[Row], names: list[str]) -> None:
    def megabytes(result: Row) -> str:
        return " / ".join(f"{result[key] / 2**20:.1f}" for key in GROWTHS if key in result) or "-"

    counts = COUNTS if "slipstream" in names else ()
    table = [["workload", *(f"{name} MB: warm-up / kept / later" for name in names), *counts]]
    for row in rows:
        stats = row["results"].get("slipstream", {}).get("stats", {})
        peaks = [megabytes(row["results"].get(name, {})) for name in names]
        table.append([row["name"], *peaks, *(str(stats.get(key, "-")) for key in counts)])
    for label, *cells in table:
        padded = (c.rjust(len(title) + 2) for c, title in zip(cells, table[0][1:], strict=True))
        print(f"{label:<20}" + "".join(padded))


def print_errors(rows: list[Row]) -> None:
    for row in rows:
        for name, result in row["results"].items():
            if "error" in result:
                error = " ".join(result["error"].split())[:300]
                print(f"{row['name']} / {name} {result['status']}: {error}")


def write_csv(rows: list[Row], path: Path) -> None:
    """One line for each workload and contender. What was not measured is empty."""
    columns = ("workload", "group", "contender", "status", *MEASURES, *COUNTS)
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, columns, extrasaction="ignore", lineterminator="\n")
        writer.writeheader()
        for row in rows:
            for name, result in row["results"].items():
                line = result | result.get("stats", {}) | {"speedup": speedup(row, name)}
                line = {k: f"{v:.4g}" if isinstance(v, float) else v for k, v in line.items()}
                writer.writerow(
                    line | {"workload": row["name"], "group": row["group"], "contender": name}
                )
