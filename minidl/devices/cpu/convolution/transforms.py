"""Winograd's transforms, F(m×m, r×r), of vectors of channels: y = Aᵀ[(G w Gᵀ) ⊙ (Bᵀ x B)]A.

The matrices are Cook and Toom's, for the points 0, ±a, ±b and infinity. The two rows for ±a differ only in the signs
of their odd columns, which halves the work.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from minidl.devices.cpu.builder import Pointer, Value
from minidl.devices.cpu.convolution.builder import ConvBuilder
from minidl.devices.cpu.convolution.plan import Conv
from minidl.devices.cpu.tiles import Fetch, Index
from minidl.support.sizes import ceil_div

Rows = list[list[float]]
Cells = Iterator[tuple[int, Value]]  # Each cell of a square comes with its number, row by row.
# The points for each side of a transformed tile. ±5/8 and ±3/2 round several times less than the usual ±1 and ±2.
POINTS = {4: (0, 1, -1), 6: (0, 0.625, -0.625, 1.5, -1.5)}
LINES_AHEAD = 2  # Each cell of the scratch is a stream, and those are more than the processor follows by itself.


class Transforms:
    """The matrices A, G and Bᵀ for transformed tiles of one side, and the tiles into which they cut the target."""

    def __init__(self, conv: Conv, side: int) -> None:
        points, taps, size = POINTS[side], conv.kernel[-1], conv.target.size
        self.side, self.cells = side, side - taps + 1  # `cells` is the side of a tile of the target.
        self.grid = *size[:-2], ceil_div(size[-2], self.cells), ceil_div(size[-1], self.cells)
        self.sample_tiles = math.prod(self.grid)
        others = [[q for q in points if q != p] for p in points]

        def powers(count: int, divisors: Sequence[float]) -> Rows:
            finite = [[p**n / divisor for n in range(count)] for p, divisor in zip(points, divisors, strict=True)]
            return [*finite, [0.0] * (count - 1) + [1.0]]

        self.a = powers(self.cells, [1] * len(points))
        self.g = powers(taps, [math.prod(p - q for q in roots) for p, roots in zip(points, others, strict=True)])
        self.b = [[*np.poly(roots)[::-1].tolist(), 0][:side] for roots in (*others, points)]

    def corner(self, b: ConvBuilder, tile: Value) -> list[Value]:
        """Return the sample of a tile's first target pixel, and then its index along each axis."""
        *plane, row, column = b.unravel(tile, *self.grid)
        return [*plane, row * self.cells, column * self.cells]

    def share(self, b: ConvBuilder, source: bool, first: Value, count: int, part: Value, parts: int) -> Fetch:
        """Return one of some parts of the source or the target under `count` tiles, from the tile `first` on."""
        conv = b.conv
        side, operand = (conv.source, b.read) if source else (conv.target, b.written)
        elements = math.prod(side.size) * side.channels
        size = ceil_div(count * elements, self.sample_tiles * parts)
        lead = self.grid[-1]  # Tiles do not follow the order of memory, but rows of them do.
        if source and conv.planes > 1:  # Only the last plane under the filter is new.
            lead += math.prod(self.grid[-2:]) * (conv.kernel[-3] // 2)
        start = operand + ((first + lead) * elements // self.sample_tiles + part * size)
        return Fetch(start, size)

    def transform_tile(
        self, b: ConvBuilder, tile: Value, filter_plane: Index | None, first: Index, count: int, to: Pointer, step: int
    ) -> None:
        """Transform `count` channels, from `first` on, of a tile's window of the source under one plane of the filter.

        With no `filter_plane` it takes the tile itself, of the target's gradient. Each cell of the result lies `step`
        after the last. Tiles and channels past the end come out as zeros.
        """
        conv, (sample, *plane, top, left) = b.conv, self.corner(b, tile)
        if filter_plane is None:
            side, operand, matrix = conv.target, b.written, self.a
        else:
            side, operand, matrix = conv.source, b.read, self.b
            up, back = (conv.kernel[-1] - 1 - n if conv.by_data else n for n in conv.before[-2:])
            plane, top, left = b.source_plane(plane, filter_plane), top - up, left - back
        size, width, zeros = len(matrix[0]), side.size[-1], b.zeros(count)
        top = b.select(tile < b.batch * self.sample_tiles, top, -size)
        start = operand + (b.pixel(side, sample, *plane, top, left)[0] * side.channels + first)
        pixels = []
        for r, s in itertools.product(range(size), repeat=2):
            _, real = b.pixel(side, sample, *plane, top + r, left + s)
            pixels.append(b.either(real, start + (r * width + s) * side.channels, zeros))
        with b.loop("channels", 0, count, b.lanes) as at:
            for r, s in itertools.product(range(size), range(size, size + self.cells)):  # The next tile adds these.
                b.prefetch(start + at.index + (r * width + s) * side.channels)
            mask = b.tail_mask(at.index + first, side.channels, count if isinstance(first, Value) else None)
            for n, value in transform(b, matrix, lambda n: b.load(pixels[n] + at.index, b.lanes, mask)):
                b.prefetch(to + at.index + (n * step + LINES_AHEAD * b.line))
                b.store(to + at.index + n * step, value)


def load_cell(b: ConvBuilder, start: Pointer, step: int, number: int) -> Value:
    """Return a vector of one of the scratch's cells, which lie `step` apart, and prefetch what follows it."""
    b.prefetch(start + (number * step + LINES_AHEAD * b.line))
    return b.load(start + number * step, b.lanes)


def _weighted(b: ConvBuilder, factors: Sequence[float], values: Sequence[Value]) -> Value:
    """Return a weighted sum, with no work for a factor of 0 and no multiplication for one of 1."""
    terms = sorted(((f, v) for f, v in zip(factors, values, strict=True) if f), key=lambda term: term[0] != 1)
    total = terms[0][1] * terms[0][0]
    for factor, value in terms[1:]:
        total = total + value if factor == 1 else b.fmuladd(value, factor, total)
    return total


def _times(b: ConvBuilder, matrix: Rows, values: Sequence[Value]) -> list[Value]:
    """Return `matrix @ values`. The rows for ±a are the sum and the difference of an even and an odd part."""
    results = [_weighted(b, matrix[0], values)]
    for row in matrix[1:-1:2]:
        scale = next(factor for factor in row[1::2][::-1] if factor)
        even, odd = _weighted(b, row[::2], values[::2]), _weighted(b, [f / scale for f in row[1::2]], values[1::2])
        results += [b.fmuladd(odd, scale, even), b.fmuladd(odd, -scale, even)]
    return [*results, _weighted(b, matrix[-1], values)]


def _transpose_times(b: ConvBuilder, matrix: Rows, values: Sequence[Value]) -> list[Value]:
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


def transform(b: ConvBuilder, matrix: Rows, cell: Callable[[int], Value]) -> Cells:
    """Return the cells of M X Mᵀ, where `cell` gives X's cells by number."""
    return _both_axes(lambda values: _times(b, matrix, values), len(matrix[0]), cell)


def transform_back(b: ConvBuilder, matrix: Rows, cell: Callable[[int], Value]) -> Cells:
    """Return the cells of Mᵀ X M."""
    return _both_axes(lambda values: _transpose_times(b, matrix, values), len(matrix), cell)
