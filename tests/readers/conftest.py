import numpy as np
import pyarrow as pa
import pytest

from kdstore.readers import read_points
from kdstore.readers.delimited import chunker, text_file


@pytest.fixture
def read(tmp_path):
    """Read a path, or text saved under `name`, into one array of points and one table."""

    def read_all(source, name="points.csv", **options):
        if isinstance(source, bytes) or (isinstance(source, str) and not source.startswith(str(tmp_path))):
            (tmp_path / name).write_bytes(source.encode() if isinstance(source, str) else source)
            source = tmp_path / name
        points, tables = zip(*read_points(source, **options))
        return np.concatenate(points), pa.table({}) if tables[0] is None else pa.concat_tables(tables)

    return read_all


@pytest.fixture
def tiny_chunks(monkeypatch):
    """Make a few lines span many text chunks, as a large file does."""
    monkeypatch.setattr(chunker, "TEXT_CHUNK_BYTES", 24)
    monkeypatch.setattr(text_file, "_HEAD_BYTES", 24)
