"""The fully connected product, and the bias that follows a product."""

import math
from typing import Any

from minidl.core.conversion import operands
from minidl.core.dispatch import apply
from minidl.core.elementwise import compute
from minidl.core.tensor import Tensor
from minidl.ops.products import Matmul, factors
from minidl.support.errors import ShapeError


def with_bias(y: Tensor, bias: Any) -> Tensor:
    """Add one value per channel. The result stays in the product's precision."""
    if bias is None:
        return y
    _, bias = operands(y, bias)
    if bias.shape != y.shape[1:2]:
        raise ShapeError(f"the bias must have shape {y.shape[1:2]}, one value per output, but has {bias.shape}.")
    return compute(lambda y, b: y + b, y, bias.reshape(1, bias.size, *(1,) * (y.ndim - 2)), dtype=y.dtype)


def linear(x: Any, weight: Any, bias: Any = None) -> Tensor:
    """`x @ weight.T + bias` along the last axis of `x`. The weight is (outputs, inputs)."""
    x, weight = factors(x, weight)
    if weight.ndim != 2:
        raise ShapeError(f"a dense weight is (outputs, inputs), but got shape {weight.shape}.")
    if x.shape[-1:] != weight.shape[1:]:
        hint = " Flatten each sample first." if math.prod(x.shape[1:]) == weight.shape[1] else ""
        raise ShapeError(f"expected {weight.shape[1]} input features on the last axis, but got shape {x.shape}.{hint}")
    (y,) = apply(Matmul(transpose_b=True), x.reshape(math.prod(x.shape[:-1]), x.shape[-1]), weight)
    return with_bias(y, bias).reshape(*x.shape[:-1], weight.shape[0])
