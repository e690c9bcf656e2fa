"""Writes a new index file: its HDF5 structure before the arrays, and its metadata and checksums after."""

import functools
from typing import TYPE_CHECKING, BinaryIO

import msgpack
import numpy as np
import xxhash

from ..runtime import filesystem
from . import checksums
from .checksums import BLOCK_BYTES
from .file_reader import LABEL, LABEL_END, LABEL_OFFSET, MAGIC, FileLayout, Label, list_structure_extents
from .layout import ALIGNMENT, Array, Header, Spec

if TYPE_CHECKING:
    import h5py

_STRUCTURE_BYTES_PER_DATASET = 1024  # an upper bound
_BYTE = np.dtype("u1")
_LABEL_SPEC = Spec(_BYTE, (LABEL_END,))
_MIN_CHECKSUM_COUNT = 512  # too large for HDF5 to allocate in an earlier gap, so the checksums end the file


def write_structure(file: BinaryIO, header: Header) -> FileLayout:
    """HDF5 writes only to memory, where a full disk cannot crash it. The result is copied to `file`."""
    import h5py

    # The low-level API, since the high-level one would take half the time of a small update.
    properties, one_element = h5py.h5p.create(h5py.h5p.DATASET_CREATE), h5py.h5s.create_simple((1,))
    properties.set_fill_time(h5py.h5d.FILL_TIME_NEVER)
    properties.set_obj_track_times(False)

    def create_dataset(name: str, spec: Spec) -> h5py.h5d.DatasetID:
        dataspace = h5py.h5s.create_simple(spec.shape)
        return h5py.h5d.create(hdf5.id, name.encode(), _get_hdf5_type(spec.dtype), dataspace, properties)

    def allocate_dataset(dataset: h5py.h5d.DatasetID, spec: Spec) -> int:
        """HDF5 allocates a dataset at its first write, so all the structure can precede all the data."""
        if all(spec.shape):
            selection = dataset.get_space()
            selection.select_hyperslab((0,) * len(spec.shape), (1,) * len(spec.shape))
            dataset.write(one_element, selection, np.zeros(1, spec.dtype), _get_hdf5_type(spec.dtype))
        return dataset.get_offset() or 0

    metadata_length = len(_pack_metadata(header, dict.fromkeys([*header.specs, "checksums"], 0), 0))
    max_bytes = sum(spec.nbytes + _STRUCTURE_BYTES_PER_DATASET for spec in header.specs.values())
    checksum_count = (metadata_length + max_bytes) // BLOCK_BYTES + _MIN_CHECKSUM_COUNT
    specs = {
        "metadata": Spec(_BYTE, (metadata_length,)),
        **header.specs,
        "checksums": Spec(np.dtype("<u8"), (checksum_count,)),
    }
    recorder = _WriteRecorder()
    settings = {"libver": ("v108", "v108"), "alignment_threshold": 1, "alignment_interval": ALIGNMENT}
    with h5py.File(recorder, "w", **settings) as hdf5:
        label_dataset_offset = allocate_dataset(create_dataset("label", _LABEL_SPEC), _LABEL_SPEC)
        datasets = {name: create_dataset(name, spec) for name, spec in specs.items()}
        hdf5.flush()
        structure_bytes = recorder.size
        offsets = {name: allocate_dataset(dataset, specs[name]) for name, dataset in datasets.items()}
        file_size = offsets["checksums"] + datasets["checksums"].get_storage_size()
    if recorder.size != file_size or label_dataset_offset > LABEL_OFFSET:
        raise RuntimeError(f"HDF5 {h5py.version.hdf5_version} allocated the datasets in an unexpected order")
    filesystem.preallocate_file(file, file_size)
    for offset, content in recorder.writes:
        filesystem.write_at(file, offset, content)
    return FileLayout(header, offsets, offsets.pop("metadata"), metadata_length, file_size, structure_bytes)


@functools.cache
def _get_hdf5_type(dtype: np.dtype) -> h5py.h5t.TypeID:
    import h5py

    return h5py.h5t.py_create(dtype)


def _pack_metadata(header: Header, offsets: dict[str, int], structure_bytes: int) -> bytes:
    """Offsets are always packed in nine bytes, so that the length is known before they are."""

    def pack_map(packed_values: dict[str, bytes]) -> bytes:
        packer = msgpack.Packer()
        items = (packer.pack(name) + value for name, value in packed_values.items())
        return packer.pack_map_header(len(packed_values)) + b"".join(items)

    def pack_offset(offset: int) -> bytes:
        return b"\xcf" + offset.to_bytes(8, "big")

    fields = {name: msgpack.packb(value) for name, value in header.to_dict().items()}
    arrays = pack_map({name: pack_offset(offset) for name, offset in offsets.items()})
    return pack_map({**fields, "structure": pack_offset(structure_bytes), "arrays": arrays})


def finalize_file(file: BinaryIO, layout: FileLayout, block_checksums: Array) -> None:
    """Write the metadata, labels and checksums. Blocks with 0 in `block_checksums` are read back."""
    header, read_at = layout.header, functools.partial(filesystem.read_at, file)
    metadata = _pack_metadata(header, layout.offsets, layout.structure_bytes)
    filesystem.write_at(file, layout.metadata_offset, metadata)
    label = Label(
        MAGIC,
        layout.metadata_offset,
        len(metadata),
        layout.file_size,
        xxhash.xxh3_64_intdigest(metadata),
        checksums.compute_extents_checksum(read_at, list_structure_extents(layout)),
        bytes.fromhex(header.build_id),
    )
    for offset in (LABEL_OFFSET, layout.file_size - LABEL.size):
        filesystem.write_at(file, offset, LABEL.pack(*label))
    table_offset = layout.offsets["checksums"]
    unknown_ranges = np.flatnonzero(np.diff(block_checksums == 0, prepend=False, append=False)) * BLOCK_BYTES
    for start, stop in unknown_ranges.reshape(-1, 2).tolist():
        for offset, chunk in checksums.read_chunks(read_at, start, min(stop, table_offset)):
            computed = checksums.compute_block_checksums(chunk, offset, header.build_id)
            block_checksums[offset // BLOCK_BYTES :][: len(computed)] = computed
    filesystem.write_at(file, table_offset, block_checksums.data)


class _WriteRecorder:
    """A file object that keeps its writes in memory, except those that are all zeros."""

    def __init__(self) -> None:
        self.writes: list[tuple[int, bytes]] = []
        self.size = self._position = 0

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset + (0, self._position, self.size)[whence]
        return self._position

    def tell(self) -> int:
        return self._position

    def read(self, length: int) -> bytes:
        content = bytearray(length)
        for offset, data in self.writes:
            start, stop = max(offset, self._position), min(offset + len(data), self._position + length)
            if start < stop:
                content[start - self._position : stop - self._position] = data[start - offset : stop - offset]
        return bytes(content)

    def write(self, data: memoryview) -> int:
        if (content := bytes(data)).strip(b"\0"):
            self.writes.append((self._position, content))
        self._position += len(data)
        self.size = max(self.size, self._position)
        return len(data)

    def truncate(self, size: int) -> None:
        self.size = size

    def flush(self) -> None:
        pass
