"""The `searches` suite: every search except plain k-nearest, against the libraries that offer it."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn.neighbors import KNeighborsClassifier

from .. import contenders, datasets
from ..baseline_trees import NAPF, PYKDTREE, SCIPY_VARIANTS, SKLEARN
from ..datasets import Dataset, compute_radius_for_count, format_count, get_labels, make_labeled_dataset
from ..runner import Runner
from ..timing import Call, Contender
from .nearest import measure_batch

BATCH_FIELDS: dict[str, Any] = {"target": 2, "averaged": True}


def run_searches_suite(runner: Runner) -> None:
    for nominal_count, query_count in [(20_000, 10_000), (500_000, 50_000)]:
        dataset = make_labeled_dataset(runner, nominal_count)
        get_inputs = functools.partial(dataset.generate_queries, "queries", query_count)
        title = f"{dataset.name}, {format_count(query_count)} queries"
        _measure_radius(dataset, title, get_inputs, compute_radius_for_count(runner, nominal_count, 20))
        _measure_pairs(dataset, compute_radius_for_count(runner, nominal_count, 4))
        measure_batch(dataset, "queries", query_count, [10], [*SCIPY_VARIANTS, SKLEARN, NAPF], p=1, note=", p=1")
        measure_batch(dataset, "queries", query_count, [10], [*SCIPY_VARIANTS, SKLEARN], p=math.inf, note=", p=inf")
        _measure_periodic(datasets.make_uniform(runner, nominal_count, period=1), title, get_inputs)
        _measure_filtered(dataset, title, get_inputs)
        _measure_classify(dataset, title, get_inputs, 0.999)
        _measure_take(dataset, title, get_inputs)
        _measure_box(dataset, SCIPY_VARIANTS, None)
    lidar = datasets.load_lidar(runner)
    # Coordinates are multiples of 0.25 mm. No pair is at exactly this radius, since napf's is exclusive.
    _measure_radius(lidar, "LiDAR, 30k near", functools.partial(lidar.generate_queries, "near", 30_000), 0.10001)
    _measure_box(datasets.make_uniform(runner, 10_000_000), (), 10)
    _measure_country_filter(runner)
    letters, get_queries = datasets.load_letters(runner)
    # Tied votes are common in this data.
    _measure_classify(letters, "Letters 16-D, last fifth", get_queries, 0.95 if runner.scale >= 1 else 0.5)


def _measure_radius(dataset: Dataset, title: str, get_inputs: Callable[[], np.ndarray], r: float) -> None:
    hits = contenders.bind_index_method(dataset, "query_radius", r)
    counts = contenders.bind_index_method(dataset, "count_radius", r)
    dataset.runner.compare_timings(
        f"Radius: {title}",
        hits,
        contenders.make_radius_baselines(dataset, r),
        get_inputs,
        match=contenders.match_radius_hits,
        **BATCH_FIELDS,
    )
    dataset.runner.compare_timings(
        f"Count: {title}",
        counts,
        contenders.make_count_baselines(dataset, r),
        get_inputs,
        match=np.array_equal,
        **BATCH_FIELDS,
    )


def _measure_pairs(dataset: Dataset, r: float) -> None:
    def bind_query_pairs(name: str) -> Contender:
        search = contenders.bind_method(lambda: dataset.get_tree(name), "query_pairs", output_type="ndarray")
        return Contender(search.prepare, lambda pairs: np.sort(pairs[:, 0] << 32 | pairs[:, 1]))

    def bind_count_neighbors(name: str) -> Contender:
        def prepare(_: int) -> Call:
            tree = dataset.get_tree(name)
            return lambda r: (tree.count_neighbors(tree, r) - tree.n) // 2

        return Contender(prepare)

    pair_search = Contender(
        contenders.bind_index_method(dataset, "query_pairs").prepare, lambda pairs: pairs[0] << 32 | pairs[1]
    )
    for title, subject, make_baseline in [
        ("Pairs", pair_search, bind_query_pairs),
        ("Count pairs", contenders.bind_index_method(dataset, "count_pairs"), bind_count_neighbors),
    ]:
        baselines = {name: make_baseline(name) for name in SCIPY_VARIANTS}
        dataset.runner.compare_timings(
            f"{title}: {dataset.name}", subject, baselines, lambda: r, match=np.array_equal, **BATCH_FIELDS
        )


def _measure_periodic(dataset: Dataset, title: str, get_inputs: Callable[[], np.ndarray]) -> None:
    subject = contenders.bind_index_method(dataset, "query", 10)
    baselines = contenders.make_knn_baselines(dataset, 10, SCIPY_VARIANTS, boxsize=1)
    dataset.runner.compare_timings(
        f"Periodic: {title}, k=10", subject, baselines, get_inputs, match=contenders.match_neighbors, **BATCH_FIELDS
    )


def _measure_filtered(dataset: Dataset, title: str, get_inputs: Callable[[], np.ndarray]) -> None:
    def prepare_masked_query(threads: int) -> Call:
        mask = get_labels(dataset) != 1
        return contenders.bind_method(lambda: dataset.get_tree(PYKDTREE), "query", 10, mask=mask).prepare(threads)

    subject = contenders.bind_method(lambda: dataset.index.where("label", "==", 1), "query", 10, threads="workers")
    baselines = {f"{PYKDTREE} with a mask": Contender(prepare_masked_query)}
    name = f"Filtered to half: {title}, k=10"
    dataset.runner.compare_timings(
        name, subject, baselines, get_inputs, match=contenders.match_neighbors, **BATCH_FIELDS
    )


def _measure_country_filter(runner: Runner) -> None:
    degrees, vectors = datasets.load_cities(runner)
    subset = Dataset(runner, "Swiss cities", lambda: vectors.points[get_labels(degrees, "countrycode") == "CH"])
    runner.compare_timings(
        "Filtered to Switzerland: cities, 50k anywhere on Earth, k=1",
        contenders.bind_method(lambda: degrees.index.where("countrycode", "==", "CH"), "query", threads="workers"),
        {
            f"{name} on the subset": contender
            for name, contender in contenders.make_spherical_knn_baselines(subset, 1, SCIPY_VARIANTS).items()
        },
        lambda: datasets.generate_sphere_points(runner, 50_000),
        match=contenders.match_distances,
        **BATCH_FIELDS,
    )


def _measure_classify(dataset: Dataset, title: str, get_inputs: Callable[[], np.ndarray], min_fraction: float) -> None:
    """Only `min_fraction` of the labels must match, since scikit-learn breaks ties differently."""
    model = functools.cache(lambda: KNeighborsClassifier(algorithm="kd_tree").fit(dataset.points, get_labels(dataset)))
    dataset.runner.compare_timings(
        f"Classify: {title}, k=5",
        contenders.bind_method(lambda: dataset.index, "classify", "label", 5),
        {SKLEARN: contenders.bind_estimator(model, "predict")},
        get_inputs,
        match=functools.partial(contenders.match_fraction, min_fraction=min_fraction),
        unthreaded=(SKLEARN,),
        **BATCH_FIELDS,
    )


def _measure_take(dataset: Dataset, title: str, get_inputs: Callable[[], np.ndarray]) -> None:
    """The baselines store no columns, so they index a NumPy array."""
    runner = dataset.runner
    subject = contenders.wrap_call(
        contenders.bind_index_method(dataset, "query", 1), lambda call, x: dataset.index.take(call(x)[1], "label")
    )
    baselines = {
        name: contenders.wrap_call(Contender(contender.prepare), lambda call, x: get_labels(dataset)[call(x)[1]])
        for name, contender in contenders.make_knn_baselines(dataset, 1).items()
    }
    runner.compare_timings(
        f"Nearest, then take: {title}, k=1",
        subject,
        baselines,
        get_inputs,
        match=contenders.match_fraction,
        **BATCH_FIELDS,
    )
    runner.compare_timings(
        f"Take alone: {dataset.name}, 100k ids",
        contenders.bind_method(lambda: dataset.index, "take", "label"),
        {"NumPy indexing": contenders.bind_method(lambda: get_labels(dataset), "take")},
        lambda: runner.make_rng("ids").integers(len(dataset.points), size=runner.scale_count(100_000)),
        match=np.array_equal,
        threads=[1],
    )


def _measure_box(dataset: Dataset, trees: tuple[str, ...], target: float | None) -> None:
    """Query a cube that contains 1% of the points, which for SciPy is a ball with p=inf."""
    center, half_width = dataset.runner.make_rng("box").uniform(0.2, 0.8, 3), 0.01 ** (1 / 3) / 2
    low, high = center - half_width, center + half_width

    def prepare_mask(_: int) -> Call:
        axes = dataset.points.T.copy()  # the fastest layout for a mask

        def select(_: object) -> np.ndarray:
            inside = np.ones(len(dataset.points), bool)
            for values, lower, upper in zip(axes, low, high):
                inside &= values >= lower
                inside &= values <= upper
            return np.flatnonzero(inside)

        return select

    def bind_ball_query(name: str) -> Contender:
        search = contenders.bind_method(lambda: dataset.get_tree(name), "query_ball_point", half_width, p=math.inf)
        return Contender(contenders.wrap_call(search, lambda call, _: call(center)).prepare, sorted)

    subject = contenders.wrap_call(
        contenders.bind_method(lambda: dataset.index, "query_box", high), lambda call, _: call(low)
    )
    baselines = {"NumPy mask": Contender(prepare_mask), **{name: bind_ball_query(name) for name in trees}}
    dataset.runner.compare_timings(
        f"Box of 1%: {dataset.name}", subject, baselines, match=np.array_equal, threads=[1], target=target
    )
