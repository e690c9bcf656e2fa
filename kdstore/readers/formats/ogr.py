"""GeoPackage, Shapefile and FlatGeobuf, through GDAL's Arrow stream."""

import os
import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import pyarrow as pa
import pyogrio

from ...inputs.geometries import find_primary_geometry
from ..arrow_source import ArrowSource
from ..options import ReadOptions
from ..source import Source
from .geojson import GeoJsonSource
from .members import reject_member, select_member

_GEOPACKAGE, _SHAPEFILE, _FLATGEOBUF = b"SQLite format 3\0", b"\0\0\x27\x0a", b"fgb\x03"
_ZIP = b"PK\x03\x04"
_HEAD_BYTES = 1 << 16
_JSON = re.compile(rb"(?:\xef\xbb\xbf)?[\s\x1e]*\{")
_WKT_EPOCH = re.compile(rb"COORDINATEMETADATA\[.*?\bEPOCH\[([0-9.]+)\]", re.DOTALL)
_DEFAULT_PRIMARY_KEY = "fid"


def open_vector_source(path: str, member: str | None, options: ReadOptions) -> Source:
    with open(path, "rb") as file:
        head = file.read(_HEAD_BYTES)
    if not _JSON.match(head):
        return OgrSource(path, member, head, options)
    reject_member(member)
    return GeoJsonSource(path, options)


def resolve_dataset(path: str, member: str | None, head: bytes) -> tuple[str, str | None]:
    """Return GDAL's dataset name for a file that starts with `head`, and the layer to read.

    GDAL detects formats by content, and some of its formats refer to other files and URLs.
    """
    dataset = os.path.abspath(path)
    if head.startswith(_ZIP):
        shapefiles = _list_zipped_shapefiles(path)
        name = select_member(path, member, [*shapefiles], "layer")
        return f"/vsizip/{{{dataset}}}/{shapefiles[name]}", None
    if not head.startswith((_GEOPACKAGE, _SHAPEFILE, _FLATGEOBUF)):
        raise ValueError("the file lacks the signature of GeoPackage, GeoJSON, Shapefile or FlatGeobuf")
    if not member and not head.startswith(_GEOPACKAGE):
        return dataset, None
    layers = dict(pyogrio.list_layers(dataset).tolist())
    spatial_layers = [name for name, geometry_type in layers.items() if geometry_type]
    candidates = None if member else spatial_layers or None
    return dataset, select_member(path, member, [*layers], "layer", candidates=candidates)


class OgrSource(ArrowSource):
    def __init__(self, path: str, member: str | None, head: bytes, options: ReadOptions) -> None:
        super().__init__(path, options)
        self._open_options: dict[str, Any] = {}
        with _ignore_measure_warning():
            self._dataset, self._layer = resolve_dataset(path, member, head)
            layer_info = pyogrio.read_info(self._dataset, self._layer, self._get_encoding())
        self._expected_row_count, epoch = layer_info["features"], None
        if head.startswith(_GEOPACKAGE):
            self._expected_row_count = 0  # other programs may have left GDAL's cached count stale
            self._open_options["return_fids"] = self._has_primary_key_data(layer_info["fid_column"])
            epoch = self._read_geopackage_epoch()
        elif head.startswith(_FLATGEOBUF):
            # After a null geometry, the driver's own Arrow stream overwrites the earlier rows' geometries.
            pyogrio.set_gdal_config_options({"OGR_FLATGEOBUF_STREAM_BASE_IMPL": True})
            epoch = float(match[1]) if (match := _WKT_EPOCH.search(head)) else None
        else:
            self._open_options["ADJUST_TYPE"] = "YES"  # or integers of 19 digits are rounded to float64
        with self._open_stream(None) as (metadata, reader):
            schema = reader.schema
        if geometry := find_primary_geometry(schema):
            geometry_types = [metadata["geometry_type"]] if metadata["geometry_type"] == "Point Z" else []
            geometry = geometry._replace(declared_crs=metadata["crs"], geometry_types=geometry_types, epoch=epoch)
        self._find_coordinates(schema.names, geometry)
        self._find_types(schema)
        for name, declared_type in zip(metadata["fields"], layer_info["ogr_types"]):
            if declared_type == "OFTDateTime":  # inferred from text, since values may differ in zone
                self.types.pop(name, None)
            elif declared_type != "OFTInteger" and self.types.get(name) == pa.int32():
                self.types[name] = pa.int64()  # ADJUST_TYPE also narrows

    def _get_encoding(self) -> str | None:
        return None if self._options.encoding == "utf-8" else self._options.encoding

    def _has_primary_key_data(self, column: str) -> bool:
        """Return whether the GeoPackage's primary key `column` differs from GDAL's row numbering."""
        if column != _DEFAULT_PRIMARY_KEY:
            return bool(column)
        table = str(self._layer).replace('"', '""')
        # SQLite answers each aggregate from the B-tree if it has its own subquery, and otherwise scans the table.
        first, last, count = (f'(SELECT {value} FROM "{table}")' for value in ("min(fid)", "max(fid)", "count(*)"))
        sql = f"SELECT {first} != 1 OR {last} != {count} AS is_data"
        return bool(self._execute_sql(sql)[0]["is_data"])

    def _read_geopackage_epoch(self) -> float | None:
        sql = (
            "SELECT system.*, table_name FROM gpkg_spatial_ref_sys AS system JOIN gpkg_geometry_columns USING (srs_id)"
        )
        rows = self._execute_sql(sql)
        return next((row.get("epoch") for row in rows if row["table_name"] == self._layer), None)

    def _execute_sql(self, sql: str) -> list[dict[str, Any]]:
        return pyogrio.read_arrow(self._dataset, sql=sql)[1].to_pylist()

    @contextmanager
    def _open_stream(self, columns: list[str] | None) -> Iterator[tuple[dict[str, Any], pa.RecordBatchReader]]:
        with ExitStack() as stack:
            with _ignore_measure_warning():
                stream = stack.enter_context(
                    pyogrio.open_arrow(
                        self._dataset,
                        self._layer,
                        self._get_encoding(),
                        columns,
                        use_pyarrow=True,
                        datetime_as_string=True,
                        **self._open_options,
                    )
                )
            yield stream

    def _iter_batches(self, names: list[str]) -> Iterator[pa.RecordBatch]:
        row_count = 0
        with self._open_stream(names) as (_, reader):
            for batch in reader:
                try:
                    batch.validate(full=True)
                except pa.ArrowInvalid:
                    raise ValueError("the text is not UTF-8; pass its encoding as `encoding=`") from None
                row_count += len(batch)
                yield batch.select(names)
        # GDAL skips what it cannot read without an error, which would also shift the later ids.
        if row_count < self._expected_row_count:
            raise ValueError(
                f"only {row_count} of {self._expected_row_count} rows can be read; the file or its .dbf "
                "file is truncated, or has deleted rows, which rewriting the file would remove"
            )


@contextmanager
def _ignore_measure_warning() -> Iterator[None]:
    """pyogrio warns that it drops M values, but its Arrow stream keeps them."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"Measured \(M\) geometry")
        yield


def _list_zipped_shapefiles(path: str) -> dict[str, str]:
    """Return the paths of the shapefiles in a ZIP archive, by their names without the suffix."""
    with zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if name.lower().endswith(".shp")]
        return {name[:-4]: name for name in names if archive.open(name).read(len(_SHAPEFILE)) == _SHAPEFILE}
