"""Builds and queries on worker processes, some of which die."""

import os
import signal

import dask
import dask.array as da
import numpy as np
import oracle
import pytest
from distributed import Client, LocalCluster

import kdstore
import kdstore.dask as kd

POINTS, QUERIES = np.split(np.random.default_rng(0).integers(0, 12, (340, 2)).astype(float), [300])
EXPECTED = oracle.find_nearest(oracle.compute_distances(POINTS, QUERIES), 5)


@pytest.fixture(scope="module")
def client():
    with (
        LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            # Without the dashboard the scheduler still serves health checks, by default on every interface.
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        ) as cluster,
        Client(cluster) as client,
    ):
        yield client


def build_sharded(directory, points=POINTS, **options):
    return kd.build(directory, da.from_array(points, (60, 2)), shards=4, **options)


def compute_neighbors(index):
    return dask.compute(*kd.query(index, da.from_array(QUERIES, (10, 2)), 5))


def fail_once_after(client, owner, name, marker, *, kill):
    """The first worker to return from `owner.name` kills itself, or raises a disk-full error."""

    def install_patch():
        from kdstore import shards

        target = kdstore.Index if owner == "Index" else shards
        original = getattr(target, name)

        def call_then_fail(*args, **options):
            result = original(*args, **options)
            try:
                marker.touch(exist_ok=False)
            except FileExistsError:
                return result
            if kill:
                os.kill(os.getpid(), signal.SIGKILL)
            raise OSError("No space left on device")

        setattr(target, name, call_then_fail)

    client.wait_for_workers(2)
    client.run(install_patch)


def test_workers_share_one_file(client, tmp_path):
    oracle.assert_same(compute_neighbors(kdstore.build(tmp_path / "one.h5", POINTS)), EXPECTED)


def test_a_build_survives_a_killed_worker(client, tmp_path):
    fail_once_after(client, "shards", "build_segment", tmp_path / "killed", kill=True)
    index = build_sharded(tmp_path / "index", columns={"row": da.arange(300)})
    assert (tmp_path / "killed").exists()
    oracle.assert_same(compute_neighbors(index), EXPECTED)
    assert kd.take(index, da.arange(300, chunks=100), "row").compute().tolist() == list(range(300))
    assert sorted(tmp_path.glob("index/*.h5")) == sorted(index.shards)
    kdstore.verify(tmp_path / "index")


def test_a_query_survives_a_killed_worker(client, tmp_path):
    index = build_sharded(tmp_path / "index")
    fail_once_after(client, "Index", "query", tmp_path / "killed", kill=True)
    oracle.assert_same(compute_neighbors(index), EXPECTED)
    assert (tmp_path / "killed").exists()


def test_a_failed_build_leaves_the_earlier_index(client, tmp_path):
    index = build_sharded(tmp_path / "index")
    fail_once_after(client, "shards", "build_segment", tmp_path / "failed", kill=False)
    with pytest.raises(OSError, match="No space"):
        build_sharded(tmp_path / "index", POINTS + 1, overwrite=True)
    assert not index.stale
    oracle.assert_same(compute_neighbors(kd.open(tmp_path / "index")), EXPECTED)


def test_missing_id_needs_fill_on_the_workers_too(client, tmp_path):
    index = build_sharded(tmp_path, columns={"row": np.arange(300)})
    ids = da.from_array(np.array([7, kdstore.MISSING]), 1)
    assert kd.take(index, ids, "row", fill=-1).compute().tolist() == [7, -1]
    with pytest.raises(KeyError, match="MISSING"):
        kd.take(index, ids, "row").compute()
