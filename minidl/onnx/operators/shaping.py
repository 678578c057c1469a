"""Operators that move values, and those that make them from shapes."""

import itertools
import math
from typing import Any

import numpy as np

from minidl import ops
from minidl.core.tensor import Tensor
from minidl.ir.dtypes import FLOAT32, INT64, Array
from minidl.ir.spec import broadcast
from minidl.onnx.operators.table import Operand, among, enter, operator, unrolled
from minidl.onnx.reading import TYPES
from minidl.ops.manipulation import along
from minidl.ops.padding import PADDING_MODES
from minidl.support.arguments import axis_numbers
from minidl.support.errors import ShapeError
from minidl.support.sizes import ceil_div

Sizes = list[int]

enter(
    Concat=lambda *parts, axis: ops.concatenate(parts, axis),
    Expand=lambda x, *, shape: ops.broadcast_to(x, broadcast(x.shape, tuple(shape))),
    Flatten=lambda x, *, axis: x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:])),
    Squeeze=lambda x, *, axes=None: ops.squeeze(x, axes),
    Tile=lambda x, *, repeats: ops.tile(x, repeats),
    Transpose=lambda x, *, perm=None: ops.transpose(x, perm),
    Trilu=lambda x, *, k=0, upper: (ops.triu if upper else ops.tril)(x, np.reshape(k, ()).item()),
    Unsqueeze=lambda x, *, axes: ops.expand_dims(x, axes),
)


@operator("Shape")
def _shape(x: Operand, *, start: int = 0, end: int | None = None) -> Array:
    return np.array(x.shape[start:end], INT64)


@operator("Size")
def _size(x: Operand) -> Array:
    return np.array(math.prod(x.shape), INT64)


@operator("Constant")
def _constant(
    *,
    value: Operand = None,
    value_float: Any = None,
    value_floats: Any = None,
    value_int: Any = None,
    value_ints: Any = None,
) -> Operand:
    forms = (value_float, FLOAT32), (value_floats, FLOAT32), (value_int, INT64), (value_ints, INT64)
    (found,) = [value] if value is not None else [np.array(*form) for form in forms if form[0] is not None]
    return found


@operator("ConstantOfShape")
def _constant_of_shape(*, input: Sizes, value: Operand = None) -> Array:
    return np.broadcast_to(np.zeros((), FLOAT32) if value is None else np.reshape(value, ()), input)


@operator("Range")
def _range(start: Tensor, *, limit: Any, delta: Any, stash_type: int = 1) -> Tensor:
    first, limit, delta = start.item(), *(np.asarray(each).item() for each in (limit, delta))  # Some have an axis.
    return ops.arange(first, limit, delta, start.dtype, like=start)


@operator("Reshape")
def _reshape(x: Tensor, *, shape: Sizes, allowzero: int = 0) -> Tensor:
    return x.reshape([size or (0 if allowzero else x.shape[axis]) for axis, size in enumerate(shape)])


@operator("Split", outputs=None)
def _split(x: Tensor, *, axis: int, split: Sizes | None = None, num_outputs: int = 0, count: int) -> list[Tensor]:
    size = x.shape[axis]
    if split and (sum(split) != size or len(split) != count):
        raise ShapeError(f"axis {axis} of shape {x.shape} cannot be split into {count} parts of sizes {split}.")
    return ops.split(x, list(itertools.accumulate((split or [ceil_div(size, count)] * count)[:-1])), axis)


@operator("Slice")
def _slice(x: Tensor, *, starts: Sizes, ends: Sizes, axes: Sizes | None = None, steps: Sizes | None = None) -> Tensor:
    key = [slice(None)] * x.ndim
    for axis, start, end, step in zip(axes or range(len(ends)), starts, ends, steps or [1] * len(ends), strict=True):
        key[axis] = slice(max(start, -x.shape[axis]), end, step)
    return x[tuple(key)]


@operator("Pad", mode=among(*PADDING_MODES))
def _pad(
    x: Tensor, *, pads: Sizes, mode: str, value: float = 0, constant_value: Any = None, axes: Sizes | None = None
) -> Tensor:
    widths, half = [(0, 0)] * x.ndim, len(pads) // 2
    kept = [slice(None)] * x.ndim
    for axis, before, after in zip(axis_numbers(axes, x.ndim), pads[:half], pads[half:], strict=True):
        widths[axis] = max(before, 0), max(after, 0)
        cut = max(-before, 0), min(after, 0) or None
        if mode == "constant":  # A negative width may then cut into the other edge's padding.
            kept[axis] = slice(*cut)
        else:
            x = along(x, axis, *cut) if min(before, after) < 0 else x
            unrolled(sum(widths[axis]) // max(x.shape[axis], 1), "repetitions")
    y = ops.pad(x, widths, mode, value if constant_value is None else np.reshape(constant_value, ()).item())
    return y[tuple(kept)] if min(pads, default=0) < 0 else y


@operator("EyeLike", dtype=TYPES.__contains__)
def _eye(x: Tensor, *, k: int, dtype: int = 0) -> Tensor:
    rows, columns = x.shape
    return ops.eye(rows, columns, k, TYPES.get(dtype, x.dtype), like=x)


def _channels_transposed(x: Tensor, rows: int) -> Tensor:
    """Return images whose channels, as a matrix of this many rows, are taken column by column."""
    return x.reshape(len(x), rows, x.shape[1] // rows, *x.shape[2:]).swapaxes(1, 2).reshape(x.shape)


@operator("DepthToSpace", mode=among("DCR", "CRD"))
def _depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    return ops.pixel_shuffle(x if mode == "CRD" else _channels_transposed(x, blocksize**2), blocksize)


@operator("SpaceToDepth", mode=among("DCR", "CRD"))
def _space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    y = ops.pixel_unshuffle(x, blocksize)
    return y if mode == "CRD" else _channels_transposed(y, x.shape[1])
