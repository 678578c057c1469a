"""The filter's gradient by Winograd's algorithm.

A task sums some channels of one plane, in all phases, over a split of the tiles. It takes those a chunk at a time.
"""

from functools import partial
from typing import NamedTuple

from minidl.devices.cpu.convolution import splits
from minidl.devices.cpu.convolution.plan import Conv, KernelCall, Plan
from minidl.devices.cpu.convolution.winograd.tiling import Tiling, WinogradBuilder
from minidl.devices.cpu.convolution.winograd.transforms import transform_back
from minidl.devices.cpu.isa import Isa, Machine
from minidl.devices.cpu.llvm.builder import Pointer
from minidl.devices.cpu.llvm.tiles import Count, Fetch, Matrix, Tile, best_tiles
from minidl.devices.cpu.llvm.values import Value
from minidl.support.sizes import ceil_div, even_block

DENSE_LINES = 4  # A product walks down all a chunk's rows, so longer ones would crowd into a few sets of the cache.
TILE_UNIT = 2  # A product is over a multiple of this many tiles, which lets it be unrolled.


class Blocking(NamedTuple):
    side: int  # The side of a transformed tile.
    tile: Tile  # The register tile of the products.
    tiles: int  # The most tiles in a chunk.
    inputs: int  # The input channels in a block, in whole panels.
    outputs: int  # The output channels in a block, in whole vectors.

    def layouts(self, conv: Conv) -> list[tuple[int, int]]:
        """Return the pitch of a row and the room for a cell: of the windows, of the gradients and of the sums."""
        columns = conv.stride[-1] ** 2 * self.inputs
        shapes = (self.tiles, columns), (self.tiles, self.outputs), (self.outputs, columns)
        pitches = [(rows, conv.pitch(length, DENSE_LINES)) for rows, length in shapes]
        return [(pitch, conv.pitch(rows * pitch)) for rows, pitch in pitches]


def blocks(machine: Machine, conv: Conv) -> list[tuple[int, ...]]:
    """Return choices of the most tiles in a chunk and the most channels in a block, the likely fastest first."""
    pairs = conv.stride[-1] ** 2 * conv.x.channels * conv.y.channels
    wide = [(64, 256)] if conv.planes * pairs >= machine.threads * 256**2 or conv.stride[-1] > 1 else []
    return [*wide, (64, 128), (32, 128), (12, 64)] if pairs > 64**2 else [(32, 128), (64, 128), (12, 64)]


def plan(machine: Machine, conv: Conv, tiling: Tiling, most_tiles: int, most_channels: int) -> Plan:
    lanes, all_tiles = machine.isa.lanes(conv.itemsize), conv.batch * tiling.sample_tiles
    tile = best_tiles(machine.isa, conv.itemsize, conv.x.channels, None, 16)[0]
    inputs = even_block(conv.x.channels, most_channels // len(tiling.phases), tile.vectors * lanes)
    outputs, tiles = even_block(conv.y.channels, most_channels, lanes), even_block(all_tiles, most_tiles, TILE_UNIT)
    blocks = conv.planes * ceil_div(conv.x.channels, inputs) * ceil_div(conv.y.channels, outputs)
    count = splits.count(machine, blocks, ceil_div(all_tiles, tiles))
    blocking = Blocking(tiling.side, tile, tiles if conv.fixed_sizes else most_tiles, inputs, outputs)
    call = KernelCall(_Gradient.generate, conv, (blocking,), blocks * count, (count, tiles))
    scratch = tiling.side**2 * sum(slot for _, slot in blocking.layouts(conv))
    return splits.plan(machine, tiling.name(blocking.tiles), call, count, scratch)


class _Gradient(WinogradBuilder):
    def __init__(self, isa: Isa, conv: Conv, blocking: Blocking) -> None:
        super().__init__(isa, conv, blocking.side)
        (count, self.tiles), layouts, (*_, inputs, outputs) = self.counts, blocking.layouts(conv), blocking
        self.blocking, self.slots = blocking, [slot for _, slot in layouts]
        blocks = ceil_div(conv.y.channels, outputs), ceil_div(conv.x.channels, inputs), conv.planes
        split, output_block, input_block, plane = self.unravel(self.task, *blocks)
        self.first_output, self.first_input = output_block * outputs, input_block * inputs
        (result, start), self.scratch = splits.buffers(self, split, count, self.cells * sum(self.slots)), []
        for pitch, slot in layouts:
            self.scratch.append(Matrix(start, pitch, slot))
            start += self.cells * slot
        windows, gradients, _ = self.scratch

        first_chunk, end_chunk = splits.partition(split, count, self.blocks(self.all_tiles, self.tiles))
        with self.loop("chunks", first_chunk, end_chunk) as chunk:
            with self.each_tile(chunk.index * self.tiles, self.tiles) as place:
                with self.each(len(self.tiling.phases)) as phase:
                    self.transform_window(place, plane, phase, self.first_input, inputs, windows.moved(phase * inputs))
                self.transform_gradient(place, self.first_output, outputs, gradients)
            for each in (windows, gradients):
                self.pad_rows(each, TILE_UNIT)
            with self.loop("cells", 0, self.cells) as cell:
                self._multiply_cell(chunk.index, cell.index, chunk.index > first_chunk)
        self._store_block(result + plane * (conv.plane_taps * conv.x.channels))
        self.report_unless_finite()

    def _multiply_cell(self, chunk: Value, cell: Value, adding: Value) -> None:
        (_, tile, room, inputs, outputs), (first_phase, phases) = self.blocking, self.needed_phases(cell)
        windows, gradients, sums = (each.moved(cell * each.column_step) for each in self.scratch)
        left = Matrix(gradients.start, 1, gradients.row_step)
        right = Matrix(windows.start + first_phase * inputs, windows.row_step, tile.vectors * self.lanes)
        total = Matrix(sums.start + first_phase * inputs, sums.row_step)
        sizes = outputs, Count(self.rows_in(cell), room, TILE_UNIT), phases * inputs
        self.multiply(tile, sizes, left, right, total, adding, partial(self._fetches, chunk, cell))

    def _fetches(self, chunk: Value, cell: Value, panel: Value, row: Value) -> list[Fetch]:
        """Return a register tile's part of the next chunk's pixels, and of the next cell."""
        _, tile, room, inputs, outputs = self.blocking
        rows, panels = ceil_div(outputs, tile.rows), len(self.tiling.phases) * inputs // (tile.vectors * self.lanes)
        own = (cell * panels + panel) * rows + row, self.cells * panels * rows
        fetches = [self.share_of_pixels(side, (chunk + 1) * self.tiles, room, *own) for side in (True, False)]
        for each, slot in zip(self.scratch, self.slots, strict=True) if self.spills(sum(self.slots)) else ():
            fetches.append(Fetch.share(each.start + (cell + 1) * slot, slot, panel * rows + row, panels * rows))
        return fetches

    def _store_block(self, result: Pointer) -> None:
        """Transform the sums back into taps. `result` is the first tap of the task's plane."""
        conv, blocking, (sums, pitch, slot), taps = self.conv, self.blocking, self.scratch[2], self.tiling.taps**2
        with (
            self.loop("outputs", 0, self.minimum(conv.y.channels - self.first_output, blocking.outputs)) as output,
            self.each(len(self.tiling.phases)) as phase,
            self.loop("inputs", 0, self.minimum(conv.x.channels - self.first_input, blocking.inputs), self.lanes) as at,
        ):
            start, channel = (
                sums + (output.index * pitch + phase * blocking.inputs + at.index),
                self.first_input + at.index,
            )
            to = result + ((self.first_output + output.index) * (conv.taps * conv.x.channels) + channel)
            for cell in range(self.cells):
                self.prefetch(start + (cell * slot + self.line))
            for n, value in transform_back(self, self.matrices.g, self.vectors(start, slot)):
                (tap,) = self.tap_at(phase * taps + n)
                with self.when(tap >= 0):
                    self.note_result(value)
                    self.store(to + tap * conv.x.channels, value, self.tail_mask(channel, conv.x.channels))
