"""Lowers `simd`, `simd_float32` and `byte_access` to portable LLVM IR, which LLVM fits to each target."""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from ..kernels import byte_access, simd, simd_float32
from ..kernels.simd import LANES
from ..kernels.simd_float32 import TAG_COUNT, WIDE_LANES
from .array_lowering import DOUBLE, ELEMENT_TYPES, I8, I32, I64, ArrayValue, FlatArrayType, emit_conversion

_WIDE_FLOATS, _WORDS = ir.VectorType(ir.FloatType(), WIDE_LANES), ir.VectorType(I64, LANES)
MASK, DOUBLES = ir.VectorType(ir.IntType(1), LANES), ir.VectorType(DOUBLE, LANES)


class VectorType(types.Type):
    def __init__(self, code: str, count: int = LANES) -> None:
        self.code, self.count = code, count
        super().__init__(name=f"Vector({count}x{code})")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: VectorType) -> None:
        super().__init__(manager, vector, ir.VectorType(ELEMENT_TYPES[vector.code], vector.count))


FLOAT64X8, FLOAT32X16 = VectorType("f8"), VectorType("f4", WIDE_LANES)
ARRAY, INT, REAL = FlatArrayType, types.int64, types.float64


def _lower(function: Any, result: Any, *parameters: Any) -> Callable[[Callable[..., Any]], None]:
    """Register `emit(builder, *values)` as the lowering of `function`.

    Numbers are cast to the parameter's type, and an array is passed as an `ArrayValue`.
    """
    type_classes = [
        p if isinstance(p, type) else VectorType if isinstance(p, VectorType) else types.Number for p in parameters
    ]

    def infer(*actual: Any) -> Any:
        if len(actual) == len(type_classes) and all(map(isinstance, actual, type_classes)):
            return result if isinstance(result, types.Type) else result(actual[0])
        return None

    # numba reads the number of arguments from the typing function's signature.
    typers = [
        lambda a: infer(a),
        lambda a, b: infer(a, b),
        lambda a, b, c: infer(a, b, c),
        lambda a, b, c, d: infer(a, b, c, d),
    ]
    type_callable(function)(lambda context: typers[len(type_classes) - 1])

    def register(emit: Callable[..., Any]) -> None:
        @lower_builtin(function, *type_classes)
        def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            values = []
            for value, actual, expected in zip(arguments, signature.args, parameters):
                if expected is ARRAY:
                    value = ArrayValue(actual, value)
                elif isinstance(expected, types.Number):
                    value = context.cast(builder, value, actual, expected)
                values.append(value)
            emitted = emit(builder, *values)
            return context.get_dummy_value() if result is types.none else emitted

    return register


def _get_same_type(vector: VectorType) -> VectorType:
    return vector


def _emit_call(builder: Any, name: str, result: Any, *values: Any) -> Any:
    ir_type = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, ir_type, name), values)


def _get_suffix(vector: Any) -> str:
    return f"v{vector.count}{vector.element.intrinsic_name}"


def _access_vector(builder: Any, array: ArrayValue, offset: Any, emit: Callable[[Any, Any], Any]) -> Any:
    """Call `emit(address, vector type)` for the eight elements at `offset`."""

    def as_vector(address: Any) -> Any:
        vector = ir.VectorType(address.type.pointee, LANES)
        return emit(builder.bitcast(address, vector.as_pointer()), vector)

    return array.emit_access(builder, offset, as_vector)


def _to_mask(builder: Any, bits: Any) -> Any:
    return builder.bitcast(builder.trunc(bits, ir.IntType(LANES)), MASK)


def _shuffle(builder: Any, value: Any, order: list[int]) -> Any:
    return builder.shuffle_vector(value, value, ir.Constant(ir.VectorType(I32, len(order)), order))


def _splat(builder: Any, value: Any, count: int = LANES) -> Any:
    empty = ir.Constant(ir.VectorType(value.type, count), None)
    return _shuffle(builder, builder.insert_element(empty, value, I32(0)), [0] * count)


def _make_lane_mask(builder: Any, count: Any) -> Any:
    lane_indices = ir.Constant(ir.VectorType(I64, LANES), list(range(LANES)))
    return builder.icmp_signed("<", lane_indices, _splat(builder, count))


def _to_bits(builder: Any, mask: Any) -> Any:
    return builder.zext(builder.bitcast(mask, ir.IntType(LANES)), I64)


def _make_comparison(sign: str) -> Callable[..., Any]:
    return lambda builder, left, right: _to_bits(builder, builder.fcmp_ordered(sign, left, right))


def _make_min_max(sign: str) -> Callable[..., Any]:
    return lambda builder, left, right: builder.select(builder.fcmp_ordered(sign, left, right), left, right)


def _make_reduction(combine: Callable[..., Any]) -> Callable[..., Any]:
    def emit(builder: Any, value: Any) -> Any:
        while half := value.type.count // 2:
            low, high = list(range(half)), list(range(half, 2 * half))
            value = combine(builder, _shuffle(builder, value, low), _shuffle(builder, value, high))
        return builder.extract_element(value, I32(0))

    return emit


def _make_intrinsic(name: str) -> Callable[..., Any]:
    return lambda builder, *values: _emit_call(builder, f"llvm.{name}", values[0].type, *values)


@_lower(simd.load, FLOAT64X8, ARRAY, INT)
def _load(builder: Any, array: ArrayValue, offset: Any) -> Any:
    return _access_vector(
        builder, array, offset, lambda address, _: emit_conversion(builder, builder.load(address, align=1), DOUBLES)
    )


@_lower(simd.load_raw, lambda array: VectorType(*array.dtype_codes), ARRAY, INT)
def _load_raw(builder: Any, array: ArrayValue, offset: Any) -> Any:
    return _access_vector(builder, array, offset, lambda address, _: builder.load(address, align=1))


@_lower(simd.load_partial, FLOAT64X8, ARRAY, INT, INT)
def _load_partial(builder: Any, array: ArrayValue, offset: Any, count: Any) -> Any:
    def emit(address: Any, vector: Any) -> Any:
        name, mask = f"llvm.masked.load.{_get_suffix(vector)}.p0", _make_lane_mask(builder, count)
        loaded = _emit_call(builder, name, vector, address, I32(1), mask, vector(None))
        return emit_conversion(builder, loaded, DOUBLES)

    return _access_vector(builder, array, offset, emit)


@_lower(simd.store, types.none, ARRAY, INT, VectorType)
def _store(builder: Any, array: ArrayValue, offset: Any, value: Any) -> None:
    def emit(address: Any, vector: Any) -> Any:
        return builder.store(emit_conversion(builder, value, vector), address, align=1)

    _access_vector(builder, array, offset, emit)


@_lower(simd.store_partial, types.none, ARRAY, INT, VectorType, INT)
def _store_partial(builder: Any, array: ArrayValue, offset: Any, value: Any, count: Any) -> None:
    def emit(address: Any, vector: Any) -> Any:
        name, mask = f"llvm.masked.store.{_get_suffix(vector)}.p0", _make_lane_mask(builder, count)
        return _emit_call(builder, name, ir.VoidType(), emit_conversion(builder, value, vector), address, I32(1), mask)

    _access_vector(builder, array, offset, emit)


@_lower(simd.prefetch, types.none, ARRAY, INT)
def _prefetch(builder: Any, array: ArrayValue, offset: Any) -> None:
    address = array.emit_pointer(builder, offset, I8)
    for_reading, keep_in_every_cache, data = I32(0), I32(3), I32(1)
    _emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), address, for_reading, keep_in_every_cache, data)


@_lower(simd.compress, _get_same_type, VectorType, INT)
def _compress(builder: Any, value: Any, bits: Any) -> Any:
    """The only target-specific operation; `compress_lowering` defines it."""
    return _emit_call(builder, f"compress.{_get_suffix(value.type)}", value.type, value, bits)


@_lower(simd.blend, FLOAT64X8, INT, FLOAT64X8, FLOAT64X8)
def _blend(builder: Any, bits: Any, if_set: Any, if_clear: Any) -> Any:
    return builder.select(_to_mask(builder, bits), if_set, if_clear)


@_lower(simd.power, FLOAT64X8, FLOAT64X8, REAL)
def _power(builder: Any, value: Any, exponent: Any) -> Any:
    return _make_intrinsic("pow.v8f64")(builder, value, _splat(builder, exponent))


@_lower(simd.exp2, FLOAT64X8, FLOAT64X8)
def _exp2(builder: Any, exponents: Any) -> Any:
    biased = builder.bitcast(builder.fadd(exponents, DOUBLES([simd.EXPONENT_BIAS] * LANES)), _WORDS)
    return builder.bitcast(builder.shl(biased, _WORDS([52] * LANES)), DOUBLES)


@_lower(simd.floor_log2, FLOAT64X8, FLOAT64X8)
def _floor_log2(builder: Any, value: Any) -> Any:
    biased = builder.lshr(builder.bitcast(value, _WORDS), _WORDS([52] * LANES))
    return builder.sitofp(builder.sub(biased, _WORDS([1023] * LANES)), DOUBLES)


@_lower(simd.make_prefix_mask, INT, INT)
def _make_prefix_mask(builder: Any, count: Any) -> Any:
    count = _make_intrinsic("smin.i64")(builder, count, I64(LANES))
    return builder.sub(builder.shl(I64(1), count), I64(1))


@_lower(simd.find_lowest_bit, INT, INT)
def _find_lowest_bit(builder: Any, bits: Any) -> Any:
    return builder.cttz(bits, cgutils.false_bit)


_lower(simd.splat, FLOAT64X8, REAL)(_splat)
_lower(simd.compare_lt, INT, FLOAT64X8, FLOAT64X8)(_make_comparison("<"))
_lower(simd.compare_le, INT, FLOAT64X8, FLOAT64X8)(_make_comparison("<="))
_lower(simd.compare_eq, INT, FLOAT64X8, FLOAT64X8)(_make_comparison("=="))
_lower(simd.minimum, _get_same_type, FLOAT64X8, FLOAT64X8)(_make_min_max("<"))
_lower(simd.maximum, _get_same_type, FLOAT64X8, FLOAT64X8)(_make_min_max(">"))
_lower(simd.reduce_min, REAL, FLOAT64X8)(_make_reduction(_make_min_max("<")))
_lower(simd.reduce_max, REAL, FLOAT64X8)(_make_reduction(_make_min_max(">")))
_lower(simd.reduce_sum, REAL, FLOAT64X8)(_make_reduction(ir.IRBuilder.fadd))
_lower(simd.extract_lane, REAL, FLOAT64X8, INT)(ir.IRBuilder.extract_element)
_lower(simd.sqrt, FLOAT64X8, FLOAT64X8)(_make_intrinsic("sqrt.v8f64"))
_lower(simd.popcount, INT, INT)(ir.IRBuilder.ctpop)
_lower(abs, FLOAT64X8, FLOAT64X8)(_make_intrinsic("fabs.v8f64"))
_lower(operator.add, _get_same_type, FLOAT64X8, FLOAT64X8)(ir.IRBuilder.fadd)
_lower(operator.sub, _get_same_type, FLOAT64X8, FLOAT64X8)(ir.IRBuilder.fsub)
_lower(operator.mul, _get_same_type, FLOAT64X8, FLOAT64X8)(ir.IRBuilder.fmul)
_lower(operator.truediv, FLOAT64X8, FLOAT64X8, FLOAT64X8)(ir.IRBuilder.fdiv)


@_lower(simd.multiply_add, _get_same_type, FLOAT64X8, FLOAT64X8, FLOAT64X8)
def _multiply_add(builder: Any, *values: Any) -> Any:
    return _make_intrinsic(f"fmuladd.{_get_suffix(values[0].type)}")(builder, *values)


def _make_int32_intrinsic(name: str) -> Callable[..., Any]:
    def emit(builder: Any, *values: Any) -> Any:
        ir_type = ir.VectorType(I32, values[0].type.count)
        bits = _make_intrinsic(f"{name}.{_get_suffix(ir_type)}")(
            builder, *(builder.bitcast(value, ir_type) for value in values)
        )
        return builder.bitcast(bits, values[0].type)

    return emit


@_lower(simd.find_min_lane, INT, FLOAT64X8, INT)
def _find_min_lane(builder: Any, value: Any, bits: Any) -> Any:
    """Tag each lane's upper word with the lane index in its low three bits, so one minimum finds the lane."""
    words = ir.VectorType(I32, LANES)
    upper = _shuffle(builder, builder.bitcast(value, ir.VectorType(I32, 2 * LANES)), list(range(1, 2 * LANES, 2)))
    tagged = builder.or_(builder.and_(upper, words([-LANES] * LANES)), words(list(range(LANES))))
    masked = builder.select(_to_mask(builder, bits), tagged, words([-1] * LANES))
    return builder.zext(
        builder.and_(_make_reduction(_make_int32_intrinsic("umin"))(builder, masked), I32(LANES - 1)), I64
    )


@_lower(simd_float32.set_tag, FLOAT32X16, FLOAT32X16, INT)
def _set_tag(builder: Any, value: Any, tag: Any) -> Any:
    words = builder.bitcast(value, ir.VectorType(I32, WIDE_LANES))
    upper_bits = builder.and_(words, _splat(builder, I32(-TAG_COUNT), WIDE_LANES))
    return builder.bitcast(builder.or_(upper_bits, _splat(builder, builder.trunc(tag, I32), WIDE_LANES)), value.type)


@_lower(simd_float32.read_tag, INT, ARRAY, INT)
def _read_tag(builder: Any, array: ArrayValue, offset: Any) -> Any:
    bits = builder.load(array.emit_pointer(builder, offset, I32))
    return builder.and_(builder.zext(bits, I64), I64(TAG_COUNT - 1))


@_lower(simd_float32.is_any_less, types.boolean, FLOAT32X16, FLOAT32X16)
def _is_any_less(builder: Any, left: Any, right: Any) -> Any:
    bits = builder.bitcast(builder.fcmp_ordered("<", left, right), ir.IntType(WIDE_LANES))
    return builder.icmp_unsigned("!=", bits, bits.type(0))


@_lower(simd_float32.compare_not_gt, INT, FLOAT32X16, FLOAT32X16)
def _compare_not_gt(builder: Any, left: Any, right: Any) -> Any:
    return builder.zext(builder.bitcast(builder.fcmp_unordered("<=", left, right), ir.IntType(WIDE_LANES)), I64)


@_lower(simd_float32.load_wide, FLOAT32X16, ARRAY, INT)
def _load_wide(builder: Any, array: ArrayValue, offset: Any) -> Any:
    return builder.load(array.emit_pointer(builder, offset, _WIDE_FLOATS), align=1)


@_lower(simd_float32.store_wide, types.none, ARRAY, INT, FLOAT32X16)
def _store_wide(builder: Any, array: ArrayValue, offset: Any, value: Any) -> None:
    builder.store(value, array.emit_pointer(builder, offset, _WIDE_FLOATS), align=1)


@_lower(simd_float32.splat_wide, FLOAT32X16, REAL)
def _splat_wide(builder: Any, value: Any) -> Any:
    return _splat(builder, builder.fptrunc(value, ir.FloatType()), WIDE_LANES)


_lower(simd_float32.min_nonnegative, FLOAT32X16, FLOAT32X16, FLOAT32X16)(_make_int32_intrinsic("smin"))
_lower(simd_float32.max_nonnegative, FLOAT32X16, FLOAT32X16, FLOAT32X16)(_make_int32_intrinsic("smax"))


def _make_view(codes: tuple[str, str]) -> Callable[..., Any]:
    def emit(builder: Any, contents: ArrayValue, offset: Any, size: Any) -> Any:
        length = builder.udiv(builder.sub(builder.extract_value(contents.value, 1), offset), size)
        is_second_type = builder.zext(builder.icmp_signed("==", size, I64(int(codes[1][1]))), I64)
        address = contents.emit_pointer(builder, offset, I8)
        return cgutils.make_anonymous_struct(builder, [address, length, is_second_type])

    return emit


def _load_word(builder: Any, contents: ArrayValue, offset: Any) -> Any:
    return builder.load(contents.emit_pointer(builder, offset, I64), align=1)


@_lower(byte_access.read_integer, INT, ARRAY, INT, INT)
def _read_integer(builder: Any, contents: ArrayValue, offset: Any, size: Any) -> Any:
    unused_bits = builder.sub(I64(64), builder.mul(size, I64(8)))
    return builder.ashr(builder.shl(_load_word(builder, contents, offset), unused_bits), unused_bits)


@_lower(byte_access.read_prefix, INT, ARRAY, INT, INT)
def _read_prefix(builder: Any, contents: ArrayValue, offset: Any, length: Any) -> Any:
    bits = builder.mul(_make_intrinsic("smin.i64")(builder, length, I64(7)), I64(8))
    word = builder.and_(_load_word(builder, contents, offset), builder.sub(builder.shl(I64(1), bits), I64(1)))
    return builder.lshr(builder.bswap(word), I64(8))


_lower(byte_access.view_floats, FlatArrayType(("f8", "f4")), ARRAY, INT, INT)(_make_view(("f8", "f4")))
_lower(byte_access.view_ids, FlatArrayType(("u4", "i8")), ARRAY, INT, INT)(_make_view(("u4", "i8")))


def _make_scalar_min_max(sign: str) -> Any:
    @intrinsic
    def infer_min_max(typing: Any, first: Any, second: Any) -> Any:
        ir_type = REAL if isinstance(first, types.Float) or isinstance(second, types.Float) else INT

        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            compare = builder.fcmp_ordered if ir_type is REAL else builder.icmp_signed
            return builder.select(compare(sign, values[1], values[0]), values[1], values[0])

        return ir_type(ir_type, ir_type), emit

    return infer_min_max


@intrinsic
def _convert_to_int(typing: Any, value: Any) -> Any:
    return INT(value), lambda context, builder, signature, values: context.cast(builder, values[0], value, INT)


# These replace the builtins, which numba would recompile for each combination of types.
SCALAR_BUILTINS = {"min": _make_scalar_min_max("<"), "max": _make_scalar_min_max(">"), "int": _convert_to_int}
