"""scripts/environment.sh finds the pinned interpreter, with stubs in place of other Pythons and of uv."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs a POSIX shell")
VERSION = f"{sys.version_info.major}.{sys.version_info.minor}{getattr(sys, 'abiflags', '')}"


def write_executable(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


@pytest.fixture
def run_shell(tmp_path):
    """Runs a command in a project whose PATH has only `dirname`, `cat` and a python3 of another version."""
    (tmp_path / "scripts").mkdir()
    shutil.copy(Path(__file__).parents[1] / "scripts" / "environment.sh", tmp_path / "scripts")
    (tmp_path / ".python-version").write_text(f"{VERSION}\n")
    write_executable(tmp_path / "bin" / "python3", "echo 3.99")
    for program in ("dirname", "cat"):
        (tmp_path / "bin" / program).symlink_to(shutil.which(program))

    def run(command):
        arguments = ["/bin/sh", "-euc", f". scripts/environment.sh; {command}", "scripts/test"]
        variables = {"PATH": str(tmp_path / "bin"), "HOME": str(tmp_path)}
        return subprocess.run(arguments, cwd=tmp_path, env=variables, capture_output=True, text=True)

    return run


@pytest.mark.parametrize("location", [f"bin/python{VERSION}", f".pyenv/versions/{VERSION}.1/bin/python"])
def test_an_installed_interpreter_is_preferred_to_python3(run_shell, tmp_path, location):
    write_executable(tmp_path / location, f'exec {sys.executable} "$@"')
    assert run_shell(f"find_python {VERSION}").stdout.strip() == sys._base_executable


def test_uv_installs_a_missing_interpreter(run_shell, tmp_path):
    stub = 'case $2 in install) echo "$@" >installed ;; find) [ -f installed ] && echo /uv/python ;; esac'
    write_executable(tmp_path / "bin" / "uv", stub)
    assert run_shell(f"find_python {VERSION}").stdout == "/uv/python\n"
    assert (tmp_path / "installed").read_text().split()[-1] == VERSION


def test_a_failed_download_stops_the_script_with_a_hint(run_shell, tmp_path):
    write_executable(tmp_path / "bin" / "uv", "exit 1")
    result = run_shell("create_environment .venv; echo continued")
    assert (result.returncode, result.stdout) == (1, "")
    assert "set $PYTHON" in result.stderr


def test_an_environment_of_another_version_is_replaced(run_shell, tmp_path):
    venv_stub = f'case $2 in venv) echo "$@" ;; *_base_executable*) echo "$0" ;; *) echo {VERSION} ;; esac'
    write_executable(tmp_path / "bin" / f"python{VERSION}", venv_stub)
    write_executable(tmp_path / ".venv" / "bin" / "pip", "")
    for version, expected in (("3.99", "-m venv --clear .venv\n"), (VERSION, "")):
        write_executable(tmp_path / ".venv" / "bin" / "python", f"echo {version}")
        assert run_shell("create_environment .venv").stdout == expected
