"""From a CSV file, a workbook, a Parquet file or a data frame to a Sheet of texts."""

import csv
import datetime
import gzip
import io
import itertools
import warnings
import zipfile
import zlib
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from minidl.data.table.cells import is_gap
from minidl.data.table.layout import SURVEYED, Header, Sheet, find_header, is_number, sheet_below
from minidl.data.table.suffixes import PARQUET, WORKBOOKS
from minidl.support.errors import FileError
from minidl.support.sizes import format_bytes
from minidl.support.text import decoded, listed

LARGEST_BYTES = 2**32  # This holds for a file once it is unpacked.
MOST_CELLS = 2**29
MOST_COLUMNS = 2**16
MOST_LINES_READ_AGAIN = 10**6  # An open quote sends the reader back, which must not happen over and over.
_SEPARATORS = "\t;|,"
_TEXT = pa.large_string()


def read_sheet(path: Path, wanted: Collection[str]) -> Sheet:
    """Return the table in a file. Its header is the row that has most of the `wanted` names."""
    suffix = path.suffix.lower()
    try:
        _require_size(path, path.stat().st_size)
        if suffix in PARQUET:
            return _read_parquet(path)
        return _read_workbook(path, wanted) if suffix in WORKBOOKS else _read_csv(path, wanted)
    except (OSError, EOFError, zlib.error, zipfile.BadZipFile, csv.Error, pa.ArrowException) as error:
        reason = str(getattr(error, "strerror", None) or error).rstrip(".")
        raise FileError(f"cannot read {path}: {reason}. Check its path, or save it again.") from None


def sheet_of_frame(frame: Any, origin: str) -> Sheet:
    """Return the table in anything that Arrow can take, such as a data frame of pandas or Polars."""
    try:
        table = pa.table(frame)
    except (pa.ArrowException, ValueError) as error:
        raise FileError(f"cannot read {origin}: {error}. Give each column one name and one type.") from None
    _require_cells(origin, *table.shape)
    typed = [column.combine_chunks() for column in table.columns]
    numbers = np.arange(1, len(table) + 1)
    return Sheet(origin, table.column_names, list(map(_texts_of_column, typed)), numbers, typed=typed)


def _require_size(path: Path, size: int) -> None:
    if size > LARGEST_BYTES:
        raise FileError(f"{path} holds more than the limit of {format_bytes(LARGEST_BYTES)} for a table. Cut it down.")


def _require_cells(origin: object, rows: int, columns: int) -> None:
    if columns > MOST_COLUMNS or rows * columns > MOST_CELLS:
        raise FileError(
            f"{origin} reaches {rows:,} rows and {columns:,} columns, but the limits are {MOST_COLUMNS:,} columns and "
            f"{MOST_CELLS:,} cells. Cut it down, and delete any stray cell far from the rest."
        )


def _gathered(rows: Iterable[Sequence[str]], origin: object) -> pa.Array:
    """Return the rows as one Arrow array of lists. Only a few at a time are held as Python's far larger strings."""
    rows, batches, count, width = iter(rows), [], 0, 0
    while batch := list(itertools.islice(rows, 256)):
        count, width = count + len(batch), max(width, *map(len, batch))
        _require_cells(origin, count, width)
        batches.append(pa.array(batch, pa.large_list(_TEXT)))
    return pa.concat_arrays(batches)


def _read_csv(path: Path, wanted: Collection[str]) -> Sheet:
    """Return the table in a text file, split by the separator that gives the best header."""
    data, origin = _as_utf_8(path)

    def rows(separator: str, faults: dict[int, str]) -> Iterator[list[str]]:
        return _split(io.TextIOWrapper(io.BytesIO(data), "utf-8", newline=""), separator, faults)

    def header_by(separator: str) -> Header:
        start = list(itertools.islice(rows(separator, {}), SURVEYED))
        if separator != " ":  # Spaces may be those of long texts.
            _require_cells(path, len(start), max(map(len, start), default=0))
        return find_header(start, wanted)

    headers = {separator: header_by(separator) for separator in _SEPARATORS}
    separator = max(headers, key=lambda each: headers[each].merit)
    header, faults = headers[separator], dict[int, str]()
    # Spaces also stand inside cells, so they count only where nothing else does, and all rows agree.
    if len(header.names) == 1 and (spaced := header_by(" ")).hits > header.hits and spaced.agreement == 1:
        separator, header = " ", spaced
    if not header.names:
        raise FileError(f"{path} is empty. Give a table with a header, and a row for each sample.")
    if "\0" in "".join(header.names):
        raise FileError(f"{path} has zero bytes in its header, and so is no CSV file. Save it as 'CSV UTF-8'.")
    gathered = _gathered(rows(separator, faults), path)
    return sheet_below(header, gathered, origin, separator if len(header.names) > 1 else ",", faults)


def _as_utf_8(path: Path) -> tuple[bytes, str]:
    """Return a file's text in the form that takes the least memory to read line by line, and its name for messages."""
    found = decoded(_unpacked(path) if path.suffix.lower() == ".gz" else path.read_bytes())
    if found is None:
        raise FileError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252. Save it as 'CSV UTF-8'.")
    return found.text.encode(), str(path) + " (not UTF-8, so read as Windows-1252)" * found.is_assumed


def _unpacked(path: Path) -> bytes:
    """Return a gzipped file's content. It is measured first, so that one past the limit does not fill the memory."""
    with gzip.open(path) as file:
        _require_size(path, file.seek(LARGEST_BYTES + 1))
        file.seek(0)
        return file.read()


def _split(file: Iterator[str], separator: str, faults: dict[int, str]) -> Iterator[list[str]]:
    """Yield each row's cells. A row whose quotes are broken is noted in `faults`, and spoils no row after it."""
    taken: list[str] = []  # These lines make up the row that is being read.
    returned: deque[str] = deque()

    def lines() -> Iterator[str]:
        while line := returned.popleft() if returned else next(file, ""):
            taken.append(line)
            yield line

    count = read_again = 0
    while True:
        try:
            for row in csv.reader(lines(), delimiter=separator, skipinitialspace=True, strict=True):
                if len(taken) > 1 and _are_rows(taken, separator, len(row)):
                    raise csv.Error("two stray quotes enclose whole rows")
                yield row
                count += 1
                taken.clear()
            return
        except csv.Error as error:
            too_long = "field limit" in str(error) and len(taken) == 1
            first = taken[0].rstrip("\r\n")
            if (read_again := read_again + len(taken) - 1) > MOST_LINES_READ_AGAIN + 10 * count:
                raise csv.Error(f"many rows, such as row {count + 1}, have a quote that is not closed") from None
            returned.extendleft(reversed(taken[1:]))
            taken.clear()
            if too_long:
                faults[count] = f"has a cell of more than {csv.field_size_limit():,} characters"
            elif first.count('"') % 2:
                faults[count] = "has a quote that is not closed"
            # Text after a closing quote, as in `"a" ,b`, does no harm.
            lenient = csv.reader([first], delimiter=separator, skipinitialspace=True)
            yield first.split(separator) if count in faults or len(first) > csv.field_size_limit() else next(lenient)
            count += 1


def _are_rows(lines: list[str], separator: str, width: int) -> bool:
    """Return whether the lines of a quoted cell are whole rows, as they are between two ditto or inch marks."""
    if width < 3 or any(line.count(separator) != width - 1 for line in lines if line.strip()):
        return False
    pairs = zip(lines[0].split(separator), lines[-1].split(separator), strict=True)
    numbers = [sum(map(is_number, pair)) for pair in pairs if not any('"' in cell or is_gap(cell) for cell in pair)]
    return 2 in numbers and 1 not in numbers  # The first and the last line have their numbers in the same columns.


def _read_workbook(path: Path, wanted: Collection[str]) -> Sheet:
    """Return the table on the first visible sheet that has most of the `wanted` names."""
    from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            _require_size(path, sum(entry.file_size for entry in archive.infolist()))
    found: dict[str, Header] = {}
    try:
        with path.open("rb") as file, CalamineWorkbook.from_filelike(file) as book:
            sheets = {
                each.name: book.get_sheet_by_name(each.name, load_merged_cells=False)
                for each in book.sheets_metadata
                if each.typ == SheetTypeEnum.WorkSheet and each.visible == SheetVisibleEnum.Visible
            }
    except CalamineError as error:
        raise FileError(
            f"{path} cannot be read as a workbook: {error}. Save it again, with no password and no stray cell far from "
            "the rest."
        ) from None
    for name, sheet in sheets.items():
        _require_cells(path, sheet.total_height, sheet.total_width)
        start = sheet.to_python(skip_empty_area=False, nrows=SURVEYED)
        if (header := find_header([list(map(_text_of_cell, row)) for row in start], wanted)).names:
            found[name] = header
    if not found:
        raise FileError(f"{path} is empty. Give a table with a header, and a row for each sample.")
    name = max(found, key=lambda each: (found[each].hits, len(found[each].names) > 1))
    if alike := [other for other in found if other != name and found[other].hits == found[name].hits > 0]:
        warnings.warn(f"only the sheet {name!r} of {path} is read, and not {listed(alike)}.", stacklevel=2)
    values = sheets[name].to_python(skip_empty_area=False)
    rows = _gathered((list(map(_text_of_cell, row)) for row in values), path)
    origin = f"{path} (sheet {name!r})" if len(found) > 1 else str(path)
    return sheet_below(found[name], rows, origin, typed=np.array(values, object))


def _text_of_cell(value: Any) -> str:
    if isinstance(value, float):
        return repr(value).removesuffix(".0")
    if isinstance(value, datetime.timedelta):
        minutes, seconds = divmod(round(value.total_seconds()), 60)
        return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"
    return str(value).upper() if isinstance(value, bool) else str(value)


def _read_parquet(path: Path) -> Sheet:
    from pyarrow import parquet

    with parquet.ParquetFile(path) as file:
        metadata = file.metadata
        _require_cells(path, metadata.num_rows, metadata.num_columns)
        _require_size(path, sum(metadata.row_group(n).total_byte_size for n in range(metadata.num_row_groups)))
        return sheet_of_frame(file.read(), str(path))


def _texts_of_column(column: pa.Array) -> pa.Array:
    """Return a typed column as texts. A list's items are joined by semicolons, and what has no text is empty."""
    try:
        if pa.types.is_list(column.type) or pa.types.is_large_list(column.type):
            column = pc.binary_join(column.cast(pa.large_list(_TEXT)), pa.scalar(";", _TEXT))
        if pa.types.is_timestamp(column.type):  # Dropping the zone leaves UTC, and needs no database of zones.
            column = column.cast(pa.timestamp(column.type.unit))
        return column.cast(_TEXT).fill_null("")
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        return pa.repeat(pa.scalar("", _TEXT), len(column))
