"""Finding, replacing and deleting points by the user's own keys."""

import os
import tracemalloc

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from files import read_directory_files

import kdstore
from kdstore import MISSING
from kdstore.store import key_index

POINTS = np.arange(8.0).reshape(4, 2)
TEXTS = ["", "a", "a\0", "né", "seven77", "seven777", "x" * 1000, "x" * 1001]


@pytest.fixture(params=["file", "folder"])
def path(tmp_path, request):
    columns = {"plate": ["A", "B", "C", "D"], "seats": [2, 4, 5, 9]}
    kdstore.build(tmp_path / "index", POINTS, columns=columns, key="plate", layout=request.param).close()
    return tmp_path / "index"


def build_keyed(keys, path=None, **options):
    return kdstore.build(path, np.zeros((len(keys), 1)), columns={"k": keys}, key="k", **options)


def read_ids_by_key(path):
    kdstore.verify(path)
    with kdstore.open(path) as index:
        return dict(zip(index.take(index.ids, "plate"), index.ids.tolist()))


@pytest.mark.parametrize("dtype", ["i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8"])
def test_integer_keys_of_every_width_are_found_without_overflow(dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    index = build_keyed(np.array([high, low, 7], dtype))
    assert index.key == "k"
    assert [index.find(key) for key in (low, high, 7, 8)] == [1, 0, 2, MISSING]
    assert index.find(high + 1) == MISSING
    assert index.find(np.array([-1, 7 + 2**32])).tolist() == [MISSING] * 2


def test_text_keys_compare_every_byte(tmp_path):
    index = build_keyed(TEXTS, tmp_path / "a.h5")
    assert index.find([*TEXTS, "A", "a\0\0", "x" * 999]).tolist() == [*range(len(TEXTS)), *[MISSING] * 3]


@pytest.mark.parametrize(
    "convert", [list, tuple, iter, np.array, pd.Series, pa.array, lambda keys: pd.Series(keys, dtype="category")]
)
@pytest.mark.parametrize("keys", [[5, 6, 7], ["5", "6", "7"]])
def test_find_accepts_any_collection(convert, keys):
    np.testing.assert_array_equal(build_keyed(keys[:2]).find(convert(keys[::-1])), [MISSING, 1, 0], strict=True)


def test_result_has_the_shape_of_the_keys():
    index = build_keyed([5, 6])
    assert index.find(np.array([[6], [5]])).tolist() == [[1], [0]]
    assert (np.shape(index.find(5)), index.find([]).shape) == ((), (0,))


def test_null_key_finds_nothing():
    assert build_keyed([0, 6]).find([None, 6]).tolist() == [MISSING, 1]
    assert build_keyed([0, 6]).find(pd.Series([np.nan, 6, 0.5])).tolist() == [MISSING, 1, MISSING]
    assert build_keyed(["", "b"]).find([None, "b"]).tolist() == [MISSING, 1]
    assert build_keyed(["", "b"]).find(None) == MISSING


def test_keys_of_the_wrong_type_are_rejected():
    with pytest.raises(TypeError, match="holds int64"):
        build_keyed([5]).find("5")
    with pytest.raises(TypeError, match="holds text"):
        build_keyed(["5"]).find(5)
    with pytest.raises(ValueError, match="rounded"):
        build_keyed([2**60]).find(float(2**60 + 1))
    with pytest.raises(ValueError, match="key="):
        kdstore.build(None, POINTS).find(1)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ([1, 2, 1], "value 1 more than once"),
        (["é", "b", "é"], "'é' more than once"),
        ([1, None, 3], "row 1 has no value"),
        (np.array([1, 2, np.nan]), "row 2 has no value"),
        ([None] * 3, "row 0 has no value"),
        ([1.0, 2.0], "integers or text"),
        ([True, False], "integers or text"),
    ],
)
@pytest.mark.parametrize("layout", ["file", "folder"])
def test_build_with_invalid_keys_raises_and_leaves_no_file(tmp_path, keys, message, layout):
    with pytest.raises(ValueError, match=message):
        build_keyed(keys, tmp_path / "index", layout=layout)
    assert os.listdir(tmp_path) == []


def test_the_key_must_be_a_column():
    with pytest.raises(ValueError, match=r"\['a'\], and not 'b'"):
        kdstore.build(None, POINTS, columns={"a": range(4)}, key="b")


@pytest.mark.parametrize("skipped", [slice(1, 2), slice(1, None, 2)], ids=["runs of ids", "listed ids"])
def test_a_skipped_row_needs_no_key_and_leaves_a_gap(skipped):
    points, keys = np.zeros((20, 1)), np.ma.masked_array(np.arange(20) + 100)
    points[skipped], keys[skipped] = np.nan, np.ma.masked
    with pytest.warns(UserWarning, match="skipped"):
        index = kdstore.build(None, points, columns={"k": keys}, key="k", invalid="skip")
    assert index.find(np.arange(20) + 100).tolist() == (keys - 100).filled(MISSING).tolist()


def test_chunks_may_widen_the_key():
    chunks = [(POINTS[:1], {"k": np.array([-1], "i1")}), (POINTS[:1], {"k": np.array([255], "u1")})]
    assert kdstore.build(None, iter(chunks), key="k").find([255, -1]).tolist() == [1, 0]


@pytest.mark.parametrize("key_type", [int, str])
def test_key_index_larger_than_the_budget_is_built_within_it(tmp_path, rng, key_type):
    keys = rng.permutation(200_000).astype(key_type)
    points, budget = rng.random((len(keys), 2)), 1 << 20
    kdstore.build(tmp_path / "a.h5", points[:9], columns={"k": keys[:9]}, key="k").close()
    tracemalloc.start()
    try:
        index = kdstore.build(tmp_path / "b.h5", points, columns={"k": keys}, key="k", memory=budget)
        assert tracemalloc.get_traced_memory()[1] < budget + (2 << 20)
    finally:
        tracemalloc.stop()
    np.testing.assert_array_equal(index.find(keys), np.arange(len(keys)))
    keys[-1] = keys[0]
    with pytest.raises(ValueError, match=f"{keys[0]}'? more than once"):
        kdstore.build(tmp_path / "c.h5", points, columns={"k": keys}, key="k", memory=budget)


def test_hash_collisions_are_not_duplicates(monkeypatch):
    monkeypatch.setattr(key_index.EncodedKeys, "compute_hashes", lambda keys: np.zeros(len(keys.offsets) - 1, np.int64))
    assert len(build_keyed(TEXTS)) == len(TEXTS)
    with pytest.raises(ValueError, match="'a' more than once"):
        build_keyed([*TEXTS, "a"])


@pytest.mark.parametrize("array", ["key_buckets", "key_entries"])
def test_corrupt_key_index_is_read_within_bounds_and_reported(tmp_path, rng, interpreted, array):
    build_keyed(np.arange(100), path := tmp_path / "a.h5").close()
    with h5py.File(path) as file:
        offset, length = file[array].id.get_offset(), file[array].nbytes
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(rng.bytes(length))
    actual = kdstore.open(path).find(np.arange(100))
    assert ((actual == np.arange(100)) | (actual == MISSING)).all()
    with pytest.raises(kdstore.IndexFileError, match=array):
        kdstore.verify(path)


@pytest.mark.parametrize("is_stream", [False, True])
def test_a_row_replaces_the_point_that_has_its_key(path, is_stream):
    rows = {"plate": ["E", "B"], "seats": [1, 7]}
    change = {"add": iter([(POINTS[:2] + 50, rows)])} if is_stream else {"add": POINTS[:2] + 50, "columns": rows}
    assert kdstore.update(path, **change, delete_keys="D").tolist() == [4, 5]
    assert read_ids_by_key(path) == {"A": 0, "C": 2, "E": 4, "B": 5}
    assert os.listdir(path.parent) == [path.name]
    with kdstore.open(path) as index:
        assert index.find(["B", "D"]).tolist() == [5, MISSING]
        assert (index.points(5).tolist(), index.take(5, "seats")) == ([52, 53], 7)


def test_deletions_apply_only_to_existing_points(path):
    rows = {"plate": ["A", "C"], "seats": [9, 9]}
    kdstore.update(path, add=POINTS[:2], columns=rows, delete_keys=["A"], delete_where=[("seats", ">", 4)])
    assert read_ids_by_key(path) == {"B": 1, "A": 4, "C": 5}


def test_a_skipped_row_replaces_nothing(path):
    with pytest.warns(UserWarning, match="skipped 1") as warned:
        kdstore.update(path, add=[[np.nan, 0]], columns={"plate": ["A"], "seats": [1]}, invalid="skip")
    assert warned[0].filename == __file__
    assert read_ids_by_key(path) == {"A": 0, "B": 1, "C": 2, "D": 3}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"delete_keys": ["A", "Z"]}, "'plate' is 'Z'"),
        ({"delete_keys": np.array(["A", "Z"])}, "'plate' is 'Z'"),
        ({"delete_keys": [None]}, "is None"),
        ({"delete_keys": [1]}, "holds text"),
        ({"add": POINTS[:2], "columns": {"plate": ["B", "B"], "seats": [1, 2]}}, "'B' more than once"),
        ({"add": [(POINTS[:1], {"plate": ["Z"], "seats": [1]})] * 2}, "'Z' more than once"),
        ({"add": POINTS[:2], "columns": {"plate": ["B", None], "seats": [1, 2]}}, "row 1 has no value"),
    ],
)
def test_duplicate_or_unknown_key_raises_and_changes_nothing(path, change, message):
    before = read_directory_files(path.parent)
    with pytest.raises((KeyError, TypeError, ValueError), match=message):
        kdstore.update(path, delete=[3], **change)
    assert read_directory_files(path.parent) == before


def test_integral_floats_replace_integer_keys(tmp_path):
    build_keyed([5, 6], tmp_path / "a.h5").close()
    kdstore.update(tmp_path / "a.h5", add=[[1.0]], columns={"k": [5.0]})
    assert kdstore.open(tmp_path / "a.h5").find([5, 6]).tolist() == [2, 1]


def test_saving_and_merging_keep_the_key(path, tmp_path):
    index = kdstore.open(path)
    index.where("seats", ">", 4).save(large := tmp_path / "large.h5")
    index.where("seats", "<=", 4).save(small := tmp_path / "small.h5")
    assert kdstore.open(large).find(["A", "D"]).tolist() == [MISSING, 3]
    assert kdstore.merge(tmp_path / "all.h5", [large, small]).find(["A", "D"]).tolist() == [4, 3]
    with pytest.raises(ValueError, match="more than once"):
        kdstore.merge(tmp_path / "twice.h5", [path, small])
