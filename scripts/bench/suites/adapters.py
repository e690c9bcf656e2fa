"""The `adapters` suite: each adapter class against the class that it replaces, and the native call."""

import functools
import math
from typing import Any

import numpy as np
import sklearn.neighbors
import xarray as xr

import kdstore
import kdstore.scipy
import kdstore.sklearn
import kdstore.xarray

from .. import contenders, datasets
from ..baseline_trees import SCIPY_VARIANTS, SKLEARN, UNBALANCED
from ..datasets import (
    Dataset,
    compute_radius_for_count,
    format_count,
    get_labels,
    make_labeled_dataset,
    to_unit_vectors,
)
from ..runner import Runner
from ..timing import Contender

_MAX_OVERHEAD = 1.15


def run_adapters_suite(runner: Runner) -> None:
    for nominal_count, query_count in [(10_000, 10_000), (500_000, 50_000)]:
        _measure_searches(
            make_labeled_dataset(runner, nominal_count),
            query_count,
            compute_radius_for_count(runner, nominal_count, 20),
        )
    for nominal_count in (10_000, 100_000):
        _measure_fit_and_search(
            make_labeled_dataset(runner, nominal_count), compute_radius_for_count(runner, nominal_count, 20)
        )
    _measure_curvilinear_grid(runner, 1_000_000, 100_000)


def _measure_searches(dataset: Dataset, query_count: int, r: float) -> None:
    runner, title = dataset.runner, f"{dataset.name}, {format_count(query_count)} queries"
    make_queries = functools.partial(dataset.generate_queries, "queries", query_count)
    get_tree = functools.cache(lambda: kdstore.scipy.KDTree(dataset.points))
    # The adapters keep their indexes in memory, so the native baseline does too.
    get_index = functools.cache(lambda: kdstore.build(None, dataset.points))

    def bind_estimator(module: Any, name: str, method_name: str) -> Contender:
        options = {"radius": r} if name.startswith("Radius") else {"n_neighbors": 9}
        options |= {"outlier_label": 0} if name == "RadiusNeighborsClassifier" else {}
        y = get_labels(dataset).astype(float) if name.endswith("Regressor") else get_labels(dataset)
        get_model = functools.cache(lambda: getattr(module, name)(**options).fit(dataset.points, y))
        return contenders.bind_estimator(get_model, method_name)

    def compare(name: str, subject: Contender, baselines: dict[str, Contender], match: Any, **options: Any) -> None:
        runner.compare_timings(f"{name}: {title}", subject, baselines, make_queries, match=match, **options)

    query = contenders.bind_method(get_tree, "query", 9, threads="workers")
    compare(
        "KDTree.query", query, contenders.make_knn_baselines(dataset, 9, SCIPY_VARIANTS), contenders.match_neighbors
    )
    ball_query = contenders.bind_method(get_tree, "query_ball_point", r, return_sorted=False, threads="workers")
    compare(
        "KDTree.query_ball_point",
        ball_query,
        {name: contenders.make_radius_baselines(dataset, r)[name] for name in SCIPY_VARIANTS},
        _match_id_lists,
    )
    searches = {"KDTree.query": query}
    for name, method_name, match in [
        ("NearestNeighbors", "kneighbors", contenders.match_neighbors),
        ("KNeighborsClassifier", "predict", np.array_equal),
        ("KNeighborsRegressor", "predict", np.allclose),
        ("KNeighborsTransformer", "transform", _match_graphs),
        ("RadiusNeighborsClassifier", "predict", np.array_equal),
        ("RadiusNeighborsRegressor", "predict", functools.partial(np.allclose, equal_nan=True)),
        ("RadiusNeighborsTransformer", "transform", _match_graphs),
    ]:
        subject = bind_estimator(kdstore.sklearn, name, method_name)
        compare(
            f"{name}.{method_name}",
            subject,
            {SKLEARN: bind_estimator(sklearn.neighbors, name, method_name)},
            match,
            unthreaded=(SKLEARN,),
        )
        if method_name == "kneighbors":
            searches[f"{name}.{method_name}"] = subject
    native = {"kdstore's own query": contenders.bind_method(get_index, "query", 9, threads="workers")}
    for name, subject in searches.items():
        compare(
            f"Overhead of {name}",
            subject,
            native,
            contenders.match_neighbors,
            is_self_comparison=True,
            target=1 / _MAX_OVERHEAD,
        )


def _measure_fit_and_search(dataset: Dataset, r: float) -> None:
    """Time calls that fit and search at once. A sample would be a different workload, so none is taken."""

    def bind_job(call: Any, module: Any) -> Contender:
        return Contender(lambda threads: lambda _: call(module, dataset.points, threads))

    for name, call, match in [
        (
            "LocalOutlierFactor.fit",
            lambda module, X, n_jobs: module.LocalOutlierFactor(n_jobs=n_jobs).fit(X).negative_outlier_factor_,
            np.allclose,
        ),
        (
            "kneighbors_graph",
            lambda module, X, n_jobs: module.kneighbors_graph(X, 9, mode="distance", n_jobs=n_jobs),
            _match_graphs,
        ),
        (
            "radius_neighbors_graph",
            lambda module, X, n_jobs: module.radius_neighbors_graph(X, r, mode="distance", n_jobs=n_jobs),
            _match_graphs,
        ),
    ]:
        subject, baselines = bind_job(call, kdstore.sklearn), {SKLEARN: bind_job(call, sklearn.neighbors)}
        dataset.runner.compare_timings(
            f"{name}: {dataset.name}", subject, baselines, match=match, unthreaded=(SKLEARN,)
        )


def _measure_curvilinear_grid(runner: Runner, cell_count: int, query_count: int) -> None:
    """xarray's tree is Euclidean, so it needs unit vectors to select the same cells."""
    side, dims = math.isqrt(runner.scale_count(cell_count)), ("j", "i")
    rows, columns = np.mgrid[:side, :side] / side
    lat = (160 * rows - 80) + 8 * np.sin(2 * np.pi * columns)
    lon = (360 * columns + 30 * rows**2) % 360
    grid = xr.DataArray(np.arange(side * side).reshape(side, side), dims=dims)

    def select_with_kdstore(threads: int, queries: np.ndarray) -> np.ndarray:
        located = grid.assign_coords(
            lat=(dims, lat, {"units": "degrees_north"}), lon=(dims, lon, {"units": "degrees_east"})
        )
        indexed = located.set_xindex(("lat", "lon"), kdstore.xarray.LatLonIndex, workers=threads)
        labels = {name: xr.Variable("query", axis) for name, axis in zip(("lat", "lon"), queries.T)}
        return indexed.sel(labels, method="nearest").values

    def select_with_xarray(queries: np.ndarray) -> np.ndarray:
        vectors = to_unit_vectors(np.column_stack([lat.ravel(), lon.ravel()]))
        located = grid.assign_coords({name: (dims, axis.reshape(side, side)) for name, axis in zip("xyz", vectors.T)})
        indexed = located.set_xindex(tuple("xyz"), xr.indexes.NDPointIndex, balanced_tree=False, compact_nodes=False)
        labels = {name: xr.Variable("query", axis) for name, axis in zip("xyz", to_unit_vectors(queries).T)}
        return indexed.sel(labels, method="nearest").values

    runner.compare_timings(
        f"xarray, index and select: curvilinear grid of {format_count(cell_count)}, {format_count(query_count)} places",
        Contender(lambda threads: lambda inputs: select_with_kdstore(threads, *inputs)),
        {f"NDPointIndex, {UNBALANCED}": Contender(lambda _: lambda inputs: select_with_xarray(*inputs))},
        lambda: [datasets.generate_sphere_points(runner, query_count)],
        match=np.array_equal,
    )


def _match_graphs(actual: Any, expected: Any) -> bool:
    return abs(actual - expected).max() < 1e-12


def _match_id_lists(actual: Any, expected: Any) -> bool:
    return list(map(sorted, actual)) == list(map(sorted, expected))
