"""Write any missing reference index files and directories of the current format.

An existing one is never rewritten: it represents the indexes that users already have. The tests compare each
with its input here, so a case may be added but not changed.
"""

from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import pyarrow as pa

import kdstore
from kdstore.loader import merge_policy
from kdstore.store import layout

REFERENCE_DIRECTORY = Path(__file__).parents[1] / "tests" / "store" / "reference"  # contains format 1
CURRENT_DIRECTORY = REFERENCE_DIRECTORY / f"format-{layout.FORMAT}"


class Case(NamedTuple):
    points: np.ndarray
    options: dict[str, Any]
    columns: pa.Table | None = None
    added: int = 0  # the last rows are added by an update, which also deletes
    deleted: tuple[int, ...] = ()
    wide_ids: bool = False


def generate_points(size: int, *ranges: tuple[float, float]) -> np.ndarray:
    """Use arithmetic, since NumPy's random streams may change between versions."""
    lows, highs = np.array(ranges, float).T
    fractions = np.arange(1, size + 1)[:, None] ** 2 * (7919 + 602 * np.arange(len(ranges))) % 1021 / 1021
    return lows + fractions * (highs - lows)


def make_all_type_columns(size: int) -> pa.Table:
    """Return a column of each storable type, with extreme values, and with nulls except in the last two."""
    rows = np.arange(size)
    is_null = rows % 5 == 3
    values: dict[str, Any] = {"bool": rows % 3 == 0, "text": [f"{row} né 東京"[: row % 9] for row in rows]}
    for name in (f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)):
        values[name] = np.array([np.iinfo(name).min, np.iinfo(name).max, *range(2, size)], name)
    values |= {name: (rows / 7).astype(name) for name in ("float32", "float64")}
    values |= {unit: (rows * 1001 - 5000).astype(f"datetime64[{unit}]") for unit in ("D", "s", "ms", "us", "ns")}
    columns = {name: pa.array(column, mask=is_null) for name, column in values.items()}
    columns["zoned"] = columns["ms"].cast(pa.timestamp("ms", "Europe/Zurich"))
    return pa.table(columns | {"whole number": rows, "whole text": rows.astype(str)})


def make_edge_case_columns(points: np.ndarray) -> pa.Table:
    """Return values that are hard to compare. Most increase with the first axis, so that zone maps prune."""
    texts = ["", "\0", "a", "a\0", "a\0b", "seven b", "seven b\0", "seven by", "seven bytes and 1"]
    choices: dict[str, Any] = {"bool": [False, True], "text": [*texts, "seven bytes and 2", "é", "東京"]}
    for name in (f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)):
        low, high = np.iinfo(name).min, np.iinfo(name).max
        choices[name] = np.array(sorted({low, low + 1, 0, 1, high // 2, high // 2 + 1, high - 1, high}), name)
    for name in ("float32", "float64"):
        tiny, huge = np.finfo(name).smallest_subnormal, np.finfo(name).max
        choices[name] = np.array([-np.inf, -huge, -1.5, -tiny, -0.0, 0.0, tiny, 0.1, huge, np.inf], name)
    for unit in ("D", "s", "ms", "us", "ns"):
        choices[unit] = np.array([-20_000, -1, 0, 1, 20_000], f"datetime64[{unit}]")
    choices["zoned"] = pa.array(choices["ms"], pa.timestamp("ms", "Europe/Zurich"))
    rows, fractions = np.arange(len(points)), points[:, 0].argsort(kind="stable").argsort() / len(points)
    fractions = np.where(rows % 11 == 5, 1 - fractions, fractions) % 1
    is_null = (rows % 7 == 3) | (abs(fractions - 0.3) < 0.03)
    return pa.table(
        {
            name: pa.array(values).take(pa.array((fractions * len(values)).astype(int), mask=is_null))
            for name, values in choices.items()
        }
    )


def insert_nans(points: np.ndarray) -> np.ndarray:
    points[[0, 10, 11, -1], 0] = np.nan
    return points


_CONDITION_POINTS = insert_nans(generate_points(270, (-15, 25), (0, 10))).astype("float32")
CASES = {
    "euclidean": Case(generate_points(150, (-1, 1), (0, 5), (1e6, 1e6 + 2)), {"leaf_size": 2}),
    "float32": Case(generate_points(70, (0, 1), (0, 1)).astype("float32"), {"split": "cycle", "leaf_size": 8}),
    "periodic": Case(generate_points(70, (-15, 25), (0, 10)), {"period": (10.0, None)}),
    "latlon": Case(generate_points(70, (-90, 90), (-180, 180)), {"space": "latlon", "names": ["lat", "lon"]}),
    "radec": Case(generate_points(70, (0, 360), (-90, 90)).astype("float32"), {"space": "radec"}),
    "columns": Case(
        generate_points(20, (0, 1)), {"metadata": {"title": "né", "tags": [1, 2.5, None]}}, make_all_type_columns(20)
    ),
    "updated": Case(
        generate_points(60, (0, 1), (0, 1)),
        {"leaf_size": 5},
        make_all_type_columns(60).select(["text", "int64"]),
        added=15,
        deleted=(0, 7, 8, 44),
    ),
    "skipped": Case(insert_nans(generate_points(40, *[(0, 1)] * 5)), {"invalid": "skip", "leaf_size": 1}),
    "wide_ids": Case(generate_points(40, (0, 1), (0, 1)), {"leaf_size": 6}, wide_ids=True),
    "conditions": Case(
        _CONDITION_POINTS,
        {"period": (10.0, None), "names": ["x", "y"], "invalid": "skip", "leaf_size": 3},
        make_edge_case_columns(_CONDITION_POINTS),
    ),
    "empty": Case(np.empty((0, 2)), {}),
}


def write(path: Path, case: Case) -> None:
    initial_count = len(case.points) - case.added
    first, rest = (case.columns[:initial_count], case.columns[initial_count:]) if case.columns else (None, None)
    with mock.patch.object(layout, "UINT32_ID_LIMIT", 0 if case.wide_ids else layout.UINT32_ID_LIMIT):
        kdstore.build(path, case.points[:initial_count], columns=first, **case.options).close()
    if case.added:
        kdstore.update(path, add=case.points[initial_count:], columns=rest, delete=case.deleted)


_KEYS = pa.table({"name": [f"né {row}" for row in range(3000)], "number": np.arange(3000) * -7})
_PROJECTED_POINTS = generate_points(3000, (2.6e6, 2.7e6), (1.2e6, 1.3e6))
# Format 1 has no keys. The directory has two segments, and deleted ids both in a file and in its manifest.
KEYED = {
    "text_key.h5": Case(_PROJECTED_POINTS[:90], {"key": "name", "crs": "EPSG:2056"}, _KEYS[:90], 10, (3, 50)),
    "number_key.h5": Case(_PROJECTED_POINTS[:90], {"key": "number"}, _KEYS[:90]),
    "updated": Case(
        _PROJECTED_POINTS, {"key": "name", "crs": "EPSG:2056", "layout": "folder"}, _KEYS, 100, (*range(0, 2900, 6), 1)
    ),
}
SHARDED = CASES["latlon"]


def write_keyed(path: Path, case: Case) -> None:
    with mock.patch.multiple(merge_policy, _MAX_INLINE_TOMBSTONES=8, _MIN_INLINE_TOMBSTONES=8):
        write(path, case._replace(deleted=case.deleted[:-1]))
        kdstore.update(path, delete=case.deleted[-1:])


def write_sharded(path: Path, case: Case) -> None:
    import dask.array as da

    from kdstore.dask import build

    build(path, da.from_array(case.points, chunks=(30, 2)), space=case.options["space"], shards=3).close()


if __name__ == "__main__":
    CURRENT_DIRECTORY.mkdir(exist_ok=True)
    outputs = [(f"{name}.h5", case, write) for name, case in CASES.items()]
    outputs += [(name, case, write_keyed) for name, case in KEYED.items()]
    for name, case, writer in [*outputs, ("sharded", SHARDED, write_sharded)]:
        if not (CURRENT_DIRECTORY / name).exists():
            writer(CURRENT_DIRECTORY / name, case)
            print(f"wrote {name}")
