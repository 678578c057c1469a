"""Groups too narrow to fill a vector, in all three directions: depthwise filters of any size, or a few channels each.

A vector holds the target channels of several groups. For one such vector at a time, a task copies the *window* of the
source under a block of pixels into its thread's scratch, padding included. A group's n-th source channel goes to the
n-th *sheet* of the window, in the lanes of all that group's targets. What remains is a depthwise convolution whose
addresses are constants.

A *line* is one row of the filter, on one sheet. A tile is some neighbouring cells of one row of the target, which share
the loads of a line's weights and of its stretch of the window. The packed weights, and the sums of their gradient, are
laid out as [vector][line][tap of the row][lane].
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import cache, lru_cache
from typing import NamedTuple

from minidl.devices.cpu.builder import I32, Pointer, Value
from minidl.devices.cpu.convolution import splits
from minidl.devices.cpu.convolution.builder import ConvBuilder
from minidl.devices.cpu.convolution.plan import Conv, KernelCall, Offer, Plan, Side, Tap
from minidl.devices.cpu.isa import Isa, Machine
from minidl.devices.cpu.tiles import Index, divides
from minidl.support.arguments import Pair
from minidl.support.sizes import ceil_div, even_block, power_of_two_above

CACHED_BYTES = 2**15  # A larger window leaves the first-level cache, and takes twice as long to write.
MOST_WINDOW_BYTES = 2**22
BLOCK_ROWS, BLOCK_TILES = (1, 2, 3, 4, 6, 8, 11, 16, 32), (1, 2, 4, 16)  # A block has about one of these sizes.
MOST_SOURCE_VECTORS = 4  # The source channels of a vector's groups fill at most this many.
MOST_STRIDE = 32  # Each phase along a row has code of its own.
TASK_VECTORS = 8
MOST_FETCHED_LINES = 64
COPY_COST = 4  # Copying a vector takes as long as so many multiplications.


class Blocking(NamedTuple):
    groups: int  # The groups in a vector.
    cells: int  # The cells in a tile.
    taps: int  # The most taps of a row that are applied at once.
    block: Pair  # The rows and columns in a block, of one phase.

    def window(self, conv: Conv) -> Pair:
        height, width = (
            (cells - 1) * conv.source_step[axis] + len(_reach(conv, axis))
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


def _reach(conv: Conv, axis: int) -> range:
    """Return the offsets in the source that the taps span along an axis."""
    offsets = [tap.offset for taps in conv.phases(axis) for tap in taps] or [0]
    return range(min(offsets), max(offsets) + 1)


@lru_cache(maxsize=256)
def _blocking(isa: Isa, conv: Conv) -> Blocking:
    """Return the blocking whose copies take the least time."""
    lanes, (height, width) = isa.lanes(conv.itemsize), conv.grid[-2:]
    groups = min(lanes // conv.target.channels, MOST_SOURCE_VECTORS * lanes // conv.source.channels, conv.groups)
    # The filter's gradient keeps its sums in the registers that the other directions have for cells.
    cells, taps = even_block(width, isa.registers // (4 if conv.by_filter else 2)), min(isa.registers // 2 - 1, 8)
    heights = {even_block(height, most) for most in BLOCK_ROWS}
    widths = {even_block(width, tiles * cells, cells) for tiles in BLOCK_TILES}

    def copying(blocking: Blocking) -> float:
        vectors = blocking.window_vectors(conv)
        is_cached = vectors * isa.vector_bytes <= CACHED_BYTES
        return math.prod(blocking.blocks(conv)) * vectors * (1 if is_cached else 2 + vectors / 2**12)

    blocks = itertools.product(sorted(heights), sorted(widths))
    return min((Blocking(groups, cells, taps, block) for block in blocks), key=copying)


def offers(machine: Machine, conv: Conv) -> Iterator[Offer]:
    """The direct algorithm fills a vector with one group, so this is as many times faster, but for its copies."""
    if conv.groups < 2 or 2 * conv.target.channels > machine.isa.lanes(conv.itemsize):
        return
    blocking = _blocking(machine.isa, conv)
    copied = blocking.window_vectors(conv)
    if blocking.groups < 2 or copied * machine.isa.vector_bytes > MOST_WINDOW_BYTES or conv.stride[-1] > MOST_STRIDE:
        return
    products = math.prod(blocking.block) * conv.taps * conv.source.channels
    yield 2 * blocking.groups * products / (products + COPY_COST * copied), ()


def plan(machine: Machine, conv: Conv) -> Plan:
    blocking, lanes = _blocking(machine.isa, conv), machine.isa.lanes(conv.itemsize)
    (vectors, task_vectors), blocks = blocking.vectors(conv), conv.batch * math.prod(blocking.blocks(conv))
    name, parts = f"narrow {blocking.groups}x{blocking.cells}", ceil_div(vectors, task_vectors)
    scratch = sum(blocking.scratch(conv, lanes))
    if conv.by_filter:
        count = splits.count(machine, parts, blocks)
        return splits.plan(
            machine, name, KernelCall(_gradient, conv, (blocking,), parts * count, (count,)), count, scratch
        )
    call, packed = KernelCall(_convolve, conv, (blocking,), parts * blocks), vectors * conv.taps * conv.source.channels
    packing = KernelCall(_pack, conv._replace(epilogue=None), (blocking,), vectors)
    return Plan(name, (call,), machine.threads * scratch * conv.itemsize, packed * lanes * conv.itemsize, packing)


class _Block(NamedTuple):
    """Where a block lies. `top` and `left` count the cells of one phase."""

    number: Value
    sample: Value
    plane: list[Value]
    top: Value
    left: Value


class _NarrowBuilder(ConvBuilder):
    def __init__(self, isa: Isa, conv: Conv, blocking: Blocking) -> None:
        super().__init__(isa, conv)
        self.blocking, self.sheets, (self.height, self.width) = blocking, conv.source.channels, blocking.window(conv)
        self.line_size = conv.kernel[-1] * self.lanes
        self.vector_size = conv.taps * self.sheets * self.lanes  # The weights of one vector of channels.

    def vectors_of(self, part: Value) -> tuple[Value, Value]:
        vectors, task_vectors = self.blocking.vectors(self.conv)
        return part * task_vectors, self.minimum((part + 1) * task_vectors, vectors)

    def block(self, number: Value) -> _Block:
        sample, *plane, down, across = self.unravel(number, *self.blocking.blocks(self.conv))
        return _Block(number, sample, plane, down * self.blocking.block[0], across * self.blocking.block[1])

    def channels(self, side: Side, vector: Value) -> tuple[Value, Index]:
        """Return the first of a side's channels in a vector's groups, and their number."""
        groups, total = self.blocking.groups, self.conv.groups
        count = groups if divides(groups, total) else self.minimum(total - vector * groups, groups)
        return vector * (groups * side.channels), count * side.channels

    def lines(self, taps: Sequence[Tap]) -> list[tuple[int, int]]:
        """Return the lines of some of the filter's rows: where each starts in the window, and among the weights."""
        conv, top = self.conv, _reach(self.conv, -2).start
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

    def copy_window(self, block: _Block, vector: Value, window: Pointer) -> None:
        conv, size = self.conv, (self.height, self.width)
        top, left = (at * conv.source_step[n] + _reach(conv, n).start for n, at in ((-2, block.top), (-1, block.left)))
        with self.each_filter_plane() as plane:
            corner = [block.sample, *self.source_plane(block.plane, plane), top, left]
            to = window + plane * (self.sheets * math.prod(size) * self.lanes)
            self.copy(conv.source, self.read, corner, size, vector, to)

    def fetch_ahead(self, block: _Block, vector: Value, row: Value, column: Value) -> None:
        """Prefetch one tile's share of the next row of blocks, on both sides and in the order of memory."""
        conv, blocking = self.conv, self.blocking
        (rows, columns), blocks, (_, vectors) = blocking.block, blocking.blocks(conv), blocking.vectors(conv)
        tiles, part = vectors * rows * columns // blocking.cells, vector // vectors
        tile = (((vector - part * vectors) * rows + row) * columns + column) // blocking.cells
        sides = [(conv.source, self.read, _reach(conv, -2)[-1]), (conv.target, self.written, 0)]
        for side, start, lead in sides[: 1 if self.bypasses_cache and not conv.by_filter else 2]:
            pixels, pitch, width = math.prod(side.size), side.channels * conv.groups, blocking.groups * side.channels
            share = ceil_div(pixels, math.prod(blocks) * tiles)
            pixel = (block.number + blocks[-1]) * pixels // math.prod(blocks) + lead * side.size[-1] + tile * share
            first = start + (pixel * pitch + part * (vectors * width))
            lines = itertools.product(range(share), range(0, vectors * width, self.line))
            for n, channel in itertools.islice(lines, MOST_FETCHED_LINES):
                self.prefetch(first + (n * pitch + channel), soon=False)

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
        step, left = self.conv.source_step[-1], _reach(self.conv, -1).start
        return sorted((cell * step + offset - left, cell, tap) for cell in range(cells) for tap, offset in taps)


def _pack(isa: Isa, conv: Conv, blocking: Blocking) -> str:
    """Return the kernel that packs the filter. A task takes one vector of channels."""
    b, targets, output_size = _NarrowBuilder(isa, conv, blocking), conv.target.channels, conv.taps * conv.x.channels
    target_step, sheet_step = (1, output_size) if conv.by_data else (output_size, 1)
    groups = b.constants(I32, [lane // targets for lane in range(b.lanes)]) + b.convert(b.task, I32) * blocking.groups
    within = b.constants(I32, [lane % targets * target_step for lane in range(b.lanes)])
    offsets, width = b.minimum(groups, conv.groups - 1) * (conv.y.channels * output_size) + within, conv.kernel[-1]
    with b.loop("lines", 0, b.vector_size // b.line_size) as line, b.loop("taps", 0, width) as tap:
        row, sheet = b.unravel(line.index, b.sheets)
        weights = b.gather(b.filter + ((row * width + tap.index) * conv.x.channels + sheet * sheet_step), offsets)
        b.store(b.packed + (b.task * b.vector_size + line.index * b.line_size + tap.index * b.lanes), weights)
    return b.source()


def _convolve(isa: Isa, conv: Conv, blocking: Blocking) -> str:
    """Return the kernel of the forward convolution or the data gradient. A task takes some vectors of one block."""
    b, (rows, columns) = _NarrowBuilder(isa, conv, blocking), blocking.block
    window = b.workspace + b.thread * sum(blocking.scratch(conv, b.lanes))
    part, number = b.unravel(b.task, b.batch * math.prod(blocking.blocks(conv)))
    block, (first_vector, end_vector) = b.block(number), b.vectors_of(part)
    lines = [b.lines(taps) for taps in conv.phases(-2)]
    lines_of = b.table(list(itertools.pairwise(itertools.accumulate(map(len, lines), initial=0))))
    line_at = b.table([*itertools.chain(*lines)] or [(0, 0)])
    with b.loop("vectors", first_vector, end_vector) as vector:
        b.copy_window(block, vector.index, window)
        with (
            b.loop("rows", 0, b.minimum(conv.grid[-2] - block.top, rows)) as row,
            b.loop("tiles", 0, b.minimum(conv.grid[-1] - block.left, columns), blocking.cells) as tile,
        ):
            b.fetch_ahead(block, vector.index, row.index, tile.index)
            corner = row.index * (conv.source_step[-2] * b.width) + tile.index * conv.source_step[-1]
            source, weights = window + corner * b.lanes, b.packed + vector.index * b.vector_size
            with b.loop("phases", 0, len(lines)) as row_phase:
                for phase, taps in enumerate(conv.phases(-1)):
                    with b.loop("lines", *lines_of(row_phase.index), 1, [b.zero] * blocking.cells) as line:
                        in_window, in_weights = line_at(line.index)
                        line.carried = _add_line(b, line.carried, source + in_window, weights + in_weights, taps)
                    down = (block.top + row.index) * conv.target_step[-2] + row_phase.index
                    across = (block.left + tile.index) * conv.target_step[-1] + phase
                    _store_tile(b, line.carried, [block.sample, *block.plane, down, across], vector.index)
    return b.source()


def _add_line(b: _NarrowBuilder, sums: list[Value], source: Pointer, weights: Pointer, taps: list[Tap]) -> list[Value]:
    for first, count, distance in b.stretches(taps):
        with b.loop("stretches", 0, count, 1, sums) as stretch:
            column = cache(b.vectors(source + stretch.index * (distance.offset * b.lanes), b.lanes))
            weight = cache(b.vectors(weights + stretch.index * (distance.number * b.lanes), b.lanes))
            for at, cell, tap in b.terms(first, len(sums)):
                stretch.carried[cell] = b.fmuladd(column(at), weight(tap), stretch.carried[cell])
        sums = stretch.carried
    return sums


def _store_tile(b: _NarrowBuilder, sums: list[Value], corner: list[Value], vector: Value) -> None:
    target, step = b.conv.target, b.conv.target_step[-1]
    (channel, count), (pixel, real) = b.channels(target, vector), b.pixel(target, *corner)
    always_whole = target.size[-1] % (len(sums) * step) == 0
    for cell, value in enumerate(sums):
        with b.when(real if always_whole else real & (corner[-1] + cell * step < target.size[-1])):
            offset = (pixel + cell * step) * (target.channels * b.conv.groups) + channel
            b.store_target(offset, b.finished(value, channel, offset, count), count)


def _gradient(isa: Isa, conv: Conv, blocking: Blocking) -> str:
    """Return the filter gradient's kernel. A task sums some vectors of channels over a split of the blocks."""
    b, ((taps,), (row_taps,)) = _NarrowBuilder(isa, conv, blocking), map(conv.phases, (-1, -2))
    (count,), room, lines = b.counts, blocking.scratch(conv, b.lanes), b.lines(row_taps)
    split, part = b.unravel(b.task, ceil_div(*blocking.vectors(conv)))
    (result, window), (first_vector, end_vector) = splits.buffers(b, split, count, sum(room)), b.vectors_of(part)
    gradients, sums, line_at = window + room[0], window + sum(room[:2]), b.table(lines)
    # Several lines go together if the registers hold their sums, beside a tile's gradients and a column.
    most = (isa.registers - blocking.cells - 1) // even_block(len(taps), blocking.taps)
    together = max(n for n in range(1, most + 1) if len(lines) % n == 0)
    with b.loop("clear", 0, room[2], b.lanes) as at:
        b.store(sums + at.index, b.zero)
    with (
        b.loop("blocks", *splits.partition(split, count, b.batch * math.prod(blocking.blocks(conv)))) as number,
        b.loop("vectors", first_vector, end_vector) as vector,
    ):
        block, own = b.block(number.index), sums + (vector.index - first_vector) * b.vector_size
        b.copy_window(block, vector.index, window)
        corner = [block.sample, *block.plane, block.top, block.left]
        b.copy(conv.y, b.written, corner, blocking.block, vector.index, gradients)
        with b.loop("lines", 0, len(lines), together) as line:
            starts = [line_at(line.index + n) for n in range(together)]
            for first, stretches, distance in b.stretches(taps):
                with b.loop("stretches", 0, stretches) as stretch:
                    sources = [window + at + stretch.index * (distance.offset * b.lanes) for at, _ in starts]
                    totals = [own + at + stretch.index * (distance.number * b.lanes) for _, at in starts]
                    is_first = (line.index + stretch.index + first[0].number).equals(0)
                    found = _sum_block(b, block, sources, gradients, first, vector.index, is_first)
                    for (start, tap), value in zip(itertools.product(totals, first), found, strict=True):
                        cell = start + tap.number * b.lanes
                        b.store(cell, b.load(cell, b.lanes) + value)
    _store_gradient(b, sums, result, first_vector, end_vector)
    return b.source()


def _sum_block(
    b: _NarrowBuilder,
    block: _Block,
    sources: list[Pointer],
    gradients: Pointer,
    taps: Sequence[Tap],
    vector: Value,
    is_first: Value,
) -> list[Value]:
    """Return a block's sum for each line and tap. Cells beyond the target are left out, since 0 × ∞ is NaN."""
    conv, cells, (rows, columns) = b.conv, b.blocking.cells, b.blocking.block
    real_columns, nothing = b.minimum(conv.grid[-1] - block.left, columns), [b.zero] * (len(sources) * len(taps))
    whole, left_over = real_columns // cells * cells, conv.grid[-1] % cells
    with b.loop("rows", 0, b.minimum(conv.grid[-2] - block.top, rows), 1, nothing) as row:
        for first, end, count in [(0, whole, cells), *[(whole, real_columns, left_over)] * bool(left_over)]:
            with b.loop("tiles", first, end, count, row.carried) as tile:
                with b.when(is_first):
                    b.fetch_ahead(block, vector, row.index, tile.index)
                gradient = cache(b.vectors(gradients + (row.index * columns + tile.index) * b.lanes, b.lanes))
                corner = (row.index * (conv.stride[-2] * b.width) + tile.index * conv.stride[-1]) * b.lanes
                columns_of = [cache(b.vectors(source + corner, b.lanes)) for source in sources]
                for (at, cell, tap), (n, column) in itertools.product(b.terms(taps, count), enumerate(columns_of)):
                    total = n * len(taps) + tap - taps[0].number
                    tile.carried[total] = b.fmuladd(column(at), gradient(cell), tile.carried[total])
            row.carried = tile.carried
    return row.carried


def _store_gradient(b: _NarrowBuilder, sums: Pointer, result: Pointer, first_vector: Value, end_vector: Value) -> None:
    conv, width = b.conv, b.conv.kernel[-1]
    with b.loop("vectors", first_vector, end_vector) as vector:
        first, count = b.channels(conv.y, vector.index)
        with b.loop("outputs", 0, count) as lane, b.loop("lines", 0, b.vector_size // b.line_size) as line:
            row, sheet = b.unravel(line.index, b.sheets)
            source = sums + ((vector.index - first_vector) * b.vector_size + line.index * b.line_size + lane.index)
            target = result + (((first + lane.index) * conv.taps + row * width) * b.sheets + sheet)
            with b.loop("taps", 0, width) as tap:
                b.store(target + tap.index * b.sheets, b.load(source + tap.index * b.lanes))
