"""The `shapes` suite: normals against pgeof, and covariances against the plain search.

pgeof has no persistent index and no thread parameter, so normals are timed on all cores, and the "Build and
normals" rows include kdstore's build. Coordinates are near zero, since pgeof's k-nearest search takes only
float32.
"""

import functools
from typing import Any

import numpy as np
import pgeof

import kdstore

from .. import contenders, datasets, isolation, workloads
from ..datasets import Dataset, compute_radius_for_count
from ..runner import Runner
from ..timing import Call, Contender, make_contender

_MAX_NEIGHBORS = 1000  # more than any radius here contains
_SEARCH_ONLY = "kdstore's search alone"


def run_shapes_suite(runner: Runner) -> None:
    radius_scale = max(1, 1 / runner.scale) ** 0.5
    lidar = Dataset(runner, "LiDAR", lambda: workloads.load_lidar(runner)[0])
    mesh = Dataset(runner, "Surface of 100k", lambda: workloads.generate_mesh(runner)[1])
    uniform = datasets.make_uniform(runner, 500_000)
    for dataset, k_values, r in [
        (lidar, (10, 30), 0.10001 * radius_scale),
        (mesh, (20,), 0.03 * radius_scale),
        (uniform, (10,), compute_radius_for_count(runner, 500_000, 20)),
    ]:
        for k in k_values:
            _measure_normals(
                dataset, f"k={k}", {"k": k}, {"pgeof": make_contender(functools.partial(_compute_pgeof_knn_normals, k))}
            )
        baselines = {"pgeof": make_contender(functools.partial(_compute_pgeof_radius_normals, r))}
        _measure_normals(dataset, f"r={r:.2g}", {"r": r}, baselines)
        _measure_covariances(dataset, k_values, r)
    _measure_covariances(datasets.load_cities(runner)[0], (10,), 20)
    _measure_covariances(datasets.load_depth_scan(runner), (16,), 0.005 * radius_scale)
    job = functools.partial(kdstore.Index.normals, k=10)
    isolation.measure_on_huge_index(runner, "Normals", job, _check_sampled_normals)


def _measure_normals(
    dataset: Dataset, title: str, neighborhood: dict[str, Any], baselines: dict[str, Contender]
) -> None:
    def prepare_normals(threads: int) -> Call:
        index = dataset.index
        return lambda _: index.normals(**neighborhood, workers=threads)

    def prepare_build_and_normals(threads: int) -> Call:
        return lambda inputs: kdstore.build(None, inputs.points, workers=threads).normals(
            **neighborhood, workers=threads
        )

    runner = dataset.runner
    for name, prepare, target in [
        ("Normals", prepare_normals, 3),
        ("Build and normals", prepare_build_and_normals, None),
    ]:
        options = {"match": _match_normals, "threads": runner.all_cores, "target": target}
        runner.compare_timings(
            f"{name}: {dataset.name}, {title}",
            Contender(prepare),
            baselines,
            lambda: _UnsampledPoints(dataset),
            **options,
        )


class _UnsampledPoints:
    """The inputs of a row. If they were an array, baselines would be shortlisted on samples of them."""

    def __init__(self, dataset: Dataset) -> None:
        self.points, self.float32_points = dataset.points, dataset.points.astype(np.float32)


def _compute_pgeof_knn_normals(k: int, inputs: _UnsampledPoints) -> np.ndarray:
    ids = pgeof.knn_search(inputs.float32_points, inputs.float32_points, k)[0]
    starts = np.arange(0, ids.size + 1, k, dtype=np.uint32)
    return pgeof.compute_features(inputs.float32_points, ids.reshape(-1), starts)[:, 4:7]


def _compute_pgeof_radius_normals(r: float, inputs: _UnsampledPoints) -> np.ndarray:
    features = [pgeof.EFeatureID.Normal_x, pgeof.EFeatureID.Normal_y, pgeof.EFeatureID.Normal_z]
    return pgeof.compute_features_selected(inputs.float32_points, r, _MAX_NEIGHBORS, features)


def _match_normals(actual: np.ndarray, expected: np.ndarray) -> bool:
    """Match 99% of the normals up to sign, since float32 changes some neighborhoods."""
    cosines = np.abs((actual * expected).sum(axis=1))[~np.isnan(actual[:, 0])]
    return bool(np.mean(cosines > 0.999) > 0.99)


def _measure_covariances(dataset: Dataset, k_values: tuple[int, ...], r: float) -> None:
    def compare(title: str, neighborhood: dict[str, Any], plain_search: Contender, distribution: str | None) -> None:
        make_queries = (
            functools.partial(dataset.generate_queries, distribution, 200_000) if distribution else lambda: None
        )
        subject = Contender(
            contenders.bind_index_method(dataset, "covariances", **neighborhood).prepare, lambda result: result.counts
        )
        name = f"Covariances: {dataset.name}, {title}"
        options = {"is_self_comparison": True, "target": 1 / 1.5}
        dataset.runner.compare_timings(
            name, subject, {_SEARCH_ONLY: plain_search}, make_queries, match=np.array_equal, **options
        )

    def count_neighbors(result: Any) -> np.ndarray:
        return np.isfinite(result.distances).sum(axis=1)

    def bind_self_query(search: Contender, normalize: Call) -> Contender:
        return Contender(contenders.wrap_call(search, lambda call, _: call(dataset.points)).prepare, normalize)

    for k in k_values:
        nearest = contenders.bind_index_method(dataset, "query", k)
        compare(f"itself, k={k}", {"k": k}, bind_self_query(nearest, count_neighbors), None)
        if dataset.name != "Cities":  # queries near a pole could have invalid latitudes
            compare(f"200k near, k={k}", {"k": k}, Contender(nearest.prepare, count_neighbors), "near")
    radius_search = bind_self_query(
        contenders.bind_index_method(dataset, "query_radius", r), lambda hits: np.diff(hits.offsets)
    )
    compare(f"itself, r={r:.2g}", {"r": r}, radius_search, None)


def _check_sampled_normals(index: kdstore.Index, normals: np.ndarray) -> bool:
    ids = np.arange(0, len(index), len(index) // 200)
    groups = index.points(index.query(index.points(ids), 10).ids)
    groups -= groups.mean(axis=1, keepdims=True)
    return _match_normals(normals[ids], np.linalg.eigh(groups.mT @ groups)[1][:, :, 0])
