"""A block of input points, in row-major order with ascending ids."""

from typing import NamedTuple

from ..array_types import FloatArray, IdArray, UInt32Array
from ..simd import ALL_LANES, LANES, compare_le, load, load_partial, splat
from ..tree_layout import MAX_COORDINATE


class PointBlock(NamedTuple):
    values: FloatArray  # (point_count, width)
    ids: IdArray  # empty if the ids are consecutive from `first_id`
    first_id: int
    point_count: int
    width: int
    dims: int  # the tree splits only the first `dims` axes


def are_all_in_range(values: FloatArray, start: int, stop: int) -> bool:
    valid, vector_stop = ALL_LANES, stop - (stop - start) % LANES
    for offset in range(start, vector_stop, LANES):
        valid &= compare_le(abs(load(values, offset)), splat(MAX_COORDINATE))
    return (
        valid & compare_le(abs(load_partial(values, vector_stop, stop - vector_stop)), splat(MAX_COORDINATE))
        == ALL_LANES
    )


def get_point_id(block: PointBlock, point: int) -> int:
    return int(block.ids[point]) if len(block.ids) else block.first_id + int(point)


def copy_point(block: PointBlock, point: int, target: PointBlock, target_row: int) -> None:
    target.ids[target_row] = get_point_id(block, point)
    for axis in range(block.width):
        target.values[target_row * block.width + axis] = block.values[int(point) * block.width + axis]


def gather_axis(block: PointBlock, order: UInt32Array, count: int, axis: int, axis_values: FloatArray) -> None:
    values = block.values[axis:]
    for offset in range(0, count & -LANES, LANES):
        for lane in range(LANES):  # unrolled by the compiler
            axis_values[offset + lane] = values[int(order[offset + lane]) * block.width]
    for offset in range(count & -LANES, count):
        axis_values[offset] = values[int(order[offset]) * block.width]
