"""NetCDF files, and HDF5 groups with a dataset for each axis, against netCDF4's and h5py's own results."""

import h5py
import netCDF4
import numpy as np
import pyproj
import pytest

import kdstore
from kdstore.adapting import Door
from kdstore.readers import numpy_source

LAT, LON = np.array([-30.0, 0, 60]), np.array([0.0, 90, 180, 359])
GRID = np.stack(np.meshgrid(LAT, LON, indexing="ij"), axis=-1).reshape(-1, 2)
CELLS = np.arange(12).reshape(3, 4)
AXES = {"lat": ("lat", LAT), "lon": ("lon", LON)}


@pytest.fixture(autouse=True, params=[3, 9])
def small_chunks(monkeypatch, request):
    monkeypatch.setattr(numpy_source, "get_chunk_row_count", lambda width: request.param)


@pytest.fixture
def save(tmp_path):
    """Each variable is a tuple of its dimensions, its stored values and optional attributes."""

    def save_netcdf(data_model="NETCDF4", group=None, **variables):
        with netCDF4.Dataset(path := tmp_path / "a.nc", "w", format=data_model) as file:
            parent = file.createGroup(group) if group else file
            for name, (dims, values, *attributes) in variables.items():
                values, attrs = np.asarray(values), dict(*attributes)
                for dim, size in zip(dims.split(), values.shape):
                    if dim not in parent.dimensions:
                        parent.createDimension(dim, size)
                endian = "big" if values.dtype.byteorder == ">" else "native"
                datatype, fill = (str if values.dtype.kind == "U" else values.dtype, attrs.pop("_FillValue", None))
                variable = parent.createVariable(name, datatype, dims.split(), fill_value=fill, endian=endian)
                variable[...] = values
                variable.setncatts(attrs)
        return path

    return save_netcdf


@pytest.mark.parametrize(
    ("data_model", "dtype"),
    [("NETCDF3_CLASSIC", "i2"), ("NETCDF3_64BIT_DATA", "i2"), ("NETCDF4", "i2"), ("NETCDF4", ">i2")],
)
@pytest.mark.filterwarnings("ignore:.*omitted the variables")
def test_grid_is_flattened_in_c_order(read, save, data_model, dtype):
    path = save(
        data_model,
        **AXES,
        packed=("lat lon", CELLS.astype(dtype), {"scale_factor": 0.5, "add_offset": 3.0, "_FillValue": 5}),
        turned=("lon lat", CELLS.T.astype("f4"), {"valid_max": np.float32(9)}),
        once=("step lat lon", np.where(CELLS == 2, netCDF4.default_fillvals["f8"], CELLS)[None]),
        series=("time lat lon", np.zeros((2, 3, 4))),
    )
    with pytest.warns(match="omitted the variables 'series', which"):
        points, columns = read(path)
    assert points.tolist() == GRID.tolist()
    with netCDF4.Dataset(path) as file:
        expected = {"packed": file["packed"][:], "turned": file["turned"][:].T, "once": file["once"][:]}
    assert columns.to_pydict() == {name: values.ravel().tolist() for name, values in expected.items()}
    assert all(column.null_count for column in columns.columns)
    assert kdstore.build(None, kdstore.read_points(path)).query([0, -1.2])[1] == 7


def test_grid_follows_variable_dimension_order(read, save):
    points, columns = read(save(**AXES, v=("lon lat", CELLS.reshape(4, 3))))
    assert points.tolist() == [[lat, lon] for lon in LON for lat in LAT]
    assert columns["v"].to_pylist() == [*range(12)]


def test_named_variable_gives_a_row_for_each_of_its_cells(read, save):
    path = save(**AXES, depth=("depth", [5, 10]), v=("depth lat lon", [CELLS, -CELLS]))
    points, columns = read(f"{path}:v")
    assert points.tolist() == GRID.tolist() * 2
    assert columns.to_pydict() == {"depth": [5] * 12 + [10] * 12, "v": [*range(12), *range(0, -12, -1)]}
    with pytest.raises(ValueError, match="no group or variable 'w'"):
        read(f"{path}:w")


def test_attributes_identify_the_coordinates(read, save):
    path = save(
        group="swath",
        a=("j i", GRID[:, 0].reshape(3, 4), {"units": "degrees_north", "bounds": "edges"}),
        b=("j i", np.radians(GRID[:, 1]).reshape(3, 4), {"standard_name": "longitude", "units": "radians"}),
        edges=("j i corner", np.zeros((3, 4, 4)), {"units": "degrees_north"}),
        x=("i", LON),
        y=("j", LAT),
    )
    np.testing.assert_allclose(read(path)[0], GRID)
    assert kdstore.read_points(f"{path}:/swath").space == "latlon"


def test_character_and_string_variables(read, save):
    labels = np.array(["ab", "", "é"]).astype(object)
    characters = np.array([label.encode() for label in labels], "S3").view("S1").reshape(3, 3)
    path = save(lat=("n", LAT), lon=("n", LAT), old=("n letter", characters), new=("n", labels.astype("U")))
    assert read(path)[1].to_pydict() == {"old": ["ab", "", "é"], "new": ["ab", "", "é"]}


@pytest.mark.parametrize(
    ("units", "calendar", "counts"),
    [
        ("days since 2000-01-01", "standard", [59.5, -1, -0.25]),
        ("hours since 1-1-1 00:00:0.0", "gregorian", [17_522_904, -1, 17_600_000]),
        ("seconds since 2020-06-01 12:00:00 +02:00", "proleptic_gregorian", [0, -1, 1.125]),
        ("days since 2000-01-01", "julian", [0, -1, 400]),
        ("days since 2000-01-01", "360_day", [59, -1, 0.5]),
        ("days since 2000-01-01", "noleap", [59, -1, 365]),
    ],
)
def test_times_follow_their_calendar(read, save, units, calendar, counts):
    attributes = {"units": units, "calendar": calendar, "_FillValue": -1}
    times = read(save(lat=("n", LAT), lon=("n", LAT), t=("n", counts, attributes)))[1]["t"].to_pylist()
    dates = netCDF4.num2date(counts[::2], units, calendar)
    if calendar not in ("360_day", "noleap"):
        dates = [date.change_calendar("proleptic_gregorian") for date in dates]
        times = [time and time.isoformat() for time in times]
    assert times == [dates[0].isoformat(), None, dates[1].isoformat()]


def test_nanoseconds_are_preserved(read, save):
    path = save(lat=("n", [1.0]), lon=("n", [2.0]), t=("n", [7], {"units": "nanoseconds since 1970-01-02"}))
    assert read(path, columns=["t"])[1]["t"][0].value == 86_400 * 10**9 + 7


def test_grid_mapping_is_the_reference_system(read, save):
    crs = pyproj.CRS(32633)
    grid = {"y": ("y", LAT, {"units": "km"}), "x": ("x", LON, {"units": "km"})}
    path = save(**grid, utm=("", 0, crs.to_cf()), v=("y x", CELLS, {"grid_mapping": "utm"}))
    assert read(path)[0].tolist() == (GRID[:, ::-1] * 1000).tolist()
    assert pyproj.CRS(kdstore.build(None, kdstore.read_points(path)).crs) == crs
    with pytest.raises(ValueError, match="grid mapping 'utm' cannot be read"):
        read(save(**grid, utm=("", 0, {"grid_mapping_name": "?"}), v=("y x", CELLS, {"grid_mapping": "utm"})))


@pytest.mark.parametrize("shape", [{}, {"earth_radius": 6371229.0}])
def test_rotated_pole_is_converted(read, save, shape):
    pole = {
        "grid_mapping_name": "rotated_latitude_longitude",
        "grid_north_pole_latitude": 40.0,
        "grid_north_pole_longitude": -170.0,
    }
    path = save(
        rlat=("rlat", [0.0], {"standard_name": "grid_latitude", "units": "degrees"}),
        rlon=("rlon", [0.0], {"standard_name": "grid_longitude", "units": "degrees"}),
        pole=("", 0, pole | shape),
        v=("rlat rlon", [[1]], {"grid_mapping": "pole"}),
    )
    np.testing.assert_allclose(read(path)[0], [[50, 10]])
    assert kdstore.read_points(path).names == ("lat", "lon")


@pytest.mark.parametrize(("datum", "crs"), [({"earth_radius": 6371229.0}, None), (4269, "EPSG:4269")])
def test_latitudes_keep_a_datum_but_not_a_models_sphere(save, datum, crs):
    mapping = pyproj.CRS(datum).to_cf() if crs else datum | {"grid_mapping_name": "latitude_longitude"}
    path = save(**AXES, crs=("", 0, mapping), v=("lat lon", CELLS, {"grid_mapping": "crs"}))
    assert kdstore.read_points(path).crs == crs


@pytest.mark.parametrize("data_model", ["NETCDF3_CLASSIC", "NETCDF3_64BIT_OFFSET", "NETCDF3_64BIT_DATA"])
@pytest.mark.parametrize("length", [7, None], ids=["fixed", "unlimited"])
@pytest.mark.parametrize("last_dtype", ["f8", "i2"])
def test_truncated_netcdf_3_is_rejected(read, tmp_path, data_model, length, last_dtype):
    with netCDF4.Dataset(path := tmp_path / "a.nc", "w", format=data_model) as file:
        file.setncatts({"title": "né 東京", "numbers": np.arange(3, dtype="i2"), "empty": ""})
        file.createDimension("n", length)
        for name, dtype in (("flag", "i1"), ("lat", "f4"), ("lon", last_dtype)):
            file.createVariable(name, dtype, "n")[:] = np.arange(1, 8)
            file[name].comment = name
    assert len(read(path)[0]) == 7
    with pytest.raises(ValueError, match="truncated"):
        read(path.read_bytes()[: -8 if last_dtype == "i2" else -5], name="b.nc")


def test_netcdf_4_reads_the_same_as_hdf5(read, save):
    path = save(lat=("j", LAT), lon=("lon", LON), v=("j lon", CELLS, {"scale_factor": 2.0}))
    assert read(path.read_bytes(), name="download")[1] == read(path)[1]


@pytest.fixture
def save_group(tmp_path):
    def save_hdf5(**datasets):
        with h5py.File(path := tmp_path / "a.h5", "w") as file:
            for name, values in datasets.items():
                file[f"scan/{name}"] = values
        return path

    return save_hdf5


@pytest.mark.parametrize("order", "<>")
def test_hdf5_with_a_dataset_for_each_axis(read, save_group, order):
    axes = {name: np.array([index, 5, 9], f"{order}i2") for index, name in enumerate("xyz")}
    path = save_group(**axes, name=["a", "é", ""], n=np.array([1, -1, 3], f"{order}i8"), other=[1, 2], version=3)
    with h5py.File(path, "a") as file:
        file["scan/z"].attrs["scale_factor"], file["scan/n"].attrs["_FillValue"] = 0.5, -1
    for source in (path, f"{path}:/scan"):
        points, columns = read(source)
        assert points.tolist() == [[0, 1, 1], [5, 5, 2.5], [9, 9, 4.5]]
        assert columns.to_pydict() == {"n": [1, None, 3], "name": ["a", "é", ""]}


def test_hdf5_grids(read, save_group):
    square = {"lat": CELLS[:, :3], "lon": CELLS[:, 1:], "v": CELLS[:, :3]}
    points, columns = read(save_group(**square))
    assert points[:, 1].tolist() == square["lon"].ravel().tolist()
    assert columns["v"].to_pylist() == square["v"].ravel().tolist()
    assert read(save_group(lat=LAT, lon=LON, v=CELLS))[0].tolist() == GRID.tolist()
    for ambiguous in ({"lat": LAT, "lon": LON}, {"lat": LAT, "lon": LAT, "v": square["v"]}):
        with pytest.raises(ValueError, match="list points or span a grid"):
            read(path := save_group(**ambiguous))
    with h5py.File(path, "a") as file:
        for axis, name in zip(file["scan/v"].dims, ("lon", "lat")):
            file["scan"][name].make_scale()
            axis.attach_scale(file["scan"][name])
    assert read(path)[0].tolist() == [[lat, lon] for lon in LAT for lat in LAT]
    with pytest.raises(ValueError, match="do not make one grid"):
        read(save_group(lat=CELLS, lon=CELLS[:2]))


def test_root_is_a_group(read, tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.update({"x": LAT, "y": LAT, "other/x": LON, "other/y": LON})
    with pytest.raises(ValueError, match=r"choose one .*'/other'"):
        read(tmp_path / "a.h5")
    assert read(f"{tmp_path}/a.h5:/")[0][:, 0].tolist() == LAT.tolist()


def test_unwritten_axis_is_rejected(read, save_group):
    with h5py.File(path := save_group(x=LAT), "a") as file:
        file.create_dataset("scan/y", (3,), "f8")
    with pytest.raises(ValueError, match="/scan/y was never written"):
        read(path)


def test_variables_with_fewer_dimensions_are_repeated(read, save):
    path = save(
        lat=("station", LAT),
        lon=("station", LAT),
        name=("station", ["a", "b", "c"]),
        height=("", 2.0),
        rain=("station step", CELLS[:, :2], {"coordinates": "lat lon height"}),
    )
    columns = read(f"{path}:rain")[1].to_pydict()
    assert columns == {"name": [*"aabbcc"], "height": [2] * 6, "rain": [0, 1, 4, 5, 8, 9]}
    assert read(save(**AXES, weight=("lat", LAT)))[1]["weight"].to_pylist() == GRID[:, 0].tolist()


@pytest.mark.filterwarnings("error")
def test_bounds_and_grid_mappings_are_omitted_without_a_warning(read, save):
    path = save(
        lat=("lat", LAT, {"bounds": "edges"}),
        lon=("lon", LON),
        edges=("lat side", np.zeros((3, 2))),
        crs=("", 0, pyproj.CRS(4326).to_cf()),
        v=("lat lon", CELLS, {"grid_mapping": "crs"}),
    )
    assert read(path)[1].column_names == ["v"]


@pytest.mark.parametrize("has_units", [True, False])
def test_coordinates_attribute_selects_the_staggered_grid(read, save, has_units):
    variables = {}
    for suffix, shift in (("t", 0), ("v", 0.5)):
        for name, values, unit in zip(("lat", "lon"), GRID.T, ("degrees_north", "degrees_east")):
            variables[f"{name}_{suffix}"] = ("n", values + shift, {"units": unit} if has_units else {})
        variables[suffix] = ("n", CELLS.ravel(), {"coordinates": f"lon_{suffix} lat_{suffix}"})
    path = save(**variables)
    assert read(f"{path}:t")[0].tolist() == GRID.tolist()
    assert read(f"{path}:v")[0].tolist() == (GRID + 0.5).tolist()


@pytest.mark.parametrize("name", ["wrfout_d01", "grid.ug", "grid.h5"])
def test_netcdf_4_is_read_under_any_name(read, save, tmp_path, name):
    axes = {"A": ("j", LAT, {"units": "degree_north"}), "B": ("i", LON, {"units": "degree_east"})}
    assert read(save(**axes, v=("j i", CELLS)).read_bytes(), name=name)[0].tolist() == GRID.tolist()
    if not name.endswith(".h5"):  # there, a dataset is an array of points
        assert read(f"{tmp_path / name}:v")[0].tolist() == GRID.tolist()


@pytest.fixture
def read_times(read, save):
    def read_time_column(counts, units, calendar="standard"):
        zeros = ("n", np.zeros(len(counts)))
        path = save(lat=zeros, lon=zeros, t=("n", counts, {"units": units, "calendar": calendar}))
        return read(path)[1]["t"].to_numpy()

    return read_time_column


@pytest.mark.parametrize("calendar", ["standard", "noleap"])
@pytest.mark.parametrize(
    ("reference_time", "expected"),
    [
        ("2000-01-01 12", "2000-01-01T13"),
        ("2000-01-01T12Z", "2000-01-01T13"),
        ("2000-1-1  12:30", "2000-01-01T13:30"),
        ("2000-01-01 1230", "2000-01-01T13:30"),
        ("20000101T123015", "2000-01-01T13:30:15"),
        ("2000-01-01_12:00:00", "2000-01-01T13"),
        ("2000-01-01 12 -6", "2000-01-01T19"),
        ("2000-01-01 12:00:00 -0:30", "2000-01-01T13:30"),
        ("2000-01-01 12:00:00 +0530", "2000-01-01T07:30"),
        ("2000-01-01 12:00:00 UTC+2", "2000-01-01T11"),
        ("2000-01-01 12:00:00 0:00", "2000-01-01T13"),
        ("2000-01-01 00:00:00.000249 UTC", "2000-01-01T01:00:00.000249"),
        ("2000-01-01 UTC", "2000-01-01T01"),
        ("2000-02", "2000-02-01T01"),
    ],
)
def test_reference_time_formats(read_times, reference_time, expected, calendar):
    assert np.datetime64(read_times([1], f"hours since {reference_time}", calendar)[0]) == np.datetime64(expected)


@pytest.mark.parametrize(
    "reference_time",
    [
        "2000-01-01 12:00 EST",
        "2000-01-01 1:00 PM",
        "2000-01-01 12.5",
        "01-02-2000",
        "2000-01-01 -6",
        "2000-01-01 12 30",
    ],
)
def test_ambiguous_reference_time_is_rejected(read_times, reference_time):
    with pytest.raises(ValueError, match=r"'t'.*reference time must have the form"):
        read_times([1], f"hours since {reference_time}")


def test_reference_time_keeps_nanoseconds(read_times):
    times = read_times([1], "nanoseconds since 2020-01-01 00:00:00.123456789")
    assert times[0] == np.datetime64("2020-01-01T00:00:00.123456790")


@pytest.mark.parametrize(
    ("units", "calendar"),
    [("months since 1900-01-01", "standard"), ("years since 1900-1-1", "noleap"), ("days since 1-1-1", "none")],
)
def test_counts_without_a_fixed_step_stay_numbers(read_times, units, calendar):
    assert read_times([0, 1.5], units, calendar).tolist() == [0, 1.5]


@pytest.mark.parametrize(("calendar", "counts"), [("utc", [0, 1, 3, 86_403]), ("tai", [36, 37, 39, 86_439])])
def test_atomic_calendars_count_leap_seconds(read_times, calendar, counts):
    expected = ["2016-12-31T23:59:58", "2016-12-31T23:59:59", "2017-01-01T00:00:00", "2017-01-02T00:00:00"]
    times = read_times(counts, "seconds since 2016-12-31 23:59:58", calendar)
    np.testing.assert_array_equal(times, np.array(expected, "M8[us]"))
    with pytest.raises(ValueError, match="before 1972"):
        read_times([0], "seconds since 1960-01-01", calendar)


@pytest.fixture
def read_projected(save):
    """Return the longitude and latitude at which the index puts the one cell of a projected grid."""

    def read_location(mapping, x, y, unit, standard_name="projection_{}_coordinate"):
        axes = {
            name: (name, [value], {"units": unit, "standard_name": standard_name.format(name)})
            for name, value in (("x", x), ("y", y))
        }
        path = save(**axes, crs=("", 0, mapping), v=("y x", [[1]], {"grid_mapping": "crs"}))
        index = kdstore.build(None, kdstore.read_points(path))
        return pyproj.Proj(index.crs)(*index.points([0])[0], inverse=True)

    return read_location


@pytest.mark.parametrize("has_wkt", [False, True])
@pytest.mark.parametrize(
    ("unit", "meters_per_unit"),
    [("m", 1), ("km", 1000), ("US_survey_foot", 1200 / 3937), ("0.304800609601219 metre", 1200 / 3937)],
)
def test_false_origin_is_in_the_coordinates_unit(read_projected, unit, meters_per_unit, has_wkt):
    mapping = pyproj.CRS(32733).to_cf()
    if not has_wkt:
        del mapping["crs_wkt"]
        mapping |= {key: mapping[key] / meters_per_unit for key in ("false_easting", "false_northing")}
    x, y = pyproj.Proj(32733)(16, -20)
    assert read_projected(mapping, x / meters_per_unit, y / meters_per_unit, unit) == pytest.approx((16, -20), abs=1e-9)


@pytest.mark.parametrize("standard_name", ["projection_{}_coordinate", "projection_{}_angular_coordinate"])
@pytest.mark.parametrize("has_wkt", [False, True])
def test_geostationary_scan_angles(read_projected, standard_name, has_wkt):
    crs = pyproj.CRS("+proj=geos +h=35786023 +lon_0=-75 +sweep=x +ellps=GRS80")
    mapping = {key: value for key, value in crs.to_cf().items() if has_wkt or key != "crs_wkt"}
    # The worked example of the GOES-R Product User's Guide.
    location = read_projected(mapping, -0.024052, 0.095340, "rad", standard_name)
    assert location == pytest.approx((-84.690932, 33.846162), abs=1e-5)


@pytest.mark.parametrize(("name", "code"), [("lambert_conformal_conic", "lcc"), ("albers_conical_equal_area", "aea")])
def test_conic_projection_with_one_standard_parallel(read_projected, name, code):
    mapping = {
        "grid_mapping_name": name,
        "standard_parallel": 50.0,
        "latitude_of_projection_origin": 40.0,
        "longitude_of_central_meridian": 10.0,
    }
    x, y = pyproj.Proj(f"+proj={code} +lat_1=50 +lat_2=50 +lat_0=40 +lon_0=10 +ellps=WGS84")(15, 55)
    assert read_projected(mapping, x, y, "m") == pytest.approx((15, 55))


HAYFORD = {"semi_major_axis": 6378388.0, "inverse_flattening": 297.0}


@pytest.fixture
def save_latlon(save):
    def save_with_datum(datum):
        mapping = {"grid_mapping_name": "latitude_longitude"} | datum
        return save(lat=("n", [45.0]), lon=("n", [9.0]), crs=("", 0, mapping), v=("n", [1], {"grid_mapping": "crs"}))

    return save_with_datum


def test_latitudes_keep_their_datum_shift(save_latlon):
    stream = kdstore.read_points(save_latlon(HAYFORD | {"towgs84": [-87.0, -98.0, -121.0]}))
    index = kdstore.build(None, [[0, 0]], space="latlon", crs="EPSG:4326")
    source = "+proj=longlat +ellps=intl +towgs84=-87,-98,-121"
    expected = pyproj.Transformer.from_crs(source, 4326, always_xy=True).transform(9, 45)[::-1]
    assert next(iter(stream.convert_to_frame(Door.of(index).frame)))[0][0] == pytest.approx(expected, abs=1e-9)


def test_other_ellipsoids_and_planets_are_not_wgs_84(save_latlon):
    assert pyproj.CRS(kdstore.read_points(save_latlon(HAYFORD)).crs).ellipsoid.semi_major_metre == 6378388
    with pytest.raises(ValueError, match="not on the Earth"):
        kdstore.read_points(save_latlon({"earth_radius": 3396190.0}))


def test_other_prime_meridian_is_rejected(save_latlon):
    with pytest.raises(ValueError, match="no transformation of known accuracy"):
        kdstore.read_points(save_latlon({"earth_radius": 6371229.0, "longitude_of_prime_meridian": 2.5}))


def test_coordinates_of_another_grid_are_not_a_fallback(read, save):
    axes = dict.fromkeys(("lat_t", "lon_t", "lat_u", "lon_u"), ("n", LAT))
    path = save(**axes, u=("n", LAT, {"coordinates": "lat_u lon_u"}))
    with pytest.raises(ValueError, match=r"cannot tell.*'lat_u', 'lon_u'"):
        read(f"{path}:u")


def test_omitted_groups_are_named(read, save):
    with netCDF4.Dataset(path := save(**AXES), "a") as file:
        file.createGroup("detail").createVariable("v", "f8", ("lat", "lon"))[:] = CELLS
    with pytest.warns(match="omitted the groups '/detail'"):
        read(path)
    assert read(f"{path}:/detail")[1]["v"].to_pylist() == CELLS.ravel().tolist()


@pytest.mark.parametrize(("names", "axes"), [(["easting", "northing"], ["", ""]), (["i", "j"], ["X", "Y"])])
def test_grid_mapping_applies_to_axes_with_other_names(save, names, axes):
    grid = {name: (name, [1.0], {"units": "km", "axis": axis}) for name, axis in zip(names, axes)}
    mapping = ("", 0, pyproj.CRS(32633).to_cf())
    path = save(**grid, utm=mapping, v=(" ".join(names), [[1]], {"grid_mapping": "utm"}))
    index = kdstore.build(None, kdstore.read_points(path, coords=names))
    assert (index.crs, index.points([0]).tolist()) == ("EPSG:32633", [[1000, 1000]])


def test_column_units_convert_later_files(save, tmp_path):
    def read_depth(depth, unit):
        return kdstore.read_points(save(lat=("n", [1.0]), lon=("n", [2.0]), depth=("n", [depth], {"units": unit})))

    kdstore.build(path := tmp_path / "index.h5", read_depth(500.0, "m")).close()
    kdstore.update(path, add=read_depth(2.0, "km"))
    assert kdstore.open(path).where("depth", "==", 2000).ids.tolist() == [1]
