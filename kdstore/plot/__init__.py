"""Plots of an index on Matplotlib axes: its partition of the points, and the steps of one search."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .. import Index
from ..adapting import Door
from ..results import Step
from ..runtime.extras import require_extra

with require_extra("plot", "plotting"):
    from matplotlib import collections

from matplotlib.axes import Axes

from . import markers
from .markers import BLUE, DARK_GRAY, LIGHT_GRAY, ORANGE, RED, Floats, compute_marker_area, draw_markers
from .projections import Projection, make_projection

__all__ = ["partition", "search"]

_MAX_LEVELS = 8  # 256 cells; more lines would hide the points
_MAX_POINTS = 30_000
_BACKGROUND_POINTS = 3_000  # drawn around a query


def partition(
    index: Index, *, ax: Axes | None = None, axes: Sequence[int] = (0, 1), color: str | ArrayLike | None = None
) -> Axes:
    """Draw the points and the tree's splits, with thicker lines for the upper levels.

    A large index is shown by its top eight levels and a uniform sample of its points.

    Parameters
    ----------
    index : Index
    ax : matplotlib.axes.Axes, optional
        Where to draw. By default, a new pyplot figure.
    axes : pair of int
        The horizontal and the vertical coordinate. Splits along other coordinates are omitted. On a sphere,
        longitude or right ascension is always horizontal, and both axes are in degrees.
    color : str or array_like of shape (len(index),), optional
        A column name, or a value for each entry of `index.ids`. An array of integers holds labels, such as
        those of `Index.cluster`: each gets a distinct color, and -1 is gray. Other numbers and times get a
        color scale, and text gets a legend.

    Returns
    -------
    matplotlib.axes.Axes

    Raises
    ------
    ValueError
        If `axes` is not two different coordinates, or `color` has the wrong shape.
    KeyError
        If `color` names no column.

    Examples
    --------
    >>> import kdstore.plot
    >>> index = kdstore.build(None, [[2, 3], [5, 4], [9, 6], [4, 7]], leaf_size=2)
    >>> kdstore.plot.partition(index).figure.savefig("partition.png")
    """
    projection = make_projection(index, axes)
    ids = _sample_ids(index)
    values = index.take(ids, color) if isinstance(color, str) else _select_color_values(index, ids, color)
    ax = projection.prepare_axes(ax)
    level_count = min(index.depth, _MAX_LEVELS) if len(index) else 0
    count_text = f"{len(ids):,} of {len(index):,}" if len(ids) < len(index) else f"{len(index):,}"
    ax.set_title(f"{count_text} points, {level_count} of {index.depth} levels of cuts")
    if not len(index):
        return ax

    positions = projection.project(index.points(ids))
    style: markers.Style = {"s": compute_marker_area(len(ids)), "rasterized": len(ids) > _BACKGROUND_POINTS}
    if values is None:
        draw_markers(ax, positions, color=BLUE, **style)
    elif not isinstance(color, str) and values.dtype.kind in "iu":
        markers.draw_integer_labels(ax, positions, values, style)
    else:
        draw = markers.draw_color_scale if values.dtype.kind in "iufM" else markers.draw_categories
        draw(ax, positions, values, color if isinstance(color, str) else "", style)
    low, high = projection.set_limits(ax, np.vstack([positions, projection.project(index.bounds)]), 0.06)
    for level, lines in enumerate(projection.iter_split_lines(level_count, low, high)):
        width = 2.2 * 0.76**level
        splits = collections.LineCollection(lines, colors=DARK_GRAY, linewidths=width, gid=f"cuts-{level}")
        ax.add_collection(splits, autolim=False)
    return ax


def search(index: Index, x: ArrayLike, k: int = 1, *, ax: Axes | None = None, axes: Sequence[int] = (0, 1)) -> Axes:
    """Draw the steps of ``index.explain(x, k)``, zoomed to the leaves that were scanned.

    The plot shows the query, the scanned leaves, the pruned branches, the neighbors, and a circle for each
    value that the k-th best distance took.

    Parameters
    ----------
    index : Index
    x : array_like of shape (ndim,)
        One query, in the index's coordinate order and unit, such as (latitude, longitude) in degrees.
    k : int
        The number of neighbors.
    ax, axes : matplotlib.axes.Axes, pair of int
        As in `partition`.

    Returns
    -------
    matplotlib.axes.Axes

    Raises
    ------
    ValueError
        If `x` is not one valid point, `k` is below 1, or `axes` is not two different coordinates.

    Examples
    --------
    >>> import kdstore.plot
    >>> index = kdstore.build(None, [[2, 3], [5, 4], [9, 6], [4, 7]], leaf_size=2)
    >>> kdstore.plot.search(index, [5, 5], k=2).figure.savefig("search.png")
    """
    projection = make_projection(index, axes)
    query = Door.of(index).coordinates(x, "queries")
    steps = index.explain(query, k)
    distances, ids = (array.ravel() for array in index.query(query, max(k, _BACKGROUND_POINTS)))
    ids = ids[np.isfinite(distances)]
    positions = projection.project(index.points(ids))
    center = projection.project(query.astype(float).reshape(1, -1))
    scanned, pruned = (
        _compute_node_corners(projection, [step for step in steps if step.action == action])
        for action in ("scan", "prune")
    )
    # A search stops tightening its bound once nothing is left to prune, so the result gives the last radius.
    final_radius = float(distances[k - 1])
    radii = {final_radius} | {s.best_distance for s in steps if s.best_distance > final_radius * (1 + 1e-9)}
    circles = [projection.make_circle(center[0], radius) for radius in sorted(radii) if radius < np.inf]

    ax = projection.prepare_axes(ax)
    for boxes, label, color, alpha in ((pruned, "pruned", LIGHT_GRAY, 0.25), (scanned, "scanned", ORANGE, 0.3)):
        colors: markers.Style = {"edgecolors": color, "facecolors": [(color, alpha)]}
        ax.add_collection(collections.PolyCollection(list(boxes), label=label, **colors))
        point_boxes = boxes[np.ptp(boxes, axis=1).max(axis=1) == 0, 0]  # a box around one point has no extent
        draw_markers(ax, point_boxes, s=190, marker="s", linewidths=1, **colors)
    for lines, label, style in (
        (circles[1:], "earlier bounds", {"linestyles": "--"}),
        (circles[:1], "final bound", {"linewidths": 1.8}),
    ):
        if lines:
            ax.add_collection(collections.LineCollection(lines, colors=BLUE, label=label, **style))
    area = max(compute_marker_area(len(ids)), 9)
    draw_markers(ax, positions, s=area, color=DARK_GRAY, zorder=3)
    draw_markers(ax, positions[:k], s=area + 30, color=BLUE, zorder=4, label="nearest")
    draw_markers(ax, center, s=150, color=RED, marker="*", zorder=5, label="query")

    visible = np.vstack([center, positions[: max(k, 64)], *scanned, *circles[:1]])
    projection.set_limits(ax, visible, 0.15, pad_short_axis=True)
    ax.set_title(f"Leaves scanned: {len(scanned):,} of {2**index.depth:,}. Branches pruned: {len(pruned):,}")
    ax.legend(**markers.LEGEND_STYLE)
    return ax


def _sample_ids(index: Index) -> NDArray[np.int64]:
    """Sample from the whole tree, reading a bounded number of leaves."""
    if len(index) <= _MAX_POINTS:
        return index.ids
    leaf_count = 2**index.depth
    ids = index.leaf_ids(np.linspace(0, leaf_count - 1, min(leaf_count, _MAX_POINTS)).astype(np.int64))
    return np.random.default_rng(0).choice(ids, min(len(ids), _MAX_POINTS), replace=False)


def _select_color_values(index: Index, ids: NDArray[np.int64], values: ArrayLike | None) -> np.ndarray | None:
    """Return the elements for `ids` of `values`, which is aligned with `index.ids`."""
    if values is None:
        return None
    array = values if isinstance(values, np.ma.MaskedArray) else np.asarray(values)
    if array.shape != (len(index),):
        raise ValueError(
            f"color must name a column, or have a value for each of the {len(index):,} entries of index.ids, "
            f"not the shape {array.shape}"
        )
    has_gaps = index.next_id != len(index)  # only then must all the ids be listed
    return array[np.searchsorted(index.ids, ids) if has_gaps else ids]


def _compute_node_corners(projection: Projection, steps: list[Step]) -> Floats:
    """Return the corners of each step's bounding box, shape (steps, 4, 2)."""
    boxes = [np.empty((0, 4, 2))]
    for level in sorted({step.level for step in steps}):
        nodes = projection.index.nodes(level, [step.node for step in steps if step.level == level])
        (left, bottom), (right, top) = (projection.select_axes(side).T for side in (nodes.lows, nodes.highs))
        boxes.append(np.transpose([(left, bottom), (right, bottom), (right, top), (left, top)], (2, 0, 1)))
    return np.concatenate(boxes)
