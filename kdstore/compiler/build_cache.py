"""Caches a source tree's libraries in a directory named by the hash of the source, so none is ever stale."""

import hashlib
import importlib.util
import subprocess
import sys
from pathlib import Path

_PACKAGE_DIRECTORY = Path(__file__).parents[1]


def get_build_directory() -> Path:
    sources = [*_PACKAGE_DIRECTORY.glob("kernels/**/*.py"), *_PACKAGE_DIRECTORY.glob("compiler/*.py")]
    digest = hashlib.sha256(b"\0".join(source.read_bytes() for source in sorted(sources, key=Path.as_posix)))
    return _PACKAGE_DIRECTORY / "compiler" / "built" / digest.hexdigest()[:16]


def ensure_library(file_name: str) -> str:
    """Return the path of the library `file_name`, compiling first if the source has changed."""
    path = get_build_directory() / file_name
    if not path.exists():
        if not all(map(importlib.util.find_spec, ("numba", "ziglang"))):
            raise ImportError("kdstore's kernels have changed; run `pip install --editable .` again to compile them")
        command = [sys.executable, "-m", __package__]
        subprocess.run(command, cwd=_PACKAGE_DIRECTORY.parent, stdout=subprocess.DEVNULL, check=True)
    return str(path)
