"""The `cli` suite: commands timed from launch to exit, against the scripts that they replace."""

import functools
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

from .. import contenders, os_counters
from ..processes import run_probe, run_python
from ..runner import Runner
from ..timing import make_contender

# The tuned script reads and writes CSV through pyarrow, and builds SciPy's unbalanced tree.
_SCRIPTS = {"pandas + SciPy + pickle": False, "the same with pyarrow and an unbalanced tree": True}


def run_cli_suite(runner: Runner) -> None:
    index_path = runner.working_directory / "points.h5"

    @functools.cache
    def write_csv(name: str, nominal_count: int) -> Path:
        run_python("-c", "import pandas, pyarrow.csv, scipy.spatial")  # the scripts get cached bytecode too
        path = runner.working_directory / f"{name}.csv"
        values = runner.make_rng(name).uniform(0, 1000, (3, runner.scale_count(nominal_count)))
        pyarrow.csv.write_csv(pa.table(dict(zip("xyz", values.round(6)))), path)
        os_counters.evict_from_page_cache(path)
        os_counters.read_sequentially(path)  # in the page cache, with nothing left to write back
        return path

    def run_build(source: Path) -> None:
        run_python("-m", "kdstore", "build", source, "-o", index_path, "--overwrite")

    def run_nearest(source: Path) -> Path:
        output = runner.working_directory / "kdstore.csv"
        output.unlink(missing_ok=True)
        run_python("-m", "kdstore", "nearest", index_path, "--from", source, "-k", "1", "-o", output)
        return output

    def run_script_build(is_tuned: bool, source: Path) -> None:
        run_probe("build_with_scipy", source, runner.working_directory / f"{is_tuned}.pickle", is_tuned)

    def run_script_nearest(is_tuned: bool, source: Path) -> Path:
        run_probe(
            "query_with_scipy",
            runner.working_directory / f"{is_tuned}.pickle",
            source,
            runner.working_directory / "script.csv",
            is_tuned,
        )
        return runner.working_directory / "script.csv"

    def prepare_queries(is_tuned: bool) -> Path:
        if not index_path.exists():
            run_build(prepare_points())
        if runner.with_baselines and not (runner.working_directory / f"{is_tuned}.pickle").exists():
            run_script_build(is_tuned, prepare_points())
        return write_csv("queries", 1_000_000)

    prepare_points = functools.partial(write_csv, "points", 10_000_000)
    for script, is_tuned in _SCRIPTS.items():
        suffix = f"against the {'tuned' if is_tuned else 'usual'} script"
        for name, run_command, run_script, get_inputs, match in [
            ("kdstore build, 10M rows of CSV", run_build, run_script_build, prepare_points, None),
            (
                "kdstore nearest, 1M rows of CSV",
                run_nearest,
                run_script_nearest,
                functools.partial(prepare_queries, is_tuned),
                _match_outputs,
            ),
        ]:
            baselines = {script: make_contender(functools.partial(run_script, is_tuned))}
            runner.compare_timings(
                f"{name}, {suffix}",
                make_contender(run_command),
                baselines,
                get_inputs,
                match=match,
                threads=runner.all_cores,
                target=3,
            )


def _match_outputs(*outputs: Path) -> bool:
    tables = map(pyarrow.csv.read_csv, outputs)
    return contenders.match_neighbors(*([np.asarray(t["distance"]), np.asarray(t["id"])] for t in tables))
