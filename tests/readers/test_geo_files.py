"""Geographic formats, compared with the results of GeoPandas."""

import json
import shutil
import sqlite3
from contextlib import closing

import geopandas
import numpy as np
import pandas as pd
import pyarrow as pa
import pyproj
import pytest
import shapely
from geometry_tables import make_wkb_table
from pyarrow import feather, parquet

import kdstore
from kdstore.readers import source
from kdstore.readers.formats import ogr

WRITERS = {
    "wkb.parquet": lambda frame, path: frame.to_parquet(path, write_covering_bbox=True, row_group_size=7),
    "geoarrow.parquet": lambda frame, path: frame.to_parquet(path, geometry_encoding="geoarrow"),
    "a.feather": lambda frame, path: frame.to_feather(path),
} | dict.fromkeys(["a.gpkg", "a.geojson", "a.shp", "a.shp.zip", "a.fgb"], geopandas.GeoDataFrame.to_file)
READERS = {".parquet": geopandas.read_parquet, ".feather": geopandas.read_feather}


@pytest.fixture
def point_frame(rng):
    is_null = np.arange(20) % 7 == 3
    columns = {
        "name": pd.Series([f"Zürich {row}" for row in range(20)]).mask(is_null),
        "n": pd.Series(range(20), dtype="Int32").mask(is_null),
        "value": np.where(is_null, np.nan, rng.integers(0, 99, 20) / 4),
    }
    return geopandas.GeoDataFrame(
        columns, geometry=shapely.points(rng.uniform((7, 46, 0), (8, 47, 1), (20, 3))), crs=4326
    )


@pytest.mark.parametrize(("crs", "has_z"), [(4326, False), (2056, False), (4326, True), (32632, True)])
@pytest.mark.parametrize("name", WRITERS)
def test_file_matches_geopandas(tmp_path, monkeypatch, point_frame, name, crs, has_z):
    monkeypatch.setattr(source, "CHUNK_BYTES", 400)
    point_frame = point_frame.to_crs(crs)
    WRITERS[name](point_frame if has_z else point_frame.set_geometry(point_frame.force_2d()), path := tmp_path / name)
    expected = READERS.get(path.suffix, geopandas.read_file)(path)
    index = kdstore.build(None, kdstore.read_points(path))
    assert (index.space, expected.crs.equals(index.crs)) == ("latlon" if crs == 4326 else "euclidean", True)
    xyz, ids = expected.get_coordinates(include_z=has_z), np.arange(20)
    np.testing.assert_array_equal(index.points(ids), xyz[["y", "x"]] if crs == 4326 else xyz)
    columns = pd.DataFrame(expected.drop(columns=["geometry"]))
    columns = columns.assign(z=xyz["z"]) if has_z and crs == 4326 else columns
    assert index.table(ids).to_pydict() == pa.Table.from_pandas(columns, preserve_index=False).to_pydict()


@pytest.mark.parametrize("name", ["wkb.parquet", "geoarrow.parquet", "a.feather", "a.gpkg", "a.geojson", "a.shp"])
def test_missing_geometry_is_an_invalid_coordinate(tmp_path, read, point_frame, name):
    point_frame.loc[4, "geometry"] = None
    WRITERS[name](point_frame, tmp_path / name)
    with pytest.raises(ValueError, match=r"row 4.*missing"):
        read(tmp_path / name)
    assert np.flatnonzero(np.isnan(read(tmp_path / name, invalid="skip")[0][:, 0])).tolist() == [4]


@pytest.mark.parametrize("name", ["wkb.parquet", "a.feather", "a.gpkg", "a.geojson"])
def test_non_point_error_names_the_row(tmp_path, read, point_frame, name):
    point_frame.loc[11, "geometry"] = shapely.box(0, 0, 1, 1)
    WRITERS[name](point_frame, tmp_path / name)
    with pytest.raises(ValueError, match=f"{name}: row 11: the geometry is a Polygon"):
        read(tmp_path / name, invalid="skip")


def test_layer_is_chosen_by_name(tmp_path, read, point_frame):
    point_frame.to_file(path := tmp_path / "a.gpkg", layer="stops")
    ogr.pyogrio.write_dataframe(pd.DataFrame({"style": ["red"]}), path, layer="styles")
    assert len(read(path)[0]) == 20
    point_frame[:5].to_file(path, layer="depots")
    assert len(read(f"{path}:depots")[0]) == 5
    for input_path in (path, f"{path}:docks"):
        with pytest.raises(ValueError, match=r"a.gpkg:NAME from .*'depots'"):
            read(input_path)


@pytest.mark.parametrize("name", ["wkb.parquet", "a.gpkg", "a.shp"])
@pytest.mark.filterwarnings("ignore:'crs' was not provided")
def test_file_without_crs_or_rows(tmp_path, point_frame, name):
    WRITERS[name](point_frame.set_crs(None, allow_override=True), tmp_path / name)
    stream = kdstore.read_points(tmp_path / name)
    assert (stream.space, stream.crs, stream.names) == ("euclidean", None, ("x", "y", "z"))
    WRITERS[name](point_frame[:0], tmp_path / name)
    assert len(kdstore.build(None, kdstore.read_points(tmp_path / name))) == 0


def make_collection(*properties, **members):
    point = {"type": "Point", "coordinates": [7, 46]}
    rows = [{"type": "Feature", "geometry": point, "properties": value} for value in properties]
    return json.dumps({"type": "FeatureCollection", **members, "features": rows})


def test_utc_offsets_are_applied(read):
    times = ["2024-01-31T12:00:00+01:00", None, "2024-07-31T12:00:00.250-04:00"]
    _, table = read(make_collection(*({"t": value} for value in times)), "a.geojson")
    assert table["t"].to_pylist() == [value and pd.Timestamp(value) for value in times]


def test_geojson_can_be_read_twice(tmp_path):
    (tmp_path / "a.geojson").write_text(make_collection({"n": 1}, {"n": 2}))
    stream = kdstore.read_points(tmp_path / "a.geojson")
    assert [table["n"].to_pylist() for _ in range(2) for _, table in stream] == [[1, 2]] * 2


def test_geojson_lines(read):
    lines = "\n".join(map(json.dumps, json.loads(make_collection({"n": 1}, {"n": 2}))["features"]))
    for name in ("a.geojsonl", "a.jsonl", "a.geojson"):
        points, table = read(lines, name)
        assert (points.tolist(), table["n"].to_pylist()) == ([[46, 7]] * 2, [1, 2])


def test_links_to_other_files_are_rejected(read, tmp_path):
    link = {"type": "link", "properties": {"href": str(tmp_path / "a.prj"), "type": "esriwkt"}}
    with pytest.raises(ValueError, match="is a link"):
        read(make_collection({}, crs=link), "a.geojson")
    with pytest.raises(ValueError, match="lacks the signature"):
        read("<OGRVRTDataSource></OGRVRTDataSource>", "a.gpkg")


def test_shapefile_in_another_encoding(tmp_path, read, point_frame):
    point_frame.assign(name="Київ").to_file(tmp_path / "a.shp", encoding="cp1251")
    assert read(tmp_path / "a.shp")[1]["name"][0].as_py() == "Київ"
    (tmp_path / "a.cpg").unlink()
    assert read(tmp_path / "a.shp", encoding="cp1251")[1]["name"][0].as_py() == "Київ"
    point_frame.to_file(tmp_path / "b.shp", encoding="latin1")
    (tmp_path / "b.cpg").unlink()
    with pytest.raises(ValueError, match="`encoding=`"):
        read(tmp_path / "b.shp")


@pytest.mark.parametrize("is_stream", [False, True])
def test_arrow_files_with_units_and_nulls(tmp_path, read, is_stream):
    dec = pa.field("dec", pa.float32(), metadata={"unit": "arcmin"})
    categories = pa.array(["star", None]).dictionary_encode()
    table = pa.table([categories, [30, 90], [1, 2]], pa.schema([("kind", categories.type), dec, ("ra", pa.int8())]))
    if is_stream:
        with pa.ipc.new_stream(tmp_path / "a.arrow", table.schema) as writer:
            writer.write_table(table)
    else:
        feather.write_feather(table, tmp_path / "a.arrow", chunksize=1)
    points, columns = read(tmp_path / "a.arrow")
    assert (points.tolist(), columns["kind"].to_pylist()) == ([[1, 0.5], [2, 1.5]], ["star", None])


def test_shapefiles_in_an_archive(tmp_path, read, point_frame):
    (directory := tmp_path / "survey").mkdir()
    point_frame.to_file(directory / "stops.shp")
    assert len(read(shutil.make_archive(tmp_path / "a", "zip", tmp_path, "survey"))[0]) == 20
    point_frame[:5].to_file(directory / "depots.shp")
    path = shutil.make_archive(tmp_path / "b", "zip", directory)
    assert len(read(f"{path}:depots")[0]) == 5
    with pytest.raises(ValueError, match="exactly one layer"):
        read(path)


def test_truncated_dbf_is_rejected(tmp_path, read, point_frame):
    point_frame.to_file(tmp_path / "a.shp")
    (tmp_path / "a.dbf").write_bytes((tmp_path / "a.dbf").read_bytes()[:-300])
    with pytest.raises(ValueError, match="of 20 rows"):
        read(tmp_path / "a.shp")


@pytest.mark.parametrize("crs", ["OGC:CRS84", "EPSG:2056"])
def test_parquet_geometry_logical_type(tmp_path, crs):
    pytest.importorskip("pyarrow", "21")

    class Wkb(pa.ExtensionType):
        def __arrow_ext_serialize__(self):
            return json.dumps({"crs": pyproj.CRS(crs).to_json_dict()}).encode()

        @classmethod
        def __arrow_ext_deserialize__(cls, storage, _):
            return cls(storage, "geoarrow.wkb")

    shapes = Wkb(pa.binary(), "geoarrow.wkb").wrap_array(pa.array([shapely.Point(7, 46).wkb]))
    parquet.write_table(pa.table({"at": shapes}), tmp_path / "a.parquet", store_schema=False)
    for points in (shapes, kdstore.read_points(tmp_path / "a.parquet")):
        index = kdstore.build(None, points)
        expected = ("EPSG:2056", [7, 46]) if crs == "EPSG:2056" else ("EPSG:4326", [46, 7])
        assert (index.crs, index.points(0).tolist()) == expected


def test_invalid_feature_is_rejected(read):
    text = make_collection({"n": "geometry"}, {"n": "b"}, {"n": "c"})
    assert len(read(text, "a.geojson")[0]) == 3
    with pytest.raises(ValueError, match="row 0 is not a GeoJSON feature"):
        read(text.replace('"Feature"', '"feature"', 1), "a.geojson")
    first, second, third = map(json.dumps, json.loads(text)["features"])
    for start in ("", "\x1e"):
        with pytest.raises(ValueError, match=r"line [23] is not valid JSON"):
            read("".join(f"{start}{line}\n" for line in (first, second[:-9], third)), "a.geojsonl")


@pytest.mark.parametrize("name", ["wkb.parquet", "a.gpkg", "a.geojson", None])
def test_empty_point_with_z_is_skipped(tmp_path, point_frame, name):
    point_frame.loc[4, "geometry"] = shapely.from_wkt("POINT Z EMPTY")
    point_frame.loc[5, "geometry"] = shapely.Point(7, 46)
    if name:
        WRITERS[name](point_frame, tmp_path / name)
    index = kdstore.build(None, kdstore.read_points(tmp_path / name if name else point_frame, invalid="skip"))
    assert (index.skipped, 4 in index.ids, index.points(5).tolist()) == (1, False, [46, 7])


def test_flatgeobuf_null_geometry_preserves_other_rows(tmp_path, read, point_frame):
    point_frame.loc[4, "geometry"] = None
    point_frame.to_file(tmp_path / "a.fgb", SPATIAL_INDEX="NO")
    points, _ = read(tmp_path / "a.fgb", invalid="skip")
    np.testing.assert_array_equal(points, np.column_stack([point_frame.geometry.y, point_frame.geometry.x]))


@pytest.mark.parametrize("name", ["a.shp", "a.gpkg", "a.fgb", "a.geojson"])
def test_conflicting_axis_names_have_geometry_prefix(tmp_path, point_frame, name):
    point_frame.assign(LAT=1.0, LON=2.0).to_file(tmp_path / name)
    assert kdstore.read_points(tmp_path / name).names == ("geometry_lat", "geometry_lon")


@pytest.mark.parametrize(("name", "keys"), [("site", [1, 2, 3]), ("site", [4, 90, 2**60]), ("fid", [1, 2, 9])])
def test_geopackage_primary_key_is_a_column(tmp_path, read, point_frame, name, keys):
    point_frame[:3].assign(**{name: keys}).to_file(tmp_path / "a.gpkg", layer='a "b"', FID=name)
    assert read(tmp_path / "a.gpkg")[1][name].to_pylist() == keys
    assert read(tmp_path / "a.gpkg", columns=["n"])[1].to_pydict() == {"n": [0, 1, 2]}


def test_shapefile_integers_are_exact(tmp_path, read, point_frame):
    point_frame[:2].assign(large=[2**62 + 1, 3], small=[1, 2]).to_file(tmp_path / "a.shp")
    _, table = read(tmp_path / "a.shp")
    assert table["large"].to_pylist() == [2**62 + 1, 3]
    assert (table["small"].type, table["n"].type) == (pa.int64(), pa.int32())


def make_geoparquet_table(geometry, **column_metadata):
    columns = {"geometry": {"encoding": "WKB", "geometry_types": [], **column_metadata}}
    metadata = {"version": "1.1.0", "primary_column": "geometry", "columns": columns}
    return pa.table({"geometry": [geometry.wkb]}).replace_schema_metadata({"geo": json.dumps(metadata)})


def test_coordinate_epoch_is_rejected(tmp_path, point_frame):
    table = make_geoparquet_table(shapely.Point(7, 46), crs=pyproj.CRS(9000).to_json_dict(), epoch=2005.5)
    parquet.write_table(table, tmp_path / "a.parquet")
    point_frame.to_file(tmp_path / "a.gpkg")
    with closing(sqlite3.connect(tmp_path / "a.gpkg", autocommit=True)) as database:
        database.execute("ALTER TABLE gpkg_spatial_ref_sys ADD COLUMN epoch DOUBLE DEFAULT 2005.5")
    crs = f"COORDINATEMETADATA[{pyproj.CRS(9000).to_wkt()},EPOCH[2005.5]]"
    geometries = point_frame.geometry.to_wkb().to_numpy()
    ogr.pyogrio.raw.write(tmp_path / "a.fgb", geometries, [], [], geometry_type="Point Z", crs=crs)
    for name in ("a.parquet", "a.gpkg", "a.fgb"):
        with pytest.raises(ValueError, match=r"epoch 2005\.5"):
            kdstore.read_points(tmp_path / name)
    with pytest.raises(ValueError, match=r"epoch 2005\.5"):
        kdstore.build(None, point_frame).query(table)


@pytest.mark.parametrize(("srid", "expected_crs"), [(0, None), (2056, "EPSG:2056")])
def test_parquet_srid(tmp_path, srid, expected_crs):
    table = make_wkb_table([shapely.Point(7, 46)], crs=f"srid:{srid}")
    parquet.write_table(table, tmp_path / "a.parquet", store_schema=False)
    srid_table = make_wkb_table([shapely.Point(7, 46)], crs=str(srid), crs_type="srid")
    for points in (table, srid_table, kdstore.read_points(tmp_path / "a.parquet")):
        index = kdstore.build(None, points)
        assert (index.crs, index.points(0).tolist()) == (expected_crs, [7, 46])


@pytest.mark.parametrize("name", ["a.gpkg", "a.parquet", None])
@pytest.mark.parametrize("template", ["POINT M (1 2 {})", "POINT ZM (1 2 3 {})"])
def test_measures_are_a_column(tmp_path, name, template):
    shapes = shapely.from_wkt([template.format(measure) for measure in (0.5, 8)])
    table = make_wkb_table(shapes, crs="EPSG:2056")
    if name == "a.gpkg":
        ogr.pyogrio.write_arrow(
            table, tmp_path / name, geometry_name="geometry", geometry_type="Unknown", crs="EPSG:2056"
        )
    elif name:
        parquet.write_table(table, tmp_path / name)
    index = kdstore.build(None, kdstore.read_points(tmp_path / name) if name else geopandas.GeoSeries(shapes))
    assert index.table(index.ids).to_pydict() == {"m": [0.5, 8]}
    assert index.points(0).tolist() == [1, 2, 3][: 2 + ("ZM" in template)]


@pytest.mark.parametrize("late_point", ["POINT M (3 4 8)", "POINT M (3 4 NaN)"])
def test_measures_after_the_first_batch_are_not_dropped_silently(tmp_path, read, late_point):
    table = make_wkb_table(shapely.from_wkt(["POINT (1 2)", late_point]), crs="EPSG:2056")
    feather.write_feather(table, path := tmp_path / "a.feather", chunksize=1)
    assert read(path, columns=[])[0].tolist() == [[1, 2], [3, 4]]
    if "NaN" in late_point:
        assert len(read(path)[0]) == 2
    else:
        with pytest.raises(ValueError, match=r"row 1: the point has an M value.*`columns=`"):
            read(path)


@pytest.mark.parametrize("name", ["wkb.parquet", "geoarrow.parquet", "a.feather", None])
def test_secondary_geometry_is_a_wkt_column(tmp_path, read, point_frame, name):
    point_frame["outline"] = point_frame.force_2d().translate(-7, -46).buffer(1e-3, 1).where(point_frame.index != 4)
    if name:
        WRITERS[name](point_frame, tmp_path / name)
    outlines = shapely.from_wkt(read(tmp_path / name if name else point_frame)[1]["outline"].to_pylist())
    assert shapely.to_wkb(outlines).tolist() == shapely.to_wkb(point_frame["outline"].array).tolist()
