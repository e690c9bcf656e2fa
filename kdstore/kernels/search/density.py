"""The collector for kernel density. It calls no math library, so results are identical on every machine."""

import math
from typing import NamedTuple

from ..array_types import ByteArray, Float64Array, noinline
from ..byte_access import read_integer, view_floats
from ..columns import FLOAT, UNSIGNED, Column
from ..id_mapping import IdRuns, find_position
from ..simd import (
    ALL_LANES,
    LANES,
    Float64x8,
    blend,
    compare_le,
    compare_lt,
    exp2,
    extract_lane,
    find_lowest_bit,
    floor_log2,
    load,
    maximum,
    minimum,
    reduce_sum,
    splat,
    sqrt,
)
from ..tree_layout import MAX_SLOTS, BoxView, Leaf, get_node_boxes, view_points
from .filtering import count_selected_rows
from .metrics import FAR, MAX_SCORE, POINT, SPHERE, Metric
from .traversal import Collector, SearchContext, SearchState

GAUSSIAN, EXPONENTIAL, TOPHAT, EPANECHNIKOV, LINEAR, COSINE = range(6)
SCRATCH_SIZE = MAX_SLOTS + 1  # for one leaf's weights
MAX_EXPONENT = 1023.0  # a kernel value below 2**-MAX_EXPONENT is zero
APPROXIMATION_ERROR = 2e-7  # of `compute_negative_exp2` with `is_approximate`
_LN2 = math.log(2)
_ROUNDING_BIAS = 1.5 * 2.0**52  # adding it rounds to an integer
# Taylor series, each with enough terms for float64 over its argument range.
_EXP2_SERIES = tuple((-_LN2) ** n / math.factorial(n) for n in range(14))
_SINE_SERIES = tuple((-1) ** n * (math.pi / 2) ** (2 * n + 1) / math.factorial(2 * n + 1) for n in range(11))
_ARC_SERIES = tuple(2 / (n * n * math.comb(2 * n, n)) for n in range(1, 10))
_MAX_SERIES_CHORD = 1 / 16  # the max squared chord for _ARC_SERIES


class DensityKernel(NamedTuple):
    function_code: int
    scale: float  # 1 / bandwidth**2
    support: float  # the max score with a nonzero value
    is_approximate: bool


class PointWeights(NamedTuple):
    column: Column  # `byte_size` is 0 for unit weights
    id_runs: IdRuns  # empty unless the column is in id order


def compute_negative_exp2(exponents: Float64x8, is_approximate: bool) -> Float64x8:
    """Return 2**-exponents. Terms are summed in pairs, which shortens the dependency chain."""
    exponents = minimum(exponents, splat(MAX_EXPONENT))
    negated_integers = splat(_ROUNDING_BIAS) - (exponents + splat(_ROUNDING_BIAS))
    fractions = exponents + negated_integers
    square, series = fractions * fractions, splat(_EXP2_SERIES[6])
    if not is_approximate:
        series = splat(_EXP2_SERIES[12]) + splat(_EXP2_SERIES[13]) * fractions
        for pair in range(3):
            series = series * square + (
                splat(_EXP2_SERIES[10 - 2 * pair]) + splat(_EXP2_SERIES[11 - 2 * pair]) * fractions
            )
    for pair in range(3):
        series = series * square + (splat(_EXP2_SERIES[4 - 2 * pair]) + splat(_EXP2_SERIES[5 - 2 * pair]) * fractions)
    return series * exp2(negated_integers)


def compute_quarter_sine(fraction: Float64x8) -> Float64x8:
    """Return sin(fraction * pi / 2)."""
    series = splat(_SINE_SERIES[10])
    for term in range(10):
        series = series * (fraction * fraction) + splat(_SINE_SERIES[9 - term])
    return series * fraction


def compute_squared_angles(scores: Float64x8, bits: int) -> Float64x8:
    """Convert the spherical scores in `bits`. Long arcs are halved four times to fit the series."""
    is_long, chords = bits & compare_lt(splat(_MAX_SERIES_CHORD), scores), scores
    factor = splat(1.0)
    if is_long:
        is_far = compare_lt(splat(3.5), scores)
        antipodal = blend(is_far, splat(4.0) / scores, splat(4.0) - scores)
        chords = blend(is_far, splat(4.0) - antipodal, scores)
        for _ in range(4):
            chords = chords / (splat(2.0) + sqrt(antipodal))
            antipodal = splat(4.0) - chords
        chords, factor = blend(is_long, chords, scores), blend(is_long, splat(256.0), factor)
    series = splat(_ARC_SERIES[8])
    for term in range(8):
        series = series * chords + splat(_ARC_SERIES[7 - term])
    return series * chords * factor


def evaluate_kernel(kernel: DensityKernel, metric: Metric, scores: Float64x8, bits: int) -> Float64x8:
    """Evaluate the kernel, 1 at distance 0, for the scores in `bits`, which must be within its support."""
    if kernel.function_code == TOPHAT:
        return blend(bits, splat(1.0), splat(0.0))
    if metric.type_code == SPHERE:
        scores = compute_squared_angles(scores, bits) * splat(metric.radius * metric.radius)
    squares = blend(bits, scores, splat(0.0)) * splat(kernel.scale)
    if kernel.function_code == GAUSSIAN:
        values = compute_negative_exp2(squares * splat(0.5 / _LN2), kernel.is_approximate)
    elif kernel.function_code == EXPONENTIAL:
        values = compute_negative_exp2(sqrt(squares) * splat(1 / _LN2), kernel.is_approximate)
    else:
        values = maximum(splat(1.0) - (squares if kernel.function_code == EPANECHNIKOV else sqrt(squares)), splat(0.0))
        values = compute_quarter_sine(values) if kernel.function_code == COSINE else values
    return blend(bits, values, splat(0.0))


@noinline
def evaluate_kernel_on_boxes(kernel: DensityKernel, metric: Metric, scores: Float64x8, bits: int) -> Float64x8:
    return evaluate_kernel(kernel, metric, scores, bits & compare_le(scores, splat(kernel.support)))


def compute_cutoff_score(kernel: DensityKernel, metric: Metric, value: float) -> float:
    """Return a score beyond which a Gaussian or exponential kernel is below `value`."""
    log_decay = max(-extract_lane(floor_log2(splat(value)), 0), 0.0) * _LN2
    distance = (math.sqrt(2 * log_decay) if kernel.function_code == GAUSSIAN else log_decay) / math.sqrt(kernel.scale)
    return min(metric.estimate_score(distance), MAX_SCORE)


@noinline
def read_weights(contents: ByteArray, weights: PointWeights, leaf: Leaf, values: Float64Array) -> None:
    """A null weight is read as 0 or NaN."""
    type_code, size, start, _, validity_start = weights.column
    for slot in range(leaf.point_count):
        entry = (
            max(find_position(weights.id_runs, int(leaf.ids[slot])), 0)
            if weights.id_runs.id_count
            else leaf.first_row + slot
        )
        if type_code == FLOAT:
            value = float(view_floats(contents, start, size)[entry])
        else:
            value = float(read_integer(contents, start + entry * size, size))
            value += 2.0**64 if type_code == UNSIGNED and value < 0 and size == 8 else 0.0
            value += float(1 << (8 * size)) if type_code == UNSIGNED and value < 0 else 0.0
        values[slot] = value if validity_start == 0 or contents[validity_start + entry] else 0.0


class _DensityFields(NamedTuple):
    kernel: DensityKernel
    weights: PointWeights
    tail_tolerance: float  # points are skipped where the kernel is below this fraction of the running sum
    subtree_tolerance: float  # a subtree is approximated if the kernel varies by at most this fraction in it
    initial_sums: Float64Array  # each query's sum over earlier segments
    sums: Float64Array  # NaN where a weight is negative


def update_sum(collector: _DensityFields, state: SearchState, metric: Metric, total: float) -> SearchState:
    """`tie_score` holds the running sum, and `tie_id` the sum at which to tighten the bound next."""
    bound, next_cutoff = state.bound, state.tie_id
    if total > next_cutoff and collector.kernel.function_code <= EXPONENTIAL:
        bound = min(bound, compute_cutoff_score(collector.kernel, metric, total * collector.tail_tolerance))
        next_cutoff = 2 * total
    return SearchState(state.query, 0, bound, bound, total, next_cutoff)


class DensityCollector(_DensityFields, Collector):
    """A sum depends on the order of its terms, so every search must start at the root."""

    def begin_query(self, query: int) -> SearchState:
        return SearchState(query, 0, self.kernel.support, self.kernel.support, float(self.initial_sums[query]), 0.0)

    def is_nearest_first(self) -> bool:
        return self.kernel.function_code <= EXPONENTIAL

    def enter_node(
        self,
        state: SearchState,
        context: SearchContext,
        probe: BoxView,
        node: int,
        height: int,
        scores: Float64x8,
        bits: int,
    ) -> tuple[SearchState, int]:
        tree, metric, (mask, predicates) = context
        total, approximated = state.tie_score, 0
        bits &= compare_le(scores, splat(state.bound))
        if bits and self.subtree_tolerance >= 0 and len(predicates.words) == 0:
            far = metric.compute_scores(get_node_boxes(tree, height, node), probe, FAR)
            min_values = evaluate_kernel_on_boxes(self.kernel, metric, far, bits)
            max_values = evaluate_kernel_on_boxes(self.kernel, metric, scores, bits)
            remaining = approximated = bits & compare_le(
                max_values - min_values, min_values * splat(self.subtree_tolerance)
            )
            while remaining:
                count = count_selected_rows(tree, mask, height - 1, node * LANES + find_lowest_bit(remaining))
                total += count * extract_lane(min_values + max_values, find_lowest_bit(remaining)) / 2
                remaining &= remaining - 1
        return update_sum(self, state, metric, total), bits ^ approximated

    def collect_leaf(
        self, state: SearchState, context: SearchContext, probe: BoxView, leaf: Leaf, slots: int, scratch: Float64Array
    ) -> SearchState:
        column, sums, negative = self.weights.column, splat(0.0), 0
        is_direct = column.type_code == FLOAT and self.weights.id_runs.id_count == 0
        if column.byte_size and not is_direct:
            read_weights(context.tree.contents, self.weights, leaf, scratch)
        for slot in range(0, leaf.point_count, LANES):
            scores = context.metric.compute_scores(view_points(leaf, slot), probe, POINT)
            bits = compare_le(scores, splat(state.bound)) & slots >> slot & ALL_LANES
            if bits:
                terms = evaluate_kernel(self.kernel, context.metric, scores, bits)
                if column.byte_size:
                    if is_direct:
                        weights = load(
                            view_floats(context.tree.contents, column.values_start, column.byte_size),
                            leaf.first_row + slot,
                        )
                    else:
                        weights = load(scratch, slot)
                    negative |= bits & compare_lt(weights, splat(0.0))
                    terms = terms * blend(bits & compare_lt(splat(0.0), weights), weights, splat(0.0))
                sums = sums + terms
        return update_sum(self, state, context.metric, math.nan if negative else state.tie_score + reduce_sum(sums))

    def finish_query(self, state: SearchState, metric: Metric, scratch: Float64Array) -> None:
        self.sums[state.query] = state.tie_score
