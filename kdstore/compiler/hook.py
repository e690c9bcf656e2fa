"""The step of `pip install` and `pip wheel` that compiles the kernels. Hatchling loads it by its path."""

import platform
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class CompileKernels(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        command = [sys.executable, "-B", "-m", "kdstore.compiler"]
        if version == "editable":
            subprocess.run(command, cwd=self.root, check=True)
            return
        self._output = tempfile.TemporaryDirectory()
        target = sysconfig.get_platform().replace("universal2", platform.machine())
        subprocess.run([*command, "--platform", target, "--output", self._output.name], cwd=self.root, check=True)
        for library in Path(self._output.name).iterdir():
            build_data["force_include"][str(library)] = f"kdstore/compiler/built/{library.name}"
        build_data.update(pure_python=False, tag=f"py3-none-{get_platform_tag(target)}")


def get_platform_tag(target: str) -> str:
    """Return the wheel's platform tag for a `sysconfig.get_platform()` name."""
    system, *_, machine = target.split("-")
    if system == "linux":  # the libraries link against no C library, so they load under glibc and musl
        return ".".join(f"{policy}_{machine}" for policy in ("manylinux2014", "manylinux_2_17", "musllinux_1_2"))
    return f"macosx_11_0_{machine}" if system == "macosx" else f"{system}_{machine}"
