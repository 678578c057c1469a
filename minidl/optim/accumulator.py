"""Averaging the gradients of several batches."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from minidl.core.alarms import ring
from minidl.core.dispatch import untaped, untraced
from minidl.core.elementwise import compute
from minidl.core.fusing import fused
from minidl.core.tensor import Tensor, Variable
from minidl.core.trace import tracing
from minidl.ir import expr
from minidl.ir.dtypes import BOOL, widened
from minidl.ir.spec import Spec
from minidl.optim.gradients import checked_gradients
from minidl.optim.slots import SlotOwner
from minidl.support.arguments import real
from minidl.support.errors import ArgumentError, StateError
from minidl.support.interrupts import uninterrupted

Slots = dict[str, Variable]


class Accumulator(SlotOwner):
    """Averages the gradients of several small batches, so that one update stands for a large one.

    `add` each batch's gradients, and give the optimiser `take()` after the last. In a compiled step, let a bool
    argument say which batch that is: each value is traced once.
    """

    def __init__(self) -> None:
        self._variables: dict[Variable, None] = {}
        self._set_at: dict[int, int] = {}  # The version at which a plain call set each "added" flag, by its number.
        self._count = Variable(np.float64(0), trainable=False)

    def add(self, grads: Mapping[Any, Any], count: float | Tensor = 1) -> None:
        """Add the mean gradients of a batch of `count` samples. A Variable that has none counts as having zeros."""
        gradients = {x: g for x, g in checked_gradients("add", grads).items() if isinstance(x, Variable)}
        if len(gradients) < len(grads):
            raise ArgumentError("an Accumulator keeps the gradients of Variables only. Leave out those of inputs.")
        if isinstance(count, Tensor) and count.shape:
            raise ArgumentError(f"count is one number, but got shape {count.shape}.")
        count = count if isinstance(count, Tensor) else real("count", count)
        self._count.to_device(next(iter(gradients)).device)
        with untaped(), uninterrupted():
            _add_all([(self._slots_of(x), gradient) for x, gradient in gradients.items()], self._count, count)
        if tracing.get() is None:
            self._note_added(gradients)
        self._added_in_this_trace().update(gradients)

    def take(self) -> dict[Tensor, Tensor]:
        """The mean of the gradients added since the last call, weighted by their counts.

        A Variable that got none is left out, so that the optimiser leaves it alone. A compiled function, whose
        result has fixed keys, gives it zeros that minidl's optimisers pass over.
        """
        if not self._variables:
            raise StateError("this Accumulator has nothing to take. Call add with some gradients first.")
        self._count.to_device(next(iter(self._variables)).device)
        if trace := tracing.get():
            given, certain = list(self._variables), self._added_in_this_trace()
            for x in given if len(certain) < len(given) else ():
                x._may_be_idle = True
                ring(x)
            certain.clear()
        else:
            given = list(filter(self._was_added, self._variables))
        with untaped(), uninterrupted():
            sums, slots = [x._slots[self]["sum"] for x in given], [x._slots[self] for x in self._variables]
            return dict(zip(given, _take_all(sums, slots, self._count, trace is not None), strict=True))

    def _note_added(self, variables: Iterable[Variable]) -> None:
        flags = [x._slots[self]["added"] for x in variables]
        self._set_at |= {flag._id: flag._version for flag in flags}

    def _was_added(self, x: Variable) -> bool:
        """Whether a Variable has had a gradient since the last `take`. Only compiled calls make it ask the GPU."""
        flag = x._slots[self]["added"]
        return self._set_at.get(flag._id) == flag._version or bool(flag.item())

    def _slots_of(self, x: Variable) -> Slots:
        """A Variable's sum, whether it has been added to, and whether the latest `take` gave zeros for want of that."""
        if self not in x._slots:
            specs = {"sum": x._spec._replace(dtype=widened(x.dtype)), "added": Spec((), BOOL), "idle": Spec((), BOOL)}
            with untraced():
                x._slots[self] = {name: Variable._zeros(spec, x.device) for name, spec in specs.items()}
        self._variables[x] = None
        return x._slots[self]

    def _added_in_this_trace(self) -> set[Variable]:
        """The Variables that every replay adds to. Usually those are all, and the optimiser need check none."""
        trace = tracing.get()
        return set() if trace is None else trace.records.setdefault(id(self), set())


@fused
def _add_one(slots: Slots, gradient: Tensor, count: float | Tensor) -> None:
    slots["sum"].assign(compute(_plus_weighted, slots["sum"], gradient, count))
    slots["added"].assign(True)


@fused
def _add_all(parts: Sequence[tuple[Slots, Tensor]], total_count: Variable, count: float | Tensor) -> None:
    new_count = total_count + count
    for slots, gradient in parts:
        _add_one(slots, gradient, count)
    total_count.assign(new_count)


@fused
def _take_all(sums: Sequence[Variable], all_slots: Sequence[Slots], count: Variable, marks_idle: bool) -> list[Tensor]:
    """Return the means of these sums, and start afresh."""
    divisor = compute(lambda n: expr.where(n > 0, n, 1), count)
    means = [total / divisor.astype(total.dtype) for total in sums]
    for slots in all_slots:
        slots["idle"].assign(~slots["added"] if marks_idle else False)
        slots["added"].assign(False)
        slots["sum"].assign(0)
    count.assign(0)
    return means


def _plus_weighted(total: expr.Expr, gradient: expr.Expr, count: expr.Expr) -> expr.Expr:
    return total + expr.where(count.equals(0), 0, gradient * count)  # A mean over no samples may be anything.
