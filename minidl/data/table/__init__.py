"""Tables: CSV files, workbooks, Parquet files and data frames, as samples, and with predictions written back.

The modules in this package import Arrow, which is slow to load, so they are imported only once a table is used.
"""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from minidl.data.dataset import Found, Reading, Records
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


def read_table(source: Any, reading: Reading) -> Found:
    """Return the samples in a table's file, or in a data frame."""
    from minidl.data.table import samples

    return samples.read(source, reading)


def check_destination(out: Path, inputs: Iterable[str | os.PathLike[str]] = ()) -> None:
    """Refuse a path that predictions cannot be written to, or at which they would replace one of the `inputs`."""
    if out.suffix.lower() not in WRITTEN:
        raise ArgumentError(f"the name of a file of predictions ends in {', '.join(WRITTEN)}, but got {out}.")
    if out.exists() and any(os.path.exists(path) and out.samefile(path) for path in inputs):
        raise ArgumentError(f"{out} is also an input, and would be replaced. Give the predictions another name.")


def write_predictions(out: Path, added: Mapping[str, Sequence[Any]], source: Records | None) -> None:
    """Write the table that `source` came from, as it was, with the `added` columns. None is an empty cell."""
    from minidl.data.table import writing

    check_destination(out)
    writing.write(out, added, source)
