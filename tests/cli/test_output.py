import json
import os
import subprocess
import sys
from datetime import datetime
from pathlib import Path

import astropy.table
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from platforms import requires_symlinks

import kdstore
from kdstore.join.result_table import ResultFields
from kdstore.writers import result_writer

TEXTS = ["=1+1", "@x", "-2", 'say "hi", twice', "a\nb\\", "\x1b[31mred\x9b", "東京", None]
FLOATS = [0.1, -0.0, 1e-7, 1e10, 123456789.125, np.inf, np.nan, 1e-6]
SELECT_ALL_COMMAND = "radius edge.h5 --at 0,0 --at 99,99 -r 10"


@pytest.fixture
def edge_case_index(run):
    columns = {
        "=text": TEXTS,
        "double": FLOATS,
        "single": np.array(FLOATS, np.float32),
        "key": [2**63 - 1, None, *range(6)],
        "flag": [True, False, None, True] * 2,
        "moment": np.array(["2024-01-31T09:30:00.250", "NaT"] * 4, "datetime64[ms]"),
        "zoned": pa.array([0, None, -(2**62), 2**63 - 1] * 2, pa.timestamp("ns", "Asia/Tokyo")),
    }
    kdstore.build("edge.h5", [[row, 0] for row in range(8)], columns=pa.table(columns)).close()


def test_numbers_and_times_take_their_shortest_exact_form(run, edge_case_index):
    rows = run(SELECT_ALL_COMMAND).rows
    expected = ["0.1", "-0", "1e-7", "1e+10", "123456789.125", "inf", "", "0.000001"]
    assert [row["double"] for row in rows[:8]] == expected
    assert [row["single"] for row in rows[:4]] == expected[:4]
    assert [(row["flag"], row["moment"]) for row in rows[:2]] == [("true", "2024-01-31T09:30:00.250"), ("false", "")]


def test_empty_result_has_only_the_header(run, edge_case_index):
    assert run("box edge.h5 --lo 5,5 --hi 6,6").stdout == "id,x,y,'=text,double,single,key,flag,moment,zoned\n"
    assert run("box edge.h5 --lo 5,5 --hi 6,6 --format jsonl").stdout == ""


def test_csv_escapes_formulas_unless_raw(run, edge_case_index):
    assert [row["'=text"] for row in run(SELECT_ALL_COMMAND).rows[:5]] == ["'=1+1", "'@x", "'-2", *TEXTS[3:5]]
    assert [row["=text"] for row in run(SELECT_ALL_COMMAND, "--raw").rows[:7]] == TEXTS[:7]


def test_json_lines_and_parquet_are_exact(run, edge_case_index):
    run(SELECT_ALL_COMMAND, "-o", "out.jsonl")
    run(SELECT_ALL_COMMAND, "-o", "out.parquet")
    lines = [json.loads(line) for line in Path("out.jsonl").read_bytes().splitlines()]
    for rows in (lines, pq.read_table("out.parquet").drop_columns("zoned").to_pylist()):
        assert [row["=text"] for row in rows] == [*TEXTS, None]
        assert [row["double"] for row in rows[:6]] == FLOATS[:6]
        assert (rows[0]["key"], rows[0]["single"]) == (2**63 - 1, float(np.float32(0.1)))
        assert {name for name, value in rows[-1].items() if value is not None} == {"query"}


@pytest.mark.parametrize(
    ("timezone", "expected"),
    [
        ("UTC", ["2024-03-10T06:59:59Z", "2024-03-10T07:00:00Z", "2050-07-01T00:00:00Z"]),
        ("+05:30", ["2024-03-10T12:29:59+05:30", "2024-03-10T12:30:00+05:30", "2050-07-01T05:30:00+05:30"]),
        ("America/New_York", ["2024-03-10T01:59:59-05:00", "2024-03-10T03:00:00-04:00", "2050-06-30T20:00:00-04:00"]),
    ],
)
def test_timestamps_include_their_utc_offset(run, timezone, expected):
    expected = [*expected, "9999-12-31T23:59:59Z"]  # which a shift to the east would take past the year 9999
    times = pa.array([*map(datetime.fromisoformat, expected), None], pa.timestamp("s", "UTC"))
    table = pa.table({"x": range(5), "y": [0] * 5, "t": times.cast(pa.timestamp("s", timezone))})
    kdstore.build("a.h5", [[x, 0] for x in range(5)], columns=table.select(["t"])).close()
    pq.write_table(table, "a.parquet")
    for command in ("box a.h5 --lo 0,0 --hi 9,9", "classify a.h5 --from a.parquet --label t -k 1 --max-distance 0"):
        assert [row["t"] for row in run(command).rows] == [*expected, ""]
        lines = run(command, "--format", "jsonl").stdout.splitlines()
        assert [json.loads(line)["t"] for line in lines] == [*expected, None]
        assert expected[1] in run(command, "--format", "table").stdout
    keep_command = "nearest a.h5 --from a.parquet --keep t"
    assert run(keep_command).rows[1]["query_t"].replace(".000", "") == expected[1]
    assert run(keep_command, "--format", "table").stdout.replace(".000", "").count(expected[1]) == 2


@pytest.mark.parametrize(
    "command",
    [
        "nearest long.h5 --from many.csv",
        "nearest long.h5 --from many.csv --format table",
        "radius long.h5 --from many.csv -r 0.5",
        "classify long.h5 --from many.csv --label text -k 1",
        "nearest short.h5 --from one.csv --keep text -k 100",
    ],
)
def test_long_strings_are_fetched_in_small_batches(run, monkeypatch, command):
    text = "long" * 250
    points = np.column_stack([np.arange(1000), np.zeros(1000)])
    kdstore.build("long.h5", points, columns={"text": [text] * 10 + [None] * 990}).close()
    kdstore.build("short.h5", points).close()
    Path("many.csv").write_text("x,y\n" + "".join(f"{row % 10},0\n" for row in range(100)))
    Path("one.csv").write_text(f"x,y,text\n0,0,{text}\n")
    expected = run(command).stdout
    assert expected.count(text) == 100

    def record_row_counts(make_table):
        return lambda fields, rows: row_counts.append(len(rows.computed)) or make_table(fields, rows)

    row_counts = []
    monkeypatch.setattr(result_writer, "BATCH_TEXT_BYTES", 10 * len(text))
    monkeypatch.setattr(ResultFields, "make_table", record_row_counts(ResultFields.make_table))
    assert run(command).stdout == expected
    assert row_counts == [10] * 10


def test_table_escapes_control_characters_and_shows_the_unit(run, edge_case_index, towns):
    table = run(SELECT_ALL_COMMAND, "--format", "table").stdout
    assert r"\x1b[31mred\x9b" in table
    assert table.count("\n") == 10
    assert run(
        "nearest towns.h5 --from stops.csv --keep name --columns name --max-distance 20 --format table"
    ).stdout.splitlines() == [
        "query  rank  id  distance (km)  lat  lon  name   query_name",
        "    0     1   0        11.1195    0    0  Alpha  west",
        "    1                                            far",
        "    2     1   2        11.1195    0    3  Gamma  east",
    ]


def test_messages_escape_control_characters(run):
    assert r"\x1b[2J.h5" in run("info \x1b[2J.h5", code=1).stderr


def test_a_failed_search_leaves_the_old_output(run, towns):
    Path("out.csv").write_text("old")
    before = sorted(os.listdir())
    run("nearest towns.h5 --from - -o out.csv", stdin="lat,lon\n0,0\n0,x\n", code=1)
    assert (Path("out.csv").read_text(), sorted(os.listdir())) == ("old", before)


@pytest.mark.parametrize(
    "command",
    [
        "nearest towns.h5 --from stops.csv -o ./stops.csv",
        pytest.param("nearest towns.h5 --from stops.csv -o link.csv", marks=requires_symlinks),
        "nearest towns.h5 --at 0,0 --format csv -o towns.h5",
        pytest.param("build stops.csv --overwrite -o link.csv", marks=requires_symlinks),
        "merge towns.h5 towns.h5 --overwrite -o towns.h5",
    ],
)
def test_an_input_is_never_overwritten(run, towns, command):
    if "link" in command:
        os.symlink("stops.csv", "link.csv")
    assert "also an input" in run(command, code=2).stderr


def test_command_process_does_not_import_pandas(towns):
    script = "import sys, kdstore.cli; kdstore.cli.main(standalone_mode=False); print('pandas' in sys.modules)"
    command = [sys.executable, "-c", script, "nearest", "towns.h5", "--from=towns.csv", "--keep=founded"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    assert (len(lines), lines[-1]) == (6, "False")


def test_astropy_reads_while_pandas_is_hidden(run):
    astropy.table.Table({"ra": [1.0], "dec": [2.0]}).write("stars.fits")
    subprocess.run([sys.executable, "-m", "kdstore", "build", "stars.fits", "-o", "stars.h5"], check=True)
    assert run("nearest stars.h5 --at 1,2").rows[0]["distance"] == "0"


def test_closed_pipe_exits_without_an_error(towns):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "kdstore", "nearest", "towns.h5", "--from", "stops.csv"]
    process = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, text=True, check=False)
    os.close(writer)
    assert (process.returncode, process.stderr) == (0, "Reading queries from the columns Latitude, Longitude.\n")


@pytest.mark.parametrize(
    ("command", "expected_imports"),
    [("info towns.h5", set()), ("nearest towns.h5 --at 0,0 --where population>100", {"pyarrow"})],
)
def test_small_commands_import_no_large_libraries(towns, command, expected_imports):
    arguments = [sys.executable, "-X", "importtime", "-m", "kdstore", *command.split()]
    report = subprocess.run(arguments, capture_output=True, text=True, check=True).stderr
    imported = {line.rpartition("|")[2].strip() for line in report.splitlines()}
    assert "numpy" in imported
    large_libraries = {"pyarrow", "pyarrow.parquet", "h5py", "numba", "pandas.core", "pyproj", "tqdm", "matplotlib"}
    assert imported & large_libraries == expected_imports
