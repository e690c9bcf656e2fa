"""Named coordinates are matched by spelling, then by meaning, and never silently permuted."""

from collections import namedtuple

import numpy as np
import pandas as pd
import polars as pl
import pytest
import xarray as xr

import kdstore

# Bern, and the location in Ethiopia that has its angles swapped.
LOCATIONS = pd.DataFrame({"lat": [46.9, 7.4], "lon": [7.4, 46.9]})


@pytest.fixture(params=["latlon", "euclidean"])
def index(request):
    return kdstore.build(None, LOCATIONS, space=request.param, columns={"name": ["Bern", "Ogaden"]})


def make_row(row_type, **values):
    return {
        "series": lambda: pd.Series(values),
        "mapping": lambda: values,
        "named tuple": lambda: namedtuple("Place", values)(*values.values()),
        "xarray": lambda: xr.DataArray(list(values.values()), coords={"axis": list(values)}),
    }[row_type]()


@pytest.mark.parametrize("row_type", ["series", "mapping", "named tuple", "xarray"])
@pytest.mark.parametrize("names", [("longitude", "latitude"), ("LNG", "Lat"), ("decimalLongitude", "lat_deg")])
def test_every_search_matches_names_by_meaning(index, row_type, names):
    bern, lo, hi = (make_row(row_type, **dict(zip(names, point))) for point in [(7.4, 46.9), (7, 46), (8, 47)])
    assert index.query(bern).ids.tolist() == index.query([bern]).ids[0].tolist() == [0]
    assert index.query_radius(bern, 1).ids.tolist() == index.query_box(lo, hi).tolist() == [0]
    assert next(index.iter_nearest(bern)) == (0, 0)
    assert index.classify(bern, "name", 1) == "Bern"


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
def test_new_points_are_matched_by_meaning(tmp_path, index, frame):
    index.save(tmp_path / "a.h5")
    kdstore.update(
        tmp_path / "a.h5", add=frame({"id": ["a"], "lng": [9.2], "Latitude": [45.5]}), columns={"name": ["Milan"]}
    )
    assert kdstore.open(tmp_path / "a.h5").points(2).tolist() == [45.5, 9.2]


def test_extra_column_does_not_match_a_coordinate(index):
    with pytest.raises(ValueError, match=r"the index has the coordinates \['lat', 'lon'\]"):
        index.query(pd.DataFrame({"lat_error": [0.1], "lon_error": [0.1], "north": [46.9], "east": [7.4]}))


@pytest.mark.parametrize("pattern", ["{}_error", "e_{}", "{}Sigma", "{}_velocity"])
def test_derived_quantity_does_not_match_a_coordinate(index, pattern):
    frame = pd.DataFrame({pattern.format("lat"): [0.1], pattern.format("lon"): [0.1]})
    for search in (index.query, index.join, kdstore.build(None, [[0, 0]], space="latlon").query):
        with pytest.raises(ValueError, match="matches none"):
            search(frame)


@pytest.mark.parametrize("names", [("lat_min", "lon_min"), ("Latitude N", "Longitude E")])
def test_qualified_position_matches_a_coordinate(index, names):
    assert index.query(dict(zip(names, (46.9, 7.4)))).ids.tolist() == [0]


@pytest.mark.parametrize("names", [["x", "y"], ["X", "Y"], ["point_x", "point_y"], ["easting", "northing"]])
def test_x_never_matches_latitude(index, names):
    frame = pd.DataFrame([[7.4, 46.9]], columns=names)
    for call in (
        lambda: kdstore.build(None, frame, space="latlon"),
        lambda: kdstore.build(None, frame, space="latlon", names=["lat", "lon"]),
        lambda: kdstore.build(None, LOCATIONS.to_numpy(), space="latlon").query(frame),
        lambda: index.query(frame),
        lambda: index.count_box(frame.iloc[0], frame.iloc[0]),
    ):
        with pytest.raises(ValueError, match=r"look swapped|axis order"):
            call()
    assert index.query(frame[names[::-1]]).ids.tolist() == [[0]]
    assert kdstore.build(None, frame, space="radec").names == tuple(names)


@pytest.mark.parametrize(
    ("names", "space"),
    [
        (["lat", "lon"], "latlon"),
        (["Longitude", "Latitude"], "latlon"),
        (["lat", "lng", "height"], "latlon"),
        (["ra", "dec"], "radec"),
        (["RA_ICRS", "DE_ICRS"], "radec"),
    ],
)
def test_spherical_names_require_explicit_space(names, space):
    frame = pd.DataFrame(np.eye(len(names)), columns=names)
    for points, names_argument in ((frame, None), (iter([frame]), None), (frame.to_numpy(), names)):
        with pytest.raises(ValueError, match=f"space='{space}'.*space='euclidean'"):
            kdstore.build(None, points, names=names_argument)
    assert kdstore.build(None, frame, space="euclidean").unit is None


def test_angles_among_many_features_are_euclidean():
    frame = pd.DataFrame(np.eye(4), columns=["income", "rooms", "lat", "lon"])
    assert kdstore.build(None, frame).space == "euclidean"


def test_indexes_with_permuted_axes_are_not_combined():
    left = kdstore.build(None, LOCATIONS, space="euclidean")
    right = kdstore.build(None, LOCATIONS.to_numpy(), names=["longitude", "latitude"], space="euclidean")
    with pytest.raises(ValueError, match="axis order"):
        left.count_pairs(1, right)
    with pytest.raises(ValueError, match="axis order"):
        kdstore.merge(None, [left, right])


@pytest.mark.parametrize("row", [dict, pd.Series])
def test_row_list_takes_names_from_first_row(row):
    index = kdstore.build(None, [row({"a": 1, "b": 2}), row({"b": 4, "a": 3})])
    assert (index.names, index.points([0, 1]).tolist()) == (("a", "b"), [[1, 2], [3, 4]])


@pytest.mark.parametrize(
    ("names", "space"),
    [
        (("stop_lat", "stop_lon"), "latlon"),
        (("latitude_deg", "longitude_deg"), "latlon"),
        (("decimalLatitude", "decimalLongitude"), "latlon"),
        (("RAJ2000", "DEJ2000"), "radec"),
        (("RA_ICRS", "DE_ICRS"), "radec"),
    ],
)
def test_unique_angle_pair_is_detected(tmp_path, names, space):
    extra_names = ["long_name", "e_RAJ2000", "e_DEJ2000", "lat_error", "lon_error", "GLON", "GLAT"]
    frame = pd.DataFrame({**dict.fromkeys(extra_names, 0.5), names[1]: [7.0, 8.0], names[0]: [46.0, 47.0]})
    frame.to_csv(tmp_path / "a.csv", index=False)
    for source in (frame, tmp_path / "a.csv"):
        index = kdstore.build(None, kdstore.read_points(source))
        assert (index.names, index.space, index.points(1).tolist()) == (names, space, [47, 8])
    unnamed = kdstore.build(None, [[47, 8], [46, 7]], space=space)
    assert unnamed.query(frame).ids.tolist() == [[1], [0]]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("pickup_lat pickup_lon dropoff_lat dropoff_lon", "could be 'pickup_lat', 'pickup_lon' or 'dropoff"),
        ("RAJ2000 DEJ2000 _RAJ2000 _DEJ2000", "could be"),
        ("site_lat site_lon src_ra src_dec", "could be"),
        ("origin_lat dest_lon", "cannot tell"),
        ("lat_rad lon_rad", "cannot tell"),
        ("pm_ra pm_dec", "cannot tell"),
        ("RA_1950 DEC_1950", "cannot tell"),
    ],
)
def test_ambiguous_angle_pair_is_rejected(names, message):
    with pytest.raises(ValueError, match=message):
        kdstore.read_points({name: [1.0] for name in names.split()})
