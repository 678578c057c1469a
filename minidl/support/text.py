"""Text for people to read."""

import unicodedata
from collections.abc import Sequence
from typing import NamedTuple


def printable(text: str) -> str:
    """Return text from a user's data with escapes for the characters that would break a line or command a terminal."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def headed(lines: Sequence[tuple[str, str]]) -> str:
    """Return printable lines, each with a short heading in the margin."""
    return "\n".join(f"{heading:7} {printable(text)}" for heading, text in lines)


def table(rows: Sequence[Sequence[str]]) -> str:
    """Return the rows as lines of text, with their columns aligned on the left."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def some_of(items: Sequence[object], most: int = 10) -> str:
    """Return the first few items, for a message."""
    return ", ".join(map(str, items[:most])) + ", …" * (len(items) > most)


def listed(names: Sequence[str]) -> str:
    """Return the first few names in quotes, for a message."""
    return some_of([f"{name!r:.80}" for name in names[:13]], 12)


def tidied(text: str) -> str:
    """Return a text with its accents composed, single spaces, and no invisible marks, such as a zero-width space."""
    visible = "".join(character for character in text if unicodedata.category(character) != "Cf")
    return unicodedata.normalize("NFC", " ".join(visible.split()))


class Decoded(NamedTuple):
    """The text that some bytes hold."""

    text: str
    is_assumed: bool  # Whether it was read in the legacy encoding, which the bytes cannot confirm.


def decoded(data: bytes, legacy: str = "cp1252") -> Decoded | None:
    """Return bytes as text: in UTF-16 or UTF-32 by their byte-order mark, in UTF-8, or else in the `legacy` encoding.

    The result is None if they are in none of those.
    """
    from charset_normalizer import from_bytes

    # Given no chunk to judge by, the library takes the first encoding that fits. Its judgement misreads some UTF-8.
    match = from_bytes(
        data, steps=1, chunk_size=0, cp_isolation=["utf_32", "utf_16", "utf_8", legacy], preemptive_behaviour=False
    ).best()
    return None if match is None else Decoded(str(match), match.encoding == legacy)
