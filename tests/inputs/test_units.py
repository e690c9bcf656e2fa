"""A unit is converted to the index's, or rejected."""

import astropy.units as u
import h5py
import numpy as np
import pandas as pd
import pint
import pyarrow as pa
import pytest
import xarray as xr
from astropy.coordinates import Angle
from astropy.table import QTable, Table

import kdstore
import kdstore.scipy
import kdstore.sklearn

SKY = np.array([[10, 20], [10, 20 + 30 / 3600], [10, 20 + 90 / 3600], [200, -45]])


@pytest.fixture
def sky():
    return kdstore.build(None, SKY, space="radec", columns={"flux": [1.0, 3.0, 50.0, 70.0]})


def test_every_distance_is_converted(sky, quantity):
    minute = quantity(1, "arcmin")
    assert sky.count_radius(SKY[0], minute) == 2
    assert sky.count_radius(SKY[:2], quantity([2, 0.25], "arcmin")).tolist() == [3, 1]
    assert sky.count_radius(SKY[:2], [quantity(2, "arcmin"), quantity(1, "arcsec")]).tolist() == [3, 1]
    assert sky.query_radius(SKY[0], minute).ids.tolist() == [0, 1]
    assert sky.query(SKY[0], 3, max_distance=minute).ids.tolist() == [0, 1, kdstore.MISSING]
    assert sky.query_self(max_distance=quantity(0.75, "arcmin")).ids[:3, 0].tolist() == [1, 0, kdstore.MISSING]
    assert sky.interpolate(SKY[0], "flux", weights="uniform", max_distance=minute) == 2
    assert sky.count_pairs(quantity([0.75, 2], "arcmin")).tolist() == [1, 3]
    assert sky.query_pairs(quantity(0.75, "arcmin")).j.tolist() == [1]


def test_lengths_and_arcs_on_the_earth(quantity):
    index = kdstore.build(None, [(0, 0), (0, 0.004), (0, 0.9), (0, 1.1)], space="latlon")
    radii = quantity(500, "m"), quantity(110, "km"), quantity(1, "degree")
    assert [index.count_radius((0, 0), r) for r in radii] == [2, 3, 3]


def test_coordinates_are_converted(tmp_path, sky, quantity):
    radians = quantity(np.radians(SKY), "radian")
    assert sky.query(radians).ids.ravel().tolist() == [0, 1, 2, 3]
    assert sky.query(list(radians)).ids.ravel().tolist() == [0, 1, 2, 3]
    assert sky.query([[quantity(np.radians(200), "radian"), quantity(-45, "degree")]]).distances < 1e-6
    assert sky.query_box(quantity([3, -1], "radian"), quantity([4, 0], "radian")).tolist() == [3]
    kdstore.build(tmp_path / "a.h5", iter([radians[:2], radians[2:]]), space="radec")
    kdstore.update(tmp_path / "a.h5", add=radians)
    np.testing.assert_allclose(kdstore.open(tmp_path / "a.h5").points(range(8)), np.vstack([SKY, SKY]))


@pytest.mark.parametrize(
    "call",
    [
        lambda index, meters: index.count_radius([0, 0], meters(1)),
        lambda index, meters: index.query([0, 0], max_distance=meters(1)),
        lambda index, meters: index.query(meters([0, 0])),
        lambda index, meters: index.count_box(meters([0, 0]), [1, 1]),
        lambda index, meters: index.count_pairs(meters(1)),
        lambda index, meters: index.where("height", "<", meters(1)),
        lambda index, meters: index.where("height", "in", meters([1, 2])),
        lambda index, meters: kdstore.build(None, SKY, period=meters(500)),
        lambda index, meters: kdstore.build(None, SKY, period=[None, meters(500)]),
    ],
)
def test_unit_is_rejected_if_index_has_none(quantity, call):
    with pytest.raises(ValueError, match="has no unit"):
        call(kdstore.build(None, SKY, columns={"height": range(4)}), lambda values: quantity(values, "m"))


def test_unit_of_another_dimension_is_rejected(sky, quantity):
    with pytest.raises(ValueError, match="not known as an angle"):
        sky.count_radius(SKY, quantity(1, "km"))
    with pytest.raises(ValueError, match="not known as an angle"):
        sky.query(quantity(SKY, "s"))


def test_dimensionless_quantity_is_accepted():
    index = kdstore.build(None, u.Quantity(SKY))
    assert index.count_radius(SKY[0], pint.Quantity(0.01)) == 2


def test_table_columns_have_separate_units(sky):
    columns = {"ra": Angle(SKY[:, 0] / 15, u.hourangle), "dec": np.radians(SKY[:, 1]) * u.rad}
    fields = [pa.field("ra", pa.float64()), pa.field("dec", pa.float64(), metadata={"unit": "rad"})]
    arrow = pa.table([SKY[:, 0], np.radians(SKY[:, 1])], schema=pa.schema(fields))
    for table in (Table(columns), QTable(columns), columns, arrow):
        np.testing.assert_allclose(kdstore.build(None, table, space="radec").points(range(4)), SKY)
    for table in (Table(columns), QTable(columns)):
        assert sky.query(table[3]).distances < 1e-6


def test_column_named_unit_is_not_a_unit():
    frame = pd.DataFrame({"unit": [1.0, 5.0], "units": [2.0, 6.0]})
    assert kdstore.build(None, frame).query(frame.iloc[1]).ids.tolist() == [1]


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_pole_in_radians_is_in_range(dtype):
    pole = np.array([[np.pi / 2, 0]], dtype) * u.rad
    assert kdstore.build(None, pole, space="latlon").points(0).tolist() == [90, 0]


def test_dataset_attributes_are_applied(tmp_path):
    with h5py.File(tmp_path / "in.h5", "w") as file:
        file["at"] = np.array([[600, 1200], [-999, 0], [60, 120]], np.int16)
        file["at"].attrs.update(scale_factor=0.5, _FillValue=np.int16(-999), units="arcmin")
        file["depth"] = np.array([4, 6, -1], np.int16)
        file["depth"].attrs.update(scale_factor=0.25, missing_value=-1)
        with pytest.warns(UserWarning, match="skipped 1 "):
            index = kdstore.build(None, file["at"], columns={"depth": file["depth"]}, space="latlon", invalid="skip")
        assert index.points([0, 2]).tolist() == [[5, 10], [0.5, 1]]
        np.testing.assert_array_equal(index.take([0, 2], "depth"), [1, np.nan])
        file["flat"] = SKY
        file["flat"].attrs["units"] = "m"
        assert kdstore.build(None, file["flat"]).points(range(4)).tolist() == SKY.tolist()


def test_period_accepts_zero_dimensional_array():
    assert kdstore.build(None, SKY, period=np.array(1.0)).period == (1, 1)
    assert kdstore.build(None, SKY, period=[np.array(2), None]).period == (2, None)


def test_adapters_reject_units(quantity):
    plain, meters, meter = np.eye(2), quantity(np.eye(2), "m"), quantity(1.0, "m")
    tree, model = kdstore.scipy.KDTree(plain), kdstore.sklearn.NearestNeighbors(n_neighbors=1).fit(plain)
    haversine_model = kdstore.sklearn.NearestNeighbors(metric="haversine").fit(plain)
    for call in [
        lambda: kdstore.scipy.KDTree(meters),
        lambda: kdstore.scipy.KDTree(Table(plain, units=["m", "km"])),
        lambda: kdstore.scipy.KDTree(plain, boxsize=quantity(2.0, "m")),
        lambda: tree.query(meters),
        lambda: tree.query([meter, meter]),
        lambda: tree.query(plain, distance_upper_bound=meter),
        lambda: tree.query_ball_point(plain, meter),
        lambda: tree.query_ball_tree(tree, meter),
        lambda: tree.query_pairs(meter),
        lambda: tree.count_neighbors(tree, [meter]),
        lambda: tree.sparse_distance_matrix(tree, meter),
        lambda: model.kneighbors(meters),
        lambda: model.radius_neighbors(plain, meter),
        lambda: kdstore.sklearn.NearestNeighbors().fit(meters),
        lambda: haversine_model.radius_neighbors(plain, meter),
        lambda: kdstore.sklearn.KNeighborsTransformer().fit(meters),
        lambda: kdstore.sklearn.KNeighborsClassifier().fit(meters, [0, 1]),
        lambda: kdstore.sklearn.KNeighborsRegressor().fit(meters, [0, 1]),
    ]:
        with pytest.raises(ValueError, match="pass plain numbers"):
            call()


def test_dataset_scale_and_valid_range_are_applied(tmp_path):
    with h5py.File(tmp_path / "packed.hdf5", "w") as file:
        file["points"] = np.array([[10, 20], [30, 999], [50, 60]], np.int16)
        file["points"].attrs.update(ScaleFactor=[0.5, 1], valid_range=np.array([0, 100], np.int16))
        with pytest.warns(UserWarning, match="1 "):
            index = kdstore.build(None, file["points"], invalid="skip")
    assert index.ids.tolist() == [0, 2]
    assert index.points(index.ids).tolist() == [[5, 20], [25, 60]]


def test_valid_range_of_decoded_xarray_is_ignored():
    packed = xr.DataArray(np.array([[100, 200]], np.int16), attrs={"scale_factor": 0.01, "valid_min": 100})
    decoded = xr.decode_cf(packed.to_dataset(name="points"))["points"]
    assert kdstore.build(None, decoded).points([0]).tolist() == [[1, 2]]
