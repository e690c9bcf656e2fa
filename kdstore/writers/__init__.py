"""Writes search results as CSV, JSON Lines, Parquet or an aligned table.

This module imports nothing, so that `control_characters` loads without pyarrow.
"""
