"""Clusters, covariances and normals of an index opened by URL equal those of the local file."""

import numpy as np
import oracle
import pytest

import kdstore

QUERIES = np.array([[0.5, 0.5, 0.5], [0.31, 0.3, 0.3], [np.nan] * 3, [9, -4, 0.5]])
SMALL_BATCH_CALLS = {
    "nearest": lambda index: index.covariances(QUERIES, k=12, invalid="skip"),
    "within": lambda index: index.covariances(QUERIES, r=[0.06, 0.01, 1, 1], invalid="skip"),
    "filtered": lambda index: [index.normals(QUERIES[:1], r=0.08, where=[("size", ">", 300)])],
}
FULL_INDEX_CALLS = {
    "clusters": lambda index: [index.cluster(0.02, 4)],
    "normals": lambda index: [index.normals(k=6)],
    "covariances": lambda index: index.where("x", ">", 0.8).covariances(r=0.03),
    "batches": lambda index: [array for batch in index.iter_self(2) for array in batch],
}


@pytest.mark.parametrize("name", ["towns.h5", "fleet"])
@pytest.mark.parametrize("call_name", [*SMALL_BATCH_CALLS, *FULL_INDEX_CALLS])
def test_results_equal_those_of_the_local_file(site, server, name, call_name):
    call = (SMALL_BATCH_CALLS | FULL_INDEX_CALLS)[call_name]
    with kdstore.open(server.get_url(name)) as index:
        oracle.assert_same(call(index), call(kdstore.open(site / name)))
    if call_name in SMALL_BATCH_CALLS and name == "towns.h5":
        assert server.sent_bytes < (site / name).stat().st_size / 4
