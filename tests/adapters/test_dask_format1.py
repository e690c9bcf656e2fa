"""Directories that `kdstore.dask.build` wrote with format 1 open as one index, with their ids.

The references came from `make_inputs`, in blocks of 40 rows and three shards, and are never rewritten.
"""

import pickle
import shutil
import warnings
from pathlib import Path

import numpy as np
import oracle
import pyarrow as pa
import pytest

import kdstore

REFERENCE = Path(__file__).parent / "reference"
RADII = {"periodic": 1.5, "latlon": 2500.0}


def make_inputs(name):
    rows = np.arange(100)
    points = np.column_stack([rows**2 % 11 - 5, rows * 7 % 13 - 6]) * (15.0 if name == "latlon" else 1.0)
    points[[4, 99]] = np.nan
    columns = {"n": pa.array(rows % 7, mask=rows % 9 == 0), "name": pa.array([f"é{row % 5}" for row in rows])}
    options = {"space": "latlon"} if name == "latlon" else {"period": (None, 9)}
    return points, {"columns": columns, "invalid": "skip", "leaf_size": 8, "metadata": {"a": 1}, **options}


@pytest.fixture(params=RADII)
def name(request):
    return request.param


@pytest.fixture
def directory(name, tmp_path):
    return shutil.copytree(REFERENCE / name, tmp_path / name)


@pytest.fixture
def expected(name):
    points, options = make_inputs(name)
    with warnings.catch_warnings(action="ignore"):
        return kdstore.build(None, points, **options)


def assert_same_results(index, expected, r):
    x, ids = expected.points(expected.ids) + 0.5, expected.ids[::-1]
    for search in (
        lambda searched: searched.query(x, 5, exclude=ids),
        lambda searched: searched.query(x, 120, where=[("n", ">", ids % 5)]),
        lambda searched: searched.where("name", "==", "é2").query(x[0], 3),
        lambda searched: searched.subset(ids[:30]).query_self(2),
        lambda searched: searched.query_radius(x, r),
        lambda searched: searched.query_pairs(r),
        lambda searched: [searched.count_pairs(r, weights=np.arange(100.0)), searched.count_radius(x, r)],
        lambda searched: [searched.ids, searched.bounds, searched.points(ids), searched.query_box([-2, 3], [40, 1])],
        lambda searched: [searched.take(ids, "name"), searched.classify(x, "name"), searched.interpolate(x, "n")],
    ):
        oracle.assert_same(search(index), search(expected))
    assert index.table(ids).equals(expected.table(ids))
    for attribute in ("columns", "metadata", "next_id", "space", "period"):
        assert getattr(index, attribute) == getattr(expected, attribute)


def test_format1_shards_search_as_one_index(name, directory, expected):
    import kdstore.dask

    for index in (kdstore.open(directory), pickle.loads(pickle.dumps(kdstore.dask.open(directory)))):
        assert (len(index), index.skipped, index.stale) == (98, 2, False)
        assert_same_results(index, expected, RADII[name])
        assert np.sort(index.leaf_ids(np.arange(2**index.depth))).tolist() == expected.ids.tolist()
    assert len(index.shards) == 3
    kdstore.verify(directory)


def test_write_converts_format1_and_keeps_the_ids(name, directory, expected, tmp_path):
    old = kdstore.open(directory)
    old.save(tmp_path / "saved.h5")
    assert_same_results(kdstore.open(tmp_path / "saved.h5"), expected, RADII[name])
    with pytest.raises(FileExistsError):
        kdstore.build(directory, np.zeros((1, 2)), layout="folder")
    old.close()
    kdstore.compact(directory)
    assert_same_results(kdstore.open(directory), expected, RADII[name])
    assert not [*directory.glob("build-*"), *directory.glob("manifest.h5")]


def test_update_of_format1_shards(directory, expected):
    kdstore.update(directory, delete=[7], delete_where=[("n", "==", 3)])
    assert kdstore.open(directory).ids.tolist() == [i for i in expected.ids if i != 7 and (i % 7 != 3 or i % 9 == 0)]


def test_error_names_a_missing_shard(directory):
    (removed := sorted(directory.glob("*/shard-*.h5"))[1]).unlink()
    with pytest.raises(kdstore.IndexFileError, match=removed.name):
        kdstore.open(directory).query([0, 0], 98)
