"""The data gradient where the input has too few channels to fill a vector, as in a network's first layer.

It is a matrix product that gives each output pixel's whole window, which is then added to the input's gradient
(col2im). A task owns a band of one sample along its first spatial axis, and so computes again the windows that it
shares with its neighbours.
"""

import math
from collections.abc import Iterator

from minidl.devices.cpu.convolution.builder import ConvBuilder
from minidl.devices.cpu.convolution.packing import packing
from minidl.devices.cpu.convolution.plan import Conv, KernelCall, Offer, Plan, Side
from minidl.devices.cpu.convolution.windows import each_span, move, spans
from minidl.devices.cpu.isa import Isa, Machine
from minidl.devices.cpu.llvm.builder import Pointer
from minidl.devices.cpu.llvm.tiles import Fetch, Matrix, Tile, best_tiles
from minidl.devices.cpu.llvm.values import Value
from minidl.support.sizes import ceil_div, even_block, round_up

LONGEST_WINDOW = 1024
CHUNK_BYTES = 12 * 1024  # This much of windows stays in the first-level cache beside a panel of the filter.
SHORT_SPAN = 8


def offers(machine: Machine, conv: Conv) -> Iterator[Offer]:
    channels, lanes, window = conv.x.channels, machine.isa.lanes(conv.itemsize), conv.taps * conv.x.channels
    if conv.by_data and conv.groups == 1 and channels < min(lanes, window) and window <= LONGEST_WINDOW:
        yield from ((0.55 * lanes / channels, tile) for tile in best_tiles(machine.isa, conv.itemsize, window)[:2])


def plan(machine: Machine, conv: Conv, rows: int, vectors: int) -> Plan:
    lanes, window, length = machine.isa.lanes(conv.itemsize), conv.taps * conv.x.channels, conv.x.size[0]
    width = vectors * lanes
    pitch = conv.pitch(round_up(window, width) + lanes - 1)
    chunk = round_up(CHUNK_BYTES // (pitch * conv.itemsize) + 1, rows)
    band = even_block(length, max(length * conv.batch // (8 * machine.threads), 2 * conv.kernel[0]))
    tasks, scratch = conv.batch * ceil_div(length, band), machine.threads * chunk * pitch * conv.itemsize
    call = KernelCall(_gradient, conv, (Tile(rows, vectors), pitch, chunk), tasks, (band,))
    as_matrix = conv._replace(kernel=(1, 1), x=Side(conv.x.size, window))
    return Plan(f"col2im {rows}x{width}", (call,), scratch, *packing(machine.isa, as_matrix, width))


def _gradient(isa: Isa, conv: Conv, tile: Tile, pitch: int, chunk_pixels: int) -> str:
    b, x, y, (count, length) = ConvBuilder(isa, conv), conv.x, conv.y, spans(conv)
    (band_length,) = b.counts
    sample, band = b.unravel(b.task, b.blocks(x.size[0], band_length))
    low, high = band * band_length, b.minimum((band + 1) * band_length, x.size[0])
    start, end = ((sample * x.size[0] + index) * (math.prod(x.size[1:]) * x.channels) for index in (low, high))
    with b.loop("clear", start, end, b.lanes) as at:
        b.store(b.written + at.index, b.zero, b.minimum(end - at.index, b.lanes))

    # The output pixels from `first` to `end` have windows that reach into the band.
    edges = low - conv.tap_offsets(0)[-1], high - conv.tap_offsets(0)[0]
    outputs = (b.minimum((b.maximum(n, 0) + conv.stride[0] - 1) // conv.stride[0], y.size[0]) for n in edges)
    first, end = ((sample * y.size[0] + index) * math.prod(y.size[1:]) for index in outputs)
    windows = b.workspace + b.thread * (chunk_pixels * pitch)
    with b.loop("chunks", first, end, chunk_pixels) as chunk:
        stop = b.minimum(chunk.index + chunk_pixels, end)
        _compute_windows(b, tile, chunk.index, stop, chunk_pixels, windows, pitch)
        # A load waits for an earlier store that it overlaps, which is most of the time that a short span takes.
        apart = ceil_div(SHORT_SPAN, conv.stride[-1] * x.channels) if length <= SHORT_SPAN else 1
        with (
            each_span(b, chunk.index, stop, (0, count), 0, apart) as span,
            b.when(b.inside(span.first_index - low, high - low)),
        ):
            terms = windows + ((span.pixel - chunk.index) * pitch + span.number * length)
            move(b, terms, b.written + span.offset, length, span.low, span.high, adding=True)
    return b.source()


def _compute_windows(
    b: ConvBuilder, tile: Tile, first: Value, end: Value, chunk_pixels: int, windows: Pointer, pitch: int
) -> None:
    """Store the gradient of the window of each output pixel from `first` to `end`, as a row of `windows`."""
    width, outputs, window = tile.vectors * b.lanes, b.conv.y.channels, b.conv.taps * b.conv.x.channels
    with b.loop("panels", 0, window, width) as panel, b.loop("tiles", first, end, tile.rows) as row:
        lefts = [b.read + b.minimum(row.index + n, end - 1) * outputs for n in range(tile.rows)]
        right = Matrix(b.packed + panel.index * outputs, width)
        next_chunk = [Fetch(lefts[0] + chunk_pixels * outputs, tile.rows * outputs)]
        sums = b.product([b.zero] * (tile.rows * tile.vectors), lefts, right, outputs, fetches=next_chunk)
        corner = windows + ((row.index - first) * pitch + panel.index)
        for n, value in enumerate(sums):
            b.store(corner + (n // tile.vectors * pitch + n % tile.vectors * b.lanes), value)
