"""Geometry columns in GeoArrow's WKB encoding, and the GeoParquet metadata that lists them."""

import functools
import json
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from ..inputs.converter import IndexDescription
from ..inputs.crs import parse_crs
from ..inputs.geometries import Geometry
from ..runtime.arrow_bridge import cast_array, make_binary_array

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, NDArray

_EXTENSION_NAME = b"ARROW:extension:name"
_EXTENSION_METADATA = b"ARROW:extension:metadata"
_WKB = b"geoarrow.wkb"
_POINT_CODES = {2: 1, 3: 1001}  # ISO WKB's, by dimension
_LITTLE_ENDIAN = 1


def get_geometry_axes(index: IndexDescription) -> list[int]:
    """Return the index's axes for a geometry's x, y and any z. WKB has east first in every system."""
    if index.space == "latlon":
        return [1, 0]
    return list(range(index.ndim)) if index.ndim in _POINT_CODES else []


def encode_points(axes: Sequence[NDArray[np.floating]], missing: NDArray[np.bool_] | None) -> pa.Array:
    """Encode points as WKB. Their records have a fixed size, so NumPy writes all of them at once."""
    records = np.empty(len(axes[0]), [("order", "u1"), ("code", "<u4"), ("point", "<f8", len(axes))])
    records["order"], records["code"] = _LITTLE_ENDIAN, _POINT_CODES[len(axes)]
    for axis, values in enumerate(axes):
        records["point"][:, axis] = values
    offsets = np.arange(0, records.nbytes + 1, records.itemsize, dtype=np.int64)
    return make_binary_array(pa.large_binary(), offsets, records.view(np.uint8), missing)


def encode_shapely(values: ArrayLike) -> pa.Array:
    """Encode geometries as WKB, in which an empty point's coordinates are NaN."""
    import shapely

    shapes = np.asarray(values, object).reshape(-1)
    type_ids = shapely.get_type_id(shapes)  # 0 for a point, and -1 for None
    has_z = shapely.has_z(shapes)
    is_mixed = has_z.any() and not has_z[type_ids == 0].all()
    if type_ids.max(initial=0) > 0 or is_mixed or shapely.has_m(shapes).any():
        return pa.array(shapely.to_wkb(shapes, flavor="iso", output_dimension=4), pa.large_binary())
    # A point's bounds equal its coordinates, and are four times as fast to read.
    axes = [*shapely.bounds(shapes).T[:2]]
    if has_z.any():  # get_z raises for POINT Z EMPTY
        axes.append(shapely.get_z(np.where(shapely.is_empty(shapes), np.array(None), shapes)))
    return encode_points(axes, type_ids < 0 if type_ids.any() else None)


def encode_arrow(geometry: Geometry, values: pa.Array | pa.ChunkedArray) -> pa.Table:
    """Return a table of one WKB column, the encoding that every version of GeoParquet accepts."""
    if geometry.encoding != "wkb":
        points = geometry.read_coordinates(values, "row {}".format)
        values = encode_points(list(points.T), np.isnan(points[:, 0]))
    return make_geometry_table(geometry.name, cast_array(values, pa.large_binary()), geometry.crs)


def make_geometry_table(name: str, values: pa.Array | pa.ChunkedArray, crs: str | None) -> pa.Table:
    metadata = {_EXTENSION_NAME: _WKB, _EXTENSION_METADATA: _make_extension_metadata(crs)}
    field = pa.field(name, values.type, metadata=metadata)
    return pa.Table.from_arrays([values], schema=pa.schema([field]))


@functools.lru_cache(maxsize=32)
def _make_extension_metadata(crs: str | None) -> bytes:
    """Return GeoArrow's metadata for a column, with the reference system as PROJJSON."""
    if crs is None:
        return b"{}"
    return json.dumps({"crs": parse_crs(crs).to_json_dict(), "crs_type": "projjson"}).encode()


def add_geoparquet_metadata(schema: pa.Schema) -> pa.Schema:
    """Add the metadata that makes a Parquet file GeoParquet, if `schema` has a geometry column."""
    fields = (field for field in schema if (field.metadata or {}).get(_EXTENSION_NAME) == _WKB)
    columns = tuple((field.name, field.metadata.get(_EXTENSION_METADATA)) for field in fields)
    return schema.with_metadata({b"geo": _make_geoparquet_metadata(columns)}) if columns else schema


@functools.lru_cache(maxsize=32)
def _make_geoparquet_metadata(columns: tuple[tuple[str, bytes | None], ...]) -> str:
    descriptions = {}
    for name, text in columns:
        metadata = json.loads(text or b"{}")
        if isinstance(crs := metadata.get("crs"), str):  # GeoArrow allows any form, and GeoParquet only PROJJSON
            crs = json.loads(_make_extension_metadata(crs))["crs"]
        # An empty list declares no types. A null CRS is unknown, whereas an absent one would mean WGS 84.
        descriptions[name] = {"encoding": "WKB", "geometry_types": [], "crs": crs}
        if metadata.get("edges") == "spherical":
            descriptions[name]["edges"] = "spherical"
    return json.dumps({"version": "1.0.0", "primary_column": columns[0][0], "columns": descriptions})
