"""Nearest-neighbor searches by URL where half the points are equal."""

from unittest import mock

import numpy as np
import pytest

import kdstore
from kdstore.compiler.interpreter import make_interpreted_kernel
from kdstore.kernels.search import prefetch_planning, traversal
from kdstore.search import executor

QUERY_COUNT = 70
CONDITIONS = {
    "none": None,
    "shared": [("value", ">", 0.5)],
    "per query": [("value", ">", np.linspace(0, 0.5, QUERY_COUNT))],
}


def build_index(path, point_count):
    rng = np.random.default_rng(0)
    points = rng.random((point_count, 2))
    points[::2] = 0.3
    return kdstore.build(path, points, columns={"value": rng.random(point_count)}, leaf_size=8)


@pytest.mark.parametrize("condition_name", CONDITIONS)
@pytest.mark.parametrize("query", [[0.3, 0.3], [0.3001, 0.2999]])
def test_prefetching_does_not_visit_every_duplicate(empty_server, monkeypatch, query, condition_name):
    search = executor.run_traversal

    def interpret_prefetch_walks(context, probes, collector, scratch_length, query_range, workers):
        if not isinstance(collector, prefetch_planning.PrefetchCollector | prefetch_planning.RadiusEstimator):
            return search(context, probes, collector, scratch_length, query_range, workers)
        scratch = np.empty(traversal.STACK_SIZE)
        return make_interpreted_kernel(traversal.search_tree)(
            context, probes, collector, scratch, query_range.start, query_range.stop
        )

    queries, options = np.tile(query, (QUERY_COUNT, 1)), {"where": CONDITIONS[condition_name], "workers": 1}
    visit_counts = []
    for point_count in (16_000, 160_000):
        expected = build_index(empty_server.directory / f"{point_count}.h5", point_count).query(queries, 3, **options)
        with monkeypatch.context() as patch:
            patch.setattr(executor, "run_traversal", interpret_prefetch_walks)
            patch.setattr(traversal, "get_child_ends", node_visit := mock.Mock(wraps=traversal.get_child_ends))
            actual = kdstore.open(empty_server.get_url(f"{point_count}.h5")).query(queries, 3, **options)
        np.testing.assert_equal(actual, expected)
        visit_counts.append(node_visit.call_count)
    assert 0 < visit_counts[1] < 3 * visit_counts[0]


@pytest.mark.parametrize("name", ["towns.h5", "fleet"])
def test_a_large_batch_matches_the_local_file(server, site, rng, name):
    queries = rng.random((3000, 3))
    queries[::2], queries[1] = 0.7, np.nan
    options = {"max_distance": rng.random(3000) / 10, "invalid": "skip"}
    actual = kdstore.open(server.get_url(name)).query(queries, 3, **options)
    np.testing.assert_equal(actual, kdstore.open(site / name).query(queries, 3, **options))
