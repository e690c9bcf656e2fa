"""An index keeps the units that its input declares, and converts or rejects later input."""

import astropy.units as u
import dask.array as da
import h5py
import numpy as np
import pandas as pd
import pint
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import unyt
from astropy.table import QTable

import kdstore
import kdstore.dask

POINTS = np.array([[0.0, 0.0], [3000.0, 4000.0]])


def write_parquet(path, **columns):
    """Each column is (values, unit)."""
    fields = [
        pa.field(name, pa.array(values).type, metadata=unit and {"unit": unit})
        for name, (values, unit) in columns.items()
    ]
    pq.write_table(pa.table([values for values, _ in columns.values()], schema=pa.schema(fields)), path)
    return path


def read_column(path, name):
    index = kdstore.open(path)
    return index.take(index.ids, name).tolist()


@pytest.mark.parametrize("layout", ["file", "folder"])
@pytest.mark.parametrize("key", [None, "tag"])
def test_update_converts_column_unit(tmp_path, quantity, layout, key):
    path = tmp_path / "index"
    columns = {"height": quantity([500.0, 600.0], "m"), "tag": [1, 2]}
    kdstore.build(path, POINTS, columns=columns, layout=layout, key=key)
    kdstore.update(path, add=[[1, 1]], columns={"height": quantity([2.0], "km"), "tag": [3]})
    kdstore.update(path, add=[[1, 1]], columns={"height": [7], "tag": [4]}, delete=[0])
    kdstore.compact(path)
    with pytest.raises(ValueError, match=r"column 'height' is '(s|second)'"):
        kdstore.update(path, add=[[1, 1]], columns={"height": quantity([2.0], "s"), "tag": [5]})
    assert read_column(path, "height") == [600, 2000, 7]
    assert kdstore.open(path).column_units["height"] in ("m", "meter")


@pytest.mark.parametrize("layout", ["file", "folder"])
@pytest.mark.parametrize("key", [None, "tag"])
def test_update_records_first_declared_unit(tmp_path, layout, key):
    path = tmp_path / "index"
    count = 50_000  # enough that a directory index keeps its first segment, which has no units
    points = np.arange(2.0 * count).reshape(-1, 2)
    kdstore.build(path, points, columns={"height": np.ones(count), "tag": range(count)}, layout=layout, key=key)
    for tag, unit in enumerate(("m", "km"), count):
        frame = pd.DataFrame({f"x [{unit}]": [2.0], f"y [{unit}]": [3.0]})
        kdstore.update(path, add=frame, columns={"height": u.Quantity([2], unit), "tag": [tag]})
    index = kdstore.open(path)
    assert index.take([count, count + 1], "height").tolist() == [2, 2000]
    assert index.points([count, count + 1]).tolist() == [[2, 3], [2000, 3000]]
    assert index.where("height", ">", 1 * u.km).ids.tolist() == [count + 1]
    assert index.count_radius([2000, 3000], "0.1km") == 1
    assert index.query(frame).ids.tolist() == [[count + 1]]


def test_later_chunk_is_converted(quantity):
    chunks = [
        (quantity([[500.0, 0.0]], "m"), {"height": quantity([500.0], "m")}),
        (quantity([[2.0, 0.0]], "km"), {"height": quantity([2.0], "km")}),
    ]
    index = kdstore.build(None, iter(chunks))
    assert index.points([0, 1])[:, 0].tolist() == index.take([0, 1], "height").tolist() == [500, 2000]


def test_library_converts_other_units_only_by_a_factor(tmp_path):
    path = tmp_path / "index.h5"
    kdstore.build(path, POINTS, columns={"speed": [1, 2] * u.m / u.s, "heat": [280, 290] * u.K})
    kdstore.update(path, add=[[1, 1]], columns={"speed": [3] * u.km / u.s, "heat": [300] * u.K})
    assert read_column(path, "speed") == [1, 2, 3000]
    for celsius in ([20] * u.deg_C, pint.Quantity([20.0], "degC"), unyt.unyt_array([20.0], "degC")):
        with pytest.raises(ValueError, match="no known conversion factor"):
            kdstore.update(path, add=[[1, 1]], columns={"speed": [3], "heat": celsius})


def test_searches_convert_to_stored_units(quantity):
    columns = {"height": quantity([500.0, 2000.0], "m")}
    index = kdstore.build(None, quantity(POINTS, "m"), columns=columns)
    assert index.query(quantity([3.0, 4.0], "km")).distances.tolist() == [0]
    assert index.query_box(quantity([2.0, 2.0], "km"), quantity([5.0, 5.0], "km")).tolist() == [1]
    assert index.count_radius([0, 0], quantity(5.0, "km")) == 2
    assert index.where("height", ">", quantity(1.0, "km")).ids.tolist() == [1]
    assert index.where("height", "in", quantity([0.5], "km")).ids.tolist() == [0]
    limits = [("height", ">", quantity([1.0, 3.0], "km"))]
    assert index.count_radius(POINTS, 9000, where=limits).tolist() == [1, 0]


@pytest.mark.parametrize("heading", ["{} [{}]", "{} ({})", "{}_{}"])
@pytest.mark.parametrize("stems", [("x", "y"), ("offset", "depth")])
def test_heading_units_are_converted(tmp_path, heading, stems):
    meters, kilometers = ([heading.format(stem, unit) for stem in stems] for unit in ("m", "km"))
    frame = pd.DataFrame([[3.0, 4.0]], columns=kilometers)
    frame.to_csv(tmp_path / "km.csv", index=False)
    index = kdstore.build(path := tmp_path / "index.h5", pd.DataFrame(POINTS, columns=meters))
    stream = kdstore.read_points(tmp_path / "km.csv", coords=kilometers)
    assert index.query(frame[kilometers[::-1]]).distances.tolist() == [[0]]
    assert index.join(stream)["distance"].to_pylist() == [0]
    kdstore.update(path, add=frame)
    kdstore.update(path, add=stream)
    assert kdstore.open(path).points([2, 3]).tolist() == [[3000, 4000]] * 2


def test_heading_unit_of_an_angle_is_converted():
    frame = pd.DataFrame({"lat [rad]": [np.pi / 4], "lon [rad]": [0.0]})
    assert kdstore.build(None, [[45, 0]], space="latlon").query(frame).distances < 1e-9
    index = kdstore.build(None, frame, space="latlon")
    assert (index.names, index.points(0).round(9).tolist()) == (("lat", "lon"), [45, 0])


def test_axes_named_with_different_units_are_rejected():
    with pytest.raises(ValueError, match="different units"):
        kdstore.build(None, {"x [m]": [500], "y [km]": [2]})


def test_files_are_converted(tmp_path):
    meters = write_parquet(tmp_path / "m.parquet", x=([500.0], "m"), y=([0.0], "m"), height=([500], "m"))
    mixed = write_parquet(tmp_path / "mixed.parquet", x=([1.0], "m"), y=([0.0], "m"), height=([3], "km"))
    kilometers = write_parquet(tmp_path / "km.parquet", x=([2.0], "km"), y=([0.0], "km"), height=([2], "km"))
    index = kdstore.build(path := tmp_path / "index.h5", kdstore.read_points([meters, mixed]))
    assert (index.coordinate_units, index.column_units) == (("m", "m"), {"height": "m"})
    assert index.join(kilometers)["distance"].to_pylist() == [1500]
    kdstore.update(path, add=kdstore.read_points(kilometers))
    assert read_column(path, "height") == [500, 3000, 2000]
    assert kdstore.open(path).points(2).tolist() == [2000, 0]


def test_astropy_table_keeps_column_units(tmp_path):
    path = tmp_path / "index.h5"
    kdstore.build(path, QTable({"ra": [1] * u.deg, "dec": [2] * u.deg, "size": [30] * u.arcsec}))
    kdstore.update(path, add=QTable({"ra": [1] * u.deg, "dec": [2] * u.deg, "size": [2] * u.arcmin}))
    assert read_column(path, "size") == [30, 120]


def test_dataset_units_are_converted(tmp_path):
    with h5py.File(tmp_path / "input.hdf5", "w") as file:
        for unit in ("m", "km"):
            file[unit], file[f"height_{unit}"] = [[2.0, 3.0]], [2.0]
            file[unit].attrs["units"] = file[f"height_{unit}"].attrs["units"] = unit
        kdstore.build(path := tmp_path / "index.h5", file["m"], columns={"height": file["height_m"]})
        kdstore.update(path, add=iter([file["km"]]), columns={"height": file["height_km"]})
    assert kdstore.open(path).points(1).tolist() == [2000, 3000]
    assert read_column(path, "height") == [2, 2000]


def test_reference_system_determines_the_unit(tmp_path):
    path = write_parquet(tmp_path / "km.parquet", x=([2600.0], "km"), y=([1200.0], "km"))
    for points in (kdstore.read_points(path), [[2600, 1200]] * u.km):
        index = kdstore.build(None, points, crs=2056)
        assert index.points(0).tolist() == [2_600_000, 1_200_000]
    assert index.count_radius([[2_600_000, 1_204_000]] * 2, ["3km", "5km"]).tolist() == [0, 1]


def test_indexes_in_different_units_are_not_combined():
    plain, meters, kilometers = (kdstore.build(None, POINTS * unit) for unit in (1, u.m, u.km))
    with pytest.raises(ValueError, match="different units, 'm' and 'km'"):
        kdstore.merge(None, [plain, meters, kilometers])
    with pytest.raises(ValueError, match="different units"):
        meters.count_pairs(1, kilometers)
    assert kdstore.merge(None, [plain, meters]).coordinate_units == ("m", "m")


def test_merge_checks_column_units():
    sources = [kdstore.build(None, POINTS, columns={"h": np.ones(2) * unit}) for unit in (1, u.m, u.km)]
    assert kdstore.merge(None, sources[:2]).column_units == {"h": "m"}
    with pytest.raises(ValueError, match="column 'h' in different units"):
        kdstore.merge(None, sources)


def test_dask_build_keeps_column_units(tmp_path):
    kdstore.dask.build(path := tmp_path / "index", da.from_array(POINTS), columns={"height": [500, 600] * u.m})
    kdstore.update(path, add=[[1, 1]], columns={"height": [2] * u.km})
    assert read_column(path, "height") == [500, 600, 2000]


def test_saved_view_keeps_units(tmp_path):
    index = kdstore.build(None, POINTS * u.m, columns={"height": [1, 2] * u.km})
    index.where("height", ">", 1).save(tmp_path / "view.h5")
    saved = kdstore.open(tmp_path / "view.h5")
    assert (saved.coordinate_units, saved.column_units) == (("m", "m"), {"height": "km"})


@pytest.mark.parametrize("layout", ["file", "folder"])
def test_every_distance_argument_accepts_text(tmp_path, layout):
    points = np.random.default_rng(0).uniform(0, 0.1, (60, 2))
    index = kdstore.build(tmp_path / "a", points, space="latlon", columns={"v": points[:, 0]}, layout=layout)
    for search in (
        lambda r: index.count_radius(points, r),
        lambda r: index.query_radius(points[0], r).ids,
        lambda r: index.query(points, 9, max_distance=r).ids,
        lambda r: index.query_self(9, max_distance=r).ids,
        lambda r: index.join(points, 9, max_distance=r)["distance"],
        lambda r: index.interpolate(points, "v", max_distance=r),
        lambda r: index.count_pairs([r, 3]),
        lambda r: index.query_pairs(r).j,
        lambda r: index.cluster(r),
        lambda r: index.normals(r=r),
        lambda r: index.density(points, r),
    ):
        for text in ("1500m", "1.5 KM", "1.5"):
            np.testing.assert_array_equal(search(text), search(1.5))


@pytest.mark.parametrize(
    ("text", "message"),
    [("far", "not a distance"), ("-1km", "not a distance"), ("1,5km", "not a distance"), ("5Mm", "'Mm'")],
)
def test_invalid_distance_text_is_rejected(text, message):
    with pytest.raises(ValueError, match=message):
        kdstore.build(None, [[0, 0]], space="latlon").count_radius([0, 0], text)
