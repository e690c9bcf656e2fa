"""The queries of a join, split into coordinates and the columns that are copied to the result."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ..inputs import Door, tables
from ..readers.options import ReadOptions, make_coordinate_request
from ..readers.point_source import Input, classify_input, open_stream, resolve_invalid_policy
from ..readers.point_stream import PointStream
from ..runtime.arrow_bridge import to_arrow
from ..type_aliases import InvalidPolicy
from .query_columns import collect_query_columns, encode_geometry_column


class QueryTable(NamedTuple):
    points: NDArray[np.floating]
    columns: pa.Table | None
    invalid: InvalidPolicy


def read_query_table(converter: Door, value: object, invalid: InvalidPolicy) -> QueryTable:
    queries = classify_input(value)
    if queries.kind in ("path", "sources"):
        return _read_stream(_open_stream(converter, queries, None, invalid), invalid)
    if queries.kind == "point_stream":
        return _read_stream(queries.value.convert_to_frame(converter.frame), invalid)
    if queries.kind == "arrow_stream":  # which may be readable only once
        value = pa.table(value)
        queries = Input("arrow_stream", value, tables.as_table(value))
    table = queries.table and encode_geometry_column(queries.table)
    try:
        points = converter.coordinates(table or value, "queries")
    except ValueError:
        if table is None or table.geometry or len(table.columns) <= converter.space.dims:
            raise
        # A search needs the index's names; a reader also detects the coordinates among other columns.
        points = _read_stream(_open_stream(converter, queries, [], invalid), invalid).points
    return QueryTable(points, collect_query_columns(value, table, points.shape[:-1]), invalid)


def _open_stream(converter: Door, queries: Input, columns: list[str] | None, invalid: InvalidPolicy) -> PointStream:
    return open_stream(queries, columns, ReadOptions(make_coordinate_request(None), invalid), converter.frame)


def _read_stream(stream: PointStream, invalid: InvalidPolicy) -> QueryTable:
    point_chunks, column_chunks = zip(*stream)
    points = point_chunks[0] if len(point_chunks) == 1 else np.concatenate(point_chunks)
    columns = {name: to_arrow(axis, np.isnan(axis)) for name, axis in zip(stream.names or (), points.T)}
    if column_chunks[0] is not None:
        table = pa.concat_tables(column_chunks)
        columns.update(zip(table.schema.names, table.columns))
    return QueryTable(points, pa.table(columns), resolve_invalid_policy(invalid, stream))
