"""Jobs that each run in a new process. Imports are local, because they are part of the measurement."""

import json
import os
import sys
import time
from typing import Any

from . import os_counters

type Measurements = dict[str, Any]
CENTER = [0.5, 0.5, 0.5]


def _load_index(library: str, path: str) -> Any:
    if library == "kdstore":
        import kdstore

        return kdstore.open(path)
    if library == "joblib":
        import joblib

        return joblib.load(path, mmap_mode="r")
    import pickle

    with open(path, "rb") as file:
        return pickle.load(file)


def measure_first_query(library: str, path: str) -> Measurements:
    index = _load_index(library, path)
    _, ids = index.query([CENTER], 10)
    # Timed here, to exclude the time that a baseline takes to free its tree.
    return {"ids": ids[0].tolist(), "returned": time.monotonic(), "private": os_counters.get_private_bytes()}


def measure_cold_queries(library: str, path: str, count: int) -> Measurements:
    import numpy as np

    queries = np.random.default_rng(0).random((count, 1, 3))
    os_counters.evict_from_page_cache(path)
    start = os_counters.get_bytes_read()
    index = _load_index(library, path)
    index.query([CENTER], 10)
    first = os_counters.get_bytes_read()
    for query in queries:
        index.query(query, 10)
    return {"first": first - start, "later": (os_counters.get_bytes_read() - first) / count}


def measure_cold_rows(path: str, count: int) -> Measurements:
    """Return the mean bytes read by a query for five neighbors, and per column of their rows."""
    import numpy as np

    import kdstore

    os_counters.evict_from_page_cache(path)
    index, reads = kdstore.open(path), []
    for query in np.random.default_rng(0).random((1 + count, 3)):
        start = os_counters.get_bytes_read()
        ids = index.query(query, 5).ids
        after_query = os_counters.get_bytes_read()
        index.table(ids)
        reads.append((after_query - start, (os_counters.get_bytes_read() - after_query) / len(index.columns)))
    return dict(zip(("query", "column"), np.mean(reads[1:], axis=0)))  # the first may also read modules


def measure_cold_sequential_read(name: str, path: str, count: int, warmup_path: str) -> Measurements:
    """The job runs first on the small index at `warmup_path`, to load its code."""
    import numpy as np

    import kdstore

    queries = np.random.default_rng(0).random((count, 3))
    job = {
        "nearest": lambda index: index.query(queries, 10),
        "box": lambda index: index.query_box([0, 0, 0], [0.5, 1, 1]),
        "preload": lambda index: index.preload(),
    }[name]
    job(kdstore.open(warmup_path))
    os_counters.evict_from_page_cache(path)
    index = kdstore.open(path)
    read, started = os_counters.get_bytes_read(), time.perf_counter()
    job(index)
    return {"seconds": time.perf_counter() - started, "read": os_counters.get_bytes_read() - read}


def measure_first_call(directory: str, setup: str, call: str) -> Measurements:
    """Return how much longer the first execution of `call` takes than the second."""
    os.chdir(directory)
    namespace: dict[str, Any] = {}
    exec(setup, namespace)
    seconds = []
    for _ in range(2):
        started = time.perf_counter()
        exec(call, namespace)
        seconds.append(time.perf_counter() - started)
    return {"wait": max(0, seconds[0] - seconds[1])}


def _run_worker(index: Any, seed: int, count: int, barrier: Any) -> tuple[int, int]:
    import numpy as np
    import psutil

    rng = np.random.default_rng(seed)
    barrier.wait(120)  # so that each task runs in a separate process
    with os_counters.PeakMemory() as peak:
        for _ in range(10):
            index.query(rng.random((count // 10, 3)), 10, workers=1)
    barrier.wait(120)
    # PSS divides each page among the processes that map it, so its sum is the memory used.
    mapped_bytes = sum(area.pss for area in psutil.Process().memory_maps() if area.path == str(index.path))
    barrier.wait(120)
    return peak.bytes, mapped_bytes


def measure_worker_memory(path: str, workers: int, count: int) -> Measurements:
    import multiprocessing

    import kdstore

    index, context = kdstore.open(path), multiprocessing.get_context("spawn")
    with context.Manager() as manager, context.Pool(workers) as pool:
        barrier = manager.Barrier(workers)
        peaks, mapped_sizes = zip(
            *pool.starmap(_run_worker, [(index, seed, count, barrier) for seed in range(workers)], 1)
        )
    return {"private": max(peaks), "mapped": sum(mapped_sizes)}


def measure_streamed_build(path: str, count: int, seed: int, memory: str, heap_limit: int | None) -> Measurements:
    import resource

    if heap_limit:
        resource.setrlimit(resource.RLIMIT_DATA, (heap_limit, heap_limit))
    import kdstore

    from .streams import generate_chunks

    started = time.perf_counter()
    with os_counters.PeakMemory() as peak:
        kdstore.build(path, generate_chunks(count, seed), memory=memory, overwrite=True)
    return {"seconds": time.perf_counter() - started, "private": peak.bytes}


def build_with_scipy(source: str, path: str, is_tuned: bool) -> Measurements:
    import pandas as pd
    from scipy.spatial import cKDTree

    points = pd.read_csv(source, engine="pyarrow" if is_tuned else "c")[["x", "y", "z"]].to_numpy()
    os_counters.pickle_and_sync(cKDTree(points, balanced_tree=not is_tuned, compact_nodes=not is_tuned), path)
    return {}


def query_with_scipy(path: str, source: str, output: str, is_tuned: bool) -> Measurements:
    """Write the same fields as `kdstore nearest`."""
    import pandas as pd

    tree = _load_index("pickle", path)
    queries = pd.read_csv(source, engine="pyarrow" if is_tuned else "c")[["x", "y", "z"]].to_numpy()
    distances, ids = tree.query(queries, workers=-1)
    fields = {"query": range(len(ids)), "rank": 1, "id": ids, "distance": distances}
    table = pd.DataFrame(fields | dict(zip("xyz", tree.data[ids].T)))
    if is_tuned:
        import pyarrow.csv

        pyarrow.csv.write_csv(pyarrow.Table.from_pandas(table), output)
    else:
        table.to_csv(output, index=False)
    return {}


if __name__ == "__main__":
    measurements = globals()[sys.argv[1]](*json.loads(sys.argv[2]))
    print(json.dumps({"returned": time.monotonic()} | measurements))
