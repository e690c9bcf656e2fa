"""`python -m kdstore.compiler` compiles the kernels of a source tree, unless they are up to date."""

import argparse
import contextlib
import shutil
import sys
import sysconfig
from pathlib import Path

from . import build_cache


def print_notice(message: str) -> None:
    """Print to stderr and, because installers capture a build backend's output, to the terminal."""
    print(message, file=sys.stderr, flush=True)
    if not sys.stderr.isatty():
        terminal_path = "CONOUT$" if sys.platform == "win32" else "/dev/tty"
        with contextlib.suppress(OSError), open(terminal_path, "w") as terminal:
            print(f"\n{message}", file=terminal)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--platform", default=sysconfig.get_platform(), help="such as linux-aarch64")
    parser.add_argument("--output", type=Path, help="a directory (default: the source tree's own)")
    options = parser.parse_args()
    build_directory = build_cache.get_build_directory()  # before the kernels are imported
    from . import aot_build

    target, output_directory = aot_build.get_target(options.platform), options.output or build_directory
    if levels := [name for name in target.levels if not (output_directory / (name + target.suffix)).exists()]:
        print_notice(f"Compiling kdstore's kernels for {options.platform}: a minute or two, once ...")
        libraries = aot_build.build_libraries(target, levels)
        if build_cache.get_build_directory() != build_directory:
            raise SystemExit("the kernels were edited while they were being compiled")
        aot_build.install_libraries(libraries, output_directory)
    for outdated in build_directory.parent.glob("*/") if not options.output else ():
        if outdated != build_directory:
            shutil.rmtree(outdated, ignore_errors=True)


if __name__ == "__main__":
    main()
