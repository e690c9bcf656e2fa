"""A source tree never runs a library that was compiled from different source."""

import shutil

import pytest

from kdstore.compiler import build_cache


@pytest.fixture
def source_tree(monkeypatch, tmp_path):
    """A copy of the package, with an up-to-date library, and a mock compiler that records its calls."""
    package = shutil.copytree(
        build_cache._PACKAGE_DIRECTORY, tmp_path / "kdstore", ignore=shutil.ignore_patterns("built", "__pycache__")
    )
    monkeypatch.setattr(build_cache, "_PACKAGE_DIRECTORY", package)
    build_cache.get_build_directory().mkdir(parents=True)
    (build_cache.get_build_directory() / "avx2.so").touch()
    calls = []
    monkeypatch.setattr(build_cache.subprocess, "run", lambda command, **_: calls.append(command))
    monkeypatch.setattr(build_cache.importlib.util, "find_spec", lambda _: True)
    return package, calls


@pytest.mark.parametrize("source", ["kernels/simd.py", "kernels/search/knn.py", "compiler/cpython_wrappers.py"])
def test_source_edit_triggers_compilation(source_tree, source):
    package, calls = source_tree
    before = build_cache.ensure_library("avx2.so")
    assert not calls
    with open(package / source, "a") as file:
        file.write("\n")
    assert build_cache.ensure_library("avx2.so") != before
    assert len(calls) == 1


def test_source_edit_without_compiler_raises_with_hint(source_tree, monkeypatch):
    monkeypatch.setattr(build_cache.importlib.util, "find_spec", lambda _: None)
    (source_tree[0] / "kernels/new.py").touch()
    with pytest.raises(ImportError, match="pip install --editable"):
        build_cache.ensure_library("avx2.so")
