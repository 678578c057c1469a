"""What is done to gradients between the Tape and the optimiser: clipping and accumulation."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from minidl.core import expr
from minidl.core.dispatch import untaped
from minidl.core.elementwise import compute
from minidl.core.errors import ArgumentError, StateError
from minidl.core.loss_scale import balanced_sum
from minidl.core.spec import INT64, widened
from minidl.core.tensor import Tensor, Variable
from minidl.optim.optimizer import SlotOwner, gradient_for


def _checked(what: str, grads: Any) -> dict[Tensor, Tensor]:
    if not isinstance(grads, Mapping) or not grads or not all(isinstance(x, Tensor) for x in grads):
        raise ArgumentError(f"{what} takes the dict that tape.gradients returns, but got {grads!r:.80}.")
    return {x: gradient_for(x, gradient) for x, gradient in grads.items()}


def global_norm(grads: Mapping[Any, Any]) -> Tensor:
    """The length of all the gradients taken as one vector."""
    with untaped():
        gradients = _checked("global_norm", grads).values()
        squares = [compute(lambda g: g * g, g, dtype=widened(g.dtype)).sum() for g in gradients]
        return compute(lambda total: expr.call("sqrt", total), balanced_sum(squares))


def clip_by_global_norm(grads: Mapping[Any, Any], max_norm: float | Tensor) -> dict[Tensor, Tensor]:
    """The gradients, all scaled by one factor if their `global_norm` is above `max_norm`."""
    gradients = _checked("clip_by_global_norm", grads)
    if not isinstance(max_norm, Tensor) and not (
        isinstance(max_norm, int | float | np.number) and 0 <= max_norm <= math.inf
    ):
        raise ArgumentError(f"max_norm must be a number of at least 0, but got {max_norm!r}.")
    with untaped():
        factor = compute(lambda norm, most: expr.call("minimum", most / (norm + 1e-6), 1), global_norm(grads), max_norm)
        return {x: compute(lambda g, f: g * f, g, factor, dtype=g.dtype) for x, g in gradients.items()}


class Accumulator(SlotOwner):
    """Averages the gradients of several small batches, so that one update stands for a large one.

    `add` each batch's gradients, and give the optimiser `take()` after the last. In a compiled step, let a bool
    argument say which batch that is: each value is traced once.
    """

    def __init__(self) -> None:
        self._variables: dict[Variable, None] = {}
        self._count = Variable(np.zeros((), INT64), trainable=False)

    def add(self, grads: Mapping[Any, Any]) -> None:
        """Add one batch's gradients. A Variable that has none counts as having zeros."""
        gradients = {x: g for x, g in _checked("add", grads).items() if isinstance(x, Variable)}
        if len(gradients) < len(grads):
            raise ArgumentError("an Accumulator keeps the gradients of Variables only. Leave out those of inputs.")
        self._count.to_device(next(iter(gradients)).device)
        with untaped():
            for x, gradient in gradients.items():
                if x not in self._variables:  # as optimiser state, the sum moves along with its Variable
                    zeros = np.zeros(x.shape, widened(x.dtype))
                    x._slots[self], self._variables[x] = {"sum": Variable(zeros, False, device=x.device)}, None
                x._slots[self]["sum"].assign(x._slots[self]["sum"] + gradient)
            self._count.assign(self._count + 1)

    def take(self) -> dict[Tensor, Tensor]:
        """The mean of the gradients added since the last call, for each Variable that ever had one."""
        if not self._variables:
            raise StateError("this Accumulator has nothing to take. Call add with some gradients first.")
        self._count.to_device(next(iter(self._variables)).device)
        means: dict[Tensor, Tensor] = {}
        with untaped():
            for x in self._variables:
                total = x._slots[self]["sum"]
                means[x] = compute(lambda total, n: total / expr.call("maximum", n, 1), total, self._count)
                total.assign(0)
            self._count.assign(0)
        return means
