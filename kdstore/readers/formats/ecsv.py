"""astropy's ECSV, with the types, masks, times and sky frames of its header."""

import io
import re

from astropy.table import Table

from ...inputs.sky import disable_downloads
from ..options import ReadOptions
from .astropy_table import SkySource, open_astropy_source, read_text

_HEADER = re.compile(rb"(?:[ \t\r]*(?:#.*)?\n)*")
_EMPTY_COMMENT = re.compile(rb"^#[ \t\r]*\n", re.MULTILINE)


def open_ecsv_source(path: str, options: ReadOptions) -> SkySource:
    content = read_text(path, options.encoding).encode()
    # astropy ends the header at an empty comment.
    content = _HEADER.sub(lambda header: _EMPTY_COMMENT.sub(b"", header[0]), content, count=1)
    nulls = ["", *options.missing]
    with disable_downloads():
        try:
            table = Table.read(io.BytesIO(content), format="ecsv", engine="pyarrow", null_values=nulls)
        except ValueError:  # ECSV allows aligned columns, and comments among the rows, which Arrow does not
            fill_values = [(null, "0") for null in nulls]
            table = Table.read(io.BytesIO(content), format="ascii.ecsv", encoding="utf-8", fill_values=fill_values)
    return open_astropy_source(table, options, path)
