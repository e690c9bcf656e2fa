"""Presents an index as one binary tree, for teaching and plots.

Several segments are grouped by *top levels* above their roots. The leaves of a shallower segment continue as
left children, down to the last level. Neither kind of node has a cut, so their cuts are NaN.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from .. import inputs
from ..kernels.array_types import EMPTY_INT64
from ..kernels.simd import LANES
from ..results import Nodes
from ..store.arrays import Arrays
from ..store.layout import Array
from .index_view import IndexView, SnapshotReader
from .segment_pruning import get_top_levels
from .view import SegmentView

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

_LEAVES_PER_STEP = 1 << 14


def get_depth(reader: SnapshotReader) -> int:
    top_depth, segment_indices = get_top_levels(reader)
    return top_depth + max((reader.segments[index].arrays.header.depth for index in segment_indices), default=0)


def read_nodes(index_view: IndexView, level: int, which: ArrayLike | None) -> Nodes:
    reader, depth = index_view.reader, get_depth(index_view.reader)
    nodes, (top_depth, segment_indices) = _validate_nodes(level, depth, which), get_top_levels(reader)
    if top_depth == 0 and len(segment_indices):  # the root is a segment's root
        return _read_segment_nodes(index_view.get_view(int(segment_indices[0])), level, nodes)
    count, dims, dtype = len(nodes), reader.header.dims, reader.header.real
    lows, highs = np.full((count, dims), np.inf, dtype), np.full((count, dims), -np.inf, dtype)
    counts, axes, cuts = np.zeros(count, np.int64), np.zeros(count, np.uint16), np.full(count, np.nan, dtype)
    if level < top_depth:
        for row, node in enumerate(nodes.tolist()):
            roots = slice(node << (top_depth - level), (node + 1) << (top_depth - level))
            if len(boxes := reader.bvh.boxes[roots, :, -dims:]):
                lows[row], highs[row] = boxes[:, 0].min(axis=0), boxes[:, 1].max(axis=0)
                counts[row] = sum(index_view.get_view(index).size for index in segment_indices[roots].tolist())
    else:
        for view, rows, local_level, local_nodes in _group_by_segment(index_view, level, nodes):
            result = _read_segment_nodes(view, local_level, local_nodes)
            lows[rows], highs[rows], counts[rows] = result[:3]
            if result.axes is not None and result.cuts is not None:
                axes[rows], cuts[rows] = result.axes, result.cuts
    return Nodes(lows, highs, counts, *((axes, cuts) if level < depth else (None, None)))


def read_leaf_ids(index_view: IndexView, leaves: ArrayLike) -> Array:
    depth = get_depth(index_view.reader)
    groups = _group_by_segment(index_view, depth, _validate_nodes(depth, depth, leaves))
    return np.concatenate([EMPTY_INT64, *(view.read_leaf_ids(local_leaves) for view, _, _, local_leaves in groups)])


def _validate_nodes(level: int, depth: int, which: ArrayLike | None) -> Array:
    if not 0 <= level <= depth:
        raise ValueError(f"level must be from 0 to {depth}, not {level}")
    nodes = np.arange(1 << level) if which is None else inputs.to_integer_array(which, "nodes").reshape(-1)
    if (is_outside := (nodes < 0) | (nodes >> level > 0)).any():
        raise ValueError(f"level {level} has the nodes 0 to {(1 << level) - 1}, not {nodes[is_outside][0]}")
    return nodes


def _group_by_segment(
    index_view: IndexView, level: int, nodes: Array
) -> Iterator[tuple[SegmentView, Array, int, Array]]:
    """Yield each segment that holds some `nodes`, with their rows, local level and local indices."""
    top_depth, segment_indices = get_top_levels(index_view.reader)
    roots, offsets = np.divmod(nodes, 1 << (level - top_depth))
    for root in np.unique(roots[roots < len(segment_indices)]).tolist():
        view = index_view.get_view(int(segment_indices[root]))
        local_level = min(level - top_depth, view.segment.header.depth)
        (rows,) = (roots == root).nonzero()
        local_nodes, remainders = np.divmod(offsets[rows], 1 << (level - top_depth - local_level))
        yield view, rows[remainders == 0], local_level, local_nodes[remainders == 0]


def _read_segment_nodes(view: SegmentView, level: int, nodes: Array) -> Nodes:
    arrays, header = view.segment.arrays, view.segment.header
    height = min((header.depth - level) // 3 + 1, header.height)
    lane_count = header.count_nodes(height - 1) >> level  # a binary node is this many children of one record
    children = nodes[:, None] * lane_count + np.arange(lane_count)
    records = header.get_first_record(height) + children // LANES
    boxes = arrays.get_boxes(records, is_sequential=arrays.is_sequential(len(nodes) >> 6))
    corners = boxes[:, :, header.width - header.dims :][records, :, :, children % LANES]
    leaf_ends = np.stack([nodes, nodes + 1]) << (header.depth - level)
    starts, stops = view.get_mask().prefix_counts[leaf_ends] if view.conditions else arrays.count_rows_before(leaf_ends)
    axes, cuts = (
        _read_entries(arrays, name, (1 << level) + nodes) if level < header.depth else None for name in ("axes", "cuts")
    )
    return Nodes(corners[:, :, 0].min(axis=1), corners[:, :, 1].max(axis=1), stops - starts, axes, cuts)


def _read_entries(arrays: Arrays, name: str, indices: Array) -> Array:
    arrays.prefetcher.fetch_entries(name, indices)
    return arrays.resident.get_array(name, arrays.is_sequential(len(indices) >> 6)).take(indices, mode="clip")


def compute_bounds(index_view: IndexView) -> Array:
    """Return the box of the original coordinates; NaN if there are no points."""
    dims = index_view.reader.header.dims
    box = np.repeat([[np.inf], [-np.inf]], dims, axis=1)
    for segment_index, segment in enumerate(index_view.reader.segments):
        if not (index_view.conditions or segment.deleted_count):
            _extend_box(box, *segment.box[:, None, -dims:])
        elif _exceeds_box(box, *segment.box[:, -dims:]):
            _extend_box_to_view(box, index_view.get_view(segment_index))
    return box if box[0, 0] <= box[1, 0] else np.full_like(box, np.nan)


def _extend_box(box: Array, lows: Array, highs: Array) -> None:
    box[0] = np.minimum(box[0], lows.min(axis=0, initial=np.inf))
    box[1] = np.maximum(box[1], highs.max(axis=0, initial=-np.inf))


def _exceeds_box(box: Array, lows: Array, highs: Array) -> Array:
    return np.asarray(((lows < box[0]) | (highs > box[1])).any(axis=-1))


def _extend_box_to_view(box: Array, view: SegmentView) -> None:
    """Reads points only in the leaves that could extend `box`."""
    arrays, header, slots = view.segment.arrays, view.segment.header, view.get_mask().slots
    leaves = np.flatnonzero(slots)
    step_count = -(-len(leaves) // _LEAVES_PER_STEP)
    for step in range(step_count):
        sample = leaves[step::step_count]  # from the whole tree, so that the box converges early
        lows, highs, *_ = _read_segment_nodes(view, header.depth, sample)
        points = arrays.read_leaves(sample[_exceeds_box(box, lows, highs)], header.dims, slots)[1]
        _extend_box(box, points, points)
