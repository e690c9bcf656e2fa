"""Time kdstore.dask against one native index, and count the shards that a query searches."""

import argparse
import logging
import tempfile
import time
from pathlib import Path

import dask
import dask.array as da
import numpy as np
import psutil
from distributed import Client, LocalCluster

import kdstore
import kdstore.dask

K = 10
BLOCK_COUNT = 8


def time_call(function, *args, **options):
    """Return the best time of two runs, to exclude loading the kernels, and the result."""
    seconds = []
    for _ in range(2):
        start = time.perf_counter()
        result = function(*args, **options)
        seconds.append(time.perf_counter() - start)
    return min(seconds), result


def scatter_array(client, values):
    """Copy `values` into the workers' memory, since the native call has its input in memory too."""
    blocks = np.array_split(values, BLOCK_COUNT)
    futures = client.scatter(blocks, hash=False)
    return da.concatenate([da.from_delayed(f, block.shape, block.dtype) for f, block in zip(futures, blocks)])


def run_dask_query(index, queries):
    return dask.compute(*kdstore.dask.query(index, queries, K))


def measure_index(client, directory, count, shards, workers):
    rng = np.random.default_rng(0)
    points, queries = rng.random((count, 3)), rng.random((max(count // 10, BLOCK_COUNT), 3))
    lazy_points, lazy_queries = scatter_array(client, points), scatter_array(client, queries)

    def report(task, native, seconds):
        print(f"| {count:,} | {task} | {native * 1e3:,.1f} | {seconds * 1e3:,.1f} | {seconds / native:.1f}x |")

    native, single = time_call(kdstore.build, directory / "single.h5", points, overwrite=True, workers=workers)
    seconds, sharded = time_call(kdstore.dask.build, directory / "shards", lazy_points, shards=shards, overwrite=True)
    report(f"build, {shards} shards", native, seconds)
    native, expected = time_call(single.query, queries, K, workers=workers)
    for name, index in ("one file", single), (f"{shards} shards", sharded):
        seconds, actual = time_call(run_dask_query, index, lazy_queries)
        np.testing.assert_array_equal(actual, expected)
        report(f"{len(queries):,} queries, k={K}, {name}", native, seconds)
    return {k: sharded.shards_touched(queries[:20_000], k) for k in (1, K, 100)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--points", type=int, nargs="+", default=[10_000, 4_000_000])
    parser.add_argument("--shards", type=int, default=8)
    parser.add_argument("--workers", type=int, default=min(psutil.cpu_count(), 2))
    args = parser.parse_args()
    cluster = LocalCluster(
        n_workers=args.workers,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
    )
    logging.getLogger("distributed.shuffle").setLevel(logging.ERROR)  # it reports every shuffle as a warning
    with tempfile.TemporaryDirectory() as directory, cluster, Client(cluster) as client:
        print(f"Uniform points in 3-d; {args.workers} worker processes against as many native threads.\n")
        print("| Points | Task | Native, ms | Dask, ms | Ratio |\n|--:|---|--:|--:|--:|")
        touched = {n: measure_index(client, Path(directory), n, args.shards, args.workers) for n in args.points}
    print(f"\n| Points | k | Mean shards touched, of {args.shards} | Most |\n|--:|--:|--:|--:|")
    for count, by_k in touched.items():
        for k, shard_counts in by_k.items():
            print(f"| {count:,} | {k} | {shard_counts.mean():.3f} | {shard_counts.max()} |")


if __name__ == "__main__":
    main()
