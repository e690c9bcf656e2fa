"""Coordinate reference systems: points are transformed into an index's, or rejected.

Whatever axis order a system defines, `latlon` has north first and any other space has east first, as
geometries do. Numbers that declare no system are assumed to be in the index's, and latitudes and longitudes
default to WGS 84. pyproj is imported only for a system other than WGS 84.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ..runtime.extras import require_extra
from ..spaces import Euclidean, LatLon, RaDec
from ..store.layout import Array
from .axis_names import get_default_axis_names, infer_axis, require_same_order
from .units import parse_unit

if TYPE_CHECKING:
    from pyproj import CRS, Transformer

type Conversion = Callable[[Array], Array]

WGS84 = "EPSG:4326"
_EARTH_RADII = (6.3e6, 6.45e6)  # meters; Venus has 6.05e6
_UNIT_TOLERANCE = 1e-5  # the international and US survey feet differ by 2e-6, and surveys mix them
_cache = functools.lru_cache(64)


class Frame(NamedTuple):
    """The meaning of the columns of an array of points."""

    space: str
    dims: int
    crs: str | None = None
    names: Sequence[str] | None = None
    units: Sequence[str | None] | None = None  # of a Euclidean index without a `crs`

    @property
    def effective_crs(self) -> str | None:
        return self.crs or (WGS84 if self.space == LatLon.name else None)


def import_pyproj() -> ModuleType:
    with require_extra("geo", "a coordinate reference system"):
        import pyproj
    return pyproj


@_cache
def parse_crs(text: str) -> CRS:
    pyproj = import_pyproj()
    try:
        return pyproj.CRS(text)
    except pyproj.exceptions.CRSError:
        raise ValueError(f"{text[:80]!r} is not a coordinate reference system that PROJ knows") from None


def normalize_crs(crs: object) -> str | None:
    """Return the stored form of anything that pyproj reads: its authority code, or else WKT."""
    if crs is None or isinstance(crs, str):
        return WGS84 if crs in (WGS84, "OGC:CRS84") else _canonicalize_crs(crs) if crs else None
    if isinstance(crs, int | np.integer):
        return normalize_crs(f"EPSG:{crs}")
    return normalize_crs(import_pyproj().CRS.from_user_input(crs).srs)


@_cache
def _canonicalize_crs(text: str) -> str | None:
    crs = parse_crs(text)
    if crs.name.startswith("Undefined"):  # GeoPackage's placeholder for no system
        return None
    if code := crs.to_json_dict().get("id"):
        with contextlib.suppress(ValueError):
            if parse_crs(identifier := f"{code['authority']}:{code['code']}").equals(crs, ignore_axis_order=True):
                return WGS84 if identifier == "OGC:CRS84" else identifier
    return crs.to_wkt()


def describe_crs(text: str) -> str:
    name = parse_crs(text).name
    return f"{name!r} ({text})" if len(text) < 24 else repr(name)


def unbind_crs(crs: CRS) -> CRS:
    """Return `crs` without the transformation to WGS 84 that some writers attach."""
    return crs.source_crs if crs.is_bound and crs.source_crs else crs


def are_equal(left: CRS, right: CRS) -> bool:
    """Whether two systems are equivalent, however they are written."""
    if left.equals(right, ignore_axis_order=True):
        return True
    left_base, right_base = unbind_crs(left), unbind_crs(right)
    # Both tests ignore a datum shift such as +towgs84, and `to_epsg` is only a best match.
    is_candidate = (
        left_base.equals(right_base, ignore_axis_order=True) or (left_base.to_epsg() or -1) == right_base.to_epsg()
    )
    return is_candidate and _is_identity_transformation(left, right)


def _is_identity_transformation(source: CRS, target: CRS) -> bool:
    pyproj = import_pyproj()
    try:
        with _disable_network():
            transformer = pyproj.Transformer.from_crs(source, target, always_xy=True)
    except pyproj.exceptions.ProjError:
        return False
    return bool(transformer.definition.startswith("proj=noop"))


def get_axis_unit(text: str, axis: int, declared_unit: object = None) -> str:
    """Return the unit of x, y or z in a reference system, or `declared_unit` if it means the same."""
    crs = parse_crs(text)
    if crs.is_geographic and axis < 2:
        scale = math.degrees(crs.axis_info[0].unit_conversion_factor)
        return "deg" if math.isclose(scale, 1) else f"{scale!r} deg"
    scale = _get_height_unit(crs) if axis == 2 else crs.axis_info[0].unit_conversion_factor
    if _is_same_unit(parse_unit(str(declared_unit)).meters or 0, scale):
        return str(declared_unit)
    return f"{scale!r} m"


def is_geographic(text: str | None) -> bool:
    return text is not None and (text == WGS84 or parse_crs(text).is_geographic)


def is_geocentric(text: str | None) -> bool:
    return text is not None and text != WGS84 and parse_crs(text).is_geocentric


@_cache
def get_stored_crs(space: str, text: str | None) -> str | None:
    """Return the system in which `space` stores points from `text`. `latlon` needs degrees from Greenwich."""
    if text and space == RaDec.name:
        raise ValueError(f"the space 'radec' is the sky, so it cannot hold points in {describe_crs(text)}")
    if text is None or text == WGS84 or space != LatLon.name:
        return text
    crs = _get_horizontal_crs(parse_crs(text))
    if crs.ellipsoid and not _EARTH_RADII[0] < crs.ellipsoid.semi_major_metre < _EARTH_RADII[1]:
        raise ValueError(
            f"{describe_crs(text)} is not on the Earth, whose radius the latlon space uses; "
            "project the points, or pass `space='euclidean'` for planar distances"
        )
    crs = unbind_crs(crs)
    is_greenwich_degrees = (
        crs.is_geographic
        and not crs.is_derived
        and not (crs.prime_meridian and crs.prime_meridian.longitude)
        and all(math.isclose(axis.unit_conversion_factor, math.radians(1)) for axis in crs.axis_info)
    )
    return text if is_greenwich_degrees else WGS84


def require_one_unit(text: str | None) -> None:
    """Raise ValueError if the system's heights are in another unit than its x and y."""
    if text is None:
        return
    crs = parse_crs(text)
    if crs.is_geographic or not _is_same_unit(crs.axis_info[0].unit_conversion_factor, _get_height_unit(crs)):
        raise ValueError(
            f"{describe_crs(text)} has x and y in another unit than z, so distances are undefined. "
            "Project the points, or pass `coords=['x', 'y']`, which keeps z as a column"
        )


def validate_frame(frame: Frame) -> None:
    """Raise ValueError if the reference system cannot describe the coordinates of a new index."""
    if frame.dims not in (2, 3):
        raise ValueError(f"a reference system describes 2 or 3 coordinates, not {frame.dims}")
    if frame.space == Euclidean.name:
        require_same_order(get_default_axis_names(frame.space, frame.dims), frame.names, "points")
        if frame.dims == 3:
            require_one_unit(frame.crs)
    elif get_stored_crs(frame.space, frame.crs) != frame.crs:
        raise ValueError(f"the latlon space needs degrees from Greenwich, which {describe_crs(str(frame.crs))} lacks")


def require_same_crs(left: str, right: str, dims: int, argument_name: str) -> None:
    if not _is_same_crs(left, right, dims):
        raise ValueError(
            f"{argument_name} are in different reference systems, {describe_crs(left)} and "
            f"{describe_crs(right)}; build them with the same `crs=`"
        )


def needs_transformation(source: Frame, target: Frame) -> bool:
    """Whether the conversion between two frames takes more than selecting and reordering axes."""
    source_crs, target_crs = source.effective_crs, target.effective_crs
    return bool(source_crs and target_crs and not _is_same_crs(source_crs, target_crs, target.dims))


def have_crs(left: Frame, right: Frame) -> bool:
    """Whether both frames have a reference system, and at least one declares it explicitly."""
    return bool(left.effective_crs and right.effective_crs and (left.crs or right.crs))


def make_conversion(source: Frame, target: Frame, argument_name: str) -> Conversion | None:
    """Return the function that converts (n, source.dims) points to `target`, or None if none is needed."""
    if have_crs(source, target) and (source.crs or source.space != target.space):
        return _make_crs_conversion(source, target, argument_name)
    if source.crs and target.space == Euclidean.name and _is_planar_latlon(target):
        order = [LatLon.axes.index(infer_axis(name)) for name in target.names or ()]
        to_wgs84 = _make_crs_conversion(source, Frame(LatLon.name, 2), argument_name)
        return lambda points: (to_wgs84(points) if to_wgs84 else points)[:, order]
    if source.space != target.space:
        cause = f", and it has no reference system for {describe_crs(source.crs)}" if source.crs else ""
        raise ValueError(
            f"the index has the space {target.space!r}, but the {argument_name} have {source.space!r}{cause}"
        )
    if source.dims != target.dims:
        names = ", ".join(source.names or ["unnamed"]), ", ".join(target.names or ["unnamed"])
        raise ValueError(
            f"the {argument_name} have {source.dims} coordinates ({names[0]}), but the index has "
            f"{target.dims} ({names[1]}); select them with `coords=`"
        )
    require_same_order(target.names, source.names, argument_name)
    if source.crs:
        raise ValueError(
            f"the {argument_name} are in {describe_crs(source.crs)}, but the index has no reference "
            "system; build the index with `crs=`, or pass the coordinates without a reference system"
        )
    return None


def convert_geometry_points(points: Array, crs: str | None, target: Frame, argument_name: str) -> Array:
    """Convert (n, 2) or (n, 3) coordinates with east first. A height that `target` lacks is dropped."""
    if crs and target.effective_crs:
        source = Frame(Euclidean.name, points.shape[1], crs)
    else:
        points = points[:, : target.dims]
        if (target.space == LatLon.name) if crs is None else is_geographic(crs):
            points, source = points[:, 1::-1], Frame(LatLon.name, 2, crs)
        else:
            space = RaDec.name if target.space == RaDec.name and crs is None else Euclidean.name
            source = Frame(space, points.shape[1], crs, ("x", "y", "z")[: points.shape[1]])
    convert = make_conversion(source, target, argument_name)
    return np.ascontiguousarray(convert(points) if convert else points)


def _is_planar_latlon(frame: Frame) -> bool:
    return frame.dims == 2 and {*map(infer_axis, frame.names or ())} == {*LatLon.axes}


def _make_crs_conversion(source: Frame, target: Frame, argument_name: str) -> Conversion | None:
    source_crs, target_crs = str(source.effective_crs), str(target.effective_crs)
    is_transformed = needs_transformation(source, target)
    dims = 3 if is_transformed and (is_geocentric(source_crs) or is_geocentric(target_crs)) else target.dims
    if source.dims < dims:
        raise ValueError(f"the {argument_name} have {source.dims} coordinates, but the index needs {dims}")
    if not is_transformed and source[:2] == target[:2]:
        return None
    source_order = [1, 0] if source.space == LatLon.name else range(dims)
    target_order = [1, 0] if target.space == LatLon.name else range(target.dims)
    transformer, axis_count = (
        _make_transformer(source_crs, target_crs, dims, argument_name) if is_transformed else (None, 0)
    )

    def convert(points: Array) -> Array:
        axes = [points[:, axis] for axis in source_order]
        if transformer and len(points):
            copies = [np.array(axis, np.float64) for axis in axes[:axis_count]]
            with _disable_network():
                axes[:axis_count] = transformer.transform(*copies, inplace=True)  # type: ignore[call-overload]
        return np.stack([np.ravel(axes[axis]) for axis in target_order], axis=1)

    return convert


def _get_horizontal_crs(crs: CRS) -> CRS:
    crs = (crs.sub_crs_list or [crs])[0]
    return crs.to_2d() if len(crs.axis_info) > 2 and not crs.is_geocentric else crs


def _has_heights(crs: CRS) -> bool:
    return len(crs.axis_info) > 2


def _get_height_unit(crs: CRS) -> float:
    """Return meters per unit. A system without a vertical axis uses its horizontal length unit."""
    return 1.0 if crs.is_geographic and not _has_heights(crs) else crs.axis_info[-1].unit_conversion_factor


def _is_same_unit(left: float, right: float) -> bool:
    return math.isclose(left, right, rel_tol=_UNIT_TOLERANCE)


@_cache
def _is_same_crs(left: str, right: str, dims: int) -> bool:
    if left == right:
        return True
    pair = parse_crs(left), parse_crs(right)
    compares_heights = dims > 2 and all(map(_has_heights, pair))
    return are_equal(*(pair if compares_heights else map(_get_horizontal_crs, pair)))


@_cache
def _make_transformer(source_crs: str, target_crs: str, dims: int, argument_name: str) -> tuple[Transformer, int]:
    """Return the transformer and its axis count. Heights change only if both systems define them."""
    pyproj, source, target = import_pyproj(), parse_crs(source_crs), parse_crs(target_crs)
    prefix = f"the {argument_name} are in {describe_crs(source_crs)}, the index in {describe_crs(target_crs)}"
    if source.is_geocentric or target.is_geocentric:
        source, target, axis_count = source.to_3d(), target.to_3d(), 3
    elif dims > 2 and _has_heights(source) and _has_heights(target):
        axis_count = 3
    elif dims > 2 and not _is_same_unit(_get_height_unit(source), _get_height_unit(target)):
        raise ValueError(f"{prefix}, and their heights may be in different units; convert them first")
    else:
        source, target, axis_count = _get_horizontal_crs(source), _get_horizontal_crs(target), 2
    try:
        with _disable_network():
            # A ballpark transformation ignores the shift between datums, which can be hundreds of meters.
            return pyproj.Transformer.from_crs(source, target, always_xy=True, allow_ballpark=False), axis_count
    except pyproj.exceptions.ProjError:
        raise ValueError(
            f"{prefix}, and PROJ has no transformation of known accuracy between them. Install PROJ's grids, "
            "or transform them yourself, as with GeoPandas' to_crs(index.crs)"
        ) from None


@contextlib.contextmanager
def _disable_network() -> Iterator[None]:
    """PROJ can be configured to download grids, which would disclose the points' location to a server."""
    network = import_pyproj().network
    if was_enabled := network.is_network_enabled():
        network.set_network_enabled(False)
    try:
        yield
    finally:
        if was_enabled:
            network.set_network_enabled(True)
