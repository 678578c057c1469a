"""The filter's gradient for any shape, with no workspace.

A tile is some output channels by some vectors of input channels, for one tap, and sums over the pixels that the tap
meets. Tasks share out the filter, since they have nowhere to keep partial sums.
"""

from collections.abc import Iterator
from functools import partial

from minidl.devices.cpu.convolution.kernel import Kernel, Matrix, Tile, best_tiles
from minidl.devices.cpu.convolution.plan import Conv, Machine, Offer, Plan, Stage, even_block
from minidl.devices.cpu.isa import Isa
from minidl.support.sizes import ceil_div

BAND_PIXELS = 128  # summed for all of a task's tiles in turn, while they are in cache


def offers(machine: Machine, conv: Conv) -> Iterator[Offer]:
    if conv.by_filter:
        yield (
            0.8 * min(conv.x.channels / machine.isa.lanes(conv.itemsize), 1),
            best_tiles(machine.isa, conv.itemsize, conv.x.channels, conv.y.channels)[0],
        )


def plan(machine: Machine, conv: Conv, rows: int, vectors: int) -> Plan:
    width = vectors * machine.isa.lanes(conv.itemsize)
    others = conv.groups * conv.taps * ceil_div(conv.x.channels, width)
    outputs = even_block(conv.y.channels, min(conv.y.channels * others // (4 * machine.threads), 256), rows)
    source = partial(_gradient, machine.isa, conv, Tile(rows, vectors), outputs)
    return Plan(f"direct {rows}x{width}", (Stage(source, others * ceil_div(conv.y.channels, outputs)),))


def _gradient(isa: Isa, conv: Conv, tile: Tile, outputs: int) -> str:
    b, x, y = Kernel(isa, conv), conv.x, conv.y
    width, band = tile.vectors * b.lanes, ceil_div(BAND_PIXELS, y.size[1])
    x_pitch, y_pitch = x.channels * conv.groups, y.channels * conv.groups
    group, block, panel, r, s = b.digits(
        b.task, ceil_div(y.channels, outputs), ceil_div(x.channels, width), *conv.kernel
    )
    (down, top, bottom), (across, left, right) = b.table(conv.meetings(0))(r), b.table(conv.meetings(1))(s)
    masks = [b.left(panel * width + n * b.lanes, x.channels, width) for n in range(tile.vectors)]
    with (
        b.loop("bands", 0, conv.batch * ceil_div(y.size[0], band)) as turn,
        b.loop("tiles", block * outputs, b.minimum((block + 1) * outputs, y.channels), tile.rows) as first,
    ):
        sample, strip = b.digits(turn.index, ceil_div(y.size[0], band))
        # Rows past the last output channel repeat it, and store the same sums again.
        channels = [group * y.channels + b.minimum(first.index + n, y.channels - 1) for n in range(tile.rows)]
        start = b.filter + ((r * conv.kernel[1] + s) * x.channels + panel * width)
        cells = [
            (start + (channel * (conv.taps * x.channels) + n * b.lanes), mask)
            for channel in channels
            for n, mask in enumerate(masks)
        ]
        rows = b.maximum(strip * band, top), b.minimum((strip + 1) * band, bottom)
        with b.loop("rows", *rows, 1, [b.zero] * len(cells)) as row:
            at = b.pixel(x, sample, row.index * conv.stride[0] + down, left * conv.stride[1] + across)[0]
            images = Matrix(b.read + (at * x_pitch + group * x.channels + panel * width), conv.stride[1] * x_pitch)
            gradients = b.written + b.pixel(y, sample, row.index, left)[0] * y_pitch
            lefts = [gradients + channel for channel in channels]
            row.carried = b.product(row.carried, lefts, images, right - left, y_pitch, masks)
        with b.when(turn.index > 0, row.carried) as sums:
            sums[:] = [a + b.load(cell, b.lanes, mask) for a, (cell, mask) in zip(sums, cells, strict=True)]
        for value, (cell, mask) in zip(sums, cells, strict=True):
            b.store(cell, value, mask)
    return b.source()
