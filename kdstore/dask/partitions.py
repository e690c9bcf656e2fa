"""Converts Dask collections to lazy partitions, each of which holds points and their columns."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pyarrow as pa
from dask.delayed import Delayed

from ..adapting import Door, arrow_column, named_columns


class Partition(NamedTuple):
    points: Any  # an array, after `PartitionedInput.convert_points`
    columns: dict[str, pa.Array]


class PartitionedInput(NamedTuple):
    partitions: list[Delayed]  # each computes a Partition; in id order
    ndim: int
    names: list[str] | None

    def convert_points(self, converter: Door) -> list[Delayed]:
        convert = dask.delayed(_convert_partition)
        return [convert(partition, index, converter) for index, partition in enumerate(self.partitions)]


def _convert_partition(partition: Partition, index: int, converter: Door) -> Partition:
    return partition._replace(points=converter.coordinates(partition.points, f"points in block {index}"))


def partition_input(points: Any, columns: Any, coords: Sequence[str] | None) -> PartitionedInput:
    if isinstance(points, dd.DataFrame):
        return _partition_frame(points, columns, coords)
    if not isinstance(points, da.Array):
        raise TypeError(
            f"points is a {type(points).__name__}, not a Dask array or DataFrame; "
            "wrap it with dask.array.from_array, or use kdstore.build"
        )
    if coords is not None or isinstance(columns, str | list | tuple):
        raise TypeError("points is an array, which has no column names; omit coords, and make columns a mapping")
    if points.ndim != 2:
        raise ValueError(f"points must have the shape (n, d), got {points.shape}")
    points = merge_coordinate_chunks(points)
    blocks = list(points.to_delayed().ravel())
    return PartitionedInput(_attach_columns(blocks, points.chunks[0], named_columns(columns)), points.shape[1], None)


def merge_coordinate_chunks(points: da.Array) -> da.Array:
    """Rechunk so that all of a point's coordinates are in one block."""
    return points.rechunk({points.ndim - 1: -1}) if points.numblocks[-1] > 1 else points


def _partition_frame(frame: dd.DataFrame, columns: Any, coords: Sequence[str] | None) -> PartitionedInput:
    columns = [columns] if isinstance(columns, str) else columns
    # Internal columns are in `frame`; external ones are passed separately.
    internal_names = list(columns) if isinstance(columns, list | tuple) else []
    axes = [name for name in frame.columns if name not in internal_names] if coords is None else list(coords)
    if columns is None:
        internal_names = [name for name in frame.columns if name not in axes]
    external_columns = {} if isinstance(columns, list | tuple) else named_columns(columns)
    frame = frame[list(dict.fromkeys(axes + internal_names))]
    # Dask's optimizer merges partitions by the size of the columns read, so it would misalign two frames.
    blocks = frame.to_delayed(optimize_graph=not external_columns)
    partitions = _attach_columns(blocks, [np.nan] * len(blocks), external_columns, axes, internal_names)
    return PartitionedInput(partitions, len(axes), axes if all(isinstance(name, str) for name in axes) else None)


def _attach_columns(
    blocks: list[Delayed],
    lengths: Sequence[float],
    external_columns: dict[str, Any],
    axes: list[str] | None = None,
    internal_names: Sequence[str] = (),
) -> list[Delayed]:
    if np.isnan(lengths).any() and any(_can_be_sliced(values) for values in external_columns.values()):
        lengths = dask.compute(*map(dask.delayed(len), blocks))
    column_blocks = {name: _split_column(name, values, lengths) for name, values in external_columns.items()}
    return [
        dask.delayed(_make_partition)(
            block, axes, internal_names, {name: column_blocks[name][index] for name in column_blocks}
        )
        for index, block in enumerate(blocks)
    ]


def _can_be_sliced(values: Any) -> bool:
    return not np.isnan(values.size) if isinstance(values, da.Array) else not isinstance(values, dd.Series)


def _split_column(name: str, values: Any, lengths: Sequence[Any]) -> list[Any]:
    """Split a column into blocks of the partitions' `lengths`."""
    if not _can_be_sliced(values):
        if values.npartitions != len(lengths):
            raise ValueError(
                f"column {name!r} has {values.npartitions} partitions and the points have {len(lengths)}; "
                "repartition the column to match"
            )
        return list(values.to_delayed(optimize_graph=False))
    if len(values) != sum(lengths):
        raise ValueError(f"column {name!r} has {len(values)} values for {sum(lengths)} points")
    if isinstance(values, da.Array):
        return list(values.rechunk({0: tuple(lengths)}).to_delayed().ravel())
    values = arrow_column(name, values)
    # A slice would be pickled with its parent's whole buffer.
    return [values.take(np.arange(start, stop)) for start, stop in pairwise(np.cumsum([0, *lengths]))]


def _make_partition(
    block: Any, axes: list[str] | None, internal_names: Sequence[str], external_columns: dict[str, Any]
) -> Partition:
    columns = {name: block[name] for name in internal_names} | external_columns
    for name, values in columns.items():
        if len(values) != len(block):
            raise ValueError(
                f"a partition of column {name!r} has {len(values)} values for {len(block)} points; "
                "partition the columns as the points are"
            )
    points = block if axes is None else block[axes]
    return Partition(points, {name: arrow_column(name, values) for name, values in columns.items()})
