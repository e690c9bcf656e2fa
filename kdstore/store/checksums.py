"""A checksum per block of a file, so that any byte range can be verified independently."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np
import xxhash

from .layout import Array

BLOCK_BYTES = 1 << 14
READ_CHUNK_BYTES = 1 << 20

type ReadAt = Callable[[int, memoryview], None]  # fills a buffer from an offset in a file


def compute_block_checksums(content: memoryview, offset: int, build_id: str) -> Array:
    """`content` starts at the block boundary `offset`. Each seed depends on the block index and build id."""
    seed = int(build_id[:16], 16)
    checksums = [
        xxhash.xxh3_64_intdigest(content[start : start + BLOCK_BYTES], seed ^ (offset + start) // BLOCK_BYTES)
        for start in range(0, len(content), BLOCK_BYTES)
    ]
    return np.array(checksums, "<u8")


def read_chunks(read_at: ReadAt, start: int, stop: int) -> Iterator[tuple[int, memoryview]]:
    """Yield the offset and content of each chunk of a byte range. All chunks share one buffer."""
    buffer = memoryview(bytearray(min(stop - start, READ_CHUNK_BYTES)))
    for offset in range(start, stop, READ_CHUNK_BYTES):
        read_at(offset, buffer[: stop - offset])
        yield offset, buffer[: stop - offset]


def compute_extents_checksum(read_at: ReadAt, extents: Iterable[tuple[int, int]]) -> int:
    """Return one checksum for all the (offset, length) `extents`."""
    digest = xxhash.xxh3_64()
    for offset, length in extents:
        for _, chunk in read_chunks(read_at, offset, offset + length):
            digest.update(chunk)
    return digest.intdigest()
