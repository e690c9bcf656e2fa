"""Files that `open` must reject, and corruption that `verify` must locate."""

import os
import tracemalloc

import h5py
import numpy as np
import pytest
from platforms import requires_named_pipes
from store.corruption import flip_bit, overwrite_array, rewrite_checksums

import kdstore
from kdstore.integrity import file_checks
from kdstore.store.arrays import FileArrays

ARRAYS = ["records", "cuts", "axes", "points", "ids", "rows"]
ARRAYS += [f"column_0_{suffix}" for suffix in ("values", "offsets", "valid", "ranges")]
ARRAYS += [f"column_1_{suffix}" for suffix in ("values", "valid", "ranges")]


def assert_rejected(path, message):
    for call in (kdstore.open, kdstore.verify, lambda path: kdstore.update(path, delete=[0])):
        with pytest.raises(kdstore.IndexFileError, match=message) as caught:
            call(path)
        assert path.name in str(caught.value)


@pytest.mark.parametrize("content", [b"", b"x,y\n1,2\n", bytes(5000)], ids=["empty", "text", "zeros"])
def test_non_hdf5_file_is_rejected(path, content):
    path.write_bytes(content)
    assert_rejected(path, "not a kdstore index")


def test_other_hdf5_file_is_rejected(path, points):
    with h5py.File(path, "w") as file:
        file["points"] = points
    assert_rejected(path, "not a kdstore index")


@pytest.mark.parametrize("function_name", ["mkdir", pytest.param("mkfifo", marks=requires_named_pipes)])
def test_directory_or_pipe_is_rejected_without_blocking(tmp_path, function_name):
    getattr(os, function_name)(tmp_path / "index.h5")
    assert_rejected(tmp_path / "index.h5", "not an index")


@pytest.mark.parametrize("byte_count", [20, 100, 5000, -65, -64, -1])
def test_truncated_file_is_rejected(path, byte_count):
    path.write_bytes(path.read_bytes()[:byte_count])
    assert_rejected(path, "is truncated")


def test_extended_file_is_rejected(path):
    path.write_bytes(path.read_bytes() + bytes(64))
    assert_rejected(path, "edited")


@pytest.mark.parametrize("options", [{}, {"chunks": True}, {"compression": "gzip"}])
def test_repacked_file_is_rejected(path, options):
    copy = path.with_name("copy.h5")
    with h5py.File(path) as source, h5py.File(copy, "w") as target:
        for name, dataset in source.items():
            target.create_dataset(name, data=dataset[()], **options)
    assert_rejected(copy, "repacked|edited")


@requires_named_pipes
@pytest.mark.parametrize("reference_type", ["link", "storage"])
def test_external_data_is_never_opened(path, reference_type):
    other = path.with_name("other")
    os.mkfifo(other)  # opening it would block forever
    with h5py.File(path, "r+") as file:
        shape = file["points"].shape
        del file["points"]
        if reference_type == "link":
            file["points"] = h5py.ExternalLink(str(other), "points")
        else:
            file.create_dataset("points", shape, "f8", external=str(other))
    assert_rejected(path, "edited")


@pytest.mark.parametrize("dtype", [">f8", "f4", "i8"])
def test_array_with_another_dtype_is_rejected(path, dtype):
    with h5py.File(path, "r+") as file:
        values = file["cuts"][()].astype(dtype)
        del file["cuts"]
        file["cuts"] = values
    assert_rejected(path, "edited")


@pytest.mark.parametrize("byte_count", [None, 5000])
def test_read_points_does_not_pass_an_index_to_hdf5(path, byte_count, monkeypatch):
    path.write_bytes(path.read_bytes()[:byte_count])
    monkeypatch.delattr(h5py, "File")
    with pytest.raises(ValueError, match=r"index\.h5.* is a kdstore index"):
        kdstore.read_points(path)


def test_corrupt_header_is_rejected(path):
    overwrite_array(path, "metadata", flip_bit)
    assert_rejected(path, "metadata fails its checksum")


def test_rewritten_checksums_are_valid(path):
    rewrite_checksums(path, lambda header: header.update(metadata="rewritten"))
    kdstore.verify(path)
    assert kdstore.open(path).metadata == "rewritten"


def test_newer_format_is_rejected(path):
    rewrite_checksums(path, lambda header: (header.clear(), header.update(format=3)))
    assert_rejected(path, "format 3.*newer")


@pytest.mark.parametrize(
    "fields",
    [
        {"size": 2**62, "next_id": 2**62},
        {"size": 2**33, "next_id": 2**33},
        {"size": -1},
        {"size": 200.0},
        {"next_id": 2**64 - 1},
        {"next_id": 2**40},
        {"runs": 2**40},
        {"dims": 0},
        {"dims": 60_000},
        {"leaf_size": 0},
        {"leaf_size": 64},
        {"dtype": "object"},
        {"id_type": "uint8"},
        {"space": "latlon"},
        {"split": "other"},
        {"period": [1.0]},
        {"period": [1.0, 0.0, None]},
        {"skipped": -1},
        {"names": ["x"]},
        {"names": 5},
        {"columns": [{"name": "a", "type": "object"}]},
        {"columns": [{"name": "a", "type": "text", "text_bytes": 2**60}]},
        {"columns": [{"name": ["a"], "type": "int8"}]},
        {"columns": None},
        {"arrays": {}},
        {"depth": 0},
        {"depth": 31},
        {"depth": 32},
        {"structure": 0},
        {"structure": 2**40},
    ],
    ids=str,
)
def test_invalid_header_is_rejected_without_allocating(path, fields):
    rewrite_checksums(path, lambda header: header.update(fields))
    tracemalloc.start()
    try:
        assert_rejected(path, "damaged")
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


def test_header_error_names_the_field_limit_and_value(path):
    rewrite_checksums(path, lambda header: header.update(leaf_size=0))
    assert_rejected(path, "invalid header: leaf_size must be from 1 to 63, got 0")


@pytest.mark.parametrize("offset", [-64, 4097, 4104, 2**63, None])
def test_array_outside_the_file_is_rejected(path, offset):
    rewrite_checksums(path, lambda header: header["arrays"].update(points=offset))
    assert_rejected(path, "'points' does not fit")


@pytest.mark.parametrize("name", ARRAYS)
def test_verify_names_the_corrupt_array(path, name):
    overwrite_array(path, name, flip_bit)
    with pytest.raises(kdstore.IndexFileError, match=f"'{name}'"):
        kdstore.verify(path)


@pytest.mark.parametrize("offset", [0, -72, -64, -1], ids=["used", "unused", "magic", "build id"])
def test_verify_detects_corrupt_checksums_and_trailing_label(path, offset):
    overwrite_array(path, "checksums", lambda checksums: flip_bit(checksums.view(np.uint8)[offset:][:1]))
    with pytest.raises(kdstore.IndexFileError, match="checksum fails"):
        kdstore.verify(path)


@pytest.fixture
def large_path(tmp_path, rng):
    kdstore.build(path := tmp_path / "large.h5", rng.random((50_000, 3))).close()
    return path


def test_each_block_is_verified_independently(large_path):
    content, block = bytearray(large_path.read_bytes()), 16_384
    content[5 * block + 7] ^= 1
    content[70 * block : 71 * block] = content[69 * block : 70 * block]
    large_path.write_bytes(content)
    arrays = FileArrays(large_path)
    corrupt_ranges = {
        start // block: arrays.find_corrupt_ranges(start, start + 1) for start in range(0, len(content), block)
    }
    assert {block_index: ranges for block_index, ranges in corrupt_ranges.items() if ranges} == {
        block_index: [(block_index * block, (block_index + 1) * block)] for block_index in (5, 70)
    }


def test_verify_reports_progress_for_each_byte_once(large_path, monkeypatch):
    monkeypatch.setattr(file_checks, "_TASK_BYTES", 100_000)
    reports, size = [], large_path.stat().st_size
    kdstore.verify(large_path, progress=lambda *report: reports.append(report))
    assert reports == sorted(set(reports))
    assert reports[-1] == ("checking", size, size)


def test_verify_reads_the_file_when_madvise_fails(path, monkeypatch):
    monkeypatch.setattr("kdstore.store.memory_map._MADV_POPULATE_READ", -1)
    kdstore.verify(path)
    overwrite_array(path, "points", flip_bit)
    with pytest.raises(kdstore.IndexFileError, match="checksum fails"):
        kdstore.verify(path)


@pytest.mark.parametrize("name", ["records", "points", "rows", "column_0_offsets", "column_1_ranges"])
@pytest.mark.parametrize(
    "copy",
    [
        lambda path, target: kdstore.update(path, delete=[150]),
        lambda path, target: kdstore.merge(target, [path]),
        lambda path, target: kdstore.open(path).save(target),
        lambda path, target: kdstore.open(path).subset(np.arange(50, 150)).save(target),
    ],
    ids=["update", "merge", "save", "save a view"],
)
def test_corrupt_data_is_never_copied_with_new_checksums(path, name, copy):
    overwrite_array(path, name, flip_bit)
    before = path.read_bytes()
    with pytest.raises(kdstore.IndexFileError):
        copy(path, path.with_name("copy.h5"))
    assert {file.name: file.read_bytes() for file in path.parent.iterdir()} == {path.name: before}
