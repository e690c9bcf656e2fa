"""Numeric kernels in a subset of Python: they read and write flat arrays, and never allocate.

`kdstore.compiler` compiles them to machine code. Interpreted, as `explain` and the tests run them, they give
bit-identical results.
"""
