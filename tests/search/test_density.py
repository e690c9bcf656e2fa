import math

import astropy.units as u
import numpy as np
import oracle
import pytest
from search.cases import generate_euclidean_points, generate_sphere_points
from search.index_variants import FORMAT_1_PATHS, INDEX_VARIANTS, build_index_variant
from sklearn.neighbors import KernelDensity

import kdstore
from kdstore.compiler import library_loader

KERNEL_PROFILES = {
    "gaussian": lambda u: np.exp(-u * u / 2),
    "exponential": lambda u: np.exp(-u),
    "tophat": lambda u: 1.0 * (u < 1),
    "epanechnikov": lambda u: (1 - u * u) * (u < 1),
    "linear": lambda u: (1 - u) * (u < 1),
    "cosine": lambda u: np.cos(np.pi / 2 * u) * (u < 1),
}


def compute_expected_density(index, x, bandwidth, kernel="gaussian", weights=None):
    """The peak density of a single point gives the normalization, which other tests check."""
    ids = index.ids
    distances = oracle.compute_distances(index.points(ids), x, space=index.space, period=index.period)
    masses = np.ones(len(ids)) if weights is None else index.take(ids, weights).astype(float)
    masses = np.nan_to_num(np.ma.filled(masses, 0))
    origin = np.zeros((1, index.ndim))
    peak = kdstore.build(None, origin).density(origin[0], bandwidth, kernel=kernel)
    return KERNEL_PROFILES[kernel](distances / bandwidth) @ masses / masses.sum() * peak


def assert_close(actual, expected, rtol=1e-11):
    np.testing.assert_allclose(actual, expected, rtol=rtol, atol=1e-290)


@pytest.mark.parametrize("dims", [1, 2, 3, 5])
@pytest.mark.parametrize("kernel", KERNEL_PROFILES)
def test_equal_to_scikit_learn(rng, kernel, dims):
    points, x, weights = rng.random((600, dims)), rng.random((40, dims)), rng.random(600)
    index = kdstore.build(None, points, columns={"w": weights})
    for name, sample_weights in ((None, None), ("w", weights)):
        model = KernelDensity(bandwidth=0.6, kernel=kernel).fit(points, sample_weight=sample_weights)
        ratios = index.density(x, 0.6, kernel=kernel, weights=name) / np.exp(model.score_samples(x))
        # scikit-learn's cosine kernel does not integrate to 1 in an even number of dimensions.
        assert_close(ratios, ratios[0] if kernel == "cosine" and dims == 2 else 1, 1e-9)


@pytest.mark.parametrize("dims", [1, 2, 3, 4, 6, 12])
@pytest.mark.parametrize("kernel", KERNEL_PROFILES)
def test_density_integrates_to_one(kernel, dims):
    nodes, quadrature_weights = np.polynomial.legendre.leggauss(100)
    half = {"gaussian": 8, "exponential": 40}.get(kernel, 0.5) * 0.3
    radii = (nodes + 1) * half
    values = kdstore.build(None, np.zeros((1, dims))).density(radii[:, None] * np.eye(dims)[0], 0.3, kernel=kernel)
    shells = 2 * math.pi ** (dims / 2) / math.gamma(dims / 2) * radii ** (dims - 1)
    assert_close((values * shells) @ quadrature_weights * half, 1)


@pytest.mark.parametrize("variant", INDEX_VARIANTS)
@pytest.mark.parametrize(
    ("distribution", "options"), [("uniform", {}), ("repeats", {}), ("clusters", {}), ("grid", {"period": [3, None]})]
)
def test_exact_and_within_rtol(rng, tmp_path, variant, distribution, options):
    weights = np.where(rng.random(2000) < 0.1, np.nan, 10 ** rng.uniform(-9, 9, 2000))
    index = build_index_variant(
        variant, tmp_path, generate_euclidean_points(rng, distribution, 2000, 2), {"w": weights}, **options
    )
    x = rng.normal(size=(20, 2)) * 3
    for kernel in KERNEL_PROFILES:
        for bandwidth, name in ((0.15, None), (0.4, "w"), (30, None)):
            expected = compute_expected_density(index, x, bandwidth, kernel, name)
            for rtol in (0, 1e-9, 2e-6, 0.3):
                actual = index.density(x, bandwidth, kernel=kernel, weights=name, rtol=rtol)
                assert_close(actual, expected, rtol + 1e-11)


@pytest.mark.parametrize(("space", "circumference"), [("latlon", 40_030), ("radec", 1_296_000)])
@pytest.mark.parametrize("distribution", ["uniform", "repeats"])
def test_spheres(rng, space, circumference, distribution):
    index = kdstore.build(None, points := generate_sphere_points(rng, distribution, 1500, space), space=space)
    x = np.concatenate([points[:10], generate_sphere_points(rng, "uniform", 20, space)])
    for kernel in KERNEL_PROFILES:
        for bandwidth in (circumference / 100, circumference / 7, circumference):
            assert_close(
                index.density(x, bandwidth, kernel=kernel), compute_expected_density(index, x, bandwidth, kernel), 1e-10
            )
    assert index.density(x[0], 1 * u.deg) == pytest.approx(index.density(x[0], circumference / 360), rel=1e-4)


@pytest.mark.parametrize("dtype", ["bool", "i1", "u1", "u2", "i4", "u4", "u8", "f4", "f8"])
def test_weights_of_each_type(rng, dtype):
    max_weight = np.iinfo(dtype).max if dtype[0] in "iu" else 2
    weights = np.ma.masked_array((rng.random(300) * max_weight).astype(dtype), rng.random(300) < 0.2)
    index, x = kdstore.build(None, rng.random((300, 2)), columns={"w": weights}), rng.random((9, 2))
    assert_close(index.density(x, 0.1, weights="w"), compute_expected_density(index, x, 0.1, weights="w"))


@pytest.mark.parametrize(
    "path", [*FORMAT_1_PATHS, FORMAT_1_PATHS[0].with_name("columns.h5")], ids=lambda path: path.name
)
def test_format_1_files(path):
    index = kdstore.open(path)
    x = index.points(index.ids[:9]).astype(float)
    bandwidth = float(np.median(index.query(x, 5).distances[:, -1]))
    assert_close(index.density(x, bandwidth), compute_expected_density(index, x, bandwidth), 1e-9)
    for name, dtype in index.columns.items():
        if dtype.startswith(("int", "float")):
            view = index.where(name, ">", 0).where(name, "<", 1e18)
            assert_close(
                view.density(x, bandwidth, weights=name),
                compute_expected_density(view, x, bandwidth, weights=name),
                1e-9,
            )


@pytest.mark.parametrize("weights", [None, "w"])
def test_density_is_normalized_over_matching_rows(rng, tmp_path, weights):
    index = build_index_variant("directory", tmp_path, rng.random((900, 2)), {"w": rng.random(900)})
    x, thirds = rng.random((8, 2)), np.arange(8) % 4
    actual = index.density(x, 0.1, weights=weights, where=[("third", "==", thirds)])
    for third in range(3):
        expected = compute_expected_density(index.where("third", "==", third), x, 0.1, weights=weights)
        assert_close(index.density(x, 0.1, weights=weights, where=[("third", "==", third)]), expected)
        assert_close(actual[thirds == third], expected[thirds == third])
    assert not actual[thirds == 3].any()


@pytest.mark.parametrize("rtol", [0, 0.01])
@pytest.mark.parametrize("variant", ["where", "directory"])
def test_bits_are_independent_of_threads_and_batches(rng, tmp_path, variant, rtol):
    index = build_index_variant(variant, tmp_path, rng.random((4000, 2)))
    x = rng.random((2, 700, 2))
    reports = []
    single_results = [index.density(item, 0.03, rtol=rtol) for item in x[0, :40]]
    actual = index.density(x, 0.03, rtol=rtol, workers=3)
    np.testing.assert_array_equal(actual[0, :40], single_results)
    again = index.density(x, 0.03, rtol=rtol, workers=1, progress=lambda *report: reports.append(report))
    np.testing.assert_array_equal(actual, again)
    assert reports[-1] == ("summing", 1400, 1400)


@pytest.mark.parametrize(("space", "bandwidth"), [("euclidean", 60), ("latlon", 15_000)])
def test_every_instruction_set_gives_the_same_bits(rng, space, bandwidth):
    points, results = generate_sphere_points(rng, "uniform", 100, "latlon"), []
    index = kdstore.build(None, points, columns={"w": np.arange(100)}, space=space, leaf_size=9)
    try:
        for level in (library_loader.INTERPRETER, *library_loader.list_usable_levels()):
            library_loader.set_level(level)
            results.append([index.density(points[:2], bandwidth, kernel=item) for item in KERNEL_PROFILES])
            results[-1].append(index.density(points[:2], bandwidth, weights="w", rtol=1e-3))
            np.testing.assert_array_equal(results[-1], results[0])
    finally:
        library_loader.set_level(None)


def test_kernel_boundaries_and_empty_inputs():
    index = kdstore.build(None, [(0, 0)], columns={"w": [0]})
    assert index.density([(1, 0), (0.5, 0)], 1, kernel="tophat").tolist() == pytest.approx([0, 1 / math.pi])
    assert index.density((37, 0), 1) == pytest.approx(math.exp(-(37**2) / 2) / (2 * math.pi), rel=1e-12, abs=0)
    assert index.density([(1e100, 0), (np.nan, 0)], 1, invalid="skip").tolist() == [0, 0]
    assert index.density((0, 0), 1, weights="w") == index.subset([]).density((0, 0), 1) == 0
    assert index.density(np.empty((0, 2)), 1).shape == (0,)
    assert kdstore.build(None, np.empty((0, 2))).density(np.zeros((2000, 2)), 1).sum() == 0


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"bandwidth": 0}, ValueError, "bandwidth must be positive"),
        ({"bandwidth": np.nan}, ValueError, "bandwidth must be positive"),
        ({"bandwidth": [1, 2]}, TypeError, "one number"),
        ({"kernel": "box"}, ValueError, "kernel must be one of 'gaussian'"),
        ({"rtol": -1}, ValueError, "rtol"),
        ({"weights": "signed"}, ValueError, "negative or infinite"),
        ({"weights": "infinite"}, ValueError, "negative or infinite"),
        ({"weights": "text"}, TypeError, "cannot give weights"),
        ({"weights": "other"}, KeyError, "no column 'other'"),
        ({"weights": [1, 2]}, TypeError, "name of a column"),
        ({"x": [(0, 0), (np.nan, 0)]}, ValueError, "row 1 of the queries"),
    ],
)
def test_invalid_arguments_are_rejected(arguments, error, message):
    columns = {"signed": [2, -1], "infinite": [1, np.inf], "text": ["a", "b"]}
    index = kdstore.build(None, [(0, 0), (900, 0)], columns=columns)
    with pytest.raises(error, match=message):
        index.density(**{"x": (0, 0), "bandwidth": 1, **arguments})
