"""The URL of a remote index, and the settings for reading it."""

import contextlib
import dataclasses
import os
from collections.abc import Mapping
from multiprocessing import reduction
from typing import Any, Self

from ...runtime.paths import redact_url
from ...runtime.progress import Progress
from .options import remove_secrets


@dataclasses.dataclass(frozen=True, repr=False)
class Location:
    """`url` and `options` may contain credentials, which are removed from the repr and from pickles."""

    url: str
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    cache: str | os.PathLike[str] | None = None
    cache_size: int = 0
    progress: Progress | bool | None = None
    pickle_secrets: bool = False
    is_redacted: bool = False  # pickling removed secrets from `url` or `options`

    def __post_init__(self) -> None:
        if self.options or self.url != str(self):  # otherwise it has no secret, and joblib is slow to import
            with contextlib.suppress(ImportError):
                from joblib.externals.loky.backend import reduction as loky_reduction

                loky_reduction.register(Location, _reduce_with_secrets)

    def __repr__(self) -> str:
        return redact_url(self.url)

    def get_display_url(self, name: str) -> str:
        """Return the redacted URL of the file `name` in this directory, or of this URL if `name` is empty."""
        return f"{str(self).rstrip('/')}/{name}" if name else str(self)

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        if self.pickle_secrets or (public := remove_secrets(self.url, self.options)) is None:
            return _reduce_with_secrets(self)
        url, options = public
        return _reduce_with_secrets(dataclasses.replace(self, url=url, options=options, is_redacted=True))

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        """A copy stays in this process, so it keeps the secrets that `__reduce__` would remove."""
        return self


def _reduce_with_secrets(location: Location) -> tuple[type, tuple[object, ...]]:
    """A progress callback stays in its own process."""
    progress = False if callable(location.progress) else location.progress
    arguments = location.url, location.options, location.cache, location.cache_size, progress
    return Location, (*arguments, location.pickle_secrets, location.is_redacted)


# A process pool's pickles go through a pipe to the user's own workers, and are not stored.
reduction.register(Location, _reduce_with_secrets)
