"""The `kdstore` command.

Start-up dominates a small command, so each command imports only its own module, and `info` no pyarrow.
"""

import errno
import importlib
import os
import stat
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

import click

import kdstore

from .flag_translation import translate_parameters
from .terminal import print_message, sanitize_message

_COMMAND_MODULES = {
    **dict.fromkeys(("build", "update", "compact", "merge"), ".write_commands"),
    **dict.fromkeys(("nearest", "radius", "box", "within", "classify", "cluster"), ".search_commands"),
    **dict.fromkeys(("info", "verify", "plot"), ".inspect_commands"),
}
_INPUT_ERRORS = (ValueError, TypeError, KeyError, OverflowError, OSError, MemoryError, ImportError)


class _LazyCommands(Mapping[str, click.Command]):
    def __getitem__(self, name: str) -> click.Command:
        return getattr(importlib.import_module(_COMMAND_MODULES[name], __name__), name)

    def __iter__(self) -> Iterator[str]:
        return iter(_COMMAND_MODULES)

    def __len__(self) -> int:
        return len(_COMMAND_MODULES)


class _PandasHidingFinder(PathFinder):
    """Hides pandas, which pyarrow would import only to test whether a value is a DataFrame.

    That import takes longer than many commands. The finder reports pandas as absent rather than raising,
    because astropy calls `find_spec` on it.
    """

    @classmethod
    def find_spec(
        cls, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        return None if name == "pandas" else super().find_spec(name, path, target)


class _MainGroup(click.Group):
    def main(self, args: Sequence[str] | None = None, *other_args: Any, **options: Any) -> Any:
        if args is None:
            # The arguments come from the shell, so no other code shares this process.
            sys.meta_path[:] = [_PandasHidingFinder if f is PathFinder else f for f in sys.meta_path]
        return super().main(args, *other_args, **options)

    def invoke(self, ctx: click.Context) -> object:
        """Report invalid data and files as one sanitized line, with exit code 1."""
        arguments = list(ctx.args)

        def translate(message: object) -> str:
            command = self.commands.get(ctx.invoked_subcommand or "", self)
            return translate_parameters(str(message), command, arguments)

        try:
            with warnings.catch_warnings():
                warnings.simplefilter("always", UserWarning)
                warnings.showwarning = lambda message, *_: print_message(f"Warning: {translate(message)}")
                return super().invoke(ctx)
        except click.ClickException as error:
            error.message = sanitize_message(translate(error.message))  # type: ignore[misc]
            raise
        except (kdstore.IndexFileError, kdstore.StaleIndexError, *_INPUT_ERRORS) as error:
            if _is_closed_pipe(error):
                # Python flushes standard output at exit, and would report the closed pipe again.
                os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
                ctx.exit(0)
            raise click.ClickException(sanitize_message(translate(_format_error(error)))) from error


def _is_closed_pipe(error: BaseException) -> bool:
    """Windows reports a closed pipe as EINVAL, with no file name."""
    if sys.platform == "win32" and isinstance(error, OSError) and error.errno == errno.EINVAL:
        return error.filename is None and stat.S_ISFIFO(os.fstat(sys.stdout.fileno()).st_mode)
    return isinstance(error, BrokenPipeError)


def _format_error(error: BaseException) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    if isinstance(error, KeyError) and error.args:
        return str(error.args[0])
    return str(error) or type(error).__name__


@click.group(
    cls=_MainGroup,
    commands=_LazyCommands(),
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="kdstore")
def main() -> None:
    """Index points in a file, then search it without loading it.

    \b
    Examples:
      kdstore build cities.csv -o cities.h5
      kdstore nearest cities.h5 --at 46.02,7.75 -k 3
      kdstore radius cities.h5 --from stops.csv -r 5km -o nearby.csv
    """
