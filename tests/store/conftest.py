import numpy as np
import pytest

import kdstore


@pytest.fixture
def points():
    return np.random.default_rng(0).random((200, 3))


@pytest.fixture
def path(tmp_path, points):
    """A closed index of `points`, the only file in its directory."""
    columns = {
        "name": [None if row % 9 == 0 else f"né {row}" for row in range(len(points))],
        "rank": np.ma.masked_array(np.arange(len(points)), np.arange(len(points)) % 7 == 0),
    }
    kdstore.build(tmp_path / "index.h5", points, columns=columns, leaf_size=12).close()
    return tmp_path / "index.h5"
