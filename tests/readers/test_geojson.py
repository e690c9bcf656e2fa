"""GeoJSON values must equal what the json module decodes."""

import datetime
import io
import json

import pyarrow as pa
import pytest

import kdstore
from kdstore.readers.formats import json_stream

POINT = {"type": "Point", "coordinates": [7, 46]}


def make_feature(properties=None, geometry=POINT, **members):
    return {"type": "Feature", "geometry": geometry, "properties": properties, **members}


def format_collection(features, **members):
    return json.dumps({"features": features, "type": "FeatureCollection", **members}, indent=1)


def format_sequence(features):
    return "".join(f"{json.dumps(feature)}\n" for feature in features)


@pytest.mark.parametrize("format_features", [format_collection, format_sequence])
@pytest.mark.parametrize(
    ("values", "expected_type"),
    [
        (["01/02/03", "11/12/13"], pa.string()),
        (["7:05", "23:59"], pa.string()),
        (["2024-02-30", "2024-02-31"], pa.string()),
        (["12", "true", None, ""], pa.string()),
        ([2**64 - 1, None, 2**63 + 1], pa.uint64()),
        ([-(2**63), 2**63 - 1], pa.int64()),
        ([1, 0.1, float("inf")], pa.float64()),
        ([True, None], pa.bool_()),
    ],
)
def test_property_values_are_exact(read, format_features, values, expected_type):
    _, table = read(format_features([make_feature({"v": value}) for value in values]), "a.geojson")
    assert (table["v"].type, table["v"].to_pylist()) == (expected_type, values)


@pytest.mark.parametrize(
    "values", [[2**64, 1], [2**63, -1], [2**53 + 1, 0.5], [True, 2], [{"a": [1]}, 3], [[1, "a"], []]]
)
def test_values_without_common_type_become_json_text(read, values):
    _, table = read(format_collection([make_feature({"v": value}) for value in values]), "a.geojson")
    assert table["v"].to_pylist() == [*map(json.dumps, values)]


def test_iso_dates_are_dates(read):
    _, table = read(format_collection([make_feature({"day": "2024-02-29"}), make_feature()]), "a.geojson")
    assert table["day"].to_pylist() == [datetime.date(2024, 2, 29), None]


@pytest.mark.parametrize(
    ("features", "expected"),
    [
        ([make_feature(id=0), make_feature(id=-5), make_feature()], {"id": [0, -5, None]}),
        ([make_feature(id=4), make_feature(id="a")], {"id": ["4", "a"]}),
        ([make_feature({"id": 4}, id=4)], {"id": [4]}),
        ([make_feature({"id": "a"}, id=4)], {"feature_id": [4], "id": ["a"]}),
        ([make_feature({"geometry": "a"})], {"geometry": ["a"]}),
    ],
)
def test_feature_ids_and_reserved_names_are_preserved(read, features, expected):
    assert read(format_collection(features), "a.geojson")[1].to_pydict() == expected


@pytest.mark.parametrize(
    "crs",
    [
        {"type": "name", "properties": {"name": "urn:ogc:def:crs:EPSG::2056"}},
        {"type": "EPSG", "properties": {"code": 2056}},
    ],
)
def test_crs_member_is_applied_at_any_level(tmp_path, crs):
    texts = [
        format_collection([make_feature()], crs=crs),
        format_sequence([make_feature(crs=crs)]),
        json.dumps(POINT | {"crs": crs}),
    ]
    for text in texts:
        (tmp_path / "a.geojson").write_text(text)
        assert kdstore.read_points(tmp_path / "a.geojson").crs == "EPSG:2056"


def test_unknown_crs_is_rejected(read):
    with pytest.raises(ValueError, match="'site grid' is not a coordinate reference system"):
        read(format_collection([make_feature()], crs={"properties": {"name": "site grid"}}), "a.geojson")


def test_update_converts_to_stored_types(tmp_path):
    kdstore.build(tmp_path / "a.h5", [(1, 2)], space="latlon", columns={"n": pa.array([1], pa.int32())}).close()
    (tmp_path / "a.geojson").write_text(format_collection([make_feature({"n": 5})]))
    kdstore.update(tmp_path / "a.h5", add=kdstore.read_points(tmp_path / "a.geojson"))
    with kdstore.open(tmp_path / "a.h5") as index:
        assert index.take([0, 1], "n").tolist() == [1, 5]


@pytest.mark.parametrize("read_characters", [1, 2, 3, 7, 50, 1 << 20])
def test_json_stream_is_independent_of_buffer_size(monkeypatch, read_characters):
    monkeypatch.setattr(json_stream, "_READ_CHARACTERS", read_characters)
    elements = [10**40, -1.5e-300, float("-inf"), 'a"]},\\\U0001f600' * 9, {"rows": [None]}, [], False]
    text = json.dumps({"first": 123456.5, "rows": elements, "last": 10**30}, indent=1) + '\x1e{"rows": []}{}'
    assert list(json_stream.JsonStream(io.StringIO(text)).iterate_objects("rows")) == [
        *((True, element) for element in elements),
        (False, {"first": 123456.5, "last": 10**30}),
        (False, {}),
        (False, {}),
    ]
    for length in range(1, text.index("\x1e")):
        with pytest.raises(ValueError, match="is not valid JSON"):
            list(json_stream.JsonStream(io.StringIO(text[:length])).iterate_objects("rows"))
