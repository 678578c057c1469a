"""The filter's gradient for any shape, with both operands read where they lie.

A *cell* is one input channel under one tap. A tile is some neighbouring cells by some vectors of output channels, so
vectors are full however few the input channels are. A task has a block of cells and a panel of outputs, whose sums it
keeps on its stack. It takes one *band* of pixels after another, and passes all its tiles over each.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from minidl.devices.cpu.convolution import splits
from minidl.devices.cpu.convolution.builder import ConvBuilder
from minidl.devices.cpu.convolution.plan import Conv, KernelCall, Offer, Plan
from minidl.devices.cpu.convolution.windows import spans
from minidl.devices.cpu.isa import Isa, Machine
from minidl.devices.cpu.llvm.builder import Pointer, ravel
from minidl.devices.cpu.llvm.tiles import MOST_ROWS, Count, Fetch, Matrix, Tile, best_tiles
from minidl.devices.cpu.llvm.values import Value
from minidl.support.sizes import ceil_div, even_block, round_up

BAND_PIXELS = 256  # This many repay finding a tile's cells, and their gradients stay in the cache.
SUMS_BYTES = 40 * 1024
LONG_ROW = 32  # From here on, unrolling a row's product gains more than a pixel that is left over costs.
SMALL_WINDOW = 12  # A window of up to this many cells is best taken by one tile.
NEAR = 8  # Windows that are at most this many elements apart share their cache lines.
COPY_COST = 16  # Copying a span of a window, as `gemm_gradient` does, takes as long as so many multiplications.

_Range = tuple[Value, Value]


def offers(machine: Machine, conv: Conv) -> Iterator[Offer]:
    if conv.by_filter:
        lanes, cells, outputs = machine.isa.lanes(conv.itemsize), conv.taps * conv.x.channels, conv.y.channels
        tile = best_tiles(machine.isa, conv.itemsize, outputs, cells, cells if cells <= SMALL_WINDOW else MOST_ROWS)[0]
        # Groups get no credit for the copies that this saves, or it would outrank the algorithms that suit them.
        copies = 0 if conv.pointwise or conv.groups > 1 else spans(conv)[0]
        by_gemm = outputs * ceil_div(cells, lanes) + COPY_COST * copies
        # A tile of one vector is bound by its loads, and starting a row costs as much as a few of its pixels.
        own = cells * (ceil_div(outputs, lanes) if outputs > lanes else 2.5) * (1.1 + 4 / conv.y.size[-1])
        own *= 1 if conv.stride[-1] * conv.x.channels <= NEAR else 1.25
        yield by_gemm / own, (*tile, 1)
        yield by_gemm / own / 2, (*tile, 0)  # Without splits it needs no workspace.


def _bands(conv: Conv) -> tuple[int, ...]:
    """Return a band's length along each axis."""
    columns = even_block(conv.y.size[-1], BAND_PIXELS, 2)
    return *(1 for _ in conv.axes[:-2]), even_block(conv.y.size[-2], BAND_PIXELS // columns), columns


def plan(machine: Machine, conv: Conv, rows: int, vectors: int, may_split: int) -> Plan:
    width, cells = vectors * machine.isa.lanes(conv.itemsize), conv.taps * conv.x.channels
    panels = conv.groups * ceil_div(conv.y.channels, width)
    most_cells = min(SUMS_BYTES // (width * conv.itemsize), cells if may_split else cells * panels // machine.threads)
    block = even_block(cells, most_cells, rows)
    blocks, bands = panels * ceil_div(cells, block), conv.batch * math.prod(map(ceil_div, conv.y.size, _bands(conv)))
    count = splits.count(machine, blocks, bands) if may_split else 1
    call = KernelCall(_Gradient.generate, conv, (Tile(rows, vectors), block), blocks * count, (count,))
    return splits.plan(machine, f"direct {rows}x{width}", call, count, 0)


class _Cell(NamedTuple):
    offsets: Sequence[Value]  # Where its tap meets the input along each axis: see `Conv.tap_offsets`.
    start: Pointer  # Its address in a window whose corner is the input's first pixel.


class _Gradient(ConvBuilder):
    def __init__(self, isa: Isa, conv: Conv, tile: Tile, block: int) -> None:
        super().__init__(isa, conv)
        self.tile, self.block, self.width, self.band = tile, block, tile.vectors * self.lanes, _bands(conv)
        self.unit = 2 if self.band[-1] >= LONG_ROW else 1
        self.x_pitch, self.y_pitch = conv.x.channels * conv.groups, conv.y.channels * conv.groups
        self.cells, (count,), bands = conv.taps * conv.x.channels, self.counts, [*map(ceil_div, conv.y.size, self.band)]
        blocks = conv.groups, ceil_div(conv.y.channels, self.width), ceil_div(self.cells, block)
        split, self.group, panel, number = self.unravel(self.task, *blocks)
        self.first_cell, self.first_output = number * block, panel * self.width
        self.own_cells = self.minimum(self.cells - self.first_cell, block)
        self.offsets_of, self.padding = (
            self.table([*itertools.product(*map(conv.tap_offsets, conv.axes))]),
            self.zeros(1),
        )
        self.sums = self.stack(self.element, room := round_up(block, self.lanes) * self.width)
        self.fill(self.sums, room)
        with (
            self.loop("bands", *splits.partition(split, count, self.batch * math.prod(bands))) as band,
            self.loop("tiles", 0, self.own_cells, tile.rows) as first,
        ):
            for n, value in enumerate(self._sum_band(band.index, bands, first.index)):
                total = self.sums + (first.index * self.width + n * self.lanes)
                self.store(total, self.load(total, self.lanes) + value)
        self._store_block(splits.buffers(self, split, count, 0)[0])

    def _cell(self, number: Value) -> _Cell:
        """Return a cell of the block. Those past the filter's last one repeat it."""
        x = self.conv.x
        tap, channel = self.unravel(self.minimum(self.first_cell + number, self.cells - 1), x.channels)
        offsets = self.offsets_of(tap)
        return _Cell(
            offsets, self.read + (ravel(offsets, x.size[1:]) * self.x_pitch + self.group * x.channels + channel)
        )

    def _ranges(self, axis: int, band: Value, cells: Sequence[_Cell]) -> tuple[_Range, _Range]:
        """Return a band's outputs along an axis for which any cell meets the input, and those for which all do."""
        conv, offsets = self.conv, [cell.offsets[axis] for cell in cells]
        low, high = functools.reduce(self.minimum, offsets), functools.reduce(self.maximum, offsets)

        def first_from(index: Value, first: Value, end: Value) -> Value:
            """Return the first output of a range whose window's corner is not before `index`."""
            return self.minimum(self.maximum(self.blocks(self.maximum(index, 0), conv.stride[axis]), first), end)

        first, size = band * self.band[axis], conv.x.size[axis]
        end = self.minimum(first + self.band[axis], conv.y.size[axis])
        first = first_from(0 - high, first, end)
        end = first_from(size - low, first, end)
        inner = first_from(0 - low, first, end)
        return (first, end), (inner, first_from(size - high, inner, end))

    def _sum_band(self, band: Value, bands: Sequence[int], first_cell: Value) -> list[Value]:
        """Return a tile's sums over a band."""
        cells, (sample, *at) = [self._cell(first_cell + n) for n in range(self.tile.rows)], self.unravel(band, *bands)
        met, clear = zip(*(self._ranges(axis, index, cells) for axis, index in enumerate(at)), strict=True)
        (top, bottom), (first, end), (left, right) = met[-2], met[-1], clear[-1]
        for first_plane, end_plane in met[:-2]:
            bottom = self.select(first_plane < end_plane, bottom, top)
        with self.loop("rows", top, bottom, 1, [self.zero] * math.prod(self.tile)) as each:
            row = [sample, *at[:-2], each.index]
            # The columns that are clear of the padding take one product, but for one that is left over from its units.
            count = (right - left) & -self.unit
            for index, (low, high) in zip(row[1:], clear, strict=False):
                count = self.select((index >= low) & (index < high), count, 0)
            sums = self._add_columns(each.carried, cells, [*row, left], count, first_cell)
            with self.loop("edges", first, end - count, 1, sums) as edge:
                column = self.select(edge.index < left, edge.index, edge.index + count)
                edge.carried = self._add_columns(edge.carried, cells, [*row, column], None, first_cell)
            each.carried = edge.carried
        return each.carried

    def _add_columns(
        self, sums: list[Value], cells: Sequence[_Cell], pixel: list[Value], count: Value | None, first_cell: Value
    ) -> list[Value]:
        """Add the terms of `count` pixels from one on. With no count, add those of one whose cells may be padding."""
        conv, (sample, *at) = self.conv, pixel
        corner = [index * stride for index, stride in zip(at, conv.stride, strict=True)]
        window = self.pixel(conv.x, sample, *corner)[0] * self.x_pitch
        output = self.pixel(conv.y, *pixel)[0] * self.y_pitch + self.group * conv.y.channels + self.first_output
        lefts, right = [cell.start + window for cell in cells], Matrix(self.written + output, self.y_pitch)
        columns = range(0, self.width, self.lanes)
        masks = [self.tail_mask(self.first_output + n, conv.y.channels, self.width) for n in columns]
        if count is None:
            for n, cell in enumerate(cells):
                _, real = self.pixel(conv.x, sample, *map(Value.__add__, corner, cell.offsets))
                lefts[n] = self.either(real, lefts[n], self.padding)
            return self.product(sums, lefts, right, 1, masks=masks)
        # The tiles share out the prefetching of the next band's gradients.
        share = ceil_div(self.band[-1] * self.tile.rows, self.block)
        ahead = right.start + (math.prod(self.band) + first_cell // self.tile.rows * share) * self.y_pitch
        fetch = Fetch(ahead, min(self.width, conv.y.channels), share, self.y_pitch)
        depth = Count(count, self.band[-1], self.unit)
        return self.product(sums, lefts, right, depth, conv.stride[-1] * self.x_pitch, masks, [fetch])

    def _store_block(self, result: Pointer) -> None:
        """Store the sums, whose vectors run along the outputs, in a filter, where those are outermost."""
        outputs = self.minimum(self.conv.y.channels - self.first_output, self.width)
        result += (self.group * self.conv.y.channels + self.first_output) * self.cells + self.first_cell
        with (
            self.loop("outputs", 0, outputs, self.lanes) as output,
            self.loop("cells", 0, self.own_cells, self.lanes) as cell,
        ):
            vector_at = self.vectors(self.sums + (cell.index * self.width + output.index), self.width)
            square = self.spilled(*self.transposed(list(map(vector_at, range(self.lanes)))))
            with self.loop("rows", 0, self.minimum(outputs - output.index, self.lanes)) as row:
                value = self.load(square + row.index * self.lanes, self.lanes)
                self.store(
                    result + ((output.index + row.index) * self.cells + cell.index), value, self.own_cells - cell.index
                )
