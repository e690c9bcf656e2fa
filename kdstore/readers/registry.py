"""The table of file formats, their detection by suffix or signature, and the dispatch to their readers."""

import os
import re
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

from ..runtime.extras import make_missing_extra_error
from ..runtime.paths import require_local_path
from .formats import HDF5_SUFFIXES
from .formats.members import reject_member, split_member
from .options import ReadOptions
from .source import Source, error_context


class _Format(NamedTuple):
    name: str
    suffixes: str
    signature: bytes | None = None  # matches the first bytes, and never the start of delimited text
    reader: str | None = None  # "module:callable" in `formats`, called with the path and the options
    extra: str | None = None  # the package extra that installs the reader's library
    has_members: bool = False  # the reader also takes the NAME of "file:NAME", after the path
    compressions: str = ""  # the suffixes that the reader decompresses


_COMPRESSIONS = ".gz .gzip .bz2 .xz .zst .snappy .lz4"
_HEAD_BYTES = 4096
_AstropyFormat = partial(_Format, extra="astro", compressions=".gz .bz2 .xz")
_OgrFormat = partial(_Format, reader="ogr:open_vector_source", extra="geo", has_members=True)

_TEXT = _Format("CSV and other delimited text", "", None, "delimited_text:open_text_source", compressions=_COMPRESSIONS)
_PARQUET = _Format("Parquet", ".parquet .parq .pq", rb"PAR1\x15", "parquet:ParquetSource")
# The extra is for the calendars and grid mappings that a group may declare.
_HDF5 = _Format("HDF5", HDF5_SUFFIXES, rb"\x89HDF\r\n", "hdf5:open_hdf5_source", "netcdf", has_members=True)
_SHAPEFILE = _OgrFormat("Shapefile", ".shp .shz")

# Among formats that share a suffix, the first whose signature matches is selected, or else the last.
_FORMATS = [
    _TEXT,
    _PARQUET,
    _Format("Feather", ".feather .arrow .arrows .ipc", rb"ARROW1\0|FEA1\0|\xff{4}", "feather:FeatherSource"),
    _Format("NumPy", ".npy .npz", rb"\x93NUMPY", "npy:open_numpy_source", has_members=True),
    _HDF5,
    _Format(
        "NetCDF", ".nc .nc3 .nc4 .cdf", rb"CDF[\x01\x02\x05]", "netcdf:open_netcdf_source", "netcdf", has_members=True
    ),
    _OgrFormat("GeoPackage", ".gpkg", rb"SQLite format 3\0.{52}GP(?:KG|1)"),
    _OgrFormat(
        "GeoJSON",
        ".geojson .geojsonl .geojsons .json .jsonl .ndjson",
        rb'(?:\xef\xbb\xbf)?[\s\x1e]*\{.*"type"\s*:\s*"Feature(?:Collection)?"',
    ),
    _Format(
        "JSON Lines",
        ".jsonl .ndjson .json",
        rb"(?:\xef\xbb\xbf)?[\s\x1e]*\{[^\r\n]*\}[ \t]*(?:[\r\n][\s\x1e]*\{|\s*\Z)",
        "json_lines:JsonLinesSource",
        compressions=_COMPRESSIONS,
    ),
    _Format("Excel", ".xlsx .xlsm", None, "xlsx:XlsxSource", "excel", has_members=True),
    _SHAPEFILE,
    _OgrFormat("FlatGeobuf", ".fgb", rb"fgb\x03"),
    _AstropyFormat("FITS", ".fits .fit .fts .fz", rb"SIMPLE  = {20}T", "fits:open_fits_source", has_members=True),
    _AstropyFormat("ECSV", ".ecsv", None, "ecsv:open_ecsv_source"),
    _AstropyFormat(
        "IPAC",
        ".ipac",
        # A keyword or comment line, or column names between bars above their types or a row without bars.
        rb"\s*\\(?:[\w.-]+ *=|\s)|\|[^\n]*\|[ \r]*\n"
        rb"(?:\|(?:[ -]*(?:double|real|float|int|long|char|date|[drfilc])[ -]*\|)+| [^|\n]*\n)",
        "ipac:open_ipac_source",
    ),
    _AstropyFormat(
        "VOTable",
        ".vot .votable .xml",
        rb"(?:\xef\xbb\xbf)?\s*(?:<[?!].*)?<(?:\w+:)?VOTABLE\b",
        "votable:open_votable_source",
        has_members=True,
    ),
    _Format("LAS and LAZ", ".las .laz", rb"LASF.{20}\x01", "las:LasSource", "las"),
    _Format("PLY", ".ply", rb"ply\r?\n(?:format|comment) ", "ply:open_ply_source"),
    _Format("PCD", ".pcd", rb"# \.PCD v", "pcd:open_pcd_source", "clouds"),
    _Format("GRIB", ".grib .grib2 .grb .grb2"),
    _Format("ORC", ".orc", rb"ORC[\0-\x08]"),
    _Format("Avro", ".avro", rb"Obj\x01"),
    _Format("E57", ".e57", rb"ASTM-E57"),
    _Format("Mesh", ".obj .stl .off .glb .gltf .vtk .vtp .vtu"),
    _Format("Shapefile companion", ".shx .dbf .prj"),
    _Format("OpenStreetMap", ".osm .pbf"),
    _Format("KML", ".kml .kmz"),
    _Format("GPX", ".gpx"),
    _Format("XML and HTML", ".xml .gml .html", rb"<\?xml |(?i:<!doctype html)"),
    _Format("JSON", ".json .topojson"),
    _Format("TIFF", ".tif .tiff", rb"II[*+]\0|MM\0[*+]"),
    _Format("Database", ".sqlite .sqlite3 .duckdb", rb"SQLite format 3\0|.{8}DUCK.\0"),
    _Format("Non-xlsx spreadsheet", ".xlsb .xls .ods", rb"\xd0\xcf\x11\xe0"),
    _Format("MATLAB", "", rb"MATLAB \d\.\d MAT-file"),
    _Format("R, Stata, SPSS and SAS", ".rds .rda .rdata .dta .sav .sas7bdat"),
    _Format("Pickle", ".pkl .pickle .joblib", rb"\x80[\x02-\x05]"),
    _Format("Archive", ".zip .tar .tgz .7z .rar", rb"PK\x03\x04"),
]
_TABLE_SUFFIXES = ".csv .tsv .xyz .orc .avro .feather .arrow .jsonl .npy .las .laz"


def open_sources(path: str, options: ReadOptions) -> list[Source]:
    """Return the source for a file, or one for each Parquet file in a directory."""
    require_local_path(path)
    if not os.path.isdir(path):
        with error_context("standard input" if path == "-" else path):
            return [_open_file(path, options)]

    from .formats.parquet import ParquetSource

    sources: list[Source] = []
    for file in _list_parquet_files(Path(path)):
        with error_context(str(file)):
            sources.append(ParquetSource(str(file), options, file.relative_to(path).parent.parts))
    return sources


def _open_file(name: str, options: ReadOptions) -> Source:
    path, member = split_member(name)
    if path != "-":
        os.stat(path)  # raises the same FileNotFoundError for every format
    file_format = _TEXT if path == "-" else _detect_format(Path(path))
    if member and member.startswith("/") and not file_format.has_members:
        file_format = _HDF5  # it can follow the header of another format, as in MATLAB files
    if file_format.reader is None:
        supported = ", ".join(entry.name for entry in _FORMATS if entry.reader)
        raise ValueError(
            f"{file_format.name} files are not supported. Unpack or convert the file to one of: {supported}"
        )
    if not file_format.has_members:
        reject_member(member)
    # Readers are imported on demand, since their libraries together take seconds to import.
    module_name, reader_name = file_format.reader.split(":")
    try:
        module = import_module(f".formats.{module_name}", __package__)
        reader: Callable[..., Source] = getattr(module, reader_name)
        return reader(path, member, options) if file_format.has_members else reader(path, options)
    except ModuleNotFoundError as error:
        if file_format.extra is None:
            raise
        raise make_missing_extra_error(file_format.extra, f"reading {file_format.name} files", error.name) from None


def _list_parquet_files(directory: Path) -> list[Path]:
    """Files such as a README are ignored. A table in another format is an error."""
    from .formats.parquet_directory import list_dataset_files

    is_parquet = {file: _detect_format(file) == _PARQUET for file in list_dataset_files(directory)}
    if not any(is_parquet.values()):
        raise ValueError(f"{directory} is a directory with no Parquet files; name the files to read")
    table_suffixes = f"{_TABLE_SUFFIXES} {_PARQUET.suffixes}".split()
    for file in is_parquet:
        if not is_parquet[file] and _get_uncompressed_suffix(file) in table_suffixes:
            raise ValueError(
                f"{directory} holds Parquet files but also {file}; move that file, or name the files to read"
            )
    return [file for file in is_parquet if is_parquet[file]]


def _detect_format(path: Path) -> _Format:
    suffix = path.suffix.lower()
    if suffix == ".zip" and _contains_shapefile(path):
        return _SHAPEFILE
    candidates = _find_formats(suffix)
    if len(candidates) != 1 and path.is_file():  # reading a pipe would consume its bytes
        with path.open("rb") as file:
            head = file.read(_HEAD_BYTES)
        for candidate in candidates or _FORMATS:
            if candidate.signature and re.match(candidate.signature, head, re.DOTALL):
                return candidate
    if candidates:
        return candidates[-1]
    inner_suffix = _get_uncompressed_suffix(path)
    if inner_suffix == ".json":  # Spark names compressed JSON Lines this way
        inner_suffix = ".jsonl"
    inner = (_find_formats(inner_suffix) or [_TEXT])[-1]
    if inner.reader is None or suffix in inner.compressions.split() or inner is _TEXT:
        return inner
    # ECSV is also delimited text, whose reader supports more compressions than astropy.
    return _TEXT if inner.name == "ECSV" else _Format(f"Compressed {inner.name}", "")


def _find_formats(suffix: str) -> list[_Format]:
    return [file_format for file_format in _FORMATS if suffix in file_format.suffixes.split()]


def _get_uncompressed_suffix(path: Path) -> str:
    return (path.with_suffix("") if path.suffix.lower() in _COMPRESSIONS.split() else path).suffix.lower()


def _contains_shapefile(path: Path) -> bool:
    import zipfile

    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return any(name.lower().endswith(".shp") for name in archive.namelist())
