"""Polygons from any supported file format, in a geometry column or as WKT or WKB."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ..inputs.axis_names import fold_name
from ..inputs.crs import WGS84
from ..inputs.geometries import Geometry
from ..inputs.polygons import find_invalid_polygons, shapely
from ..spaces import Euclidean
from ..store.layout import Array
from .arrow_source import ArrowSource
from .coordinate_columns import CoordinateRequest, Coordinates, find_column, format_names
from .delimited.type_inference import TypeInferrer
from .formats.geojson import WGS84_WITH_HEIGHTS, GeoJsonSource
from .missing_values import mask_missing_values
from .options import ReadOptions
from .registry import open_sources
from .source import SKIP_HINT, RawChunk, Source, error_context

_GEOMETRY_COLUMN = re.compile(r"(?:the_|wk[bt]_)?geom(?:etry)?(?:_wk[bt])?|wk[bt]|polygon|shape")
_HEXADECIMAL = re.compile(r"0[01][0-9A-Fa-f]+")
_EWKT = re.compile(r"SRID=([0-9]+);(.*)", re.IGNORECASE | re.DOTALL)


class Polygons(np.ndarray):
    """Shapely geometries that declare their reference system, as a GeoSeries does."""

    crs: str | None

    def __array_finalize__(self, original: object) -> None:
        self.crs = getattr(original, "crs", None)


class PolygonTable(NamedTuple):
    polygons: Polygons
    columns: pa.Table
    skipped_count: int  # of invalid geometries, which are None in `polygons`
    paths: list[str]  # of the files that were read

    def has_invalid_polygons(self) -> bool:
        return bool(find_invalid_polygons(self.polygons).any())


class _GeometryRequest(CoordinateRequest):
    """Requests no coordinates, and identifies a text header by the name of its geometry column."""

    def prefers_columns(self, header: Sequence[str]) -> bool:
        return True

    def is_satisfied_by(self, header: Sequence[str]) -> bool:
        return bool(_find_geometry_names(header))

    def select_by_name(self, header: Sequence[str]) -> Coordinates:
        return Coordinates((), Euclidean.name, None)


def read_polygons(
    path: str, crs: str | None, columns: Sequence[str], *, missing: Sequence[str] = (), **read_options: Any
) -> PolygonTable:
    """Read the geometries for `Index.query_polygons`, and their `columns`. `crs` is the index's.

    `read_options` are fields of `ReadOptions`. GeoJSON defaults to WGS 84 but often holds other coordinates,
    so if `crs` is None, GeoJSON in WGS 84 is taken to be in the index's coordinates.
    """
    options = ReadOptions(_GeometryRequest(None, None, ()), missing=tuple(missing), **read_options)
    sources = open_sources(path, options)
    with error_context(sources[0].label):
        names = [*dict.fromkeys(sources[0].header[find_column(name, sources[0].header)] for name in columns)]
    arrays, chunks, systems, skipped_count = [np.empty(0, object)], [], set(), 0
    for source in sources:
        with error_context(source.label):
            geometry = _find_geometry(source)
            source_names = [source.header[find_column(name, source.header)] for name in names]
            for job in source.iter_jobs([geometry.name, *source_names]):
                chunk = job()
                if options.missing:
                    chunk = mask_missing_values(chunk, options.missing, source.decimal)
                shapes, is_invalid = _parse_polygons(geometry, chunk, skip_invalid=options.skip_invalid)
                systems |= _find_systems(geometry, shapes)
                arrays.append(np.where(is_invalid, np.array(None), shapes))
                chunks.append((source, source_names, chunk._replace(columns=chunk.columns[1:])))
                skipped_count += int(is_invalid.sum())
    polygons = np.concatenate(arrays).view(Polygons)
    with error_context(path):
        if len(systems) > 1:
            raise ValueError("the polygons are in different reference systems; convert them to one")
        polygons.crs = next(iter(systems), None)
        is_geojson = isinstance(sources[0], GeoJsonSource)
        if is_geojson and crs is None and polygons.crs in (WGS84, WGS84_WITH_HEIGHTS):
            polygons.crs = None
        table = pa.table([pa.nulls(len(polygons))], names=["rows"]).select([])  # keeps the row count
        for index, name in enumerate(names):
            table = table.append_column(name, _concatenate_column(chunks, index, name, options))
        table.validate(full=True)
    return PolygonTable(polygons, table, skipped_count, [source.path for source in sources])


def _find_geometry_names(header: Sequence[str]) -> list[str]:
    return [name for name in header if _GEOMETRY_COLUMN.fullmatch(fold_name(name))]


def _find_geometry(source: Source) -> Geometry:
    """Return the declared geometry column, or else the column of WKT or WKB that its name identifies."""
    if isinstance(source, ArrowSource) and (geometry := source.geometry):
        if geometry.edges != "planar":
            raise ValueError(
                f"the polygons have {geometry.edges} edges, but only edges that are straight in their "
                "coordinates are supported; densify them along geodesics, split them at the antimeridian, "
                "and save them with planar edges"
            )
        return geometry
    if len(names := _find_geometry_names(source.header)) > 1:
        raise ValueError(f"{format_names(names)} could each be the geometry column; rename all but one")
    if not names:
        raise ValueError(
            "the file has no geometry column; name a column of WKT or WKB 'geometry'. "
            f"The columns are: {format_names(source.header)}"
        )
    datatype = source.types.get(names[0], pa.string())
    if datatype not in (pa.string(), pa.binary(), pa.large_binary(), pa.binary_view()):
        raise ValueError(f"column {names[0]!r} holds {datatype}, not WKT or WKB")
    return Geometry(names[0], "text" if datatype == pa.string() else "wkb", None)


def _parse_polygons(geometry: Geometry, chunk: RawChunk, *, skip_invalid: bool) -> tuple[Array, Array]:
    """Return the geometries in the first column of `chunk`, and a mask of those to skip."""
    values = chunk.columns[0]
    if geometry.encoding == "text":
        shapes = np.array([*map(_parse_geometry_text, values.to_pylist())], object)
    else:
        shapes = geometry.to_shapely(values)
    is_corrupt = shapely.is_missing(shapes) & values.is_valid().to_numpy(zero_copy_only=False)
    if skip_invalid:
        return shapes, is_corrupt | find_invalid_polygons(shapes)
    if is_corrupt.any():
        raise ValueError(
            f"{chunk.locate_row(int(is_corrupt.argmax()))}: the polygon is damaged, has an open ring, or has "
            f"curved edges. {SKIP_HINT}"
        )
    return shapes, is_corrupt


def _parse_geometry_text(text: str | None) -> shapely.Geometry | None:
    """Parse WKT or hexadecimal WKB, with or without PostGIS's SRID. Return None if `text` is neither."""
    if text is None or _HEXADECIMAL.fullmatch(text):
        return shapely.from_wkb(text, on_invalid="ignore")
    srid, wkt = extended.groups() if (extended := _EWKT.fullmatch(text)) else (0, text)
    return shapely.set_srid(shapely.from_wkt(wkt, on_invalid="ignore"), int(srid))


def _find_systems(geometry: Geometry, shapes: Array) -> set[str | None]:
    """Return the column's reference system, or else those of the SRIDs in `shapes`."""
    if crs := geometry.crs:
        return {crs}
    srids = np.unique(shapely.get_srid(shapes[~shapely.is_missing(shapes)]))
    return {geometry._replace(declared_crs=f"srid:{srid}").crs for srid in srids}


def _concatenate_column(
    chunks: Sequence[tuple[Source, list[str], RawChunk]], index: int, name: str, options: ReadOptions
) -> pa.ChunkedArray:
    """Join column `index` of every chunk, and infer its type where the source gives only text."""
    inferrer = TypeInferrer(name, None, options.date_order)
    for source, source_names, chunk in chunks:
        if source_names[index] not in source.types:
            inferrer.observe_cells(chunk.columns[index], None, source.decimal, chunk.locate_row)
    parser, tables = inferrer.select_parser(), []
    for source, source_names, chunk in chunks:
        values = chunk.columns[index]
        if source_names[index] not in source.types:
            values = parser.parse(values, source.decimal) if inferrer.has_values else pa.nulls(len(values))
        tables.append(pa.table({name: values}))
    column = pa.concat_tables(tables or [pa.table({name: pa.nulls(0)})], promote_options="permissive")[name]
    return column.cast(pa.string()) if column.type == pa.null() else column
