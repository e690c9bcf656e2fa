"""The SIMD operations that kernels are written in, on vectors of eight float64 lanes.

These are the interpreted versions, on NumPy arrays; `compiler.simd_lowering` lowers each to one or two
instructions. A lane mask, named `bits`, is an int with bit i for lane i.

`load` and `store` always access eight elements, so every array passed to them needs padding at its end.
"""

import math

import numpy as np

from .array_types import Array

type Float64x8 = Array
LANES = 8
ALL_LANES = 255
INF = math.inf
EXPONENT_BIAS = 2.0**52 + 1023  # added to an integer, it puts the biased exponent in the lowest bits

_LANE_FLAGS = (np.arange(256)[:, None] >> np.arange(LANES) & 1).astype(bool)
_MASK_BY_FLAGS = {members.tobytes(): bits for bits, members in enumerate(_LANE_FLAGS)}
COMPRESS_PERMUTATIONS = np.argsort(~_LANE_FLAGS, axis=1, kind="stable")


def load(array: Array, offset: int) -> Float64x8:
    """Load eight elements, converted to float64."""
    return array[offset : offset + LANES].astype(np.float64)


def load_partial(array: Array, offset: int, count: int) -> Float64x8:
    """Like `load`, but reads at most `count` elements. The other lanes are zero."""
    vector = np.zeros(LANES)
    vector[:count] = array[offset : offset + min(count, LANES)]
    return vector


def load_raw(array: Array, offset: int) -> Float64x8:
    """Load eight elements in the array's dtype, for use only with `compress` and the stores."""
    return array[offset : offset + LANES].copy()


def store(array: Array, offset: int, vector: Float64x8) -> None:
    array[offset : offset + LANES] = vector


def store_partial(array: Array, offset: int, vector: Float64x8, count: int) -> None:
    count = min(count, LANES)
    array[offset : offset + count] = vector[:count]


def prefetch(array: Array, offset: int) -> None:
    """Hint that an element is needed soon. Any `offset` is safe."""


def splat(value: float) -> Float64x8:
    return np.full(LANES, value, np.float64)


def compress(vector: Float64x8, bits: int) -> Float64x8:
    """Move the lanes in `bits` to the front, in order. The other lanes are unspecified."""
    return vector[COMPRESS_PERMUTATIONS[bits & ALL_LANES]]


def blend(bits: int, if_set: Float64x8, if_clear: Float64x8) -> Float64x8:
    return np.where(_LANE_FLAGS[bits & ALL_LANES], if_set, if_clear)


def compare_lt(left: Float64x8, right: Float64x8) -> int:
    return _MASK_BY_FLAGS[(left < right).tobytes()]


def compare_le(left: Float64x8, right: Float64x8) -> int:
    return _MASK_BY_FLAGS[(left <= right).tobytes()]


def compare_eq(left: Float64x8, right: Float64x8) -> int:
    return _MASK_BY_FLAGS[(left == right).tobytes()]


def minimum(left: Float64x8, right: Float64x8) -> Float64x8:
    """The minimum of each lane; `right` where either is NaN, as on x86."""
    return np.where(left < right, left, right)


def maximum(left: Float64x8, right: Float64x8) -> Float64x8:
    """The maximum of each lane; `right` where either is NaN, as on x86."""
    return np.where(left > right, left, right)


def multiply_add(left: Float64x8, right: Float64x8, addend: Float64x8) -> Float64x8:
    """left * right + addend, rounded once or twice depending on the processor, so never used for a result."""
    return left * right + addend


def sqrt(vector: Float64x8) -> Float64x8:
    return np.sqrt(vector)


def power(vector: Float64x8, exponent: float) -> Float64x8:
    # Compiled code calls the C library's pow, and NumPy's differs in the last bit.
    return np.array([math.pow(value, exponent) for value in vector.tolist()])


def exp2(exponents: Float64x8) -> Float64x8:
    """Return 2**exponents for integers from -1022 to 1023, and zero for -1023."""
    return ((exponents + EXPONENT_BIAS).view(np.int64) << 52).view(np.float64)


def floor_log2(vector: Float64x8) -> Float64x8:
    """Return floor(log2(vector)), or -1023 below 2**-1022. No lane may be negative."""
    return (vector.view(np.int64) >> 52) - 1023.0


def reduce_min(vector: Float64x8) -> float:
    """No lane may be NaN."""
    return float(min(vector.tolist()))


def reduce_max(vector: Float64x8) -> float:
    """No lane may be NaN."""
    return float(max(vector.tolist()))


def reduce_sum(vector: Float64x8) -> float:
    """Sum pairwise, in the order of the compiled reduction."""
    a, b, c, d, e, f, g, h = vector.tolist()
    return float(((a + e) + (c + g)) + ((b + f) + (d + h)))


def find_min_lane(vector: Float64x8, bits: int) -> int:
    """Return the first lane in `bits` that is minimal to 17 mantissa bits. No lane may be negative."""
    truncated = (np.asarray(vector).view(np.uint64) >> 35).tolist()
    return min((lane for lane in range(LANES) if bits >> lane & 1), key=truncated.__getitem__)


def extract_lane(vector: Float64x8, lane: int) -> float:
    return float(vector[lane])


def make_prefix_mask(count: int) -> int:
    """Return the mask of the first `count` lanes. `count` must not be negative."""
    return (1 << min(count, LANES)) - 1


def popcount(bits: int) -> int:
    return int(bits).bit_count()


def find_lowest_bit(bits: int) -> int:
    """Return the index of the lowest set bit. `bits` must not be zero."""
    return int(bits & -bits).bit_length() - 1
