"""Every strategy that the executor can choose for a batch matches a linear scan.

Those are bounds guessed from the previous query, tie resolution, the brute-force scan and view extraction.
"""

import functools

import numpy as np
import oracle
import pytest
from search.cases import generate_euclidean_points

import kdstore
from kdstore.kernels.search import knn
from kdstore.search import executor

VIEWS = ["all", "scattered", "one side", "sparse"]


def make_low_dimensional(rng, distribution, count, dims):
    if distribution == "uneven":  # the density changes abruptly, so that many guesses fail
        return rng.random((count, dims)) * rng.choice([1e-3, 0.05, 1], (count, 1)) + rng.integers(0, 2, (count, dims))
    if distribution == "ties":  # more equal and nearly equal scores than the tie buffer holds
        return rng.integers(0, 12 // dims, (count, dims)) * 0.1 + 0.7
    return generate_euclidean_points(rng, distribution, count, dims)


def make_high_dimensional(rng, distribution, count, dims):
    data = rng.integers(0, 2, (count, dims)) * 0.1 if distribution == "ties" else rng.random((count, dims))
    if distribution == "far from the origin":
        data += 1e9
    if distribution == "two distant clusters":
        data[::2] += 1e9
    return data


@functools.lru_cache(1)
def make_sample(make_points, distribution, count, query_count, dims):
    """An index, its points, queries of which every third is one of them, and the scan's table."""
    data = make_points(np.random.default_rng(dims), distribution, count + query_count, dims)
    points, queries = data[:count], data[count:]
    queries[::3] = points[:query_count:3]
    return kdstore.build(None, points), points, queries, oracle.compute_distances(points, queries)


def assert_matches_scan(view, ks, *data):
    index, points, queries, table = make_sample(*data)
    rank = np.random.default_rng(0).permutation(len(points))
    is_selected = {
        "all": rank >= 0,
        "scattered": rank % 3 > 0,
        "one side": points[:, 0] <= np.quantile(points[:, 0], 0.3),
        "sparse": rank < 20,
    }[view]
    index = index if view == "all" else index.subset(np.flatnonzero(is_selected))
    distances, ids = oracle.find_nearest(np.where(is_selected, table, np.nan), max(ks) + 1)
    for k in ks:
        oracle.assert_same(index.query(queries, k), (distances[:, :k], ids[:, :k]))
        # Each query excludes one of its neighbors, and the limit is the distance of some of them.
        ranks = np.arange(len(queries)) % min(k, 20)
        exclude = ids[np.arange(len(queries)), ranks]
        limit = np.quantile(distances[:, min(k, 19)], 0.5, method="lower")
        others = np.arange(k) + (np.arange(k) >= ranks[:, None])
        remaining = [np.take_along_axis(field, others, 1) for field in (distances, ids)]
        oracle.assert_same(index.query(queries, k, exclude=exclude), remaining)
        limited = [
            np.where(remaining[0] <= limit, field, fill) for field, fill in zip(remaining, (np.inf, oracle.MISSING))
        ]
        oracle.assert_same(index.query(queries, k, exclude=exclude, max_distance=limit), limited)


LOW_DIMENSIONAL_CASES = [("uniform", 3), ("uneven", 2), ("ties", 2), ("ties", 3), ("grid", 2)]


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize(("distribution", "dims"), LOW_DIMENSIONAL_CASES)
def test_guessed_bounds_and_ties_match_a_scan(level, distribution, dims, view):
    assert_matches_scan(view, (1, 2, 10, 70), make_low_dimensional, distribution, 6000, 600, dims)


def test_the_data_covers_failed_guesses_and_both_tie_resolutions(interpreted, monkeypatch):
    events = set()

    def record_calls(owner, name, event):
        def call_and_record(*arguments):
            events.add(event(result := original(*arguments)))
            return result

        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, call_and_record)

    record_calls(
        knn.KnnCollector, "validate_bound_estimate", lambda result: ("guess", bool(result[0]), bool(result[1] < np.inf))
    )
    record_calls(knn, "drop_equal_scores", lambda _: "repeats")
    record_calls(knn, "resolve_ties", lambda _: "ties")
    for distribution, dims in (("uneven", 2), ("ties", 3)):
        assert_matches_scan("scattered", [70], make_low_dimensional, distribution, 1000, 40, dims)
    assert events >= {("guess", True, True), ("guess", False, False), "repeats", "ties"}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("distribution", ["uniform", "ties", "far from the origin", "two distant clusters"])
def test_the_brute_force_scan_matches_a_scan(level, monkeypatch, distribution, view):
    kernels, compiled = [], executor.get_kernel
    monkeypatch.setattr(executor, "get_kernel", lambda *arguments: kernels.append(arguments[0]) or compiled(*arguments))
    monkeypatch.setattr(executor, "_BRUTE_FORCE_COST_RATIO", -1.0)
    assert_matches_scan(view, (1, 7, 40), make_high_dimensional, distribution, 3000, 100, 12)
    assert sum("scan_all_leaves" in kernel.__name__ for kernel in kernels) == 9


@pytest.mark.parametrize("scale", [1, 1e-152, 1e135])
@pytest.mark.parametrize("distribution", ["uniform", "ties", "far from the origin"])
@pytest.mark.parametrize("leaf_size", [17, 33, 63])
def test_prefiltered_leaves_match_a_scan(level, monkeypatch, rng, distribution, scale, leaf_size):
    monkeypatch.setattr(executor, "_BRUTE_FORCE_COST_RATIO", np.inf)
    data = make_high_dimensional(rng, distribution, 32 * leaf_size + 60, 7) * scale
    index, table = (kdstore.build(None, data[60:], leaf_size=leaf_size), oracle.compute_distances(data[60:], data[:60]))
    for k in (1, 6):
        oracle.assert_same(index.query(data[:60], k), oracle.find_nearest(table, k))


@pytest.mark.parametrize("is_in_order", [True, False])
def test_a_batch_is_converted_and_sorted_in_parallel(rng, is_in_order):
    points, queries = rng.random((40, 2)), rng.random((70_000, 2), np.float32)
    queries = queries[queries[:, 1].argsort()] if is_in_order else queries
    expected = oracle.find_nearest(oracle.compute_distances(points, queries), 2)
    oracle.assert_same(kdstore.build(None, points).query(queries, 2, workers=2), expected)


@pytest.mark.parametrize("hits", [0, 3, 200, 1400])
@pytest.mark.parametrize("scale", [1, 1e-140, 1e120])
def test_high_dimensional_radius_matches_a_scan(level, monkeypatch, rng, hits, scale):
    monkeypatch.setattr(executor, "_BRUTE_FORCE_COST_RATIO", -1.0)
    points, queries = rng.integers(0, 4, (1500, 20)) * 0.1 * scale, rng.integers(0, 4, (60, 20)) * 0.1 * scale
    queries[7] *= 1e25
    index, table = kdstore.build(None, points), oracle.compute_distances(points, queries)
    radii = np.sort(table)[:, hits]
    radii[:4] = 0  # so that the sample has few hits
    oracle.assert_same(index.query_radius(queries, radii), oracle.find_within_radius(table, radii))
    np.testing.assert_array_equal(index.count_radius(queries, radii), (table <= radii[:, None]).sum(axis=1))
    oracle.assert_same(index.query(queries, 4), oracle.find_nearest(table, 4))


@pytest.mark.parametrize("options", [{}, {"period": 1.0}, {"space": "latlon"}], ids=str)
@pytest.mark.parametrize("counts", [(70, 2000), (2000, 70), (0, 99), (300, 300)])
def test_pairs_of_skewed_indexes_match_a_scan(rng, counts, options):
    left_points, right_points = (rng.integers(0, 50, (count, 2)) / 50 for count in counts)
    is_selected = np.arange(len(right_points)) % 7 > 0
    index, other = (
        kdstore.build(None, left_points, **options),
        kdstore.build(None, right_points, **options).subset(is_selected),
    )
    table = oracle.compute_distances(right_points, left_points, keep=is_selected, **options)
    radii = np.array([0, 0.093, 0.31, 2]) * (111 if "space" in options else 1)
    pairs = index.query_pairs(radii[1], other)
    np.testing.assert_array_equal(pairs[:2], np.nonzero(table <= radii[1]))
    np.testing.assert_allclose(pairs.distances, table[table <= radii[1]], atol=1e-9)
    radii[0] = 1e-6
    np.testing.assert_array_equal(index.count_pairs(radii, other), [(table <= r).sum() for r in radii])
    weights = rng.random(len(left_points)), rng.random(len(right_points))
    expected = [weights[0] @ (table <= r) @ weights[1] for r in radii]
    np.testing.assert_allclose(index.count_pairs(radii, other, weights=weights), expected)
    assert other.count_pairs(radii[-1]) == len(other) * (len(other) - 1) // 2


@pytest.mark.parametrize("options", [{}, {"period": 1.0}], ids=str)
@pytest.mark.parametrize("dtype", ["f8", "f4"])
def test_a_large_batch_extracts_a_sparse_view(rng, dtype, options):
    points, queries = (rng.integers(0, 60, (3000, 2)) / 40).astype(dtype), rng.random((1100, 2))
    is_selected = rng.permutation(3000) < 40
    view = kdstore.build(None, points, columns={"rare": is_selected}, **options).where("rare", "==", True)
    table = oracle.compute_distances(points, queries, keep=is_selected, **options)
    nearest_ids = oracle.find_nearest(table, 1)[1][:, 0]
    for k in (1, 50):
        oracle.assert_same(
            view.query(queries, k, exclude=nearest_ids), oracle.find_nearest(table, k, exclude=nearest_ids)
        )
    assert view._get_view().first_view.materialized_view.size == 40
    assert view.classify(queries, "rare").all()
