"""Copies a file's owner, mode and access control list (ACL) to its replacement, never widening access.

A mode is treated as a POSIX ACL of three entries. Python exposes ACLs only on Linux, as extended attributes.
"""

import contextlib
import errno
import functools
import operator
import os
import stat
import struct
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from ..runtime import filesystem
from . import manifest

type _Key = tuple[int, int]  # an entry's tag, and its user or group id
type _Entries = dict[_Key, int]  # the rwx bits of each entry

_NO_ID = 0xFFFFFFFF
_NAMED_USER, _NAMED_GROUP = 2, 8
_OWNER, _GROUP, _MASK, _OTHER = (1, _NO_ID), (4, _NO_ID), (16, _NO_ID), (32, _NO_ID)
_ACL_HEADER, _ACL_ENTRY = struct.pack("<I", 2), struct.Struct("<HHI")
_POSIX_ACL, _NFS4_ACL = "system.posix_acl_access", "system.nfs4_acl"
_ACCESS_ATTRIBUTES = (_POSIX_ACL, _NFS4_ACL, "security.selinux")


class Permissions(NamedTuple):
    user_id: int
    group_id: int
    entries: _Entries
    opaque_attributes: dict[str, bytes]  # other access controls, which are copied without being parsed

    def compute_mode(self) -> int:
        """Return the widest mode that, without the ACL, grants nobody more than these permissions do."""
        entries = self._apply_mask()
        user_bits = _intersect_bits(bits for (tag, _), bits in entries.items() if tag == _NAMED_USER)
        group_bits = _intersect_bits(bits for (tag, _), bits in entries.items() if tag == _NAMED_GROUP)
        other_bits = entries[_OTHER] & user_bits & group_bits
        return entries[_OWNER] << 6 | (entries[_GROUP] & user_bits) << 3 | other_bits

    def restrict_to(self, limits: Sequence[Permissions]) -> Permissions:
        """Return these permissions, less what any of `limits` denies. The owner keeps its own bits."""
        original = self._apply_mask()
        entries = dict(original)
        for limit in limits:
            for key in entries.keys() - {_OWNER} if limit != self else ():
                entries[key] &= limit._get_guaranteed_bits(self._resolve_key(key))
        if entries == original:
            return self
        attributes = {name: value for name, value in self.opaque_attributes.items() if name != _NFS4_ACL}
        return self._replace(entries=entries, opaque_attributes=attributes)

    def change_owner(self, user_id: int, group_id: int) -> Permissions:
        """Return equivalent permissions for another owner and group. The former ones become named entries."""
        if (user_id, group_id) == (self.user_id, self.group_id):
            return self
        entries = self._apply_mask()
        if user_id != self.user_id:
            entries[_NAMED_USER, self.user_id] = entries[_OWNER]
        if group_id != self.group_id:
            key = (_NAMED_GROUP, self.group_id)
            entries[key] = entries.get(key, 0) | entries[_GROUP]
            entries[_GROUP] = self._get_guaranteed_bits((_NAMED_GROUP, group_id))
        return Permissions(user_id, group_id, entries, self.opaque_attributes)

    def _apply_mask(self) -> _Entries:
        mask = self.entries.get(_MASK, 7)
        return {
            key: bits if key in (_OWNER, _OTHER) else bits & mask for key, bits in self.entries.items() if key != _MASK
        }

    def _resolve_key(self, key: _Key) -> _Key:
        return {_OWNER: (_NAMED_USER, self.user_id), _GROUP: (_NAMED_GROUP, self.group_id)}.get(key, key)

    def _get_guaranteed_bits(self, key: _Key) -> int:
        """Return the bits that every user under `key`, a named entry or `_OTHER`, is guaranteed."""
        entries = {self._resolve_key(key): bits for key, bits in reversed(self._apply_mask().items())}
        if key[0] == _NAMED_USER and key in entries:
            return entries[key]
        entries.pop((_NAMED_USER, self.user_id))  # an owner can grant itself any access
        if key[0] == _NAMED_GROUP and key in entries:
            return entries[key] & _intersect_bits(bits for (tag, _), bits in entries.items() if tag == _NAMED_USER)
        return _intersect_bits(iter(entries.values()))


def _intersect_bits(values: Iterator[int]) -> int:
    return functools.reduce(operator.and_, values, 7)


def read_permissions(file: Path | int) -> Permissions | None:
    """Return the permissions of a path or a descriptor, or None if there is no such file."""
    try:
        status, attributes = os.stat(file), _read_attributes(file)
    except FileNotFoundError:
        return None
    mode = stat.S_IMODE(status.st_mode)
    entries = {_OWNER: mode >> 6 & 7, _GROUP: mode >> 3 & 7, _OTHER: mode & 7}
    if acl := attributes.pop(_POSIX_ACL, None):
        records = _ACL_ENTRY.iter_unpack(acl[len(_ACL_HEADER) :])
        entries = {(tag, entry_id): bits for tag, bits, entry_id in records}
    return Permissions(status.st_uid, status.st_gid, entries, attributes)


def _read_attributes(file: Path | int) -> dict[str, bytes]:
    attributes = {}
    if sys.platform == "linux":
        for name in _ACCESS_ATTRIBUTES:
            with _ignore_unsupported():
                attributes[name] = os.getxattr(file, name)
    return attributes


def read_manifest_permissions(directory: Path) -> Permissions | None:
    """Return the permissions that the files of a directory index share, or None if it is not built yet."""
    if permissions := read_permissions(directory / manifest.FILE_NAME):
        return permissions
    from . import format1_shards

    return read_permissions(directory / format1_shards.MANIFEST_NAME)


def read_index_permissions(path: Path) -> list[Permissions]:
    """Return all the permissions that a reader of the index at `path` must pass. A removed one is private."""
    limits = [read_permissions(path)]
    if (directory := limits[0]) and path.is_dir():  # its search bit gives or denies all access to its files
        entries = {key: 7 * (bits & 1) for key, bits in directory.entries.items()}
        limits = [directory._replace(entries=entries), read_manifest_permissions(path)]
    return [limit or Permissions(-1, -1, {_OWNER: 6, _GROUP: 0, _OTHER: 0}, {}) for limit in limits]


def apply_permissions(permissions: Permissions, descriptor: int) -> None:
    """Give an open file these permissions. What the file system cannot represent is denied."""
    if not hasattr(os, "fchown"):  # on Windows a mode is just the read-only flag, which would stop the rename
        return
    # Only root may change the owner, but a member of the group may keep the group.
    for user_id in (permissions.user_id, -1):
        with contextlib.suppress(OSError):
            os.fchown(descriptor, user_id, permissions.group_id)
            break
    status = os.fstat(descriptor)
    # Without an ACL a former owner, who could grant itself anything, need not narrow the mode.
    mode = permissions.change_owner(permissions.user_id, status.st_gid).compute_mode()
    if sys.platform == "linux":
        with _ignore_unsupported():
            os.removexattr(descriptor, _POSIX_ACL)  # inherited from the directory's default ACL
    with _ignore_unsupported():
        os.fchmod(descriptor, mode)
    if sys.platform == "linux":
        attributes = dict(permissions.opaque_attributes)
        if len(entries := permissions.change_owner(status.st_uid, status.st_gid).entries) > 3:
            attributes[_POSIX_ACL] = _pack_acl(entries)
        for name, value in attributes.items():
            with _ignore_unsupported():
                os.setxattr(descriptor, name, value)


def _pack_acl(entries: _Entries) -> bytes:
    masked_bits = (bits for key, bits in entries.items() if key not in (_OWNER, _OTHER))
    mask = functools.reduce(operator.or_, masked_bits) or entries[_OTHER]  # a mask of 0 disables the ACL
    records = sorted(({_MASK: mask} | entries).items())
    return _ACL_HEADER + b"".join(_ACL_ENTRY.pack(tag, bits, entry_id) for (tag, entry_id), bits in records)


@contextlib.contextmanager
def _ignore_unsupported() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (*filesystem.UNSUPPORTED_ERRNOS, errno.ENODATA):
            raise
