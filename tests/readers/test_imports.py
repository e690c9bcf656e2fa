"""Many pyarrow calls import pandas, which takes longer than most first calls of kdstore."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from kdstore.runtime import arrow_bridge


def test_regular_files_and_text_columns_do_not_import_pandas(python, tmp_path):
    rows = ["1,2,10,é,2024-01-31 12:00:00,1/31/2024 1:05 PM", "3,4,,b,,2/13/2024 9:00 AM"]
    (tmp_path / "a.csv").write_text("\n".join(["x,y,n,name,t,u", *rows]), "utf-8")
    pq.write_table(pa.table({"x": [1, 3], "y": [2.0, 4.0], "name": ["a", None]}), tmp_path / "a.parquet")
    np.save(tmp_path / "a.npy", np.zeros(2, [("x", "f8"), ("y", "f4"), ("n", ">i2")]))
    output = python("""
        import sys, kdstore, numpy as np
        index = kdstore.build(None, [[0], [1]], columns={"a": np.array(["p", "q"]), "b": ["r", "é"]})
        print("pyarrow" in sys.modules)
        for name in ("a.parquet", "a.npy", "a.csv"):
            rows = sum(len(points) for points, _ in kdstore.read_points(name))
            print(rows, "pyarrow.compute" in sys.modules)
        print(index.classify([0], "a"), "pandas" in sys.modules)
    """)
    assert output.splitlines() == ["False", "2 False", "2 False", "2 True", "p False"]


@pytest.mark.parametrize("dtype", ["i1", "u8", ">i4", "f2", "f4", "f8", "?"])
def test_buffer_conversions_match_arrow(rng, dtype):
    values, missing = rng.integers(0, 100, 40).astype(dtype)[::2], rng.random(20) < 0.3
    for mask in (None, missing):
        expected = pa.array(values.astype(values.dtype.newbyteorder("=")), mask=mask)
        assert arrow_bridge.to_arrow(values, mask) == expected
        for array in (expected, expected[3:11], expected[:0], pa.chunked_array([expected[:5], expected[5:]])):
            expected_values = array.to_numpy(zero_copy_only=False)
            np.testing.assert_array_equal(arrow_bridge.to_numpy(array), expected_values, strict=True)
