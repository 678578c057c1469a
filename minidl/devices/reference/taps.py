"""Sliding windows, taken one kernel cell at a time."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple


class Tap(NamedTuple):
    """A kernel cell, the outputs whose windows have it inside the image, and the image cells that it is for them."""

    row: int
    column: int
    image: tuple[slice, slice]
    output: tuple[slice, slice]


def _along(
    size: int, outputs: int, kernel: int, stride: int, pad: int, dilation: int
) -> Iterator[tuple[int, slice, slice]]:
    for cell in range(kernel):
        shift = cell * dilation - pad
        first, last = max(-(shift // stride), 0), min((size - 1 - shift) // stride, outputs - 1)
        if first <= last:
            yield cell, slice(first * stride + shift, last * stride + shift + 1, stride), slice(first, last + 1)


def taps(
    image: Sequence[int],
    output: Sequence[int],
    kernel: Sequence[int],
    stride: Sequence[int],
    leading_pad: Sequence[int],
    dilation: Sequence[int] = (1, 1),
) -> list[Tap]:
    """Every kernel cell that touches the image, in row order. Each argument is a (height, width) pair."""
    rows, columns = map(list, map(_along, image, output, kernel, stride, leading_pad, dilation))
    return [Tap(r, c, (ir, ic), (outr, outc)) for r, ir, outr in rows for c, ic, outc in columns]
