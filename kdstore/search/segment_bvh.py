"""A bounding volume hierarchy over the segments, so that a query opens only those that it can reach."""

from collections.abc import Iterator, Sequence

import numpy as np

from ..compiler import get_kernel
from ..kernels.search.metrics import BoxMetric, Metric
from ..kernels.search.segments import SegmentBvh, SegmentCursors, advance_cursors
from ..runtime import threads
from ..store.layout import FANOUT, Array
from ..store.snapshot import Segment

_MAX_PLANNED_VISITS = 1 << 22


class SegmentBVH:
    """Each segment with live points is a leaf. Any aligned run of 2**n leaves is spatially compact."""

    def __init__(self, segments: Sequence[Segment]) -> None:
        live_indices = np.flatnonzero([segment.size > segment.deleted_count for segment in segments])
        boxes = np.array([segment.box for segment in segments])[live_indices]
        order = _compute_median_split_order(boxes.mean(axis=1))
        self.segment_indices: Array = live_indices[order]  # by leaf
        self.boxes: Array = boxes[order]  # (leaves, 2, width)
        self._records = _build_records(self.boxes)

    def traverse(
        self, metric: Metric | BoxMetric, probes: Array, bounds: Array, active: Array, workers: int = 1
    ) -> Iterator[tuple[int, Array]]:
        """Yield a segment's index with those of the `active` probe indices that reach it, nearest first.

        Probes are points, or boxes of shape (2, axes). The caller may lower their `bounds` during the loop.
        """
        count, axis_count = len(probes), probes.shape[-1]
        stride, high_offset = (axis_count, 0) if probes.ndim == 2 else (2 * axis_count, axis_count)
        cursors = SegmentCursors(probes, stride, high_offset, bounds, np.full(count, -1.0), np.zeros(count, np.int64))
        kernel, step_count = get_kernel(advance_cursors, type(metric)), 1
        while len(active) and len(self.segment_indices):
            leaves = np.empty((len(active), step_count), np.int64)
            arguments = (self._records, metric, cursors, active, leaves)
            threads.run_kernel_in_slices(kernel, arguments, len(active), workers, 1024)
            for leaf, positions in _group_by_leaf(leaves.reshape(-1)):
                yield int(self.segment_indices[leaf]), active[positions // step_count]
            active = active[leaves[:, -1] >= 0]
            # Doubling bounds the number of visits to a segment, however many segments a probe needs.
            step_count = max(1, min(2 * step_count, _MAX_PLANNED_VISITS // max(1, len(active))))


def _group_by_leaf(leaves: Array) -> Iterator[tuple[int, Array]]:
    """Yield each distinct leaf except -1, with its ascending positions in `leaves`."""
    (positions,) = (leaves >= 0).nonzero()
    if len(positions) <= 1:
        return ((int(leaves[position]), positions) for position in positions)
    leaves = leaves[positions]
    order = leaves.astype(np.min_scalar_type(leaves.max())).argsort(kind="stable")
    leaves, positions = leaves[order], positions[order]
    edges = [0, *((leaves[1:] != leaves[:-1]).nonzero()[0] + 1).tolist(), len(positions)]
    return ((int(leaves[start]), positions[start:stop]) for start, stop in zip(edges, edges[1:]))  # noqa: RUF007


def _compute_median_split_order(centers: Array) -> Array:
    """Sorts runs of halving length, each along its widest axis."""
    order = positions = np.arange(len(centers))
    for level in range(max(len(centers) - 1, 0).bit_length(), 0, -1):
        ordered, starts, runs = centers[order], positions[:: 1 << level], positions >> level
        axes = (np.maximum.reduceat(ordered, starts) - np.minimum.reduceat(ordered, starts)).argmax(axis=1)
        order = order[np.lexsort((ordered[positions, axes[runs]], runs))]
    return order


def _build_records(boxes: Array) -> SegmentBvh:
    count, _, width = boxes.shape
    levels: list[Array] = []
    while len(boxes) > 1 or (len(boxes) and not levels):
        boxes = np.concatenate([boxes, boxes[-1:].repeat(-len(boxes) % FANOUT, axis=0)])
        records = boxes.reshape(-1, FANOUT, 2, width)
        levels.append(records.transpose(0, 2, 3, 1))
        boxes = np.stack([records[:, :, 0].min(axis=1), records[:, :, 1].max(axis=1)], axis=1)
    flat_records = np.concatenate([np.empty(0), *(level.reshape(-1) for level in levels)])
    return SegmentBvh(flat_records, np.cumsum([0, *map(len, levels)])[:-1], width, count)
