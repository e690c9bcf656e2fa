"""The `builds` suite: building, updating and verifying, and how they scale with threads."""

import functools
import itertools
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

import kdstore

from .. import contenders, datasets, os_counters
from ..baseline_trees import BUILDERS, SCIPY_VARIANTS, SKLEARN, TREE_LIBRARIES
from ..datasets import Dataset
from ..runner import Runner
from ..timing import Contender, make_contender

_MIN_PARALLEL_EFFICIENCY = 0.9  # of perfect scaling: 1.8 times on two threads


def run_builds_suite(runner: Runner) -> None:
    for dataset, target in [
        (datasets.make_uniform(runner, 10_000), 1),
        (datasets.make_uniform(runner, 100_000), 1),
        (datasets.load_letters(runner)[0], 1),
        (datasets.load_depth_scan(runner), 1),
        (datasets.make_uniform(runner, 200_000, 8), 1),
        (datasets.load_lidar(runner), 3),
        (datasets.make_clustered(runner, 500_000), 3),
        (datasets.make_uniform(runner, 500_000, 16), 3),
        (datasets.make_grid(runner, 1_000_000), 1.5),
        (datasets.make_uniform(runner, 1_000_000, 3, np.float32), 3),
        (datasets.make_uniform(runner, 2_000_000), 3),
    ]:
        measure_build(dataset, None, target)
    measure_build(datasets.make_uniform(runner, 100_000), runner.working_directory / "built.h5", 1)
    measure_build(datasets.make_uniform(runner, 2_000_000), runner.working_directory / "built.h5", 2)
    large = datasets.make_uniform(runner, 10_000_000)
    _measure_thread_scaling(large)
    _measure_maintenance(large)


def _make_build_contender(path: Path | None) -> Contender:
    return Contender(lambda threads: lambda points: kdstore.build(path, points, overwrite=True, workers=threads))


def measure_build(dataset: Dataset, path: Path | None, target: float, names: Iterable[str] = TREE_LIBRARIES) -> None:
    def make_baseline(name: str) -> Contender:
        def build(threads: int, points: np.ndarray) -> Any:
            tree = BUILDERS[name](points, threads)
            if path:
                os_counters.pickle_and_sync(tree, path.with_suffix(".pickle"))
            return tree

        return Contender(lambda threads: functools.partial(build, threads))

    def match_trees(index: Any, tree: Any) -> bool:
        queries = dataset.generate_queries("near", 200)[:200]
        if hasattr(tree, "knn_search"):
            return contenders.match_distances(index.query(queries, 1), [np.sqrt(tree.knn_search(queries, 1)[0])])
        return contenders.match_distances(index.query(queries, 1), tree.query(queries, 1))

    # pykdtree and napf cannot be pickled.
    baselines = (
        {f"{n} + pickle": make_baseline(n) for n in (*SCIPY_VARIANTS, SKLEARN)}
        if path
        else {n: make_baseline(n) for n in names}
    )
    name = f"Build {'to a file' if path else 'in memory'}: {dataset.name}"
    dataset.runner.compare_timings(
        name, _make_build_contender(path), baselines, lambda: dataset.points, match=match_trees, target=target
    )


def _measure_thread_scaling(dataset: Dataset) -> None:
    runner = dataset.runner
    if runner.all_cores == [1]:
        return
    for name, contender, get_inputs in [
        (f"build {dataset.name}", _make_build_contender(None), lambda: dataset.points),
        (
            f"{dataset.name}, 1M queries, k=10",
            contenders.bind_index_method(dataset, "query", 10),
            lambda: dataset.generate_queries("queries", 10**6),
        ),
    ]:
        runner.compare_timings(
            f"Thread scaling: {name}",
            contender,
            {"kdstore on one thread": Contender(lambda _, contender=contender: contender.prepare(1))},  # type: ignore[misc]
            get_inputs,
            match=None,
            threads=runner.all_cores,
            is_self_comparison=True,
            target=_MIN_PARALLEL_EFFICIENCY * runner.all_cores[0],
        )


def _measure_maintenance(dataset: Dataset) -> None:
    runner, path = dataset.runner, dataset.runner.working_directory / "maintained.h5"
    size_name, verify_name, update_name = (
        f"{job}: {dataset.name}" for job in ("Bytes a point", "Verify, cold", "Update 1%")
    )
    if not any(map(runner.is_selected, (size_name, verify_name, update_name))):
        return
    point_count = len(dataset.points)
    kdstore.build(path, dataset.points).close()
    runner.record_row(size_name, path.stat().st_size / point_count, unit="B", limit=40)

    def make_cold_contender(read: Any) -> Contender:
        def call(_: object) -> None:
            os_counters.evict_from_page_cache(path)
            read(path)

        return make_contender(call)

    baselines = {"reading the file": make_cold_contender(os_counters.read_sequentially)}
    runner.compare_timings(
        verify_name, make_cold_contender(kdstore.verify), baselines, match=None, threads=runner.all_cores, target=0.5
    )

    rng, repeat_indices = runner.make_rng("update"), itertools.count()
    added_points = rng.random((point_count // 200, 3))
    # Each repeat deletes different ids.
    deleted_ids = rng.permutation(point_count)[: 20 * len(added_points)].reshape(20, -1)
    runner.compare_timings(
        update_name,
        make_contender(lambda _: kdstore.update(path, add=added_points, delete=deleted_ids[next(repeat_indices)])),
        {"a fresh kdstore build": _make_build_contender(runner.working_directory / "built.h5")},
        lambda: dataset.points,
        match=None,
        threads=runner.all_cores,
        is_self_comparison=True,
        target=1 / 1.5,
    )
