"""Validation of shapely polygons, and their transformation to an index's reference system."""

from collections.abc import Iterable

import numpy as np

from ..runtime.extras import require_extra
from ..spaces import Euclidean, LatLon, RaDec
from ..store.layout import Array
from ..type_aliases import Geometries
from .crs import (
    Frame,
    convert_geometry_points,
    describe_crs,
    is_geographic,
    needs_transformation,
    normalize_crs,
    parse_crs,
)

with require_extra("geo", "a polygon query"):
    import shapely as shapely

_POLYGON_TYPES = [shapely.GeometryType.MISSING, shapely.GeometryType.POLYGON, shapely.GeometryType.MULTIPOLYGON]
# An edge that is straight in one system is curved in another, so it is densified. A segment of 1 km deviates
# by a few centimeters. A very large polygon gets longer segments, which bounds their number.
_SEGMENT_METERS, _EARTH_RADIUS_METERS, _MAX_SEGMENTS_PER_EXTENT = 1000, 6.371e6, 1000


def convert_polygons(geometries: Geometries, frame: Frame) -> Array:
    """Return a flat array of polygons, multipolygons, empty geometries and None, in a two-axis `frame`."""
    if hasattr(geometries, "active_geometry_name"):  # a GeoDataFrame
        geometries = geometries.geometry  # type: ignore[union-attr]
    crs = normalize_crs(getattr(geometries, "crs", None))
    if isinstance(geometries, str | bytes | dict) or not isinstance(geometries, Iterable):
        geometries = [geometries]
    polygons = np.asarray(geometries if hasattr(geometries, "__array__") else list(geometries), object)
    if polygons.ndim != 1:
        raise ValueError(f"the polygons must be a flat list of geometries, not of the shape {polygons.shape}")
    if not (is_geometry := shapely.is_valid_input(polygons)).all():
        index = int(is_geometry.argmin())
        raise TypeError(
            f"polygon {index} is a {type(polygons[index]).__name__}, not a shapely geometry or None; "
            "convert it with shapely.from_wkt, from_wkb or from_geojson"
        )
    if len(non_polygons := _find_non_polygons(polygons)):
        raise TypeError(
            f"polygon {non_polygons[0]} is a {polygons[non_polygons[0]].geom_type}, not a Polygon or "
            f"MultiPolygon; remove it, or {_suggest_buffer(crs, frame)}"
        )
    if crs is None:
        return polygons
    convert_geometry_points(np.empty((0, 2)), crs, frame, "polygons")  # raises if `crs` is incompatible
    is_transformed = needs_transformation(Frame(Euclidean.name, 2, crs), frame)
    return _transform_polygons(polygons, crs, frame) if is_transformed else polygons


def _find_non_polygons(geometries: Array) -> Array:
    """Return the indices of the geometries that are neither polygons, multipolygons, empty nor None."""
    indices = np.flatnonzero(~np.isin(shapely.get_type_id(geometries), _POLYGON_TYPES))
    return indices[~shapely.is_empty(geometries[indices])]


def _suggest_buffer(crs: str | None, frame: Frame) -> str:
    if frame.space == RaDec.name:
        return "pass its vertices to query_radius"
    if is_geographic(crs or frame.effective_crs):
        return (
            "buffer it in a projected system, since a distance in degrees varies with direction: "
            "series.to_crs(series.estimate_utm_crs()).buffer(meters) for a GeoSeries"
        )
    return "give it an area with shapely.buffer, whose distance is in the unit of its coordinates"


def find_invalid_polygons(geometries: Array) -> Array:
    """Return a mask of the geometries that are invalid, or are not polygons."""
    is_invalid = ~_check_validity(geometries)
    is_invalid[_find_non_polygons(geometries)] = True
    return is_invalid


def _check_validity(geometries: Array) -> Array:
    with np.errstate(invalid="ignore"):
        return np.asarray(shapely.is_valid(geometries) | shapely.is_missing(geometries))


def _transform_polygons(polygons: Array, crs: str, frame: Frame) -> Array:
    require_valid(polygons, np.arange(len(polygons)))
    unit = parse_crs(crs).axis_info[0].unit_conversion_factor  # radians or meters
    segment_length = _SEGMENT_METERS / unit / (_EARTH_RADIUS_METERS if is_geographic(crs) else 1)
    min_lengths = _get_extents(polygons).max(axis=1) / _MAX_SEGMENTS_PER_EXTENT
    densified = shapely.segmentize(polygons, np.fmax(segment_length, min_lengths))
    east_first = slice(None, None, -1 if frame.space == LatLon.name else 1)
    transformed = shapely.transform(
        densified, lambda xy: convert_geometry_points(xy, crs, frame, "polygons")[:, east_first]
    )
    is_broken = ~_check_validity(transformed)
    if is_geographic(frame.effective_crs):
        for index in np.flatnonzero(_get_extents(transformed)[:, 0] > 180):
            rings = shapely.get_rings(shapely.get_parts(transformed[index]))
            is_broken[index] |= any(np.abs(np.diff(ring.xy[0])).max() > 180 for ring in rings)
    if is_broken.any():
        raise ValueError(
            f"polygon {is_broken.argmax()} does not stay whole in {describe_crs(str(frame.effective_crs))}: "
            "it may cross a pole, the antimeridian or the edge of that system; clip it first"
        )
    return np.asarray(transformed)


def _get_extents(polygons: Array) -> Array:
    bounds = shapely.bounds(polygons)
    with np.errstate(invalid="ignore"):
        return np.asarray(bounds[:, 2:] - bounds[:, :2])


def require_valid(polygons: Array, indices: Array) -> None:
    """Raise ValueError if any of `polygons[indices]` is invalid."""
    is_valid = _check_validity(polygons[indices])
    if not is_valid.all():
        index = indices[is_valid.argmin()]
        raise ValueError(
            f"polygon {index} is not valid: {shapely.is_valid_reason(polygons[index])}; "
            "repair it with shapely.make_valid"
        )
