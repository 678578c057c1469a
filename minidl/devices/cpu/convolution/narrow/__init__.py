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
from collections.abc import Iterator
from functools import cache, lru_cache

from minidl.devices.cpu.convolution import splits
from minidl.devices.cpu.convolution.narrow.builder import Blocking, NarrowBuilder
from minidl.devices.cpu.convolution.narrow.gradient import gradient
from minidl.devices.cpu.convolution.plan import Conv, KernelCall, Offer, Plan, Tap
from minidl.devices.cpu.epilogue import Vector
from minidl.devices.cpu.isa import Isa, Machine
from minidl.devices.cpu.llvm.builder import Pointer
from minidl.devices.cpu.llvm.values import I32, Value
from minidl.support.sizes import ceil_div, even_block

CACHED_BYTES = 2**15  # A larger window leaves the first-level cache, and takes twice as long to write.
MOST_WINDOW_BYTES = 2**22
BLOCK_ROWS, BLOCK_TILES = (1, 2, 3, 4, 6, 8, 11, 16, 32), (1, 2, 4, 16)  # A block has about one of these sizes.
MOST_SOURCE_VECTORS = 4  # The source channels of a vector's groups fill at most this many.
MOST_STRIDE = 32  # Each phase along a row has code of its own.
COPY_COST = 4  # Copying a vector takes as long as so many multiplications.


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
        call = KernelCall(gradient, conv, (blocking,), parts * count, (count,))
        return splits.plan(machine, name, call, count, scratch)
    call, packed = KernelCall(_convolve, conv, (blocking,), parts * blocks), vectors * conv.taps * conv.source.channels
    packing = KernelCall(_pack, conv._replace(epilogue=None), (blocking,), vectors)
    return Plan(name, (call,), machine.threads * scratch * conv.itemsize, packed * lanes * conv.itemsize, packing)


def _pack(isa: Isa, conv: Conv, blocking: Blocking) -> str:
    """Return the kernel that packs the filter. A task takes one vector of channels."""
    b, targets, output_size = NarrowBuilder(isa, conv, blocking), conv.target.channels, conv.taps * conv.x.channels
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
    b, (rows, columns) = NarrowBuilder(isa, conv, blocking), blocking.block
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
                first_line, end_line = lines_of(row_phase.index)
                for phase, taps in enumerate(conv.phases(-1)):
                    with b.loop("lines", first_line, end_line, 1, [b.zero] * blocking.cells) as line:
                        in_window, in_weights = line_at(line.index)
                        line.carried = _add_line(b, line.carried, source + in_window, weights + in_weights, taps)
                    down = (block.top + row.index) * conv.target_step[-2] + row_phase.index
                    across = (block.left + tile.index) * conv.target_step[-1] + phase
                    _store_tile(b, line.carried, [block.sample, *block.plane, down, across], vector.index)
    return b.source()


def _add_line(b: NarrowBuilder, sums: list[Value], source: Pointer, weights: Pointer, taps: list[Tap]) -> list[Value]:
    for first, count, distance in b.stretches(taps):
        with b.loop("stretches", 0, count, 1, sums) as stretch:
            column = cache(b.vectors(source + stretch.index * (distance.offset * b.lanes), b.lanes))
            weight = cache(b.vectors(weights + stretch.index * (distance.number * b.lanes), b.lanes))
            for at, cell, tap in b.terms(first, len(sums)):
                stretch.carried[cell] = b.fmuladd(column(at), weight(tap), stretch.carried[cell])
        sums = stretch.carried
    return sums


def _store_tile(b: NarrowBuilder, sums: list[Value], corner: list[Value], vector: Value) -> None:
    target, step = b.conv.target, b.conv.target_step[-1]
    (channel, count), (pixel, real) = b.channels(target, vector), b.pixel(target, *corner)
    always_whole = target.size[-1] % (len(sums) * step) == 0
    for cell, value in enumerate(sums):
        with b.when(real if always_whole else real & (corner[-1] + cell * step < target.size[-1])):
            offset = (pixel + cell * step) * (target.channels * b.conv.groups) + channel
            b.store_target(Vector(value, channel, offset, count))
