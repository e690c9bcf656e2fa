"""Converts scikit-learn's metric parameters to a space and a Minkowski exponent."""

import warnings
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

type Floats = NDArray[np.floating]
type MetricName = str | Callable[..., float]
type MetricParams = Mapping[str, object] | None

_KM_PER_RADIAN = 6371.0088  # the documented radius of "latlon"
_FLOAT32_POLE_DEGREES = np.degrees(np.float32(np.pi / 2), dtype=np.float64)  # rounds to more than 90
_MAX_LONGITUDE = 720  # the documented limit of "latlon"
_EXPONENTS = {
    **dict.fromkeys(("manhattan", "cityblock", "l1"), 1.0),
    **dict.fromkeys(("euclidean", "l2", "haversine"), 2.0),
    **dict.fromkeys(("chebyshev", "infinity"), np.inf),
}
_NAMED_EXPONENTS = {1.0: "manhattan", 2.0: "euclidean", np.inf: "chebyshev"}


class UnsupportedByIndexError(ValueError):
    """Input that an index does not support, and that can fall back to scikit-learn."""

    def add_path_hint(self) -> ValueError:
        return ValueError(f"{self}. With `path=`, every search uses the index; omit it to use scikit-learn")


class Measure(NamedTuple):
    """A metric. It converts between the user's units and the index's, which differ only for "haversine"."""

    name: str
    p: float

    @property
    def space(self) -> Literal["latlon", "euclidean"]:
        return "latlon" if self.name == "haversine" else "euclidean"

    def convert_to_coordinates(self, X: Floats) -> Floats:
        if self.name != "haversine":
            return X
        if X.shape[1] != 2:
            message = f"haversine takes two features, latitude and longitude, not {X.shape[1]}"
            raise UnsupportedByIndexError(message)
        degrees = np.degrees(X, dtype=np.float64)
        max_latitude, max_longitude = (max(-axis.min(), axis.max()) for axis in degrees.T)
        if not np.isfinite(max_latitude + max_longitude):
            raise UnsupportedByIndexError("the features contain NaN or inf")
        if max_latitude > _FLOAT32_POLE_DEGREES or max_longitude > _MAX_LONGITUDE:
            message = "haversine takes latitude (within ±90°), then longitude (within ±720°), in radians"
            warnings.warn(f"{message}; are these features swapped, or in degrees?", stacklevel=2)
            raise UnsupportedByIndexError(message)
        if max_latitude > 90:
            np.clip(degrees[:, 0], -90, 90, out=degrees[:, 0])
        return degrees

    def convert_to_features(self, coordinates: Floats) -> Floats:
        return np.radians(coordinates) if self.name == "haversine" else coordinates

    def convert_radius(self, radius: ArrayLike) -> ArrayLike:
        """Return the user's `radius` in the index's unit."""
        if self.name != "haversine":
            return radius
        # One ulp covers the rounding of both conversions, so a reported distance finds its point.
        return np.nextafter(np.asarray(radius, np.float64) * _KM_PER_RADIAN, np.inf)

    def convert_distances(self, distances: NDArray[np.float64]) -> NDArray[np.float64]:
        """Return the index's `distances` in the user's unit."""
        return distances / _KM_PER_RADIAN if self.name == "haversine" else distances


def resolve_metric(metric: MetricName, p: object, metric_params: MetricParams) -> Measure:
    other_params = dict(metric_params or {})
    p = other_params.pop("p", p)
    if not isinstance(metric, str) or metric not in ("minkowski", *_EXPONENTS):
        message = f"a kd-tree does not support metric={metric!r}, only minkowski, {', '.join(_EXPONENTS)}"
        raise UnsupportedByIndexError(message)
    if names := [name for name, value in other_params.items() if value is not None]:
        message = f"a kd-tree does not support metric_params {names}; to weight axes, scale the features"
        raise UnsupportedByIndexError(message)
    if metric != "minkowski":
        return Measure(metric, _EXPONENTS[metric])
    if not isinstance(p, Real) or not float(p) >= 1:
        raise UnsupportedByIndexError(f"a kd-tree does not support p={p!r}, only 1 or more")
    return Measure(_NAMED_EXPONENTS.get(float(p), "minkowski"), float(p))
