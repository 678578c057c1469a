"""Moving windows between the input images and the rows of a matrix, for the algorithms that multiply such a matrix.

A span is a stretch of a window that is contiguous in memory: a whole row of taps unless there is dilation or groups,
so thin stems fill their vectors.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from minidl.devices.cpu.builder import I32, Pointer, Value
from minidl.devices.cpu.convolution.kernel import Index, Kernel
from minidl.devices.cpu.convolution.plan import Conv


class Span(NamedTuple):
    """One span of one output pixel's window."""

    pixel: Value
    number: Value
    row: Value  # of the input
    offset: Value  # in the input
    low: Value  # counted from `offset`, the elements from `low` to `high` are real, and the others padding
    high: Value


def spans(conv: Conv) -> tuple[int, int]:
    """How many spans a window has, and their length."""
    taps = conv.kernel[1] if conv.dilation[1] == conv.groups == 1 else 1
    return conv.taps // taps, taps * conv.x.channels


@contextmanager
def each_span(
    b: Kernel, first: Value, end: Value, numbers: tuple[Index, Index], skip: Index = 0, apart: int = 1
) -> Iterator[Span]:
    """A loop over a range of the spans of a range of the pixels, each without its first `skip` elements.

    Pixels that follow one another in the loop are `apart` from each other in their row.
    """
    conv, pitch, width = b.conv, b.conv.x.channels * b.conv.groups, b.conv.y.size[1]
    per_row = spans(conv)[0] // conv.kernel[0]
    reach_at = b.table([(r, s) for r in conv.reaches(0) for s in conv.reaches(1)[:per_row]])
    with b.loop("rows", first // width, (end + width - 1) // width) as line, b.loop("spans", *numbers) as span:
        (sample, row), (down, across) = b.digits(line.index, conv.y.size[0]), reach_at(span.index)
        row, before = row * conv.stride[0] + down, line.index * width
        start, real = b.pixel(conv.x, sample, row, row * 0)
        length = b.select(real, b.constant(row.type, conv.x.size[1] * pitch), 0)
        with (
            b.loop("phases", 0, apart) as phase,
            b.loop("pixels", b.maximum(first, before) + phase.index, b.minimum(end, before + width), apart) as pixel,
        ):
            within = ((pixel.index - before) * conv.stride[1] + across) * pitch + skip
            yield Span(pixel.index, span.index, row, start * pitch + within, -within, length - within)


def move(b: Kernel, own: Pointer, images: Pointer, count: int, low: Value, high: Value, adding: bool = False) -> None:
    """Copy `count` elements of the images to `own`, and up to a vector of zeros; or add `own` to the images."""

    def vector(at: Index, mask: Index, lanes: int = b.lanes) -> None:
        value = b.load(images + at, lanes, mask)
        if adding:
            b.store(images + at, value + b.load(own + at, lanes), mask)
        else:
            b.store(own + at, value)

    whole = (low <= 0) & (high >= count)
    with b.when(whole):
        for at in range(0, count, b.lanes):
            vector(at, count - at, min(b.lanes, 1 << (count - at - 1).bit_length()))
    with b.when(~whole), b.loop("edge", 0, count, b.lanes) as edge:
        ends = (b.maximum(b.minimum(n - edge.index, b.lanes), 0) for n in (low, b.minimum(high, count)))
        outside, inside = (b.first_lanes(b.convert(n, I32), b.lanes) for n in ends)
        vector(edge.index, inside & ~outside)
