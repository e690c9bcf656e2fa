"""Each compiled SIMD operation matches its interpreted version, for all lane masks."""

import numpy as np
import pytest

from kdstore.compiler import get_kernel
from kdstore.kernels.simd_self_test import RESULT_COUNT, run_float32_operations, run_float64_operations


@pytest.mark.usefixtures("level")
@pytest.mark.parametrize(("float_dtype", "id_dtype", "id_limit"), [("f8", "u4", 2**32), ("f4", "i8", 2**53)])
def test_float64_operations_match_interpreter(rng, float_dtype, id_dtype, id_limit):
    for bits in range(256):
        floats = rng.normal(size=32).astype(float_dtype)
        floats[rng.integers(8, size=2)] = np.nan, np.inf
        floats[8 + bits % 8] = floats[bits % 8] = 0.5
        inputs = (
            floats,
            rng.integers(id_limit, size=32).astype(id_dtype),
            rng.integers(2**32, size=32, dtype="u4"),
            rng.integers(256, size=64, dtype="u1"),
        )
        expected, actual = ([*map(np.copy, inputs), bits, np.zeros(RESULT_COUNT)] for _ in range(2))
        run_float64_operations(*expected)
        get_kernel(run_float64_operations)(*actual)
        np.testing.assert_equal(actual, expected)


@pytest.mark.usefixtures("level")
def test_float32_operations_match_interpreter(rng):
    for bits in range(256):
        values = rng.random(128, "f4")
        values[16 + rng.integers(16, size=3)] = np.nan, np.inf, 0
        values[16 + bits % 16] = values[bits % 16]
        expected, actual = ([values.copy(), bits, np.zeros(4)] for _ in range(2))
        run_float32_operations(*expected)
        get_kernel(run_float32_operations)(*actual)
        np.testing.assert_equal(actual, expected)
