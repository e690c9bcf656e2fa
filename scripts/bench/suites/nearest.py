"""The `nearest` suite: k-nearest search across distributions, dimensions and sizes."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from .. import contenders, datasets
from ..baseline_trees import BRUTE_FORCE, NAPF, PYKDTREE, SCIPY, SCIPY_VARIANTS, TREE_LIBRARIES, UNBALANCED
from ..datasets import Dataset, format_count
from ..runner import Runner

# Building scikit-learn's tree on millions of points takes longer than an entire search suite, so it runs
# only on the smaller sets and on the 2M set of `seven`.
FAST_BUILDERS = (*SCIPY_VARIANTS, PYKDTREE, NAPF)


def measure_batch(
    dataset: Dataset,
    distribution: str,
    nominal_count: int,
    k_values: Iterable[int],
    baselines: Iterable[str] = TREE_LIBRARIES,
    *,
    p: float = 2,
    queries: Callable[[], np.ndarray] | None = None,
    note: str = "",
    **fields: Any,
) -> None:
    """Record one row per k. `nominal_count` is the query count, or 0 if the dataset determines it."""
    get_inputs = functools.cache(queries or (lambda: dataset.generate_queries(distribution, nominal_count)))
    count_label = f"{format_count(nominal_count)} " if nominal_count else ""
    for k in k_values:
        name = f"{dataset.name}, {count_label}{distribution}, k={k}{note}"
        if not dataset.runner.is_selected(name):
            continue
        capped_k = min(k, len(dataset.points))
        dataset.runner.compare_timings(
            name,
            contenders.bind_index_method(dataset, "query", capped_k, p=p),
            contenders.make_knn_baselines(dataset, capped_k, baselines, p),
            get_inputs,
            match=functools.partial(contenders.match_up_to_ties, dataset.points, get_inputs(), p),
            **{"target": 2, "averaged": True, **fields},
        )


def run_nearest_suite(runner: Runner) -> None:
    for measure in (
        _measure_distributions,
        _measure_real_data,
        _measure_dimensions,
        _measure_sizes,
        _measure_small_batches,
    ):
        measure(runner)


def _measure_distributions(runner: Runner) -> None:
    dataset = datasets.make_clustered(runner, 500_000)
    measure_batch(dataset, "near", 100_000, [10])
    measure_batch(dataset, "far", 10_000, [1])
    measure_batch(datasets.make_grid(runner, 250_000), "itself", 0, [10])
    measure_batch(datasets.make_duplicates(runner, 300_000), "near", 50_000, [1, 10])
    measure_batch(datasets.make_categorical(runner, 100_000, 8), "near", 10_000, [10])
    measure_batch(datasets.make_uniform(runner, 10_000, 2), "far", 10_000, [1])


def _measure_real_data(runner: Runner) -> None:
    dataset = datasets.load_lidar(runner)
    measure_batch(dataset, "itself", 0, [2])
    measure_batch(dataset, "itself shuffled", 0, [1])
    measure_batch(dataset, "near", 10_000, [100])
    dataset = datasets.load_depth_scan(runner)
    measure_batch(dataset, "itself", 0, [10])
    measure_batch(dataset, "far", 10_000, [1])
    degrees, vectors = datasets.load_cities(runner)
    for name, k, get_inputs in [
        ("100k anywhere on Earth", 1, lambda: datasets.generate_sphere_points(runner, 100_000)),
        ("itself", 10, lambda: degrees.points),
    ]:
        runner.compare_timings(
            f"Cities in degrees and km, {name}, k={k}",
            contenders.bind_index_method(degrees, "query", k),
            contenders.make_spherical_knn_baselines(vectors, k),
            get_inputs,
            match=contenders.match_neighbors,
            target=2,
            averaged=True,
        )


def _measure_dimensions(runner: Runner) -> None:
    measure_batch(datasets.make_uniform(runner, 500_000, 2), "queries", 100_000, [1, 10])
    measure_batch(datasets.make_uniform(runner, 50_000, 8, np.float32), "queries", 10_000, [10])
    brute_force_fields: dict[str, Any] = {"note": ", against brute force", "target": 1, "averaged": False}
    for dataset, distribution in [
        (datasets.make_uniform(runner, 10_000, 16), "queries"),
        (datasets.make_clustered(runner, 50_000, 16), "near"),
    ]:
        measure_batch(dataset, distribution, 10_000, [10])
        measure_batch(dataset, distribution, 10_000, [10], [BRUTE_FORCE], **brute_force_fields)
    letters, get_queries = datasets.load_letters(runner)
    measure_batch(letters, "last fifth", 0, [10], [BRUTE_FORCE], queries=get_queries, **brute_force_fields)
    measure_batch(
        datasets.make_uniform(runner, 10_000, 64, np.float32), "queries", 10_000, [10], [*TREE_LIBRARIES, BRUTE_FORCE]
    )


def _measure_sizes(runner: Runner) -> None:
    dataset = datasets.make_uniform(runner, 10_000)
    measure_batch(dataset, "queries", 10_000, [1, 10, 100])
    measure_batch(dataset, "queries", 1_000_000, [1])
    measure_batch(datasets.make_uniform(runner, 20_000, 2), "queries", 2_000, [5000])
    dataset = datasets.make_uniform(runner, 1_000_000, 3, np.float32)
    measure_batch(dataset, "queries", 10_000, [10], FAST_BUILDERS)
    measure_batch(dataset, "in spatial order", 1_000_000, [1], FAST_BUILDERS)
    measure_batch(datasets.make_uniform(runner, 20_000_000), "queries", 200_000, [1, 10], [UNBALANCED, PYKDTREE, NAPF])


def _measure_small_batches(runner: Runner) -> None:
    dataset = datasets.make_uniform(runner, 200_000)
    for k in (1, 10):
        _measure_repeated_calls(dataset, 100, k, TREE_LIBRARIES, "", 1)
        _measure_repeated_calls(dataset, 1, k, SCIPY_VARIANTS, f", against {SCIPY}", 2.5)
        _measure_repeated_calls(dataset, 1, k, [PYKDTREE, NAPF], f", against {NAPF} and {PYKDTREE}", 1)


def _measure_repeated_calls(
    dataset: Dataset, batch_size: int, k: int, names: Iterable[str], note: str, target: float
) -> None:
    """Record the mean time of one call with `batch_size` queries, over calls with different queries."""
    call_count = max(2, dataset.runner.scale_count(2000 if batch_size == 1 else 5000) // batch_size)
    baselines = {
        name: contenders.loop_over_items(contender)
        for name, contender in contenders.make_knn_baselines(dataset, k, names).items()
    }
    dataset.runner.compare_timings(
        f"{dataset.name}, {batch_size} per call, k={k}{note}",
        contenders.loop_over_items(contenders.bind_index_method(dataset, "query", k)),
        baselines,
        lambda: list(dataset.runner.make_rng("calls").random((call_count, batch_size, 3))),
        match=contenders.match_each(contenders.match_neighbors),
        threads=[1] if batch_size == 1 else None,
        calls=call_count,
        unthreaded=(*SCIPY_VARIANTS, NAPF),
        target=target,
    )
