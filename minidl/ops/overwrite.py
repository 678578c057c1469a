"""Replacing a run of a tensor's rows, as a cache of keys and values does at each token."""

from collections.abc import Sequence
from dataclasses import dataclass

from minidl.core import shapes
from minidl.core.dispatch import apply
from minidl.core.op import Op
from minidl.core.tensor import Tensor
from minidl.ir.spec import Spec
from minidl.ops.gather import gather
from minidl.ops.pointwise import clip, where
from minidl.support.errors import ShapeError


@dataclass(frozen=True)
class Overwrite(Op):
    """From (x, rows, start) to `x` with `rows` along an axis from the int64 `start` on. Rows outside `x` are dropped.

    Where the result is assigned to the Variable `x`, a solver gets one buffer for both, and writes only the rows.
    """

    family = "shape"
    axis: int

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        (x, rows, _), axis = inputs, self.axis
        if rows.shape[:axis] + rows.shape[axis + 1 :] != x.shape[:axis] + x.shape[axis + 1 :]:
            raise ShapeError(f"rows of shape {rows.shape} do not fit into shape {x.shape} along axis {axis}.")
        return (Spec(x.shape, x.dtype),)

    def decompose(self, *inputs: Tensor) -> Sequence[Tensor]:
        x, rows, start = inputs
        count, offsets = rows.shape[self.axis], shapes.positions(x, self.axis) - start
        if not count:
            return [x]
        spread = rows if count == 1 else gather(rows, (self.axis,), clip(offsets, 0, count - 1))
        return [where((offsets >= 0) & (offsets < count), spread, x)]

    def reads_in_step(self, position: int, *inputs: Spec) -> bool:
        return position == 0

    def saves(self, *inputs: Spec) -> Sequence[int]:
        return (2,)

    def drops_values(self, later: bool, *inputs: Spec) -> bool:
        return True


def overwritten(x: Tensor, rows: Tensor, start: Tensor, axis: int) -> Tensor:
    """Return `x` with `rows`, in its type, in the place of its own from `start` on."""
    return apply(Overwrite(axis), x, rows.astype(x.dtype), start)[0]
