"""The filter's gradient as a matrix product over packed operands: outputs × pixels by pixels × (taps and channels).

A task owns a block of the filter. For one chunk of pixels after another it copies their gradients, and their windows
side by side, into its thread's scratch, and adds their product to the block's sums. A span is a stretch of a window
that is contiguous in memory: a whole row of taps unless there is dilation or groups, so thin stems fill their vectors.
"""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from minidl.devices.cpu.builder import I32, Pointer, Value
from minidl.devices.cpu.convolution import splits
from minidl.devices.cpu.convolution.kernel import Kernel, Matrix, Tile, best_tiles
from minidl.devices.cpu.convolution.plan import LINE, Conv, Machine, Offer, Plan, even_block, padded, parts
from minidl.devices.cpu.isa import Isa

PANEL_BYTES = 20 * 1024  # of a chunk's windows, which stay in the first-level cache
MOST_PIXELS = 128  # in a chunk


class Blocking(NamedTuple):
    tile: Tile
    outputs: int
    spans: int  # in a block
    piece: int  # how much of each span; all of it, if there are several
    columns: int  # spans times piece, padded to whole panels
    pixels: int  # in a chunk
    splits: int

    def pitches(self, conv: Conv) -> tuple[int, int]:
        """Of the gradients and the windows. Spans are copied in whole vectors, which can overrun the last."""
        line = LINE // conv.itemsize
        return conv.pitch(self.outputs), conv.pitch(self.columns + line * (self.piece % line > 0))

    def scratch(self, conv: Conv) -> int:
        gradients, windows = self.pitches(conv)
        return self.pixels * (gradients + windows) + self.outputs * windows


def _spans(conv: Conv) -> tuple[int, int]:
    """How many spans a window has, and their length."""
    taps = conv.kernel[1] if conv.dilation[1] == conv.groups == 1 else 1
    return conv.taps // taps, taps * conv.x.channels


def offers(machine: Machine, conv: Conv) -> Iterator[Offer]:
    if conv.by_filter:
        side = machine.cache_bytes // (1024 * conv.itemsize)
        yield from ((1, (n, n)) for n in (side, side // 2))


def plan(machine: Machine, conv: Conv, most_outputs: int, most_columns: int) -> Plan:
    (spans, length), lanes = _spans(conv), machine.isa.lanes(conv.itemsize)
    outputs = even_block(conv.y.channels, most_outputs)
    together = even_block(spans, most_columns // length)
    piece = length if length <= most_columns else even_block(length, most_columns, 4 * lanes)
    tile = best_tiles(machine.isa, conv.itemsize, together * piece, min(outputs, 16))[0]
    width = tile.vectors * lanes
    pixels = even_block(conv.pixels(conv.y), min(PANEL_BYTES // (width * conv.itemsize), MOST_PIXELS), 4)
    blocks = conv.groups * parts(conv.y.channels, outputs) * parts(spans, together) * parts(length, piece)
    count = splits.count(machine, blocks, parts(conv.pixels(conv.y), pixels), 1)
    blocking = Blocking(tile, outputs, together, piece, padded(together * piece, width), pixels, count)
    source = partial(_gradient, machine.isa, conv, blocking)
    return splits.plan(
        machine, conv, f"gemm {outputs}x{together * piece}", source, blocks, count, blocking.scratch(conv)
    )


def _copy(b: Kernel, to: Pointer, start: Pointer, count: int, low: Value, high: Value) -> None:
    """Copy `count` elements, and on to the end of a vector. Only those from `low` to `high` exist; others are zero."""
    whole = (low <= 0) & (high >= padded(count, b.lanes))
    with b.when(whole):
        for at in range(0, count, b.lanes):
            b.store(to + at, b.load(start + at, b.lanes))
    with b.when(~whole), b.loop("edge", 0, count, b.lanes) as edge:
        first, end = (b.convert(b.maximum(b.minimum(n - edge.index, b.lanes), 0), I32) for n in (low, high))
        mask = b.first_lanes(end, b.lanes) & ~b.first_lanes(first, b.lanes)
        b.store(to + edge.index, b.load(start + edge.index, b.lanes, mask))


def _gradient(isa: Isa, conv: Conv, blocking: Blocking) -> str:
    b, x, y, (spans, length) = Kernel(isa, conv), conv.x, conv.y, _spans(conv)
    tile, outputs, together, piece, columns, chunk_pixels, count = blocking
    x_pitch, y_pitch, pixels = x.channels * conv.groups, y.channels * conv.groups, conv.pixels(y)
    sizes = conv.groups, parts(y.channels, outputs), parts(spans, together), parts(length, piece)
    split, group, *block = b.digits(b.task, *sizes)
    first_output, first_span, first_column = block[0] * outputs, block[1] * together, block[2] * piece
    block_spans = b.minimum(spans - first_span, together)
    result, gradients = splits.buffers(b, split, count, blocking.scratch(conv))
    gradient_pitch, pitch = blocking.pitches(conv)
    windows = gradients + chunk_pixels * gradient_pitch
    sums = windows + chunk_pixels * pitch
    merged = spans < conv.taps
    span_at = b.table([(r, s) for r in conv.reaches(0) for s in conv.reaches(1)[: 1 if merged else None]])
    with b.loop("clear", 0, chunk_pixels * pitch, b.lanes) as at:  # stale bytes might be slow denormals
        b.store(windows + at.index, b.zero)

    first_chunk, end_chunk = splits.share(split, count, parts(pixels, chunk_pixels))
    with b.loop("chunks", first_chunk, end_chunk) as chunk:
        with b.loop("pixels", 0, chunk_pixels) as slot:
            pixel = chunk.index * chunk_pixels + slot.index
            offset = pixel * y_pitch + group * y.channels + first_output
            to = gradients + slot.index * gradient_pitch
            _copy(b, to, b.written + offset, outputs, offset * 0, pixels * y_pitch - offset)
            sample, row, column = b.digits(pixel, *y.size)
            with b.loop("spans", 0, block_spans) as span:
                down, across = span_at(first_span + span.index)
                down, across = row * conv.stride[0] + down, column * conv.stride[1] + across
                at_pixel, real = b.pixel(x, sample, down, across)
                real = (b.inside(down, x.size[0]) if merged else real) & (pixel < pixels)
                within = across * x_pitch + group * x.channels + first_column  # from the start of the image's row
                start = b.read + ((at_pixel - across) * x_pitch + within)
                to = windows + (slot.index * pitch + span.index * piece)
                _copy(b, to, start, piece, -within, b.select(real, x.size[1] * x_pitch - within, 0))
        left, right = Matrix(gradients, 1, gradient_pitch), Matrix(windows, pitch, tile.vectors * b.lanes)
        b.multiply(tile, (outputs, chunk_pixels, columns), left, right, Matrix(sums, pitch), chunk.index > first_chunk)

    kept = block_spans * b.minimum(length - first_column, piece)
    with b.loop("outputs", 0, b.minimum(y.channels - first_output, outputs)) as output:
        to = result + (
            ((group * y.channels + first_output + output.index) * spans + first_span) * length + first_column
        )
        with b.loop("columns", 0, kept, b.lanes) as at:
            value = b.load(sums + (output.index * pitch + at.index), b.lanes)
            b.store(to + at.index, value, kept - at.index if length % b.lanes else None)
    return b.source()
