"""The fully connected product, and the bias that follows a product."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from minidl.core.conversion import operands
from minidl.core.dispatch import apply
from minidl.core.elementwise import compute
from minidl.core.op import Op
from minidl.core.tensor import Tensor
from minidl.core.weight_casts import narrowed
from minidl.ir.spec import Spec
from minidl.ops.products import Matmul, factors, product_type, require_one_float_type
from minidl.ops.spatial import channel_shape
from minidl.support.errors import ShapeError


def _require_bias(bias: Spec, outputs: int) -> None:
    if bias.shape != (outputs,):
        raise ShapeError(f"the bias must have shape {(outputs,)}, one value per output, but has {bias.shape}.")


@dataclass(frozen=True)
class BiasAdd(Op):
    """From (batch, channels, ...) and a value for each channel to their sum, in the precision of the first."""

    family = "elementwise"

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        y, bias = inputs
        _require_bias(bias, y.shape[1])
        return (Spec(y.shape, y.dtype),)

    def decompose(self, *inputs: Tensor) -> Sequence[Tensor]:
        y, bias = inputs
        return [compute(lambda y, b: y + b, y, bias.reshape(channel_shape(y.shape)), dtype=y.dtype)]

    def mixed_axes(self, position: int, *inputs: Spec) -> tuple[int, ...] | None:
        return () if position == 0 else None

    def saves(self, *inputs: Spec) -> Sequence[int]:
        return ()


def with_bias(y: Tensor, bias: Any) -> Tensor:
    """Return a product or a convolution with its bias added, if it has one."""
    return y if bias is None else apply(BiasAdd(), y, operands(y, bias)[1])[0]


@dataclass(frozen=True)
class Linear(Op):
    """From (x, weight) or (x, weight, bias) to `x @ weight.T + bias`. The first two have the product's type."""

    family = "matmul"

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        x, weight, *bias = inputs
        if len(weight.shape) != 2:
            raise ShapeError(f"a dense weight is (outputs, inputs), but got shape {weight.shape}.")
        outputs, features = weight.shape
        if x.shape[-1:] != (features,):
            hint = " Flatten each sample first." if math.prod(x.shape[1:]) == features else ""
            raise ShapeError(f"expected {features} input features on the last axis, but got shape {x.shape}.{hint}")
        require_one_float_type("a matrix product", x, weight)
        if bias:
            _require_bias(bias[0], outputs)
        return (Spec((*x.shape[:-1], outputs), x.dtype),)

    def decompose(self, *inputs: Tensor) -> Sequence[Tensor]:
        x, weight, *bias = inputs
        (y,) = apply(Matmul(), x.reshape(math.prod(x.shape[:-1]), x.shape[-1]), weight.T)
        (y,) = BiasAdd().decompose(y, *bias) if bias else (y,)  # As an op of its own it would be traced apart.
        return [y.reshape(*x.shape[:-1], weight.shape[0])]

    def operations(self, *inputs: Spec) -> int:
        return 2 * inputs[0].size * inputs[1].shape[0]

    def saves(self, *inputs: Spec) -> Sequence[int]:
        return (0, 1)

    def mixed_axes(self, position: int, *inputs: Spec) -> tuple[int, ...] | None:
        return (-1,) if position == 0 else None

    def spreads_infinities(self) -> bool:
        return True


def linear_operands(x: Any, weight: Any, bias: Any) -> list[Tensor]:
    """Return the inputs of `Linear`, with `x` and the weight in the type that the current precision gives them."""
    x, weight = factors(x, weight)
    pair = [each.astype(product_type(each.dtype)) for each in (x, narrowed(weight))]
    return pair if bias is None else [*pair, operands(pair[0], pair[1], bias)[2]]


def linear(x: Any, weight: Any, bias: Any = None) -> Tensor:
    """`x @ weight.T + bias` along the last axis of `x`. The weight is (outputs, inputs)."""
    return apply(Linear(), *linear_operands(x, weight, bias))[0]
