"""Builds the same points as each variant of index that a search must support."""

from pathlib import Path

import numpy as np

import kdstore

INDEX_VARIANTS = ["file", "float32", "where", "subset", "directory"]
_TESTS_DIRECTORY = Path(__file__).parent.parent
FORMAT_1_PATHS = [
    *(_TESTS_DIRECTORY / "store/reference" / f"{name}.h5" for name in ("euclidean", "float32", "updated", "wide_ids")),
    *(_TESTS_DIRECTORY / "store/reference" / f"{name}.h5" for name in ("latlon", "radec", "periodic")),
    *(_TESTS_DIRECTORY / "adapters/reference" / name for name in ("latlon", "periodic")),
]


def build_index_variant(variant, directory, points, columns=None, **options):
    columns = {**(columns or {}), "third": np.arange(len(points)) % 3}
    options = {"leaf_size": 12, **options}
    if variant == "directory":
        initial_count = len(points) * 19 // 20
        old, new = (
            {name: values[rows] for name, values in columns.items()} for rows in np.s_[:initial_count, initial_count:]
        )
        kdstore.build(directory / "index", points[:initial_count], columns=old, layout="folder", **options)
        kdstore.update(
            directory / "index", add=points[initial_count:], columns=new, delete=np.arange(0, initial_count, 17)
        )
        return kdstore.open(directory / "index")
    index = kdstore.build(None, points.astype("f4" if variant == "float32" else "f8"), columns=columns, **options)
    if variant == "where":
        return index.where("third", "!=", 1)
    return index.subset(index.ids[::2]) if variant == "subset" else index


def assert_hits(actual, expected):
    np.testing.assert_array_equal(actual.offsets, np.cumsum([0, *map(len, expected)]))
    np.testing.assert_array_equal(actual.ids, np.concatenate([np.empty(0, int), *expected]))
    assert actual.ids.dtype == actual.offsets.dtype == np.int64
