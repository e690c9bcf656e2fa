"""Selection and sorting with few branches: partition by SIMD compress, then rank small ranges by counting."""

import math
from typing import NamedTuple

from .array_types import Array, Float64Array, noinline
from .simd import (
    INF,
    LANES,
    Float64x8,
    blend,
    compare_eq,
    compare_le,
    compare_lt,
    compress,
    load,
    make_prefix_mask,
    maximum,
    popcount,
    reduce_max,
    reduce_sum,
    splat,
    store,
)

MAX_RANK_SORT_SIZE = 32  # up to this size, comparing all pairs is faster than partitioning


class Candidates(NamedTuple):
    """One thread's candidate buffer. Ids are stored as float64, which is exact below 2**53."""

    scores: Float64Array
    ids: Float64Array
    scratch: Float64Array  # three times as long as `scores`


def view_candidates(scratch: Float64Array) -> Candidates:
    capacity = len(scratch) // 5
    return Candidates(scratch[:capacity], scratch[capacity : 2 * capacity], scratch[2 * capacity :])


def append_lanes(values: Array, count: int, vector: Float64x8, bits: int) -> int:
    store(values, count, compress(vector, bits))
    return count + popcount(bits)


def pad_with_nan(values: Array, count: int) -> None:
    """NaN fails every comparison, so the last vector needs no mask."""
    store(values, count, splat(math.nan))


def filter_by_score(scores: Float64Array, payloads: Array, count: int, bound: float) -> int:
    """Remove the entries whose score exceeds `bound`, and return the new count."""
    new_count = 0
    for offset in range(0, count, LANES):
        vector = load(scores, offset)
        bits = compare_le(vector, splat(bound)) & make_prefix_mask(count - offset)
        store(payloads, new_count, compress(load(payloads, offset), bits))
        new_count = append_lanes(scores, new_count, vector, bits)
    return new_count


def compute_ranks(
    values: Array, start: int, end: int, first: Float64x8, second: Float64x8
) -> tuple[Float64x8, Float64x8]:
    """For each lane of two vectors, count the smaller elements in `values[start:end]`."""
    first_ranks = second_ranks = splat(0.0)
    for offset in range(start, end):
        value = splat(values[offset])
        first_ranks = blend(compare_lt(value, first), first_ranks + splat(1.0), first_ranks)
        second_ranks = blend(compare_lt(value, second), second_ranks + splat(1.0), second_ranks)
    return first_ranks, second_ranks


def select_by_ranking(values: Array, count: int, rank: int) -> tuple[float, int]:
    """The value at `rank` in sorted order is the maximum of those with at most `rank` smaller values."""
    best, best_rank, limit = splat(-INF), splat(0.0), splat(rank)
    for offset in range(0, count, 2 * LANES):
        first, second = load(values, offset), load(values, min(offset + LANES, count))
        first_ranks, second_ranks = compute_ranks(values, 0, count, first, second)
        lane_mask = (1 << (count - offset)) - 1
        bits = compare_le(blend(lane_mask, first_ranks, splat(INF)), limit)
        best = blend(bits, maximum(first, best), best)
        best_rank = blend(bits, maximum(first_ranks, best_rank), best_rank)
        bits = compare_le(blend(lane_mask >> LANES, second_ranks, splat(INF)), limit)
        best = blend(bits, maximum(second, best), best)
        best_rank = blend(bits, maximum(second_ranks, best_rank), best_rank)
    return reduce_max(best), rank - int(reduce_max(best_rank))


def sample_position(count: int, sample_index: int) -> int:
    """Return a pseudorandom position below `count`, so that periodic data does not bias the sample."""
    return (((count + sample_index * 7919) * 40503 & 0xFFFF) * count) >> 16


@noinline
def quickselect(values: Array, count: int, rank: int, scratch: Array) -> tuple[float, int, int]:
    """Return the value at `rank` in sorted order, and the counts of equal values before and after it.

    `scratch` is overwritten, and may be `values` itself.
    """
    while count > MAX_RANK_SORT_SIZE:
        pad_with_nan(values, count)
        a = values[sample_position(count, 0)]
        b = values[sample_position(count, 1)]
        c = values[sample_position(count, 2)]
        middle = max(min(a, b), min(max(a, b), c))
        pivot = splat(middle)
        smaller = larger = 0
        for offset in range(0, count, LANES):
            vector = load(values, offset)
            smaller += popcount(compare_lt(vector, pivot))
            larger += popcount(compare_lt(pivot, vector))
        if smaller <= rank < count - larger:
            return float(middle), rank - smaller, count - larger - rank - 1
        side = splat(1.0 if rank < smaller else -1.0)
        rank -= 0 if rank < smaller else count - larger
        new_count = 0
        for offset in range(0, count, LANES):
            vector = load(values, offset)
            new_count = append_lanes(scratch, new_count, vector, compare_lt(vector * side, pivot * side))
        values, count = scratch, new_count
    value, ties_before = select_by_ranking(values, count, rank)
    tie_count = 0
    for offset in range(0, count, LANES):
        tie_count += popcount(compare_eq(load(values, offset), splat(value)) & make_prefix_mask(count - offset))
    return value, ties_before, tie_count - ties_before - 1


def partition_candidates(candidates: Candidates, start: int, end: int) -> int:
    """Partition the last range of `candidates` around a pivot, by (score, id). Return the boundary."""
    scores, ids, scratch = candidates
    a = start + sample_position(end - start, 0)
    b = start + sample_position(end - start, 1)
    c = start + sample_position(end - start, 2)
    if (scores[a] < scores[b]) == (scores[b] < scores[c]):
        a = b
    elif (scores[a] < scores[c]) == (scores[c] < scores[b]):
        a = c
    pivot_score, pivot_id = splat(scores[a]), splat(ids[a])
    middle, right_count, capacity = start, 0, len(scores)
    for offset in range(start, end, LANES):
        score, id = load(scores, offset), load(ids, offset)
        lane_mask = make_prefix_mask(end - offset)
        before = (
            compare_lt(score, pivot_score) | (compare_eq(score, pivot_score) & compare_lt(id, pivot_id))
        ) & lane_mask
        store(ids, middle, compress(id, before))
        middle = append_lanes(scores, middle, score, before)
        store(scratch, capacity + right_count, compress(id, lane_mask ^ before))
        right_count = append_lanes(scratch, right_count, score, lane_mask ^ before)
    for offset in range(0, right_count, LANES):
        store(scores, middle + offset, load(scratch, offset))
        store(ids, middle + offset, load(scratch, capacity + offset))
    return middle


def argsort_by_ranking(candidates: Candidates, start: int, end: int) -> None:
    """Write the indices `start` to `end`, sorted by (score, id), to `scratch[MAX_RANK_SORT_SIZE:]`."""
    scores, ids, scratch = candidates
    count, ranks, order = end - start, scratch, scratch[MAX_RANK_SORT_SIZE:]
    sums = splat(0.0)
    for offset in range(0, count, 2 * LANES):
        first, second = load(scores, start + offset), load(scores, start + min(offset + LANES, count))
        first, second = compute_ranks(scores, start, end, first, second)
        store(ranks, offset, first)
        store(ranks, offset + LANES, second)
        lane_mask = (1 << (count - offset)) - 1
        sums = blend(lane_mask, sums + first, sums)
        sums = blend(lane_mask >> LANES, sums + second, sums)
    if 2 * reduce_sum(sums) != count * (count - 1):  # some scores are equal
        for offset in range(start, end, LANES):
            score, id, rank = load(scores, offset), load(ids, offset), load(ranks, offset - start)
            for other in range(start, end):
                before = compare_eq(splat(scores[other]), score) & compare_lt(splat(ids[other]), id)
                rank = blend(before, rank + splat(1.0), rank)
            store(ranks, offset - start, rank)
    for offset in range(0, MAX_RANK_SORT_SIZE, LANES):
        store(order, offset, splat(start))  # ranks repeat if the file is corrupt
    for offset in range(count):
        order[int(ranks[offset])] = start + offset


@noinline
def sort_candidates(candidates: Candidates, count: int, scores: Float64Array, ids: Array) -> None:
    """Fill `scores` and `ids` with the first candidates by (score, id). Overwrites `candidates`."""
    # The current range is always the last unsorted one, so a vector store past its end is harmless.
    stack = 2 * len(candidates.scores)
    top, start, end = stack, 0, count
    while end > 0:
        if end - start > MAX_RANK_SORT_SIZE and start < len(scores):
            middle = partition_candidates(candidates, start, end)
            if middle == start:  # the pivot was the minimum, or a corrupt file has duplicate entries
                middle = move_min_to_front(candidates, start, end)
            candidates.scratch[top] = start
            top, start = top + 1, middle
            continue
        if start < len(scores):
            argsort_by_ranking(candidates, start, end)
            for index in range(start, min(end, len(scores))):
                source = int(candidates.scratch[MAX_RANK_SORT_SIZE + index - start])
                scores[index], ids[index] = candidates.scores[source], candidates.ids[source]
        top, end = top - 1, start
        start = int(candidates.scratch[top]) if top >= stack else 0


def move_min_to_front(candidates: Candidates, start: int, end: int) -> int:
    scores, ids, _ = candidates
    min_index = start
    for index in range(start, end):
        if scores[index] < scores[min_index] or (scores[index] == scores[min_index] and ids[index] < ids[min_index]):
            min_index = index
    scores[start], scores[min_index] = scores[min_index], scores[start]
    ids[start], ids[min_index] = ids[min_index], ids[start]
    return start + 1
