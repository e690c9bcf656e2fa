"""Parquet files, alone or in a partitioned directory."""

import json
from collections.abc import Iterator, Sequence
from itertools import islice
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ...inputs.crs import WGS84
from ...inputs.geometries import Geometry, find_primary_geometry
from ..arrow_source import ArrowSource
from ..options import ReadOptions
from ..source import CHUNK_BYTES, TEXT_CHUNK_ROWS, get_chunk_row_count

_GEOMETRY_ROWS = 1 << 16
_MISSING_PARTITION = "__HIVE_DEFAULT_PARTITION__"


class ParquetSource(ArrowSource):
    def __init__(self, path: str, options: ReadOptions, directories: Sequence[str] = ()) -> None:
        """`directories` lead from the dataset's root to the file. A name ``key=value`` is a column."""
        super().__init__(path, options)
        with _open_parquet_file(path) as file:
            schema = file.schema_arrow
            geometry = _find_geometry(file)
            int96_columns = [column.path for column in file.schema if column.physical_type == "INT96"]
        self._nanosecond_columns = [
            name for name in int96_columns if name in schema.names and _has_nanoseconds(path, name)
        ]
        pairs = (map(unquote, directory.split("=", 1)) for directory in directories if "=" in directory)
        self._partition = {
            key: None if value == _MISSING_PARTITION else value for key, value in pairs if key not in schema.names
        }
        self._find_coordinates([*schema.names, *self._partition], geometry)
        self._find_types(schema)
        self.types |= dict.fromkeys(self._nanosecond_columns, pa.timestamp("ns"))

    def _iter_batches(self, names: list[str]) -> Iterator[pa.RecordBatch]:
        names = [name for name in names if name not in self._partition]
        nanosecond_names = [name for name in names if name in self._nanosecond_columns]
        geometry_name = self._geometry and self._geometry.name  # binary, but of a known width
        with _open_parquet_file(self.path, len(names)) as file:
            batch_rows = _compute_batch_rows(file, [name for name in names if name != geometry_name])
            batch_rows = min(batch_rows, _GEOMETRY_ROWS) if geometry_name else batch_rows
            batches = file.iter_batches(batch_rows, columns=names, use_threads=batch_rows > TEXT_CHUNK_ROWS)
            if not nanosecond_names:
                yield from batches
                return
            writer = file.metadata.created_by or ""
            with _open_parquet_file(self.path, len(nanosecond_names), "ns") as nanosecond_file:
                nanosecond_batches = nanosecond_file.iter_batches(batch_rows, columns=nanosecond_names)
                for batch, nanosecond_batch in zip(batches, nanosecond_batches, strict=True):
                    times = {
                        name: _require_no_overflow(nanosecond_batch[name], batch[name], name, writer)
                        for name in nanosecond_names
                    }
                    yield pa.record_batch({name: times.get(name, batch[name]) for name in names})

    def _read_column(self, batch: pa.Table, name: str) -> pa.Array:
        if name in self._partition:
            return pa.repeat(pa.scalar(self._partition[name], pa.string()), len(batch))
        return super()._read_column(batch, name)


def _find_geometry(file: pq.ParquetFile) -> Geometry | None:
    """Find the primary geometry column, by the Arrow schema's metadata or else by Parquet's logical types."""
    typed = {geometry.name: geometry for geometry in _iterate_typed_geometries(file)}
    if (geometry := find_primary_geometry(file.schema_arrow)) is None:
        columns = tuple(typed.values())
        return columns[0]._replace(secondary=columns[1:]) if columns else None
    if geometry.edges == "planar" and geometry.name in typed:
        return geometry._replace(edges=typed[geometry.name].edges)
    return geometry


def _iterate_typed_geometries(file: pq.ParquetFile) -> Iterator[Geometry]:
    """Yield the columns of the logical types GEOMETRY and GEOGRAPHY."""
    for column in file.schema:
        if column.physical_type != "BYTE_ARRAY":
            continue
        logical_type = json.loads(column.logical_type.to_json())
        if logical_type["Type"] not in ("Geometry", "Geography"):
            continue
        crs = logical_type.get("crs") or WGS84
        if isinstance(crs, str) and crs.startswith("projjson:"):  # the key under which the file has it
            crs = file.metadata.metadata[crs.removeprefix("projjson:").encode()].decode()
        edges = logical_type.get("algorithm", "spherical") if logical_type["Type"] == "Geography" else "planar"
        yield Geometry(column.path, "wkb", crs, edges=edges)


def _open_parquet_file(path: str, column_count: int = 1, int96_unit: str = "us") -> pq.ParquetFile:
    """Spark's INT96 times reach the year 9999, which fits in 64 bits as microseconds but not nanoseconds."""
    # Without a buffer size, Arrow loads entire row groups, which may be gigabytes. Buffers are per column.
    buffer_bytes = min(1 << 20, max(1 << 12, CHUNK_BYTES // max(column_count, 1)))
    return pq.ParquetFile(path, buffer_size=buffer_bytes, pre_buffer=False, coerce_int96_timestamp_unit=int96_unit)


def _has_nanoseconds(path: str, name: str) -> bool:
    """Return whether microseconds would round a value of the INT96 column `name`."""
    with _open_parquet_file(path) as us_file, _open_parquet_file(path, int96_unit="ns") as ns_file:
        pairs = zip(us_file.iter_batches(columns=[name]), ns_file.iter_batches(columns=[name]))
        # Where nanoseconds overflow, the product overflows identically.
        return any((_get_ticks(us_batch[0]) * 1000 != _get_ticks(ns_batch[0])).any() for us_batch, ns_batch in pairs)


def _require_no_overflow(nanoseconds: pa.Array, microseconds: pa.Array, name: str, writer: str) -> pa.Array:
    overflow = _get_ticks(microseconds) - _get_ticks(nanoseconds) // 1000
    if writer.startswith("parquet-cpp"):
        # Before 1970, older releases of Arrow wrote a negative time of day, which only nanoseconds read back.
        overflow[(_get_ticks(nanoseconds) < 0) & np.isin(overflow - 2**64 // 1000, (0, 1))] = 0
    if overflow.any():
        raise ValueError(
            f"column {name!r} has both nanoseconds and times outside the years 1678 to 2261, which no one "
            "type can represent; round the column to microseconds, or omit it with `columns=`"
        )
    return nanoseconds


def _get_ticks(times: pa.Array) -> np.ndarray:
    return times.cast(pa.int64()).fill_null(0).to_numpy()


def _compute_batch_rows(file: pq.ParquetFile, names: list[str]) -> int:
    batch_rows, selected_names = get_chunk_row_count(max(len(names), 1)), set(names)
    text_indices = [
        index
        for index, column in enumerate(file.schema)
        if column.physical_type == "BYTE_ARRAY" and column.path in selected_names
    ]
    if not text_indices:
        return batch_rows
    row_groups = map(file.metadata.row_group, range(file.num_row_groups))
    widths = [
        sum(group.column(index).total_uncompressed_size for index in text_indices) // max(group.num_rows, 1)
        for group in row_groups
    ]
    widths += [batch.nbytes for batch in islice(file.iter_batches(1, columns=names), 1)]
    return min(batch_rows, TEXT_CHUNK_ROWS, 1 + CHUNK_BYTES // (1 + max(widths, default=0)))
