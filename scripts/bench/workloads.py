"""Realistic points and queries: dense, ordered, on lattices, or far apart."""

import math

import numpy as np

from . import datasets
from .runner import Runner

type Workload = tuple[np.ndarray, np.ndarray]  # points and queries


def generate_uniform(runner: Runner) -> Workload:
    rng = runner.make_rng("uniform")
    return rng.random((runner.scale_count(2_000_000), 3)), rng.random((runner.scale_count(200_000), 3))


def load_lidar(runner: Runner) -> Workload:
    points = datasets.load_lidar(runner).points
    points = points - points.min(axis=0)  # needed for float32 precision
    return points, points


def generate_registration(runner: Runner) -> Workload:
    """A step of ICP: a third of the cloud, shifted by a few centimeters and rotated by 0.1 degrees."""
    points, rng = load_lidar(runner)[0], runner.make_rng("registration")
    cos, sin = math.cos(math.radians(0.1)), math.sin(math.radians(0.1))
    rotated = points[rng.integers(3) :: 3] @ [[cos, sin, 0], [-sin, cos, 0], [0, 0, 1]]
    return points, rotated + rng.choice([-0.03, 0.03], 3)


def generate_regridding(runner: Runner) -> Workload:
    """Cell centers as unit vectors: a half-degree grid, and one of 0.625 by 0.75 degrees."""

    def make_global_grid(nominal_count: int, aspect: float) -> np.ndarray:
        rows = round(math.sqrt(runner.scale_count(nominal_count) / aspect))
        shape = np.array([rows, round(rows * aspect)])
        return datasets.to_unit_vectors(((_list_grid_cells(*shape) + 0.5) / shape - 0.5) * [180, 360])

    return make_global_grid(360 * 720, 2), make_global_grid(288 * 480, 480 / 288)


def generate_gps_track(runner: Runner) -> Workload:
    """In meters: a point every 3 m along a winding road, and every second point with 5 m of noise."""
    rng = runner.make_rng("track")
    heading = rng.normal(0, 0.05, runner.scale_count(300_000)).cumsum()
    points = 3 * np.column_stack([np.cos(heading), np.sin(heading)]).cumsum(axis=0)
    return points, rng.normal(points[::2], 5)


def generate_palette(runner: Runner) -> Workload:
    """256 colors sampled from a smooth image with noise, and its pixels in order."""
    rng, side = runner.make_rng("palette"), math.isqrt(runner.scale_count(500_000))
    light = _generate_smooth_field(rng, side)
    channels = [rng.normal(128 + 45 * light + 25 * _generate_smooth_field(rng, side), 4) for _ in range(3)]
    pixels = np.column_stack(channels).round().clip(0, 255)
    return rng.choice(pixels, 256, replace=False), pixels


def generate_distant_queries(runner: Runner) -> Workload:
    """Points in a square, and queries at 2 to 10 times its width from it."""
    rng, count = runner.make_rng("far"), runner.scale_count(30_000)
    offsets = rng.uniform(2, 10, count) * np.exp(2j * np.pi * rng.random(count))
    return rng.random((runner.scale_count(100_000), 2)), 0.5 + np.column_stack([offsets.real, offsets.imag])


def generate_ranks(runner: Runner) -> Workload:
    rng = runner.make_rng("ranks")
    points = rng.integers(3, size=(runner.scale_count(100_000), 10))
    return points, rng.integers(3, size=(runner.scale_count(10_000), 10))


def generate_mask(runner: Runner) -> Workload:
    """The pixels of some blobs, and every pixel of the image, as for a distance transform."""
    side = math.isqrt(runner.scale_count(400 * 400))
    pixels, height = _list_grid_cells(side, side), _generate_smooth_field(runner.make_rng("mask"), side)
    return pixels[height > np.quantile(height, 0.8)], pixels


def generate_mesh(runner: Runner) -> Workload:
    """The vertices of a bumpy torus, and random points on its surface, as for a Chamfer distance."""

    def map_to_torus(fractions: np.ndarray) -> np.ndarray:
        u, v = 2 * np.pi * fractions.T
        tube = 0.3 + 0.05 * np.sin(7 * u) * np.cos(5 * v)
        ring = 1 + tube * np.cos(v)
        return np.column_stack([ring * np.cos(u), ring * np.sin(u), tube * np.sin(v)])

    side = math.isqrt(runner.scale_count(200_000) // 3)
    vertices = _list_grid_cells(3 * side, side) / [3 * side, side]
    samples = runner.make_rng("mesh").random((runner.scale_count(100_000), 2))
    return map_to_torus(vertices), map_to_torus(samples)


def generate_survey(runner: Runner) -> Workload:
    """A one-hot choice of four, three flags, three ranks of five, and two standardized measurements."""
    rng = runner.make_rng("survey")

    def generate_rows(count: int) -> np.ndarray:
        choice = np.eye(4)[rng.choice(4, count, p=[0.5, 0.25, 0.15, 0.1])]
        flags = rng.random((count, 3)) < [0.5, 0.3, 0.1]
        return np.column_stack([choice, flags, rng.binomial(4, 0.6, (count, 3)), rng.normal(size=(count, 2))])

    return generate_rows(runner.scale_count(50_000)), generate_rows(runner.scale_count(5000))


def load_letters(runner: Runner) -> Workload:
    dataset, get_queries = datasets.load_letters(runner)
    return dataset.points, get_queries()


def _list_grid_cells(rows: int, columns: int) -> np.ndarray:
    return np.indices((rows, columns)).reshape(2, -1).T


def _generate_smooth_field(rng: np.random.Generator, side: int) -> np.ndarray:
    """A smooth field over a square's pixels, with a variance near 1."""
    phases = _list_grid_cells(side, side) / side @ rng.normal(0, 15, (2, 8)) + rng.uniform(0, 2 * np.pi, 8)
    return np.sin(phases).sum(axis=1) / 2
