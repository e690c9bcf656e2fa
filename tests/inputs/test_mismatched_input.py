"""Input whose names or reference system do not match the index's is rejected."""

import dask.dataframe as dd
import geopandas as gpd
import numpy as np
import pandas as pd
import polars as pl
import pyproj
import pytest
import shapely

import kdstore
import kdstore.dask

POINTS = np.array([[47.0, 8.0], [8.0, 47.0]])
SHIFTED_UTM = "+proj=utm +zone=32 +ellps=intl +towgs84=-104.1,-49.1,-9.9,0.971,-2.917,0.714,-11.68"


def make_geometries(points, crs):
    return gpd.GeoSeries(shapely.points(points), crs=crs)


@pytest.mark.parametrize(
    ("options", "labels"),
    [
        ({"space": "latlon"}, ["Laenge", "Breite"]),
        ({"space": "latlon", "names": ["lat", "lon"]}, ["Laenge", "Breite"]),
        ({"space": "latlon"}, ["Laenge", 0]),
        ({"space": "radec"}, ["b", "l"]),
        ({"names": ["height", "width"]}, ["width_cm", "height_cm"]),
        ({"names": ["height", "width"]}, ["x", "y"]),
        ({"names": ["height", "width"]}, ["height", "weight"]),
        ({"crs": 2056}, ["Hoch", "Rechts"]),
    ],
)
def test_unmatched_names_are_rejected(tmp_path, options, labels):
    index = kdstore.build(path := tmp_path / "index.h5", POINTS, **options)
    frame = pd.DataFrame(POINTS, columns=labels)
    frame.to_csv(csv_path := tmp_path / "points.csv", index=False)
    for call in (
        lambda: index.query(frame),
        lambda: index.query(pl.from_pandas(frame)),
        lambda: index.count_box(frame.min(), frame.max()),
        lambda: index.query_boxes(frame, frame),
        lambda: index.join(frame),
        lambda: index.join(csv_path),
        lambda: kdstore.update(path, add=frame),
        lambda: kdstore.update(path, add=kdstore.read_points(csv_path, like=index)),
        lambda: kdstore.build(None, iter([POINTS, frame]), **options),
        lambda: kdstore.dask.query(index, dd.from_pandas(frame)),
    ):
        with pytest.raises(ValueError, match=r"matches none|axis order|cannot tell which"):
            call()
    assert index.query(frame.to_numpy()).distances.max() == 0


def test_indexes_with_unmatched_names_are_not_combined():
    unnamed, left, right = (kdstore.build(None, POINTS, names=names) for names in (None, "ab", "cd"))
    with pytest.raises(ValueError, match="'c' matches none"):
        kdstore.merge(None, [unnamed, left, right])
    with pytest.raises(ValueError, match="'c' matches none"):
        left.count_pairs(1, right)


@pytest.mark.parametrize("labels", [[0, 1], ["0", "1"], ["column1", "column2"], ["column_0", "column_1"]])
def test_default_labels_are_positional(labels):
    frame = pd.DataFrame(POINTS, columns=labels)
    assert kdstore.build(None, POINTS, space="latlon").query(frame).ids.tolist() == [[0], [1]]
    assert kdstore.build(None, frame).query({"a": 8, "b": 47}).ids.tolist() == [1]


def test_explicit_choice_overrides_names():
    frame = pd.DataFrame(POINTS, columns=["Breite", "Laenge"])
    index = kdstore.build(None, iter([frame, frame[["Laenge", "Breite"]]]), space="latlon", names=["a", "b"])
    assert index.points(index.ids).tolist() == POINTS.tolist() * 2
    assert index.query({"lat": 8, "lon": 47}).ids.tolist() == [1]
    assert index.join(kdstore.read_points(frame, lat="Breite", lon="Laenge"))["id"].to_pylist() == [0, 1]


@pytest.mark.parametrize("layout", ["file", "folder"])
def test_index_without_crs_rejects_projected_input(tmp_path, layout):
    index = kdstore.build(path := tmp_path / "index", POINTS, layout=layout)
    projected = make_geometries([[2_600_000, 1_200_000]], 2056)
    projected.to_frame("geometry").to_parquet(file := tmp_path / "points.parquet")
    for call in (
        lambda: kdstore.update(path, add=projected),
        lambda: kdstore.update(path, add=kdstore.read_points(file)),
        lambda: index.query(projected),
        lambda: index.join(file),
        lambda: index.query_polygons(projected.buffer(1)),
    ):
        with pytest.raises(ValueError, match=r"EPSG:2056.*no reference system"):
            call()
    assert index.query(make_geometries(POINTS, None)).distances.max() == 0


def test_planar_latlon_names_imply_wgs84():
    index = kdstore.build(None, [[9.0, 45.0]], names=["lon", "lat"], space="euclidean")
    assert index.query(make_geometries([[9.0, 45.0]], 4326).to_crs(4230)).distances < 1e-7


@pytest.mark.parametrize(
    ("source", "target"),
    [
        (SHIFTED_UTM, "EPSG:23032"),
        ("EPSG:23032", SHIFTED_UTM),
        (SHIFTED_UTM, "+proj=utm +zone=32 +ellps=intl +towgs84=-87,-98,-121"),
    ],
)
def test_datum_shift_is_applied(source, target):
    point = (500_000.0, 5_000_000.0)
    expected = pyproj.Transformer.from_crs(source, target, always_xy=True).transform(*point)
    assert np.hypot(*np.subtract(expected, point)) > 1
    index = kdstore.build(None, [expected], crs=target)
    assert index.query(make_geometries([point], source)).distances < 1e-6
    with pytest.raises(ValueError, match="different reference systems"):
        kdstore.merge(None, [index, kdstore.build(None, [point], crs=source)])
