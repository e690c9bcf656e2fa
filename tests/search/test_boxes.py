import numpy as np
import pytest
from search.cases import DISTRIBUTIONS, generate_euclidean_points, generate_sphere_points
from search.index_variants import FORMAT_1_PATHS, INDEX_VARIANTS, assert_hits, build_index_variant

import kdstore
from kdstore.search import boxes


def scan_boxes(index, lows, highs):
    ids = index.ids
    points = index.points(ids)
    return [ids[((low <= points) & (points <= high)).all(axis=1)] for low, high in zip(lows, highs)]


def sample_box_corners(rng, points, count=60):
    """Return boxes whose faces pass through points. Some faces are at infinity."""
    corners = np.sort(rng.choice(points, (2, count)), axis=0).astype(np.float64)
    return np.where(rng.random(corners.shape) < 0.2, [[[-np.inf]], [[np.inf]]], corners)


@pytest.mark.parametrize("variant", INDEX_VARIANTS)
@pytest.mark.parametrize(("distribution", "dims"), list(zip(DISTRIBUTIONS, [2, 3, 1, 2, 5, 2, 3, 2])))
def test_boxes_match_linear_scan(rng, tmp_path, variant, distribution, dims):
    index = build_index_variant(variant, tmp_path, generate_euclidean_points(rng, distribution, 3000, dims))
    lows, highs = sample_box_corners(rng, index.points(index.ids))
    expected = scan_boxes(index, lows, highs)
    for count in (1, 60):  # a view evaluates conditions per row for few boxes, and builds a mask for many
        new_view = index.where("third", ">=", 0)
        assert_hits(new_view.query_boxes(lows[:count], highs[:count]), expected[:count])
    assert_hits(index.query_boxes(lows, highs, workers=1), expected)


@pytest.mark.parametrize("distribution", ["uniform", "grid", "repeats", "identical"])
@pytest.mark.parametrize("space", ["latlon", "radec", "periodic"])
def test_batched_boxes_wrap_like_single_boxes(rng, distribution, space):
    if space == "periodic":
        index = kdstore.build(None, generate_euclidean_points(rng, distribution, 2000, 3), period=[3, None, 1.5])
        lows, highs, linear_axis = *rng.integers(-40, 40, (2, 200, 3)) * 0.1, 1
    else:
        index = kdstore.build(None, generate_sphere_points(rng, distribution, 2000, space), space=space)
        lows, highs, linear_axis = *rng.integers(-30, 30, (2, 200, 2)) * 15.0, int(space == "radec")
        for corners in (lows, highs):
            corners[:, linear_axis] /= 5
    lows[:, linear_axis], highs[:, linear_axis] = np.sort([lows[:, linear_axis], highs[:, linear_axis]], axis=0)
    lows[::11, 1 - linear_axis] = -np.inf
    expected = [*map(index.query_box, lows, highs)]
    assert_hits(index.query_boxes(lows, highs), expected)
    for box_index in range(30):
        assert_hits(index.query_boxes(lows[box_index], highs[box_index]), expected[box_index : box_index + 1])


@pytest.mark.parametrize("path", FORMAT_1_PATHS, ids=lambda path: path.name)
def test_format_1_files(rng, path):
    index = kdstore.open(path)
    lows, highs = sample_box_corners(rng, index.points(index.ids))
    assert_hits(index.query_boxes(lows, highs), [*map(index.query_box, lows, highs)])


def test_id_lists_of_every_length_are_sorted(rng, monkeypatch):
    monkeypatch.setattr(boxes, "_MAX_KERNEL_SORT_IDS", 3000)
    id_lists = [rng.integers(2**bits, size=n) for bits in (1, 9, 23, 53) for n in (*range(80), 700, 3000, 3001)]
    hits = boxes.RegionHits(np.concatenate(id_lists), np.cumsum([0, *map(len, id_lists)]))
    assert_hits(boxes.sort_hits(hits, 2), [*map(np.sort, id_lists)])


def test_empty_inputs():
    index = kdstore.build(None, [(0.0, 0.0)])
    assert_hits(index.query_boxes([], []), [])
    assert_hits(index.query_boxes([(np.inf, 0)], [(np.inf, 0)]), [[]])
    assert_hits(kdstore.build(None, np.empty((0, 2)), space="latlon").query_boxes([(0, 0)], [(1, 1)]), [[]])


@pytest.mark.parametrize(
    ("lows", "highs", "message"),
    [
        ([(0, 0), (2, 0)], [(1, 1), (1, 1)], "box 1: lo is above hi"),
        ([(0, 0), (0, 0)], [(1, 1), (1, np.nan)], "box 1: hi must be 2 numbers"),
        ([(0, 0)], [(120, 1)], "box 0: .* swapped"),
        ([(0, 0)], [(1, 1), (1, 1)], r"shape \(boxes, 2\)"),
    ],
)
def test_invalid_box_error_names_its_index(lows, highs, message):
    with pytest.raises(ValueError, match=message):
        kdstore.build(None, [(0, 0)], space="latlon").query_boxes(lows, highs)


def test_progress_and_interruption(rng):
    index, lows, reports = kdstore.build(None, rng.random((500, 2))), rng.random((300, 2)), []
    actual = index.query_boxes(lows, lows + 0.1, progress=lambda *report: reports.append(report))
    assert_hits(actual, scan_boxes(index, lows, lows + 0.1))
    assert reports[0] == ("counting", 64, 300)
    assert reports[-1] == ("counting", 300, 300)

    def raise_interrupt(*_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        index.query_boxes(lows, lows + 0.1, progress=raise_interrupt)
