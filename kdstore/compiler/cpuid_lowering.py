"""LLVM IR for the baseline library's function that fills `cpu_features.CpuRegisters`."""

from typing import Any

from llvmlite import binding, ir

from .cpu_features import READER_SYMBOL

_I32 = ir.IntType(32)
_EAX, _EBX, _ECX = range(3)
_OSXSAVE = 1 << 27


def define_register_reader(module: ir.Module, is_windows: bool) -> None:
    """Add the function to `module`. It uses inline assembly, so the build machine must be x86-64 too."""
    binding.initialize_native_asmparser()
    function = ir.Function(module, ir.FunctionType(_I32, [_I32.as_pointer()]), READER_SYMBOL)
    function.linkage = "dllexport" if is_windows else ""
    builder = ir.IRBuilder(function.append_basic_block())

    def emit_cpuid(leaf: int, register: int) -> Any:
        signature = ir.FunctionType(ir.LiteralStructType([_I32] * 4), [_I32, _I32])
        constraints = "={eax},={ebx},={ecx},={edx},{eax},{ecx}"
        results = builder.asm(signature, "cpuid", constraints, [_I32(leaf), _I32(0)], side_effect=True)
        return builder.extract_value(results, register)

    def store_register(field_index: int, value: Any) -> None:
        builder.store(value, builder.gep(function.args[0], [_I32(field_index)]))

    store_register(0, leaf_1_ecx := emit_cpuid(1, _ECX))
    with builder.if_then(builder.icmp_unsigned(">=", emit_cpuid(0, _EAX), _I32(7))):
        store_register(1, emit_cpuid(7, _EBX))
    store_register(2, emit_cpuid(0x80000001, _ECX))  # every x86-64 processor has this leaf
    # Without OSXSAVE, xgetbv is an invalid instruction.
    with builder.if_then(builder.icmp_unsigned("!=", builder.and_(leaf_1_ecx, _I32(_OSXSAVE)), _I32(0))):
        signature = ir.FunctionType(_I32, [_I32])
        store_register(3, builder.asm(signature, "xgetbv", "={eax},{ecx},~{edx}", [_I32(0)], side_effect=True))
    builder.ret(_I32(0))
