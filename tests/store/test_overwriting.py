"""A file that is overwritten in the middle of a call raises StaleIndexError and gives no result."""

import sys

import numpy as np
import pytest
import shapely
from platforms import requires_replacing_open_files

import kdstore
from kdstore.store.arrays import FileArrays

pytestmark = requires_replacing_open_files
POINTS = np.random.default_rng(0).random((3000, 2))
QUERIES, KEYS = POINTS[:50], np.arange(50)
CALLS = {
    "query": lambda index: index.query(QUERIES, 3),
    "single query": lambda index: index.query(QUERIES[0]),
    "query_radius": lambda index: index.query_radius(QUERIES, 0.05),
    "single query_radius": lambda index: index.query_radius(QUERIES[0], 0.02),
    "count_radius": lambda index: index.count_radius(QUERIES, 0.05),
    "query_box": lambda index: index.query_box([0, 0], [1, 1]),
    "single query_box": lambda index: index.query_box(QUERIES[0], QUERIES[0] + 0.01),
    "count_box": lambda index: index.count_box([0, 0], [0.5, 0.5]),
    "query_boxes": lambda index: index.query_boxes(QUERIES, QUERIES + 0.1),
    "query_polygons": lambda index: index.query_polygons([shapely.box(0, 0, 0.5, 0.5)]),
    "query_self": lambda index: index.query_self(),
    "iter_self": lambda index: next(index.iter_self()),
    "iter_nearest": lambda index: next(index.iter_nearest(QUERIES[0])),
    "query_pairs": lambda index: index.query_pairs(0.01),
    "iter_pairs": lambda index: list(index.iter_pairs(0.01, workers=1)),
    "count_pairs": lambda index: index.count_pairs(0.01),
    "other index": lambda index: kdstore.build(None, QUERIES).count_pairs(0.1, index),
    "classify": lambda index: index.classify(QUERIES, "k"),
    "interpolate": lambda index: index.interpolate(QUERIES, "k"),
    "join": lambda index: index.join(QUERIES),
    "cluster": lambda index: index.cluster(0.01),
    "covariances": lambda index: index.covariances(QUERIES, k=5),
    "normals": lambda index: index.normals(k=5),
    "density": lambda index: index.density(QUERIES, 0.1),
    "find": lambda index: index.find(KEYS),
    "points": lambda index: index.points(np.arange(index.next_id)),
    "take": lambda index: index.take(np.arange(index.next_id), "k"),
    "table": lambda index: index.table(np.arange(index.next_id)),
    "view length": lambda index: len(index.where("k", "<", 9)),
    "view ids": lambda index: index.where("k", "<", 9).ids,
    "nodes": lambda index: index.nodes(2),
}


def build_index(path, points, first_key=0, **options):
    keys = first_key + np.arange(len(points))
    return kdstore.build(path, points, columns={"k": keys}, key="k", **options)


def overwrite_in_place(path, content):
    with path.open("r+b") as file:
        file.write(content)


def call_with_overwrite(call, index, path, content, check_number):
    """Run `call`, overwriting `path` just after its check number `check_number`. Also returns their count."""
    check_count = 0

    def count_check(frame, event, _):
        nonlocal check_count
        is_check = event == "return" and frame.f_code is FileArrays.check_unchanged.__code__
        if is_check and frame.f_locals["self"].path == path:
            check_count += 1
            if check_count == check_number:
                overwrite_in_place(path, content)

    sys.setprofile(count_check)
    try:
        return call(index), check_count
    finally:
        sys.setprofile(None)


def assert_overwrites_give_no_wrong_result(call, index_path, file_path, other_content):
    original_content = file_path.read_bytes()
    assert len(other_content) == len(original_content)
    expected, check_count = call_with_overwrite(call, kdstore.open(index_path), file_path, b"", 0)
    error_count = 0
    for check_number in {1, check_count - 1, check_count} - {0}:
        try:
            actual, _ = call_with_overwrite(call, kdstore.open(index_path), file_path, other_content, check_number)
            np.testing.assert_equal(actual, expected)
        except kdstore.IndexFileError:
            error_count += 1
        overwrite_in_place(file_path, original_content)
    assert error_count


@pytest.mark.parametrize("call", CALLS.values(), ids=list(CALLS))
def test_a_file_overwritten_during_a_call_gives_no_wrong_result(tmp_path, call):
    build_index(tmp_path / "index.h5", POINTS).close()
    build_index(tmp_path / "other.h5", POINTS[::-1] * 0.9, first_key=5).close()
    path = tmp_path / "index.h5"
    assert_overwrites_give_no_wrong_result(call, path, path, (tmp_path / "other.h5").read_bytes())


@pytest.mark.parametrize("call", CALLS.values(), ids=list(CALLS))
def test_a_second_segment_overwritten_during_a_call_gives_no_wrong_result(tmp_path, call):
    for name, added_points in (("index", POINTS[:50]), ("other", POINTS[50:100])):
        build_index(tmp_path / name, POINTS * 0.99, first_key=1000, layout="folder").close()
        kdstore.update(tmp_path / name, add=added_points, columns={"k": KEYS if name == "index" else KEYS[::-1]})
    segment, other_segment = (
        min((tmp_path / name).glob("*.h5"), key=lambda path: path.stat().st_size) for name in ("index", "other")
    )
    assert_overwrites_give_no_wrong_result(call, tmp_path / "index", segment, other_segment.read_bytes())


def test_an_index_stays_stale_after_its_file_is_restored(tmp_path):
    """Masks that were computed from the other file may be cached."""
    index = build_index(path := tmp_path / "index.h5", POINTS)
    original_content = path.read_bytes()
    for content in (bytes(len(original_content)), original_content):
        overwrite_in_place(path, content)
        with pytest.raises(kdstore.StaleIndexError):
            index.query(QUERIES)
