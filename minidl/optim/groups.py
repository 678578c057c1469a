"""An optimiser's parameter groups, and their learning rates."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from minidl.core.conversion import operands
from minidl.core.device import Device
from minidl.core.dispatch import untaped
from minidl.core.tensor import Tensor, Variable
from minidl.core.trace import tracing
from minidl.ir.dtypes import FLOAT64
from minidl.support.arguments import real
from minidl.support.errors import ArgumentError, ShapeError

if TYPE_CHECKING:
    from minidl.optim.optimizer import Optimizer

Schedule = Callable[[Tensor], Any]  # from the number of steps taken, as a float64 tensor, to the learning rate


class Rate:
    """A learning rate: a Variable, so that changing it needs no new trace, or a schedule."""

    def __init__(self, lr: float | Schedule, device: Device) -> None:
        self.variable = Variable(np.float64(0), trainable=False, device=device)
        self.schedule: Schedule | None = None
        self.set(lr, device)

    def get(self) -> Any:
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

    def rate_in(self, optimizer: Optimizer) -> Rate:
        return self.own_rate if self.has_own_rate else optimizer._rate

    def options_in(self, optimizer: Optimizer) -> dict[str, Any]:
        return {name: getattr(optimizer, name) for name in optimizer._checks} | self.own_options

    def override(self, optimizer: Optimizer, name: str, value: Any) -> None:
        """Give the group an option, or a rate, of its own."""
        if name == "lr":
            self.own_rate.set(value, optimizer._device)
            self.has_own_rate = True
        elif name in optimizer._checks:
            self.own_options[name] = optimizer._checks[name](value)
        else:
            known = ", ".join(["lr", *optimizer._checks])
            raise ArgumentError(f"a group of {type(optimizer).__name__} has the options {known}, but got {name}.")


class ParameterGroup(Mapping[str, Any]):
    """A group as users read and set it: a dict of "params", "lr", "momentum" and so on."""

    def __init__(self, optimizer: Optimizer, group: Group) -> None:
        self._optimizer, self._group = optimizer, group

    def __setitem__(self, name: str, value: Any) -> None:
        optimizer, group = self._optimizer, self._group
        inherited = not group.has_own_rate if name == "lr" else name in optimizer._checks.keys() - group.own_options
        if inherited and len(optimizer._groups) == 1:  # The only group's options stay the optimiser's.
            setattr(optimizer, name, value)
        else:
            group.override(optimizer, name, value)

    def __getitem__(self, name: str) -> Any:
        optimizer, group = self._optimizer, self._group
        if name == "params":
            return list(group.variables)
        return group.rate_in(optimizer).get() if name == "lr" else group.options_in(optimizer)[name]

    def __iter__(self) -> Iterator[str]:
        return iter(["params", "lr", *self._optimizer._checks])

    def __len__(self) -> int:
        return 2 + len(self._optimizer._checks)

    def __repr__(self) -> str:
        return repr({**self, "params": f"{len(self._group.variables)} Variables"})
