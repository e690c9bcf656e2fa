"""One open segment, and the state that all of its views share."""

import math
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from .. import inputs
from ..compiler import get_kernel
from ..kernels.array_types import EMPTY_FLOAT64
from ..kernels.search.metrics import MAX_SCORE, Metric, compute_max_score, compute_max_scores
from ..kernels.search.traversal import ScoreLimits
from ..kernels.simd import LANES
from ..runtime import threads
from ..spaces import make_space
from ..store.layout import Array, Header
from ..store.snapshot import Segment

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

NO_LIMITS = ScoreLimits(MAX_SCORE, EMPTY_FLOAT64)
new_tuple = tuple.__new__  # constructs a NamedTuple in half the time, which matters to small searches


class SegmentReader:
    def __init__(self, segment: Segment, index_header: Header) -> None:
        self.arrays = arrays = segment.arrays
        self.header, self.id_map = arrays.header, segment.create_id_map()
        self.space = make_space(self.header.space, self.header.dims, self.header.period)
        # A manifest also has the units that were first declared after this segment was written.
        self.index_header = index_header
        self.converter = inputs.Door(self.space, index_header.names, index_header.crs, index_header.coordinate_units)
        # The file's signature is compared with its value at the last check.
        self.read_signature, self.checked_signature = arrays.get_signature_reader(), b""
        self.visited_leaves = EMPTY_FLOAT64  # by the last small search on any thread; a hint for lookups
        self.column_cache: dict[object, Any] = {}  # what other modules have derived from the columns
        self.scratch_pool: list[Array] = []  # of `single_query`
        self.point_shapes = ((self.space.dims,), (1, self.space.dims))
        self._metrics: dict[float, Metric] = {}

    @cached_property
    def extent(self) -> Array:
        """The lows and highs of all points on the tree's axes, flat, and padded by one SIMD vector."""
        return np.append(self.arrays.get_extent()[:, : self.space.tree_dims], np.zeros(LANES))

    @cached_property
    def scale(self) -> float:
        """A power of two that scales the extent to about 2**20, so that scores fit in float32."""
        width = float(np.diff(self.extent[:-LANES].reshape(2, -1), axis=0).max())
        return math.ldexp(1, min(max(20 - math.frexp(width)[1], -480), 480))

    @cached_property
    def default_metric(self) -> Metric:
        return self.get_metric(2)

    def get_metric(self, p: float) -> Metric:
        return self._metrics.get(p) or self._metrics.setdefault(p, self.space.make_metric(p))

    def make_limits(
        self, metric: Metric, distance: ArrayLike, shape: tuple[int, ...], argument_name: str, workers: int = 1
    ) -> ScoreLimits:
        """Convert an inclusive `distance`, or one per query of a batch of `shape`, to scores."""
        if type(distance) is not float:
            if distance is None:
                raise TypeError(f"{argument_name} must be a number, or one per query, not None")
            distances = self.converter.distances(distance, f"values of {argument_name}")
            if distances.shape not in ((), shape):
                raise ValueError(
                    f"{argument_name} must be one number, or one per query of shape {shape}, not {distances.shape}"
                )
            if distances.shape:
                return ScoreLimits(MAX_SCORE, self.compute_scores(metric, distances, argument_name, workers))
            distance = float(distances)
        if not distance >= 0:
            raise ValueError(f"{argument_name} must be zero or more, not {distance}")
        return new_tuple(ScoreLimits, (get_kernel(compute_max_score)(metric, distance), EMPTY_FLOAT64))

    def compute_scores(self, metric: Metric, distances: Array, argument_name: str, workers: int) -> Array:
        """Return the maximum score of each distance, flat."""
        distances = np.require(distances, np.float64, ["C", "A"]).reshape(-1)
        if not (is_valid := distances >= 0).all():
            raise ValueError(f"{argument_name} must be zero or more, not {distances[is_valid.argmin()]}")
        scores, kernel = np.empty(len(distances)), get_kernel(compute_max_scores)
        threads.run_kernel_in_slices(kernel, (metric, distances, scores), len(scores), workers, 4096)
        return scores
