"""Compiles the kernels ahead of time, when the package is built, and loads the libraries.

An installed package runs only `library_loader` and `cpu_features`. The build starts at `aot_build`, and needs
numba.
"""

from .library_loader import get_kernel

__all__ = ["get_kernel"]
