"""Formats saved rows as the tables and the chart of docs/benchmarks.md."""

import re
from collections.abc import Iterator
from pathlib import Path
from statistics import geometric_mean

from matplotlib.figure import Figure

from .results import Row, Setting, format_quantity, format_ratio, format_table_header, format_table_row

_SECTION_BY_SUITE = {
    "real": "Nearest neighbours in scans, grids, tracks and tables",
    "seven": "Nearest neighbours in other data",
    "nearest": "Nearest neighbours in other data",
    "searches": "Radii, pairs, metrics and votes",
    "small": "Small and awkward calls",
    "builds": "Building",
    "large": "Beyond memory",
    "startup": "Whole scripts and first answers",
    "filters": "Filters and updates",
    "updates": "Filters and updates",
    "remote": "Remote indexes",
    "clusters": "Clusters",
    "shapes": "Normals and covariances",
    "regions": "Boxes, polygons and densities",
    "joins": "Joins",
    "readers": "Reading files",
    "adapters": "Adapters",
    "cli": "The command line",
}
_VARIANT_PATTERN = re.compile(r", (k=\d+|float32|float64)(?=,|$)")
_LEVEL_NAMES = {"avx2": "AVX2", "avx512": "AVX-512"}


def _get_section(row: Row) -> str:
    return "Building" if row.name.startswith("Build in memory") else _SECTION_BY_SUITE[row.suite]


def _get_workload_name(row: Row) -> str:
    """Large batches that differ only in k or dtype share a table row."""
    return _VARIANT_PATTERN.sub("", row.name) if row.averaged else row.name


def _format_setting(setting: Setting) -> str:
    level_name = _LEVEL_NAMES.get(setting.level, setting.level)
    return f"{level_name}, {setting.threads} thread{'s' * (setting.threads > 1)}"


def format_tables(rows: list[Row]) -> Iterator[str]:
    """Yield the geometric means of the large batches, then a table per section."""
    rows_by_section = {
        section: [row for row in rows if _get_section(row) == section] for section in _SECTION_BY_SUITE.values()
    }
    settings = sorted({row.setting for row in rows if row.averaged})
    yield format_table_header(["Large batches", "Cases", *map(_format_setting, settings)])
    for section, section_rows in rows_by_section.items():
        ratios = [
            [row.ratio or 1 for row in section_rows if row.averaged and row.setting == setting] for setting in settings
        ]
        if any(ratios):
            yield format_table_row(
                [
                    section,
                    max(map(len, ratios)),
                    *(format_ratio(geometric_mean(values)) if values else "" for values in ratios),
                ]
            )
    for section, section_rows in rows_by_section.items():
        if section_rows:
            yield f"\n### {section}\n"
            yield from _format_table(section_rows)


def _format_table(rows: list[Row]) -> Iterator[str]:
    """A table row shows the values of its first case and setting, and the ratio range of all its cases."""
    settings = sorted({row.setting for row in rows if row.ratio})
    yield format_table_header(["Work", "kdstore", "Compared with", *map(_format_setting, settings)])
    for workload_name in dict.fromkeys(map(_get_workload_name, rows)):
        workload_rows = [row for row in rows if _get_workload_name(row) == workload_name]
        first_row = min(workload_rows, key=lambda row: row.setting)
        if baseline := first_row.best_baseline:
            baseline = f"{format_quantity(first_row.peers[baseline], first_row.unit)}, {baseline}"
        name = first_row.name if len({row.name for row in workload_rows}) == 1 else workload_name
        cells = ([row.ratio for row in workload_rows if row.setting == setting and row.ratio] for setting in settings)
        yield format_table_row([name, first_row.formatted_value, baseline, *map(_format_ratio_range, cells)])


def _format_ratio_range(ratios: list[float]) -> str:
    return " to ".join(dict.fromkeys(map(format_ratio, (min(ratios), max(ratios))))) if ratios else ""


def draw_chart(rows: list[Row], path: Path) -> None:
    """Plot the ratios of the large search batches on a logarithmic axis."""
    batch_rows = [row for row in rows if row.averaged and row.ratio]
    if not batch_rows:
        raise SystemExit("The chart needs rows from the seven, nearest, searches or real suite.")
    names = list(dict.fromkeys(map(_get_workload_name, batch_rows)))
    figure = Figure(figsize=(10, 1.4 + 0.2 * len(names)), layout="constrained")
    axes = figure.subplots()
    for setting in sorted({row.setting for row in batch_rows}):
        series = [row for row in batch_rows if row.setting == setting]
        positions = [names.index(_get_workload_name(row)) for row in series]
        axes.plot([row.ratio or 0 for row in series], positions, "o", markersize=4, label=_format_setting(setting))
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:.3g}x")
    axes.set_xlabel("Speed relative to the fastest peer (right of the line: kdstore is faster)")
    axes.set_yticks(range(len(names)), names, fontsize=8)
    axes.set_ylim(len(names), -1)
    axes.grid(alpha=0.3)
    figure.legend(loc="outside upper right", ncols=4, frameon=False)
    figure.savefig(path, dpi=110)
