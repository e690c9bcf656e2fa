"""The types of what callers pass. Aliases are evaluated lazily, so they can name optional libraries."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Literal, Protocol

from numpy.typing import ArrayLike

if TYPE_CHECKING:
    import pyarrow as pa
    import shapely


class ArrowStream(Protocol):
    def __arrow_c_stream__(self, requested_schema: object = None) -> object: ...


type Tabular = ArrayLike | ArrowStream | Mapping[str, object]
type Points = Tabular | Iterable[object]  # whole, or in chunks
type Columns = Tabular | Sequence[str] | None
type Period = float | Sequence[float | None] | ArrayLike | None
type Keys = ArrayLike | Iterable[str | int]
type PairWeights = ArrayLike | tuple[ArrayLike | None, ArrayLike | None] | None
type JoinInput = Points | str | os.PathLike[str]
type Geometries = shapely.Geometry | Iterable[shapely.Geometry | None]
type ArrowArray = pa.Array
type ArrowTable = pa.Table
type Distance = float | str | ArrayLike  # a number, text such as "5km", or a quantity
type PathLike = str | os.PathLike[str]

type SpaceName = Literal["euclidean", "latlon", "radec"]
type InvalidPolicy = Literal["raise", "skip"]
type Layout = Literal["file", "folder"]
type SplitRule = Literal["variance", "cycle"]
type VoteWeights = Literal["uniform", "distance"]
type DensityKernelName = Literal["gaussian", "tophat", "epanechnikov", "exponential", "linear", "cosine"]
type Operator = Literal["==", "!=", "<", "<=", ">", ">=", "in", "not in", "is", "is not"]
