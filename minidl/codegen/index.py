"""Index arithmetic that simplifies itself, so that a kernel can see which accesses are contiguous or loop-invariant."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from minidl.support.sizes import ceil_div


class Counter(NamedTuple):
    """A loop variable, from 0 to `size - 1`."""

    name: str
    size: int


class Digit(NamedTuple):
    """`base // divisor % modulus`. It is only ever used where `base` is not negative."""

    base: Index
    divisor: int
    modulus: int | None


Atom = Counter | Digit
Term = tuple[Atom, int]  # An atom, and its factor.


class Index:
    """A constant plus multiples of counters and digits. Its value is always from `low` to `high`."""

    __slots__ = ("_hash", "_unordered", "constant", "counters", "high", "low", "terms")

    def __init__(self, terms: Iterable[Term] = (), constant: int = 0) -> None:
        self.terms, self._unordered, low, high, self.counters = _sum_of(tuple(terms))
        self.constant, self.low, self.high = constant, low + constant, high + constant
        self._hash = hash((self._unordered, constant))

    @classmethod
    def counting(cls, name: str, size: int) -> Index:
        """Return the index that runs from 0 to `size - 1`."""
        return cls([(Counter(name, size), 1)] if size > 1 else [])

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Index) and self.constant == other.constant and self._unordered == other._unordered

    def __add__(self, other: Index | int) -> Index:
        if isinstance(other, int):
            return Index(self.terms, self.constant + other) if other else self
        return Index((*self.terms, *other.terms), self.constant + other.constant)

    def __sub__(self, other: Index | int) -> Index:
        return self + other * -1

    def __mul__(self, factor: int) -> Index:
        return self if factor == 1 else Index([(a, f * factor) for a, f in self.terms], self.constant * factor)

    def __floordiv__(self, divisor: int) -> Index:
        return self.digit(divisor, None)

    def __mod__(self, modulus: int) -> Index:
        return self.digit(1, modulus)

    def digit(self, divisor: int, modulus: int | None) -> Index:
        """Return `self // divisor % modulus`."""
        if not self.terms:
            return Index(constant=self.constant // divisor % modulus if modulus else self.constant // divisor)
        if modulus == 1:
            return ZERO
        return self if divisor == 1 and modulus is None else Index([(Digit(self, divisor, modulus), 1)])

    def split(self, unit: int) -> tuple[Index, Index] | None:
        """Return (whole, rest) with `self == unit * whole + rest` and `0 <= rest < unit`, if the terms allow it."""
        rest = Index([(atom, factor) for atom, factor in self.terms if factor % unit], self.constant % unit)
        if rest.low < 0 or rest.high >= unit:
            return None
        return Index([(a, f // unit) for a, f in self.terms if f % unit == 0], self.constant // unit), rest

    def split_within(self, number: int) -> tuple[int, Index, Index] | None:
        """Return a split by the largest unit that divides `number`, with that unit."""
        for unit in sorted({number, *(math.gcd(number, factor) for _, factor in self.terms)} - {1}, reverse=True):
            if parts := self.split(unit):
                return unit, *parts
        return None


@functools.lru_cache(maxsize=2**14)
def _sum_of(terms: tuple[Term, ...]) -> tuple[tuple[Term, ...], frozenset[Term], int, int, frozenset[str]]:
    """Return the terms with the largest factor first, the set of them, their sum's range, and its counters' names."""
    summed: dict[Atom, int] = {}
    for atom, factor in terms:
        summed[atom] = summed.get(atom, 0) + factor
    terms = tuple(sorted([term for term in summed.items() if term[1]], key=lambda term: -abs(term[1])))
    low, high, counters = 0, 0, set[str]()
    for atom, factor in terms:
        ends = [factor * end for end in _range_of(atom)]
        low, high = low + min(ends), high + max(ends)
        counters |= {atom.name} if isinstance(atom, Counter) else atom.base.counters
    return terms, frozenset(terms), low, high, frozenset(counters)


def _range_of(atom: Atom) -> tuple[int, int]:
    if isinstance(atom, Counter):
        return 0, atom.size - 1
    low = atom.base.low // atom.divisor
    high = ceil_div(atom.base.high, atom.divisor) if atom.base.high < 0 else atom.base.high // atom.divisor
    if atom.modulus is None:
        return low, high
    return (0 if low >= 0 else 1 - atom.modulus), min(max(high, 0), atom.modulus - 1)


ZERO = Index()
At = tuple[Index, ...]  # A place in a tensor, with an index for each axis.


def _joined(index: Index) -> Index:
    """Put neighbouring digits of one number together again: 7 * (i // 7) + i % 7 is i."""
    digits = [(atom, factor) for atom, factor in index.terms if isinstance(atom, Digit)]
    for low, factor in digits:
        for high, high_factor in digits if low.modulus else ():
            span = low.modulus or 0
            if high.base == low.base and high.divisor == low.divisor * span and high_factor == factor * span:
                whole = low.base.digit(low.divisor, high.modulus and high.modulus * span)
                return _joined(index - Index([(low, factor), (high, high_factor)]) + whole * factor)
    return index


def _quotient(index: Index, divisor: int) -> Index:
    if parts := index.split_within(divisor):
        return _quotient(parts[1], divisor // parts[0])
    return index // divisor


def _remainder(index: Index, modulus: int) -> Index:
    if index.low >= 0 and index.high < modulus:
        return index
    if parts := index.split_within(modulus):
        unit, whole, rest = parts
        return _remainder(whole, modulus // unit) * unit + rest
    if len(index.terms) == 1 and not index.constant:
        atom, factor = index.terms[0]
        if isinstance(atom, Digit) and atom.modulus is None and factor == 1:
            return atom.base.digit(atom.divisor, modulus)
    return index % modulus


@functools.lru_cache(maxsize=2**14)
def simplified(index: Index) -> Index:
    """Return an equal index with as few digits as their ranges allow."""
    if not any(isinstance(atom, Digit) for atom, _ in index.terms):
        return index
    index = _joined(index)  # This comes first, as reducing the digits can hide that they belong together.
    total = Index(constant=index.constant)
    for atom, factor in index.terms:
        if isinstance(atom, Counter):
            total += Index([(atom, factor)])
        else:
            quotient = _quotient(simplified(atom.base), atom.divisor)
            total += (_remainder(quotient, atom.modulus) if atom.modulus else quotient) * factor
    return _joined(total)


def unravel(flat: Index, shape: Sequence[int], order: Sequence[int]) -> dict[int, Index]:
    """Return the coordinates along the axes in `order`, outermost first, of position `flat` among them."""
    coordinates, divisor = {}, 1
    outermost = next((axis for axis in order if shape[axis] > 1), None)
    for axis in reversed(order):
        coordinates[axis] = flat.digit(divisor, None if axis == outermost else shape[axis])
        divisor *= shape[axis]
    return coordinates


def position_of(at: At, shape: Sequence[int]) -> Index:
    """Return the row-major position of the element at `at`."""
    return ravel(at, [math.prod(shape[axis + 1 :]) for axis in range(len(shape))])


def digits(number: Index, sizes: Sequence[int]) -> At:
    """Return the indices of the element that has this row-major position in an array of these sizes."""
    inner = (number.digit(math.prod(sizes[axis + 1 :]), sizes[axis]) for axis in range(1, len(sizes)))
    return (number // math.prod(sizes[1:]), *inner)


@functools.lru_cache(maxsize=2**10)
def reshaped(at: At, shape: tuple[int, ...], new_shape: tuple[int, ...]) -> At:
    """Return where the element at `at` lies after a reshape."""
    coordinates = unravel(position_of(at, shape), new_shape, range(len(new_shape)))
    return tuple(simplified(coordinates[axis]) for axis in range(len(new_shape)))


@functools.lru_cache(maxsize=2**10)
def counters_of(shape: tuple[int, ...]) -> At:
    """Return a point with a counter for each axis, named i0, i1 and so on."""
    return tuple(Index.counting(f"i{axis}", size) for axis, size in enumerate(shape))


def substituted(index: Index, values: Mapping[str, Index]) -> Index:
    """Return an index with each counter replaced by the value that has its name."""
    total = Index(constant=index.constant)
    for atom, factor in index.terms:
        if isinstance(atom, Counter):
            total += values[atom.name] * factor
        else:
            total += substituted(atom.base, values).digit(atom.divisor, atom.modulus) * factor
    return total


def ravel(at: Sequence[Index], strides: Sequence[int]) -> Index:
    """Return the offset of a place in a tensor with these strides."""
    return _ravel(tuple(at), tuple(strides))


@functools.lru_cache(maxsize=2**12)
def _ravel(at: At, strides: tuple[int, ...]) -> Index:
    terms = [(atom, factor * stride) for index, stride in zip(at, strides, strict=True) for atom, factor in index.terms]
    return _joined(Index(terms, sum(index.constant * stride for index, stride in zip(at, strides, strict=True))))
