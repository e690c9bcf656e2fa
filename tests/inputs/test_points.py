"""Every supported type of points is converted exactly, and others are rejected with a hint."""

from decimal import Decimal

import astropy.table
import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse

import kdstore

POINTS = np.random.default_rng(1).random((6, 2))
COLUMNS = {"a": POINTS[:, 0].copy(), "b": POINTS[:, 1].copy()}
TABLES = {
    "pandas": lambda columns: pd.DataFrame(columns, index=np.arange(len(columns["a"])) * 7),
    "big-endian": lambda columns: pd.DataFrame({name: values.astype(">f8") for name, values in columns.items()}),
    "arrow": pa.table,
    "reader": lambda columns: pa.table(columns).to_reader(4),
    "polars": pl.DataFrame,
    "duckdb": lambda columns: duckdb.from_arrow(pa.table(columns)),
    "astropy": astropy.table.Table,
}


@pytest.mark.parametrize("table", TABLES.values(), ids=TABLES)
def test_any_table_serves_as_points_queries_and_columns(tmp_path, table):
    path = tmp_path / "a.h5"
    with kdstore.build(path, table(COLUMNS), columns=table(COLUMNS)) as index:
        assert index.names == ("a", "b")
        assert index.query(table(dict(reversed(COLUMNS.items())))).ids.ravel().tolist() == list(range(6))
    kdstore.update(path, add=table(COLUMNS), columns=table(COLUMNS))
    index = kdstore.open(path)
    assert index.points(range(12)).tolist() == POINTS.tolist() * 2
    assert index.take(range(12), "b").tolist() == POINTS[:, 1].tolist() * 2
    assert len(kdstore.build(None, [table(COLUMNS), table(COLUMNS)])) == 12
    assert len(kdstore.build(None, iter([(table(COLUMNS), table(COLUMNS))]))) == 6
    assert kdstore.build(None, table({name: values[:0] for name, values in COLUMNS.items()})).ndim == 2


def test_sql_decimals_are_the_nearest_floats():
    index = kdstore.build(None, duckdb.sql("select * from (values (46.9481, 7.4474), (0.3, 1.1)) t(a, b)"))
    assert index.points([0, 1]).tolist() == [[46.9481, 7.4474], [0.3, 1.1]]
    assert index.query([Decimal("0.3"), Decimal("1.1")]).distances == 0


@pytest.mark.parametrize(
    "points",
    [
        list(np.ma.masked_equal([[1, 2], [-9, 4], [5, 6]], -9)),
        [[1, 2], [np.ma.masked, 4], [5, 6]],
        [[1, 2], np.ma.masked_equal([-9, 4], -9), [5, 6]],
        astropy.table.Table({"a": np.ma.masked_equal([1, -9, 5], -9), "b": [2, 4, 6]}),
        pd.DataFrame({"a": pd.array([1, None, 5]), "b": [2, 4, 6]}),
        pl.DataFrame({"a": [1, None, 5], "b": [2, 4, 6]}),
    ],
    ids=["masked rows", "masked item", "one masked row", "astropy", "pandas", "polars"],
)
def test_masked_coordinate_is_missing(points):
    with pytest.raises(ValueError, match=r"row 1 .* not finite"):
        kdstore.build(None, points)
    with pytest.warns(UserWarning, match="skipped 1 "):
        assert kdstore.build(None, points, invalid="skip").ids.tolist() == [0, 2]


@pytest.mark.parametrize("table", [pa.table, pl.DataFrame, lambda c: pd.DataFrame(c, dtype="Int64")])
def test_inexact_integer_is_rejected_in_nullable_column(table):
    with pytest.raises(ValueError, match="too large for float64 to hold exactly"):
        kdstore.build(None, table({"a": [2**53 + 1, None]}), invalid="skip")


@pytest.mark.parametrize(
    ("points", "hint"),
    [(scipy.sparse.csr_array(POINTS), "toarray"), (pl.LazyFrame(COLUMNS), "collect")],
    ids=lambda value: type(value).__name__,
)
def test_unsupported_type_error_has_a_hint(points, hint):
    with pytest.raises(TypeError, match=hint):
        kdstore.build(None, points)
    with pytest.raises(TypeError, match=hint):
        kdstore.build(None, POINTS).query(points)


def test_shape_error_has_a_hint(tmp_path):
    kdstore.build(tmp_path / "a.h5", POINTS).close()
    with pytest.raises(ValueError, match=r"\(n, 2\), not \(2,\); for one point, put it in a list$"):
        kdstore.update(tmp_path / "a.h5", add=[5.0, 6.0])
    with pytest.raises(ValueError, match=r"for a grid.*reshape\(-1, d\)$"):
        kdstore.build(None, np.zeros((4, 5, 2)))
    with pytest.raises(ValueError, match=r"one axis, use reshape\(-1, 1\)"):
        kdstore.build(None, np.arange(5.0))


@pytest.mark.parametrize("invalid_point", [(91, 0), (-999, -999), (0, 9999)])
def test_out_of_range_angle_can_be_skipped(invalid_point):
    with pytest.warns(UserWarning, match="skipped 1 "):
        index = kdstore.build(
            None, [(1, 2), invalid_point, (90, 4)], space="latlon", invalid="skip", columns={"n": [1, 2, 3]}
        )
    assert index.take(index.ids, "n").tolist() == [1, 3]


def test_build_inherits_invalid_skip_from_stream(tmp_path):
    (tmp_path / "in.csv").write_text("lat,lon\n1,2\n,3\n91,4\n5,6\n")
    stream = kdstore.read_points(tmp_path / "in.csv", invalid="skip")
    with pytest.warns(UserWarning, match="skipped 2 "):
        kdstore.build(tmp_path / "a.h5", stream).close()
    with pytest.warns(UserWarning, match="skipped 2 "):
        assert kdstore.update(tmp_path / "a.h5", add=stream).tolist() == [4, 7]
