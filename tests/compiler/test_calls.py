"""Wrappers check their arguments, and the loader selects a library that the processor supports."""

import sys
from pathlib import Path

import numpy as np
import pytest

from kdstore.compiler import cpu_features, get_kernel, library_loader
from kdstore.kernels.array_types import EMPTY_FLOAT64
from kdstore.kernels.build.point_block import are_all_in_range
from kdstore.kernels.search.metrics import Metric, compute_max_score

UNALIGNED = np.zeros(33, np.uint8)[1:].view(np.float64)


def test_wrapper_accepts_both_dtypes_any_shape_and_subclasses(tmp_path):
    mapped = np.memmap(tmp_path / "values", "f8", "w+", shape=4)
    for values in (np.zeros(4), np.zeros((2, 2), "f4"), mapped):
        assert get_kernel(are_all_in_range)(values, 0, np.int32(4))
        values.flat[3] = np.inf
        assert not get_kernel(are_all_in_range)(values, 0, 4)


@pytest.mark.parametrize(
    "values",
    [[0.0] * 4, None, np.zeros(4, "i8"), np.zeros(4, "f2"), np.zeros(4, ">f8"), np.zeros(8)[::2], UNALIGNED],
    ids=["list", "None", "integers", "half floats", "swapped", "strided", "unaligned"],
)
def test_wrapper_rejects_other_arrays(values):
    with pytest.raises(TypeError, match="values does not match"):
        get_kernel(are_all_in_range)(values, 0, 4)


def test_wrapper_rejects_wrong_argument_counts_and_scalar_types():
    with pytest.raises(TypeError, match="the argument count"):
        get_kernel(are_all_in_range)(np.zeros(4), 0)
    with pytest.raises(TypeError, match="float"):
        get_kernel(are_all_in_range)(np.zeros(4), 0, 4.0)
    with pytest.raises(TypeError, match="metric does not match"):
        get_kernel(compute_max_score)(Metric(0, 2, EMPTY_FLOAT64, 2.0, 0.0)[:-1], 1.0)


def test_unsupported_level_is_rejected(monkeypatch):
    monkeypatch.setenv("KDSTORE_CPU", "avx1024")
    with pytest.raises(ValueError, match=f"runs only {library_loader.list_usable_levels()[0]}"):
        library_loader.get_level()


def test_environment_variable_selects_library(python, level):
    script = """
        import kdstore
        from kdstore.compiler import library_loader
        kdstore.build(None, [[0.0]])
        print(*library_loader._libraries.values())
    """
    assert level + library_loader.LIBRARY_SUFFIX in python(script, KDSTORE_CPU=level)


def test_searches_import_no_compiler_and_write_no_file(python, tmp_path):
    script = """
        import os, sys
        sys.dont_write_bytecode = True
        sys.modules.update(numba=None, llvmlite=None, ziglang=None)
        written = []
        def record_write(event, arguments):
            if event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR):
                written.append(arguments[0])
        sys.addaudithook(record_write)
        import kdstore, numpy
        points = numpy.random.default_rng(0).random((3000, 12))
        for options, dims in [({}, 12), ({"period": 1}, 1), ({"space": "radec"}, 2)]:
            data = points[:, :dims].astype("f4")
            index = kdstore.build(None, data, columns={"n": numpy.arange(3000)}, **options).where("n", ">", 9)
            index.query(data, 3), index.query_radius(data[0], 0.1), index.query_box(data[0], data[0])
            index.query_pairs(1e-4), index.count_pairs(0.1), index.classify(data, "n")
        print(written)
    """
    assert python(script) == "[]"


@pytest.mark.parametrize(
    ("register", "bit", "expected"),
    [
        ("leaf_7_ebx", 8, ["x86-64"]),  # BMI2
        ("leaf_1_ecx", 22, ["x86-64"]),  # MOVBE
        ("leaf_80000001_ecx", 5, ["x86-64"]),  # LZCNT
        ("xcr0", 2, ["x86-64"]),  # the system does not save YMM registers
        ("leaf_7_ebx", 31, ["avx2", "x86-64"]),  # AVX-512 VL
        ("xcr0", 7, ["avx2", "x86-64"]),
        ("leaf_7_ebx", 0, ["avx512", "avx2", "x86-64"]),  # FSGSBASE, which no level needs
    ],
)
def test_missing_cpu_feature_excludes_dependent_levels(register, bit, expected):
    registers = cpu_features.CpuRegisters(-1, -1, -1, -1)._replace(**{register: ~(1 << bit)})
    assert cpu_features.list_supported_levels(registers) == expected


@pytest.mark.skipif(sys.platform != "linux" or not cpu_features.is_x86(), reason="reads /proc/cpuinfo")
def test_detected_levels_match_proc_cpuinfo():
    flags = set(Path("/proc/cpuinfo").read_text().split())
    v3 = {"avx2", "bmi1", "bmi2", "f16c", "fma", "abm", "movbe"}
    required = {"avx512": v3 | {f"avx512{name}" for name in ("f", "dq", "cd", "bw", "vl")}, "avx2": v3, "x86-64": set()}
    assert library_loader.list_usable_levels() == [level for level, features in required.items() if features <= flags]
