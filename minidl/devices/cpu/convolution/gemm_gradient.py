"""The filter's gradient as a matrix product: outputs × pixels by pixels × (taps and channels).

A task owns a block of the filter. For one chunk of pixels after another it copies their gradients, and their windows
side by side, into its thread's scratch, and adds their product to the block's sums. An operand that is already such a
matrix is read where it lies. Meanwhile the next chunk is fetched, so that nothing waits for memory.
"""

import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from minidl.devices.cpu.convolution import splits, windows
from minidl.devices.cpu.convolution.builder import ConvBuilder
from minidl.devices.cpu.convolution.plan import Conv, KernelCall, Offer, Plan
from minidl.devices.cpu.isa import LINE, Isa, Machine
from minidl.devices.cpu.llvm.builder import Pointer
from minidl.devices.cpu.llvm.tiles import Count, Fetch, Matrix, Tile, best_tiles
from minidl.devices.cpu.llvm.values import Value
from minidl.support.sizes import ceil_div, even_block, round_up

PANEL_BYTES = 12 * 1024  # This much of a chunk's windows stays in the first-level cache.
MOST_PIXELS = 64  # A chunk has at most this many.
FETCHED_SPANS = 3  # Earlier windows have mostly brought the spans before these into the cache.
PIXEL_UNIT = 4  # It has a multiple of this many, which lets its product be unrolled.


class Blocking(NamedTuple):
    tile: Tile
    outputs: int  # The output channels in a block.
    spans: int  # The spans of a window in a block.
    piece: int  # The elements of each span in a block. That is all of them if it has several spans.
    columns: int  # The spans times the piece, rounded up to whole panels.
    pixels: int  # The scratch has room for a chunk of this many pixels.

    def pitches(self, conv: Conv) -> tuple[int, int, int]:
        """Return the distance between rows of the gradients, of the windows and of the sums."""
        line, (y_pitch, x_pitch) = LINE // conv.itemsize, _pitches_in_place(conv)
        overrun = line if self.piece % line else 0  # Spans are copied in whole vectors.
        pitch = conv.pitch(self.columns + overrun)
        return y_pitch or conv.pitch(self.outputs), x_pitch or pitch, pitch

    def sizes(self, conv: Conv) -> list[int]:
        """Return the room that the same three take in a thread's scratch, with enough for an overrun."""
        gradients, rows, sums = self.pitches(conv)
        return list(map(conv.pitch, (self.pixels * gradients + LINE, self.pixels * rows + sums, self.outputs * sums)))


def _pitches_in_place(conv: Conv) -> list[int]:
    """Return the pitch of the gradients and of the input, or 0 for one that must be copied.

    An operand is copied unless it is a matrix already, and one whose rows do not crowd into a few sets of the cache.
    """
    pitches = conv.y.channels, conv.x.channels if conv.pointwise else 0
    return [n if conv.groups == 1 and n * conv.itemsize % 1024 > 0 and n <= 1024 else 0 for n in pitches]


def offers(machine: Machine, conv: Conv) -> Iterator[Offer]:
    """Offer square blocks of three sizes. The smaller ones take less workspace."""
    if conv.by_filter:
        side = machine.cache_bytes // (1024 * conv.itemsize)
        yield from ((1 - halvings / 8, (side >> halvings, side >> halvings)) for halvings in range(3))


def plan(machine: Machine, conv: Conv, most_outputs: int, most_columns: int) -> Plan:
    (spans, length), lanes = windows.spans(conv), machine.isa.lanes(conv.itemsize)
    outputs = even_block(conv.y.channels, most_outputs)
    block_spans = even_block(spans, most_columns // length)
    piece = length if length <= most_columns else even_block(length, most_columns, 4 * lanes)
    tile = best_tiles(machine.isa, conv.itemsize, block_spans * piece, outputs, min(outputs, 16))[0]
    width = tile.vectors * lanes
    most_pixels = round_up(min(PANEL_BYTES // (width * conv.itemsize), MOST_PIXELS), PIXEL_UNIT)
    pixels = even_block(conv.pixels(conv.y), most_pixels, PIXEL_UNIT)
    blocks = conv.groups * ceil_div(conv.y.channels, outputs) * ceil_div(spans, block_spans) * ceil_div(length, piece)
    count = splits.count(machine, blocks, ceil_div(conv.pixels(conv.y), pixels))
    room = pixels if conv.fixed_sizes else most_pixels
    blocking = Blocking(tile, outputs, block_spans, piece, round_up(block_spans * piece, width), room)
    call = KernelCall(_Gemm.generate, conv, (blocking,), blocks * count, (count, pixels), any_length=True)
    return splits.plan(machine, f"gemm {outputs}x{block_spans * piece}", call, count, sum(blocking.sizes(conv)))


class _Gemm(ConvBuilder):
    def __init__(self, isa: Isa, conv: Conv, blocking: Blocking) -> None:
        super().__init__(isa, conv)
        x, y, (spans, length), room = conv.x, conv.y, windows.spans(conv), blocking.sizes(conv)
        self.blocking, self.width = blocking, blocking.tile.vectors * self.lanes
        (count, self.chunk_pixels), self.pixels = self.counts, self.batch * math.prod(self.size_of(y))
        self.x_pitch, self.y_pitch = x.channels * conv.groups, y.channels * conv.groups
        self.gradient_pitch, self.window_pitch, self.sum_pitch = blocking.pitches(conv)

        blocks = map(ceil_div, (y.channels, spans, length), (blocking.outputs, blocking.spans, blocking.piece))
        split, self.group, output_block, span_block, piece_block = self.unravel(self.task, conv.groups, *blocks)
        self.first_output, self.first_span = output_block * blocking.outputs, span_block * blocking.spans
        self.first_column = piece_block * blocking.piece
        block_spans = self.minimum(spans - self.first_span, blocking.spans)
        result, self.gradients = splits.buffers(self, split, count, sum(room))
        self.windows, self.sums = self.gradients + room[0], self.gradients + sum(room[:2])
        self.spans = self.first_span, self.first_span + block_spans
        self.y_channel = self.group * y.channels + self.first_output
        self.x_channel = self.group * x.channels + self.first_column
        self.columns = block_spans * self.minimum(length - self.first_column, blocking.piece)

        self.fill(self.gradients, sum(room[:2]))  # Stale bytes might be denormals, which are slow.
        first_chunk, end_chunk = splits.partition(split, count, self.blocks(self.pixels, self.chunk_pixels))
        with self.loop("chunks", first_chunk, end_chunk) as chunk:
            self._add_chunk(chunk.index, first_chunk)
        self._store_block(result)

    def _add_chunk(self, chunk: Value, first_chunk: Value) -> None:
        blocking, pixels = self.blocking, self.pixels
        first, end = chunk * self.chunk_pixels, (chunk + 1) * self.chunk_pixels
        dy = self.written + (first * self.y_pitch + self.y_channel)
        x = self.read + (first * self.x_pitch + self.x_channel)
        # Products read past a pixel's last channel, so what lies near the end of an operand is always copied.
        copies_dy, copies_x = (
            end + ceil_div(max(self.width, blocking.outputs), pitch or 1) > (pixels if pitch else 0)
            for pitch in _pitches_in_place(self.conv)
        )
        with self.when(copies_dy), self.loop("pixels", 0, self.chunk_pixels) as slot:
            high = (pixels - first - slot.index) * self.y_pitch - self.y_channel
            row = self.gradients + slot.index * self.gradient_pitch
            windows.move(self, row, dy + slot.index * self.y_pitch, blocking.outputs, high * 0, high)
        with self.when(copies_x), windows.each_span(self, first, end, self.spans, self.x_channel) as span:
            at = (span.pixel - first) * self.window_pitch + (span.number - self.first_span) * blocking.piece
            row, start = self.windows + at, self.read + span.offset
            windows.move(self, row, start, blocking.piece, span.low, self.select(span.pixel < pixels, span.high, 0))

        left = Matrix(self.either(copies_dy, self.gradients, dy), 1, self.gradient_pitch)
        right = Matrix(self.either(copies_x, self.windows, x), self.window_pitch, self.width)
        depth = Count(self.chunk_pixels, blocking.pixels, PIXEL_UNIT)
        sizes, total = (blocking.outputs, depth, self.columns), Matrix(self.sums, self.sum_pitch)
        next_chunk = partial(self._fetch_next_chunk, end)
        self.multiply(blocking.tile, sizes, left, right, total, chunk > first_chunk, next_chunk)

    def _fetch_next_chunk(self, end: Value, panel: Value, row: Value) -> list[Fetch]:
        """Return one register tile's part of the next chunk: some pixels' gradients, and their windows' last spans."""
        conv, blocking = self.conv, self.blocking
        tile_rows = ceil_div(blocking.outputs, blocking.tile.rows)
        part, parts = panel * tile_rows + row, tile_rows * blocking.columns // self.width
        pieces = max(parts // blocking.pixels, 1)  # With more tiles than pixels, several share one.
        pixel, number = self.unravel(part * (blocking.pixels * pieces) // parts, pieces)
        runs = [(self.written + ((end + pixel) * self.y_pitch + self.y_channel), self.y_pitch, blocking.outputs)]
        if conv.pointwise or conv.x.channels >= self.line:
            for back in range(min(blocking.spans, FETCHED_SPANS)):
                span = self.maximum(self.spans[1] - (back + 1), 0)
                start = self.read + (windows.start_of(self, end + pixel, span) + self.x_channel)
                runs.append((start, conv.stride[-1] * self.x_pitch, blocking.piece))
        fetches, pixels = [], ceil_div(blocking.pixels * pieces, parts)
        for start, pitch, channels in runs:
            piece = round_up(ceil_div(channels, pieces), self.line)
            fetches.append(Fetch(start + number * piece, piece, pixels, pitch))
        return fetches

    def _store_block(self, result: Pointer) -> None:
        outputs, (spans, length) = self.conv.y.channels, windows.spans(self.conv)
        with self.loop("outputs", 0, self.minimum(outputs - self.first_output, self.blocking.outputs)) as output:
            channel = self.group * outputs + self.first_output + output.index
            to = result + ((channel * spans + self.first_span) * length + self.first_column)
            with self.loop("columns", 0, self.columns, self.lanes) as at:
                value = self.load(self.sums + (output.index * self.sum_pitch + at.index), self.lanes)
                self.store(to + at.index, value, self.columns - at.index if length % self.lanes else None)
