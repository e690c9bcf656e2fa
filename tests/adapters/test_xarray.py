"""Selection from curvilinear grids, against a scan by the haversine formula."""

import copy
import pickle

import astropy.units
import numpy as np
import pint
import pytest
import xarray as xr
from numpy.testing import assert_array_equal
from xarray.indexes import NDPointIndex

from kdstore.xarray import LatLonIndex, LatLonTree

DIMS = ("y", "x")
_rows, _columns = np.meshgrid(np.linspace(0, 1, 24), np.linspace(0, 1, 37, endpoint=False), indexing="ij")
LAT = 40 + 45 * _rows + 3 * np.sin(7 * _columns)
LON = (360 * _columns + 20 * _rows) % 360
_rng = np.random.default_rng(2)
QUERY_LAT, QUERY_LON = _rng.uniform(30, 90, 300), _rng.uniform(-180, 180, 300)


def make_grid(**coordinates):
    """Each cell's value is its flat index. A coordinate is an array, or an array and its attributes."""
    coordinates = coordinates or {"lat": LAT, "lon": LON}
    coords = {name: (DIMS, *(c if isinstance(c, tuple) else [c])) for name, c in coordinates.items()}
    return xr.DataArray(np.arange(LAT.size).reshape(LAT.shape), coords, DIMS)


def make_indexed_grid(**coordinates):
    data = make_grid(**coordinates)
    return data.set_xindex(list(data.coords), LatLonIndex)


def scan_nearest(lat=LAT, lon=LON):
    a, b = np.radians(QUERY_LAT)[:, None], np.radians(lat.ravel(), dtype=float)
    lon_difference = np.radians(QUERY_LON[:, None] - lon.ravel())
    return np.nanargmin(np.sin((a - b) / 2) ** 2 + np.cos(a) * np.cos(b) * np.sin(lon_difference / 2) ** 2, axis=1)


def select_nearest(data, lat="lat", lon="lon", convert=lambda values: values, **attrs):
    labels = {
        name: xr.DataArray(convert(v), dims="at", attrs=attrs) for name, v in [(lat, QUERY_LAT), (lon, QUERY_LON)]
    }
    return data.sel(labels, method="nearest").values


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.int16])
def test_selection_is_by_great_circle_across_the_antimeridian_and_near_the_pole(dtype):
    lat, lon = LAT.astype(dtype), LON.astype(dtype)
    assert_array_equal(select_nearest(make_indexed_grid(lat=lat, lon=lon)), scan_nearest(lat, lon))
    assert (select_nearest(make_grid().set_xindex(("lat", "lon"), NDPointIndex)) != scan_nearest()).any()


def test_tree_works_as_an_ndpointindex_adapter():
    data = make_grid().set_xindex(("lat", "lon"), NDPointIndex, tree_adapter_cls=LatLonTree, workers=1)
    assert_array_equal(select_nearest(data), scan_nearest())
    with pytest.raises(ValueError, match="swapped"):
        make_grid().set_xindex(("lon", "lat"), NDPointIndex, tree_adapter_cls=LatLonTree)


@pytest.mark.parametrize(
    ("lat", "lon", "lat_attrs", "lon_attrs"),
    [
        ("XLAT", "XLONG", {}, {}),
        ("nav_lat", "lng", {}, {}),
        ("gphit", "glamt", {"units": "degrees_north"}, {"units": "degrees_east"}),
        ("b", "a", {"units": "degreeN"}, {}),
        ("yc", "xc", {}, {"standard_name": "longitude"}),
    ],
)
@pytest.mark.parametrize("order", [1, -1])
def test_coordinates_are_identified_in_either_order(lat, lon, lat_attrs, lon_attrs, order):
    small_lon = LON / 5  # so that swapped axes would still be on the sphere
    data = make_grid(**{lat: (LAT, lat_attrs), lon: (small_lon, lon_attrs)}).set_xindex(
        (lat, lon)[::order], LatLonIndex
    )
    assert_array_equal(select_nearest(data, lat, lon), scan_nearest(lon=small_lon))
    assert (data[lat].attrs, data[lon].attrs) == (lat_attrs, lon_attrs)


def test_missing_cells_are_never_selected():
    lat, lon = np.where(_columns < 0.3, np.nan, LAT), np.where(_rows > 0.8, np.nan, LON)
    assert_array_equal(select_nearest(make_indexed_grid(lat=lat, lon=lon)), scan_nearest(lat, lon))


def test_undecoded_coordinates_are_unpacked():
    packed = np.where(_columns < 0.3, -1, LAT * 100).astype(np.int16)
    data = make_indexed_grid(lat=(packed, {"scale_factor": 0.01, "_FillValue": -1}), lon=LON)
    assert_array_equal(select_nearest(data), scan_nearest(np.where(packed < 0, np.nan, packed * 0.01)))
    assert data.sel(lat=data.lat[5, 20].variable, lon=LON[5, 20], method="nearest") == data[5, 20]


def test_units_apply_to_the_grid_and_the_labels():
    radians = {"units": "radians"}
    data = make_indexed_grid(lat=(np.radians(LAT), radians), lon=(np.radians(LON), radians))
    assert_array_equal(select_nearest(data, convert=np.radians), scan_nearest())
    assert_array_equal(select_nearest(data, units="degrees"), scan_nearest())
    assert_array_equal(select_nearest(make_indexed_grid(), convert=np.radians, units="rad"), scan_nearest())


@pytest.mark.filterwarnings("error")
def test_quantities_are_converted():
    quantity = pint.UnitRegistry().Quantity
    data = make_indexed_grid(lat=quantity(np.radians(LAT), "radian"), lon=LON)
    assert_array_equal(select_nearest(data, convert=lambda values: quantity(values * 60, "arcminute")), scan_nearest())
    for lat in (quantity(LAT[3, 4], "degree"), LAT[3, 4] * astropy.units.deg):
        assert data.sel(lat=lat, lon=LON[3, 4], method="nearest").item() == data[3, 4].item()


def test_tolerance_is_a_distance():
    data, label = (make_indexed_grid(), {"lat": LAT[0, 0] - 1, "lon": LON[0, 0]})  # 111.2 km south of the first cell
    for tolerance in (112, 112_000 * astropy.units.m):
        assert data.sel(label, method="nearest", tolerance=tolerance).item() == 0
    with pytest.raises(KeyError, match="tolerance"):
        data.sel(label, method="nearest", tolerance=111)
    assert data.sel(label, method="nearest").item() == 0


def test_labels_keep_their_shape():
    data = make_indexed_grid()
    other = {"lat": xr.DataArray([50, 60, 70], dims="u"), "lon": xr.DataArray([0, 90], dims="v")}
    assert data.sel(other, method="nearest").sizes == {"u": 3, "v": 2}
    assert_array_equal(data.sel(lat=LAT, lon=LON - 360, method="nearest"), data)
    empty_labels = xr.DataArray(np.empty(0), dims="at")
    assert data.sel(lat=empty_labels, lon=empty_labels, method="nearest").shape == (0,)


def test_the_index_survives_pickling_copying_renaming_and_transposing():
    lat = np.where(_columns < 0.3, np.nan, LAT)
    data = make_indexed_grid(lon=LON, lat=lat)
    for other in (pickle.loads(pickle.dumps(data)), copy.deepcopy(data), data.T, data.rename(x="i"), data + 0):
        assert_array_equal(select_nearest(other), scan_nearest(lat))
    assert_array_equal(select_nearest(data.rename(lat="north"), "north"), scan_nearest(lat))


def test_grids_align_only_if_they_are_equal():
    lat = np.where(_columns < 0.3, np.nan, LAT)
    data = make_indexed_grid(lat=lat, lon=LON)
    for same in (make_indexed_grid(lat=lat, lon=LON), pickle.loads(pickle.dumps(data))):
        assert (data - same == 0).all()
    for other in (
        make_indexed_grid(),
        make_indexed_grid(lat=lat, lon=LON + 1),
        make_indexed_grid(lat=np.roll(lat, -11, axis=1), lon=np.roll(LON, -11, axis=1)),
    ):
        assert not data.xindexes["lat"].equals(other.xindexes["lat"])
        with pytest.raises(ValueError, match="align"):
            xr.align(data, other, join="exact")


@pytest.mark.parametrize(
    ("coordinates", "message"),
    [
        ({"a": LAT, "b": LON}, "cannot tell which"),
        ({"lat": LAT, "lat2": LAT}, "cannot tell which"),
        ({"lat": LAT, "lon": LON, "depth": LAT}, "two coordinates"),
        ({"lat": LON, "lon": LAT}, "swapped"),
        ({"lat": (LAT, {"units": "m"}), "lon": LON}, "'m'"),
        ({"lat": LAT, "lon": np.where(_rows > 0.8, 1e20, LON)}, "longitude beyond"),
        ({"lat": LAT * np.nan, "lon": LON}, "no cell"),
    ],
)
def test_invalid_grid_names_the_cause(coordinates, message):
    with pytest.raises(ValueError, match=message):
        make_indexed_grid(**coordinates)


@pytest.mark.parametrize(("lat", "message"), [(np.nan, "NaN"), (120, "-90 to 90")])
def test_invalid_label_is_rejected(lat, message):
    with pytest.raises(ValueError, match=message):
        make_indexed_grid().sel(lat=lat, lon=0, method="nearest")
