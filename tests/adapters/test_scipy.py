"""The drop-in compared with SciPy's classes, on the conventions that SciPy's own tests leave open."""

import inspect
import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import scipy.spatial
from numpy.testing import assert_allclose, assert_array_equal

import kdstore
from kdstore.scipy import KDTree, cKDTree

rng = np.random.default_rng(7)
POINTS, OTHERS, QUERIES = rng.random((150, 3)), rng.random((40, 3)), rng.random((2, 3, 3))


def assert_same(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, tuple):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, list | set):
        assert actual == expected
    elif isinstance(expected, np.ndarray) and expected.dtype == object:
        assert actual.tolist() == expected.tolist()
    else:
        assert_allclose(actual, expected, rtol=1e-12, strict=True)


@pytest.mark.parametrize("name", [n for n, item in vars(scipy.spatial.KDTree).items() if inspect.isfunction(item)])
def test_signatures(name):
    def list_parameters(tree_class):
        return [(p.name, p.default) for p in inspect.signature(getattr(tree_class, name)).parameters.values()]

    assert list_parameters(KDTree) == list_parameters(scipy.spatial.KDTree)


@pytest.mark.parametrize("tree_class", [KDTree, cKDTree])
@pytest.mark.parametrize("boxsize", [None, [1, 0, 1.5]])
@pytest.mark.parametrize(
    "call",
    [
        lambda tree, other: tree.query(QUERIES[0, 0]),
        lambda tree, other: tree.query(QUERIES),
        lambda tree, other: tree.query(QUERIES[0, 0], [3, 1]),
        lambda tree, other: tree.query(QUERIES, np.int32(4), distance_upper_bound=0.15),
        lambda tree, other: tree.query(POINTS[:3], 2.0, distance_upper_bound=0),
        lambda tree, other: other.query(QUERIES[0], 43),
        lambda tree, other: tree.query(np.empty((0, 3)), 2),
        lambda tree, other: tree.query_ball_point(QUERIES, [0.1, 0.2, 0.3]),
        lambda tree, other: tree.query_ball_point(QUERIES[0, 0], 0.3, return_sorted=True),
        lambda tree, other: tree.query_ball_point(QUERIES[0, 0], 0.3, return_length=True),
        lambda tree, other: tree.query_ball_point(QUERIES, np.inf, return_length=True),
        lambda tree, other: tree.query_ball_point(np.empty((0, 3)), 1),
        lambda tree, other: tree.query_ball_tree(other, 0.2),
        lambda tree, other: tree.query_ball_tree(tree, 0.1),
        lambda tree, other: tree.query_pairs(0.1),
        lambda tree, other: tree.count_neighbors(other, 0.2),
        lambda tree, other: tree.count_neighbors(tree, [0.2, 0, 0.1]),
        lambda tree, other: tree.count_neighbors(tree, []),
        lambda tree, other: tree.count_neighbors(tree, 0.2, weights=POINTS[:, 0]),
        lambda tree, other: tree.count_neighbors(tree, [0, 0.2], weights=(POINTS[:, 0], POINTS[:, 1])),
        lambda tree, other: tree.count_neighbors(other, [0.1, 0.1, 0.3], 2, (None, OTHERS[:, 0]), False),
        lambda tree, other: tree.sparse_distance_matrix(other, 0.2).toarray(),
        lambda tree, other: tree.sparse_distance_matrix(tree, 0.1).nnz,
        lambda tree, other: (tree.n, tree.m, tree.leafsize, tree.mins, tree.maxes, np.sort(tree.indices)),
    ],
)
def test_results_and_their_types_match_scipy(tree_class, boxsize, call):
    scipy_class = getattr(scipy.spatial, tree_class.__name__)
    actual, expected = (
        call(cls(POINTS, boxsize=boxsize), cls(OTHERS, boxsize=boxsize)) for cls in (tree_class, scipy_class)
    )
    assert_same(actual, expected)


def test_the_upper_bound_is_exclusive_and_radii_are_inclusive():
    tree = KDTree([[3, 4]])
    assert tree.query([0, 0], distance_upper_bound=5) == (np.inf, 1)
    assert tree.query([0, 0], distance_upper_bound=np.nextafter(5, 6)) == (5, 0)
    assert tree.query_ball_point([0, 0], 5) == [0]


def test_pairs_are_measured_in_the_first_trees_box():
    periodic, nonperiodic = KDTree([[0.5]], boxsize=10), KDTree([[9.75]])
    assert periodic.query_ball_tree(nonperiodic, 1) == [[0]]
    assert nonperiodic.query_ball_tree(periodic, 1) == [[]]


@pytest.mark.parametrize("output_type", ["dok_array", "coo_array", "dok_matrix", "coo_matrix"])
def test_every_sparse_output_type_is_supported(output_type):
    matrix = KDTree([[0], [3], [9]]).sparse_distance_matrix(KDTree([[0], [4]]), 3, output_type=output_type)
    assert type(matrix) is getattr(scipy.sparse, output_type)
    assert (matrix.toarray().tolist(), matrix.nnz) == ([[0, 0], [3, 1], [0, 0]], 3)


def test_attributes_are_read_only_and_the_callers_array_is_not():
    points = POINTS.copy()
    tree = KDTree(points, boxsize=1)
    assert tree.data.base is points
    assert points.flags.writeable
    for name in ("data", "indices", "boxsize", "mins", "maxes"):
        assert not getattr(tree, name).flags.writeable
    with pytest.raises(AttributeError, match="'n' is not writable"):
        tree.n = 3


def test_float32_data_reads_back_as_float64():
    float32_points = POINTS.astype(np.float32)
    assert_array_equal(KDTree(float32_points).data, float32_points.astype(np.float64), strict=True)


@pytest.mark.parametrize("boxsize", [None, [1, 0, 1]])
def test_a_saved_tree_opens_and_pickles_as_a_reference(tmp_path, boxsize):
    tree = KDTree(POINTS, boxsize=boxsize)
    tree.save(tmp_path / "tree.h5")
    opened = KDTree.open(tmp_path / "tree.h5")
    assert_array_equal(opened.data, POINTS)
    assert_array_equal(opened.boxsize, tree.boxsize)
    assert opened.query_ball_tree(tree, 0.1) == tree.query_ball_tree(tree, 0.1)
    assert len(pickle.dumps(opened)) < 1000
    assert_same(pickle.loads(pickle.dumps(opened)).query(QUERIES, 3), tree.query(QUERIES, 3))
    with pytest.raises(FileExistsError):
        tree.save(tmp_path / "tree.h5")
    KDTree(OTHERS).save(tmp_path / "tree.h5", overwrite=True)
    assert cKDTree.open(tmp_path / "tree.h5").n == len(OTHERS)


def test_an_opened_tree_matches_a_frames_columns_to_its_names(tmp_path):
    kdstore.build(tmp_path / "named.h5", [[0, 5], [5, 0]], names=["x", "y"]).close()
    tree, queries = KDTree.open(tmp_path / "named.h5"), pd.DataFrame({"y": [0], "x": [5]})
    assert (tree.query(queries)[1].tolist(), tree.query_ball_point(queries, 1).tolist()) == ([1], [[1]])


@pytest.mark.filterwarnings("ignore:skipped 1 row")
def test_open_rejects_spherical_indexes_and_id_gaps(tmp_path):
    kdstore.build(tmp_path / "sphere.h5", [[0, 0]], space="latlon")
    kdstore.build(tmp_path / "gaps.h5", [[np.nan], [1]], invalid="skip")
    with pytest.raises(ValueError, match="latlon"):
        KDTree.open(tmp_path / "sphere.h5")
    with pytest.raises(ValueError, match="gaps in its ids"):
        KDTree.open(tmp_path / "gaps.h5")


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda tree: KDTree([1, 2]), ValueError, "shape"),
        (lambda tree: KDTree(POINTS, leafsize=0), ValueError, "leafsize"),
        (lambda tree: KDTree([[0.5], [1]], boxsize=1), ValueError, "row 1"),
        (lambda tree: tree.query(QUERIES, [0, 1]), ValueError, "counts from 1"),
        (lambda tree: tree.query(QUERIES, 1.5), ValueError, "integer"),
        (lambda tree: tree.query_pairs(1, output_type="list"), ValueError, "output type"),
        (lambda tree: tree.query_pairs(1, eps=-1), ValueError, "eps"),
        (lambda tree: tree.query_ball_tree(scipy.spatial.KDTree(POINTS), 1), TypeError, "kdstore.scipy"),
        (lambda tree: tree.query_ball_tree(KDTree([[1]]), 1), ValueError, "dimensionality"),
        (lambda tree: tree.count_neighbors(tree, 1, weights=[1]), ValueError, "150 points"),
        (lambda tree: tree.count_neighbors(KDTree(OTHERS), 1, weights=POINTS[:, 0]), ValueError, "tuple"),
        (lambda tree: tree.tree, AttributeError, "nodes"),
    ],
)
def test_invalid_arguments_name_the_cause(call, error, message):
    with pytest.raises(error, match=message):
        call(KDTree(POINTS))


@pytest.mark.parametrize("queries", [0, 2**14, 2**15 + 1])
def test_lists_ascend_whether_or_not_queries_and_ids_fit_32_bits_together(queries):
    points = np.random.default_rng(0).random((2**16 + 5, 1))
    query_points, reference = points[:queries] + 1e-6, scipy.spatial.cKDTree(points)
    assert_same(cKDTree(points).query_ball_point(query_points, 2e-5), reference.query_ball_point(query_points, 2e-5))


def test_a_table_of_queries_may_have_a_radius_for_each(tmp_path):
    kdstore.build(tmp_path / "a.h5", [[0, 5], [5, 0], [4, 0]], names=["x", "y"]).close()
    tree, queries = KDTree.open(tmp_path / "a.h5"), pd.DataFrame({"y": [0, 5], "x": [5, 0]})
    assert tree.query_ball_point(queries, [1, 0.5]).tolist() == [[1, 2], [0]]
    assert tree.query_ball_point(queries.iloc[0], 1) == [1, 2]
