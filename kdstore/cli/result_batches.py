"""Runs searches over a stream of queries, yielding result batches of bounded size."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from kdstore import MISSING, Index

from ..join.result_table import ResultRows, make_nearest_rows, make_numeric_table, split_by_weight
from ..type_aliases import InvalidPolicy, VoteWeights
from ..writers import result_writer

BATCH_CELLS = 1 << 20
_MAX_COMPUTED_FIELDS = 4  # query, rank, id and distance


class QueryChunk(NamedTuple):
    """Consecutive queries. A query that the reader skipped as invalid is NaN, and matches nothing."""

    first_query_index: int
    points: NDArray[np.floating]
    query_columns: pa.Table | None  # copied into the results
    invalid: InvalidPolicy = "skip"  # "raise" for --at, whose points no reader has validated

    @property
    def query_indices(self) -> NDArray[np.int64]:
        return np.arange(self.first_query_index, self.first_query_index + len(self.points))

    def slice_rows(self, rows: slice) -> QueryChunk:
        columns = None if self.query_columns is None else self.query_columns[rows]
        return QueryChunk(self.first_query_index + rows.start, self.points[rows], columns, self.invalid)


def compute_batch_size(field_count: int) -> int:
    """Return the rows in a batch that has `field_count` fields besides the computed ones."""
    return 1 + BATCH_CELLS // (_MAX_COMPUTED_FIELDS + field_count)


def iter_nearest_rows(
    index: Index, queries: Iterable[QueryChunk], k: int, max_distance: float, batch_size: int
) -> Iterator[ResultRows]:
    for chunk in _split_chunks(queries, max(1, batch_size // k)):
        distances, ids = index.query(chunk.points, k, max_distance=max_distance, invalid=chunk.invalid)
        rows = make_nearest_rows(distances, ids, chunk.query_columns, chunk.first_query_index)
        yield from map(rows.slice_rows, _iter_slices(len(rows.computed), batch_size))


def iter_radius_rows(
    index: Index, queries: Iterable[QueryChunk], radius: float, batch_size: int
) -> Iterator[ResultRows]:
    for chunk in queries:
        # Counting first shows how many queries' matches fit in a batch.
        row_counts = np.maximum(index.count_radius(chunk.points, radius, invalid=chunk.invalid), 1)
        for first, points, columns, invalid in map(chunk.slice_rows, split_by_weight(row_counts, batch_size)):
            distances, ids, offsets = index.query_radius(points, radius, invalid=invalid)
            yield from iter_match_rows(ids, offsets, distances, columns, batch_size, first)


def iter_radius_counts(index: Index, queries: Iterable[QueryChunk], radius: float) -> Iterator[ResultRows]:
    for chunk in queries:
        counts = index.count_radius(chunk.points, radius, invalid=chunk.invalid)
        is_skipped = np.isnan(chunk.points[:, 0])  # such a query's count is null, not 0
        computed = make_numeric_table(is_skipped, query=chunk.query_indices, count=counts)
        yield ResultRows(computed, None, chunk.query_columns)


def iter_label_rows(
    index: Index, queries: Iterable[QueryChunk], column: str, k: int, weights: VoteWeights, max_distance: float
) -> Iterator[ResultRows]:
    is_text, timezone = index.columns[column] == "text", index.timezones.get(column)
    for chunk in _split_chunks(queries, max(1, BATCH_CELLS // k)):
        labels = index.classify(
            chunk.points, column, k, weights=weights, max_distance=max_distance, invalid=chunk.invalid
        )
        # Equal labels share one Python string, but each takes its own bytes in Arrow.
        sizes = np.fromiter((len(text or "") for text in (labels.tolist() if is_text else ())), np.int64)
        for rows in split_by_weight(sizes, result_writer.BATCH_TEXT_BYTES) if is_text else [slice(0, None)]:
            values, batch = pa.array(labels[rows], pa.string() if is_text else None), chunk.slice_rows(rows)
            values = values.cast(pa.timestamp(values.type.unit, timezone)) if timezone else values
            computed = pa.table([batch.query_indices, values], names=["query", column])
            yield ResultRows(computed, None, batch.query_columns)


def iter_point_rows(ids: NDArray[np.int64], batch_size: int, **fields: NDArray[np.int64]) -> Iterator[ResultRows]:
    """Yield a row for each point, with its id and its element of each array in `fields`."""
    for rows in _iter_slices(len(ids), batch_size):
        batch_fields = {name: values[rows] for name, values in fields.items()}
        yield ResultRows(make_numeric_table(None, id=ids[rows], **batch_fields), ids[rows])


def make_count_rows(query_columns: pa.Table | None = None, **fields: NDArray[np.int64]) -> list[ResultRows]:
    return [ResultRows(make_numeric_table(None, **fields), None, query_columns)]


def iter_match_rows(
    ids: NDArray[np.int64],
    offsets: NDArray[np.int64],
    distances: NDArray[np.float64] | None,
    query_columns: pa.Table | None,
    batch_size: int,
    first_query_index: int = 0,
) -> Iterator[ResultRows]:
    """Yield a row for each match, ranked if there are `distances`, and a null row for a query with none."""
    match_counts = np.diff(offsets)
    row_counts = np.maximum(match_counts, 1)
    row_ends, total_rows = np.cumsum(row_counts), int(row_counts.sum())
    for batch in _iter_slices(total_rows, batch_size):
        rows = np.arange(*batch.indices(total_rows))
        queries = np.searchsorted(row_ends, rows, side="right")
        ranks, is_match = rows - (row_ends[queries] - row_counts[queries]), match_counts[queries] > 0
        match_indices = (offsets[queries] + ranks)[is_match]
        fields = {"id": np.full(len(rows), MISSING)}
        fields["id"][is_match] = ids[match_indices]
        if distances is not None:
            fields = {"rank": ranks + 1, **fields, "distance": np.zeros(len(rows))}
            fields["distance"][is_match] = distances[match_indices]
        computed = make_numeric_table(~is_match, query=first_query_index + queries, **fields)
        yield ResultRows(computed, fields["id"], query_columns, queries)


def _split_chunks(chunks: Iterable[QueryChunk], max_rows: int) -> Iterator[QueryChunk]:
    return (chunk.slice_rows(rows) for chunk in chunks for rows in _iter_slices(len(chunk.points), max_rows))


def _iter_slices(length: int, step: int) -> Iterator[slice]:
    """Yield at least one slice, so that even an empty result has its header and its types."""
    return (slice(start, start + step) for start in range(0, max(length, 1), step))
