"""Dynamic loss scaling, which keeps fp16 gradients from rounding to zero.

Each model has a scale of its own, which its Variables share from their first fp16 backward pass on.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from minidl.core.alarms import ring
from minidl.core.device import Device
from minidl.core.dispatch import untraced
from minidl.core.elementwise import compute, convert, primitive
from minidl.core.fusing import fused
from minidl.core.shapes import snapshot
from minidl.core.sum_of_squares import sum_of_squares
from minidl.core.tensor import Tensor, Variable
from minidl.ir import expr
from minidl.support.ranks import place

INITIAL_SCALE, LARGEST_SCALE = 2.0**16, 2.0**24
STEPS_TO_DOUBLE = 2000


@fused
def any_not_finite(tensors: Sequence[Tensor]) -> Tensor:
    return compute(lambda total: ~expr.is_finite(total), sum_of_squares(tensors))


class _Journal(NamedTuple):
    """A Variable's value when the present optimiser step began, and after the step's latest backward pass.

    If the Variable no longer has the second, something else has assigned to it, and the first is out of date.
    """

    start: Variable
    latest: Variable

    @classmethod
    def of(cls, variable: Variable) -> _Journal:
        if cls not in variable._slots:  # As slots, they move with the Variable.
            with untraced():
                zeros = variable._spec.zeros()
                variable._slots[cls] = {name: Variable(zeros, False, device=variable.device) for name in cls._fields}
        return cls(**variable._slots[cls])

    def start_for(self, value: Tensor) -> Tensor:
        """Return the value that the Variable had when the step began, given the one that it has now."""
        return compute(lambda now, latest, start: expr.where(now.equals(latest), start, now), value, *self[::-1])

    def write(self, start: Tensor, latest: Tensor) -> None:
        self.start.assign(start)
        self.latest.assign(latest)


@fused
def _remember(changes: Sequence[tuple[Variable, _Journal, Tensor]]) -> None:
    """Note that a backward pass, or its forward pass, has changed each Variable from the value that comes with it."""
    for variable, journal, before in changes:
        journal.write(journal.start_for(before), variable)


@fused
def _settle(
    journals: Sequence[tuple[Variable, _Journal]],
    skipped: Tensor,
    undone: Callable[[expr.Expr], expr.Expr],
) -> None:
    """End a step. If it is skipped, each Variable takes `undone` of the value that it had when the step began."""
    for variable, journal in journals:
        terms = skipped.to_device(variable.device), journal.start_for(variable), variable
        value = compute(lambda skipped, start, now: expr.where(skipped, undone(start), now), *terms)
        variable.assign(value)
        journal.write(value, value)


@fused
def restore_if(overflowed: Tensor, olds: Sequence[tuple[Variable, Tensor]]) -> None:
    """Give each Variable the value that comes with it, if a backward pass has overflowed."""
    for variable, old in olds:
        variable.assign(compute(expr.where, overflowed.to_device(variable.device), old, variable))


@fused
def _divided(gradients: Sequence[Tensor], scale: Tensor) -> list[Tensor]:
    return [compute(lambda g, scale: g / scale, g, scale, dtype=g.dtype) for g in gradients]


class LossScale:
    """Halves after a backward pass that overflowed, and doubles after a long run of good ones."""

    def __init__(self, device: Device) -> None:
        with untraced():
            self.scale = Variable(np.float32(INITIAL_SCALE), trainable=False, device=device)
            self.good_steps = Variable(np.int32(0), trainable=False, device=device)
        self.statistics: tuple[Variable, ...] = ()  # Those that its model's forward passes have assigned to.

    def settle_with_ranks(self, skipped: Tensor) -> None:
        """End a step of several ranks. If it is skipped, each halves its scale once, whichever overflowed."""
        _settle([(self.scale, _Journal.of(self.scale))], skipped, _halved)
        self.good_steps.assign(compute(expr.where, skipped, 0, self.good_steps))

    def update(self, used: Tensor, overflowed: Tensor) -> None:
        """Learn from a backward pass at the scale `used`. A good pass at less than its own scale proves nothing."""
        _update_scale(self.scale, self.good_steps, used, overflowed)


@fused
def _update_scale(scale: Variable, good_steps: Variable, used: Tensor, overflowed: Tensor) -> None:
    counted = good_steps + (used == scale).astype(good_steps.dtype)
    in_a_row = compute(lambda bad, steps: expr.where(bad, 0, steps), overflowed, counted)
    scale.assign(compute(_next_scale, scale, used, overflowed, in_a_row))
    good_steps.assign(in_a_row % STEPS_TO_DOUBLE)


def settle_statistics(parameters: Iterable[Variable], skipped: Tensor) -> None:
    """End an optimiser step. If it is skipped, undo what all its batches did to the statistics of its models."""
    scales = dict.fromkeys(x._loss_scale for x in parameters)
    statistics = dict.fromkeys(x for scale in scales for x in scale.statistics)
    _settle([(x, _Journal.of(x)) for x in statistics], skipped, _unchanged)


def _unchanged(statistic: expr.Expr) -> expr.Expr:
    return statistic


def _halved(scale: expr.Expr) -> expr.Expr:
    return expr.call("maximum", scale * 0.5, 1)


def _next_scale(scale: expr.Expr, used: expr.Expr, overflowed: expr.Expr, good_steps: expr.Expr) -> expr.Expr:
    grown = expr.where(good_steps.equals(STEPS_TO_DOUBLE) & (scale < LARGEST_SCALE), scale * 2, scale)
    return expr.where(overflowed, _halved(used), grown)


_of_no_model = functools.cache(LossScale)  # By device, for functions that have no parameters.


def join_scale(scale: LossScale | None, x: Variable, device: Device) -> LossScale:
    """Return a Variable's loss scale. If it has none, it gets the one given, or else a new one."""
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
        by_model[model] = join_scale(by_model.get(model), x, device)
        scales[by_model[model]] = None
    return list(scales) or [_of_no_model(device)]


class ScaledBackward:
    """One backward pass in fp16. Through several models it runs at the least of their scales."""

    def __init__(self, models: Mapping[Variable, Hashable], device: Device) -> None:
        self._scales, self._has_model = _scales_of(models, device), bool(models)
        for each in self._scales:
            each.scale.to_device(device)
            each.good_steps.to_device(device)
        self._used = snapshot(self._scales[0].scale)  # A second derivative reads it after the scale has moved on.
        for each in self._scales[1:]:
            self._used = primitive("minimum", self._used, snapshot(each.scale))

    def remember(self, statistics: Mapping[Variable, Tensor]) -> None:
        """Keep the statistics' values from before the forward pass, in case another batch or rank overflows."""
        if not self._has_model:
            return
        _remember([(x, _Journal.of(x), before) for x, before in statistics.items()])
        for each in self._scales:
            if not statistics.keys() <= set(each.statistics):
                each.statistics = tuple(dict.fromkeys([*each.statistics, *statistics]))

    def scaled(self, seed: Tensor) -> Tensor:
        return compute(lambda g, scale: g * scale, seed, self._used, dtype=seed.dtype)

    def unscaled(self, gradients: Mapping[Tensor, Tensor]) -> dict[Tensor, Tensor]:
        return dict(zip(gradients, _divided(list(gradients.values()), self._used), strict=True))

    def learn_from(self, gradients: Mapping[Tensor, Tensor]) -> Tensor:
        """Return whether any of the true gradients overflowed. Each model's scale follows its own gradients."""
        by_scale: dict[LossScale, list[Tensor]] = defaultdict(list)
        for x, gradient in gradients.items():
            own = x._loss_scale if isinstance(x, Variable) else None
            for each in [own] if own is not None and own in self._scales else self._scales:
                by_scale[each].append(gradient)
        overflows = {each: any_not_finite(found) for each, found in by_scale.items()}
        for each, overflowed in overflows.items():
            before = convert(each.scale, each.scale.dtype) if place().size > 1 else None
            each.update(self._used, overflowed)
            if before is not None:
                _remember([(each.scale, _Journal.of(each.scale), before)])
        return functools.reduce(Tensor.__or__, overflows.values())
