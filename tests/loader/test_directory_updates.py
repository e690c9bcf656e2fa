"""The files that updates of a directory index write, keep and remove."""

import gc
import os
import pickle
import shutil
import stat
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import oracle
import pytest
from platforms import posix_only, requires_permission_bits

import kdstore
from kdstore.inputs.chunks import Chunk
from kdstore.loader import bulk_load, merge_policy
from kdstore.loader.options import BuildOptions
from kdstore.store import manifest, transaction
from kdstore.store.open_index import open_snapshot

SIZE = 30_000
POINTS = np.random.default_rng(0).integers(0, 100, (SIZE, 2)).astype(float)


@pytest.fixture
def path(tmp_path):
    options = {"columns": {"k": np.arange(SIZE)}, "key": "k", "metadata": {"by": "me"}}
    kdstore.build(tmp_path / "index", POINTS, **options, layout="folder").close()
    return tmp_path / "index"


@pytest.fixture
def updated_path(path):
    """Has two segments, and tombstones both in an id file and in the manifest."""
    kdstore.update(path, delete=np.arange(5000, 10_000))
    move_points(path, np.arange(10))
    return path


def move_points(path, keys, **options):
    return kdstore.update(path, add=POINTS[keys] + 0.5, columns={"k": keys}, **options)


def list_referenced_files(path):
    return {manifest.FILE_NAME, *(name for entry in manifest.read_manifest(path).entries for name in entry.file_names)}


def read_rows(index):
    return index.ids.tolist(), index.points(index.ids).tolist(), index.take(index.ids, "k").tolist()


def build_shards(path, shard_indices, columns):
    """Write segments whose ids interleave, as a distributed build does."""
    options = BuildOptions(memory=1 << 26, check_extent=False)
    with transaction.begin_build(path, overwrite=False) as write_transaction:
        entries = []
        for shard_index in np.unique(shard_indices[shard_indices >= 0]):
            ids = np.flatnonzero(shard_indices == shard_index)
            chunk = Chunk(POINTS[ids], {name: values[ids] for name, values in columns.items()}, ids)
            arrays = bulk_load.build_segment(
                transaction.generate_segment_path(write_transaction.directory), [chunk], options
            )
            entries.append(manifest.SegmentEntry.from_arrays(arrays, is_shard=True))
            arrays.close()
        arrays.header.next_id = len(shard_indices)
        write_transaction.commit(entries, arrays.header)


def test_small_update_does_not_rewrite_the_large_segment(path):
    before = {name: (path / name).stat() for name in list_referenced_files(path) - {manifest.FILE_NAME}}
    assert move_points(path, np.arange(3)).tolist() == [SIZE, SIZE + 1, SIZE + 2]
    assert all(os.path.samestat(status, (path / name).stat()) for name, status in before.items())
    assert sum((path / name).stat().st_size for name in list_referenced_files(path) - set(before)) < 30_000
    with kdstore.open(path) as index:
        assert (len(index), index.metadata, index.next_id) == (SIZE, {"by": "me"}, SIZE + 3)


def test_many_updates_leave_few_segments_and_rewrite_few_rows():
    sizes, written, max_segment_count = [10_000_000], 0, 0
    for _ in range(1000):
        merge_start = merge_policy.find_merge_start(sizes, sizes, 100)
        sizes[merge_start:] = [sum(sizes[merge_start:]) + 100]
        written, max_segment_count = written + sizes[-1], max(max_segment_count, len(sizes))
    assert (sizes[0], max_segment_count) == (10_000_000, 4)
    assert written < 1000 * 3000


def test_deleted_rows_are_reclaimed_and_tombstones_use_few_files(path, rng, monkeypatch):
    monkeypatch.setattr(merge_policy, "_MAX_INLINE_TOMBSTONES", 0)
    deleted_ids, max_file_count = rng.permutation(SIZE)[:9000], 0
    for ids in np.split(deleted_ids, 90):
        kdstore.update(path, delete=ids)
        (entry,) = manifest.read_manifest(path).entries
        assert entry.deleted_count <= 0.2 * entry.size
        max_file_count = max(max_file_count, len(entry.id_files))
    assert 2 <= max_file_count <= 4
    assert set(os.listdir(path)) == list_referenced_files(path)
    np.testing.assert_array_equal(kdstore.open(path).ids, np.setdiff1d(np.arange(SIZE), deleted_ids))
    with pytest.raises(KeyError, match=str(deleted_ids[-150])):
        kdstore.update(path, delete=deleted_ids[-150])


def test_compacting_saving_and_merging_keep_the_rows(updated_path, tmp_path):
    with kdstore.open(updated_path) as index:
        rows = read_rows(index)
        index.save(tmp_path / "saved.h5")
    kdstore.merge(tmp_path / "merged.h5", [updated_path]).close()
    kdstore.compact(updated_path)
    assert len(os.listdir(updated_path)) == 2
    for index_path in (updated_path, tmp_path / "saved.h5", tmp_path / "merged.h5"):
        kdstore.verify(index_path)
        with kdstore.open(index_path) as index:
            assert (read_rows(index), index.metadata, index.next_id) == (rows, {"by": "me"}, SIZE + 10)
            kdstore.compact(index_path)
            assert not index.stale


def test_unread_snapshot_survives_later_writes(updated_path):
    untouched, reference = kdstore.open(updated_path), kdstore.open(updated_path)
    rows, expected, pickled = read_rows(reference), reference.query(POINTS[:50], 3), pickle.dumps(reference)
    reference.close()
    move_points(updated_path, np.arange(5, 20))
    kdstore.compact(updated_path)
    kdstore.build(updated_path, POINTS[:1], layout="folder", overwrite=True).close()
    assert untouched.stale
    oracle.assert_same(untouched.query(POINTS[:50], 3), expected)
    assert (read_rows(untouched), untouched.find(3)) == (rows, SIZE + 3)
    with pytest.raises(kdstore.StaleIndexError):
        len(pickle.loads(pickled))
    untouched.close()
    gc.collect()
    kdstore.update(updated_path, add=POINTS[:1])  # on Windows, segment files stay until their readers close
    assert set(os.listdir(updated_path)) == list_referenced_files(updated_path)


def test_open_retries_if_a_writer_commits_meanwhile(updated_path, monkeypatch):
    read_manifest = manifest.read_manifest

    def read_then_compact(directory):
        old = read_manifest(directory)
        monkeypatch.setattr(manifest, "read_manifest", read_manifest)
        kdstore.compact(directory)
        return old

    monkeypatch.setattr(manifest, "read_manifest", read_then_compact)
    assert not kdstore.open(updated_path).stale


def test_writers_serialize_without_blocking_readers(path):
    done = threading.Event()

    def read_until_done():
        while not done.wait(0.002):
            with kdstore.open(path) as index:
                assert len(index) == SIZE and (index.find(np.arange(24)) != kdstore.MISSING).all()

    with ThreadPoolExecutor(4) as pool:
        reader = pool.submit(read_until_done)
        try:
            added = list(pool.map(lambda key: int(move_points(path, np.array([key]))[0]), range(24)))
        finally:
            done.set()
        reader.result()
    assert sorted(added) == list(range(SIZE, SIZE + 24))
    assert kdstore.open(path).find(np.arange(24)).tolist() == added


def test_only_unreferenced_index_files_are_removed(updated_path):
    segment = manifest.read_manifest(updated_path).entries[1].name
    foreign_names = {
        "notes.txt",
        "part-00000.h5",
        f"{segment}.bak",
        f"copy of {segment}",
        "kdstore-1.h5",
        "manifest.h5",
    }
    for name in (*foreign_names, manifest.generate_file_name(".h5"), manifest.generate_file_name(".ids")):
        (updated_path / name).write_text("text")
    (updated_path / (inner := f"build-{'0' * 32}")).mkdir()
    move_points(updated_path, np.arange(3))
    kdstore.compact(updated_path)
    kdstore.build(updated_path, POINTS[:1], layout="folder", overwrite=True).close()
    assert set(os.listdir(updated_path)) == list_referenced_files(updated_path) | foreign_names | {inner}


def test_ids_exceed_32_bits(path):
    with transaction.begin_update(path) as write_transaction:
        header, entries = manifest.read_manifest(path)
        header.next_id = 2**32 - 2
        write_transaction.commit(entries, header)
    wide_ids = move_points(path, np.arange(3)).tolist()
    assert wide_ids == [2**32 - 2, 2**32 - 1, 2**32]
    for finish in (kdstore.compact, kdstore.verify):
        with kdstore.open(path) as index:
            assert index.find([0, 1, 2, 3]).tolist() == [*wide_ids, 3]
            assert index.query(POINTS[:3] + 0.5).ids.ravel().tolist() == wide_ids
            assert index.take(wide_ids, "k").tolist() == [0, 1, 2]
        finish(path)


def corrupt_file(file, corruption):
    content = bytearray(file.read_bytes())
    file.unlink()
    if corruption == "truncated":
        file.write_bytes(content[:-8])
    elif corruption == "flipped":
        content[len(content) // 2] ^= 1
        file.write_bytes(content)


@pytest.mark.parametrize("corruption", ["removed", "truncated", "flipped"])
def test_error_names_the_missing_or_corrupt_file(updated_path, tmp_path, corruption):
    assert len(list_referenced_files(updated_path)) == 4
    for index, name in enumerate(sorted(list_referenced_files(updated_path))):
        copy = shutil.copytree(updated_path, tmp_path / str(index), copy_function=shutil.copyfile)
        corrupt_file(copy / name, corruption)
        before = set(os.listdir(copy))
        for call in (kdstore.verify, kdstore.compact, *[kdstore.open] * (corruption != "flipped")):
            with pytest.raises(kdstore.IndexFileError, match=name):
                call(copy)
        assert set(os.listdir(copy)) == before


def test_segment_of_another_index_is_rejected(path, tmp_path):
    kdstore.build(tmp_path / "twin", POINTS + 1, columns={"k": np.arange(SIZE)}, key="k", layout="folder").close()
    (target,), (other,) = path.glob("*.h5"), (tmp_path / "twin").glob("*.h5")
    shutil.copyfile(other, target)
    with pytest.raises(kdstore.IndexFileError, match=target.name):
        kdstore.open(path).query([0, 0])


@pytest.mark.parametrize("name", ["../{}", "/{}", "{}/", "other.h5"])
def test_manifest_cannot_name_files_outside_its_directory(path, name):
    header, (entry,) = manifest.read_manifest(path)
    changed = manifest.Manifest(header, [entry._replace(name=name.format(entry.name))])
    (path / manifest.FILE_NAME).write_bytes(changed.to_bytes())
    with pytest.raises(kdstore.IndexFileError, match="its own directory"):
        kdstore.open(path)


def test_neither_layout_replaces_the_other_and_a_directory_needs_overwrite(path, tmp_path):
    kdstore.build(tmp_path / "a.h5", POINTS[:1]).close()
    with pytest.raises(FileExistsError, match="overwrite"):
        kdstore.build(path, POINTS[:1], layout="folder")
    with pytest.raises(FileExistsError, match="this is a file"):
        kdstore.build(tmp_path / "a.h5", POINTS[:1], layout="folder", overwrite=True)
    with pytest.raises(IsADirectoryError):
        kdstore.build(path, POINTS[:1], overwrite=True)
    for options in ({"path": None, "layout": "folder"}, {"path": tmp_path / "b", "layout": "dir"}):
        with pytest.raises(ValueError, match="layout"):
            kdstore.build(points=POINTS[:1], **options)
    assert len(kdstore.open(path)) == SIZE


@requires_permission_bits
def test_new_files_take_the_permissions_of_the_manifest(path):
    for file in path.iterdir():
        file.chmod(0o640)
    move_points(path, np.arange(3), delete=np.arange(100, 5100))
    assert [stat.S_IMODE(file.stat().st_mode) for file in path.iterdir()] == [0o640] * 4
    (path / manifest.FILE_NAME).chmod(0o440)
    with pytest.raises(PermissionError, match="read-only"):
        kdstore.update(path, delete=[50])


@pytest.mark.parametrize("memory", [None, "256KiB"])
def test_shards_are_updated_one_by_one_and_compacted_in_id_order(tmp_path, memory):
    path, ids = tmp_path / "index", np.arange(SIZE)
    shard_indices = np.where(ids % 1000 == 7, -1, POINTS[:, 0] // 25)
    masked_keys = np.ma.masked_array(ids, (shard_indices == 2) & (ids % 2 == 0))  # so that only one shard has a mask
    build_shards(path, shard_indices, {"k": masked_keys, "name": ids.astype(str)})
    shards, deleted_ids = (list_referenced_files(path), ids[((shard_indices == 1) & (ids % 2 == 0)) | (ids == 0)])
    kdstore.update(path, add=POINTS[:9000], columns={"k": ids[:9000], "name": ["new"] * 9000}, delete=deleted_ids)
    assert len(shards - list_referenced_files(path)) == 1
    kdstore.verify(path)
    kdstore.compact(path, memory=memory)
    kdstore.verify(path)
    live_ids = np.setdiff1d(ids[shard_indices >= 0], deleted_ids)
    with kdstore.open(path) as index:
        np.testing.assert_array_equal(index.ids, [*live_ids, *range(SIZE, SIZE + 9000)])
        np.testing.assert_array_equal(index.points(live_ids), POINTS[live_ids])
        assert index.take(live_ids, "k").tolist() == masked_keys[live_ids].tolist()
        assert index.take(live_ids, "name").tolist() == live_ids.astype(str).tolist()


@posix_only
def test_many_segments_need_few_descriptors_and_open_parses_none(tmp_path, python):
    build_shards(tmp_path / "index", np.arange(160) % 80, {})
    assert not any("header" in vars(segment.arrays) for segment in open_snapshot(tmp_path / "index").segments)
    script = """
        import resource, kdstore
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        index = kdstore.open("index")
        kdstore.update("index", delete=[0])
        kdstore.compact("index")
        print(index.count_radius([0, 0], 1000), len(kdstore.open("index")))
    """
    assert python(script) == "160 159"
