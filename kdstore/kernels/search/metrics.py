"""Distance metrics. Each scores eight points or boxes against one probe.

A search compares *scores*, which are cheaper than distances: squared distances, for the Euclidean metric.
Distance is non-decreasing in the score, and different scores can round to one distance. Rounding is
monotonic, so a box's NEAR and FAR scores bound the scores of its points exactly, with no tolerance.
"""

import math
from typing import NamedTuple, Protocol

from ..array_types import Float64Array, noinline
from ..simd import (
    ALL_LANES,
    INF,
    LANES,
    Float64x8,
    blend,
    compare_eq,
    compare_le,
    compare_lt,
    load,
    maximum,
    minimum,
    power,
    splat,
    sqrt,
    store,
)
from ..tree_layout import BoxView

POINT, NEAR, FAR = 0, 1, 2  # point to point; min between boxes; max between boxes
MAX_SCORE = 1.7e308  # finite, so that an empty box, whose score is infinite, is never within a bound
_ULPS = 2.0**-49


EUCLIDEAN, SPHERE, MANHATTAN, CHEBYSHEV, MINKOWSKI = range(5)


class Scorer(Protocol):
    """The interface that the traversal requires of a metric."""

    @property
    def dims(self) -> int: ...

    def compute_scores(self, boxes: BoxView, probe: BoxView, kind: int) -> Float64x8:
        """Score eight points or boxes. `kind` is POINT, NEAR or FAR."""


def compute_axis_gap(
    periods: Float64Array, boxes: BoxView, probe: BoxView, axis: int, kind: int, is_mirrored: bool
) -> Float64x8:
    """Return the separation on `axis` from `probe`, or from its reflection in the origin."""
    low = load(boxes.values, boxes.low + axis * boxes.stride)
    probe_low = float(probe.values[(probe.high if is_mirrored else probe.low) + axis * probe.stride])
    probe_high = float(probe.values[(probe.low if is_mirrored else probe.high) + axis * probe.stride])
    before = low - splat(-probe_high if is_mirrored else probe_high)
    if kind == POINT:
        if len(periods) == 0:
            return before  # every metric drops the sign
        near = far = abs(before)
    else:
        high = load(boxes.values, boxes.high + axis * boxes.stride)
        if kind == NEAR and probe.low == probe.high and len(periods) == 0:  # a shortcut for point probes
            point = splat(-probe_low if is_mirrored else probe_low)
            return maximum(low, minimum(high, point)) - point
        after = splat(-probe_low if is_mirrored else probe_low) - high
        near = maximum(maximum(before, after), splat(0.0))
        far = splat(0.0) - minimum(before, after)
    if len(periods) == 0:
        return far if kind == FAR else near
    period = splat(periods[axis])
    return minimum(period - near, far) if kind == FAR else minimum(period - far, near)


def sum_squared_gaps(metric: Metric, boxes: BoxView, probe: BoxView, kind: int, is_mirrored: bool) -> Float64x8:
    scores = splat(-0.0)  # -0.0 is the additive identity, so the compiler drops the first addition
    for axis in range(metric.dims):
        gaps = compute_axis_gap(metric.periods, boxes, probe, axis, kind, is_mirrored)
        scores = scores + gaps * gaps
    return scores


def reduce_absolute_gaps(metric: Metric, boxes: BoxView, probe: BoxView, kind: int) -> Float64x8:
    """Return the sum of the absolute gaps for the Manhattan metric, and otherwise their maximum."""
    scores = splat(0.0)
    for axis in range(metric.dims):
        gaps = abs(compute_axis_gap(metric.periods, boxes, probe, axis, kind, False))
        scores = scores + gaps if metric.type_code == MANHATTAN else maximum(scores, gaps)
    return scores


@noinline
def compute_minkowski(metric: Metric, boxes: BoxView, probe: BoxView, kind: int) -> Float64x8:
    # Scaled by the max gap, no power can overflow, and those that underflow are negligible.
    unit = maximum(splat(5e-324), reduce_absolute_gaps(metric, boxes, probe, kind))
    powers = splat(0.0)
    for axis in range(metric.dims):
        powers = powers + power(abs(compute_axis_gap(metric.periods, boxes, probe, axis, kind, False)) / unit, metric.p)
    scores = unit * power(powers, 1 / metric.p)
    if kind == POINT:
        return scores
    # That scaling is not monotonic to the last bit, so a box gets a margin unless it is a single point.
    is_point = ALL_LANES
    for axis in range(metric.dims):
        near = compute_axis_gap(metric.periods, boxes, probe, axis, NEAR, False)
        is_point &= compare_eq(near, compute_axis_gap(metric.periods, boxes, probe, axis, FAR, False))
    margin = (metric.dims + 8) * _ULPS
    return blend(is_point, scores, scores * splat(1 + margin if kind == FAR else 1 - margin))


@noinline
def convert_score_to_arc(score: float, radius: float) -> float:
    half_arc = math.asin(math.sqrt(min(score, 3.0)) / 2)
    if score > 4:
        half_arc = max(half_arc, math.pi / 2 - math.asin(1 / math.sqrt(score)))
    return 2 * half_arc * radius


@noinline
def convert_arc_to_score(distance: float, radius: float) -> float:
    half_arc = distance / radius / 2
    if half_arc < math.pi / 3 * (1 - _ULPS):
        chord = 2 * math.sin(half_arc)
        return chord * chord
    cosine = math.sin(max(math.pi / 2 - half_arc - _ULPS, 1e-18))
    return 1 / (cosine * cosine)


class Metric(NamedTuple):
    """A Euclidean score is the squared distance; for other Minkowski metrics it is the distance itself.

    On a sphere, points are unit vectors. Up to 120 degrees the score is the squared chord, at most 3. Beyond
    that the chord is ill-conditioned, so the score is 4 over the squared chord to the antipode, at least 4,
    which keeps full precision.
    """

    type_code: int
    dims: int
    periods: Float64Array  # infinite for a non-periodic axis; empty if no axis is periodic
    p: float
    radius: float  # of a sphere: units of distance per radian

    def compute_scores(self, boxes: BoxView, probe: BoxView, kind: int) -> Float64x8:
        if self.type_code == MINKOWSKI:
            return compute_minkowski(self, boxes, probe, kind)
        if self.type_code > SPHERE:
            return reduce_absolute_gaps(self, boxes, probe, kind)
        scores = sum_squared_gaps(self, boxes, probe, kind, False)
        is_far = compare_lt(splat(3.0), scores) if self.type_code == SPHERE else 0
        if is_far:
            antipodal = sum_squared_gaps(self, boxes, probe, kind if kind == POINT else NEAR + FAR - kind, True)
            scores = blend(is_far, maximum(splat(4.0) / maximum(antipodal, splat(1e-34)), scores), scores)
        return scores

    def to_distance(self, score: float) -> float:
        if self.type_code == SPHERE:
            return convert_score_to_arc(score, self.radius)
        return math.sqrt(score) if self.type_code == EUCLIDEAN else score

    def convert_to_distances(self, scores: Float64Array, count: int) -> None:
        """Convert the first `count` scores in place."""
        if self.type_code == EUCLIDEAN:
            for index in range(0, count, LANES):
                store(scores, index, sqrt(load(scores, index)))
        elif self.type_code == SPHERE:
            for index in range(count):
                scores[index] = convert_score_to_arc(scores[index], self.radius)

    def estimate_score(self, distance: float) -> float:
        """Return the score of `distance`, accurate to a few ulps."""
        if self.type_code == SPHERE:
            return convert_arc_to_score(distance, self.radius)
        return distance * distance if self.type_code == EUCLIDEAN else distance

    def widen_score(self, score: float) -> float:
        """Return an upper bound on the scores that have the same distance as `score`."""
        if self.type_code == SPHERE:
            return (score if score < 2.9 else self.estimate_score(self.to_distance(score))) * (1 + 4 * _ULPS)
        return score * (1 + _ULPS) if self.type_code == EUCLIDEAN else score


class BoxMetric(NamedTuple):
    """A box search as a metric: the score is 0 inside and infinite outside.

    Only `probe.low` is used, as the offset of the box in `intervals`.
    """

    dims: int
    first_axis: int  # the first stored axis that holds input coordinates
    intervals: Float64Array  # (boxes, axes, interval_count, 2): a periodic axis needs several intervals
    interval_count: int

    def compute_scores(self, boxes: BoxView, probe: BoxView, kind: int) -> Float64x8:
        inside = ALL_LANES
        for axis in range(self.dims):
            offset = (self.first_axis + axis) * boxes.stride
            low, high = load(boxes.values, boxes.low + offset), load(boxes.values, boxes.high + offset)
            if kind != FAR:  # overlap is containment with the box's ends swapped
                low, high = high, low
            covered = 0
            for interval in range(axis * self.interval_count, (axis + 1) * self.interval_count):
                index = probe.low + 2 * interval
                start, end = splat(self.intervals[index]), splat(self.intervals[index + 1])
                covered |= compare_le(start, low) & compare_le(high, end)
            inside &= covered
        return blend(inside, splat(0.0), splat(INF))


@noinline
def compute_max_score(metric: Metric, distance: float) -> float:
    """Return the max score whose distance is at most `distance`, which makes limits exactly inclusive."""
    if not distance >= 0:
        return -1.0
    guess = min(metric.estimate_score(distance), MAX_SCORE)
    upper = min(guess * (1 + 8 * _ULPS) + 1e-322, MAX_SCORE)
    if metric.to_distance(upper) <= distance:
        return MAX_SCORE if metric.to_distance(MAX_SCORE) <= distance else upper
    lower = guess * (1 - 8 * _ULPS)
    if metric.to_distance(lower) > distance:
        lower = 0.0
    while True:
        middle = lower + (upper - lower) / 2
        if not lower < middle < upper:
            return lower
        if metric.to_distance(middle) <= distance:
            lower = middle
        else:
            upper = middle


def compute_max_scores(metric: Metric, distances: Float64Array, scores: Float64Array, start: int, stop: int) -> None:
    for index in range(start, stop):
        scores[index] = compute_max_score(metric, float(distances[index]))
