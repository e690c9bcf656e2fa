"""Kills the concurrent writers of a directory index while readers query it.

Each writer has a disjoint key range, and its rows after any step are deterministic: a step adds REPLACED_ROWS
rows, deletes as many of the oldest, and moves MOVED_ROWS others. So any process can check any version.
"""

import itertools
import os
import time
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

import kdstore

from . import FORK, READER_COUNT, SPILL_BUDGET, VIOLATION, stop_readers

WRITER_COUNT, STATIC_ROWS, REPLACED_ROWS, MOVED_ROWS = 3, 20_000, 300, 200
KEYS_PER_WRITER = 10**12
USER_FILE = "notes.txt"  # an unrelated file, which writers must not delete


def make_rows(writer: int, step: int) -> dict[str, np.ndarray]:
    """Return the moved rows first, then the others from oldest to newest."""
    row_numbers = np.concatenate([np.arange(MOVED_ROWS), MOVED_ROWS + step * REPLACED_ROWS + np.arange(STATIC_ROWS)])
    return {"key": writer * KEYS_PER_WRITER + row_numbers, "step": np.where(row_numbers < MOVED_ROWS, step, 0)}


def concatenate_tables(tables: list[dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
    return {name: np.concatenate([table[name] for table in tables]) for name in tables[0]}


def compute_points(rows: dict[str, np.ndarray]) -> np.ndarray:
    """Use integer coordinates, so that a linear scan gives the same bits in any summation order."""
    seeds = rows["key"] + rows["step"] * 1_000_003
    points = (seeds[:, None] * np.array([7919, 104_729, 1_299_709])) % np.array([1009, 1013, 1019])
    return points.astype(float)


def write_step(path: Path, writer: int, step: int, memory: str | None) -> None:
    rows = {
        name: np.delete(values, slice(MOVED_ROWS, -REPLACED_ROWS)) for name, values in make_rows(writer, step).items()
    }
    oldest = make_rows(writer, step - 1)["key"][MOVED_ROWS:][:REPLACED_ROWS]
    deletion: dict[str, Any] = {"delete_keys": oldest}
    if step % 4 == 0:
        deletion = {"delete_where": [("key", ">=", oldest[0]), ("key", "<=", oldest[-1])]}
    kdstore.update(path, add=compute_points(rows), columns=rows, memory=memory, **deletion)


def read_steps(index: kdstore.Index) -> list[int]:
    return index.take(index.find(np.arange(WRITER_COUNT) * KEYS_PER_WRITER), "step").tolist()


def is_query_correct(index: kdstore.Index, rng: np.random.Generator, *, check_all_rows: bool = False) -> bool:
    rows = concatenate_tables([make_rows(writer, step) for writer, step in enumerate(read_steps(index))])
    points, query = compute_points(rows), rng.integers(0, 1000, 3).astype(float)
    distances = np.sqrt(((points - query) ** 2).sum(axis=1))
    selected = np.flatnonzero(distances <= (np.inf if check_all_rows else np.partition(distances, 4)[4]))
    ids = index.find(rows["key"][selected])
    if len(index) != len(points) or (ids == kdstore.MISSING).any():
        return False
    nearest, actual = np.lexsort((ids, distances[selected]))[:5], index.query(query, k=5)
    return (
        np.array_equal(actual.ids, ids[nearest])
        and np.array_equal(actual.distances, distances[selected[nearest]])
        and np.array_equal(index.points(ids), points[selected])
        and np.array_equal(index.take(ids, "key"), rows["key"][selected])
    )


def run_writer(path: Path, writer: int, acknowledged: Any, compactions: Any, seed: int) -> None:
    rng = np.random.default_rng(seed)
    for step in itertools.count(acknowledged[writer] + 1):
        memory = SPILL_BUDGET if rng.random() < 0.5 else None
        write_step(path, writer, step, memory)
        acknowledged[writer] = step
        if rng.random() < 0.02:
            kdstore.compact(path, memory=memory)
            compactions[writer] += 1


def run_reader(path: Path, acknowledged: Any, stop: Any, result_queue: Any, seed: int) -> None:
    """Query a newly opened index, and one that was opened several versions ago and not used since."""
    rng = np.random.default_rng(seed)
    counts: Counter[str] = Counter()
    old = kdstore.open(path)
    while not stop.is_set():
        acknowledged_before = np.array(acknowledged)
        with kdstore.open(path) as new:
            counts[VIOLATION + "acknowledged writes lost"] += int((read_steps(new) < acknowledged_before).sum())
            counts[VIOLATION + "wrong answers"] += not is_query_correct(new, rng)
            counts["answers checked by readers"] += 1
            if new.build_id != old.build_id and rng.random() < 0.3:
                counts[VIOLATION + "replaced but not stale"] += not old.stale
                counts[VIOLATION + "wrong answers"] += not is_query_correct(old, rng)
                counts.update(["answers checked by readers", "answers from a replaced version"])
                old.close()
                old = kdstore.open(path)
        time.sleep(0.02)
    result_queue.put(counts)


def kill_writers(directory: Path, kills: int, seed: int) -> Counter[str]:
    rng, path, counts = np.random.default_rng(seed), directory / "index", Counter[str]()
    rows = concatenate_tables([make_rows(writer, 0) for writer in range(WRITER_COUNT)])
    kdstore.build(path, compute_points(rows), columns=rows, key="key", layout="folder").close()
    (path / USER_FILE).write_text("mine")
    for writer in range(WRITER_COUNT):
        started = time.perf_counter()
        write_step(path, writer, 1, None)
        seconds = time.perf_counter() - started
    acknowledged, compactions = FORK.RawArray("q", [1] * WRITER_COUNT), FORK.RawArray("q", WRITER_COUNT)
    stop, result_queue = FORK.Event(), FORK.SimpleQueue()

    def start_process(target: Any, *arguments: Any) -> Any:
        process = FORK.Process(target=target, args=(path, *arguments, rng.integers(2**32)), daemon=True)
        process.start()
        return process

    def kill(writer: int) -> None:
        counts[VIOLATION + "writers that failed"] += not writers[writer].is_alive()
        writers[writer].kill()
        writers[writer].join()
        with kdstore.open(path) as index:
            step = read_steps(index)[writer]
            counts[VIOLATION + "wrong answers"] += not is_query_correct(index, rng, check_all_rows=True)
        counts[VIOLATION + "acknowledged writes lost"] += step < acknowledged[writer]
        unacknowledged.append(step > acknowledged[writer])
        acknowledged[writer] = step

    unacknowledged: list[bool] = []
    readers = [start_process(run_reader, acknowledged, stop, result_queue) for _ in range(READER_COUNT)]
    writers = [start_process(run_writer, writer, acknowledged, compactions) for writer in range(WRITER_COUNT)]
    for writer in rng.integers(WRITER_COUNT, size=kills).tolist():
        time.sleep(rng.uniform(0, 2 * WRITER_COUNT * seconds))
        kill(writer)
        kdstore.verify(path)
        counts["maximum files in the directory"] = max(counts["maximum files in the directory"], len(os.listdir(path)))
        writers[writer] = start_process(run_writer, writer, acknowledged, compactions)
    counts["kills"], counts["kills between commit and return"] = kills, sum(unacknowledged)
    for writer in range(WRITER_COUNT):
        kill(writer)
    counts["writes acknowledged"] = sum(acknowledged) - sum(unacknowledged)
    counts["compactions"] = sum(compactions)

    counts.update(stop_readers(readers, stop, result_queue))
    write_step(path, 0, acknowledged[0] + 1, None)
    kdstore.compact(path)
    counts[VIOLATION + "user files removed"] = int(not (path / USER_FILE).exists())
    counts[VIOLATION + "leftovers after the next write"] = len(set(os.listdir(path)) - {USER_FILE}) - 2
    return counts
