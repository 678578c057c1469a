"""Winograd's transforms, F(m×m, r×r), of vectors of channels: y = Aᵀ[(G w Gᵀ) ⊙ (Bᵀ x B)]A.

The matrices are Cook and Toom's, for the points 0, ±a, ±b and infinity. The two rows for ±a differ only in the signs
of their odd columns, which halves the work.
"""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from minidl.devices.cpu.builder import Pointer, Value
from minidl.devices.cpu.convolution.kernel import Index, Kernel
from minidl.devices.cpu.convolution.plan import Conv, Side
from minidl.support.sizes import ceil_div

Rows = list[list[float]]
Cells = Iterator[tuple[int, Value]]  # numbered row by row
# By the side of a transformed tile. ±5/8 and ±3/2 round several times less than the usual ±1 and ±2.
POINTS = {4: (0, 1, -1), 6: (0, 0.625, -0.625, 1.5, -1.5)}


class Transforms:
    def __init__(self, conv: Conv, side: int) -> None:
        points, taps = POINTS[side], conv.kernel[0]
        self.side, self.cells = side, side - taps + 1  # of a transformed tile, and of a tile of the target
        self.grid = ceil_div(conv.target.size[0], self.cells), ceil_div(conv.target.size[1], self.cells)
        self.tiles = conv.batch * math.prod(self.grid)
        others = [[q for q in points if q != p] for p in points]

        def powers(count: int, divisors: Sequence[float]) -> Rows:
            finite = [[p**n / divisor for n in range(count)] for p, divisor in zip(points, divisors, strict=True)]
            return [*finite, [0.0] * (count - 1) + [1.0]]

        self.a = powers(self.cells, [1] * len(points))
        self.g = powers(taps, [math.prod(p - q for q in roots) for p, roots in zip(points, others, strict=True)])
        self.b = [[*np.poly(roots)[::-1].tolist(), 0][:side] for roots in (*others, points)]

    def corner(self, b: Kernel, tile: Value) -> tuple[Value, Value, Value]:
        """The sample, row and column of a tile's first target pixel."""
        sample, row, column = b.digits(tile, *self.grid)
        return sample, row * self.cells, column * self.cells

    def prefetch(self, b: Kernel, windows: bool, first: Value, count: int, part: Value, of: int) -> None:
        """One of some parts of the images under `count` tiles. It leads by a row of tiles, as they are not in order."""
        side, images = (b.conv.source, b.read) if windows else (b.conv.target, b.written)
        elements = b.conv.pixels(side) * side.channels
        size = ceil_div(count * elements, self.tiles * of)
        start = images + ((first + self.grid[1]) * elements // self.tiles + part * size)
        for at in range(0, min(size, 32 * b.line), b.line):
            b.prefetch(start + at)

    def spread_tile(
        self, b: Kernel, windows: bool, tile: Value, first: Index, count: int, to: Pointer, step: int
    ) -> None:
        """Transform `count` channels of a tile's window of the source, or of the tile of the target's gradient.

        Each cell of the result lies `step` after the last. Tiles and channels past the end come out as zeros.
        """
        conv, (sample, top, left) = b.conv, self.corner(b, tile)
        side: Side = conv.source if windows else conv.target
        if windows:
            up, back = (conv.kernel[0] - 1 - n if conv.by_data else n for n in conv.before)
            top, left = top - up, left - back
        size, zeros = self.side if windows else self.cells, b.zeros(count)
        top = b.select(tile < self.tiles, top, -size)
        start = (b.read if windows else b.written) + (b.pixel(side, sample, top, left)[0] * side.channels + first)
        pixels = [
            b.either(b.pixel(side, sample, top + r, left + s)[1], start + (r * side.size[1] + s) * side.channels, zeros)
            for r in range(size)
            for s in range(size)
        ]
        with b.loop("channels", 0, count, b.lanes) as at:
            for r in range(size):
                for s in range(size, size + self.cells):  # what the next tile adds
                    b.prefetch(start + at.index + (r * side.size[1] + s) * side.channels)
            mask = b.left(at.index + first, side.channels, count if isinstance(first, Value) else None)
            cells = spread(b, self.b if windows else self.a, lambda n: b.load(pixels[n] + at.index, b.lanes, mask))
            for n, value in cells:
                b.store(to + at.index + n * step, value)


def _weighted(b: Kernel, factors: Sequence[float], values: Sequence[Value]) -> Value:
    terms = sorted(((f, v) for f, v in zip(factors, values, strict=True) if f), key=lambda term: term[0] != 1)
    total = terms[0][1] * terms[0][0]
    for factor, value in terms[1:]:
        total = total + value if factor == 1 else b.fmuladd(value, factor, total)
    return total


def _times(b: Kernel, matrix: Rows, values: Sequence[Value]) -> list[Value]:
    results = [_weighted(b, matrix[0], values)]
    for row in matrix[1:-1:2]:
        scale = next(factor for factor in row[1::2][::-1] if factor)
        even, odd = _weighted(b, row[::2], values[::2]), _weighted(b, [f / scale for f in row[1::2]], values[1::2])
        results += [b.fmuladd(odd, scale, even), b.fmuladd(odd, -scale, even)]
    return [*results, _weighted(b, matrix[-1], values)]


def _transpose_times(b: Kernel, matrix: Rows, values: Sequence[Value]) -> list[Value]:
    pairs, rows = list(zip(values[1:-1:2], values[2::2], strict=True)), [matrix[0], *matrix[1::2]]
    even, odd = [p + q for p, q in pairs], [p - q for p, q in pairs]
    return [
        _weighted(b, column, [values[0], *(odd if n % 2 else even), values[-1]])
        for n, column in enumerate(zip(*rows, strict=True))
    ]


def _both_axes(times: Callable[[list[Value]], list[Value]], size: int, cell: Callable[[int], Value]) -> Cells:
    """Cells are loaded when first needed, and come out as soon as they are known, to spare registers."""
    columns = [times([cell(r * size + s) for r in range(size)]) for s in range(size)]
    for r, row in enumerate(zip(*columns, strict=True)):
        yield from enumerate(times(list(row)), r * len(columns[0]))


def spread(b: Kernel, matrix: Rows, cell: Callable[[int], Value]) -> Cells:
    """M X Mᵀ, where `cell` gives X's cells by number."""
    return _both_axes(lambda values: _times(b, matrix, values), len(matrix[0]), cell)


def gather(b: Kernel, matrix: Rows, cell: Callable[[int], Value]) -> Cells:
    """Mᵀ X M."""
    return _both_axes(lambda values: _transpose_times(b, matrix, values), len(matrix), cell)
