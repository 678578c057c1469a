"""The filter's gradient by the algorithm `narrow`. The package explains the terms."""

import itertools
import math
from collections.abc import Sequence
from functools import cache

from minidl.devices.cpu.convolution import splits
from minidl.devices.cpu.convolution.narrow.builder import Block, Blocking, NarrowBuilder
from minidl.devices.cpu.convolution.plan import Conv, Tap
from minidl.devices.cpu.isa import Isa
from minidl.devices.cpu.llvm.builder import Pointer
from minidl.devices.cpu.llvm.values import Index, Value
from minidl.support.sizes import ceil_div, even_block


def gradient(isa: Isa, conv: Conv, blocking: Blocking) -> str:
    """Return the filter gradient's kernel. A task sums some vectors of channels over a split of the blocks."""
    b, ((taps,), (row_taps,)) = NarrowBuilder(isa, conv, blocking), map(conv.phases, (-1, -2))
    (count,), room, lines = b.counts, blocking.scratch(conv, b.lanes), b.lines(row_taps)
    split, part = b.unravel(b.task, ceil_div(*blocking.vectors(conv)))
    (result, window), (first_vector, end_vector) = splits.buffers(b, split, count, sum(room)), b.vectors_of(part)
    gradients, sums, line_at = window + room[0], window + sum(room[:2]), b.table(lines)
    # Several lines go together if the registers hold their sums, beside a tile's gradients and a column.
    most = (isa.registers - blocking.cells - 1) // even_block(len(taps), blocking.taps)
    together = max(n for n in range(1, most + 1) if len(lines) % n == 0)
    b.fill(sums, room[2])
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
                    turn = line.index // together, len(lines) // together
                    found = _sum_block(b, block, sources, gradients, first, vector.index, turn)
                    for (start, tap), value in zip(itertools.product(totals, first), found, strict=True):
                        cell = start + tap.number * b.lanes
                        b.store(cell, b.load(cell, b.lanes) + value)
    _store_gradient(b, sums, result, first_vector, end_vector)
    return b.source()


def _sum_block(
    b: NarrowBuilder,
    block: Block,
    sources: list[Pointer],
    gradients: Pointer,
    taps: Sequence[Tap],
    vector: Value,
    turn: tuple[Value, int],
) -> list[Value]:
    """Return a block's sum for each line and tap. Cells beyond the target are left out, since 0 × ∞ is NaN."""
    conv, cells, (rows, columns) = b.conv, b.blocking.cells, b.blocking.block
    real_columns, nothing = b.minimum(conv.grid[-1] - block.left, columns), [b.zero] * (len(sources) * len(taps))
    whole, left_over = real_columns // cells * cells, conv.grid[-1] % cells
    ranges: list[tuple[Index, Index, int]] = [(0, whole, cells), (whole, real_columns, left_over)]
    with b.loop("rows", 0, b.minimum(conv.grid[-2] - block.top, rows), 1, nothing) as row:
        for first, end, count in ranges[: 2 if left_over else 1]:
            with b.loop("tiles", first, end, count, row.carried) as tile:
                b.fetch_ahead(block, vector, row.index, tile.index, *turn)
                gradient = cache(b.vectors(gradients + (row.index * columns + tile.index) * b.lanes, b.lanes))
                corner = (row.index * (conv.stride[-2] * b.width) + tile.index * conv.stride[-1]) * b.lanes
                columns_of = [cache(b.vectors(source + corner, b.lanes)) for source in sources]
                for (at, cell, tap), (n, column) in itertools.product(b.terms(taps, count), enumerate(columns_of)):
                    total = n * len(taps) + tap - taps[0].number
                    tile.carried[total] = b.fmuladd(column(at), gradient(cell), tile.carried[total])
            row.carried = tile.carried
    return row.carried


def _store_gradient(b: NarrowBuilder, sums: Pointer, result: Pointer, first_vector: Value, end_vector: Value) -> None:
    conv, width = b.conv, b.conv.kernel[-1]
    with b.loop("vectors", first_vector, end_vector) as vector:
        first, count = b.channels(conv.y, vector.index)
        with b.loop("outputs", 0, count) as lane, b.loop("lines", 0, b.vector_size // b.line_size) as line:
            row, sheet = b.unravel(line.index, b.sheets)
            source = sums + ((vector.index - first_vector) * b.vector_size + line.index * b.line_size + lane.index)
            target = result + (((first + lane.index) * conv.taps + row * width) * b.sheets + sheet)
            with b.loop("taps", 0, width) as tap:
                b.store(target + tap.index * b.sheets, b.load(source + tap.index * b.lanes))
