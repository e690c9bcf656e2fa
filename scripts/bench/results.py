"""A benchmark result, its Markdown form, and the JSON file of results. `Row`'s fields are the JSON keys."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

_GENERAL_SUITES = ("seven", "nearest", "searches")
_GENERAL_GROUP = " + ".join(_GENERAL_SUITES)
_MEAN_TARGETS = {_GENERAL_GROUP: {"avx2": 6, "avx512": 8}, "real": {"avx2": 4, "avx512": 4}}
_VERDICTS = {True: "yes", False: "**no**", None: ""}
_UNIT_SCALES = {
    "s": [(1, "s"), (1e-3, "ms"), (1e-6, "µs")],
    "B": [(1e9, "GB"), (1e6, "MB"), (1e3, "kB"), (1, "B")],
    "": [(1, "")],
}


class Setting(NamedTuple):
    level: str
    holdout: bool
    threads: int

    def __str__(self) -> str:
        return f"{self.level}, {'holdout, ' * self.holdout}{self.threads} thread{'s' * (self.threads > 1)}"


@dataclass
class Row:
    suite: str
    name: str
    threads: int
    holdout: bool
    scale: float
    value: float
    unit: str = "s"  # seconds, or "B" for bytes; lower is better
    peers: dict[str, float] = field(default_factory=dict)  # each baseline's value, by name
    target: float | None = None  # the minimum ratio
    limit: float | None = None  # the maximum value
    averaged: bool = False  # a large batch of searches, which counts in the geometric means
    level: str = ""  # kdstore's instruction set
    note: str = ""  # run-specific detail, such as the slowest call

    @property
    def workload_key(self) -> tuple[str, str, int, bool, float]:
        """The fields that determine the baselines' values."""
        return self.suite, self.name, self.threads, self.holdout, self.scale

    @property
    def setting(self) -> Setting:
        return Setting(self.level, self.holdout, self.threads)

    @property
    def formatted_value(self) -> str:
        return format_quantity(self.value, self.unit) + (f" ({self.note})" if self.note else "")

    @property
    def best_baseline(self) -> str:
        return min(self.peers, key=self.peers.__getitem__, default="")

    @property
    def ratio(self) -> float | None:
        return self.peers[self.best_baseline] / self.value if self.peers and self.value else None

    @property
    def is_target_met(self) -> bool | None:
        if self.limit is not None:
            return self.value <= self.limit
        return None if self.target is None or self.ratio is None else self.ratio >= self.target

    @property
    def formatted_target(self) -> str:
        if self.limit is not None:
            return f"≤ {format_quantity(self.limit, self.unit)}"
        return "" if self.target is None else f"≥ {self.target:.3g}x"

    def format_markdown(self) -> str:
        baseline_value = format_quantity(self.peers[self.best_baseline], self.unit) if self.peers else ""
        baseline_cells = [self.best_baseline, baseline_value, format_ratio(self.ratio)]
        target_cells = [self.formatted_target, _VERDICTS[self.is_target_met]]
        return format_table_row(
            [self.name, self.level, self.threads, self.formatted_value, *baseline_cells, *target_cells]
        )


COLUMNS = ["Work", "CPU", "Threads", "kdstore", "Fastest peer", "Peer", "Ratio", "Target", "Met"]


def format_quantity(value: float, unit: str) -> str:
    size, name = next((step for step in _UNIT_SCALES[unit] if value >= 0.9995 * step[0]), _UNIT_SCALES[unit][-1])
    return f"{value / size:.3g} {name}"


def format_ratio(ratio: float | None) -> str:
    return "" if ratio is None else f"{ratio:.{2 if ratio < 10 else 1}f}x"


def format_table_row(cells: Iterable[object]) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def format_table_header(columns: list[str]) -> str:
    return f"{format_table_row(columns)}\n{'|---' * len(columns)}|"


def format_geometric_means(rows: list[Row]) -> Iterator[str]:
    """Yield a table of geometric means over the large batches, per suite and for the general suites."""
    averaged = [row for row in rows if row.averaged and row.ratio]
    if not averaged:
        return
    groups = {row.suite: [other for other in averaged if other.suite == row.suite] for row in averaged}
    if groups.keys() >= set(_GENERAL_SUITES):
        groups[_GENERAL_GROUP] = [row for row in averaged if row.suite in _GENERAL_SUITES]
    yield format_table_header(["Suite", "Setting", "Rows", "Geometric mean", "Target", "Met", "Worst"])
    for suite, group in groups.items():
        for setting in sorted({row.setting for row in group}):
            ratios = {row.name: row.ratio or 0 for row in group if row.setting == setting}
            mean, worst = geometric_mean(ratios.values()), min(ratios, key=ratios.__getitem__)
            target = _MEAN_TARGETS.get(suite, {}).get(setting.level)
            target_cells = [f"≥ {target}x", _VERDICTS[mean >= target]] if target else ["", ""]
            yield format_table_row(
                [
                    suite,
                    setting,
                    len(ratios),
                    format_ratio(mean),
                    *target_cells,
                    f"{format_ratio(ratios[worst])}: {worst}",
                ]
            )


def load_rows(path: Path) -> list[Row]:
    return [Row(**fields) for fields in json.loads(path.read_text())]


def save_rows(path: Path, rows: Iterable[Row]) -> None:
    """Write `rows` as JSON. Later rows replace earlier ones with the same workload and level."""
    latest = {(row.workload_key, row.level): asdict(row) for row in rows}
    temporary_path = path.with_name(f"{path.name}.part")
    temporary_path.write_text(json.dumps(list(latest.values()), indent=1))
    temporary_path.replace(path)
