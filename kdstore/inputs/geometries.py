"""Geometry columns from shapely, WKB or GeoArrow, and their points as coordinates with east first."""

import json
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ..runtime.extras import require_extra
from ..store.layout import Array
from .crs import WGS84, normalize_crs

if TYPE_CHECKING:
    import pyarrow as pa

# A little-endian WKB point is the byte 1, a 32-bit type, and float64s. Maps size to (types, axis count).
_WKB_POINTS = {21: ((1,), 2), 29: ((1001, 0x80000001), 3)}
_POINT, _MISSING = 0, -1  # shapely's type ids


class Geometry(NamedTuple):
    """A table's geometry column."""

    name: str
    encoding: str  # "shapely", or GeoArrow's name for it, such as "wkb" or "point"
    declared_crs: object  # anything that pyproj reads
    secondary: tuple[Geometry, ...] = ()  # the table's other geometry columns
    geometry_types: Sequence[str] = ()  # every type that it holds, such as "Point Z", if that is declared
    bbox_columns: tuple[str, ...] = ()  # GeoParquet's spatial index, which is not data to keep
    edges: str = "planar"  # or the name of a geodesic interpolation, such as "spherical"
    epoch: object = None  # the decimal year of coordinates in a dynamic reference system

    @property
    def crs(self) -> str | None:
        if self.epoch is not None:
            raise ValueError(
                f"the geometries have the coordinate epoch {self.epoch}, which an index cannot store, so "
                "transformations would ignore plate motion; transform them to a static reference system, "
                "as with ogr2ogr -t_srs, or save them without the epoch"
            )
        crs = self.declared_crs
        if isinstance(crs, str) and crs.startswith("srid:"):  # SRID 0 is an unknown system
            crs = None if crs == "srid:0" else crs.replace("srid:", "EPSG:")
        if isinstance(crs, dict):  # PROJJSON
            code = "{authority}:{code}".format_map(crs["id"]) if "id" in crs else None
            crs = code if code in (WGS84, "OGC:CRS84") else json.dumps(crs)
        return normalize_crs(crs)

    def read_coordinates(self, values: Any, locate_row: Callable[[int], str]) -> Array:
        """Return an (n, 2) array, or (n, 3) if any point has a height. A missing or empty point is NaN."""
        if self.encoding == "shapely":
            return _read_shapely_points(np.asarray(values, object).reshape(-1), locate_row)
        chunks, first_row = [np.empty((0, 2))], 0

        def locate_chunk_row(row: int) -> str:
            return locate_row(first_row + row)

        for chunk in getattr(values, "chunks", [values]):
            if len(chunk):
                storage = getattr(chunk, "storage", chunk)
                chunks.append(self._read_arrow_points(storage, locate_chunk_row))
            first_row += len(chunk)
        if len(chunks) == 2:
            return chunks[1]
        dims = max(points.shape[1] for points in chunks)
        return np.concatenate([pad_axes(points, dims) for points in chunks])

    def to_shapely(self, values: Any) -> Array:
        """Convert `values` to shapely geometries, with None for one that is missing or cannot be parsed."""
        if self.encoding == "shapely":
            return np.asarray(values, object).reshape(-1)
        values = _get_storage(values)
        if self.encoding in ("wkb", "wkt"):
            parse = getattr(import_shapely(), f"from_{self.encoding}")
            with np.errstate(invalid="ignore"):
                return np.asarray(parse(values.to_numpy(zero_copy_only=False), on_invalid="ignore"))
        return _convert_nested_geoarrow(values, self.encoding)

    def read_measures(self, values: Any) -> Array | None:
        """Return the M value of each point in `values`, with NaN where it has none; None if none has one."""
        if self.encoding != "shapely":
            values = _get_storage(values)
        if self.encoding == "point":
            return _read_geoarrow_axes(values).get("m")
        if self.encoding == "wkb" and _view_wkb_points(values) is not None:
            return None
        shapely, shapes = import_shapely(), self.to_shapely(values)
        if not (has_measure := shapely.has_m(shapes)).any():
            return None
        return shapely.get_m(np.where(has_measure & ~shapely.is_empty(shapes), shapes, np.array(None)))

    def _read_arrow_points(self, values: pa.Array, locate_row: Callable[[int], str]) -> Array:
        if self.encoding == "point":
            return _read_geoarrow_points(values)
        if self.encoding == "wkb" and (points := _view_wkb_points(values)) is not None:
            return points
        if self.encoding in ("wkb", "wkt"):
            shapes = self.to_shapely(values)
            if (is_damaged := import_shapely().is_missing(shapes) & _get_validity(values)).any():
                raise ValueError(f"{locate_row(int(is_damaged.argmax()))}: the geometry is damaged, or is not a point")
            return _read_shapely_points(shapes, locate_row)
        raise _make_non_point_error(locate_row(int(_get_validity(values).argmax())), self.encoding)


def _get_storage(values: pa.Array | pa.ChunkedArray) -> pa.Array:
    values = values.combine_chunks() if hasattr(values, "chunks") else values
    return getattr(values, "storage", values)


def pad_axes(points: Array, dims: int) -> Array:
    return points if points.shape[1] >= dims else np.column_stack([points, np.full(len(points), np.nan)])


def is_shapely(value: Any) -> bool:
    """Whether `value` is a shapely geometry, or an array, list or series of them."""
    if getattr(dtype := getattr(value, "dtype", None), "name", "") == "geometry":
        return True
    if isinstance(value, list | tuple) or (isinstance(dtype, np.dtype) and dtype.kind == "O"):
        items = value.flat if isinstance(value, np.ndarray) else value
        value = next((item for item in items if item is not None), None)
    return hasattr(type(value), "geom_type") and not hasattr(type(value), "crs")


def describe_shapely_column(name: str, values: Any, secondary_names: tuple[str, ...] = ()) -> Geometry:
    is_typed = getattr(getattr(values, "dtype", None), "name", "") == "geometry"
    secondary = tuple(Geometry(other, "shapely", None) for other in secondary_names)
    return Geometry(name, "shapely", getattr(values, "array", values).crs if is_typed else None, secondary)


def describe_arrow_column(value: Any) -> tuple[pa.ChunkedArray, Geometry] | None:
    """Describe a single GeoArrow column by its field, since an array drops an unregistered extension type."""
    if not hasattr(type(value), "__arrow_c_array__") and not hasattr(type(value), "num_chunks"):
        return None
    import pyarrow as pa

    if isinstance(value, pa.Array | pa.ChunkedArray):
        field = pa.field("geometry", value.type)
    else:
        field = pa.Field._import_from_c_capsule(value.__arrow_c_array__()[0]).with_name("geometry")
    if (geometry := _describe_field(field)) is None:
        return None
    return value if isinstance(value, pa.ChunkedArray) else pa.chunked_array([pa.array(value)]), geometry


def find_primary_geometry(schema: pa.Schema) -> Geometry | None:
    """Return the primary geometry column, according to GeoParquet's metadata or else GeoArrow's."""
    geometries = {field.name: geometry for field in schema if (geometry := _describe_field(field))}
    primary_name, bbox_columns = None, []
    if text := (schema.metadata or {}).get(b"geo"):
        try:
            metadata = json.loads(text)
            primary_name = metadata["primary_column"]
            for name, column in metadata["columns"].items():
                bbox_columns += [path[0] for path in column.get("covering", {}).get("bbox", {}).values()]
                if name in schema.names:
                    crs, geometry_types = column.get("crs", WGS84), column.get("geometry_types", ())
                    geometry = Geometry(name, column["encoding"].lower(), crs, (), geometry_types)
                    geometries[name] = _apply_edges_and_epoch(geometry, column)
        except ValueError, LookupError, TypeError, AttributeError:
            raise ValueError("the GeoParquet metadata cannot be read; write the file again") from None
    if not geometries:
        return None
    primary = geometries.get(primary_name or "geometry") or next(iter(geometries.values()))
    secondary = tuple(geometry for geometry in geometries.values() if geometry is not primary)
    return primary._replace(secondary=secondary, bbox_columns=tuple(bbox_columns))


def _apply_edges_and_epoch(geometry: Geometry, metadata: dict[str, Any]) -> Geometry:
    return geometry._replace(edges=metadata.get("edges") or "planar", epoch=metadata.get("epoch"))


def _describe_field(field: pa.Field) -> Geometry | None:
    if name := getattr(field.type, "extension_name", None):
        text = getattr(field.type, "__arrow_ext_serialize__", bytes)()
    else:
        metadata = field.metadata or {}
        name = metadata.get(b"ARROW:extension:name", b"").decode()
        text = metadata.get(b"ARROW:extension:metadata")
    if not name.startswith("geoarrow.") and name != "ogc.wkb":
        return None
    extension_metadata = json.loads(text or "{}")
    crs = extension_metadata.get("crs")
    if extension_metadata.get("crs_type") == "srid" and str(crs).isdecimal():
        crs = f"srid:{crs}"
    return _apply_edges_and_epoch(Geometry(field.name, name.partition(".")[2], crs), extension_metadata)


def import_shapely() -> ModuleType:
    with require_extra("geo", "parsing geometries"):
        import shapely
    return shapely


def _make_non_point_error(location: str, geometry_type: str) -> ValueError:
    hint = "explode()" if geometry_type.lower() == "multipoint" else "representative_point() or centroid"
    return ValueError(
        f"{location}: the geometry is a {geometry_type}, not a point; make points, as with GeoPandas' {hint}"
    )


def _read_shapely_points(shapes: Array, locate_row: Callable[[int], str]) -> Array:
    shapely = import_shapely()
    try:
        type_ids = shapely.get_type_id(shapes)
    except TypeError:
        row = int(shapely.is_valid_input(shapes).argmin())
        raise _make_non_point_error(locate_row(row), type(shapes[row]).__name__) from None
    if (is_other := (type_ids != _POINT) & (type_ids != _MISSING)).any():
        row = int(is_other.argmax())
        raise _make_non_point_error(locate_row(row), shapes[row].geom_type)
    points = shapely.bounds(shapes)[:, :2]  # exact for a point, and five times as fast as get_coordinates
    has_height = shapely.has_z(shapes)
    if not has_height.any() or not (has_height := has_height & ~shapely.is_empty(shapes)).any():
        return points
    # get_z raises an error for POINT Z EMPTY.
    return np.column_stack([points, shapely.get_z(np.where(has_height, shapes, np.array(None)))])


def _scatter_rows(points: Array, is_valid: Array) -> Array:
    result = np.full((len(is_valid), points.shape[1]), np.nan)
    result[is_valid] = points
    return result


def _get_validity(values: pa.Array) -> Array:
    if not values.null_count:
        return np.ones(len(values), bool)
    return values.is_valid().to_numpy(zero_copy_only=False)


def _view_wkb_points(values: pa.Array) -> Array | None:
    """Return a view of the coordinates, if all values are little-endian points of one type, as is usual."""
    import pyarrow as pa

    if values.null_count:
        points = _view_wkb_points(values.cast(pa.large_binary()).drop_null())
        return None if points is None else _scatter_rows(points, _get_validity(values))
    if not len(values):
        return np.empty((0, 2))
    if values.type not in (pa.binary(), pa.large_binary()):
        values = values.cast(pa.large_binary())
    _, offsets, content = values.buffers()
    count, offset_dtype = len(values), np.int32 if values.type == pa.binary() else np.int64
    offsets = np.frombuffer(offsets, offset_dtype, values.offset + count + 1)[values.offset :]
    size = int(offsets[1] - offsets[0])
    if size not in _WKB_POINTS or (np.diff(offsets) != size).any():
        return None
    types, axis_count = _WKB_POINTS[size]
    record = np.dtype([("order", "u1"), ("type", "<u4"), ("point", "<f8", (axis_count,))])
    records = np.frombuffer(content, record, count, int(offsets[0]))
    first_type = records["type"][0]
    is_uniform = first_type in types and (records["order"] == 1).all() and (records["type"] == first_type).all()
    return records["point"] if is_uniform else None


def _read_geoarrow_points(values: pa.Array) -> Array:
    axes = _read_geoarrow_axes(values)
    return np.stack([axes[name] for name in "xyz" if name in axes], 1)


def _read_geoarrow_axes(values: pa.Array) -> dict[str, Array]:
    """Return the x, y and any z and m of GeoArrow points, separated or interleaved, by name."""
    import pyarrow as pa

    if pa.types.is_struct(values.type):
        fields = zip(values.type, values.flatten())
        return {field.name: axis.to_numpy(zero_copy_only=False) for field, axis in fields}
    points = values.flatten().to_numpy(zero_copy_only=False).reshape(-1, values.type.list_size)
    points = _scatter_rows(points, _get_validity(values)) if values.null_count else points
    return dict(zip("xym" if values.type.value_field.name == "xym" else "xyzm", points.T))


def _convert_nested_geoarrow(values: pa.Array, encoding: str) -> Array:
    import pyarrow as pa

    shapely = import_shapely()
    if encoding.upper() not in shapely.GeometryType.__members__ or encoding == "geometrycollection":
        raise ValueError(f"the GeoArrow encoding {encoding!r} is not supported; save the geometries as WKB")
    is_valid, offsets = _get_validity(values), []
    while pa.types.is_list(values.type) or pa.types.is_large_list(values.type):
        offsets.append(np.cumsum([0, *values.value_lengths().fill_null(0).to_numpy()]))
        values = values.flatten()
    geometry_type = shapely.GeometryType[encoding.upper()]
    shapes = shapely.from_ragged_array(geometry_type, _read_geoarrow_points(values), offsets[::-1] or None)
    return np.where(is_valid, shapes, np.array(None))
