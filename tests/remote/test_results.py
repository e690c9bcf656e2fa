"""Each call on a freshly opened URL, whose missing blocks are poisoned, against the same call on the file."""

import itertools
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from shapely import Point
from static_server import StaticServer

import kdstore
from kdstore import MISSING
from kdstore.store.remote import prefetcher

TESTS_DIRECTORY = Path(__file__).parent.parent
QUERIES = np.array([[0.5, 0.5, 0.5], [0.02, 0.97, 0.4], [0.31, 0.3, 0.3], [0.7, 0.7, 0.7], [9, -4, 0.5]])
LOW, HIGH, IDS = np.array([0.4, 0.4, 0.4]), np.array([0.6, 0.55, 0.62]), [0, 30_000, 49_000, 52_000, 7]


def read_rows(index, result):
    return result, index.table(result.ids), index.points(result.ids), index.take(result.ids, "kind")


PARTIAL_READ_CALLS = {
    "single query": lambda index: read_rows(index, index.query(QUERIES[0], 10)),
    "distant query": lambda index: index.query(QUERIES[4]),
    "closest": lambda index: index.query(QUERIES),
    "large k": lambda index: index.query(QUERIES[:2], 300),
    "ties": lambda index: index.query(QUERIES[3], 20, exclude=59_000),
    "limits": lambda index: index.query(QUERIES, 5, max_distance=[0.01, 1, 0, 0.1, 3]),
    "metrics": lambda index: [index.query(QUERIES[:2], 3, p=p) for p in (1, 3, np.inf)],
    "invalid": lambda index: index.query([QUERIES[0], [np.nan] * 3], 2, invalid="skip"),
    "text filter": lambda index: index.where("kind", "==", "abcdefgh4").query(QUERIES[:2], 4),
    "rare filter": lambda index: index.where("size", "<", 20).query(QUERIES[1], 3),
    "far filter": lambda index: index.where("east", ">", 0.95).where("z", "<", 0.5).query(QUERIES[1], 3),
    "per-query filters": lambda index: index.query(
        QUERIES[:2], 2, where=[("size", ">", [900, 10]), ("kind", "is", None)]
    ),
    "subset": lambda index: index.subset(IDS).query(QUERIES, 7),
    "radius": lambda index: index.query_radius(QUERIES[:3], [0.1, 0.03, 0.009]),
    "count": lambda index: index.count_radius(QUERIES[:2], 0.15),
    "filtered count": lambda index: index.count_radius(QUERIES[0], 0.1, where=[("kind", "in", ["3", "6"])]),
    "box": lambda index: (index.count_box(LOW, HIGH), index.query_box(LOW, HIGH)),
    "filtered box": lambda index: index.where("size", ">=", 500).query_box(LOW, HIGH),
    "iteration": lambda index: list(itertools.islice(index.iter_nearest(QUERIES[1]), 100)),
    "predictions": lambda index: (index.classify(QUERIES, "kind", max_distance=1), index.interpolate(QUERIES, "size")),
    "keys": lambda index: index.find(["town number 52000", "town number 6", "town number 7", "nowhere"]),
    "lookups": lambda index: (index.points(IDS), index.table([*IDS, MISSING]), index.take(IDS, "name")),
    "fill": lambda index: index.take([MISSING, 52_000], "size", fill=-1),
    "pairs with a small index": lambda index: [
        (small_index.query_pairs(0.03, index), index.count_pairs([0.02, 0.05], small_index))
        for small_index in [kdstore.build(None, QUERIES[:2], names=["x", "y", "z"])]
    ],
    "nodes": lambda index: (index.nodes(4), index.nodes(index.depth, [900]), index.leaf_ids([5, 3000])),
    "explain": lambda index: index.explain(QUERIES[0], 3),
    "boxes": lambda index: index.query_boxes([LOW, QUERIES[1]], [HIGH, QUERIES[1] + 0.03]),
    "polygons": lambda index: index.where("size", ">", 9).query_polygons([Point(0.6, 0.1).buffer(0.03)]),
    "density": lambda index: index.density(QUERIES[:2], 0.05, kernel="linear"),
    "covariances": lambda index: (index.normals(QUERIES[:2], k=8), index.covariances(QUERIES[:2], r=0.06)),
    "join": lambda index: index.join(QUERIES[:2], 2),
    "ids": lambda index: (len(index), index.ids),
    "filtered size": lambda index: len(index.where("size", "<", 20)),
}
FULL_READ_CALLS = {
    "self": lambda index: index.query_self(2),
    "iter_self": lambda index: sum(ids.sum() for _, _, ids in index.iter_self()),
    "clusters": lambda index: index.cluster(0.0002, 2),
    "weighted density": lambda index: index.density(QUERIES[:2], 0.01, weights="size"),
    "pairs": lambda index: index.count_pairs(0.0002),
    "empty view": lambda index: index.where("size", "in", [5.5, 500.5]).query(QUERIES[0], 2),
    "view": lambda index: [(view.ids, view.bounds) for view in [index.where("y", "<", 0.2)]],
    "large batch": lambda index: index.query(np.random.default_rng(1).random((5000, 3)), 3),
}


def assert_same(actual, expected):
    if isinstance(expected, list | tuple):
        assert len(actual) == len(expected)
        for pair in zip(actual, expected):
            assert_same(*pair)
    elif isinstance(expected, pa.Table):
        np.testing.assert_equal(actual.to_pydict(), expected.to_pydict())
    elif np.ma.isMaskedArray(expected):
        assert actual.tolist() == expected.tolist()
    else:
        np.testing.assert_equal(actual, expected)


def get_total_bytes(path):
    return sum(file.stat().st_size for file in (path.iterdir() if path.is_dir() else [path]))


@pytest.mark.parametrize("name", ["towns.h5", "fleet"])
@pytest.mark.parametrize("call_name", [*PARTIAL_READ_CALLS, *FULL_READ_CALLS])
def test_call_returns_the_local_result(server, site, name, call_name):
    call = (PARTIAL_READ_CALLS | FULL_READ_CALLS)[call_name]
    assert_same(call(kdstore.open(server.get_url(name))), call(kdstore.open(site / name)))
    assert server.sent_bytes < get_total_bytes(site / name) * (0.6 if call_name in PARTIAL_READ_CALLS else 1.1)


@pytest.mark.parametrize("name", ["towns.h5", "fleet/"])
def test_results_stay_correct_as_the_mirror_fills(server, site, name):
    remote, local = kdstore.open(server.get_url(name)), kdstore.open(site / name)
    for call_name in [*PARTIAL_READ_CALLS][::2]:
        assert_same(PARTIAL_READ_CALLS[call_name](remote), PARTIAL_READ_CALLS[call_name](local))
    assert remote.describe() == local.describe() | {"path": server.get_url(name)}
    remote.preload()
    server.reset()
    assert_same(PARTIAL_READ_CALLS["single query"](remote), PARTIAL_READ_CALLS["single query"](local))
    assert not server.requests


def test_reading_a_missing_block_changes_the_result(server, site, monkeypatch):
    monkeypatch.setattr(
        prefetcher.BlockPrefetcher, "get_point_ranges", lambda self, *rows: self.get_byte_ranges("points", 0, 0)
    )
    actual = kdstore.open(server.get_url("towns.h5")).query(QUERIES[0], 10)
    assert actual.ids.tolist() != kdstore.open(site / "towns.h5").query(QUERIES[0], 10).ids.tolist()


@pytest.mark.parametrize(
    ("points", "options"),
    [
        (lambda rng: rng.uniform([-90, -180], [90, 180], (20_000, 2)), {"space": "latlon"}),
        (lambda rng: rng.random((20_000, 2)), {"period": 1}),
        (lambda rng: rng.random((3000, 12), np.float32), {}),
        (lambda rng: rng.integers(0, 3, (20_000, 7)) * 1.0, {}),  # leaves many subtrees empty
        (lambda rng: rng.standard_cauchy((20_000, 1)), {}),
        (lambda rng: rng.random((3, 2)), {}),
    ],
)
def test_spaces_and_distributions(empty_server, rng, points, options):
    points = points(rng)
    local = kdstore.build(empty_server.directory / "a.h5", points, leaf_size=4, **options)
    queries, (low, high) = points[:3] * 0.99, np.quantile(points, [0.0, 0.6], axis=0)
    r = float(local.query(queries, min(50, len(points))).distances.max())
    for call in (
        lambda index: index.query(queries, 9),
        lambda index: index.query_radius(queries, r),
        lambda index: index.count_radius(queries, 3 * r),
        lambda index: index.query_box(low, high),
    ):
        assert_same(call(kdstore.open(empty_server.get_url("a.h5"))), call(local))


def test_an_empty_index(empty_server):
    kdstore.build(empty_server.directory / "a.h5", np.empty((0, 2)), columns={"n": np.empty(0)}).close()
    index = kdstore.open(empty_server.get_url("a.h5"))
    assert index.query([0, 0]).ids.tolist() == [MISSING]
    assert (index.count_box([0, 0], [1, 1]), index.table([MISSING]).num_rows, len(index.ids)) == (0, 1, 0)


@pytest.mark.parametrize("selected_fraction", [0.3, 0.9])  # stored as a plain list, and as runs
def test_sparse_ids_are_found_without_fetching_every_id(empty_server, rng, monkeypatch, selected_fraction):
    monkeypatch.setattr(prefetcher, "_SEARCH_WINDOW", 8)
    count = 200_000
    full_index = kdstore.build(None, rng.random((count, 1)), columns={"n": np.arange(count) * 3}, key="n")
    mask = (rng.random(count) < selected_fraction) & ((np.arange(count) < 150_000) | (np.arange(count) > 190_000))
    full_index.subset(mask).save(empty_server.directory / "a.h5")
    index, ids = kdstore.open(empty_server.get_url("a.h5")), np.flatnonzero(mask)
    sampled_ids = np.append(rng.choice(ids, 4), ids[[0, -1]])
    assert index.take(sampled_ids, "n").tolist() == (3 * sampled_ids).tolist()
    assert index.find([*(3 * sampled_ids), 1]).tolist() == [*sampled_ids, MISSING]
    for absent_id in (*np.flatnonzero(~mask)[[0, 500, -1]], 170_000, -1, count):
        with pytest.raises(KeyError):
            index.points([absent_id])


@pytest.mark.parametrize(
    "name",
    [
        *(f"store/reference/{path.name}" for path in sorted(TESTS_DIRECTORY.glob("store/reference/*.h5"))),
        "adapters/reference/latlon",
        "adapters/reference/periodic",
    ],
)
def test_format_1(name, tmp_path):
    local = kdstore.open(TESTS_DIRECTORY / name)
    ids, queries = local.ids[:5], np.full(local.ndim, 0.5)
    with StaticServer(TESTS_DIRECTORY) as server:
        for call in (
            lambda index: index.query(queries, 4),
            lambda index: (index.points(ids), index.table(ids), index.bounds),
            lambda index: [index.where(column, "is not", None).ids for column in [*index.columns][:3]],
        ):
            assert_same(call(kdstore.open(server.get_url(name), cache=tmp_path)), call(local))
        kdstore.verify(server.get_url(name))
        assert not kdstore.open(server.get_url(name)).stale


def test_format_1_opens_without_its_arrays(empty_server):
    content = bytearray((TESTS_DIRECTORY / "store/reference/euclidean.h5").read_bytes())
    points = kdstore.open(TESTS_DIRECTORY / "store/reference/euclidean.h5").points([0])
    content[content.index(points[0, 0].tobytes(), content.index(points[0, 0].tobytes()))] ^= 1
    (empty_server.directory / "a.h5").write_bytes(content)
    index = kdstore.open(empty_server.get_url("a.h5"))
    with pytest.raises(kdstore.IndexFileError, match="checksum fails for the array"):
        index.query(points)


@pytest.mark.parametrize("name", ["towns.h5", "fleet"])
def test_saving_and_verifying(server, site, tmp_path, name):
    kdstore.verify(server.get_url(name))
    kdstore.open(server.get_url(name)).save(tmp_path / "copy.h5")
    kdstore.verify(tmp_path / "copy.h5")
    assert_same(
        PARTIAL_READ_CALLS["single query"](kdstore.open(tmp_path / "copy.h5")),
        PARTIAL_READ_CALLS["single query"](kdstore.open(site / name)),
    )
