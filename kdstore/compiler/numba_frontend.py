"""Translates a kernel to target-independent LLVM IR with numba.

By default numba optimizes and emits every helper separately, and again inside each caller. Here it only
translates, which takes a third of the time. That uses numba's private API, so its version is pinned.
"""

import functools
import inspect
import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any

import numba
from llvmlite import binding
from numba import types
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.compiler_lock import global_compiler_lock

from .. import kernels
from ..kernels import byte_access, simd, simd_float32
from . import simd_lowering
from .array_lowering import FlatArrayType
from .signatures import Parameter

# Without numba's runtime, arrays carry no reference counts, which would dominate the inner loops.
_OPTIONS: dict[str, Any] = {
    "_nrt": False,
    "error_model": "numpy",
    "no_cfunc_wrapper": True,
    "no_cpython_wrapper": True,
    "boundscheck": False,
}
# These passes handle closures, `with` blocks and array expressions, which kernels do not use.
_SKIPPED_PASSES = {"inline_closure_likes", "with_lifting", "nopython_rewrites", "inline_overloads"}


@global_compiler_lock
def translate_kernel(kernel: Callable[..., Any], parameters: list[Parameter]) -> binding.ModuleRef:
    """Return a module whose only public function, `kernel`, has numba's calling convention."""
    _register_helpers()
    signature = tuple(map(_get_numba_type, parameters))
    dispatcher = numba.njit(pipeline_class=_make_compiler_class(False), **_OPTIONS)(_replace_scalar_builtins(kernel))
    dispatcher.compile(signature)
    result = dispatcher.overloads[signature]
    result.library._ensure_finalized()
    module = result.library._final_module.clone()
    for function in module.functions:
        if function.name == result.fndesc.llvm_func_name:
            function.name = "kernel"
        elif not function.is_declaration:
            function.linkage = "internal"
    for variable in module.global_variables:
        if not variable.is_declaration:
            variable.linkage = "internal"
    _simplify_module(module, result.library.codegen._tm)
    return module


def _simplify_module(module: binding.ModuleRef, machine: binding.TargetMachine) -> None:
    """Inline the helpers and split tuples into scalars, which shrinks the input of every later pass."""
    passes = binding.create_new_module_pass_manager()
    passes.add_always_inliner_pass()
    passes.add_global_dead_code_eliminate_pass()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, binding.create_pass_builder(machine, binding.create_pipeline_tuning_options(1)))


def _get_numba_type(parameter: Parameter) -> Any:
    if parameter.fields:
        return types.BaseTuple.from_types([_get_numba_type(field) for field in parameter.fields], parameter.python_type)
    if parameter.dtype_codes:
        return FlatArrayType(parameter.dtype_codes)
    return types.float64 if parameter.python_type is float else types.int64


class _Library(JITCodeLibrary):
    attribute = "alwaysinline"  # not numba's `forceinline`, with which callees are compiled twice

    def add_ir_module(self, module: Any) -> None:
        for function in module.functions:
            if not function.is_declaration and "noinline" not in function.attributes:
                function.attributes.add(self.attribute)
        super().add_ir_module(module)

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        _simplify_module(self._final_module, self._codegen._tm)

    def _finalize_final_module(self) -> None:
        self._finalized = True  # without emitting machine code


@functools.cache
def _make_compiler_class(is_noinline: bool) -> type:
    class KernelCompiler(Compiler):
        def define_pipelines(self) -> Any:
            library = self.state.library = _Library(self.state.targetctx.codegen(), "kdstore")
            library.attribute = "noinline" if is_noinline else "alwaysinline"
            # The executable serves only as a dictionary key, so any distinct builtin works.
            self.state.targetctx = self.state.targetctx.subtarget(get_executable=lambda *_: [].copy)
            (pipeline,) = super().define_pipelines()
            pipeline.passes = [step for step in pipeline.passes if step[0].name() not in _SKIPPED_PASSES]
            pipeline.finalize()
            return [pipeline]

    return KernelCompiler


def _replace_scalar_builtins(function: Any) -> Any:
    return FunctionType(function.__code__, {**function.__globals__, **simd_lowering.SCALAR_BUILTINS})


@functools.cache
def _register_helpers() -> None:
    """Make every function and NamedTuple method of the kernel modules callable from compiled code."""
    methods: dict[str, Any] = {}
    for name, module in list(sys.modules.items()):
        if not name.startswith(f"{kernels.__name__}.") or module in (simd, byte_access, simd_float32):
            continue
        for member in vars(module).values():
            if getattr(member, "__module__", None) != name:
                continue
            if inspect.isfunction(member):
                _register_overload(functools.partial(numba.extending.overload, member), member, lambda _: None)
            elif inspect.isclass(member) and issubclass(member, tuple):
                methods |= dict(inspect.getmembers(member, inspect.isfunction))
    for name, method in methods.items():
        if not name.startswith("_"):
            overload = functools.partial(numba.extending.overload_method, types.BaseNamedTuple, name)
            _register_overload(overload, method, functools.partial(_get_method, name))


def _get_method(name: str, receiver: Any) -> Any:
    return getattr(receiver.instance_class, name)


def _register_overload(overload: Any, example: Any, resolve: Callable[[Any], Any]) -> None:
    def get_implementation(*arguments: Any) -> Any:
        return _replace_scalar_builtins(resolve(arguments[0]) or example)

    get_implementation.__signature__ = inspect.signature(example)  # type: ignore[attr-defined]
    compiler = _make_compiler_class(hasattr(example, "is_noinline"))
    overload(jit_options={**_OPTIONS, "pipeline_class": compiler}, strict=False)(get_implementation)
