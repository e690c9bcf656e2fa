"""The `real` suite: k-nearest search and builds on realistic data."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import kdstore.scipy
import kdstore.sklearn

from .. import contenders, workloads
from ..baseline_trees import TREE_LIBRARIES
from ..datasets import Dataset
from ..runner import Runner
from ..timing import Contender
from .builds import measure_build
from .nearest import FAST_BUILDERS, measure_batch
from .searches import BATCH_FIELDS


class _Case(NamedTuple):
    points_label: str
    queries_label: str
    make_workload: Callable[[Runner], workloads.Workload]
    build_target: float | None = None  # None for no row
    interfaces: tuple[str, ...] = ()  # additional APIs, timed in float64
    libraries: tuple[str, ...] = FAST_BUILDERS


_CASES = [
    _Case("2M uniform 3-D", "200k queries", workloads.generate_uniform),  # `builds` has its build
    _Case("LiDAR", "itself", workloads.load_lidar, 3, ("query_self",)),
    _Case("LiDAR", "a shifted third", workloads.generate_registration, None, ("kdstore.scipy",)),
    _Case("Half-degree globe", "another grid", workloads.generate_regridding, 1.5, ("kdstore.scipy",)),
    _Case("300k GPS track", "150k noisy fixes", workloads.generate_gps_track, 1),
    _Case("Palette of 256", "500k pixels", workloads.generate_palette),
    _Case("100k uniform 2-D", "30k far outside", workloads.generate_distant_queries),
    _Case("Mask", "160k pixels", workloads.generate_mask, 1.5),
    _Case("Mesh of 200k", "100k on its surface", workloads.generate_mesh, 1, ("query_self",)),
    _Case("100k with 3 values an axis, 10-D", "10k queries", workloads.generate_ranks, 1, (), TREE_LIBRARIES),
    _Case("Survey of 50k, 12-D", "5k queries", workloads.generate_survey, 1, ("kdstore.sklearn",), TREE_LIBRARIES),
    _Case("Letters 16-D", "last fifth", workloads.load_letters, None, ("kdstore.sklearn",), TREE_LIBRARIES),
]


def run_real_suite(runner: Runner) -> None:
    for case in _CASES:
        get_workload = functools.cache(functools.partial(case.make_workload, runner))
        for dtype in ("float64", "float32"):
            _measure_case(runner, case, get_workload, dtype)


def _measure_case(runner: Runner, case: _Case, get_workload: Callable[[], workloads.Workload], dtype: str) -> None:
    dataset = Dataset(runner, f"{case.points_label}, {dtype}", lambda: get_workload()[0].astype(dtype))
    queries = functools.cache(lambda: np.ascontiguousarray(get_workload()[1], dtype))
    measure_batch(dataset, case.queries_label, 0, (1, 2, 8, 16), case.libraries, queries=queries)
    if dtype != "float64":
        return
    if case.build_target:
        measure_build(dataset, None, case.build_target, case.libraries)
    for interface in case.interfaces:
        for k in (1, 8):
            if interface == "query_self":
                _measure_query_self(dataset, k, case.libraries)
            else:
                name = f"{interface}: {dataset.name}, {case.queries_label}, k={k}"
                baselines = contenders.make_knn_baselines(dataset, k, case.libraries)
                runner.compare_timings(
                    name,
                    _bind_adapter(interface, dataset, k),
                    baselines,
                    queries,
                    match=contenders.match_distances,
                    **BATCH_FIELDS,
                )


def _measure_query_self(dataset: Dataset, k: int, names: tuple[str, ...]) -> None:
    """The baselines find one more neighbor, the point itself."""

    def match_without_self(actual: Any, expected: Any) -> bool:
        return contenders.match_distances(actual, [expected[0][:, 1:]])

    subject = Contender(lambda threads: lambda _: dataset.index.query_self(k, workers=threads))
    baselines = contenders.make_knn_baselines(dataset, k + 1, names)
    dataset.runner.compare_timings(
        f"query_self: {dataset.name}, k={k}",
        subject,
        baselines,
        lambda: dataset.points,
        match=match_without_self,
        **BATCH_FIELDS,
    )


def _bind_adapter(module: str, dataset: Dataset, k: int) -> Contender:
    if module == "kdstore.scipy":
        return contenders.bind_method(lambda: kdstore.scipy.KDTree(dataset.points), "query", k, threads="workers")
    return contenders.bind_estimator(
        lambda: kdstore.sklearn.NearestNeighbors(n_neighbors=k).fit(dataset.points), "kneighbors"
    )
