"""Identical queries are searched once, and get the answers that they would get alone."""

import numpy as np
import pytest

import kdstore
from kdstore.search import executor

COUNT = 600


@pytest.fixture(params=[(3, "f8"), (3, "f4"), (6, "f8")], ids=str)
def depth_scan(request, rng):
    """Points of which half are at the origin, and their index."""
    points = rng.random((COUNT, request.param[0])).astype(request.param[1])
    points[::2] = 0
    columns = {"weight": rng.random(COUNT), "group": np.arange(COUNT) % 3, "tag": ["a", "bb", ""] * (COUNT // 3)}
    return points, kdstore.build(None, points, columns=columns)


@pytest.fixture
def searched_counts(monkeypatch):
    """The number of queries in each call of the traversal."""
    counts, search = [], executor.run_traversal

    def record_search(context, probes, collector, scratch_size, query_range, *arguments):
        counts.append(len(query_range))
        return search(context, probes, collector, scratch_size, query_range, *arguments)

    monkeypatch.setattr(executor, "run_traversal", record_search)
    return counts


@pytest.mark.parametrize(
    "run_search",
    [
        lambda index, points: index.normals(r=0.3, workers=1),
        lambda index, points: index.covariances(points, r=0.3, workers=1),
        lambda index, points: index.density(points, 0.1),
        lambda index, points: index.density(np.asfortranarray(points), 0.1, weights="weight"),
    ],
)
def test_each_distinct_query_is_searched_once(depth_scan, searched_counts, run_search):
    points, index = depth_scan
    run_search(index, points)
    assert max(searched_counts) <= COUNT // 2 + 1


@pytest.mark.parametrize("column", ["group", "tag"])
def test_radii_and_condition_values_distinguish_queries(depth_scan, rng, column):
    points, index = depth_scan
    radii, values = rng.choice([0.3, 0.6], COUNT), index.take(rng.permutation(COUNT), column).tolist()
    covariances = index.covariances(points, r=radii, where=[(column, "==", values)])
    densities = index.density(points, 0.2, where=[(column, "==", values)])
    for row in range(40):
        query, where = points[row : row + 1], [(column, "==", values[row : row + 1])]
        for actual, expected in zip(covariances, index.covariances(query, r=radii[row], where=where)):
            np.testing.assert_array_equal(actual[row], expected[0])
        assert densities[row] == index.density(query, 0.2, where=where)[0]


def test_progress_counts_every_query(depth_scan):
    points, index = depth_scan
    reports = []
    index.density(points, 0.1, progress=lambda *report: reports.append(report))
    assert reports[-1] == ("summing", COUNT, COUNT)


def test_k_beyond_a_large_index_is_rejected(rng):
    with pytest.raises(ValueError, match="k=1,000,000,000,000 exceeds the index's 20,000 points"):
        kdstore.build(None, rng.random((20_000, 3))).normals(k=10**12)
