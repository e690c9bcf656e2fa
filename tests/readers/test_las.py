"""LAS metadata: withheld points, no-data values and the coordinate reference system."""

import struct

import laspy
import numpy as np
import pyproj
import pytest
from laspy.vlrs.known import GeoKeyDirectoryVlr, GeoKeyEntryStruct, WktCoordinateSystemVlr

import kdstore
from kdstore.readers import read_points

UTM, NEXT_UTM, STATE_PLANE_FEET, HEIGHT_IN_FEET = 26910, 26911, 2227, 6360


@pytest.fixture
def tile(tmp_path):
    """Save three points along x. `crs` is WKT, or a mapping of GeoTIFF keys."""

    def save(crs=None, extra=None, y=40, **dimensions):
        header = laspy.LasHeader(version="1.4", point_format=6 if isinstance(crs, str) else 3)
        if isinstance(crs, str):
            header.vlrs.append(WktCoordinateSystemVlr(crs))
        elif crs:
            header.vlrs.append(keys := GeoKeyDirectoryVlr())
            keys.geo_keys = [GeoKeyEntryStruct(key, 0, 1, value) for key, value in crs.items()]
        if extra:
            header.add_extra_dim(laspy.ExtraBytesParams("depth", **extra))
        data = laspy.LasData(header)
        data.x, data.y, data.z = np.arange(3.0), np.full(3, y), np.zeros(3)
        for name, values in dimensions.items():
            data[name] = np.array(values)
        data.write(path := tmp_path / f"{len(list(tmp_path.iterdir()))}.las")
        return path

    return save


def make_wkt(code, version="WKT1_GDAL"):
    return pyproj.CRS(f"EPSG:{code}").to_wkt(version)


@pytest.mark.parametrize(
    ("extra", "no_data"),
    [
        ({"type": "f4", "no_data": [-9999.9]}, -9999.9),
        ({"type": "u1", "no_data": [255]}, 255),
        ({"type": "i2", "no_data": [-32768], "scales": [0.5], "offsets": [4]}, -16380),
    ],
)
def test_no_data_is_missing(read, tile, extra, no_data):
    path = tile(extra=extra, depth=[10, no_data, 12])
    assert read(path)[1]["depth"].to_pylist() == [10, None, 12]
    assert kdstore.build(None, read_points(path)).interpolate([1, 40, 5], "depth", k=3) == pytest.approx(11)
    with pytest.raises(ValueError, match="row 1, column 'depth': the coordinate is missing"):
        read(path, coords=["x", "depth"])


def test_no_data_is_per_component(read, tile):
    _, table = read(tile(extra={"type": "2i2", "no_data": [1, 2]}, depth=[[1, 1], [2, 2], [3, 3]]))
    assert (table["depth_1"].to_pylist(), table["depth_2"].to_pylist()) == ([None, 2, 3], [1, None, 3])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("crs", [None, make_wkt(UTM)], ids=["format 3", "format 6"])
def test_withheld_points_are_skipped_and_counted(tile, crs):
    with pytest.warns(UserWarning, match="skipped 1 of its points, marked as withheld"):
        index = kdstore.build(None, read_points(tile(crs, withheld=[0, 1, 0], intensity=[5, 6, 7])))
    assert (index.ids.tolist(), index.skipped, index.take([2], "intensity").tolist()) == ([0, 2], 1, [7])


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        (make_wkt(UTM), make_wkt(STATE_PLANE_FEET), "'US survey foot', but .* 'metre'"),
        ({3072: UTM}, make_wkt(NEXT_UTM), "zone 11N', but .* zone 10N'"),
        ({3072: 32767, 3076: 9001}, {3072: 32767, 3076: 9002}, "'foot', but .* 'metre'"),
        ({2048: 4269, 3072: 32767, 3074: 16010}, {2048: 4269, 3072: 32767, 3074: 16011}, "custom projection"),
        (make_wkt(f"{UTM}+5703"), {3072: UTM, 4096: 3855}, "'z' in the reference system 'EGM2008"),
    ],
    ids=["units", "zones", "custom units", "custom zones", "heights"],
)
def test_tiles_with_different_crs_are_rejected(tile, first, second, message):
    with pytest.raises(ValueError, match=message):
        read_points([tile(), tile(first), tile(second)], columns=[])


def test_equivalent_crs_declarations_are_accepted(read, tile):
    declarations = [
        make_wkt(UTM),
        make_wkt(UTM, "WKT1_ESRI"),
        make_wkt(UTM, "WKT2_2019"),
        make_wkt(f"{UTM}+5703"),
        "''",
        None,
    ]
    declarations += [{1024: 1, 2048: 4269, 3072: UTM, 3076: 9001}, {3072: UTM, 4096: 5105, 4099: 9001}]
    assert len(read([tile(declaration) for declaration in declarations], columns=[])[0]) == 3 * len(declarations)


@pytest.mark.parametrize("crs", [make_wkt(4326), make_wkt("4269+5703"), {1024: 2, 2048: 4326}, {1024: 2}], ids=range(4))
def test_degrees_do_not_mix_with_heights(read, tile, crs):
    with pytest.raises(ValueError, match="`lat='y', lon='x'`"):
        read(tile(crs), coords=["x", "y", "z"])
    for names in ({}, {"lat": "y", "lon": "x"}):
        points, table = read(tile(crs), **names)
        assert (points[1].tolist(), table["z"].to_pylist()) == ([40, 1], [0, 0, 0])


@pytest.mark.parametrize("crs", [make_wkt(f"{UTM}+{HEIGHT_IN_FEET}"), {3072: UTM, 4099: 9002}], ids=["WKT", "keys"])
def test_mixed_length_units_and_lengths_as_angles_are_rejected(read, tile, crs):
    with pytest.raises(ValueError, match=r"'metre' but z in .*foot.*`coords=\['x', 'y'\]`"):
        read(tile(crs))
    assert read(tile(crs), coords=["x", "y"])[0].shape == (3, 2)
    with pytest.raises(ValueError, match="needs angles"):
        read(tile(crs), lat="y", lon="x")


@pytest.mark.parametrize("model", [2, 3])
@pytest.mark.filterwarnings("ignore:ignored the LAS reference system")
def test_geographic_crs_with_out_of_range_coordinates_is_ignored(read, tile, model):
    assert read(tile({1024: model, 2048: 4326}, y=4_900_000))[0][1].tolist() == [1, 4_900_000, 0]


@pytest.mark.parametrize(
    ("crs", "options", "expected"),
    [
        (make_wkt(UTM), {}, UTM),
        ({3072: UTM}, {"coords": ["x", "y"]}, UTM),
        ({3072: UTM, 4096: 5703}, {}, f"{UTM}+5703"),
        (make_wkt(4269), {}, 4269),
        (make_wkt(UTM), {"space": "latlon"}, 4326),
        (make_wkt(UTM), {"coords": ["x", "z"]}, None),
    ],
    ids=range(6),
)
@pytest.mark.filterwarnings("ignore:dropped the LAS reference system")
def test_crs_is_stored_if_it_describes_the_coordinates(tile, crs, options, expected):
    stored = kdstore.build(None, read_points(tile(crs), **options)).crs
    assert stored is None if expected is None else pyproj.CRS(f"EPSG:{expected}").equals(stored)


def test_tile_from_the_next_zone_is_transformed_into_an_index(tile, tmp_path):
    kdstore.build(tmp_path / "a.h5", read_points(tile({3072: UTM}))).close()
    kdstore.update(tmp_path / "a.h5", add=read_points(tile({3072: NEXT_UTM})))
    expected = pyproj.Transformer.from_crs(NEXT_UTM, UTM).transform(0, 40, 0)
    assert kdstore.open(tmp_path / "a.h5").points(3) == pytest.approx(expected)


def test_dropped_crs_is_named(tile):
    with pytest.warns(UserWarning, match="ignored .* 'WGS 84'.*`crs=`"):
        read_points(tile({1024: 2, 2048: 4326}, y=4_900_000))
    with pytest.warns(UserWarning, match="dropped .* zone 10N'.*'x', 'z'"):
        read_points(tile(make_wkt(UTM)), coords=["x", "z"])


@pytest.mark.parametrize(
    ("keys", "meters_per_unit"),
    [
        ({3072: UTM, 3076: 9002}, 0.3048),
        ({3072: UTM, 3076: 9003, 4096: 5703, 4099: 9003}, 1200 / 3937),
        ({2048: 4269, 3072: 32767, 3074: 16010, 3076: 9001}, 1),
        ({2048: 4269, 3072: 32767, 3074: 16010, 3076: 9002}, 0.3048),
    ],
)
def test_geotiff_unit_and_projection_keys_are_applied(tile, keys, meters_per_unit):
    index = kdstore.build(None, read_points(tile(keys, y=4_000_000)))
    position = pyproj.Transformer.from_crs(index.crs, UTM).transform(*index.points(2)[:2])
    assert position == pytest.approx((2 * meters_per_unit, 4_000_000 * meters_per_unit), abs=1e-3)
    assert pyproj.CRS(index.crs).axis_info[-1].unit_conversion_factor == pytest.approx(meters_per_unit)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ('PROJCS["Mine grid",' + " " * 80 + "1", 'PROJCS["Mine grid",' + " " * 80 + "2"),
        ({3072: 32767, 3075: 1, 3076: 9001}, {3072: 32767, 3075: 8, 3076: 9001}),
        ({3072: 1025}, {3072: 1026}),
    ],
    ids=["WKT", "parameters", "code"],
)
def test_uninterpretable_crs_matches_only_itself(tile, tmp_path, first, second):
    kdstore.build(path := tmp_path / "a.h5", read_points(tile(first))).close()
    kdstore.update(path, add=read_points(tile(first)))
    for other in (second, make_wkt(UTM)):
        with pytest.raises(ValueError, match=r"(Mine grid|projection).*no transformation"):
            kdstore.update(path, add=read_points(tile(other)))
    index = kdstore.build(None, read_points(tile(first)), crs=UTM)
    assert (index.crs, index.points(1).tolist()) == (f"EPSG:{UTM}", [1, 40, 0])


def write_laz(path, point_count, compressor, chunk_size):
    """Write one compressed run of points, under a LASzip record with `compressor` and `chunk_size`."""
    data = laspy.create(point_format=3, file_version="1.2")
    data.x = data.y = data.z = np.arange(point_count)
    data.write(path)
    content = bytearray(path.read_bytes())
    record_offset = content.index(b"laszip encoded") + 52
    struct.pack_into("<H", content, record_offset, compressor)
    struct.pack_into("<I", content, record_offset + 12, chunk_size)
    (data_offset,) = struct.unpack_from("<I", content, 96)
    del content[data_offset : data_offset + 8]  # the offset of the chunk table
    path.write_bytes(content)


@pytest.mark.parametrize("chunk_size", [0, 7, 2**32 - 1])
def test_unchunked_laz_ignores_chunk_size(read, tmp_path, chunk_size):
    write_laz(tmp_path / "a.laz", 100, 1, chunk_size)
    assert read(tmp_path / "a.laz")[0].tolist() == [[value] * 3 for value in range(100)]


def test_decompressor_panic_becomes_value_error(read, tmp_path, monkeypatch):
    def raise_panic(*_):
        raise type("PanicException", (BaseException,), {})("no chunk table")

    write_laz(tmp_path / "a.laz", 3, 1, 0)
    monkeypatch.setattr(laspy.LasReader, "read_points", raise_panic)
    with pytest.raises(ValueError, match=r"a\.laz: the points cannot be decompressed"):
        read(tmp_path / "a.laz")
