import geopandas
import pandas as pd
import pytest
import shapely

import kdstore
from kdstore.readers.polygons import read_polygons

SHAPES = [
    shapely.box(7, 46, 9, 48) - shapely.box(7.5, 46.5, 8, 47),
    shapely.box(0, 0, 1, 1) | shapely.box(2, 2, 3, 3),
    None,
]
FRAME = geopandas.GeoDataFrame({"Name": ["a", "b", None], "n": [1, 2, 3]}, geometry=SHAPES, crs=4326)


@pytest.mark.parametrize("crs", [4326, 3857])
@pytest.mark.parametrize("name", ["a.geojson", "a.gpkg", "a.shp", "a.parquet", "nested.parquet"])
def test_each_file_format(tmp_path, name, crs):
    frame, path = FRAME.to_crs(crs), tmp_path / name
    if name.endswith("parquet"):
        frame.to_parquet(path, geometry_encoding="geoarrow" if "nested" in name else "WKB")
    else:
        frame.to_file(path)
    index = kdstore.build(None, [(47.5, 8.5), (46.7, 7.7), (2.5, 2.5)], space="latlon")
    polygons, table, *_ = read_polygons(str(path), index.crs, ["name"])
    assert table.to_pydict() == {"Name": ["a", "b", None]}
    assert [array.tolist() for array in index.query_polygons(polygons)] == [[0, 2], [0, 1, 2, 2]]
    assert index.query_polygons(polygons[1:]).ids.tolist() == [2]
    assert read_polygons(str(path), index.crs, [])[1].shape == (3, 0)


def test_default_geojson_crs_is_dropped_for_index_without_crs(tmp_path):
    index = kdstore.build(None, [(8.5, 47.5)])
    for name in ("a.geojson", "a.gpkg"):
        FRAME.to_file(tmp_path / name)
    assert index.query_polygons(read_polygons(str(tmp_path / "a.geojson"), None, [])[0]).ids.tolist() == [0]
    with pytest.raises(ValueError, match="no reference system"):
        index.query_polygons(read_polygons(str(tmp_path / "a.gpkg"), None, [])[0])


def test_layer_selection_and_invalid_files(tmp_path):
    path = str(tmp_path / "a.gpkg")
    FRAME.to_file(path, layer="all")
    FRAME[:1].to_file(path, layer="first")
    assert len(read_polygons(f"{path}:first", None, [])[0]) == 1
    pd.DataFrame({"x": [1]}).to_parquet(tmp_path / "plain.parquet")
    (tmp_path / "a.csv").write_text("x,y\n1,2\n")
    (tmp_path / "cut.geojson").write_text('{"type": "FeatureCollection", "features": [{')
    for input_path, columns, message in [
        (path, [], "choose one"),
        (f"{path}:all", ["nome"], "nome"),
        (tmp_path / "plain.parquet", [], "no geometry column"),
        (tmp_path / "a.csv", [], "no geometry column"),
        (tmp_path / "cut.geojson", [], "cut.geojson"),
    ]:
        with pytest.raises(ValueError, match=message):
            read_polygons(str(input_path), None, columns)
    with pytest.raises(FileNotFoundError):
        read_polygons(str(tmp_path / "absent.gpkg"), None, [])
