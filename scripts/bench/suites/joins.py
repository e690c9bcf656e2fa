"""The `joins` suite: `Index.join` against GeoPandas' `sjoin_nearest`, from GeoDataFrames to a table."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import geopandas as gpd
import numpy as np
import pyarrow as pa

import kdstore

from .. import datasets
from ..datasets import format_count
from ..runner import Runner
from ..timing import Call, Contender

_UTM_CRS = "EPSG:25832"
_EUROPE_CRS = "EPSG:3035"  # sjoin_nearest measures on a plane, so cities are compared in a projection


class _Frames(NamedTuple):
    points: gpd.GeoDataFrame
    queries: gpd.GeoDataFrame


def run_joins_suite(runner: Runner) -> None:
    for point_count, query_count in [(2_000, 1_000), (100_000, 20_000), (1_000_000, 200_000)]:
        title = f"{format_count(point_count)} projected points, {format_count(query_count)} queries"
        frames = functools.cache(functools.partial(_generate_uniform_frames, runner, point_count, query_count))
        _measure_projected_join(runner, title, frames)
        if point_count == 100_000:
            _measure_projected_join(
                runner, f"{title}, half within reach", frames, 47_000 / runner.scale_count(point_count) ** 0.5
            )
    cities = functools.cache(functools.partial(_load_city_frames, runner))
    _measure_projected_join(runner, "European cities projected, 100k queries", cities)
    _measure_spherical_join(runner, cities)


def _make_frame(points: np.ndarray, crs: str, **columns: np.ndarray) -> gpd.GeoDataFrame:
    return gpd.GeoDataFrame(columns, geometry=gpd.points_from_xy(*points.T), crs=crs)


def _make_query_frame(points: np.ndarray, crs: str) -> gpd.GeoDataFrame:
    row_indices = np.arange(len(points))
    return _make_frame(points, crs, stop=np.char.add("stop ", row_indices.astype(str)), riders=row_indices % 1000)


def _generate_uniform_frames(runner: Runner, point_count: int, query_count: int) -> _Frames:
    def generate_points(purpose: str, nominal_count: int) -> np.ndarray:
        return runner.make_rng(purpose).uniform([4e5, 5.5e6], [5e5, 5.6e6], (runner.scale_count(nominal_count), 2))

    row_indices = np.arange(runner.scale_count(point_count))
    columns = {"name": np.char.add("site ", row_indices.astype(str)), "height": row_indices * 0.5}
    return _Frames(
        _make_frame(generate_points("points", point_count), _UTM_CRS, **columns),
        _make_query_frame(generate_points("queries", query_count), _UTM_CRS),
    )


def _load_city_frames(runner: Runner) -> _Frames:
    dataset = datasets.load_cities(runner)[0]
    world = _make_frame(dataset.points[:, ::-1], "EPSG:4326", **(dataset.get_columns() or {}))
    europe = world.cx[-10:30, 36:65].reset_index(drop=True).to_crs(_EUROPE_CRS)
    rng, count = runner.make_rng("near cities"), runner.scale_count(100_000)
    queries = rng.choice(europe.get_coordinates().to_numpy(), count) + rng.normal(0, 5000, (count, 2))
    return _Frames(europe, _make_query_frame(queries, _EUROPE_CRS))


def _join_with_geopandas(frames: _Frames, max_distance: float | None, *, rebuilds_tree: bool) -> gpd.GeoDataFrame:
    """GeoPandas caches its tree on the geometry array, so a new array forces a rebuild."""
    points = frames.points
    if rebuilds_tree:
        points = points.set_geometry(gpd.array.GeometryArray(np.asarray(points.geometry.array), points.crs))
    return frames.queries.sjoin_nearest(points, "left", max_distance=max_distance, distance_col="distance")


def _get_kdstore_distances(joined: pa.Table) -> np.ndarray:
    return joined["distance"].to_numpy()


def _get_geopandas_distances(joined: gpd.GeoDataFrame) -> np.ndarray:
    """Keep one row per query, since GeoPandas lists every tied point."""
    return joined["distance"].groupby(level=0).first().to_numpy()


def _measure_projected_join(
    runner: Runner, title: str, get_frames: Callable[[], _Frames], max_distance: float | None = None
) -> None:
    limit = max_distance or np.inf

    def prepare_join(threads: int) -> Call:
        index = kdstore.build(None, get_frames().points)
        return lambda inputs: index.join(inputs.queries, max_distance=limit, workers=threads)

    def prepare_build_and_join(threads: int) -> Call:
        return lambda inputs: kdstore.build(None, inputs.points, workers=threads).join(
            inputs.queries, max_distance=limit, workers=threads
        )

    def make_baseline(rebuilds_tree: bool) -> Contender:
        def prepare(_: int) -> Call:
            if not rebuilds_tree:
                assert get_frames().points.sindex is not None  # which builds the tree
            return functools.partial(_join_with_geopandas, max_distance=max_distance, rebuilds_tree=rebuilds_tree)

        return Contender(prepare, _get_geopandas_distances)

    match = functools.partial(np.allclose, rtol=1e-9, equal_nan=True)
    for note, prepare_kdstore, rebuilds_tree in [
        ("build included", prepare_build_and_join, True),
        ("already built", prepare_join, False),
    ]:
        baselines = {"GeoPandas sjoin_nearest": make_baseline(rebuilds_tree)}
        runner.compare_timings(
            f"join: {title}, {note}",
            Contender(prepare_kdstore, _get_kdstore_distances),
            baselines,
            get_frames,
            match=match,
            target=10,
        )


def _measure_spherical_join(runner: Runner, projected: Callable[[], _Frames]) -> None:
    """Join from degrees. GeoPandas must project them first, which changes distances by a few percent."""

    def to_degrees() -> _Frames:
        return _Frames(*(frame.to_crs("EPSG:4326") for frame in projected()))

    def prepare_kdstore(threads: int) -> Call:
        return lambda inputs: kdstore.build(None, inputs.points, workers=threads).join(inputs.queries, workers=threads)

    def project_and_join(inputs: _Frames) -> gpd.GeoDataFrame:
        return _join_with_geopandas(
            _Frames(*(frame.to_crs(_EUROPE_CRS) for frame in inputs)), None, rebuilds_tree=False
        )

    runner.compare_timings(
        "join: European cities in degrees, 100k queries, build included",
        Contender(prepare_kdstore, _get_kdstore_distances),
        {"GeoPandas to_crs and sjoin_nearest": Contender(lambda _: project_and_join, _get_geopandas_distances)},
        to_degrees,
        match=lambda kilometers, meters: np.allclose(1000 * kilometers, meters, rtol=0.05),
        target=10,
    )
