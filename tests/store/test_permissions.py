"""A write keeps the access that an index grants, and never widens it."""

import errno
import os
import stat
import struct
import sys

import pytest
from platforms import requires_permission_bits

import kdstore

pytestmark = requires_permission_bits
ACCESS_ACL, DEFAULT_ACL = "system.posix_acl_access", "system.posix_acl_default"
TAGS = {"u": (1, 2), "g": (4, 8), "m": (16, 16), "o": (32, 32)}
SHARED_ACL = "u::6 u:1234:6 g::0 m::6 o::0"
COPIES = {
    "save": lambda source, target: kdstore.open(source).save(target, overwrite=True),
    "save view": lambda source, target: kdstore.open(source).subset([1]).save(target, overwrite=True),
    "merge": lambda source, target: kdstore.merge(target, [source, kdstore.open(source)], overwrite=True),
}
each_copy = pytest.mark.parametrize("copy_index", COPIES.values(), ids=list(COPIES))


@pytest.fixture(autouse=True)
def fixed_umask():
    previous = os.umask(0o022)
    yield
    os.umask(previous)


def pack_acl(text):
    entries = (entry.split(":") for entry in text.split())
    return struct.pack("<I", 2) + b"".join(
        struct.pack("<HHi", TAGS[tag][bool(name)], int(bits), int(name or -1)) for tag, name, bits in entries
    )


def set_acl(path, text, attribute=ACCESS_ACL):
    if sys.platform != "linux":
        pytest.skip("needs POSIX ACLs")
    try:
        os.setxattr(path, attribute, pack_acl(text))
    except OSError:
        pytest.skip("the file system has no ACLs")


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def make_call_fail(monkeypatch, function_name, error_number):
    def raise_error(*_):
        raise OSError(error_number, os.strerror(error_number))

    monkeypatch.setattr(os, function_name, raise_error)


@pytest.mark.parametrize("acl", [SHARED_ACL, "u::6 u:1234:0 g::6 g:99:6 m::4 o::4"])
def test_replacing_a_file_keeps_its_acl(path, points, acl):
    set_acl(path, acl)
    for write in (
        lambda: kdstore.update(path, delete=[0]),
        lambda: kdstore.merge(path, [path, path], overwrite=True),
        lambda: kdstore.build(path, points, overwrite=True),
    ):
        write()
        assert os.getxattr(path, ACCESS_ACL) == pack_acl(acl)


def test_new_files_of_a_directory_index_keep_the_acl(tmp_path, rng):
    path = tmp_path / "index"
    kdstore.build(path, rng.random((40_000, 2)), layout="folder").close()
    for file in path.iterdir():
        set_acl(file, SHARED_ACL)
    kdstore.update(path, add=[[0, 0]], delete=range(5000))
    assert [os.getxattr(file, ACCESS_ACL) for file in path.iterdir()] == [pack_acl(SHARED_ACL)] * 4
    kdstore.compact(path)
    assert [os.getxattr(file, ACCESS_ACL) for file in path.iterdir()] == [pack_acl(SHARED_ACL)] * 2


def test_a_default_acl_does_not_widen_an_update_or_a_copy(path):
    path.chmod(0o640)
    set_acl(path.parent, "u::7 u:1234:7 g::5 m::7 o::5", DEFAULT_ACL)
    kdstore.update(path, delete=[0])
    assert (get_mode(path), ACCESS_ACL in os.listxattr(path)) == (0o640, False)
    kdstore.open(path).save(copy := path.with_name("copy.h5"))
    assert os.getxattr(copy, ACCESS_ACL) == pack_acl("u::6 u:1234:0 g::4 m::4 o::0")


def test_an_acl_that_cannot_be_set_grants_the_group_nothing(path, monkeypatch):
    set_acl(path, SHARED_ACL)
    make_call_fail(monkeypatch, "setxattr", errno.EOPNOTSUPP)
    kdstore.update(path, delete=[0])
    assert get_mode(path) == 0o600


def test_an_owner_and_a_group_that_cannot_be_preserved_become_acl_entries(path, monkeypatch):
    set_acl(path, "u::6 u:1234:6 g::4 m::6 o::0")
    if os.geteuid() != 0:
        pytest.skip("only root can change a file's owner")
    os.chown(path, 1000, 2000)
    make_call_fail(monkeypatch, "fchown", errno.EPERM)
    kdstore.update(path, delete=[0])
    assert os.getxattr(path, ACCESS_ACL) == pack_acl("u::6 u:1000:6 u:1234:6 g::0 g:2000:4 m::6 o::0")


def test_a_mode_that_is_narrowed_during_an_update_stays_narrow(path, points):
    def iter_chunks():
        path.chmod(0o600)
        yield points

    columns = {"name": ["a"] * len(points), "rank": range(len(points))}
    kdstore.update(path, add=iter_chunks(), columns=columns)
    assert get_mode(path) == 0o600


@each_copy
@pytest.mark.parametrize("target_exists", [False, True])
@pytest.mark.parametrize(
    ("source_mode", "expected_mode"), [(0o600, 0o600), (0o640, 0o640), (0o444, 0o644), (0o666, 0o644)]
)
def test_a_copy_grants_no_more_than_its_source(path, copy_index, target_exists, source_mode, expected_mode):
    target = path.with_name("copy.h5")
    if target_exists:
        target.touch()
    path.chmod(source_mode)
    copy_index(path, target)
    assert get_mode(target) == expected_mode


@each_copy
def test_a_copy_does_not_give_the_acl_mask_to_the_group(path, copy_index):
    set_acl(path, SHARED_ACL)
    copy_index(path, path.with_name("copy.h5"))
    assert get_mode(path.with_name("copy.h5")) == 0o600


@each_copy
@pytest.mark.parametrize(("name", "mode"), [(".", 0o700), ("kdstore.manifest", 0o600)])
def test_a_copy_of_a_private_directory_index_is_private(tmp_path, points, copy_index, name, mode):
    kdstore.build(tmp_path / "index", points, layout="folder").close()
    (tmp_path / "index" / name).chmod(mode)
    copy_index(tmp_path / "index", tmp_path / "copy.h5")
    assert get_mode(tmp_path / "copy.h5") == 0o600


def test_a_copy_of_a_removed_index_is_private(path):
    with kdstore.open(path) as index:
        path.unlink()
        index.save(path)
    assert get_mode(path) == 0o600
