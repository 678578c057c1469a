"""An average of a model's weights over the steps of training."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np

from minidl.core.dispatch import untaped
from minidl.core.elementwise import compute
from minidl.core.fusing import fused
from minidl.core.tensor import Tensor, Variable
from minidl.ir import expr
from minidl.ir.dtypes import FLOAT32, FLOAT64, FLOATS, HALVES, INT64
from minidl.layers import Layer
from minidl.support.arguments import real
from minidl.support.containers import unwrapped
from minidl.support.errors import ArgumentError
from minidl.support.interrupts import uninterrupted


class WeightAverage(Layer):
    """A frozen copy of a model, in eval mode, whose weights and statistics are a running mean of the model's.

    Call `update(model)` after each step, compiled or not. Each earlier step counts `decay` times as much as the next,
    so `decay=1` is their plain mean, and the initial weights count for nothing. The copy is the attribute `model`. It
    keeps 16-bit weights in float32, where small changes add up.
    """

    def __init__(self, model: Layer, decay: float = 0.999) -> None:
        super().__init__()
        if not isinstance(model, Layer):
            raise ArgumentError(f"WeightAverage takes a layer, but got {type(model).__name__}.")
        self.decay = real("decay", decay, most=1)
        variables = model.variables()
        if not variables:
            raise ArgumentError("this model has no Variables to average.")
        self.model: Layer = copy.deepcopy(unwrapped(model))
        if any(variable.dtype in HALVES for variable in variables):
            self.model.as_type(FLOAT32)
        self.updates = Variable(np.zeros((), INT64), trainable=False, device=variables[0].device)
        self.freeze().eval()

    def forward(self, *inputs: Any, **options: Any) -> Any:
        return self.model(*inputs, **options)

    def update(self, model: Layer) -> None:
        """Take the model's present values into the mean, and follow it to its device."""
        means, values = (list(each._unnamed_variables()) for each in (self.model, model))
        if [x.shape for x in means] != [x.shape for x in values]:
            raise ArgumentError(
                "this model's Variables are not those of the model that the average was made from. "
                "Make the average once every layer has been used."
            )
        if means[0].device is not values[0].device:
            self.to_device(values[0].device)
        with untaped(), uninterrupted():
            _update(means, values, self.updates, self.decay if self.decay < 1 else None)


@fused
def _update(means: Sequence[Variable], values: Sequence[Variable], updates: Variable, decay: float | None) -> None:
    count = (updates + 1).astype(FLOAT64)
    share = 1 / count if decay is None else (1 - decay) / (1 - decay**count)  # Of the new value, among all so far.
    for mean, value in zip(means, values, strict=True):
        _move(mean, value, share)
    updates.assign(updates + 1)


@fused
def _move(mean: Variable, value: Variable, share: Tensor) -> None:
    def moved(old: expr.Expr, new: expr.Expr, share: expr.Expr) -> expr.Expr:
        return expr.where(old.equals(new) | share.equals(1), new, old + (new - old) * share)  # A mask holds infinities.

    is_float = mean.dtype in FLOATS
    mean.assign(compute(moved, mean, value, share.astype(mean.dtype)) if is_float else value)
