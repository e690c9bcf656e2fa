"""A persistent, memory-mapped kd-tree with exact searches."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .api import build, compact, merge, update, verify
    from .errors import IndexFileError, StaleIndexError
    from .index import Index
    from .kernels.id_mapping import MISSING
    from .opening import open
    from .readers import read_points
    from .results import (
        Covariances,
        Neighbours,
        Nodes,
        OwnNeighbours,
        Pairs,
        RadiusHits,
        RegionHits,
        Step,
        UpdateReport,
    )

__all__ = [
    "MISSING",
    "Covariances",
    "Index",
    "IndexFileError",
    "Neighbours",
    "Nodes",
    "OwnNeighbours",
    "Pairs",
    "RadiusHits",
    "RegionHits",
    "StaleIndexError",
    "Step",
    "UpdateReport",
    "build",
    "compact",
    "merge",
    "open",
    "read_points",
    "update",
    "verify",
]
_MODULE_BY_NAME = {  # the other names are in .results
    **dict.fromkeys(("IndexFileError", "StaleIndexError"), ".errors"),
    **dict.fromkeys(("build", "compact", "merge", "update", "verify"), ".api"),
    "Index": ".index",
    "open": ".opening",
    "MISSING": ".kernels.id_mapping",
    "read_points": ".readers",
}

if not TYPE_CHECKING:  # a type checker that saw __getattr__ would accept any misspelled name

    def __getattr__(name: str) -> object:
        """Import lazily, so that a reader never loads the writer, and the compiler loads neither."""
        if name not in __all__:
            raise AttributeError(f"module 'kdstore' has no attribute {name!r}")
        module = importlib.import_module(_MODULE_BY_NAME.get(name, ".results"), __name__)
        return globals().setdefault(name, getattr(module, name))


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
