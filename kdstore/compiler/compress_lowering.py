"""Lowers `simd.compress` for each instruction set.

LLVM's portable `vector.compress` is used only where it is one instruction. Elsewhere it is slow, and LLVM 22
miscompiles it for ARM's SVE.
"""

from typing import Any

import numpy as np
from llvmlite import ir

from ..kernels.simd import COMPRESS_PERMUTATIONS, LANES

_I8, _I32, _I64 = map(ir.IntType, (8, 32, 64))


def define_compress(level: str) -> ir.Module:
    module = ir.Module()
    emit = {"avx512": _emit_avx512, "avx2": _emit_avx2}.get(level, _emit_scalar)
    for element in (ir.DoubleType(), _I32):
        vector = ir.VectorType(element, LANES)
        function = ir.Function(module, ir.FunctionType(vector, [vector, _I64]), f"compress.v8{element.intrinsic_name}")
        function.attributes.add("alwaysinline")
        builder = ir.IRBuilder(function.append_basic_block())
        builder.ret(emit(builder, function.args[0], builder.and_(function.args[1], _I64(255))))
    return module


def _emit_call(builder: Any, name: str, *values: Any) -> Any:
    function_type = ir.FunctionType(values[0].type, [value.type for value in values])
    return builder.call(builder.module.globals.get(name) or ir.Function(builder.module, function_type, name), values)


def _emit_table_row(builder: Any, entries: Any, bits: Any) -> Any:
    """Return the address of the row for `bits` in a constant table of `entries`."""
    contents = ir.Constant(ir.ArrayType(_I8, entries.size), bytearray(entries.astype(np.int8).tobytes()))
    table = ir.GlobalVariable(builder.module, contents.type, builder.module.get_unique_name("order"))
    table.initializer, table.global_constant, table.linkage, table.align = contents, True, "private", 64
    return builder.gep(table, [_I64(0), builder.mul(bits, _I64(entries.shape[1]))])


def _emit_avx512(builder: Any, value: Any, bits: Any) -> Any:
    mask = builder.bitcast(builder.trunc(bits, _I8), ir.VectorType(ir.IntType(1), LANES))
    name = f"llvm.experimental.vector.compress.v8{value.type.element.intrinsic_name}"
    return _emit_call(builder, name, value, mask, value.type(ir.Undefined))


def _emit_avx2(builder: Any, value: Any, bits: Any) -> Any:
    """AVX2 permutes a register of eight 32-bit words, so a table gives the source of each word.

    64-bit lanes fill two registers, and a negative entry selects a word of the second.
    """
    registers = 1 if value.type.element == _I32 else 2
    words = (COMPRESS_PERMUTATIONS[:, :, None] * registers + np.arange(registers)).reshape(256, -1)
    row = _emit_table_row(builder, words - 16 * (words >= LANES), bits)
    all_words, register = ir.VectorType(_I32, LANES * registers), ir.VectorType(_I32, LANES)
    row = builder.bitcast(row, ir.VectorType(_I8, LANES).as_pointer())
    value_words = builder.bitcast(value, all_words)
    sources = [
        builder.shuffle_vector(value_words, value_words, register(list(range(first, first + LANES))))
        for first in range(0, all_words.count, LANES)
    ]
    packed = []
    for register_index in range(registers):
        order = builder.sext(builder.load(builder.gep(row, [_I64(register_index)]), align=1), register)
        permuted = [_emit_call(builder, "llvm.x86.avx2.permd", source, order) for source in sources]
        packed.append(builder.select(builder.icmp_signed("<", order, register(None)), permuted[-1], permuted[0]))
    joined = builder.shuffle_vector(packed[0], packed[-1], all_words(list(range(all_words.count))))
    return builder.bitcast(joined, value.type)


def _emit_scalar(builder: Any, value: Any, bits: Any) -> Any:
    row, packed = _emit_table_row(builder, COMPRESS_PERMUTATIONS, bits), value.type(ir.Undefined)
    for lane in range(LANES):
        source = builder.zext(builder.load(builder.gep(row, [_I64(lane)])), _I32)
        packed = builder.insert_element(packed, builder.extract_element(value, source), _I32(lane))
    return packed
