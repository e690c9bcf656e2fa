"""Maps input coordinates to the tree's axes: unit vectors on a sphere, or values wrapped into a period."""

import math

from .array_types import Float64Array
from .tree_layout import MAX_COORDINATE

MAX_LONGITUDE = 720.0


def compute_sin_cos(degrees: float) -> tuple[float, float]:
    """Reduces the angle exactly to ±45 degrees first, so 180 and -180, or 0 and 360, give equal results."""
    quarters = math.floor(degrees / 90 + 0.5)
    angle = (degrees - 90.0 * quarters) * (math.pi / 180)
    square = angle * angle
    # Taylor series, with truncation error below 1e-17. Unlike the C library's functions, they are bit-
    # identical on every system, so a stored point is always at distance 0 from itself.
    sine = cosine = 1.0
    for order in range(16, 0, -2):
        sine = 1 - sine * square * (1 / (order * (order + 1)))
        cosine = 1 - cosine * square * (1 / (order * (order - 1)))
    sine *= angle
    sine, cosine = (cosine, -sine) if quarters & 1 else (sine, cosine)
    sign = 1.0 - (quarters & 2)
    return sign * sine, sign * cosine


def embed_on_sphere(
    angles: Float64Array, latitude_axis: int, vectors: Float64Array, width: int, start: int, stop: int
) -> None:
    """Write x, y and z to the start of each row of `vectors`; x is NaN for angles out of range."""
    for row in range(start, stop):
        latitude, longitude = angles[2 * row + latitude_axis], angles[2 * row + 1 - latitude_axis]
        is_valid = (abs(latitude) <= 90) & (abs(longitude) <= MAX_LONGITUDE)
        z, ring_radius = compute_sin_cos(latitude if is_valid else 0.0)
        y, x = compute_sin_cos(longitude if is_valid else 0.0)
        vectors[row * width] = ring_radius * x if is_valid else math.nan
        vectors[row * width + 1] = ring_radius * y
        vectors[row * width + 2] = z


def wrap_value(value: float, period: float) -> float:
    """Return `value` modulo `period`, in [0, period). Both must be finite."""
    value %= period
    return value if value < period else 0.0  # a tiny negative value rounds up to the period


def wrap_points(
    points: Float64Array, periods: Float64Array, embedded: Float64Array, width: int, start: int, stop: int
) -> None:
    """Write the wrapped coordinates to the start of each row of `embedded`."""
    for row in range(start, stop):
        for axis in range(len(periods)):
            value, period = points[row * len(periods) + axis], periods[axis]
            is_outside = not 0 <= value < period and period < math.inf
            if is_outside and abs(value) <= MAX_COORDINATE:  # an invalid value must stay invalid
                value = wrap_value(value, period)
            embedded[row * width + axis] = value
