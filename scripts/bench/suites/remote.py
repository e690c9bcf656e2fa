"""The `remote` suite: round trips and bytes of searches by URL at 50 ms latency, against Parquet.

Round trips are counted, not timed: each awaited set of range requests costs one per 64 requests.
"""

import io
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import urllib3

import kdstore

from ..datasets import format_count
from ..runner import Runner

sys.path.append(str(Path(__file__).parents[3] / "tests"))
from static_server import StaticServer, record_round_trips

_LATENCY_SECONDS, _K, _CHUNK_ROWS = 0.05, 10, 1 << 20
_AXES = ["x", "y", "z"]
_ROW_GROUP_SIZES = {"pyarrow's default": 1 << 20, "small": 1 << 16}
_VEHICLE_TYPES = pa.array(["bus", "car", "delivery van", "bicycle", "tram"])


def run_remote_suite(runner: Runner) -> None:
    for nominal_count in (4_000_000, 100_000_000):
        name = f"By URL, {format_count(nominal_count)}"
        if runner.is_selected(name):
            path = runner.working_directory / "remote.h5"
            chunks = _generate_chunks(runner.scale_count(nominal_count), runner.make_rng(name))
            with (
                kdstore.build(path, chunks, names=_AXES, memory="1GiB") as local,
                StaticServer(runner.working_directory, _LATENCY_SECONDS) as server,
            ):
                _measure_searches(runner, name, local, server, has_targets=nominal_count == 100_000_000)
            path.unlink()


def _generate_chunks(count: int, rng: np.random.Generator) -> Iterator[tuple[np.ndarray, pa.Table]]:
    for start in range(0, count, _CHUNK_ROWS):
        rows = min(_CHUNK_ROWS, count - start)
        columns = {
            "serial": np.arange(start, start + rows),
            "speed": rng.random(rows, np.float32),
            "kind": _VEHICLE_TYPES.take(rng.integers(0, len(_VEHICLE_TYPES), rows)),
        }
        yield rng.random((rows, 3)), pa.table(columns)


def _measure_cost(server: StaticServer, call: Callable[[], Any]) -> tuple[Any, int, int, float]:
    """Return the result of `call`, and its round trips, bytes and seconds."""
    server.reset()
    with record_round_trips() as trips:
        started, result = time.perf_counter(), call()
    return result, sum(trips), server.sent_bytes, time.perf_counter() - started


def _measure_searches(
    runner: Runner, name: str, local: kdstore.Index, server: StaticServer, *, has_targets: bool
) -> None:
    url, queries = server.get_url("remote.h5"), runner.make_rng("remote queries").random((330, 3))

    def record_costs(
        label: str, costs: list[tuple[Any, ...]], max_round_trips: int | None, max_bytes: float | None = None
    ) -> None:
        """Record the maximum round trips and bytes, and the median time."""
        _, all_trips, all_bytes, seconds = zip(*costs)
        note = f"worst of {len(costs)}; median {np.median(all_trips):g}" if len(costs) > 1 else ""
        limits = (max_round_trips, max_bytes) if has_targets else (None, None)
        runner.record_row(f"{name}: {label}, round trips", max(all_trips), unit="", limit=limits[0], note=note)
        runner.record_row(f"{name}: {label}, bytes", max(all_bytes), unit="B", limit=limits[1])
        runner.record_row(f"{name}: {label}, time", float(np.median(seconds)))

    def query_rows(index: kdstore.Index, x: np.ndarray) -> pa.Table:
        return index.table(index.query(x, _K).ids)

    def measure_checked(call: Callable[[], pa.Table], x: np.ndarray) -> tuple[Any, int, int, float]:
        if not (cost := _measure_cost(server, call))[0].equals(query_rows(local, x)):
            raise SystemExit(f"{name}: the result by URL differs from the file's")
        return cost

    first_costs = [measure_checked(lambda x=x: query_rows(kdstore.open(url), x), x) for x in queries[:10]]
    record_costs("open, one query and its rows", first_costs, 7, 1.5e6)
    index = kdstore.open(url)
    query_rows(index, queries[0])
    record_costs(
        "a later query and its rows", [measure_checked(lambda x=x: query_rows(index, x), x) for x in queries[10:30]], 4
    )

    index, batch = kdstore.open(url), queries[30:]
    record_costs("300 scattered queries", [query_cost := _measure_cost(server, lambda: index.query(batch, _K))], 40)
    record_costs("their rows", [table_cost := _measure_cost(server, lambda: index.table(query_cost[0].ids))], None)
    if not table_cost[0].equals(query_rows(local, batch)):
        raise SystemExit(f"{name}: the results by URL differ from the file's")

    for group_label, group in _ROW_GROUP_SIZES.items() if runner.with_baselines else ():
        _write_parquet(local, path := runner.working_directory / "remote.parquet", group)
        parquet_costs = [_measure_cost(server, lambda x=x: _query_parquet(server, x)) for x in queries[:3]]
        path.unlink()
        if any(
            not actual[0].equals(expected[0].cast(actual[0].schema))
            for actual, expected in zip(first_costs, parquet_costs)
        ):
            raise SystemExit(f"{name}: kdstore and pyarrow return different results")
        runner.record_row(
            f"{name}: bytes for the first answer, beside Parquet with {group_label} row groups",
            float(np.mean([cost[2] for cost in first_costs[:3]])),
            unit="B",
            peers={f"pyarrow, {group:,} rows a group": float(np.mean([cost[2] for cost in parquet_costs]))},
            target=10 if has_targets and group == _CHUNK_ROWS else None,
        )


def _write_parquet(index: kdstore.Index, path: Path, group: int) -> None:
    """Write rows in tree order, one subtree per row group, so that the groups' boxes do not overlap."""
    groups = min(1 << max(0, -(-len(index) // group) - 1).bit_length(), 1 << index.depth)
    schema = pa.schema([*((axis, pa.float64()) for axis in _AXES), *index.table([]).schema])
    with pq.ParquetWriter(path, schema, use_dictionary=["kind"]) as writer:
        for leaves in np.split(np.arange(1 << index.depth), groups):
            ids = index.leaf_ids(leaves)
            writer.write_table(pa.table([*index.points(ids).T, *index.table(ids).columns], schema=schema))


class _HttpRangeFile(io.RawIOBase):
    """A remote file on which each read is one range request."""

    def __init__(self, url: str) -> None:
        self._url, self._offset = url, 0
        self._size = int(urllib3.request("HEAD", url).headers["Content-Length"])

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._offset = (0, self._offset, self._size)[whence] + offset
        return self._offset

    def read(self, size: int = -1) -> bytes:
        headers = {"Range": f"bytes={self._offset}-{self._offset + size - 1}"}
        content = urllib3.request("GET", self._url, headers=headers).data
        self._offset += len(content)
        return content


def _query_parquet(server: StaticServer, x: np.ndarray) -> pa.Table:
    """Read coordinates of the row groups that statistics cannot prune, and other columns for the top k."""
    file = pq.ParquetFile(_HttpRangeFile(server.get_url("remote.parquet")))
    groups = map(file.metadata.row_group, range(file.num_row_groups))
    boxes = np.array(
        [[(s.min, s.max) for s in (g.column(axis_index).statistics for axis_index in range(3))] for g in groups]
    )
    box_distances = np.linalg.norm(x.clip(boxes[..., 0], boxes[..., 1]) - x, axis=1)
    best: list[tuple[float, int, int]] = []
    for group in box_distances.argsort().tolist():
        if len(best) == _K and box_distances[group] > best[-1][0]:
            break
        distances = np.linalg.norm(np.column_stack(file.read_row_group(group, _AXES).columns) - x, axis=1)
        best = sorted([*best, *((distances[row], group, row) for row in distances.argsort()[:_K])])[:_K]
    names = [name for name in file.schema_arrow.names if name not in _AXES]
    tables = {group: file.read_row_group(group, names) for group in {group for _, group, _ in best}}
    return pa.concat_tables(tables[group].slice(row, 1) for _, group, row in best)
