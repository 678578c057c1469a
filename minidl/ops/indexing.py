"""Ops whose addresses are data: taking by index, and sorting.

The gradient of taking adds rows into place. It is written as a sort and a sum over each run of equal indices, so that
no two threads write to one address and the result has the same bits in every run.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from minidl.core import shapes, status
from minidl.core.conversion import as_array, operands
from minidl.core.dispatch import apply, untaped
from minidl.core.elementwise import compute
from minidl.core.fill import Arange
from minidl.core.op import Call, Gradients, Op
from minidl.core.settings import settings
from minidl.core.tensor import Tensor
from minidl.core.trace import tracing
from minidl.ir import expr
from minidl.ir.dtypes import BOOL, INT64, INTEGERS, Array, widened
from minidl.ir.spec import Spec
from minidl.ops.arranging import along, move_axis, split
from minidl.ops.pointwise import stop_gradient, where
from minidl.ops.products import Matmul
from minidl.support.arguments import axis_number, flag, integer
from minidl.support.errors import ArgumentError, DTypeError, ShapeError

FEW_ROWS = 256  # up to here, one product with a one-hot matrix is quicker than sorting
SMALL_ONE_HOT = 2**22  # elements: a larger one must be in proportion to the rows that it adds


@dataclass(frozen=True)
class Take(Op):
    """The input at a vector of int64 positions along an axis. A position outside it counts as the nearest inside."""

    family = "shape"
    takes_views = True
    axis: int

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        x, indices = inputs
        return (x.resized((*x.shape[: self.axis], indices.size, *x.shape[self.axis + 1 :])),)

    def needs_in_memory(self, position: int, *inputs: Spec) -> bool:
        return position == 0

    def saves(self, *inputs: Spec) -> Sequence[int]:
        return (1,)

    def copies(self, *inputs: Spec) -> Sequence[int]:
        return (0,)

    def drops_values(self, later: bool, *inputs: Spec) -> bool:
        return True

    def gradient(self, call: Call, *outputs: Any) -> Gradients:
        spec, g = call.specs[0], move_axis(outputs[0], self.axis, 0)
        count, rows = spec.shape[self.axis], g.reshape(len(g), math.prod(g.shape[1:]))
        sums = _added_into_rows(rows, call.saved[1], count).astype(spec.dtype)
        return [move_axis(sums.reshape(count, *g.shape[1:]), 0, self.axis), None]


@dataclass(frozen=True)
class MergeRuns(Op):
    """One round of a stable merge sort of each row of (rows, length) keys. NaN counts as the largest key.

    It takes the keys and positions that sort each run of `width`, and gives those that sort runs twice as long.
    """

    family = "shape"
    takes_views = True
    width: int
    descending: bool

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        return (Spec(inputs[1].shape, inputs[1].dtype),)

    def needs_in_memory(self, position: int, *inputs: Spec) -> bool:
        return True


@dataclass(frozen=True)
class SegmentSum(Op):
    """From (rows, keys, order) to `count` sums, in at least 32 bits. The keys are sorted.

    Row `n` of the result is the sum of the rows `order[i]` for which `keys[i]` is `n`.
    """

    family = "reduce"
    count: int

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        return (Spec((self.count, inputs[0].shape[1]), widened(inputs[0].dtype)),)

    def decompose(self, *inputs: Tensor) -> Sequence[Tensor]:
        """A scan leaves each key's total in its last row, and a binary search finds that row."""
        rows, keys, order = inputs
        length, sums = len(rows), rows_at(rows, order).astype(widened(rows.dtype))
        here, targets = _counting(length, rows), _counting(self.count, rows)
        # The distances are arrays, since a number would be part of a kernel's code and each round would need its own.
        for distance in (1 << n for n in range((length - 1).bit_length())):
            earlier = here - np.array([distance], INT64)
            same = ((rows_at(keys, earlier) == keys) & (earlier >= 0)).reshape(length, 1)
            sums = compute(lambda own, same, x: own + expr.where(same, x, 0), sums, same, rows_at(sums, earlier))
        last = shapes.full((self.count,), -1, INT64, rows._device)
        for distance in (1 << n for n in reversed(range(length.bit_length()))):
            further = last + np.array([distance], INT64)
            last = shapes.stored(where((further < length) & (rows_at(keys, further) <= targets), further, last))
        return [where((rows_at(keys, last) == targets).reshape(self.count, 1), rows_at(sums, last), 0)]


def rows_at(x: Tensor, indices: Tensor) -> Tensor:
    """`x[indices]` for a vector of int64 that needs no check."""
    return apply(Take(0), x, indices)[0]


def _counting(count: int, like: Tensor) -> Tensor:
    return apply(Arange(count), device=like._device)[0]


def _one_hot_product(one_hot: Tensor, rows: Tensor) -> Tensor:
    """`one_hot.T @ rows`, in which a row reaches only the sum that selects it.

    Zero times infinity is NaN, so what is not finite stays out of the product and is counted in columns of its own.
    """

    def total(finite: expr.Expr, rises: expr.Expr, falls: expr.Expr) -> expr.Expr:
        return finite + expr.where(rises > 0, math.inf, 0) - expr.where(falls > 0, math.inf, 0)

    parts = [
        compute(lambda x: expr.where(expr.is_finite(x), x, 0), rows),
        compute(lambda x: ~(x < math.inf), rows, dtype=rows.dtype),  # NaN both rises and falls
        compute(lambda x: ~(x > -math.inf), rows, dtype=rows.dtype),
    ]
    with settings(precision="fp32"):
        (sums,) = apply(Matmul(), one_hot.astype(rows.dtype).T, shapes.concatenate(parts, 1))
    return compute(total, *split(sums, 3, 1))


def _added_into_rows(rows: Tensor, indices: Tensor, count: int) -> Tensor:
    """Row `n` of the result is the sum of the rows whose index is `n`."""
    length = len(rows)
    if count <= FEW_ROWS and length * count <= max(8 * rows.size, SMALL_ONE_HOT):
        return _one_hot_product(indices.reshape(length, 1) == _counting(count, rows), rows)
    if not length:
        return shapes.full((count, rows.shape[1]), 0, rows.dtype, rows._device)
    order = argsort(indices)
    return apply(SegmentSum(count), rows, rows_at(indices, order), order)[0]


def checked_integers(given: Any, beside: Tensor, allowed: range, message: str, ignored: int | None = None) -> Tensor:
    """Integers as int64 where `beside` is. One outside the range raises the message, which names it as `{value}`."""

    def check_on_host(values: Array) -> None:
        bad = values[((values < allowed.start) | (values >= allowed.stop)) & (values != ignored)]
        if bad.size:
            raise ArgumentError(message.format(value=bad[0]))

    def is_bad(value: expr.Expr) -> expr.Expr:
        outside = (value < allowed.start) | (value >= allowed.stop)
        return outside if ignored is None else outside & ~value.equals(ignored)

    values, trace = operands(beside, given)[1].astype(INT64), tracing.get()
    if isinstance(given, Tensor):
        if trace is not None and given._value is not None:
            trace.host_checks.append((given._value, check_on_host))
        status.forbid(compute(is_bad, values), values, message)
    else:
        check_on_host(given)
    return values


def integers(what: str, values: Any) -> Tensor | Array:
    """Return indices as a tensor or an array, or raise unless they are integers."""
    given = values if isinstance(values, Tensor) else as_array(values)
    if given.dtype == BOOL:  # Converted to integers, a mask would pick the entries 0 and 1.
        raise DTypeError(f"{what} are integers, but got bools. {shapes.SELECTING_BY_MASK}")
    if given.dtype not in INTEGERS:
        raise DTypeError(
            f"{what} are integers, but got {given.dtype}. Try astype('int64'), or setup(..., dtype='int64')."
        )
    return given


def _positions_along(x: Tensor, indices: Any, axis: int) -> Tensor:
    size = x.shape[axis]
    message = f"the index {{value}} is outside an axis of size {size}."
    checked = checked_integers(integers("indices", indices), x, range(-size, size), message)
    return compute(lambda at: expr.where(at < 0, at + size, at), checked)


def take(x: Any, indices: Any, axis: int | None = None) -> Tensor:
    """The entries of `x` at integer positions along an axis, or of the flattened `x`. Negative ones count from the end.

    A position outside the axis is an error.
    """
    (x,) = operands(x)
    if axis is None:
        x, axis = x.reshape(x.size), 0
    axis = axis_number(axis, x.ndim)
    positions = _positions_along(x, indices, axis)
    (y,) = apply(Take(axis), x, positions.reshape(positions.size))
    return y.reshape(*x.shape[:axis], *positions.shape, *x.shape[axis + 1 :])


def _along_axis(x: Tensor, positions: Tensor, axis: int) -> Tensor:
    flat = positions * math.prod(x.shape[axis + 1 :])
    for other in (other for other in range(x.ndim) if other != axis):
        flat = flat + shapes.positions(x, other) * math.prod(x.shape[other + 1 :])
    return rows_at(x.reshape(x.size), flat.reshape(flat.size)).reshape(flat.shape)


def take_along_axis(x: Any, indices: Any, axis: int = -1) -> Tensor:
    """From each line of `x` along an axis, the entries at that line's own positions: PyTorch's `gather`."""
    (x,) = operands(x)
    axis = axis_number(axis, x.ndim)
    positions = _positions_along(x, indices, axis)
    if positions.ndim != x.ndim:
        raise ShapeError(f"the indices need as many dimensions as shape {x.shape}, but have shape {positions.shape}.")
    return _along_axis(x, positions, axis)


def argsort(x: Any, axis: int = -1, *, descending: bool = False) -> Tensor:
    """The positions that sort `x` along an axis. Equal values keep their order, and NaN counts as the largest."""
    (x,), descending = operands(x), flag("descending", descending)
    axis = axis_number(axis, x.ndim)
    with untaped():
        lines = move_axis(x, axis, x.ndim - 1)
        keys = lines.reshape(math.prod(lines.shape[:-1]), x.shape[axis])
        order = shapes.broadcast_to(shapes.positions(keys, 1), keys.shape)
        for level in range(max(x.shape[axis] - 1, 0).bit_length()):
            (order,) = apply(MergeRuns(1 << level, descending), keys, order)
        return move_axis(order.reshape(lines.shape), x.ndim - 1, axis)


def top_k(x: Any, k: int, axis: int = -1, *, largest: bool = True) -> tuple[Tensor, Tensor]:
    """The `k` largest or smallest values along an axis, best first, and their positions. Of equals the first wins."""
    (x,) = operands(x)
    axis = axis_number(axis, x.ndim)
    if integer("k", k, least=0) > x.shape[axis]:
        raise ShapeError(f"k must be at most {x.shape[axis]}, the size of axis {axis} of shape {x.shape}, but got {k}.")
    positions = along(argsort(x, axis, descending=flag("largest", largest)), axis, k)
    return _along_axis(x, positions, axis), positions


def embedding(indices: Any, weight: Any, padding_idx: int | None = None) -> Tensor:
    """The rows of a (count, width) table at integer indices. The row `padding_idx` gets no gradient."""
    given = integers("an embedding's indices", indices)
    weight = operands(weight, given)[0]
    if weight.ndim != 2:
        raise ShapeError(f"an embedding's weight is (count, width), but got shape {weight.shape}.")
    count, width = weight.shape
    message = f"got the index {{value}}, but the {count} rows of the embedding are numbered 0 to {count - 1}."
    checked = checked_integers(given, weight, range(count), message)
    flat = checked.reshape(checked.size)
    y = rows_at(weight, flat)
    if padding_idx is not None:
        y = where(flat.reshape(flat.size, 1) == padding_row(padding_idx, count), stop_gradient(y), y)
    return y.reshape(*checked.shape, width)


def padding_row(padding_idx: int, count: int) -> int:
    if integer("padding_idx", padding_idx, least=-count) >= count:
        raise ArgumentError(f"padding_idx must be one of the {count} rows, but got {padding_idx}.")
    return padding_idx % count
