"""The filter's gradient as a matrix product: outputs × pixels by pixels × (taps and channels).

A task owns a block of the filter. For one chunk of pixels after another it copies their gradients, and their windows
side by side, into its thread's scratch, and adds their product to the block's sums. An operand that is already such a
matrix is read where it lies. Meanwhile the next chunk is fetched, so that nothing waits for memory.
"""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from minidl.devices.cpu.builder import Value
from minidl.devices.cpu.convolution import splits, windows
from minidl.devices.cpu.convolution.kernel import Ahead, Kernel, Matrix, Tile, best_tiles
from minidl.devices.cpu.convolution.plan import LINE, Conv, Machine, Offer, Plan, even_block, padded
from minidl.devices.cpu.isa import Isa
from minidl.support.sizes import ceil_div

PANEL_BYTES = 12 * 1024  # of a chunk's windows, which stay in the first-level cache
MOST_PIXELS = 64  # in a chunk


class Blocking(NamedTuple):
    tile: Tile
    outputs: int
    spans: int  # in a block
    piece: int  # how much of each span; all of it, if there are several
    columns: int  # spans times piece, padded to whole panels
    pixels: int  # in a chunk
    splits: int

    def pitches(self, conv: Conv) -> tuple[int, int, int]:
        """Of the gradients, the windows and the sums. Spans are copied in whole vectors, which can overrun the last."""
        line, (y_pitch, x_pitch) = LINE // conv.itemsize, _in_place(conv)
        pitch = conv.pitch(self.columns + line * (self.piece % line > 0))
        return y_pitch or conv.pitch(self.outputs), x_pitch or pitch, pitch

    def sizes(self, conv: Conv) -> list[int]:
        """Of the same three in a thread's scratch, each with room for an overrun."""
        gradients, rows, sums = self.pitches(conv)
        return list(map(conv.pitch, (self.pixels * gradients + LINE, self.pixels * rows + sums, self.outputs * sums)))


def _in_place(conv: Conv) -> list[int]:
    """The pitch of the gradients and of the input, or 0 for one to be copied, such as one that crowds a few sets."""
    pitches = conv.y.channels, conv.x.channels * conv.pointwise
    return [n if conv.groups == 1 and n * conv.itemsize % 1024 > 0 and n <= 1024 else 0 for n in pitches]


def offers(machine: Machine, conv: Conv) -> Iterator[Offer]:
    if conv.by_filter:
        side = machine.cache_bytes // (1024 * conv.itemsize)
        yield from ((1 - n / 8, (side >> n, side >> n)) for n in range(3))


def plan(machine: Machine, conv: Conv, most_outputs: int, most_columns: int) -> Plan:
    (spans, length), lanes = windows.spans(conv), machine.isa.lanes(conv.itemsize)
    outputs = even_block(conv.y.channels, most_outputs)
    together = even_block(spans, most_columns // length)
    piece = length if length <= most_columns else even_block(length, most_columns, 4 * lanes)
    tile = best_tiles(machine.isa, conv.itemsize, together * piece, None, min(outputs, 16))[0]
    width = tile.vectors * lanes
    pixels = even_block(conv.pixels(conv.y), min(PANEL_BYTES // (width * conv.itemsize), MOST_PIXELS), 4)
    blocks = conv.groups * ceil_div(conv.y.channels, outputs) * ceil_div(spans, together) * ceil_div(length, piece)
    count = splits.count(machine, blocks, ceil_div(conv.pixels(conv.y), pixels), 1)
    blocking = Blocking(tile, outputs, together, piece, padded(together * piece, width), pixels, count)
    source = partial(_gradient, machine.isa, conv, blocking)
    return splits.plan(
        machine, conv, f"gemm {outputs}x{together * piece}", source, blocks, count, sum(blocking.sizes(conv))
    )


def _gradient(isa: Isa, conv: Conv, blocking: Blocking) -> str:
    b, x, y, (spans, length) = Kernel(isa, conv), conv.x, conv.y, windows.spans(conv)
    tile, outputs, together, piece, columns, chunk_pixels, count = blocking
    x_pitch, y_pitch, pixels = x.channels * conv.groups, y.channels * conv.groups, conv.pixels(y)
    sizes = conv.groups, ceil_div(y.channels, outputs), ceil_div(spans, together), ceil_div(length, piece)
    split, group, *block = b.digits(b.task, *sizes)
    first_output, first_span, first_column = block[0] * outputs, block[1] * together, block[2] * piece
    block_spans = b.minimum(spans - first_span, together)
    result, gradients = splits.buffers(b, split, count, sum(blocking.sizes(conv)))
    (gradient_pitch, row_pitch, pitch), room = blocking.pitches(conv), blocking.sizes(conv)
    rows, sums, width = gradients + room[0], gradients + sum(room[:2]), tile.vectors * b.lanes
    numbers, skips = (
        (first_span, first_span + block_spans),
        (group * y.channels + first_output, group * x.channels + first_column),
    )
    kept, tiles = block_spans * b.minimum(length - first_column, piece), ceil_div(outputs, tile.rows)
    with b.loop("clear", 0, sum(room[:2]), b.lanes) as at:  # stale bytes might be slow denormals
        b.store(gradients + at.index, b.zero)

    first_chunk, end_chunk = splits.share(split, count, ceil_div(pixels, chunk_pixels))
    with b.loop("chunks", first_chunk, end_chunk) as chunk:
        first, end = chunk.index * chunk_pixels, (chunk.index + 1) * chunk_pixels
        dy, dense = b.written + (first * y_pitch + skips[0]), b.read + (first * x_pitch + skips[1])
        # Products read past a pixel's last channel, so what lies near the end of an operand is always copied.
        copied = [end + ceil_div(max(width, outputs), n or 1) > (pixels if n else 0) for n in _in_place(conv)]
        with b.when(copied[0]), b.loop("pixels", 0, chunk_pixels) as slot:
            high = (pixels - first - slot.index) * y_pitch - skips[0]
            windows.move(b, gradients + slot.index * gradient_pitch, dy + slot.index * y_pitch, outputs, high * 0, high)
        with b.when(copied[1]), windows.each_span(b, first, end, numbers, skips[1]) as span:
            to = rows + ((span.pixel - first) * row_pitch + (span.number - first_span) * piece)
            windows.move(b, to, b.read + span.offset, piece, span.low, b.select(span.pixel < pixels, span.high, 0))

        def next_chunk(panel: Value, row: Value) -> Ahead:
            """Each register tile fetches some channels of every pixel of a matrix, and some of the pixels' windows."""
            number, every, wanted = panel * tiles + row, tiles * columns // width, []
            for start, step, channels in [(dy, y_pitch, outputs), (dense, x_pitch, piece)][: 1 + conv.pointwise]:
                start += number * channels // every + chunk_pixels * step
                wanted += [(start + n, step) for n in range(0, ceil_div(channels, every), b.line)]
            if not conv.pointwise and x.channels >= b.line:
                bounds = (end + (number + n) * chunk_pixels // every for n in (0, 1))
                with windows.each_span(b, next(bounds), next(bounds), numbers, skips[1]) as span:
                    for at in range(0, piece, b.line):
                        b.prefetch(b.read + span.offset + at)
            return wanted

        left = Matrix(b.either(copied[0], gradients, dy), 1, gradient_pitch)
        right, total = Matrix(b.either(copied[1], rows, dense), row_pitch, width), Matrix(sums, pitch)
        b.multiply(tile, (outputs, chunk_pixels, kept), left, right, total, chunk.index > first_chunk, next_chunk)

    with b.loop("outputs", 0, b.minimum(y.channels - first_output, outputs)) as output:
        to = result + (
            ((group * y.channels + first_output + output.index) * spans + first_span) * length + first_column
        )
        with b.loop("columns", 0, kept, b.lanes) as at:
            value = b.load(sums + (output.index * pitch + at.index), b.lanes)
            b.store(to + at.index, value, kept - at.index if length % b.lanes else None)
    return b.source()
