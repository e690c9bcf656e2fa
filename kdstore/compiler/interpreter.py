"""Runs a kernel as ordinary Python, for `explain` and for tests. An out-of-bounds read then raises."""

from collections.abc import Callable
from typing import Any

import numpy as np


def make_interpreted_kernel(kernel: Callable[..., Any]) -> Callable[..., Any]:
    def run(*arguments: Any) -> Any:
        with np.errstate(all="ignore"):
            return kernel(*map(_flatten_arrays, arguments))

    return run


def _flatten_arrays(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple.__new__(type(value), map(_flatten_arrays, value))
    return value.reshape(-1) if isinstance(value, np.ndarray) else value
