"""Winograd's transforms, F(m×m, r×r), of vectors of channels: y = Aᵀ[(G w Gᵀ) ⊙ (Bᵀ x B)]A.

The matrices are Cook and Toom's, for the points 0, ±a, ±b and infinity. The two rows for ±a differ only in the signs
of their odd columns, which halves the work.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from minidl.devices.cpu.llvm.builder import Builder
from minidl.devices.cpu.llvm.values import Value

Rows = list[list[float]]
Cells = Iterator[tuple[int, Value]]  # Each cell of a square comes with its number, row by row.
# The points for each side of a transformed tile. ±11/16 and ±3/2 round several times less than the usual ±1 and ±2.
POINTS = {4: (0, 1, -1), 6: (0, 0.6875, -0.6875, 1.5, -1.5)}


class Matrices(NamedTuple):
    """A, G and Bᵀ. Each has a row for each point, of which the last is infinity."""

    a: Rows
    g: Rows
    b: Rows

    @classmethod
    def of(cls, side: int, taps: int) -> "Matrices":
        points = POINTS[side]
        others = [[q for q in points if q != p] for p in points]

        def powers(count: int, divisors: Sequence[float]) -> Rows:
            finite = [[p**n / divisor for n in range(count)] for p, divisor in zip(points, divisors, strict=True)]
            return [*finite, [0.0] * (count - 1) + [1.0]]

        return cls(
            powers(side - taps + 1, [1] * len(points)),
            powers(taps, [math.prod(p - q for q in roots) for p, roots in zip(points, others, strict=True)]),
            [[*np.poly(roots)[::-1].tolist(), 0][:side] for roots in (*others, points)],
        )


def _weighted(b: Builder, factors: Sequence[float], values: Sequence[Value]) -> Value:
    """Return a weighted sum, with no work for a factor of 0 and no multiplication for one of 1."""
    terms = sorted(((f, v) for f, v in zip(factors, values, strict=True) if f), key=lambda term: term[0] != 1)
    total = terms[0][1] * terms[0][0]
    for factor, value in terms[1:]:
        total = total + value if factor == 1 else b.fmuladd(value, factor, total)
    return total


def _times(b: Builder, matrix: Rows, values: Sequence[Value]) -> list[Value]:
    """Return `matrix @ values`. The rows for ±a are the sum and the difference of an even and an odd part."""
    results = [_weighted(b, matrix[0], values)]
    for row in matrix[1:-1:2]:
        scale = next(factor for factor in row[1::2][::-1] if factor)
        even, odd = _weighted(b, row[::2], values[::2]), _weighted(b, [f / scale for f in row[1::2]], values[1::2])
        results += [b.fmuladd(odd, scale, even), b.fmuladd(odd, -scale, even)]
    return [*results, _weighted(b, matrix[-1], values)]


def _transpose_times(b: Builder, matrix: Rows, values: Sequence[Value]) -> list[Value]:
    """Return `matrix.T @ values`. Even columns take the sum of the values for ±a, and odd ones their difference."""
    pairs, rows = list(zip(values[1:-1:2], values[2::2], strict=True)), [matrix[0], *matrix[1::2]]
    even, odd = [p + q for p, q in pairs], [p - q for p, q in pairs]
    return [
        _weighted(b, column, [values[0], *(odd if n % 2 else even), values[-1]])
        for n, column in enumerate(zip(*rows, strict=True))
    ]


def _both_axes(times: Callable[[list[Value]], list[Value]], size: int, cell: Callable[[int], Value]) -> Cells:
    """Apply `times` to a square's columns and then its rows. To spare registers, cells are loaded and given lazily."""
    columns = [times([cell(r * size + s) for r in range(size)]) for s in range(size)]
    for r, row in enumerate(zip(*columns, strict=True)):
        yield from enumerate(times(list(row)), r * len(columns[0]))


def transform(b: Builder, matrix: Rows, cell: Callable[[int], Value]) -> Cells:
    """Return the cells of M X Mᵀ, where `cell` gives X's cells by number."""
    return _both_axes(lambda values: _times(b, matrix, values), len(matrix[0]), cell)


def transform_back(b: Builder, matrix: Rows, cell: Callable[[int], Value]) -> Cells:
    """Return the cells of Mᵀ X M."""
    return _both_axes(lambda values: _transpose_times(b, matrix, values), len(matrix), cell)
