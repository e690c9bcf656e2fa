"""Redraw the pictures in docs/images: python scripts/pictures.py (needs the plot and demo extras)."""

from importlib.resources import files
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

import kdstore
from kdstore import plot

OUTPUT_DIRECTORY = Path(__file__).parent.parent / "docs" / "images"
SIX_POINTS = {"a": (2, 3), "b": (5, 4), "c": (9, 6), "d": (4, 7), "e": (8, 1), "f": (7, 2)}
QUERIES = {"six-points-near": (2.1, 3.1), "six-points-across": (2, 4.5), "six-points-backtrack": (3, 4.5)}


def create_axes(width: float, height: float) -> Axes:
    return Figure(figsize=(width, height), layout="constrained").subplots()


def save_figure(ax: Axes, name: str) -> None:
    ax.figure.savefig(OUTPUT_DIRECTORY / f"{name}.png", dpi=110, bbox_inches="tight")


def label_points(ax: Axes) -> Axes:
    for letter, point in SIX_POINTS.items():
        ax.annotate(letter, point, xytext=(-14, 3), textcoords="offset points", fontsize=12)
    return ax


def generate_street_scan(rng: np.random.Generator) -> np.ndarray:
    """Generate a LiDAR tile of 60 by 40 m, with uneven ground, gabled houses, round trees and outliers."""
    xy = rng.uniform(0, [60, 40], (60_000, 2))
    heights = 0.4 * np.sin(xy[:, 0] / 5) * np.cos(xy[:, 1] / 7)
    for x, y, angle in [(11, 10, 0.3), (30, 9, 0), (49, 12, 1.2), (14, 30, -0.4), (42, 31, 0.1)]:
        along, across = ((xy - [x, y]) @ [[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]]).T
        heights = np.where((abs(along) < 6) & (abs(across) < 4), 8 - 0.7 * abs(across), heights)
    for x, y, radius in [(27, 22, 3), (55, 34, 2.5), (4, 21, 2), (28, 35, 2.2), (38, 19, 1.8), (55, 23, 2)]:
        squared_height = radius**2 - ((xy - [x, y]) ** 2).sum(axis=1)
        heights = np.where(squared_height > 0, 4 + np.sqrt(abs(squared_height)), heights)
    points = np.column_stack([xy, rng.normal(heights, 0.01)])
    return np.vstack([points, rng.uniform([0, 0, 2], [60, 40, 20], (300, 3))])


def draw_lidar_recipe() -> Axes:
    """Draw the steps of the guide's recipe as three panels."""
    tile = kdstore.build(None, generate_street_scan(np.random.default_rng(2)), names=["x", "y", "z"])
    is_inlier = tile.cluster(1.0, min_samples=5) >= 0
    clean = tile.subset(is_inlier)
    above_ground = clean.where("z", ">", 1)
    labels, normals = above_ground.cluster(1.0, min_samples=5), clean.normals(k=16)

    figure = Figure(figsize=(13, 3.4), layout="constrained")
    raw, objects, slopes = figure.subplots(1, 3, sharex=True, sharey=True)
    x, y, z = tile.points(tile.ids).T
    raw.scatter(x[is_inlier], y[is_inlier], c=z[is_inlier], s=9, linewidths=0, cmap="Greys", vmin=-3, vmax=10)
    raw.scatter(x[~is_inlier], y[~is_inlier], color="#d1273b", s=7, linewidths=0)
    raw.set_title(f"{np.count_nonzero(~is_inlier)} stray returns found")
    plot.partition(above_ground, ax=objects, color=labels)
    objects.set(title=f"{labels.max() + 1} clusters above the ground, and the tree's cuts", ylabel="")
    for cuts in objects.collections:
        if cuts.get_gid():
            cuts.set_alpha(0.2)
    slopes.scatter(x[is_inlier], y[is_inlier], c=(normals + 1) / 2, s=9, linewidths=0)
    slopes.set_title("Normals, with x, y and z as red, green and blue")
    for ax in (raw, objects, slopes):
        ax.set(xlim=(0, 60), ylim=(0, 40), aspect=1, xlabel="x (m)")
    raw.set_ylabel("y (m)")
    return raw


def main() -> None:
    OUTPUT_DIRECTORY.mkdir(exist_ok=True)
    six_point_index = kdstore.build(None, list(SIX_POINTS.values()), names=["x", "y"], leaf_size=2)
    save_figure(label_points(plot.partition(six_point_index, ax=create_axes(5, 4.2))), "six-points")
    for name, query in QUERIES.items():
        ax = label_points(plot.search(six_point_index, query, ax=create_axes(7, 4.2)))
        ax.set(xlim=(0, 10), ylim=(0, 8.5))
        save_figure(ax, name)

    scattered = kdstore.build(None, np.random.default_rng(1).normal(size=(20_000, 2)), names=["x", "y"])
    save_figure(plot.search(scattered, (0.5, 0.3), k=12, ax=create_axes(8, 5.5)), "search")

    save_figure(draw_lidar_recipe(), "lidar")

    airports = kdstore.build(None, kdstore.read_points(str(files("airportsdata") / "airports.csv")))
    save_figure(plot.partition(airports, ax=create_axes(10, 5.4)), "airports")


if __name__ == "__main__":
    main()
