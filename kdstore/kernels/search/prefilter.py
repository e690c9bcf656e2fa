"""A fast prefilter for leaves in high-dimensional Euclidean searches, where most leaves hold no result.

Its sums use fused multiply-add, so they only select candidates, with a margin that exceeds their error.
"""

from ..simd import LANES, Float64x8, compare_le, load, multiply_add, popcount, splat
from ..tree_layout import BoxView, Leaf
from .metrics import EUCLIDEAN, MAX_SCORE, Metric

_MARGIN = 1 + 2.0**-34  # covers the rounding of 65,535 axes
_UNDERFLOW = 1e-318


def should_prefilter(metric: Metric, bound: float, slots: int) -> bool:
    is_euclidean = metric.type_code == EUCLIDEAN and len(metric.periods) == 0
    return metric.dims > 4 and is_euclidean and bound < MAX_SCORE / 2 and popcount(slots) > 2 * LANES


def find_near_slots(leaf: Leaf, probe: BoxView, dims: int, bound: float) -> int:
    """Four vectors of points per iteration hide the multiply-add latency."""
    slots, last, limit = 0, (leaf.point_count - 1) & -LANES, splat(bound * _MARGIN + _UNDERFLOW)
    for first in range(0, leaf.point_count, 4 * LANES):
        second, third = min(first + LANES, last), min(first + 2 * LANES, last)
        fourth = min(first + 3 * LANES, last)
        a = b = c = d = splat(0.0)
        for axis in range(dims):
            offset, query = axis * leaf.stride, splat(probe.values[probe.low + axis * probe.stride])
            a = add_square(a, query - load(leaf.points, offset + first))
            b = add_square(b, query - load(leaf.points, offset + second))
            c = add_square(c, query - load(leaf.points, offset + third))
            d = add_square(d, query - load(leaf.points, offset + fourth))
        slots |= compare_le(a, limit) << first | compare_le(b, limit) << second
        slots |= compare_le(c, limit) << third | compare_le(d, limit) << fourth
    return slots


def add_square(sums: Float64x8, gaps: Float64x8) -> Float64x8:
    return multiply_add(gaps, gaps, sums)
