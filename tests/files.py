"""Reads the raw contents of index files and directories, without kdstore."""

import h5py


def read_stored_arrays(index):
    """Return the file's arrays by name, except those that depend on the build id."""
    arrays = {}

    def collect(name, item):
        if isinstance(item, h5py.Dataset) and name not in ("metadata", "label", "checksums"):
            arrays[name] = item[()]

    with h5py.File(index.path) as file:
        file.visititems(collect)
    assert arrays
    return arrays


def read_directory_files(directory):
    return {file: file.read_bytes() for file in directory.rglob("*") if file.is_file()}
