"""`cluster` against DBSCAN computed from a full distance matrix, and against scikit-learn's."""

import numpy as np
import oracle
import pytest
from scipy.sparse.csgraph import connected_components
from search.cases import DISTRIBUTIONS, SearchCase
from search.multi_segment_indexes import (
    FORMAT_1_NAMES,
    TESTS_DIRECTORY,
    build_updated_directory,
    compute_typical_radius,
    rebuild_index,
)
from search.test_segments import SPACES, SegmentedCase
from sklearn.cluster import DBSCAN

import kdstore
from kdstore.kernels.search import dbscan


def compute_expected_labels(matrix, r, min_samples):
    (core_ids,) = ((matrix <= r).sum(axis=1) >= min_samples).nonzero()
    if not len(core_ids):
        return np.full(len(matrix), -1)
    components = connected_components(matrix[np.ix_(core_ids, core_ids)] <= r, directed=False)[1]
    labels = np.unique(components, return_index=True)[1].argsort().argsort()[components]
    return np.where(matrix[:, core_ids].min(axis=1) <= r, labels[matrix[:, core_ids].argmin(axis=1)], -1)


def generate_blobs(rng, count, dims):
    centers, widths = rng.random((30, dims)), 10 ** rng.uniform(-2.5, -1, (30, 1))
    blob_indices = rng.integers(30, size=count)
    return centers[blob_indices] + widths[blob_indices] * rng.normal(size=(count, dims))


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
@pytest.mark.parametrize(
    "options",
    [
        {"space": "euclidean", "dims": 3, "leaf_size": 2},
        {"space": "euclidean", "dtype": "f4", "view": "subset"},
        {"space": "euclidean", "dims": 9, "p": 1, "leaf_size": 63},
        {"space": "periodic", "dims": 3, "p": np.inf, "view": "where", "leaf_size": 5},
        {"space": "latlon", "leaf_size": 9},
    ],
    ids=["deep", "float32", "manhattan", "periodic", "latlon"],
)
def test_labels_match_linear_scan(distribution, options):
    case = SearchCase(3, distribution, 330, **options)
    matrix = case.compute_distances(case.points[case.mask])[:, case.mask]
    sorted_distances = np.sort(matrix, axis=1)
    for rank, min_samples in [(1, 1), (3, 1), (2, 2), (4, 5), (25, 24), (-1, len(matrix))]:
        # The radius is a distance that occurs, so that some pairs are exactly at the limit.
        r = np.sort(sorted_distances[:, min(rank, len(matrix) - 1)])[len(matrix) // 2]
        for radius in (r, np.nextafter(r, 0)):
            actual = case.index.cluster(radius, min_samples, p=case.p)
            np.testing.assert_array_equal(actual, compute_expected_labels(matrix, radius, min_samples), strict=True)


@pytest.mark.parametrize(("dims", "r", "min_samples"), [(2, 0.004, 1), (2, 0.02, 60), (3, 0.02, 6)])
def test_labels_match_scikit_learn_at_any_thread_count(rng, dims, r, min_samples):
    points = generate_blobs(rng, 20_000, dims)
    index = kdstore.build(None, points, leaf_size=8)
    model, labels = DBSCAN(r, min_samples=min_samples).fit(points), index.cluster(r, min_samples, workers=1)
    core_ids = model.core_sample_indices_
    assert labels.max() > 3
    np.testing.assert_array_equal(labels[core_ids], model.labels_[core_ids])
    np.testing.assert_array_equal(labels < 0, model.labels_ < 0)
    for workers in (2, 7):
        np.testing.assert_array_equal(index.cluster(r, min_samples, workers=workers), labels)


def test_a_border_point_between_two_clusters_joins_the_lower_id():
    line = np.array([0, 1, 1.5, 1.5, 2, -1, -1.5, -1.5, -2])[:, None]
    assert kdstore.build(None, line).cluster(1, 4).tolist() == [0] * 5 + [1] * 4
    assert kdstore.build(None, line[::-1]).cluster(1, 4).tolist() == [0] * 4 + [1] * 4 + [0]


@pytest.mark.parametrize("shift", [0, 0.9])
def test_updated_directory_and_its_view(rng, tmp_path, shift):
    updated_index = build_updated_directory(tmp_path / "a", rng, shift)
    for index in (updated_index, updated_index.subset(updated_index.ids[::2])):
        for r, min_samples in [(0.03, 1), (0.04, 5), (0.15, 150), (5, 1)]:
            np.testing.assert_array_equal(index.cluster(r, min_samples), rebuild_index(index).cluster(r, min_samples))


@pytest.mark.parametrize("space", SPACES)
def test_directory_with_many_segments(tmp_path, space):
    pair = SegmentedCase(tmp_path / "a", space)
    for r, min_samples in [(0, 1), (0, 6), (pair.radius / 2, 26), (pair.radius, 64)]:
        actual = kdstore.open(pair.path).cluster(r, min_samples)
        np.testing.assert_array_equal(actual, pair.reference_index.cluster(r, min_samples))


@pytest.mark.parametrize("name", FORMAT_1_NAMES)
def test_format_1(name):
    index = kdstore.open(TESTS_DIRECTORY / name)
    r, rebuilt = compute_typical_radius(index), rebuild_index(index)
    for min_samples in (1, 4, 6):
        np.testing.assert_array_equal(index.cluster(r, min_samples), rebuilt.cluster(r, min_samples))


def test_empty_index_and_no_core_points():
    index = kdstore.build(None, [(0, 0), (1, 0), (1, 0)])
    assert index.cluster(0).tolist() == [0, 1, 1]
    assert index.cluster(np.inf, 3).tolist() == [0, 0, 0]
    assert index.cluster(9, 2**70).tolist() == [-1, -1, -1]
    for empty in (index.subset([]), kdstore.build(None, np.empty((0, 2)))):
        for min_samples in (1, 2):
            oracle.assert_same([empty.cluster(1, min_samples)], [np.empty(0, np.int64)])


def test_dense_points_skip_pairwise_distances(rng, request, monkeypatch):
    index, calls = kdstore.build(None, rng.random((6000, 2)), leaf_size=16), []
    request.getfixturevalue("interpreted")
    measure = dbscan.find_slots_within
    monkeypatch.setattr(dbscan, "find_slots_within", lambda *arguments: calls.append(1) or measure(*arguments))
    assert not index.cluster(0.4, 5, workers=1).any()
    assert 0 < len(calls) < 1.5 * 6000  # each point is within r of about 170 leaves


def test_progress_is_reported_and_can_stop_the_job(rng):
    index, reports = kdstore.build(None, generate_blobs(rng, 20_000, 2), leaf_size=8), []
    index.cluster(0.004, 5, progress=lambda *step: reports.append(step))
    final_reports = {stage: (done, total) for stage, done, total in reports}
    assert list(final_reports) == ["counting", "linking", "labelling", "attaching"]
    assert all(done == total > 0 for done, total in final_reports.values())

    def raise_interrupt(stage, done, total):
        if done:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        index.cluster(0.004, progress=raise_interrupt)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"r": -1}, ValueError, "r must be zero or more"),
        ({"r": np.nan}, ValueError, "r must be zero or more"),
        ({"r": [1, 2]}, TypeError, "r must be one number"),
        ({"r": 1, "min_samples": 0}, ValueError, "min_samples must be at least 1"),
        ({"r": 1, "min_samples": 2.5}, TypeError, "min_samples must be an integer"),
        ({"r": 1, "workers": 0}, ValueError, "workers"),
        ({"r": 1, "progress": "yes"}, TypeError, "progress"),
    ],
)
def test_invalid_arguments_are_rejected(arguments, error, message):
    with pytest.raises(error, match=message):
        kdstore.build(None, [(0, 0), (1, 1)]).cluster(**arguments)
