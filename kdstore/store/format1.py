"""Reads format 1, which is no longer written. See docs/format.md.

Its leaves are padded to one size, which `LeafPadding` describes. Its columns are in order of id,
and have no zone maps. Its only label ends the file, and it has a checksum for each array.
"""

from typing import Any

import numpy as np

from ..kernels.tree_layout import LeafPadding, RecordLayout
from .layout import FANOUT, Header, compute_depth


def upgrade_metadata(fields: dict[str, Any]) -> dict[str, Any]:
    """Convert the metadata to the fields of format 2."""
    return {
        **fields,
        "depth": compute_depth(fields["size"], max(1, fields["leaf_size"])),
        "structure": 0,
        "arrays": {name: array["offset"] for name, array in dict(fields["arrays"]).items()},
        "array_sums": {name: int(array["checksum"], 16) for name, array in fields["arrays"].items()},
    }


def make_tree_layout(header: Header, offsets: dict[str, int]) -> tuple[RecordLayout, LeafPadding]:
    box_stride, id_stride = (
        2 * header.width * FANOUT * header.real.itemsize,
        FANOUT * np.dtype(header.id_type).itemsize,
    )
    return RecordLayout(offsets["boxes"], box_stride, offsets["least_ids"], 0, id_stride), LeafPadding(
        header.specs["ids"].shape[1], offsets["ids"]
    )


def find_gaps(extents: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """Return the (offset, length) of each gap between the arrays, which holds HDF5's structure."""
    gaps, end = [], 0
    for offset, length in sorted(extents):
        if not 0 <= offset - end <= 1 << 24:
            raise ValueError("the arrays overlap or leave the file mostly empty")
        gaps.append((end, offset - end))
        end = offset + length
    return gaps
