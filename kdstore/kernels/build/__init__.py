"""Kernels that build a tree from points."""
