"""Loads the library that matches this processor, and exposes its kernels as builtin functions."""

import ctypes
import functools
import os
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from . import cpu_features

INTERPRETER = "python"
LIBRARY_SUFFIX = {"win32": ".dll", "darwin": ".dylib"}.get(sys.platform, ".so")

_PYTHON_FUNCTIONS = (
    *("PyErr_Occurred", "PyErr_SetString", "PyEval_RestoreThread", "PyEval_SaveThread", "PyFloat_AsDouble"),
    *("PyLong_AsLongLong", "PyLong_FromLongLong", "PyTuple_GetItem", "PyTuple_Size", "PyType_IsSubtype"),
    *("PyFloat_FromDouble", "Py_BuildValue"),
)
_C_FUNCTIONS = ("asin", "sin", "floor", "pow", "fmod", "memcpy", "memmove", "memset")
_RUNTIME_CONSTANTS = {"ndarray": id(np.ndarray), "TypeError": id(TypeError), "object size": object.__basicsize__}
IMPORTS = (*_PYTHON_FUNCTIONS, *_C_FUNCTIONS, *_RUNTIME_CONSTANTS)

_libraries: dict[str, ctypes.CDLL] = {}  # never unloaded: their functions may be running
_kernels: dict[tuple[Any, ...], Callable[..., Any]] = {}
_level_override: str | None = None


def get_kernel[Function: Callable[..., Any]](kernel: Function, *protocol_types: type) -> Function:
    """Return the compiled form of a registered `kernel`, given the classes of its protocol parameters."""
    return _kernels.get((kernel, *protocol_types)) or _load_kernel(kernel, *protocol_types)  # type: ignore[return-value]


def get_symbol(kernel: Callable[..., Any], *protocol_types: type) -> str:
    return "_".join(["kd", kernel.__name__, *(protocol_type.__name__ for protocol_type in protocol_types)])


@functools.cache
def list_usable_levels() -> list[str]:
    """Return the instruction sets that this processor can run, best first."""
    if not cpu_features.is_x86():
        return ["neon"]
    registers = cpu_features.read_registers(ctypes.CDLL(_find_library(cpu_features.X86_BASELINE)))
    return cpu_features.list_supported_levels(registers)


def get_level() -> str:
    level = _level_override or os.environ.get("KDSTORE_CPU") or list_usable_levels()[0]
    if level != INTERPRETER and level not in (usable := list_usable_levels()):
        raise ValueError(f"KDSTORE_CPU is {level!r}, but this processor runs only {', '.join(usable)}")
    return level


def set_level(level: str | None) -> None:
    """For tests: run later calls at `level`, or at the default if it is None."""
    global _level_override
    _level_override = level
    _kernels.clear()


def _load_kernel(kernel: Callable[..., Any], *protocol_types: type) -> Callable[..., Any]:
    if (level := get_level()) == INTERPRETER:
        from .interpreter import make_interpreted_kernel

        return _kernels.setdefault((kernel, *protocol_types), make_interpreted_kernel(kernel))
    if level not in _libraries:
        _libraries.setdefault(level, _open_library(_find_library(level)))
    return _kernels.setdefault(
        (kernel, *protocol_types), _make_builtin(_libraries[level], get_symbol(kernel, *protocol_types))
    )


def _find_library(level: str) -> str:
    path = os.path.join(os.path.dirname(__file__), "built", level + LIBRARY_SUFFIX)
    if os.path.exists(path):  # only a wheel has this path
        return path
    from .build_cache import ensure_library

    return ensure_library(level + LIBRARY_SUFFIX)


def _open_library(path: str) -> ctypes.CDLL:
    library, libc = ctypes.CDLL(path), ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None)
    functions = [*(ctypes.pythonapi[name] for name in _PYTHON_FUNCTIONS), *(libc[name] for name in _C_FUNCTIONS)]
    addresses = [ctypes.c_void_p.from_buffer(function).value for function in functions]
    import_table = (ctypes.c_void_p * len(IMPORTS)).in_dll(library, "imports")
    import_table[:] = [*addresses, *_RUNTIME_CONSTANTS.values()]
    return library


def _make_builtin(library: ctypes.CDLL, name: str) -> Callable[..., Any]:
    make_method = ctypes.pythonapi["PyCMethod_New"]
    make_method.restype = ctypes.py_object
    return make_method(ctypes.byref(ctypes.c_char.in_dll(library, name)), None, None, None)
