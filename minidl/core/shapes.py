"""Reshaping, transposing, broadcasting, joining and indexing tensors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from minidl.core import conversion
from minidl.core.device import Device
from minidl.core.dispatch import apply
from minidl.core.fill import Arange, Fill
from minidl.core.movement import Broadcast, Concatenate, Reshape, Slice, Stored, Transpose, joined
from minidl.core.tensor import Tensor, Variable
from minidl.ir import expr
from minidl.ir.dtypes import DType, promoted
from minidl.ir.spec import Shape, Spec
from minidl.support.arguments import axis_number, axis_numbers, is_integer, sizes
from minidl.support.errors import ShapeError


def full(shape: Shape, number: Any, dtype: DType, device: Device | None) -> Tensor:
    """Return a tensor filled with one number."""
    return apply(Fill(shape, expr.const(number, dtype), dtype), device=device)[0]


def zeros(like: Spec | Tensor, beside: Tensor) -> Tensor:
    """Return zeros of one's shape and type, on the other's device."""
    return full(like.shape, 0, like.dtype, beside._device)


def stored(x: Tensor) -> Tensor:
    """Return `x`, marked so that fusion writes it to memory: see `Stored`."""
    return apply(Stored(), x)[0]


def snapshot(x: Tensor) -> Tensor:
    """Return a Variable's present values, which a gradient rule may read after it has changed; a Tensor as it is."""
    return apply(Reshape(x.shape), x)[0] if isinstance(x, Variable) else x


def positions(x: Tensor, axis: int) -> Tensor:
    """0, 1, 2, ... along one axis of `x`, shaped to broadcast against it."""
    (counted,) = apply(Arange(x.shape[axis]), device=x._device)
    return counted.reshape([size if number == axis else 1 for number, size in enumerate(x.shape)])


def reshape(x: Any, shape: int | Sequence[int]) -> Tensor:
    """The same values in row-major order under another shape, in which one size may be -1."""
    (tensor,) = conversion.operands(x)
    shape = sizes("a shape", shape, least=-1)
    if -1 in shape:
        known = -math.prod(shape)
        if shape.count(-1) > 1 or not known or tensor.size % known:
            raise ShapeError(f"shape {tensor.shape}, of {tensor.size} elements, cannot become {shape}.")
        shape = tuple(tensor.size // known if size == -1 else size for size in shape)
    return tensor if shape == tensor.shape else apply(Reshape(shape), tensor)[0]


def transpose(x: Any, axes: Sequence[int] | None = None) -> Tensor:
    """The axes in another order; reversed by default."""
    (tensor,) = conversion.operands(x)
    order = axis_numbers(axes, tensor.ndim)
    return apply(Transpose(order[::-1] if axes is None else order), tensor)[0]


def broadcast_to(x: Any, shape: int | Sequence[int]) -> Tensor:
    """`x` repeated along new leading axes, and along those where its size is 1."""
    (tensor,) = conversion.operands(x)
    shape = sizes("a shape", shape)
    return tensor if shape == tensor.shape else apply(Broadcast(shape), tensor)[0]


def concatenate(tensors: Sequence[Any], axis: int | None = 0) -> Tensor:
    """Tensors joined along an axis that they already have, or flattened and joined if that is None."""
    if not isinstance(tensors, list | tuple) or not tensors:
        raise ShapeError("concatenate needs a list or tuple of at least one tensor.")
    parts = conversion.operands(*tensors)
    if axis is None:
        parts, axis = [part.reshape(part.size) for part in parts], 0
    dtype = promoted(part.dtype for part in parts)
    op = Concatenate(axis_number(axis, parts[0].ndim))
    op.infer(*(part._spec for part in parts))
    parts = [part.astype(dtype) for part in [part for part in parts if part.size] or parts]
    return joined(parts, op.axis, lambda op, *inputs: apply(op, *inputs)[0])


def basic_index(x: Tensor, key: Any) -> tuple[tuple[range, ...], Shape]:
    """Return what an index of integers, slices, None and the ellipsis takes from each axis, and the result's shape."""
    items = list(key) if isinstance(key, tuple) else [key]
    taken = sum(item is not None and item is not Ellipsis for item in items)
    ellipses = [position for position, item in enumerate(items) if item is Ellipsis]
    if taken > x.ndim or len(ellipses) > 1:
        raise ShapeError(f"the index {key!r} has too many parts for shape {x.shape}.")
    gap = ellipses[0] if ellipses else len(items)
    items[gap : gap + 1] = [slice(None)] * (x.ndim - taken)
    ranges: list[range] = []
    shape: list[int] = []
    for item in items:
        if item is None:
            shape.append(1)
            continue
        size = x.shape[len(ranges)]
        try:
            if not isinstance(item, slice) and not is_integer(item):
                raise TypeError(
                    "an index is made of integers, slices, None, the ellipsis, and arrays of integers or bools."
                )
            picked = range(size)[item]
        except (IndexError, TypeError, ValueError) as error:
            reason = f"that axis has a length of {size}." if isinstance(error, IndexError) else error
            raise ShapeError(f"{item!r} cannot index axis {len(ranges)} of shape {x.shape}: {reason}") from None
        taken_here = picked if isinstance(picked, range) else range(picked, picked + 1)
        # A step that is never taken may be of any size, which a kernel could not count.
        ranges.append(range(taken_here[0], taken_here[0] + 1) if len(taken_here) == 1 else taken_here)
        shape += [len(picked)] if isinstance(picked, range) else []
    return tuple(ranges), tuple(shape)


def index(x: Tensor, key: Any) -> Tensor:
    """Return the view that a basic index gives."""
    ranges, shape = basic_index(x, key)
    return reshape(apply(Slice(ranges), x)[0], shape)
