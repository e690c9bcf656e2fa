import geopandas
import numpy as np
import pytest
import shapely
from search.cases import generate_euclidean_points
from search.index_variants import FORMAT_1_PATHS, INDEX_VARIANTS, assert_hits, build_index_variant

import kdstore
from kdstore.compiler import library_loader
from kdstore.search import polygons as search

BOWTIE = shapely.Polygon([(0, 0), (1, 1), (1, 0), (0, 1)])


def find_expected_ids(index, polygons, axes=(0, 1), shifts=((0, 0),)):
    ids = index.ids
    images = [shapely.points(index.points(ids)[:, axes] + np.array(shift, float)) for shift in shifts]
    return [ids[np.any([shapely.intersects(polygon, image) for image in images], axis=0)] for polygon in polygons]


def generate_polygons(rng, xy, count=6):
    """Use indexed points as vertices, so that other points lie on or very near the edges."""
    polygons = [None, shapely.Polygon(), shapely.MultiPolygon(), shapely.GeometryCollection()]
    size = np.ptp(xy, axis=0).max()
    for _ in range(count):
        a, b, c, d = (shapely.multipoints(rng.choice(xy, n).astype(float)) for n in (3, 3, 6, 40))
        ring = shapely.centroid(a).buffer(size / 3, quad_segs=150) - shapely.centroid(a).buffer(size / 9)
        polygons += [a.convex_hull, b.envelope, c.convex_hull ^ a.envelope, shapely.concave_hull(d, 0.2), ring]
        polygons += [d.buffer(size / 40, quad_segs=1), shapely.reverse(c.convex_hull)]
    return [polygon for polygon in polygons if not polygon or (polygon.is_valid and "Polygon" in polygon.geom_type)]


@pytest.mark.parametrize("variant", INDEX_VARIANTS)
@pytest.mark.parametrize(("distribution", "dims"), [("grid", 2), ("uniform", 3), ("repeats", 2), ("clusters", 2)])
def test_polygons_equal_shapely(rng, tmp_path, variant, distribution, dims):
    index = build_index_variant(
        variant, tmp_path, generate_euclidean_points(rng, distribution, 1500, dims), leaf_size=5 if dims == 2 else 63
    )
    polygons = generate_polygons(rng, index.points(index.ids)[:, :2], 2)
    expected = find_expected_ids(index, polygons)
    assert_hits(index.where("third", ">=", 0).query_polygons(polygons[-3:]), expected[-3:])
    assert_hits(index.query_polygons(polygons), expected)
    assert not shapely.is_prepared(polygons).any()


@pytest.mark.parametrize(("scale", "origin"), [(1e-3, 4.9e6), (1e-150, 0), (1e140, 0)])
def test_points_within_a_few_ulps_of_an_edge(rng, scale, origin):
    vertices = origin + scale * rng.random((3, 2))
    edge_points = vertices[0] + rng.random((2000, 1)) * (vertices[1] - vertices[0])
    index = kdstore.build(None, edge_points + np.spacing(edge_points) * rng.integers(-3, 4, edge_points.shape))
    (expected,) = find_expected_ids(index, polygons := [shapely.Polygon(vertices)])
    assert 500 < len(expected) < 1500
    assert_hits(index.query_polygons(polygons), [expected])


def test_shapely_is_called_only_for_points_on_edges(monkeypatch):
    tested_x, intersects = [], shapely.intersects_xy
    monkeypatch.setattr(
        shapely, "intersects_xy", lambda *arguments: tested_x.append(arguments[1]) or intersects(*arguments)
    )
    index = kdstore.build(None, np.indices((101, 101)).reshape(2, -1).T - 50.0)
    ids, _ = index.query_polygons(shapely.Polygon([(-40, 0), (0, -40), (40, 0), (0, 40)]))
    assert len(ids) == 40**2 + 41**2
    assert sum(map(len, tested_x)) == 160


def test_every_instruction_set_and_the_interpreter(rng):
    index = kdstore.build(None, generate_euclidean_points(rng, "grid", 300, 2), leaf_size=9)
    polygons = generate_polygons(rng, index.points(index.ids), 1)
    try:
        for level in (library_loader.INTERPRETER, *library_loader.list_usable_levels()):
            library_loader.set_level(level)
            assert_hits(index.query_polygons(polygons), find_expected_ids(index, polygons))
    finally:
        library_loader.set_level(None)


@pytest.mark.parametrize("space", ["latlon", "radec"])
def test_x_is_the_angle_that_wraps(rng, space):
    xy = rng.integers([-36, -18], [73, 19], (1500, 2)) * 5.0
    axes = [1, 0] if space == "latlon" else [0, 1]
    index = kdstore.build(None, xy[:, axes], space=space)
    polygons = [*generate_polygons(rng, xy, 1), shapely.box(-180, -90, 180, 90), shapely.box(170, 0, 190, 95)]
    shifts = [(period_count * 360, 0) for period_count in range(-2, 3)]
    assert_hits(index.query_polygons(polygons), find_expected_ids(index, polygons, axes, shifts))


def test_periodic_axes_wrap(rng):
    index = kdstore.build(None, rng.integers(-20, 20, (800, 3)) / 4, period=[4, 8, None])
    polygons = [shapely.Point(0, 0).buffer(1), shapely.Polygon([(3, 7), (9, 7), (3, 9)]), shapely.box(1, 1, 2, 2)]
    shifts = [(4 * x, 8 * y) for x in range(-2, 5) for y in range(-1, 3)]
    assert_hits(index.query_polygons(polygons), find_expected_ids(index, polygons, shifts=shifts))
    with pytest.raises(ValueError, match="polygon 0 spans more than 16 periods of axis 0"):
        index.query_polygons(shapely.box(0, 0, 1e9, 1))


def test_axis_names_determine_x_and_y(rng):
    index = kdstore.build(None, rng.random((500, 3)), names=["z", "northing", "easting"])
    polygons = [shapely.box(0, 0, 0.2, 0.7)]
    assert_hits(index.query_polygons(polygons), find_expected_ids(index, polygons, (2, 1)))


@pytest.mark.parametrize("path", FORMAT_1_PATHS, ids=lambda path: path.name)
def test_format_1_files(rng, path):
    index = kdstore.open(path)
    ids, axes = index.ids, (1, 0) if index.space == "latlon" else (0, 1)
    points = index.points(ids)
    polygons = generate_polygons(rng, points[:, axes], 1)
    actual = kdstore.build(None, points, space=index.space, period=index.period).query_polygons(polygons)
    assert len(actual.ids)
    assert_hits(index.query_polygons(polygons), np.split(ids[actual.ids], actual.offsets[1:-1]))


@pytest.mark.parametrize("is_lattice", [True, False])
def test_validity_check_matches_shapely(rng, monkeypatch, is_lattice):
    def generate_ring(size=8):
        vertices = rng.uniform(0, size, (rng.integers(3, 7), 2)) + rng.uniform(0, 8 - size, 2)
        return shapely.Polygon(vertices // 1 if is_lattice else vertices)

    def generate_hull(size):
        return polygon if (polygon := generate_ring(size).convex_hull).area else generate_hull(size)

    pentagram = np.exp(2j * np.pi * np.arange(0, 10, 2) / 5).view(float).reshape(-1, 2)
    polygons, frame = [shapely.Polygon(pentagram)], shapely.box(0, 0, 7.5, 7.5).exterior
    for _ in range(400):
        shell = rng.choice([frame, generate_hull(8).exterior])
        holes = [generate_hull(size).exterior for size in rng.choice([2, 6], 2)]
        polygons += [
            generate_ring(),
            shapely.Polygon(shell, holes[: rng.integers(1, 3)]),
            shapely.multipolygons([generate_hull(2), generate_hull(7)]),
        ]
    validated_indices = []
    monkeypatch.setattr(search, "_require_valid", lambda polygons, indices, workers: validated_indices.extend(indices))
    kdstore.build(None, [(0.0, 0.0)]).query_polygons(polygons)
    (invalid,) = (~shapely.is_valid(polygons)).nonzero()
    assert 300 < len(invalid) < 1000
    assert set(validated_indices) >= set(invalid) if is_lattice else set(validated_indices) == set(invalid)


@pytest.mark.parametrize(
    ("invalid_polygon", "error", "message"),
    [
        (BOWTIE, ValueError, "polygon 1 is not valid: Self-intersection"),
        (shapely.Polygon([(0, 0), (np.inf, 0), (1, 1)]), ValueError, "polygon 1 is not valid"),
        (shapely.multipolygons([shapely.box(0, 0, 2, 2), shapely.box(1, 1, 3, 3)]), ValueError, "1 is not valid"),
        (shapely.Point(0, 0), TypeError, "polygon 1 is a Point"),
        ("POLYGON EMPTY", TypeError, "polygon 1 is a str"),
        (shapely.box(40, 120, 41, 121), ValueError, "polygon 1, .* x must be the longitude"),
    ],
)
def test_invalid_polygon_error_names_its_index(invalid_polygon, error, message):
    with pytest.raises(error, match=message):
        kdstore.build(None, [(0, 0)], space="latlon").query_polygons(
            [shapely.box(0, 0, 1, 1), invalid_polygon, invalid_polygon]
        )


def test_empty_inputs():
    square = shapely.box(0, 0, 1, 1)
    assert_hits(kdstore.build(None, [(0, 0)]).query_polygons([]), [])
    assert_hits(kdstore.build(None, [(0, 0)]).query_polygons(iter([None, square])), [[], [0]])
    assert_hits(kdstore.build(None, np.empty((0, 2)), space="latlon").query_polygons(square), [[]])
    with pytest.raises(ValueError, match="at least two coordinates"):
        kdstore.build(None, [[0.0]]).query_polygons(square)


@pytest.mark.parametrize("index_crs", ["EPSG:32632", "EPSG:4326"])
@pytest.mark.parametrize("polygon_crs", ["EPSG:32632", "EPSG:4326", "EPSG:3857"])
def test_edges_are_straight_in_the_polygon_crs(rng, index_crs, polygon_crs):
    xy = geopandas.GeoSeries(shapely.points(rng.uniform((5, 44), (13, 50), (4000, 2))), crs=4326)
    triangle = shapely.Polygon([(6, 45), (12, 45), (7, 49)])
    polygons = geopandas.GeoDataFrame(geometry=[None, triangle], crs=4326).to_crs(polygon_crs)
    expected = np.flatnonzero(xy.to_crs(polygon_crs).intersects(polygons.geometry[1]))
    index = kdstore.build(None, xy.to_crs(index_crs))
    for geometries in (polygons, polygons.geometry, polygons.geometry.array):
        assert_hits(index.query_polygons(geometries), [[], expected])


def test_polygons_that_cannot_be_reprojected_are_rejected():
    degrees = geopandas.GeoSeries([shapely.box(0, 0, 1, 1)], crs=4326)
    for space in ("euclidean", "radec"):
        with pytest.raises(ValueError, match="no reference system"):
            kdstore.build(None, [(0, 0)], space=space).query_polygons(degrees)
    planar_index = kdstore.build(None, [(5, 0.5), (0.5, 0.5)], names=["lat", "lon"], space="euclidean")
    assert_hits(planar_index.query_polygons(degrees), [[1]])
    for crs in (3413, 3832):  # around the pole, and across the antimeridian
        wide = geopandas.GeoSeries([shapely.box(-1e6, -1e6, 4e6, 1e6)], crs=crs)
        with pytest.raises(ValueError, match="polygon 0 does not stay whole"):
            kdstore.build(None, [(0, 0)], space="latlon").query_polygons(wide)
