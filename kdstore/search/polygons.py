"""The points in polygons. Kernels classify those that are far from every edge, and shapely tests the rest."""

import copy
import functools
import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..compiler import get_kernel
from ..inputs.axis_names import infer_axis
from ..inputs.crs import Frame
from ..inputs.polygons import convert_polygons, require_valid, shapely
from ..kernels.embedding import MAX_LONGITUDE
from ..kernels.search.point_in_polygon import RECORD_SIZE, EdgeIndex, build_edge_index
from ..kernels.search.polygon_validity import HOLES, SHELLS, UNKNOWN, check_polygons
from ..kernels.search.polygons import SCRATCH_SIZE, PolygonCollector, PolygonImages
from ..kernels.simd import LANES
from ..results import RegionHits
from ..runtime import threads
from ..runtime.progress import Progress, open_progress
from ..spaces import Space, Sphere
from ..store.layout import Array
from ..type_aliases import Geometries
from . import lookup
from .boxes import SegmentBoxes, collect_hits, compute_extent, make_boxes, sort_hits
from .index_view import IndexView
from .segment_reader import SegmentReader

_MAX_PERIODS = 16  # that a polygon may span on an axis that wraps
_EXACT_TEST_CHUNK = 1 << 16  # points at a time
_MARGIN = 2.0**-50  # above the rounding of a shifted coordinate


class _PolygonBatch(NamedTuple):
    index_view: IndexView
    polygons: Array
    edge_index: EdgeIndex
    images: PolygonImages
    axes: list[int]  # the coordinates that are x and y


def query_polygons(
    index_view: IndexView, geometries: Geometries, workers: int, progress: Progress | bool | None
) -> RegionHits:
    segment, workers = index_view.first_view.segment, threads.resolve_thread_count(workers)
    space, axes = segment.space, _find_plane_axes(segment)
    names = segment.header.names and [segment.header.names[axis] for axis in axes]
    polygons = convert_polygons(
        geometries, Frame(space.name, 2, segment.header.crs, None if space.is_sphere else names)
    )
    with open_progress(progress) as callback:
        edge_index, bounds = _build_outlines(polygons, workers), shapely.bounds(polygons).reshape(-1, 2, 2)
        _require_on_sphere(space, bounds)
        images = _make_images(space, axes, bounds, compute_extent(index_view.reader, space))
        search_segment = functools.partial(
            _search_polygons, _PolygonBatch(index_view, polygons, edge_index, images, axes)
        )
        boxes = make_boxes(space, _make_intervals(axes, bounds, images))
        ids, offsets = collect_hits(index_view, boxes, workers, callback, search_segment)
        first_images = np.searchsorted(images.polygons, np.arange(len(polygons) + 1))
        hits = sort_hits(RegionHits(ids, offsets[first_images]), workers)
    periods = [space.get_period(axis) or np.inf for axis in axes]
    return _remove_duplicates(hits) if (np.diff(bounds, axis=1) * (1 + 1e-9) >= periods).any() else hits


def _find_plane_axes(segment: SegmentReader) -> list[int]:
    """Return the axes that are x and y: by their names, or else the first two."""
    space = segment.space
    if isinstance(space, Sphere):
        return [1 - space.latitude_axis, space.latitude_axis]
    if space.dims < 2:
        raise ValueError("polygons need an index with at least two coordinates; use query_boxes")
    directions = [axis and axis.direction for axis in map(infer_axis, segment.header.names or ())]
    if directions.count("east") == directions.count("north") == 1:
        return [directions.index("east"), directions.index("north")]
    return [0, 1]


def _build_outlines(polygons: Array, workers: int) -> EdgeIndex:
    """Raises ValueError for an invalid polygon."""
    counts = shapely.get_num_coordinates(polygons)
    starts = np.concatenate([[0], np.cumsum(counts, dtype=np.int64)])
    is_polygon = shapely.get_type_id(polygons) == shapely.GeometryType.POLYGON
    has_one_ring = is_polygon & (shapely.get_num_interior_rings(polygons) == 0)
    is_ring_end = np.zeros(starts[-1], np.uint8)
    is_ring_end[starts[1:][counts > 0] - 1] = 1
    # Extracting rings copies them, so only polygons with several are split.
    has_holes, (multipolygons,) = is_polygon & ~has_one_ring, (~is_polygon).nonzero()
    parts, part_owners = shapely.get_parts(polygons[multipolygons], return_index=True)
    for is_selected, geometries in ((has_holes, polygons[has_holes]), (~is_polygon, parts)):
        if len(geometries):
            lengths = shapely.get_num_coordinates(shapely.get_rings(geometries))
            is_ring_end[
                np.flatnonzero(is_selected.repeat(counts))[np.cumsum(lengths[lengths > 0], dtype=np.int64) - 1]
            ] = 1

    records = [-(-max(len(is_ring_end), 1) // LANES)]
    while records[-1] > 1:
        records.append(-(-records[-1] // LANES))
    levels = np.cumsum([0, *records])
    edge_index = EdgeIndex(shapely.get_coordinates(polygons), starts, np.empty(levels[-1] * RECORD_SIZE), levels)
    get_kernel(build_edge_index)(edge_index, is_ring_end)

    check_codes = np.where(is_polygon, HOLES, SHELLS).astype(np.uint8)
    check_codes[multipolygons[part_owners[shapely.get_num_interior_rings(parts) > 0]]] = UNKNOWN
    threads.run_kernel_in_slices(
        get_kernel(check_polygons), (edge_index, is_ring_end, check_codes), len(check_codes), workers, 256
    )
    _require_valid(polygons, np.flatnonzero(check_codes == UNKNOWN), workers)
    return edge_index


def _require_valid(polygons: Array, polygon_indices: Array, workers: int) -> None:
    def make_worker() -> Callable[[int, int], None]:
        return lambda start, stop: require_valid(polygons, polygon_indices[start:stop])

    try:
        with warnings.catch_warnings():  # overlapping threads would leave shapely's filter installed
            threads.run_in_slices(0, len(polygon_indices), make_worker, workers)
    except ValueError:
        require_valid(polygons, polygon_indices)  # to name the first, whichever thread failed
        raise


def _require_on_sphere(space: Space, bounds: Array) -> None:
    """A buffer may extend past a pole, so only polygons wholly beyond one are rejected."""
    if not isinstance(space, Sphere):
        return
    (west, south), (east, north) = bounds.transpose(1, 2, 0)
    is_outside = (south > 90) | (north < -90) | (west < -MAX_LONGITUDE) | (east > MAX_LONGITUDE)
    if is_outside.any():
        polygon_index, latitude_axis = int(is_outside.argmax()), space.latitude_axis
        raise ValueError(
            f"polygon {polygon_index}, with the bounds {tuple(bounds[polygon_index].ravel().tolist())}, "
            "is off the sphere; "
            f"x must be the {space.axes[1 - latitude_axis].title} "
            f"and y the {space.axes[latitude_axis].title}, in degrees"
        )


def _make_images(space: Space, axes: list[int], bounds: Array, extent: Array) -> PolygonImages:
    """Return the periodic copies that overlap `extent`, in order of polygon. An empty polygon has none."""
    polygons = np.flatnonzero(~np.isnan(bounds[:, 0, 0]) & (extent[0, 0] <= extent[1, 0]))
    shifts = np.zeros((len(polygons), 2))
    for plane_axis, axis in enumerate(axes):
        if (period := space.get_period(axis)) is None:
            continue
        (low, high), (minimum, maximum) = bounds[polygons, :, plane_axis].T, extent[:, axis]
        if (is_too_wide := high - low > _MAX_PERIODS * period).any():
            raise ValueError(
                f"polygon {polygons[is_too_wide.argmax()]} spans more than {_MAX_PERIODS} periods "
                f"of axis {axis}; is it in the index's units?"
            )
        first_shift = np.ceil((low - maximum) / period - 1e-6)
        counts = (np.floor((high - minimum) / period + 1e-6) - first_shift + 1).clip(0).astype(np.int64)
        polygons, shifts = polygons.repeat(counts), shifts.repeat(counts, axis=0)
        shifts[:, plane_axis] = (first_shift.repeat(counts) + _concatenate_ranges(counts)) * period
    return PolygonImages(polygons, shifts)


def _concatenate_ranges(counts: Array) -> Array:
    """Concatenate `arange(count)` for each of `counts`."""
    return np.arange(counts.sum()) - (np.cumsum(counts) - counts).repeat(counts)


def _make_intervals(axes: list[int], bounds: Array, images: PolygonImages) -> Array:
    intervals = np.empty((len(images.polygons), max(axes) + 1, 1, 2))
    intervals[...] = -np.inf, np.inf
    for plane_axis, axis in enumerate(axes):
        ends, shifts = (bounds[:, :, plane_axis].take(images.polygons, axis=0), images.shifts[:, plane_axis, None])
        if shifts.any():
            ends = ends - shifts + (np.abs(ends) + np.abs(shifts)) * [-_MARGIN, _MARGIN]
        intervals[:, axis, 0] = ends
    return intervals


def _search_polygons(batch: _PolygonBatch, search: SegmentBoxes) -> RegionHits:
    images = PolygonImages(*(field.take(search.box_indices, axis=0) for field in batch.images))
    x_axis, y_axis = (search.boxes.first_axis + axis for axis in batch.axes)
    uncertain_counts = np.empty(len(search.box_indices), np.int64)
    make_collector = functools.partial(PolygonCollector, batch.edge_index, images, x_axis, y_axis, uncertain_counts)
    ids, offsets = hits = search.list_ids(make_collector, SCRATCH_SIZE)
    if not uncertain_counts.any():
        return hits
    queries = np.arange(len(uncertain_counts)).repeat(uncertain_counts)
    hit_indices = offsets[queries + 1] - 1 - _concatenate_ranges(uncertain_counts)
    is_inside = np.empty(len(queries), bool)

    def test_hits(start: int, stop: int) -> None:
        for offset in range(start, stop, _EXACT_TEST_CHUNK):
            chunk = slice(offset, min(offset + _EXACT_TEST_CHUNK, stop))
            chunk_images = PolygonImages(*(field[queries[chunk]] for field in images))
            is_inside[chunk] = _test_exactly(batch, ids[hit_indices[chunk]], chunk_images)

    threads.run_in_slices(0, len(queries), lambda: test_hits, search.workers, 4096)
    return _remove_hits(hits, np.sort(hit_indices[~is_inside]))


def _test_exactly(batch: _PolygonBatch, ids: Array, images: PolygonImages) -> Array:
    space, points = (batch.index_view.first_view.segment.space, lookup.read_points(batch.index_view.reader, ids))
    points = (points if space.is_sphere else space.embed_points(points))[:, batch.axes] + images.shifts
    polygon_indices, inverse = np.unique(images.polygons, return_inverse=True)
    # Preparing changes a geometry, and a prepared one is not safe to share between threads.
    prepared = np.array([copy.copy(polygon) for polygon in batch.polygons[polygon_indices]], object)
    shapely.prepare(prepared)
    return np.asarray(shapely.intersects_xy(prepared[inverse], *points.T))


def _remove_hits(hits: RegionHits, hit_indices: Array) -> RegionHits:
    """`hit_indices` are ascending."""
    if not len(hit_indices):
        return hits
    return RegionHits(np.delete(hits.ids, hit_indices), hits.offsets - np.searchsorted(hit_indices, hits.offsets))


def _remove_duplicates(hits: RegionHits) -> RegionHits:
    """A polygon that spans a whole period can contain a point twice."""
    hit_indices = np.flatnonzero(hits.ids[1:] == hits.ids[:-1]) + 1
    return _remove_hits(hits, hit_indices[~np.isin(hit_indices, hits.offsets)])
