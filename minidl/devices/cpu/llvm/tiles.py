"""Register tiles, in which the kernels of convolutions and matrix products do their multiplications."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from minidl.devices.cpu.isa import LINE, Isa
from minidl.devices.cpu.llvm.builder import Builder, Pointer
from minidl.devices.cpu.llvm.values import I1, Index, Type, Value
from minidl.support.sizes import ceil_div, round_up

MOST_FETCHES = 8  # So many prefetches in one turn of a loop already ask for more than memory can give.
MOST_SUMS = 25  # With more, LLVM spills some of a tile's sums around its loop.
MOST_ROWS = 8  # Each row of a tile takes a general register for its address, and x86-64 has no more to spare.


class Fetch(NamedTuple):
    """Rows of elements that a product prefetches. It spreads their lines over its loop, as a burst would stall it."""

    start: Pointer
    length: int
    rows: int = 1
    pitch: Index = 0

    @classmethod
    def share(cls, start: Pointer, size: int, part: Value, parts: int) -> "Fetch":
        """Return one of some equal parts of a run of memory."""
        return cls(start + part * ceil_div(size, parts), ceil_div(size, parts))


class Count(NamedTuple):
    """A number of rows or of terms that is known only at launch."""

    value: Index
    most: int = 0  # Prefetches are spread over this many terms, and a last tile suits this many rows.
    unit: int = 1  # The terms are taken in groups of this many, so a last group must be filled up with zeros.


def divides(unit: Index, count: Index) -> bool:
    """Return whether a count is known, while the kernel is written, to be a multiple of a unit."""
    return isinstance(unit, int) and isinstance(count, int) and count % unit == 0


class Tile(NamedTuple):
    """A block of a matrix product's result that stays in registers."""

    rows: int
    vectors: int


def best_tiles(
    isa: Isa, itemsize: int, columns: int, whole: int | None = None, most_rows: int = MOST_ROWS
) -> list[Tile]:
    """Return the tiles that fill the registers, first those that waste the fewest lanes and load the least.

    Beside the sums, an iteration holds a row of vectors, a broadcast and, without FMA, a product. `whole` is the
    number of rows in the matrix, if a partial tile of them costs as much as a full one.
    """

    def cost(tile: Tile) -> float:
        sums = tile.rows * tile.vectors
        computed = round_up(columns, tile.vectors * isa.lanes(itemsize)) * (round_up(whole, tile.rows) if whole else 1)
        # An iteration is bound by its multiplications, its loads or their latency, and pays a little for each load.
        cycles = max(sums, tile.rows + tile.vectors, 8) + 0.3 * (tile.rows + 2 * tile.vectors)
        return computed * cycles / sums

    tiles = []
    for vectors in range(1, isa.registers // 8 + 2):
        most_sums = min(isa.registers - vectors - 1 - (not isa.fma), MOST_SUMS)
        rows = min(most_sums // vectors, most_rows)
        tiles.append(min((Tile(n, vectors) for n in range(1, rows + 1)), key=cost))
    return sorted(tiles, key=cost)


class Matrix(NamedTuple):
    """A matrix in memory: its first element, and the steps in elements to the next row and the next column."""

    start: Pointer
    row_step: Index
    column_step: Index = 1

    def moved(self, offset: Index) -> "Matrix":
        return self._replace(start=self.start + offset)


class TileBuilder(Builder):
    """A Builder of kernels that multiply matrices a register tile at a time."""

    def __init__(self, isa: Isa, itemsize: int) -> None:
        super().__init__(isa)
        self.element, self.lanes, self.line = Type("f", 8 * itemsize), isa.lanes(itemsize), LINE // itemsize
        self.zero = self.constant(self.element.vector(self.lanes), 0)

    # Memory

    def zeros(self, count: int) -> Pointer:
        """Return the address of this many zeros, which stand for a pixel of the padding."""
        return self._constant(self.element, round_up(count, self.lanes), "zeroinitializer")

    def fill(self, start: Pointer, count: Index, number: float = 0) -> None:
        """Set `count` elements, rounded up to whole vectors."""
        with self.loop("fill", 0, count, self.lanes) as at:
            self.store(start + at.index, self.constant(self.zero.type, number))

    def vectors(self, start: Pointer, step: Index) -> Callable[[int], Value]:
        """Return a function that loads one, by its number, of the vectors that lie `step` elements apart."""
        return lambda number: self.load(start + number * step, self.lanes)

    def tail_mask(self, first: Index, total: Index, block: int | None = None) -> Index | None:
        """Return the mask of a vector that starts at column `first` of `total`, or None if `block` divides `total`."""
        return None if divides(block or self.lanes, total) else total - first

    # Products

    def transposed(self, rows: list[Value]) -> list[Value]:
        """Return the transpose of a square of vectors, made by swapping ever smaller blocks across the diagonal."""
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
        depth: int | Count,
        step: Index = 1,
        masks: Sequence[Index | None] = (),
        fetches: Sequence[Fetch] = (),
    ) -> list[Value]:
        """Return a register tile's sums, row by row, after adding `depth` outer products to them.

        Each multiplies the next element of each of `rows`, which lie `step` apart, by the next row of `right`.
        """
        vectors, (count, most, unit) = len(sums) // len(rows), (depth,) * 3 if isinstance(depth, int) else depth
        # Two turns of a large tile, or four of a small one, are enough work to hide the loop's own instructions.
        unrolled = next(n for n in ((2, 3, 1) if len(sums) > 12 else (4, 2, 3, 1)) if unit % n == 0)
        with self.loop("depth", 0, count, unrolled, sums) as loop:
            start, lefts = right.start + loop.index * right.row_step, [row + loop.index * step for row in rows]
            for k in range(unrolled):
                columns = [
                    self.load(start + (k * right.row_step + n * self.lanes), self.lanes, masks[n] if masks else None)
                    for n in range(vectors)
                ]
                for row, pointer in enumerate(lefts):
                    factor = self.splat(self.load(pointer + k * step), self.lanes)
                    for n, column in enumerate(columns, row * vectors):
                        loop.carried[n] = self.fmuladd(factor, column, loop.carried[n])
            # These come last. If they come first, LLVM may hoist every broadcast above them, and spill the sums.
            if isinstance(step, int) and step >= self.line:  # The next tiles read the next line of each column.
                for k in range(unrolled):
                    self.prefetch(lefts[0] + (k * step + self.line))
            for fetch in fetches:
                self._fetch_share(fetch, loop.index, unrolled, most)
        return loop.carried

    def _fetch_share(self, fetch: Fetch, index: Value, step: int, end: int) -> None:
        """Prefetch the lines that fall to one turn of a loop over `range(0, end, step)`."""
        columns, turns = range(0, fetch.length, self.line), ceil_div(end, step)
        together = min(ceil_div(fetch.rows * len(columns), turns), MOST_FETCHES)
        if fetch.rows == 1:
            pace = min(ceil_div(fetch.length, end), MOST_FETCHES * self.line // step)
            offsets = [index * pace + column for column in columns[:together]]
        else:
            shares = min(ceil_div(fetch.rows * len(columns), together), turns)
            share = index * ceil_div(shares << 16, end) >> 16
            lines = list(itertools.islice(itertools.product(range(fetch.rows), columns), shares * together))
            lines += lines[-1:] * ((shares + 1) * together - len(lines))  # Rounding can reach one share more.
            if isinstance(fetch.pitch, int):
                line_at = self.table([[row * fetch.pitch + column] for row, column in lines])
                offsets = [line_at(share * together + n)[0] for n in range(together)]
            else:
                line_at = self.table(lines)
                offsets = [r * fetch.pitch + c for r, c in (line_at(share * together + n) for n in range(together))]
        for offset in offsets:
            self.prefetch(fetch.start + offset, soon=False)

    def multiply(
        self,
        tile: Tile,
        sizes: tuple[int | Count, int | Count, Index],
        left: Matrix,
        right: Matrix,
        result: Matrix,
        adding: Value | bool = False,
        fetches: Callable[[Value, Value], Sequence[Fetch]] = lambda panel, row: (),
    ) -> None:
        """Store `left @ right` in `result`, or add it to that if `adding`. `sizes` are (rows, depth, columns).

        The columns are taken in whole panels of a tile's width, and `right.column_step` leads from one to the next.
        `fetches` is given the number of each tile's panel, and of its row of tiles. Rows that are known only at
        launch are computed up to the end of their last tile.
        """
        (rows, depth, columns), width = sizes, tile.vectors * self.lanes
        stretches = self._stretches(rows, tile.rows)
        with self.loop("panels", 0, self.blocks(columns, width)) as panel:
            factors = right.moved(panel.index * right.column_step)
            for first, stop, height in stretches:
                with self.loop("tiles", first, stop, height) as row:
                    corner = result.start + (row.index * result.row_step + panel.index * width)
                    cells = [
                        corner + (r * result.row_step + n) for r in range(height) for n in range(0, width, self.lanes)
                    ]
                    lefts = [left.start + row.index * left.row_step + r * left.row_step for r in range(height)]
                    wanted = fetches(panel.index, row.index // tile.rows)
                    for cell in cells[:: self.line // self.lanes] if isinstance(adding, Value) else ():
                        self.prefetch(cell)
                    sums = self.product([self.zero] * len(cells), lefts, factors, depth, left.column_step, (), wanted)
                    if adding is not False:
                        with self.when(self.constant(I1, 1) if adding is True else adding, sums) as sums:
                            sums[:] = [a + self.load(cell, self.lanes) for a, cell in zip(sums, cells, strict=True)]
                    for cell, value in zip(cells, sums, strict=True):
                        self.store(cell, value)

    def _stretches(self, rows: int | Count, height: int) -> list[tuple[Index, Index, int]]:
        """Return the range of the rows that whole tiles take and any that a lower one does, each with its height."""
        count, left_over = (rows, rows % height) if isinstance(rows, int) else (rows.value, rows.most % height)
        if not left_over:
            return [(0, count, height)]
        whole = self.blocks(count + (height - left_over), height) * height - height
        return [(0, whole, height), (whole, count, left_over)][whole == 0 :]
