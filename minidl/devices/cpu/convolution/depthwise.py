"""Depthwise convolutions, in all three directions. Vectors run along the channels.

They are bound by memory, so a kernel walks the images in order: a small tile of target pixels at a time, and within it
through the channels. The tile's pixels share the loads of their weights and of their window of the source.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, partial
from typing import NamedTuple

from minidl.devices.cpu.builder import Value
from minidl.devices.cpu.convolution import splits
from minidl.devices.cpu.convolution.kernel import Kernel
from minidl.devices.cpu.convolution.packing import packing
from minidl.devices.cpu.convolution.plan import Conv, Machine, Offer, Plan, Side, Stage, even_block, padded
from minidl.devices.cpu.isa import Isa
from minidl.support.arguments import Pair
from minidl.support.sizes import ceil_div

MOST_TAPS = 128  # every tap is unrolled
MOST_STRIDE = 4


class Blocking(NamedTuple):
    tile: tuple[int, int]
    channels: int  # in a task
    splits: int  # of the rows of tiles
    may_split: int


def offers(machine: Machine, conv: Conv) -> Iterator[Offer]:
    depthwise = conv.x.channels == conv.y.channels == 1 < conv.groups
    if depthwise and conv.taps <= MOST_TAPS and max(conv.stride) <= MOST_STRIDE:
        # Taller tiles save loads, but read more rows of the images at once, which pays only where those are short.
        columns = 4 if conv.taps <= 25 and conv.stride[1] == 1 else 2
        tiles = [(1 + (conv.target.size[1] <= 8), columns), (1, columns), (2, columns), (1, 2)]
        yield from ((10, (*tile, 1)) for tile in dict.fromkeys(tiles))
        if conv.by_filter:
            yield 5, (*tiles[0], 0)


def plan(machine: Machine, conv: Conv, rows: int, columns: int, may_split: int) -> Plan:
    isa, lanes, size = machine.isa, machine.isa.lanes(conv.itemsize), conv.target.size
    # A tile of the data gradient holds every phase of the stride, so that all tiles are alike.
    tile = (padded(rows, conv.stride[0]), padded(columns, conv.stride[1])) if conv.by_data else (rows, columns)
    name, strips = f"depthwise {tile[0]}x{tile[1]}", conv.batch * ceil_div(size[0], tile[0])
    count = min(strips, (2 if conv.by_filter else 8) * machine.threads) if may_split else 1
    channels = even_block(conv.groups, conv.groups * count // machine.threads, lanes)
    source, blocks = (
        partial(_depthwise, isa, conv, Blocking(tile, channels, count, may_split)),
        ceil_div(conv.groups, channels),
    )
    if not conv.by_filter:
        as_matrix = conv._replace(direction="forward", groups=1, kernel=(1, 1), addends=0, relu=False)
        as_matrix = as_matrix._replace(x=Side(size, conv.taps), y=Side(size, conv.groups))
        return Plan(name, (Stage(source, blocks * count),), 0, *packing(isa, as_matrix, lanes))
    if not may_split:  # the sums are then the one repacked filter
        return Plan(name, (Stage(source, blocks),), 0, blocks * channels * conv.taps * conv.itemsize)
    return splits.plan(machine, conv, name, source, blocks, count, conv.pitch(channels * conv.taps))


def _meetings(conv: Conv, axis: int, cells: int) -> list[tuple[int, int, int]]:
    """Along one axis: each cell of a tile, with a tap and the offset in the source that it meets."""
    stride, pairs = conv.stride[axis], itertools.product(range(cells), enumerate(conv.reaches(axis)))
    if conv.by_data:
        return [(cell, tap, (cell - reach) // stride) for cell, (tap, reach) in pairs if (cell - reach) % stride == 0]
    return [(cell, tap, cell * stride + reach) for cell, (tap, reach) in pairs]


def _depthwise(isa: Isa, conv: Conv, blocking: Blocking) -> str:
    """The weights, and the sums of their gradient, are [vector of channels][tap][lane]."""
    b, source, target, pitch = Kernel(isa, conv), conv.source, conv.target, conv.groups
    (tile, channels, count, may_split), zeros = blocking, b.zeros(blocking.channels)
    strips = ceil_div(target.size[0], tile[0])
    split, block = b.digits(b.task, ceil_div(conv.groups, channels))
    first, terms = block * channels, list(itertools.product(*map(_meetings, (conv, conv), (0, 1), tile)))
    terms.sort(key=lambda term: (term[0][2], term[1][2]))  # a cell of the window is used up before the next is loaded
    width, weights, result = b.minimum(conv.groups - first, channels), b.packed + first * conv.taps, b.filter
    if conv.by_filter:
        if may_split:
            result, weights = splits.buffers(b, split, count, conv.pitch(channels * conv.taps))
        with b.loop("clear", 0, channels * conv.taps, b.lanes) as at:
            b.store(weights + at.index, b.zero)

    with (
        b.loop("strips", *splits.share(split, count, conv.batch * strips)) as strip,
        b.loop("tiles", 0, ceil_div(target.size[1], tile[1])) as across,
    ):
        sample, down = b.digits(strip.index, strips)
        steps = [n // s if conv.by_data else n * s for n, s in zip(tile, conv.stride, strict=True)]

        def pixels(side: Side, steps: Sequence[int], cells: Iterable[Pair]) -> dict[Pair, tuple[Value, Value]]:
            """The offset of each cell from this tile's corner in some images, and whether it is inside them."""
            top, left = down * steps[0], across.index * steps[1]
            corner = b.pixel(side, sample, top, left)[0] * pitch + first
            return {
                (r, s): (corner + (r * side.size[1] + s) * pitch, b.pixel(side, sample, top + r, left + s)[1])
                for r, s in cells
            }

        around = pixels(source, steps, dict.fromkeys((r[2], s[2]) for r, s in terms))
        window = {cell: b.either(real, b.read + offset, zeros) for cell, (offset, real) in around.items()}
        cells = pixels(target, tile, itertools.product(range(tile[0]), range(tile[1])))
        gradients = {cell: b.either(real, b.written + offset, zeros) for cell, (offset, real) in cells.items()}
        coming = [  # a later tile's pixels, without those that an earlier one has read
            images + (offset + b.lead(size[1] * pitch))
            for images, own_cells, size in ((b.read, around, steps), (b.written, cells, tile))
            for (r, s), (offset, _) in own_cells.items()
            if (r + size[0], s) not in own_cells and (r, s + size[1]) not in own_cells
        ]
        with b.loop("channels", 0, width, b.lanes) as at:
            mask, own = b.left(first + at.index, conv.groups), weights + at.index * conv.taps
            load = cache(lambda pointer: b.load(pointer + at.index, b.lanes, mask))
            for pixel in coming:
                b.prefetch(pixel + at.index)
            tap_at = cache(b.vectors(own, b.lanes))
            if conv.by_filter:
                totals: dict[int, Value] = {}
                for (r, up, row), (s, over, column) in terms:
                    tap, factors = up * conv.kernel[1] + over, (load(window[row, column]), load(gradients[r, s]))
                    totals[tap] = b.fmuladd(*factors, totals.get(tap, tap_at(tap)))
                for tap, value in totals.items():
                    b.store(own + tap * b.lanes, value)
            else:
                sums = dict.fromkeys(cells, b.zero)
                for (r, up, row), (s, over, column) in terms:
                    sums[r, s] = b.fmuladd(load(window[row, column]), tap_at(up * conv.kernel[1] + over), sums[r, s])
                for cell, (offset, real) in cells.items():
                    with b.when(real):
                        value = b.finished(sums[cell], first + at.index, offset + at.index, mask)
                        b.store(b.written + offset + at.index, value, mask)

    if conv.by_filter:
        with b.loop("channels", 0, width) as at, b.loop("taps", 0, conv.taps) as each:
            vector, lane = b.digits(at.index, b.lanes)
            value = b.load(weights + ((vector * conv.taps + each.index) * b.lanes + lane))
            b.store(result + ((first + at.index) * conv.taps + each.index), value)
    return b.source()
