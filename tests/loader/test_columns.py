"""Columns round-trip with their types and values."""

import datetime as dt
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr
from astropy.table import MaskedColumn

import kdstore
from kdstore.loader.column_writer import ColumnWriter

POINTS = np.array([[3.0], [0.0], [2.0], [1.0]])  # leaf order differs from id order
IDS = [2, 0, 3, 1, 2]
TIMES = np.array(["2020-02-29T12:00:00.001", "NaT", "1900-01-01", "1970-01-01"], "datetime64[ms]")


def round_trip_column(values):
    return kdstore.build(None, POINTS, columns={"value": values}, leaf_size=1).take(IDS, "value")


@pytest.mark.parametrize(
    "values",
    [
        np.array([True, False, False, True]),
        np.array([-128, 127, 0, 1], np.int8),
        np.array([-(2**63), 2**63 - 1, 2**53 + 1, 0]),
        np.array([2**64 - 1, 2**63, 1, 0], np.uint64),
        np.array([1, 2, 3, 4], ">i4"),
        np.arange(8)[::2],
        np.array([0.1, np.nan, np.inf, -0.0], np.float32),
        np.array([0.1, np.nan, 1e-320, 1e308]),
        TIMES,
        TIMES.astype("datetime64[ns]"),
    ],
    ids=lambda values: values.dtype.str,
)
def test_arrays_keep_their_type_and_values(values):
    expected = values[IDS].astype(values.dtype.newbyteorder("="))
    np.testing.assert_array_equal(round_trip_column(values), expected, strict=True)


@pytest.mark.parametrize("wrap", [list, pa.array, pd.array, pd.Categorical, lambda values: np.array(values, object)])
@pytest.mark.parametrize(
    "values",
    [["", None, "Zürich 東京 🌍", "a\0b\n" * 5000], [2**63 - 1, None, 2**53 + 1, 0], [True, None, False, True]],
    ids=["text", "integers", "booleans"],
)
def test_nulls_round_trip_without_changing_other_values(values, wrap):
    actual = round_trip_column(wrap(values))
    assert actual.tolist() == [values[id] for id in IDS]
    assert actual.dtype == object if isinstance(values[0], str) else np.ma.is_masked(actual)


def test_a_masked_array_keeps_its_mask():
    assert round_trip_column(np.ma.masked_equal([5, -1, 7, 8], -1)).tolist() == [7, 5, 8, None, 7]


def test_dates_and_zoned_times_keep_their_instant():
    np.testing.assert_array_equal(round_trip_column(TIMES.astype("datetime64[D]")), TIMES.astype("datetime64[D]")[IDS])
    zoned = pd.Series(TIMES).dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo")
    np.testing.assert_array_equal(round_trip_column(zoned), TIMES[IDS])


@pytest.mark.parametrize("wrap", [dict, pd.DataFrame, pa.table])
def test_mappings_frames_and_tables_with_any_names(tmp_path, wrap):
    columns = {"z/y": [1, 2, 3, 4], ".": list("abcd"), "größe": [True] * 4, "points": TIMES}
    kdstore.build(tmp_path / "a.h5", POINTS, columns=wrap(columns))
    index = kdstore.open(tmp_path / "a.h5")
    assert list(index.columns.items()) == list(zip(columns, ["int64", "text", "bool", "datetime64[ms]"]))
    assert index.table([3, 0], [".", "z/y"]).to_pydict() == {".": ["d", "a"], "z/y": [4, 1]}


@pytest.mark.parametrize(
    ("first", "second"),
    [([1, 2], [None, 4]), (["a", "b"], [None, None]), ([None, None], ["c", "d"]), ([0.5, 1.5], [2, 3])],
)
def test_chunks_may_differ_in_their_nulls(first, second):
    chunks = iter([(POINTS[:2], {"value": first}), (POINTS[2:], {"value": second})])
    assert kdstore.build(None, chunks).take([0, 1, 2, 3], "value").tolist() == first + second


def test_columns_can_accompany_an_iterator_of_points():
    index = kdstore.build(None, iter([POINTS[:1], POINTS[1:]]), columns={"value": list("abcd")})
    assert index.take(IDS, "value").tolist() == list("cadbc")


@pytest.mark.parametrize(
    "values", [[1, 2, 3], [1, 2, 3, 4, 5], [1, "a", 2, 3], np.ones(4, complex), np.ones((4, 2)), [[1], [2], [], []]]
)
def test_invalid_column_error_names_the_column(tmp_path, values):
    with pytest.raises((ValueError, TypeError), match="depth"):
        kdstore.build(tmp_path / "a.h5", POINTS, columns={"depth": values})
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("second", [{"depth": ["c", "d"]}, {"height": [3, 4]}, {}])
def test_chunks_with_different_columns_are_rejected(second):
    with pytest.raises((ValueError, TypeError), match="depth"):
        kdstore.build(None, iter([(POINTS[:2], {"depth": [1, 2]}), (POINTS[2:], second)]))


def test_a_polars_frame_is_the_same_as_its_arrow_table():
    frame = pl.DataFrame(
        {
            "time": TIMES.astype("datetime64[ns]") + np.timedelta64(1, "ns"),
            "single": np.ones(4, np.float32),
            "short": pl.Series([1, None, 3, 4], dtype=pl.Int16),
            "key": np.full(4, 2**64 - 1, np.uint64),
            "text": ["a long text, kept outside its view", None, "", "b"],
            "kind": pl.Series(["a", "b", None, "a"], dtype=pl.Categorical),
            "bytes": [b"a", b"b\0c", None, b""],
        }
    ).with_columns(zoned=pl.col("time").dt.replace_time_zone("Asia/Tokyo"))
    for columns in (frame, frame.to_dict()):
        table = kdstore.build(None, POINTS, columns=columns).table(range(4))
        assert table.equals(frame.to_arrow().cast(table.schema))
        assert list(map(str, table.schema.types[:4])) == ["timestamp[ns]", "float", "int16", "uint64"]
        assert table.schema.field("zoned").type.tz == "Asia/Tokyo"


NOON, DAY = dt.datetime(2024, 1, 31, 12), dt.date(2024, 1, 30)
MIDNIGHT = dt.datetime(2024, 1, 30)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([np.float16(1.5), 2, 3, None], [1.5, 2, 3, None]),
        ([np.int8(1), 300, np.float32(0.5), 0.1], [1, 300, 0.5, 0.1]),
        ([np.uint64(2**63), 1, np.int8(2), pd.NA], [2**63, 1, 2, None]),
        ([DAY, NOON, None, pd.NaT], [MIDNIGHT, NOON, None, None]),
        (pd.Series([DAY, NOON, np.datetime64(NOON, "m"), DAY]), [MIDNIGHT, NOON, NOON, MIDNIGHT]),
        ([pd.Timestamp(1)] * 4, [pd.Timestamp(1)] * 4),
        (np.array([b"a\0b", b"", b"\0c", b"d"]), ["a\0b", "", "\0c", "d"]),
        (list(np.ma.masked_equal([1, -9, 3, 4], -9)), [1, None, 3, 4]),
        (np.ma.masked_equal(["a", "?", "c", "d"], "?"), ["a", None, "c", "d"]),
        (pd.Series(np.arange(4, dtype=">i4")), [0, 1, 2, 3]),
        (xr.DataArray([1.5, 2, 3, 4], attrs={"units": "K"}), [1.5, 2, 3, 4]),
        (xr.DataArray(list("abcd")), list("abcd")),
        (MaskedColumn([1, 2, 3, 4], mask=[0, 1, 0, 0], unit="mag"), [1, None, 3, 4]),
        ([Decimal("0.1"), Decimal("19.99"), None, Decimal(3)], [0.1, 19.99, None, 3]),
        (pa.array([Decimal("0.3"), Decimal("19.99"), None, Decimal(3)]), [0.3, 19.99, None, 3]),
        (pa.array([Decimal(2**60 + 1)] * 4), [2**60 + 1] * 4),
        (pd.Index([2**60 + 1, None, 3, 4], dtype="Int64"), [2**60 + 1, None, 3, 4]),
        (pd.DatetimeIndex([NOON] * 4, tz="UTC"), [NOON.replace(tzinfo=dt.UTC)] * 4),
        (range(4), [0, 1, 2, 3]),
    ],
)
def test_values_are_stored_exactly(values, expected):
    assert kdstore.build(None, POINTS, columns={"v": values}).table(range(4))["v"].to_pylist() == expected


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([1.5, True, 2, 3], "bool and float and int"),
        ([NOON, 5, 6, 7], "datetime and int"),
        ([NOON, NOON, NOON, NOON.replace(tzinfo=dt.UTC)], "with and without a time zone"),
        ([2**63, 1.5, 2, 3], "one type"),
        ([Decimal("0.12345678901234567891")] * 4, "would round"),
        (pa.array([Decimal("0.12345678901234567891")] * 4), "would round"),
        ([np.datetime64("9999-01-01"), *[np.datetime64(1, "ns")] * 3], "out of range"),
    ],
)
def test_lossy_conversions_are_rejected(values, message):
    with pytest.raises((ValueError, TypeError), match=message):
        kdstore.build(None, POINTS, columns={"v": values})


def test_masked_data_is_not_written(tmp_path):
    mask = np.array([False, True, False, False])
    text = pa.array(["a", "SECRET", "c", "d"])
    columns = {
        "number": np.ma.MaskedArray(np.frombuffer(b"aaaaaaaa" + b"SECRETno" + b"c" * 16, np.int64), mask),
        "text": pa.Array.from_buffers(text.type, 4, [pa.array(~mask).buffers()[1], *text.buffers()[1:]]),
    }
    index = kdstore.build(tmp_path / "a.h5", POINTS, columns=columns)
    assert index.take(range(4), "text").tolist() == ["a", None, "c", "d"]
    assert b"SECRET" not in (tmp_path / "a.h5").read_bytes()


def test_array_like_is_read_by_slices():
    class Field:
        """Like laspy's fields, for which indexing one element is slow."""

        def __init__(self, values):
            self.values = values

        def __len__(self):
            return len(self.values)

        def __getitem__(self, rows):
            assert isinstance(rows, slice)
            return Field(self.values[rows])

        def __array__(self, dtype=None, copy=None):
            return self.values

    np.testing.assert_array_equal(round_trip_column(Field(np.arange(4, dtype="u1"))), np.array(IDS, "u1"), strict=True)


@pytest.mark.parametrize("wrap", [list, pa.array, pd.Categorical, pl.Series])
def test_long_texts_stay_within_the_memory_budget(tmp_path, monkeypatch, wrap):
    texts, sizes, append = [letter * 20_000 for letter in "abcd"] * 250, [], ColumnWriter.append
    monkeypatch.setattr(
        ColumnWriter, "append", lambda self, values: (sizes.append(values.data.nbytes), append(self, values))
    )
    points = np.where(np.arange(1000) % 7, 1.0, np.nan)[:, None]
    with pytest.warns(UserWarning, match="skipped"):
        index = kdstore.build(tmp_path / "a.h5", points, columns={"v": wrap(texts)}, memory="8MiB", invalid="skip")
    assert max(sizes) < 2**20
    assert index.take(index.ids, "v").tolist() == [texts[id] for id in index.ids]
