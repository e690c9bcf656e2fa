"""The formats that `within --polygons` reads, and its handling of invalid polygons."""

import json
from pathlib import Path

import geopandas
import pandas as pd
import pyarrow as pa
import pytest
import shapely
from astropy.table import Table
from geometry_tables import make_wkb_table
from pyarrow import feather, parquet

import kdstore

POLYGONS = [shapely.box(6, 45, 8, 47), None, shapely.box(9, 49, 11, 51) | shapely.box(-1, -1, 1, 1)]
FRAME = geopandas.GeoDataFrame({"code": [30, 20, 10]}, geometry=POLYGONS, crs=4326)
SELF_INTERSECTING = shapely.Polygon([(5, 44), (9, 48), (9, 44), (5, 48)])
PROJECTED_WITH_SRID = shapely.set_srid(FRAME.to_crs(3857).geometry.to_numpy(), 3857)


def make_text_frame(texts, name="geometry"):
    return pd.DataFrame({"code": FRAME["code"], name: texts})


def write_native_parquet(path, **metadata):
    table = make_wkb_table(POLYGONS, crs="OGC:CRS84", **metadata).append_column("code", pa.array(FRAME["code"]))
    parquet.write_table(table, path, store_schema=False)


def write_partitions(path):
    for row in range(3):
        (directory := Path(path, f"row={row}", f"code={FRAME['code'][row]}")).mkdir(parents=True)
        FRAME[row : row + 1].drop(columns="code").to_parquet(directory / "part.parquet")


WKT_FRAME = make_text_frame(shapely.to_wkt(POLYGONS), "WKT")
WRITERS = {
    "a.feather": FRAME.to_feather,
    "geoarrow.arrow": lambda path: feather.write_feather(pa.table(FRAME.to_arrow(geometry_encoding="geoarrow")), path),
    "native.parquet": write_native_parquet,
    "partitions": write_partitions,
    "a.shp.zip": FRAME.to_file,
    "a.fgb": lambda path: FRAME.to_file(path, SPATIAL_INDEX="NO"),
    "wkb.parquet": make_text_frame(shapely.to_wkb(POLYGONS)).to_parquet,
    "wkt.csv.gz": lambda path: WKT_FRAME.to_csv(path, index=False),
    "wkt.tsv": lambda path: WKT_FRAME.to_csv(path, index=False, sep="\t"),
    "wkt.jsonl": lambda path: WKT_FRAME.to_json(path, orient="records", lines=True),
    "wkt.xlsx": lambda path: WKT_FRAME.to_excel(path, index=False),
    "ewkb.csv": make_text_frame(shapely.to_wkb(PROJECTED_WITH_SRID, hex=True, include_srid=True)).to_csv,
    "ewkt.csv": make_text_frame([shape and f"SRID=3857;{shape}" for shape in PROJECTED_WITH_SRID]).to_csv,
}


@pytest.fixture(autouse=True)
def build_index(run):
    kdstore.build("a.h5", [(46, 7), (50, 10), (0, 0), (30, 30)], space="latlon").close()


@pytest.mark.parametrize("name", WRITERS)
def test_within_reads_every_table_format(run, name):
    WRITERS[name](name)
    result = run(f"within a.h5 --polygons {name} --keep CODE --count --format jsonl")
    rows = [json.loads(line) for line in result.stdout.splitlines()]
    assert [(row["count"], row["code"]) for row in rows] == [(1, 30), (0, 20), (2, 10)]


@pytest.mark.parametrize("crs", [4326, 3857])
@pytest.mark.parametrize("invalid_geometry", [SELF_INTERSECTING, shapely.LineString([(7, 46), (8, 47)])])
def test_skip_invalid_counts_and_keeps_row_numbers(run, crs, invalid_geometry):
    geopandas.GeoSeries([invalid_geometry, *POLYGONS], crs=4326).to_crs(crs).to_file("a.gpkg")
    assert "--skip-invalid" in run("within a.h5 --polygons a.gpkg", code=1).stderr
    result = run("within a.h5 --polygons a.gpkg --skip-invalid")
    assert [(row["query"], row["id"]) for row in result.rows if row["id"]] == [("1", "0"), ("3", "1"), ("3", "2")]
    assert "Skipped 1 invalid polygon." in result.stderr


def test_within_reads_wkt_from_fits(run):
    Table({"wkt": [POLYGONS[0].wkt]}).write("a.fits")
    assert run("within a.h5 --polygons a.fits --count").rows == [{"query": "0", "count": "1"}]


def test_skip_invalid_skips_unparsable_geometry(run):
    Path("a.csv").write_text(f"name;wkt\né;POLYGON ((0 0, 1 1\nö;{POLYGONS[0]}\n", "cp1252")
    command = "within a.h5 --polygons a.csv --encoding cp1252 --keep name --count"
    assert "line 2: the polygon is damaged" in run(command, code=1).stderr
    assert [(row["name"], row["count"]) for row in run(command, "--skip-invalid").rows] == [("é", "0"), ("ö", "1")]


def test_geodesic_edges_are_rejected(run):
    write_native_parquet("geography.parquet", edges="spherical")
    feather.write_feather(make_wkb_table(POLYGONS, edges="spherical"), "geoarrow.feather")
    FRAME.to_parquet("geo.parquet")
    table = parquet.read_table("geo.parquet")
    metadata = json.loads(table.schema.metadata[b"geo"])
    metadata["columns"]["geometry"]["edges"] = "spherical"
    parquet.write_table(table.replace_schema_metadata({"geo": json.dumps(metadata)}), "geo.parquet")
    for name in ("geography.parquet", "geoarrow.feather", "geo.parquet"):
        assert "spherical edges" in run(f"within a.h5 --polygons {name} --skip-invalid", code=1).stderr


def test_partitions_in_different_systems_are_rejected(run):
    Path("parts").mkdir()
    FRAME.to_parquet("parts/0.parquet")
    FRAME.to_crs(3857).to_parquet("parts/1.parquet")
    assert "different reference systems" in run("within a.h5 --polygons parts", code=1).stderr


def test_line_error_suggests_buffer_in_projected_system():
    line = shapely.LineString([(7, 46), (8, 47)])
    with kdstore.open("a.h5") as index, pytest.raises(TypeError, match="in a projected system"):
        index.query_polygons(line)
    with pytest.raises(TypeError, match="unit of its coordinates"):
        kdstore.build(None, [(0, 0)]).query_polygons(line)
