"""What a column is taken for, by its name and its values."""

import re
import shlex
import warnings
from collections import Counter
from typing import NamedTuple

import numpy as np

from minidl.data.counters import FEW, numbers_the_rows
from minidl.data.table.cells import Cells, matches
from minidl.data.table.dates import Dates, from_serial_numbers
from minidl.data.table.numbers import Numbers
from minidl.data.table.values import Format, Reader, Values, is_mostly
from minidl.support.errors import FileError
from minidl.support.text import listed

_INDIVIDUAL = (
    "specimen|subject|patient|participant|individual|person|animal|mouse|customer|client|user|member|employee|student|"
    "passenger|respondent|account"
)
_SAMPLE = f"{_INDIVIDUAL}|sample|case|record|row|order|invoice|ticket|transaction|serial|accession|obs|image"
# These are matched against a name's words, in lower case with a space between each two.
_NAMES_A_SAMPLE = re.compile(
    rf"(.* )?({_SAMPLE}) ?(id|identifier|number|num|no|nr|code|key|index)|id|idx|index|no|nr|row|row ?names|obs"
    r"|unnamed \d+|index level \d+|(.* )?(uuid|guid|mrn|ssn)"
)
_NAMES_AN_ID = re.compile(r"(.* )?(id|identifier)( .*)?|key")
_NAMES_A_PERSON = re.compile(r"subject|patient|participant|specimen")  # A subject may also be Biology.
_NAMES_A_DATE = re.compile(r"(.* )?(date|datetime|timestamp|datum|fecha)( .*)?")
_NAMES_A_CODE = re.compile(r"(.* )?(zip|(zip|post|postal)? ?code)")
_NAMES_A_MEASURE = re.compile(  # A table may well be sorted by one of these.
    r"(.* )?(year|month|week|day|date|hour|minute|second|time|age|size|area|sqft|length|width|height|depth|distance|"
    r"volume|weight|mass|speed|temperature|dose|wavelength|frequency|price|cost|salary|income|population)s?( .*)?"
)
# These are matched against cells that could be read neither as dates nor as numbers.
_LIKE_A_DATE = r"\d\d?\.? (de )?\pL{3,}\.? (de )?[12]\d{3}( .*)?|\d{1,4}[-/.]\d\d?[-/.]\d{1,4} \d\d?[:.h]\d\d.*"
_LIKE_AN_AMOUNT = r"\D{0,4}\d+[.,]\d+(\D{0,6}| ?±.*)"
COUNTER = "it numbers the rows"


class Guess(NamedTuple):
    """A column's role and the reason for it. Only a feature has `values`."""

    role: str
    detail: str = ""
    values: Values | None = None


def guess_role(reader: Reader, position: int, cells: Cells, grouped: bool) -> Guess:
    """Return what a column seems to be. `grouped` says whether the user has named the groups already."""
    name = reader.sheet.names[position]
    words = _words(name)
    if cells.gaps.all() and (~cells.missing).sum() < 2:
        return Guess("unused", "empty")
    if not name.strip():
        return Guess("unused", "it has no name")
    numbers = Numbers(cells)
    is_numeric = holds_numbers(numbers)
    if is_numeric and _NAMES_A_DATE.fullmatch(words) and not numbers.units():
        dates = Dates(cells)
        if is_mostly(cells, dates.readable | ~np.isnan(from_serial_numbers(numbers.values(".")))):
            return Guess("date", "written as numbers", reader.dates(position, dates))
    if not (is_numeric and _has_fractions(numbers)):
        if _is_named_as_an_identifier(words, cells):
            if not grouped:
                _warn_of_groups(reader.sheet.origin, name, numbers)
            return Guess("identifier", "by its name")
        may_count = is_numeric and not (numbers.units() or _NAMES_A_MEASURE.fullmatch(words))
        if may_count and numbers_the_rows(numbers.values(".")[cells.codes], is_first=position == 0):
            return Guess("identifier", COUNTER)
        is_numeric &= not (_NAMES_A_CODE.fullmatch(words) or _NAMES_AN_ID.fullmatch(words))
    if is_numeric and not _has_several_units(reader, position, numbers):
        values = reader.numbers(position, numbers)
        return Guess("number", values.format.unit and f"in {values.format.unit}", values)
    if is_mostly(cells, (dates := Dates(cells)).readable & ~numbers.readable):
        values = reader.dates(position, dates)
        return Guess("date", values.format.first and f"{values.format.first} first", values)
    _warn_of_unread_spelling(reader, position, cells, words)
    return _role_of_text(cells)


def role_beside_images(origin: str, name: str, cells: Cells, grouped: bool) -> Guess:
    """Return a column's role in a table that names images. None is a feature, but an identifier may show groups."""
    if not _is_named_as_an_identifier(_words(name), cells):
        return Guess("unused")
    if not grouped:
        _warn_of_groups(origin, name, Numbers(cells))
    return Guess("identifier")


def _words(name: str) -> str:
    """Return a name's words in lower case, with a space between each two."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).replace("#", " no")
    return " ".join(re.findall(r"[^\W_]+", spaced)).lower()


def holds_numbers(numbers: Numbers) -> bool:
    """Whether a column is of numbers, if with a few slips or words, rather than of codes such as 1, 2, 2A and 3+."""
    cells, readable = numbers.cells, numbers.readable
    words = ~(readable | cells.gaps)
    if not readable.any() or not words.any():
        return bool(readable.any())
    if readable.sum() > FEW or _has_fractions(numbers):
        return is_mostly(cells, readable) or words.sum() <= min(3, readable.sum() / 2)
    is_slip = cells.counts[words].max() == 1 and not matches(cells.texts.filter(words), r"\d+\S+").any()
    return bool(is_slip) and is_mostly(cells, readable)


def _has_fractions(numbers: Numbers) -> bool:
    return bool((numbers.values("") % 1 > 0).any() or "." in numbers.marks)


def _is_named_as_an_identifier(words: str, cells: Cells) -> bool:
    if _NAMES_A_PERSON.fullmatch(words):
        return is_mostly(cells, matches(cells.texts, r".*\d.*"))
    # An identifier with a few common values names a shop or a region, which later rows will have too.
    has_common_values = len(cells.texts) <= 100 and len(cells.codes) >= 50 * len(cells.texts)
    return bool(_NAMES_A_SAMPLE.fullmatch(words) or (_NAMES_AN_ID.fullmatch(words) and not has_common_values))


def _warn_of_groups(origin: str, name: str, numbers: Numbers) -> None:
    """Warn if an identifier repeats, unless it only counts the rows anew for each batch or class."""
    cells = numbers.cells
    distinct, rows = int((~cells.missing).sum()), cells.rows(~cells.missing)
    counts_up = np.mean(np.diff(numbers.values(".")[cells.codes], prepend=0) == 1) >= 0.9
    # A table that is sorted by visit lists the same patients in order, again and again.
    restarts = counts_up and not re.search(_INDIVIDUAL, _words(name))
    if distinct > 1 and rows >= 2 * distinct and not restarts:
        warnings.warn(
            f"the {rows:,} rows of {origin} have only {distinct:,} values of {name!r}. If rows with the same one are "
            f"alike, the score will be too high for new ones. Keep them together with --group {shlex.quote(name)}.",
            stacklevel=2,
        )


def _warn_of_unread_spelling(reader: Reader, position: int, cells: Cells, words: str) -> None:
    """Warn of a column of many dates or amounts that are about to be taken for mere text."""
    if len(cells.texts) <= FEW or _NAMES_A_CODE.fullmatch(words):
        return
    like_a_date = r".*\d.*" if _NAMES_A_DATE.fullmatch(words) else _LIKE_A_DATE
    for pattern, kind, plainly in ((like_a_date, "date", "2024-01-31 09:30"), (_LIKE_AN_AMOUNT, "number", "12.5")):
        if is_mostly(cells, alike := matches(cells.texts, pattern)):
            warnings.warn(
                f"{reader.example(position, cells, alike)}, which cannot be read as a {kind}, so the column counts as "
                f"text. If it holds {kind}s, write them as {plainly}.",
                stacklevel=2,
            )
            return


def _has_several_units(reader: Reader, position: int, numbers: Numbers) -> bool:
    """Return whether amounts such as `6 months` and `1 year` are categories, by their units. Many such are an error."""
    units = numbers.units()
    if len(units) < 2 or max(units.values()) >= 0.95 * units.total():
        return False
    if numbers.readable.sum() > FEW and len(units) <= 5:
        raise FileError(
            f"{reader.sheet.origin} has the units {listed(sorted(units))} in its column "
            f"{reader.sheet.names[position]!r}. Write it in one unit, or leave it out with --ignore."
        )
    return True


def _role_of_text(cells: Cells) -> Guess:
    """Return the role of a column that holds neither numbers nor dates."""
    present, distinct = cells.rows(~cells.missing), int((~cells.missing).sum())
    if distinct > FEW and distinct > present / 2:
        if cells.rows(matches(cells.texts, r"\S+ \S+ \S+ .*")) > present / 2:
            return Guess("unused", "free text")
        return Guess("identifier", "most of its values differ")
    truths = cells.truths()
    if set(truths[~cells.gaps].tolist()) == {0, 1}:
        return Guess("boolean", "", Values(truths))
    categories, codes = cells.categories(cased := _case_counts(cells))
    if len(categories) == 1 and not cells.missing.any():
        return Guess("unused", "the same in every row")
    detail = f"{len(categories):,} value{'s' * (len(categories) > 1)}"
    return Guess("category", detail, Values(codes, Format(cased=cased), categories))


def _case_counts(cells: Cells) -> bool:
    """Whether pairs of letters, such as the genotypes AA, Aa and aa, differ in case too often for it to be a slip."""
    if not (cells.missing | matches(cells.texts, "[A-Za-z]{2}")).all():
        return False
    commonest = Counter[str]()
    for key, count in zip(cells.keys(), cells.counts.tolist(), strict=True):
        commonest[key] = max(commonest[key], count) if key else commonest[key] + count
    return commonest.total() < 0.8 * len(cells.codes)
