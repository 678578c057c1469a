"""The filter's gradient for any shape, with no workspace.

A tile is some output channels by some vectors of input channels, for one tap, and sums over the pixels that the tap
meets. Each task has a part of the filter to itself, since there is nowhere to keep partial sums.
"""

import math
from collections.abc import Iterator

from minidl.devices.cpu.convolution.builder import ConvBuilder
from minidl.devices.cpu.convolution.plan import Conv, KernelCall, Offer, Plan
from minidl.devices.cpu.isa import Isa, Machine
from minidl.devices.cpu.tiles import Matrix, Tile, best_tiles, ravel
from minidl.support.sizes import ceil_div, even_block

BAND_PIXELS = 128  # A band of rows this large stays in cache while each of a task's tiles sums over it.
MOST_OUTPUTS = 256  # The output channels in one task.


def offers(machine: Machine, conv: Conv) -> Iterator[Offer]:
    if conv.by_filter:
        lanes_used = min(conv.x.channels / machine.isa.lanes(conv.itemsize), 1)
        yield 0.8 * lanes_used, best_tiles(machine.isa, conv.itemsize, conv.x.channels, conv.y.channels)[0]


def plan(machine: Machine, conv: Conv, rows: int, vectors: int) -> Plan:
    width = vectors * machine.isa.lanes(conv.itemsize)
    panels = conv.groups * conv.taps * ceil_div(conv.x.channels, width)
    outputs = even_block(conv.y.channels, min(conv.y.channels * panels // (4 * machine.threads), MOST_OUTPUTS), rows)
    call = KernelCall(_gradient, conv, (Tile(rows, vectors), outputs), panels * ceil_div(conv.y.channels, outputs))
    return Plan(f"direct {rows}x{width}", (call,))


def _gradient(isa: Isa, conv: Conv, tile: Tile, outputs: int) -> str:
    b, x, y = ConvBuilder(isa, conv), conv.x, conv.y
    width, band_rows = tile.vectors * b.lanes, ceil_div(BAND_PIXELS, y.size[-1])
    bands = *y.size[:-2], ceil_div(y.size[-2], band_rows)
    x_pitch, y_pitch = x.channels * conv.groups, y.channels * conv.groups
    blocks = ceil_div(y.channels, outputs), ceil_div(x.channels, width)
    group, block, panel, *tap = b.unravel(b.task, *blocks, *conv.kernel)
    *outer, (down, top, bottom), (across, left, right) = (b.table(conv.tap_ranges(n))(tap[n]) for n in conv.axes)
    masks = [b.tail_mask(panel * width + n * b.lanes, x.channels, width) for n in range(tile.vectors)]
    with (
        b.loop("bands", 0, b.batch * math.prod(bands)) as band,
        b.loop("tiles", block * outputs, b.minimum((block + 1) * outputs, y.channels), tile.rows) as first,
    ):
        sample, *plane, strip = b.unravel(band.index, *bands)
        # Rows past the last output channel repeat it, and store the same sums again.
        channels = [group * y.channels + b.minimum(first.index + n, y.channels - 1) for n in range(tile.rows)]
        start = b.filter + (ravel(tap, conv.kernel[1:]) * x.channels + panel * width)
        cells = [
            (start + (channel * (conv.taps * x.channels) + n * b.lanes), mask)
            for channel in channels
            for n, mask in enumerate(masks)
        ]
        first_row, end_row = b.maximum(strip * band_rows, top), b.minimum((strip + 1) * band_rows, bottom)
        input_plane = []
        for index, stride, (offset, first_met, end_met) in zip(plane, conv.stride[:-2], outer, strict=True):
            input_plane.append(index * stride + offset)
            end_row = b.select((index >= first_met) & (index < end_met), end_row, 0)  # Padding adds nothing.
        with b.loop("rows", first_row, end_row, 1, [b.zero] * len(cells)) as row:
            at, _ = b.pixel(
                x, sample, *input_plane, row.index * conv.stride[-2] + down, left * conv.stride[-1] + across
            )
            inputs = Matrix(b.read + (at * x_pitch + group * x.channels + panel * width), conv.stride[-1] * x_pitch)
            gradients = b.written + b.pixel(y, sample, *plane, row.index, left)[0] * y_pitch
            lefts = [gradients + channel for channel in channels]
            row.carried = b.product(row.carried, lefts, inputs, right - left, y_pitch, masks)
        with b.when(band.index > 0, row.carried) as sums:
            sums[:] = [a + b.load(cell, b.lanes, mask) for a, (cell, mask) in zip(sums, cells, strict=True)]
        for value, (cell, mask) in zip(sums, cells, strict=True):
            b.store(cell, value, mask)
    return b.source()
