"""Tables: CSV files, workbooks, Parquet files and data frames, as samples, and with predictions written back.

Reading and writing need Arrow, which is slow to load, so those modules are imported only once a table is used.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from minidl.data.dataset import Found, Reading, Records
from minidl.data.table.suffixes import WRITTEN, check_destination, is_frame, is_table

__all__ = ["WRITTEN", "check_destination", "is_frame", "is_table", "read_table", "write_predictions"]


def read_table(source: Any, reading: Reading) -> Found:
    """Return the samples in a table's file, or in a data frame."""
    from minidl.data.table import samples

    return samples.read(source, reading)


def write_predictions(out: Path, added: Mapping[str, Sequence[Any]], source: Records | None) -> None:
    """Write the table that `source` came from, as it was, with the `added` columns. None is an empty cell."""
    from minidl.data.table import writing

    check_destination(out)
    writing.write(out, added, source)
