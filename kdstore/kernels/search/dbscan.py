"""Collectors for DBSCAN: one finds the core points, and one connects them. The probes are leaves.

Connected rows form sets in a union-find forest, `parents`, in which a parent is never a later row than its
child. Connected rows of one leaf are *siblings*: all point at the first of them, so one comparison per vector
finds them, and they are merged together. A subtree whose core points are all in one set caches that set's
root, and leaves of that set skip it. So the work grows with the point count, not the pair count.
"""

from typing import NamedTuple

from ..array_types import Float64Array, IdArray, Int64Array
from ..simd import (
    INF,
    LANES,
    Float64x8,
    compare_eq,
    compare_le,
    compare_lt,
    find_lowest_bit,
    load,
    popcount,
    prefetch,
    splat,
)
from ..tree_layout import BoxView, Leaf, Tree, get_node_boxes, get_record_index, view_points
from .filtering import RowMask, count_selected_rows, get_selected_children
from .metrics import FAR, NEAR, POINT, Metric
from .pairs import find_near_probe_slots, get_children_in_range
from .traversal import Collector, LeafProbes, SearchContext, SearchState, find_slots_within, make_state, replace_count

_PREFETCH_DISTANCE = 16  # in entries


def find_slots_below_count(counts: IdArray, leaf: Leaf, slots: int, min_count: int) -> int:
    pending = 0
    for slot in range(0, leaf.point_count, LANES):
        pending |= compare_lt(load(counts, leaf.first_row + slot), splat(min_count)) << slot
    return pending & slots


def make_pending_state(query: int, pending: int, limit: float) -> SearchState:
    bound = limit if pending else -1.0
    return SearchState(query, pending, bound, bound, INF, INF)


class _NeighborCountFields(NamedTuple):
    probes: LeafProbes
    limit: float
    min_count: int
    counts: IdArray  # per row of the probe tree; incremented, at least until `min_count`


class NeighborCountCollector(_NeighborCountFields, Collector):
    """`state.found_count` is the mask of the probe leaf's slots that are still below `min_count`."""

    def begin_query(self, query: int) -> SearchState:
        leaf, slots = self.probes.get_leaf_slots(query)
        return make_pending_state(query, find_slots_below_count(self.counts, leaf, slots, self.min_count), self.limit)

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
        tree, metric, (mask, _) = context
        bits &= compare_le(scores, splat(state.bound))
        if bits == 0:
            return state, 0
        far = metric.compute_scores(get_node_boxes(tree, height, node), probe, FAR)
        contained, added = bits & compare_le(far, splat(state.bound)), 0
        bits ^= contained
        while contained:
            added += count_selected_rows(tree, mask, height - 1, node * LANES + find_lowest_bit(contained))
            contained &= contained - 1
        pending, remaining = state.found_count, state.found_count if added else 0
        while remaining:
            pending ^= add_neighbors(
                self, self.probes.get_leaf_slots(state.query)[0], find_lowest_bit(remaining), added
            )
            remaining &= remaining - 1
        return make_pending_state(state.query, pending, self.limit), bits

    def collect_leaf(
        self, state: SearchState, context: SearchContext, probe: BoxView, leaf: Leaf, slots: int, scratch: Float64Array
    ) -> SearchState:
        probe_leaf, near = find_near_probe_slots(self.probes, state.query, context, leaf, state.bound)
        pending = state.found_count
        near &= pending
        while near:
            probe_slot = find_lowest_bit(near)
            near &= near - 1
            hits = find_slots_within(
                context.metric, view_points(probe_leaf, probe_slot), leaf, slots, state.bound, POINT
            )
            pending ^= add_neighbors(self, probe_leaf, probe_slot, popcount(hits))
        return make_pending_state(state.query, pending, self.limit)


def add_neighbors(collector: NeighborCountCollector, probe_leaf: Leaf, probe_slot: int, added: int) -> int:
    """Return the bit of `probe_slot` if its count has reached `min_count`, or else 0."""
    count = int(collector.counts[probe_leaf.first_row + probe_slot]) + added
    collector.counts[probe_leaf.first_row + probe_slot] = count
    return int(count >= collector.min_count) << probe_slot


def mark_core_points(
    probes: LeafProbes, counts: IdArray, min_count: int, core_slots: Int64Array, start: int, stop: int
) -> None:
    """Write each leaf's mask of the rows with at least `min_count` neighbors to `core_slots`."""
    for leaf_index in range(start, stop):
        leaf, slots = probes.get_leaf_slots(leaf_index)
        core_slots[leaf_index] = slots ^ find_slots_below_count(counts, leaf, slots, min_count)


def find_root(parents: IdArray, row: int) -> int:
    """Find with path halving. The parent of `row` itself is unchanged, so it keeps its siblings."""
    row = min(int(parents[row]), row)
    while parents[row] < row:
        grandparent = min(int(parents[parents[row]]), int(parents[row]))
        parents[row] = grandparent
        row = grandparent
    return row


def find_siblings(parents: IdArray, first: int, leaf: Leaf, slot: int) -> int:
    """Return the slots that share a set with `slot`, if they are core points. `first` is slot 0's row."""
    parent = int(parents[first + slot])
    head = parent if first <= parent <= first + slot else first + slot
    siblings = 1 << slot | 1 << (head - first)
    for offset in range(0, leaf.point_count, LANES):
        siblings |= compare_eq(load(parents, first + offset), splat(head)) << offset
    return siblings


def link_within_leaf(metric: Metric, parents: IdArray, first: int, leaf: Leaf, slots: int, bound: float) -> None:
    """Flood fill within one leaf. Rows already reached are not scored again."""
    while slots:
        head, frontier = first + find_lowest_bit(slots), slots & -slots
        slots ^= frontier
        while frontier:
            slot = find_lowest_bit(frontier)
            parents[first + slot] = head
            hits = find_slots_within(metric, view_points(leaf, slot), leaf, slots, bound, POINT) if slots else 0
            slots, frontier = slots ^ hits, (frontier & (frontier - 1)) | hits


class SegmentSets(NamedTuple):
    """One segment's range of the union-find forest."""

    first_row: int  # in `parents`
    subtree_roots: IdArray  # per record and child: 1 + a row of the set that holds all its core points, or 0


def get_subtree_entry(tree: Tree, height: int, node: int) -> int:
    return get_record_index(tree, height + 1, node >> 3) * LANES + (node & 7)


def cache_leaf_root(parents: IdArray, sets: SegmentSets, tree: Tree, leaf: Leaf, slots: int) -> int:
    """Return 1 + the common root of `slots`, or 0 if they have several roots."""
    entry, first = get_subtree_entry(tree, 0, leaf.leaf_index), sets.first_row + leaf.first_row
    if slots == 0:
        return 0
    root = find_root(parents, first + find_lowest_bit(slots))
    if sets.subtree_roots[entry] == 0:
        while slots:
            if find_root(parents, first + find_lowest_bit(slots)) != root:
                return 0
            slots &= ~find_siblings(parents, first, leaf, find_lowest_bit(slots))
        sets.subtree_roots[entry] = root + 1
    return root + 1


def cache_node_root(parents: IdArray, sets: SegmentSets, tree: Tree, mask: RowMask, height: int, node: int) -> None:
    if height == tree.height or sets.subtree_roots[get_subtree_entry(tree, height, node)]:
        return
    record, common_root = get_record_index(tree, height, node), 0
    children = get_selected_children(tree, mask, record, height)
    while children:
        cached_root = int(sets.subtree_roots[record * LANES + find_lowest_bit(children)])
        cached_root = find_root(parents, cached_root - 1) + 1 if cached_root else 0
        if cached_root == 0 or (common_root and cached_root != common_root):
            return
        common_root, children = cached_root, children & (children - 1)
    sets.subtree_roots[get_subtree_entry(tree, height, node)] = common_root


class _UnionFindFields(NamedTuple):
    probes: LeafProbes
    limit: float
    first_leaf: int  # the searched range of leaves
    end_leaf: int
    parents: IdArray
    probe_sets: SegmentSets
    searched_sets: SegmentSets


class UnionFindCollector(_UnionFindFields, Collector):
    """Connects each probe leaf to the searched range; in a self-join, to the leaves before it.

    Self-join probes must run in order, and before any other search. Only the rows and cached roots of the
    probe leaves and of the range are written, so disjoint subtrees can be searched concurrently.
    `state.found_count` is the result of `cache_leaf_root` for the probe leaf.
    """

    def begin_query(self, query: int) -> SearchState:
        return replace_count(
            make_state(query, self.limit), 0 if self.probes.is_self_join else cache_probe_root(self, query)
        )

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
        end = state.query if self.probes.is_self_join else self.end_leaf
        if state.found_count and self.first_leaf <= node << (3 * height) and (node + 1) << (3 * height) <= end:
            cache_node_root(self.parents, self.searched_sets, context.tree, context.filter.mask, height, node)
        return state, bits & get_children_in_range(node, height, self.first_leaf, end)

    def prune_children(
        self, state: SearchState, tree: Tree, node: int, height: int, scores: Float64x8, bits: int
    ) -> int:
        bits &= compare_le(scores, splat(state.bound))
        while bits and state.found_count:  # later children may join the set before they are visited
            cached_root = int(
                self.searched_sets.subtree_roots[get_record_index(tree, height, node) * LANES + find_lowest_bit(bits)]
            )
            if cached_root == 0 or find_root(self.parents, cached_root - 1) + 1 != state.found_count:
                break
            bits &= bits - 1
        return bits

    def collect_leaf(
        self, state: SearchState, context: SearchContext, probe: BoxView, leaf: Leaf, slots: int, scratch: Float64Array
    ) -> SearchState:
        first = self.searched_sets.first_row + leaf.first_row
        if self.probes.is_self_join and leaf.leaf_index == state.query:
            link_within_leaf(context.metric, self.parents, first, leaf, slots, state.bound)
        else:
            cached_root = (
                cache_leaf_root(self.parents, self.searched_sets, context.tree, leaf, slots)
                if state.found_count
                else -1
            )
            if cached_root == state.found_count or not link_leaves(self, state.query, context, probe, leaf, slots):
                return state
        return replace_count(state, cache_probe_root(self, state.query))

    def finish_query(self, state: SearchState, metric: Metric, scratch: Float64Array) -> None:
        """Cache the roots of the subtrees that end with this leaf, where possible."""
        tree, mask, is_self_join, _ = self.probes
        node, height = state.query, 1
        while is_self_join and node & 7 == 7 and (node >> 3) << (3 * height) >= self.first_leaf:
            cache_node_root(self.parents, self.probe_sets, tree, mask, height, node >> 3)
            node, height = node >> 3, height + 1


def cache_probe_root(collector: UnionFindCollector, query: int) -> int:
    leaf, slots = collector.probes.get_leaf_slots(query)
    return cache_leaf_root(collector.parents, collector.probe_sets, collector.probes.tree, leaf, slots)


def link_leaves(
    collector: UnionFindCollector, query: int, context: SearchContext, probe: BoxView, leaf: Leaf, slots: int
) -> bool:
    """Return whether any two sets were merged."""
    parents, metric, bound, is_changed = collector.parents, context.metric, collector.limit, False
    probe_leaf, near = find_near_probe_slots(collector.probes, query, context, leaf, bound)
    near_slots = find_slots_within(metric, probe, leaf, slots, bound, NEAR) if near else 0
    probe_base = collector.probe_sets.first_row + probe_leaf.first_row
    leaf_base = collector.searched_sets.first_row + leaf.first_row
    while near and near_slots:
        siblings = find_siblings(parents, probe_base, probe_leaf, find_lowest_bit(near)) & near
        near ^= siblings
        root, unlinked = find_root(parents, probe_base + find_lowest_bit(siblings)), near_slots
        while unlinked and find_root(parents, leaf_base + find_lowest_bit(unlinked)) == root:
            unlinked &= ~find_siblings(parents, leaf_base, leaf, find_lowest_bit(unlinked))
        while siblings and unlinked:
            hits = find_slots_within(
                metric, view_points(probe_leaf, find_lowest_bit(siblings)), leaf, unlinked, bound, POINT
            )
            siblings &= siblings - 1
            while hits:
                unlinked &= ~find_siblings(parents, leaf_base, leaf, find_lowest_bit(hits))
                other = find_root(parents, leaf_base + find_lowest_bit(hits))
                parents[max(root, other)] = min(root, other)
                root, hits, is_changed = min(root, other), hits & unlinked, is_changed | (root != other)
    return is_changed


def read_roots(probes: LeafProbes, parents: IdArray, first: int, roots: Int64Array, start: int, stop: int) -> None:
    """Write the root of each selected row of some leaves. Thread-safe once the sets are final."""
    count = 0
    for leaf_index in range(start, stop):
        leaf, slots = probes.get_leaf_slots(leaf_index)
        while slots and count < len(roots):
            roots[count] = find_root(parents, first + leaf.first_row + find_lowest_bit(slots))
            slots, count = slots & (slots - 1), count + 1


def relabel_roots(labels: Int64Array, label_by_root: IdArray, label_count: Int64Array, start: int, stop: int) -> None:
    """Replace roots with labels in order of appearance. `label_by_root` and `label_count` start zeroed."""
    count = int(label_count[0])
    for index in range(start, stop):
        prefetch(label_by_root, int(labels[min(index + _PREFETCH_DISTANCE, stop - 1)]))
        root = int(labels[index])
        if root >= 0:
            count += int(label_by_root[root] == 0)
            label = int(label_by_root[root]) if label_by_root[root] else count
            label_by_root[root], labels[index] = label, label - 1
    label_count[0] = count
