"""Converts a caller's keys to the type of the key column, and looks up their ids."""

import itertools
from typing import TYPE_CHECKING

import numpy as np

from ..inputs.keys import convert_keys, flatten_keys
from ..kernels.id_mapping import MISSING
from ..store import key_index
from ..store.layout import Array
from ..store.snapshot import Snapshot

if TYPE_CHECKING:
    from ..type_aliases import Keys


def find_ids(snapshot: Snapshot, keys: Keys) -> Array:
    flat_keys, shape = flatten_keys(keys)
    return key_index.find_ids(snapshot, convert_keys(snapshot.header, flat_keys, "find")).reshape(shape)[()]


def require_ids(snapshot: Snapshot, keys: Keys, argument_name: str) -> Array:
    """Return flat ids. Raises KeyError for a key that no point has."""
    flat_keys = flatten_keys(keys)[0]
    ids = key_index.find_ids(snapshot, convert_keys(snapshot.header, flat_keys, argument_name))
    if len(unknown_indices := np.flatnonzero(ids == MISSING)):
        key = next(itertools.islice(flat_keys, int(unknown_indices[0]), None))
        key = key.as_py() if hasattr(key, "as_py") else key.item() if isinstance(key, np.generic) else key
        raise KeyError(f"the index has no point whose {snapshot.header.key!r} is {key!r}; check {argument_name}")
    return ids
