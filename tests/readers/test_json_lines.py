import gzip
import json
import tracemalloc
from datetime import date

import numpy as np
import pytest

from kdstore.readers import read_points
from kdstore.readers.delimited import row_source
from kdstore.readers.formats import json_lines

TEXT = '{"name": "Zürich", "lat": 47.25, "lon": 8.5}\n{"name": "Lima", "lat": -12, "lon": -77.125}\n'
POINTS = [[47.25, 8.5], [-12, -77.125]]


def encode_column(literals):
    return "".join(f'{{"x": {row}, "y": 0.5, "value": {text}}}\n' for row, text in enumerate(literals))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", TEXT),
        ("a.NDJSON", "\ufeff" + TEXT.replace("\n", "\r\n \r\n{}\r\n")),
        ("a.json", TEXT.strip()),
        ("a.txt", TEXT.replace("{", "\x1e{")),
        ("a.jsonl.gz", gzip.compress(TEXT.encode())),
        ("a.json.gz", gzip.compress(TEXT.encode())),
        ("a.jsonl", TEXT.replace("47.25", '"47.25"').replace("8.5", "85E-1")),
        ("a.jsonl", TEXT.splitlines()[0] + '\n{"LON": -77.125, "Lat": -12, "name": "Lima"}'),
    ],
)
def test_variants_give_the_same_table(read, name, content):
    points, table = read(content, name)
    assert (points.tolist(), table.to_pydict()) == (POINTS, {"name": ["Zürich", "Lima"]})


@pytest.mark.parametrize(
    ("literals", "expected"),
    [
        (["4000000000000000001", "null"], [4000000000000000001, None]),
        ([str(2**64 - 1)], [2**64 - 1]),
        ([str(2**64)], [str(2**64)]),
        (["9007199254740993", "0.5"], ["9007199254740993", "0.5"]),
        (["1", "1E2", "1e999", "-1.7976931348623157e308"], [1.0, 100.0, np.inf, -1.7976931348623157e308]),
        (["NaN", "5e-324"], [np.nan, 5e-324]),
        (['"12"', '"1.10"', '"true"'], ["12", "1.10", "true"]),
        (['"12"', '"13"'], ["12", "13"]),
        (["12", '"13"'], [12, 13]),
        (["12", '"007"'], ["12", "007"]),
        (["true", "false"], [True, False]),
        (['"31.01.2024"', "null"], [date(2024, 1, 31), None]),
        (['"2024-01-31"', '"2024-01-31T10:00Z"'], ["2024-01-31", "2024-01-31T10:00Z"]),
        (['[1, {"a": "é"}]'], ['[1, {"a": "é"}]']),
    ],
)
def test_column_types_are_lossless(read, literals, expected):
    actual = read(encode_column(literals), "a.jsonl")[1]["value"].to_pylist()
    assert list(map(repr, actual)) == list(map(repr, expected))


def test_numbers_are_parsed_if_the_writer_quotes_everything(read):
    _, table = read('{"x": "1.5", "y": "2", "count": "12", "code": "007"}', "a.jsonl")
    assert table.to_pydict() == {"count": [12], "code": ["007"]}


def test_late_and_missing_keys_are_nullable_columns(read, monkeypatch):
    monkeypatch.setattr(row_source, "CHUNK_BYTES", 20_000)
    monkeypatch.setattr(json_lines, "_READ_BYTES", 7)
    _, table = read(encode_column(range(1_500)) + '{"y": 1, "x": 2, "late": 7}', "a.jsonl")
    assert table.to_pydict() == {"value": [*range(1_500), None], "late": [None] * 1_500 + [7]}


def test_nested_objects_become_dotted_columns(read):
    records = [{"at": {"lat": 1, "lon": 2}, "owner": owner} for owner in (None, {"name": "a", "id": 3})]
    points, table = read("\n".join(map(json.dumps, records)), "a.jsonl")
    assert points.tolist() == [[1, 2]] * 2
    assert table.to_pydict() == {"owner.name": [None, "a"], "owner.id": [None, 3]}


def test_keys_that_differ_in_case_within_a_record_stay_separate(read):
    assert read('{"x": 1, "y": 2, "b": 3, "B": 4}', "a.jsonl")[1].to_pydict() == {"b": [3], "B": [4]}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"lat": 1, "lon"', "line 4 is not valid JSON"),
        (b'{"lat": 1, "lon": 2} {"lat": 3, "lon": 4}', "line 4 is not valid JSON"),
        (b"[1, 2]", "line 4: the value is not an object"),
        (b'{"lat": 1, "lon": 2, "lat": 3}', "line 4: the key 'lat' occurs twice"),
        (b'{"lat": 1, "lon": 2, "a.b": 3, "a": {"b": 4}}', "line 4: the key 'a.b' occurs twice"),
        (b'{"lat": 1}', "line 4, column 'lon': the coordinate is empty"),
        (b'{"lat": 1, "lon": [2, 3]}', "line 4, column 'lon'"),
        (b'{"name": "Total", "lat": 35.25, "lon": -68.625}', "line 4: .*totals"),
        (b'{"name": "\xe9", "lat": 1, "lon": 2}', "line 4 is not UTF-8.*`encoding="),
    ],
)
def test_error_names_the_line(read, line, message):
    with pytest.raises(ValueError, match=message):
        read(TEXT.encode() + b"\n" + line, "a.jsonl")


def test_memory_does_not_grow_with_the_file(tmp_path, monkeypatch):
    monkeypatch.setattr(row_source, "CHUNK_BYTES", 1 << 16)
    monkeypatch.setattr(json_lines, "_READ_BYTES", 1 << 16)
    path = tmp_path / "a.jsonl"

    def measure_peak_bytes(row_count):
        path.write_text(encode_column([json.dumps("a" * 1_000)] * row_count))
        tracemalloc.start()
        try:
            assert sum(len(points) for points, _ in read_points(path)) == row_count
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert measure_peak_bytes(20_000) < 2 * measure_peak_bytes(2_000)
