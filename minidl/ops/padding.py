"""NumPy's `pad`, made of slices and concatenation so that it fuses with its neighbours."""

from typing import Any

from minidl.core import shapes
from minidl.core.conversion import as_array, operands
from minidl.core.dispatch import apply
from minidl.core.movement import Unslice
from minidl.core.tensor import Tensor
from minidl.ops.manipulation import along
from minidl.support.arguments import is_integer, one_of, sizes
from minidl.support.errors import ArgumentError, ShapeError
from minidl.support.sizes import ceil_div

PADDING_MODES = ("constant", "reflect", "edge", "wrap")


def _pad_widths(widths: Any, rank: int) -> list[tuple[int, ...]]:
    listed = widths.tolist() if hasattr(widths, "tolist") else widths
    listed = (listed, listed) if is_integer(listed) else listed
    if isinstance(listed, list | tuple):
        pairs = [listed] * rank if all(map(is_integer, listed)) else list(listed) * (rank if len(listed) == 1 else 1)
        found = [sizes("padding", pair) for pair in pairs]
        if len(found) == rank and all(len(pair) == 2 for pair in found):
            return found
    raise ArgumentError(
        f"pad_width is one number, one (before, after) pair, or a pair for each of the {rank} axes, but got {widths!r}."
    )


def _padded_along(x: Tensor, axis: int, before: int, after: int, mode: str, value: Any) -> Tensor:
    size = x.shape[axis]

    def shape(length: int) -> tuple[int, ...]:
        return (*x.shape[:axis], length, *x.shape[axis + 1 :])

    if mode == "constant":
        head, tail = (shapes.full(shape(length), value, x.dtype, x._device) for length in (before, after))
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


def pad(x: Any, pad_width: Any, mode: str = "constant", constant_values: float = 0) -> Tensor:
    """`x` with cells added at the ends of its axes. `pad_width` is a (before, after) pair for each axis, or for all.

    `mode` is "constant", "reflect" (about the last cell), "edge" (the last cell again) or "wrap" (the other end).
    """
    (x,) = operands(x)
    widths, mode = _pad_widths(pad_width, x.ndim), one_of("mode", mode, PADDING_MODES)
    value = as_array(constant_values, x.dtype)
    if value.ndim:
        raise ArgumentError(f"constant_values is one number, but got {constant_values!r}.")
    if mode == "constant" and value == 0:
        ranges = tuple(range(before, before + size) for size, (before, _) in zip(x.shape, widths, strict=True))
        shape = tuple(size + sum(pair) for size, pair in zip(x.shape, widths, strict=True))
        return x if shape == x.shape else apply(Unslice(ranges, shape), x)[0]
    for axis, (before, after) in enumerate(widths):
        if before or after:
            x = _padded_along(x, axis, before, after, mode, value.item())
    return x  # type: ignore[no-any-return]
