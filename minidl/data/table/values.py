"""From a column's texts to its values, in a given role and in the spelling that its file shows."""

from functools import cached_property
from typing import NamedTuple

import msgspec
import numpy as np

from minidl.data.table.cells import Cells
from minidl.data.table.dates import Dates, from_serial_numbers
from minidl.data.table.layout import Sheet
from minidl.data.table.numbers import Numbers
from minidl.ir.dtypes import Array
from minidl.support.errors import FileError

_SAMPLED = 2000  # This many rows of each column show how a file writes numbers and dates.


class Format(msgspec.Struct, frozen=True, omit_defaults=True):
    """How a column was written. It settles what a later file, perhaps of one row, leaves open."""

    decimal: str = ""
    unit: str = ""
    first: str = ""  # This is "day" or "month".
    fractions: bool = False  # A workbook stored small numbers, which it may have shown as percentages.
    cased: bool = False  # If so, `Aa` and `AA` are two categories.

    @classmethod
    def parsed(cls, text: str) -> "Format":
        try:
            return msgspec.json.decode(text or "{}", type=cls)
        except msgspec.DecodeError as error:
            raise FileError(f"a column's format in this run is damaged: {error}. Train the model again.") from None

    def __str__(self) -> str:
        return msgspec.json.encode(self).decode() if self != Format() else ""


class Values(NamedTuple):
    """A column as numbers, one for each distinct text. A category is its position in `categories`."""

    numbers: Array
    format: Format = Format()
    categories: tuple[str, ...] = ()


class Reader:
    """Reads the chosen `rows` of a sheet. If it is `strict`, a value that can be read in two ways is an error."""

    def __init__(self, sheet: Sheet, rows: Array, strict: bool) -> None:
        self.sheet, self.rows, self.strict = sheet, rows, strict

    def cells(self, position: int) -> Cells:
        column = self.sheet.columns[position]
        return Cells(column if len(self.rows) == len(column) else column.take(self.rows))

    def example(self, position: int, cells: Cells, chosen: Array) -> str:
        """Return where the first of the chosen texts stands, and what it is, for a message."""
        row, text = cells.first(chosen)
        return f"{self.sheet.where(self.rows[row], position)} has {text!r:.60}"

    def values(self, position: int, cells: Cells, role: str, known: Format) -> Values:
        """Return a column's values in the role, and by the `known` format, that it had in training."""
        if role == "category":
            categories, codes = cells.categories(known.cased)
            return Values(codes, known, categories)
        if role == "boolean":
            return Values(cells.truths())
        if role == "date":
            return self.dates(position, Dates(cells), known)
        values = self.numbers(position, Numbers(cells), known)
        if np.isnan(values.numbers[~cells.gaps]).all():  # A column of 1 and 0 may come back as TRUE and FALSE.
            return values._replace(numbers=cells.truths())
        return values

    def numbers(self, position: int, numbers: Numbers, known: Format | None = None) -> Values:
        """Return a column's numbers. The decimal mark is what it shows or, failing that, the rest of the file."""
        units, is_stored = numbers.units(), self.sheet.holds_floats(position)
        marks = {"."} if is_stored else numbers.decimal_marks()
        unit = (known and known.unit) or max(units, key=units.__getitem__, default="")
        if not marks and numbers.doubtful.any():
            marks = self.decimal_marks or set(numbers.mark_implied_by_whole_numbers())
            marks = marks or set((known and known.decimal) or self._usual_mark(numbers))
        decimal = next(iter(marks)) if len(marks) == 1 else ""
        if self.strict and not decimal and numbers.doubtful.any():
            raise FileError(
                f"{self.example(position, numbers.cells, numbers.doubtful)}, in which the mark may stand for decimals "
                "or for thousands. Write every number with the same decimal mark, and with no separator of thousands."
            )
        values = numbers.values(decimal, unit)
        fractions = is_stored and not units and is_mostly(numbers.cells, np.abs(values) <= 1)
        # A workbook stores 0.05 where it shows 5%, and a CSV file that is saved from it has what was shown.
        if known and known.unit == "%" and fractions:
            if self.sheet.is_arrow:
                raise FileError(
                    f"{self.example(position, numbers.cells, np.abs(values) <= 1)}, which may be a fraction or a "
                    "percentage: in training, this column had a percent sign. Give its values as text, such as '0.5%'."
                )
            values = values * 100
        elif known and known.fractions and unit == "%":
            values = values / 100
        return Values(values, Format(decimal or "." * (self.sheet.separator in ", "), unit, fractions=fractions))

    def _usual_mark(self, numbers: Numbers) -> str:
        """Return a point if the separator suggests one: files with decimal commas have semicolons or tabs."""
        return "." if self.sheet.separator in ",| " and "," not in numbers.marks else ""

    def dates(self, position: int, dates: Dates, known: Format | None = None) -> Values:
        """Return a column's days. The order of day and month is what it shows or, failing that, the file."""
        orders = dates.orders()
        if not orders and dates.doubtful.any():
            orders = self._orders or ({known.first} if known else set())
        first = next(iter(orders)) if len(orders) == 1 else ""
        if self.strict and not first and dates.doubtful.any():
            raise FileError(
                f"{self.example(position, dates.cells, dates.doubtful)}, in which the day or the month may come first. "
                "Write the dates as 2024-01-31, or leave the column out with --ignore."
            )
        days, serial = dates.values(first), from_serial_numbers(Numbers(dates.cells).values("."))
        if self.strict and (latest := dates.of_unclear_century(days)).any():
            raise FileError(
                f"{self.example(position, dates.cells, latest)}, whose century is not clear. Write the years with "
                "four digits, or leave the column out with --ignore."
            )
        return Values(np.where(np.isnan(days), serial, days), Format(first=first))

    @cached_property
    def decimal_marks(self) -> set[str]:
        """The decimal marks that the file's columns of numbers show."""
        columns = (Numbers(cells) for cells in self._sampled)
        return {mark for each in columns if is_mostly(each.cells, each.readable) for mark in each.decimal_marks()}

    @cached_property
    def _orders(self) -> set[str]:
        return {order for cells in self._sampled for order in Dates(cells).orders()}

    @cached_property
    def _sampled(self) -> list[Cells]:
        rows = self.rows[:: len(self.rows) // _SAMPLED + 1]
        return [Cells(column.take(rows)) for column in self.sheet.columns]


def is_mostly(cells: Cells, readable: Array) -> bool:
    """Whether four in five of the cells that hold anything are readable."""
    return bool(readable.any()) and cells.rows(readable) >= 0.8 * cells.rows(~cells.gaps)
