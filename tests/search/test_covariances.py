"""`covariances`, `normals` and `iter_self` against NumPy on the neighbors from a linear scan."""

import signal
import tracemalloc

import numpy as np
import oracle
import pytest
from search.cases import DISTRIBUTIONS, SearchCase
from search.multi_segment_indexes import (
    FORMAT_1_NAMES,
    TESTS_DIRECTORY,
    build_updated_directory,
    compute_typical_radius,
    rebuild_index,
)
from search.test_segments import SPACES, SegmentedCase
from sklearn.decomposition import PCA

import kdstore
from kdstore.search import all_knn


def find_neighbor_ids(distance_matrix, k=None, r=np.inf):
    return [
        ids[ids != oracle.MISSING]
        for ids in oracle.find_nearest(distance_matrix, k or distance_matrix.shape[1], max_distance=r)[1]
    ]


def compute_moments(groups):
    dims = groups[0].shape[1]
    nan_matrix = np.full((dims, dims), np.nan)
    means = [group.mean(axis=0) if len(group) else nan_matrix[0] for group in groups]
    matrices = [np.cov((g - g[0]).T, bias=True).reshape(dims, dims) if len(g) else nan_matrix for g in groups]
    return np.array([len(group) for group in groups]), np.array(means), np.array(matrices)


def assert_close(actual, expected, tolerance=1e-12):
    np.testing.assert_array_equal(actual[0], expected[0], strict=True)
    sizes = np.abs(expected[2]).max(axis=(1, 2)) + 1e-300
    mean_scales = np.abs(expected[1]).max(axis=1) + np.sqrt(sizes)
    for actual_array, expected_array, unit in zip(
        actual[1:], expected[1:], (mean_scales[:, None], sizes[:, None, None])
    ):
        np.testing.assert_array_equal(np.isnan(actual_array), np.isnan(expected_array))
        np.testing.assert_allclose(actual_array / unit, expected_array / unit, rtol=0, atol=tolerance)


def assert_smallest_eigenvectors(normals, matrices):
    dims, matrices = normals.shape[1], np.nan_to_num(matrices, nan=0)
    matrices = matrices / np.maximum(np.trace(matrices, axis1=1, axis2=2), 1e-300)[:, None, None]
    values, is_defined = np.linalg.eigvalsh(matrices), ~np.isnan(normals).any(axis=1)
    if dims > 1:
        assert is_defined[values[:, 1] > 1e-11].all()
        assert np.isnan(normals[values[:, 1] < 1e-13]).all()
    normals, matrices, values = normals[is_defined], matrices[is_defined], values[is_defined]
    np.testing.assert_allclose(np.linalg.norm(normals, axis=1), 1, atol=1e-14)
    np.testing.assert_allclose((matrices @ normals[..., None])[..., 0], values[:, :1] * normals, rtol=0, atol=1e-14)
    assert all(normal[normal != 0][-1] > 0 for normal in normals)


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
@pytest.mark.parametrize(
    "options",
    [{"dims": 3}, {"dims": 2, "dtype": "f4", "view": "subset"}, {"dims": 1}, {"dims": 9, "view": "where"}],
    ids=["3-D", "float32", "1-D", "9-D"],
)
def test_moments_match_numpy_on_linear_scan_neighbors(distribution, options):
    case = SearchCase(4, distribution, 300, space="euclidean", query_count=24, leaf_size=11, **options)
    points, r = case.points.astype(float), case.sample_radii(case.distance_matrix, 1)[0]
    self_distances = case.compute_distances(points[case.mask][::9])
    for neighborhood in [{"k": 1}, {"k": 12}, {"k": 400}, {"r": r}, {"r": np.inf}, {"k": 20, "r": r}]:
        for x, distance_matrix, step in [(case.queries, case.distance_matrix, 1), (None, self_distances, 9)]:
            actual = [array[::step] for array in case.index.covariances(x, **neighborhood)]
            assert_close(
                actual, compute_moments([points[ids] for ids in find_neighbor_ids(distance_matrix, **neighborhood)])
            )
            assert_smallest_eigenvectors(case.index.normals(x, **neighborhood)[::step], actual[2])


@pytest.mark.parametrize("neighborhood", [{"k": 16}, {"r": 0.08}])
def test_slope_at_large_coordinate_offset(rng, neighborhood):
    local = rng.integers(0, 1 << 20, (3000, 3)) / (1 << 20)  # so that the shift below is exact
    local[:, 2] = local[:, 0] / 2 + local[:, 2] / 1024
    origin = np.array([515_380.0, 4_918_345.0, 2322.0])
    index = kdstore.build(None, local + origin)
    neighbor_ids = find_neighbor_ids(oracle.compute_distances(local, local[:50]), **neighborhood)
    expected = compute_moments([local[ids] for ids in neighbor_ids])[2]
    np.testing.assert_allclose(index.covariances(**neighborhood).matrices[:50], expected, rtol=0, atol=1e-17)
    pca_normals = np.array([PCA(svd_solver="full").fit(local[ids]).components_[-1] for ids in neighbor_ids])
    np.testing.assert_allclose(
        index.normals(**neighborhood)[:50], pca_normals * np.sign(pca_normals[:, 2:]), atol=1e-11
    )


@pytest.mark.parametrize("neighborhood", [{"k": 9}, {"r": 0.6}, {"r": 9}])
def test_periodic_axes_use_the_nearest_image(rng, neighborhood):
    points, x = rng.uniform(-3, 6, (2, 400, 2))
    index, periods = kdstore.build(None, points, period=(3, None)), np.array([3, 0])
    neighbor_ids = find_neighbor_ids(oracle.compute_distances(points, x, period=(3, None)), **neighborhood)
    counts, means, matrices = compute_moments(
        [points[ids] - periods * np.round((points[ids] - center) / 3) for center, ids in zip(x, neighbor_ids)]
    )
    means[:, 0] %= 3
    assert_close(index.covariances(x, **neighborhood), (counts, means, matrices))


@pytest.mark.parametrize("space", ["latlon", "radec"])
@pytest.mark.parametrize("center", [(0, 0), (60, 180), (-35, 300)])
def test_a_sphere_has_covariances_in_the_unit_of_its_distances(rng, space, center):
    offsets = rng.multivariate_normal([0, 0], [[4, 1], [1, 1]], 200) * 1e-6  # radians north and east
    offsets -= offsets.mean(axis=0)
    points = center + np.degrees(offsets / [1, np.cos(np.radians(center[0]))])
    order = slice(None, None, 1 if space == "latlon" else -1)
    index, unit = kdstore.build(None, points[:, order], space=space), oracle.UNITS_PER_RADIAN[space]
    for neighborhood in ({"k": 200}, {"r": unit}):
        count, mean, matrix = index.covariances(center[order], **neighborhood)
        assert count == 200
        np.testing.assert_allclose((mean - center[order] + 180) % 360, 180, rtol=0, atol=1e-8)
        np.testing.assert_allclose(matrix, np.cov(offsets[:, order].T * unit, bias=True), rtol=1e-4)
        assert_smallest_eigenvectors(index.normals([center[order]], **neighborhood), matrix[None])


def test_antipodes_have_no_mean():
    counts, means, matrices = kdstore.build(None, [(10, 20), (-10, -160)], space="latlon").covariances(k=2)
    assert counts.tolist() == [2, 2]
    assert np.isnan(means).all()
    assert np.isnan(matrices).all()


def test_normals_need_points_that_span_a_plane():
    line = [(t, 2 * t, 3 * t) for t in (0.1, 0.2, 0.3, 0.4)]
    wall = [(50, 0, 0), (50, 1, 0), (50, 0, 1)]
    normals = kdstore.build(None, [*line, *[(9, 9, 9)] * 4, (20, 0, 0), (20, 1, 1), *wall]).normals(r=2)
    assert np.isnan(normals[:-3]).all()
    assert normals[-3:].tolist() == [[1, 0, 0]] * 3


@pytest.mark.parametrize("dims", [3, 9])
def test_the_bits_do_not_depend_on_threads_or_batches(rng, dims):
    points = rng.random((9000 if dims == 3 else 2500, dims))
    index = kdstore.build(None, points)
    for neighborhood in ({"k": 10}, {"r": 0.08 if dims == 3 else 0.7}):
        expected = [*index.covariances(**neighborhood, workers=1), index.normals(**neighborhood, workers=1)]
        for x, rows in [(None, slice(None)), (points[::-1], slice(None, None, -1)), (points[5:8], slice(5, 8))]:
            actual = [*index.covariances(x, **neighborhood, workers=3), index.normals(x, **neighborhood, workers=3)]
            oracle.assert_same(actual, [array[rows] for array in expected])


def test_per_query_conditions_radii_and_batch_shapes(rng):
    points, times, radii = rng.random((2500, 2)), rng.random(2500), rng.uniform(0, 0.2, 2500)
    index = kdstore.build(None, points, columns={"t": times})
    where = [("t", "<=", times), ("t", ">", 0.1)]
    distance_matrix = oracle.compute_distances(points, points[:60])
    distance_matrix[(times > times[:60, None]) | (times <= 0.1)] = np.nan
    for k in (None, 6):
        neighbor_ids = [find_neighbor_ids(row[None], k, r)[0] for row, r in zip(distance_matrix, radii)]
        actual = index.covariances(k=k, r=radii, where=where)
        assert_close([array[:60] for array in actual], compute_moments([points[ids] for ids in neighbor_ids]))
        square = [(name, op, np.reshape(value, (50, 50)) if np.ndim(value) else value) for name, op, value in where]
        reshaped = index.covariances(points.reshape(50, 50, 2), k=k, r=radii.reshape(50, 50), where=square)
        oracle.assert_same(reshaped, [array.reshape(50, 50, *array.shape[1:]) for array in actual])


@pytest.mark.parametrize("neighborhood", [{"k": 4}, {"r": 0.3}])
def test_invalid_queries_and_no_points(rng, neighborhood):
    index, x = kdstore.build(None, rng.random((100, 2))), rng.random((5000, 2))
    x[4321] = np.nan
    with pytest.raises(ValueError, match="row 4321 of the queries"):
        index.normals(x, **neighborhood)
    assert np.flatnonzero(index.covariances(x, **neighborhood, invalid="skip").counts == 0).tolist() == [4321]
    for empty in (index.subset([]), kdstore.build(None, np.empty((0, 2)))):
        assert [array.shape for array in empty.covariances(**neighborhood)] == [(0,), (0, 2), (0, 2, 2)]
        assert np.isnan(empty.normals(x[:3], **neighborhood)).all()
    assert index.normals(x[:0], **neighborhood).shape == (0, 2)


@pytest.mark.parametrize(
    ("neighborhood", "error", "message"),
    [
        ({}, TypeError, "give k"),
        ({"k": 0}, ValueError, "k must be at least 1"),
        ({"r": -1}, ValueError, "r must be zero or more"),
        ({"r": [1, 2, 3]}, ValueError, "one per query"),
    ],
)
def test_invalid_neighborhood_is_rejected(neighborhood, error, message):
    with pytest.raises(error, match=message):
        kdstore.build(None, [(0, 0), (1, 1)]).normals(**neighborhood)


def concatenate_batches(batches):
    query_ids, *rest = map(np.concatenate, zip(*batches))
    return [array[query_ids.argsort()] for array in (query_ids, *rest)]


def assert_matches_rebuilt_index(index, r):
    rebuilt = rebuild_index(index)
    oracle.assert_same(index.covariances(k=5), rebuilt.covariances(k=5))
    actual, expected = index.covariances(r=r), rebuilt.covariances(r=r)
    np.testing.assert_array_equal(actual.counts, expected.counts)
    np.testing.assert_allclose(actual.matrices, expected.matrices, rtol=0, atol=1e-12 * r * r)
    distances, positions = rebuilt.query_self(2)
    oracle.assert_same(concatenate_batches(index.iter_self(2)), [index.ids, distances, index.ids[positions]])


def test_updated_directory_and_its_view(rng, tmp_path):
    updated_index = build_updated_directory(tmp_path / "a", rng)
    for index in (updated_index, updated_index.subset(updated_index.ids[::3])):
        assert_matches_rebuilt_index(index, 0.05)


@pytest.mark.parametrize("space", SPACES)
def test_directory_with_many_segments(tmp_path, space):
    pair = SegmentedCase(tmp_path / "a", space)
    assert_matches_rebuilt_index(kdstore.open(pair.path), pair.radius)


@pytest.mark.parametrize("name", FORMAT_1_NAMES)
def test_format_1(name):
    index = kdstore.open(TESTS_DIRECTORY / name)
    assert_matches_rebuilt_index(index, compute_typical_radius(index))


def test_iter_self_gives_the_rows_of_query_self_in_bounded_memory(rng, monkeypatch):
    monkeypatch.setattr(all_knn, "_MAX_BATCH_COORDINATES", 3000)
    index, reports = kdstore.build(None, rng.random((30_000, 3))), []
    limits = {"max_distance": rng.uniform(0, 0.1, 30_000), "p": 1}
    batches = list(index.iter_self(8, **limits, progress=lambda *step: reports.append(step)))
    oracle.assert_same(concatenate_batches(batches), [index.ids, *index.query_self(8, **limits)])
    assert reports[-1] == ("searching", 30_000, 30_000)
    tracemalloc.start()
    count, peak = sum(len(batch.ids) for batch in index.iter_self(8)), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 30_000
    assert peak < 16 * 8 * count / 4
    with pytest.raises(ValueError, match="max_distance"):
        index.iter_self(max_distance=-1)


def test_progress_is_reported(rng):
    reports = []
    kdstore.build(None, rng.random((9000, 3))).normals(k=5, progress=lambda *step: reports.append(step))
    assert len(reports) > 2
    assert reports == sorted(reports)
    assert reports[-1] == ("searching", 9000, 9000)


def test_kernels_give_the_same_bits_interpreted(rng, request):
    index = kdstore.build(None, rng.random((150, 3)), period=(1, None, 1), leaf_size=7)

    def compute_results():
        return [*index.covariances(r=0.3), index.normals(k=6), index.cluster(0.17, 4)]

    compiled = compute_results()
    request.getfixturevalue("interpreted")
    oracle.assert_same(compute_results(), compiled)


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs an interval timer")
def test_an_interrupt_stops_long_jobs(python):
    output = python("""
        import signal, kdstore, numpy
        index = kdstore.build(None, numpy.random.default_rng(0).random((400_000, 24), "f4"))  # nothing prunes
        for job in (lambda: index.cluster(0.8), lambda: index.normals(r=0.8), lambda: index.covariances(k=9)):
            signal.signal(signal.SIGALRM, signal.default_int_handler)
            signal.setitimer(signal.ITIMER_REAL, 0.3)
            try:
                job()
            except KeyboardInterrupt:
                print("stopped")
    """)
    assert output.split() == ["stopped"] * 3
