"""Parquet from other tools: partitioned directories, Spark's INT96 times and wide rows."""

import shutil
from datetime import datetime

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from platforms import requires_symlinks

from kdstore.readers import read_points
from kdstore.readers.source import CHUNK_BYTES


def write_part(path, x, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table({"x": [x], "y": [0]}), path, **options)


def write_times(path, **times):
    rows = len(next(iter(times.values())))
    table = pa.table({"x": range(rows), "y": range(rows), **times})
    pq.write_table(table, path, use_deprecated_int96_timestamps=True)


@requires_symlinks
def test_every_file_is_read_regardless_of_name_or_location(read, tmp_path):
    for x, name in enumerate(["000000_0", "a.parquet.gzip", "b.snappy.parquet", "part-3.gz"]):
        write_part(tmp_path / "set/day=1" / name, x)
    write_part(tmp_path / "elsewhere/part.parquet", 4)
    (tmp_path / "set/day=2").symlink_to(tmp_path / "elsewhere")
    write_part(tmp_path / "set/_temporary/draft.parquet", 99)
    (tmp_path / "set/README.md").write_text("notes")
    (tmp_path / "set/day=1/000001_0").touch()  # Hive's file for a task with no rows
    points, table = read(tmp_path / "set")
    assert (points[:, 0].tolist(), table["day"].to_pylist()) == ([0, 1, 2, 3, 4], [1, 1, 1, 1, 2])
    assert read(tmp_path / "set/day=1/000000_0")[0].tolist() == [[0, 0]]


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        pytest.param(
            lambda root: (root / "day=2").symlink_to(root / "unmounted"),
            "day=2 is a broken link",
            marks=requires_symlinks,
        ),
        pytest.param(lambda root: (root / "day=1/up").symlink_to(root), "rows would repeat", marks=requires_symlinks),
        (lambda root: (root / "more.csv").write_text("x,y\n1,2\n"), "also .*more.csv"),
        (lambda root: (root / "000000_0").write_bytes((root / "day=1/a.parquet").read_bytes()[:-9]), "000000_0"),
    ],
)
def test_directory_that_would_lose_or_repeat_rows_is_rejected(read, tmp_path, corrupt, message):
    write_part(tmp_path / "set/day=1/a.parquet", 0)
    corrupt(tmp_path / "set")
    with pytest.raises(ValueError, match=message):
        read(tmp_path / "set")


@pytest.mark.parametrize("input_path", ["lake", "lake/table", "lake/table/data/day=1"])
@pytest.mark.parametrize(
    ("log", "table_format"),
    [
        ("_delta_log/0.json", "Delta"),
        ("metadata/v1.metadata.json", "Iceberg"),
        (".hoodie/hoodie.properties", "Hudi"),
        ("_spark_metadata/0", "Spark stream"),
    ],
)
def test_table_with_transaction_log_is_rejected(read, tmp_path, input_path, log, table_format):
    write_part(tmp_path / "lake/table/data/day=1/a.parquet", 0)
    log = tmp_path / "lake/table" / log
    log.parent.mkdir()
    log.write_text("{}")
    with pytest.raises(ValueError, match=f"{table_format}.*export"):
        read(tmp_path / input_path)
    shutil.rmtree(log.parent)
    assert len(read(tmp_path / input_path)[0]) == 1


def test_int96_times_keep_their_range_and_their_digits(read, tmp_path):
    out_of_range = [datetime(9999, 12, 31, 23, 59, 59, 999999), datetime(1, 1, 1), None]
    nanoseconds = pa.array([1_700_000_000_123_456_789, -1, None], pa.timestamp("ns"))
    write_times(tmp_path / "a.parquet", out_of_range=out_of_range, nanoseconds=nanoseconds)
    write_times(tmp_path / "b.parquet", out_of_range=[datetime(2024, 1, 31)], nanoseconds=[datetime(1950, 1, 31, 12)])
    _, table = read([tmp_path / "a.parquet", tmp_path / "b.parquet"])
    assert table["out_of_range"].to_pylist() == [*out_of_range, datetime(2024, 1, 31)]
    assert table["nanoseconds"].combine_chunks()[:3].equals(nanoseconds)
    assert table["nanoseconds"][3].as_py() == datetime(1950, 1, 31, 12)


@pytest.mark.parametrize("layout", ["repeated", "short at first"])
def test_chunks_of_long_texts_are_sized_by_bytes(tmp_path, layout):
    indices = np.ones(6000, np.int32) if layout == "repeated" else np.repeat(np.int32([0, 1]), [20_000, 6000])
    texts = pa.DictionaryArray.from_arrays(indices, ["short", "long" * 5000])
    rows = np.arange(len(texts))
    pq.write_table(pa.table({"x": rows, "y": rows, "text": texts}), tmp_path / "a.parquet", store_schema=False)
    chunks = [(points[:, 0], table.nbytes) for points, table in read_points(tmp_path / "a.parquet")]
    assert np.array_equal(np.concatenate([x for x, _ in chunks]), rows)
    assert max(size for _, size in chunks) < 3.5 * CHUNK_BYTES
