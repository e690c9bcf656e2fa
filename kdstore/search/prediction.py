"""Nearest-neighbor classification and interpolation of a column, in chunks of bounded size."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from ..compiler import get_kernel
from ..kernels.id_mapping import MISSING
from ..kernels.search import votes
from ..store.columns import Values, find_column
from ..store.layout import TEXT, Array
from . import knn, lookup
from .index_view import IndexView
from .query_batch import QueryBatch, select_limits, validate_k, validate_max_distance

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

_CHUNK_NEIGHBOR_COUNT = 1 << 20


def _iter_neighbors(
    index_view: IndexView, queries: QueryBatch, k: int, max_distance: ArrayLike
) -> Iterator[tuple[slice, Array, Array]]:
    """Yield each chunk of queries that has any neighbor, with the distances and the flat ids."""
    k = min(validate_k(k), max(1, index_view.reader.header.size))
    limits, chunk_size = validate_max_distance(queries, max_distance), max(1, _CHUNK_NEIGHBOR_COUNT // k)
    for start in range(0, len(queries.rows), chunk_size):
        chunk, batch = slice(start, start + chunk_size), queries.slice_rows(start, start + chunk_size)
        distances, ids = knn.query_nearest(index_view, batch, k, select_limits(limits, chunk))
        if ids[:, 0].min() != MISSING:
            yield chunk, distances, ids.reshape(-1)


def _compute_weights(distances: Array, is_valid: Array, weights: str) -> Array:
    has_vote = is_valid.reshape(distances.shape) & (distances < np.inf)
    if weights == "uniform":
        return has_vote.astype(np.float64)
    with np.errstate(divide="ignore"):
        inverse = np.where(has_vote, 1 / distances, 0)
    is_coincident = inverse == np.inf
    return (
        np.where(is_coincident.any(axis=1, keepdims=True), is_coincident, inverse) if is_coincident.any() else inverse
    )


def _check_weights(weights: str) -> None:
    if not isinstance(weights, str) or weights not in ("uniform", "distance"):
        raise ValueError(f"weights must be 'uniform' or 'distance', not {weights!r}")


def classify_queries(
    index_view: IndexView, queries: QueryBatch, column: str, k: int, weights: str, max_distance: ArrayLike
) -> Any:
    find_column(queries.view.segment.arrays, column)
    _check_weights(weights)
    majority_ids = np.full(len(queries.rows), MISSING)
    for chunk, distances, ids in _iter_neighbors(index_view, queries, k, max_distance):
        with lookup.open_column(index_view.reader, ids, column, allow_missing=True) as (stored, entries):
            labels, is_valid = _encode_labels(stored, np.maximum(entries, 0))
        vote_weights = _compute_weights(distances, is_valid, weights).reshape(-1)
        majority_indices, vote_totals = np.empty(len(distances), np.int64), np.empty(int(labels.max()) + 1)
        get_kernel(votes.find_majority_neighbors)(
            labels, vote_weights, distances.shape[1], vote_totals, majority_indices
        )
        majority_ids[chunk] = np.where(majority_indices < 0, MISSING, ids[majority_indices])
    return lookup.take_values(index_view.reader, majority_ids.reshape(queries.shape), column, None)


def _encode_labels(stored: Values, entries: Array) -> tuple[Array, Array]:
    """Return a small integer per label, equal only for equal labels, and which labels are not null."""
    if stored.type == TEXT:
        distinct, inverse = lookup.find_distinct_entries(entries, stored.length)
        values = stored.take(distinct)
        codes = values.to_arrow().dictionary_encode(null_encoding="encode").indices
        # Arrow's own to_numpy imports pandas.
        return np.from_dlpack(codes).astype(np.int64).take(inverse), values.get_validity().take(inverse)
    values = stored.take(entries)
    if values.data.dtype.kind in "biu" and int(values.data.max()) - int(values.data.min()) <= len(entries):
        data = values.data.astype(np.int64)
        return data - data[values.data.argmin()], values.get_validity()
    return np.unique(values.data, return_inverse=True)[1], values.get_validity()


def interpolate_column(
    index_view: IndexView, queries: QueryBatch, column: str, k: int, weights: str, max_distance: ArrayLike
) -> Array:
    column_type = find_column(queries.view.segment.arrays, column)[1].type
    if column_type == TEXT or column_type.startswith("datetime"):
        raise TypeError(f"the column {column!r} holds {column_type}, which cannot be averaged; use classify")
    _check_weights(weights)
    means = np.full(len(queries.rows), np.nan)
    for chunk, distances, ids in _iter_neighbors(index_view, queries, k, max_distance):
        with lookup.open_column(index_view.reader, ids, column, allow_missing=True) as (stored, entries):
            values = stored.take(np.maximum(entries, 0))
        vote_weights = _compute_weights(distances, values.get_validity(), weights)
        with np.errstate(invalid="ignore"):
            # Scaled by a power of two to a sum below 1, so that nothing overflows and nothing is rounded.
            vote_weights = np.ldexp(vote_weights, -np.frexp(vote_weights.sum(axis=1, keepdims=True))[1])
            neighbor_values = np.where(vote_weights > 0, values.data.reshape(vote_weights.shape), 0)
            means[chunk] = (vote_weights * neighbor_values).sum(axis=1) / vote_weights.sum(axis=1)
    return means.reshape(queries.shape)[()]
