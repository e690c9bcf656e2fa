"""Sorts a batch of queries spatially, so that consecutive queries read the same leaves."""

import functools
import itertools
import math

import numpy as np

from ..compiler import get_kernel
from ..kernels.search.query_order import compute_morton_codes, find_start_leaves
from ..kernels.search.traversal import QUERY_BITS, PointProbes
from ..runtime import threads
from ..store.arrays import Arrays
from ..store.layout import Array

FROM_ROOT = -1 << QUERY_BITS  # in a query order, the start leaf of a query that has none


def estimate_trimmed_box(coordinates: Array) -> tuple[list[float], list[float]]:
    """Return the lows and highs of a sample of the queries, without its outliers."""
    sample = np.sort(coordinates[:: len(coordinates) // 128 | 1].T)
    return sample[:, 2].tolist(), sample[:, -3].tolist()


def sort_in_morton_order(
    coordinates: Array, first_query: int, lows: list[float], highs: list[float], workers: int
) -> PointProbes:
    """The grid has cubic cells, and is twice as wide as the box from `lows` to `highs`."""
    count, dims = coordinates.shape
    width, cell_count = (max(high - low for low, high in zip(lows, highs)), 1 << min((63 - QUERY_BITS) // dims, 21))
    width = width if 1e-280 < width < math.inf else 1.0
    origins_and_scales = (value for low in lows for value in (low - width / 2, cell_count / (2 * width)))
    probes = PointProbes(coordinates, dims, first_query, np.empty(count, np.int64))
    arguments = (probes, np.array([*origins_and_scales, cell_count - 1]), _get_bit_spread_table(dims))
    threads.run_kernel_in_slices(get_kernel(compute_morton_codes), arguments, count, workers, 1 << 12)
    _sort_in_parallel(probes.query_order, workers)
    return probes


@functools.cache
def _get_bit_spread_table(dims: int) -> Array:
    return np.array([sum((value >> bit & 1) << (bit * dims) for bit in range(7)) for value in range(128)])


def sort_by_start_leaf(arrays: Arrays, probes: PointProbes, workers: int, *, is_sequential: bool) -> None:
    """Add its start leaf to each entry of `probes.query_order`, and sort those."""
    cuts, axes = arrays.get_array("cuts", is_sequential), arrays.get_array("axes", is_sequential)
    arguments = (cuts, axes, arrays.header.depth, probes)
    threads.run_kernel_in_slices(get_kernel(find_start_leaves), arguments, len(probes.query_order), workers, 1 << 14)
    _sort_in_parallel(probes.query_order, workers)


def _sort_in_parallel(keys: Array, workers: int) -> None:
    """Each thread sorts one slice. The keys are partitioned first, unless they almost are already."""
    thread_count = min(threads.resolve_thread_count(workers), len(keys) >> 15) if len(keys) >> 16 else 1
    edges = [len(keys) * index // thread_count for index in range(thread_count + 1)]
    if thread_count > 1:
        sample = keys[:: len(keys) >> 8]
        slice_indices = sample.argsort() * thread_count // len(sample)
        if np.count_nonzero(slice_indices[1:] != slice_indices[:-1]) > len(sample) // 4:
            keys.partition(edges[1] if thread_count == 2 else edges[1:-1])
    threads.run_for_each(itertools.pairwise(edges), lambda ends: keys[slice(*ends)].sort(), thread_count)


def to_float64(rows: Array, workers: int) -> Array:
    """Return `rows` as a contiguous, aligned float64 array."""
    if rows.dtype == np.float64 and rows.flags.c_contiguous and rows.flags.aligned:
        return rows
    converted = np.empty(rows.shape)
    threads.run_kernel_in_slices(
        lambda start, stop: np.copyto(converted[start:stop], rows[start:stop]), (), len(rows), workers, 1 << 14
    )
    return converted
