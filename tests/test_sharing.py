"""One index, used from many threads and processes."""

import multiprocessing
import operator
import os
import pickle
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import joblib
import numpy as np
import oracle
import pytest
from platforms import requires_fork, requires_permission_bits

import kdstore

POINTS = np.random.default_rng(1).random((3000, 3))
QUERIES = np.random.default_rng(2).random((5, 3))
GROUPS = np.arange(len(POINTS)) % 4


@pytest.fixture
def index(tmp_path):
    return kdstore.build(tmp_path / "a.h5", POINTS, columns={"group": GROUPS})


def assert_matches_scan(actual, keep=None):
    oracle.assert_same(actual, oracle.find_nearest(oracle.compute_distances(POINTS, QUERIES, keep=keep), 3))


run_query = operator.methodcaller("query", QUERIES, 3)


def test_threads_share_an_index_and_a_view_from_their_first_use(index, rng):
    reopened = kdstore.open(index.path)
    view, queries = reopened.where("group", "==", 1), rng.random((2000, 3))

    def run_queries(task_index):
        return run_query(view), reopened.query(queries[task_index::8], 3), reopened.points([task_index])

    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(run_queries, range(8)))
    for task_index, (filtered, batch, point) in enumerate(results):
        assert_matches_scan(filtered, GROUPS == 1)
        oracle.assert_same(batch, oracle.find_nearest(oracle.compute_distances(POINTS, queries[task_index::8]), 3))
        np.testing.assert_array_equal(point, POINTS[[task_index]])


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("method", multiprocessing.get_all_start_methods())
def test_process_pools(index, method):
    with ProcessPoolExecutor(2, multiprocessing.get_context(method)) as pool:
        unfiltered, filtered = pool.map(run_query, [index, index.where("group", "==", 1)], timeout=120)
    assert_matches_scan(unfiltered)
    assert_matches_scan(filtered, GROUPS == 1)
    assert os.listdir(os.path.dirname(index.path)) == ["a.h5"]


def test_joblib(index):
    for actual in joblib.Parallel(2)(
        joblib.delayed(run_query)(shared) for shared in (index, kdstore.build(None, POINTS))
    ):
        assert_matches_scan(actual)


@requires_fork
def test_a_forked_child_can_use_threads_after_its_parent_has(python):
    output = python("""
        import os, signal, kdstore, numpy
        points = numpy.random.default_rng(0).random((100_000, 3))
        index = kdstore.build("a.h5", points, workers=4)
        expected = index.query(points, 3, workers=4).ids
        if os.fork() == 0:
            signal.alarm(60)  # a hang becomes a failure
            rebuilt = kdstore.build(None, points, workers=4)
            results = [tree.query(points, 3, workers=4).ids for tree in (index, rebuilt)]
            os._exit(int((results != expected).any()))
        print(os.wait()[1])
    """)
    assert output == "0"


@requires_fork
def test_a_child_forked_while_another_thread_opens_an_index_can_open_one(index, python):
    output = python("""
        import os, signal, threading, kdstore
        from kdstore.store import file_reader
        entered, forked, read = threading.Event(), threading.Event(), file_reader.read_file_layout

        def wait_and_read(*arguments):
            file_reader.read_file_layout = read
            entered.set()
            forked.wait()
            return read(*arguments)

        file_reader.read_file_layout = wait_and_read
        threading.Thread(target=kdstore.open, args=["a.h5"]).start()
        entered.wait()
        if os.fork() == 0:
            signal.alarm(20)  # a hang becomes a failure
            os._exit(int(len(kdstore.open("a.h5")) != 3000))
        forked.set()
        print(os.wait()[1])
    """)
    assert output == "0"


def test_closing_does_not_corrupt_a_query_in_another_thread(index, rng):
    queries = rng.random((50_000, 3))
    expected, has_queried = index.query(queries, 3), threading.Event()

    def query_until_closed():
        while True:
            oracle.assert_same(index.query(queries, 3), expected)
            has_queried.set()

    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(query_until_closed)
        has_queried.wait(60)
        index.close()
        with pytest.raises(ValueError, match="closed"):
            future.result()


@requires_permission_bits
def test_read_only_file_and_directory_open_without_a_home(index, python, tmp_path):
    os.chmod(index.path, 0o444)
    tmp_path.chmod(0o555)
    try:
        script = f"import kdstore; print(kdstore.open('a.h5').query({POINTS[9].tolist()}).ids[0])"
        assert python(script, HOME=os.devnull, XDG_CACHE_HOME=os.devnull) == "9"
    finally:
        tmp_path.chmod(0o755)
    assert os.listdir(tmp_path) == ["a.h5"]


def test_a_pickle_is_a_small_reference_that_carries_the_filter(index):
    view = index.where("group", "in", [1, 2]).where("group", "!=", 2)
    assert len(pickle.dumps(index)) < len(pickle.dumps(view)) < 1000
    assert_matches_scan(run_query(pickle.loads(pickle.dumps(view))), GROUPS == 1)
    assert_matches_scan(run_query(pickle.loads(pickle.dumps(index.subset(np.flatnonzero(GROUPS == 3))))), GROUPS == 3)


def test_pickle_opens_on_first_use_and_rejects_another_build(index):
    pickled = pickle.dumps(index)
    with index:
        path = index.path
    kdstore.build(path, POINTS, overwrite=True)
    restored = pickle.loads(pickled)
    with pytest.raises(kdstore.StaleIndexError, match=r"a\.h5"):
        run_query(restored)


def test_pickle_loads_after_the_working_directory_changes(index, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    relative = kdstore.open("a.h5")
    monkeypatch.chdir(tmp_path.parent)
    assert_matches_scan(run_query(pickle.loads(pickle.dumps(relative))))
    assert not relative.stale


def test_an_index_in_memory_pickles_its_contents():
    view = kdstore.build(None, POINTS, columns={"group": GROUPS}).where("group", "<", 2)
    restored = pickle.loads(pickle.dumps(view))
    assert restored.path is None
    assert_matches_scan(run_query(restored), GROUPS < 2)
