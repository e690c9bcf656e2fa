"""GeoJSON, as a collection or a sequence of features. One pass finds the schema, and another reads the rows.

GDAL is not used: it rewrites strings that resemble dates, clamps large integers and skips invalid features.
"""

import json
import re
import struct
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import batched, chain
from typing import Any

import pyarrow as pa

from ...inputs import MAX_EXACT_INTEGER
from ...inputs.crs import WGS84
from ...inputs.geometries import Geometry, import_shapely
from ..arrow_source import ArrowSource
from ..coordinate_columns import deduplicate_names
from ..options import ReadOptions
from ..source import TEXT_CHUNK_ROWS
from .json_stream import JsonStream

type JsonObject = dict[str, Any]

WGS84_WITH_HEIGHTS = "EPSG:4979"
_GEOMETRY_TYPES = {"GeometryCollection"} | {
    prefix + name for prefix in ("", "Multi") for name in ("Point", "LineString", "Polygon")
}
# By the number of coordinates: ISO WKB's type code, and the layout of a little-endian point.
_WKB_POINTS = {count: (code, struct.Struct(f"<BI{count}d")) for count, code in ((2, 1), (3, 1001), (4, 3001))}
_YEAR_FIRST_DATE = re.compile(r"[0-9]{4}([-/])[0-9]{1,2}\1[0-9]{1,2}(?:[T ]|$)")


class _ValueSummary:
    """The statistics that determine the Arrow type that holds every value of a property exactly."""

    def __init__(self) -> None:
        self.types: set[type] = set()
        self.min_integer = self.max_integer = 0
        self.has_only_dates = True
        self.elements: _ValueSummary | None = None

    def add_values(self, values: Sequence[Any]) -> None:
        self.types |= (types := {*map(type, values)} - {type(None)})
        if int in types:
            integers = [self.min_integer, self.max_integer, *(value for value in values if type(value) is int)]
            self.min_integer, self.max_integer = min(integers), max(integers)
        if self.types == {str} and self.has_only_dates:
            self.has_only_dates = all(_YEAR_FIRST_DATE.match(value) for value in values if value is not None)
        if types == {list}:
            self.elements = self.elements or _ValueSummary()
            self.elements.add_values([*chain.from_iterable(filter(None, values))])

    def select_type(self) -> pa.DataType:
        """Return the type. It is text, with JSON for what is not a string, if no other holds every value."""
        if not self.types:
            return pa.null()
        if self.types == {bool}:
            return pa.bool_()
        if self.types == {int} and self.min_integer >= -(2**63) and self.max_integer < 2**63:
            return pa.int64()
        if self.types == {int} and self.min_integer >= 0 and self.max_integer < 2**64:
            return pa.uint64()
        if self.types <= {int, float} and max(-self.min_integer, self.max_integer) <= MAX_EXACT_INTEGER:
            return pa.float64()
        if self.types == {list} and self.elements and self.elements.is_one_scalar_type():
            return pa.list_(self.elements.select_type())
        return pa.string()

    def is_one_scalar_type(self) -> bool:
        return self.types == {str} or (list not in self.types and self.select_type() not in (pa.string(), pa.null()))


class GeoJsonSource(ArrowSource):
    def __init__(self, path: str, options: ReadOptions) -> None:
        super().__init__(path, options)
        self._declared_systems: set[str] = set()
        summaries: dict[str, _ValueSummary] = defaultdict(_ValueSummary)
        id_summary, geometry_types = _ValueSummary(), set()
        needs_id_column = False  # unless the property "id" repeats every feature's id
        for features in self._iterate_feature_batches():
            properties = [feature["properties"] for feature in features]
            for name in dict.fromkeys(chain.from_iterable(properties)):
                summaries[name].add_values([row.get(name) for row in properties])
            id_summary.add_values(ids := [feature.get("id") for feature in features])
            needs_id_column |= any(value not in (None, row.get("id")) for value, row in zip(ids, properties))
            geometry_types |= {_get_geometry_type(feature["geometry"]) for feature in features}

        id_name = "feature_id" if "id" in summaries else "id"
        id_name, self._geometry_name = deduplicate_names([id_name, "geometry"], summaries)
        self._id_name = id_name if needs_id_column else None
        summaries = ({id_name: id_summary} if needs_id_column else {}) | summaries
        fields = [(name, summary.select_type()) for name, summary in summaries.items()]
        self._schema = pa.schema([*fields, (self._geometry_name, pa.large_binary())])
        if len(self._declared_systems) > 1:
            raise ValueError(f'the "crs" members differ, {sorted(self._declared_systems)}; use one CRS')
        crs = next(iter(self._declared_systems), WGS84_WITH_HEIGHTS if "Point Z" in geometry_types else WGS84)
        geometry = Geometry(self._geometry_name, "wkb", crs, geometry_types=sorted(geometry_types - {""}))
        self._find_coordinates(self._schema.names, geometry)
        self._find_types(self._schema)
        for name, summary in summaries.items():
            if summary.types == {str} and summary.has_only_dates:  # JSON has no date type
                del self.types[name]

    def _iter_batches(self, names: list[str]) -> Iterator[pa.RecordBatch]:
        for features in self._iterate_feature_batches():
            yield pa.record_batch([self._convert_column(features, name) for name in names], names=names)

    def _convert_column(self, features: Sequence[JsonObject], name: str) -> pa.Array:
        values: list[Any]
        if name == self._geometry_name:
            values = [_convert_to_wkb(feature["geometry"]) for feature in features]
        elif name == self._id_name:
            values = [feature.get("id") for feature in features]
        else:
            values = [feature["properties"].get(name) for feature in features]
        if (datatype := self._schema.field(name).type) == pa.string():
            values = [
                value if value is None or type(value) is str else json.dumps(value, ensure_ascii=False)
                for value in values
            ]
        return pa.array(values, datatype)

    def _iterate_feature_batches(self) -> Iterator[tuple[JsonObject, ...]]:
        encoding = "utf-8-sig" if self._options.encoding == "utf-8" else self._options.encoding
        with open(self.path, encoding=encoding, newline="") as file:
            try:
                yield from batched(self._iterate_features(JsonStream(file)), TEXT_CHUNK_ROWS, strict=False)
            except UnicodeDecodeError:
                raise ValueError(
                    f"the text is not {self._options.encoding}; pass its encoding as `encoding=`"
                ) from None

    def _iterate_features(self, stream: JsonStream) -> Iterator[JsonObject]:
        """Yield features that have "properties" and "geometry", and record each "crs" member."""
        row_index = 0
        for is_element, value in stream.iterate_objects("features"):
            object_type = str(value.get("type")) if isinstance(value, dict) else None
            if object_type == "FeatureCollection" and not is_element:
                self._record_crs(value)
                continue
            feature = {"geometry": value} if object_type in _GEOMETRY_TYPES else value
            if (feature is value and object_type != "Feature") or not (
                isinstance(properties := feature.get("properties") or {}, dict)
                and isinstance(geometry := feature.get("geometry") or {}, dict)
            ):
                raise ValueError(
                    f'row {row_index} is not a GeoJSON feature; it must have the "type" "Feature", '
                    'and an object or null for "geometry" and "properties"'
                )
            self._record_crs(feature)
            self._record_crs(geometry)
            feature["properties"], feature["geometry"] = properties, geometry
            row_index += 1
            yield feature

    def _record_crs(self, parent: JsonObject) -> None:
        if member := parent.get("crs"):
            self._declared_systems.add(_parse_crs_member(member))


def _parse_crs_member(member: object) -> str:
    """Return the system that a "crs" member of GeoJSON before RFC 7946 names."""
    match member:
        case {"type": str(crs_type)} if crs_type.lower() in ("link", "url"):
            raise ValueError('the "crs" member is a link, which is not followed; replace it with a name')
        case str(name) | {"properties": {"name": str(name)} | {"urn": str(name)}}:
            return name
        case {"type": "EPSG" | "epsg", "properties": {"code": code}}:
            return f"EPSG:{code}"
    raise ValueError('the "crs" member is invalid; expected a name or an EPSG code')


def _get_geometry_type(geometry: JsonObject) -> str:
    """Return a name such as "Point Z", or "" for a missing geometry."""
    name, position = str(geometry.get("type", "")), geometry.get("coordinates")
    return "Point Z" if name == "Point" and isinstance(position, list) and len(position) > 2 else name


def _convert_to_wkb(geometry: JsonObject) -> bytes | None:
    """Return None for a missing geometry or a point without numbers, and b"" for another invalid geometry."""
    if not geometry:
        return None
    if geometry.get("type") == "Point":
        position = geometry.get("coordinates")
        if not isinstance(position, list) or len(position) < 2 or not {*map(type, position[:2])} <= {int, float}:
            return None
        position = [value if type(value) in (int, float) else float("nan") for value in position[:4]]
        type_code, layout = _WKB_POINTS[len(position)]
        return layout.pack(1, type_code, *position)
    shapely = import_shapely()
    try:
        return shapely.geometry.shape(geometry).wkb
    except shapely.errors.ShapelyError, AttributeError, LookupError, TypeError, ValueError:
        return b""
