"""Tables and geometries in memory, as points and as queries."""

import struct

import duckdb
import geopandas
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import shapely
from astropy.coordinates import SkyCoord
from astropy.table import Table

import kdstore

STOPS = {"name": ["Bern", None, "Chur"], "east": [7.4, 8.5, 9.5], "north": [46.9, 47.4, 46.8], "n": [1, 2, 3]}
XY = np.column_stack([STOPS["east"], STOPS["north"]])
TABLES = {
    "mapping": dict,
    "pandas": lambda columns: pd.DataFrame(columns, index=[5, 3, 9]),
    "polars": lambda columns: pl.DataFrame(columns, schema_overrides={"name": pl.Categorical}),
    "arrow": pa.table,
    "reader": lambda columns: pa.table(columns).to_reader(1),
    "duckdb": lambda columns: duckdb.connect().from_arrow(pa.table(columns)),
    "records": lambda columns: pd.DataFrame(columns).to_records(index=False),
}


def make_frame(crs=None):
    return geopandas.GeoDataFrame({"name": STOPS["name"]}, [5, 3, 9], geometry=shapely.points(XY), crs=crs)


def make_wkb_table(*values, datatype=None):
    field = pa.field("shape", datatype or pa.binary(), metadata={"ARROW:extension:name": "geoarrow.wkb"})
    return pa.table([pa.array(values, field.type)], pa.schema([field]))


@pytest.mark.parametrize("table", TABLES.values(), ids=TABLES)
def test_any_table_is_read(table):
    index = kdstore.build(None, kdstore.read_points(table(STOPS), lat="north", lon="east"))
    assert (index.space, index.crs, index.points([0, 1, 2]).tolist()) == ("latlon", None, XY[:, ::-1].tolist())
    assert index.table([0, 1, 2]).to_pydict() == {"name": STOPS["name"], "n": STOPS["n"]}


def test_tables_and_files_make_one_stream(read, tmp_path):
    (tmp_path / "a.csv").write_text("x,y,n\n1,2,3\n")
    points, table = read([{"x": [4], "y": [5], "n": [6]}, tmp_path / "a.csv"])
    assert (points.tolist(), table["n"].to_pylist()) == ([[4, 5], [1, 2]], [6, 3])


def test_units_and_nulls_are_applied(read):
    ra = pa.field("ra", pa.float64(), metadata={"unit": "rad"})
    table = pa.table([[np.pi, None], [1.0, 2.0]], pa.schema([ra, ("dec", pa.float64())]))
    np.testing.assert_allclose(read(table, invalid="skip")[0], [[180, 1], [np.nan, np.nan]])
    with pytest.raises(ValueError, match="row 1, column 'x': the coordinate is missing"):
        read({"x": np.ma.masked_equal([1, -9], -9), "y": [1, 2]})
    with pytest.raises(ValueError, match="too large for float64"):
        read(pd.DataFrame({"x": [2**53 + 1, None], "y": [1, 2]}, dtype="Int64"))


def test_only_a_record_batch_reader_is_single_pass():
    repeatable, single_pass = (
        kdstore.read_points(TABLES[table_name](STOPS), coords=["n"]) for table_name in ("polars", "reader")
    )
    assert [sum(len(points) for points, _ in stream) for stream in (repeatable, repeatable, single_pass)] == [3, 3, 3]
    with pytest.raises(ValueError, match="only once"):
        list(single_pass)


SHAPES = {
    "frame": make_frame,
    "series": lambda: make_frame().geometry,
    "geometry array": lambda: make_frame().geometry.array,
    "array": lambda: shapely.points(XY),
    "list": lambda: list(shapely.points(XY)),
    "mapping": lambda: {"at": list(shapely.points(XY))},
    "wkb": lambda: make_frame().to_arrow(index=False),
    "interleaved": lambda: make_frame().to_arrow(index=False, geometry_encoding="geoarrow"),
    "separate": lambda: make_frame().to_arrow(index=False, geometry_encoding="geoarrow", interleaved=False),
    "arrow column": lambda: make_frame().geometry.to_arrow(),
    "reader": lambda: pa.table(make_frame().to_arrow(index=False)).to_reader(2),
}


@pytest.mark.parametrize("shapes", SHAPES.values(), ids=SHAPES)
def test_geometries_are_points_additions_and_queries(tmp_path, shapes):
    with kdstore.build(tmp_path / "a.h5", shapes()) as index:
        assert (index.names, index.points([0, 1, 2]).tolist()) == (("x", "y"), XY.tolist())
        assert index.query(shapes()).ids.tolist() == [[0], [1], [2]]
    assert kdstore.update(tmp_path / "a.h5", add=shapes()).tolist() == [3, 4, 5]
    sphere = kdstore.build(None, XY[:, ::-1], space="latlon")
    assert sphere.query(shapes()).distances.tolist() == [[0]] * 3


def test_geometries_keep_the_shape_of_their_batch():
    index = kdstore.build(None, XY)
    assert index.query(shapely.Point(8.5, 47)).ids.tolist() == [1]
    assert index.query(shapely.points(XY).reshape(3, 1)).ids.shape == (3, 1, 1)


def test_geodataframe_columns_are_stored_by_default():
    point_frame = make_frame(4326).assign(lat=[1, 2, 3], outline=lambda table: table.envelope)
    index = kdstore.build(None, point_frame)
    assert (index.names, list(index.columns)) == (("geometry_lat", "lon"), ["name", "lat", "outline"])
    assert index.query(point_frame).distances.max() == 0
    assert list(kdstore.build(None, point_frame, columns=["name"]).columns) == ["name"]
    assert list(kdstore.build(None, point_frame, columns={"n": [1, 2, 3]}).columns) == ["n"]
    assert len(kdstore.build(None, [point_frame, point_frame])) == 6


def test_coordinate_columns_replace_non_point_geometry():
    outlines = make_frame().assign(x=XY[:, 0], y=XY[:, 1], geometry=lambda table: table.buffer(1))
    index = kdstore.build(None, outlines)
    assert (index.points(0).tolist(), list(index.columns)) == (XY[0].tolist(), ["name"])
    assert index.query(outlines).ids.tolist() == [[0], [1], [2]]


@pytest.mark.parametrize("other", [shapely.LineString([(0, 0), (1, 1)]), shapely.MultiPoint([(0, 0)])])
def test_non_point_error_names_the_row(other):
    shapes = [shapely.Point(1, 2), None, other]
    for value in (shapes, geopandas.GeoSeries(shapes), make_wkb_table(*shapely.to_wkb(shapes)).to_reader(2)):
        with pytest.raises(ValueError, match=f"row 2: the geometry is a {other.geom_type}"):
            kdstore.build(None, value, invalid="skip")
    with pytest.raises(ValueError, match="row 2 of the queries"):
        kdstore.build(None, XY).query(shapes, invalid="skip")


@pytest.mark.parametrize("datatype", [pa.binary(), pa.large_binary(), pa.binary_view()], ids=str)
@pytest.mark.parametrize("flavor", ["iso", "extended"])
@pytest.mark.parametrize("order", [0, 1])
@pytest.mark.parametrize("text", ["POINT (1 2)", "POINT Z (1 2 3)", "POINT M (1 2 9)", "POINT ZM (1 2 3 9)"])
def test_wkb_matches_shapely(read, text, order, flavor, datatype):
    point = shapely.from_wkt(text)
    wkb = shapely.to_wkb(point, byte_order=order, flavor=flavor)
    expected = shapely.get_coordinates(point, include_z=point.has_z)[0]
    points, _ = read(make_wkb_table(wkb, wkb, None, wkb, datatype=datatype).slice(1), invalid="skip")
    np.testing.assert_array_equal(points, [expected, expected * np.nan, expected])


def test_corrupt_wkb_is_rejected_and_empty_point_is_missing(read):
    valid = struct.pack("<BIdd", 1, 1, 1, 2)
    with pytest.raises(ValueError, match="row 1: the geometry is damaged"):
        read(make_wkb_table(valid, valid[:-3]))
    for value in (make_wkb_table(valid, shapely.Point().wkb), [shapely.Point(1, 2), shapely.Point()]):
        with pytest.raises(ValueError, match=r"row 1.*missing"):
            read(value)


def test_heights_are_never_dropped_silently(read):
    point_2d, point_3d = shapely.Point(1, 2).wkb, shapely.Point(1, 2, 3).wkb
    with pytest.raises(ValueError, match="row 1: the point has a height"):
        read(make_wkb_table(point_2d, point_3d).to_reader(1))
    with pytest.raises(ValueError, match="row 0, column 'z'"):
        read(make_wkb_table(point_2d, point_3d))
    assert read(make_wkb_table(point_2d, point_3d), coords=["x", "y"])[1]["z"].to_pylist() == [None, 3]


@pytest.mark.parametrize("view", [np.ndarray, np.recarray])
def test_records_are_matched_by_name(view):
    index = kdstore.build(None, np.array([(1, 2), (2, 1)], [("a", "f8"), ("b", ">i4")]).view(view))
    queries = np.array([("p", 1, 2)], [("name", "U1"), ("b", "f4"), ("a", "f4")]).view(view)
    assert (index.names, index.query(queries).ids.tolist()) == (("a", "b"), [[1]])
    assert index.query(queries[0]).ids.tolist() == [1]


def test_sky_coordinates_and_catalogs(tmp_path):
    stars = SkyCoord(XY[:, 0], XY[:, 1], unit="deg")
    catalog = Table({"n": [1, 2, 3], "RAJ2000": stars.ra.to("rad"), "DEJ2000": stars.dec})
    for number, points in enumerate([stars.galactic, catalog]):
        with kdstore.build(path := tmp_path / f"{number}.h5", points) as index:
            assert (index.space, len(index.columns)) == ("radec", number)
            assert max(index.query(queries).distances.max() for queries in (stars, list(stars), catalog)) < 1e-6
        assert kdstore.update(path, add=points).tolist() == [3, 4, 5]


@pytest.mark.parametrize("series", [lambda v: pd.Series(v, dtype="boolean"), pl.Series, pa.array])
def test_mask_with_nulls_is_rejected(series):
    index = kdstore.build(None, XY)
    assert index.subset(series([True, False, True])).ids.tolist() == [0, 2]
    with pytest.raises(TypeError, match=r"booleans with nulls.*fillna"):
        index.subset(series([True, None, False]))
