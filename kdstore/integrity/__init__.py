"""Checksums and invariants behind `verify`."""
