"""A fast, conservative validity check for small polygons; shapely's takes longer than the search itself.

A polygon that fails may still be valid, as when its rings touch. Shapely decides those cases.
"""

from ..array_types import ByteArray, Float64Array
from ..simd import INF, LANES, find_lowest_bit, splat
from ..tree_layout import is_in_range
from .point_in_polygon import RELATIVE_ERROR, UNDERFLOW_ERROR, Edge, EdgeIndex, Rectangles, find_next_edges, get_edge

UNKNOWN, HOLES, SHELLS = range(3)  # the role of a polygon's rings after the first
_MAX_VERTICES, _MAX_RINGS = 2048, 16  # the worst case is quadratic in each


def compute_orientation(edge: Edge, x: float, y: float) -> int:
    """Return 1 if (x, y) is certainly left of the line through `edge`, -1 if certainly right, or else 0."""
    along, across = (edge.x1 - edge.x0) * (y - edge.y0), (edge.y1 - edge.y0) * (x - edge.x0)
    error = (abs(along) + abs(across)) * RELATIVE_ERROR + UNDERFLOW_ERROR
    return int(along - across > error) - int(across - along > error)


def is_star_shaped(vertices: Float64Array, first: int, last: int) -> bool:
    """Whether a ring certainly winds once around the mean of its vertices, without reversing direction."""
    x = y = 0.0
    for vertex in range(first, last):
        x, y = x + vertices[2 * vertex], y + vertices[2 * vertex + 1]
    x, y = x / (last - first), y / (last - first)
    side, upward_crossings = compute_orientation(get_edge(vertices, first), x, y), 0
    for vertex in range(first, last):
        edge = get_edge(vertices, vertex)
        if side * compute_orientation(edge, x, y) != 1:
            return False
        upward_crossings += int((edge.y0 <= y) & (y < edge.y1))
    return upward_crossings == 1


def is_simple_corner(edge: Edge, next_edge: Edge) -> bool:
    """Whether two consecutive edges certainly intersect only at their common vertex."""
    if (edge.x1 - edge.x0) * (next_edge.x1 - next_edge.x0) > 0:
        return True
    return (edge.y1 - edge.y0) * (next_edge.y1 - next_edge.y0) > 0 or compute_orientation(
        edge, next_edge.x1, next_edge.y1
    ) != 0


def are_disjoint(edge: Edge, other: Edge) -> bool:
    if max(edge.x0, edge.x1) < min(other.x0, other.x1):
        return True
    if compute_orientation(edge, other.x0, other.y0) * compute_orientation(edge, other.x1, other.y1) == 1:
        return True
    return compute_orientation(other, edge.x0, edge.y0) * compute_orientation(other, edge.x1, edge.y1) == 1


def is_ring_simple(edge_index: EdgeIndex, first: int, last: int, end: int) -> bool:
    """Whether a ring certainly intersects neither itself nor any later edge before `end`."""
    vertices = edge_index.vertices
    for vertex in range(first, last):
        edge = get_edge(vertices, vertex)
        next_edge = get_edge(vertices, vertex + 1 if vertex + 1 < last else first)
        if not (is_in_range(edge.x0) and is_in_range(edge.y0) and is_simple_corner(edge, next_edge)):
            return False
        bottom, top = splat(min(edge.y0, edge.y1)), splat(max(edge.y0, edge.y1))
        strip, entry = Rectangles(splat(min(edge.x0, edge.x1)), splat(INF), bottom, top), vertex + 2
        while entry < end:
            entry, others = find_next_edges(edge_index, strip, entry, end)
            while others:
                other = entry + find_lowest_bit(others)
                if not ((vertex == first and other == last - 1) or are_disjoint(edge, get_edge(vertices, other))):
                    return False
                others &= others - 1
            entry += LANES
    return True


def is_nested_correctly(
    vertices: Float64Array, ring_ends: ByteArray, start: int, end: int, ring_start: int, is_hole: bool
) -> bool:
    """Whether the ring at `ring_start` is certainly inside no other, except that a hole is in the first."""
    x, y, ring, is_inside = float(vertices[2 * ring_start]), float(vertices[2 * ring_start + 1]), start, False
    for vertex in range(start, end):
        if ring_ends[vertex]:
            if is_inside != (is_hole and ring == start):
                return False
            ring, is_inside = vertex + 1, False
        elif ring != ring_start and (vertices[2 * vertex + 1] <= y) != (vertices[2 * vertex + 3] <= y):
            edge = get_edge(vertices, vertex)
            side = compute_orientation(edge, x, y)
            if side == 0:
                return False
            is_inside ^= (side > 0) == (edge.y0 <= y)
    return True


def is_provably_valid(edge_index: EdgeIndex, ring_ends: ByteArray, start: int, end: int, ring_role: int) -> bool:
    vertices, first, ring_count = edge_index.vertices, start, 0
    for last in range(start, end):
        if ring_ends[last] == 0:
            continue
        is_only_ring, ring_count = first == start and last == end - 1, ring_count + 1
        if last - first < 3 or ring_count > _MAX_RINGS:
            return False
        if is_only_ring and is_star_shaped(vertices, first, last):
            return True
        if end - start > _MAX_VERTICES or not is_ring_simple(edge_index, first, last, end):
            return False
        is_outer_shell = ring_role == HOLES and first == start  # a shell cannot be inside its holes
        if not (is_outer_shell or is_nested_correctly(vertices, ring_ends, start, end, first, ring_role == HOLES)):
            return False
        first = last + 1
    return True


def check_polygons(edge_index: EdgeIndex, ring_ends: ByteArray, ring_roles: ByteArray, start: int, stop: int) -> None:
    """Set `ring_roles` to UNKNOWN for each polygon that is not provably valid."""
    for polygon in range(start, stop):
        first = int(edge_index.polygon_starts[polygon])
        end = int(edge_index.polygon_starts[polygon + 1])
        ring_role = int(ring_roles[polygon])
        if ring_role != UNKNOWN and not is_provably_valid(edge_index, ring_ends, first, end, ring_role):
            ring_roles[polygon] = UNKNOWN
