"""The ids, rows and errors of `merge`."""

import os

import numpy as np
import oracle
import pandas as pd
import pytest

import kdstore

POINTS = np.random.default_rng(0).uniform(0, 80, (90, 2))
NAMES = np.array([f"né {row}" for row in range(90)], object)


@pytest.fixture
def build_source(tmp_path):
    def build_file(name, points, **options):
        kdstore.build(tmp_path / name, points, **options).close()
        return tmp_path / name

    return build_file


@pytest.mark.parametrize("options", [{}, {"space": "latlon"}, {"space": "radec"}, {"period": (30, None)}])
def test_merged_index_equals_a_single_build(tmp_path, build_source, options):
    row_ranges = [slice(0, 30), slice(30, 30), slice(30, 90)]
    columns = pd.DataFrame({"name": pd.array(NAMES, "string")})
    sources = [
        build_source(f"{n}.h5", POINTS[rows], columns=columns[rows], **options) for n, rows in enumerate(row_ranges)
    ]
    with kdstore.merge(tmp_path / "merged.h5", sources) as merged:
        np.testing.assert_array_equal(merged.points(merged.ids), POINTS)
        np.testing.assert_array_equal(merged.take(np.arange(90), "name"), NAMES)
        expected = oracle.find_nearest(oracle.compute_distances(POINTS, POINTS[::9], **options), 4)[1]
        np.testing.assert_array_equal(merged.query(POINTS[::9], k=4).ids, expected)
    kdstore.verify(tmp_path / "merged.h5")


def test_ids_are_offset_by_the_next_ids_of_earlier_sources(tmp_path, build_source):
    first, second = build_source("a.h5", POINTS[:4]), build_source("b.h5", POINTS[4:8])
    kdstore.update(first, delete=[1, 3])
    kdstore.update(second, delete=[0, 3])
    with kdstore.merge(tmp_path / "merged.h5", [first, second]) as merged:
        assert merged.ids.tolist() == [0, 2, 5, 6]
        np.testing.assert_array_equal(merged.points(merged.ids), POINTS[[0, 2, 5, 6]])
    assert kdstore.update(tmp_path / "merged.h5", add=POINTS[:1]).tolist() == [8]


def test_the_target_may_be_a_source_only_with_overwrite(build_source):
    sources = [build_source("a.h5", POINTS[:30]), build_source("b.h5", POINTS[30:])]
    with pytest.raises(FileExistsError):
        kdstore.merge(sources[0], sources)
    with kdstore.merge(sources[0], sources, overwrite=True) as merged:
        np.testing.assert_array_equal(merged.points(merged.ids), POINTS)


def test_columns_are_matched_by_name(tmp_path, build_source):
    first = build_source("a.h5", POINTS[:1], columns={"a": [1], "b": [2]})
    second = build_source("b.h5", POINTS[:1], columns={"b": [4], "a": [3]})
    with kdstore.merge(tmp_path / "merged.h5", [first, second]) as merged:
        assert merged.take([0, 1], "a").tolist() == [1, 3]


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ({"space": "latlon"}, {}, "latlon"),
        ({"space": "latlon"}, {"space": "radec"}, "radec"),
        ({"period": 10}, {"period": 20}, "period"),
        ({"period": 10}, {}, "period"),
        ({}, {"points": np.zeros((90, 3))}, "3"),
        ({"columns": {"name": NAMES}}, {}, "name"),
        ({}, {"columns": {"name": NAMES}}, "name"),
        ({"columns": {"name": NAMES}}, {"columns": {"name": np.arange(90)}}, "name"),
    ],
)
def test_incompatible_sources_are_rejected(tmp_path, build_source, first, second, message):
    sources = [build_source("a.h5", POINTS, **first), build_source("b.h5", **{"points": POINTS} | second)]
    with pytest.raises((TypeError, ValueError), match=message):
        kdstore.merge(tmp_path / "merged.h5", sources)
    assert sorted(os.listdir(tmp_path)) == ["a.h5", "b.h5"]


def test_float32_and_float64_sources_merge_as_float64(tmp_path, build_source):
    narrow_points = POINTS.astype("float32")
    merged = kdstore.merge(tmp_path / "merged.h5", [build_source("a.h5", narrow_points), build_source("b.h5", POINTS)])
    np.testing.assert_array_equal(merged.points(merged.ids), np.vstack([narrow_points, POINTS]), strict=True)


def test_sources_with_swapped_axes_are_rejected(tmp_path, build_source):
    sources = [build_source("a.h5", POINTS, names=["x", "y"]), build_source("b.h5", POINTS, names=["y", "x"])]
    with pytest.raises(ValueError, match="order"):
        kdstore.merge(tmp_path / "merged.h5", sources)
    assert not (tmp_path / "merged.h5").exists()


def test_empty_sources_are_rejected(tmp_path):
    with pytest.raises(ValueError, match="no sources"):
        kdstore.merge(tmp_path / "merged.h5", [])


def test_corrupt_source_is_rejected(tmp_path, build_source):
    sources = [build_source(name, POINTS, columns={"name": NAMES}) for name in ("a.h5", "b.h5")]
    sources[1].write_bytes(sources[1].read_bytes().replace("né 42".encode(), "né 43".encode()))
    with pytest.raises(kdstore.IndexFileError, match=r"b\.h5"):
        kdstore.merge(tmp_path / "merged.h5", sources)
    assert not (tmp_path / "merged.h5").exists()


def test_a_spilled_merge_equals_a_linear_scan(tmp_path, build_source, rng):
    points = rng.integers(0, 50, (60_000, 3)).astype(float)
    sources = [build_source("a.h5", points[:25_000]), build_source("b.h5", points[25_000:])]
    with kdstore.merge(tmp_path / "merged.h5", sources, memory="1MiB") as merged:
        oracle.assert_same(
            merged.query(points[:9], k=5), oracle.find_nearest(oracle.compute_distances(points, points[:9]), 5)
        )
    kdstore.verify(tmp_path / "merged.h5")
