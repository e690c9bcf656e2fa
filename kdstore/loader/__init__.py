"""Bulk loading: turns chunks of rows into a committed index, for builds, updates and merges alike."""
