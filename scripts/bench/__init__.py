"""The implementation of scripts/benchmark.py. Needs Linux, for /proc and CPU affinity."""
