"""The builder of convolution kernels: their arguments, their epilogue, and the register tile that does the products."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from minidl.devices.cpu.builder import I64, Builder, Pointer, Type, Value
from minidl.devices.cpu.convolution.plan import LINE, Conv, Side, padded
from minidl.devices.cpu.isa import Isa

LEAD_BYTES = 3072
MOST_ROWS = 12  # in a tile whose rows each take a general register

Index = Value | int
Ahead = Sequence[tuple[Pointer, int]]  # addresses to prefetch, each with its step for one turn of a product


class Tile(NamedTuple):
    """A block of a matrix product's result that stays in registers."""

    rows: int
    vectors: int


def best_tiles(
    isa: Isa, itemsize: int, columns: int, whole: int | None = None, most_rows: int = MOST_ROWS
) -> list[Tile]:
    """The tiles that fill the registers, those that waste the fewest lanes and load the least first.

    A turn of the product holds a row of vectors, a broadcast and, without FMA, a product beside the sums. `whole` is
    the number of rows, if a partial tile of them costs as much as a full one.
    """

    def cost(tile: Tile) -> float:
        sums = tile.rows * tile.vectors
        waste = padded(columns, tile.vectors * isa.lanes(itemsize)) * (padded(whole, tile.rows) if whole else 1)
        return waste * (max(sums, tile.rows + tile.vectors, 8) + 0.3 * (tile.rows + 2 * tile.vectors)) / sums

    tiles = []
    for vectors in range(1, isa.registers // 8 + 2):
        rows = min((isa.registers - vectors - 1 - (not isa.fma)) // vectors, most_rows)
        tiles.append(min((Tile(n, vectors) for n in range(1, rows + 1)), key=cost))
    return sorted(tiles, key=cost)


class Matrix(NamedTuple):
    start: Pointer
    row_step: int
    column_step: int = 1


class Kernel(Builder):
    """Every kernel takes the same arguments: x, w, y, the workspace, the launch's two words, the addends.

    The first word says where to find the packed filter, and `report_unless_finite` sets the second.
    """

    def __init__(self, isa: Isa, conv: Conv) -> None:
        super().__init__(isa)
        self.conv, self.element, self.lanes = conv, Type("f", 8 * conv.itemsize), isa.lanes(conv.itemsize)
        self.line = LINE // conv.itemsize
        x, self.filter, y, self.workspace = (self.pointer(slot, self.element) for slot in range(4))
        self.read, self.written = (y, x) if conv.by_data else (x, y)  # the images of `conv.source` and `conv.target`
        self.packed = self.address(self.load(self.pointer(4, I64)))
        self.addends = [self.pointer(5 + n, self.element) for n in range(conv.addends)]
        self.zero = self.constant(self.element.vector(self.lanes), 0)
        self._constants: list[str] = []

    def source(self, optimised: bool = True) -> str:
        return "\n".join([*self._constants, super().source(optimised)])

    def _constant(self, element: Type, count: int, contents: str) -> Pointer:
        name = f"@constant{len(self._constants)}"
        self._constants.append(f"{name} = private constant [{count} x {element}] {contents}, align {LINE}")
        return Pointer(self, element, name)

    def zeros(self, count: int) -> Pointer:
        """A pixel of the padding."""
        return self._constant(self.element, padded(count, self.lanes), "zeroinitializer")

    def table(self, rows: Sequence[Sequence[int]]) -> Callable[[Value], list[Value]]:
        """A function that loads one of the rows."""
        cells, width = [f"i64 {int(cell)}" for row in rows for cell in row], len(rows[0])
        start = self._constant(I64, len(cells), f"[{', '.join(cells)}]")
        return lambda row: [self.load(start + row * width + column) for column in range(width)]

    def address(self, number: Value) -> Pointer:
        return Pointer(self, self.element, self.emit(I64, f"inttoptr {number} to ptr").name)

    def either(self, condition: Value, then: Pointer, otherwise: Pointer) -> Pointer:
        return Pointer(self, self.element, self.emit(I64, f"select {condition}, {then}, {otherwise}").name)

    def vectors(self, start: Pointer, step: int) -> Callable[[int], Value]:
        """A function that loads one of a series."""
        return lambda number: self.load(start + number * step, self.lanes)

    def lead(self, step: int) -> int:
        """How far ahead to prefetch, in whole steps of this many elements, to hide the latency of memory."""
        return padded(LEAD_BYTES // self.conv.itemsize, step)

    def digits(self, number: Value, *sizes: int) -> list[Value]:
        """The indices of an array's element, given the sizes of all its axes but the first."""
        indices = []
        for size in reversed(sizes):
            above = self.binary("udiv", number, size)
            indices.append(number - above * size)
            number = above
        return [number, *reversed(indices)]

    def inside(self, index: Value, size: Index) -> Value:
        return self.compare("lt", index, size, unsigned=True)

    def pixel(self, side: Side, sample: Value, row: Value, column: Value) -> tuple[Value, Value]:
        """A pixel's number, and whether it is one of the images' own rather than padding."""
        height, width = side.size
        return (sample * height + row) * width + column, self.inside(row, height) & self.inside(column, width)

    def left(self, first: Index, total: int, block: int | None = None) -> Index | None:
        """The mask for a vector at `first` of `total` columns; none if the blocks of them always end with the last."""
        return total - first if total % (block or self.lanes) else None

    def finished(self, value: Value, channel: Value, offset: Value, mask: Index | None) -> Value:
        """A vector of the forward convolution after the fused bias, residual and ReLU."""
        for addend, at in zip(self.addends, (channel, offset), strict=False):
            value += self.load(addend + at, self.lanes, mask)
        return self.maximum(value, 0) if self.conv.relu else value

    def report_unless_finite(self, total: Value) -> None:
        """Tell the launch if a sum of results, lane by lane, is infinite or NaN."""
        total = self.total(total)
        with self.when(~(total - total).equals(0)):
            self.store(self.pointer(4, I64) + 1, self.constant(I64, 1))

    def transposed(self, rows: list[Value]) -> list[Value]:
        """A square of vectors, by swapping ever smaller blocks across the diagonal."""
        lanes, rows = self.lanes, list(rows)
        for step in (lanes >> n for n in range(1, lanes.bit_length())):
            low = [lane + lanes - step if lane & step else lane for lane in range(lanes)]
            for upper in (row for row in range(lanes) if not row & step):
                pair = rows[upper], rows[upper + step]
                rows[upper], rows[upper + step] = (self.shuffle(*pair, [n + by for n in low]) for by in (0, step))
        return rows

    def product(
        self,
        sums: Sequence[Value],
        rows: Sequence[Pointer],
        right: Matrix,
        depth: Index,
        step: int = 1,
        masks: Sequence[Index | None] = (),
        ahead: Ahead = (),
    ) -> list[Value]:
        """A tile's sums, row by row, plus `depth` products of an element of each of `rows` and a row of `right`."""
        vectors = len(sums) // len(rows)
        most = 2 if len(sums) > 12 else 4  # enough turns at once to hide the loop's own instructions
        turns = 1 if isinstance(depth, Value) else depth if depth <= 3 else math.gcd(depth, most)
        with self.loop("depth", 0, depth, turns, sums) as loop:
            start, lefts = right.start + loop.index * right.row_step, [row + loop.index * step for row in rows]
            for turn in range(turns):
                for pointer, stride in ahead:
                    self.prefetch(pointer + (loop.index + turn) * stride)
                columns = [
                    self.load(start + (turn * right.row_step + n * self.lanes), self.lanes, masks[n] if masks else None)
                    for n in range(vectors)
                ]
                for row, pointer in enumerate(lefts):
                    factor = self.splat(self.load(pointer + turn * step), self.lanes)
                    for n, column in enumerate(columns, row * vectors):
                        loop.carried[n] = self.fmuladd(factor, column, loop.carried[n])
        return loop.carried

    def multiply(
        self,
        tile: Tile,
        sizes: tuple[int, int, Index],
        left: Matrix,
        right: Matrix,
        result: Matrix,
        adding: Value | None = None,
        ahead: Callable[[Value, Value], Ahead] = lambda panel, row: (),
    ) -> None:
        """`result = left @ right` for (rows, depth, columns), plus what `result` holds if `adding`.

        The columns are taken in whole panels of a tile's width, and `right.column_step` leads from one to the next.
        """
        (rows, depth, columns), width = sizes, tile.vectors * self.lanes
        whole = rows - rows % tile.rows
        with self.loop("panels", 0, (columns + width - 1) // width) as panel:
            factors = right._replace(start=right.start + panel.index * right.column_step)
            for first, stop, height in ((0, whole, tile.rows), (whole, rows, rows - whole)):
                if first == stop:
                    continue
                with self.loop("tiles", first, stop, height) as row:
                    corner = result.start + (row.index * result.row_step + panel.index * width)
                    cells = [
                        corner + (r * result.row_step + n) for r in range(height) for n in range(0, width, self.lanes)
                    ]
                    lefts = [left.start + row.index * left.row_step + r * left.row_step for r in range(height)]
                    wanted = ahead(panel.index, row.index // tile.rows)
                    sums = self.product([self.zero] * len(cells), lefts, factors, depth, left.column_step, (), wanted)
                    if adding is not None:
                        with self.when(adding, sums) as sums:
                            sums[:] = [a + self.load(cell, self.lanes) for a, cell in zip(sums, cells, strict=True)]
                    for cell, value in zip(cells, sums, strict=True):
                        self.store(cell, value)
