"""Jobs that need a separate process: libraries that leave threads running, and memory measurements."""

import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

import kdstore

from . import os_counters, streams, timing
from .datasets import format_count
from .runner import Runner

type Job = Callable[[kdstore.Index], np.ndarray]
type Check = Callable[[kdstore.Index, np.ndarray], bool]
HUGE_POINT_COUNT = 100_000_000


def run_in_new_process[Result](function: Callable[..., Result], *arguments: Any) -> Result:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def measure_on_huge_index(runner: Runner, title: str, job: Job, check: Check) -> None:
    """Record a job's time on uniform 3-D points, and its peak private memory beyond its result."""
    name = f"{title}: {format_count(HUGE_POINT_COUNT)} uniform 3-D"
    path = runner.working_directory / "huge.h5"
    memory_name = f"{name}: private memory beyond the result"
    if not (runner.is_selected(name) or runner.is_selected(memory_name)):
        return
    with timing.limit_cores(max(runner.thread_counts)):
        kdstore.build(
            path, streams.generate_chunks(runner.scale_count(HUGE_POINT_COUNT), runner.get_seed("huge")), memory="2GiB"
        ).close()
        seconds, private_bytes, is_correct = run_in_new_process(_measure_job, path, job, check)
    path.unlink()
    if not is_correct:
        raise SystemExit(f"{name}: the result differs from one computed from plain searches")
    runner.record_row(name, seconds)
    runner.record_row(memory_name, private_bytes, unit="B", limit=1e9)


def _measure_job(path: Path, job: Job, check: Check) -> tuple[float, int, bool]:
    initial_bytes, index = os_counters.get_private_bytes(), kdstore.open(path)
    with os_counters.PeakMemory() as peak:
        seconds, result = timing.time_call(job, index)
    return seconds, max(0, peak.bytes - initial_bytes - result.nbytes), check(index, result)
