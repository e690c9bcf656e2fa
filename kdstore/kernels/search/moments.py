"""The count, mean and covariance of each query's neighbors.

A query's *sums* are its count, its *anchor*, and the sums of the neighbors' offsets from the anchor and of
their products. The anchor is the first neighbor, which avoids cancellation with large coordinates or a
distant query.
"""

import math
from typing import NamedTuple

from ..array_types import Float64Array, Int64Array, UInt32Array
from ..id_mapping import MISSING
from ..simd import LANES, blend, compare_lt, compress, load, make_prefix_mask, popcount, reduce_sum, splat, store
from ..tree_layout import MAX_SLOTS, BoxView, Leaf
from .knn import score_lanes
from .metrics import Metric
from .traversal import Collector, ScoreLimits, SearchContext, SearchState, make_state, replace_count

_FLUSH_SIZE = 128  # buffered points are added to the sums at this count
STRIDE = _FLUSH_SIZE + MAX_SLOTS + 1 + LANES  # between axes of the buffered points
_HASH_MULTIPLIER = 0x61C88647  # Fibonacci hashing: 2**32 over the squared golden ratio
_MIN_MEAN_LENGTH = 1e-12  # a shorter mean of unit vectors has no direction


def get_sums_width(dims: int) -> int:
    return 1 + 2 * dims + dims * (dims + 1) // 2


def add_points(metric: Metric, center: Float64Array, points: Float64Array, count: int, sums: Float64Array) -> None:
    """Overwrites `points`. On a periodic axis, each point counts as its image nearest to `center`."""
    dims, is_first = metric.dims, sums[0] == 0
    sums[0] += count
    for axis in range(dims):
        values, offsets = points[axis * STRIDE :], splat(0.0)
        for index in range(0, count if len(metric.periods) else 0, LANES):
            coordinates, period = load(values, index), splat(metric.periods[axis])
            gap = splat(2.0) * (coordinates - splat(center[axis]))
            image = blend(compare_lt(period, gap), coordinates - period, coordinates)
            store(values, index, blend(compare_lt(gap + period, splat(0.0)), coordinates + period, image))
        anchor = sums[1 + axis] = values[0] if is_first else sums[1 + axis]
        for index in range(0, count, LANES):
            offset = blend(make_prefix_mask(count - index), load(values, index) - splat(anchor), splat(0.0))
            store(values, index, offset)
            offsets = offsets + offset
        sums[1 + dims + axis] += reduce_sum(offsets)
    for axis in range(dims):
        for other in range(axis + 1):
            products = splat(0.0)
            for index in range(0, count, LANES):
                products = products + load(points, axis * STRIDE + index) * load(points, other * STRIDE + index)
            sums[1 + 2 * dims + axis * (axis + 1) // 2 + other] += reduce_sum(products)


class _MomentsFields(NamedTuple):
    limits: ScoreLimits
    centers: Float64Array  # the queries, on the tree's axes
    width: int
    initial_sums: Float64Array  # each query's sums over earlier segments, or empty
    sums: Float64Array


class MomentsCollector(_MomentsFields, Collector):
    """Sums all points within a bound. The result depends on leaf order, so start searches at the root."""

    def begin_query(self, query: int) -> SearchState:
        for index in range(query * self.width, (query + 1) * self.width):
            self.sums[index] = self.initial_sums[index] if len(self.initial_sums) else 0.0
        return make_state(query, self.limits.get_limit(query))

    def collect_leaf(
        self, state: SearchState, context: SearchContext, probe: BoxView, leaf: Leaf, slots: int, scratch: Float64Array
    ) -> SearchState:
        metric, count = context.metric, state.found_count
        for slot in range(0, leaf.point_count, LANES):
            bits = score_lanes(metric, probe, leaf, slot, slots, state)[1]
            for axis in range(metric.dims if metric.dims <= 3 or bits else 0):
                store(scratch, axis * STRIDE + count, compress(load(leaf.points, axis * leaf.stride + slot), bits))
            count += popcount(bits)
        if count < _FLUSH_SIZE:
            return replace_count(state, count)
        self.finish_query(replace_count(state, count), metric, scratch)
        return replace_count(state, 0)

    def finish_query(self, state: SearchState, metric: Metric, scratch: Float64Array) -> None:
        if state.found_count:
            center, sums = self.centers[state.query * metric.dims :], self.sums[state.query * self.width :]
            add_points(metric, center, scratch, state.found_count, sums)


def hash_id(table: UInt32Array, id: int) -> int:
    return (id * _HASH_MULTIPLIER & 0xFFFFFFFF) * len(table) >> 32


def deduplicate_ids(ids: Int64Array, table: UInt32Array, unique_ids: Int64Array, known_count: int) -> int:
    """Replace `ids` with positions in `unique_ids`, appending after its `known_count`. Return its new length.

    `table` starts zeroed. It stores one position per hash, so after a collision an id may be appended again.
    """
    count = known_count
    for position in range(known_count):
        table[hash_id(table, int(unique_ids[position]))] = position
    for index in range(len(ids)):
        id = int(ids[index])
        entry = hash_id(table, id)
        position = int(table[entry])
        if count == 0 or unique_ids[position] != id:
            position = -1
            if id != MISSING:
                position = table[entry] = count
                unique_ids[count] = id
                count += 1
        ids[index] = position
    return count


def sum_neighbors(
    metric: Metric,
    centers: Float64Array,
    points: Float64Array,
    positions: Int64Array,
    k: int,
    scratch: Float64Array,
    sums: Float64Array,
) -> None:
    """Each query has k `positions` in `points`, padded at the end with -1."""
    dims, width = metric.dims, get_sums_width(metric.dims)
    for query in range(len(positions) // k):
        neighbors, query_sums, count = positions[query * k :], sums[query * width :], k
        while count and neighbors[count - 1] < 0:
            count -= 1
        for index in range(width):
            query_sums[index] = 0.0
        if count and 2 <= dims <= 3 and len(metric.periods) == 0:
            sum_in_registers(points, dims, neighbors, count, query_sums)
            continue
        for first in range(0, count, _FLUSH_SIZE):
            for index in range(min(_FLUSH_SIZE, count - first)):
                for axis in range(dims):
                    scratch[axis * STRIDE + index] = points[neighbors[first + index] * dims + axis]
            add_points(metric, centers[query * dims :], scratch, min(_FLUSH_SIZE, count - first), query_sums)


def sum_in_registers(points: Float64Array, dims: int, positions: Int64Array, count: int, sums: Float64Array) -> None:
    """For two or three non-periodic axes. Gathering scattered points into vectors takes twice as long."""
    anchor, last = points[positions[0] * dims :], dims - 1
    sx = sy = sz = xx = yx = yy = zx = zy = zz = 0.0
    for index in range(1, count):
        point = points[positions[index] * dims :]
        x, y, z = point[0] - anchor[0], point[1] - anchor[1], point[last] - anchor[last]
        sx, sy, sz = sx + x, sy + y, sz + z
        xx, yx, yy, zx, zy, zz = xx + x * x, yx + y * x, yy + y * y, zx + z * x, zy + z * y, zz + z * z
    sums[0], sums[1], sums[2] = count, anchor[0], anchor[1]
    if dims == 2:
        sums[3], sums[4], sums[5], sums[6], sums[7] = sx, sy, xx, yx, yy
    else:
        sums[3], sums[4], sums[5], sums[6] = anchor[2], sx, sy, sz
        sums[7], sums[8], sums[9], sums[10], sums[11], sums[12] = xx, yx, yy, zx, zy, zz


def convert_sums_to_covariances(
    sums: Float64Array, dims: int, counts: Int64Array, means: Float64Array, matrices: Float64Array
) -> None:
    for query in range(len(counts)):
        query_sums, matrix = sums[query * get_sums_width(dims) :], matrices[query * dims * dims :]
        counts[query], reciprocal = int(query_sums[0]), 1 / query_sums[0] if query_sums[0] else math.nan
        for axis in range(dims):
            offset = query_sums[1 + dims + axis] * reciprocal
            means[query * dims + axis] = query_sums[1 + axis] + offset
            for other in range(axis + 1):
                product = query_sums[1 + 2 * dims + axis * (axis + 1) // 2 + other]
                covariance = (product - offset * query_sums[1 + dims + other]) * reciprocal
                matrix[axis * dims + other] = matrix[other * dims + axis] = covariance


type Vector = tuple[float, float, float]


def compute_bilinear_form(matrix: Float64Array, left: Vector, right: Vector) -> float:
    total = 0.0
    for row in range(3):
        total += left[row] * (
            matrix[3 * row] * right[0] + matrix[3 * row + 1] * right[1] + matrix[3 * row + 2] * right[2]
        )
    return total


def project_covariances(
    means: Float64Array, matrices: Float64Array, latitude_axis: int, radius: float, projected: Float64Array
) -> None:
    """Project covariances of unit vectors onto the north and east axes of the tangent plane at their mean.

    A mean with no direction becomes NaN. At a pole, the axes are those of longitude 0.
    """
    for query in range(len(means) // 3):
        mean, matrix, output = means[3 * query :], matrices[9 * query :], projected[4 * query :]
        x, y, z = float(mean[0]), float(mean[1]), float(mean[2])
        ring, length = math.sqrt(x * x + y * y), math.sqrt(x * x + y * y + z * z)
        scale = radius / length if length > _MIN_MEAN_LENGTH else math.nan
        cosine, sine = (x / ring, y / ring) if ring else (1.0, 0.0)
        north = (-z * cosine * scale, -z * sine * scale, ring * scale)
        east = (-sine * length * scale, cosine * length * scale, 0.0)
        output[3 * latitude_axis] = compute_bilinear_form(matrix, north, north)
        output[3 - 3 * latitude_axis] = compute_bilinear_form(matrix, east, east)
        output[1] = output[2] = compute_bilinear_form(matrix, north, east)
        mean[0], mean[1] = (x if ring else 0.0, y) if length > _MIN_MEAN_LENGTH else (math.nan, math.nan)
