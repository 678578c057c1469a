"""Arithmetic on sizes, and numbers of bytes as people write them."""

import re
from fractions import Fraction
from typing import Any, TypeVar

from numpy.typing import NDArray

from minidl.support.arguments import is_integer
from minidl.support.errors import ArgumentError

_Count = TypeVar("_Count", int, NDArray[Any])
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12, "ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}


def ceil_div(count: _Count, size: int) -> _Count:
    """Return how many groups of `size` it takes to hold `count` items."""
    groups: _Count = -(-count // size)
    return groups


def round_up(count: _Count, multiple: int) -> _Count:
    """Return the least multiple that is at least `count`."""
    rounded: _Count = ceil_div(count, multiple) * multiple
    return rounded


def aligned(nbytes: int) -> int:
    """Return the room that a buffer takes in an arena or a workspace, so that the next starts as libraries need."""
    return round_up(nbytes, 256)


def even_block(total: int, most: int, multiple: int = 1) -> int:
    """Return the size that cuts `total` into the fewest blocks of about `most` or less, all of much the same size."""
    blocks = ceil_div(total, round_up(max(most, 1), multiple))
    return round_up(ceil_div(total, blocks), multiple)


def power_of_two_above(count: int) -> int:
    """Return the least power of two that is at least `count`."""
    return 1 << (count - 1).bit_length()


def power_of_two_below(count: int) -> int:
    """Return the greatest power of two that is at most `count`, or 1."""
    return 1 << max(count.bit_length() - 1, 0)


def reciprocal(divisor: int) -> tuple[int, int]:
    """Return a factor of 32 bits and a shift with `n // divisor == n * factor >> shift` for every `n` below 2³¹."""
    shift = 31 + (divisor - 1).bit_length()
    return ceil_div(1 << shift, divisor), shift


def parse_bytes(size: Any, what: str = "a workspace limit") -> int:
    """Return a number of bytes from a whole number, or from text such as "64MiB" or "1.5 GB"."""
    if (is_integer(size) or (isinstance(size, float) and size.is_integer())) and size >= 0:
        return int(size)
    pattern = r"\s*([0-9]{1,20}(?:\.[0-9]{1,20})?)\s*(?:([kmgt]i?)?b)?\s*"
    if isinstance(size, str) and (match := re.fullmatch(pattern, size.lower())):
        return int(Fraction(match[1]) * _UNITS[match[2] or ""])
    raise ArgumentError(
        f"{what} is a whole number of bytes, 0 or more, or text such as '64MiB' or '1GB', but got {size!r}."
    )


def format_bytes(count: int) -> str:
    """Return a number of bytes as text, such as "1.5 GiB"."""
    power = min(max(count.bit_length() - 1, 0) // 10, 4)
    return f"{count / 1024**power:.1f} {'KMGT'[power - 1]}iB" if power else f"{count} B"


def format_bytes_above(count: int) -> str:
    """Return text such as "1434MiB", which `parse_bytes` reads as at least `count`, and at most 1% more."""
    power = max((power for power in range(1, 5) if count >= 100 * 1024**power), default=0)
    return f"{ceil_div(count, 1024**power)}{'KMGT'[power - 1]}iB" if power else f"{count}B"
