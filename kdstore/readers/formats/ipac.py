"""IPAC tables, the fixed-width format of the NASA/IPAC archives."""

from collections.abc import Sequence

from astropy.io import ascii

from ..options import ReadOptions
from .astropy_table import SkySource, open_astropy_source, read_text


def open_ipac_source(path: str, options: ReadOptions) -> SkySource:
    lines = read_text(path, options.encoding).splitlines()
    _require_aligned_rows(lines)
    return open_astropy_source(ascii.Ipac().read(lines), options, path)


def _require_aligned_rows(lines: Sequence[str]) -> None:
    """astropy drops a character under a header's bar, such as the sign or the first digit of a number."""
    header = next((line for line in lines if line.startswith("|")), None)
    if header is None:
        raise ValueError("the file has no header line of column names between '|' characters; add one")
    bar_offsets = [offset for offset, character in enumerate(header) if character == "|"]
    for line_number, line in enumerate(lines, 1):
        if line.startswith(("|", "\\")):
            continue
        if line[bar_offsets[-1] :].strip() or any(line[offset : offset + 1].strip() for offset in bar_offsets):
            raise ValueError(
                f"line {line_number} has a value that is not between the header's '|' characters; align it"
            )
