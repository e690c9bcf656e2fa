"""One class per coordinate space: its axes and units, its embedding in the tree's axes, and its metric."""

import math
import numbers
from collections.abc import Callable
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np

from .compiler import get_kernel
from .kernels import embedding
from .kernels.array_types import EMPTY_FLOAT64, Array
from .kernels.search import metrics
from .kernels.tree_layout import MAX_COORDINATE, MIN_EXTENT, is_in_range
from .runtime import threads
from .type_aliases import Period

_METRIC_CODES = {1.0: metrics.MANHATTAN, 2.0: metrics.EUCLIDEAN, math.inf: metrics.CHEBYSHEV}
_FULL_CIRCLE_DEGREES = 360.0
_ARCSECONDS_PER_DEGREE = 3600.0


class Axis(NamedTuple):
    title: str
    direction: Literal["east", "north", "up"]
    column_names: tuple[str, ...]  # common names, in order of preference


class UnitScale(NamedTuple):
    """A unit in meters and in arcseconds; None where the conversion does not apply."""

    meters: float | None = None
    arcseconds: float | None = None


class Space:
    name: ClassVar[str]
    axes: ClassVar[tuple[Axis, ...]]
    unit: ClassVar[str | None] = None  # of distances
    coordinate_scale: ClassVar[UnitScale] = UnitScale()
    distance_scale: ClassVar[UnitScale] = UnitScale()
    is_sphere: ClassVar[bool] = False

    def __init__(self, dims: int, tree_dims: int, period: list[float | None] | None) -> None:
        self.dims, self.tree_dims, self.period = dims, tree_dims, period
        self.is_identity = not self.is_sphere and period is None
        self._periods = EMPTY_FLOAT64 if period is None else np.array([p or math.inf for p in period])

    def get_period(self, axis: int) -> float | None:
        """Return the period of `axis`, or None if it does not wrap."""
        raise NotImplementedError

    def _make_metric(self, p: float) -> metrics.Metric:
        raise NotImplementedError

    def _get_embedding(self) -> tuple[Callable[..., None], Array | int]:
        """Return the kernel that maps points to the tree's axes, and its second argument."""
        raise NotImplementedError

    def _describe_range_error(self, point: Array) -> str:
        raise NotImplementedError

    def _wrap_intervals(self, low: Array, high: Array, period: float) -> Array:
        raise NotImplementedError

    def make_metric(self, p: float) -> metrics.Metric:
        if not isinstance(p, numbers.Real) or not p >= 1:
            raise ValueError(f"p must be from 1 to inf, not {p!r}")
        return self._make_metric(p)

    def embed_points(self, points: Array, *, with_originals: bool = False, workers: int = 1) -> Array:
        """Map (m, dims) `points` to the tree's axes. An invalid row stays invalid."""
        if self.is_identity:
            return points
        points = np.require(points, np.float64, ["C", "A"])
        embedded = np.empty((len(points), self.tree_dims + with_originals * self.dims))
        kernel, setting = self._get_embedding()
        threads.run_kernel_in_slices(
            get_kernel(kernel), (points, setting, embedded, embedded.shape[1]), len(points), workers, 4096
        )
        if with_originals:
            embedded[:, self.tree_dims :] = points
        return embedded

    def embed_point(self, point: Array) -> Array:
        """Like `embed_points`, for one contiguous float64 point of any shape, with less overhead."""
        if self.is_identity:
            return point
        embedded, (kernel, setting) = np.empty(self.tree_dims), self._get_embedding()
        get_kernel(kernel)(point, setting, embedded, self.tree_dims, 0, 1)
        return embedded

    @classmethod
    def find_valid_coordinates(cls, points: Array) -> Array:
        """Return a mask, in the shape of `points`, of the coordinates that denote a position."""
        return np.asarray(np.isfinite(points))

    def find_invalid_rows(self, points: Array) -> Array:
        """Return a mask of the rows that `invalid="skip"` drops."""
        return np.asarray(~self.find_valid_coordinates(points).all(axis=1))

    def make_point_error(self, point: Array, row: int, argument_name: str) -> ValueError:
        """Return the error for a point that the kernels rejected."""
        coordinates = tuple(point.tolist()) if len(point) <= 8 else f"with {len(point)} coordinates"
        prefix = f"row {row} of the {argument_name}, {coordinates},"
        if np.isfinite(point).all():
            return ValueError(f"{prefix} {self._describe_range_error(point)}")
        hint = ", or pass `invalid='skip'`" if argument_name == "points" else ""
        return ValueError(f"{prefix} is not finite (NaN or inf); remove the row{hint}")

    def find_invalid_box(self, lows: Array, highs: Array) -> tuple[int, str] | None:
        """Return the index of the first invalid box and the reason, or None."""
        for box_index, axis in np.argwhere(lows > highs).tolist() if (lows > highs).any() else ():
            if self.get_period(axis) is None:
                ends = f"{lows[box_index, axis]} > {highs[box_index, axis]}"
                return box_index, f"lo is above hi on axis {axis} ({ends}), which does not wrap"
        return None

    def make_intervals(self, axis: int, low: Array, high: Array) -> Array:
        """Return the intervals that cover each box on `axis`, with shape (boxes, intervals, 2)."""
        if (period := self.get_period(axis)) is None:
            return np.stack([low, high], axis=1)[:, None]
        with np.errstate(invalid="ignore", over="ignore"):
            intervals = self._wrap_intervals(low, high, period)
            intervals[(high - low >= period) | np.isinf(low) | np.isinf(high)] = -np.inf, np.inf
        return intervals

    def make_box_metric(self, lo: Array, hi: Array) -> metrics.BoxMetric:
        """Return the metric for one inclusive box that `find_invalid_box` accepts."""
        if self.is_identity:
            return metrics.BoxMetric(self.dims, 0, np.array([lo, hi]).T.ravel(), 1)
        intervals = stack_intervals(
            [self.make_intervals(axis, lo[axis, None], hi[axis, None]) for axis in range(self.dims)]
        )
        first_axis = self.tree_dims if self.is_sphere else 0
        return metrics.BoxMetric(self.dims, first_axis, intervals.reshape(-1), intervals.shape[2])


def stack_intervals(axes: list[Array]) -> Array:
    """Pad each axis's intervals by repetition, and stack them as (boxes, axes, intervals, 2)."""
    interval_indices = np.arange(max(intervals.shape[1] for intervals in axes))
    return np.stack([intervals.take(interval_indices, axis=1, mode="clip") for intervals in axes], axis=1)


class Euclidean(Space):
    """Any number of axes, each optionally periodic, in the data's own unit."""

    name = "euclidean"
    axes = (Axis("x", "east", ("x",)), Axis("y", "north", ("y",)), Axis("z", "up", ("z",)))

    def __init__(self, dims: int, period: Period = None) -> None:
        super().__init__(dims, dims, _validate_period(period, dims))

    def get_period(self, axis: int) -> float | None:
        return self.period[axis] if self.period else None

    def _make_metric(self, p: float) -> metrics.Metric:
        type_code = _METRIC_CODES.get(float(p), metrics.MINKOWSKI)
        return metrics.Metric(type_code, self.dims, self._periods, float(p), 0.0)

    def _get_embedding(self) -> tuple[Callable[..., None], Array]:
        return embedding.wrap_points, self._periods

    def _describe_range_error(self, point: Array) -> str:
        return f"has a coordinate beyond ±{MAX_COORDINATE:g}; rescale the data"

    def _wrap_intervals(self, low: Array, high: Array, period: float) -> Array:
        low, high = (np.where(wrapped < period, wrapped, 0.0) for wrapped in (low % period, high % period))
        first, second = (low, np.where(low > high, np.inf, high)), (np.where(low > high, 0.0, low), high)
        return np.transpose([first, second], (2, 0, 1))


class Sphere(Space):
    """Two angles in degrees, with distances along great circles."""

    radius: ClassVar[float]  # `unit` per radian
    latitude_axis: ClassVar[int]
    limits: ClassVar[tuple[float, float]]  # the max magnitude of each coordinate
    coordinate_scale = UnitScale(arcseconds=_ARCSECONDS_PER_DEGREE)
    is_sphere = True

    def __init__(self, dims: int, period: Period = None) -> None:
        if dims != 2:
            titles = " and ".join(axis.title for axis in self.axes)
            raise ValueError(f"space={self.name!r} takes two coordinates, {titles}, not {dims}")
        if period is not None:
            raise ValueError(f"period applies only to space='euclidean', not {self.name!r}")
        super().__init__(2, 3, None)

    def get_period(self, axis: int) -> float | None:
        return None if axis == self.latitude_axis else _FULL_CIRCLE_DEGREES

    def _make_metric(self, p: float) -> metrics.Metric:
        if p != 2:
            raise ValueError(f"space={self.name!r} measures great-circle arcs, so p={p} does not apply")
        return metrics.Metric(metrics.SPHERE, 3, EMPTY_FLOAT64, 2.0, self.radius)

    def _get_embedding(self) -> tuple[Callable[..., None], int]:
        return embedding.embed_on_sphere, self.latitude_axis

    @classmethod
    def find_valid_coordinates(cls, points: Array) -> Array:
        # Column by column: broadcasting over two columns is several times slower.
        return np.column_stack([np.abs(axis) <= limit for axis, limit in zip(points.T, cls.limits)])

    def _describe_range_error(self, point: Array) -> str:
        if abs(point[self.latitude_axis]) > 90:
            return (
                f"has a {self.axes[self.latitude_axis].title} outside -90 to 90; "
                f"are the columns swapped? {self.axes[0].title.capitalize()} comes first"
            )
        title = self.axes[1 - self.latitude_axis].title
        return f"has a {title} beyond ±{embedding.MAX_LONGITUDE:g}; are the coordinates in degrees?"

    def find_invalid_box(self, lows: Array, highs: Array) -> tuple[int, str] | None:
        ends = np.abs([lows[:, self.latitude_axis], highs[:, self.latitude_axis]])
        violations = [violation] if (violation := super().find_invalid_box(lows, highs)) else []
        if (is_out_of_range := ((ends > 90) & (ends < np.inf)).any(axis=0)).any():
            reason = f"the box's {self.axes[self.latitude_axis].title} is outside -90 to 90; are the axes swapped?"
            violations.append((int(is_out_of_range.argmax()), reason))
        return min(violations, default=None)

    def _wrap_intervals(self, low: Array, high: Array, period: float) -> Array:
        # Longitudes are stored unwrapped, so the interval is repeated for every period that they may span.
        wrap_counts = np.where(low > high, np.ceil((low - high) / period), 0)[:, None]
        images = np.arange(-3, 3) - np.round(low / period)[:, None]
        return np.stack([low[:, None] + images * period, high[:, None] + (images + wrap_counts) * period], axis=2)


class LatLon(Sphere):
    name, unit, radius = "latlon", "km", 6371.0088
    axes = (
        Axis("latitude", "north", ("lat", "latitude")),
        Axis("longitude", "east", ("lon", "lng", "long", "longitude")),
    )
    latitude_axis, limits = 0, (90.0, embedding.MAX_LONGITUDE)
    distance_scale = UnitScale(1000.0, math.degrees(1 / radius) * _ARCSECONDS_PER_DEGREE)


class RaDec(Sphere):
    name, unit, radius = "radec", "arcsec", 180 * _ARCSECONDS_PER_DEGREE / math.pi
    axes = (Axis("right ascension", "east", ("ra",)), Axis("declination", "north", ("dec",)))
    latitude_axis, limits = 1, (embedding.MAX_LONGITUDE, 90.0)
    distance_scale = UnitScale(arcseconds=1.0)


SPHERES: dict[str, type[Sphere]] = {sphere.name: sphere for sphere in (LatLon, RaDec)}
# In the order in which a table's column names are matched against them.
SPACES: dict[str, type[Sphere] | type[Euclidean]] = {**SPHERES, Euclidean.name: Euclidean}


def make_space(name: str, dims: int, period: Period = None) -> Space:
    check_space_name(name)
    return SPACES[name](dims, period)


def check_space_name(name: str) -> None:
    if not isinstance(name, str) or name not in SPACES:
        raise ValueError(f"space must be one of {', '.join(map(repr, SPACES))}, not {name!r}")


def find_rows_in_range(embedded: Array) -> Array:
    """Return a mask of the rows that the kernels accept."""
    return np.all(is_in_range(embedded.astype(np.float64, copy=False)), axis=1)


def check_extent(lows: Array, highs: Array) -> None:
    """Reject a bounding box, on the tree's axes, whose squared extent underflows."""
    extent = float(np.subtract(highs, lows, dtype=np.float64).max())
    if 0 < extent < MIN_EXTENT:
        raise ValueError(
            f"the points span only {extent:g}, and squared distances cannot tell points apart "
            f"below {MIN_EXTENT:g}; rescale the data"
        )


def _validate_period(period: Period, dims: int) -> list[float | None] | None:
    if period is None:
        return None
    values: Any = period  # a scalar, a sequence or any library's array
    periods = [values] * dims if np.ndim(values) == 0 else list(values)
    if len(periods) != dims or not all(
        p is None or (isinstance(p, numbers.Real) and MIN_EXTENT <= float(p) <= MAX_COORDINATE) for p in periods
    ):
        raise ValueError(f"period must be a positive, finite number, or {dims} of them or None, not {period!r}")
    return [None if p is None else float(p) for p in periods] if any(periods) else None
