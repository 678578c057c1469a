"""Finding values. Where the size of the result depends on them they are read by the host, so it cannot be compiled."""

from typing import Any, NamedTuple

import numpy as np

from minidl.core import shapes
from minidl.core.conversion import as_array, operands, placed
from minidl.core.dispatch import untaped
from minidl.core.elementwise import compute
from minidl.core.tensor import Tensor, Variable
from minidl.core.trace import tracing
from minidl.ir import expr
from minidl.ir.dtypes import INT64, Array, widened
from minidl.ops.gathering import gather, taken
from minidl.ops.manipulation import ravel
from minidl.ops.pointwise import equal, not_equal
from minidl.ops.sorting import sort
from minidl.support.arguments import axis_number, flag, one_of
from minidl.support.errors import ShapeError, TraceError

FEW_VALUES = 8  # For up to this many in a row, one pass over it is quicker than a binary search.


def deciding_a_shape(what: str, x: Any) -> Array:
    """Return the values on which the shape of a result depends, or raise if a compiled function cannot know them."""
    if not isinstance(x, Tensor):
        return as_array(x)
    if tracing.get() is not None and (x._buffer is None or isinstance(x, Variable)):
        raise TraceError(
            f"the size of {what} depends on values, which a compiled function does not know. Keep the shape and use "
            "ops.where: ops.where(mask, x, 0).sum() / mask.sum() in place of x[mask].mean()."
        )
    return x.numpy()


def nonzero(x: Any) -> tuple[Tensor, ...]:
    """For each axis, the positions along it of the values other than 0."""
    values, device = deciding_a_shape("nonzero(x)", x), getattr(x, "_device", None)
    if not values.ndim:
        raise ShapeError("a tensor of no dimensions has no positions. Use x.reshape(1).")
    return tuple(placed(np.ascontiguousarray(each, INT64), device, None) for each in np.nonzero(values))


def searchsorted(a: Any, v: Any, side: str = "left") -> Tensor:
    """The positions at which the values `v` would go into the sorted `a`: before equal ones, or on the "right" after.

    As in PyTorch, `a` may also be sorted rows, and `v` the values for each.
    """

    def precedes(a: expr.Expr, v: expr.Expr) -> expr.Expr:
        return (a < v) | (a.equals(a) & ~v.equals(v)) if side == "left" else (a <= v) | ~v.equals(v)

    (a, v), side = operands(a, v), one_of("side", side, ("left", "right"))
    if a.ndim != 1 and (not a.ndim or a.ndim != v.ndim or a.shape[:-1] != v.shape[:-1]):
        raise ShapeError(f"searchsorted takes a sorted vector, or a row for each row of {v.shape}, but got {a.shape}.")
    values, length = ravel(v) if a.ndim == 1 else v, a.shape[-1]
    with untaped():
        if values.shape[-1] <= FEW_VALUES:
            return compute(precedes, a[..., None, :], values[..., None]).sum(-1).reshape(v.shape)
        found = shapes.full(values.shape, 0, INT64, a._device)
        for bit in reversed(range(length.bit_length())):
            last = found + np.array([(1 << bit) - 1])  # An array, as a number would be part of each round's kernel.

            def moved(found: expr.Expr, last: expr.Expr, a: expr.Expr, v: expr.Expr, length: expr.Expr) -> expr.Expr:
                return expr.where((last < length) & precedes(a, v), last + 1, found)

            tried = gather(a, (a.ndim - 1,), compute(lambda last, n: expr.where(last < n, last, 0), last, length))
            found = shapes.stored(compute(moved, found, last, tried, values, np.array([length])))
    return found.reshape(v.shape)


def isin(x: Any, test_elements: Any, *, invert: bool = False) -> Tensor:
    """Whether each value of `x` is among the test elements or, with `invert`, whether it is not."""
    x, among = operands(x, test_elements)
    if not among.size:
        return shapes.full(x.shape, flag("invert", invert), np.dtype(bool), x._device)
    ordered = sort(among, None)
    nearest = taken(ordered, searchsorted(ordered, x) % ordered.size)
    return (not_equal if flag("invert", invert) else equal)(nearest, x)


class Unique(NamedTuple):
    values: Tensor
    indices: Tensor
    inverse_indices: Tensor
    counts: Tensor


class UniqueCounts(NamedTuple):
    values: Tensor
    counts: Tensor


class UniqueInverse(NamedTuple):
    values: Tensor
    inverse_indices: Tensor


def _distinct(x: Any, axis: int | None, equal_nan: bool) -> Unique:
    values, (x,) = deciding_a_shape("unique(x)", x), operands(x)
    axis = None if axis is None else axis_number(axis, x.ndim)
    _, *found = np.unique(values.astype(widened(x.dtype)), True, True, True, axis, equal_nan=equal_nan)
    firsts, inverse, counts = (placed(each.astype(INT64), x._device, None) for each in found)
    return Unique(taken(ravel(x), firsts) if axis is None else taken(x, firsts, axis), firsts, inverse, counts)


def unique(
    x: Any,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
) -> Tensor | tuple[Tensor, ...]:
    """The distinct values, or slices along an axis, in order.

    If asked, it also gives where each first appears, which of them each of the input's is, and how often each appears.
    """
    values, *others = _distinct(x, axis, equal_nan=True)
    asked = [each for each, wanted in zip(others, (return_index, return_inverse, return_counts), strict=True) if wanted]
    return (values, *asked) if asked else values


def unique_all(x: Any) -> Unique:
    """All four results of `unique`, as `values`, `indices`, `inverse_indices` and `counts`. Each NaN is distinct."""
    return _distinct(x, None, equal_nan=False)


def unique_values(x: Any) -> Tensor:
    """The `values` of `unique_all`."""
    return unique_all(x).values


def unique_counts(x: Any) -> UniqueCounts:
    """The `values` and `counts` of `unique_all`."""
    return UniqueCounts(*unique_all(x)[::3])


def unique_inverse(x: Any) -> UniqueInverse:
    """The `values` and `inverse_indices` of `unique_all`."""
    return UniqueInverse(*unique_all(x)[::2])
