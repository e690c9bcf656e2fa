"""Multi-segment and format 1 indexes, for checks that hold for any index."""

from pathlib import Path

import numpy as np

import kdstore

TESTS_DIRECTORY = Path(__file__).parent.parent
FORMAT_1_NAMES = [
    *(f"store/reference/{name}.h5" for name in ("float32", "latlon", "periodic", "skipped", "wide_ids")),
    "adapters/reference/latlon",
    "adapters/reference/periodic",
]


def build_updated_directory(path, rng, shift=0.0, count=20_000):
    """Build three segments with deletions in the unit cube. `shift` offsets the last two along x."""
    kdstore.build(path, rng.random((count, 3)), layout="folder", leaf_size=8)
    for size in (count // 9, count // 100):
        kdstore.update(path, add=rng.random((size, 3)) + np.array([shift, 0, 0]))
    kdstore.update(path, delete=rng.choice(count + count // 10, count // 20, replace=False))
    index = kdstore.open(path)
    assert len(index._get_view().reader.segments) == 3
    return index


def rebuild_index(index):
    """Build one segment from the same points. Its ids are positions in `index.ids`."""
    return kdstore.build(None, index.points(index.ids), space=index.space, period=index.period)


def compute_typical_radius(index):
    """Return a radius within which half of the points have three neighbors."""
    return float(np.median(index.query_self(3).distances[:, -1]))
