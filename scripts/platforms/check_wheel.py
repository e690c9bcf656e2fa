"""Run by scripts/test-wheel: `write PATH` builds an index, and `search PATH` checks it against a scan."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import kdstore

ROWS = np.arange(20_000)
POINTS = (ROWS[:, None] + 1) ** 2 * np.array([7919, 8521, 9123]) % 100_003 / 100_003


def check_query(index: kdstore.Index, query: np.ndarray) -> None:
    distances = np.sqrt(((POINTS - query) ** 2).sum(axis=1))
    expected_ids = distances.argsort(kind="stable")
    np.testing.assert_array_equal(index.query(query, 5).ids, expected_ids[:5])
    np.testing.assert_array_equal(index.take(expected_ids[:5], "row"), expected_ids[:5])
    assert index.where("row", ">=", 10_000).query(query).ids[0] == expected_ids[expected_ids >= 10_000][0]
    assert index.count_radius(query, 0.1) == (distances <= 0.1).sum()


def check_index(path: str) -> None:
    with kdstore.open(path) as index, ThreadPoolExecutor(4) as pool:
        list(pool.map(check_query, [index] * 200, POINTS[:200] * 0.9 + 0.04))
        assert not index.query(POINTS).distances.any()
    print(f"Searches equal a scan on Python {sys.version}")


if __name__ == "__main__":
    action, path = sys.argv[1:]
    if action == "write":
        kdstore.build(path, POINTS, columns={"row": ROWS})
    check_index(path)
