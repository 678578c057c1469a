"""The kinds of table that are read and written, told apart without importing Arrow."""

import os
from collections.abc import Iterable
from pathlib import Path

from minidl.support.errors import ArgumentError

TEXTS = (".csv", ".tsv", ".txt")
WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
PARQUET = (".parquet", ".pq")
SUFFIXES = (*TEXTS, *(f"{suffix}.gz" for suffix in TEXTS), *WORKBOOKS, *PARQUET)
WRITTEN = (".csv", ".tsv", ".xlsx", ".parquet")


def is_table(path: str | os.PathLike[str]) -> bool:
    """Whether a file's name is that of a table."""
    return os.fspath(path).lower().endswith(SUFFIXES)


def is_frame(source: object) -> bool:
    """Whether something is a table in memory, as those of pandas, Polars and Arrow are."""
    return hasattr(source, "__arrow_c_stream__") and hasattr(source, "columns")


def check_destination(out: Path, inputs: Iterable[str | os.PathLike[str]] = ()) -> None:
    """Refuse a path that predictions cannot be written to, or at which they would replace one of the `inputs`."""
    if out.suffix.lower() not in WRITTEN:
        raise ArgumentError(f"the name of a file of predictions ends in {', '.join(WRITTEN)}, but got {out}.")
    if out.exists() and any(os.path.exists(path) and out.samefile(path) for path in inputs):
        raise ArgumentError(
            f"{out} is an input or the training data, and would be replaced. Give the predictions another name."
        )
    if out.exists() and not os.access(out, os.W_OK):  # Saving replaces a file, which its mode would not prevent.
        raise ArgumentError(f"{out} is read-only. Give the predictions another name.")
