"""Detects which x86-64 levels the processor and the operating system support."""

import ctypes
import os
import sys
from typing import NamedTuple

X86_BASELINE = "x86-64"
READER_SYMBOL = "kd_read_cpu_registers"  # exported by the baseline library


class CpuRegisters(NamedTuple):
    """The registers that hold feature flags, or masks over them."""

    leaf_1_ecx: int = 0
    leaf_7_ebx: int = 0
    leaf_80000001_ecx: int = 0
    xcr0: int = 0  # the register state that the operating system saves


def _make_mask(*bits: int) -> int:
    return sum(1 << bit for bit in bits)


# Every feature that LLVM may use at x86-64-v3 and x86-64-v4.
_V3 = CpuRegisters(
    # SSE3, SSSE3, FMA, CMPXCHG16B, SSE4.1, SSE4.2, MOVBE, POPCNT, XSAVE, OSXSAVE, AVX, F16C
    leaf_1_ecx=_make_mask(0, 9, 12, 13, 19, 20, 22, 23, 26, 27, 28, 29),
    leaf_7_ebx=_make_mask(3, 5, 8),  # BMI1, AVX2, BMI2
    leaf_80000001_ecx=_make_mask(0, 5),  # LAHF, LZCNT
    xcr0=_make_mask(1, 2),  # XMM, YMM
)
_V4 = _V3._replace(
    leaf_7_ebx=_V3.leaf_7_ebx | _make_mask(16, 17, 28, 30, 31),  # AVX-512 F, DQ, CD, BW, VL
    xcr0=_V3.xcr0 | _make_mask(5, 6, 7),  # opmask and ZMM
)
X86_LEVELS = {"avx512": _V4, "avx2": _V3, X86_BASELINE: CpuRegisters()}  # best first


def is_x86() -> bool:
    """Whether this interpreter is an x86-64 program, natively or under emulation."""
    if sys.platform == "win32":
        return not sys.winver.endswith("-arm64")
    return os.uname().machine == "x86_64"


def read_registers(baseline_library: ctypes.CDLL) -> CpuRegisters:
    values = (ctypes.c_uint32 * len(CpuRegisters._fields))()
    baseline_library[READER_SYMBOL](values)
    return CpuRegisters(*values)


def list_supported_levels(registers: CpuRegisters) -> list[str]:
    """Return the levels whose required features are all set in `registers`, best first."""
    return [
        level
        for level, required in X86_LEVELS.items()
        if all(value & mask == mask for value, mask in zip(registers, required))
    ]
