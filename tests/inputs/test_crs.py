"""Points in another reference system are transformed as GeoPandas would, or rejected."""

import geopandas
import numpy as np
import pandas as pd
import pyproj
import pytest

import kdstore

LON, LAT = np.array([[7.44, 8.54, 6.14], [46.95, 47.37, 46.2]])
UTM, SWISS, NORTH_FIRST, GRADS, GEOCENTRIC, MARS = 32632, 2056, 3035, 4807, 4978, "IAU_2015:49900"


def make_points(crs=4326, z=None):
    return geopandas.GeoSeries.from_xy(LON, LAT, z, crs=4326 if z is None else 4979).to_crs(crs)


def make_untransformed(crs, *z):
    return geopandas.GeoSeries.from_xy(LON, LAT, *z, crs=crs)


@pytest.mark.parametrize("index_crs", [4326, UTM, NORTH_FIRST])
@pytest.mark.parametrize("other", ["OGC:CRS84", SWISS, NORTH_FIRST, GRADS])
def test_queries_additions_and_inputs_are_transformed(tmp_path, index_crs, other):
    expected = make_points(other).to_crs(index_crs).get_coordinates().to_numpy()[:, :: -1 if index_crs == 4326 else 1]
    with kdstore.build(path := tmp_path / "a.h5", make_points(index_crs)) as index:
        assert (index.crs, index.space) == (f"EPSG:{index_crs}", "latlon" if index_crs == 4326 else "euclidean")
        np.testing.assert_allclose(
            index.query(make_points(other)).distances, index.query(expected).distances, atol=1e-6
        )
    kdstore.update(path, add=make_points(other))
    kdstore.update(path, add=kdstore.read_points(make_points(other)))
    both = kdstore.build(None, kdstore.read_points([make_points(index_crs), make_points(other)]))
    for actual in (*kdstore.open(path).points([[3, 4, 5], [6, 7, 8]]), both.points([3, 4, 5])):
        np.testing.assert_allclose(actual, expected, rtol=1e-12)


@pytest.mark.parametrize("layout", ["file", "folder"])
def test_crs_is_preserved_by_every_rewrite(tmp_path, layout):
    kdstore.build(path := tmp_path / "a.h5", make_points(UTM), layout=layout).close()
    kdstore.update(path, add=make_points(), delete=[0])
    assert kdstore.open(path).query(make_points()).distances.max() < 1e-6
    kdstore.compact(path)
    kdstore.open(path).subset([1]).save(tmp_path / "b.h5")
    merged = kdstore.merge(None, [kdstore.build(None, [[0.0, 0.0]]), path])
    assert {kdstore.open(path).crs, kdstore.open(tmp_path / "b.h5").crs, merged.crs} == {f"EPSG:{UTM}"}


def test_indexes_in_two_systems_are_not_merged_or_paired():
    index = kdstore.build(None, make_points(UTM))
    with pytest.raises(ValueError, match="different reference systems"):
        index.count_pairs(1, kdstore.build(None, make_points(SWISS)))
    assert len(kdstore.merge(None, [index, kdstore.build(None, make_points(pyproj.CRS(UTM).to_wkt("WKT1_ESRI")))])) == 6
    with pytest.raises(ValueError, match=r"different reference systems.*32N.*LV95"):
        kdstore.merge(None, [kdstore.build(None, [[0.0, 0.0]]), index, kdstore.build(None, make_points(SWISS))])


def test_latlon_stores_degrees_from_greenwich():
    for index in (kdstore.build(None, make_points(GRADS)), kdstore.build(None, make_points(UTM), space="latlon")):
        assert (index.crs, index.space, index.names) == ("EPSG:4326", "latlon", ("lat", "lon"))
        np.testing.assert_allclose(index.points([0, 1, 2]), np.column_stack([LAT, LON]), atol=1e-6)


def test_other_datum_is_stored_and_applies_to_plain_numbers():
    index = kdstore.build(None, make_points(4230))
    table = pd.DataFrame(index.points([0, 1, 2]), columns=["lat", "lon"])
    (points, _), *_ = kdstore.read_points(table, like=index)
    assert (index.crs, index.query(table).distances.max(), index.query(points).distances.max()) == ("EPSG:4230", 0, 0)
    assert (
        index.query(make_points()).distances.max() < 1e-4 < 0.05 < index.query(make_untransformed(4230)).distances.min()
    )


def test_latlon_columns_are_projected_for_planar_index():
    index, table = kdstore.build(None, make_points(UTM)), pd.DataFrame({"lon": LON, "lat": LAT})
    (points, _), *_ = kdstore.read_points(table, like=index)
    assert index.query(table).distances.max() == index.query(points).distances.max() == 0


def test_index_without_crs():
    sphere = kdstore.build(None, np.column_stack([LAT, LON]), space="latlon")
    assert sphere.query(make_points(UTM)).distances.max() < 1e-6
    planar = kdstore.build(None, make_points(UTM).get_coordinates())
    with pytest.raises(ValueError, match="build the index with `crs=`"):
        planar.query(make_points(UTM))
    degrees = kdstore.build(None, {"lon": LON, "lat": LAT}, space="euclidean")
    assert degrees.query(make_points()).distances.max() == 0
    swapped = kdstore.build(None, make_points(UTM).get_coordinates()[["y", "x"]])
    sky = kdstore.build(None, [[1, 2]], space="radec")
    for index, crs, message in (
        (planar, 4326, "no reference system"),
        (swapped, UTM, "axis order"),
        (sky, 4326, "radec"),
    ):
        with pytest.raises(ValueError, match=message):
            index.query(make_points(crs))
        with pytest.raises(ValueError, match=message):
            kdstore.read_points(make_points(crs), like=index)


def test_crs_argument_labels_plain_numbers_and_transforms_geometries():
    expected = make_points(UTM).get_coordinates()
    for points in (expected, make_points(SWISS), kdstore.read_points({"lat": LAT, "lon": LON})):
        index = kdstore.build(None, points, crs=UTM)
        assert (index.crs, index.names) == (f"EPSG:{UTM}", ("x", "y"))
        np.testing.assert_allclose(index.points([0, 1, 2]), expected, atol=0.01)
    assert kdstore.build(None, make_untransformed(None), crs=4258).points(0).tolist() == [LAT[0], LON[0]]


@pytest.mark.parametrize(
    ("points", "options", "message"),
    [
        ([[1, 2]], {"crs": 4326}, "axis order is ambiguous"),
        ([[1, 2]], {"crs": GRADS, "space": "latlon"}, "degrees from Greenwich"),
        ([[1, 2]], {"crs": UTM, "space": "radec"}, "the sky"),
        ([[1, 2]], {"crs": "Atlantis"}, "not a coordinate reference system"),
        ([[1, 2, 3, 4]], {"crs": UTM}, "2 or 3 coordinates"),
        ({"northing": [1], "easting": [2]}, {"crs": UTM}, "axis order"),
        (make_untransformed(MARS), {}, "not on the Earth"),
        (make_untransformed("EPSG:26910+6360", LAT), {}, "another unit than z"),
    ],
)
def test_incompatible_crs_is_rejected(points, options, message):
    with pytest.raises(ValueError, match=message):
        kdstore.build(None, points, **options)


@pytest.mark.parametrize("crs", [MARS, "+proj=longlat +ellps=bessel", 'LOCAL_CS["site",UNIT["metre",1]]'])
def test_ballpark_transformation_is_rejected(crs):
    with pytest.raises(ValueError, match="no transformation of known accuracy"):
        kdstore.build(None, make_points()).query(make_untransformed(crs))
    assert (
        kdstore.build(None, make_untransformed(crs), space="euclidean").query(make_untransformed(crs)).distances.max()
        == 0
    )


def test_heights_are_transformed(tmp_path):
    heights = [500.0, 400.0, 375.0]
    sphere = kdstore.build(None, make_points(4979, heights))
    assert sphere.take([0, 1, 2], "z").tolist() == heights
    assert sphere.query(make_points(GEOCENTRIC, heights)).distances.max() < 1e-6
    with kdstore.build(tmp_path / "a.h5", make_points(UTM, heights)) as index_3d:
        for crs in (4979, GEOCENTRIC):
            assert index_3d.query(make_points(crs, heights)).distances.max() < 1e-3
        with pytest.raises(ValueError, match="have 2 coordinates"):
            index_3d.query(make_points())
        with pytest.raises(ValueError, match="heights may be in different units"):
            index_3d.query(make_untransformed(2227, heights))
    kdstore.update(tmp_path / "a.h5", add=make_points(4979, heights))
    np.testing.assert_allclose(*kdstore.open(tmp_path / "a.h5").points([[0, 1, 2], [3, 4, 5]]))


def test_transformation_error_names_the_row():
    with pytest.raises(ValueError, match=r"row 1: \(7.0, 95.0\) cannot be transformed"):
        kdstore.build(None, geopandas.GeoSeries.from_xy([7, 7], [45, 95], crs=4326), crs=UTM)


def test_proj_network_is_disabled(monkeypatch):
    index, network_states, transform = kdstore.build(None, make_points()), [], pyproj.Transformer.transform
    queries, state = make_points(UTM), [True]
    monkeypatch.setattr(pyproj.network, "is_network_enabled", lambda: state[-1])
    monkeypatch.setattr(pyproj.network, "set_network_enabled", state.append)
    monkeypatch.setattr(
        pyproj.Transformer, "transform", lambda *a, **k: network_states.append(state[-1]) or transform(*a, **k)
    )
    index.query(queries)
    assert (network_states, state[-1]) == ([False], True)


def test_plain_use_and_wgs84_need_no_pyproj(python, tmp_path):
    make_points().to_frame("geometry").to_parquet(tmp_path / "a.parquet")
    kdstore.build(tmp_path / "a.h5", make_points(UTM)).close()
    output = python("""
        import sys, kdstore
        kdstore.open("a.h5").query([1.0, 2.0])
        print("kdstore.inputs.crs" in sys.modules, kdstore.build(None, kdstore.read_points("a.parquet")).crs)
        print({"pyproj", "shapely", "pandas"} & {*sys.modules})
    """)
    assert output.splitlines() == ["False EPSG:4326", "set()"]
