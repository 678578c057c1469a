"""The Spec: all that is known of a tensor without its values."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from minidl.ir import layout as layouts
from minidl.ir.dtypes import Array, DType
from minidl.ir.layout import Layout, Order, Strides, channels_last, completed, dense_strides, order_of, row_major
from minidl.ir.layout import Shape as Shape
from minidl.support.errors import ShapeError

ALIGNMENT = 16  # A view's buffer starts a multiple of this many bytes into its base's, which suits vector loads.


@functools.lru_cache(maxsize=4096)
def broadcast(*shapes: Shape) -> Shape:
    """Return the shape that these shapes broadcast to."""
    axes = [set(sizes) - {1} for sizes in itertools.zip_longest(*map(reversed, shapes), fillvalue=1)]
    shape = tuple([max(sizes, default=1) for sizes in reversed(axes)])
    if max(map(len, axes), default=0) > 1 or math.prod(shape) >= 2**63:
        raise ShapeError(
            f"shapes {' and '.join(map(str, shapes))} do not broadcast: from the right, sizes must be equal or 1."
        )
    return shape


class Spec(NamedTuple):
    """A shape, an element type and a layout in memory.

    The `native` layout is row-major with no gaps. Specs made by the methods here are canonical: two are equal if they
    put every element in the same place. `bits` marks a dense mask at eight cells a byte, which only fused kernels pass
    to each other.
    """

    shape: Shape
    dtype: DType
    layout: Layout | Literal["native"] = "native"
    bits: bool = False

    @staticmethod
    def strided(shape: Shape, dtype: DType, strides: Sequence[int], offset: int = 0) -> Spec:
        """Return the spec with these strides, whose first element lies `offset` elements into its buffer."""
        return Spec(shape, dtype, _canonical(shape, tuple(strides), offset))

    @staticmethod
    def dense(shape: Shape, dtype: DType, order: Order) -> Spec:
        """Return the spec with no gaps whose axes nest in this order, outermost first."""
        return Spec(shape, dtype, _dense(shape, order))

    @staticmethod
    def channels_last(shape: Shape, dtype: DType) -> Spec:
        """Return the dense spec with axis 1 innermost, in which convolutions take and give their operands."""
        return Spec.dense(shape, dtype, channels_last(len(shape)))

    @staticmethod
    @functools.lru_cache(maxsize=4096)
    def like(shape: Shape, dtype: DType, *operands: Spec) -> Spec:
        """Return a dense spec in the order of the operand that has the most bytes, or of the first of several such.

        The operands' axes are matched with the last ones of `shape`.
        """
        if all(operand.layout == "native" for operand in operands):
            return Spec(shape, dtype)
        leader = max(operands, key=lambda operand: operand.distinct_bytes)
        added = len(shape) - len(leader.shape)
        return Spec.dense(shape, dtype, completed([axis + added for axis in leader.moving_axes], len(shape)))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def strides(self) -> Strides:
        """The distance between neighbours along each axis, in elements."""
        return _row_major_strides(self.shape) if self.layout == "native" else self.layout.strides

    @property
    def offset(self) -> int:
        """How many elements into the buffer the first one lies."""
        return 0 if self.layout == "native" else self.layout.offset

    @property
    def order(self) -> Order:
        """The axes as they nest in memory, outermost first."""
        return row_major(len(self.shape)) if self.layout == "native" else order_of(self.shape, self.layout.strides)

    @property
    def moving_axes(self) -> Order:
        """The axes along which the address changes, outermost first. The place of the others in `order` is moot."""
        return layouts.moving_axes(self.shape, self.strides)

    @property
    def is_dense(self) -> bool:
        """Whether the elements fill the buffer, in any order of the axes."""
        return self.layout == "native" or self.layout == _dense(self.shape, self.order)

    @property
    def span(self) -> int:
        """How many elements the buffer holds, from its start to the last one that this spec uses."""
        return math.prod(self.shape) if self.layout == "native" else _span(self.shape, self.layout)

    @property
    def nbytes(self) -> int:
        """The size of the buffer."""
        if self.bits:
            return self.size // 8
        return (math.prod(self.shape) if self.layout == "native" else self.span) * self.dtype.itemsize

    @property
    def distinct_bytes(self) -> int:
        """How much of the buffer is used. A slice leaves gaps, and a broadcast repeats elements."""
        if self.layout == "native" or self.bits:
            return self.nbytes
        return math.prod(self.shape[axis] for axis in self.moving_axes) * self.dtype.itemsize

    def resized(self, shape: Shape) -> Spec:
        """Return a dense spec of another shape, with the axes in the same order."""
        return Spec.dense(shape, self.dtype, self.order)

    def in_order(self, order: Order) -> Spec:
        """Return the dense spec of the same shape whose axes nest in this order."""
        layout = _dense(self.shape, order)
        return self if layout == self.layout and not self.bits else Spec(self.shape, self.dtype, layout)

    def transposed(self, axes: Sequence[int]) -> Spec:
        """Return the spec of the same memory with its axes in another order."""
        shape, strides = (tuple(each[axis] for axis in axes) for each in (self.shape, self.strides))
        return Spec.strided(shape, self.dtype, strides, self.offset)

    def broadcast_strides(self, rank: int) -> Strides:
        """Return its strides as an operand that is broadcast to this rank, which are 0 along any axis that it lacks."""
        own = (stride if size > 1 else 0 for size, stride in zip(self.shape, self.strides, strict=True))
        return (*(0,) * (rank - len(self.shape)), *own)

    def zeros(self) -> Array:
        """One zero, repeated without taking memory, which a device can write without copying."""
        return np.broadcast_to(np.zeros((), self.dtype), self.shape)

    def describe_layout(self) -> str:
        """Return the layout in words: a dense one by its name or order, and any other by its strides."""
        if self.layout == "native":
            words = "row-major"
        elif not self.is_dense:
            words = f"strides {self.strides}" + (f" from {self.offset}" if self.offset else "")
        else:
            is_channels_last = len(self.shape) > 2 and self.layout == _dense(self.shape, channels_last(len(self.shape)))
            words = "channels-last" if is_channels_last else f"order {self.order}"
        return f"{words} bits" if self.bits else words

    def __str__(self) -> str:
        return f"{_name_of(self.dtype)}[{'×'.join(map(str, self.shape))}]"


_name_of = functools.cache(str)  # NumPy is slow to spell a type, and each problem that a device declines is spelt out.


@functools.lru_cache(maxsize=4096)
def _row_major_strides(shape: Shape) -> Strides:
    return dense_strides(shape, row_major(len(shape)))


@functools.lru_cache(maxsize=4096)
def _span(shape: Shape, layout: Layout) -> int:
    return layout.offset + 1 + sum((size - 1) * max(step, 0) for size, step in zip(shape, layout.strides, strict=True))


@functools.lru_cache(maxsize=4096)
def _dense(shape: Shape, order: Order) -> Layout | Literal["native"]:
    return _canonical(shape, dense_strides(shape, order), 0)


def _canonical(shape: Shape, strides: Strides, offset: int) -> Layout | Literal["native"]:
    """Return the one layout that stands for all that differ only in the strides of axes of size 1."""
    usual = zip(shape, strides, _row_major_strides(shape), strict=True)
    if 0 in shape or not (offset or [size for size, stride, own in usual if size > 1 and stride != own]):
        return "native"
    if 1 not in shape:
        return Layout(strides, offset)
    settled, extent = list(strides), 1
    for axis in reversed(order_of(shape, strides)):
        if shape[axis] == 1:
            settled[axis] = extent
        extent = max(extent, abs(settled[axis]) * shape[axis])
    return Layout(tuple(settled), offset)
