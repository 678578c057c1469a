"""How Winograd's tiles cover a convolution, and the builder of kernels that walk over them.

The last row and the last column of a transformed tile stand for the point at infinity, which joins only the last tap
with the last output. Their products are left out in two cases:

- A phase has a tap fewer than the others, as with a stride of 2 and an odd filter.
- A tile is *short*: it has an output fewer. So 14 pixels are cut as 4 + 4 + 3 + 3, and no product is spent on padding.

In the scratch each cell is a matrix with a row for each tile. That of a last row or column has none for short tiles.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from minidl.devices.cpu.convolution.builder import ConvBuilder
from minidl.devices.cpu.convolution.plan import Conv
from minidl.devices.cpu.convolution.windows import move
from minidl.devices.cpu.convolution.winograd.transforms import Matrices, transform
from minidl.devices.cpu.isa import Isa
from minidl.devices.cpu.llvm.builder import Pointer
from minidl.devices.cpu.llvm.tiles import Fetch, Matrix
from minidl.devices.cpu.llvm.values import I1, I64, Index, Value
from minidl.support.sizes import ceil_div, round_up

SMALL_SCRATCH = 2**19  # Bytes. More may leave a core's own cache between its uses, so it is prefetched.


class Axis(NamedTuple):
    """The tiles along one axis of a plane."""

    tiles: int
    short: int  # This many of the last tiles are short.
    source: int  # Where the first tile's window starts.
    target: int  # Where its results start, which is in the padding if the first pixel is not of the first phase.


class Tiling:
    """The tiles of a convolution, for transformed tiles of one side. For the data gradient the filter is flipped."""

    def __init__(self, conv: Conv, side: int) -> None:
        self.conv, self.side, self.width, self.stride = conv, side, conv.kernel[-1], conv.stride[-1]
        self.source_step, self.target_step = conv.source_step[-1], conv.target_step[-1]
        self.taps = ceil_div(self.width, self.stride)  # The side of one phase of the filter.
        self.outputs = side - self.taps + 1  # The side of a tile of the target.
        # In this order, the phases that any one cell needs are neighbours.
        self.phases = [(0, 0)] if self.stride == 1 else [(0, 1), (0, 0), (1, 0), (1, 1)]
        self.axes = self._axis(-2), self._axis(-1)
        self.grid = *conv.target.size[:-2], *(axis.tiles for axis in self.axes)
        self.sample_tiles = math.prod(self.grid)

    def _axis(self, axis: int) -> Axis:
        source, target = -self.conv.before[axis], 0
        if self.conv.by_data:
            reach = self.width - self.conv.before[axis]
            source, target = 1 - ceil_div(reach, self.stride), -(-reach % self.stride)
        length = ceil_div(self.conv.target.size[axis] - target, self.target_step)
        tiles = ceil_div(length, self.outputs)
        return Axis(tiles, min(tiles * self.outputs - length, tiles), source, target)

    def name(self, tiles: int) -> str:
        return f"winograd F({self.outputs}x{self.outputs}, {self.taps}x{self.taps}) by {tiles}"

    def is_thin(self, lanes: int) -> bool:
        """Return whether the source is an image with several phases, whose channels together fit one vector."""
        return self.source_step > 1 and len(self.conv.axes) == 2 and len(self.phases) * self.conv.x.channels <= lanes

    @property
    def sample_products(self) -> int:
        """The number of a sample's cells that are multiplied, in all phases."""
        full_phases = self.width - self.stride * (self.taps - 1)
        along = (self.stride * (self.side - 1) * n + full_phases * (n - short) for n, short, _, _ in self.axes)
        return math.prod([*self.grid[:-2], *along])

    def tap_numbers(self) -> list[list[int]]:
        """Return, phase by phase, the number of each tap in a plane of the filter, or -1 where there is none."""
        numbers = []
        for (p, q), r, s in itertools.product(self.phases, range(self.taps), range(self.taps)):
            row, column = p + r * self.stride, q + s * self.stride
            number = row * self.width + column
            number = self.width**2 - 1 - number if self.conv.by_data else number
            numbers.append([number if max(row, column) < self.width else -1])
        return numbers

    def needed_phases(self) -> list[tuple[int, int]]:
        """Return for each cell the first of the phases that it needs, and their number."""
        found = []
        for cell in itertools.product(range(self.side), repeat=2):
            last_taps = [self.stride * (self.taps - 1) * (index == self.side - 1) for index in cell]
            needed = [max(map(sum, zip(phase, last_taps, strict=True))) < self.width for phase in self.phases]
            found.append((needed.index(True), sum(needed)))
        return found

    def kind(self, cell: int) -> int:
        """Return 2 for a cell of the last row, plus 1 for one of the last column."""
        row, column = divmod(cell, self.side)
        return 2 * (row == self.side - 1) + (column == self.side - 1)


class Place(NamedTuple):
    """Where a tile lies."""

    plane: list[Value]  # The sample and the outer indices.
    corner: list[Value]  # Its first output's row and column, within a phase.
    is_whole: list[Value]  # Whether it is not short, along each axis.
    rows: list[Value]  # Its row in the matrix of each kind of cell. If it has none, that of the next tile that has.


class WinogradBuilder(ConvBuilder):
    def __init__(self, isa: Isa, conv: Conv, side: int) -> None:
        super().__init__(isa, conv)
        self.tiling, self.cells = Tiling(conv, side), side**2
        self.matrices, self.all_tiles = Matrices.of(side, self.tiling.taps), self.batch * self.tiling.sample_tiles
        self._phase_at, self.tap_at = self.table(self.tiling.phases), self.table(self.tiling.tap_numbers())
        self.needed_phases = self.table(self.tiling.needed_phases())
        self._kind_of = self.table([[self.tiling.kind(cell)] for cell in range(self.cells)])
        self._rows, self._total = self.stack(I64, 4), self.spilled(self.zero)

    @contextmanager
    def each_tile(self, first: Value, count: Index) -> Iterator[Place]:
        """Loop over a block of tiles, and count the rows of each kind of cell for `rows_in`."""
        tiling = self.tiling
        for kind in range(4):
            self.store(self._rows + kind, self.constant(I64, 0))
        with self.loop("tiles", first, self.minimum(first + count, self.all_tiles)) as tile:
            *plane, down, across = self.unravel(tile.index, *tiling.grid)
            place = Place(plane, [], [], [self.load(self._rows + kind) for kind in range(4)])
            for index, (tiles, short, _, _) in zip((down, across), tiling.axes, strict=True):
                shorter_before = self.maximum(index - (tiles - short), 0) if short > 1 else 0
                place.corner.append(index * tiling.outputs - shorter_before)
                place.is_whole.append(index < tiles - short if short else self.constant(I1, 1))
            yield place
            tall, wide = place.is_whole
            for kind, has_row in enumerate((self.constant(I1, 1), wide, tall, tall & wide)):
                self.store(self._rows + kind, place.rows[kind] + self.convert(has_row, I64))

    def shifts(self, phase: Index) -> Sequence[Index]:
        """Return a phase's row and column. A phase that no loop counts is the only one of its side."""
        return (0, 0) if isinstance(phase, int) else self._phase_at(phase)

    def rows_in(self, cell: Value) -> Value:
        """Return the number of rows that the last block of tiles has in a cell's matrix."""
        return self.load(self._rows + self._kind_of(cell)[0])

    def pad_rows(self, scratch: Matrix, unit: int) -> None:
        """Fill each cell's matrix up with zeros, to a multiple of `unit` rows. Its `column_step` leads to the next."""
        with self.loop("padding", 0, self.cells) as cell:
            rows = self.rows_in(cell.index)
            end = scratch.start + cell.index * scratch.column_step + rows * scratch.row_step
            self.fill(end, (self.blocks(rows, unit) * unit - rows) * scratch.row_step)

    def cell_of(self, scratch: Matrix, place: Place, column: Index, cell: int) -> Pointer:
        """Return the address of a vector of one of a tile's cells.

        It prefetches what follows, as each cell is a stream, and those are more than the processor follows by itself.
        """
        row = scratch.start + place.rows[self.tiling.kind(cell)] * scratch.row_step
        self.prefetch(row + column + (cell * scratch.column_step + self.line))
        return row + column + cell * scratch.column_step

    def has_output(self, place: Place, at: Sequence[int]) -> Value:
        """Return whether a tile has the output with this row and column."""
        tall, wide = (is_whole | (n < self.tiling.outputs - 1) for is_whole, n in zip(place.is_whole, at, strict=True))
        return tall & wide

    def transform_window(self, place: Place, plane: Index, phase: Index, first: Index, count: int, to: Matrix) -> None:
        """Transform `count` channels, from `first` on, of a tile's window under a plane and a phase of the filter."""
        tiling, (sample, *outer) = self.tiling, place.plane
        axes = zip(place.corner, tiling.axes, self.shifts(phase), strict=True)
        corner = [index * tiling.source_step + axis.source + shift for index, axis, shift in axes]
        self._transform(True, place, [sample, *self.source_plane(outer, plane), *corner], first, count, to)

    def transform_thin_window(self, place: Place, to: Matrix) -> None:
        """Transform a tile's window in all phases at once, where one vector holds all their channels."""
        tiling, channels, (height, width) = self.tiling, self.conv.x.channels, self.conv.x.size
        top, left = (index * tiling.stride + axis.source for index, axis in zip(place.corner, tiling.axes, strict=True))
        side = tiling.side * tiling.stride
        pitch = round_up(side * channels, self.lanes)
        window = self.stack(self.element, side * pitch + self.lanes)
        with self.loop("rows", 0, side) as row:
            start = self.read + self.pixel(self.conv.x, *place.plane, top + row.index, left)[0] * channels
            high = self.select(self.inside(top + row.index, height), width - left, 0) * channels
            self.prefetch(start + pitch)
            move(self, window + row.index * pitch, start, side * channels, left * -channels, high)
        picks = [p * self.lanes + q * channels + n for p, q in tiling.phases for n in range(channels)]

        def cell(number: int) -> Value:
            r, s = (index * tiling.stride for index in divmod(number, tiling.side))
            upper, lower = (self.load(window + ((r + p) * pitch + s * channels), self.lanes) for p in (0, 1))
            return self.shuffle(upper, lower, (picks * self.lanes)[: self.lanes])

        for n, value in transform(self, self.matrices.b, cell):
            self.store(self.cell_of(to, place, 0, n), value)

    def transform_gradient(self, place: Place, first: Index, count: int, to: Matrix) -> None:
        """Transform those channels of the tile itself, of the target's gradient."""
        self._transform(False, place, [*place.plane, *place.corner], first, count, to)

    def _transform(self, is_source: bool, place: Place, at: list[Value], first: Index, count: int, to: Matrix) -> None:
        """Transform the square whose first pixel is `at`. Channels past the last come out as zeros."""
        conv, (*plane, top, left), step = self.conv, at, self.tiling.source_step if is_source else 1
        side, operand = (conv.source, self.read) if is_source else (conv.target, self.written)
        matrix = self.matrices.b if is_source else self.matrices.a
        size, zeros, start = (
            len(matrix[0]),
            self.zeros(count),
            operand + (self.pixel(side, *at)[0] * side.channels + first),
        )

        def pixel(r: int, s: int) -> Pointer:
            return start + (r * side.size[-1] + s) * step * side.channels

        pixels = []
        for r, s in itertools.product(range(size), repeat=2):
            _, real = self.pixel(side, *plane, top + r * step, left + s * step)
            pixels.append(self.either(real if is_source else real & self.has_output(place, (r, s)), pixel(r, s), zeros))
        with self.loop("channels", 0, count, self.lanes) as channel:
            for r, s in itertools.product(range(size), range(size, size + self.tiling.outputs)):  # The next tile's.
                self.prefetch(pixel(r, s) + channel.index)
            mask = self.tail_mask(channel.index + first, side.channels, count if isinstance(first, Value) else None)
            for n, value in transform(self, matrix, lambda n: self.load(pixels[n] + channel.index, self.lanes, mask)):
                self.store(self.cell_of(to, place, channel.index, n), value)

    def note_result(self, value: Value) -> None:
        """Add a vector of results to the sum that `report_unless_finite` looks at."""
        self.store(self._total, self.load(self._total, self.lanes) + value)

    def report_unless_finite(self) -> None:
        """Tell the launch if a result was infinite or NaN."""
        total = self.total(self.load(self._total, self.lanes))
        with self.when(~(total - total).equals(0)):
            self.store(self.pointer(4, I64) + 1, self.constant(I64, 1))

    def spills(self, slots: int) -> bool:
        """Return whether scratch with this much room for each cell is worth prefetching."""
        return self.cells * slots * self.conv.itemsize > SMALL_SCRATCH

    def share_of_pixels(self, is_source: bool, first: Value, count: int, part: Value, parts: int) -> Fetch:
        """Return one of some parts of the source or the target under `count` tiles, from the tile `first` on."""
        conv, tiling = self.conv, self.tiling
        side, operand = (conv.source, self.read) if is_source else (conv.target, self.written)
        elements = math.prod(side.size) * side.channels
        lead = tiling.grid[-1]  # Tiles do not follow the order of memory, but rows of them do.
        if is_source and conv.planes > 1:  # Only the last plane under the filter is new.
            lead += math.prod(tiling.grid[-2:]) * (conv.kernel[-3] // 2)
        start = operand + (first + lead) * elements // tiling.sample_tiles
        return Fetch.share(start, ceil_div(count * elements, tiling.sample_tiles), part, parts)
