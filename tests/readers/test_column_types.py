from datetime import UTC, date, datetime

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import kdstore
from kdstore.readers import read_points


@pytest.fixture
def column(read, tiny_chunks):
    def read_column(cells, **options):
        return read("x;y;v\n" + "".join(f"1.5;2;{cell}\n" for cell in cells), **options)[1]["v"]

    return read_column


@pytest.mark.parametrize(
    "outlier", ["NA", "None", "007", "1E2", "+41", "0x10", "1,5", "Nan", "1e999", "99999999999999999999"]
)
def test_one_non_numeric_cell_makes_the_column_text(column, outlier):
    cells = ["12", "1.50"] * 10 + [outlier]
    assert column(cells).to_pylist() == cells


@pytest.mark.parametrize(
    ("cells", "type_name", "values"),
    [
        (["1", "", "-3"], "int64", [1, None, -3]),
        (["9223372036854775807", "1"], "int64", [2**63 - 1, 1]),
        (["1"] * 9 + ["18446744073709551615"], "uint64", [1] * 9 + [2**64 - 1]),
        (["1"] * 9 + ["2.5", "1e-05"], "double", [1] * 9 + [2.5, 1e-5]),
        (["9007199254740993"] * 9 + ["2.5"], "string", ["9007199254740993"] * 9 + ["2.5"]),
        (["1,234", "12"], "int64", [1234, 12]),
        (["TRUE", "false", ""], "bool", [True, False, None]),
        (["", ""], "string", [None, None]),
        (["2024-02-30"], "string", ["2024-02-30"]),
        (
            ["2024-01-31"] * 9 + ["2024-01-31 09:30:00.25"],
            "timestamp[ms]",
            [datetime(2024, 1, 31)] * 9 + [datetime(2024, 1, 31, 9, 30, 0, 250_000)],
        ),
        (["31.01.2024 9:30"], "timestamp[s]", [datetime(2024, 1, 31, 9, 30)]),
        (["2024-01-31T12:00:00+02:00"], "timestamp[s, tz=UTC]", [datetime(2024, 1, 31, 10, tzinfo=UTC)]),
    ],
)
def test_inferred_type_represents_every_cell(column, cells, type_name, values):
    actual = column(cells)
    assert (str(actual.type), actual.to_pylist()) == (type_name, values)


@pytest.mark.parametrize(
    "cell", ["2024-01-31", "2024/1/31", "31.01.2024", "31/01/2024", "1/31/2024", "31 Jan 2024", '"January 31, 2024"']
)
def test_date_formats(column, cell):
    assert column([cell, ""]).to_pylist() == [date(2024, 1, 31), None]


def test_ambiguous_dates_are_not_guessed(column):
    with pytest.warns(UserWarning, match="`date_order='dmy'`"):
        assert column(["01/02/2024"]).to_pylist() == ["01/02/2024"]
    assert column(["01/02/2024"], date_order="mdy").to_pylist() == [date(2024, 1, 2)]
    assert column(["01/02/2024"] * 9 + ["13/02/2024"])[0].as_py() == date(2024, 2, 1)


@pytest.mark.parametrize(
    ("type_name", "cell", "value"),
    [
        ("text", "12", "12"),
        ("uint8", "12.0", 12),
        ("float32", "0.1", pytest.approx(0.1)),
        ("int16", "", None),
        ("datetime64[ms]", "2024-01-31", datetime(2024, 1, 31)),
    ],
)
def test_requested_types_are_used(column, type_name, cell, value):
    assert column([cell], types={"v": type_name}).to_pylist() == [value]


@pytest.mark.parametrize(
    ("type_name", "cell", "message"),
    [
        ("int64", "many", "line 3, column 'v': 'many'"),
        ("int64", "1.5", "column 'v' cannot be stored as int64"),
        ("uint8", "300", "column 'v' cannot be stored as uint8"),
        ("float32", "0.123456789012", "would be rounded"),
    ],
)
def test_requested_types_never_change_a_value(column, type_name, cell, message):
    with pytest.raises(ValueError, match=message):
        column(["1", cell], types={"v": type_name})


@pytest.mark.parametrize(
    ("cell", "value"),
    [
        ("01/31/2024 03:40:00 PM", datetime(2024, 1, 31, 15, 40)),
        ("2024-01-31 12:05 am", datetime(2024, 1, 31, 0, 5)),
        ('"Jan 31, 2024, 12:05\N{NARROW NO-BREAK SPACE}p.m."', datetime(2024, 1, 31, 12, 5)),
        ("31.01.2024 3PM", datetime(2024, 1, 31, 15)),
        ("2024-01-31 05:00:00 UTC", datetime(2024, 1, 31, 5, tzinfo=UTC)),
        ("1/31/2024 11:00 PM +0900", datetime(2024, 1, 31, 14, tzinfo=UTC)),
        ("1/31/2024 13:00 PM", "1/31/2024 13:00 PM"),
        ("1/31/2024 12", "1/31/2024 12"),
    ],
)
def test_time_formats(column, cell, value):
    assert column([cell, ""]).to_pylist() == [value, None]


def test_date_column_rejects_time_of_day(column):
    days = {"v": "datetime64[D]"}
    assert column(["2024-01-31 00:00"], types=days).to_pylist() == [date(2024, 1, 31)]
    with pytest.raises(ValueError, match="time of day"):
        column(["2024-01-31 05:00"], types=days)
    with pytest.raises(ValueError, match="time zone"):
        column(["2024-01-31T00:00Z"], types=days)


def test_update_rejects_mixing_naive_and_aware_times(tmp_path):
    for name, zone in (("zoned", "+09:00"), ("local", "")):
        (tmp_path / f"{name}.csv").write_text(f"x,y,t\n1,2,2024-01-31T05:00{zone}\n")
        kdstore.build(tmp_path / f"{name}.h5", read_points(tmp_path / f"{name}.csv")).close()

    def add_file(file_name, index):
        points = read_points(tmp_path / f"{file_name}.csv", types={"t": "datetime64[s]"})
        kdstore.update(tmp_path / f"{index}.h5", add=points)

    add_file("zoned", "zoned")
    with kdstore.open(tmp_path / "zoned.h5") as index:
        assert index.table([0, 1])["t"].to_pylist() == [datetime(2024, 1, 30, 20, tzinfo=UTC)] * 2
    for file_name, index in (("zoned", "local"), ("local", "zoned")):
        with pytest.raises(ValueError, match="time zone"):
            add_file(file_name, index)


def test_inputs_cannot_mix_naive_and_aware_times(tmp_path):
    pq.write_table(pa.table({"x": [1], "y": [2], "t": [datetime(2024, 1, 31)]}), tmp_path / "a.parquet")
    (tmp_path / "b.csv").write_text("x,y,t\n1,2,2024-01-31T05:00+09:00\n")
    with pytest.raises(ValueError, match="time zone"):
        list(read_points([tmp_path / "a.parquet", tmp_path / "b.csv"]))


def test_named_markers_are_missing(column, read, tmp_path):
    actual = column(["1", "null", "-999", "-999.00", "2"], missing=["null", -999])
    assert (actual.type, actual.to_pylist()) == (pa.int64(), [1, None, None, None, 2])
    assert column(["NA", "N"], missing="NA").to_pylist() == [None, "N"]
    with pytest.raises(ValueError, match="line 3, column 'y': the coordinate is missing"):
        read("x;y\n1,5;2\n3;-999,0\n", missing=-999)

    float32_values = pa.array([-99.9, 1], pa.float32())
    pq.write_table(pa.table({"x": [1, 2], "y": [3, -9], "a": float32_values, "b": [5, -9]}), tmp_path / "a.parquet")
    points, table = read(tmp_path / "a.parquet", missing=[-99.9, -9], invalid="skip")
    assert np.isnan(points[:, 0]).tolist() == [False, True]
    assert table.to_pydict() == {"a": [None, 1], "b": [5, None]}


def test_64_bit_marker_does_not_match_adjacent_integers(column, read):
    values = [2**63 - 1, 2**63 - 2]
    assert column(values, missing=values[0]).to_pylist() == [None, values[1]]
    _, table = read(pa.table({"x": [1, 2], "y": [3, 4], "v": values}), missing=values[0])
    assert table["v"].to_pylist() == [None, values[1]]


def test_extreme_floats_are_numbers(column):
    assert column(["-1.7976931348623157e+308", "1.5"]).to_pylist() == [-1.7976931348623157e308, 1.5]
