"""Splits one node: chooses the axis, selects the median, and partitions.

Points do not move within their block; only `order`, an array of their indices, is partitioned. Partitions are
stable, so ids ascend within every node.
"""

import math
from typing import NamedTuple

from ..array_types import FloatArray, UInt32Array
from ..select_sort import append_lanes, pad_with_nan, quickselect
from ..simd import (
    ALL_LANES,
    INF,
    LANES,
    Float64x8,
    blend,
    compare_eq,
    compare_le,
    compare_lt,
    extract_lane,
    find_lowest_bit,
    load,
    load_partial,
    load_raw,
    make_prefix_mask,
    maximum,
    popcount,
    reduce_max,
    splat,
    store,
    store_partial,
)
from .point_block import PointBlock, gather_axis

# From this node size, the median is bracketed by sample quantiles instead of the mean.
_MIN_SAMPLED_SIZE = 4096
_BRACKET_DEVIATIONS = 0.35  # either side of the mean: about a quarter of the points


class SplitScratch(NamedTuple):
    """One thread's scratch arrays, as long as the node being built."""

    axis_values: FloatArray  # coordinates on the split axis
    band: FloatArray
    order: UInt32Array  # may alias `band`


def sample_stratum(sample_index: int, step: int) -> int:
    """Return a pseudorandom index in stratum `sample_index` of length `step`."""
    return sample_index * step + ((sample_index * 40503 & 0xFFFF) * step >> 16)


def find_max_variance_axis(
    block: PointBlock, order: UInt32Array, count: int, first: int, end: int
) -> tuple[int, float, float]:
    """Return the axis of max variance from `first` to `end`, with its mean and standard deviation.

    A node of 64 points or more is sampled, with max(32, 2 * sqrt(count)) points.
    """
    step = max(1, min(count >> 5, int(math.sqrt(count)) >> 1))
    sample_size = count // step
    reciprocal = splat(1 / sample_size)
    best_axis, mean, max_variance = first, 0.0, -1.0
    for axis in range(first, end, LANES):
        values = block.values[axis:]
        origin = load_partial(values, int(order[0]) * block.width, end - axis)  # avoids cancellation
        sums = squares = splat(0.0)
        for sample_index in range(sample_size):
            offsets = (
                load_partial(values, int(order[sample_stratum(sample_index, step)]) * block.width, end - axis) - origin
            )
            sums, squares = sums + offsets, squares + offsets * offsets
        means = sums * reciprocal
        variances = blend(make_prefix_mask(end - axis), squares * reciprocal - means * means, splat(-1.0))
        variance = reduce_max(variances)
        if variance > max_variance:
            lane = find_lowest_bit(compare_eq(variances, splat(variance)))
            best_axis, mean, max_variance = axis + lane, extract_lane(origin + means, lane), variance
    return best_axis, mean, math.sqrt(max(max_variance, 0.0))


def filter_band(axis_values: FloatArray, count: int, low: float, high: float, band: FloatArray) -> tuple[int, int]:
    """Copy the NaN-padded values in [low, high] to `band`. Return the counts below and in that range."""
    below_count = band_count = 0
    for offset in range(0, count, LANES):
        vector = load(axis_values, offset)
        is_below = compare_lt(vector, splat(low))
        below_count += popcount(is_below)
        band_count = append_lanes(band, band_count, vector, compare_le(vector, splat(high)) ^ is_below)
    return below_count, band_count


def select_median(
    axis_values: FloatArray, count: int, rank: int, low: float, high: float, band: FloatArray
) -> tuple[float, int, int]:
    """Like `quickselect`, given `low` and `high` that probably bracket the result."""
    if count >= _MIN_SAMPLED_SIZE:
        side = int(math.sqrt(math.sqrt(count)) * 2.5)
        sample_size = side * side
        step = count // sample_size
        for sample_index in range(sample_size):
            band[sample_index] = axis_values[sample_stratum(sample_index, step)]
        scratch = band[sample_size + LANES :]
        low = quickselect(band, sample_size, sample_size // 2 - side * 5 // 4, scratch)[0]
        high = quickselect(band, sample_size, sample_size // 2 + side * 5 // 4, scratch)[0]
    below_count, band_count = filter_band(axis_values, count, low, high, band)
    if not below_count <= rank < below_count + band_count:
        low, high = (-INF, low) if rank < below_count else (high, INF)
        below_count, band_count = filter_band(axis_values, count, low, high, band)
    return quickselect(band, band_count, rank - below_count, band)


def store_bounded(order: UInt32Array, offset: int, points: Float64x8, capacity: int) -> None:
    """A full vector could overwrite the next node, but a masked store is slow on some processors."""
    if capacity >= LANES:
        store(order, offset, points)
    else:
        store_partial(order, offset, points, capacity)


def partition_order(order: UInt32Array, count: int, axis_values: FloatArray, cut: float, scratch: UInt32Array) -> None:
    """Stably move the points with values up to `cut` to the front of `order`."""
    left = right = 0
    for offset in range(0, count & -LANES, LANES):
        points, bits = load_raw(order, offset), compare_le(load(axis_values, offset), splat(cut))
        left = append_lanes(order, left, points, bits)
        right = append_lanes(scratch, right, points, bits ^ ALL_LANES)
    for offset in range(count & -LANES, count):
        order[left] = scratch[right] = order[offset]
        left, right = left + int(axis_values[offset] <= cut), right + int(axis_values[offset] > cut)
    for offset in range(0, right, LANES):
        store_bounded(order, left + offset, load_raw(scratch, offset), right - offset)


def move_last_ties_right(axis_values: FloatArray, count: int, value: float, move_count: int) -> None:
    """Set the last `move_count` NaN-padded values that equal `value` to INF, so that they go right."""
    offset = (count - 1) & -LANES
    while move_count:
        tied = compare_eq(load(axis_values, offset), splat(value))
        for _ in range(popcount(tied) - move_count):
            tied &= tied - 1
        store(axis_values, offset, blend(tied, splat(INF), load(axis_values, offset)))
        offset, move_count = offset - LANES, move_count - popcount(tied)


def is_ascending(axis_values: FloatArray, count: int) -> bool:
    """`axis_values` must be NaN-padded."""
    if (
        count < 2 * LANES
        or not axis_values[0] <= axis_values[count >> 2] <= axis_values[count >> 1] <= axis_values[count - 1]
    ):
        return False
    offset = 0
    while offset < count - 1 and not compare_lt(load(axis_values, offset + 1), load(axis_values, offset)):
        offset += LANES
    return offset >= count - 1


def select_in_sorted(axis_values: FloatArray, rank: int) -> tuple[float, int, int]:
    """Like `quickselect`, for sorted, NaN-padded values."""
    first = last = rank
    while first and axis_values[first - 1] == axis_values[rank]:
        first -= 1
    while axis_values[last + 1] == axis_values[rank]:
        last += 1
    return float(axis_values[rank]), rank - first, last - rank


def find_max_below(axis_values: FloatArray, count: int, value: float) -> float:
    maxima = splat(-INF)
    for offset in range(0, count, LANES):
        vector = load(axis_values, offset)
        maxima = blend(compare_lt(vector, splat(value)), maximum(vector, maxima), maxima)
    return reduce_max(maxima)


def split_node(
    block: PointBlock,
    order: UInt32Array,
    count: int,
    max_side_size: int,
    first_axis: int,
    end_axis: int,
    scratch: SplitScratch,
) -> tuple[int, float, int]:
    """Partition `order` at the median of the axis of max variance. Return (axis, left max, left size).

    A split within a run of equal values would put that value in both boxes, so it moves to the nearer end of
    the run that leaves 1 to `max_side_size` points on each side.
    """
    left, axis_values = count // 2, scratch.axis_values
    if left == 0:
        return first_axis, -INF, 0
    axis, mean, deviation = find_max_variance_axis(block, order, count, first_axis, end_axis)
    gather_axis(block, order, count, axis, axis_values)
    pad_with_nan(axis_values, count)
    is_sorted = is_ascending(axis_values, count)  # as on the slowest axis of a grid
    margin = _BRACKET_DEVIATIONS * deviation
    if is_sorted:
        cut, ties_before, ties_after = select_in_sorted(axis_values, left - 1)
    else:
        cut, ties_before, ties_after = select_median(
            axis_values, count, left - 1, mean - margin, mean + margin, scratch.band
        )
    ties, max_side_size = ties_before + 1, min(max_side_size, count - 1)
    if ties_after:
        can_move_up = left + ties_after <= max_side_size
        can_move_down = count - (left - ties) <= max_side_size
        if can_move_up and (ties_after <= ties or not can_move_down):
            left += ties_after
        elif can_move_down:
            left -= ties
            cut = float(axis_values[left - 1]) if is_sorted else find_max_below(axis_values, count, cut)
        else:
            move_last_ties_right(axis_values, count, cut, ties_after)
    if not is_sorted:
        partition_order(order, count, axis_values, cut, scratch.order)
    return axis, cut + 0.0, left  # never -0.0, for any lane order


def has_many_duplicates(block: PointBlock) -> bool:
    """Whether at least 1 in 32 sampled pairs of points are equal on some non-constant axis."""
    pairs = min(block.point_count >> 1, 256)
    step = block.point_count // max(2 * pairs, 1)
    for axis in range(0, block.dims if pairs >= 64 else 0, LANES):
        values, equal_counts = block.values[axis:], splat(0.0)
        for pair in range(pairs):
            first_values = load_partial(values, sample_stratum(pair, step) * block.width, block.dims - axis)
            second_values = load_partial(
                values, sample_stratum(pairs + pair * 37 % pairs, step) * block.width, block.dims - axis
            )
            equal_counts = blend(compare_eq(first_values, second_values), equal_counts + splat(1.0), equal_counts)
        if compare_le(splat(max(pairs / 32, 4.0)), equal_counts) & compare_lt(equal_counts, splat(pairs)):
            return True
    return False
