"""The numbers in a generated kernel's statements, which stay in its code or become arguments.

A writer marks each number that can change with a tensor's shape. Where sizes are fixed the marks are just removed.
Where they are open each becomes a word of the kernel's argument, and the source is the same at other sizes.
"""

import operator
import re
import struct
from collections.abc import Sequence

from minidl.support.sizes import reciprocal

SMALL = 8  # Up to here, a stride or an offset counts lanes, and is hardly ever a length.
# A size is taken with what it multiplies, so that two which are equal by chance stay apart.
_MARK = re.compile(r"(\b\w+ \* )?@(\w+)\[([^\]]+)\]")
_BARE_MARK = re.compile(r"@\w+\[([^\]]+)\]")
_TYPES = {"size": "int", "extent": "int", "divisor": "Divisor", "radix": "Divisor"}
_FORMATS = {"f32": "f4x", "f64": "d"}


def size(number: int) -> str:
    """Return C for an int that is a stride or an offset."""
    return str(number) if abs(number) <= SMALL else f"@size[{number}]"


def extent(number: int) -> str:
    """Return C for a u32 that is an argument however small it is."""
    return f"u32(@extent[{number}])"


def divisor(number: int) -> str:
    """Return C for the right operand of `/` or `%` in an index. It may be a short length, counted in vectors."""
    return str(number) if number <= 2 else f"@divisor[{number}]"


def radix(number: int) -> str:
    """Return C for such an operand that is an argument however small it is."""
    return f"@radix[{number}]"


def constant(c_type: str, literal: str) -> str:
    """Return C for a constant of a formula, such as a mean's `1 / count`."""
    return f"{c_type}(@{c_type}[{literal}])"


def fixed(lines: Sequence[str]) -> list[str]:
    """Return statements with their numbers in the code."""
    return _BARE_MARK.sub(operator.itemgetter(1), "\n".join(lines)).split("\n")


def opened(lines: Sequence[str]) -> tuple[list[str], bytes]:
    """Return statements that take their numbers from `jobs.sizes`, and the words that it holds."""
    slots: dict[object, int] = {}
    words = bytearray()

    def argument(mark: re.Match[str]) -> str:
        before, kind, literal = mark.groups("")
        # Equal terms share a word, so that the compiler can share their instructions.
        key = mark.start() if kind in ("extent", "radix") else mark[0]
        if key not in slots:
            slots[key] = len(words) // 8
            words.extend(_words(kind, literal))
        return f"{before}given<{_TYPES.get(kind, kind)}>(jobs, {slots[key]})"

    return _MARK.sub(argument, "\n".join(lines)).split("\n"), bytes(words)


def _words(kind: str, literal: str) -> bytes:
    if kind in ("divisor", "radix"):
        return struct.pack("4I", int(literal), *reciprocal(int(literal)), 0)
    if kind in _FORMATS:
        return struct.pack(_FORMATS[kind], float(literal))
    return struct.pack("Q", int(literal.removesuffix("ull")) % 2**64)
