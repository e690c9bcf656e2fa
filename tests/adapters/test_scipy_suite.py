"""SciPy's own kd-tree tests, loaded from the installed package with its two classes replaced by kdstore's."""

import runpy
import warnings
from pathlib import Path
from unittest import mock

import pytest
import scipy.spatial

from kdstore.scipy import KDTree, cKDTree

NEED_PRIVATE_NODES = {
    "test_ckdtree_view": "walks cKDTreeNode objects",
    "test_kdtree_comparisons": "constructs KDTree.node objects",
    "test_kdtree_duplicated_inputs": "expects SciPy's exact nodes for duplicated points",
    "test_kdtree_tree_access": "walks KDTree.innernode and KDTree.leafnode objects",
    "test_kdtree_weights": "calls _build_weights, which sums over SciPy's nodes",
    "test_multithreaded_tree_access": "walks the same objects on several threads",
}

with mock.patch.multiple(scipy.spatial, KDTree=KDTree, cKDTree=cKDTree), warnings.catch_warnings():
    warnings.simplefilter("ignore", pytest.PytestUnknownMarkWarning)  # marks from SciPy's own plugins
    suite = runpy.run_path(str(Path(scipy.spatial.__file__).parent / "tests" / "test_kdtree.py"))

for name, reason in NEED_PRIVATE_NODES.items():
    if name in suite:  # each release of SciPy has tests of its own
        expected = pytest.mark.xfail(reason=reason, strict=True, raises=(AttributeError, AssertionError))
        suite[name] = expected(suite[name])

globals().update({name: item for name, item in suite.items() if name.startswith(("test", "Test"))})
kdtree_type = suite["kdtree_type"]


def test_suite_uses_kdstore_classes_and_scipy_is_restored():
    assert (suite["KDTree"], suite["cKDTree"]) == (KDTree, cKDTree)
    assert scipy.spatial.KDTree is not KDTree
