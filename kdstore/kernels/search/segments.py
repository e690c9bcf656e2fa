"""For an index with several segments: finds the next segment for a query, and merges the results."""

from typing import NamedTuple

from ..array_types import Float64Array, Int64Array
from ..id_mapping import MISSING
from ..simd import (
    ALL_LANES,
    INF,
    LANES,
    blend,
    compare_eq,
    compare_le,
    compare_lt,
    find_lowest_bit,
    make_prefix_mask,
    reduce_min,
    splat,
)
from ..tree_layout import BoxView
from .metrics import NEAR, Metric, Scorer

_MARGIN = 1 + 2.0**-45  # exceeds the error of `estimate_score`


class SegmentBvh(NamedTuple):
    """An 8-ary bounding volume hierarchy over the segments' boxes, stored from the bottom up."""

    records: Float64Array  # (records, 2, width, 8)
    level_starts: Int64Array  # the first record of each height
    width: int
    segment_count: int


class SegmentCursors(NamedTuple):
    """Per query point or box, a cursor over the segments in order of (score, segment index)."""

    coordinates: Float64Array
    stride: int  # between queries
    high_offset: int  # from the low corner to the high corner; 0 for points
    limits: Float64Array
    last_scores: Float64Array  # of the segment that each query visited last
    last_segments: Int64Array


class NeighborArrays(NamedTuple):
    """One run per query, sorted by (distance, id)."""

    distances: Float64Array
    ids: Int64Array


def find_next_segment(
    bvh: SegmentBvh, metric: Scorer, probe: BoxView, limit: float, last_score: float, last: int
) -> tuple[float, int]:
    """Return the min (score, segment) after (`last_score`, `last`) within `limit`, or the segment -1."""
    best, best_segment = limit, -1
    node, height, visited = 0, len(bvh.level_starts) - 1, 0  # `visited` is a stack of masks, a byte each
    while height < len(bvh.level_starts):
        offset = (int(bvh.level_starts[height]) + node) * 2 * bvh.width * LANES
        scores = metric.compute_scores(BoxView(bvh.records, offset, offset + bvh.width * LANES, LANES), probe, NEAR)
        bits = make_prefix_mask(((bvh.segment_count - 1) >> (3 * height)) + 1 - node * LANES)
        bits &= compare_le(scores, splat(best)) & ~visited & ALL_LANES
        if height == 0:
            later = ~make_prefix_mask(max(last + 1 - node * LANES, 0))
            bits &= compare_lt(splat(last_score), scores) | (compare_eq(splat(last_score), scores) & later)
        min_score = reduce_min(blend(bits, scores, splat(INF)))
        lane = find_lowest_bit(bits & compare_eq(scores, splat(min_score))) if bits else 0
        if bits and height:
            node, height, visited = node * LANES + lane, height - 1, (visited | 1 << lane) << 8
            continue
        if bits and (best_segment < 0 or min_score < best or node * LANES + lane < best_segment):
            best, best_segment = min_score, node * LANES + lane
        node, height, visited = node >> 3, height + 1, visited >> 8
    return best, best_segment


def advance_cursors(
    bvh: SegmentBvh,
    metric: Scorer,
    cursors: SegmentCursors,
    active: Int64Array,
    next_segments: Int64Array,
    start: int,
    stop: int,
) -> None:
    """For each `active` query, fill a row of `next_segments` with segment indices, padded with -1."""
    coordinates, stride, high_offset, limits, last_scores, last_segments = cursors
    step_count = len(next_segments) // len(active)
    for index in range(start, stop):
        query, segment = int(active[index]), 0
        probe = BoxView(coordinates, query * stride, query * stride + high_offset, 1)
        for step_index in range(step_count):
            if segment >= 0:
                score, segment = find_next_segment(
                    bvh, metric, probe, float(limits[query]), float(last_scores[query]), int(last_segments[query])
                )
                last_scores[query], last_segments[query] = score, segment
            next_segments[index * step_count + step_index] = segment


def merge_run(
    results: NeighborArrays, start: int, length: int, capacity: int, added: NeighborArrays, added_start: int, count: int
) -> None:
    """Merge a run of `added` into the run at `start`, back to front, keeping the nearest `capacity`."""
    while count:
        target, left, right = length + count - 1, start + length - 1, added_start + count - 1
        distance, id = float(added.distances[right]), int(added.ids[right])
        if length and (
            results.distances[left] > distance or (results.distances[left] == distance and results.ids[left] > id)
        ):
            distance, id, length = float(results.distances[left]), int(results.ids[left]), length - 1
        else:
            count -= 1
        if target < capacity:
            results.distances[start + target], results.ids[start + target] = distance, id


def compute_score_limit(metric: Metric, distance: float) -> float:
    """Return a limit just above every score of `distance`, since a tied point may have a lower id."""
    return metric.estimate_score(distance) * _MARGIN + 1e-320


def merge_nearest(
    metric: Metric,
    results: NeighborArrays,
    k: int,
    limits: Float64Array,
    queries: Int64Array,
    added: NeighborArrays,
    start: int,
    stop: int,
) -> None:
    """Merge up to k neighbors into the results of `queries` (all, if empty), and lower their `limits`."""
    for index in range(start, stop):
        query, count = int(queries[index]) if len(queries) else index, 0
        while count < min(k, len(added.ids)) and added.ids[index * k + count] != MISSING:
            count += 1
        if count or len(added.ids) == 0:
            merge_run(results, query * k, k, k, added, index * k, count)
            limits[query] = min(
                float(limits[query]), compute_score_limit(metric, float(results.distances[query * k + k - 1]))
            )


def merge_radius_results(
    results: NeighborArrays,
    offsets: Int64Array,
    lengths: Int64Array,
    queries: Int64Array,
    added: NeighborArrays,
    edges: Int64Array,
) -> None:
    """Merge the runs between `edges` into the results of `queries` (all, if empty), within `offsets`."""
    for index in range(len(edges) - 1):
        query, count = int(queries[index]) if len(queries) else index, int(edges[index + 1] - edges[index])
        old_length = int(lengths[query])
        merge_run(results, int(offsets[query]), old_length, old_length + count, added, int(edges[index]), count)
        lengths[query] = old_length + count
