"""The `updates` suite: repeated moves of keyed points in a directory index, each flushed to disk."""

import contextlib
import shutil
import sqlite3
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import psutil

import kdstore

from .. import streams
from ..datasets import format_count
from ..runner import Runner
from ..timing import Contender, limit_cores, make_contender

_UPDATE_COUNT, _UPDATE_ROWS, _K = 1000, 100, 10
_BATCH_COUNT, _BATCH_ROWS = 200, 1000
_KEY_STEP = 7919  # so that keys are not the ids
_REBUILD_LABEL = "a fresh build"


def run_updates_suite(runner: Runner) -> None:
    measure_small_updates(runner, 10_000_000)
    _compare_with_sqlite(runner, 1_000_000)


def _generate_keyed_chunks(count: int, seed: int) -> Iterator[tuple[np.ndarray, dict[str, np.ndarray]]]:
    start = 0
    for points in streams.generate_chunks(count, seed):
        yield points, {"key": np.arange(start, start + len(points)) * _KEY_STEP}
        start += len(points)


def _generate_moves(runner: Runner, count: int, batches: int, rows: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return a (new coordinates, keys) pair per batch."""
    rng, rows = runner.make_rng("moves"), min(rows, count)
    return [(rng.random((rows, 3)), rng.choice(count, rows, replace=False) * _KEY_STEP) for _ in range(batches)]


def _measure_mean_update(path: Path, moves: list[tuple[np.ndarray, np.ndarray]]) -> tuple[float, float]:
    """Return the mean seconds and bytes written per update, including merges and scratch files."""
    process = psutil.Process()
    initial_bytes, started = process.io_counters().write_chars, time.perf_counter()
    for points, keys in moves:
        kdstore.update(path, add=points, columns={"key": keys})
    seconds = time.perf_counter() - started
    return seconds / len(moves), (process.io_counters().write_chars - initial_bytes) / len(moves)


def measure_small_updates(runner: Runner, nominal_count: int) -> None:
    name = f"{format_count(nominal_count)} points, {_UPDATE_COUNT:,} updates of {_UPDATE_ROWS} keyed rows"
    if not runner.is_selected(name):
        return
    count = runner.scale_count(nominal_count)
    directory = runner.working_directory / "moving"
    rebuilt_path = runner.working_directory / "rebuilt.h5"
    with limit_cores(max(runner.thread_counts)):
        started = time.perf_counter()
        kdstore.build(
            directory, _generate_keyed_chunks(count, runner.get_seed("updates")), key="key", layout="folder"
        ).close()
        rebuild_seconds = time.perf_counter() - started
        seconds, bytes_written = _measure_mean_update(
            directory, _generate_moves(runner, count, runner.scale_count(_UPDATE_COUNT), _UPDATE_ROWS)
        )
    runner.record_row(f"{name}: each", seconds, peers={"a rebuild": rebuild_seconds}, target=50)
    runner.record_row(f"{name}: written by each", bytes_written, unit="B", limit=1e6)

    with kdstore.open(directory) as index:
        index.save(rebuilt_path)
        sizes = sum(file.stat().st_size for file in directory.iterdir()), rebuilt_path.stat().st_size
        note = f"{len(list(directory.glob('*.h5')))} segments"
        runner.record_row(
            f"{name}: size after", sizes[0], unit="B", peers={_REBUILD_LABEL: sizes[1]}, target=1 / 1.3, note=note
        )
        with kdstore.open(rebuilt_path) as rebuilt:
            _measure_searches_after_updates(runner, name, index, rebuilt)
    shutil.rmtree(directory)
    rebuilt_path.unlink()


def _measure_searches_after_updates(runner: Runner, name: str, index: kdstore.Index, rebuilt: kdstore.Index) -> None:
    queries = runner.make_rng("after updates").random((runner.scale_count(200_000), 3))
    single_queries = list(queries[:2000])
    keys = index.take(index.query(queries[:2000]).ids[:, 0], "key").tolist()

    def bind_batch(queried_index: kdstore.Index) -> Contender:
        return Contender(lambda threads: lambda inputs: queried_index.query(inputs, _K, workers=threads).ids)

    def bind_single_queries(queried_index: kdstore.Index) -> Contender:
        return make_contender(lambda _: [queried_index.query(query, _K).ids for query in single_queries])

    def bind_find(queried_index: kdstore.Index) -> Contender:
        return make_contender(lambda _: [queried_index.find(key) for key in keys])

    runner.compare_timings(
        f"{name}: a batch after, k={_K}",
        bind_batch(index),
        {_REBUILD_LABEL: bind_batch(rebuilt)},
        lambda: queries,
        match=np.array_equal,
        is_self_comparison=True,
        target=1 / 1.3,
    )
    for label, bind, target in (
        (f"a single query after, k={_K}", bind_single_queries, 1 / 2),
        ("find after", bind_find, None),
    ):
        runner.compare_timings(
            f"{name}: {label}",
            bind(index),
            {_REBUILD_LABEL: bind(rebuilt)},
            match=np.array_equal,
            threads=[1],
            calls=len(single_queries),
            is_self_comparison=True,
            target=target,
        )


def _compare_with_sqlite(runner: Runner, nominal_count: int) -> None:
    """Use fewer points, since SQLite takes minutes to load 10M."""
    name = f"{format_count(nominal_count)} points, batches of {_BATCH_ROWS:,} moves"
    if not runner.is_selected(name):
        return
    count = runner.scale_count(nominal_count)
    seed = runner.get_seed("updates")
    directory = runner.working_directory / "sqlite-comparison"
    moves, baselines = _generate_moves(runner, count, _BATCH_COUNT, _BATCH_ROWS), {}
    with limit_cores(1):
        kdstore.build(directory, _generate_keyed_chunks(count, seed), key="key", layout="folder").close()
        seconds = _measure_mean_update(directory, moves)[0]
        if runner.with_baselines:
            with contextlib.closing(sqlite3.connect(runner.working_directory / "rtree.sqlite")) as database:
                baselines["SQLite R*Tree"] = _time_sqlite_updates(database, _generate_keyed_chunks(count, seed), moves)
                expected = database.execute("SELECT key FROM points WHERE x1 <= 0.25 AND y1 <= 0.25").fetchall()
            with kdstore.open(directory) as index:
                actual = index.take(index.query_box([0, 0, 0], [0.25, 0.25, 1]), "key")
            if sorted(actual.tolist()) != sorted(key for (key,) in expected):
                raise SystemExit(f"{name}: kdstore and SQLite return different results")
    runner.record_row(name, seconds, threads=1, peers=baselines, target=2)


def _time_sqlite_updates(
    database: sqlite3.Connection,
    chunks: Iterator[tuple[np.ndarray, dict[str, np.ndarray]]],
    moves: list[tuple[np.ndarray, np.ndarray]],
) -> float:
    """Use one transaction per batch, a write-ahead log flushed at each commit, and a cache of all pages."""

    def to_records(points: np.ndarray, keys: np.ndarray) -> list[tuple[float, ...]]:
        return list(zip(keys.tolist(), *points.T.repeat(2, axis=0).tolist()))

    upsert = "INSERT OR REPLACE INTO points VALUES (?, ?, ?, ?, ?, ?, ?)"
    database.executescript("""
        PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA cache_size = -1000000;
        CREATE VIRTUAL TABLE points USING rtree(key, x0, x1, y0, y1, z0, z1);
    """)
    with database:
        for points, columns in chunks:
            database.executemany(upsert, to_records(points, columns["key"]))
    database.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    batches, started = [to_records(*move) for move in moves], time.perf_counter()
    for batch in batches:
        with database:
            database.executemany(upsert, batch)
    return (time.perf_counter() - started) / len(moves)
