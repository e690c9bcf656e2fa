"""Finds repeated queries in a batch, so that each distinct one is searched once.

A depth scan stores every missing pixel at the origin. With m such points, m identical queries would each
sum the same m neighbors.
"""

import itertools

import numpy as np

from ..inputs.conditions import Condition
from ..store.layout import Array
from .query_batch import QueryBatch

_MIN_REPEATS = 32  # fewer copies of a query cost less to search than to group
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def find_distinct_queries(queries: QueryBatch, per_query_limits: Array) -> tuple[Array, Array] | None:
    """Return the ascending indices of the distinct queries, and each query's position among those.

    Queries are equal if their coordinates, limits and condition values are. Returns None if there are no
    repeats, or if no point has `_MIN_REPEATS` copies.
    """
    if len(queries.rows) < _MIN_REPEATS:
        return None
    key_columns = list(queries.rows.view(f"u{queries.rows.itemsize}").T)
    sorted_hashes = np.sort(_hash_rows(key_columns))
    if not (sorted_hashes[_MIN_REPEATS - 1 :] == sorted_hashes[: 1 - _MIN_REPEATS]).any():
        return None
    key_columns += [per_query_limits.view(np.uint64)] if len(per_query_limits) else []
    for condition in queries.conditions:
        key_columns += [_encode_values(condition), np.frombuffer(condition.sides, np.uint8)]
    order = _hash_rows(key_columns).argsort(kind="stable")
    is_first = np.zeros(len(order), bool)  # a hash collision only splits a group
    is_first[0] = True
    for column in key_columns:
        is_first[1:] |= np.diff(column[order]) != 0
    first_copies = np.empty_like(order)
    first_copies[order] = order[is_first][is_first.cumsum() - 1]
    return None if is_first.all() else np.unique(first_copies, return_inverse=True)


def _hash_rows(key_columns: list[Array]) -> Array:
    hashes = np.zeros(len(key_columns[0]), np.uint64)
    for column in key_columns:
        hashes ^= hashes >> np.uint64(32)
        hashes += column
        hashes *= _HASH_MULTIPLIER
    return hashes


def _encode_values(condition: Condition) -> Array:
    """Return one unsigned integer per query, equal only where the condition's values are."""
    if not condition.offsets:
        return np.frombuffer(condition.values, f"u{len(condition.values) // len(condition.sides)}")
    codes: dict[bytes, int] = {}
    bounds = itertools.pairwise(np.frombuffer(condition.offsets, np.int64).tolist())
    return np.array([codes.setdefault(condition.values[a:b], len(codes)) for a, b in bounds], np.uint64)
