"""The Spec: all that is known of a tensor without its values."""

from __future__ import annotations

import functools
import math
from typing import Literal, NamedTuple

import numpy as np

from minidl.ir.dtypes import Array, DType
from minidl.support.errors import ShapeError

Shape = tuple[int, ...]


@functools.lru_cache(maxsize=4096)
def broadcast(*shapes: Shape) -> Shape:
    """Return the shape that these shapes broadcast to."""
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise ShapeError(
            f"shapes {' and '.join(map(str, shapes))} do not broadcast: from the right, sizes must be equal or 1."
        ) from None


Layout = Literal["native", "row_major", "bits"]
_CHANNELS_LAST = (0, 2, 3, 1)


class Spec(NamedTuple):
    """A shape, an element type and a layout in memory.

    The `native` layout is channels-last for four dimensions and row-major for any other number; ops produce no other.
    `row_major` marks a four-dimensional array that came from outside. `bits` is a native mask at eight cells a byte,
    which only fused kernels pass to each other.
    """

    shape: Shape
    dtype: DType
    layout: Layout = "native"

    @classmethod
    def row_major(cls, shape: Shape, dtype: DType) -> Spec:
        """The spec of a C-ordered array. Where both layouts are the same bytes, it is the native one."""
        differs = len(shape) == 4 and shape[1] > 1 and shape[2] * shape[3] > 1 and shape[0] > 0
        return cls(shape, dtype, "row_major" if differs else "native")

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size // 8 if self.layout == "bits" else self.size * self.dtype.itemsize

    @property
    def order(self) -> tuple[int, ...]:
        """The axes as they nest in memory, outermost first."""
        return _CHANNELS_LAST if len(self.shape) == 4 and self.layout != "row_major" else tuple(range(len(self.shape)))

    @property
    def strides(self) -> tuple[int, ...]:
        """The distance between neighbours along each axis, in elements."""
        strides, step = [0] * len(self.shape), 1
        for axis in reversed(self.order):
            strides[axis] = step
            step *= self.shape[axis]
        return tuple(strides)

    def zeros(self) -> Array:
        """One zero, repeated without taking memory, which a device can write without copying."""
        return np.broadcast_to(np.zeros((), self.dtype), self.shape)

    def __str__(self) -> str:
        return f"{self.dtype}[{'×'.join(map(str, self.shape))}]"
