"""The named tuples that searches and updates return."""

from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

type FloatArray = NDArray[np.float64]
type IntArray = NDArray[np.int64]
type StepAction = Literal["enter", "scan", "prune"]


class Neighbours(NamedTuple):
    """The k nearest points to each query. Both arrays have the shape (..., k)."""

    distances: FloatArray
    ids: IntArray


class OwnNeighbours(NamedTuple):
    """Row i of `distances` and `ids` holds the neighbours of the point `own_ids[i]`."""

    own_ids: IntArray
    distances: FloatArray
    ids: IntArray


class RadiusHits(NamedTuple):
    """Flat results: those of query j are at `offsets[j]:offsets[j + 1]`."""

    distances: FloatArray
    ids: IntArray
    offsets: IntArray


class RegionHits(NamedTuple):
    """Flat results: the ids in region j are `ids[offsets[j]:offsets[j + 1]]`."""

    ids: IntArray
    offsets: IntArray


class Pairs(NamedTuple):
    """The ids of the two points of each pair, and their distance."""

    i: IntArray
    j: IntArray
    distances: FloatArray


class Covariances(NamedTuple):
    """Each neighbourhood's point count, mean and covariance matrix."""

    counts: IntArray
    means: FloatArray
    matrices: FloatArray


class Nodes(NamedTuple):
    """The bounding boxes, point counts and splitting planes of nodes. Leaves have no `axes` or `cuts`."""

    lows: FloatArray
    highs: FloatArray
    counts: IntArray
    axes: IntArray | None
    cuts: FloatArray | None


class Step(NamedTuple):
    """One step of a search. `best_distance` is the bound on the k-th distance at that moment."""

    action: StepAction
    level: int
    node: int
    box_distance: float
    best_distance: float
    reason: str


class UpdateReport(NamedTuple):
    """The ids that an update added, and its row counts. `replaced` rows are not counted in `deleted`."""

    added: IntArray
    deleted: int = 0
    replaced: int = 0
    skipped: int = 0
