"""The numbers that a kernel is either written with or given at launch.

A kernel's source is a function of a *signature*, a value that the kernel cache can look up. Where sizes are open, the
signature has a `Given` in place of each one, and so is the same at every batch size and length.
"""

import functools
import operator
import struct
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from minidl.ir import expr
from minidl.ir.dtypes import FLOATS
from minidl.ir.expr import Expr
from minidl.support.sizes import reciprocal

SMALL = 4  # Up to here, a step between lanes or a divisor has quicker code of its own, and is hardly ever a length.


class Given(NamedTuple):
    """A number that is one of a kernel's arguments."""

    slot: int


Size = int | Given
_given_at = functools.cache(Given)


class Sizes:
    """Collects the arguments of one launch that are numbers, from the slot `first` on. Fixed sizes are no arguments."""

    def __init__(self, fixed: bool, first: int) -> None:
        self.fixed, self.words, self._first = fixed, list[int](), first

    def _given(self, *words: int) -> Given:
        slot = self._first + len(self.words)
        self.words += words
        return _given_at(slot)

    def open(self, number: int) -> Size:
        """Return what stands for a number in a signature."""
        return number if self.fixed else self._given(number)

    def step(self, number: int, most: int = 1) -> Size:
        """Return what stands for a stride or an offset. One of no more than `most` stays in the code."""
        return number if self.fixed or abs(number) <= most else self._given(number)

    def divisor(self, number: int) -> Size:
        """Return what stands for a number that `Builder.divided` divides by."""
        return number if self.fixed or number <= SMALL else self._given(number, *reciprocal(number))

    def expressions(
        self, nodes: Iterable[Expr], value_of: Callable[[Expr], Any] = operator.attrgetter("value")
    ) -> dict[Expr, Expr]:
        """Return each node of a walk with its constants, such as a mean's `1 / count`, as nodes with the op "given".

        `value_of` gives the new `value` of each other node that has one.
        """
        done: dict[Expr, Expr] = {}
        for node in nodes:
            if node.op == "const":
                stays = self.fixed or expr.is_trivial(node)
                done[node] = node if stays else Expr("given", (), node.dtype, self._given(_as_word(node)))
            else:
                value = None if node.value is None else value_of(node)
                done[node] = Expr(node.op, tuple(map(done.__getitem__, node.args)), node.dtype, value)
        return done


def _as_word(constant: Expr) -> int:
    """Return the bits of a constant as a float64 or as an integer of 64 bits."""
    value = expr.constant_value(constant)
    packed = struct.pack("d", value) if constant.dtype in FLOATS else struct.pack("Q", int(value) % 2**64)
    return int(struct.unpack("q", packed)[0])
