"""Random tensors and dropout."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from minidl.core.conversion import operands
from minidl.core.device import Device
from minidl.core.dispatch import apply, untaped
from minidl.core.elementwise import compute
from minidl.core.op import Op
from minidl.core.random import next_draw
from minidl.core.tensor import Tensor
from minidl.ir import expr
from minidl.ir.dtypes import FLOAT32, FLOATS, DType, as_dtype, require_floats, widened
from minidl.ir.spec import Shape, Spec
from minidl.ops.creation import home_of
from minidl.support.arguments import real, sizes
from minidl.support.errors import DTypeError
from minidl.support.ranks import place


@dataclass(frozen=True)
class Uniform(Op):
    """Multiples of 2⁻²⁴ in [0, 1), from the seed and the number of the draw.

    The element at row-major position i is the top 24 bits of word i % 4 of Philox-4x32-10, keyed by the seed, at the
    counter (i // 4, draw).
    """

    family = "random"
    shape: Shape

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        return (Spec(self.shape, FLOAT32),)


def uniform_draw(shape: int | Sequence[int], home: Device | None) -> Tensor:
    """Return a new draw of `Uniform`."""
    op = Uniform(sizes("a shape", shape))
    with untaped():
        return apply(op, *next_draw(home), device=home)[0]


def _float_type(dtype: Any) -> DType:
    if as_dtype(dtype) not in FLOATS:
        raise DTypeError(f"random tensors hold floats, but got dtype {dtype}. For integers, use ops.random_integers.")
    return as_dtype(dtype)


def _gap(y: expr.Expr, dtype: DType) -> expr.Expr:
    """A step from `y` that rounds to its neighbour in `dtype`: a little over half a unit in the last place."""
    limits = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
    half_unit = float(limits.eps) / 2
    least = max(float(limits.smallest_subnormal), float(np.finfo(y.dtype).tiny))
    return expr.call("maximum", expr.call("abs", y) * (half_unit * (1 + 2 * half_unit)), least)


def random_uniform(
    shape: int | Sequence[int],
    low: float = 0.0,
    high: float = 1.0,
    *,
    dtype: Any = "float32",
    device: str | Device | None = None,
    like: Any = None,
) -> Tensor:
    """Uniform values from `low` up to, but not including, `high`, on `device`, that of `like`, or else the CPU."""
    dtype = _float_type(dtype)

    def scaled(u: expr.Expr, low: expr.Expr, high: expr.Expr) -> expr.Expr:
        y = (low + u * (high - low)).cast(dtype)  # This rounding may reach `high`, or pass `low`.
        gap = _gap(y, dtype)
        return expr.where(low < high, expr.where(y >= high, y - gap, expr.where(y < low, y + gap, y)), y)

    return compute(scaled, uniform_draw(shape, home_of(device, like)).astype(widened(dtype)), low, high, dtype=dtype)


def random_normal(
    shape: int | Sequence[int],
    mean: float = 0.0,
    std: float = 1.0,
    *,
    dtype: Any = "float32",
    device: str | Device | None = None,
    like: Any = None,
) -> Tensor:
    """Normal values, on `device`, that of `like`, or else the CPU."""

    def box_muller(u: expr.Expr, v: expr.Expr, mean: expr.Expr, std: expr.Expr) -> expr.Expr:
        return mean + std * expr.call("sqrt", -2 * expr.call("log", 1 - u)) * expr.call("cos", 2 * math.pi * v)

    dtype, home = _float_type(dtype), home_of(device, like)
    return compute(box_muller, uniform_draw(shape, home), uniform_draw(shape, home), mean, std, dtype=dtype)


def dropout_draw(device: Device | None) -> tuple[Tensor, Tensor]:
    """Return the seed and the number of a new draw for dropout. Each rank has other samples, and so its own masks."""
    seed, draw = next_draw(device)
    return seed, draw + (place().rank << 44) if place().rank else draw


def dropout_by_draw(x: Tensor, p: float, seed: Tensor, draw: Tensor) -> Tensor:
    """Return `x` after dropout with the mask of a given draw."""
    with untaped():
        stays = apply(Uniform(x.shape), seed, draw, device=x._device)[0] >= p
    return compute(lambda stays, x, scale: expr.where(stays, x * scale, 0), stays, x, 1 / (1 - p) if p < 1 else 0.0)


@dataclass(frozen=True)
class Dropout(Op):
    """From (x, seed, draw) to `x` after dropout. Its gradient draws the mask again."""

    family = "random"
    p: float

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        return (Spec(inputs[0].shape, inputs[0].dtype),)

    def decompose(self, *inputs: Tensor) -> Sequence[Tensor]:
        x, seed, draw = inputs
        return [dropout_by_draw(x, self.p, seed, draw)]

    def saves(self, *inputs: Spec) -> Sequence[int]:
        return (1, 2)

    def mixed_axes(self, position: int, *inputs: Spec) -> tuple[int, ...] | None:
        return ()


def dropout(x: Any, p: float = 0.5) -> Tensor:
    """Zero each value with probability `p`, and scale the rest so that the expected value stays."""
    (tensor,), p = operands(x), real("p", p, most=1)
    require_floats("dropout", tensor.dtype)
    return apply(Dropout(p), tensor, *dropout_draw(tensor._device))[0] if p else tensor
