"""The error for an optional dependency that is not installed."""

import contextlib
from collections.abc import Iterator


def make_missing_extra_error(extra: str, feature: str, module_name: str | None) -> ImportError:
    """Return the error that says `feature`, such as "reading LAZ files", needs the package's `extra`."""
    library = str(module_name).partition(".")[0]
    return ImportError(f"{feature} needs {library}: pip install '.[{extra}]' in kdstore's source directory")


@contextlib.contextmanager
def require_extra(extra: str, feature: str) -> Iterator[None]:
    """Turn a ModuleNotFoundError in the block into the error that names `extra`."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise make_missing_extra_error(extra, feature, error.name) from None
