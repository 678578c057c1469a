"""Dynamic loss scaling, which keeps fp16 gradients from rounding to zero."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Mapping

import numpy as np

from minidl.core import expr
from minidl.core.device import Device
from minidl.core.dispatch import untraced
from minidl.core.elementwise import compute
from minidl.core.tensor import Tensor, Variable

INITIAL_SCALE, LARGEST_SCALE = 2.0**16, 2.0**24
STEPS_TO_DOUBLE = 2000


def balanced_sum(terms: list[Tensor]) -> Tensor:
    """In pairs, as a chain would be as deep as the model."""
    while len(terms) > 1:
        terms = [a + b for a, b in zip(terms[::2], terms[1::2], strict=False)] + terms[len(terms) & ~1 :]
    return terms[0]


def any_not_finite(tensors: Iterable[Tensor]) -> Tensor:
    return balanced_sum([compute(lambda x: ~(expr.call("abs", x) < math.inf), x).sum() for x in tensors]) > 0


class LossScale:
    """Halves after a backward pass that overflowed, and doubles after a long run of good ones."""

    def __init__(self, device: Device) -> None:
        self.scale = Variable(np.float32(INITIAL_SCALE), trainable=False, device=device)
        self.good_steps = Variable(np.int32(0), trainable=False, device=device)

    def scaled(self, seed: Tensor) -> Tensor:
        return compute(lambda g, scale: g * scale, seed, self.scale, dtype=seed.dtype)

    def unscaled(self, gradients: Mapping[Tensor, Tensor]) -> dict[Tensor, Tensor]:
        results = {x: compute(lambda g, scale: g / scale, g, self.scale, dtype=g.dtype) for x, g in gradients.items()}
        if results:
            overflowed = any_not_finite(results.values())
            good_steps = compute(lambda bad, steps: expr.where(bad, 0, steps + 1), overflowed, self.good_steps)
            self.scale.assign(compute(_next_scale, self.scale, overflowed, good_steps))
            self.good_steps.assign(good_steps % STEPS_TO_DOUBLE)
        return results


def _next_scale(scale: expr.Expr, overflowed: expr.Expr, good_steps: expr.Expr) -> expr.Expr:
    grown = expr.where(good_steps.equals(STEPS_TO_DOUBLE) & (scale < LARGEST_SCALE), scale * 2, scale)
    return expr.where(overflowed & (scale > 1), scale * 0.5, grown)


loss_scale_of = functools.cache(LossScale)


def follow(variables: Iterable[Variable], target: Device) -> None:
    """Give `target` the scale that these Variables, which are about to move there, have been trained with."""
    trained = (x.device for x in variables if (x._loss_scaled or x._slots) and x.device is not target)
    if source := next(trained, None):
        with untraced():
            for name, variable in vars(loss_scale_of(source)).items():
                getattr(loss_scale_of(target), name).assign(variable.numpy())


def assign_unless_overflowed(updates: Iterable[tuple[Variable, Tensor]], gradients: Mapping[Variable, Tensor]) -> None:
    """Make the updates, or none of them if a gradient that went through a loss scale is not finite."""
    scaled = [gradient for variable, gradient in gradients.items() if variable._loss_scaled]
    overflowed = any_not_finite(scaled) if scaled else None
    for variable, value in updates:
        variable.assign(value if overflowed is None else compute(expr.where, overflowed, variable, value))
