"""Conditions compare exactly, whatever the types of the operand and the column."""

import datetime as dt
import operator
from decimal import Decimal
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import kdstore

OPERATORS = dict(zip(["==", "!=", "<", "<=", ">", ">="], map(vars(operator).get, ["eq", "ne", "lt", "le", "gt", "ge"])))
TIMES = pd.Series(pd.to_datetime(["2024-01-30T23:00", "2024-01-31T00:00", "2024-01-31T05:00", "2024-07-01T00:00"]))


def build_with_column(values):
    return kdstore.build(None, np.zeros((len(values), 1)), columns={"v": values})


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint8", "int64", "uint64", "float32", "float64"])
def test_numeric_comparisons_match_python(dtype):
    edges = [sign * 2**bits + offset for bits in (0, 7, 8, 24, 53, 63, 64) for sign in (1, -1) for offset in (-1, 0, 1)]
    probes = [*edges, 10**400, -(10**400), 0.5, -0.5, -0.0, 2.0**63, 2.0**64, 1e300, np.inf, -np.inf]
    if dtype[0] == "f":
        values = np.array([*edges, np.inf, -np.inf], dtype)
    else:
        low, high = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        values = np.array([edge for edge in edges if low <= edge <= high], dtype)
    index, stored = build_with_column(values), values.tolist()
    for probe in probes:
        for op, compare in OPERATORS.items():
            expected = [id for id, value in enumerate(stored) if compare(value, probe)]
            assert index.where("v", op, probe).ids.tolist() == expected, (op, probe)
    signed = np.array([edge for edge in edges if abs(edge) < 2**63])
    for keys in (probes, edges[::2], signed, signed[signed > 0].astype(np.uint64), np.array(probes[-8:])):
        operands = keys if isinstance(keys, list) else keys.tolist()
        assert index.where("v", "in", keys).ids.tolist() == [id for id, v in enumerate(stored) if v in operands]


@pytest.mark.parametrize("wrap", [list, set, iter, np.array, pa.array, pd.Series, pd.Index, pl.Series])
@pytest.mark.parametrize("convert", [int, float, str, lambda n: dt.datetime(2000, 1, 1) + dt.timedelta(n)])
def test_in_accepts_any_collection(wrap, convert):
    index, keys = build_with_column([*map(convert, range(100)), None]), [*map(convert, range(300, -1, -3))]
    assert index.where("v", "in", wrap(keys)).ids.tolist() == list(range(0, 100, 3))
    assert index.where("v", "not in", wrap(keys)).ids.tolist() == [n for n in range(100) if n % 3]


def test_in_accepts_single_column_tables_and_any_shape():
    index = build_with_column(np.arange(9))
    for keys in (pl.DataFrame({"k": [2, 5]}), pd.Series({"a": 2, "b": 5}), np.array([[2], [5]]), {2: "a", 5: "b"}):
        assert index.where("v", "in", keys).ids.tolist() == [2, 5]


def test_keys_are_converted_in_bulk():
    class NonIterableArray(np.ndarray):
        def __iter__(self):
            pytest.fail("the keys were iterated one by one")

    assert build_with_column(np.arange(9)).where("v", "in", np.arange(5, 500).view(NonIterableArray)).ids.tolist() == [
        5,
        6,
        7,
        8,
    ]


def test_in_matches_both_signed_zeros():
    assert build_with_column([0.0, -0.0, 0.5]).where("v", "in", np.arange(50.0)).ids.tolist() == [0, 1]


def test_decimal_operand_matches_decimal_column():
    assert build_with_column([Decimal("0.10"), Decimal("0.30")]).where("v", "==", Decimal("0.3")).ids.tolist() == [1]


@pytest.mark.parametrize("unit", ["s", "ns"])
@pytest.mark.parametrize(
    "midnight", ["20240131", "2024-01-31", "20240131T0000", "2024-01-31 00:00:00.000", dt.date(2024, 1, 31), TIMES[1]]
)
@pytest.mark.parametrize("zone", [None, "UTC", "Asia/Tokyo", "America/New_York", "+05:30"])
def test_naive_time_uses_column_timezone(unit, midnight, zone):
    index = build_with_column(TIMES.dt.as_unit(unit).dt.tz_localize(zone))
    assert index.where("v", "<", midnight).ids.tolist() == [0]
    assert index.where("v", "in", [midnight, "2024-07"]).ids.tolist() == [1, 3]
    assert index.where("v", "in", TIMES[2:]).ids.tolist() == [2, 3]


@pytest.mark.parametrize(
    "instant",
    [
        "2024-01-30T20:00Z",
        "2024-01-31T05:00+09:00",
        "20240130T1630-0330",
        dt.datetime(2024, 1, 30, 21, tzinfo=ZoneInfo("Europe/Zurich")),
        pd.Timestamp("2024-01-30T20:00Z"),
    ],
)
def test_aware_time_requires_column_timezone(instant):
    assert build_with_column(TIMES.dt.tz_localize("Asia/Tokyo")).where("v", "==", instant).ids.tolist() == [2]
    with pytest.raises(ValueError, match="has no time zone"):
        build_with_column(TIMES).where("v", "==", instant)


def test_times_outside_column_range_or_resolution():
    nanoseconds, days = (build_with_column(TIMES.dt.as_unit("ns")), build_with_column(TIMES.to_numpy().astype("M8[D]")))
    assert len(nanoseconds.where("v", "<", "9999-12-31").where("v", ">", np.datetime64("1000"))) == 4
    assert nanoseconds.where("v", "<", "2024-01-31T00:00:00.000000001").ids.tolist() == [0, 1]
    assert days.where("v", ">=", "2024-01-31T00:01").ids.tolist() == [3]


@pytest.mark.parametrize(
    ("value", "message"),
    [
        *((text, "is not a time such as") for text in ("1706659200", "17066592", "202401", "31/01/2024", "now")),
        ("2024-03-31T02:30", "twice or never"),
        ("2024-10-27T02:30", "twice or never"),
        (np.datetime64("2024-01-31"), "in that zone or in UTC"),
        (pd.NaT, "missing value"),
    ],
)
def test_ambiguous_time_is_rejected(value, message):
    with pytest.raises(ValueError, match=message):
        build_with_column(TIMES.dt.tz_localize("Europe/Zurich")).where("v", "<", value)


def test_per_query_values_accept_nested_lists():
    index, grid = build_with_column(TIMES), np.zeros((2, 1, 1))
    times = TIMES.to_numpy().astype("M8[ns]")[[1, 2]].reshape(2, 1)
    for operands in (times, list(times), [["2024-01-31"], [TIMES[2]]]):
        assert index.query(grid, where=[("v", ">", operands)]).ids.ravel().tolist() == [2, 3]


@pytest.mark.parametrize(
    ("condition", "message"),
    [
        (("v", ">", {1, 2}), "not a set; to match any"),
        (("v", ">", [1, 2, 3]), r"one per query of shape \(2,\)"),
        (("v", ">", [1, np.nan]), "missing value"),
        (("v", "==", None), "use 'is'"),
        (("v", "is", 1), "takes only None"),
        (("v", "in", 1), "takes a collection"),
        ("v", "a list of"),
    ],
)
def test_invalid_condition_error_message(condition, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build_with_column([1, 2]).query([[0], [0]], where=[condition])
