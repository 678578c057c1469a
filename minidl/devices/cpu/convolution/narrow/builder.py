"""What the kernels of `narrow` share: their blocking, and the copy of a window. The package explains the terms."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from minidl.devices.cpu.convolution.builder import ConvBuilder
from minidl.devices.cpu.convolution.plan import Conv, Side, Tap
from minidl.devices.cpu.isa import Isa
from minidl.devices.cpu.llvm.builder import Pointer
from minidl.devices.cpu.llvm.tiles import divides
from minidl.devices.cpu.llvm.values import Index, Value
from minidl.support.arguments import Pair
from minidl.support.sizes import ceil_div, even_block, power_of_two_above

TASK_VECTORS = 8  # A task takes up to this many vectors of channels.
MOST_FETCHED_LINES = 64  # A tile prefetches at most this many on each side.


class Blocking(NamedTuple):
    groups: int  # The groups in a vector.
    cells: int  # The cells in a tile.
    taps: int  # The most taps of a row that are applied at once.
    block: Pair  # The rows and columns in a block, of one phase.

    def window(self, conv: Conv) -> Pair:
        height, width = (
            (cells - 1) * conv.source_step[axis] + len(reach(conv, axis))
            for axis, cells in zip((-2, -1), self.block, strict=True)
        )
        return height, width

    def window_vectors(self, conv: Conv) -> int:
        return conv.planes * conv.source.channels * math.prod(self.window(conv))

    def blocks(self, conv: Conv) -> tuple[int, ...]:
        """Return the number of a sample's blocks along each axis."""
        return *conv.target.size[:-2], *map(ceil_div, conv.grid[-2:], self.block)

    def vectors(self, conv: Conv) -> Pair:
        """Return the number of vectors of channels, and how many of them a task takes."""
        vectors = ceil_div(conv.groups, self.groups)
        return vectors, even_block(vectors, TASK_VECTORS)

    def scratch(self, conv: Conv, lanes: int) -> list[int]:
        """Return the room for the window and, in the filter's gradient, for a block of the target and for the sums."""
        sums = self.vectors(conv)[1] * conv.taps * conv.source.channels
        vectors = self.window_vectors(conv), *([math.prod(self.block), sums] if conv.by_filter else [])
        return [conv.pitch(count * lanes) for count in vectors]


def reach(conv: Conv, axis: int) -> range:
    """Return the offsets in the source that the taps span along an axis."""
    offsets = [tap.offset for taps in conv.phases(axis) for tap in taps] or [0]
    return range(min(offsets), max(offsets) + 1)


class Block(NamedTuple):
    """Where a block lies. `top` and `left` count the cells of one phase."""

    number: Value
    sample: Value
    plane: list[Value]
    top: Value
    left: Value


class NarrowBuilder(ConvBuilder):
    def __init__(self, isa: Isa, conv: Conv, blocking: Blocking) -> None:
        super().__init__(isa, conv)
        self.blocking, self.sheets, (self.height, self.width) = blocking, conv.source.channels, blocking.window(conv)
        self.line_size = conv.kernel[-1] * self.lanes
        self.vector_size = conv.taps * self.sheets * self.lanes  # The weights of one vector of channels.

    def vectors_of(self, part: Value) -> tuple[Value, Value]:
        vectors, task_vectors = self.blocking.vectors(self.conv)
        return part * task_vectors, self.minimum((part + 1) * task_vectors, vectors)

    def block(self, number: Value) -> Block:
        sample, *plane, down, across = self.unravel(number, *self.blocking.blocks(self.conv))
        return Block(number, sample, plane, down * self.blocking.block[0], across * self.blocking.block[1])

    def channels(self, side: Side, vector: Value) -> tuple[Value, Index]:
        """Return the first of a side's channels in a vector's groups, and their number."""
        groups, total = self.blocking.groups, self.conv.groups
        count = groups if divides(groups, total) else self.minimum(total - vector * groups, groups)
        return vector * (groups * side.channels), count * side.channels

    def lines(self, taps: Sequence[Tap]) -> list[tuple[int, int]]:
        """Return the lines of some of the filter's rows: where each starts in the window, and among the weights."""
        conv, top = self.conv, reach(self.conv, -2).start
        return [
            (
                ((plane * self.sheets + sheet) * self.height + offset - top) * self.width * self.lanes,
                ((plane * conv.kernel[-2] + row) * self.sheets + sheet) * self.line_size,
            )
            for plane, (row, offset), sheet in itertools.product(range(conv.planes), taps, range(self.sheets))
        ]

    def copy(self, side: Side, start: Pointer, corner: Sequence[Value], size: Pair, vector: Value, to: Pointer) -> None:
        """Copy a rectangle of a side, with zeros for padding. Only the source is spread over sheets."""
        conv, (*plane, top, left), (height, width) = self.conv, corner, size
        (first, count), pitch = self.channels(side, vector), side.channels * conv.groups
        span = max(power_of_two_above(self.blocking.groups * side.channels), self.lanes)
        groups = [min(lane // conv.target.channels, self.blocking.groups - 1) for lane in range(self.lanes)]
        picks = [[group * side.channels + sheet for group in groups] for sheet in range(side.channels)]
        picks = picks if start is self.read else [list(range(self.lanes))]
        with self.loop("rows", 0, height) as row:
            pixel, real = self.pixel(side, *plane, top + row.index, left * 0)
            begin = self.minimum(self.maximum(0 - left, 0), width)
            end = self.select(real, self.maximum(self.minimum(side.size[-1] - left, width), begin), begin)
            source = start + ((pixel + left) * pitch + first)
            sheets = [to + (row.index + n * height) * (width * self.lanes) for n in range(len(picks))]
            for padding in ((0, begin), (end, width)):
                with self.loop("padding", *padding) as column:
                    for sheet in sheets:
                        self.store(sheet + column.index * self.lanes, self.zero)
            with self.loop("cells", begin, end) as column:
                values = self.load(source + column.index * pitch, span, count)
                for sheet, pick in zip(sheets, picks, strict=True):
                    self.store(sheet + column.index * self.lanes, self.shuffle(values, values, pick))

    def copy_window(self, block: Block, vector: Value, window: Pointer) -> None:
        conv, size = self.conv, (self.height, self.width)
        top, left = (at * conv.source_step[n] + reach(conv, n).start for n, at in ((-2, block.top), (-1, block.left)))
        with self.each(conv.planes) as plane:
            corner = [block.sample, *self.source_plane(block.plane, plane), top, left]
            to = window + plane * (self.sheets * math.prod(size) * self.lanes)
            self.copy(conv.source, self.read, corner, size, vector, to)

    def fetch_ahead(
        self, block: Block, vector: Value, row: Value, column: Value, turn: Index = 0, turns: int = 1
    ) -> None:
        """Prefetch one tile's share of the next row of blocks, on both sides and in the order of memory.

        A tile that is visited in several turns fetches a part in each.
        """
        conv, blocking = self.conv, self.blocking
        (rows, columns), blocks, (_, vectors) = blocking.block, blocking.blocks(conv), blocking.vectors(conv)
        tiles, part = vectors * rows * columns // blocking.cells, vector // vectors
        tile = (((vector - part * vectors) * rows + row) * columns + column) // blocking.cells
        sides = [(conv.source, self.read, reach(conv, -2)[-1]), (conv.target, self.written, 0)]
        for side, start, lead in sides[: 1 if self.bypasses_cache and not conv.by_filter else 2]:
            pixels, pitch, width = math.prod(side.size), side.channels * conv.groups, blocking.groups * side.channels
            share = ceil_div(pixels, math.prod(blocks) * tiles)
            pixel = (block.number + blocks[-1]) * pixels // math.prod(blocks) + lead * side.size[-1] + tile * share
            first = start + (pixel * pitch + part * (vectors * width))
            lines = itertools.product(range(share), range(0, vectors * width, self.line))
            offsets = [n * pitch + channel for n, channel in itertools.islice(lines, MOST_FETCHED_LINES)]
            count = ceil_div(len(offsets), turns)
            parts = [[offsets[min(n * count + k, len(offsets) - 1)] for k in range(count)] for n in range(turns)]
            for offset in self.table(parts)(turn):
                self.prefetch(first + offset, soon=False)

    def stretches(self, taps: Sequence[Tap]) -> Iterator[tuple[Sequence[Tap], int, Tap]]:
        """Cut a row's taps into stretches. Yield the first of each length, how many there are, and their distance."""
        if taps:
            length = even_block(len(taps), self.blocking.taps)
            count, following = len(taps) // length, taps[length % len(taps)]
            yield taps[:length], count, Tap(following.number - taps[0].number, following.offset - taps[0].offset)
            if len(taps) % length:
                yield taps[count * length :], 1, Tap(0, 0)

    def terms(self, taps: Sequence[Tap], cells: int) -> list[tuple[int, int, int]]:
        """Return the window's column, the cell and the tap of each product, so that each column is used up in turn."""
        step, left = self.conv.source_step[-1], reach(self.conv, -1).start
        return sorted((cell * step + offset - left, cell, tap) for cell in range(cells) for tap, offset in taps)
