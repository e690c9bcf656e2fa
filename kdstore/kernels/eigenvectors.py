"""The eigenvector of the smallest eigenvalue of many small covariance matrices, by Jacobi's method.

Each lane holds one matrix. A converged lane is left unchanged, so a result does not depend on the other
matrices in its batch.
"""

import math

from .array_types import Float64Array
from .simd import INF, LANES, Float64x8, blend, compare_le, compare_lt, load, maximum, minimum, splat, sqrt, store

BATCH_SIZE = 4 * LANES  # matrices processed together, so that their square roots are pipelined
# Both thresholds are fractions of the trace.
_CONVERGENCE_TOLERANCE = 2.0**-54
_ZERO_VARIANCE = 1e-12  # a variance up to this is rounding error
_MAX_SWEEPS = 60  # about five are needed, and a dozen in hundreds of dimensions


def get_scratch_size(dims: int) -> int:
    return 2 * dims * dims * BATCH_SIZE


def get_entry_offset(dims: int, row: int, column: int) -> int:
    """Only the upper triangle of a symmetric matrix is stored."""
    return (min(row, column) * dims + max(row, column)) * BATCH_SIZE


def rotate_pair(values: Float64Array, left_offset: int, right_offset: int, cosine: Float64x8, sine: Float64x8) -> None:
    left, right = load(values, left_offset), load(values, right_offset)
    store(values, left_offset, cosine * left - sine * right)
    store(values, right_offset, sine * left + cosine * right)


def apply_rotation(matrices: Float64Array, vectors: Float64Array, dims: int, p: int, q: int) -> int:
    """Zero the entry (p, q) of eight matrices. Return the mask of those that needed a rotation."""
    zero, one = splat(0.0), splat(1.0)
    off_diagonal = load(matrices, get_entry_offset(dims, p, q))
    rotated = compare_lt(splat(_CONVERGENCE_TOLERANCE), abs(off_diagonal))
    if rotated:
        diagonal_p = load(matrices, get_entry_offset(dims, p, p))
        diagonal_q = load(matrices, get_entry_offset(dims, q, q))
        half = (diagonal_q - diagonal_p) * splat(0.5)
        length = sqrt(half * half + off_diagonal * off_diagonal)
        tangent = blend(rotated, off_diagonal / blend(compare_lt(half, zero), half - length, half + length), zero)
        cosine = one / sqrt(one + tangent * tangent)
        sine = tangent * cosine
        store(matrices, get_entry_offset(dims, p, p), diagonal_p - tangent * off_diagonal)
        store(matrices, get_entry_offset(dims, q, q), diagonal_q + tangent * off_diagonal)
        store(matrices, get_entry_offset(dims, p, q), blend(rotated, zero, off_diagonal))
        for axis in range(dims):
            if axis != p and axis != q:
                rotate_pair(matrices, get_entry_offset(dims, axis, p), get_entry_offset(dims, axis, q), cosine, sine)
            rotate_pair(vectors, (p * dims + axis) * BATCH_SIZE, (q * dims + axis) * BATCH_SIZE, cosine, sine)
    return rotated


def select_min_eigenvector(matrices: Float64Array, vectors: Float64Array, dims: int) -> None:
    """For eight diagonalized matrices, overwrite the first eigenvector with that of the min eigenvalue."""
    zero, min_value, second_value = splat(0.0), load(matrices, 0), splat(INF)
    for vector in range(1, dims):
        value = load(matrices, get_entry_offset(dims, vector, vector))
        is_less = compare_le(value, min_value)
        min_value, second_value = minimum(value, min_value), minimum(maximum(value, min_value), second_value)
        for axis in range(dims):
            candidate = load(vectors, (vector * dims + axis) * BATCH_SIZE)
            store(vectors, axis * BATCH_SIZE, blend(is_less, candidate, load(vectors, axis * BATCH_SIZE)))
    sign = zero
    for axis in range(dims):
        value = load(vectors, axis * BATCH_SIZE)
        sign = blend(compare_lt(value, zero), splat(-1.0), blend(compare_lt(zero, value), splat(1.0), sign))
    sign = blend(compare_lt(splat(_ZERO_VARIANCE), second_value), sign, splat(math.nan))
    for axis in range(dims):  # adding zero turns -0.0 into 0.0
        store(vectors, axis * BATCH_SIZE, load(vectors, axis * BATCH_SIZE) * sign + zero)


def compute_normals(
    covariances: Float64Array, dims: int, scratch: Float64Array, normals: Float64Array, start: int, stop: int
) -> None:
    """Write unit normals whose last nonzero component is positive.

    A normal is NaN if its matrix is NaN, or has zero variance in two directions, as with too few points.
    """
    matrices, vectors = scratch, scratch[dims * dims * BATCH_SIZE :]
    for first in range(start, stop, BATCH_SIZE):
        for lane in range(BATCH_SIZE):
            matrix, trace = covariances[min(first + lane, stop - 1) * dims * dims :], 0.0
            for axis in range(dims):
                trace += matrix[axis * dims + axis]
            scale = 1 / max(trace, 1e-300)
            for row in range(dims):
                for column in range(row, dims):
                    value = matrix[row * dims + column] * scale
                    matrices[get_entry_offset(dims, row, column) + lane] = value if trace > 0 else 0.0
        for entry in range(dims * dims):
            for lane in range(0, BATCH_SIZE, LANES):
                store(vectors, entry * BATCH_SIZE + lane, splat(0.0 if entry % (dims + 1) else 1.0))

        for _ in range(_MAX_SWEEPS):
            rotated = 0
            for p in range(dims):
                for q in range(p + 1, dims):
                    for lane in range(0, BATCH_SIZE, LANES):
                        rotated |= apply_rotation(matrices[lane:], vectors[lane:], dims, p, q)
            if rotated == 0:
                break

        for lane in range(0, BATCH_SIZE, LANES):
            select_min_eigenvector(matrices[lane:], vectors[lane:], dims)
        for index in range(first, min(first + BATCH_SIZE, stop)):
            is_valid = covariances[index * dims * dims] == covariances[index * dims * dims]
            for axis in range(dims):
                normals[index * dims + axis] = vectors[axis * BATCH_SIZE + index - first] if is_valid else math.nan
