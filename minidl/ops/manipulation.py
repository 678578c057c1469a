"""Stacking and splitting, and adding, dropping, moving, reversing and repeating axes.

All are made of views and concatenation, so that they fuse with their neighbours.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from minidl.core import shapes
from minidl.core.conversion import operands
from minidl.core.dispatch import apply
from minidl.core.movement import Transpose
from minidl.core.tensor import Tensor
from minidl.ir.spec import broadcast
from minidl.ops.gathering import taken
from minidl.support.arguments import Axes, axis_number, axis_numbers, integer, is_integer, sizes
from minidl.support.errors import ShapeError


def operand_and_axis(x: Any, axis: int | None) -> tuple[Tensor, int]:
    """Return a tensor and one of its axes, counted from the front. As in NumPy, None flattens the tensor."""
    (x,) = operands(x)
    return (x.reshape(x.size), 0) if axis is None else (x, axis_number(axis, x.ndim))


def along(x: Tensor, axis: int, *bounds: int | None) -> Tensor:
    """A slice of one axis."""
    return x[(slice(None),) * axis + (slice(*bounds),)]


def stack(tensors: Sequence[Any], axis: int = 0) -> Tensor:
    """Tensors of one shape, joined along a new axis."""
    if not isinstance(tensors, list | tuple) or not tensors:
        raise ShapeError("stack needs a list or tuple of at least one tensor.")
    parts = operands(*tensors)
    shape, axis = parts[0].shape, axis_number(axis, parts[0].ndim + 1)
    if any(part.shape != shape for part in parts):
        raise ShapeError(f"stacked tensors have one shape, but got {', '.join({str(p.shape): 0 for p in parts})}.")
    return shapes.concatenate([part.reshape(*shape[:axis], 1, *shape[axis:]) for part in parts], axis)


def split(x: Any, indices_or_sections: int | Sequence[int], axis: int = 0) -> list[Tensor]:
    """`x` cut along an axis into a number of equal parts, or before each of the listed positions."""
    (x,) = operands(x)
    axis = axis_number(axis, x.ndim)
    size = x.shape[axis]
    if isinstance(indices_or_sections, list | tuple) or getattr(indices_or_sections, "ndim", 0) == 1:
        cuts = sizes("the positions of a split", indices_or_sections, least=-(2**63))
    elif size % (parts := integer("the number of parts", indices_or_sections)):
        raise ShapeError(f"axis {axis} of shape {x.shape} cannot be split into {parts} equal parts.")
    else:
        cuts = tuple(n * size // parts for n in range(1, parts))
    return [along(x, axis, *edges) for edges in itertools.pairwise((0, *cuts, size))]


def expand_dims(x: Any, axis: int | Sequence[int] = 0) -> Tensor:
    """`x` with new axes of size 1 at these places of the result."""
    (x,) = operands(x)
    rank, own = x.ndim + np.size(axis), iter(x.shape)
    added = axis_numbers(axis, rank)
    return shapes.reshape(x, [1 if n in added else next(own) for n in range(rank)])


def squeeze(x: Any, axis: Axes = None) -> Tensor:
    """`x` without these axes, which have size 1, or without all such."""
    (x,) = operands(x)
    gone = [n for n, size in enumerate(x.shape) if size == 1] if axis is None else axis_numbers(axis, x.ndim)
    if any(x.shape[n] != 1 for n in gone):
        raise ShapeError(f"only an axis of size 1 can be squeezed out, but got axis {axis} of shape {x.shape}.")
    return shapes.reshape(x, [size for n, size in enumerate(x.shape) if n not in gone])


def ravel(x: Any) -> Tensor:
    """The values in row-major order, along one axis."""
    return operand_and_axis(x, None)[0]


def flatten(x: Any, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    """`x` with the axes from `start_dim` to `end_dim`, both included, as one."""
    (x,) = operands(x)
    first, last = (axis_number(axis, max(x.ndim, 1)) for axis in (start_dim, end_dim))
    if first > last:
        raise ShapeError(f"start_dim {start_dim} comes after end_dim {end_dim} in shape {x.shape}.")
    return shapes.reshape(x, (*x.shape[:first], math.prod(x.shape[first : last + 1]), *x.shape[last + 1 :]))


def moveaxis(x: Any, source: int | Sequence[int], destination: int | Sequence[int]) -> Tensor:
    """`x` with some axes at other places. The rest keep their order."""
    (tensor,) = operands(x)
    sources, places = axis_numbers(source, tensor.ndim), axis_numbers(destination, tensor.ndim)
    if len(sources) != len(places):
        raise ShapeError(f"each moved axis needs one destination, but got {source} and {destination}.")
    rest = (axis for axis in range(tensor.ndim) if axis not in sources)
    order = [sources[places.index(axis)] if axis in places else next(rest) for axis in range(tensor.ndim)]
    return tensor if sources == places else tensor.transpose(order)


def swapaxes(x: Any, axis1: int, axis2: int) -> Tensor:
    """`x` with two axes exchanged, which is PyTorch's `transpose`."""
    (x,) = operands(x)
    a, b = axis_number(axis1, x.ndim), axis_number(axis2, x.ndim)
    return shapes.transpose(x, [{a: b, b: a}.get(axis, axis) for axis in range(x.ndim)])


def matrix_transpose(x: Any) -> Tensor:
    """`x` with its last two axes exchanged."""
    (x,) = operands(x)
    rows = axis_number(-2, x.ndim)
    return apply(Transpose((*range(rows), rows + 1, rows)), x)[0]


def flip(x: Any, axis: Axes = None) -> Tensor:
    """`x` reversed along axes, or along all."""
    (x,) = operands(x)
    reversed_axes = axis_numbers(axis, x.ndim)
    return shapes.index(x, tuple(slice(None, None, -1 if n in reversed_axes else 1) for n in range(x.ndim)))


def roll(x: Any, shift: int | Sequence[int], axis: Axes = None) -> Tensor:
    """`x` shifted along axes, or in row-major order. What falls off the end comes back at the start."""
    (y,) = operands(x)
    if axis is None:
        return roll(ravel(y), shift, 0).reshape(y.shape)
    shifts, axes = sizes("shift", shift, least=-(2**63)), np.ravel(axis).tolist()
    if len(shifts) != len(axes) and 1 not in (len(shifts), len(axes)):
        raise ShapeError(f"shift and axis must be equally long, but got {shift} and {axis}.")
    for steps, each in np.broadcast(shifts, axes):
        number = axis_number(each, y.ndim)
        if cut := -int(steps) % max(y.shape[number], 1):
            y = shapes.concatenate([along(y, number, cut, None), along(y, number, cut)], number)
    return y


def unstack(x: Any, *, axis: int = 0) -> tuple[Tensor, ...]:
    """The slices of `x` along an axis, without that axis."""
    return tuple(moveaxis(x, axis, 0))


def broadcast_arrays(*tensors: Any) -> tuple[Tensor, ...]:
    """The tensors, each broadcast to the shape that they all fit."""
    parts = operands(*tensors)
    return tuple(shapes.broadcast_to(x, broadcast(*(part.shape for part in parts))) for x in parts)


def tile(x: Any, reps: int | Sequence[int]) -> Tensor:
    """Copies of the whole of `x` side by side, `reps` of them along each of the last axes."""
    (x,), counts = operands(x), sizes("reps", reps)
    rank = max(x.ndim, len(counts))
    pairs = list(zip(*((1,) * (rank - len(each)) + each for each in (counts, x.shape)), strict=True))
    spread = x.reshape([each for _, size in pairs for each in (1, size)])
    return shapes.broadcast_to(spread, [each for pair in pairs for each in pair]).reshape([a * b for a, b in pairs])


def repeat(x: Any, repeats: Any, axis: int | None = None) -> Tensor:
    """Each entry along an axis, or of the flattened `x`, several times in a row: PyTorch's `repeat_interleave`.

    `repeats` is one number, or one for each entry. In a compiled function it cannot be a tensor, as it sets a shape.
    """
    x, axis = operand_and_axis(x, axis)
    before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    counts = sizes("repeats", repeats if is_integer(repeats) else np.ravel(np.asarray(repeats)))
    if len(counts) == 1:
        spread = shapes.broadcast_to(x.reshape(*before, size, 1, *after), (*before, size, *counts, *after))
        return spread.reshape(*before, size * counts[0], *after)
    if len(counts) != size:
        raise ShapeError(f"repeats is one number, or {size} for axis {axis} of {x.shape}, but has {len(counts)}.")
    return taken(x, operands(x, np.repeat(np.arange(size), counts))[1], axis)


def diff(x: Any, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Tensor:
    """The difference of each entry from the one before it along an axis, taken `n` times."""
    (y,) = operands(x)
    axis = axis_number(axis, y.ndim)
    if not integer("n", n, least=0):
        return y
    if prepend is not None or append is not None:
        edge = (*y.shape[:axis], 1, *y.shape[axis + 1 :])
        parts = operands(*(part for part in (prepend, y, append) if part is not None))
        y = shapes.concatenate([part if part.ndim else shapes.broadcast_to(part, edge) for part in parts], axis)
    for _ in range(min(n, y.shape[axis])):
        later, earlier = along(y, axis, 1, None), along(y, axis, -1)
        y = later != earlier if y.dtype == "bool" else later - earlier
    return y
