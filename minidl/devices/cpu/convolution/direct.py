"""The forward convolution and the data gradient of any shape, with no workspace.

This is a matrix product whose left rows are never copied. A tile is some neighbouring pixels of the flattened batch
by one panel of the packed filter, and for each tap every pixel points at its source pixel, or at zeros. With a 1×1
filter that is a plain GEMM.

A *run* is one such product, over some channels of one tap. A *pass* takes a task's pixels through as many runs as have
their weights in cache together. The data gradient of a strided convolution is one dense convolution for each *phase*
of the stride, with the taps that reach that phase, and each phase has passes of its own.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from minidl.devices.cpu.convolution.builder import ConvBuilder
from minidl.devices.cpu.convolution.packing import packing
from minidl.devices.cpu.convolution.plan import Conv, KernelCall, Offer, Plan
from minidl.devices.cpu.convolution.windows import spans
from minidl.devices.cpu.epilogue import Vector
from minidl.devices.cpu.isa import Isa, Machine
from minidl.devices.cpu.llvm.builder import Pointer, ravel
from minidl.devices.cpu.llvm.tiles import Fetch, Matrix, Tile, best_tiles
from minidl.devices.cpu.llvm.values import I1, I32, I64, Value
from minidl.support.sizes import ceil_div, even_block

THIN_CHANNELS = 16  # A run over fewer channels is too short to repay finding its pixels.
LONG_SUM = 48  # A product of this many terms hides the prefetching of its result.
MOST_TILES = 64  # A task has at most this many, so that threads end together.
LONGEST_RUN = 2048  # A pixel of more channels is cut into several runs, if its channels divide evenly.


class Blocking(NamedTuple):
    tile: Tile
    run: int  # The source channels in one run.
    runs: int  # The runs in one pass.


class Pass(NamedTuple):
    """A row of the kernel's table of passes."""

    phase: Sequence[Value]
    first_run: Value
    end_run: Value
    adds: Value  # Whether it adds to the result of an earlier pass.
    last: Value  # Whether it completes the result.


class Pixels(NamedTuple):
    """A tile's pixels, one in each lane."""

    sample: Value
    window: list[Value]  # The indices in the source that the taps' offsets count from.
    window_bytes: Value  # The same place, in bytes from the source's start.
    targets: Value  # The pixels' numbers in the target, or -1 for a lane that has no result.


def offers(machine: Machine, conv: Conv) -> Iterator[Offer]:
    if not conv.by_filter:
        pixels, channels = conv.batch * math.prod(conv.grid), conv.target.channels
        fitting = best_tiles(machine.isa, conv.itemsize, channels, pixels)[:2]
        general = best_tiles(machine.isa, conv.itemsize, channels)[:1]
        for tile in dict.fromkeys(fitting + general if conv.fixed_sizes else general + fitting):
            yield 1, tile


def plan(machine: Machine, conv: Conv, rows: int, vectors: int) -> Plan:
    """Block the work so that a task's panels stay in the second-level cache while its pixels stream by."""
    width, depth = vectors * machine.isa.lanes(conv.itemsize), conv.source.channels
    panels, tiles = ceil_div(conv.target.channels, width), ceil_div(conv.batch * math.prod(conv.grid), rows)
    cached_rows = machine.cache_bytes * 3 // 8 // (width * conv.itemsize)
    run = next((n for n in range(min(depth, LONGEST_RUN), LONGEST_RUN // 16, -1) if depth % n == 0), depth)
    wanted_tasks = ceil_div(4 * machine.threads, conv.groups)
    task_panels = even_block(panels, min(cached_rows // (conv.taps * depth), panels * tiles // wanted_tasks))
    pixel_blocks = ceil_div(wanted_tasks, ceil_div(panels, task_panels))
    task_tiles = even_block(tiles, min(tiles // pixel_blocks, MOST_TILES))
    runs = even_block(conv.taps * depth // run, cached_rows // run)
    blocking = Blocking(Tile(rows, vectors), run, runs)
    tasks = conv.groups * ceil_div(panels, task_panels) * ceil_div(tiles, task_tiles)
    call = KernelCall(_Direct.generate, conv, (blocking,), tasks, (task_panels, task_tiles), any_length=True)
    name = f"{'gemm' if conv.taps == 1 else 'direct'} {rows}x{width}"
    return Plan(name, (call,), 0, *packing(machine.isa, conv, width))


def _schedule(conv: Conv, blocking: Blocking) -> tuple[list[tuple[int, ...]], list[tuple[int, ...]]]:
    """Return the tables of the passes and of the runs.

    A pass has the fields of Pass. A run has its offset along each axis of the source, its first channel, and its first
    row in a panel.
    """
    passes, runs, depth = list[tuple[int, ...]](), list[tuple[int, ...]](), conv.source.channels
    for along_each_axis in itertools.product(*(enumerate(conv.phases(axis)) for axis in conv.axes)):
        (phase, taps), first = zip(*along_each_axis, strict=True), len(runs)
        for meeting, channel in itertools.product(itertools.product(*taps), range(0, depth, blocking.run)):
            tap, offsets = zip(*meeting, strict=True)
            runs.append((*offsets, channel, ravel(tap, conv.kernel[1:]) * depth + channel))
        for start in range(first, len(runs), blocking.runs) or [first]:  # A phase with no taps still stores zeros.
            end = min(start + blocking.runs, len(runs))
            passes.append((*phase, start, end, start > first, end == len(runs)))
    return passes, runs or [(0,) * (len(conv.axes) + 2)]


def _mostly_padding(conv: Conv) -> bool:
    """Return whether most taps meet padding, as under wide padding or dilation. A tile then skips those that it can."""
    return 2 * math.prod(map(conv.taps_on_input, conv.axes)) < conv.taps * math.prod(conv.y.size)


def _stores_past_cache(conv: Conv) -> bool:
    """Return whether that is quicker for a large result than prefetching it.

    It is if the products are too short to hide the prefetches, or if the epilogue is long enough to hide the stores.
    """
    return conv.taps * conv.source.channels < LONG_SUM or bool(conv.epilogue and conv.epilogue.is_long)


class _Direct(ConvBuilder):
    """A task takes a block of pixels and some panels of one group through every pass, a register tile at a time."""

    def __init__(self, isa: Isa, conv: Conv, blocking: Blocking) -> None:
        super().__init__(isa, conv, may_bypass_cache=_stores_past_cache(conv))
        self.blocking, self.width = blocking, blocking.tile.vectors * self.lanes
        self.task_panels, task_tiles = self.counts
        self.grid = list(map(self.blocks, self.size_of(conv.target), conv.target_step))
        self.pixels, self.panels = self.batch * math.prod(self.grid), ceil_div(conv.target.channels, self.width)
        self.source_pitch, self.target_pitch = conv.source.channels * conv.groups, conv.target.channels * conv.groups
        passes, runs = _schedule(conv, blocking)
        # With few channels, a tile that is clear of the padding at its sides takes a whole row of taps in one product.
        thin = not conv.by_data and conv.source.channels < THIN_CHANNELS and len(passes) == 1
        self.joined_taps = conv.taps // spans(conv)[0] if thin else 1
        self.has_partial_sums, self.skips_padding = any(adds for *_, adds, _ in passes), _mostly_padding(conv)
        pass_at, self.run_at = self.table(passes), self.table(runs)
        self.padding = self.zeros(self.joined_taps * blocking.run)

        block_size = task_tiles * blocking.tile.rows
        blocks = self.blocks(self.panels, self.task_panels), self.blocks(self.pixels, block_size)
        self.group, panel_block, pixel_block = self.unravel(self.task, *blocks)
        first_panel, first_pixel = panel_block * self.task_panels, pixel_block * block_size
        with self.loop("passes", 0, len(passes)) as each:
            *phase, first_run, end_run, adds, last = pass_at(each.index)
            end_pixel = self.minimum(first_pixel + block_size, self.pixels)
            with self.loop("tiles", first_pixel, end_pixel, blocking.tile.rows) as tile:
                self._compute_tiles(Pass(phase, first_run, end_run, adds, last), tile.index, first_panel)

    def _compute_tiles(self, current: Pass, first_pixel: Value, first_panel: Value) -> None:
        """Compute the tiles of some pixels in all the task's panels."""
        conv, (rows, vectors) = self.conv, self.blocking.tile
        pixels = self._locate(first_pixel, current.phase)
        loops = [(1, current.first_run)]  # Each has the taps in one product and the first run. Only one is not empty.
        if self.joined_taps > 1:
            width = self.size_of(conv.source, I32)[-1]
            clear_columns = self.maximum(width - (self.joined_taps - 1), self.constant(I32, 0))
            at_edge = ~self.inside(pixels.window[-1] + conv.tap_offsets(-1)[0], clear_columns)
            clear, ends = ~self.any(at_edge), (current.first_run, current.end_run)
            loops = [(self.joined_taps, self.select(clear, *ends)), (1, self.select(clear, *ends[::-1]))]
        panel_size = conv.taps * conv.source.channels * self.width
        with self.loop("panels", first_panel, self.minimum(first_panel + self.task_panels, self.panels)) as panel:
            weights = self.packed + (self.group * self.panels + panel.index) * panel_size
            sums, fetches = [self.zero] * (rows * vectors), self._later_results(pixels, panel.index)
            for taps, start in loops:
                with self.loop("runs", start, current.end_run, taps, sums) as run:
                    run.carried = self._add_run(run.carried, pixels, weights, run.index, taps, fetches)
                sums = run.carried
            self._store_tile(sums, pixels, panel.index, current)

    def _later_results(self, pixels: Pixels, panel: Value) -> list[Fetch]:
        """Return the lines that a later tile of this panel will read in its epilogue, or write."""
        rows, step = self.blocking.tile.rows, self.conv.target_step[-1] * self.target_pitch
        corner = self.lane(pixels.targets, 0) * self.target_pitch + self.group * self.conv.target.channels
        start = corner + panel * self.width + self.prefetch_distance(rows * step)
        written = [] if self.bypasses_cache and not self.has_partial_sums else [self.written, *self.side_outputs]
        length = min(self.width, self.conv.target.channels)
        return [Fetch(stream + start, length, rows, step) for stream in (*self.streams, *written)]

    def _locate(self, first: Value, phase: Sequence[Value]) -> Pixels:
        conv, rows = self.conv, self.blocking.tile.rows
        lanes = 4 if rows <= 4 else 8 if rows <= 8 else 16
        numbers = self.constants(I32, [min(n, rows - 1) for n in range(lanes)]) + self._narrow(first)
        batch, pixels, *grid = map(self._narrow, self.alike(self.batch, self.pixels, *self.grid))
        existing = self.minimum(numbers, pixels - 1)
        if self.skips_padding:  # With the samples innermost, a tile's pixels meet the padding together.
            *at, sample = self.unravel(existing, *grid[1:], batch)
        else:
            sample, *at = self.unravel(existing, *grid)
        in_target = (n * step + self._narrow(own) for n, step, own in zip(at, conv.target_step, phase, strict=True))
        target, real = self.pixel(conv.target, sample, *in_target)
        targets = self.convert(self.select(real & (numbers < pixels), target, -1), I64)
        window = [index * step for index, step in zip(at, conv.source_step, strict=True)]
        # A window's corner may lie far into the padding, where a pixel's number needs 64 bits.
        corners, _ = self.pixel(conv.source, *(self.convert(n, I64) for n in (sample, *window)))
        return Pixels(sample, window, corners * (self.source_pitch * conv.itemsize), targets)

    def _add_run(
        self, sums: list[Value], pixels: Pixels, weights: Pointer, run: Value, taps: int, fetches: Sequence[Fetch]
    ) -> list[Value]:
        """Return a tile's sums after one run, or after the runs of `taps` neighbouring taps at once."""
        source, rows = self.conv.source, self.blocking.tile.rows
        *offsets, channel, panel_row = self.run_at(run)
        met = (index + self._narrow(offset) for index, offset in zip(pixels.window, offsets, strict=True))
        _, real = self.pixel(source, pixels.sample, *met)
        shift = ravel(offsets, self.size_of(source)[1:]) * self.source_pitch + self.group * source.channels + channel
        addresses = self.select(real, pixels.window_bytes + (self.read + shift).as_integer(), self.padding.as_integer())
        lefts = [self.address(each, self.element) for each in self._scalars(addresses, rows)]
        right = Matrix(weights + panel_row * self.width, self.width)
        step = rows * self.conv.source_step[-1] * self.source_pitch
        if source.channels >= THIN_CHANNELS:  # The runs of one pixel share out a later tile's source.
            share = step * self.blocking.run // self.source_pitch
            fetches = [*fetches, Fetch(lefts[0] + self.prefetch_distance(step), share)]
        needed = self.any(real) if self.skips_padding else self.constant(I1, 1)
        with self.when(needed, sums) as sums:
            sums[:] = self.product(sums, lefts, right, taps * self.blocking.run, fetches=fetches)
        return sums

    def _store_tile(self, sums: list[Value], pixels: Pixels, panel: Value, current: Pass) -> None:
        channels, columns = (
            self.conv.target.channels,
            [panel * self.width + n for n in range(0, self.width, self.lanes)],
        )
        for pixel, values in self._each_row(sums, pixels):
            with self.when(pixel >= 0):
                vectors = []
                for column, value in zip(columns, values, strict=True):
                    channel, mask = self.group * channels + column, self.tail_mask(column, channels, self.width)
                    vectors.append(Vector(value, channel, pixel * self.target_pitch + channel, mask))
                if self.has_partial_sums:
                    self._accumulate(vectors, current)
                else:
                    self.store_target(*vectors)

    def _each_row(self, sums: list[Value], pixels: Pixels) -> Iterator[tuple[Value, list[Value]]]:
        """Yield each row's pixel and sums. A long epilogue needs the registers, so it gets one row inside a loop."""
        (rows, vectors), epilogue = self.blocking.tile, self.conv.epilogue
        if not (epilogue and epilogue.is_long):
            for row, pixel in enumerate(self._scalars(pixels.targets, rows)):
                yield pixel, sums[row * vectors : (row + 1) * vectors]
            return
        tile, targets = self.spilled(*sums), self.spilled(pixels.targets)
        with self.loop("rows", 0, rows) as each:
            vector_at = self.vectors(tile + each.index * self.width, self.lanes)
            yield self.load(targets + each.index), list(map(vector_at, range(vectors)))

    def _accumulate(self, vectors: list[Vector], current: Pass) -> None:
        """Add a pass's sums to those that earlier passes left in the target. The last pass applies the epilogue."""
        with self.when(current.adds > 0, [vector.value for vector in vectors]) as totals:
            totals[:] = [each.value + self.load(self.written + each.offset, self.lanes, each.mask) for each in vectors]
        with self.when(current.last > 0, totals) as totals:
            totals[:] = self.finished(*(each._replace(value=x) for each, x in zip(vectors, totals, strict=True)))
        for vector, total in zip(vectors, totals, strict=True):
            self.store(self.written + vector.offset, total, vector.mask)

    def _scalars(self, vector: Value, count: int) -> list[Value]:
        """Return the first lanes by way of memory, since extracting them would compete with the multiplications."""
        spill = self.spilled(vector)
        return [self.emit(I64, f"load volatile i64, {spill + lane}") for lane in range(count)]

    def _narrow(self, value: Value) -> Value:
        return self.convert(value, I32)
