"""Format 1's reference files match a linear scan, are verified, and are rewritten as format 2."""

import itertools
import pickle
import shutil

import numpy as np
import oracle
import pytest
from store import independent_reader
from store.corruption import flip_bit, overwrite_array, overwrite_array_and_checksums, rewrite_checksums
from store.test_format import CASES, REFERENCE, get_expected_columns, get_indexed_rows, to_python_list

import kdstore


@pytest.fixture
def copy_reference(tmp_path):
    return lambda name: shutil.copyfile(REFERENCE["REFERENCE_DIRECTORY"] / f"{name}.h5", tmp_path / f"{name}.h5")


def assert_close(actual_arrays, expected_arrays):
    for actual, expected in zip(actual_arrays, expected_arrays, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-9 if actual.dtype.kind == "f" else 0)


def assert_matches_scan(index, case, keep):
    points, ids = case.points, np.flatnonzero(keep)
    space = {option: case.options[option] for option in ("space", "period") if option in case.options}
    queries = np.vstack([points[keep][::9].astype(float) * 0.9993, np.full(index.ndim, 0.01)])
    distances, self_distances = (
        oracle.compute_distances(points, query_points, keep=keep, **space) for query_points in (queries, points)
    )
    self_distances[~keep] = np.nan
    radius = 1.001 * np.median(distances[0, keep]) if len(ids) else 1
    pair_radius = 1.001 * np.quantile(self_distances[np.isfinite(self_distances)], 0.2) if len(ids) else 1

    for k in (1, 5):
        assert_close(index.query(queries, k), oracle.find_nearest(distances, k))
    iterated_ids = [point_id for _, point_id in itertools.islice(index.iter_nearest(queries[0]), 9)]
    assert iterated_ids == oracle.find_nearest(distances[:1], min(9, len(ids)))[1][0].tolist()
    assert_close(index.query_radius(queries, radius), oracle.find_within_radius(distances, radius))
    assert index.count_radius(queries, radius).tolist() == (distances <= radius).sum(axis=1).tolist()
    assert_close([index.query_self(2).distances], oracle.find_nearest(self_distances[ids], 2, exclude=ids)[:1])
    assert_close(index.query_pairs(pair_radius), pairs := oracle.find_pairs(self_distances, pair_radius, same=True))
    assert index.count_pairs(pair_radius) == len(pairs[0])
    lows, highs = np.quantile(np.vstack([points[keep], queries]), [0.1, 0.7], axis=0)
    inside = oracle.find_in_box(points, lows, highs, keep=keep, **space)
    assert (index.query_box(lows, highs).tolist(), index.count_box(lows, highs)) == (inside.tolist(), len(inside))

    assert index.ids.tolist() == sorted(index.leaf_ids(np.arange(2**index.depth))) == ids.tolist()
    np.testing.assert_array_equal(index.points(ids[::-1]), points[ids[::-1]], strict=True)
    assert index.nodes(index.depth).counts.sum() == len(index) == len(ids)
    if len(ids):
        np.testing.assert_array_equal(index.bounds, [points[keep].min(axis=0), points[keep].max(axis=0)])
        assert index.explain(queries[0])[0].action in ("enter", "scan")
    nearest_ids = index.query(queries[0], min(5, max(1, len(ids)))).ids
    for name in index.columns:
        assert to_python_list(index.table(nearest_ids, name)[name]) == to_python_list(
            case.columns[name].take(nearest_ids)
        )
    if "text" in index.columns:
        texts = case.columns["text"].to_pylist()
        assert index.take(ids, "text").tolist() == [texts[row] for row in ids]
        labeled_distances = np.where([text is not None for text in texts], distances, np.nan)
        labels = index.where("text", "is not", None).classify(queries, "text", 3)
        assert labels.tolist() == oracle.predict_labels(*oracle.find_nearest(labeled_distances, 3), texts)


@pytest.mark.parametrize("name", CASES)
def test_every_search_and_lookup_equals_a_scan(name):
    with kdstore.open(REFERENCE["REFERENCE_DIRECTORY"] / f"{name}.h5") as index:
        keep = get_indexed_rows(CASES[name])
        assert index.describe()["format"] == 1
        assert_matches_scan(index, CASES[name], keep)
        keep &= np.arange(len(keep)) % 3 > 0
        assert_matches_scan(index.subset(np.flatnonzero(keep)), CASES[name], keep)


def test_pickled_in_memory_index_loads(tmp_path):
    """The index was built from all the rows of the case."""
    index, case = pickle.loads((REFERENCE["REFERENCE_DIRECTORY"] / "in_memory.pickle").read_bytes()), CASES["updated"]
    index.save(tmp_path / "saved.h5")
    for copy in (index, pickle.loads(pickle.dumps(index)), kdstore.open(tmp_path / "saved.h5")):
        assert_matches_scan(copy, case, np.ones(len(case.points), bool))


@pytest.mark.parametrize("write", ["update", "merge", "save", "save a view"])
@pytest.mark.parametrize("name", CASES)
def test_write_converts_to_format_2_with_equal_contents(copy_reference, name, write):
    source, case = copy_reference(name), CASES[name]
    target, old_header = source.with_name("new.h5"), independent_reader.read_index(source)[0]
    with kdstore.open(source) as index:
        deleted_ids = index.ids[1::4] if write in ("update", "save a view") else []
        if write == "merge":
            kdstore.merge(target, [source])
        elif write != "update":
            (index if write == "save" else index.subset(np.setdiff1d(index.ids, deleted_ids))).save(target)
    if write == "update":
        kdstore.update(target := source, delete=deleted_ids)

    kdstore.verify(target)
    header, ids, points, columns = independent_reader.read_index(target)
    case = case._replace(deleted=(*case.deleted, *deleted_ids))
    assert header["format"] == (1 if (name, write) == ("empty", "update") else 2)  # that update is a no-op
    assert (ids, columns) == (np.flatnonzero(get_indexed_rows(case)).tolist(), get_expected_columns(case))
    np.testing.assert_array_equal(points, case.points[ids], strict=True)
    for field in ("next_id", "space", "period", "names", "split", "leaf_size", "metadata"):
        assert header[field] == old_header[field]


@pytest.mark.parametrize(
    "name", ["boxes", "least_ids", "cuts", "axes", "points", "ids", "rows", "runs", "column_0_offsets"]
)
def test_corrupt_array_is_named_and_never_copied(copy_reference, name):
    overwrite_array(path := copy_reference("updated"), name, flip_bit)
    for call in (kdstore.verify, lambda path: kdstore.update(path, delete=[1])):
        with pytest.raises(kdstore.IndexFileError, match=f"checksum fails.*'{name}'"):
            call(path)


@pytest.mark.parametrize(
    ("name", "position", "value", "message"),
    [
        ("points", 0, 7.0, "boxes"),
        ("points", 0, np.nan, "points"),
        ("points", 3, 0.5, "points"),  # an empty slot
        ("ids", 3, 59, "ids"),
        ("boxes", 0, -1.0, "boxes"),
        ("boxes", 7, 0.5, "boxes"),
        ("least_ids", 0, 59, "least_ids"),
        ("ids", 1, 2**32 - 1, "ids"),
        ("rows", 5, 2**31, "rows"),
        ("runs", 1, 3, "runs"),
        ("axes", 1, 2, "axes"),
        ("cuts", 1, 0.25, "cuts"),
        ("column_0_values", 0, 0xFF, "text"),
        ("column_1_valid", 1, 2, "int64"),
    ],
)
def test_invariant_violation_is_named(copy_reference, name, position, value, message):
    overwrite_array_and_checksums(path := copy_reference("updated"), name, lambda values: values.put(position, value))
    with pytest.raises(kdstore.IndexFileError, match=f"'{message}'") as caught:
        kdstore.verify(path)
    assert "checksum" not in str(caught.value)


@pytest.mark.parametrize(
    ("corrupt_file", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-1]), "truncated"),
        (lambda path: overwrite_array(path, "metadata", flip_bit), "metadata fails its checksum"),
        (lambda path: overwrite_array(path, "trailer", flip_bit), "structure fails its checksum"),
        (lambda path: rewrite_checksums(path, lambda header: header.update(size=2**33, next_id=2**33)), "damaged"),
        (lambda path: rewrite_checksums(path, lambda header: header["arrays"]["ids"].update(offset=2**40)), "not fit"),
    ],
)
def test_corrupt_file_is_rejected(copy_reference, corrupt_file, message):
    corrupt_file(path := copy_reference("updated"))
    with pytest.raises(kdstore.IndexFileError, match=message):
        kdstore.open(path)
