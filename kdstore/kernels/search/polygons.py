"""The collector of the points in each polygon. Its metric is the `BoxMetric` of the polygons' bounds."""

from typing import NamedTuple

from ..array_types import Float64Array, Int64Array
from ..select_sort import append_lanes
from ..simd import ALL_LANES, LANES, Float64x8, compare_le, load, make_prefix_mask, popcount, splat
from ..tree_layout import MAX_SLOTS, BoxView, Leaf, get_node_boxes
from .boxes import IdSlices, append_slot_ids, append_subtree_ids, get_id_slice
from .metrics import FAR, POINT, Metric
from .point_in_polygon import EdgeIndex, Rectangles, classify_rectangles
from .traversal import Collector, SearchContext, SearchState, find_slots_within, make_state, replace_count

_STRIDE = MAX_SLOTS + 1 + LANES
SCRATCH_SIZE = 2 * _STRIDE  # for the x and y of one leaf's candidates


class PolygonImages(NamedTuple):
    """The queries: on a periodic axis, one per periodic image of a polygon that may contain points."""

    polygons: Int64Array
    shifts: Float64Array  # (queries, 2), added to the points


class _PolygonFields(NamedTuple):
    edge_index: EdgeIndex
    images: PolygonImages
    x_axis: int  # among the stored axes
    y_axis: int
    uncertain_counts: Int64Array  # per query, the count of its trailing ids that are uncertain
    output: IdSlices


def load_shifted_rectangles(
    images: PolygonImages, query: int, values: Float64Array, low: int, high: int, x: int, y: int
) -> Rectangles:
    dx, dy = splat(images.shifts[2 * query]), splat(images.shifts[2 * query + 1])
    left, right = load(values, low + x) + dx, load(values, high + x) + dx
    return Rectangles(left, right, load(values, low + y) + dy, load(values, high + y) + dy)


def get_certain_slice(collector: _PolygonFields, query: int) -> Int64Array:
    """During a search, uncertain ids fill a query's slice from its end."""
    id_slice = get_id_slice(collector.output, query)
    return id_slice[: max(len(id_slice) - int(collector.uncertain_counts[query]), 0)]


def classify_slots(
    collector: _PolygonFields, query: int, leaf: Leaf, slots: int, scratch: Float64Array
) -> tuple[int, int]:
    """Return the inside and uncertain slot masks. Compressing the candidates saves passes over the edges."""
    count = inside = uncertain = 0
    for slot in range(0, leaf.point_count, LANES):
        bits = slots >> slot & ALL_LANES
        append_lanes(scratch, _STRIDE + count, load(leaf.points, collector.y_axis * leaf.stride + slot), bits)
        count = append_lanes(scratch, count, load(leaf.points, collector.x_axis * leaf.stride + slot), bits)
    for offset in range(0, count, LANES):
        points = load_shifted_rectangles(collector.images, query, scratch, offset, offset, 0, _STRIDE)
        polygon = collector.images.polygons[query]
        odd, touched = classify_rectangles(
            collector.edge_index, int(polygon), points, make_prefix_mask(count - offset), True
        )
        for lane in range(LANES):
            first = slots & -slots
            inside |= first * (odd >> lane & 1)
            uncertain |= first * (touched >> lane & 1)
            slots ^= first
    return inside, uncertain


class PolygonCollector(_PolygonFields, Collector):
    def begin_query(self, query: int) -> SearchState:
        self.uncertain_counts[query] = 0
        return make_state(query, 0.0)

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
        """Only a child within the polygon's bounds can be inside it, so small polygons skip this test."""
        query, count = state.query, state.found_count
        boxes = get_node_boxes(context.tree, height, node)
        within_bounds = (
            bits
            & compare_le(scores, splat(0.0))
            & compare_le(context.metric.compute_scores(boxes, probe, FAR), splat(0.0))
        )
        if within_bounds == 0:
            return state, bits
        x, y = self.x_axis * boxes.stride, self.y_axis * boxes.stride
        corners = load_shifted_rectangles(self.images, query, boxes.values, boxes.low, boxes.high, x, y)
        inside, touched = classify_rectangles(
            self.edge_index, int(self.images.polygons[query]), corners, within_bounds, False
        )
        bits ^= within_bounds ^ touched
        if len(context.filter.predicates.words):
            return state, bits | inside
        return replace_count(
            state, append_subtree_ids(get_certain_slice(self, query), count, context, node, height, inside)
        ), bits

    def collect_leaf(
        self, state: SearchState, context: SearchContext, probe: BoxView, leaf: Leaf, slots: int, scratch: Float64Array
    ) -> SearchState:
        query, slots = state.query, find_slots_within(context.metric, probe, leaf, slots, 0.0, POINT)
        if slots == 0:
            return state
        inside, uncertain = classify_slots(self, query, leaf, slots, scratch)
        id_slice = get_certain_slice(self, query)
        if popcount(uncertain) <= len(id_slice):
            append_slot_ids(id_slice, len(id_slice) - popcount(uncertain), leaf, uncertain)
        self.uncertain_counts[query] += popcount(uncertain)
        return replace_count(state, append_slot_ids(get_certain_slice(self, query), state.found_count, leaf, inside))

    def finish_query(self, state: SearchState, metric: Metric, scratch: Float64Array) -> None:
        id_slice = get_id_slice(self.output, state.query)
        uncertain_count = int(self.uncertain_counts[state.query])
        self.output.counts[state.query] = state.found_count + uncertain_count
        for index in range(uncertain_count if state.found_count + uncertain_count < len(id_slice) else 0):
            id_slice[state.found_count + index] = id_slice[len(id_slice) - uncertain_count + index]
