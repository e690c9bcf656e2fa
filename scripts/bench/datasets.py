"""Point sets and query sets. Each is created on first use, so skipped rows cost nothing."""

import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import laspy
import numpy as np
import pandas as pd

import kdstore

from .baseline_trees import BUILDERS
from .runner import Runner

EARTH_RADIUS = 6371.0088


class Dataset:
    """A point set with its kdstore index and the baselines' trees, each built once."""

    def __init__(self, runner: Runner, name: str, make_points: Callable[[], np.ndarray], **options: Any) -> None:
        self.runner, self.name, self._make_points, self._options = runner, name, make_points, options
        self.get_columns: Callable[[], dict[str, Any] | None] = lambda: None
        self._trees: dict[Any, Any] = {}

    @functools.cached_property
    def points(self) -> np.ndarray:
        return np.ascontiguousarray(self._make_points())

    @functools.cached_property
    def index(self) -> Any:
        path = self.runner.working_directory / "dataset.h5"
        index = kdstore.build(path, self.points, columns=self.get_columns(), **self._options)
        path.unlink()  # the memory map stays valid, and disk space is freed with the dataset
        return index

    def get_tree(self, library: str, **options: Any) -> Any:
        key = (library, *options.items())
        if key not in self._trees:
            self._trees[key] = BUILDERS[library](self.points, max(self.runner.thread_counts), **options)
        return self._trees[key]

    def generate_queries(self, distribution: str, nominal_count: int = 0) -> np.ndarray:
        """Return queries in the dtype of the points, which some baselines require."""
        points, rng = self.points, self.runner.make_rng(f"{self.name} {distribution}")
        if distribution == "itself":
            return points
        if distribution == "itself shuffled":
            return rng.permutation(points)
        shape = (self.runner.scale_count(nominal_count), points.shape[1])
        if distribution == "anywhere on Earth":
            return to_unit_vectors(generate_sphere_points(self.runner, nominal_count))
        low, high = points[:100_000].min(axis=0), points[:100_000].max(axis=0)
        if len(points) < 1_000_000:  # larger sets are synthetic and unordered, so a sample has their bounds
            low, high = points.min(axis=0), points.max(axis=0)
        if distribution == "near":
            queries = rng.choice(points, shape[0]) + rng.normal(size=shape) * (high - low) / 1000
        elif distribution == "far":
            queries = rng.uniform(2 * low - high, 2 * high - low, shape)
        else:
            queries = rng.uniform(low, high, shape)
        if distribution == "in spatial order":
            queries = queries[argsort_by_cell((queries - low) / (high - low))]
        return queries.astype(points.dtype)


def argsort_by_cell(points: np.ndarray) -> np.ndarray:
    """Return the permutation that sorts points in the unit cube by cell of a 32 x 32 x 32 grid."""
    cells = (points * 32).astype(np.uint16)
    return np.argsort(cells[:, 0] << 10 | cells[:, 1] << 5 | cells[:, 2], kind="stable")


def format_count(count: int) -> str:
    size, suffix = next(step for step in [(10**6, "M"), (1000, "k"), (1, "")] if count >= step[0])
    return f"{count / size:g}{suffix}"


def make_uniform(
    runner: Runner, nominal_count: int, dimensions: int = 3, dtype: Any = np.float64, **options: Any
) -> Dataset:
    name = f"{format_count(nominal_count)} uniform {dimensions}-D{' float32' * (dtype == np.float32)}"
    return Dataset(
        runner,
        name,
        lambda: runner.make_rng(name).random((runner.scale_count(nominal_count), dimensions), dtype),
        **options,
    )


def make_labeled_dataset(runner: Runner, nominal_count: int) -> Dataset:
    """Return uniform points with two labels, so that a vote of five neighbors never ties."""
    dataset = make_uniform(runner, nominal_count)
    dataset.get_columns = functools.cache(
        lambda: {"label": runner.make_rng("labels").integers(2, size=runner.scale_count(nominal_count))}
    )
    return dataset


def get_labels(dataset: Dataset, column: str = "label") -> np.ndarray:
    return (dataset.get_columns() or {})[column]


def compute_radius_for_count(runner: Runner, nominal_count: int, neighbor_count: int) -> float:
    return (neighbor_count / runner.scale_count(nominal_count) / (4 / 3 * math.pi)) ** (1 / 3)


def make_clustered(runner: Runner, nominal_count: int, dimensions: int = 3) -> Dataset:
    def make_points() -> np.ndarray:
        rng = runner.make_rng("clustered")
        centers, widths = rng.random((100, dimensions)), 10 ** rng.uniform(-3, -1.3, (100, 1))
        cluster_indices = rng.integers(100, size=runner.scale_count(nominal_count))
        offsets = rng.normal(size=(len(cluster_indices), dimensions))
        return centers[cluster_indices] + widths[cluster_indices] * offsets

    return Dataset(runner, f"{format_count(nominal_count)} clustered {dimensions}-D", make_points)


def make_grid(runner: Runner, nominal_count: int) -> Dataset:
    side = math.isqrt(runner.scale_count(nominal_count))
    return Dataset(
        runner, f"{format_count(nominal_count)} grid 2-D", lambda: np.indices((side, side)).reshape(2, -1).T * 0.1
    )


def make_duplicates(runner: Runner, nominal_count: int) -> Dataset:
    def make_points() -> np.ndarray:
        rng, count = runner.make_rng("repeats"), runner.scale_count(nominal_count)
        return rng.choice(rng.random((count // 100, 3)), count)

    return Dataset(runner, f"{format_count(nominal_count)} in repeats of 100", make_points)


def make_categorical(runner: Runner, nominal_count: int, dimensions: int) -> Dataset:
    name = f"{format_count(nominal_count)} with 4 values an axis, {dimensions}-D"
    return Dataset(
        runner,
        name,
        lambda: runner.make_rng(name).integers(4, size=(runner.scale_count(nominal_count), dimensions)) * 1.0,
    )


def _get_data_path(runner: Runner, name: str) -> Path:
    if runner.data_directory is None or not (runner.data_directory / name).is_file():
        raise SystemExit(f"This row needs {name}: pass the directory that contains it as --data.")
    return runner.data_directory / name


def _subsample(runner: Runner, rows: Any) -> Any:
    return rows[:: max(1, round(1 / runner.scale))]


def load_lidar(runner: Runner) -> Dataset:
    return Dataset(runner, "LiDAR", lambda: _subsample(runner, laspy.read(_get_data_path(runner, "lone-star.laz")).xyz))


def load_depth_scan(runner: Runner) -> Dataset:
    def make_points() -> np.ndarray:
        points = np.load(_get_data_path(runner, "scan.npz"))["points"]
        return _subsample(runner, points[np.isfinite(points).all(axis=1)])

    return Dataset(runner, "Depth scan float32", make_points)


def load_letters(runner: Runner) -> tuple[Dataset, Callable[[], np.ndarray]]:
    """Return four fifths of the rows, with labels, and a function that returns the rest as queries."""

    @functools.cache
    def split_table() -> tuple[pd.DataFrame, pd.DataFrame]:
        table = _subsample(runner, pd.read_csv(_get_data_path(runner, "letters.csv"), index_col="Letter"))
        table = table[::-1] if runner.holdout else table
        return table[: len(table) * 4 // 5], table[len(table) * 4 // 5 :]

    dataset = Dataset(runner, "Letters 16-D", lambda: split_table()[0].to_numpy(float))
    dataset.get_columns = lambda: {"label": split_table()[0].index.to_numpy(str)}
    return dataset, lambda: np.ascontiguousarray(split_table()[1].to_numpy(float))


def load_cities(runner: Runner) -> tuple[Dataset, Dataset]:
    """Return the cities in degrees, with their columns, and as unit vectors."""

    @functools.cache
    def read_table() -> pd.DataFrame:
        return _subsample(
            runner, pd.read_csv(_get_data_path(runner, "cities.csv.gz"), keep_default_na=False, dtype=str)
        )

    degrees = Dataset(runner, "Cities", lambda: read_table()[["latitude", "longitude"]].to_numpy(float), space="latlon")
    degrees.get_columns = lambda: {name: read_table()[name].to_numpy(object) for name in ("name", "countrycode")}
    return degrees, Dataset(runner, "Cities as xyz", lambda: to_unit_vectors(degrees.points))


def generate_sphere_points(runner: Runner, nominal_count: int) -> np.ndarray:
    """Return (latitude, longitude) pairs distributed uniformly over the sphere."""
    height, longitude_fraction = runner.make_rng("anywhere").uniform(-1, 1, (2, runner.scale_count(nominal_count)))
    return np.column_stack([np.degrees(np.arcsin(height)), 180 * longitude_fraction])


def to_unit_vectors(degrees: np.ndarray) -> np.ndarray:
    latitude, longitude = np.radians(degrees.T)
    ring_radius = np.cos(latitude)
    return np.column_stack([ring_radius * np.cos(longitude), ring_radius * np.sin(longitude), np.sin(latitude)])
