"""Collectors for the nearest neighbor and the k nearest neighbors."""

import math
from typing import NamedTuple

from ..array_types import Float64Array, Int64Array, noinline
from ..id_mapping import MISSING
from ..select_sort import (
    MAX_RANK_SORT_SIZE,
    Candidates,
    append_lanes,
    filter_by_score,
    quickselect,
    select_by_ranking,
    sort_candidates,
    view_candidates,
)
from ..simd import (
    ALL_LANES,
    INF,
    LANES,
    Float64x8,
    blend,
    compare_eq,
    compare_le,
    compare_lt,
    compress,
    find_lowest_bit,
    load,
    make_prefix_mask,
    maximum,
    minimum,
    popcount,
    prefetch,
    reduce_max,
    reduce_min,
    splat,
    store,
)
from ..tree_layout import MAX_SLOTS, BoxView, Leaf, Tree, get_min_ids, get_record_index, view_points
from .metrics import POINT, Metric, compute_max_score
from .prefilter import find_near_slots, should_prefilter
from .traversal import Collector, ScoreLimits, SearchContext, SearchState, make_state, replace_count

_MAX_TIES = 24  # at this many candidates tied at rank k, ties are resolved by id immediately


class _KnnFields(NamedTuple):
    distances: Float64Array  # (queries, k)
    ids: Int64Array
    k: int
    limits: ScoreLimits
    eps: float
    excluded_ids: Int64Array  # one id per query, or empty


def get_scratch_size(k: int) -> int:
    """Return the scratch length for k neighbors; `KnnCollector.collect_leaf` bounds the candidate count."""
    return 5 * ((2 * k + _MAX_TIES + MAX_SLOTS + 3 * LANES) // LANES * LANES)


class _KnnBase(_KnnFields, Collector):
    def is_nearest_first(self) -> bool:
        return True

    def begin_query(self, query: int) -> SearchState:
        return make_state(query, self.limits.get_limit(query))

    def prefetch_output(self, query: int) -> None:
        for rank in range(0, min(self.k + LANES - 1, 128), LANES):  # each cache line of the results
            prefetch(self.distances, query * self.k + min(rank, self.k - 1))
            prefetch(self.ids, query * self.k + min(rank, self.k - 1))

    def prune_children(
        self, state: SearchState, tree: Tree, node: int, height: int, scores: Float64x8, bits: int
    ) -> int:
        bits &= compare_le(scores, splat(state.box_bound))
        tied = bits & compare_le(splat(state.tie_score), scores)
        if tied:
            min_ids = load(get_min_ids(tree, get_record_index(tree, height, node)), 0)
            bits ^= tied & compare_lt(splat(state.tie_id), min_ids)
        return bits

    def select_candidates(self, state: SearchState, metric: Metric, probe: BoxView, leaf: Leaf, slots: int) -> int:
        """Return the subset of `slots` that this query may return."""
        if should_prefilter(metric, state.bound, slots):
            slots &= find_near_slots(leaf, probe, metric.dims, state.bound)
        if len(self.excluded_ids) and slots:
            for slot in range(0, leaf.point_count, LANES):
                ids = load(leaf.ids, slot)
                slots ^= (compare_eq(ids, splat(self.excluded_ids[state.query])) & (slots >> slot)) << slot
        return slots

    def compute_box_bound(self, metric: Metric, bound: float) -> float:
        if self.eps == 0:
            return bound
        return min(bound, metric.widen_score(metric.estimate_score(metric.to_distance(bound) / (1 + self.eps))))


class NearestCollector(_KnnBase):
    """For k = 1. The best point so far is in `state.tie_score` and `state.tie_id`."""

    def collect_leaf(
        self, state: SearchState, context: SearchContext, probe: BoxView, leaf: Leaf, slots: int, scratch: Float64Array
    ) -> SearchState:
        metric, slots = context.metric, self.select_candidates(state, context.metric, probe, leaf, slots)
        if metric.dims > 4 and slots == 0:
            return state
        prefetch(leaf.ids, leaf.point_count // 2)
        min_scores = splat(INF)
        for slot in range(0, leaf.point_count, LANES):
            scores = splat(INF)
            if metric.dims <= 3 or slots >> slot & ALL_LANES:
                scores = blend(slots >> slot, metric.compute_scores(view_points(leaf, slot), probe, POINT), scores)
            store(scratch, slot, scores)
            min_scores = minimum(scores, min_scores)
        if not compare_le(min_scores, splat(state.bound)):
            return state

        min_score = reduce_min(min_scores)
        bound = min(metric.widen_score(min_score), state.bound)
        best_score, best_id = (state.tie_score, state.tie_id) if state.tie_score <= bound else (INF, INF)
        slots = equal_slots = 0
        for slot in range(0, leaf.point_count, LANES):
            slots |= compare_le(load(scratch, slot), splat(bound)) << slot
            equal_slots |= compare_eq(load(scratch, slot), splat(min_score)) << slot
        # Ids ascend within a leaf, so the first of equal scores wins.
        slots ^= equal_slots & (equal_slots - 1)
        while slots:  # almost always one iteration
            slot = find_lowest_bit(slots)
            slots &= slots - 1
            score, id = float(scratch[slot]), float(leaf.ids[slot])
            if best_score < INF and (
                score == best_score or metric.to_distance(score) == metric.to_distance(best_score)
            ):
                best_score, best_id = min(score, best_score), min(id, best_id)
            elif score < best_score:
                best_score, best_id = score, id
        return SearchState(state.query, 1, bound, self.compute_box_bound(metric, bound), best_score, best_id)

    def finish_query(self, state: SearchState, metric: Metric, scratch: Float64Array) -> None:
        self.distances[state.query] = metric.to_distance(state.tie_score) if state.found_count else INF
        self.ids[state.query] = int(state.tie_id) if state.found_count else MISSING


class KnnCollector(_KnnBase):
    """For any k. Candidates accumulate unsorted, and the k-th score periodically becomes the bound."""

    def collect_leaf(
        self, state: SearchState, context: SearchContext, probe: BoxView, leaf: Leaf, slots: int, scratch: Float64Array
    ) -> SearchState:
        candidates = view_candidates(scratch)
        metric, slots = context.metric, self.select_candidates(state, context.metric, probe, leaf, slots)
        if metric.dims > 4 and slots == 0:
            return state
        count = append_candidates(candidates, state, metric, probe, leaf, slots)
        # The first bound is computed immediately; later ones only when they would drop many candidates. In
        # high dimensions, or with predicates, a leaf costs more than a selection.
        slack = 4 if metric.dims <= 4 and len(context.filter.predicates.words) == 0 else 0
        threshold = max(self.k + self.k // 2, min(2 * self.k + 4, 24)) if slack else self.k + 1 + self.k // 8
        if count == state.found_count or count < (
            self.k if state.bound == self.limits.get_limit(state.query) else threshold
        ):
            return replace_count(state, count)

        if count <= MAX_RANK_SORT_SIZE:
            kth = select_by_ranking(candidates.scores, count, self.k - 1)[0]
        else:
            kth = quickselect(candidates.scores, count, self.k - 1, candidates.scratch)[0]
        bound = min(metric.widen_score(kth), state.bound)
        count = filter_by_score(candidates.scores, candidates.ids, count, bound)
        tie_score, tie_id = state.tie_score, state.tie_id
        if count > self.k + slack:
            count, tie_score, tie_id = drop_equal_scores(metric, candidates, state, count, self.k, kth)
        if count >= self.k + _MAX_TIES:
            first, end = state.query * self.k, (state.query + 1) * self.k
            tie_score, tie_id = resolve_ties(metric, candidates, count, self.distances[first:end], self.ids[first:end])
            count = self.k
        return SearchState(state.query, count, bound, self.compute_box_bound(metric, bound), tie_score, tie_id)

    def finish_query(self, state: SearchState, metric: Metric, scratch: Float64Array) -> None:
        candidates = view_candidates(scratch)
        first, end = state.query * self.k, (state.query + 1) * self.k
        metric.convert_to_distances(candidates.scores, state.found_count)
        sort_candidates(candidates, state.found_count, self.distances[first:end], self.ids[first:end])
        for index in range(first + state.found_count, end):
            self.distances[index], self.ids[index] = INF, MISSING

    def validate_bound_estimate(self, metric: Metric, query: int, guess: float) -> tuple[bool, float]:
        """Queries are in spatial order, so slightly more than this k-th distance should bound the next query.

        A search within a good guess finds just over k candidates, and needs no selection.
        """
        farthest = float(self.distances[(query + 1) * self.k - 1])
        if guess < self.limits.get_limit(query) and not farthest < metric.to_distance(guess):
            return False, INF
        # Above three dimensions, a repeated search costs too much.
        if self.eps or farthest == INF or metric.dims > 3:
            return True, INF
        # The volume that holds k points varies by 1 / sqrt(k), and a guess of zero would always fail.
        score = metric.estimate_score(farthest * (1 + 1.8 / (metric.dims * math.sqrt(self.k)))) + 1e-300
        return True, score if guess > 2 * score else 0.6 * guess + 0.4 * score


def score_lanes(
    metric: Metric, probe: BoxView, leaf: Leaf, slot: int, slots: int, state: SearchState
) -> tuple[Float64x8, int]:
    """Return the scores of eight points from `slot` on, and the mask of those in `slots` within the bound."""
    scores = metric.compute_scores(view_points(leaf, slot), probe, POINT)
    return scores, compare_le(scores, splat(state.bound)) & (slots >> slot) & ALL_LANES


def append_candidates(
    candidates: Candidates, state: SearchState, metric: Metric, probe: BoxView, leaf: Leaf, slots: int
) -> int:
    """Append the points in `slots` that pass the bound and the tie-break. Return the new candidate count."""
    count = state.found_count
    for slot in range(0, leaf.point_count, LANES):
        if metric.dims > 3 and slots >> slot & ALL_LANES == 0:
            continue
        scores, bits = score_lanes(metric, probe, leaf, slot, slots, state)
        if metric.dims <= 3 or bits:  # in low dimensions a branch misprediction costs more than this work
            ids = load(leaf.ids, slot)
            if state.tie_score < INF:
                bits &= compare_lt(scores, splat(state.tie_score)) | compare_le(ids, splat(state.tie_id))
            store(candidates.ids, count, compress(ids, bits))
            count = append_lanes(candidates.scores, count, scores, bits)
    return count


def drop_equal_scores(
    metric: Metric, candidates: Candidates, state: SearchState, count: int, k: int, kth: float
) -> tuple[int, float, float]:
    """Of the candidates that score exactly `kth`, keep the lowest ids. Return (count, tie score, tie id)."""
    nearer_count, tie_count, max_nearer = 0, 0, splat(-1.0)
    for offset in range(0, count, LANES):
        scores = blend(make_prefix_mask(count - offset), load(candidates.scores, offset), splat(INF))
        bits = compare_lt(scores, splat(kth))
        nearer_count += popcount(bits)
        max_nearer = blend(bits, maximum(scores, max_nearer), max_nearer)
        tie_count = append_lanes(
            candidates.scratch, tie_count, load(candidates.ids, offset), compare_eq(scores, splat(kth))
        )
    # A smaller score may share the k-th distance.
    if nearer_count and metric.widen_score(reduce_max(max_nearer)) >= kth:
        return count, state.tie_score, state.tie_id
    inversions = 0
    for offset in range(1, tie_count, LANES):
        inversions |= compare_lt(
            load(candidates.scratch, offset), load(candidates.scratch, offset - 1)
        ) & make_prefix_mask(tie_count - offset)
    rank, new_count = k - 1 - nearer_count, 0  # the ids of one leaf are already sorted
    last_id = (
        quickselect(candidates.scratch, tie_count, rank, candidates.scratch)[0]
        if inversions
        else float(candidates.scratch[rank])
    )
    for offset in range(0, count, LANES):
        scores, ids = load(candidates.scores, offset), load(candidates.ids, offset)
        bits = (compare_lt(scores, splat(kth)) | compare_le(ids, splat(last_id))) & make_prefix_mask(count - offset)
        store(candidates.ids, new_count, compress(ids, bits))
        new_count = append_lanes(candidates.scores, new_count, scores, bits)
    return new_count, kth, last_id


@noinline
def resolve_ties(
    metric: Metric, candidates: Candidates, count: int, distances: Float64Array, ids: Int64Array
) -> tuple[float, float]:
    """Keep exactly the best k candidates. Return the min score with the k-th distance, and the k-th id."""
    k = len(ids)
    tie_score = quickselect(candidates.scores, count, k - 1, candidates.scratch)[0]
    metric.convert_to_distances(candidates.scores, count)
    sort_candidates(candidates, count, distances, ids)
    score = 0.0
    for index in range(k):  # convert back; any score with the same distance is valid
        if index == 0 or distances[index] != distances[index - 1]:
            score = metric.estimate_score(distances[index])
            if metric.to_distance(score) != distances[index]:
                score = max(compute_max_score(metric, float(distances[index])), 0.0)
        candidates.scores[index], candidates.ids[index] = score, ids[index]
    return tie_score, float(ids[k - 1])
