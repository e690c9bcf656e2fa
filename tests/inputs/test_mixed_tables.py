"""Tables with text beside their coordinates, and errors about columns."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from astropy.table import Table

import kdstore

CITIES = {"name": ["Bern", "Kiel"], "lon": [7.4, 10.1], "lat": [46.9, 54.3], "population": [134, 247]}


@pytest.mark.parametrize(
    "make_table",
    [
        pd.DataFrame,
        pl.DataFrame,
        pa.table,
        dict,
        Table,
        lambda columns: pd.DataFrame(columns).astype({"name": "category"}),
        lambda columns: pd.DataFrame(columns).to_records(index=False),
        lambda columns: [pd.DataFrame(columns)[:1], pd.DataFrame(columns)[1:]],
    ],
)
def test_table_with_text_is_read(tmp_path, make_table):
    index = kdstore.build(path := tmp_path / "index.h5", make_table(CITIES))
    assert (index.space, index.columns) == ("latlon", {"name": "text", "population": "int64"})
    assert kdstore.update(path, add=make_table(CITIES)).tolist() == [2, 3]
    index = kdstore.open(path)
    assert (index.points(3).tolist(), index.take(3, "name")) == ([54.3, 10.1], "Kiel")


def test_names_choose_the_coordinates():
    frame = pd.DataFrame({"label": ["a"], "width": [1.0], "height": [2.0]})
    with pytest.raises(ValueError, match="cannot tell which columns"):
        kdstore.build(None, frame)
    assert kdstore.build(None, frame, names=["height", "width"]).points(0).tolist() == [2, 1]


def test_update_reads_numeric_columns_of_a_table(tmp_path):
    frame = pd.DataFrame({"mass": [5.0], "y": [2.0], "x": [1.0]})
    kdstore.build(path := tmp_path / "index.h5", frame[["x", "y"]], columns=frame[["mass"]])
    kdstore.update(path, add=frame)
    assert (kdstore.open(path).points(1).tolist(), kdstore.open(path).take(1, "mass")) == ([1, 2], 5)


@pytest.mark.parametrize("length", [5, 25, 35])
def test_length_error_counts_all_chunks(length):
    with pytest.raises(ValueError, match=f"has {length} values for 30 points"):
        kdstore.build(None, iter([np.zeros((10, 2))] * 3), columns={"v": np.zeros(length)})


def test_shape_error_reports_the_full_shape():
    with pytest.raises(ValueError, match=r"not the shape \(300000, 2\)"):
        kdstore.build(None, np.zeros((300_000, 1)), columns={"v": np.zeros((300_000, 2))})


@pytest.mark.parametrize("layout", ["file", "folder"])
@pytest.mark.parametrize("key", [None, "tag"])
def test_column_without_values_takes_its_type_from_an_update(tmp_path, layout, key):
    path, columns = tmp_path / "index", {"depth": [None] * 100, "tag": range(100)}
    kdstore.build(path, np.arange(200.0).reshape(-1, 2), columns=columns, layout=layout, key=key)
    kdstore.update(path, add=[[0, 0]], columns={"depth": [np.nan], "tag": [100]})
    kdstore.update(path, add=[[0, 0]], columns={"depth": [2.5], "tag": [101]})
    kdstore.verify(path)
    assert kdstore.open(path).where("depth", ">", 1).ids.tolist() == [101]
    with pytest.raises(ValueError, match="holds float64, but later values are text"):
        kdstore.update(path, add=[[0, 0]], columns={"depth": ["deep"], "tag": [102]})
