"""Corrupts a file of either format, optionally with matching checksums, as a faulty writer would."""

import struct

import h5py
import msgpack
import numpy as np
import xxhash
from store import independent_reader

LABEL = struct.Struct("<8s5Q16s")


def flip_bit(values):
    values.view(np.uint8)[values.nbytes // 2] ^= 1


def overwrite_array(path, name, change):
    """Change a flattened array in place."""
    with h5py.File(path) as file:
        values, offset = file[name][()], file[name].id.get_offset()
    change(values.reshape(-1))
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(values.tobytes())


def overwrite_array_and_checksums(path, name, change):
    overwrite_array(path, name, change)
    rewrite_checksums(path)


def rewrite_checksums(path, change=lambda header: None):
    """Change the header, and recompute every checksum."""
    content = bytearray(path.read_bytes())
    magic, offset, length, size, _, _, build_id = LABEL.unpack(content[-64:])
    original, header = (msgpack.unpackb(content[offset : offset + length]) for _ in range(2))
    extents = independent_reader.read_array_extents(path)
    for name, (start, nbytes) in extents.items() if original["format"] == 1 else ():
        header["arrays"][name]["checksum"] = xxhash.xxh3_64_hexdigest(content[start : start + nbytes])
    change(header)
    packed = msgpack.packb(header)
    if original["format"] == 1:
        offset = size - 64 - len(packed)  # among the zeros before the label
        structure = independent_reader.extract_structure(content, [*extents.values(), (offset, len(packed))])
    else:
        assert len(packed) <= length  # it fits, since its offsets are now packed tightly
        structure = content[:4032] + content[4096 : original["structure"]]
    content[offset : offset + len(packed)] = packed
    checksums = map(xxhash.xxh3_64_intdigest, (packed, structure))
    content[-64:] = LABEL.pack(magic, offset, len(packed), size, *checksums, build_id)
    if original["format"] == 2:
        content[4032:4096] = content[-64:]
        table_offset = original["arrays"]["checksums"]
        table = independent_reader.compute_block_checksums(content, original)
        content[table_offset : table_offset + len(table)] = table
    path.write_bytes(content)
