"""Committed reference files, and the same indexes rebuilt, against docs/format.md."""

import runpy
import struct
import warnings
from pathlib import Path

import numpy as np
import oracle
import pyarrow as pa
import pytest
import xxhash
from store import independent_reader

import kdstore
from kdstore.runtime import filesystem
from kdstore.store.layout import COLUMN_TYPES

REFERENCE = runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "make_reference.py"))
CASES = REFERENCE["CASES"]


@pytest.fixture(scope="module", params=list(CASES))
def name(request):
    return request.param


@pytest.fixture(scope="module", params=["format 1", "format 2", "rebuilt"])
def file(request, name, tmp_path_factory):
    if request.param != "rebuilt":
        return REFERENCE["REFERENCE_DIRECTORY"] / ("" if request.param == "format 1" else "format-2") / f"{name}.h5"
    path = tmp_path_factory.mktemp("rebuilt") / f"{name}.h5"
    with warnings.catch_warnings(action="ignore"):  # one case skips rows
        REFERENCE["write"](path, CASES[name])
    return path


def get_indexed_rows(case):
    return np.isfinite(case.points).all(axis=1) & ~np.isin(np.arange(len(case.points)), case.deleted)


def to_python_list(column):
    if pa.types.is_temporal(column.type):
        column = column.cast(f"int{column.type.bit_width}")
    return column.to_pylist()


def get_expected_columns(case):
    table = case.columns.filter(get_indexed_rows(case)) if case.columns else pa.table({})
    return {name: to_python_list(table[name]) for name in table.column_names}


def test_kdstore_opens_verifies_and_queries(name, file, interpreted):
    case, keep = CASES[name], get_indexed_rows(CASES[name])
    kdstore.verify(file)
    with kdstore.open(file) as index:
        assert index.ids.tolist() == np.flatnonzero(keep).tolist()
        assert index.metadata == case.options.get("metadata", {})
        np.testing.assert_array_equal(index.points(index.ids), case.points[keep], strict=True)
        stored = index.table(index.ids, list(index.columns))
        assert {name: to_python_list(stored[name]) for name in index.columns} == get_expected_columns(case)

        queries = np.vstack([case.points[keep][::15] * 0.99, np.zeros(index.ndim)])
        space = {option: case.options[option] for option in ("space", "period") if option in case.options}
        distances, ids = oracle.find_nearest(oracle.compute_distances(case.points, queries, keep=keep, **space), 4)
        actual = index.query(queries, k=4)
        np.testing.assert_array_equal(actual.ids, ids)
        np.testing.assert_allclose(actual.distances, distances, rtol=1e-10)


def test_reference_files_contain_every_column_type():
    with kdstore.open(REFERENCE["REFERENCE_DIRECTORY"] / "columns.h5") as index:
        assert set(index.columns.values()) == COLUMN_TYPES
        assert index.table([0], ["zoned"])["zoned"].type.tz == "Europe/Zurich"


def test_an_independent_reader_recovers_every_point_and_column(name, file):
    case, keep = CASES[name], get_indexed_rows(CASES[name])
    header, ids, points, columns = independent_reader.read_index(file)
    assert ids == np.flatnonzero(keep).tolist()
    np.testing.assert_array_equal(points, case.points[keep], strict=True)
    assert columns == get_expected_columns(case)
    assert (header["size"], header["next_id"]) == (keep.sum(), len(keep))
    assert header["format"] == (1 if file.parent == REFERENCE["REFERENCE_DIRECTORY"] else 2)
    assert header["id_type"] == ("int64" if case.wide_ids else "uint32")


def test_the_label_and_checksums_are_as_documented(file):
    content, header = file.read_bytes(), independent_reader.read_index(file)[0]
    magic, offset, length, size, header_checksum, structure_checksum = struct.unpack("<8s5Q", content[-64:-16])
    assert (magic, size, content[-16:].hex()) == (b"\x89KDSTORE", len(content), header["build_id"])
    assert xxhash.xxh3_64_intdigest(content[offset : offset + length]) == header_checksum
    extents = independent_reader.read_array_extents(file)
    assert all(start % 64 == 0 and start + nbytes <= size for start, nbytes in extents.values())
    if header["format"] == 1:
        structure = independent_reader.extract_structure(content, [*extents.values(), (offset, length)])
        assert header["arrays"] == {
            name: {"offset": start, "checksum": xxhash.xxh3_64_hexdigest(content[start : start + nbytes])}
            for name, (start, nbytes) in extents.items()
        }
    else:
        structure = content[:4032] + content[4096 : header["structure"]]
        assert header["arrays"] == {name: start for name, (start, _) in extents.items()}
        assert content[4032:4096] == content[-64:]
        checksums = independent_reader.compute_block_checksums(content, header)
        assert content[header["arrays"]["checksums"] : -64].rstrip(b"\0") == checksums.rstrip(b"\0")
    assert xxhash.xxh3_64_intdigest(structure) == structure_checksum


def concatenate_leaves(leaves, first, count):
    """Return the ids and points of a range of leaves, which may extend past the last leaf."""
    empty = tuple(array[:0] for array in leaves[0])
    return [np.concatenate(parts) for parts in zip(empty, *leaves[first : first + count])]


def compute_box(points):
    return points.min(axis=0, initial=np.inf), points.max(axis=0, initial=-np.inf)


def iter_children(depth):
    """Yield each record and lane, with the first leaf and the leaf count of its child."""
    heights = range(max(1, -(-depth // 3)), 0, -1)
    nodes = [(height, node) for height in heights for node in range(2 ** max(0, depth - 3 * height))]
    for record, (height, node) in enumerate(nodes):
        for lane in range(8):
            yield record, lane, (8 * node + lane) * 8 ** (height - 1), 8 ** (height - 1)


def assert_tree_is_as_documented(file):
    header, arrays = independent_reader.load_datasets(file)
    leaves, no_id = independent_reader.read_leaves(header, arrays), np.iinfo(header["id_type"]).max
    assert independent_reader.decode_id_runs(header, arrays) == sorted(concatenate_leaves(leaves, 0, len(leaves))[0])
    assert all(len(ids) <= header["leaf_size"] and (ids[:-1] < ids[1:]).all() for ids, _ in leaves)

    for node in range(1, len(leaves)):
        half, axis, cut = len(leaves) >> node.bit_length(), arrays["axes"][node], arrays["cuts"][node]
        left, right = (concatenate_leaves(leaves, (2 * node + side) * half - len(leaves), half)[1] for side in (0, 1))
        assert cut in (compute_box(left)[1][axis], np.inf)
        assert cut <= compute_box(right)[0][axis]

    for record, lane, first, count in iter_children(len(leaves).bit_length() - 1):
        ids, points = concatenate_leaves(leaves, first, count)
        if header["format"] == 1:
            stored_box, min_ids = arrays["boxes"][record], arrays["least_ids"][record]
        else:
            *stored_box, min_ids, ends = arrays["records"][record].tolist()
            assert ends[lane] == len(concatenate_leaves(leaves, 0, first + count)[0])
        np.testing.assert_array_equal(np.array(stored_box)[..., lane], compute_box(points))
        assert min_ids[lane] == ids.min(initial=no_id)


def test_the_tree_is_as_documented(file):
    assert_tree_is_as_documented(file)


@pytest.mark.parametrize("memory", [None, "1MiB"])
def test_tree_with_many_duplicates_is_as_documented(tmp_path, rng, memory):
    points = rng.integers(0, 5, (20_000 if memory else 2000, 3))
    kdstore.build(path := tmp_path / "index.h5", points, memory=memory).close()
    assert np.inf in independent_reader.load_datasets(path)[1]["cuts"]
    assert_tree_is_as_documented(path)
    kdstore.verify(path)


def test_zone_maps_are_as_documented(tmp_path):
    with warnings.catch_warnings(action="ignore"):
        REFERENCE["write"](path := tmp_path / "index.h5", CASES["conditions"])
    header, arrays = independent_reader.load_datasets(path)
    edges = np.cumsum([0, *(len(ids) for ids, _ in independent_reader.read_leaves(header, arrays))])
    for column_index, column in enumerate(header["columns"]):
        values = independent_reader.read_column_values(column, arrays, f"column_{column_index}_")
        for record, lane, first, count in iter_children(header["depth"]):
            rows = slice(*edges.take([first, first + count], mode="clip"))
            ranks = [independent_reader.compute_rank(column, value) for value in values[rows] if value is not None]
            expected = [min(ranks, default=2**63 - 1), max(ranks, default=-(2**63))]
            assert arrays[f"column_{column_index}_ranges"][record, :, lane].tolist() == expected, column


@pytest.mark.parametrize("columns", [0, 3, 200])
def test_opening_reads_one_small_region_at_the_start(tmp_path, rng, monkeypatch, columns):
    values = {f"column {column_index}": np.zeros(3000) for column_index in range(columns)}
    kdstore.build(path := tmp_path / "index.h5", rng.random((3000, 3)), columns=values or None).close()
    ends, read_at = [], filesystem.read_at

    def record_read(file, offset, buffer):
        ends.append(offset + len(buffer))
        read_at(file, offset, buffer)

    monkeypatch.setattr(filesystem, "read_at", record_read)
    kdstore.open(path).close()
    assert ends == [16_384] if columns < 10 else max(ends) < 16_384 + 1024 * columns


def test_opening_valid_and_corrupt_files_imports_no_heavy_library(path, python):
    path.with_name("short.h5").write_bytes(path.read_bytes()[:-1])
    output = python("""
        import sys, kdstore
        kdstore.open("index.h5")
        try:
            kdstore.open("short.h5")
        except kdstore.IndexFileError:
            print({"h5py", "pyarrow", "psutil", "kdstore.loader", "kdstore.store.format1"} & set(sys.modules))
    """)
    assert output == "set()"
