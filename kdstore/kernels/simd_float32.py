"""SIMD operations on sixteen float32 lanes. They only prefilter candidates, and never compute a result.

As in `simd`, these are the interpreted versions. Arithmetic operators, `multiply_add`, `minimum` and
`maximum` also accept these vectors.
"""

import numpy as np

from .array_types import Array

type Float32x16 = Array
WIDE_LANES = 16
TAG_COUNT = 1 << 10  # a tag replaces the lowest mantissa bits


def load_wide(array: Array, offset: int) -> Float32x16:
    return array[offset : offset + WIDE_LANES].copy()


def store_wide(array: Array, offset: int, vector: Float32x16) -> None:
    array[offset : offset + WIDE_LANES] = vector


def splat_wide(value: float) -> Float32x16:
    return np.full(WIDE_LANES, value, np.float32)


def set_tag(vector: Float32x16, tag: int) -> Float32x16:
    return (vector.view(np.int32) & -TAG_COUNT | tag).view(np.float32)


def read_tag(array: Array, offset: int) -> int:
    return int(array.view(np.int32)[offset]) & (TAG_COUNT - 1)


def min_nonnegative(left: Float32x16, right: Float32x16) -> Float32x16:
    """Like `max_nonnegative`, compares bit patterns as integers, so no lane may be negative."""
    return np.minimum(left.view(np.int32), right.view(np.int32)).view(np.float32)


def max_nonnegative(left: Float32x16, right: Float32x16) -> Float32x16:
    return np.maximum(left.view(np.int32), right.view(np.int32)).view(np.float32)


def is_any_less(left: Float32x16, right: Float32x16) -> bool:
    return bool((left < right).any())


def compare_not_gt(left: Float32x16, right: Float32x16) -> int:
    """Return the mask of the lanes where `left <= right`, or either is NaN."""
    return int.from_bytes(np.packbits(~(left > right), bitorder="little").tobytes(), "little")
