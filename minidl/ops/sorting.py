"""Sorting, and what follows from an order. One op finds positions, and a `Gather` takes the values."""

import math
from dataclasses import dataclass
from typing import Any

from minidl.core.conversion import operands
from minidl.core.dispatch import apply, untaped
from minidl.core.op import Op
from minidl.core.tensor import Tensor
from minidl.ir.dtypes import INT64
from minidl.ir.spec import Spec
from minidl.ops.gathering import gather
from minidl.ops.manipulation import moveaxis, operand_and_axis
from minidl.support.arguments import axis_number, flag, integer, one_of
from minidl.support.errors import ShapeError


@dataclass(frozen=True)
class Argsort(Op):
    """For each row of a matrix, the first `count` of the positions that sort it.

    Equal values keep their order in either direction, and NaN counts as the largest.
    """

    family = "shape"
    count: int
    descending: bool

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        return (Spec((inputs[0].shape[0], self.count), INT64),)


def _first_positions(x: Tensor, axis: int, count: int, descending: bool) -> Tensor:
    with untaped():
        lines = moveaxis(x, axis, x.ndim - 1)
        (order,) = apply(Argsort(count, descending), lines.reshape(math.prod(lines.shape[:-1]), x.shape[axis]))
        return moveaxis(order.reshape(*lines.shape[:-1], count), x.ndim - 1, axis)


def argsort(
    x: Any, axis: int | None = -1, kind: str | None = None, *, descending: bool = False, stable: bool | None = None
) -> Tensor:
    """The positions that sort `x` along an axis. NaN counts as the largest.

    Equal values keep their order in either direction, whatever `kind` and `stable` say.
    """
    if kind is not None:
        one_of("kind", kind, ("quicksort", "mergesort", "heapsort", "stable"))
    x, axis = operand_and_axis(x, axis)
    return _first_positions(x, axis, x.shape[axis], flag("descending", descending))


def sort(
    x: Any, axis: int | None = -1, kind: str | None = None, *, descending: bool = False, stable: bool | None = None
) -> Tensor:
    """`x` sorted along an axis, or flattened and sorted if that is None. NaN counts as the largest."""
    x, axis = operand_and_axis(x, axis)
    return gather(x, (axis,), argsort(x, axis, kind, descending=descending))


def top_k(x: Any, k: int, axis: int = -1, *, largest: bool = True) -> tuple[Tensor, Tensor]:
    """The `k` largest or smallest values along an axis, best first, and their positions. Of equals the first wins."""
    (x,) = operands(x)
    axis, k = axis_number(axis, x.ndim), integer("k", k, least=0)
    if k > x.shape[axis]:
        raise ShapeError(f"k must be at most {x.shape[axis]}, the size of axis {axis} of shape {x.shape}, but got {k}.")
    positions = _first_positions(x, axis, k, flag("largest", largest))
    return gather(x, (axis,), positions), positions
