"""NumPy's `pad`, made of slices and concatenation so that it fuses with its neighbours."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from minidl.core import shapes
from minidl.core.conversion import as_array, operands
from minidl.core.dispatch import apply
from minidl.core.movement import Unslice
from minidl.core.tensor import Tensor
from minidl.ir.dtypes import FLOAT64, INTEGERS, Array, DType
from minidl.ops.manipulation import along
from minidl.support.arguments import one_of, sizes
from minidl.support.errors import ArgumentError, DTypeError, ShapeError
from minidl.support.sizes import ceil_div

PADDING_MODES = ("constant", "reflect", "edge", "wrap")


def _for_each_edge(name: str, values: Array, rank: int) -> list[list[Any]]:
    """Return a (before, after) pair for each axis, from values that broadcast to that."""
    try:
        pairs: list[list[Any]] = np.broadcast_to(values, (rank, 2)).tolist()
    except ValueError:
        raise ArgumentError(
            f"{name} is one number, one (before, after) pair, or a pair for each of the {rank} axes, "
            f"but got {values.tolist()!r}."
        ) from None
    return pairs


def _constants(given: Any, dtype: DType) -> Array:
    """Return the padding's values in a tensor's type, or raise if an integer cannot hold one."""
    with np.errstate(invalid="ignore", over="ignore"):
        values = as_array(given, dtype)
    if dtype in INTEGERS and not (abs(values - as_array(given, FLOAT64)) < 1).all():
        raise DTypeError(f"a tensor of {dtype} cannot be padded with {given!r}. Convert it first, with astype.")
    return values


def _padded_along(x: Tensor, axis: int, before: int, after: int, mode: str, values: Sequence[Any]) -> Tensor:
    size = x.shape[axis]

    def shape(length: int) -> tuple[int, ...]:
        return (*x.shape[:axis], length, *x.shape[axis + 1 :])

    if mode == "constant":
        edges = zip((before, after), values, strict=True)
        head, tail = (shapes.full(shape(length), value, x.dtype, x._device) for length, value in edges)
    elif not size:
        raise ShapeError(f"axis {axis} of shape {x.shape} is empty, so only mode='constant' can pad it.")
    elif mode == "edge" or size == 1:
        head = shapes.broadcast_to(along(x, axis, 1), shape(before))
        tail = shapes.broadcast_to(along(x, axis, -1, None), shape(after))
    elif max(before, after) >= size:
        period = x if mode == "wrap" else shapes.concatenate([x, along(x, axis, size - 2, 0, -1)], axis)
        start, length = -before % period.shape[axis], before + size + after
        copies, outer, inner = ceil_div(start + length, period.shape[axis]), x.shape[:axis], period.shape[axis:]
        repeated = shapes.broadcast_to(period.reshape(*outer, 1, *inner), (*outer, copies, *inner))
        return along(repeated.reshape(shape(copies * inner[0])), axis, start, start + length)
    elif mode == "reflect":
        head, tail = along(x, axis, before, 0, -1), along(x, axis, -2, -2 - after, -1)
    else:
        head, tail = along(x, axis, size - before, None), along(x, axis, after)
    return shapes.concatenate([head, x, tail], axis)


def pad(x: Any, pad_width: Any, mode: str = "constant", constant_values: Any = 0) -> Tensor:
    """`x` with cells added at the ends of its axes. `pad_width` is a (before, after) pair for each axis, or for all.

    `mode` is "constant", "reflect" (about the last cell), "edge" (the last cell again) or "wrap" (the other end).
    `constant_values` may differ between the edges, as the widths do.
    """
    (x,) = operands(x)
    widths = [sizes("padding", pair) for pair in _for_each_edge("pad_width", np.array(pad_width, object), x.ndim)]
    mode, constants = one_of("mode", mode, PADDING_MODES), _constants(constant_values, x.dtype)
    values = _for_each_edge("constant_values", constants, x.ndim)
    if mode == "constant" and not any(constants.tobytes()):  # Unlike -0.0, 0 has no bit set.
        ranges = tuple(range(before, before + size) for size, (before, _) in zip(x.shape, widths, strict=True))
        shape = tuple(size + sum(pair) for size, pair in zip(x.shape, widths, strict=True))
        return x if shape == x.shape else apply(Unslice(ranges, shape), x)[0]
    for axis, (before, after) in enumerate(widths):
        if before or after:
            x = _padded_along(x, axis, before, after, mode, values[axis])
    return x  # type: ignore[no-any-return]
