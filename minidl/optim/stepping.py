"""Applying an update rule to all of an optimiser's Variables: as a few launches, and wholly or not at all."""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from minidl.core import nans, weight_casts
from minidl.core.elementwise import compute
from minidl.core.fusing import fused
from minidl.core.loss_scale import any_not_finite, settle_statistics
from minidl.core.settings import current_scope
from minidl.core.shapes import snapshot
from minidl.core.tensor import Tensor, Variable
from minidl.core.trace import tracing, unobserved
from minidl.ir import expr
from minidl.ir.dtypes import widened
from minidl.support.errors import ArgumentError, ShapeError
from minidl.support.interrupts import uninterrupted

Update = tuple[Tensor, dict[str, Tensor]]  # A weight's new value, and those of its slots.
Rule = Callable[..., Update]
Writes = list[tuple[Variable, Tensor]]
Part = tuple[Variable, Tensor, dict[str, Variable], list[Variable]]  # A weight, its gradient, slots and `idle_flags`.
GroupStep = tuple[Tensor, dict[str, Any], list[Part]]  # A group's rate, options and parts.

MASTER = "master"  # The slot that holds a 16-bit weight in float32, where small updates add up.


def take_step(rule: Rule, steps: Variable, groups: Sequence[GroupStep], scaled: Mapping[Variable, Tensor]) -> None:
    """Update the groups and count the step, unless one of the `scaled` gradients, from fp16, has overflowed."""
    if rule.__module__.startswith("minidl."):
        update = functools.partial(_update_all, rule, groups)
    else:  # A user's rule may read anything, or fail, so it runs at every step, and before any write.
        writes = [each for lr, options, parts in groups for part in parts for each in _writes(rule, lr, options, part)]
        update = functools.partial(_commit, writes)
    with unobserved():
        skipped = any_not_finite(list(scaled.values())) if scaled else None
        with uninterrupted():
            update(skipped)
            _count(steps, skipped)
            if skipped is not None:
                settle_statistics(scaled, skipped)
    if tracing.get() is None:
        weights = [part[0] for _, _, parts in groups for part in parts]
        weight_casts.refresh(weights)
        if current_scope().settings.debug_nans:
            nans.check_update(weights)


def _writes(rule: Rule, lr: Tensor, options: Mapping[str, Any], part: Part) -> Writes:
    """Return the new values of a weight and its slots. They are computed in at least 32 bits."""
    weight, gradient, slots, idle = part
    dtype = widened(weight.dtype)
    gradient = gradient.astype(dtype)
    start = _unrounded(weight, slots[MASTER]) if MASTER in slots else weight
    new, state = _checked(rule(start, gradient, lr.astype(dtype), slots, **options), weight, slots)
    if MASTER in slots:
        state[MASTER] = new
    writes = [*((slots[name], value) for name, value in state.items()), (weight, new.astype(weight.dtype))]
    stands_for_none = functools.reduce(operator.or_, idle) & ((gradient != 0).sum() == 0) if idle else None
    return _unless(stands_for_none, writes)


def _checked(update: Any, weight: Variable, slots: Mapping[str, Variable]) -> Update:
    """Return what a rule gave, with a Variable as its present values, or raise before anything is written."""
    match update:
        case (Tensor() as new, Mapping() as state) if state.keys() <= slots.keys():
            for name, value, old in [("weight", new, weight), *((name, state[name], slots[name]) for name in state)]:
                if getattr(value, "shape", ()) != old.shape:
                    raise ShapeError(f"update gave another shape for the {name} than its {old.shape}.")
            return snapshot(new), {name: snapshot(value) for name, value in state.items()}
    raise ArgumentError(
        f"update returns the new weight and a dict with names from state_shapes, but gave {update!r:.200}."
    )


def _unrounded(weight: Variable, master: Variable) -> Tensor:
    """A 16-bit weight's master copy, wherever nothing but this optimiser has changed the weight since."""
    return compute(lambda w, master: expr.where(master.cast(weight.dtype).equals(w), master, w), weight, master)


def _unless(skipped: Tensor | None, writes: Writes) -> Writes:
    return writes if skipped is None else [(x, compute(expr.where, skipped, x, new)) for x, new in writes]


@fused
def _commit(writes: Writes, skipped: Tensor | None) -> None:
    for variable, value in _unless(skipped, writes):
        variable.assign(value)


@fused
def _update_one(rule: Rule, lr: Tensor, options: dict[str, Any], part: Part, skipped: Tensor | None) -> None:
    _commit(_writes(rule, lr, options, part), skipped)


@fused
def _update_all(rule: Rule, groups: Sequence[GroupStep], skipped: Tensor | None) -> None:
    for lr, options, parts in groups:
        for part in parts:
            _update_one(rule, lr, options, part, skipped)


@fused
def _count(steps: Variable, skipped: Tensor | None) -> None:
    _commit([(steps, steps + 1)], skipped)
