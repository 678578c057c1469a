"""Running sums, products and extremes along an axis."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from minidl.core import shapes
from minidl.core.dispatch import apply, untaped
from minidl.core.elementwise import compute
from minidl.core.op import Call, Gradients, Op
from minidl.core.tensor import Tensor
from minidl.ir import expr
from minidl.ir.dtypes import FLOATS, INT64, UINT64, widened
from minidl.ir.spec import Spec
from minidl.ops.gathering import accumulated, gather
from minidl.ops.manipulation import operand_and_axis
from minidl.ops.padding import pad
from minidl.ops.pointwise import where
from minidl.support.arguments import flag


@dataclass(frozen=True)
class Cumulative(Op):
    """Each element of an (outer, length, inner) tensor of 32 or 64 bits, combined with all before it along axis 1.

    `combine` is "add", "multiply", "maximum" or "minimum".
    """

    family = "reduce"
    combine: str

    @property
    def name(self) -> str:
        return f"cumulative_{self.combine}"

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        return (Spec(inputs[0].shape, inputs[0].dtype),)

    def saves(self, *inputs: Spec) -> Sequence[int]:
        return () if self.combine == "add" else (0, 1)

    def gradient(self, call: Call, *outputs: Any) -> Gradients:
        """Return a sum's or a product's gradient. The extremes need no rule, as they only serve to find positions."""
        if self.combine == "add":
            return [apply(self, outputs[0][:, ::-1])[0][:, ::-1]]
        assert self.combine == "multiply"
        x, y = call.saved.values()
        before = pad(y[:, :-1], ((0, 0), (1, 0), (0, 0)), constant_values=1)
        return [_plus_product(0, _discounted_sums(outputs[0], _ahead(x, 1)), before)]


def _ahead(x: Tensor, distance: int) -> Tensor:
    return pad(x[:, distance:], ((0, 0), (0, distance), (0, 0)))


def _plus_product(start: Tensor | int, g: Tensor, factor: Tensor) -> Tensor:
    return compute(lambda start, g, factor: start + expr.unless_zero(g, g * factor), start, g, factor)


def _discounted_sums(sums: Tensor, factors: Tensor) -> Tensor:
    """Solve `y[i] = sums[i] + factors[i] * y[i + 1]` by doubling the reach. Nothing is divided, so zeros do no harm."""
    for distance in (1 << n for n in range((sums.shape[1] - 1).bit_length())):
        sums = shapes.stored(_plus_product(sums, _ahead(sums, distance), factors))
        factors = shapes.stored(factors * _ahead(factors, distance))
    return sums


def _running(combine: str, x: Tensor, axis: int) -> Tensor:
    lines = x.reshape(math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :]))
    return apply(Cumulative(combine), lines)[0].reshape(x.shape)


def _running_total(combine: str, x: Any, axis: int | None, dtype: Any, include_initial: bool = False) -> Tensor:
    x, axis = operand_and_axis(x, axis)
    x = x if dtype is None else x.astype(dtype)
    y = _running(combine, x.astype(widened(x.dtype) if x.dtype in FLOATS or x.dtype == UINT64 else INT64), axis)
    if flag("include_initial", include_initial):
        y = pad(y, [(int(n == axis), 0) for n in range(y.ndim)], constant_values=int(combine == "multiply"))
    return y if dtype is None else y.astype(dtype)


def _running_extreme(combine: str, x: Any, axis: int | None) -> Tensor:
    x, axis = operand_and_axis(x, axis)
    with untaped():
        is_record = (x == _running(combine, x.astype(accumulated(x.dtype)), axis)) | (x != x)
        latest = _running("maximum", where(is_record, shapes.positions(x, axis), 0), axis)
    return gather(x, (axis,), latest)


def cumsum(x: Any, axis: int | None = None, dtype: Any = None) -> Tensor:
    """The running sum along an axis, or of the flattened `x`. 16-bit floats give float32, and integers int64."""
    return _running_total("add", x, axis, dtype)


def cumprod(x: Any, axis: int | None = None, dtype: Any = None) -> Tensor:
    """The running product along an axis, or of the flattened `x`. 16-bit floats give float32, and integers int64."""
    return _running_total("multiply", x, axis, dtype)


def cumulative_sum(x: Any, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False) -> Tensor:
    """`cumsum`, with a 0 in front if `include_initial`."""
    return _running_total("add", x, axis, dtype, include_initial)


def cumulative_prod(x: Any, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False) -> Tensor:
    """`cumprod`, with a 1 in front if `include_initial`."""
    return _running_total("multiply", x, axis, dtype, include_initial)


def cummax(x: Any, axis: int | None = None) -> Tensor:
    """The largest value so far along an axis, or of the flattened `x`. Of equals the latest gets the gradient."""
    return _running_extreme("maximum", x, axis)


def cummin(x: Any, axis: int | None = None) -> Tensor:
    """The smallest value so far along an axis, or of the flattened `x`. Of equals the latest gets the gradient."""
    return _running_extreme("minimum", x, axis)
