"""The single-query route returns the same bits as the batch route, in every space."""

import numpy as np
import oracle
import pytest

import kdstore
from kdstore.search import executor


@pytest.mark.parametrize("dtype", ["f8", "f4"])
@pytest.mark.parametrize("dims", [1, 3, 9])
def test_single_queries_match_a_scan(level, rng, dims, dtype):
    points, queries = (
        rng.integers(0, 20, (900, dims)) * 0.1,
        (rng.integers(0, 20, (12, 2 * dims)) * 0.1).astype(dtype),
    )
    index = kdstore.build(None, points)
    for x in queries[:, ::2]:  # strided
        table = oracle.compute_distances(points, x[None])
        for k in (1, 5, 128, 129, 1000):
            distances, ids = expected = oracle.find_nearest(table, k)
            oracle.assert_same(index.query(x[None], k), expected)
            oracle.assert_same(index.query(x, k), (distances[0], ids[0]))
        for r in (0.0, *distances[0, [0, 100, 126, 127, 128, 500]].tolist()):
            oracle.assert_same(index.query_radius(x, r), oracle.find_within_radius(table, np.array([r])))
            lo, hi = x.astype("f8") - r, x.astype("f8") + r
            np.testing.assert_array_equal(index.query_box(lo, hi), oracle.find_in_box(points, lo, hi))


def test_single_queries_reject_invalid_arguments(rng):
    index, x = kdstore.build(None, rng.random((99, 2))), np.array([0.5, 0.5])
    index.query(x)
    for call, message in [
        (lambda: index.query(x * np.nan), "not finite"),
        (lambda: index.query_radius(x * np.inf, 1.0), "not finite"),
        (lambda: index.query_radius(x, -1.0), "zero or more"),
        (lambda: index.query_box(x + 1, x), "lo is above hi"),
        (lambda: index.query_box(x, x * np.nan), "NaN"),
        (lambda: index.query([0.5, np.nan]), "not finite"),
        (lambda: index.query([0, 2**53 + 1]), "exact|round"),
        (lambda: index.query(x, workers=0), "workers must be"),
        (lambda: index.close() or index.query(x), "closed"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.parametrize(
    ("options", "radius"),
    [({}, 15), ({"period": (50, None)}, 15), ({"space": "latlon"}, 1500), ({"space": "radec"}, 50_000)],
    ids=str,
)
@pytest.mark.parametrize("convert", [list, tuple, np.array, lambda x: [int(x[0]), np.float64(x[1])]])
@pytest.mark.parametrize("is_updated", [False, True])
def test_single_queries_match_a_batch(tmp_path, monkeypatch, rng, options, radius, convert, is_updated):
    points, queries = rng.integers(-80, 80, (600, 2)) * 1.0, rng.integers(-80, 80, (10, 2)) * 1.0
    kdstore.build(tmp_path / "index", points[:550], layout="folder", **options).close()
    if is_updated:
        kdstore.update(tmp_path / "index", add=points[550:], delete=np.arange(0, 550, 7))
    index = kdstore.open(tmp_path / "index")
    neighbors, hits = index.query(queries, 4), index.query_radius(queries, radius)
    monkeypatch.setattr(executor, "run_batch", lambda *_: pytest.fail("the batch route was taken"))
    for row, x in enumerate(map(convert, queries.tolist())):
        oracle.assert_same(index.query(x, 4), [field[row] for field in neighbors])
        hit_range = slice(*hits.offsets[row : row + 2])
        oracle.assert_same(index.query_radius(x, radius)[:2], [field[hit_range] for field in hits[:2]])


def test_a_single_query_off_the_sphere_is_rejected():
    index = kdstore.build(None, [(0, 0)], space="latlon")
    for search in (index.query, index.query_radius):
        with pytest.raises(ValueError, match="latitude outside"):
            search([100.0, 0.0], 1)
