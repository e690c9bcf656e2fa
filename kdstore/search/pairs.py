"""Pairs within a radius, in one index or between two."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import numpy as np

from .. import inputs
from ..compiler import get_kernel
from ..kernels.search.pairs import group_pairs, sort_groups
from ..kernels.search.radius import get_scratch_size
from ..results import Pairs
from ..runtime import threads
from ..runtime.resources import require_memory
from ..store.layout import Array
from .index_view import IndexView
from .segment_join import SegmentJoin
from .segment_pruning import select_segment_pairs

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from ..type_aliases import PairWeights


class IndexJoin:
    """Joins `left` with `right`, or with itself if `right` is None."""

    def __init__(self, left: IndexView, right: IndexView | None, p: float, workers: int) -> None:
        self._left, self._right, self._is_self_join = left, right or left, right is None
        headers = (left.reader.header, self._right.reader.header)
        left_space, right_space = ((header.space, header.dims, header.period) for header in headers)
        if left_space != right_space:
            raise ValueError(
                f"the indexes must have the same space, dimension and period, not {left_space} and {right_space}"
            )
        inputs.require_compatible(headers, "the indexes")
        self._thread_count, self._segment = threads.resolve_thread_count(workers), left.first_view.segment
        self._metric = self._segment.get_metric(p)

    def _iter_joins(self, limit: float) -> Iterator[SegmentJoin]:
        """In a self-join, each pair of segments occurs once, and the smaller probes the larger."""
        for left, right in select_segment_pairs(self._left.reader, self._right.reader, self._metric, limit):
            if not self._is_self_join or left >= right:
                right_view = None if self._is_self_join and left == right else self._right.get_view(right)
                yield SegmentJoin(self._left.get_view(left), right_view, self._metric, self._thread_count)

    def count_pairs(self, r: ArrayLike, weights: PairWeights) -> Array | int | float:
        radii = self._segment.converter.distances(r)
        scores = self._segment.compute_scores(self._metric, radii, "r", self._thread_count)
        limits, inverse = np.unique(scores, return_inverse=True) if len(scores) > 1 else (scores, slice(None))
        id_weights = None if weights is None else self._validate_weights(weights)
        totals = np.zeros(len(limits), np.int64 if weights is None else np.float64)
        for join in self._iter_joins(float(limits[-1]) if len(limits) else 0.0):
            totals += join.count_pairs(limits, id_weights)
        return totals[inverse].reshape(radii.shape) if radii.ndim else totals.item()

    def _validate_weights(self, weights: PairWeights) -> tuple[Array, Array]:
        if isinstance(weights, tuple) and len(weights) == 2 and any(side is None or np.ndim(side) for side in weights):
            if not self._is_self_join:
                return _expand_weights(self._left, weights[0]), _expand_weights(self._right, weights[1])
        elif self._is_self_join:
            id_weights = _expand_weights(self._left, weights)
            return id_weights, id_weights
        raise ValueError("weights must be one array within an index, and a pair of arrays (or None) between two")

    def iter_batches(self, r: ArrayLike) -> Iterator[Pairs]:
        """Return every pair once, in batches of bounded size. `r` is validated at once."""
        if (radius := self._segment.converter.distances(r)).ndim:
            raise ValueError("r must be one radius; only count_pairs takes several")
        limit = float(self._segment.compute_scores(self._metric, radius, "r", 1)[0])
        joins = self._iter_joins(limit)
        return (batch for join in joins for batch in join.iter_batches(limit, orders_ids=self._is_self_join))

    def query_sorted(self, r: ArrayLike) -> Pairs:
        batches, total, is_counted = [], 0, False
        for batch in self.iter_batches(r):
            batches.append(batch)
            total += len(batch.i)
            if total > 1 << 20 and not is_counted:  # the result may not fit in memory
                is_counted, count = True, int(self.count_pairs(r, None))
                require_memory(48 * count, f"{count:,} pairs", "use iter_pairs or count_pairs, or a smaller radius")
        result = Pairs(np.empty(total, np.int64), np.empty(total, np.int64), np.empty(total))
        if total:
            self._sort_pairs(batches, result)
        return result

    def _sort_pairs(self, batches: list[Pairs], result: Pairs) -> None:
        """Partition by the high bits of i, then sort each group, in which (i, j) fits one exact float64."""
        i_limit, j_bits = self._left.reader.header.next_id, self._right.reader.header.next_id.bit_length()
        shift = min(max(0, (i_limit * 16 // len(result.i)).bit_length() - 1), 53 - j_bits)
        group_ends = np.zeros((i_limit >> shift) + 2, np.int64)
        for batch in batches:
            if batch.i.view(np.uint64).max() >= i_limit:
                raise self._segment.arrays.make_corruption_error("a leaf holds an unknown id")
            np.add.at(group_ends[1:], batch.i >> shift, 1)
        scratch_size = get_scratch_size(int(group_ends.max()))
        np.cumsum(group_ends, out=group_ends)
        keys, sort_kernel = result.j.view(np.float64), get_kernel(sort_groups)
        while batches:
            get_kernel(group_pairs)(*batches.pop(), shift, j_bits, group_ends, keys, result.distances)

        def make_worker() -> Callable[[int, int], None]:
            scratch = np.empty(scratch_size)
            return lambda start, stop: sort_kernel(group_ends, shift, j_bits, keys, *result, scratch, start, stop)

        threads.run_in_slices(0, len(group_ends) - 1, make_worker, self._thread_count)


def _expand_weights(index_view: IndexView, weights: object) -> Array:
    """Return a weight for every id ever used, since segments still hold the deleted ones."""
    next_id = index_view.reader.header.next_id
    id_weights = np.ones(next_id) if weights is None else inputs.to_float_array(weights, "weights")
    if id_weights.shape == (next_id,):
        return id_weights
    if id_weights.ndim != 1 or not IndexView(index_view.reader).read_ids().max(initial=-1) < len(id_weights) <= next_id:
        raise ValueError(f"weights are indexed by id, so need the shape ({next_id},), not {id_weights.shape}")
    return np.append(id_weights, np.zeros(next_id - len(id_weights)))
