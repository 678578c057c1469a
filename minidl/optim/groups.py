"""An optimiser's parameter groups, and their learning rates."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from minidl.core.conversion import operands
from minidl.core.device import Device
from minidl.core.dispatch import untaped
from minidl.core.tensor import Tensor, Variable
from minidl.core.trace import tracing
from minidl.ir.dtypes import FLOAT64
from minidl.support.arguments import real
from minidl.support.errors import ArgumentError, ShapeError

Schedule = Callable[[Tensor], Any]  # From the number of steps taken, as a float64 tensor, to the learning rate.


class Rate:
    """A learning rate: a Variable, so that changing it needs no new trace, or a schedule."""

    def __init__(self, lr: float | Schedule, device: Device) -> None:
        self.variable = Variable(np.float64(0), trainable=False, device=device)
        self.schedule: Schedule | None = None
        self.set(lr, device)

    def get(self, device: Device) -> Any:
        """Return the schedule or the number. `device` is where the weights are."""
        if self.schedule is None and (trace := tracing.get()):
            return trace.as_float(Tensor._traced(trace, trace.read(self.variable.to_device(device)), None, number=True))
        return self.schedule or self.variable.item()

    def set(self, lr: float | Tensor | Schedule, device: Device) -> None:
        """Take a new value. `device` is where the weights are."""
        if isinstance(lr, type):
            raise ArgumentError(f"lr is a number or a schedule, but got a class. Make one with {lr.__name__}(...).")
        schedule = lr if callable(lr) else None
        if schedule is None:
            if isinstance(lr, Tensor) and lr._device is not None:
                self.variable.to_device(lr._device)
            elif tracing.get() is not None:
                self.variable.to_device(device)
            with untaped():
                self.variable.assign(lr if isinstance(lr, Tensor) else real("lr", lr))
        if schedule is not self.schedule:
            self.schedule = schedule

    def now(self, steps: Variable) -> Any:
        """Return the rate after these steps as a number or, while a function is traced, what stands for one."""
        if self.schedule is None:
            return self.get(steps.device)
        with untaped():
            return self.at(steps) if tracing.get() else self.at(steps).item()

    def at(self, steps: Variable) -> Tensor:
        if self.schedule is None:
            return self.variable.to_device(steps.device)
        count = steps.astype(FLOAT64)
        rate = operands(count, self.schedule(count))[1]
        if rate.shape:
            raise ShapeError(f"a schedule gives one number for each step, but this one gave shape {rate.shape}.")
        return rate


def listed_variables(params: Any) -> tuple[Variable, ...]:
    """Each Variable once, in the order given. Those of a set come in the order they were made, in every process."""
    is_list = hasattr(params, "__iter__") and not isinstance(params, Tensor)
    variables = list(params) if is_list else [params]
    if not all(isinstance(variable, Variable) for variable in variables):
        raise ArgumentError("an optimiser updates Variables only. Pass model.parameters().")
    if isinstance(params, set | frozenset):
        variables.sort(key=lambda variable: variable._id)
    return tuple(dict.fromkeys(variables))


class Group:
    """Variables that share their options. An option that the group has not been given is the optimiser's."""

    def __init__(self, variables: tuple[Variable, ...], device: Device) -> None:
        self.variables = variables
        self.own_options: dict[str, Any] = {}
        self.own_rate, self.has_own_rate = Rate(0, device), False
