"""Conversion of lookup keys to the key column's type."""

import itertools
from typing import Any

import numpy as np

from ..store.columns import Values
from ..store.layout import TEXT, Header
from .column_conversion import classify_column_type, convert_column

_INTEGER_RANGES = range(-(2**63), 2**63), range(2**64)  # of int64 and uint64


def convert_keys(header: Header, keys: Any, argument_name: str) -> Values:
    """Convert a flat sequence of keys. One that the key column cannot represent is marked as not valid."""
    if header.key is None:
        raise ValueError(f"{argument_name} needs an index that has a key; build it with `key=`")
    key_type = next(column.type for column in header.columns if column.name == header.key)
    values = _to_values(header.key, key_type, keys)
    if not (is_valid := values.get_validity()).any():
        offsets = np.zeros(len(is_valid) + 1, np.int64) if key_type == TEXT else None
        return Values(key_type, np.zeros(len(is_valid), np.uint8), offsets, is_valid)
    if classify_column_type(str(values.type)) != classify_column_type(key_type):
        raise TypeError(f"the key {header.key!r} holds {key_type}, but {argument_name} was given {values.type}")
    if values.type == key_type:
        return values
    if values.data.dtype.kind == "f":
        _reject_rounded_keys(values, argument_name)
    with np.errstate(invalid="ignore"):
        data = values.data.astype(key_type)
    is_exact = (data.astype(values.data.dtype) == values.data) & ((data < 0) == (values.data < 0))
    return Values(key_type, data, None, is_valid & is_exact)


def flatten_keys(keys: Any) -> tuple[Any, tuple[int, ...]]:
    """Return one key or a collection of keys as a flat sequence, and the original shape."""
    if isinstance(keys, np.ndarray):
        return keys.reshape(-1), keys.shape
    if isinstance(keys, str | bytes) or not hasattr(keys, "__iter__"):
        return [keys.as_py() if hasattr(keys, "as_py") else keys], ()
    flat_keys = keys if hasattr(keys, "__array__") else list(keys)
    return flat_keys, (len(flat_keys),)


def _to_values(name: str, key_type: str, keys: Any) -> Values:
    """Lists of str or int, the usual input of a service, are converted without importing pyarrow."""
    types = {*map(type, keys)} if type(keys) is list else None
    if types == {str}:
        texts = [key.encode(errors="surrogatepass") for key in keys]
        offsets = np.array([0, *itertools.accumulate(map(len, texts))])
        return Values(TEXT, np.frombuffer(b"".join(texts), np.uint8), offsets)
    if types == {int}:
        limits = _INTEGER_RANGES[key_type == "uint64"]
        fits = [key in limits for key in keys]
        data = np.array([key * fit for key, fit in zip(keys, fits)], "int64" if limits.start else "uint64")
        return Values(data.dtype.name, data, None, None if all(fits) else np.array(fits))
    return convert_column(name, keys)


def _reject_rounded_keys(values: Values, argument_name: str) -> None:
    may_be_rounded = np.abs(values.data) >= 2.0 ** (np.finfo(values.data.dtype).nmant + 1)
    if may_be_rounded.any():
        raise ValueError(
            f"{argument_name} was given {values.data[may_be_rounded.argmax()]} as {values.type}, "
            "which may have rounded it to another key; pass integers"
        )
