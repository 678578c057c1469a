"""Checking gradients, and clipping them."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from minidl.core.conversion import operands
from minidl.core.elementwise import compute, primitive
from minidl.core.fusing import fused
from minidl.core.sum_of_squares import sum_of_squares
from minidl.core.tensor import Tensor
from minidl.ir import expr
from minidl.ir.dtypes import FLOAT32, FLOAT64, FLOATS
from minidl.support.errors import ArgumentError, ShapeError


def gradient_for(variable: Tensor, gradient: Any) -> Tensor:
    """Return a Variable's gradient as a tensor of floats on its device, or raise if it has another shape."""
    is_placed = type(gradient) is Tensor and gradient._device is variable._device is not None
    tensor = gradient if is_placed else operands(variable, gradient)[1]
    if tensor._spec.shape != variable._spec.shape:
        raise ShapeError(f"a Variable of shape {variable.shape} got a gradient of shape {tensor.shape}.")
    return tensor if tensor._spec.dtype in FLOATS else tensor.astype(variable.dtype)


def checked_gradients(what: str, grads: Any) -> dict[Tensor, Tensor]:
    if not isinstance(grads, Mapping) or not grads or not all(isinstance(x, Tensor) for x in grads):
        raise ArgumentError(f"{what} takes the dict that tape.gradients returns, but got {grads!r:.80}.")
    return {x: gradient_for(x, gradient) for x, gradient in grads.items()}


@fused
def _norm(gradients: Sequence[Tensor]) -> Tensor:
    """The length in float64, which holds the square of any narrower float. Its own are scaled to fit first."""
    unit: Tensor | float = 1.0
    if any(g.dtype == FLOAT64 and g.size for g in gradients):
        largest = functools.reduce(functools.partial(primitive, "maximum"), [abs(g).max() for g in gradients if g.size])
        unit = compute(lambda x: expr.where(expr.is_finite(x) & (x > 0), x, 1), largest)
        gradients = [g.astype(FLOAT64) / unit for g in gradients]
    return primitive("sqrt", sum_of_squares(gradients)) * unit


def global_norm(grads: Mapping[Any, Any]) -> Tensor:
    """The length of all the gradients taken as one vector, in at least 32 bits."""
    gradients = list(checked_gradients("global_norm", grads).values())
    return _norm(gradients).astype(FLOAT64 if any(g.dtype == FLOAT64 for g in gradients) else FLOAT32)


def _clipping_factor(norm: expr.Expr, most: expr.Expr) -> expr.Expr:
    """PyTorch adds 1e-6 to the norm. That margin shrinks here with a small bound, which it would swamp."""
    padded = norm + expr.call("minimum", most * 1e-5, 1e-6)
    return expr.where(padded <= most, 1, most / padded)


def clip_by_global_norm(grads: Mapping[Any, Any], max_norm: float | Tensor) -> dict[Tensor, Tensor]:
    """The gradients, all scaled by one factor if their `global_norm` is above `max_norm`."""
    gradients = checked_gradients("clip_by_global_norm", grads)
    is_number = isinstance(max_norm, int | float | np.number)
    if max_norm.shape if isinstance(max_norm, Tensor) else not (is_number and max_norm >= 0):
        raise ArgumentError(f"max_norm must be a number of at least 0, but got {max_norm!r}.")
    tensors = list(gradients.values())
    return dict(zip(gradients, _scaled(tensors, compute(_clipping_factor, _norm(tensors), max_norm)), strict=True))


@fused
def _scaled(gradients: Sequence[Tensor], factor: Tensor) -> list[Tensor]:
    """Fused apart from the norm, these come first in their graph, where like kernels share a launch."""
    return [compute(lambda g, factor: g * factor, g, factor, dtype=g.dtype) for g in gradients]
