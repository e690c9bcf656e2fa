"""A directory of several segments gives the same results as one build of the same rows."""

import os
import pickle
import shutil
import sys
import warnings
from itertools import islice

import numpy as np
import oracle
import pyarrow as pa
import pytest

import kdstore
from kdstore.search.index_view import SnapshotReader
from kdstore.search.view import SegmentView
from kdstore.store import transaction
from kdstore.store.arrays import FileArrays
from kdstore.store.manifest import SegmentEntry

COUNT = 850
SPACES = {"lattice": ({}, 2.0), "periodic": ({"period": (7, None)}, 2.0), "sphere": ({"space": "latlon"}, 3000.0)}


class SegmentedCase:
    def __init__(self, path, name):
        rng, (options, self.radius) = np.random.default_rng(1), SPACES[name]
        scale = [15, 30] if name == "sphere" else 1
        lattice = rng.integers(-6, 7, (COUNT, 2))
        self.points = points = lattice * 1.0 * scale
        self.queries = rng.integers(-12, 13, (90, 2)) / 2 * scale
        table = pa.table(
            {
                "n": pa.array(rng.integers(0, 9, COUNT), mask=np.arange(COUNT) % 200 == 199),
                "kind": pa.array(rng.choice(["bus", "tram", "trolleybus é"], COUNT), mask=rng.random(COUNT) < 0.1),
                "mass": rng.random(COUNT),
            }
        )
        options = {**options, "leaf_size": 8, "names": None if name == "sphere" else ["x", "y"]}

        def build(target, is_live):
            with warnings.catch_warnings(action="ignore"):
                rows = np.where(is_live[:, None], points, np.nan)
                return kdstore.build(target, rows, columns=table, invalid="skip", **options)

        # Regions with ids from all over the range, as Dask makes them, and small segments, as updates do.
        segment_indices = np.searchsorted([0, 3, 4, 5], lattice[:, 0])
        segment_indices[700:], segment_indices[825:], segment_indices[-3:], segment_indices[::50] = 5, 6, 7, 8
        self.deleted = np.union1d(rng.choice(COUNT, 60), np.flatnonzero(segment_indices == 7))
        entries = []
        with transaction.begin_build(path, overwrite=False) as writer:
            for segment_index in range(9):
                arrays = FileArrays(
                    build(transaction.generate_segment_path(path), segment_indices == segment_index).path
                )
                recent = self.deleted[segment_indices[self.deleted] == segment_index].tobytes()
                entries.append(SegmentEntry.from_arrays(arrays)._replace(inline_deleted_ids=recent))
            writer.commit(entries, arrays.header)
        self.path, self.is_live = path, ~np.isin(np.arange(COUNT), self.deleted)
        self.reference_index = build(None, self.is_live)


@pytest.fixture(scope="module", params=SPACES)
def pair(request, tmp_path_factory):
    return SegmentedCase(tmp_path_factory.mktemp("segments") / "index", request.param)


@pytest.fixture(
    params=["layered, predicates", "layered, masked", "layered, merged", "pruned, predicates", "pruned, masked"]
)
def directory_index(request, pair, monkeypatch):
    monkeypatch.setattr(SnapshotReader, "searches_all_segments", "layered" in request.param)
    monkeypatch.setattr(SegmentView, "_is_worth_masking", lambda *_: "masked" in request.param)
    index = kdstore.open(pair.path)
    if "merged" in request.param:
        monkeypatch.setattr(SnapshotReader, "first_merged_segment", 3)
        assert index._get_view().reader.get_merged_view(10**6)
    return index


def iter_view_pairs(pair, directory_index):
    yield directory_index, pair.reference_index
    subset_ids = pair.reference_index.ids[::3]
    for make_view in (
        lambda index: index.where("n", ">", 2).where("kind", "!=", "tram"),
        lambda index: index.subset(subset_ids).where("mass", "<", 0.9),
        lambda index: index.where("mass", ">", 5),
    ):
        yield make_view(directory_index), make_view(pair.reference_index)


def test_nearest(pair, directory_index, rng):
    x, radii = pair.queries, rng.random(90) * pair.radius
    per_query_conditions = [
        ("n", "<=", rng.integers(0, 9, 90)),
        ("kind", "==", rng.choice(["bus", "trolleybus é"], 90)),
    ]
    for actual, reference in iter_view_pairs(pair, directory_index):
        exclude = reference.query(x).ids[:, 0]
        for k, options in [
            (1, {}),
            (2, {"exclude": exclude}),
            (7, {"max_distance": radii}),
            (4, {"where": [*per_query_conditions, ("mass", ">", 0.2)]}),
            (COUNT + 1, {"max_distance": pair.radius}),
        ]:
            oracle.assert_same(actual.query(x, k, **options), reference.query(x, k, **options))
        for point in x[:20]:
            for k in (1, 5):
                oracle.assert_same(actual.query(point, k), reference.query(point, k))
            for options in ({"max_distance": 0.0}, {"where": [("n", ">", 4)]}):
                oracle.assert_same(actual.query(point, 3, **options), reference.query(point, 3, **options))
        oracle.assert_same(actual.query(x.reshape(9, 10, 2), 3), reference.query(x.reshape(9, 10, 2), 3))
        oracle.assert_same(actual.query(x[:0], 3), reference.query(x[:0], 3))
        oracle.assert_same(actual.query_self(3), reference.query_self(3))
        assert list(islice(actual.iter_nearest(x[0]), 50)) == list(islice(reference.iter_nearest(x[0]), 50))
        assert (actual.query(x, 3, eps=0.5).distances <= 1.5 * reference.query(x, 3).distances).all()


def test_radius_and_box_searches(pair, directory_index, rng):
    x = pair.queries.reshape(9, 10, 2)
    for actual, reference in iter_view_pairs(pair, directory_index):
        for r, where in [
            (pair.radius, None),
            (rng.random((9, 10)) * pair.radius, [("n", "<", rng.integers(0, 9, (9, 10)))]),
        ]:
            oracle.assert_same(actual.query_radius(x, r, where=where), reference.query_radius(x, r, where=where))
            oracle.assert_same([actual.count_radius(x, r, where=where)], [reference.count_radius(x, r, where=where)])
        oracle.assert_same(actual.query_radius(x[0, 0], pair.radius), reference.query_radius(x[0, 0], pair.radius))
        assert actual.count_radius(x[0, 0], pair.radius) == reference.count_radius(x[0, 0], pair.radius)
        for lo, hi in [*np.sort(x[:, :2], axis=1), ([-np.inf] * 2, [np.inf] * 2)]:
            oracle.assert_same([actual.query_box(lo, hi)], [reference.query_box(lo, hi)])
            assert actual.count_box(lo, hi) == reference.count_box(lo, hi)


def test_against_a_scan(pair, directory_index):
    if directory_index.space != "euclidean":
        pytest.skip("the scan of a sphere agrees only to rounding")
    for p in (1, 2, np.inf):
        table = oracle.compute_distances(
            pair.points, pair.queries, period=directory_index.period, p=p, keep=pair.is_live
        )
        oracle.assert_same(directory_index.query(pair.queries, 9, p=p), oracle.find_nearest(table, 9))
        oracle.assert_same(directory_index.query_radius(pair.queries, 1.5, p=p), oracle.find_within_radius(table, 1.5))


def test_pairs(pair, directory_index, rng):
    r, weights = pair.radius / 2, rng.integers(0, 5, COUNT) * 1.0
    for actual, reference in iter_view_pairs(pair, directory_index):
        oracle.assert_same(actual.query_pairs(r), reference.query_pairs(r))
        expected = reference.query_pairs(r, pair.reference_index)
        for first, second in [(actual, directory_index), (actual, pair.reference_index), (reference, directory_index)]:
            oracle.assert_same(first.query_pairs(r, second), expected)
        assert actual.count_pairs([r, 0]).tolist() == reference.count_pairs([r, 0]).tolist()
        assert actual.count_pairs(r, weights=weights[:-1]) == reference.count_pairs(r, weights=weights)
        both_weights = (weights, None)
        assert actual.count_pairs(r, directory_index, weights=both_weights) == reference.count_pairs(
            r, pair.reference_index, weights=both_weights
        )
    with pytest.raises(ValueError, match="indexed by id"):
        directory_index.count_pairs(r, weights=weights[:50])


def test_lookups_and_votes(pair, directory_index, rng):
    reference_index, x = pair.reference_index, pair.queries
    for ids in (
        rng.choice(reference_index.ids, (40, 5)),
        reference_index.ids[:3],
        reference_index.ids[-1],
        reference_index.ids[:0],
    ):
        oracle.assert_same([directory_index.points(ids)], [reference_index.points(ids)])
        ids_with_missing = np.append(ids, kdstore.MISSING)
        assert directory_index.table(ids_with_missing).equals(reference_index.table(ids_with_missing))
        assert directory_index.table(ids_with_missing, []).num_rows == len(ids_with_missing)
        for name in reference_index.columns:
            assert (
                np.ma.array(directory_index.take(ids, name)).tolist()
                == np.ma.array(reference_index.take(ids, name)).tolist()
            )
            assert (
                directory_index.take(ids_with_missing, name, fill=7).tolist()
                == reference_index.take(ids_with_missing, name, fill=7).tolist()
            )
    for unknown in (pair.deleted[0], COUNT, -1, kdstore.MISSING):
        for look_up in (directory_index.points, directory_index.subset, lambda ids: directory_index.take(ids, "n")):
            with pytest.raises(KeyError):
                look_up([reference_index.ids[0], unknown])
    for actual, reference in iter_view_pairs(pair, directory_index):
        for name in ("n", "kind"):
            assert actual.classify(x, name).tolist() == reference.classify(x, name).tolist()
        oracle.assert_same([actual.interpolate(x, "n")], [reference.interpolate(x, "n")])


def test_properties_pickles_and_saving(pair, directory_index, tmp_path):
    for actual, reference in iter_view_pairs(pair, directory_index):
        actual.save(tmp_path / "saved.h5", overwrite=True)
        for index in (actual, pickle.loads(pickle.dumps(actual)), kdstore.open(tmp_path / "saved.h5")):
            assert len(index) == len(reference)
            oracle.assert_same([index.ids, index.bounds], [reference.ids, reference.bounds])
        index.close()  # or Windows could not replace the file
        if len(reference):
            points = pair.points[reference.ids]
            assert actual.bounds.tolist() == [points.min(axis=0).tolist(), points.max(axis=0).tolist()]
    assert (directory_index.path, directory_index.next_id, directory_index.stale) == (pair.path, COUNT, False)
    assert directory_index.describe()["points"] == len(pair.reference_index)


def test_invalid_queries(pair, directory_index):
    x = pair.queries.copy()
    x[70, 0] = np.nan
    oracle.assert_same(directory_index.query(x, 2, invalid="skip"), pair.reference_index.query(x, 2, invalid="skip"))
    for search in (directory_index.query, directory_index.query_radius, directory_index.count_radius):
        with pytest.raises(ValueError, match="row 70"):
            search(x, 2)


def test_segments_are_presented_as_one_tree(pair, directory_index):
    parents = directory_index.nodes(0)
    assert parents.counts.tolist() == [len(directory_index)]
    for level in range(1, directory_index.depth + 1):
        nodes = directory_index.nodes(level)
        assert nodes.counts.reshape(-1, 2).sum(axis=1).tolist() == parents.counts.tolist()
        assert nodes.lows.reshape(-1, 2, 2).min(axis=1).tolist() == parents.lows.tolist()
        parents = nodes
    assert (
        np.sort(directory_index.leaf_ids(np.arange(2**directory_index.depth))).tolist() == directory_index.ids.tolist()
    )
    for k in (1, 4):
        scans = [step for step in directory_index.explain(pair.queries[0], k) if step.action == "scan"]
        scanned = directory_index.leaf_ids([step.node << (directory_index.depth - step.level) for step in scans])
        assert set(directory_index.query(pair.queries[0], k).ids) <= set(scanned)
        assert len(scanned) < len(directory_index) / 2


def test_deletions_cost_no_mask_until_it_is_cheaper(tmp_path, rng):
    points = rng.random((20_000, 2))
    kdstore.build(tmp_path / "index", points, layout="folder", leaf_size=8)
    kdstore.update(tmp_path / "index", delete=[5, 6])
    index = kdstore.open(tmp_path / "index")
    assert len(index) == 19_998
    assert index.query(points[5]).ids[0] != 5
    assert index.count_radius(points[5], 0) == 0
    assert index._get_view().first_view.has_unmasked_tombstones
    assert index.count_box([0, 0], [1, 1]) == 19_998
    assert not index._get_view().first_view.has_unmasked_tombstones


def test_a_directory_whose_points_are_all_deleted(tmp_path, rng):
    kdstore.build(tmp_path / "index", rng.random((50, 2)), layout="folder")
    kdstore.update(tmp_path / "index", delete=np.arange(50))
    index = kdstore.open(tmp_path / "index")
    assert index.query([0, 0]).ids.tolist() == [kdstore.MISSING]
    assert len(index) == len(index.query_self().ids) == index.count_pairs(1) == 0
    assert np.isnan(index.bounds).all()


@pytest.mark.skipif(sys.platform == "win32", reason="a mapped file cannot be truncated")
def test_a_truncated_small_segment_raises(pair, tmp_path):
    index = kdstore.open(shutil.copytree(pair.path, tmp_path / "copy"))
    index.query(pair.queries[0], COUNT)
    os.truncate(index._get_view().reader.segments[-2].arrays.path, 100)
    for call in (lambda: index.query(pair.queries[0], COUNT), lambda: index.points(pair.reference_index.ids)):
        with pytest.raises(kdstore.StaleIndexError, match="truncated"):
            call()
