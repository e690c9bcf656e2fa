"""The covariances and normals of neighborhoods.

Each thread takes a batch of nearby queries from the search to the result, so that the intermediate arrays
stay in its cache.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..compiler import get_kernel
from ..kernels import eigenvectors
from ..kernels.array_types import EMPTY_INT64
from ..kernels.search.moments import convert_sums_to_covariances, get_sums_width, project_covariances
from ..kernels.search.traversal import QUERY_MASK
from ..results import Covariances
from ..runtime import threads
from ..runtime.progress import Progress, ProgressCounter, open_progress
from ..runtime.resources import require_memory
from ..spaces import Space, Sphere
from ..store.layout import Array, view_rows_as_items
from ..type_aliases import Tabular
from . import executor, query_order
from .all_knn import IdPositions, LeafRange, iter_leaf_ranges
from .index_view import IndexView
from .moments import sum_nearest, sum_within_radius
from .query_batch import QueryBatch, Where, select_limits, validate_k, validate_queries
from .segment_reader import NO_LIMITS

_MIN_BATCH_SIZE, _DEFAULT_BATCH_SIZE = 1 << 11, 1 << 15  # queries
_MAX_BATCH_VALUES = 1 << 21  # neighbors or sums in a batch
_MAX_MORTON_DIMS = 4
_MAX_FULL_SCAN = 1 << 26  # queries times points, when k exceeds the number of points


class _Batch(NamedTuple):
    result_indices: Array
    rows: Array
    query_ids: Array  # empty, unless the queries are points of the index


class NeighborhoodSearch:
    def __init__(
        self,
        index_view: IndexView,
        x: Tabular | None,
        k: int | None,
        r: ArrayLike | None,
        where: Where | None,
        invalid: str,
        workers: int,
    ) -> None:
        if k is None and r is None:
            raise TypeError("give k for the nearest points, r for those within a radius, or both")
        segment, size = index_view.first_view.segment, index_view.reader.header.size
        self._k = None if k is None else min(validate_k(k), max(size, 1))
        self._thread_count, self._space = threads.resolve_thread_count(workers), segment.space
        self._self_queries = (index_view, IdPositions(index_view)) if x is None else None
        if x is None:  # only its shape matters
            x = np.broadcast_to(np.zeros(self._space.dims), (index_view.size, self._space.dims))
        queries = validate_queries(index_view.first_view, x, where, invalid, 2, workers)
        if k is not None and k > size and size * len(queries.rows) > _MAX_FULL_SCAN:
            raise ValueError(
                f"k={k:,} exceeds the index's {size:,} points, so each of {len(queries.rows):,} queries "
                "would read all of them; pass a smaller k, or r alone"
            )
        self._index_view = index_view.add_conditions_from(queries.view)
        self._queries = queries.replace_view(self._index_view.first_view)
        self._limits = NO_LIMITS if r is None else segment.make_limits(queries.metric, r, queries.shape, "r", workers)

    def compute_covariances(self, progress: Progress | bool | None) -> Covariances:
        counts, means, matrices = self._allocate_results((), (self._space.dims,), (self._space.dims,) * 2)
        result = Covariances(counts.view(np.int64), means, matrices)
        self._fill_results(result, tuple, progress)
        return result._replace(counts=result.counts[()])

    def compute_normals(self, progress: Progress | bool | None) -> NDArray[np.float64]:
        (result,) = self._allocate_results((self._space.dims,))
        self._fill_results((result,), _compute_smallest_eigenvectors, progress)
        return result

    def _allocate_results(self, *shapes: tuple[int, ...]) -> list[Array]:
        """Return float64 arrays with an item of each shape per query. Raises MemoryError if too large."""
        count = len(self._queries.rows)
        byte_count = 8 * count * sum(map(math.prod, shapes))
        require_memory(byte_count, f"the result for {count:,} points", "pass them as x, some at a time")
        return [np.empty((*self._queries.shape, *shape)) for shape in shapes]

    def _fill_results(
        self,
        results: tuple[Array, ...],
        derive: Callable[[Covariances], tuple[Array, ...]],
        progress: Progress | bool | None,
    ) -> None:
        count = len(self._queries.rows)
        self._queries.view.get_filter(count)  # whether a mask is worth computing depends on all the queries

        def process_batch(inner_workers: int, make_batch: Callable[[], _Batch]) -> None:
            indices, rows, query_ids = make_batch()
            queries = self._queries.select_rows(indices, rows)._replace(workers=inner_workers)
            limits = select_limits(self._limits, indices)
            if self._k is None:
                sums = sum_within_radius(self._index_view, queries, limits)
            else:
                sums = sum_nearest(self._index_view, queries, self._k, limits, query_ids)
            for output, values in zip(results, derive(_convert_sums(self._space, sums))):
                items = view_rows_as_items(values.reshape(len(indices), -1))
                view_rows_as_items(output.reshape(count, -1))[indices] = items
            counter.add(len(indices))

        with open_progress(progress) as callback:
            counter = ProgressCounter(callback, "searching", count)
            counter.add(0)
            for factories in self._iter_batch_factories():
                outer_workers = max(1, min(self._thread_count, len(factories)))
                process = functools.partial(process_batch, self._thread_count // outer_workers)
                threads.run_for_each(factories, process, outer_workers)

    def _choose_batch_size(self) -> int:
        """A large index takes larger batches, so that they are read sequentially."""
        default_size = max(_DEFAULT_BATCH_SIZE, self._index_view.reader.header.size >> 10)
        balanced_size = max(_MIN_BATCH_SIZE, len(self._queries.rows) // (4 * self._thread_count))
        max_size = _MAX_BATCH_VALUES // max(self._k or 0, get_sums_width(self._space.tree_dims))
        return max(1, min(default_size, balanced_size, max_size))

    def _iter_batch_factories(self) -> Iterator[list[Callable[[], _Batch]]]:
        size = self._choose_batch_size()
        if self._self_queries:
            index_view, id_positions = self._self_queries
            ranges = iter_leaf_ranges(index_view, size)
            yield [functools.partial(self._read_self_batch, id_positions, leaf_range) for leaf_range in ranges]
            return
        chunk_size = max(
            1, executor.CHUNK_QUERY_COUNT * _MAX_MORTON_DIMS // max(_MAX_MORTON_DIMS, self._space.tree_dims)
        )
        for start in range(0, len(self._queries.rows), chunk_size):
            order = start + _compute_spatial_order(self._queries.slice_rows(start, start + chunk_size))
            offsets = range(0, len(order), size)
            yield [functools.partial(self._select_batch, order[offset : offset + size]) for offset in offsets]

    def _read_self_batch(self, id_positions: IdPositions, leaf_range: LeafRange) -> _Batch:
        ids, points = leaf_range.read_points(self._space.dims)
        return _Batch(id_positions.find_positions(ids), points, ids)

    def _select_batch(self, indices: Array) -> _Batch:
        return _Batch(indices, self._queries.rows.take(indices, axis=0), EMPTY_INT64)


def _compute_spatial_order(queries: QueryBatch) -> Array:
    """Also rejects an invalid query, while its index is still the caller's."""
    coordinates = queries.embed_rows()
    queries.check_coordinates(coordinates)
    if len(coordinates) < 64 or coordinates.shape[1] > _MAX_MORTON_DIMS:
        return np.arange(len(coordinates))
    lows, highs = query_order.estimate_trimmed_box(coordinates)
    return query_order.sort_in_morton_order(coordinates, 0, lows, highs, queries.workers).query_order & QUERY_MASK


def _convert_sums(space: Space, sums: Array) -> Covariances:
    count, dims = len(sums), space.tree_dims
    covariances = Covariances(np.empty(count, np.int64), np.empty((count, dims)), np.empty((count, dims, dims)))
    get_kernel(convert_sums_to_covariances)(sums, dims, *covariances)
    if isinstance(space, Sphere):
        return _project_to_tangent_planes(space, covariances)
    return covariances._replace(means=space.embed_points(covariances.means))


def _project_to_tangent_planes(space: Sphere, covariances: Covariances) -> Covariances:
    """Convert those of unit vectors to the mean's direction, and the covariance in its tangent plane."""
    matrices = np.empty((len(covariances.counts), 2, 2))
    get_kernel(project_covariances)(
        covariances.means, covariances.matrices, space.latitude_axis, space.radius, matrices
    )
    x, y, z = covariances.means.T.copy()
    latitude, longitude = np.degrees(np.arctan2(z, np.sqrt(x * x + y * y))), np.degrees(np.arctan2(y, x))
    angles = (longitude % 360, latitude) if space.latitude_axis else (latitude, longitude)
    return Covariances(covariances.counts, np.column_stack(angles), matrices)


def _compute_smallest_eigenvectors(covariances: Covariances) -> tuple[Array]:
    (count, dims), normals = covariances.means.shape, np.empty_like(covariances.means)
    arguments = (covariances.matrices, dims, np.empty(eigenvectors.get_scratch_size(dims)), normals)
    first_slice_size = max(eigenvectors.BATCH_SIZE, (1 << 22) // dims**3)
    threads.run_kernel_in_slices(get_kernel(eigenvectors.compute_normals), arguments, count, 1, first_slice_size)
    return (normals,)
