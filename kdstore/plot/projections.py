"""Projects an index's points, splits and search circles onto a plot's two axes."""

from collections.abc import Iterator, Sequence

import numpy as np
from matplotlib.axes import Axes

from .. import Index
from ..adapting import Door
from .markers import Floats, set_literal_text

_SPHERE_AXIS_NAMES = {"latlon": ["latitude", "longitude"], "radec": ["right ascension", "declination"]}


class Projection:
    """Two of an index's coordinates as a plot's axes. A one-dimensional index lies along y = 0."""

    def __init__(self, index: Index, axes: Sequence[int]) -> None:
        self.index, self.axes = index, list(axes)
        periods = [*(index.period or [None] * index.ndim), None]
        self.periods = [periods[axis] for axis in axes]
        self.origins = [0.0, 0.0]  # the lower limit of each periodic axis

    def select_axes(self, points: Floats) -> Floats:
        return np.column_stack([points, np.zeros(len(points))])[:, self.axes]

    def project(self, points: Floats) -> Floats:
        return self.wrap(self.select_axes(points))

    def wrap(self, positions: Floats) -> Floats:
        for axis, (origin, period) in enumerate(zip(self.origins, self.periods)):
            if period:
                positions[:, axis] = (positions[:, axis] - origin) % period + origin
        return positions

    def make_polyline(self, positions: Floats) -> Floats:
        """Wrap `positions`, and insert NaN to break the line wherever it crosses a periodic boundary."""
        positions = self.wrap(positions)
        is_jump = np.abs(np.diff(positions, axis=0)) > [(period or np.inf) / 2 for period in self.periods]
        return np.insert(positions, np.flatnonzero(is_jump.any(axis=1)) + 1, np.nan, axis=0)

    def make_circle(self, center: Floats, radius: float) -> Floats:
        angles = np.linspace(0, 2 * np.pi, 361)
        return self.make_polyline(center + radius * np.column_stack([np.cos(angles), np.sin(angles)]))

    def prepare_axes(self, ax: Axes | None) -> Axes:
        if ax is None:
            from matplotlib import pyplot

            ax = pyplot.figure(layout="constrained").subplots()
        numbered_names = [f"axis {axis}" for axis in range(self.index.ndim)]
        names = [*(self.index.names or _SPHERE_AXIS_NAMES.get(self.index.space, numbered_names)), ""]
        set_literal_text(ax.xaxis.label, names[self.axes[0]])
        set_literal_text(ax.yaxis.label, names[self.axes[1]])
        return ax

    def compute_aspect(self, center: Floats) -> float:
        return 1.0

    def set_limits(
        self, ax: Axes, positions: Floats, margin: float, *, pad_short_axis: bool = False
    ) -> tuple[Floats, Floats]:
        """Fit the limits to `positions` and return them. A very narrow plot is stretched."""
        low, high = np.nanmin(positions, axis=0), np.nanmax(positions, axis=0)
        center, half_size = (low + high) / 2, (high - low) * (0.5 + margin)
        scale = np.array([1.0, self.compute_aspect(center)])
        longest = (half_size * scale).max() or max(1.0, np.abs(center).max() * 1e-6)
        half_size = np.maximum(half_size, longest / scale * np.where(pad_short_axis | (half_size == 0), 0.6, 0))
        low, high = center - half_size, center + half_size
        ax.set(xlim=(low[0], high[0]), ylim=(low[1], high[1]))
        if (half_size * scale).min() > longest / 5:
            ax.set_aspect(scale[1])
        return low, high

    def iter_split_lines(self, level_count: int, low: Floats, high: Floats) -> Iterator[list[Floats]]:
        """Yield the lines that divide each level's cells. The root's cell spans `low` to `high`."""
        cells = self.make_root_cell(low, high)[np.newaxis]  # (nodes, low or high, coordinate)
        for level in range(level_count):
            nodes = self.index.nodes(level)
            assert nodes.axes is not None and nodes.cuts is not None  # the level is above the leaves
            splits = zip(cells, nodes.axes, nodes.cuts, nodes.counts)
            lines = [line for *split, count in splits if count > 1 for line in self.iter_cell_lines(*split)]
            cells, left = cells.repeat(2, axis=0), 2 * np.arange(len(cells))
            cells[left, 1, nodes.axes] = cells[left + 1, 0, nodes.axes] = nodes.cuts
            # A node above the segments of a directory index has no split, so its children's boxes are drawn.
            for child in left[np.isnan(nodes.cuts)]:
                children = self.index.nodes(level + 1, [child, child + 1])
                for side in np.flatnonzero(children.counts):
                    corners = self.select_axes(np.array([children.lows[side], children.highs[side]]))
                    cells[child + side] = self.make_root_cell(*corners)
                    if children.counts.all():
                        lines.append(corners[[[0, 0], [1, 0], [1, 1], [0, 1], [0, 0]], [0, 1]])
            yield lines

    def make_root_cell(self, low: Floats, high: Floats) -> Floats:
        cell = np.zeros((2, self.index.ndim + 1))
        cell[:, self.axes] = low, high
        return cell

    def iter_cell_lines(self, cell: Floats, axis: int, split_value: float) -> Iterator[Floats]:
        if axis in self.axes and np.isfinite(split_value):
            endpoints = cell.copy()
            endpoints[:, axis] = split_value
            yield endpoints[:, self.axes]


class MapProjection(Projection):
    """An equirectangular map. The tree splits unit vectors with planes, which meet the sphere in arcs."""

    def __init__(self, index: Index) -> None:
        super().__init__(index, (1, 0) if index.space == "latlon" else (0, 1))  # east, then north
        self.periods = [360.0, None]
        center_longitude = float(self.select_axes(index.bounds)[:, 0].mean()) if len(index) else 0.0
        self.origins = [center_longitude - 180, 0.0]

    def compute_aspect(self, center: Floats) -> float:
        return 1 / max(np.cos(np.radians(center[1])), 0.2)

    def set_limits(
        self, ax: Axes, positions: Floats, margin: float, *, pad_short_axis: bool = False
    ) -> tuple[Floats, Floats]:
        limits = super().set_limits(ax, positions, margin, pad_short_axis=pad_short_axis)
        low, high = np.clip(limits, [self.origins[0], -90], [self.origins[0] + 360, 90])
        ax.set(xlim=(low[0], high[0]), ylim=(low[1], high[1]))
        return low, high

    def project_vectors(self, vectors: Floats) -> Floats:
        x, y, z = vectors.T
        return self.make_polyline(np.degrees(np.column_stack([np.arctan2(y, x), np.arctan2(z, np.hypot(x, y))])))

    def make_circle(self, center: Floats, radius: float) -> Floats:
        up, north, east = _compute_unit_vectors(center + np.array([[0, 0], [0, 90], [90, -center[1]]]))
        angular_radius = radius / Door.of(self.index).space.make_metric(2).radius
        bearings = np.linspace(0, 2 * np.pi, 361)[:, None]
        directions = np.cos(bearings) * north + np.sin(bearings) * east
        return self.project_vectors(np.cos(angular_radius) * up + np.sin(angular_radius) * directions)

    def make_root_cell(self, low: Floats, high: Floats) -> Floats:
        grid = np.stack(np.meshgrid(*np.linspace(low, high, 65).T), axis=-1).reshape(-1, 2)
        vectors = _compute_unit_vectors(grid)
        padding = 0.05 * np.ptp(vectors, axis=0)  # the sphere extends beyond the samples' bounding box
        return np.array([vectors.min(axis=0) - padding, vectors.max(axis=0) + padding])

    def iter_cell_lines(self, cell: Floats, axis: int, split_value: float) -> Iterator[Floats]:
        if not abs(split_value) < 1:
            return
        radius, other_axes = np.sqrt(1 - split_value * split_value), [(axis + 1) % 3, (axis + 2) % 3]
        low, high = cell[:, other_axes]
        bounds = np.clip(cell[:, other_axes] / radius, -1, 1)
        x_angles, y_angles = np.arccos(bounds[:, 0]), np.arcsin(bounds[:, 1])
        crossings = np.unique(np.concatenate([x_angles, -x_angles, y_angles, np.pi - y_angles]) % (2 * np.pi))
        for start, stop in zip(crossings, [*crossings[1:], crossings[0] + 2 * np.pi]):
            angles = np.linspace(start, stop, 129)
            arc = np.full((len(angles), 3), float(split_value))
            arc[:, other_axes] = radius * np.column_stack([np.cos(angles), np.sin(angles)])
            midpoint = arc[64, other_axes]
            if np.all((low <= midpoint) & (midpoint <= high)):
                yield self.project_vectors(arc)


def _compute_unit_vectors(positions: Floats) -> Floats:
    east, north = np.radians(positions).T
    return np.column_stack([np.cos(north) * np.cos(east), np.cos(north) * np.sin(east), np.sin(north)])


def make_projection(index: Index, axes: Sequence[int]) -> Projection:
    ndim = max(index.ndim, 2)
    if len(axes) != 2 or axes[0] == axes[1] or any(axis not in range(ndim) for axis in axes):
        raise ValueError(f"axes must be two different coordinates, numbered 0 to {ndim - 1}, not {axes!r}")
    return Projection(index, axes) if index.space == "euclidean" else MapProjection(index)
