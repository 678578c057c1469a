"""The data gradient where the input has too few channels to fill a vector, as in a network's first layer.

It is a matrix product that gives each output pixel's whole window, which is then added to the images. A task owns a
band of their rows, and so computes again the windows that it shares with its neighbours.
"""

from collections.abc import Iterator
from functools import partial

from minidl.devices.cpu.convolution.kernel import Kernel, Matrix, Tile, best_tiles
from minidl.devices.cpu.convolution.packing import packing
from minidl.devices.cpu.convolution.plan import Conv, Machine, Offer, Plan, Side, Stage, even_block, padded
from minidl.devices.cpu.convolution.windows import each_span, move, spans
from minidl.devices.cpu.isa import Isa
from minidl.support.sizes import ceil_div

LONGEST_WINDOW = 1024
CHUNK_BYTES = 12 * 1024  # of windows, which stay in the first-level cache beside a panel of the filter


def offers(machine: Machine, conv: Conv) -> Iterator[Offer]:
    channels, lanes, window = conv.x.channels, machine.isa.lanes(conv.itemsize), conv.taps * conv.x.channels
    if conv.by_data and conv.groups == 1 and channels < min(lanes, window) and window <= LONGEST_WINDOW:
        yield from ((0.55 * lanes / channels, tile) for tile in best_tiles(machine.isa, conv.itemsize, window)[:2])


def plan(machine: Machine, conv: Conv, rows: int, vectors: int) -> Plan:
    width, window, height = vectors * machine.isa.lanes(conv.itemsize), conv.taps * conv.x.channels, conv.x.size[0]
    pitch = conv.pitch(padded(window, width) + width // vectors - 1)
    chunk = padded(CHUNK_BYTES // (pitch * conv.itemsize) + 1, rows)
    band = even_block(height, max(height * conv.batch // (8 * machine.threads), 2 * conv.kernel[0]))
    source = partial(_gradient, machine.isa, conv, Tile(rows, vectors), pitch, chunk, band)
    stage, scratch = Stage(source, conv.batch * ceil_div(height, band)), machine.threads * chunk * pitch * conv.itemsize
    as_matrix = conv._replace(kernel=(1, 1), x=Side(conv.x.size, window))
    return Plan(f"col2im {rows}x{width}", (stage,), scratch, *packing(machine.isa, as_matrix, width))


def _gradient(isa: Isa, conv: Conv, tile: Tile, pitch: int, chunk_pixels: int, band_rows: int) -> str:
    b, x, y, (count, length) = Kernel(isa, conv), conv.x, conv.y, spans(conv)
    sample, band = b.digits(b.task, ceil_div(x.size[0], band_rows))
    top, bottom = band * band_rows, b.minimum((band + 1) * band_rows, x.size[0])
    start, end = ((sample * x.size[0] + row) * (x.size[1] * x.channels) for row in (top, bottom))
    with b.loop("clear", start, end, b.lanes) as at:
        b.store(b.written + at.index, b.zero, b.minimum(end - at.index, b.lanes))

    edges = top - conv.reaches(0)[-1], bottom - conv.reaches(0)[0]
    rows = (b.minimum((b.maximum(n, 0) + conv.stride[0] - 1) // conv.stride[0], y.size[0]) for n in edges)
    first, end = ((sample * y.size[0] + row) * y.size[1] for row in rows)
    width, windows = tile.vectors * b.lanes, b.workspace + b.thread * (chunk_pixels * pitch)
    with b.loop("chunks", first, end, chunk_pixels) as chunk:
        stop = b.minimum(chunk.index + chunk_pixels, end)
        with b.loop("panels", 0, count * length, width) as panel, b.loop("tiles", chunk.index, stop, tile.rows) as row:
            lefts = [b.read + b.minimum(row.index + n, stop - 1) * y.channels for n in range(tile.rows)]
            right = Matrix(b.packed + panel.index * y.channels, width)
            ahead = [(lefts[0] + chunk_pixels * y.channels, tile.rows)]
            sums = b.product([b.zero] * (tile.rows * tile.vectors), lefts, right, y.channels, ahead=ahead)
            corner = windows + ((row.index - chunk.index) * pitch + panel.index)
            for n, value in enumerate(sums):
                b.store(corner + (n // tile.vectors * pitch + n % tile.vectors * b.lanes), value)
        # A load waits for an earlier store that it overlaps, which is most of the time that a short span takes.
        apart = ceil_div(8, conv.stride[1] * x.channels) if length <= 8 else 1
        with (
            each_span(b, chunk.index, stop, (0, count), 0, apart) as span,
            b.when(b.inside(span.row - top, bottom - top)),
        ):
            terms = windows + ((span.pixel - chunk.index) * pitch + span.number * length)
            move(b, terms, b.written + span.offset, length, span.low, span.high, adding=True)
    return b.source()
