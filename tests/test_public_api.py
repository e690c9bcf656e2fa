"""The reference in the editor: signatures, docstrings with examples that run, and strict types."""

import doctest
import importlib
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

import kdstore

ROOT = Path(__file__).parents[1]
PUBLIC_MODULES = ["", ".adapting", ".dask", ".plot", ".scipy", ".shards", ".sklearn", ".xarray"]


def list_public_objects():
    """Map qualified names to kdstore's own public functions, classes, methods and property getters."""
    objects = {}
    for module in (importlib.import_module(f"kdstore{suffix}") for suffix in PUBLIC_MODULES):
        for value in (getattr(module, name) for name in module.__all__):
            members = inspect.getmembers(value) if inspect.isclass(value) else []
            for member in (value, *(member for name, member in members if not name.startswith("_"))):
                member = member.fget if isinstance(member, property) else member
                if callable(member) and (getattr(member, "__module__", None) or "").startswith("kdstore"):
                    objects[f"{member.__module__}.{member.__qualname__}"] = member
    return objects


PUBLIC_OBJECTS = list_public_objects()


@pytest.mark.parametrize("name", PUBLIC_OBJECTS)
def test_docstring_describes_each_parameter_and_its_examples_run(name, tmp_path, monkeypatch):
    value, docstring = PUBLIC_OBJECTS[name], inspect.getdoc(PUBLIC_OBJECTS[name])
    assert docstring
    if not (inspect.isclass(value) and issubclass(value, tuple | Exception | kdstore.Index)):
        # This also evaluates the annotations, which fails on a name imported only for type checkers.
        parameters = set(inspect.signature(value).parameters) - {"self"}
        described = {word for line in re.findall(r"^[\w*, ]+ :", docstring, re.M) for word in re.findall(r"\w+", line)}
        assert parameters <= described
    if value.__doc__ and "sklearn.neighbors import" not in docstring:
        monkeypatch.chdir(tmp_path)
        monkeypatch.setenv("MPLBACKEND", "agg")
        examples = doctest.DocTestParser().get_doctest(docstring, {"kdstore": kdstore}, name, None, 0)
        assert doctest.DocTestRunner(optionflags=doctest.NORMALIZE_WHITESPACE).run(examples).failed == 0


def test_every_function_and_index_method_has_an_example():
    functions = [getattr(kdstore, name) for name in kdstore.__all__]
    functions += [member for name, member in inspect.getmembers(kdstore.Index) if not name.startswith("_")]
    assert not [f.__name__ for f in functions if inspect.isfunction(f) and ">>>" not in f.__doc__]


def test_strict_mypy_accepts_the_documented_calls_and_rejects_mistakes(tmp_path):
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        blocks = re.findall(r"^```py(?:thon)?\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)
        (tmp_path / f"page_{page.stem.replace('-', '_')}.py").write_text("\n".join(blocks), "utf-8")
    mistakes = [
        "kdstore.biuld(None, [[0]])",
        'kdstore.build(None, [[0, 0]], space="lonlat")',
        'kdstore.open("a.h5").query([0], invalid="ignore")',
        'kdstore.open("a.h5").where("a", "=>", 1)',
        'kdstore.open("a.h5").query([0]).idz',
        'name: str = kdstore.open("a.h5").query([0]).ids',
    ]
    (tmp_path / "mistakes.py").write_text("\n".join(["import kdstore", *mistakes]))
    # Other libraries are skipped, so that every error concerns a call of kdstore or its result.
    (tmp_path / "mypy.ini").write_text(
        f"[mypy]\nmypy_path = {ROOT}\nfollow_imports = skip\nignore_missing_imports = true\n"
        "[mypy-kdstore.*,numpy.*]\nfollow_imports = silent\n"
    )
    command = [
        sys.executable,
        "-m",
        "mypy",
        "--strict",
        "--allow-untyped-defs",
        "--allow-untyped-calls",
        "--allow-redefinition",
        ".",
    ]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    error_lines = set(re.findall(r"^(\S+:\d+): error", output, re.M))
    assert error_lines == {f"mistakes.py:{line}" for line in range(2, len(mistakes) + 2)}, output
