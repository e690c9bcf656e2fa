"""Classifies points and boxes against a polygon in float64. Cases within rounding error are *uncertain*.

A point is inside a valid polygon if a ray from it to the right crosses an odd number of edges. A box that no
edge touches is entirely inside or outside, so one corner decides.

Edge n runs from vertex n to n + 1. Consecutive edges are close together, so an 8-ary tree over them in input
order finds the few that a ray can cross, with no sorting.
"""

from typing import NamedTuple

from ..array_types import ByteArray, Float64Array, Int64Array
from ..simd import (
    ALL_LANES,
    INF,
    LANES,
    Float64x8,
    blend,
    compare_le,
    compare_lt,
    find_lowest_bit,
    load,
    maximum,
    minimum,
    reduce_max,
    reduce_min,
    splat,
)

RECORD_SIZE = 3 * LANES  # the bottoms, tops and right ends of eight edges or subtrees
# The relative error of each product in an orientation test is below 4 * 2**-53, unless it underflows.
RELATIVE_ERROR, UNDERFLOW_ERROR = 2.0**-50, 1e-290


class EdgeIndex(NamedTuple):
    vertices: Float64Array  # (vertices, 2); each ring ends with its first vertex
    polygon_starts: Int64Array  # each polygon's first vertex, then the vertex count
    records: Float64Array
    level_starts: Int64Array  # each level's first record, from the edges up, then the record count


class Edge(NamedTuple):
    x0: float
    y0: float
    x1: float
    y1: float


class Rectangles(NamedTuple):
    left: Float64x8
    right: Float64x8
    bottom: Float64x8
    top: Float64x8


def build_edge_index(edge_index: EdgeIndex, ring_ends: ByteArray) -> None:
    """`ring_ends` is 1 for the last vertex of a ring, where no edge starts."""
    vertices, _, records, levels = edge_index
    for level in range(len(levels) - 1):
        for entry in range(int(levels[level + 1] - levels[level]) * LANES):
            bottom, top, right = INF, -INF, -INF
            if level and entry < levels[level] - levels[level - 1]:
                child_offset = (int(levels[level - 1]) + entry) * RECORD_SIZE
                bottom = reduce_min(load(records, child_offset))
                top = reduce_max(load(records, child_offset + LANES))
                right = reduce_max(load(records, child_offset + 2 * LANES))
            elif level == 0 and entry < len(ring_ends) and ring_ends[entry] == 0:
                x0, y0, x1, y1 = get_edge(vertices, entry)
                bottom, top, right = min(y0, y1), max(y0, y1), max(x0, x1)
            offset = (int(levels[level]) + (entry >> 3)) * RECORD_SIZE + (entry & 7)
            records[offset], records[offset + LANES], records[offset + 2 * LANES] = bottom, top, right


def get_edge(vertices: Float64Array, edge: int) -> Edge:
    offset = 2 * edge
    return Edge(vertices[offset], vertices[offset + 1], vertices[offset + 2], vertices[offset + 3])


def get_upward_edge(vertices: Float64Array, edge: int) -> Edge:
    descends = int(vertices[2 * edge + 3] < vertices[2 * edge + 1])
    lower, upper = 2 * (edge + descends), 2 * (edge + 1 - descends)
    return Edge(vertices[lower], vertices[lower + 1], vertices[upper], vertices[upper + 1])


def compute_ray_bounds(boxes: Rectangles, bits: int) -> Rectangles:
    """Return the strip that contains every ray from the boxes in `bits`."""
    return Rectangles(
        splat(reduce_min(blend(bits, boxes.left, splat(INF)))),
        splat(INF),
        splat(reduce_min(blend(bits, boxes.bottom, splat(INF)))),
        splat(reduce_max(blend(bits, boxes.top, splat(-INF)))),
    )


def find_next_edges(edge_index: EdgeIndex, strip: Rectangles, entry: int, end: int) -> tuple[int, int]:
    """Return the first edge of the next record before `end` that overlaps `strip`, and the overlap mask."""
    records, levels, level = edge_index.records, edge_index.level_starts, 0
    while entry << (3 * level) < end:
        offset = (int(levels[level]) + (entry >> 3)) * RECORD_SIZE
        bits = compare_le(load(records, offset), strip.top) & compare_le(strip.bottom, load(records, offset + LANES))
        bits &= compare_le(strip.left, load(records, offset + 2 * LANES)) & ALL_LANES << (entry & 7)
        entry &= -LANES
        if bits == 0:
            entry, level = (entry >> 3) + 1, level + 1
        elif level:
            entry, level = (entry + find_lowest_bit(bits)) * LANES, level - 1
        else:
            return entry, bits & (1 << min(end - entry, LANES)) - 1
    return end, 0


def classify_point_sides(edge: Edge, x: Float64x8, y: Float64x8) -> tuple[int, int]:
    """Return the masks of the points certainly left, and certainly right, of the line through `edge`."""
    along = splat(edge.x1 - edge.x0) * (y - splat(edge.y0))
    across = splat(edge.y1 - edge.y0) * (x - splat(edge.x0))
    error = (abs(along) + abs(across)) * splat(RELATIVE_ERROR) + splat(UNDERFLOW_ERROR)
    return compare_lt(error, along - across), compare_lt(error, across - along)


def classify_box_sides(edge: Edge, boxes: Rectangles) -> tuple[int, int]:
    """Return the masks of the boxes certainly left, and certainly right, of an upward `edge`."""
    has_positive_slope = ALL_LANES if edge.x1 > edge.x0 else 0
    left = classify_point_sides(edge, boxes.right, blend(has_positive_slope, boxes.bottom, boxes.top))[0]
    right = classify_point_sides(edge, boxes.left, blend(has_positive_slope, boxes.top, boxes.bottom))[1]
    left |= compare_lt(boxes.right, minimum(splat(edge.x0), splat(edge.x1)))
    return left, right | compare_lt(maximum(splat(edge.x0), splat(edge.x1)), boxes.left)


def classify_rectangles(
    edge_index: EdgeIndex, polygon: int, boxes: Rectangles, bits: int, are_points: bool
) -> tuple[int, int]:
    """Of the boxes in `bits`, return the masks of those certainly inside and those that an edge may touch."""
    strip, end = compute_ray_bounds(boxes, bits), int(edge_index.polygon_starts[polygon + 1])
    odd = touched = 0
    first, edges = find_next_edges(edge_index, strip, int(edge_index.polygon_starts[polygon]), end)
    while edges:
        edge = get_upward_edge(edge_index.vertices, first + find_lowest_bit(edges))
        left, right = (
            classify_point_sides(edge, boxes.left, boxes.top) if are_points else classify_box_sides(edge, boxes)
        )
        y0, y1 = splat(edge.y0), splat(edge.y1)
        odd ^= left & compare_le(y0, boxes.top) & compare_lt(boxes.top, y1)
        touched |= ~(left | right) & compare_le(y0, boxes.top) & compare_le(boxes.bottom, y1)
        edges &= edges - 1
        if edges == 0:
            first, edges = find_next_edges(edge_index, strip, first + LANES, end)
    return bits & odd & ~touched, bits & touched
