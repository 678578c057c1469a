"""The ops whose addresses are data: Gather and Scatter, each the other's gradient, and Overwrite.

None checks its indices: `ops/indexing.py` does that for users. Their kernels never leave a buffer, whatever the
indices hold, since a compiled step runs on after a check has failed.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from minidl.core import shapes
from minidl.core.dispatch import apply
from minidl.core.elementwise import compute
from minidl.core.op import Call, Gradients, Op
from minidl.core.tensor import Tensor
from minidl.ir import expr
from minidl.ir.dtypes import FLOATS, INT32, INT64, DType, widened
from minidl.ir.spec import Shape, Spec, broadcast
from minidl.ops.pointwise import where
from minidl.support.errors import ShapeError

TERMS_OF_A_PART = 256  # Where a gradient has many terms for each row, they are first summed about this many at a time.


def accumulated(dtype: DType) -> DType:
    """Return the type of 32 or 64 bits in which values of this one are combined."""
    return widened(dtype) if dtype in FLOATS or dtype.itemsize >= 4 else INT32


@dataclass(frozen=True)
class Gather(Op):
    """From (x, *indices) to the elements of `x` whose places along `axes` are given by int64 indices.

    The indices have the rank of `x`, and broadcast against each other and its other axes. An index outside its axis
    reads the nearest element inside.
    """

    family = "shape"
    takes_views = True
    axes: tuple[int, ...]

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        x, *indices = inputs
        return (x.resized(gathered_shape(x.shape, self.axes, indices)),)

    def needs_in_memory(self, position: int, *inputs: Spec) -> bool:
        return position == 0

    def saves(self, *inputs: Spec) -> Sequence[int]:
        return range(1, len(inputs))

    def copies(self, *inputs: Spec) -> Sequence[int]:
        return (0,)

    def drops_values(self, later: bool, *inputs: Spec) -> bool:
        return True

    def gradient(self, call: Call, *outputs: Any) -> Gradients:
        x, indices = call.specs[0], list(call.saved.values())
        sums = _summed(_as_rows(x.shape, self.axes, indices, outputs[0]))
        return [sums.reshape(x.shape).astype(x.dtype), *[None] * len(indices)]


@dataclass(frozen=True)
class Scatter(Op):
    """From (x, rows, keys) to `x` with each row combined into the one that its int64 key names.

    `x` is (batch, count, width), or has no axes and stands for every element. The rows are (batch, length, width), and
    the keys (batch, length, 1) or (1, length, 1). A row whose key is not below `count`, or is negative, is dropped.
    `x` has the `accumulated` type of the rows. `combine` is "add", "multiply", "maximum" or "minimum".
    """

    family = "reduce"
    combine: str
    count: int

    @property
    def name(self) -> str:
        return f"scatter_{self.combine}"

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        x, (batch, _, width) = inputs[0], inputs[1].shape
        return (Spec((batch, self.count, width), x.dtype),)

    def saves(self, *inputs: Spec) -> Sequence[int]:
        return {"add": (2,), "multiply": (0, 1, 2)}.get(self.combine, (0, 1, 2, 3))

    def drops_infinities(self) -> bool:
        return self.combine in ("maximum", "minimum")

    def gradient(self, call: Call, *outputs: Any) -> Gradients:
        (g,), keys = outputs, call.saved[2]
        if self.combine == "add":
            by_x, by_rows = g, gather(g, (1,), keys)
        elif self.combine == "multiply":
            by_x, by_rows = self._product_gradients(g, call.saved[0], call.saved[1].astype(g.dtype), keys)
        else:  # Values that tie divide the gradient evenly.
            x, rows, _, y = call.saved.values()
            x_wins, row_wins = compute(expr.attains, x, y), compute(expr.attains, rows, gather(y, (1,), keys))
            share = g / self._into("add", x_wins.astype(INT32), row_wins.astype(INT32), keys)
            by_x, by_rows = where(x_wins, share, 0), where(row_wins, gather(share, (1,), keys), 0)
        return [by_x, by_rows.astype(call.specs[1].dtype), None]

    def _into(self, combine: str, start: Tensor | int, rows: Tensor, keys: Tensor) -> Tensor:
        first = start if isinstance(start, Tensor) else shapes.full((), start, rows.dtype, rows._device)
        return apply(Scatter(combine, self.count), first, rows, keys)[0]

    def _product_gradients(self, g: Tensor, x: Tensor, rows: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
        """Return the gradients of `x` and of the rows. A factor's derivative is the product of the others.

        Zeros are kept apart, as they cannot be divided out. A lone zero among the others stays a factor, so that the
        second derivative finds it.
        """
        is_zero = rows == 0
        zeros, nonzero = where(is_zero, rows, 0), where(is_zero, 1, rows)

        def of_others(values: Tensor) -> Tensor:
            return gather(self._into("add", 0, values, keys), (1,), keys) - values

        others = gather(self._into("multiply", x, nonzero, keys), (1,), keys) / nonzero
        other_zeros = of_others(is_zero.astype(INT32))
        others = others * where(other_zeros == 0, 1, where(other_zeros == 1, of_others(zeros), 0))
        return _times(g, self._into("multiply", 1, rows, keys)), _times(gather(g, (1,), keys), others)


def _times(g: Tensor, derivative: Tensor) -> Tensor:
    return compute(lambda g, derivative: expr.unless_zero(g, g * derivative), g, derivative)


def gathered_shape(shape: Shape, axes: Sequence[int], indices: Sequence[Spec | Tensor]) -> Shape:
    """Return the shape of what these indices pick from a tensor."""
    others = tuple([1 if axis in axes else size for axis, size in enumerate(shape)])
    return broadcast(others, *[index.shape for index in indices])


def gather(x: Tensor, axes: Sequence[int], *indices: Tensor) -> Tensor:
    """Return the result of `Gather`."""
    return apply(Gather(tuple(axes)), x, *indices)[0]


def taken(x: Tensor, positions: Tensor, axis: int = 0) -> Tensor:
    """Return `x` at int64 positions along an axis, which their own axes replace."""
    y = gather(x, (axis,), positions.reshape([positions.size if n == axis else 1 for n in range(x.ndim)]))
    return y.reshape(*x.shape[:axis], *positions.shape, *x.shape[axis + 1 :])


class _Updates(NamedTuple):
    """Updates as `Scatter` takes them."""

    rows: Tensor
    keys: Tensor
    targets: int  # How many rows the result has in each batch.


def _as_rows(shape: Shape, axes: Sequence[int], indices: Sequence[Tensor], updates: Tensor) -> _Updates:
    """Return the updates of what a `Gather` would pick, with no axis moved.

    The axes before the first indexed one are the batch, and those at the end along which no index changes the width.
    """
    picked = updates.shape
    is_plain = [axis not in axes and size == picked[axis] for axis, size in enumerate(shape)]
    first, end = is_plain.index(False), len(shape)
    while is_plain[end - 1] and all(index.shape[end - 1] == 1 for index in indices):
        end -= 1
    given = dict(zip(axes, indices, strict=True))
    moving = [axis for axis in range(first, end) if axis in given or shape[axis] > 1]
    places = [given[axis] if axis in given else shapes.positions(updates, axis) for axis in moving]
    keys = functools.reduce(
        lambda outer, step: compute(lambda outer, size, place: outer * size + place, outer, *step),
        zip([shape[axis] for axis in moving[1:]], places[1:], strict=True),
        places[0],
    )
    batches = (1,) * first if math.prod(keys.shape[:first]) == 1 else picked[:first]
    keys = shapes.broadcast_to(keys, (*batches, *picked[first:end], *(1,) * (len(shape) - end)))
    length = math.prod(picked[first:end])
    rows = updates.reshape(math.prod(picked[:first]), length, math.prod(picked[end:]))
    return _Updates(rows, keys.reshape(math.prod(batches), length, 1), math.prod(shape[first:end]))


def _summed(updates: _Updates) -> Tensor:
    """Return the sums of the rows that have each key.

    Many rows for few keys are summed in parts, which keeps the rounding small and gives each thread its own sums.
    """
    rows, keys, count = updates
    (batch, length, width), add = rows.shape, Scatter("add", count)
    sums, part = shapes.full((), 0, widened(rows.dtype), rows._device), TERMS_OF_A_PART * count
    if batch == 1 and 0 < 4 * part <= length:
        parts, whole = length // part, length - length % part
        (sums,) = apply(add, sums, rows[:, :whole].reshape(parts, part, width), keys[:, :whole].reshape(parts, part, 1))
        sums, rows, keys = sums.sum(0, keepdims=True), rows[:, whole:], keys[:, whole:]
        if whole == length:
            return sums
    return apply(add, sums, rows, keys)[0]


def scatter(x: Tensor, axes: Sequence[int], indices: Sequence[Tensor], values: Tensor, combine: str) -> Tensor:
    """Return `x` with values combined into the elements that `gather(x, axes, *indices)` picks.

    `combine` is one of `Scatter`'s, or "set", under which the last of several values for one element stays.
    """
    updates = shapes.broadcast_to(values.astype(x.dtype), gathered_shape(x.shape, axes, indices))
    if not updates.size or not x.size:
        return shapes.snapshot(x)
    rows, keys, count = _as_rows(x.shape, axes, indices, updates)
    old = x.reshape(len(rows), count, rows.shape[2])
    if combine == "set":
        numbers = shapes.broadcast_to(shapes.positions(keys, 1), keys.shape)
        (last,) = apply(Scatter("maximum", count), shapes.full((), -1, INT64, x._device), numbers, keys)
        return where(last >= 0, gather(rows, (1,), last), old).reshape(x.shape)
    wide = accumulated(x.dtype)
    (y,) = apply(Scatter(combine, count), old.astype(wide), rows if wide in FLOATS else rows.astype(wide), keys)
    return y.reshape(x.shape).astype(x.dtype)


@dataclass(frozen=True)
class Overwrite(Op):
    """From (x, rows, places) to `x` with `rows` in the place of its own along an axis. Rows outside `x` are dropped.

    `places` is int64: a distinct position for each row, or else only that of the first, which the others follow.
    Where the result can take the buffer of `x`, as when it is assigned to that Variable, a solver writes only the rows.
    """

    family = "shape"
    axis: int

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        (x, rows, _), axis = inputs, self.axis
        if rows.shape[:axis] + rows.shape[axis + 1 :] != x.shape[:axis] + x.shape[axis + 1 :]:
            raise ShapeError(f"rows of shape {rows.shape} do not fit into shape {x.shape} along axis {axis}.")
        return (Spec(x.shape, x.dtype),)

    def _each_place(self, rows: Tensor, places: Tensor) -> Tensor:
        """Return the position of every row, shaped to broadcast against the rows."""
        steps = shapes.positions(rows, self.axis)
        return places.reshape(steps.shape) if places.size == steps.size else places.reshape(()) + steps

    def decompose(self, *inputs: Tensor) -> Sequence[Tensor]:
        (x, rows, places), axis = inputs, self.axis
        at, size = self._each_place(rows, places), x.shape[axis]
        # ONNX cannot drop a row, so those outside go to spare rows after the last.
        at, longer = where((at >= 0) & (at < size), at, size), shapes.concatenate([x, rows], axis)
        return [shapes.index(scatter(longer, (axis,), [at], rows, "set"), (slice(None),) * axis + (slice(size),))]

    def reads_in_step(self, position: int, *inputs: Spec) -> bool:
        return position == 0

    def saves(self, *inputs: Spec) -> Sequence[int]:
        return (2,)

    def drops_values(self, later: bool, *inputs: Spec) -> bool:
        return True

    def gradient(self, call: Call, *outputs: Any) -> Gradients:
        (g,), places = outputs, call.saved[2]
        zeros = shapes.zeros(call.specs[1], g)
        at = self._each_place(zeros, places)
        by_rows = where((at >= 0) & (at < g.shape[self.axis]), gather(g, (self.axis,), at), 0)
        return [overwritten(g, zeros, places, self.axis), by_rows, None]


def overwritten(x: Tensor, rows: Tensor, places: Tensor, axis: int) -> Tensor:
    """Return the result of `Overwrite`, with the rows in the type of `x`."""
    return apply(Overwrite(axis), x, rows.astype(x.dtype), places)[0]
