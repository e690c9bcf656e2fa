"""The `filters` suite: nearest-neighbor queries for buses, each with a new time window."""

import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

import kdstore

from .. import contenders, streams
from ..baseline_trees import SCIPY_VARIANTS, UNBALANCED
from ..datasets import Dataset, format_count
from ..processes import run_probe, run_python
from ..runner import Runner
from ..timing import Call, Contender, make_contender

_K = 5
_VEHICLE_TYPES = ["bus", "bike", "car", "coach", "lorry", "moped", "taxi", "train", "tram", "van", "ferry"]
_BUS, _FERRY = 0, 10  # each type is 10% of the points; ferries are all in one corner
_START_TIME, _SPAN_SECONDS = np.datetime64("2024-01-01", "s"), 1_000_000
_WINDOW = np.timedelta64(300_000, "s")  # 30% of the time, so 3% of the points are buses within it

type Columns = dict[str, np.ndarray]


class Fleet:
    """Uniform 3-D points with a time, a vehicle type and a speed, regenerated from a seed."""

    def __init__(self, runner: Runner, nominal_count: int) -> None:
        self.runner = runner
        self.name = f"{format_count(nominal_count)} points"
        self._count = runner.scale_count(nominal_count)

    def generate_chunks(self) -> Iterator[tuple[np.ndarray, Columns]]:
        """The "kind" column holds indices into `_VEHICLE_TYPES`."""
        rng = self.runner.make_rng("fleet columns")
        for points in streams.generate_chunks(self._count, self.runner.get_seed("fleet")):
            vehicle_types = rng.integers(_FERRY, size=len(points), dtype=np.int8)
            vehicle_types[(points[:, 0] < 0.1) & (points[:, 1] < 0.1) & (points[:, 2] < 0.1)] = _FERRY
            times = _START_TIME + rng.integers(_SPAN_SECONDS, size=len(points))
            yield points, {"time": times, "kind": vehicle_types, "speed": rng.random(len(points), np.float32)}

    @functools.cached_property
    def path(self) -> Path:
        path, names = self.runner.working_directory / "fleet.h5", pa.array(_VEHICLE_TYPES)
        chunks = (
            (points, columns | {"kind": names.take(columns["kind"])}) for points, columns in self.generate_chunks()
        )
        kdstore.build(path, chunks, names=list("xyz"), overwrite=True).close()
        return path

    @functools.cached_property
    def index(self) -> kdstore.Index:
        return kdstore.open(self.path)

    def generate_requests(self, nominal_count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return query points and the start times of their windows."""
        rng, count = self.runner.make_rng("requests"), self.runner.scale_count(nominal_count)
        queries = rng.random((count, 3))
        return queries, _START_TIME + rng.integers(_SPAN_SECONDS - _WINDOW.astype(int), size=count)


def run_filters_suite(runner: Runner) -> None:
    fleet = Fleet(runner, 10_000_000)
    # The cold reads come first, since pages that this process has mapped cannot be evicted.
    for measure in (
        _measure_cold_reads,
        measure_new_views,
        _measure_row_lookup,
        _measure_per_query_windows,
        _measure_rare_value,
        _measure_cli,
    ):
        measure(fleet)


def _make_conditions(start: Any) -> list[tuple[str, str, Any]]:
    return [("time", ">=", start), ("time", "<", start + _WINDOW), ("kind", "==", "bus")]


def _evaluate_conditions(times: np.ndarray, vehicle_types: np.ndarray, start: Any) -> np.ndarray:
    return (times >= start) & (times < start + _WINDOW) & (vehicle_types == _BUS)


def _make_view(index: kdstore.Index, conditions: list[tuple[str, str, Any]]) -> kdstore.Index:
    for condition in conditions:
        index = index.where(*condition)
    return index


def _measure_cold_reads(fleet: Fleet) -> None:
    rows = {
        f"Cold file: read by a query, {fleet.name}": ("query", 32e3),
        f"Cold file: read by its five rows, for each column, {fleet.name}": ("column", 2 * 4096),
    }
    if any(map(fleet.runner.is_selected, rows)):
        bytes_read = run_probe("measure_cold_rows", fleet.path, 100)
        if not bytes_read["query"]:
            raise SystemExit("A cold query read nothing from the disk: set --folder to a directory on a disk.")
        for name, (key, limit) in rows.items():
            fleet.runner.record_row(name, bytes_read[key], unit="B", limit=limit)


def _compare_with_unfiltered_query(
    fleet: Fleet, name: str, call: Call, make_items: Callable[[], list[Any]], max_slowdown: float
) -> None:
    """Time `call(item)` against an unfiltered query at `item[0]`."""
    if not fleet.runner.is_selected(name):
        return
    items, query = make_items(), fleet.index.query
    fleet.runner.compare_timings(
        name,
        contenders.loop_over_items(make_contender(call)),
        {"an unfiltered query": contenders.loop_over_items(make_contender(lambda item: query(item[0], _K)))},
        lambda: items,
        match=None,
        threads=[1],
        calls=len(items),
        is_self_comparison=True,
        target=1 / max_slowdown,
    )


def measure_new_views(fleet: Fleet) -> None:
    def make_items(search: Call) -> list[Any]:
        """Check the first result against a linear scan, with non-matching points moved to infinity."""
        queries, starts = fleet.generate_requests(500)
        items = list(zip(queries, map(_make_conditions, starts)))
        filtered_chunks = (
            np.where(_evaluate_conditions(columns["time"], columns["kind"], starts[0])[:, None], points, [0, np.inf, 0])
            for points, columns in fleet.generate_chunks()
        )
        if not streams.match_linear_scan(search((queries[:1], items[0][1])), filtered_chunks, queries[:1]):
            raise SystemExit(f"A filtered query of {fleet.name} differs from a linear scan")
        return items

    for title, search in {
        "A new view of 3% and one query": lambda item: _make_view(fleet.index, item[1]).query(item[0], _K),
        "One query with where= for 3%": lambda item: fleet.index.query(item[0], _K, where=item[1]),
    }.items():
        _compare_with_unfiltered_query(
            fleet, f"{title}: {fleet.name}, k={_K}", search, functools.partial(make_items, search), 15
        )


def _measure_row_lookup(fleet: Fleet) -> None:
    def make_items() -> list[Any]:
        queries = fleet.generate_requests(500)[0]
        return list(zip(queries, fleet.index.query(queries, _K).ids))

    name = f"A table of five rows: {fleet.name}"
    _compare_with_unfiltered_query(fleet, name, lambda item: fleet.index.table(item[1]), make_items, 3)


def _measure_per_query_windows(fleet: Fleet) -> None:
    dataset = Dataset(
        fleet.runner, fleet.name, lambda: np.concatenate([points for points, _ in fleet.generate_chunks()])
    )

    def prepare_kdstore(threads: int) -> Call:
        return lambda inputs: fleet.index.query(inputs[0], _K, where=_make_conditions(inputs[1]), workers=threads)

    def prepare_baseline(threads: int) -> Call:
        times, vehicle_types = (
            np.concatenate([c[name] for _, c in fleet.generate_chunks()]) for name in ("time", "kind")
        )
        return functools.partial(_query_with_overfetch, dataset.get_tree(UNBALANCED), times, vehicle_types, threads)

    fleet.runner.compare_timings(
        f"100k queries, each with its own window: {fleet.name}, k={_K}",
        Contender(prepare_kdstore),
        {f"{UNBALANCED}, over-fetching": Contender(prepare_baseline)},
        lambda: fleet.generate_requests(100_000),
        match=contenders.match_neighbors,
        target=5,
    )


def _query_with_overfetch(tree: Any, times: np.ndarray, vehicle_types: np.ndarray, threads: int, inputs: Any) -> Any:
    """Double k until enough neighbors match. The first 256 suffice for about 90% of the queries."""
    queries, starts = inputs
    distances, ids = np.empty((len(queries), _K)), np.empty((len(queries), _K), np.int64)
    for pending in np.array_split(np.arange(len(queries)), 20):  # to bound the memory
        fetch_count = 256
        while len(pending):
            candidate_distances, candidate_ids = tree.query(queries[pending], fetch_count, workers=threads)
            is_match = _evaluate_conditions(times[candidate_ids], vehicle_types[candidate_ids], starts[pending, None])
            is_done = is_match.sum(axis=1) >= _K
            is_selected = is_match & (is_match.cumsum(axis=1) <= _K) & is_done[:, None]
            distances[pending[is_done]], ids[pending[is_done]] = (
                a[is_selected].reshape(-1, _K) for a in (candidate_distances, candidate_ids)
            )
            pending, fetch_count = pending[~is_done], 2 * fetch_count
    return distances, ids


def _measure_rare_value(fleet: Fleet) -> None:
    def select_ferries() -> np.ndarray:
        return np.concatenate([points[columns["kind"] == _FERRY] for points, columns in fleet.generate_chunks()])

    baselines = contenders.make_knn_baselines(Dataset(fleet.runner, "Ferries", select_ferries), 1, SCIPY_VARIANTS)
    fleet.runner.compare_timings(
        f"A rare value far away: {fleet.name}, 50k queries, k=1",
        contenders.bind_method(lambda: fleet.index.where("kind", "==", "ferry"), "query", threads="workers"),
        {f"{name} on the subset": contender for name, contender in baselines.items()},
        lambda: fleet.generate_requests(50_000)[0],
        match=contenders.match_distances,
        target=1,
    )


def _measure_cli(fleet: Fleet) -> None:
    runner, conditions = fleet.runner, _make_conditions(_START_TIME + _WINDOW)
    flags = [argument for condition in conditions for argument in ("--where", " ".join(map(str, condition)))]

    def bind_command(*options: object) -> Contender:
        def call(inputs: Any) -> str:
            return run_python("-m", "kdstore", "nearest", fleet.path, "-k", _K, *inputs[1], *options)

        return make_contender(call)

    def make_single_query() -> tuple[np.ndarray, list[object]]:
        query = fleet.generate_requests(1)[0][:1]
        return query, ["--at", ",".join(map(str, query[0]))]

    def write_query_file() -> tuple[np.ndarray, list[object]]:
        queries, path = fleet.generate_requests(100_000)[0], runner.working_directory / "queries.csv"
        pyarrow.csv.write_csv(pa.table(dict(zip("xyz", queries.T))), path)
        return queries, ["--from", path]

    def match_output(get_inputs: Callable[[], Any], output: str, _: str) -> bool:
        ids = pyarrow.csv.read_csv(pa.BufferReader(output.encode()))["id"]
        return np.array_equal(ids, _make_view(fleet.index, conditions).query(get_inputs()[0], _K).ids.ravel())

    for title, get_inputs, target in [
        ("--at", make_single_query, 1 / 1.15),
        ("--from 100k rows", write_query_file, None),
    ]:
        runner.compare_timings(
            f"kdstore nearest {title} --where for 3%: {fleet.name}, k={_K}",
            bind_command(*flags),
            {"the same command unfiltered": bind_command()},
            get_inputs,
            match=functools.partial(match_output, get_inputs),
            threads=runner.all_cores,
            is_self_comparison=True,
            target=target,
        )
