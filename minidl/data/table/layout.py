"""Where the table lies among a file's rows: its header, and the rows below it that are no samples."""

import itertools
import re
import statistics
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from minidl.data.table.cells import is_gap
from minidl.ir.dtypes import Array
from minidl.support.errors import FileError
from minidl.support.text import listed

SURVEYED = 100  # The header is among this many rows.
FOOT = 12  # Rows of totals and means are among this many.
SPARE_COLUMNS = 64  # The last of so many beyond the header's takes the rest of a row, so one long row costs little.
NAMES_COMPARED = 8  # Another header further down is recognised by this many columns.
_AROUND_A_NAME = ' \t\ufeff"'  # A byte-order mark in the middle of a file keeps the quotes after it in the cell.
_NUMBER = re.compile(r"\W{0,3}\d[\d.,'\s]{0,400}([eE][-+]?\d+)?\W{0,3}")
_SUMMARY = re.compile(
    r"(grand|sub|column|overall)?(totals?|sum|mean|average|avg|median|sd|std|stdev|stddev|standarddeviation|variance)"
    r"|summe|gesamt|mittelwert|moyenne|somme|promedio|totale|totaal"
)
_SUMMARY_OR_NAME = re.compile(r"min|max|minimum|maximum|count|n|se|sem|cv|range")


@dataclass(frozen=True, eq=False)
class Sheet:
    """A table as it was written: the header's `names`, and for each an Arrow array of the texts below it."""

    origin: str
    names: list[str]
    columns: list[pa.Array]
    row_numbers: Array  # These are the numbers that a spreadsheet shows.
    separator: str = ","
    faults: Mapping[int, str] = field(default_factory=dict)  # These say what is wrong with the row at a position.
    typed: Sequence[Any] | None = None  # If the file has types, these are its columns with them.

    def __len__(self) -> int:
        return len(self.row_numbers)

    def where(self, row: int, column: int | None = None) -> str:
        """Return a row's or a cell's place, for a message."""
        place = f"{self.origin}, row {self.row_numbers[row]},"
        return place if column is None else f"{place} column {self.names[column]!r},"

    def positions(self, name: str) -> list[int]:
        """Return the columns with this name or, failing that, with one that differs only in case and spacing."""
        return self._places.get(name.strip()) or self._places.get("\0" + name_key(name), [])

    def position(self, name: str, advice: str = "Correct its header") -> int:
        """Return the one column with this name."""
        if len(found := self.positions(name)) == 1:
            return found[0]
        if found:
            raise FileError(f"{self.origin} needs one column called {name!r}, but has {len(found)}. Rename the rest.")
        if len(self.names) == 1 and name_key(name) in name_key(self.names[0]):
            advice = "Separate the columns with commas, semicolons, tabs or bars"
            if re.search(r"[,;\t|]", self.names[0]):
                advice = "Each row is a single cell: split it into columns, as a spreadsheet's Text to Columns does"
        raise FileError(f"{self.origin} has no column called {name!r}, but only {listed(self.names)}. {advice}.")

    @property
    def is_arrow(self) -> bool:
        """Whether it is a data frame or a Parquet file, which shows its numbers as it stores them."""
        return self.typed is not None and all(isinstance(column, pa.Array) for column in self.typed)

    def holds_floats(self, position: int) -> bool:
        """Return whether the file stores a column's fractions as numbers, so that their texts have a decimal point."""
        column = () if self.typed is None else self.typed[position]
        if isinstance(column, pa.Array):
            return bool(pa.types.is_floating(column.type) or pa.types.is_decimal(column.type))
        return any(isinstance(value, float) and not value.is_integer() for value in column)

    @cached_property
    def _places(self) -> dict[str, list[int]]:
        places: dict[str, list[int]] = {}
        for position, name in enumerate(self.names):
            for spelling in (name.strip(), "\0" + name_key(name)):
                places.setdefault(spelling, []).append(position)
        return places


def name_key(name: str) -> str:
    """Return what is the same for `Body Mass`, `body_mass`, `bodyMass` and, as NumPy writes it, `# body_mass`."""
    return re.sub(r"[\s_\ufeff]", "", unicodedata.normalize("NFKC", name.removeprefix("# "))).casefold()


class Header(NamedTuple):
    """The row that names the columns."""

    position: int
    names: list[str]
    hits: int  # This many of the wanted names are in it.
    agreement: float  # This share of the rows below it have as many cells.

    @property
    def merit(self) -> tuple[float, ...]:
        """How well the rows were split, by which a separator is chosen."""
        return self.hits, len(self.names) > 1, self.agreement, len(self.names)


def find_header(rows: Sequence[Sequence[str]], wanted: Collection[str]) -> Header:
    """Return the header among a file's first rows. A title may hold a wanted name too, but is narrow."""
    widths = {n: width for n, row in enumerate(rows) if (width := _width(row))}
    if not widths:
        return Header(0, [], 0, 0)
    usual, keys = statistics.median_high(widths.values()), set(map(name_key, wanted))
    first_wide = next(n for n, width in widths.items() if width >= usual)
    # To look at every row would be slow in a wide table. Below a long preamble, the header is the first of the widest.
    candidates = [*(n for n in widths if n <= first_wide + 10), max(widths, key=widths.__getitem__)]
    hits = {n: len(keys.intersection(map(name_key, rows[n]))) for n in candidates}

    def doubts(n: int) -> tuple[int, ...]:
        is_sample = n > first_wide and any(map(is_number, rows[n]))
        return 2 * widths[n] <= usual, is_sample or not hits[n], widths[n] < usual, -hits[n] * (not is_sample)

    best = min(candidates, key=doubts)
    below = [len(rows[n]) == len(rows[best]) for n in widths if n > best]
    return Header(best, list(rows[best]), hits[best], sum(below) / max(len(below), 1))


def _width(row: Sequence[str]) -> int:
    """Return how many cells a row has, up to its last filled one."""
    return next((len(row) - n for n, cell in enumerate(reversed(row)) if cell.strip()), 0)


def is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell.strip()) is not None


def sheet_below(
    header: Header,
    rows: pa.Array,
    origin: str,
    separator: str = ",",
    faults: Mapping[int, str] | None = None,
    typed: Array | None = None,
) -> Sheet:
    """Return the rows below a header, less the empty ones. `rows` is an Arrow array of lists, with the whole file."""
    offsets, cells = rows.offsets.to_numpy(), rows.values
    filled = np.flatnonzero(pc.not_equal(pc.utf8_trim_whitespace(cells), "").to_numpy(zero_copy_only=False))
    # A row's width reaches to its last filled cell, and is 0 or less if it has none.
    widths = np.append(-1, filled)[np.searchsorted(filled, offsets[1:])] + 1 - offsets[:-1]
    is_filled = widths > 0
    if len(header.names) == 1:  # In a table of one column, an empty row among the others is an empty cell.
        is_filled = np.logical_or.accumulate(is_filled[::-1])[::-1]
    kept = np.flatnonzero(is_filled & (np.arange(len(rows)) > header.position))
    starts, lengths, widths = offsets[kept], np.diff(offsets)[kept], widths[kept]
    named, widest = len(header.names), max(len(header.names), widths.max(initial=0))
    count = widest if typed is not None else min(widest, named + SPARE_COLUMNS)
    columns = [cells.take(pa.array(starts + n, mask=lengths <= n)).fill_null("") for n in range(count)]
    if count < widest:
        columns[-1] = pc.binary_join(pc.list_slice(rows.take(kept), count - 1), pa.scalar(separator, cells.type))
    # Spaces cannot show which cell of a short row is the empty one.
    misfits = widths != _width(header.names) if separator == " " else widths > named
    found = {row: f"has {widths[row]} cells, but the header has {named}" for row in np.flatnonzero(misfits)}
    found |= {np.searchsorted(kept, n): fault for n, fault in (faults or {}).items() if n > header.position}
    names = header.names + [""] * (count - named)
    by_row = {int(row): found[row] for row in sorted(found) if row < len(kept)}
    sheet = Sheet(origin, names, columns, kept + 1, separator, by_row, None if typed is None else list(typed[kept].T))
    if (joined := _names_in_two_rows(sheet)) != names and kept[0] == header.position + 1:
        return sheet_below(header._replace(position=int(kept[0]), names=joined), rows, origin, separator, faults, typed)
    return sheet


def _names_in_two_rows(sheet: Sheet) -> list[str]:
    """Return the names, with each one that is merged over several columns joined to the different words below it.

    A merged cell reads as its text and then empty cells, in a workbook and in a CSV file that was saved from one.
    """
    names = list(sheet.names)
    if all(map(str.strip, names)) or len(sheet) < 2 or not _starts_with_units(sheet):
        return names
    below = [column[0].as_py().strip() for column in sheet.columns]
    starts = [n for n, name in enumerate(names) if name.strip()]
    for start, stop in itertools.pairwise([*starts, len(names)]):
        words = list(itertools.takewhile(bool, below[start:stop]))
        if len(set(words)) == len(words) > 1:
            names[start : start + len(words)] = [f"{sheet.names[start].strip()} {word}" for word in words]
    return names


def rows_that_are_no_samples(sheet: Sheet) -> dict[int, str]:
    """Return the positions of units below the header, of repeated headers and of summaries, each with what it is."""
    found = dict.fromkeys(_repeated_headers(sheet), "the header again")
    if len(sheet) > 1 and _starts_with_units(sheet):
        found[0] = "a row of units"
    return found | _summaries(sheet)


def _repeated_headers(sheet: Sheet) -> list[int]:
    """Return the rows that repeat the header, as where files were joined. Raise at one that has other columns."""
    named = {n: name.strip(_AROUND_A_NAME).lower() for n, name in enumerate(sheet.names) if name.strip()}

    def are_among(names: list[str], cells: pa.Array) -> Array:
        spelt = pc.utf8_lower(pc.utf8_trim(cells, _AROUND_A_NAME))
        return np.asarray(pc.is_in(spelt, pa.array(names, cells.type)).to_numpy(zero_copy_only=False))

    rows = np.arange(len(sheet))
    for n, name in named.items():
        if len(rows):
            rows = rows[are_among([name], sheet.columns[n].take(rows))]
    # Another table's header has two of the names, and one of those where a number should be.
    words = [name for name in named.values() if not (is_number(name) or is_gap(name))]
    names_in = {n: are_among(words, sheet.columns[n]) for n in list(named)[:NAMES_COMPARED]}
    misplaced = [found for n, found in names_in.items() if _are_numbers(sheet.columns[n][:SURVEYED].to_pylist())]
    if len(others := np.setdiff1d(np.flatnonzero(np.any(misplaced, 0) & (sum(names_in.values()) > 1)), rows)):
        raise FileError(
            f"{sheet.where(others[0])} is a header with other columns than the first, or in another order. Give all "
            "the rows the same columns, or remove that part."
        )
    return list(rows.tolist())


def _are_numbers(cells: list[str]) -> bool:
    """Return whether most of the cells that hold anything are numbers."""
    present = [cell for cell in cells if not is_gap(cell)]
    return 2 * sum(map(is_number, present)) > len(present)


def _starts_with_units(sheet: Sheet) -> bool:
    """Return whether the first row holds units: words above numbers, with nothing in common with the rows below."""
    words = others = 0
    for column in sheet.columns:
        first, *rest = (cell.strip() for cell in column[:SURVEYED].to_pylist())
        if is_gap(first):
            continue
        if first in rest or (is_number(first) and first[0] not in "(["):
            return False
        if _are_numbers(rest):
            words += 1
        elif first[0] not in "([":
            others += 1
    only_dashes = all(column[0].as_py().strip() in ("", "-", "–") for column in sheet.columns)
    return (only_dashes and len(sheet.columns) > 1) or words > 1 or (words == 1 and not others)


def _summaries(sheet: Sheet) -> dict[int, str]:
    """Return the summaries and the notes at the foot.

    A summary's only text is a word such as Mean, which no other row has in that column. A note is a few words in the
    first cell alone.
    """
    start = max(len(sheet) - FOOT, 1)
    foot = zip(*(column[start:].to_pylist() for column in sheet.columns), strict=True)
    found: dict[int, str] = {}
    is_certain = False
    for row, cells in reversed(list(enumerate(foot, start))):
        texts = {n: cell for n, cell in enumerate(cells) if not (is_gap(cell) or is_number(cell))}
        words = {re.sub(r"\([^()]*\)|\W", "", cell).casefold() for cell in texts.values()}
        word = words.pop() if len(words) == 1 else ""
        is_alone = (pc.sum(pc.equal(sheet.columns[n], cell)).as_py() == 1 for n, cell in texts.items())
        if (_SUMMARY.fullmatch(word) or _SUMMARY_OR_NAME.fullmatch(word)) and all(is_alone):
            found[row] = f"a summary ({next(iter(texts.values())).strip()})"
            is_certain |= bool(_SUMMARY.fullmatch(word))
        elif len(cells) > 1 and not any(cell.strip() for cell in cells[1:]) and word and " " in cells[0].strip():
            found[row] = "a note"
            is_certain |= bool(sheet.row_numbers[row] > sheet.row_numbers[row - 1] + 1)  # An empty row sets it apart.
        else:
            break
    return found if is_certain else {}
