"""Partitions points that do not fit in memory into buckets, by the top levels of the tree."""

from typing import NamedTuple

from ..array_types import Float64Array, Int64Array, UInt16Array
from ..simd import prefetch
from .point_block import PointBlock, copy_point, get_point_id


class SplitPlanes(NamedTuple):
    """Per node, in heap order from 1. A point is right of a plane if (value, id) > (cut, cut id)."""

    axes: Int64Array
    cuts: Float64Array
    cut_ids: Int64Array


def is_right_of_plane(block: PointBlock, row: int, planes: SplitPlanes, node: int) -> int:
    value, cut = block.values[row * block.width + planes.axes[node]], planes.cuts[node]
    if value == cut:
        return int(get_point_id(block, row) > planes.cut_ids[node])
    return int(value > cut)


def assign_buckets(
    block: PointBlock, planes: SplitPlanes, nodes: UInt16Array, counts: Int64Array, start: int, stop: int
) -> None:
    """Write each point's bucket, as a heap index, to `nodes`, and add the bucket sizes to `counts`."""
    for first in range(start, stop, 512):
        end, node = min(first + 512, stop), 1
        for row in range(first, end):
            nodes[row] = 1
        while node < len(counts):  # level by level, so that consecutive iterations are independent
            for row in range(first, end):
                nodes[row] = 2 * nodes[row] + is_right_of_plane(block, row, planes, nodes[row])
            node *= 2
        for row in range(first, end):
            counts[nodes[row] - len(counts)] += 1


def group_by_bucket(
    block: PointBlock, nodes: UInt16Array, cursors: Int64Array, grouped: PointBlock, start: int, stop: int
) -> None:
    """Copy the points `start` to `stop` to the next free row of their buckets, advancing `cursors`."""
    for row in range(start, stop):
        bucket = nodes[row] - len(cursors)
        target_row = int(cursors[bucket])
        cursors[bucket] = target_row + 1
        prefetch(grouped.values, (target_row + 6) * block.width)
        prefetch(grouped.ids, target_row + 16)
        copy_point(block, row, grouped, target_row)
