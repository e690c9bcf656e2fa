"""Edge-case data, and a check per search that it matches the linear scan on that data."""

import operator

import numpy as np
import oracle

import kdstore

COMPARISONS = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
DISTRIBUTIONS = ["grid", "repeats", "uniform", "clusters", "constant axis", "sorted", "identical", "scales"]
PERIOD = 3.0


def generate_euclidean_points(rng, distribution, count, dims):
    shape = (count, dims)
    match distribution:
        case "grid":  # tenths are inexact, so distances tie, or miss a tie by one bit
            return rng.integers(-5, 35, shape) // rng.choice([1, 5]) * 0.1
        case "repeats":
            return rng.integers(0, 3, shape) * 1.5
        case "clusters":
            return rng.integers(0, 2, shape) + rng.normal(0, 1e-7, shape)
        case "constant axis":
            return np.where(np.arange(dims) == 0, 0.5, rng.random(shape))
        case "sorted":
            return np.sort(rng.random(shape) * 3, axis=0)
        case "identical":
            return np.full(shape, 0.7)
        case "scales":
            return rng.normal(size=shape) * 10.0 ** rng.integers(-30, 30, shape)
    return rng.uniform(-4, 4, shape)


def generate_sphere_points(rng, distribution, count, space):
    latlon = rng.uniform([-90, -180], [90, 360], (count, 2))
    match distribution:
        case "grid":
            latlon = latlon // 15 * 15
        case "repeats":  # the poles, antipodes, and the antimeridian as both -180 and 180
            latlon = np.round(latlon / 90) * 90
        case "clusters":
            latlon = np.sign(latlon) * [30, 180] + rng.normal(0, 1e-5, (count, 2))
        case "constant axis":
            latlon[:, 0] = 89.5
        case "sorted":
            latlon.sort(axis=0)
        case "identical":
            latlon[:] = [12.5, -77]
        case "scales":
            latlon *= 10.0 ** rng.integers(-8, 1, (count, 1))
    return latlon if space == "latlon" else latlon[:, ::-1]


class SearchCase:
    """An index or view, queries, and the distance matrix from a linear scan.

    `space` may also be "periodic", which wraps all axes but the second. `view` is None, "where" or "subset".
    """

    def __init__(
        self, seed, distribution, count, *, space, p=2, view=None, dims=2, dtype="f8", query_count=4, **options
    ):
        self.rng = np.random.default_rng(seed)
        self.distribution, self.dims, self.dtype, self.options = distribution, dims, dtype, options
        self.geometry = {"space": space, "period": None}
        if space == "periodic":
            periods = [None if axis == 1 else PERIOD for axis in range(dims)]
            self.geometry = {"space": "euclidean", "period": periods}
        self.p, self.view = p, view
        self.is_exact = self.geometry["space"] == "euclidean" and p in (1, 2, np.inf)

        self.points, self.labels = self._generate_points(count), self.rng.integers(0, 3, count)
        self.unfiltered_index, self.index, self.mask = self._build_index(self.points, label=self.labels)
        near_queries = np.concatenate([self.points[: query_count // 4], self._generate_points(query_count // 2)])
        self.queries = np.concatenate(
            [near_queries, self._generate_points(query_count - len(near_queries), "uniform")]
        ).astype(np.float64)
        self.distance_matrix = self.compute_distances(self.queries)

    def _generate_points(self, count, distribution=None):
        distribution, space = distribution or self.distribution, self.geometry["space"]
        if space == "euclidean":
            return generate_euclidean_points(self.rng, distribution, count, self.dims).astype(self.dtype)
        return generate_sphere_points(self.rng, distribution, count, space).astype(self.dtype)

    def _build_index(self, points, **columns):
        mask = np.ones(len(points), bool)
        if self.view:  # select random points, or a spatially contiguous range
            score = self.rng.random(len(points)) if self.rng.random() < 0.5 else points[:, 0].argsort().argsort()
            mask = score <= self.rng.choice([0.1, 0.5, 0.9]) * score.max(initial=0)
        unfiltered_index = kdstore.build(
            None, points, columns={**columns, "selected": mask}, **self.geometry, **self.options
        )
        if self.view == "where":
            return unfiltered_index, unfiltered_index.where("selected", "==", True), mask
        index = unfiltered_index.subset(np.flatnonzero(mask)[::-1]) if self.view else unfiltered_index
        return unfiltered_index, index, mask

    def compute_distances(self, queries):
        """Where the oracle matches only up to rounding, check that and return the index's distances."""
        matrix = oracle.compute_distances(self.points, queries, p=self.p, **self.geometry)
        if not self.is_exact and matrix.size:
            distances, ids = self.unfiltered_index.query(queries, len(self.points), p=self.p)
            reported = np.full_like(matrix, np.nan)
            np.put_along_axis(reported, ids, distances, axis=1)
            tolerance = 4e-15 * oracle.UNITS_PER_RADIAN.get(self.geometry["space"], 0)
            np.testing.assert_allclose(reported, matrix, rtol=1e-13, atol=tolerance)
            matrix = reported
        return np.where(self.mask, matrix, np.nan)

    def sample_radii(self, matrix, count):
        """Sample from `matrix`, so that points lie exactly on a radius or one ulp beyond it."""
        radii = self.rng.choice(np.append(matrix[np.isfinite(matrix)], 0.0), count)
        return np.where(self.rng.random(count) < 0.3, np.nextafter(radii, 0), radii)

    def check_query(self, ks=(1, 3, 40)):
        for k in ks:
            oracle.assert_same(
                self.index.query(self.queries, k, p=self.p), oracle.find_nearest(self.distance_matrix, k)
            )
            limits = {
                "max_distance": self.sample_radii(self.distance_matrix, 1)[0],
                "exclude": oracle.find_nearest(self.distance_matrix)[1][:, 0] % max(len(self.points), 1),
            }
            actual = self.index.query(self.queries, k, p=self.p, **limits)
            oracle.assert_same(actual, oracle.find_nearest(self.distance_matrix, k, **limits))

    def check_approximate(self):
        for k, eps in [(1, 0.5), (4, 3.0)]:
            distances, ids = self.index.query(self.queries, k, p=self.p, eps=eps)
            exact_distances, _ = oracle.find_nearest(self.distance_matrix, k)
            assert (distances <= exact_distances * (1 + eps) * (1 + 1e-15)).all()
            for row, reported, row_ids in zip(self.distance_matrix, distances, ids):
                hits = row_ids[row_ids != kdstore.MISSING]
                assert len(set(hits)) == len(hits)
                np.testing.assert_array_equal(reported[: len(hits)], np.sort(row[hits]))

    def check_radius(self):
        for r in (
            self.sample_radii(self.distance_matrix, len(self.queries)),
            self.sample_radii(self.distance_matrix, 1)[0],
            np.inf,
        ):
            expected = oracle.find_within_radius(self.distance_matrix, r)
            oracle.assert_same(self.index.query_radius(self.queries, r, p=self.p), expected)
            oracle.assert_same([self.index.count_radius(self.queries, r, p=self.p)], [np.diff(expected[2])])

    def check_iteration(self):
        distances, ids, _ = oracle.find_within_radius(self.distance_matrix[:1], np.inf)
        assert list(self.index.iter_nearest(self.queries[0], p=self.p)) == list(zip(distances, ids))

    def check_box(self):
        space, width = self.geometry["space"], self.points.shape[1]
        is_periodic = np.array([period is not None for period in self.geometry["period"] or [None] * width])
        if space != "euclidean":
            is_periodic[oracle.LONGITUDE_AXIS[space]] = True
        for _ in range(3):
            corners = self.rng.choice(np.concatenate([self.points, self.queries]), 2)
            lo, hi = np.where(is_periodic, corners, np.sort(corners, axis=0))
            unbounded = self.rng.random(width) < 1 - 1.5 / width
            lo, hi = np.where(unbounded, -np.inf, lo), np.where(unbounded, np.inf, hi)
            expected = oracle.find_in_box(self.points, lo, hi, keep=self.mask, **self.geometry)
            oracle.assert_same([self.index.query_box(lo, hi)], [expected])
            assert self.index.count_box(lo, hi) == len(expected)

    def check_self_pairs(self):
        matrix = np.where(self.mask[:, None], self.compute_distances(self.points), np.nan)
        ids = np.flatnonzero(self.mask)
        oracle.assert_same(self.index.query_self(2, p=self.p), oracle.find_nearest(matrix[ids], 2, exclude=ids))
        self._check_pairs(matrix, None, self.rng.integers(-3, 9, len(self.points)).astype(float))

    def check_pairs_with_other(self):
        points = self._generate_points(len(self.points) // 2 + 1)
        _, other, mask = self._build_index(points)
        self._check_pairs(np.where(mask, self.compute_distances(points).T, np.nan), other, None)

    def _check_pairs(self, matrix, other, weights):
        radii = self.sample_radii(matrix, 3)
        expected = [oracle.find_pairs(matrix, r, same=other is None) for r in radii]
        oracle.assert_same(self.index.query_pairs(radii[0], other, p=self.p), expected[0])

        batches = self.index.iter_pairs(radii[1], other, p=self.p)
        assert sorted(pair for batch in batches for pair in zip(*batch)) == list(zip(*expected[1]))

        assert self.index.count_pairs(radii[0], other, p=self.p) == len(expected[0][0])
        totals = [len(i) if weights is None else weights[i] @ weights[j] for i, j, _ in expected]
        assert self.index.count_pairs(radii, other, p=self.p, weights=weights).tolist() == totals

    def check_predictions(self):
        neighbors = oracle.find_nearest(self.distance_matrix, 4)
        for weights in ("uniform", "distance"):
            labels = self.index.classify(self.queries, "label", 4, weights=weights, p=self.p)
            assert labels.tolist() == oracle.predict_labels(*neighbors, self.labels, weights)
            means = self.index.interpolate(self.queries, "label", 4, weights=weights, p=self.p)
            np.testing.assert_allclose(means, oracle.predict_means(*neighbors, self.labels, weights), rtol=1e-12)

    def check_everything(self):
        self.check_query()
        self.check_approximate()
        self.check_radius()
        self.check_iteration()
        self.check_box()
        self.check_self_pairs()
        self.check_pairs_with_other()
        self.check_predictions()
