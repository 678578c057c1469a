"""A column's texts, tidied, and what they mean as gaps, categories and booleans."""

import re
import unicodedata
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from minidl.ir.dtypes import Array
from minidl.support.text import tidied

# These stand for a missing value in any column. Their case counts, since Na is sodium and Nan is a name.
MISSING = r"|NA|na|N/A|n/a|N\.A\.|n\.a\.|NaN|nan|NAN|NaT|NULL|null|<NA>|\\N|\?|#[A-Z][A-Z/0_.]*[!?]?|#{3,}"
# These do so too, except as a class or a category.
GAP = rf"(?i)(?:{MISSING}|none|nil|missing|unknown|[-–—.]+|[-+]?inf(?:inity)?)"
_TRUTHS = {
    **dict.fromkeys(["true", "t", "yes", "y", "1", "wahr", "ja", "vrai", "oui", "verdadero", "sí"], 1.0),
    **dict.fromkeys(["false", "f", "no", "n", "0", "falsch", "nein", "faux", "non", "falso"], 0.0),
}
_CONTROL = r"[\x00-\x08\x0e-\x1b\x7f-\x84\x86-\x9f]"  # These are the control characters that are no spaces.
_WHOLE_NUMBER = re.compile(r"^(-?)(?:0(?=\d))*+(\d++)(?:[.,]0{1,2})?$")


def is_gap(text: str) -> bool:
    return re.fullmatch(GAP, text.strip()) is not None


def matches(texts: pa.Array, pattern: str) -> Array:
    """Return which of the texts match a regular expression as a whole."""
    return np.asarray(pc.match_substring_regex(texts, f"^(?:{pattern})$").to_numpy(zero_copy_only=False))


def category_key(text: str, cased: bool = False) -> str:
    """Return what is the same for the spellings of one category: `Male` and `MALE.`, or `7`, `07` and `7.0`."""
    text = unicodedata.normalize("NFKC", text)
    text = _WHOLE_NUMBER.sub(r"\1\2", text.removesuffix(".") or text)
    return text if cased else text.casefold()


class Cells:
    """A column as its distinct `texts`, tidied, and for each row a position among them in `codes`.

    Whatever is worked out about a column has one entry for each text, so a text is looked at only once.
    """

    def __init__(self, column: pa.Array) -> None:
        encoded = pc.utf8_trim_whitespace(column).dictionary_encode()
        self.codes: Array = encoded.indices.to_numpy()
        self.texts: pa.Array = encoded.dictionary
        self.counts = np.bincount(self.codes, minlength=len(self.texts))
        if (untidy := ~matches(self.texts, r"(?:[!-~]+ ?)*")).any():
            stripped = pc.replace_substring_regex(self.texts.filter(untidy), _CONTROL, "")
            tidy = pa.array(map(tidied, stripped.to_pylist()), self.texts.type)
            self.texts = pc.replace_with_mask(self.texts, untidy, tidy)

    @cached_property
    def missing(self) -> Array:
        return matches(self.texts, MISSING)

    @cached_property
    def gaps(self) -> Array:
        return matches(self.texts, GAP)

    def rows(self, chosen: Array) -> int:
        """Return how many rows have one of the chosen texts."""
        return int(self.counts[chosen].sum())

    def first(self, chosen: Array) -> tuple[int, str]:
        """Return the first row that has one of the chosen texts, and that text."""
        row = int(chosen[self.codes].argmax())
        return row, self.texts[int(self.codes[row])].as_py()

    def keys(self, cased: bool = False) -> list[str]:
        """Return each text's category, which is empty for a missing value."""
        pairs = zip(self.texts.to_pylist(), self.missing.tolist(), strict=True)
        return ["" if missing else category_key(text, cased) for text, missing in pairs]

    def categories(self, cased: bool = False) -> tuple[tuple[str, ...], Array]:
        """Return the categories in order, and each text's position among them, or NaN."""
        keys = self.keys(cased)
        positions = {key: n for n, key in enumerate(sorted(set(keys) - {""}))}
        return tuple(positions), np.array([positions.get(key, np.nan) for key in keys], float)

    def truths(self) -> Array:
        """Return each text as 1, 0 or NaN."""
        return np.array([_TRUTHS.get(key, np.nan) for key in self.keys()], float)
