"""The linear scan that every search is checked against. It shares no code with kdstore.

`compute_distances` returns the query-to-point distance matrix, from which the other functions derive results:

    distances, ids = oracle.find_nearest(oracle.compute_distances(points, queries), k=3)

For p = 1, 2 and inf in Euclidean space the matrix equals kdstore's distances bit for bit. For other p and on
a sphere it uses different formulas, and matches up to rounding.
"""

import numpy as np

MISSING = 0x7FFFFFFF7FFFFFFF
UNITS_PER_RADIAN = {"latlon": 6371.0088, "radec": 3600 * 180 / np.pi}
LONGITUDE_AXIS = {"latlon": 1, "radec": 0}


def compute_distances(points, queries, *, space="euclidean", period=None, p=2, keep=None):
    """Return the (queries, points) distance matrix, with NaN for points where the mask `keep` is false."""
    points = np.asarray(points, np.float64)
    queries = np.asarray(queries, np.float64).reshape(-1, points.shape[1])
    matrix = (
        _compute_minkowski_distances(points, queries, period, p)
        if space == "euclidean"
        else _compute_great_circle_distances(points, queries, space)
    )
    return matrix if keep is None else np.where(keep, matrix, np.nan)


def find_nearest(matrix, k=1, *, max_distance=np.inf, exclude=None):
    """Return (distances, ids), each of shape (queries, k), sorted by distance and id, and padded."""
    distances, ids = np.full((len(matrix), k), np.inf), np.full((len(matrix), k), MISSING)
    for query, row in enumerate(matrix):
        hits = _find_sorted_hits(row, max_distance)
        hits = (hits if exclude is None else hits[hits != exclude[query]])[:k]
        distances[query, : len(hits)], ids[query, : len(hits)] = row[hits], hits
    return distances, ids


def find_within_radius(matrix, r):
    """Return (distances, ids, offsets) of the hits within `r`, a scalar or one radius per query."""
    hits = [_find_sorted_hits(row, radius) for row, radius in zip(matrix, np.broadcast_to(r, len(matrix)))]
    counts = np.array([len(query_hits) for query_hits in hits], np.int64)
    ids = np.concatenate([np.empty(0, np.int64), *hits])
    return matrix[np.repeat(np.arange(len(matrix)), counts), ids], ids, np.append(0, np.cumsum(counts))


def find_pairs(matrix, r, *, same):
    """Return (i, j, distances) sorted by (i, j). With `same`, both sides are one point set, and i < j."""
    is_close = matrix <= r
    i, j = np.nonzero(np.triu(is_close, 1) if same else is_close)
    return i, j, matrix[i, j]


def find_in_box(points, lo, hi, *, space="euclidean", period=None, keep=None):
    """Return the sorted ids inside an inclusive box, which wraps on a periodic axis where lo > hi."""
    points = np.asarray(points, np.float64)
    periods = _expand_periods(period, points.shape[1])
    if space != "euclidean":
        periods[LONGITUDE_AXIS[space]] = 360
    inside = np.isfinite(points).all(axis=1) & (True if keep is None else keep)
    for values, low, high, axis_period in zip(points.T, lo, hi, periods):
        if axis_period is None:
            inside &= (low <= values) & (values <= high)
        elif high - low < axis_period:
            values, low, high = (_wrap_values(value, axis_period) for value in (values, low, high))
            inside &= (np.logical_and if low <= high else np.logical_or)(low <= values, values <= high)
    return np.flatnonzero(inside)


def predict_labels(distances, ids, labels, weights="uniform"):
    """Return each query's majority label, or None. A tie goes to the tied label with the nearest point."""
    predictions = []
    for neighbor_ids, neighbor_weights in _iter_neighbor_weights(distances, ids, weights):
        totals = {}
        for neighbor_id, weight in zip(neighbor_ids, neighbor_weights):
            totals[labels[neighbor_id]] = totals.get(labels[neighbor_id], 0) + weight
        predictions.append(max(totals, key=totals.get, default=None))
    return predictions


def predict_means(distances, ids, values, weights="distance"):
    """Return the weighted mean of each query's neighbors' values, or NaN."""
    means = np.full(len(ids), np.nan)
    for query, (neighbor_ids, neighbor_weights) in enumerate(_iter_neighbor_weights(distances, ids, weights)):
        if len(neighbor_ids):
            means[query] = np.average(np.asarray(values)[neighbor_ids], weights=neighbor_weights)
    return means


def assert_same(actual, expected):
    """Assert that two results have arrays of equal shapes, dtypes and values."""
    for actual_array, expected_array in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(actual_array, expected_array, strict=True)


def _iter_neighbor_weights(distances, ids, weights):
    for row_distances, row_ids in zip(distances, ids):
        row_distances, row_ids = row_distances[row_ids != MISSING], row_ids[row_ids != MISSING]
        if weights == "uniform":
            yield row_ids, np.ones(len(row_ids))
        else:
            is_exact_hit = row_distances == 0
            yield row_ids, is_exact_hit * 1.0 if is_exact_hit.any() else 1 / row_distances


def _find_sorted_hits(row, limit):
    hits = np.flatnonzero(row <= limit)
    return hits[np.argsort(row[hits], kind="stable")]


def _expand_periods(period, dims):
    return list(period) if np.ndim(period) else [period] * dims


def _wrap_values(values, period):
    values = np.mod(values, period)
    return np.where(values == period, 0.0, values)  # a tiny negative value rounds up to the period


def _compute_minkowski_distances(points, queries, period, p):
    deltas = []
    for axis, axis_period in enumerate(_expand_periods(period, points.shape[1])):
        point_values, query_values = points[:, axis], queries[:, axis, None]
        if axis_period is None:
            deltas.append(np.abs(point_values - query_values))
        else:
            delta = np.abs(_wrap_values(point_values, axis_period) - _wrap_values(query_values, axis_period))
            deltas.append(np.minimum(delta, axis_period - delta))
    if p == 2:
        return np.sqrt(sum(delta * delta for delta in deltas))
    if p == 1:
        return sum(deltas)
    max_delta = np.max(deltas, axis=0)
    if p == np.inf:
        return max_delta
    scale = np.where(max_delta > 0, max_delta, 1)
    return scale * sum((delta / scale) ** p for delta in deltas) ** (1 / p)


def _compute_great_circle_distances(points, queries, space):
    """Vincenty's formula for a sphere, which is well conditioned at every separation."""
    lon_axis = LONGITUDE_AXIS[space]
    point_lat, query_lat = np.radians(points[:, 1 - lon_axis]), np.radians(queries[:, 1 - lon_axis, None])
    delta_lon = np.radians(points[:, lon_axis] - queries[:, lon_axis, None])
    east = np.cos(point_lat) * np.sin(delta_lon)
    north = np.cos(query_lat) * np.sin(point_lat) - np.sin(query_lat) * np.cos(point_lat) * np.cos(delta_lon)
    up = np.sin(query_lat) * np.sin(point_lat) + np.cos(query_lat) * np.cos(point_lat) * np.cos(delta_lon)
    return np.arctan2(np.hypot(east, north), up) * UNITS_PER_RADIAN[space]
