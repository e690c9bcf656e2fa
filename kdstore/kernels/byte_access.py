"""Typed access to an index's bytes. The compiler lowers each function to one or two instructions.

They may read eight bytes past the requested range, so an index has padding after every array.
"""

from .array_types import ByteArray, FloatArray, IdArray


def view_floats(contents: ByteArray, offset: int, size: int) -> FloatArray:
    """View the bytes from `offset` on as floats of `size` bytes. They need not be aligned."""
    return contents[offset : len(contents) - (len(contents) - offset) % size].view(f"f{size}")


def view_ids(contents: ByteArray, offset: int, size: int) -> IdArray:
    return contents[offset : len(contents) - (len(contents) - offset) % size].view("u4" if size == 4 else "i8")


def read_integer(contents: ByteArray, offset: int, size: int) -> int:
    """Read a signed little-endian integer of 1 to 8 bytes."""
    return int.from_bytes(contents[offset : offset + size].tobytes(), "little", signed=True)


def read_prefix(contents: ByteArray, offset: int, length: int) -> int:
    """Read the first seven of `length` bytes, zero-padded, as a big-endian integer with the same order."""
    return int.from_bytes(contents[offset : offset + min(length, 7)].tobytes().ljust(7, b"\0"), "big")
