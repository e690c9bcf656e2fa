"""The benchmark runner: its settings, and the rows that the suites record."""

import functools
import re
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from . import results, timing
from .results import Row
from .timing import Contender

HOLDOUT_SCALE = 1.3
_UNTHREADED_SUFFIX = ", unthreaded"
type Matcher = Callable[[Any, Any], bool]


@dataclass
class Runner:
    data_directory: Path | None
    working_directory: Path
    thread_counts: list[int]
    levels: list[str]
    name_pattern: str
    holdout: bool
    scale: float
    with_baselines: bool
    json_path: Path | None
    previous_rows: list[Row]
    suite: str = ""
    rows: list[Row] = field(default_factory=list)

    def scale_count(self, nominal_count: int) -> int:
        """Scale a count. Rows are named by nominal counts, so that the main and holdout sets share names."""
        return max(200, round(nominal_count * self.scale * (HOLDOUT_SCALE if self.holdout else 1)))

    def get_seed(self, purpose: str) -> int:
        return zlib.crc32(f"{purpose} {self.holdout}".encode())

    def make_rng(self, purpose: str) -> np.random.Generator:
        return np.random.default_rng(self.get_seed(purpose))

    def is_selected(self, name: str) -> bool:
        return re.search(self.name_pattern, name) is not None

    def record_row(self, name: str, value: float, threads: int | None = None, level: str = "", **fields: Any) -> None:
        if not self.is_selected(name):
            return
        threads, level = threads or max(self.thread_counts), level or self.levels[0]
        row = Row(self.suite, name, threads, self.holdout, self.scale, value, level=level, **fields)
        if not self.with_baselines and not row.peers:
            row.peers = next(
                (old.peers for old in self.previous_rows[::-1] if old.workload_key == row.workload_key), {}
            )
        self.rows.append(row)
        print(row.format_markdown(), flush=True)
        if self.json_path and self.with_baselines:
            results.save_rows(self.json_path, self.previous_rows + self.rows)

    def compare_timings(
        self,
        name: str,
        subject: Contender,
        baselines: Mapping[str, Contender],
        make_inputs: Callable[[], Any] = lambda: None,
        *,
        match: Matcher | None,
        threads: list[int] | None = None,
        calls: int = 1,
        is_self_comparison: bool = False,
        unthreaded: tuple[str, ...] = (),
        **fields: Any,
    ) -> None:
        """Time `subject`, which is kdstore, against `baselines` at each thread count. Exit if results differ.

        `make_inputs()` is the argument of every timed call. If it is an array, baselines are shortlisted on
        samples of it. Times are divided by `calls`. With `is_self_comparison` the baseline uses kdstore too,
        so it is never skipped. The baselines in `unthreaded` also run on one thread, since starting threads
        may cost more than it saves.
        """
        if not self.is_selected(name):
            return
        inputs = make_inputs()

        def check_result(baseline: str, actual: Any, expected: Any) -> None:
            if match and not match(
                subject.normalize(actual), baselines[baseline.removesuffix(_UNTHREADED_SUFFIX)].normalize(expected)
            ):
                raise SystemExit(f"{name}: kdstore and {baseline} return different results")

        active_baselines = baselines if self.with_baselines or is_self_comparison else {}
        for thread_count in threads or self.thread_counts:
            call = subject.prepare(thread_count)
            baseline_calls = {
                baseline: contender.prepare(thread_count) for baseline, contender in active_baselines.items()
            }
            if thread_count > 1:
                baseline_calls |= {
                    baseline + _UNTHREADED_SUFFIX: active_baselines[baseline].prepare(1)
                    for baseline in unthreaded
                    if baseline in active_baselines
                }
            # A baseline that uses kdstore must run at the same CPU level.
            for levels in [[level] for level in self.levels] if is_self_comparison else [self.levels]:
                with timing.limit_cores(thread_count):
                    if isinstance(inputs, np.ndarray):
                        baseline_calls = timing.shortlist_baselines(baseline_calls, inputs)
                    seconds_by_level, baseline_seconds = timing.time_contenders(
                        call, levels, baseline_calls, inputs, check_result
                    )
                per_call = {baseline: total / calls for baseline, total in baseline_seconds.items()}
                for level, seconds in seconds_by_level.items():
                    self.record_row(name, seconds / calls, thread_count, level, peers=per_call, **fields)
            timing.set_cpu_level(self.levels[0])

    @functools.cached_property
    def all_cores(self) -> list[int]:
        return [max(self.thread_counts)]
