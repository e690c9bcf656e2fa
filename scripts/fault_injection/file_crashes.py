"""Repeatedly kills the writer of a single-file index while readers query it."""

import itertools
import os
import time
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

import kdstore

from . import FORK, READER_COUNT, SPILL_BUDGET, VIOLATION, stop_readers

# Every version of the index is deterministic, so any process can check any version. Every third is a rebuild.
# The others are updates that add ADDED_ROWS points and delete the DELETED_ROWS oldest.
BUILT_ROWS, ADDED_ROWS, DELETED_ROWS, REBUILD_INTERVAL = 30_000, 300, 200, 3


def get_expected_ids(version: int) -> np.ndarray:
    updates = version % REBUILD_INTERVAL
    return np.arange(updates * DELETED_ROWS, BUILT_ROWS + updates * ADDED_ROWS)


def make_rows(version: int, ids: np.ndarray) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Use integer coordinates, so that a linear scan gives the same bits in any summation order."""
    keys = (version // REBUILD_INTERVAL) * 1_000_003 + ids
    points = (keys[:, None] * np.array([7919, 104_729, 1_299_709])) % np.array([1009, 1013, 1019])
    return points.astype(float), {"key": keys}


def write_version(path: Path, version: int, memory: str | None) -> None:
    ids = get_expected_ids(version)
    if version % REBUILD_INTERVAL == 0:
        points, columns = make_rows(version, ids)
        metadata = {"version": version}
        kdstore.build(path, points, columns=columns, metadata=metadata, memory=memory, overwrite=True).close()
    else:
        points, columns = make_rows(version, ids[-ADDED_ROWS:])
        kdstore.update(
            path, add=points, columns=columns, delete=get_expected_ids(version - 1)[:DELETED_ROWS], memory=memory
        )


def get_version(index: kdstore.Index) -> int:
    return index.metadata["version"] + (len(index) - BUILT_ROWS) // (ADDED_ROWS - DELETED_ROWS)


def is_query_correct(index: kdstore.Index, rng: np.random.Generator) -> bool:
    version = get_version(index)
    ids = get_expected_ids(version)
    points, columns = make_rows(version, ids)
    query = rng.integers(0, 1000, 3).astype(float)
    distances = np.sqrt(((points - query) ** 2).sum(axis=1))
    candidates = np.flatnonzero(distances <= np.partition(distances, 4)[4])
    nearest = candidates[np.argsort(distances[candidates], kind="stable")[:5]]
    actual = index.query(query, k=5)
    return (
        np.array_equal(actual.ids, ids[nearest])
        and np.array_equal(actual.distances, distances[nearest])
        and np.array_equal(index.take(actual.ids, "key"), columns["key"][nearest])
    )


def run_writer(path: Path, acknowledged: Any, seed: int) -> None:
    rng = np.random.default_rng(seed)
    for version in itertools.count(acknowledged.value + 1):
        write_version(path, version, SPILL_BUDGET if rng.random() < 0.5 else None)
        acknowledged.value = version


def run_reader(path: Path, acknowledged: Any, stop: Any, result_queue: Any, seed: int) -> None:
    """Query a newly opened index, and an old one that stays open through several replacements."""
    rng = np.random.default_rng(seed)
    counts: Counter[str] = Counter()
    old = kdstore.open(path)
    while not stop.is_set():
        acknowledged_before = acknowledged.value
        with kdstore.open(path) as new:
            counts[VIOLATION + "acknowledged writes lost"] += get_version(new) < acknowledged_before
            counts[VIOLATION + "wrong answers"] += not (is_query_correct(new, rng) and is_query_correct(old, rng))
            counts["answers checked by readers"] += 2
            if new.build_id != old.build_id:
                counts["answers from a replaced version"] += 1
                counts[VIOLATION + "replaced but not stale"] += not old.stale
        if rng.random() < 0.1:
            old.close()
            old = kdstore.open(path)
        time.sleep(0.01)
    result_queue.put(counts)


def kill_writers(directory: Path, kills: int, seed: int) -> Counter[str]:
    rng = np.random.default_rng(seed)
    path = directory / "index.h5"
    for version in range(2 * REBUILD_INTERVAL):  # loads every kernel, and times one write
        started = time.perf_counter()
        write_version(path, version, SPILL_BUDGET if version >= REBUILD_INTERVAL else None)
        seconds = time.perf_counter() - started
    with kdstore.open(path) as index:
        counts = Counter({VIOLATION + "wrong answers": int(not is_query_correct(index, rng))})

    acknowledged, stop, result_queue = FORK.RawValue("q", version), FORK.Event(), FORK.SimpleQueue()
    readers = [
        FORK.Process(target=run_reader, args=(path, acknowledged, stop, result_queue, seed + reader_index), daemon=True)
        for reader_index in range(READER_COUNT)
    ]
    for reader in readers:
        reader.start()
    for _ in range(kills):
        before = acknowledged.value
        writer = FORK.Process(target=run_writer, args=(path, acknowledged, rng.integers(2**32)))
        writer.start()
        writer.join(rng.uniform(0, 2 * seconds))
        counts[VIOLATION + "writers that failed"] += not writer.is_alive()
        writer.kill()
        writer.join()
        counts["kills"] += 1
        counts["writes acknowledged"] += acknowledged.value - before
        leftover_count = len(os.listdir(directory)) - 1
        counts["maximum leftover files"] = max(counts["maximum leftover files"], leftover_count)
        kdstore.verify(path)
        with kdstore.open(path) as index:
            version = get_version(index)
            is_correct = np.array_equal(index.ids, get_expected_ids(version)) and is_query_correct(index, rng)
        counts[VIOLATION + "wrong answers"] += not is_correct
        counts[VIOLATION + "acknowledged writes lost"] += version < acknowledged.value
        counts["kills between commit and return"] += version > acknowledged.value
        acknowledged.value = version

    counts.update(stop_readers(readers, stop, result_queue))
    write_version(path, version + 1, None)
    counts[VIOLATION + "leftovers after the next write"] = len(os.listdir(directory)) - 1
    return counts
