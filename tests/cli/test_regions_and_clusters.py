from pathlib import Path

import geopandas as gpd
import numpy as np
import pyarrow.parquet as pq
import pytest
import shapely
from sklearn.cluster import DBSCAN

import kdstore
from kdstore.cli import result_batches

POINTS = np.random.default_rng(3).uniform([47, 8], [48, 9], (300, 2))
ZONES = [
    shapely.Point(8.4, 47.6).buffer(0.3) - shapely.Point(8.4, 47.6).buffer(0.1),
    shapely.box(20, 20, 21, 21),
    shapely.box(8.5, 47, 9, 47.7),
]


@pytest.fixture
def zone_frame(run):
    names = {"name": [f"p{row}" for row in range(300)]}
    kdstore.build("a.h5", POINTS, space="latlon", names=["lat", "lon"], columns=names).close()
    columns = {"name": ["ring", "empty", "=box"], "code": [1, 2, 3]}
    zones = gpd.GeoDataFrame(columns, geometry=ZONES, crs=4326)
    zones.to_file("zones.geojson")
    return zones


def find_ids_inside(zone):
    return np.flatnonzero(shapely.intersects_xy(zone, *POINTS.T[::-1])).tolist()


@pytest.mark.parametrize("cells", [50, result_batches.BATCH_CELLS])
def test_within_lists_each_polygons_points(run, zone_frame, monkeypatch, cells):
    monkeypatch.setattr(result_batches, "BATCH_CELLS", cells)
    rows = run("within a.h5 --polygons zones.geojson --keep name,code").rows
    assert list(rows[0]) == ["query", "id", "lat", "lon", "name", "query_name", "code"]
    assert [(record["query"], record["name"], record["query_name"]) for record in rows] == [
        *(("0", f"p{row}", "ring") for row in find_ids_inside(ZONES[0])),
        ("1", "", "empty"),
        *(("2", f"p{row}", "'=box") for row in find_ids_inside(ZONES[2])),
    ]


def test_within_counts_in_the_indexs_reference_system(run, zone_frame):
    zone_frame.segmentize(0.001).to_crs(3857).to_frame("geometry").assign(code=zone_frame["code"]).to_file("z.gpkg")
    rows = run("within a.h5 --polygons z.gpkg --count --keep code --where lat>47.5").rows
    counts = [sum(POINTS[find_ids_inside(zone), 0] > 47.5) for zone in ZONES]
    assert rows == [{"query": f"{row}", "count": f"{n}", "code": f"{row + 1}"} for row, n in enumerate(counts)]


def test_within_rejects_invalid_options(run, zone_frame):
    assert "'code'" in run("within a.h5 --polygons zones.geojson --keep cod", code=1).stderr
    run("within a.h5 --polygons zones.geojson --format csv -o zones.geojson", code=2)
    zone_frame.assign(tags=[["a"], [], ["b"]]).to_parquet("zones.parquet")
    command = "within a.h5 --polygons zones.parquet --keep tags --count"
    failure = run(command, code=1)
    assert (failure.stdout, ".parquet file" in failure.stderr) == ("", True)
    run(command, "-o", "out.parquet")
    assert pq.read_table("out.parquet")["tags"].to_pylist() == [["a"], [], ["b"]]


def test_cluster_matches_dbscan_on_the_filtered_points(run, zone_frame, monkeypatch):
    monkeypatch.setattr(result_batches, "BATCH_CELLS", 100)
    result = run("cluster a.h5 -r 4000m --min-samples 2 --where lon<8.8")
    ids = np.flatnonzero(POINTS[:, 1] < 8.8)
    labels = DBSCAN(4 / 6371.0088, min_samples=2, metric="haversine").fit_predict(np.radians(POINTS[ids]))
    assert list(result.rows[0]) == ["id", "cluster", "lat", "lon", "name"]
    assert [(row["name"], int(row["cluster"])) for row in result.rows] == [
        (f"p{row}", label) for row, label in zip(ids, labels)
    ]
    assert f"{labels.max() + 1} clusters, and {sum(labels < 0)} points of noise" in result.stderr
    assert run("cluster a.h5 -r 1 --where lon>99").stdout == "id,cluster,lat,lon,name\n"


def test_crs_is_stored_and_inputs_are_reprojected(run, zone_frame):
    Path("grid.csv").write_text("x,y\n500000,5300000\n")
    run("build grid.csv --crs EPSG:25832 -o grid.h5")
    assert "crs          EPSG:25832" in run("info grid.h5").stdout
    gpd.GeoSeries([shapely.Point(500030, 5300040)], crs=25832).to_crs(4326).to_file("near.geojson")
    assert float(run("nearest grid.h5 --from near.geojson").rows[0]["distance"]) == pytest.approx(50, abs=0.1)
    run("update grid.h5 --add near.geojson")
    assert kdstore.open("grid.h5").points(1).tolist() == pytest.approx([500030, 5300040], abs=0.1)
