"""Kernel density estimation: a sum over all segments, divided by the total weight and kernel integral."""

import math
import numbers
from typing import TYPE_CHECKING

import numpy as np

from ..kernels.array_types import EMPTY_FLOAT64
from ..kernels.columns import Column
from ..kernels.search import density as kernels
from ..kernels.search.density import DensityCollector, DensityKernel, PointWeights
from ..kernels.search.metrics import MAX_SCORE
from ..kernels.search.traversal import QUERY_MASK, PointProbes, ScoreLimits, SearchContext
from ..runtime.progress import Progress, ProgressCounter, open_progress
from ..store.columns import COLUMN_ARRAYS, find_column, locate_column
from ..store.layout import TEXT, Array, get_column_array_name
from ..type_aliases import Distance
from . import executor, query_order
from .index_view import IndexView
from .predicates import NO_PREDICATES
from .query_batch import QueryBatch
from .repeated_queries import find_distinct_queries
from .segment_reader import SegmentReader

if TYPE_CHECKING:
    from numpy.typing import NDArray

_FUNCTION_CODES = {
    "gaussian": kernels.GAUSSIAN,
    "tophat": kernels.TOPHAT,
    "epanechnikov": kernels.EPANECHNIKOV,
    "exponential": kernels.EXPONENTIAL,
    "linear": kernels.LINEAR,
    "cosine": kernels.COSINE,
}
_CONSTANT_KERNEL = DensityKernel(kernels.TOPHAT, 0.0, MAX_SCORE, False)
_UNWEIGHTED = PointWeights(Column(0, 0, 0, 0, 0), NO_PREDICATES.id_runs)
_ROUNDING_ERROR = 2.0**-54  # relative, of a float64 sum
_MIN_BANDWIDTH, _MAX_BANDWIDTH = 1e-150, 1e150  # so that the square fits in float64
_CHUNK_COORDINATE_COUNT = 1 << 20  # which bounds the working memory
_MIN_SORTED_QUERIES = 1024  # for sorting by start leaf to save more than it costs


def estimate_density(
    index_view: IndexView,
    queries: QueryBatch,
    bandwidth: Distance,
    kernel_name: str,
    weights: str | None,
    rtol: float,
    progress: Progress | bool | None,
) -> NDArray[np.float64]:
    segment, index_view = queries.view.segment, index_view.add_conditions_from(queries.view)
    bandwidth = segment.converter.distance(bandwidth, "bandwidth")
    kernel = _make_kernel(queries, kernel_name, bandwidth, rtol)
    _check_weights(segment, weights)
    # Half of the error may come from the truncated tail, and a quarter from approximated subtrees.
    total_weight = _compute_total_weight(index_view, queries, weights)
    tail_tolerance = max(rtol / (2 + 2 * rtol), _ROUNDING_ERROR) / total_weight if total_weight else 0.0
    subtree_tolerance = rtol / 2 if rtol or kernel.function_code == kernels.TOPHAT else -1
    count, chunk_size = len(queries.rows), max(1, _CHUNK_COORDINATE_COUNT // queries.metric.dims)
    means = np.zeros(count)
    with open_progress(progress) as callback:
        sum_counter, weight_counter = (
            ProgressCounter(callback, stage, count) if callback else None for stage in ("summing", "weighing")
        )
        for start in range(0, count, chunk_size):
            chunk = _DensityChunk(index_view, queries.slice_rows(start, start + chunk_size), weights)
            sums = chunk.compute_sums(kernel, tail_tolerance, subtree_tolerance, sum_counter)
            totals = chunk.compute_sums(_CONSTANT_KERNEL, 0, 0, weight_counter) if queries.conditions else total_weight
            np.divide(sums, totals, out=means[start : start + chunk_size], where=sums > 0)
    # In high dimensions the integral alone may overflow float64.
    exponent, fraction = divmod(-_compute_log2_integral(kernel.function_code, segment.space.dims, bandwidth), 1)
    return np.ldexp(means * 2**fraction, int(exponent)).reshape(queries.shape)[()]


def _make_kernel(queries: QueryBatch, name: str, bandwidth: float, rtol: float) -> DensityKernel:
    if not isinstance(name, str) or name not in _FUNCTION_CODES:
        raise ValueError(f"kernel must be one of {', '.join(map(repr, _FUNCTION_CODES))}, not {name!r}")
    if not _MIN_BANDWIDTH <= bandwidth <= _MAX_BANDWIDTH:
        raise ValueError(f"bandwidth must be positive, from {_MIN_BANDWIDTH:g} to {_MAX_BANDWIDTH:g}, not {bandwidth}")
    if not isinstance(rtol, numbers.Real) or not 0 <= rtol < math.inf:
        raise ValueError(f"rtol must be a finite number from 0 up, not {rtol!r}")
    code, max_decay = _FUNCTION_CODES[name], kernels.MAX_EXPONENT * math.log(2)
    cutoffs = {kernels.GAUSSIAN: bandwidth * math.sqrt(2 * max_decay), kernels.EXPONENTIAL: bandwidth * max_decay}
    radius = cutoffs.get(code, math.nextafter(bandwidth, 0))
    support = queries.view.segment.make_limits(queries.metric, radius, (), "bandwidth").shared
    return DensityKernel(code, 1 / bandwidth**2, support, bool(rtol >= 8 * kernels.APPROXIMATION_ERROR))


def _compute_log2_integral(code: int, dims: int, bandwidth: float) -> float:
    """The integral is over Euclidean space, of a kernel that is 1 at its center."""
    if code == kernels.GAUSSIAN:
        return dims * math.log2(math.sqrt(2 * math.pi) * bandwidth)
    log2_volume = dims * math.log2(math.sqrt(math.pi) * bandwidth) - math.lgamma(dims / 2 + 1) / math.log(2)
    if code == kernels.EXPONENTIAL:
        return log2_volume + math.lgamma(dims + 1) / math.log(2)
    # The cosine's Taylor series, with each power's mean over the ball.
    terms = ((-(math.pi**2) / 4) ** n / math.factorial(2 * n) * dims / (dims + 2 * n) for n in range(14))
    means = {kernels.EPANECHNIKOV: 2 / (dims + 2), kernels.LINEAR: 1 / (dims + 1), kernels.COSINE: math.fsum(terms)}
    return log2_volume + math.log2(means.get(code, 1))


def _check_weights(segment: SegmentReader, name: str | None) -> None:
    if name is None:
        return
    if not isinstance(name, str):
        raise TypeError(f"weights must be the name of a column, not {type(name).__name__}")
    column_type = find_column(segment.arrays, name)[1].type
    if column_type == TEXT or column_type.startswith("datetime"):
        raise TypeError(f"the column {name!r} holds {column_type}, so it cannot give weights")


def _compute_total_weight(index_view: IndexView, queries: QueryBatch, name: str | None) -> float:
    if name is None:
        return index_view.size
    cache = {} if index_view.conditions else index_view.first_view.segment.column_cache
    if ("weight", name) not in cache:
        origin = queries._replace(rows=np.zeros((1, queries.rows.shape[1])), conditions=())
        cache["weight", name] = (
            _DensityChunk(index_view, origin, name).compute_sums(_CONSTANT_KERNEL, 0, 0, None).item()
        )
    if not math.isfinite(total := cache["weight", name]):
        raise ValueError(
            f"the column {name!r} has a negative or infinite weight; leave those points out with a view, "
            f"such as index.where({name!r}, '>=', 0)"
        )
    return float(total)


def _locate_weights(segment: SegmentReader, name: str) -> PointWeights:
    arrays, column_index = segment.arrays, find_column(segment.arrays, name)[0]
    arrays.prefetcher.fetch_arrays(get_column_array_name(column_index, suffix) for suffix in COLUMN_ARRAYS)
    return PointWeights(locate_column(arrays, name), segment.id_map.column_runs)


class _DensityChunk:
    """Each query starts at the root of every segment in order, so that no sum depends on other queries."""

    def __init__(self, index_view: IndexView, queries: QueryBatch, weights: str | None) -> None:
        coordinates, self._query_count = queries.embed_rows(), len(queries.rows)
        queries.check_coordinates(coordinates)
        self._inverse: Array | slice = slice(None)  # each query's position among the distinct ones
        if groups := find_distinct_queries(queries, EMPTY_FLOAT64):
            distinct, self._inverse = groups
            queries, coordinates = queries.select_rows(distinct), coordinates[distinct]
        self._index_view, self._queries, self._weights = index_view, queries, weights
        (count, dims), arrays = coordinates.shape, queries.view.segment.arrays
        self._probes = PointProbes(coordinates, dims, 0, order := np.arange(count))
        if count >= _MIN_SORTED_QUERIES * arrays.prefetcher.scan_cost_factor:
            query_order.sort_by_start_leaf(arrays, self._probes, queries.workers, is_sequential=False)
        order[:] = order & QUERY_MASK | query_order.FROM_ROOT

    def compute_sums(
        self, kernel: DensityKernel, tail_tolerance: float, subtree_tolerance: float, counter: ProgressCounter | None
    ) -> Array:
        queries, probes, count = self._queries, self._probes, len(self._queries.rows)
        sums, segment_count = np.zeros(count), len(self._index_view.reader.segments)
        subtree_tolerance = subtree_tolerance if self._weights is None else -1
        for segment_index, view in enumerate(self._index_view.iter_views()):
            segment = view.segment
            weights = _UNWEIGHTED if self._weights is None else _locate_weights(segment, self._weights)
            view.get_mask()  # a search with predicates would add in another order
            row_filter = view.get_filter(count, queries.conditions)
            if kernel is _CONSTANT_KERNEL:
                context = SearchContext(segment.arrays.trees[True], queries.metric, row_filter)
            else:
                limits, is_sequential = (
                    ScoreLimits(kernel.support, EMPTY_FLOAT64),
                    segment.arrays.is_sequential(64 * count),
                )
                context = executor.prepare_context(
                    segment, queries.metric, row_filter, probes, range(count), limits, is_sequential=is_sequential
                )
            initial_sums, sums = sums, np.empty(count)
            collector = DensityCollector(kernel, weights, tail_tolerance, subtree_tolerance, initial_sums, sums)
            work_units = (self._query_count + segment_index) // segment_count  # they sum to the query count
            executor.run_with_progress(
                context, probes, collector, kernels.SCRATCH_SIZE, queries.workers, counter, work_units
            )
        return sums[self._inverse]
