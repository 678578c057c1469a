"""Taking by index, and the checks on the indices that users give."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from minidl.core import status
from minidl.core.conversion import array_or_tensor, operands
from minidl.core.elementwise import compute
from minidl.core.recording import spoil_recording
from minidl.core.tensor import Tensor
from minidl.core.trace import tracing
from minidl.ir import expr
from minidl.ir.dtypes import BOOL, INT64, INTEGERS, Array
from minidl.ops.gathering import gather, taken
from minidl.ops.manipulation import operand_and_axis
from minidl.ops.pointwise import stop_gradient, where
from minidl.support.arguments import integer
from minidl.support.errors import ArgumentError, DTypeError, ShapeError


def _known_within(given: Tensor | Array, allowed: range) -> bool:
    """Whether the host can tell that all values are in a range, without reading a device."""
    if not isinstance(given, Tensor):
        return not given.size or (allowed.start <= given.min() and given.max() < allowed.stop)
    spoil_recording()
    if given.device.on_host and tracing.get() is None:  # Looking takes less time than the launches of a check.
        return _known_within(given.device.view(given._storage, given._spec), allowed)
    return given._bounds is not None and allowed.start <= given._bounds.low and given._bounds.high < allowed.stop


def checked_integers(given: Any, x: Tensor, allowed: range, message: str, ignored: int | None = None) -> Tensor:
    """Return integers as int64 where `x` is. One outside the range raises the message, which names it as `{value}`."""

    def check_on_host(values: Array) -> None:
        outside = values[(values < allowed.start) | (values >= allowed.stop)]
        if (bad := outside[outside != ignored]).size:  # NumPy compares with None one element at a time.
            raise ArgumentError(message.format(value=bad[0]))

    def is_bad(value: expr.Expr) -> expr.Expr:
        outside = (value < allowed.start) | (value >= allowed.stop)
        return outside if ignored is None else outside & ~value.equals(ignored)

    values, trace = operands(x, given)[1].astype(INT64), tracing.get()
    if not isinstance(given, Tensor):
        check_on_host(given)
    elif not _known_within(given, allowed):
        if trace is not None and given._value is not None:
            trace.host_checks.append((given._value, check_on_host))
        status.forbid(compute(is_bad, values), values, message)
    return values


def integers(what: str, values: Any) -> Tensor | Array:
    """Return indices as a tensor or an array, or raise unless they are integers."""
    given = array_or_tensor(values)
    if not given.size and isinstance(values, list | tuple | range):
        return np.zeros(given.shape, INT64)
    if given.dtype == BOOL:  # Converted to integers, a mask would pick the entries 0 and 1.
        raise DTypeError(
            f"{what} are integers, but got bools. To select by a mask, write x[mask]. "
            "In a compiled function, where shapes cannot depend on values, use ops.where."
        )
    if given.dtype not in INTEGERS:
        raise DTypeError(
            f"{what} are integers, but got {given.dtype}. Try astype('int64'), or setup(..., dtype='int64')."
        )
    return given


def beside(x: Any, others: Iterable[Any]) -> Tensor:
    """Return `x`, which may be a NumPy array or stand for one, on the device of any tensor among the others."""
    return operands(x, *(each for each in others if isinstance(each, Tensor)))[0]


def positions_along(x: Tensor, indices: Any, axis: int) -> Tensor:
    """Return indices into an axis as int64 from 0 on, or raise if one is outside it."""
    size, given = x.shape[axis], integers("indices", indices)
    message = f"the index {{value}} is outside an axis of size {size}."
    checked = checked_integers(given, x, range(-size, size), message)
    if _known_within(given, range(size)):
        return checked
    return compute(lambda at, size: expr.where(at < 0, at + size, at), checked, size)


def take(x: Any, indices: Any, axis: int | None = None) -> Tensor:
    """The entries of `x` at integer positions along an axis, or of the flattened `x`. Negative ones count from the end.

    A position outside the axis is an error.
    """
    x, axis = operand_and_axis(beside(x, [indices]), axis)
    return taken(x, positions_along(x, indices, axis), axis)


def take_along_axis(x: Any, indices: Any, axis: int | None = -1) -> Tensor:
    """From each line of `x` along an axis, the entries at that line's own positions: PyTorch's `gather`."""
    x, axis = operand_and_axis(beside(x, [indices]), axis)
    positions = positions_along(x, indices, axis)
    if positions.ndim != x.ndim:
        raise ShapeError(f"the indices need as many dimensions as shape {x.shape}, but have shape {positions.shape}.")
    return gather(x, (axis,), positions)


def embedding(indices: Any, weight: Any, padding_idx: int | None = None) -> Tensor:
    """The rows of a (count, width) table at integer indices. The row `padding_idx` gets no gradient."""
    given = integers("an embedding's indices", indices)
    weight = operands(weight, given)[0]
    if weight.ndim != 2:
        raise ShapeError(f"an embedding's weight is (count, width), but got shape {weight.shape}.")
    count, width = weight.shape
    message = f"got the index {{value}}, but the {count} rows of the embedding are numbered 0 to {count - 1}."
    checked = checked_integers(given, weight, range(count), message)
    column = checked.reshape(checked.size, 1)
    y = gather(weight, (0,), column)
    if padding_idx is not None:
        y = where(column == padding_row(padding_idx, count), stop_gradient(y), y)
    return y.reshape(*checked.shape, width)


def padding_row(padding_idx: int, count: int) -> int:
    if integer("padding_idx", padding_idx, least=-count) >= count:
        raise ArgumentError(f"padding_idx must be one of the {count} rows, but got {padding_idx}.")
    return padding_idx % count
