"""Dynamic loss scaling, which keeps fp16 gradients from rounding to zero.

Each model has a scale of its own, which its Variables share from their first fp16 backward pass on.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping

import numpy as np

from minidl.core.alarms import ring
from minidl.core.device import Device
from minidl.core.dispatch import untraced
from minidl.core.elementwise import compute, primitive
from minidl.core.tensor import Tensor, Variable
from minidl.ir import expr

INITIAL_SCALE, LARGEST_SCALE = 2.0**16, 2.0**24
STEPS_TO_DOUBLE = 2000


def balanced_sum(terms: list[Tensor]) -> Tensor:
    """The sum, taken in pairs, as a chain would be as deep as the model."""
    while len(terms) > 1:
        terms = [a + b for a, b in zip(terms[::2], terms[1::2], strict=False)] + terms[len(terms) & ~1 :]
    return terms[0]


def any_not_finite(tensors: Iterable[Tensor]) -> Tensor:
    return balanced_sum([compute(lambda x: ~expr.is_finite(x), x).sum() for x in tensors]) > 0


class LossScale:
    """Halves after a backward pass that overflowed, and doubles after a long run of good ones."""

    def __init__(self, device: Device) -> None:
        with untraced():
            self.scale = Variable(np.float32(INITIAL_SCALE), trainable=False, device=device)
            self.good_steps = Variable(np.int32(0), trainable=False, device=device)
        self._earlier: dict[Variable, tuple[Variable, Variable]] = {}  # Each value before this step, and if it is set.

    def remember(self, variable: Variable, value: Tensor) -> None:
        """Keep the value that a statistic, or the scale, had when this step began, for `settle`."""
        if variable not in self._earlier:
            with untraced():
                arrays = variable._spec.zeros(), np.False_
                earlier, is_set = (Variable(array, trainable=False, device=variable.device) for array in arrays)
            self._earlier[variable] = earlier, is_set
        earlier, is_set = (each.to_device(variable.device) for each in self._earlier[variable])
        earlier.assign(compute(expr.where, is_set, earlier, value))
        is_set.assign(True)

    def settle(self, skipped: Tensor) -> None:
        """End a step of several ranks. If it is skipped, each undoes it and halves its scale, whichever overflowed."""
        for variable, kept in self._earlier.items():
            earlier, is_set = (each.to_device(variable.device) for each in kept)
            undone = skipped.to_device(variable.device) & is_set
            before = compute(_halved, earlier) if variable is self.scale else earlier
            variable.assign(compute(expr.where, undone, before, variable))
            is_set.assign(False)
        self.good_steps.assign(compute(expr.where, skipped, 0, self.good_steps))

    def update(self, used: Tensor, overflowed: Tensor) -> None:
        """Learn from a backward pass at the scale `used`. A good pass at less than its own scale proves nothing."""
        counted = self.good_steps + (used == self.scale).astype(self.good_steps.dtype)
        good_steps = compute(lambda bad, steps: expr.where(bad, 0, steps), overflowed, counted)
        self.scale.assign(compute(_next_scale, self.scale, used, overflowed, good_steps))
        self.good_steps.assign(good_steps % STEPS_TO_DOUBLE)


def _halved(scale: expr.Expr) -> expr.Expr:
    return expr.call("maximum", scale * 0.5, 1)


def _next_scale(scale: expr.Expr, used: expr.Expr, overflowed: expr.Expr, good_steps: expr.Expr) -> expr.Expr:
    grown = expr.where(good_steps.equals(STEPS_TO_DOUBLE) & (scale < LARGEST_SCALE), scale * 2, scale)
    return expr.where(overflowed, _halved(used), grown)


_of_no_model = functools.cache(LossScale)  # By device, for functions that have no parameters.


def share(scale: LossScale | None, x: Variable, device: Device) -> LossScale:
    """A Variable's scale. If it has none, it gets the one given, or else a new one."""
    if x._loss_scale is None:
        x._loss_scale = scale or LossScale(device)
        ring(x)  # From now on its optimiser checks for overflows.
    own: LossScale = x._loss_scale
    return own


def _scales_of(models: Mapping[Variable, Hashable], device: Device) -> list[LossScale]:
    """The scales of these Variables, each of which is given with its model. One that has none gets its model's."""
    by_model = {model: x._loss_scale for x, model in models.items() if x._loss_scale is not None}
    scales: dict[LossScale, None] = {}
    for x, model in models.items():
        by_model[model] = share(by_model.get(model), x, device)
        scales[by_model[model]] = None
    return list(scales) or [_of_no_model(device)]


class ScaledBackward:
    """One backward pass in fp16. Through several models it runs at the least of their scales."""

    def __init__(self, models: Mapping[Variable, Hashable], device: Device) -> None:
        self._scales = _scales_of(models, device)
        for each in self._scales:
            each.scale.to_device(device)
            each.good_steps.to_device(device)
        self._used: Tensor = self._scales[0].scale
        for each in self._scales[1:]:
            self._used = primitive("minimum", self._used, each.scale)

    def remember(self, statistics: Mapping[Variable, Tensor]) -> None:
        """Keep the scales, and the statistics' values from before the forward pass, in case another rank overflows."""
        for each in self._scales:
            for variable, value in {**statistics, each.scale: each.scale}.items():
                each.remember(variable, value)

    def scaled(self, seed: Tensor) -> Tensor:
        return compute(lambda g, scale: g * scale, seed, self._used, dtype=seed.dtype)

    def unscaled(self, gradients: Mapping[Tensor, Tensor]) -> tuple[dict[Tensor, Tensor], Tensor]:
        """The true gradients, and whether any overflowed. Each model's scale follows its own gradients."""
        results = {x: compute(lambda g, scale: g / scale, g, self._used, dtype=g.dtype) for x, g in gradients.items()}
        by_scale: dict[LossScale, list[Tensor]] = defaultdict(list)
        for x, gradient in results.items():
            own = x._loss_scale if isinstance(x, Variable) else None
            for each in [own] if own is not None and own in self._scales else self._scales:
                by_scale[each].append(gradient)
        overflows = {each: any_not_finite(found) for each, found in by_scale.items()}
        for each, overflowed in overflows.items():
            each.update(self._used, overflowed)
        return results, functools.reduce(Tensor.__or__, overflows.values())
