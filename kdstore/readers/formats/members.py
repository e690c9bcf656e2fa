"""Selection of a member (a table, layer, sheet, array or group) from a path of the form "file:NAME"."""

import os
from collections.abc import Sequence

from ..coordinate_columns import format_names


def split_member(name: str) -> tuple[str, str | None]:
    """Split "file:NAME". Both parts may contain colons, so the file is the longest prefix that exists."""
    if not os.path.exists(name):
        for offset in reversed([offset for offset, character in enumerate(name) if character == ":"]):
            if os.path.isfile(name[:offset]):
                return name[:offset], name[offset + 1 :] or None
    return name, None


def select_member(
    path: str, member: str | None, names: Sequence[str], noun: str, *, candidates: Sequence[str] | None = None
) -> str:
    """Return the only one of `candidates`, or raise a ValueError that lists the file's member `names`.

    By default, the candidates are the names equal to `member`, or all of them if `member` is None.
    """
    if candidates is None:
        candidates = [name for name in names if member in (None, name)]
    if len(candidates) == 1:
        return candidates[0]
    if member and not candidates:
        problem = f"there is no {noun} {member!r}"
    else:
        problem = f"expected exactly one {noun}, found {len(candidates)}"
    raise ValueError(f"{problem}; choose one as {path}:NAME from {format_names(names)}")


def reject_member(member: str | None) -> None:
    if member is not None:
        raise ValueError(f"this file format holds one table, so remove ':{member}' from the path")
