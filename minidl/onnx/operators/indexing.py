"""Operators whose addresses are data: gathering, scattering and searching."""

from typing import Any

import numpy as np

from minidl import ops
from minidl.core import shapes
from minidl.core.tensor import Tensor
from minidl.ir.dtypes import FLOATS, INT64, Array
from minidl.onnx.operators.table import Operand, among, operator, read
from minidl.ops.gathering import gather
from minidl.ops.indexing import positions_along
from minidl.support.arguments import axis_number
from minidl.support.errors import ShapeError

_UPDATES = {"none": "set", "add": "add", "mul": "multiply", "max": "max", "min": "min", "mean": "add"}


@operator("Gather")
def _gather(x: Tensor, indices: Operand, *, axis: int) -> Tensor:
    if isinstance(indices, np.ndarray) and not indices.ndim:
        return x[(slice(None),) * axis_number(axis, x.ndim) + (indices.item(),)]
    return ops.take(x, indices, axis)


def _reached(x: Tensor, indices: Any, axis: int) -> tuple[slice, ...]:
    """Return the corner of `x` that the indices cover along its other axes."""
    return tuple(slice(None if n == axis_number(axis, x.ndim) else size) for n, size in enumerate(indices.shape))


@operator("GatherElements")
def _gather_elements(x: Tensor, indices: Operand, *, axis: int) -> Tensor:
    return ops.take_along_axis(x[_reached(x, indices, axis)], indices, axis)


def _tuples(x: Tensor, indices: Any, batch_dims: int = 0) -> tuple[Any, ...]:
    """Return the index whose tuples lie along the last axis of `indices`. Its first axes are those of `x`."""
    batches = [ops.arange(x.shape[n], like=x).reshape(-1, *(1,) * (indices.ndim - n - 2)) for n in range(batch_dims)]
    return (*batches, *(indices[..., n] for n in range(indices.shape[-1])))


@operator("GatherND")
def _gather_tuples(x: Tensor, indices: Operand, *, batch_dims: int = 0) -> Tensor:
    return x[_tuples(x, indices, batch_dims)]


def _scattered(x: Tensor, index: tuple[Any, ...], updates: Tensor, reduction: str) -> Tensor:
    if reduction != "mean":
        y: Tensor = getattr(x.at[index], _UPDATES[reduction])(updates)
        return y
    wide = x.astype(INT64) if x.dtype not in FLOATS and x.dtype.itemsize < 8 else x
    sums, counts = wide.at[index].add(updates), ops.ones_like(wide).at[index].add(1)
    return (sums / counts if x.dtype in FLOATS else sums // counts).astype(x.dtype)


@operator("ScatterND", reduction=among(*_UPDATES))
def _scatter_tuples(x: Tensor, indices: Operand, updates: Tensor, *, reduction: str = "none") -> Tensor:
    return _scattered(x, _tuples(x, indices), updates, reduction)


@operator("ScatterElements", "Scatter", reduction=among(*_UPDATES))
def _scatter_elements(x: Tensor, indices: Operand, updates: Tensor, *, axis: int, reduction: str = "none") -> Tensor:
    index = [shapes.positions(updates, n) for n in range(updates.ndim)]
    index[axis] = indices
    return _scattered(x, tuple(index), updates, reduction)


@operator("TensorScatter", mode=among("linear", "circular"))
def _write_into_cache(cache: Tensor, update: Tensor, starts: Tensor | None = None, *, axis: int, mode: str) -> Tensor:
    rows, new = ops.moveaxis(cache, axis, 1), ops.moveaxis(update, axis, 1)
    places = ops.arange(new.shape[1], like=new) + (0 if starts is None else starts[:, None])
    index = ops.arange(len(new), like=new)[:, None], places % rows.shape[1] if mode == "circular" else places
    return ops.moveaxis(rows.at[index].set(new), 1, axis)


@operator("ReverseSequence")
def _reverse_sequences(x: Tensor, lengths: Tensor, *, batch_axis: int, time_axis: int) -> Tensor:
    steps, ends = shapes.positions(x, time_axis), lengths.reshape(shapes.positions(x, batch_axis).shape)
    return gather(x, (time_axis,), positions_along(x, ops.where(steps < ends, ends - 1 - steps, steps), time_axis))


@operator("OneHot")
def _one_hot(indices: Tensor, values: Tensor, *, depth: Any, axis: int) -> Tensor:
    count, places = int(np.reshape(depth, ())), ops.expand_dims(indices.astype(INT64), axis)
    classes = ops.arange(count, like=places).reshape(-1, *(1,) * (places.ndim - axis_number(axis, places.ndim) - 1))
    return ops.where((places == classes) | (places + count == classes), values[1], values[0])


# These take the input that decides their result's shape by keyword, which marks a model as one that cannot be compiled.


@operator("NonZero")
def _nonzero(*, x: Operand) -> Array:
    return np.argwhere(read(x, "x")).T.astype(INT64)


@operator("Compress")
def _compress(x: Tensor, *, condition: list[bool], axis: int | None = None) -> Tensor:
    if np.ndim(condition) != 1:
        raise ShapeError(f"the condition is a vector, but has shape {np.shape(condition)}.")
    return ops.take(x, np.flatnonzero(condition), axis)


@operator("Unique", outputs=4)
def _unique(*, x: Operand, sorted: int, axis: int | None = None) -> tuple[Tensor, ...]:
    values, firsts, inverse, counts = ops.unique(x, True, True, True, axis)
    if sorted:
        return values, firsts, inverse.reshape(-1), counts
    order = ops.argsort(firsts)
    return ops.take(values, order, axis or 0), firsts[order], ops.argsort(order)[inverse.reshape(-1)], counts[order]
