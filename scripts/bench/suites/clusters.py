"""The `clusters` suite: DBSCAN against scikit-learn and the `dbscan` package, on all cores.

The baselines have no persistent index, so each of their calls builds one. The "Build and cluster" rows
include kdstore's build. On a sphere the baselines get unit vectors and a chord length, their fastest input.
"""

import functools
import math

import numpy as np
from sklearn.cluster import DBSCAN

import kdstore

from .. import datasets, isolation, timing, workloads
from ..baseline_trees import SKLEARN
from ..datasets import EARTH_RADIUS, Dataset, compute_radius_for_count
from ..runner import Runner

type ClusterResult = tuple[float, np.ndarray, np.ndarray]  # seconds, labels, and which points are core points
_DBSCAN_PACKAGE = "dbscan"


def run_clusters_suite(runner: Runner) -> None:
    lidar = datasets.load_lidar(runner)
    # The coordinates are multiples of 0.25 mm, so no pair is at exactly these radii.
    _measure_clustering(lidar, 0.10001, 10)
    _measure_clustering(lidar, 0.05001, 1)
    _measure_clustering(lidar, 0.50001, 100, is_dense=True)
    cities = datasets.load_cities(runner)[0]
    _measure_clustering(cities, 10, 5)
    _measure_clustering(cities, 50, 20)
    # Clusters percolate at this radius.
    _measure_clustering(datasets.make_uniform(runner, 500_000), compute_radius_for_count(runner, 500_000, 2.7), 1)
    _measure_clustering(datasets.make_uniform(runner, 500_000, 2), 2 / math.sqrt(runner.scale_count(500_000)), 12)
    _measure_clustering(datasets.make_uniform(runner, 100_000, 5), 1.1 / runner.scale_count(100_000) ** 0.2, 8)
    _measure_clustering(datasets.make_clustered(runner, 1_000_000), 0.005, 10, is_dense=True)
    _measure_clustering(Dataset(runner, "Track 2-D", lambda: workloads.generate_gps_track(runner)[1]), 15, 5)
    r = compute_radius_for_count(runner, isolation.HUGE_POINT_COUNT, 5)
    job = functools.partial(kdstore.Index.cluster, r=r, min_samples=6)
    isolation.measure_on_huge_index(runner, "Cluster", job, functools.partial(_check_sampled_labels, r, 6))


def _measure_clustering(dataset: Dataset, r: float, min_samples: int, *, is_dense: bool = False) -> None:
    """scikit-learn is skipped if `is_dense`, since it would hold every pair in memory."""
    runner, title = dataset.runner, f"{dataset.name}, r={r:.2g}, min_samples={min_samples}"
    names = f"Cluster: {title}", f"Build and cluster: {title}", f"Cluster: {title}, beside {SKLEARN}"
    if not any(map(runner.is_selected, names)):
        return
    points, index, threads = dataset.points, dataset.index, max(runner.thread_counts)
    cartesian_points, chord = points, r
    if index.space == "latlon":
        cartesian_points, chord = datasets.to_unit_vectors(points), 2 * math.sin(r / EARTH_RADIUS / 2)

    def cluster(is_built: bool) -> np.ndarray:
        target_index = index if is_built else kdstore.build(None, points, space=index.space, workers=threads)
        return target_index.cluster(r, min_samples, workers=threads)

    with timing.limit_cores(threads):
        baseline_results = {}
        if runner.with_baselines:
            baseline_results[_DBSCAN_PACKAGE] = isolation.run_in_new_process(
                _time_dbscan_package, cartesian_points, chord, min_samples
            )
        if runner.with_baselines and runner.is_selected(names[2]) and not is_dense:
            seconds, model = timing.time_call(
                DBSCAN(chord, min_samples=min_samples, n_jobs=threads).fit, cartesian_points
            )
            baseline_results[SKLEARN] = seconds, model.labels_, model.core_sample_indices_
        for baseline, (_, labels, core_points) in baseline_results.items():
            match = _match_clusters if baseline == SKLEARN else _match_clusters_approximately
            if not match(cluster(True), labels, core_points):
                raise SystemExit(f"{names[0]}: kdstore and {baseline} return different results")
        search_seconds, build_seconds = (
            timing.time_contenders(cluster, runner.levels, {}, is_built, print)[0] for is_built in (True, False)
        )
    timing.set_cpu_level(runner.levels[0])
    rows = [
        (search_seconds, _DBSCAN_PACKAGE, 2),
        (build_seconds, _DBSCAN_PACKAGE, None),
        *[(search_seconds, SKLEARN, 30)] * (not is_dense),
    ]
    for name, (seconds_by_level, baseline, target) in zip(names, rows):
        for level, seconds in seconds_by_level.items():
            baselines = {baseline: baseline_results[baseline][0]} if baseline in baseline_results else {}
            runner.record_row(name, seconds, threads, level, peers=baselines, target=target)


def _time_dbscan_package(points: np.ndarray, r: float, min_samples: int) -> ClusterResult:
    """Run this in a subprocess: the package's threads poll until exit, which would slow every later row."""
    import dbscan

    runs = [timing.time_call(lambda _: dbscan.DBSCAN(points, r, min_samples)) for _ in range(4)]
    return min(seconds for seconds, _ in runs), *runs[0][1]


def _match_clusters(actual: np.ndarray, expected: np.ndarray, core_points: np.ndarray) -> bool:
    """Ignore which of two clusters a border point joins."""
    return np.array_equal(actual[core_points], expected[core_points]) and np.array_equal(actual < 0, expected < 0)


def _match_clusters_approximately(actual: np.ndarray, expected: np.ndarray, core_points: np.ndarray) -> bool:
    """In three dimensions or more, dbscan 1.0.0 misses a few pairs, which splits clusters and adds noise."""
    is_refinement = len(np.unique(actual[core_points] << 32 | expected[core_points])) == len(
        np.unique(expected[core_points])
    )
    return is_refinement and (actual[expected >= 0] >= 0).all() and np.mean(expected < 0) - np.mean(actual < 0) < 0.03


def _check_sampled_labels(r: float, min_samples: int, index: kdstore.Index, labels: np.ndarray) -> bool:
    """Check that sampled points have the label of the core points within `r`, or are noise if none is."""
    for point_id in range(0, len(index), len(index) // 200):
        neighbor_ids = index.query_radius(index.points(point_id), r).ids
        core_points = neighbor_ids[index.count_radius(index.points(neighbor_ids), r) >= min_samples]
        expected = labels[core_points if point_id in core_points else core_points[:1]]
        if (labels[point_id] != expected).any() or (labels[point_id] < 0) != (len(core_points) == 0):
            return False
    return True
