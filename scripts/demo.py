"""Index the airports in the airportsdata package, then search the file from several processes."""

import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from importlib.resources import files
from pathlib import Path

import numpy as np

import kdstore

LOCATIONS = {
    "the Matterhorn": (45.9763, 7.6586),
    "Machu Picchu": (-13.1631, -72.5450),
    "the date line in Fiji": (-16.8, 180.0),
}
BATCH_SIZE = 1_000_000  # far above the size at which a search uses multiple threads


def describe_nearest(index: kdstore.Index, location: str) -> str:
    """Describe the three nearest airports that have an IATA code."""
    km, ids = index.where("iata", ">=", "A").query(LOCATIONS[location], k=3)
    rows = zip(km, *(index.take(ids, column) for column in ("iata", "name", "country")))
    lines = [f"  {distance:7.1f} km  {code}  {name} ({country})" for distance, code, name, country in rows]
    return "\n".join([f"Nearest to {location}, from process {os.getpid()}:", *lines])


def query_random_locations(index: kdstore.Index, seed: int) -> str:
    """Find the nearest airport to each of `BATCH_SIZE` points distributed uniformly over the globe."""
    rng = np.random.default_rng(seed)
    latitudes = np.degrees(np.arcsin(rng.uniform(-1, 1, BATCH_SIZE)))
    queries = np.column_stack([latitudes, rng.uniform(-180, 180, BATCH_SIZE)])
    started = time.perf_counter()
    km, ids = index.query(queries)
    seconds = time.perf_counter() - started
    farthest = km.argmax()
    return (
        f"Process {os.getpid()}: {BATCH_SIZE:,} places in {seconds:.2f} s. The most remote is "
        f"{km.max():,.0f} km from {index.take(ids[farthest], 'name')[0]}."
    )


def main() -> None:
    airports = kdstore.read_points(str(files("airportsdata") / "airports.csv"))
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "airports.h5")
        with kdstore.build(path, airports) as index:
            print(f"Indexed {len(index):,} airports in {path.name} ({path.stat().st_size / 1e6:.1f} MB).\n")

            # Each worker is sent only the path and the build id, and maps the same file.
            with ProcessPoolExecutor(len(LOCATIONS), multiprocessing.get_context("spawn")) as pool:
                indexes = [index] * len(LOCATIONS)
                print(*pool.map(describe_nearest, indexes, LOCATIONS), sep="\n\n", end="\n\n", flush=True)
                print("Random places on Earth, in large batches:")
                print(*pool.map(query_random_locations, indexes, range(len(LOCATIONS))), sep="\n")


if __name__ == "__main__":
    main()
