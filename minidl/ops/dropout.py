"""Dropout. No mask is kept, as the gradient draws it again."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from minidl.core.conversion import operands
from minidl.core.device import Device
from minidl.core.dispatch import apply, untaped
from minidl.core.elementwise import compute
from minidl.core.op import Op
from minidl.core.random import next_draw
from minidl.core.tensor import Tensor
from minidl.ir import expr
from minidl.ir.dtypes import require_floats
from minidl.ir.spec import Spec
from minidl.ops.random import Uniform
from minidl.support.arguments import flag, real
from minidl.support.ranks import place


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


def dropout(x: Any, p: float = 0.5, training: bool = True) -> Tensor:
    """Zero each value with probability `p`, and scale the rest so that the expected value stays, if `training`."""
    (tensor,), p = operands(x), real("p", p, most=1) * flag("training", training)
    require_floats("dropout", tensor.dtype)
    return apply(Dropout(p), tensor, *dropout_draw(tensor._device))[0] if p else tensor
