"""How each baseline library builds its tree, with its default leaf size."""

from collections.abc import Callable
from typing import Any

import napf
import pykdtree.kdtree
import scipy.spatial
import sklearn.neighbors

SCIPY, UNBALANCED, SKLEARN, PYKDTREE, NAPF = "SciPy", "SciPy unbalanced", "scikit-learn", "pykdtree", "napf"
BRUTE_FORCE = "scikit-learn brute force"
SCIPY_VARIANTS = (SCIPY, UNBALANCED)
TREE_LIBRARIES = (*SCIPY_VARIANTS, SKLEARN, PYKDTREE, NAPF)

# Each takes the points, a thread count, and library-specific options.
BUILDERS: dict[str, Callable[..., Any]] = {
    SCIPY: lambda points, _, **options: scipy.spatial.cKDTree(points, **options),
    UNBALANCED: lambda points, _, **options: scipy.spatial.cKDTree(
        points, balanced_tree=False, compact_nodes=False, **options
    ),
    SKLEARN: lambda points, _, **options: sklearn.neighbors.KDTree(points, **options),
    PYKDTREE: lambda points, _: pykdtree.kdtree.KDTree(points),
    NAPF: lambda points, threads, **options: napf.KDT(points, nthread=threads, **options),
    BRUTE_FORCE: lambda points, _: sklearn.neighbors.NearestNeighbors(algorithm="brute").fit(points),
}
