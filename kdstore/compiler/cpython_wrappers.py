"""LLVM IR that exposes the kernels to CPython.

A kernel's *wrapper* is a builtin function. It checks its arguments, unpacks them into a frame, releases the
GIL, and calls the first *variant* whose pins match the frame. A variant is the kernel with the pinned words
replaced by constants, which lets LLVM specialize it.

The library links against nothing, so one build serves every Python version and C library: it calls them
through an import table that `library_loader` fills.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from llvmlite import ir

from .library_loader import IMPORTS
from .signatures import Parameter, iterate_words

I8, I32, I64, DOUBLE, VOID = *map(ir.IntType, (8, 32, 64)), ir.DoubleType(), ir.VoidType()
POINTER = I8.as_pointer()
_VARIANT_TYPE = ir.FunctionType(I64, [I64.as_pointer()])
_IMPORT_TABLE_TYPE = ir.ArrayType(POINTER, len(IMPORTS))
# Field offsets in NumPy 2's array and dtype structs, after the object header.
_DATA, _NDIM, _SHAPE, _DTYPE, _FLAGS = 0, 8, 16, 40, 48
_KIND, _BYTE_ORDER, _ITEMSIZE = 8, 10, 24
_CONTIGUOUS_AND_ALIGNED = 0x101
# LLVM may emit calls to these.
_C_FUNCTIONS = {
    **dict.fromkeys(("asin", "sin", "floor"), ir.FunctionType(DOUBLE, [DOUBLE])),
    **dict.fromkeys(("pow", "fmod"), ir.FunctionType(DOUBLE, [DOUBLE, DOUBLE])),
    **dict.fromkeys(("memcpy", "memmove"), ir.FunctionType(POINTER, [POINTER, POINTER, I64])),
    "memset": ir.FunctionType(POINTER, [POINTER, I32, I64]),
}


def define_variant(name: str, parameters: list[Parameter], pinned: dict[int, int]) -> ir.Module:
    """Define the function `name`, which reads a frame and calls `kernel`."""
    module = ir.Module()
    function = ir.Function(module, _VARIANT_TYPE, name)
    builder = ir.IRBuilder(function.append_basic_block())
    result, arguments = builder.alloca(I64), []
    builder.store(I64(0), result)  # a bool fills only its first byte
    for index, (parameter, role) in enumerate(iterate_words(parameters)):
        ir_type = POINTER if role == "data" else DOUBLE if parameter.python_type is float else I64
        arguments.append(
            I64(pinned[index]) if index in pinned else _emit_load(builder, function.args[0], 8 * index, ir_type)
        )
    arguments = [result, builder.alloca(POINTER), *arguments]  # numba's result and exception pointers
    builder.call(ir.Function(module, ir.FunctionType(I32, [a.type for a in arguments]), "kernel"), arguments)
    builder.ret(builder.load(result))
    return module


def _emit_load(builder: Any, base: Any, offset: Any, ir_type: Any) -> Any:
    offset = I64(offset) if isinstance(offset, int) else offset
    return builder.load(builder.bitcast(builder.gep(builder.bitcast(base, POINTER), [offset]), ir_type.as_pointer()))


class WrapperModule:
    """The module of wrappers. It exports `imports`, and each kernel's `PyMethodDef` under its name."""

    def __init__(self, is_windows: bool) -> None:
        self.module, self._is_windows = ir.Module(), is_windows
        self._import_table = self._export_global("imports", _IMPORT_TABLE_TYPE(None))
        self._unpack_array = self._define_unpack_array()
        for name, ir_type in _C_FUNCTIONS.items():
            function = ir.Function(self.module, ir_type, name)
            builder = ir.IRBuilder(function.append_basic_block())
            builder.ret(self._emit_call(builder, name, ir_type.return_type, *function.args))

    def add_wrapper(
        self, name: str, parameters: list[Parameter], variants: dict[str, dict[int, int]], return_type: type
    ) -> None:
        """`variants` maps each variant's name to its pinned words. The last variant has none."""
        function = self._declare_internal(f"call.{name}", POINTER, POINTER, POINTER, I64)
        builder = ir.IRBuilder(function.append_basic_block())
        frame = builder.alloca(I64, len(list(iterate_words(parameters))))
        slots = (builder.gep(frame, [I64(index)]) for index in itertools.count())
        _, arguments, count = function.args
        self._emit_type_check(
            builder, builder.icmp_signed("==", count, I64(len(parameters))), f"{name}: the argument count"
        )
        for index, parameter in enumerate(parameters):
            self._emit_unpack(builder, name, parameter, _emit_load(builder, arguments, 8 * index, POINTER), slots)
        with builder.if_then(
            _emit_is_nonzero(builder, self._emit_call(builder, "PyErr_Occurred", POINTER)), likely=False
        ):
            builder.ret(POINTER(None))

        selected = None
        for variant_name, pinned in reversed(variants.items()):
            matches = ir.IntType(1)(1)
            for index, value in pinned.items():
                word = _emit_load(builder, frame, 8 * index, I64)
                matches = builder.and_(matches, builder.icmp_signed("==", word, I64(value)))
            code = ir.Function(self.module, _VARIANT_TYPE, variant_name)
            selected = code if selected is None else builder.select(matches, code, selected)
        thread = self._emit_call(builder, "PyEval_SaveThread", POINTER)
        result = builder.call(selected, [frame])
        self._emit_call(builder, "PyEval_RestoreThread", VOID, thread)
        if return_type is float:
            builder.ret(self._emit_call(builder, "PyFloat_FromDouble", POINTER, builder.bitcast(result, DOUBLE)))
        elif return_type in (int, bool):
            builder.ret(self._emit_call(builder, "PyLong_FromLongLong", POINTER, result))
        else:
            builder.ret(self._emit_call(builder, "Py_BuildValue", POINTER, self._define_string("")))  # None

        fast_call = I32(0x80)
        self._export_global(
            name, ir.Constant.literal_struct([self._define_string(name), function, fast_call, POINTER(None)])
        )

    def _emit_unpack(self, builder: Any, name: str, parameter: Parameter, value: Any, slots: Iterator[Any]) -> None:
        argument_name = f"{name}: {parameter.path}"
        if parameter.fields:
            length = self._emit_call(builder, "PyTuple_Size", I64, value)
            self._emit_type_check(builder, builder.icmp_signed("==", length, I64(len(parameter.fields))), argument_name)
            for index, field in enumerate(parameter.fields):
                item = self._emit_call(builder, "PyTuple_GetItem", POINTER, value, I64(index))
                self._emit_unpack(builder, name, field, item, slots)
        elif parameter.dtype_codes:
            first, _, *type_slots = itertools.islice(slots, 1 + len(parameter.dtype_codes))
            dtype_code = builder.call(self._unpack_array, [value, first])
            matches = [
                builder.icmp_signed("==", dtype_code, I64(int(c[1]) << 8 | ord(c[0]))) for c in parameter.dtype_codes
            ]
            self._emit_type_check(builder, builder.or_(matches[0], matches[-1]), argument_name)
            for slot in type_slots:
                builder.store(builder.zext(matches[1], I64), slot)
        elif parameter.python_type is float:
            builder.store(
                builder.bitcast(self._emit_call(builder, "PyFloat_AsDouble", DOUBLE, value), I64), next(slots)
            )
        else:
            builder.store(self._emit_call(builder, "PyLong_AsLongLong", I64, value), next(slots))

    def _define_unpack_array(self) -> ir.Function:
        """Define a function that stores an array's address and size, and returns its dtype code, or 0."""
        function = self._declare_internal("unpack_array", I64, POINTER, I64.as_pointer())
        builder, (value, slot) = ir.IRBuilder(function.append_basic_block()), function.args
        header = builder.ptrtoint(self._load_import(builder, "object size"), I64)
        ir_type = _emit_load(builder, value, builder.sub(header, I64(8)), POINTER)
        array = self._load_import(builder, "ndarray")
        with builder.if_then(builder.icmp_unsigned("!=", ir_type, array), likely=False):
            is_subclass = self._emit_call(builder, "PyType_IsSubtype", I32, ir_type, array)
            with builder.if_then(builder.not_(_emit_is_nonzero(builder, is_subclass))):
                builder.ret(I64(0))

        def load_field(owner: Any, offset: int, ir_type: Any) -> Any:
            return _emit_load(builder, owner, builder.add(header, I64(offset)), ir_type)

        dtype, flags = load_field(value, _DTYPE, POINTER), I32(_CONTIGUOUS_AND_ALIGNED)
        is_strided = builder.icmp_signed("!=", builder.and_(load_field(value, _FLAGS, I32), flags), flags)
        is_swapped = builder.icmp_signed("==", load_field(dtype, _BYTE_ORDER, I8), I8(ord(">")))
        with builder.if_then(builder.or_(is_strided, is_swapped), likely=False):
            builder.ret(I64(0))
        builder.store(load_field(value, _DATA, I64), slot)

        axes, shape = builder.zext(load_field(value, _NDIM, I32), I64), load_field(value, _SHAPE, POINTER)
        start, loop, body, done = builder.block, *(builder.append_basic_block() for _ in range(3))
        builder.branch(loop)
        builder.position_at_end(loop)
        axis, size = builder.phi(I64), builder.phi(I64)
        builder.cbranch(builder.icmp_signed("<", axis, axes), body, done)
        builder.position_at_end(body)
        length = _emit_load(builder, shape, builder.mul(axis, I64(8)), I64)
        for phi, first, next_value in ((axis, 0, builder.add(axis, I64(1))), (size, 1, builder.mul(size, length))):
            phi.add_incoming(I64(first), start)
            phi.add_incoming(next_value, body)
        builder.branch(loop)
        builder.position_at_end(done)
        builder.store(size, builder.gep(slot, [I64(1)]))
        letter = builder.zext(load_field(dtype, _KIND, I8), I64)
        builder.ret(builder.or_(builder.shl(load_field(dtype, _ITEMSIZE, I64), I64(8)), letter))
        return function

    def _emit_type_check(self, builder: Any, condition: Any, argument_name: str) -> None:
        with builder.if_then(builder.not_(condition), likely=False):
            message = self._define_string(f"{argument_name} does not match the kernel's signature")
            self._emit_call(builder, "PyErr_SetString", VOID, self._load_import(builder, "TypeError"), message)
            builder.ret(POINTER(None))

    def _load_import(self, builder: Any, name: str) -> Any:
        return _emit_load(builder, self._import_table, 8 * IMPORTS.index(name), POINTER)

    def _emit_call(self, builder: Any, name: str, result: Any, *values: Any) -> Any:
        ir_type = ir.FunctionType(result, [value.type for value in values])
        return builder.call(builder.bitcast(self._load_import(builder, name), ir_type.as_pointer()), values)

    def _declare_internal(self, name: str, result: Any, *parameter_types: Sequence[Any]) -> ir.Function:
        function = ir.Function(self.module, ir.FunctionType(result, parameter_types), name)
        function.linkage = "internal"
        return function

    def _define_string(self, text: str) -> Any:
        contents = ir.Constant(ir.ArrayType(I8, len(text) + 1), bytearray(text.encode() + b"\0"))
        variable = ir.GlobalVariable(self.module, contents.type, self.module.get_unique_name("text"))
        variable.initializer, variable.global_constant, variable.linkage = contents, True, "private"
        return variable.bitcast(POINTER)

    def _export_global(self, name: str, contents: ir.Constant) -> ir.GlobalVariable:
        variable = ir.GlobalVariable(self.module, contents.type, name)
        variable.initializer, variable.storage_class = contents, "dllexport" if self._is_windows else ""
        return variable


def _emit_is_nonzero(builder: Any, value: Any) -> Any:
    return builder.icmp_unsigned("!=", value, value.type(None))
