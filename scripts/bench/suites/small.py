"""The `small` suite: calls dominated by fixed overhead, and unusual ones with bad worst cases."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import sklearn.neighbors

import kdstore
import kdstore.scipy
import kdstore.sklearn

from .. import contenders, datasets
from ..baseline_trees import BUILDERS, NAPF, SCIPY_VARIANTS, SKLEARN
from ..datasets import Dataset, compute_radius_for_count, format_count
from ..runner import Matcher, Runner
from ..timing import Contender, make_contender


def run_small_suite(runner: Runner) -> None:
    for measure in (
        _measure_single_queries,
        _measure_small_builds,
        _measure_high_dimensional_radius,
        _measure_multi_output_regression,
        _measure_count_all_pairs,
        _measure_asymmetric_pairs,
    ):
        measure(runner)


def _bind_call(get_owner: Callable[[], Any], call: Callable[[Any, Any], Any], **fields: Any) -> Contender:
    """Bind `call(get_owner(), inputs)`."""
    return Contender(lambda _: functools.partial(call, get_owner()), **fields)


def _make_scipy_baselines(dataset: Dataset, call: Callable[[Any, Any], Any], **fields: Any) -> dict[str, Contender]:
    return {name: _bind_call(functools.partial(dataset.get_tree, name), call, **fields) for name in SCIPY_VARIANTS}


def _make_adapter_getter(dataset: Dataset) -> Callable[[], kdstore.scipy.cKDTree]:
    return functools.cache(lambda: kdstore.scipy.cKDTree(dataset.points))


def _match_ids(actual: Any, expected: Any) -> bool:
    return sorted(getattr(actual, "ids", actual)) == sorted(expected)


def _measure_single_queries(runner: Runner) -> None:
    dataset = datasets.make_uniform(runner, 200_000)
    calls = runner.scale_count(2000)
    r = compute_radius_for_count(runner, 200_000, 10)
    get_adapter = _make_adapter_getter(dataset)

    def record_rows(
        search_name: str, native: Any, scipy: Any, match: Matcher, to_argument: Any, baselines: Any = None
    ) -> None:
        """`to_argument` converts a point to the call's argument, and is not timed."""
        for suffix, subject in [
            ("", _bind_call(lambda: dataset.index, native)),
            (", kdstore.scipy", _bind_call(get_adapter, scipy)),
        ]:
            runner.compare_timings(
                f"One {search_name} a call{suffix}: {dataset.name}{f', against {NAPF}' if baselines else ''}",
                contenders.loop_over_items(subject),
                {
                    name: contenders.loop_over_items(contender)
                    for name, contender in (baselines or _make_scipy_baselines(dataset, scipy)).items()
                },
                lambda: [*map(to_argument, dataset.generate_queries("queries", 2000))],
                match=contenders.match_each(match),
                threads=[1],
                calls=calls,
                target=1,
            )

    def query_nearest(tree: Any, x: np.ndarray) -> Any:
        return tree.query(x)

    napf = _bind_call(
        lambda: dataset.get_tree(NAPF),
        lambda tree, x: tree.knn_search(x, 1, 1),
        normalize=lambda f: (f[0] ** 0.5, f[1]),
    )
    record_rows("nearest", query_nearest, query_nearest, contenders.match_neighbors, np.array)
    record_rows("nearest", query_nearest, query_nearest, contenders.match_neighbors, np.atleast_2d, {NAPF: napf})
    record_rows(
        "radius",
        lambda index, x: index.query_radius(x, r),
        lambda tree, x: tree.query_ball_point(x, r),
        _match_ids,
        np.array,
    )
    record_rows(
        "box",
        lambda index, box: index.query_box(box[0], box[1]),
        lambda tree, box: tree.query_ball_point(box[2], r, math.inf),
        _match_ids,
        lambda x: (x - r, x + r, x),
    )


def _measure_small_builds(runner: Runner) -> None:
    def bind_job(build: Callable[[np.ndarray], Any]) -> Contender:
        return contenders.loop_over_items(make_contender(lambda pair: build(pair[0]).query(pair[1])))

    baselines = {name: bind_job(lambda points, name=name: BUILDERS[name](points, 1)) for name in SCIPY_VARIANTS}
    for count in (100, 300, 1000, 3000, 10_000):
        calls = max(2, runner.scale_count(30_000) // count)
        for suffix, build in [("", functools.partial(kdstore.build, None)), (", kdstore.scipy", kdstore.scipy.cKDTree)]:
            runner.compare_timings(
                f"Build and query {format_count(count)} points{suffix}",
                bind_job(build),
                baselines,
                lambda shape=(calls, 2, count, 3): list(runner.make_rng("small").random(shape)),
                match=contenders.match_each(contenders.match_neighbors),
                calls=calls,
                target=1,
            )


def _measure_high_dimensional_radius(runner: Runner) -> None:
    dataset, r = datasets.make_uniform(runner, 20_000, 100), 3.3  # about one point in a thousand

    def bind_radius_neighbors(module: Any) -> Contender:
        get_model = functools.cache(lambda: module.NearestNeighbors(radius=r).fit(dataset.points))
        return Contender(contenders.bind_estimator(get_model, "radius_neighbors").prepare, lambda result: result[1])

    for name, subject, match in [
        ("Radius", contenders.bind_index_method(dataset, "query_radius", r), contenders.match_radius_hits),
        ("radius_neighbors", bind_radius_neighbors(kdstore.sklearn), contenders.match_each(_match_ids)),
    ]:
        baselines = {SKLEARN: bind_radius_neighbors(sklearn.neighbors)}
        make_queries = functools.partial(dataset.generate_queries, "queries", 1000)
        runner.compare_timings(
            f"{name}: {dataset.name}, 1k queries", subject, baselines, make_queries, match=match, target=1
        )


def _measure_multi_output_regression(runner: Runner) -> None:
    dataset = datasets.make_uniform(runner, 5000)

    def bind_regressor(module: Any) -> Contender:
        def call(threads: int, inputs: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
            return module.KNeighborsRegressor(n_jobs=threads).fit(dataset.points, inputs[0]).predict(inputs[1])

        return Contender(lambda threads: functools.partial(call, threads))

    runner.compare_timings(
        f"Fit and predict 1,000 outputs: {dataset.name}, 1k queries",
        bind_regressor(kdstore.sklearn),
        {SKLEARN: bind_regressor(sklearn.neighbors)},
        lambda: (
            runner.make_rng("outputs").random((len(dataset.points), 1000)),
            dataset.generate_queries("queries", 1000),
        ),
        match=np.allclose,
        unthreaded=(SKLEARN,),
        target=1,
    )


def _measure_count_all_pairs(runner: Runner) -> None:
    def count_pairs(tree: Any, r: Any) -> Any:
        return tree.count_neighbors(tree, r)

    dataset = datasets.make_uniform(runner, 100_000)
    subject = _bind_call(_make_adapter_getter(dataset), count_pairs)
    baselines = _make_scipy_baselines(dataset, count_pairs)
    for title, r in {"a radius that covers everything": 2, "a small radius and that one": [0.01, 2]}.items():
        name = f"count_neighbors: {dataset.name}, {title}"
        runner.compare_timings(name, subject, baselines, lambda r=r: r, match=np.array_equal, target=1)


def _measure_asymmetric_pairs(runner: Runner) -> None:
    smaller = datasets.make_uniform(runner, 1000)
    larger = datasets.make_uniform(runner, 1_000_000)
    r = compute_radius_for_count(runner, 1_000_000, 20)

    def to_pairs(hits: Any) -> np.ndarray:
        return np.sort(np.repeat(np.arange(len(hits.offsets) - 1), np.diff(hits.offsets)) << 32 | hits.ids)

    radius = Contender(lambda _: lambda _: larger.index.query_radius(smaller.points, r), to_pairs)
    for title, call in {
        f"{smaller.name} with {larger.name}": lambda _: smaller.index.query_pairs(r, larger.index)[:2],
        f"{larger.name} with {smaller.name}": lambda _: larger.index.query_pairs(r, smaller.index)[1::-1],
    }.items():
        runner.compare_timings(
            f"Pairs: {title}",
            Contender(lambda _, call=call: call, lambda pairs: np.sort(pairs[0] << 32 | pairs[1])),
            {"kdstore's own query_radius": radius},
            match=np.array_equal,
            is_self_comparison=True,
            target=1,
        )
