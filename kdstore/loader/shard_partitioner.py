"""Partitions space into shards of about equal row count, using a sample."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..store.layout import Array


class SplitPlane(NamedTuple):
    """Ids break ties, so that duplicates of one point still spread over the shards."""

    axis: int
    value: float
    id: int

    def is_right_of(self, positions: Array, ids: Array, rows: Array) -> Array:
        values = positions[rows, self.axis]
        return (values > self.value) | ((values == self.value) & (ids[rows] > self.id))


def choose_split_planes(positions: Array, ids: Array, weights: Array, shard_count: int) -> list[SplitPlane]:
    """Plane i separates shard i from shard i + 1. A weight is the number of rows that a sample represents."""

    def split_rows(rows: Array, start: int, stop: int) -> list[SplitPlane]:
        if stop - start == 1 or not len(rows):
            return [SplitPlane(0, np.inf, 0)] * (stop - start - 1)
        middle = (start + stop) // 2
        axis = int(positions[rows].var(axis=0).argmax())
        rows = rows[np.lexsort((ids[rows], positions[rows, axis]))]
        totals = np.cumsum(weights[rows])
        last = int(np.searchsorted(totals, totals[-1] * (middle - start) / (stop - start)))
        plane = SplitPlane(axis, float(positions[rows[last], axis]), int(ids[rows[last]]))
        return [*split_rows(rows[: last + 1], start, middle), plane, *split_rows(rows[last + 1 :], middle, stop)]

    return split_rows(np.arange(len(ids)), 0, shard_count)


def assign_shards(planes: list[SplitPlane], positions: Array, ids: Array) -> Iterator[tuple[int, Array]]:
    """Yield (shard index, ascending rows) for each shard that receives any row."""
    pending = [(np.arange(len(ids)), 0, len(planes) + 1)]
    while pending:
        rows, start, stop = pending.pop()
        if len(rows) and stop - start == 1:
            yield start, rows
        elif len(rows):
            middle = (start + stop) // 2
            is_right = planes[middle - 1].is_right_of(positions, ids, rows)
            pending += [(rows[~is_right], start, middle), (rows[is_right], middle, stop)]
