"""The `regions` suite: boxes and polygons against shapely's STRtree, and densities against scikit-learn."""

import functools
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import shapely
from sklearn.neighbors import KernelDensity

from .. import contenders, datasets
from ..datasets import EARTH_RADIUS, Dataset, format_count
from ..runner import Runner
from ..timing import Call, Contender

_REGION_COUNT = 10_000
_POINTS_PER_REGION = {"small": 10, "large": 1000}  # approximate


def run_regions_suite(runner: Runner) -> None:
    lidar, cities = datasets.load_lidar(runner), datasets.load_cities(runner)[0]
    uniform = datasets.make_uniform(runner, 1_000_000, 2)
    clustered = datasets.make_clustered(runner, 500_000, 2)
    for dataset in (lidar, cities, uniform, clustered):
        _measure_regions(dataset, is_latlon=dataset is cities)
    for dataset, bandwidth in ((lidar, 0.1), (cities, 50.0), (uniform, 0.003), (clustered, 0.002)):
        _measure_densities(dataset, bandwidth, is_latlon=dataset is cities)
    weighted = datasets.make_uniform(runner, 100_000, 5)
    weighted.name += ", weighted"
    weighted.get_columns = functools.cache(
        lambda: {"weight": runner.make_rng("weights").random(runner.scale_count(100_000))}
    )
    _measure_densities(weighted, 0.05, is_latlon=False)


def _map_across_threads(call: Call, threads: int, inputs: np.ndarray) -> list[Any]:
    """Split `inputs` evenly across threads, since neither baseline is multithreaded."""
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(call, np.array_split(inputs, threads))) if threads > 1 else [call(inputs)]


def _measure_regions(dataset: Dataset, *, is_latlon: bool) -> None:
    runner, axes = dataset.runner, [1, 0] if is_latlon else [0, 1]
    get_tree = functools.cache(lambda: shapely.STRtree(shapely.points(dataset.points[:, axes])))

    def make_baseline(predicate: str | None, get_geometries: Callable[[], np.ndarray]) -> Contender:
        """Creating the geometries and sorting the ids are not timed."""

        def prepare(threads: int) -> Call:
            query, inputs = functools.partial(get_tree().query, predicate=predicate), get_geometries()
            return lambda _: _map_across_threads(query, threads, inputs)

        def normalize(chunk_results: list[np.ndarray]) -> np.ndarray:
            start_indices = np.cumsum([0, *map(len, np.array_split(get_geometries(), len(chunk_results)))])
            return np.sort(
                np.concatenate(
                    [(j + start_index) << 32 | ids for (j, ids), start_index in zip(chunk_results, start_indices)]
                )
            )

        return Contender(prepare, normalize)

    def compare(title: str, search: Callable[[int], Call], baseline: Contender) -> None:
        def normalize(hits: Any) -> np.ndarray:
            return np.arange(len(hits.offsets) - 1).repeat(np.diff(hits.offsets)) << 32 | hits.ids

        name, baselines = f"{title}: {dataset.name}", {"STRtree": baseline}
        runner.compare_timings(
            name, Contender(search, normalize), baselines, match=np.array_equal, unthreaded=("STRtree",), target=2
        )

    def measure_boxes(size: str) -> None:
        get_corners = functools.cache(
            lambda: _generate_squares(dataset, axes, _POINTS_PER_REGION[size], is_latlon=is_latlon)
        )

        def search(threads: int) -> Call:
            bounds = np.full((2, len(get_corners()[0]), dataset.points.shape[1]), [[[-np.inf]], [[np.inf]]])
            bounds[:, :, axes] = get_corners()
            return lambda _: dataset.index.query_boxes(*bounds, workers=threads)

        compare(
            f"{format_count(_REGION_COUNT)} {size} boxes",
            search,
            make_baseline(None, lambda: shapely.box(*np.hstack(get_corners()).T)),
        )

    def measure_polygons(size: str, shape_name: str) -> None:
        get_polygons = functools.cache(
            lambda: _generate_polygons(
                runner, _generate_squares(dataset, axes, _POINTS_PER_REGION[size], is_latlon=is_latlon), shape_name
            )
        )

        def search(threads: int) -> Call:
            return lambda _: dataset.index.query_polygons(get_polygons(), workers=threads)

        compare(
            f"{format_count(_REGION_COUNT)} {size} polygons, {shape_name}",
            search,
            make_baseline("intersects", get_polygons),
        )

    for size in _POINTS_PER_REGION:
        measure_boxes(size)
        for shape_name in ("jagged", "bent with a hole"):
            measure_polygons(size, shape_name)


def _generate_squares(dataset: Dataset, axes: list[int], points_per_square: int, *, is_latlon: bool) -> np.ndarray:
    """Return the lower and upper corners of squares near the points, inside the lat/lon range if any."""
    points, rng = dataset.points[:, axes], dataset.runner.make_rng(f"{dataset.name} squares")
    centers = rng.choice(points, dataset.runner.scale_count(_REGION_COUNT))
    rank = min(points_per_square, len(points) // 10)
    sample_half_widths = [np.partition(np.abs(points - center).max(axis=1), rank)[rank] for center in centers[:31]]
    half_widths = np.median(sample_half_widths) * rng.uniform(0.5, 1.5, (len(centers), 1))
    centers = centers + half_widths * rng.uniform(-0.5, 0.5, centers.shape)
    if is_latlon:
        centers = centers.clip(half_widths - [179, 89], [179, 89] - half_widths)
    return np.array([centers - half_widths, centers + half_widths])


def _generate_polygons(runner: Runner, squares: np.ndarray, shape_name: str) -> np.ndarray:
    """Jagged polygons are star-shaped, the fastest to validate. STRtree does no validation."""
    centers, half_widths = squares.mean(axis=0)[:, None], (squares[1] - squares[0])[:, None] / 2
    rng = runner.make_rng(shape_name)
    rotations = np.exp(2j * math.pi * rng.random((len(centers), 1)))

    def transform_ring(ring: np.ndarray) -> np.ndarray:
        return centers + half_widths * np.stack([(ring * rotations).real, (ring * rotations).imag], axis=-1)

    if shape_name == "jagged":
        spokes = np.exp(2j * math.pi * np.arange(16) / 16)
        return shapely.polygons(transform_ring(spokes * rng.uniform(0.5, 1, (len(centers), 16))))
    arc = np.exp(1j * np.linspace(-2.6, 2.6, 32))
    shell = np.hstack([arc * rng.uniform(0.9, 1, (len(centers), 32)), np.tile(0.3 * arc[::-1], (len(centers), 1))])
    hole = shapely.linearrings(transform_ring(0.6 + 0.15 * np.exp(2j * math.pi * np.arange(8) / 8)))
    return shapely.polygons(transform_ring(shell), hole[:, None])


def _measure_densities(dataset: Dataset, bandwidth: float, *, is_latlon: bool) -> None:
    """For lat/lon data scikit-learn works in radians, so its density is per steradian."""
    runner, unit = dataset.runner, EARTH_RADIUS if is_latlon else 1.0
    to_model_units = np.radians if is_latlon else np.asarray
    weights = "weight" if dataset.name.endswith("weighted") else None

    @functools.cache
    def fit_model() -> KernelDensity:
        model = KernelDensity(bandwidth=bandwidth / unit, metric="haversine" if is_latlon else "euclidean")
        return model.fit(to_model_units(dataset.points), sample_weight=(dataset.get_columns() or {}).get(weights))

    def compare(kernel: str, rtol: float) -> None:
        count = 200 if (kernel, rtol) == ("gaussian", 0) else 5000  # scikit-learn may read every point
        accuracy = f"rtol={rtol:g}" if rtol else "exact"

        def prepare(threads: int) -> Call:
            score = fit_model().set_params(kernel=kernel, rtol=rtol).score_samples
            return lambda x: np.concatenate(_map_across_threads(score, threads, to_model_units(x)))

        runner.compare_timings(
            f"Density, {kernel}, {accuracy}: {dataset.name}, {format_count(count)} queries",
            contenders.bind_index_method(dataset, "density", bandwidth, kernel=kernel, weights=weights, rtol=rtol),
            {"KernelDensity": Contender(prepare, lambda log_densities: np.exp(log_densities) / unit**2)},
            lambda: runner.make_rng("density").choice(dataset.points, runner.scale_count(count)),
            match=functools.partial(np.allclose, rtol=2 * rtol + 1e-6, atol=0),
            threads=runner.thread_counts[:1] if kernel != "gaussian" else None,
            target=10,
        )

    for kernel, rtol in (("gaussian", 0), ("gaussian", 1e-3), ("epanechnikov", 0)):
        compare(kernel, rtol)
