"""The forward convolution and the data gradient by Winograd's algorithm.

Forward, the phases of the source lie side by side in one product. In the data gradient the phases are the target's,
and take turns with the same windows. The transformed filter is laid out as
[part of the target channels][target phase][cell][panel][source phase][plane][source channel][target channel].
"""

from functools import partial
from typing import NamedTuple

from minidl.devices.cpu.convolution.packing import copy_square
from minidl.devices.cpu.convolution.plan import Conv, KernelCall, Plan
from minidl.devices.cpu.convolution.winograd.tiling import Place, Tiling, WinogradBuilder
from minidl.devices.cpu.convolution.winograd.transforms import transform, transform_back
from minidl.devices.cpu.epilogue import Vector
from minidl.devices.cpu.isa import LINE, Isa, Machine
from minidl.devices.cpu.llvm.builder import Pointer
from minidl.devices.cpu.llvm.tiles import Count, Fetch, Matrix, Tile, best_tiles
from minidl.devices.cpu.llvm.values import Index, Value
from minidl.support.sizes import ceil_div, round_up

DENSE_LINES = 8  # A register tile's few rows do not crowd the cache's sets if they are this close.
CACHED_BYTES = 2**21  # A larger transformed filter is written three times as fast past the cache.


class Blocking(NamedTuple):
    side: int  # The side of a transformed tile.
    tile: Tile  # The register tile of the products.
    tiles: int  # The most tiles in a block.
    targets: int  # The target channels in a block, in whole panels.
    depth: int  # The length of the products' sums.
    pitch: int  # The room for one cell of one tile, before or after the product.
    slot: int  # The room for one cell of all a block's tiles.
    lead: int  # The slots before the windows. With one, a cell's product goes over the previous cell's windows.
    filter_step: int  # The room for one cell of the transformed filter.


def blocks(machine: Machine, conv: Conv) -> list[tuple[int, ...]]:
    """Return choices of the most tiles in a block, the likely fastest first.

    Each block passes over the whole transformed filter, so many channels repay more tiles.
    """
    pairs = conv.x.channels * conv.y.channels
    if pairs >= 256**2:  # With open sizes, each thread has the room for the most tiles, however few it gets.
        return [(144,), (72,), (36,), (18,)] if conv.fixed_sizes else [(72,), (36,), (18,), (144,)]
    return [(72,), (36,), (18,)] if conv.planes * conv.stride[-1] ** 2 * pairs > 128**2 else [(36,), (18,), (72,)]


def plan(machine: Machine, conv: Conv, tiling: Tiling, most_tiles: int) -> Plan:
    lanes, all_tiles, cells = machine.isa.lanes(conv.itemsize), conv.batch * tiling.sample_tiles, tiling.side**2
    tile = best_tiles(machine.isa, conv.itemsize, conv.target.channels, None, 16)[0]
    width, blocks, sources = tile.vectors * lanes, ceil_div(all_tiles, most_tiles), conv.source.channels
    # With few blocks of tiles, the target channels are divided among threads too, and each transforms the same windows.
    wanted_parts = min(ceil_div(machine.threads, blocks), ceil_div(conv.target.channels, width))
    targets = round_up(ceil_div(conv.target.channels, wanted_parts), width)
    parts = ceil_div(conv.target.channels, targets)
    tiles = ceil_div(all_tiles, round_up(blocks * parts, machine.threads) // parts)
    tiles = round_up(tiles, tile.rows) if blocks > 8 * machine.threads or not conv.fixed_sizes else tiles
    room = tiles if conv.fixed_sizes else round_up(most_tiles, tile.rows)

    depth = tiling.source_step**2 * conv.planes * sources
    stored = depth - sources + round_up(sources, lanes)  # The last channels are stored as a whole vector.
    pitch = conv.pitch(max(stored, targets), DENSE_LINES)
    slot, lead = conv.pitch(round_up(room, tile.rows) * pitch), 1 if tiling.target_step == 1 else cells
    blocking = Blocking(tiling.side, tile, room, targets, depth, pitch, slot, lead, conv.pitch(depth * targets))
    call = KernelCall(_Convolution.generate, conv, (blocking,), parts * ceil_div(all_tiles, tiles), (tiles,))
    packing_tasks = parts * targets // width * ceil_div(sources, lanes)
    for_any_batch = blocking._replace(tiles=0, slot=0)  # Traces of other batch sizes then share the transformed filter.
    packing = KernelCall(_transform_filter, conv._replace(epilogue=None), (for_any_batch,), packing_tasks)
    scratch = machine.threads * (lead + cells) * slot * conv.itemsize
    packed = parts * tiling.target_step**2 * cells * blocking.filter_step * conv.itemsize
    return Plan(tiling.name(room), (call,), scratch, packed, packing, transformed=True)


def _transform_filter(isa: Isa, conv: Conv, blocking: Blocking) -> str:
    """Return the kernel that transforms the filter. A task takes a vector's worth of source channels of one panel."""
    b, sources, step = WinogradBuilder(isa, conv, blocking.side), conv.source.channels, blocking.filter_step
    width, square, taps, phases = blocking.tile.vectors * b.lanes, b.lanes**2, b.tiling.taps**2, len(b.tiling.phases)
    part, panel, block = b.unravel(b.task, blocking.targets // width, ceil_div(sources, b.lanes))
    first, squares = block * b.lanes, b.stack(b.element, taps * square)
    start = b.packed + (part * (b.tiling.target_step**2 * b.cells * step) + (panel * blocking.depth + first) * width)
    phase_step = b.cells * step if conv.by_data else conv.planes * sources * width
    nbytes = phases * b.cells * conv.planes * sources * conv.target.channels * conv.itemsize
    uncached = nbytes > CACHED_BYTES and isa.vector_bytes == LINE  # Memory is slow to take part of a line.
    with b.each(phases) as phase, b.each(conv.planes) as plane, b.loop("vectors", 0, width, b.lanes) as column:
        with b.loop("taps", 0, taps) as tap:
            (number,), to = b.tap_at(tap.index + phase * taps), squares + tap.index * square
            with b.when(number >= 0):
                target = part * blocking.targets + panel * width + column.index
                copy_square(b, 0, number + plane * conv.plane_taps, first, target, to, b.lanes)
            with b.when(number < 0):
                b.fill(to, square)
        with b.loop("sources", 0, b.minimum(sources - first, b.lanes)) as row:
            to = start + (row.index * width + column.index) + plane * (sources * width) + phase * phase_step
            for n, value in transform(b, b.matrices.g, b.vectors(squares + row.index * b.lanes, square)):
                (b.store_uncached if uncached else b.store)(to + n * step, value)
    if uncached:
        b.do("fence seq_cst")
    return b.source()


class _Convolution(WinogradBuilder):
    def __init__(self, isa: Isa, conv: Conv, blocking: Blocking) -> None:
        super().__init__(isa, conv, blocking.side)
        self.blocking, (self.tiles,) = blocking, self.counts
        self.width, self.target_phases = blocking.tile.vectors * self.lanes, self.tiling.target_step**2
        scratch = self.workspace + self.thread * ((blocking.lead + self.cells) * blocking.slot)
        self.products = Matrix(scratch, blocking.pitch, blocking.slot)
        self.windows = self.products.moved(blocking.lead * blocking.slot)
        self.part, block = self.unravel(self.task, self.blocks(self.all_tiles, self.tiles))
        self.first_tile = block * self.tiles
        with self.each_tile(self.first_tile, self.tiles) as place:
            self._transform_windows(place)
        self.pad_rows(self.windows, blocking.tile.rows)
        with self.each(self.target_phases) as phase:
            with self.loop("cells", 0, self.cells) as cell:
                self._multiply_cell(phase, cell.index)
            with self.each_tile(self.first_tile, self.tiles) as place:
                self._store_tile(place, phase)
        self.report_unless_finite()

    def _transform_windows(self, place: Place) -> None:
        if self.tiling.is_thin(self.lanes):
            return self.transform_thin_window(place, self.windows)
        planes, sources = self.conv.planes, self.conv.source.channels
        with self.each(self.tiling.source_step**2) as phase, self.each(planes) as plane:
            to = self.windows.moved((phase * planes + plane) * sources)
            self.transform_window(place, plane, phase, 0, round_up(sources, self.lanes), to)

    def _multiply_cell(self, phase: Index, cell: Value) -> None:
        blocking, number = self.blocking, cell + phase * self.cells
        weights = self.packed + (self.part * (self.target_phases * self.cells) + number) * blocking.filter_step
        skipped: Index = 0
        depth: int | Count = blocking.depth
        if self.tiling.width % self.tiling.stride:
            (first, count), channels = self.needed_phases(cell), self.conv.planes * self.conv.source.channels
            if self.conv.by_data:  # A product with no terms stores zeros.
                count = self.convert(self.inside(phase - first, count), count.type)
            else:
                skipped = first * channels
            depth = Count(count * channels, blocking.depth, channels)
        left = Matrix(self.windows.start + (cell * blocking.slot + skipped), blocking.pitch)
        right = Matrix(weights + skipped * self.width, self.width, blocking.depth * self.width)
        result = Matrix(self.products.start + cell * blocking.slot, blocking.pitch)
        sizes = Count(self.rows_in(cell), blocking.tiles), depth, blocking.targets
        self.multiply(blocking.tile, sizes, left, right, result, fetches=partial(self._fetches, number, cell, weights))

    def _fetches(self, number: Value, cell: Value, weights: Pointer, panel: Value, row: Value) -> list[Fetch]:
        """Return a register tile's part of the next panel and cell, the next block's source and this one's target."""
        blocking, panel_size = self.blocking, self.blocking.depth * self.width
        rows, panels = ceil_div(blocking.tiles, blocking.tile.rows), blocking.targets // self.width
        own = (number * panels + panel) * rows + row, self.target_phases * self.cells * panels * rows
        fetches = [self.share_of_pixels(True, self.first_tile + self.tiles, blocking.tiles, *own)]
        if not self.bypasses_cache:
            fetches.append(self.share_of_pixels(False, self.first_tile, blocking.tiles, *own))
        if self.spills(blocking.slot):
            next_windows = self.windows.start + (cell + 1) * blocking.slot
            fetches.append(Fetch.share(next_windows, blocking.slot, panel * rows + row, panels * rows))
        return [*fetches, Fetch.share(weights + (panel + 1) * panel_size, panel_size, row, rows)]

    def _store_tile(self, place: Place, phase: Index) -> None:
        """Transform a tile's products back, and store those that lie inside the target."""
        target, size, step = self.conv.target, self.tiling.outputs, self.tiling.target_step
        axes = zip(place.corner, self.tiling.axes, self.shifts(phase), strict=True)
        top, left = (index * step + (axis.target + step - 1) - shift for index, axis, shift in axes)
        first = self.part * self.blocking.targets
        corner = self.pixel(target, *place.plane, top, left)[0] * target.channels + first
        with self.loop("channels", 0, self.minimum(target.channels - first, self.blocking.targets), self.lanes) as at:
            mask, cell = self.tail_mask(first + at.index, target.channels), partial(self.cell_of, self.products, place)
            for n, value in transform_back(self, self.matrices.a, lambda n: self.load(cell(at.index, n), self.lanes)):
                r, s = divmod(n, size)
                offset = corner + at.index + (r * target.size[-1] + s) * step * target.channels
                for stream in self.streams if self.bypasses_cache else (self.written, *self.streams):
                    self.prefetch(stream + offset + size * step * target.channels)
                _, real = self.pixel(target, *place.plane, top + r * step, left + s * step)
                with self.when(real & self.has_output(place, (r, s))):
                    self.note_result(value)
                    self.store_target(Vector(value, first + at.index, offset, mask))
