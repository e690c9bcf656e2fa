#!/usr/bin/env python3
"""Streams a billion float32 3-D points into an index in 2 GiB, checks it by a linear scan, and deletes it."""

import argparse
import shutil
import tempfile
import time
from pathlib import Path

import numpy as np
from bench import os_counters, streams
from bench.results import format_quantity

import kdstore

SEED = 1
QUERY_COUNT = 20
DISK_BYTES_PER_POINT = 45  # the index and the spilled points, which exist together


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("points", nargs="?", type=float, default=1e9, help="point count (default: 1e9)")
    parser.add_argument("--memory", default="2GiB", help="the build's budget (default: 2GiB)")
    parser.add_argument("--folder", type=Path, default=tempfile.gettempdir(), help="a directory with free space")
    parser.add_argument("--compare", action="store_true", help="also time the equivalent disk I/O")
    options = parser.parse_args()
    count, max_count = int(options.points), shutil.disk_usage(options.folder).free // DISK_BYTES_PER_POINT
    if not 10 <= count <= max_count:
        parser.error(f"points must be from 10 to the {max_count:,} that fit in {options.folder}, got {count:,}")

    with tempfile.TemporaryDirectory(prefix="kdstore-billion-", dir=options.folder) as directory:
        path, started = Path(directory, "points.h5"), time.perf_counter()
        with os_counters.PeakMemory() as peak:
            index = kdstore.build(path, streams.generate_chunks(count, SEED, np.float32), memory=options.memory)
        finished = time.perf_counter()
        print(f"Built {count:,} points in {finished - started:.1f} s, generating them included")
        print(f"Peak private memory (RssAnon): {format_quantity(peak.bytes, 'B')} with memory={options.memory}")
        size = path.stat().st_size
        print(f"File: {format_quantity(size, 'B')}", flush=True)
        queries = np.random.default_rng(SEED + 1).random((QUERY_COUNT, 3))
        with index:
            if len(index) != count or not streams.match_linear_scan(
                index.query(queries, 10), streams.generate_chunks(count, SEED, np.float32), queries
            ):
                raise SystemExit("The index differs from a linear scan.")
        print(f"{QUERY_COUNT} queries for 10 neighbors equal a linear scan ({time.perf_counter() - finished:.1f} s)")
        if options.compare:
            path.unlink()
            io_seconds = streams.time_equivalent_io(
                streams.generate_chunks(count, SEED, np.float32), size, Path(directory)
            )
            print(f"Equivalent I/O: {io_seconds:.1f} s, ratio {(finished - started) / io_seconds:.2f}")


if __name__ == "__main__":
    main()
