import os

import numpy as np
import pytest
from static_server import StaticServer

import kdstore
from kdstore.search import prefetch_planner
from kdstore.store.remote import mirror, range_reader


@pytest.fixture(autouse=True)
def poison_missing_blocks(monkeypatch):
    """Fill missing blocks with random floats instead of zeros, so that reading one changes the result."""
    original_init = mirror.SparseFile.__init__

    def init_and_poison(self, size):
        original_init(self, size)
        self.write(0, np.random.default_rng(size).random(size // 8 + 1).tobytes()[:size])

    monkeypatch.setattr(mirror.SparseFile, "__init__", init_and_poison)


@pytest.fixture(autouse=True)
def scale_down_limits(monkeypatch):
    """Shorten the backoff, and disable the prefetch of top records, which would cover a small tree."""
    monkeypatch.setattr(range_reader, "INITIAL_BACKOFF_SECONDS", 0.002)
    monkeypatch.setattr(prefetch_planner, "_TOP_RECORD_BYTES", 0)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")


@pytest.fixture
def clean_environment(monkeypatch, tmp_path):
    """Removes the variables and files that supply cloud credentials, endpoints and proxies."""
    for name in list(os.environ):
        if name.upper().startswith(("AWS_", "AZURE_", "GOOGLE_")) or name.upper().endswith("_PROXY"):
            monkeypatch.delenv(name)
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"):
        monkeypatch.setenv(name, str(tmp_path / name))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")


@pytest.fixture
def assert_matches_local(site):
    def assert_matches(index, name="towns.h5"):
        queries = [[0.5, 0.5, 0.5], [0.1, 0.9, 0.2]]
        np.testing.assert_equal(index.query(queries, 5), kdstore.open(site / name).query(queries, 5))

    return assert_matches


@pytest.fixture(scope="session")
def site(tmp_path_factory):
    """The served directory. Leaves are small in `towns.h5`, so that its tree is deep."""
    directory, rng, count = tmp_path_factory.mktemp("site"), np.random.default_rng(0), 60_000
    points = np.concatenate([rng.random((count - 9000, 3)), rng.normal(0.3, 0.001, (8000, 3)), [[0.7] * 3] * 1000])
    columns = {
        "name": [f"town number {number}" for number in range(count)],
        "kind": [None if kind == 0 else "abcdefgh" * (kind % 3) + str(kind) for kind in rng.integers(0, 9, count)],
        "size": np.ma.MaskedArray(rng.integers(0, 1000, count), rng.random(count) < 0.1),
        "east": points[:, 0] + rng.normal(0, 0.01, count),
    }
    options = {"names": ["x", "y", "z"], "key": "name", "leaf_size": 6}
    kdstore.build(directory / "towns.h5", points, columns=columns, **options).close()
    initial = {name: column[:50_000] for name, column in columns.items()}
    kdstore.build(directory / "fleet", points[:50_000], columns=initial, layout="folder", **options).close()
    kdstore.update(directory / "fleet", delete=np.arange(1, 45_000, 5))
    for start, stop in ((50_000, 54_000), (54_000, 54_100)):
        added = {name: column[start:stop] for name, column in columns.items()}
        kdstore.update(directory / "fleet", add=points[start:stop], columns=added, delete=[start - 1])
    return directory


@pytest.fixture
def server(site):
    with StaticServer(site) as server:
        yield server


@pytest.fixture
def empty_server(tmp_path):
    """A server of an empty directory, for files that a test writes."""
    (tmp_path / "served").mkdir()
    with StaticServer(tmp_path / "served") as server:
        yield server
