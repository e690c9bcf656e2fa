"""Distinguishes URLs from local paths, redacts URLs, and validates the suffix of a new index."""

import errno
import os
import re

_OTHER_FORMAT_SUFFIXES = {
    *(".csv", ".tsv", ".psv", ".tab", ".txt", ".ecsv", ".json", ".jsonl", ".ndjson", ".xml", ".html"),
    *(".xlsx", ".xls", ".ods", ".parquet", ".parq", ".pq", ".feather", ".arrow", ".orc", ".avro"),
    *(".npy", ".npz", ".pkl", ".pickle", ".joblib", ".mat", ".nc", ".zarr", ".fits", ".fit", ".vot"),
    *(".las", ".laz", ".ply", ".pcd", ".xyz", ".pts", ".e57", ".obj", ".stl", ".vtk"),
    *(".geojson", ".shp", ".gpkg", ".fgb", ".kml", ".kmz", ".gpx", ".sqlite", ".duckdb"),
    *(".png", ".jpg", ".svg", ".pdf", ".tif", ".tiff", ".zip", ".tar", ".gz", ".bz2", ".xz", ".zst"),
}


def is_url(path: object) -> bool:
    return isinstance(path, str) and "://" in path and re.match(r"(?i)[a-z][a-z0-9+.-]+://", path) is not None


def redact_url(url: str) -> str:
    """Return `url` without its user, password, query and fragment."""
    # A password may contain a character that should have been escaped, and a path or a query an @.
    userinfo = r"[^/\\?#]*@|[^/\\?#@:\[]*:(?!\d*[/\\?#])[^@]*@"
    return re.sub(r"(?s)[?#].*", "", re.sub(rf"^([^:]*:[/\\]*)(?:{userinfo})", r"\1", url))


def require_local_path(path: str | os.PathLike[str] | None) -> None:
    text = "" if path is None else os.fsdecode(path)
    # pathlib collapses the two slashes after a scheme into one.
    is_collapsed_url = ":" in text and re.match(r"(?i)(?:https?|ftp|s3a?|gs|hdfs):[/\\]", text)
    if (is_url(text) or is_collapsed_url) and not os.path.exists(os.path.dirname(text)):
        message = (
            "the path is a URL, which is supported only for opening an index, as a string; build or update "
            "an index locally and upload the result, and download or mount any other file"
        )
        raise FileNotFoundError(errno.ENOENT, message, redact_url(text))


def check_index_suffix(path: str | os.PathLike[str] | None) -> None:
    """Reject a `path` for a new index whose suffix belongs to another file format."""
    if path is None:
        return
    from pathlib import Path  # slow to import

    if (index_path := Path(path)).suffix.lower() in _OTHER_FORMAT_SUFFIXES:
        raise ValueError(
            f"an index is an HDF5 file, not a {index_path.suffix} file; use a name such as "
            f"{index_path.with_suffix('.h5').name!r}"
        )
