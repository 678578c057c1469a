"""A CSV file with a label column, and either numeric features or a column of image paths."""

import csv
import itertools
import re
import statistics
import unicodedata
import warnings
from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from minidl.core.errors import FileError
from minidl.core.settings import format_bytes
from minidl.core.spec import FLOAT32, Array
from minidl.data.dataset import Found, labelled, listed
from minidl.data.idx import LARGEST_BYTES
from minidl.data.image_files import image_files, is_image

SUFFIXES = (".csv", ".tsv", ".txt")
LABELS = ("label", "labels", "class", "target", "category", "species")
SURVEYED = 100  # rows, for the header and then for what each column holds
LONGEST_LINE = 2**24  # characters
_SEPARATORS = ",;\t|"
_ROW_NUMBERS = {"id", "index", "unnamed: 0"}  # as features, they would give away the labels of a sorted file
_SUMMARY = re.compile(r"(grand |sub)?totals?:?|sum|mean|average", re.IGNORECASE)
# What is meant as a number, if with a sign or a unit. A column of those is read or refused, never left out as text.
_AMOUNT = re.compile(r"\W{0,3}\d[\d.,'\s]{0,400}(?:[eE][-+]?\d+)?\D{0,5}")
_PLAIN = str.maketrans(",−", ".-")
_GROUPED = re.compile(r"[-+]?[1-9][0-9]{0,2}[.,][0-9]{3}")

Row = tuple[int, list[str]]  # its line, and its cells


def read_table(path: Path, label: str | None, features: Sequence[str] = (), labels_needed: bool = True) -> Found:
    """`features` names the columns that a trained model takes. Without it, all numbers but row numbers count."""
    wanted = list(LABELS) if label is None else [_key(label)]
    advice = "Add a header, or name the column of classes with --label" if labels_needed else "Use the training names"
    with _table(path, wanted if labels_needed else list(map(_key, features)), advice) as (separator, header, rows):
        keys = list(map(_key, header))
        target = _label_column(path, header, wanted) if labels_needed else None
        if not (start := list(itertools.islice(rows, SURVEYED))):
            raise FileError(f"{path} has a header but no rows. Add a row for each sample.")
        others = [n for n, key in enumerate(keys) if key and n != target]
        mostly_images = (n for n in others if 2 * sum(is_image(row[n]) for _, row in start) >= len(start))
        pictures = [] if features else list(mostly_images)
        numeric = [n for n in others if keys[n] not in _ROW_NUMBERS and any(_AMOUNT.fullmatch(r[n]) for _, r in start)]
        columns = _positions(path, header, features) or pictures or numeric
        if len(pictures) > 1 or not columns:
            raise FileError(f"{path} needs numeric columns, or just one of image paths, but has {listed(header)}.")
        chosen = tuple(header[n] for n in columns)
        _positions(path, header, chosen)
        point = separator in ",|" or len(header) == 1  # where commas mark decimals, spreadsheets use the other two
        numbers, names, paths = _Numbers(path, chosen, point), [], []
        for line, cells in itertools.chain(start, rows):
            for needed in (target, *pictures):
                if needed is not None and not cells[needed]:
                    raise FileError(f"{path}, line {line}, has no {header[needed]!r}. Fill it in, or delete the row.")
            names.append("" if target is None else unicodedata.normalize("NFC", " ".join(cells[target].split())))
            if pictures:
                paths.append(str(path.parent / cells[columns[0]].replace("\\", "/")))
                if not Path(paths[-1]).is_file():
                    raise FileError(f"{path}, line {line}: there is no file {paths[-1]}. Paths start at its folder.")
            else:
                numbers.add(line, [cells[n] for n in columns])
    summary = next((cell for cell in cells if _SUMMARY.fullmatch(cell)), None)
    if summary and summary not in names[:-1] and not any(summary in row for _, row in start[:-1]):
        raise FileError(f"{path}, line {line}, says {summary!r}, and so seems to be no sample. Delete the row.")
    used = {target, *columns}
    unused = [
        name or "(no name)" for n, name in enumerate(header) if n not in used and (name or any(r[n] for _, r in start))
    ]
    if unused and not (features or pictures):
        warnings.warn(f"left out of {path}, as text, empty or row numbers: the columns {listed(unused)}.", stacklevel=2)
    samples = labelled(image_files(paths) if pictures else numbers.finished(), names, str(path))
    return Found(samples, None, str(path), () if pictures else chosen)


def same_columns(some: Sequence[str], others: Sequence[str]) -> bool:
    return list(map(_key, some)) == list(map(_key, others))


def _key(name: str) -> str:
    return " ".join(name.split()).casefold()


@contextmanager
def _table(path: Path, wanted: Sequence[str], advice: str) -> Iterator[tuple[str, list[str], Iterator[Row]]]:
    """The header is the first row that has a wanted name. That also tells the separator, and passes over any title."""

    def lines() -> Iterator[str]:
        file.seek(0)
        while line := file.readline(LONGEST_LINE):
            if len(line) == LONGEST_LINE or "\0" in line:
                raise csv.Error(f"it has zero bytes, or a line of more than {LONGEST_LINE:,} characters")
            yield line

    def rows(separator: str, strict: bool = False) -> Iterator[Row]:
        reader = csv.reader(lines(), delimiter=separator, skipinitialspace=True, strict=strict)
        return ((reader.line_num, cells) for row in reader if any(cells := list(map(str.strip, row))))

    def samples() -> Iterator[Row]:
        line, width = 0, len(header)
        try:
            for line, cells in rows(separator, strict=True):  # or a quote left open would swallow the rows after it
                if line > header_line and any(cells[width:]):
                    raise FileError(
                        f"{path}, line {line}, has {len(cells)} cells, but the header in line {header_line} has "
                        f"{width}. Name every column, and put quotes round any value that contains {separator!r}."
                    )
                if line > header_line:
                    yield line, cells + [""] * (width - len(cells))
        except csv.Error as error:
            raise csv.Error(f"after line {line}, {error}") from None

    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            starts = {each: _start(rows(each)) for each in _SEPARATORS}
            headers = [
                (_doubt(cells, start), line, separator, cells[: _width(cells)])
                for separator, start in starts.items()
                for line, cells in start
                if not set(map(_key, cells)).isdisjoint(wanted)
            ]
            if not headers:
                widest = max((cells for start in starts.values() for _, cells in start[:5]), key=len, default=[])
                if len(widest) == 1 and not set(_key(widest[0]).split()).isdisjoint(wanted):
                    advice = "Separate the columns with commas, semicolons, tabs or bars"
                raise FileError(
                    f"{path} has no header with a column called {' or '.join(map(repr, wanted[:6]))}; it starts with "
                    f"{listed(widest) or 'nothing'}. {advice}."
                )
            _, header_line, separator, header = min(headers)
            yield separator, header, samples()
    except UnicodeDecodeError:
        raise FileError(f"{path} is not UTF-8 text. In a spreadsheet, save it as 'CSV UTF-8'.") from None
    except csv.Error as error:
        raise FileError(f"{path} cannot be read as CSV: {error}. Check its quotes, and save it as UTF-8.") from None


def _width(cells: list[str]) -> int:
    return len(cells) - next(n for n, cell in enumerate(reversed(cells)) if cell)


def _doubt(cells: list[str], start: list[Row]) -> tuple[bool, bool]:
    """A title such as "Class,Biology" can hold a wanted name too, but is narrow. So can a sample, with its numbers."""
    narrow = _width(cells) < statistics.median_high(_width(row) for _, row in start)
    return len(cells) < 2, narrow or any(map(_AMOUNT.fullmatch, cells))


def _start(rows: Iterator[Row]) -> list[Row]:
    """Split by the wrong separator, a wide row is one cell, and longer than `csv` allows."""
    start: list[Row] = []
    try:
        start.extend(itertools.islice(rows, SURVEYED))
    except csv.Error as error:
        if "field limit" not in str(error):
            raise
    return start


def _label_column(path: Path, header: Sequence[str], wanted: Sequence[str]) -> int:
    found = [n for n, name in enumerate(header) if _key(name) in wanted]
    found = [n for n in found if _key(header[n]) == wanted[0]] or found
    if len(found) > 1:
        names = listed([header[n] for n in found])
        raise FileError(f"{path} could have its classes in any of {names}. Name one with --label, or rename the rest.")
    return found[0]


def _positions(path: Path, header: Sequence[str], names: Sequence[str]) -> list[int]:
    places: dict[str, list[int]] = {}
    for position, name in enumerate(header):
        places.setdefault(_key(name), []).append(position)
    for name in names:
        if (count := len(places.get(_key(name), []))) != 1:
            raise FileError(f"{path} needs one column called {name!r}, but has {count}. Correct its header.")
    return [places[_key(name)][0] for name in names]


class _Numbers:
    """Gathers the features. A file may use a decimal point or a decimal comma, as long as it shows which."""

    def __init__(self, path: Path, columns: Sequence[str], point_is_decimal: bool) -> None:
        self.path, self.columns, self.values, self.lines = path, columns, array("f"), array("q")
        self.first: dict[str, str] = {}  # for each mark, where it first stands
        self.decimal = {"."} if point_is_decimal else set()  # the marks that cannot be separating thousands

    def where(self, line: int, column: int, cell: object) -> str:
        return f"{self.path}, line {line}, column {self.columns[column]!r}, has {cell!r:.40}"

    def add(self, line: int, cells: list[str]) -> None:
        text, start = "".join(cells), len(self.values)
        for mark in ".,":
            if mark in text and not (mark in self.decimal and mark in self.first):
                marked = [n for n, cell in enumerate(cells) if mark in cell]
                self.first.setdefault(mark, self.where(line, marked[0], cells[marked[0]]))
                if not all(_GROUPED.fullmatch(cells[n]) for n in marked):
                    self.decimal.add(mark)
        plain = text.isascii() and "," not in text
        try:
            self.values.extend(map(float, cells if plain else (cell.translate(_PLAIN) for cell in cells)))
        except ValueError:
            column = len(self.values) - start
            raise FileError(
                f"{self.where(line, column, cells[column])}, but a feature is a plain number, with no unit and no "
                "separator of thousands. Correct it, or delete the row or the column."
            ) from None
        self.lines.append(line)
        if len(self.values) * FLOAT32.itemsize > LARGEST_BYTES:
            raise FileError(f"{self.path} passes the limit of {format_bytes(LARGEST_BYTES)} of features. Cut it down.")

    def finished(self) -> Array:
        advice = "Write every number with the same decimal mark, and with no separator of thousands."
        if len(self.first) > 1:
            raise FileError(f"{self.first[',']}, but {self.first['.']}. {advice}")
        for mark in self.first.keys() - self.decimal:
            raise FileError(f"{self.first[mark]}, in which {mark!r} may mark decimals or thousands. {advice}")
        values = np.frombuffer(self.values, FLOAT32).reshape(-1, len(self.columns))
        for row, column in np.argwhere(~np.isfinite(values))[:1]:
            found = self.where(self.lines[row], column, float(values[row, column]))
            raise FileError(f"{found}, but a feature is a finite number. Correct it, or delete the row.")
        return values
