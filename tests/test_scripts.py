"""The development scripts still import and run, since nothing else checks them when the package changes."""

import runpy
import sys
from pathlib import Path

import pytest

import kdstore

SCRIPTS_DIRECTORY = Path(__file__).parents[1] / "scripts"
# Modules of the `bench` extra that the `test` extra does not install.
BASELINE_MODULES = ["napf", "pgeof", "pykdtree", "pykdtree.kdtree"]
SETUP = f"""
import sys, types
sys.path.insert(0, {str(SCRIPTS_DIRECTORY)!r})
sys.modules.update({{name: types.ModuleType(name) for name in {BASELINE_MODULES}}})
"""

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the scripts need /proc and fork")


def test_every_script_imports(python):
    paths = [path.relative_to(SCRIPTS_DIRECTORY) for path in sorted(SCRIPTS_DIRECTORY.rglob("*.py"))]
    imports = [f"import {'.'.join(path.with_suffix('').parts)}" for path in paths if path.stem != "__init__"]
    assert "import benchmark" in imports
    # The remote suite adds tests/ to sys.path, after which tests/platforms.py hides scripts/platforms/.
    imports.sort(key=lambda statement: "platforms" not in statement)
    check = "for name in benchmark.SUITES: getattr(getattr(bench.suites, name), f'run_{name}_suite')"
    python("\n".join([SETUP, *imports, check]))


def test_benchmark_records_a_row_and_reports_it(python):
    options = ["--scale=0.01", "--threads=1", "--json=rows.json"]
    run_suite = ["benchmark.py", "small", "--only=^One box a call:", *options]
    report = ["benchmark.py", "report", *options]
    output = python(f"{SETUP}import benchmark\nfor sys.argv in {[run_suite, report]}: benchmark.main()")
    assert output.count("| One box a call: 200k uniform 3-D |") == 2


def test_make_reference_writes_a_directory_index(tmp_path):
    script = runpy.run_path(str(SCRIPTS_DIRECTORY / "make_reference.py"))
    case = script["KEYED"]["updated"]
    script["write_keyed"](tmp_path / "index", case)
    assert len(kdstore.open(tmp_path / "index")) == len(case.points) - len(case.deleted)
