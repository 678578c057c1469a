"""Text for people to read."""

from collections.abc import Sequence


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
