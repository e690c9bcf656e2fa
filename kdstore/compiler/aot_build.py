"""Compiles the registered kernels into one shared library per instruction set, for any target platform."""

import multiprocessing
import os
import subprocess
import sys
import tempfile
import typing
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from itertools import repeat
from pathlib import Path
from typing import Any, NamedTuple

from llvmlite import binding

from . import compress_lowering, cpython_wrappers, numba_frontend
from .cpu_features import X86_BASELINE, X86_LEVELS
from .cpuid_lowering import define_register_reader
from .kernel_registry import KERNELS, KernelEntry
from .library_loader import get_symbol
from .signatures import Parameter, get_parameters, resolve_pins

_PROCESSORS = {"avx512": "x86-64-v4", "avx2": "x86-64-v3", "x86-64": "x86-64", "neon": "generic"}
_ARCHITECTURES = {"x86_64": "x86_64", "amd64": "x86_64", "aarch64": "aarch64", "arm64": "aarch64"}
_SYSTEMS = {  # (LLVM triple suffix, zig triple suffix, library suffix)
    "linux": ("unknown-linux-gnu", "linux-none", ".so"),
    "win": ("w64-windows-gnu", "windows-gnu", ".dll"),
    "macosx": ("apple-macosx11.0", "macos.11.0", ".dylib"),
}
# Kernel loops are already vectorized and short, so only those with a constant trip count are unrolled.
_LLVM_OPTIONS = ("-unroll-runtime=false", "-unroll-allow-partial=false", "-unroll-allow-peeling=false")


class Target(NamedTuple):
    triple: str
    zig_triple: str
    suffix: str
    levels: tuple[str, ...]


def get_target(platform: str) -> Target:
    """`platform` is in the format of `sysconfig.get_platform()`."""
    system, *_, machine = platform.split("-")
    machine = os.uname().machine if machine == "universal2" else machine
    if system not in _SYSTEMS or machine not in _ARCHITECTURES:
        raise SystemExit(f"kdstore runs on Linux, Windows and macOS, on x86-64 and ARM64, not on {platform}")
    architecture, (llvm, zig, suffix) = _ARCHITECTURES[machine], _SYSTEMS[system]
    levels = tuple(X86_LEVELS) if architecture == "x86_64" else ("neon",)
    return Target(f"{architecture}-{llvm}", f"{architecture}-{zig}", suffix, levels)


def build_libraries(
    target: Target, levels: Sequence[str], entries: Sequence[KernelEntry] = KERNELS
) -> dict[str, bytes]:
    """Return each library's contents by file name."""
    workers = min(os.process_cpu_count() or 1, 8)
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        kernel_objects = list(pool.map(_compile_kernel, entries, repeat(target), repeat(levels)))
    libraries = {}
    for level in levels:
        wrappers = cpython_wrappers.WrapperModule(is_windows=target.suffix == ".dll")
        for entry in entries:
            return_type = typing.get_type_hints(entry.kernel)["return"]
            wrappers.add_wrapper(_get_symbol(entry), _get_parameters(entry), _get_variants(entry, level), return_type)
        if level == X86_BASELINE:
            define_register_reader(wrappers.module, is_windows=target.suffix == ".dll")
        machine = _create_machine(target, level)
        objects = [machine.emit_object(_parse_module(wrappers.module, machine))]
        libraries[level + target.suffix] = _link_library(
            target, objects + [o for by_level in kernel_objects for o in by_level[level]]
        )
    return libraries


def install_libraries(libraries: dict[str, bytes], output_directory: Path) -> None:
    output_directory.mkdir(parents=True, exist_ok=True)
    for name, contents in libraries.items():
        temporary_path = output_directory / f"{name}.{os.getpid()}"
        temporary_path.write_bytes(contents)
        temporary_path.replace(output_directory / name)  # atomic, since another process may be loading it


def _get_symbol(entry: KernelEntry) -> str:
    return get_symbol(entry.kernel, *entry.protocol_types.values())


def _get_parameters(entry: KernelEntry) -> list[Parameter]:
    return get_parameters(entry.kernel, entry.protocol_types)


def _get_variants(entry: KernelEntry, level: str) -> dict[str, dict[int, int]]:
    """Processors without AVX2 are rare enough to get only the general variant."""
    parameters, variants = _get_parameters(entry), [*(entry.variants if level != X86_BASELINE else ()), {}]
    return {f"{_get_symbol(entry)}.{index}": resolve_pins(parameters, pins) for index, pins in enumerate(variants)}


def _compile_kernel(entry: KernelEntry, target: Target, levels: Sequence[str]) -> dict[str, list[bytes]]:
    """Return, for each level, one object file per variant."""
    parameters = _get_parameters(entry)
    general = numba_frontend.translate_kernel(entry.kernel, parameters)
    objects: dict[str, list[bytes]] = {level: [] for level in levels}
    for option in _LLVM_OPTIONS:
        binding.set_option("", option)
    for level in levels:
        machine = _create_machine(target, level)
        for name, pinned in _get_variants(entry, level).items():
            module = _set_target(general.clone(), machine)
            module.link_in(_parse_module(cpython_wrappers.define_variant(name, parameters, pinned), machine))
            module.link_in(_parse_module(compress_lowering.define_compress(level), machine))
            for function in module.functions:
                if function.name != name and not function.is_declaration:
                    function.linkage = "internal"
            tuning = binding.create_pipeline_tuning_options(speed_level=2)
            tuning.loop_vectorization = tuning.slp_vectorization = tuning.loop_interleaving = False
            passes = binding.create_pass_builder(machine, tuning)
            passes.getModulePassManager().run(module, passes)
            objects[level].append(machine.emit_object(module))
    return objects


def _create_machine(target: Target, level: str) -> binding.TargetMachine:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    return binding.Target.from_triple(target.triple).create_target_machine(
        _PROCESSORS[level], opt=2, reloc="pic", codemodel="default"
    )


def _parse_module(module: Any, machine: binding.TargetMachine) -> binding.ModuleRef:
    return _set_target(binding.parse_assembly(str(module)), machine)


def _set_target(module: binding.ModuleRef, machine: binding.TargetMachine) -> binding.ModuleRef:
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    return module


def _link_library(target: Target, objects: list[bytes]) -> bytes:
    """zig serves only as a linker that pip can install. With -Bsymbolic, the library calls its own `pow`."""
    with tempfile.TemporaryDirectory() as directory:
        names = [f"{index}.{'obj' if target.suffix == '.dll' else 'o'}" for index in range(len(objects))]
        for name, contents in zip(names, objects):
            Path(directory, name).write_bytes(contents)
        output = "kernels" + target.suffix
        command = [sys.executable, "-m", "ziglang", "build-lib", "-dynamic", "-target", target.zig_triple]
        command += [
            "-OReleaseFast",
            "-fcompiler-rt" if target.suffix == ".dll" else "-fno-compiler-rt",  # for its stack probe
            "-fno-entry",
            "-Bsymbolic",
            "-z",
            "defs",
            f"-femit-bin={output}",
        ]
        caches = dict.fromkeys(("ZIG_GLOBAL_CACHE_DIR", "ZIG_LOCAL_CACHE_DIR"), directory)
        subprocess.run([*command, *names], cwd=directory, env=os.environ | caches, check=True)
        return Path(directory, output).read_bytes()
