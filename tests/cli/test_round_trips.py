"""The commands' output, read back by kdstore and by pandas."""

import csv
from datetime import date, datetime
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pytest

import kdstore
from kdstore.cli import result_batches

KEYS = ["-A7", "=1+1", "+41", "@x", "\uff1dA", "'-A7", "''=B", "'tis", "'", '=a,"b"\nc', "plain"]
LARGE_ID = 4000000000000000001


def build_index(**columns):
    row_count = len(next(iter(columns.values())))
    points = [[row + 0.1, -row] for row in range(row_count)]
    kdstore.build("first.h5", points, columns=pa.table(columns), names=["x", "y"]).close()
    return points


@pytest.mark.parametrize("name", ["out.csv", "out.jsonl"])
def test_output_builds_the_same_columns(run, name):
    row_count = len(KEYS)
    columns = {
        "key": KEYS,
        "=heading": ["-2"] * row_count,
        "'@heading": [LARGE_ID] * (row_count - 1) + [None],
        "ratio": [-1e-7, 1e300, float("inf")] + [0.1] * (row_count - 3),
        "flag": [True] * row_count,
        "day": [date(2024, 1, 2)] * row_count,
        "moment": [datetime(2024, 1, 2, 3, 4, 5, 6)] * row_count,
    }
    points = build_index(**columns)
    run("box first.h5 --lo -99,-99 --hi 99,99 -o", name)
    run("build -o second.h5", name)
    with kdstore.open("second.h5") as index:
        assert index.points(range(row_count)).tolist() == points
        assert index.table(range(row_count)).drop_columns("id").to_pydict() == columns


def test_csv_has_no_cell_that_a_spreadsheet_evaluates(run):
    build_index(**{"=key": [*KEYS, "\t=1", " =1"]})
    run("box first.h5 --lo -99,-99 --hi 99,99 -o out.csv")
    with open("out.csv", newline="", encoding="utf-8") as file:
        assert not any(row[-1].lstrip().startswith(tuple("=+-@\uff1d")) for row in csv.reader(file))


def test_apostrophe_in_another_programs_csv_is_data(run):
    Path("other.csv").write_text("name,x,y\n'-A7,1,2\n")
    [(_, table)] = kdstore.read_points("other.csv")
    assert table["name"].to_pylist() == ["'-A7"]


def test_json_lines_on_standard_input(run):
    build_index(code=["12", "13"])
    lines = run("box first.h5 --lo -99,-99 --hi 99,99 --format jsonl").stdout
    run("build - -o second.h5", stdin=lines)
    with kdstore.open("second.h5") as index:
        assert index.table([0, 1])["code"].to_pylist() == ["12", "13"]


def test_parquet_is_exact_in_pandas_if_only_a_later_batch_has_nulls(run, monkeypatch):
    monkeypatch.setattr(result_batches, "BATCH_CELLS", 1)
    build_index(source_id=[LARGE_ID], flag=[True])
    Path("queries.csv").write_text(f"x,y,tag\n0,0,{LARGE_ID + 2}\n99,99,\n")
    run("nearest first.h5 --from queries.csv --keep tag --max-distance 1 -o out.parquet")
    frame = pd.read_parquet("out.parquet")
    assert frame["source_id"].tolist() == [LARGE_ID, pd.NA]
    assert frame["tag"].tolist() == [LARGE_ID + 2, pd.NA]
    assert (frame["id"].dtype, frame["flag"].dtype, frame["query"].dtype) == ("Int64", "boolean", "int64")
