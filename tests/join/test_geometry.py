"""Geometry in results, as GeoPandas and the GeoParquet specification read it."""

import json

import geopandas as gpd
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pyproj
import pytest
import shapely
from click.testing import CliRunner

import kdstore
from kdstore.cli import main


def make_frame(seed, count, name, crs="EPSG:25832"):
    points = np.random.default_rng(seed).uniform([4e5, 5.5e6], [5e5, 5.6e6], (count, 2))
    columns = {name: [f"{name}{row}" for row in range(count)]}
    return gpd.GeoDataFrame(columns, geometry=shapely.points(points), crs="EPSG:25832").to_crs(crs)


def read_geoparquet(path, names):
    """Also asserts the requirements of GeoParquet 1.0.0."""
    file = pq.ParquetFile(path)
    geo = json.loads(file.metadata.metadata[b"geo"])
    assert (geo["version"], geo["primary_column"], list(geo["columns"])) == ("1.0.0", names[0], names)
    stored = {column.path: column for column in file.schema}
    for name, metadata in geo["columns"].items():
        assert (metadata["encoding"], metadata["geometry_types"]) == ("WKB", [])
        assert metadata["crs"] is None or pyproj.CRS.from_json_dict(metadata["crs"])
        assert (stored[name].physical_type, stored[name].max_repetition_level) == ("BYTE_ARRAY", 0)
    return gpd.read_parquet(path)


def test_join_agrees_with_sjoin_nearest():
    sites, stops = make_frame(0, 500, "site"), make_frame(1, 100, "stop")
    expected = stops.sjoin_nearest(sites, "left", max_distance=2000, distance_col="distance")
    joined = gpd.GeoDataFrame.from_arrow(kdstore.build(None, sites).join(stops, max_distance=2000))
    matched = expected["index_right"].dropna().astype(int)
    assert 10 < len(matched) < 90
    for name in ("stop", "site"):
        assert joined[name].fillna("").tolist() == expected[name].fillna("").tolist()
    np.testing.assert_allclose(joined["distance"], expected["distance"])
    assert joined.geometry.dropna().tolist() == sites.geometry[matched].tolist()
    assert (joined["query_geometry"].tolist(), joined.crs) == (stops.geometry.tolist(), sites.crs)


def strip_geoarrow_metadata(stops, directory):
    stops.to_parquet(directory / "stops.parquet")
    table = pq.read_table(directory / "stops.parquet")
    return table.cast(pa.schema([field.remove_metadata() for field in table.schema], table.schema.metadata))


@pytest.mark.parametrize(
    "convert",
    [
        lambda stops, _: stops,
        lambda stops, _: stops.geometry,
        lambda stops, _: stops.to_arrow(),
        lambda stops, _: stops.to_arrow(geometry_encoding="geoarrow"),
        strip_geoarrow_metadata,
    ],
)
def test_query_geometry_keeps_its_crs(tmp_path, convert):
    sites, stops = make_frame(0, 50, "site", "EPSG:4326"), make_frame(1, 20, "stop")
    index = kdstore.build(None, sites)
    pq.write_table(index.join(convert(stops, tmp_path), 2), tmp_path / "a.parquet")
    joined = read_geoparquet(tmp_path / "a.parquet", ["geometry", "query_geometry"])
    ids = index.query(stops.to_crs(sites.crs).get_coordinates().to_numpy()[:, ::-1], 2).ids.ravel()
    assert (joined.crs, joined.geometry.tolist()) == (sites.crs, sites.geometry[ids].tolist())
    assert joined["query_geometry"].crs == stops.crs
    assert joined["query_geometry"].tolist() == stops.geometry.repeat(2).tolist()


def test_heights_are_preserved_and_polygons_are_rejected():
    index = kdstore.build(None, [[0, 0]])
    for points in ([shapely.Point(3, 4, 5), None], [shapely.Point(3, 4, 5), shapely.Point(0, 1)]):
        joined = index.join(points, invalid="skip")
        assert shapely.from_wkb(joined["geometry"].to_pylist()).tolist() == points
        assert joined["distance"][0].as_py() == 5
    assert index.join(shapely.Point(0, 2))["distance"].to_pylist() == [2]
    with pytest.raises(ValueError, match=r"row 1 .* Polygon, not a point"):
        index.join(gpd.GeoSeries([shapely.Point(0, 0), shapely.box(0, 0, 1, 1)]))


def test_missing_and_secondary_geometries_are_preserved(tmp_path):
    stops = gpd.GeoDataFrame(geometry=[shapely.Point(1, 1), None, shapely.Point()])
    stops["zone"] = stops.buffer(1)
    joined = kdstore.build(None, [[0, 0]]).join(stops, invalid="skip")
    pq.write_table(joined, tmp_path / "a.parquet")
    result = read_geoparquet(tmp_path / "a.parquet", ["geometry", "zone"])
    assert (joined["id"].to_pylist(), result.crs) == ([0, None, None], None)
    assert result[["geometry", "zone"]].to_wkt().equals(stops.to_wkt())


@pytest.mark.parametrize(
    ("crs", "has_heights", "command"),
    [
        ("EPSG:4326", False, "nearest --from stops.gpkg --keep stop --max-distance 5km"),
        ("EPSG:25832", False, "radius --from stops.gpkg -r 5000"),
        ("EPSG:25832", True, "box --lo 0,0,0 --hi inf,inf,inf"),
    ],
)
def test_commands_write_geoparquet(tmp_path, monkeypatch, crs, has_heights, command):
    def run_command(line):
        result = CliRunner().invoke(main, line.split(), catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout

    monkeypatch.chdir(tmp_path)
    sites, stops = make_frame(0, 100, "site", crs), make_frame(1, 20, "stop", "EPSG:3857")
    sites.geometry = sites.force_3d(7) if has_heights else sites.geometry
    sites.to_parquet("sites.parquet")
    stops.to_file("stops.gpkg")
    run_command("build sites.parquet -o sites.h5")
    assert crs in run_command("info sites.h5")
    assert "geometry" not in run_command(f"{command} sites.h5")
    run_command(f"{command} sites.h5 -o out.parquet")
    result = read_geoparquet("out.parquet", ["geometry"])
    matched = result.dropna(subset="id")
    assert len(matched) > 5
    assert result.geometry.isna().equals(result["id"].isna())
    assert (result.crs, matched.geometry.tolist()) == (sites.crs, sites.geometry[matched["id"]].tolist())
    if "query" in result:
        distances = matched.to_crs(25832).distance(stops.to_crs(25832).geometry[matched["query"]], align=False)
        np.testing.assert_allclose(matched["distance"] * (1000 if sites.crs.is_geographic else 1), distances, 0.01)


@pytest.mark.parametrize("wkt", ["POINT Z EMPTY", "POINT ZM (1 2 3 4)"])
def test_query_geometries_are_encoded_without_loss(wkt):
    from kdstore.join.geoarrow import encode_shapely

    shapes = shapely.from_wkt(["POINT Z (1 2 3)", wkt])
    assert shapely.from_wkb(encode_shapely(shapes).to_pylist())[1].wkt == wkt
