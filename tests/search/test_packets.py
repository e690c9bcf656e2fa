"""Batches that are dense enough for packets match a linear scan, despite their approximate scores."""

import numpy as np
import oracle
import pytest
from search.cases import DISTRIBUTIONS, generate_euclidean_points, generate_sphere_points

import kdstore
from kdstore.search import executor

QUERY_COUNT = 1100


@pytest.fixture
def packet_fractions(monkeypatch):
    """The fraction of each batch that packets answered."""
    fractions, search_packets = [], executor._search_packets

    def record_fraction(context, probes, *arguments):
        remaining = search_packets(context, probes, *arguments)
        fractions.append(0 if remaining is None else 1 - len(remaining) / len(probes.coordinates))
        return remaining

    monkeypatch.setattr(executor, "_search_packets", record_fraction)
    return fractions


def assert_matches_scan(points, queries, ks=(1, 2, 9, 32), **options):
    index, table = kdstore.build(None, points, **options), oracle.compute_distances(points, queries)
    distances, ids = oracle.find_nearest(table, max(ks) + 1)
    for k in ks:
        oracle.assert_same(index.query(queries, k), (distances[:, :k], ids[:, :k]))
    return index, table


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
@pytest.mark.parametrize(("dims", "dtype"), [(1, "f8"), (2, "f4"), (3, "f8"), (4, "f8")])
def test_degenerate_points_match_a_scan(level, rng, distribution, dims, dtype):
    data = generate_euclidean_points(rng, distribution, 400 + QUERY_COUNT, dims).astype(dtype)
    assert_matches_scan(data[:400], np.concatenate([data[:100], data[500:]]))


@pytest.mark.parametrize(
    ("scale", "shift", "offset"), [(1, 0, 0), (1e-150, 0, 0), (1e140, 0, 0), (1, 1e9, 0), (1, 0, 5), (1, 0, 1000)]
)
def test_any_scale_and_offset_matches_a_scan(level, packet_fractions, rng, scale, shift, offset):
    assert_matches_scan(rng.random((500, 2)) * scale + shift, (rng.random((QUERY_COUNT, 2)) + offset) * scale + shift)
    assert packet_fractions[0] > 0.5


@pytest.mark.parametrize("noise", [0, 1e-16, 1e-10, 1e-7, 1e-5, 1e-4])
def test_ties_and_near_ties_on_a_lattice(level, packet_fractions, rng, noise):
    lattice = rng.permutation(np.indices((22, 22)).reshape(2, -1).T)
    queries = rng.integers(-6, 50, (QUERY_COUNT, 2)) / 2
    assert_matches_scan(lattice + rng.normal(0, 1, lattice.shape) * noise, queries)
    assert max(packet_fractions) > 0.5


def test_outliers_and_invalid_queries_in_a_batch(level, rng):
    points, queries = rng.random((300, 3)), rng.random((QUERY_COUNT, 3))
    queries[::90] *= 10.0 ** rng.integers(1, 140, (len(queries[::90]), 1))
    index, table = assert_matches_scan(points, queries)
    queries[5::200], table[5::200] = np.nan, np.nan
    oracle.assert_same(index.query(queries, 3, invalid="skip"), oracle.find_nearest(table, 3))
    with pytest.raises(ValueError, match="row 5 of the queries"):
        index.query(queries, 3)


@pytest.mark.parametrize("distribution", ["uniform", "grid"])
@pytest.mark.parametrize("selected_count", [400, 150, 3])
def test_views_exclusions_and_limits(level, packet_fractions, rng, distribution, selected_count):
    points, queries = (
        generate_euclidean_points(rng, distribution, 400, 2),
        generate_euclidean_points(rng, distribution, QUERY_COUNT, 2),
    )
    is_selected = rng.permutation(400) < selected_count
    view, table = (
        kdstore.build(None, points).subset(is_selected),
        oracle.compute_distances(points, queries, keep=is_selected),
    )
    distances, ids = oracle.find_nearest(table, 3)
    for k in (1, 5):
        for limit in (np.inf, 0.0, np.quantile(distances[:, 1], 0.5, method="lower"), distances[:, 2]):
            expected = oracle.find_nearest(
                np.where(table <= np.reshape(limit, (-1, 1)), table, np.nan), k, exclude=ids[:, 0]
            )
            oracle.assert_same(view.query(queries, k, exclude=ids[:, 0], max_distance=limit), expected)
    assert max(packet_fractions) > 0.5


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_a_sphere_matches_small_batches(level, rng, distribution):
    index = kdstore.build(None, generate_sphere_points(rng, distribution, 300, "latlon"), space="latlon")
    queries = np.concatenate(
        [generate_sphere_points(rng, name, QUERY_COUNT // 2, "latlon") for name in (distribution, "uniform")]
    )
    for k, limit in [(1, np.inf), (7, np.inf), (7, 15_000)]:
        small_batches = [index.query(batch, k, max_distance=limit) for batch in np.array_split(queries, 20)]
        np.testing.assert_equal(
            index.query(queries, k, max_distance=limit)[:], tuple(map(np.concatenate, zip(*small_batches)))
        )


def test_interpreted_packets_stay_in_bounds(interpreted, packet_fractions, monkeypatch, rng):
    monkeypatch.setattr(executor, "_MIN_PACKET_QUERIES", 130)
    assert_matches_scan(rng.integers(0, 12, (130, 2)) * 0.5, rng.integers(0, 12, (133, 2)) * 0.5, ks=(1, 32))
    assert max(packet_fractions) > 0.5
