"""A reader written from docs/format.md, which uses nothing of kdstore."""

import h5py
import msgpack
import numpy as np
import xxhash


def load_datasets(path):
    """Return the header and every dataset."""
    with h5py.File(path) as file:
        arrays = {name: dataset[()] for name, dataset in file.items()}
    return msgpack.unpackb(arrays["metadata"].tobytes()), arrays


def read_index(path):
    """Return the header, the sorted ids, their points, and each column as a list with None for gaps."""
    header, arrays = load_datasets(path)
    if header["format"] == 1:
        leaf, slot = divmod(arrays["rows"], arrays["ids"].shape[1])
        ids, stored, entries = arrays["ids"][leaf, slot], arrays["points"][leaf, :, slot], range(len(leaf))
    else:
        assert header["format"] == 2
        entries = arrays["rows"]
        ids, stored = (np.concatenate(parts)[entries] for parts in zip(*read_leaves(header, arrays)))
    columns = {}
    for index, column in enumerate(header["columns"]):
        values = read_column_values(column, arrays, f"column_{index}_")
        columns[column["name"]] = [values[entry] for entry in entries]
    return header, ids.tolist(), stored[:, -header["dims"] :].astype(header["dtype"]), columns


def read_leaves(header, arrays):
    """Return each leaf's ids, and its points on the stored axes."""
    if header["format"] == 1:
        occupied_masks = arrays["ids"] != np.iinfo(header["id_type"]).max
        return [
            (ids[mask], points.T[mask]) for ids, points, mask in zip(arrays["ids"], arrays["points"], occupied_masks)
        ]
    records, count = arrays["records"], 2 ** header["depth"]
    real, width, id_type = records["lows"].dtype, records["lows"].shape[1], np.dtype(header["id_type"])
    leaves, start = [], 0
    for end in records["ends"][-max(1, count // 8) :].reshape(-1)[:count].tolist():
        offset, size = start * (width * real.itemsize + id_type.itemsize), end - start
        points = np.frombuffer(arrays["points"], real, width * size, offset)
        ids = np.frombuffer(arrays["points"], id_type, size, offset + points.nbytes)
        leaves.append((ids, points.reshape(width, size).T))
        start = end
    return leaves


def decode_id_runs(header, arrays):
    first_ids, positions = arrays["runs"] if header["format"] == 1 else (arrays["ids"], arrays["positions"])
    if len(positions) == 0:
        return first_ids.tolist()
    run = np.searchsorted(positions, np.arange(header["size"]), "right") - 1
    return (first_ids[run] + np.arange(header["size"]) - positions[run]).tolist()


def read_column_values(column, arrays, prefix):
    """Return the values in file order. Timestamps remain counts of their unit."""
    values = arrays[prefix + "values"].tolist()
    if column["type"] == "text":
        offsets = arrays[prefix + "offsets"]
        values = [bytes(values[start:end]).decode() for start, end in zip(offsets[:-1], offsets[1:])]  # noqa: RUF007
    elif column["type"] == "bool":
        values = [value == 1 for value in values]
    elif column["type"].startswith("datetime"):
        values = [None if value == -(2**63) else value for value in values]
    if column["masked"]:
        values = [value if valid else None for value, valid in zip(values, arrays[prefix + "valid"])]
    return [value if value == value else None for value in values]


def compute_rank(column, value):
    """Return the zone map's integer key for a value that is not missing."""
    type_name = column["type"]
    if type_name == "text":
        return int.from_bytes(value.encode()[:7].ljust(7, b"\0"), "big")
    if type_name.startswith("float"):
        magnitude = int.from_bytes(np.array(abs(value), type_name).tobytes(), "little")
        return -magnitude if value < 0 else magnitude
    return value - 2 ** (int(type_name[4:]) - 1) if type_name.startswith("uint") else int(value)


def compute_block_checksums(content, header):
    """Return the expected prefix of format 2's `checksums` dataset."""
    covered, seed = content[: header["arrays"]["checksums"]], int(header["build_id"][:16], 16)
    blocks = (covered[start : start + 16_384] for start in range(0, len(covered), 16_384))
    checksums = [xxhash.xxh3_64_intdigest(block, seed ^ index) for index, block in enumerate(blocks)]
    return np.array(checksums, "<u8").tobytes()


def extract_structure(content, extents):
    """Return format 1's bytes before the label that lie in none of the (offset, length) extents."""
    remaining = bytearray(content[:-64])
    for offset, length in sorted(extents, reverse=True):
        del remaining[offset : offset + length]
    return bytes(remaining)


def read_array_extents(path):
    with h5py.File(path) as file:
        arrays = {name: file[name] for name in set(file) - {"metadata", "trailer", "label"}}
        return {name: (array.id.get_offset() or 0, array.nbytes) for name, array in arrays.items()}
