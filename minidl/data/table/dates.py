"""Dates and times of day as people write them, as days since 1970."""

import datetime
import re
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from dateutil import parser

from minidl.data.table.cells import Cells, matches
from minidl.ir.dtypes import Array

EPOCH = datetime.datetime(1970, 1, 1)
FIRST_SHORT_YEAR = 1940  # A year of two digits is one of the hundred from this on.
_SERIAL_OF_EPOCH = 25569  # Spreadsheets count days from the end of 1899.
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}\.?"
_DAY, _YEAR = r"\d\d?(?:st|nd|rd|th|\.)?", r"(?:[12]\d)?\d\d"
_YEAR_FIRST = r"[12]\d{3}(?:[-/]\d\d?[-/]\d\d?|\.\d\d?\.\d\d?|-\d\d)"
_YEAR_LAST = rf"\d\d?[-/]\d\d?[-/]{_YEAR}|\d\d?\. ?\d\d?\. ?[12]\d{{3}}|\d\d\.\d\d\.\d\d"
_NAMED = rf"(?:[a-z]{{3,9}},? )?(?:{_DAY}[- /]?{_MONTH},?[- /]?{_YEAR}|{_MONTH}[- ](?:{_DAY},? )?[12]\d{{3}})"
_TIME = (
    r"(?P<hours>\d{1,3}):(?P<minutes>[0-5]\d)(?::(?P<seconds>[0-6]\d(?:\.\d+)?))? ?(?P<half>[ap]m)?"
    r" ?(?:z|utc|gmt)?(?:(?P<sign>[-+])(?P<zone_hours>\d\d):?(?P<zone_minutes>\d\d)?)?"
)
_MOMENT = rf"^(?P<date>{_YEAR_FIRST}|{_YEAR_LAST}|{_NAMED})?(?:(?:^|,? |t){_TIME})?$"
# These rewrite rarer spellings, in lower case, as ones that `_MOMENT` matches.
_RESPELLINGS = (
    (r"^([12]\d{3})[ _:.年년]+(\d\d?)[ _:.月월]+(\d\d?)[.日일]?", r"\1-\2-\3"),  # 2024. 1. 31. and 2024:01:31
    (r"^((?:19|20)\d\d)([01]\d)([0-3]\d)$", r"\1-\2-\3"),  # 20240131
    (rf"^([12]\d{{3}})[- /]({_MONTH})[- /](\d\d?)", r"\3 \2 \1"),  # 2024-Jan-31
    (rf"^({_MONTH})-(\d\d)$", r"1 \1 \2"),  # Jan-24, as Excel saves a month
    (r"^(\d\d?) (\d\d?) ([12]\d{3})", r"\1/\2/\3"),  # 31 01 2024
    (r"^(0[1-9]|1[0-2])[-/]((?:19|20)\d\d)$", r"\2-\1"),  # 01/2024
    (r"^(.+) (\d\d?:\S+(?: utc| gmt| [-+]\d{4})?) ([12]\d{3})$", r"\1 \3 \2"),  # Wed Jan 31 09:30:00 2024
    (r"(:\d\d),(\d)", r"\1.\2"),  # 09:30:00,250
    (r"([ap])\.m\.", r"\1m"),
    (" at ", " "),
)


class Dates:
    """A column's texts as moments. `01/02/2024` is one if the day comes first, and another if the month does."""

    def __init__(self, cells: Cells) -> None:
        self.cells = cells
        self._day_first, self._month_first = np.full((2, len(cells.texts)), np.nan)
        chosen = np.flatnonzero(matches(cells.texts, r".*\d.*"))
        if len(chosen):
            self._read(chosen)
        self.readable: Array = ~(np.isnan(self._day_first) & np.isnan(self._month_first))
        self.doubtful: Array = np.abs(self._day_first - self._month_first) > 0

    def _read(self, chosen: Array) -> None:
        parts = pc.extract_regex(_respelt(pc.utf8_lower(self.cells.texts.take(chosen))), _MOMENT)
        chosen, parts = chosen[parts.is_valid().to_numpy(zero_copy_only=False)], parts.drop_null()
        if len(chosen):
            dates = parts.field("date").dictionary_encode()
            days = np.array([_days(text) for text in dates.dictionary.to_pylist()])[dates.indices.to_numpy()]
            self._day_first[chosen], self._month_first[chosen] = days.T + _time_of_day(parts)

    def orders(self) -> set[str]:
        """Return what the column shows to come first: "day", "month", both or neither."""
        only = {"day": np.isnan(self._month_first), "month": np.isnan(self._day_first)}
        return {order for order, texts in only.items() if (texts & self.readable).any()}

    def values(self, first: str) -> Array:
        """Return each text's moment. It is NaN if the text is none, or if it is doubtful and `first` is empty."""
        one, other = (self._day_first, self._month_first) if first == "day" else (self._month_first, self._day_first)
        values = np.asarray(np.where(np.isnan(one), other, one))
        return values if first else np.where(self.doubtful, np.nan, values)

    def of_unclear_century(self, days: Array) -> Array:
        """Return which of the `days` are the latest, if years of two digits put them nearly a century after others."""
        short = np.where(matches(self.cells.texts, r".*\d{4}.*"), np.nan, days)
        return np.asarray(short > np.fmin.reduce(short) + 90 * 365)


class _ShortYears(parser.parserinfo):
    """The library would choose a century by today's date, and so read a file differently from one year to the next."""

    def convertyear(self, year: int, century_specified: bool = False) -> int:
        return year if year >= 100 else FIRST_SHORT_YEAR + (year - FIRST_SHORT_YEAR) % 100


_PARSER = parser.parser(_ShortYears())


def from_serial_numbers(numbers: Array) -> Array:
    """Return the days that a spreadsheet means by numbers, where they fall between 1927 and 2119."""
    return np.where((numbers > 10_000) & (numbers < 80_000), numbers - _SERIAL_OF_EPOCH, np.nan)


def _respelt(texts: pa.Array) -> pa.Array:
    """Return the texts with `_RESPELLINGS` applied to those that need them."""
    unusual = ~matches(texts, _MOMENT)
    rewritten = texts.filter(unusual)
    for pattern, replacement in _RESPELLINGS:
        rewritten = pc.replace_substring_regex(rewritten, pattern, replacement)
    return pc.replace_with_mask(texts, unusual, rewritten)


def _days(text: str) -> tuple[float, float]:
    """Return the date as read with the day first, and with the month first. A time with no date is on day 0."""
    if not text:
        return 0, 0
    if not re.fullmatch(_YEAR_LAST, text):
        return (_parsed(text),) * 2
    one, other, year = re.findall(r"\d+", text)
    year = str(_PARSER.info.convertyear(int(year)))
    day_first = _parsed(f"{year}-{other}-{one}")
    return day_first, day_first if "." in text else _parsed(f"{year}-{one}-{other}")  # Dots always follow the day.


def _parsed(text: str) -> float:
    with suppress(ValueError, OverflowError):
        return (_PARSER.parse(text, default=EPOCH, ignoretz=True) - EPOCH).days
    return np.nan


def _time_of_day(parts: pa.Array) -> Array:
    """Return the time in days, in UTC where a zone is given."""

    def number(name: str) -> Array:
        return np.asarray(pc.utf8_lpad(parts.field(name), 1, "0").cast(pa.float64()))

    hours, half = number("hours"), parts.field("half")
    hours = np.where(matches(half, ""), hours, hours % 12 + 12 * matches(half, "pm"))
    zone = (number("zone_hours") + number("zone_minutes") / 60) * np.where(matches(parts.field("sign"), "-"), -1, 1)
    return np.asarray((hours - zone + number("minutes") / 60 + number("seconds") / 3600) / 24)
