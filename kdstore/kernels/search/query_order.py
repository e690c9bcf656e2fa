"""Computes the search order of a batch of queries, and their start leaves."""

from ..array_types import Float64Array, FloatArray, Int64Array, UInt16Array
from .traversal import QUERY_BITS, QUERY_MASK, PointProbes


def find_start_leaves(
    cuts: FloatArray, axes: UInt16Array, depth: int, points: PointProbes, start: int, stop: int
) -> None:
    """Set the start leaf of each entry of `query_order` by descending the split planes."""
    coordinates, dims, _, query_order = points
    for first in range(start, stop, 64):  # level by level, so that the queries' loads overlap
        end = min(first + 64, stop)
        for position in range(first, end):
            query_order[position] = 1 << QUERY_BITS | (query_order[position] & QUERY_MASK)
        for _ in range(depth):
            for position in range(first, end):
                node, query = query_order[position] >> QUERY_BITS, query_order[position] & QUERY_MASK
                is_right = coordinates[query * dims + min(int(axes[node]), dims - 1)] > cuts[node]
                query_order[position] += (node + is_right) << QUERY_BITS
        for position in range(first, end):
            query_order[position] -= 1 << (depth + QUERY_BITS)


def compute_morton_codes(
    points: PointProbes, grid: Float64Array, dilated_bits: Int64Array, start: int, stop: int
) -> None:
    """Fill `points.query_order` with keys that sort the queries in Morton order on a grid.

    `grid` holds each axis's origin and cells per unit, then the max cell index. `dilated_bits` holds each
    7-bit integer with its bits `dims` apart.
    """
    coordinates, dims, _, query_order = points
    for query in range(start, stop):
        code = 0
        for axis in range(dims):
            offset = (coordinates[query * dims + axis] - grid[2 * axis]) * grid[2 * axis + 1]
            cell = int(min(grid[2 * dims], max(0.0, offset)))
            bits = dilated_bits[cell & 127] | dilated_bits[cell >> 7 & 127] << (7 * dims)
            code |= (bits | dilated_bits[cell >> 14] << (14 * dims) if dims < 3 else bits) << axis
        query_order[query] = code << QUERY_BITS | query
