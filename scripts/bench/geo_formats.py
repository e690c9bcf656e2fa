"""Geographic formats for the `readers` suite, each with its GeoPandas writer and its library's reader."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

type Writer = Callable[[Path, np.ndarray, dict[str, np.ndarray]], None]


def _make_writer(method: str, **options: Any) -> Writer:
    def write(path: Path, points: np.ndarray, columns: dict[str, np.ndarray]) -> None:
        import geopandas

        geometry = geopandas.points_from_xy(points[:, 1], points[:, 0], crs=4326)
        getattr(geopandas.GeoDataFrame(columns, geometry=geometry), method)(path, **options)

    return write


def _read_parquet(path: Path) -> object:
    from pyarrow import parquet

    return parquet.read_table(path)


def _read_feather(path: Path) -> object:
    from pyarrow import feather

    return feather.read_table(path)


def _read_features(path: Path) -> object:
    import pyogrio

    return pyogrio.read_arrow(path)


# The libraries' reads leave WKB undecoded.
FORMATS: dict[str, tuple[str, Writer, Callable[[Path], object]]] = {
    "GeoParquet, WKB": (".parquet", _make_writer("to_parquet"), _read_parquet),
    "GeoParquet, GeoArrow": (".parquet", _make_writer("to_parquet", geometry_encoding="geoarrow"), _read_parquet),
    "Feather": (".feather", _make_writer("to_feather"), _read_feather),
    "GeoPackage": (".gpkg", _make_writer("to_file", SPATIAL_INDEX="NO"), _read_features),
    "GeoJSON": (".geojson", _make_writer("to_file"), _read_features),
    "Shapefile": (".shp", _make_writer("to_file"), _read_features),
    "FlatGeobuf": (".fgb", _make_writer("to_file", SPATIAL_INDEX="NO"), _read_features),
}
ROW_COUNTS = {"GeoJSON": 50_000, "Shapefile": 200_000, "GeoPackage": 500_000, "FlatGeobuf": 500_000}
