"""The array type of compiled code: an address and a length, with no negative indices.

numba's own array has seven fields, and passing them between functions would dominate the compile time. An
array with two possible dtypes also carries a flag for its dtype, so one kernel serves both.
"""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.extending import lower_builtin, models, register_model, type_callable

I8, I32, I64, DOUBLE = ir.IntType(8), ir.IntType(32), ir.IntType(64), ir.DoubleType()
ELEMENT_TYPES = {"f8": DOUBLE, "f4": ir.FloatType(), "i8": I64, "u1": I8, "u2": ir.IntType(16), "u4": I32}


class FlatArrayType(types.Type):
    def __init__(self, codes: tuple[str, ...]) -> None:
        self.dtype_codes = codes
        self.scalar_type = types.float64 if codes[0][0] == "f" else types.int64
        super().__init__(name=f"FlatArray({'|'.join(codes)})")


@register_model(FlatArrayType)
class _FlatArrayModel(models.StructModel):
    def __init__(self, manager: Any, array_type: FlatArrayType) -> None:
        fields = [("data", types.voidptr), ("length", types.int64), ("is_second_type", types.int64)]
        super().__init__(manager, array_type, fields[: 1 + len(array_type.dtype_codes)])


class ArrayValue(NamedTuple):
    """An array value during code generation."""

    array_type: FlatArrayType
    value: Any

    def emit_access(self, builder: Any, index: Any, emit: Callable[[Any], Any]) -> Any:
        """Call `emit(address)` for each possible dtype, branch on the actual one, and return the result."""

        def emit_for_dtype(code: str) -> Any:
            data = builder.bitcast(builder.extract_value(self.value, 0), ELEMENT_TYPES[code].as_pointer())
            return emit(builder.gep(data, [index]))

        if len(self.array_type.dtype_codes) == 1:
            return emit_for_dtype(self.array_type.dtype_codes[0])
        results = []
        with builder.if_else(builder.icmp_signed("==", builder.extract_value(self.value, 2), I64(0))) as arms:
            for arm, code in zip(arms, self.array_type.dtype_codes):
                with arm:
                    results.append((emit_for_dtype(code), builder.block))
        if isinstance(results[0][0].type, ir.VoidType):
            return None
        phi = builder.phi(results[0][0].type)
        for result in results:
            phi.add_incoming(*result)
        return phi

    def emit_pointer(self, builder: Any, index: Any, pointee: Any) -> Any:
        """Return the address of the element at `index`, as a pointer to `pointee`."""
        return self.emit_access(builder, index, lambda address: builder.bitcast(address, pointee.as_pointer()))


def emit_conversion(builder: Any, value: Any, target_type: Any) -> Any:
    """Convert a scalar or vector between a stored type and float64 or int64. Stored integers are unsigned."""
    source, target = (getattr(ir_type, "element", ir_type) for ir_type in (value.type, target_type))
    if source == target:
        return value
    match isinstance(source, ir.IntType), isinstance(target, ir.IntType):
        case True, True:
            return (builder.zext if source.width < target.width else builder.trunc)(value, target_type)
        case True, False:
            return builder.uitofp(value, target_type)
        case False, True:
            return builder.fptoui(value, target_type)
    return (builder.fpext if target == DOUBLE else builder.fptrunc)(value, target_type)


@type_callable(len)
def _infer_len(context: Any) -> Any:
    return lambda array_type: types.intp if isinstance(array_type, FlatArrayType) else None


@type_callable(operator.getitem)
def _infer_getitem(context: Any) -> Any:
    def infer(array_type: Any, index: Any) -> Any:
        if not isinstance(array_type, FlatArrayType):
            return None
        return array_type if isinstance(index, types.SliceType) else array_type.scalar_type

    return infer


@type_callable(operator.setitem)
def _infer_setitem(context: Any) -> Any:
    return lambda array_type, index, value: types.none if isinstance(array_type, FlatArrayType) else None


@lower_builtin(len, FlatArrayType)
def _lower_len(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    return builder.extract_value(arguments[0], 1)


def _emit_element_access(context: Any, builder: Any, signature: Any, arguments: Any, emit: Callable[[Any], Any]) -> Any:
    index = context.cast(builder, arguments[1], signature.args[1], types.int64)
    return ArrayValue(signature.args[0], arguments[0]).emit_access(builder, index, emit)


@lower_builtin(operator.getitem, FlatArrayType, types.Integer)
def _lower_getitem(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    scalar_type = context.get_value_type(signature.return_type)

    def load(address: Any) -> Any:
        return emit_conversion(builder, builder.load(address, align=1), scalar_type)

    return _emit_element_access(context, builder, signature, arguments, load)


@lower_builtin(operator.setitem, FlatArrayType, types.Integer, types.Any)
def _lower_setitem(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    value = context.cast(builder, arguments[2], signature.args[2], signature.args[0].scalar_type)

    def store(address: Any) -> Any:
        return builder.store(emit_conversion(builder, value, address.type.pointee), address, align=1)

    _emit_element_access(context, builder, signature, arguments, store)
    return context.get_dummy_value()


@lower_builtin(operator.getitem, FlatArrayType, types.SliceType)
def _lower_slice(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    """The stop is clamped to the length. The start must not exceed the stop."""
    bounds = context.make_helper(builder, signature.args[1], arguments[1])
    length = builder.extract_value(arguments[0], 1)
    stop = builder.select(builder.icmp_signed("<", bounds.stop, length), bounds.stop, length)
    data = ArrayValue(signature.args[0], arguments[0]).emit_pointer(builder, bounds.start, I8)
    return builder.insert_value(builder.insert_value(arguments[0], data, 0), builder.sub(stop, bounds.start), 1)
