"""Listing the files of a partitioned Parquet dataset."""

import os
import re
from pathlib import Path

import pyarrow as pa
import pyarrow.dataset

# These formats keep replaced and uncommitted rows in their files. Only their logs identify current rows.
_TRANSACTION_LOGS = {
    "a Delta table": "_delta_log",
    "an Iceberg table": "metadata/*.metadata.json*",
    "a Hudi table": ".hoodie",
    "a Paimon table": "snapshot/snapshot-*",
    "the output of a Spark stream": "_spark_metadata",
}
_IGNORED_PREFIXES = ("_", ".")  # of marker files and temporary files
_TABLE_SUBDIRECTORY = re.compile(r"data|bucket-\d+|.+=.*")


def list_dataset_files(directory: Path) -> list[Path]:
    """Return the files that `pyarrow.dataset` finds, in natural order: part 2 before part 10."""
    _require_plain_directories(directory)
    # Given a schema, Arrow only lists the files. An absolute path with a colon is never taken for a URL.
    root = directory.absolute()
    dataset = pyarrow.dataset.dataset(root, pa.schema([]), "parquet", ignore_prefixes=list(_IGNORED_PREFIXES))
    files = (directory / Path(file).relative_to(root) for file in dataset.files)
    return sorted(files, key=lambda file: re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(file)))


def _require_plain_directories(directory: Path) -> None:
    """Reject the directories that `pyarrow.dataset` would silently misread."""
    ancestor = directory.resolve()
    while _TABLE_SUBDIRECTORY.fullmatch(ancestor.name):
        ancestor = ancestor.parent
        _require_no_transaction_log(ancestor)
    visited: dict[str, str] = {}
    for current, subdirectories, files in os.walk(directory, followlinks=True):
        if (first_visit := visited.setdefault(os.path.realpath(current), current)) != current:
            raise ValueError(f"{current} and {first_visit} are one directory, so rows would repeat; remove the link")
        _require_no_transaction_log(Path(current))
        subdirectories[:] = [name for name in subdirectories if not name.startswith(_IGNORED_PREFIXES)]
        for link in (os.path.join(current, name) for name in files if not name.startswith(_IGNORED_PREFIXES)):
            if not os.path.exists(link):
                raise ValueError(f"{link} is a broken link; restore its target or remove the link")


def _require_no_transaction_log(directory: Path) -> None:
    for description, pattern in _TRANSACTION_LOGS.items():
        if any(directory.glob(pattern)):
            raise ValueError(
                f"{directory} is {description}, whose files also hold rows that are not current; "
                "export it to plain Parquet with its own tools"
            )
