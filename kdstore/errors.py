"""The errors that are specific to index files."""


class IndexFileError(Exception):
    """The file is damaged, is not a kdstore index, or has a newer format."""


class StaleIndexError(IndexFileError):
    """The file no longer contains the build that was opened, pickled or being updated."""
