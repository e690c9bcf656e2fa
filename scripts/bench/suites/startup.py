"""The `startup` suite: the costs of a new process, with a new install and an empty home directory."""

import functools
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import joblib
import numpy as np

import kdstore

from .. import datasets, documented_calls, os_counters
from ..baseline_trees import BUILDERS, PYKDTREE, SCIPY, SKLEARN, UNBALANCED
from ..datasets import format_count
from ..processes import run_probe, run_python
from ..runner import Runner
from ..timing import Contender, make_contender, time_call

_REPEATS = 3
_LOADERS = {"SciPy, unpickled": "pickle", "scikit-learn, mapped by joblib": "joblib"}
_SCRIPT = """
import numpy as np
{0}
points, queries = np.random.default_rng({seed}).random((2, {count}, 3))
distances, ids = {1}
print(ids.sum())
"""
_SCRIPT_PARTS = {
    "kdstore": ("import kdstore", "kdstore.build(None, points).query(queries, {k})"),
    SCIPY: ("from scipy.spatial import cKDTree", "cKDTree(points).query(queries, {k}, workers=-1)"),
    PYKDTREE: ("from pykdtree.kdtree import KDTree", "KDTree(points).query(queries, {k})"),
}


class _Fixtures:
    """A new install, and the same points saved by each library. Each is created on first use."""

    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        self.loaders = _LOADERS if runner.with_baselines else {}

    @functools.cached_property
    def install_environment(self) -> dict[str, str]:
        """Environment variables that select a pip install of this project and an empty home directory."""
        site, home = self.runner.working_directory / "site", self.runner.working_directory / "home"
        run_python("-m", "pip", "install", "--no-deps", "--target", site, Path(__file__).parents[3])
        home.mkdir()
        return {"PYTHONPATH": str(site), "HOME": str(home)}

    @functools.cached_property
    def small_index_path(self) -> Path:
        path = self.runner.working_directory / "small.h5"
        kdstore.build(path, datasets.make_uniform(self.runner, 100_000).points).close()
        return path

    @functools.cached_property
    def index_path(self) -> Path:
        kdstore.build(self.runner.working_directory / "kdstore", self._points).close()
        return self.runner.working_directory / "kdstore"

    @functools.cached_property
    def baseline_files(self) -> dict[str, tuple[str, Path]]:
        directory, points = self.runner.working_directory, self._points
        if self.loaders:
            with ThreadPoolExecutor() as pool:
                saved = pool.submit(
                    lambda: os_counters.pickle_and_sync(BUILDERS[UNBALANCED](points, 1), directory / "pickle")
                )
                joblib.dump(BUILDERS[SKLEARN](points, 1), directory / "joblib")
                saved.result()
            # Eviction flushes the file, so that no write-back runs during the measurements.
            os_counters.evict_from_page_cache(directory / "joblib")
        return {name: (loader, directory / loader) for name, loader in self.loaders.items()}

    @functools.cached_property
    def _points(self) -> np.ndarray:
        # Spatial order makes the baselines' trees much faster to build, and can only help their cold reads.
        points = datasets.make_uniform(self.runner, 20_000_000).points
        return points.take(datasets.argsort_by_cell(points), axis=0)


def run_startup_suite(runner: Runner) -> None:
    fixtures = _Fixtures(runner)
    for measure in (
        _measure_scripts,
        _measure_first_calls,
        _measure_first_query,
        _measure_cold_queries,
        _measure_cold_sequential_reads,
        _measure_worker_memory,
    ):
        measure(runner, fixtures)


def _measure_scripts(runner: Runner, fixtures: _Fixtures) -> None:
    def bind_script(library: str, nominal_count: int, k: int) -> Contender:
        import_statement, search_expression = _SCRIPT_PARTS[library]
        text = _SCRIPT.format(
            import_statement,
            search_expression.format(k=k),
            seed=runner.get_seed("script"),
            count=runner.scale_count(nominal_count),
        )
        return make_contender(lambda variables: run_python("-c", text, **variables))

    for nominal_count, k, pykdtree_target in [
        (1000, 1, 1 / 1.3),
        (10_000, 5, None),
        (100_000, 10, 1),
        (1_000_000, 1, 1),
    ]:
        for baseline, target in {SCIPY: 2, PYKDTREE: pykdtree_target}.items():
            runner.compare_timings(
                f"A whole script: build and query {format_count(nominal_count)} points, k={k}, against {baseline}",
                bind_script("kdstore", nominal_count, k),
                {baseline: bind_script(baseline, nominal_count, k)},
                lambda: fixtures.install_environment,
                match=str.__eq__,
                threads=runner.all_cores,
                target=target,
            )


def _measure_first_calls(runner: Runner, fixtures: _Fixtures) -> None:
    name, limit = "The worst first call, less its second", 0.1
    if not runner.is_selected(name):
        return
    documented_calls.write_inputs(runner.working_directory, runner.make_rng("calls"))
    overheads = {}
    for setup, call in documented_calls.iter_calls():
        samples = []
        while len(samples) < _REPEATS and min(samples, default=limit) > limit / 4:  # repeat only slow calls
            samples.append(
                run_probe("measure_first_call", runner.working_directory, setup, call, **fixtures.install_environment)[
                    "wait"
                ]
            )
        overheads[call] = min(samples)
    ranked = sorted(overheads, key=overheads.__getitem__, reverse=True)
    runner.record_row(name, overheads[ranked[0]], limit=limit, note=f"`{ranked[0]}`")
    for call in ranked[1:]:
        if overheads[call] > limit:
            print(f"Also over the limit, at {overheads[call]:.2f} s: {call}", file=sys.stderr)


def _measure_first_query(runner: Runner, fixtures: _Fixtures) -> None:
    time_name, memory_name = "First answer from 20M points", "First answer from 20M points: private memory"
    commands = {"kdstore nearest --at": ["nearest", "--at", "0.5,0.5,0.5", "-k", "10"], "kdstore info": ["info"]}
    if not any(map(runner.is_selected, (time_name, memory_name, *commands))):
        return

    def measure_best(loader: str, path: Path) -> dict:
        samples = [
            run_probe("measure_first_query", loader, path, **fixtures.install_environment) for _ in range(_REPEATS)
        ]
        return min(samples, key=lambda measurements: measurements["elapsed"])

    baselines = {name: measure_best(*saved) for name, saved in fixtures.baseline_files.items()}
    actual = measure_best("kdstore", fixtures.index_path)
    if any(measurements["ids"] != actual["ids"] for measurements in baselines.values()):
        raise SystemExit(f"{time_name}: the results differ")
    elapsed = {name: measurements["elapsed"] for name, measurements in baselines.items()}
    runner.record_row(time_name, actual["elapsed"], peers=elapsed, target=5)
    private = {name: measurements["private"] for name, measurements in baselines.items()}
    runner.record_row(memory_name, actual["private"], unit="B", peers=private, limit=30e6)
    for name, (command, *options) in commands.items():
        arguments = ["-m", "kdstore", command, fixtures.index_path, *options]
        samples = [
            time_call(lambda arguments: run_python(*arguments, **fixtures.install_environment), arguments)[0]
            for _ in range(_REPEATS)
        ]
        runner.record_row(name, min(samples), peers=elapsed, target=5)


def _measure_cold_queries(runner: Runner, fixtures: _Fixtures) -> None:
    rows = {
        "Cold file: read by the first query": ("first", 1e6),
        "Cold file: read by each later query": ("later", 32e3),
    }
    if not any(map(runner.is_selected, rows)):
        return
    mapped = {name: saved for name, saved in fixtures.baseline_files.items() if saved[0] == "joblib"}
    baselines = {name: run_probe("measure_cold_queries", *saved, 100) for name, saved in mapped.items()}
    actual = run_probe("measure_cold_queries", "kdstore", fixtures.index_path, 100)
    if not actual["first"]:
        raise SystemExit("A cold query read nothing from the disk: set --folder to a directory on a disk.")
    for name, (key, limit) in rows.items():
        runner.record_row(
            name,
            actual[key],
            unit="B",
            peers={baseline: measurements[key] for baseline, measurements in baselines.items()},
            limit=limit,
        )


def _measure_cold_sequential_reads(runner: Runner, fixtures: _Fixtures) -> None:
    for job, title in {"preload": "preload", "nearest": "200k queries, k=10", "box": "a box of half"}.items():
        if runner.is_selected(name := f"Cold sweep: {title}"):
            measurements = run_probe(
                "measure_cold_sequential_read",
                job,
                fixtures.index_path,
                runner.scale_count(200_000),
                fixtures.small_index_path,
            )
            os_counters.evict_from_page_cache(fixtures.index_path)
            per_byte = (
                time_call(os_counters.read_sequentially, fixtures.index_path)[0] / fixtures.index_path.stat().st_size
            )
            baselines = {"reading as many bytes in order": per_byte * measurements["read"]}
            runner.record_row(name, measurements["seconds"], peers=baselines, target=0.5)


def _measure_worker_memory(runner: Runner, fixtures: _Fixtures) -> None:
    private_name = "Eight workers: private memory of each"
    mapped_name = "Eight workers: file pages held by all together"
    if runner.is_selected(private_name) or runner.is_selected(mapped_name):
        measurements = run_probe(
            "measure_worker_memory", fixtures.index_path, 8, runner.scale_count(100_000), **fixtures.install_environment
        )
        runner.record_row(private_name, measurements["private"], unit="B", limit=25e6)
        page_aligned_size = -(-fixtures.index_path.stat().st_size // 4096) * 4096
        runner.record_row(mapped_name, measurements["mapped"], unit="B", limit=page_aligned_size)
