"""The split planes, depth, id runs and zone maps of a built tree."""

import h5py
import numpy as np
import pyarrow as pa
import pytest
from search.cases import DISTRIBUTIONS, generate_euclidean_points

import kdstore


def compute_left_count(values, max_count):
    """Return half, or the nearer end of the median's run that leaves each side 1 to `max_count` rows."""
    values, half = np.sort(values), len(values) // 2
    ends = [np.searchsorted(values, values[half - 1], side) for side in ("right", "left")]
    valid_ends = [end for end in ends if max(end, len(values) - end) <= min(max_count, len(values) - 1)]
    return min(valid_ends, key=lambda end: abs(end - half), default=half)


@pytest.mark.parametrize("split", ["variance", "cycle"])
@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_boxes_are_tight_and_cuts_fall_at_the_median_or_the_end_of_its_run(rng, split, distribution):
    points = generate_euclidean_points(rng, distribution, 1237, 3)
    index = kdstore.build(None, points, split=split, leaf_size=20)
    for level in range(index.depth + 1):
        nodes = index.nodes(level)
        for node, leaves in enumerate(np.arange(2**index.depth).reshape(2**level, -1)):
            node_points = points[index.leaf_ids(leaves)]
            assert len(node_points) == nodes.counts[node] <= 20 * len(leaves)
            box = [node_points.min(0, initial=np.inf), node_points.max(0, initial=-np.inf)]
            np.testing.assert_array_equal([nodes.lows[node], nodes.highs[node]], box)
            if level == index.depth or len(node_points) <= 20:
                continue
            axis, variances = nodes.axes[node], (node_points - node_points[0]).var(axis=0)
            if split == "cycle":
                assert axis == level % 3
            elif len(node_points) < 64:
                assert variances[axis] >= variances.max() * (1 - 1e-9)
            elif distribution not in ("scales", "clusters"):  # these nodes use a sample, which misses outliers
                assert variances[axis] >= variances.max() * 0.4
            left, right = (points[index.leaf_ids(half), axis] for half in np.split(leaves, 2))
            assert left.max() == nodes.cuts[node] <= right.min()
            assert len(left) == compute_left_count(node_points[:, axis], 10 * len(leaves))


def test_the_textbook_example():
    index = kdstore.build(None, [(2, 3), (5, 4), (9, 6), (4, 7), (8, 1), (7, 2)], leaf_size=2)
    root, halves = index.nodes(0), index.nodes(1)
    assert (index.depth, root.axes.tolist(), root.cuts.tolist()) == (2, [0], [5])
    assert (halves.axes.tolist(), halves.cuts.tolist(), halves.counts.tolist()) == ([1, 1], [3, 1], [3, 3])
    assert [index.leaf_ids([leaf]).tolist() for leaf in range(4)] == [[0], [1, 3], [4], [2, 5]]


@pytest.mark.parametrize(
    ("values", "counts"),
    [([0, 1, 2, 3, 3, 4, 5, 6], [5, 3]), ([0, 1, 2, 3, 3, 3, 3, 6], [3, 5]), ([0, 3, 3, 3, 3, 3, 3, 6], [4, 4])],
    ids=["up", "down", "neither end fits"],
)
def test_a_cut_moves_to_an_end_of_its_run(values, counts):
    assert kdstore.build(None, np.c_[values], leaf_size=6).nodes(1).counts.tolist() == counts


@pytest.mark.parametrize("memory", [None, "256KiB"])
@pytest.mark.parametrize(("dims", "depth", "extra_levels"), [(3, 8, 1), (8, 7, 2)])
def test_only_data_with_many_duplicates_gets_extra_levels(rng, dims, depth, extra_levels, memory):
    assert kdstore.build(None, rng.random((6500, dims)), memory=memory).depth == depth
    assert kdstore.build(None, rng.integers(0, 4, (6500, dims)), memory=memory).depth == depth + extra_levels


@pytest.mark.parametrize(("size", "dims", "depth"), [(48, 4, 0), (49, 4, 1), (63, 5, 0), (64, 5, 1)])
def test_target_leaf_size_is_48_in_low_dimensions(rng, size, dims, depth):
    assert kdstore.build(None, rng.random((size, dims))).depth == depth


@pytest.mark.parametrize("split", ["variance", "cycle"])
def test_a_cut_from_a_sample_is_the_highest_value_on_its_left(rng, split):
    points = np.where(rng.random((20_000, 2)) < 0.98, 0, rng.normal(size=(20_000, 2)))
    index = kdstore.build(None, points, memory="64KiB", split=split)
    for level in range(index.depth):
        parents, children = index.nodes(level), index.nodes(level + 1)
        highest = children.highs[2 * np.arange(2**level), parents.axes]
        np.testing.assert_array_equal(highest[parents.counts > 48], parents.cuts[parents.counts > 48])


@pytest.mark.filterwarnings("ignore:skipped")
@pytest.mark.parametrize(("step", "id_count", "positions"), [(2, 500, 0), (100, 10, 10)])
def test_scattered_ids_are_stored_as_a_plain_list(rng, tmp_path, step, id_count, positions):
    points, ids = rng.random((1000, 2)), np.flatnonzero(np.arange(1000) % step)
    points[::step] = np.nan
    index = kdstore.build(tmp_path / "a.h5", points, columns={"row": np.arange(1000)}, invalid="skip")
    np.testing.assert_array_equal([index.ids, index.take(ids, "row")], [ids, ids])
    with h5py.File(index.path) as file:
        assert (len(file["ids"]), len(file["positions"])) == (id_count, positions)


@pytest.mark.filterwarnings("ignore:skipped")
@pytest.mark.parametrize("size", [48 * 2**12 + 1, 40 * 2**12])
@pytest.mark.parametrize("memory", [None, "4MiB"])
@pytest.mark.parametrize("values", [5, 2**50])
@pytest.mark.parametrize("step", [1, 2], ids=["consecutive", "scattered"])
def test_a_point_in_three_dimensions_takes_at_most_40_bytes(rng, tmp_path, size, memory, values, step):
    points = np.full((size * step, 3), np.nan)
    points[::step] = rng.integers(0, values, (size, 3))
    kdstore.build(tmp_path / "a.h5", points, invalid="skip", memory=memory)
    assert (tmp_path / "a.h5").stat().st_size <= 40 * size


@pytest.mark.parametrize("memory", [None, "64KiB"])
def test_zone_map_bounds_the_non_null_values_of_each_node(rng, tmp_path, memory):
    points, numbers = rng.random((3000, 2)), rng.integers(-(2**62), 2**62, 3000)
    is_valid = (points[:, 0] < 0.6) & (rng.random(3000) < 0.8)
    columns = {"number": pa.array(numbers, mask=~is_valid)}
    index = kdstore.build(tmp_path / "a.h5", points, columns=columns, leaf_size=6, memory=memory)
    expected = []
    for level in range((index.depth - 1) % 3 + 1, index.depth + 1, 3):
        for leaves in np.arange(2**index.depth).reshape(2**level, -1):
            values = numbers[ids := index.leaf_ids(leaves)][is_valid[ids]]
            expected.append([values.min(initial=2**63 - 1), values.max(initial=-(2**63))])
        expected += [[2**63 - 1, -(2**63)]] * (-len(expected) % 8)
    with h5py.File(index.path) as file:
        assert file["column_0_ranges"][()].swapaxes(1, 2).reshape(-1, 2).tolist() == expected
