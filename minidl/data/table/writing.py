"""A user's table written back with predictions, so that a spreadsheet opens it rightly and runs none of its text."""

import csv
import datetime
import io
import itertools
import math
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from minidl.core.tensor_file import save_file
from minidl.data.dataset import Records
from minidl.data.table.layout import Sheet, name_key
from minidl.data.table.rows import Rows
from minidl.data.table.values import Reader
from minidl.support.errors import FileError

WORKBOOK_ROWS, WORKBOOK_COLUMNS = 2**20, 2**14
_ROWS_AT_ONCE = 4096
_FORMULA = re.compile(r"[\t\r]|\s*[-+=@＝＋－＠]")
_NUMBER_OR_SIGN = re.compile(r"\s*+[-+]?[$€£]?([\d.,']|\s(?=\d{3}\b))*+([eE][-+]?\d+)?\s*+[%€]?\s*+")


class _Table(NamedTuple):
    """The user's columns as `texts`, and as `typed` values if the file had them, and then the `added` ones."""

    names: list[str]
    texts: list[pa.Array]
    typed: Sequence[Any] | None
    added: list[list[Any]]
    separator: str
    decimal: str

    def rows(self, own: Sequence[Any]) -> Iterator[tuple[Any, ...]]:
        """Yield each row: its cells in the columns `own`, and then in the added ones."""
        for start in range(0, len(self.added[0]), _ROWS_AT_ONCE):
            parts = (column[start : start + _ROWS_AT_ONCE] for column in (*own, *self.added))
            yield from zip(*(part.to_pylist() if isinstance(part, pa.Array) else part for part in parts), strict=True)


def write(out: Path, added: Mapping[str, Sequence[Any]], source: Records | None) -> None:
    """Write the table that `source` came from with the `added` columns, in the format that `out`'s suffix names."""
    suffix = out.suffix.lower()
    table = _joined(added, source if isinstance(source, Rows) else None)
    if suffix == ".xlsx":
        from xlsxwriter.exceptions import FileCreateError

        try:
            data = _as_workbook(table, out)
        except (OSError, FileCreateError) as error:
            raise FileError(f"cannot make {out} ({error}). Make room in {tempfile.gettempdir()}.") from None
    else:
        data = _as_parquet(table) if suffix == ".parquet" else _as_csv(table, suffix)
    with suppress(OSError):  # Saving will say what is wrong.
        out.parent.mkdir(parents=True, exist_ok=True)
    save_file(out, data)


def _joined(added: Mapping[str, Sequence[Any]], source: Rows | None) -> _Table:
    """Return the user's table with the added columns. A row that is no sample keeps its place, and gets empty cells."""
    columns = [[_plain(value) for value in column] for column in added.values()]
    if source is None:
        return _Table(list(added), [], None, columns, ",", ".")
    sheet = source.sheet
    samples = np.full(len(sheet), -1)
    samples[source.positions] = np.arange(len(source.positions))
    columns = [[None if n < 0 else column[n] for n in samples.tolist()] for column in columns]
    names = [*sheet.names, *_distinct(list(added), sheet.names)]
    return _Table(names, sheet.columns, sheet.typed, columns, sheet.separator, _decimal_mark(sheet))


def _plain(value: Any) -> Any:
    """Return a value in Python's own type. A float32 keeps its short form, and NaN is an empty cell."""
    if isinstance(value, np.generic):
        value = float(str(value)) if isinstance(value, np.floating) else value.item()
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _distinct(names: list[str], taken: Sequence[str]) -> list[str]:
    """Return the names, with a number after any that is already in use."""
    used, distinct = set(map(name_key, taken)), []
    for name in names:
        candidate, count = name, 1
        while name_key(candidate) in used:
            candidate = f"{name} {(count := count + 1)}"
        used.add(name_key(candidate))
        distinct.append(candidate)
    return distinct


def _decimal_mark(sheet: Sheet) -> str:
    marks = Reader(sheet, np.arange(len(sheet)), strict=False).decimal_marks
    return "," if marks == {","} or (not marks and sheet.separator == ";") else "."


def _as_csv(table: _Table, suffix: str) -> bytes:
    """Return a CSV file. A byte-order mark tells Excel that it is UTF-8, and an apostrophe stops a formula."""

    def written(value: Any) -> Any:
        if isinstance(value, float):
            return repr(value).replace(".", table.decimal)
        is_formula = isinstance(value, str) and _FORMULA.match(value) and not _NUMBER_OR_SIGN.fullmatch(value)
        return f"'{value}" if is_formula else value

    separator = "\t" if suffix == ".tsv" else ";" if table.separator == ";" or table.decimal == "," else ","
    file = io.TextIOWrapper(buffer := io.BytesIO(), "utf-8-sig", errors="backslashreplace", newline="")
    writer = csv.writer(file, delimiter=separator)
    writer.writerow(map(written, table.names))
    writer.writerows(map(written, row) for row in table.rows(table.texts))
    file.flush()
    return buffer.getvalue()


def _as_workbook(table: _Table, out: Path) -> bytes:
    """Return an .xlsx file, in which every text is stored as a string, and so is never a formula."""
    import xlsxwriter

    if len(table.added[0]) >= WORKBOOK_ROWS or len(table.names) > WORKBOOK_COLUMNS:
        raise FileError(f"{out} would have more rows or columns than a workbook holds. Write a .csv or .parquet file.")
    # Only what is plainly a number becomes one: 007 and a serial number of 16 digits would be changed by it.
    number = re.compile(rf"-?(0|[1-9]\d{{0,14}})([{table.decimal}]\d+)?([eE][-+]\d\d)?")
    untyped = len(table.texts) if table.typed is None else 0
    with xlsxwriter.Workbook(buffer := io.BytesIO(), {"constant_memory": True, "remove_timezone": True}) as book:
        sheet = book.add_worksheet()
        shown_as = {datetime.datetime: "yyyy-mm-dd hh:mm:ss", datetime.date: "yyyy-mm-dd", datetime.time: "hh:mm:ss"}
        formats = {kind: book.add_format({"num_format": shown}) for kind, shown in shown_as.items()}
        sheet.freeze_panes(1, 0)
        sheet.set_column(0, len(table.names) - 1, 18)
        rows = table.rows(table.texts if table.typed is None else table.typed)
        for row, values in enumerate(itertools.chain([table.names], rows)):
            for column, value in enumerate(map(_plain, values)):
                if row and column < untyped and number.fullmatch(value.strip()):
                    value = float(value.replace(",", "."))
                if isinstance(value, datetime.date) and value.year < 1900:  # A workbook has no earlier dates.
                    value = str(value)
                kind = next((kind for kind in formats if isinstance(value, kind)), None)
                if kind or isinstance(value, float) or (isinstance(value, int) and abs(value) < 10**15):
                    sheet.write(row, column, value, formats[kind] if kind else None)
                elif value not in (None, "") and sheet.write_string(row, column, _encodable(str(value))):
                    raise FileError(f"row {row + 1} has a text too long for a workbook. Write a .csv or .parquet file.")
    return buffer.getvalue()


def _encodable(text: str) -> str:
    """Return a text with escapes for any bytes that are no text, as a file's name may hold."""
    return text.encode(errors="backslashreplace").decode()


def _as_parquet(table: _Table) -> bytes:
    from pyarrow import parquet

    is_arrow = table.typed is not None and all(isinstance(column, pa.Array) for column in table.typed)
    added = [pa.array([_encodable(x) if isinstance(x, str) else x for x in column]) for column in table.added]
    own = table.typed if table.typed and is_arrow else table.texts
    parquet.write_table(pa.table([*own, *added], _distinct(table.names, [])), buffer := io.BytesIO())
    return buffer.getvalue()
