"""Moving windows between the input and the rows of a matrix, for the algorithms that multiply such a matrix.

A span is a stretch of a window that is contiguous in memory. Unless there is dilation or groups it is a whole row of
taps, so that a layer with few input channels still fills its vectors.
"""

import itertools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from minidl.devices.cpu.convolution.builder import ConvBuilder
from minidl.devices.cpu.convolution.plan import Conv
from minidl.devices.cpu.llvm.builder import Pointer
from minidl.devices.cpu.llvm.values import I32, Index, Value
from minidl.support.sizes import power_of_two_above


class Span(NamedTuple):
    """One span of one output pixel's window.

    It starts at `offset` in the input. Counted from there, the elements from `low` to `high` are real, and the others
    are padding.
    """

    pixel: Value
    number: Value
    first_index: Value  # The span's index along the input's first spatial axis.
    offset: Value
    low: Value
    high: Value


def spans(conv: Conv) -> tuple[int, int]:
    """Return how many spans a window has, and their length."""
    taps = conv.kernel[-1] if conv.dilation[-1] == conv.groups == 1 else 1
    return conv.taps // taps, taps * conv.x.channels


def _offsets(conv: Conv) -> list[tuple[int, ...]]:
    """Return where each span starts along each axis, counted from its output pixel's index times the stride."""
    spans_in_row = spans(conv)[0] // math.prod(conv.kernel[:-1])
    return list(itertools.product(*map(conv.tap_offsets, conv.axes[:-1]), conv.tap_offsets(-1)[:spans_in_row]))


def start_of(b: ConvBuilder, pixel: Value, span: Value) -> Value:
    """Return the offset in the input of one span of an output pixel's window. It may lie in the padding."""
    conv = b.conv
    if conv.pointwise:
        return pixel * (conv.x.channels * conv.groups)
    sample, *at = b.unravel(pixel, *b.size_of(conv.y))
    axes = zip(at, conv.stride, b.table(_offsets(conv))(span), strict=True)
    corner, _ = b.pixel(conv.x, sample, *(index * stride + offset for index, stride, offset in axes))
    return corner * (conv.x.channels * conv.groups)


@contextmanager
def each_span(
    b: ConvBuilder, first: Value, end: Value, numbers: tuple[Index, Index], skip: Index = 0, apart: int = 1
) -> Iterator[Span]:
    """Loop over a range of the spans of the pixels from `first` to `end`, each without its first `skip` elements.

    Pixels that follow one another in the loop are `apart` from each other in their row.
    """
    conv, pitch, width = b.conv, b.conv.x.channels * b.conv.groups, b.size_of(b.conv.y)[-1]
    offsets_of = b.table(_offsets(conv))
    with b.loop("rows", first // width, b.blocks(end, width)) as row, b.loop("spans", *numbers) as span:
        sample, *output_row = b.unravel(row.index, *conv.y.size[:-1])
        *offsets, across = offsets_of(span.index)
        axes = zip(output_row, conv.stride[:-1], offsets, strict=True)
        input_row = [index * stride + offset for index, stride, offset in axes]
        row_start = row.index * width
        start, real = b.pixel(conv.x, sample, *input_row, input_row[-1] * 0)
        length = b.select(real, b.size_of(conv.x)[-1] * pitch, 0)
        left, right = b.maximum(first, row_start), b.minimum(end, row_start + width)
        with b.each(apart) as phase, b.loop("pixels", left + phase, right, apart) as pixel:
            within = ((pixel.index - row_start) * conv.stride[-1] + across) * pitch + skip
            yield Span(pixel.index, span.index, input_row[0], start * pitch + within, -within, length - within)


def move(
    b: ConvBuilder, row: Pointer, operand: Pointer, count: int, low: Value, high: Value, adding: bool = False
) -> None:
    """Copy `count` elements of an operand to a row of scratch, or add that row to the operand.

    Only the operand's elements from `low` to `high` are touched. A copy has zeros for the others, and may write up to a
    vector of zeros past its end.
    """

    def move_vector(at: Index, mask: Index, lanes: int = b.lanes) -> None:
        value = b.load(operand + at, lanes, mask)
        if adding:
            b.store(operand + at, value + b.load(row + at, lanes), mask)
        else:
            b.store(row + at, value)

    whole = (low <= 0) & (high >= count)
    with b.when(whole):
        for at in range(0, count, b.lanes):
            move_vector(at, count - at, min(b.lanes, power_of_two_above(count - at)))
    with b.when(~whole), b.loop("edge", 0, count, b.lanes) as edge:
        ends = (b.maximum(b.minimum(n - edge.index, b.lanes), 0) for n in (low, b.minimum(high, count)))
        below_low, below_high = (b.first_lanes(b.convert(n, I32), b.lanes) for n in ends)
        move_vector(edge.index, below_high & ~below_low)
