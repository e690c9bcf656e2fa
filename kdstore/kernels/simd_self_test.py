"""Calls each SIMD operation once, so that tests can compare its lowering with its interpreted version."""

from . import simd as v
from . import simd_float32 as s
from .array_types import ByteArray, Float32Array, Float64Array, FloatArray, IdArray, UInt32Array
from .byte_access import read_integer, read_prefix, view_floats, view_ids

RESULT_COUNT = 17 * v.LANES


def run_float64_operations(
    floats: FloatArray, ids: IdArray, order: UInt32Array, contents: ByteArray, bits: int, results: Float64Array
) -> None:
    """Each array holds four vectors: two inputs, then two outputs. `contents` has 64 bytes."""
    a, b, count = v.load(floats, 0), v.load(floats, v.LANES), v.popcount(bits)
    v.prefetch(floats, 1 << 40)
    v.store(floats, 2 * v.LANES, b)
    v.store_partial(floats, 3 * v.LANES, v.compress(a, bits), count)
    v.store(ids, 2 * v.LANES, v.load(ids, 1))
    v.store_partial(ids, 3 * v.LANES, v.compress(v.load(ids, 0), bits), count)
    v.store_partial(order, 3 * v.LANES, v.compress(v.load_raw(order, 0), bits), count)

    view_ids(contents, 33, 8)[0] = read_integer(contents, bits & 7, (bits >> 3 & 7) + 1)
    view_ids(contents, 33, 8)[1] = read_prefix(contents, bits & 7, bits >> 4)
    view_ids(contents, 49, 4)[0] = view_ids(contents, 1, 4)[1]
    view_floats(contents, 53, 4 << (bits & 1))[0] = bits

    store_three(results, 0, a + b, a - b, a * b)
    store_three(results, 3, a / b, abs(a), v.sqrt(abs(a)))
    store_three(results, 6, v.power(abs(a), 1.5), v.minimum(a, b), v.maximum(a, b))
    exact = v.multiply_add(v.splat(2.0), a, b)  # doubling is exact, so fusing changes nothing
    store_three(results, 9, exact, v.blend(bits, a, b), v.load_partial(floats, 1, count))
    exponents = v.floor_log2(abs(b))
    store_three(results, 12, exponents, v.exp2(exponents), v.exp2(v.splat(8.0 * bits - 1023)))
    scalars = results[15 * v.LANES :]
    scalars[0], scalars[1], scalars[2], scalars[3] = (
        v.compare_lt(a, b),
        v.compare_le(a, b),
        v.compare_eq(a, b),
        v.make_prefix_mask(count),
    )
    scalars[4], scalars[5], scalars[6] = v.reduce_min(b), v.reduce_max(b), v.reduce_sum(b)
    scalars[8] = v.find_min_lane(abs(a), bits | 1 << (count & 7))
    scalars[7] = v.extract_lane(a, v.find_lowest_bit(bits | 128))


def store_three(
    results: Float64Array, vector_index: int, first: v.Float64x8, second: v.Float64x8, third: v.Float64x8
) -> None:
    v.store(results, vector_index * v.LANES, first)
    v.store(results, (vector_index + 1) * v.LANES, second)
    v.store(results, (vector_index + 2) * v.LANES, third)


def run_float32_operations(values: Float32Array, bits: int, results: Float64Array) -> None:
    """`values` holds two non-negative input vectors, the first without NaN, then six output vectors."""
    a, b = s.load_wide(values, 0), s.load_wide(values, s.WIDE_LANES)
    s.store_wide(values, 2 * s.WIDE_LANES, s.min_nonnegative(a, b))
    s.store_wide(values, 3 * s.WIDE_LANES, s.max_nonnegative(a, s.splat_wide(bits / 7)))
    s.store_wide(values, 4 * s.WIDE_LANES, s.set_tag(a, 4 * bits + 1))
    s.store_wide(values, 5 * s.WIDE_LANES, v.multiply_add(s.splat_wide(2.0), a, a * a + a))
    s.store_wide(values, 6 * s.WIDE_LANES, v.minimum(a, b) - a)
    s.store_wide(values, 7 * s.WIDE_LANES, v.maximum(a, b))
    results[0], results[1] = s.read_tag(values, 4 * s.WIDE_LANES + (bits & 15)), s.compare_not_gt(a, b)
    results[2], results[3] = s.is_any_less(a, b), s.is_any_less(a, s.splat_wide(bits / 2000))
