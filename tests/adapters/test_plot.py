import io

import astropy.units as u
import numpy as np
import pytest
from matplotlib.figure import Figure

import kdstore
from kdstore import plot

SIX_POINTS = [(2, 3), (5, 4), (9, 6), (4, 7), (8, 1), (7, 2)]


@pytest.fixture
def ax():
    return Figure().subplots()


def render(ax):
    ax.figure.savefig(io.BytesIO(), format="png", dpi=30)


def get_collection(ax, label):
    (collection,) = [item for item in ax.collections if item.get_label() == label]
    return collection


def get_split_lines(ax):
    return [item.get_segments() for item in ax.collections if (item.get_gid() or "").startswith("cuts")]


def get_positions(ax):
    return np.asarray(ax.collections[0].get_offsets())


def make_uniform_points(count, low, high):
    return np.random.default_rng(0).uniform(low, high, (count, len(low)))


def test_split_lines_end_at_the_parent_split(ax):
    assert plot.partition(kdstore.build(None, SIX_POINTS, leaf_size=2), ax=ax) is ax
    (left, right), (bottom, top) = ax.get_xlim(), ax.get_ylim()
    (root,), children = get_split_lines(ax)
    np.testing.assert_allclose(root, [(5, bottom), (5, top)])
    np.testing.assert_allclose(children, [[(left, 3), (5, 3)], [(5, 1), (right, 1)]])
    np.testing.assert_array_equal(get_positions(ax), SIX_POINTS)


def test_projection_omits_the_hidden_axis(ax):
    points = make_uniform_points(64, [0, 0, 0], [1, 2, 3])
    index = kdstore.build(None, points, split="cycle", leaf_size=8, names=["a", "b", "c"])
    plot.partition(index, ax=ax, axes=(2, 0))
    np.testing.assert_array_equal(get_positions(ax), points[:, [2, 0]])
    assert [len(level) for level in get_split_lines(ax)] == [1, 0, 4]
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("c", "a")


@pytest.mark.parametrize("low, high", [([-80, -180], [80, 180]), ([46, 7], [46.01, 7.01])])
def test_map_arcs_lie_in_the_split_planes(ax, low, high):
    points = make_uniform_points(64, low, high)
    index = kdstore.build(None, points, space="latlon", leaf_size=16)
    plot.partition(index, ax=ax)
    np.testing.assert_allclose(get_positions(ax), points[:, ::-1])
    root = index.nodes(0)
    lon, lat = np.radians(np.vstack(get_split_lines(ax)[0])).T
    vectors = [np.cos(lat) * np.cos(lon), np.cos(lat) * np.sin(lon), np.sin(lat)]
    np.testing.assert_allclose(vectors[root.axes[0]], root.cuts[0], atol=1e-12)
    assert len(get_split_lines(ax)[1]) >= 2


def test_large_index_is_sampled_uniformly_and_limited_in_depth(ax, monkeypatch):
    monkeypatch.setattr(plot, "_MAX_POINTS", 100)
    monkeypatch.setattr(plot, "_MAX_LEVELS", 3)
    plot.partition(kdstore.build(None, make_uniform_points(2000, [0, 0], [1, 1]), leaf_size=8), ax=ax)
    assert ax.get_title() == "100 of 2,000 points, 3 of 8 levels of cuts"
    assert len(get_split_lines(ax)) == 3
    assert np.histogram2d(*get_positions(ax).T, bins=2, range=[(0, 1), (0, 1)])[0].min() > 15


def test_labels_are_not_parsed_as_tex(ax):
    labels = ["$\\broken{$", "$\\broken{$", "_under", "a\x1bb", None, "x" * 99]
    index = kdstore.build(None, SIX_POINTS, columns={"$\\no$": labels}, names=["$\\x$", "y"])
    render(plot.partition(index, ax=ax, color="$\\no$"))
    legend_texts = [text.get_text() for text in ax.get_legend().get_texts()]
    assert legend_texts == ["$\\broken{$", "_under", "a\\x1bb", "x" * 39 + "…", "(other or missing)"]


@pytest.mark.parametrize(
    "values", [[1, 2, None, 4, 5, 6], [0.5, 2, np.nan, 4, 5, 6], np.array([1, 2, "NaT", 4, 5, 6], "M8[s]")]
)
def test_numbers_and_times_use_a_color_scale(ax, values):
    render(plot.partition(kdstore.build(None, SIX_POINTS, columns={"value": values}), ax=ax, color="value"))
    color_values = ax.collections[0].get_array()
    assert np.ma.getmaskarray(color_values).tolist() == [False, False, True, False, False, False]
    assert (np.diff(color_values.compressed()) > 0).all()
    assert len(get_positions(ax)) == 6


def test_times_are_labeled_as_dates(ax):
    times = np.arange("2020", "2026", dtype="M8[Y]").astype("M8[s]")
    render(plot.partition(kdstore.build(None, SIX_POINTS, columns={"time": times}), ax=ax, color="time"))
    assert "2023" in [label.get_text() for label in ax.child_axes[0].get_yticklabels()]


def test_a_search_shows_its_steps(ax):
    points, query = make_uniform_points(400, [0, 0], [1, 1]), (0.5, 0.5)
    index = kdstore.build(None, points, leaf_size=8)
    assert plot.search(index, query, 5, ax=ax) is ax
    actions = [step.action for step in index.explain(query, 5)]
    assert len(get_collection(ax, "scanned").get_paths()) == actions.count("scan")
    assert len(get_collection(ax, "pruned").get_paths()) == actions.count("prune")

    distances = np.linalg.norm(points - query, axis=1)
    nearest = np.argsort(distances)[:5]
    np.testing.assert_array_equal(get_collection(ax, "nearest").get_offsets(), points[nearest])
    (circle,) = get_collection(ax, "final bound").get_segments()
    np.testing.assert_allclose(np.linalg.norm(circle - query, axis=1), distances[nearest[-1]])


@pytest.mark.parametrize(
    "options, points, query",
    [
        ({"space": "latlon"}, [(60, 179), (50, -179), (0, 0)], (61, -179)),
        ({"space": "radec"}, [(1, 70), (350, 10), (180, 0)], (359, 72)),
        ({"period": 10}, [(0.5, 5), (7, 1), (4, 4)], (9.75, 5)),
    ],
)
def test_a_circle_wraps_and_keeps_its_radius(ax, options, points, query):
    index = kdstore.build(None, points, **options)
    plot.search(index, query, ax=ax)
    (path,) = get_collection(ax, "final bound").get_paths()
    assert np.isnan(path.vertices).any()
    circle_points = path.vertices[np.isfinite(path.vertices[:, 0])][::20, :: -1 if index.space == "latlon" else 1]
    radii = kdstore.build(None, [query], **options).query(circle_points).distances
    np.testing.assert_allclose(radii, index.query(query).distances[0])


@pytest.mark.parametrize("points", [np.empty((0, 2)), [[1.0, 1.0]], [[3.0, 3.0]] * 70, [[1.0], [2.0], [4.0]]])
@pytest.mark.filterwarnings("error")
def test_degenerate_indexes_are_drawn(points):
    index = kdstore.build(None, points, leaf_size=2)
    left, right = Figure().subplots(1, 2)
    plot.partition(index, ax=left)
    render(plot.search(index, [1.0] * index.ndim, k=2, ax=right))
    assert len(get_collection(right, "nearest").get_offsets()) == min(len(points), 2)


def test_a_view_shows_only_its_points(ax):
    plot.partition(kdstore.build(None, SIX_POINTS, leaf_size=2).subset([1, 4]), ax=ax)
    np.testing.assert_array_equal(get_positions(ax), [SIX_POINTS[1], SIX_POINTS[4]])


@pytest.mark.parametrize("axes", [(0, 0), (0, 2), (-1, 0), (0,), ("x", "y")])
def test_invalid_axes_are_rejected(ax, axes):
    with pytest.raises(ValueError, match="two different coordinates"):
        plot.partition(kdstore.build(None, SIX_POINTS), ax=ax, axes=axes)


def test_query_is_converted_by_names_and_unit(ax):
    index = kdstore.build(None, SIX_POINTS, space="latlon", names=["lat", "lon"])
    plot.search(index, {"longitude": 240 * u.arcmin, "latitude": 2.5}, ax=ax)
    assert get_collection(ax, "query").get_offsets().tolist() == [[4, 2.5]]


@pytest.mark.parametrize("space", ["euclidean", "latlon"])
def test_directory_index_draws_every_segment(tmp_path, rng, space):
    points = rng.uniform(-60, 60, (2200, 2))
    kdstore.build(tmp_path / "index", points[:2100], space=space, layout="folder")
    kdstore.update(tmp_path / "index", add=points[2100:], delete=[3])
    index = kdstore.open(tmp_path / "index")
    markers, boxes, *levels = plot.partition(index, ax=Figure().subplots()).collections
    assert len(markers.get_offsets()) == 2199
    assert [len(line) for line in boxes.get_segments()] == [5, 5]
    assert all(level.get_segments() for level in levels)
    nearest = get_collection(plot.search(index, points[-1], 3, ax=Figure().subplots()), "nearest")
    expected = index.points(index.query(points[-1], 3).ids)[:, :: -1 if space == "latlon" else 1]
    np.testing.assert_allclose(nearest.get_offsets(), expected)


def test_labels_get_distinct_colors_and_noise_is_gray(ax):
    points, labels = make_uniform_points(90, [0, 0], [1, 1]), np.arange(90) % 30 - 1
    render(plot.partition(kdstore.build(None, points), ax=ax, color=labels))
    np.testing.assert_array_equal(get_collection(ax, "noise").get_offsets(), points[labels == -1])
    np.testing.assert_array_equal(get_collection(ax, "labelled").get_offsets(), points[labels != -1])
    colors = get_collection(ax, "labelled").get_facecolors().round(1)
    np.testing.assert_array_equal(colors[:29], colors[29:58])
    assert len(np.unique(colors, axis=0)) == 29
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["noise"]


@pytest.mark.parametrize("step", [1, 3])
def test_color_array_aligns_with_the_ids_of_a_sampled_view(ax, monkeypatch, step):
    monkeypatch.setattr(plot, "_MAX_POINTS", 100)
    points = make_uniform_points(2000, [0, 0], [1, 1])
    view = kdstore.build(None, points).subset(np.arange(0, 2000, step))
    render(plot.partition(view, ax=ax, color=points[::step, 0]))
    np.testing.assert_array_equal(ax.collections[0].get_array(), get_positions(ax)[:, 0])


def test_an_array_of_text_gets_a_legend(ax):
    render(plot.partition(kdstore.build(None, SIX_POINTS), ax=ax, color=["a", "a", "$b", None, np.nan, "a"]))
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["a", "$b", "(other or missing)"]


@pytest.mark.parametrize("labels", [[-1] * 6, [2**62] * 6, np.ma.masked_array(range(6), [1, 0, 0, 0, 0, 0])])
def test_every_labeled_point_is_drawn(ax, labels):
    render(plot.partition(kdstore.build(None, SIX_POINTS), ax=ax, color=labels))
    assert len(get_collection(ax, "noise").get_offsets()) + len(get_collection(ax, "labelled").get_offsets()) == 6


def test_color_array_of_the_wrong_length_is_rejected(ax):
    with pytest.raises(ValueError, match="each of the 6 entries"):
        plot.partition(kdstore.build(None, SIX_POINTS), ax=ax, color=[1, 2])
