"""The `large` suite: builds of 2M to 200M points in a fixed budget, and filters and updates on 100M."""

from pathlib import Path

import numpy as np

import kdstore

from .. import streams
from ..datasets import format_count
from ..processes import run_probe
from ..runner import Runner
from ..timing import limit_cores
from . import filters, updates

_MAX_HEAP_BYTES = 1 << 30
_IN_MEMORY_COUNT, _MAX_COUNT = 20_000_000, 200_000_000


def run_large_suite(runner: Runner) -> None:
    path, seed = runner.working_directory / "large.h5", runner.get_seed("large")

    def build(count: int, memory: str, heap_limit: int | None) -> dict:
        path.unlink(missing_ok=True)
        with limit_cores(max(runner.thread_counts)):
            return run_probe("measure_streamed_build", path, count, seed, memory, heap_limit)

    if runner.is_selected(name := f"Build {format_count(_IN_MEMORY_COUNT)} with room to spare"):
        runner.record_row(name, build(runner.scale_count(_IN_MEMORY_COUNT), "8GiB", None)["seconds"])
    for nominal_count in (2_000_000, _IN_MEMORY_COUNT, _MAX_COUNT):
        name, count = f"Build {format_count(nominal_count)} in 512 MiB", runner.scale_count(nominal_count)
        if not runner.is_selected(name):
            continue
        build_result = build(count, "512MiB", _MAX_HEAP_BYTES)
        _check_index(path, count, seed)
        query_result = min(
            (run_probe("measure_first_query", "kdstore", path) for _ in range(3)), key=lambda f: f["elapsed"]
        )
        size = path.stat().st_size
        path.unlink()
        baselines = {}
        if runner.with_baselines:
            baselines["moving the same bytes"] = streams.time_equivalent_io(
                streams.generate_chunks(count, seed), size, runner.working_directory
            )
        runner.record_row(
            name, build_result["seconds"], peers=baselines, target=1 / 1.5 if nominal_count == _MAX_COUNT else None
        )
        runner.record_row(f"{name}: peak private memory", build_result["private"], unit="B", limit=_MAX_HEAP_BYTES)
        runner.record_row(f"{name}: file size", size, unit="B")
        runner.record_row(f"{name}: first answer in a new process", query_result["elapsed"])
        runner.record_row(f"{name}: private memory at that answer", query_result["private"], unit="B", limit=30e6)
    filters.measure_new_views(filters.Fleet(runner, 100_000_000))
    updates.measure_small_updates(runner, 100_000_000)


def _check_index(path: Path, count: int, seed: int) -> None:
    queries = np.random.default_rng(seed + 1).random((10, 3))
    with kdstore.open(path) as index:
        if not streams.match_linear_scan(index.query(queries, 10), streams.generate_chunks(count, seed), queries):
            raise SystemExit(f"The index of {count:,} points differs from a linear scan")
