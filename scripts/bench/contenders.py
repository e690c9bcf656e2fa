"""Each library's public call for each search, and the functions that compare their results."""

import copy
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from .baseline_trees import BRUTE_FORCE, NAPF, PYKDTREE, SCIPY_VARIANTS, SKLEARN, TREE_LIBRARIES
from .datasets import EARTH_RADIUS, Dataset, to_unit_vectors
from .runner import Matcher
from .timing import Call, Contender

_MAX_COMPARED_QUERIES = 2000  # radius hits are compared by id for this many queries, by count for all


def bind_method(
    get_owner: Callable[[], Any], name: str, *arguments: Any, threads: str = "", **options: Any
) -> Contender:
    """Bind `get_owner().name(inputs, *arguments, **options)`. `threads` names its thread parameter."""

    def prepare(count: int) -> Call:
        bound, keywords = getattr(get_owner(), name), {**options, **({threads: count} if threads else {})}
        return lambda inputs: bound(inputs, *arguments, **keywords)

    return Contender(prepare)


def bind_estimator(get_model: Callable[[], Any], name: str) -> Contender:
    """Bind a method of a fitted scikit-learn estimator. Shallow copies share its tree."""
    return Contender(lambda threads: getattr(copy.copy(get_model()).set_params(n_jobs=threads), name))


def bind_index_method(dataset: Dataset, name: str, *arguments: Any, **options: Any) -> Contender:
    return bind_method(lambda: dataset.index, name, *arguments, threads="workers", **options)


def wrap_call(contender: Contender, wrap: Callable[[Call, Any], Any]) -> Contender:
    """Bind `wrap(call, inputs)`, to include the code that a user would write around the call."""

    def prepare(threads: int) -> Call:
        call = contender.prepare(threads)
        return lambda inputs: wrap(call, inputs)

    return Contender(prepare, contender.normalize)


def loop_over_items(contender: Contender) -> Contender:
    """Call `contender` once per input item, and return the list of results."""
    loop = wrap_call(contender, lambda call, items: [call(item) for item in items])
    return Contender(loop.prepare, lambda results: [*map(contender.normalize, results)])


def _split_across_threads(contender: Contender) -> Contender:
    """Split the queries across threads as scikit-learn's estimators do, since its tree has none."""

    def prepare(threads: int) -> Call:
        call = contender.prepare(threads)

        def call_in_parallel(inputs: np.ndarray) -> Any:
            with ThreadPoolExecutor(threads) as pool:
                chunk_results = list(pool.map(call, np.array_split(inputs, min(threads, len(inputs)))))
            if isinstance(chunk_results[0], tuple):
                return tuple(map(np.concatenate, zip(*chunk_results)))
            return np.concatenate(chunk_results)

        return call_in_parallel if threads > 1 else call

    return Contender(prepare)


def make_knn_baselines(
    dataset: Dataset, k: int, names: Iterable[str] = TREE_LIBRARIES, p: float = 2, **build_options: Any
) -> dict[str, Contender]:
    def make_baseline(name: str) -> Contender:
        if name in SCIPY_VARIANTS:
            return bind_method(lambda: dataset.get_tree(name, **build_options), "query", k, p=p, threads="workers")
        if name == SKLEARN:
            metric = {} if p == 2 else {"metric": "manhattan" if p == 1 else "chebyshev"}
            return _split_across_threads(bind_method(lambda: dataset.get_tree(name, **metric), "query", k))
        if name == NAPF:  # returns squared distances; the square roots are not timed
            norm = {} if p == 2 else {"metric": p}
            search = bind_method(lambda: dataset.get_tree(name, **norm), "knn_search", k, threads="nthread")
            return Contender(search.prepare, lambda result: (result[0] ** (1 / p), result[1]))
        return bind_method(lambda: dataset.get_tree(name), {PYKDTREE: "query", BRUTE_FORCE: "kneighbors"}[name], k)

    return {name: make_baseline(name) for name in names}


def make_spherical_knn_baselines(
    vectors: Dataset, k: int, names: Iterable[str] = TREE_LIBRARIES
) -> dict[str, Contender]:
    """Return baselines that take degrees and return km, using trees of unit vectors."""

    def wrap_degrees(contender: Contender) -> Contender:
        def convert(call: Call, degrees: np.ndarray) -> Any:
            chords, ids = contender.normalize(call(to_unit_vectors(degrees)))
            return 2 * EARTH_RADIUS * np.arcsin(np.minimum(chords / 2, 1)), ids

        return Contender(wrap_call(contender, convert).prepare)

    return {name: wrap_degrees(contender) for name, contender in make_knn_baselines(vectors, k, names).items()}


def _bind_query_ball_point(dataset: Dataset, name: str, r: float, **options: Any) -> Contender:
    return bind_method(lambda: dataset.get_tree(name), "query_ball_point", r, threads="workers", **options)


def make_radius_baselines(dataset: Dataset, r: float) -> dict[str, Contender]:
    """Hits are sorted by distance, like kdstore's, except for SciPy, which returns no distances."""
    baselines = {name: _bind_query_ball_point(dataset, name, r, return_sorted=False) for name in SCIPY_VARIANTS}
    for name, contender in {
        SKLEARN: _split_across_threads(
            bind_method(lambda: dataset.get_tree(SKLEARN), "query_radius", r, return_distance=True, sort_results=True)
        ),
        NAPF: bind_method(lambda: dataset.get_tree(NAPF), "radius_search", r * r, True, threads="nthread"),
    }.items():
        baselines[name] = Contender(contender.prepare, lambda result: result[0])
    return baselines


def make_count_baselines(dataset: Dataset, r: float) -> dict[str, Contender]:
    baselines = {name: _bind_query_ball_point(dataset, name, r, return_length=True) for name in SCIPY_VARIANTS}
    baselines[SKLEARN] = _split_across_threads(
        bind_method(lambda: dataset.get_tree(SKLEARN), "query_radius", r, count_only=True)
    )
    hits = bind_method(lambda: dataset.get_tree(NAPF), "radius_search", r * r, False, threads="nthread")
    baselines[NAPF] = wrap_call(hits, lambda call, inputs: list(map(len, call(inputs)[0])))
    return baselines


def match_each(match: Matcher) -> Matcher:
    """Apply `match` to each pair of results from `loop_over_items`."""
    return lambda actual, expected: all(map(match, actual, expected))


def match_distances(actual: Any, expected: Any) -> bool:
    """The tolerance allows for baselines that compute in float32 or expand the square."""
    return np.allclose(np.ravel(actual[0]), np.ravel(expected[0]), rtol=1e-5, atol=1e-7)


def match_neighbors(actual: Any, expected: Any) -> bool:
    """For data with few ties, since only a tie may change an id."""
    return match_distances(actual, expected) and match_fraction(actual[1], expected[1])


def match_up_to_ties(points: np.ndarray, queries: np.ndarray, p: float, actual: Any, expected: Any) -> bool:
    """Check for equal distances, and that where ids differ, kdstore's point is at its reported distance."""
    distances, ids = actual
    query, rank = np.nonzero(ids != np.reshape(expected[1], ids.shape))
    offsets = points[ids[query, rank]].astype(float) - queries[query]
    is_consistent = np.allclose(np.linalg.norm(offsets, p, axis=1), distances[query, rank], rtol=1e-9, atol=0)
    return is_consistent and match_distances(actual, expected)


def match_fraction(actual: Any, expected: Any, min_fraction: float = 0.99) -> bool:
    return bool(np.mean(np.ravel(actual) == np.ravel(expected)) >= min_fraction)


def match_radius_hits(actual: Any, lists: Any) -> bool:
    _, ids, offsets = actual
    return np.array_equal(np.diff(offsets), list(map(len, lists))) and all(
        set(ids[offsets[query] : offsets[query + 1]]) == set(lists[query])
        for query in range(0, len(lists), max(1, len(lists) // _MAX_COMPARED_QUERIES))
    )
