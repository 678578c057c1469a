"""Sliding windows, taken one kernel cell at a time."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

Indices = tuple[Any, ...]  # NumPy's types cannot follow a narrower tuple that is unpacked into an index.


class Tap(NamedTuple):
    """A kernel cell, the outputs whose windows have it inside the input, and the input cells that it meets for them."""

    cell: Indices
    input: Indices  # Like `output`, it has a slice for each axis.
    output: Indices


def _along(
    size: int, outputs: int, kernel: int, stride: int, pad: int, dilation: int
) -> Iterator[tuple[int, slice, slice]]:
    for cell in range(kernel):
        shift = cell * dilation - pad
        first, last = max(-(shift // stride), 0), min((size - 1 - shift) // stride, outputs - 1)
        if first <= last:
            yield cell, slice(first * stride + shift, last * stride + shift + 1, stride), slice(first, last + 1)


def taps(
    size: Sequence[int],
    output_size: Sequence[int],
    kernel: Sequence[int],
    stride: Sequence[int],
    before: Sequence[int],
    dilation: Sequence[int],
) -> list[Tap]:
    """Return every kernel cell that meets the input, in row-major order. Each argument has an entry for each axis."""
    axes = map(_along, size, output_size, kernel, stride, before, dilation)
    return [Tap(*zip(*along_each, strict=True)) for along_each in itertools.product(*axes)]
