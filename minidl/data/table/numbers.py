"""Numbers as people write them: with either decimal mark, separators of thousands, a currency or a unit."""

from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from minidl.data.table.cells import Cells, matches
from minidl.ir.dtypes import FLOAT32, Array

_PLAIN = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
# A unit that touches its number must be a known one, since `1A` and `11th` are codes.
_UNIT = r" ?(?:\p{Sc}|%|‰|\x22|° ?[CF]?|[kmcμn]?[gmls]|m[L23]|h|min|lbs?|oz|ft|in)| [A-Za-zÀ-ӿ][A-Za-zÀ-ӿ/23]*\.?"
_AMOUNT = (
    r"^(?P<before>\(?[-+]?)(?P<currency>[A-Z]{0,2}\p{Sc}|USD|EUR|GBP|CHF)? ?(?P<sign>[-+]?)"
    rf"(?P<digits>[\d.,' ]*\d)(?P<exponent>[eE][-+]?\d+)?(?P<unit>{_UNIT})?(?P<after>[-)]?)$"
)
# Digits come in threes or, in India, in twos before the last three.
_WITH_POINT = r"(?:\d*|[1-9]\d{0,2}(?:[,' ]\d{3})+|[1-9]\d?(?:,\d\d)+,\d{3})(?:\.\d+)?"
_WITH_COMMA = r"(?:\d*|[1-9]\d{0,2}(?:[.' ]\d{3})+)(?:,\d+)?"
_ENOUGH_EVIDENCE = 5  # Fewer cells than this show no decimal mark.


class Numbers:
    """A column's texts as numbers. `1,200` is one number if the decimal mark is a point, and another if a comma."""

    def __init__(self, cells: Cells) -> None:
        self.cells, texts = cells, cells.texts
        self._with_point, self._with_comma = np.full((2, len(texts)), np.nan)
        self._units = np.full(len(texts), "", object)
        self._marks = np.full(len(texts), "", "U1")  # This is the mark of a text that can be read in two ways.
        plain = matches(texts, _PLAIN)
        self._with_point[plain] = texts.filter(plain).cast(pa.float64()).to_numpy()
        unmarked = plain & ~pc.match_substring(texts, ".").to_numpy(zero_copy_only=False)
        self._with_comma[unmarked] = self._with_point[unmarked]
        grouped = matches(texts, r"[-+]?[1-9]\d{0,2}\.\d{3}")
        self._with_comma[grouped], self._marks[grouped] = np.round(self._with_point[grouped] * 1000), "."
        if (others := ~plain & matches(texts, r".*[\d０-９].*")).any():
            self._read_amounts(np.flatnonzero(others))
        for values in (self._with_point, self._with_comma):
            values[np.abs(values) > np.finfo(FLOAT32).max] = np.nan
        self.readable: Array = ~(np.isnan(self._with_point) & np.isnan(self._with_comma))

    def _read_amounts(self, chosen: Array) -> None:
        """Read the chosen texts, which may have separators of thousands, a currency, a unit or an unusual sign."""
        texts = pc.utf8_normalize(self.cells.texts.take(chosen), "NFKC")
        texts = pc.replace_substring(pc.replace_substring_regex(texts, "[−–]", "-"), "’", "'")
        parts = pc.extract_regex(texts, _AMOUNT)
        chosen, parts = chosen[parts.is_valid().to_numpy(zero_copy_only=False)], parts.drop_null()

        def joined(*names: str) -> pa.Array:
            return pc.binary_join_element_wise(*map(parts.field, names), pa.scalar("", texts.type))

        signs, digits = joined("before", "sign", "after"), parts.field("digits")
        sign = np.where(matches(signs, r"-|\(\)"), -1, np.where(matches(signs, r"\+?"), 1, np.nan))
        for values, pattern, separators in (
            (self._with_point, _WITH_POINT, "[,' ]"),
            (self._with_comma, _WITH_COMMA, "[.' ]"),
        ):
            fits = matches(digits, pattern)
            bare = pc.replace_substring_regex(joined("digits", "exponent").filter(fits), separators, "")
            values[chosen[fits]] = pc.replace_substring(bare, ",", ".").cast(pa.float64()).to_numpy() * sign[fits]
        units = pc.replace_substring_regex(pc.utf8_lower(joined("currency", "unit")), r" |\.$", "")
        singular = pc.replace_substring_regex(units, r"([a-z]{2})s$", r"\1")
        self._units[chosen] = singular.to_numpy(zero_copy_only=False)
        for mark in ".,":
            self._marks[chosen[matches(digits, rf"[1-9]\d{{0,2}}[{mark}]\d{{3}}")]] = mark

    @property
    def doubtful(self) -> Array:
        """Which texts can be read in two ways."""
        return np.asarray((self._marks != "") & self.readable)

    @property
    def marks(self) -> set[str]:
        """The marks in those texts."""
        return set(np.unique(self._marks[self.doubtful]).tolist())

    def decimal_marks(self) -> set[str]:
        """Return the marks that the column shows to be decimal ones, but for a rare slip."""
        only = {".": np.isnan(self._with_comma), ",": np.isnan(self._with_point)}
        counts = {mark: self.cells.rows(texts & self.readable) for mark, texts in only.items()}
        return {mark for mark, count in counts.items() if count > sum(counts.values()) / 20}

    def mark_implied_by_whole_numbers(self) -> str:
        """Return the decimal mark if 950 and 1,200 are both common. Thirds, as in 1.333, 1.667 and 2, show none."""
        marked, marks = self.doubtful, self.marks
        bare = self.readable & (self._with_point == self._with_comma)
        if len(marks) != 1 or min(marked.sum(), self.cells.rows(bare)) < _ENOUGH_EVIDENCE:
            return ""
        wholes, as_decimals = np.abs(self._with_point[bare]), np.abs(self.values(*marks)[marked])
        # Whole numbers among fractions have lost their zeros, so the fractions would have none at the end either.
        are_fractions = np.median(wholes) <= as_decimals.max() and (np.round(1000 * as_decimals) % 10).all()
        return "" if are_fractions or wholes.max() >= 1000 else "," if marks == {"."} else "."

    def units(self) -> Counter[str]:
        """Return how many rows have each unit or currency."""
        counts = Counter[str]()
        for text in np.flatnonzero(self.readable & (self._units != "")):
            counts[self._units[text]] += int(self.cells.counts[text])
        return counts

    def values(self, decimal: str, unit: str = "") -> Array:
        """Return each text's number. It is NaN if the text is none, has another unit, or needs an unknown `decimal`."""
        first, second = (self._with_comma, self._with_point) if decimal == "," else (self._with_point, self._with_comma)
        values = np.asarray(np.where(np.isnan(first), second, first))
        if unit:
            values[(self._units != "") & (self._units != unit)] = np.nan
        return values if decimal else np.where(self.doubtful, np.nan, values)
