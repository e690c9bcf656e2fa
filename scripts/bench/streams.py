"""Point sets too large for memory, regenerated from a seed, with a linear scan and an I/O baseline."""

import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from . import os_counters

_CHUNK_ROWS = 1 << 18


def generate_chunks(count: int, seed: int, dtype: Any = np.float64) -> Iterator[np.ndarray]:
    """Yield uniform points in the unit cube."""
    rng = np.random.default_rng(seed)
    for start in range(0, count, _CHUNK_ROWS):
        yield rng.random((min(_CHUNK_ROWS, count - start), 3), dtype)


def time_equivalent_io(points: Iterator[np.ndarray], size: int, directory: Path) -> float:
    """Time the minimum I/O of a spilled build: write the points, read them, and write and fsync a file."""
    spill, output, started = directory / "spill", directory / "moved", time.perf_counter()
    with open(spill, "wb") as file:
        for chunk in points:
            file.write(chunk.data)
    block = bytearray(os_counters.BLOCK_BYTES)
    with open(spill, "rb") as source, open(output, "wb") as file:
        for start in range(0, size, len(block)):
            source.readinto(block)
            file.write(memoryview(block)[: size - start])
        spill.unlink()
        file.flush()
        os.fsync(file.fileno())
    seconds = time.perf_counter() - started
    output.unlink()
    return seconds


def match_linear_scan(actual: Any, points: Iterator[np.ndarray], queries: np.ndarray) -> bool:
    """Return whether the neighbors in `actual` equal those of a linear scan, bit for bit."""
    distances, ids = actual
    expected_distances, expected_ids = _scan_nearest(points, queries, distances[:, -1], ids.shape[1])
    return np.array_equal(ids, expected_ids) and np.array_equal(distances, expected_distances)


def _scan_nearest(
    points: Iterator[np.ndarray], queries: np.ndarray, radii: np.ndarray, k: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the k nearest points within each query's radius, padded with inf and -1.

    With a result's k-th distances as `radii`, this returns that result only if it is correct: a closer point
    is within the radius, and too small a radius finds fewer than k. Every point is examined, but a lookup
    table over x rejects most of them cheaply.
    """
    cell_count = 1 << 16
    is_candidate_cell = np.zeros(cell_count, bool)
    for x, radius in zip(queries[:, 0], np.minimum(radii, 1)):
        start, stop = int((x - radius) * cell_count) - 1, int((x + radius) * cell_count) + 2
        is_candidate_cell[max(0, start) : stop] = True
    hits: list[list[tuple[float, int]]] = [[] for _ in queries]
    first_id = 0
    for chunk in points:
        rows = np.flatnonzero(is_candidate_cell.take((chunk[:, 0] * cell_count).astype(np.intp)))
        x, y, z = chunk[rows].T.astype(float, order="C")
        for query_hits, query, radius in zip(hits, queries, radii):
            candidates = np.flatnonzero(np.abs(y - query[1]) <= radius)
            distances = np.sqrt(
                (x[candidates] - query[0]) ** 2 + (y[candidates] - query[1]) ** 2 + (z[candidates] - query[2]) ** 2
            )
            inside = distances <= radius
            query_hits.extend(zip(distances[inside], first_id + rows[candidates[inside]]))
        first_id += len(chunk)
    best = [(sorted(query_hits) + [(np.inf, -1)] * k)[:k] for query_hits in hits]
    distances, ids = (np.array([[hit[field] for hit in row] for row in best]) for field in (0, 1))
    return distances, ids
