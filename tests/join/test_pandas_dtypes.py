"""Integer and boolean columns with nulls must reach pandas without passing through float64."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import kdstore

LARGE_ID = 4000000000000000001
COLUMNS = {"source_id": [LARGE_ID], "hash": np.array([2**64 - 1], np.uint64), "flag": [True]}


@pytest.fixture(params=["file", "folder"])
def index(request, tmp_path):
    path = tmp_path / "index"
    kdstore.build(path, [[0, 0]], columns=COLUMNS, names=["x", "y"], layout=request.param).close()
    kdstore.update(path, add=[[5, 5]], columns=COLUMNS)
    with kdstore.open(path) as index:
        yield index


def test_join_with_an_unmatched_query_is_exact(index):
    queries = pa.table({"x": [0, 99], "y": [0, 99], "tag": [None, LARGE_ID + 2], "count": [1, 2]})
    frame = index.join(queries, max_distance=1).to_pandas()
    assert frame["source_id"].tolist() == [LARGE_ID, pd.NA]
    assert frame["hash"].tolist() == [2**64 - 1, pd.NA]
    assert frame["tag"].tolist() == [pd.NA, LARGE_ID + 2]
    assert frame.dtypes[["id", "rank", "flag", "count"]].tolist() == ["Int64", "Int64", "boolean", "int64"]


@pytest.mark.parametrize("ids", [[0], [1, 0]])
def test_table_with_missing_ids_is_exact(index, ids):
    for _ in range(2):  # the second call uses the cached schema
        frame = index.table([*ids, kdstore.MISSING]).to_pandas()
        assert frame["source_id"].tolist() == [LARGE_ID] * len(ids) + [pd.NA]
        assert frame.dtypes.tolist() == ["Int64", "UInt64", "boolean"]
    assert index.table(ids).to_pandas().dtypes.tolist() == ["int64", "uint64", "bool"]


def test_metadata_does_not_import_pandas(python):
    output = python("""
        import sys, kdstore, numpy as np
        index = kdstore.build(None, [[0, 0]], columns={"count": np.array([1])})
        index.table([0, kdstore.MISSING]), index.join([[9, 9]], max_distance=1)
        print("pandas" in sys.modules)
    """)
    assert output.strip() == "False"
