"""Search results as Arrow tables: their fields, and the lookup of each field's values."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pyarrow as pa

from ..inputs.axis_names import fold_name
from ..kernels.id_mapping import MISSING
from ..readers.coordinate_columns import deduplicate_names, get_axis_names
from ..runtime.arrow_bridge import to_arrow
from ..search import arrow_table, lookup
from . import geoarrow

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from ..index_base import IndexBase


class ResultRows(NamedTuple):
    """A batch of results. Points and columns are looked up only when it becomes a table."""

    computed: pa.Table  # the leading fields
    ids: NDArray[np.int64] | None = None  # MISSING where a query matched nothing
    query_columns: pa.Table | None = None  # copied from the queries
    query_indices: NDArray[np.int64] | None = None  # each result's row in `query_columns`, if not its own

    def slice_rows(self, rows: slice) -> ResultRows:
        ids = None if self.ids is None else self.ids[rows]
        if self.query_indices is not None:
            return ResultRows(self.computed[rows], ids, self.query_columns, self.query_indices[rows])
        return ResultRows(self.computed[rows], ids, None if self.query_columns is None else self.query_columns[rows])


def make_numeric_table(missing: NDArray[np.bool_] | None, **fields: NDArray[np.number]) -> pa.Table:
    """Return a table of `fields`. All but the first are null where `missing` is true."""
    arrays = [to_arrow(values, missing if index else None) for index, values in enumerate(fields.values())]
    return pa.Table.from_arrays(arrays, list(fields))


def make_nearest_rows(
    distances: NDArray[np.float64], ids: NDArray[np.int64], query_columns: pa.Table | None, first_query: int = 0
) -> ResultRows:
    """Return the rows for neighbors of shape (queries, k). A query without any gets one row of nulls."""
    count, k = ids.shape
    query_indices, missing = None, ids == MISSING
    if k == 1:
        ranks = np.ones(count, np.int64)
        distances, ids, missing = distances.ravel(), ids.ravel(), missing.ravel()
    else:
        is_included = ~missing
        is_included[:, 0] = True
        query_indices, ranks = is_included.nonzero()
        distances, ids, missing = distances[is_included], ids[is_included], missing[is_included]
        ranks = ranks + 1
    queries = first_query + (np.arange(count) if query_indices is None else query_indices)
    fields = make_numeric_table(_mask_or_none(missing), query=queries, rank=ranks, id=ids, distance=distances)
    return ResultRows(fields, ids, query_columns, query_indices)


class ResultFields(NamedTuple):
    """The computed fields, then the matched point's coordinates, `columns` and geometry, then the query's."""

    source: IndexBase
    columns: Sequence[str] | str | None = None
    has_geometry: bool = True  # if the index has a reference system

    def make_table(self, rows: ResultRows) -> pa.Table:
        tables = [rows.computed]
        if (ids := rows.ids) is not None:
            tables += self.source._call_checked(lambda: list(self._look_up_points(ids)))
        names = [name for table in tables for name in table.schema.names]
        if (copied := rows.query_columns) is not None and copied.num_columns:
            used = set(map(fold_name, names))
            names += [f"query_{name}" if fold_name(name) in used else name for name in copied.schema.names]
            tables.append(copied if rows.query_indices is None else copied.take(to_arrow(rows.query_indices)))
        fields = (field for table in tables for field in table.schema)
        schema = pa.schema(field.with_name(name) for field, name in zip(fields, deduplicate_names(names)))
        arrays = [column for table in tables for column in table.columns]
        # A file's schema is fixed by its first batch, and any field but the first can be null in a later one.
        schema = geoarrow.add_geoparquet_metadata(schema)
        schema = arrow_table.declare_nullable_dtypes(schema, list(schema)[1:])
        return pa.Table.from_arrays(arrays, schema=schema)

    def _look_up_points(self, ids: NDArray[np.int64]) -> Iterator[pa.Table]:
        index, reader = self.source, self.source._get_view().reader
        if (missing := _mask_or_none(ids == MISSING)) is None:
            points = lookup.read_points(reader, ids)
        else:
            points = np.zeros((len(ids), index.ndim), index.dtype)
            points[~missing] = lookup.read_points(reader, ids[~missing])
        yield pa.Table.from_arrays([to_arrow(axis, missing) for axis in points.T], get_axis_names(index))
        yield arrow_table.read_table(reader, ids, self.columns)
        if self.has_geometry and index.crs and (axes := geoarrow.get_geometry_axes(index)):
            wkb = geoarrow.encode_points([points[:, axis] for axis in axes], missing)
            yield geoarrow.make_geometry_table("geometry", wkb, index.crs)

    def split_by_text_size(self, rows: ResultRows, max_text_bytes: int) -> Iterator[ResultRows]:
        """Split `rows` into one or more batches, each with at most about `max_text_bytes` of text."""
        sizes = np.zeros(len(rows.computed), np.int64)
        if rows.ids is not None:
            reader, types = self.source._get_view().reader, self.source.columns
            for name in arrow_table.read_table(reader, [], self.columns).schema.names:
                if types[name] == "text":
                    sizes += lookup.read_text_sizes(reader, rows.ids, name)
        columns, indices = rows.query_columns, rows.query_indices
        if columns is not None and indices is None:
            sizes += _sum_text_sizes(columns)
        elif columns is not None and indices is not None and len(sizes):
            sizes += _sum_text_sizes(columns[indices[0] : indices[-1] + 1])[indices - indices[0]]
        if sizes.sum() <= max_text_bytes:
            return iter([rows])
        return map(rows.slice_rows, split_by_weight(sizes, max_text_bytes))


def _mask_or_none(mask: NDArray[np.bool_]) -> NDArray[np.bool_] | None:
    return mask if mask.any() else None


def _sum_text_sizes(table: pa.Table) -> NDArray[np.int64]:
    import pyarrow.compute as pc

    texts = (column for column in table.columns if column.type in (pa.string(), pa.large_string()))
    sizes = (pc.binary_length(column).fill_null(0).to_numpy() for column in texts)
    return sum(sizes, np.zeros(len(table), np.int64))


def split_by_weight(weights: NDArray[np.int64], limit: int) -> list[slice]:
    """Return at least one slice. Without its last item, each has a total weight below `limit`."""
    starts = np.flatnonzero(np.diff((np.cumsum(weights) - weights) // limit, prepend=-1)).tolist() or [0]
    return list(map(slice, starts, [*starts[1:], len(weights)]))
