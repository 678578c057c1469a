"""What every optimiser shares: parameter groups, the learning rate, and state that travels with each Variable."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, ClassVar, NamedTuple

import numpy as np

from minidl.core.arguments import real
from minidl.core.conversion import operands
from minidl.core.dispatch import untaped
from minidl.core.errors import ArgumentError, ShapeError
from minidl.core.graph import tracing
from minidl.core.loss_scale import assign_unless_overflowed
from minidl.core.spec import FLOAT64, Array, DType, Spec, widened
from minidl.core.state import as_arrays, require_match
from minidl.core.tensor import Tensor, Variable

Schedule = Callable[[Tensor], Any]  # from the number of steps taken, as a float64 tensor, to the learning rate
Params = Iterable[Variable] | Iterable[Mapping[str, Any]]

SCHEDULED = -1.0  # saved as the rate of a group that follows a schedule


class Rate:
    """A learning rate: a Variable, so that changing it needs no new trace, or a schedule."""

    def __init__(self, lr: float | Schedule) -> None:
        self.variable = Variable(np.float64(0), trainable=False)
        self.schedule: Schedule | None = None
        self.set(lr)

    def set(self, lr: float | Tensor | Schedule) -> None:
        if isinstance(lr, type):
            raise ArgumentError(f"lr is a number or a schedule, but got a class. Make one with {lr.__name__}(...).")
        schedule = lr if callable(lr) else None
        if schedule is None:
            if isinstance(lr, Tensor) and lr._device is not None:
                self.variable.to_device(lr._device)
            self.variable.assign(lr if isinstance(lr, Tensor) else real("lr", lr))
        self.schedule = schedule

    def at(self, steps: Variable) -> Tensor:
        if self.schedule is None:
            return self.variable.to_device(steps.device)
        count = steps.astype(FLOAT64)
        rate = operands(count, self.schedule(count))[1]
        if rate.shape:
            raise ShapeError(f"a schedule gives one number for each step, but this one gave shape {rate.shape}.")
        return rate


def gradient_for(variable: Tensor, gradient: Any) -> Tensor:
    _, tensor = operands(variable, gradient)
    if tensor.shape != variable.shape:
        raise ShapeError(f"a Variable of shape {variable.shape} got a gradient of shape {tensor.shape}.")
    return tensor


class Group(NamedTuple):
    variables: tuple[Variable, ...]
    rate: Rate
    options: dict[str, Any]  # those that differ from the optimiser's


class SlotOwner:
    """Keeps state in slots on its Variables, so that the state moves with them. A copy takes its slots along."""

    _variables: Collection[Variable]

    def __getstate__(self) -> Any:
        return vars(self), [(v, v._slots[self]) for v in self._variables if self in v._slots]

    def __setstate__(self, state: Any) -> None:
        vars(self).update(state[0])
        for variable, slots in state[1]:
            variable._slots[self] = slots


class Optimizer(SlotOwner):
    """The base of minidl's optimisers, which update Variables from their gradients. It is not for use on its own.

    `params` lists Variables, or groups as dicts such as `{"params": [...], "lr": 0.01, "weight_decay": 0}`. `lr` is a
    number or a schedule: a function, written in ops, from the number of steps taken to the rate. `lr` and the other
    options, such as `momentum`, are attributes that can be assigned between steps.
    """

    _checks: ClassVar[dict[str, Callable[[Any], Any]]]  # each option's name, and what validates it
    _variables: tuple[Variable, ...]

    def __init__(self, params: Params, lr: float | Schedule, **options: Any) -> None:
        if not hasattr(self, "_checks"):
            raise ArgumentError(
                "Optimizer has no update rule. Use SGD or Adam, or write your own with Variable.assign."
            )
        for name, value in options.items():
            setattr(self, name, value)
        self._rate = Rate(lr)
        if not isinstance(params, Iterable) or isinstance(params, Tensor):
            raise ArgumentError(
                f"an optimiser takes Variables, but got {type(params).__name__}. Try model.parameters()."
            )
        listed: list[Any] = list(params)
        grouped = listed and all(isinstance(item, Mapping) for item in listed)
        self._groups = tuple(self._group(dict(group)) for group in (listed if grouped else [{"params": listed}]))
        self._variables = tuple(variable for group in self._groups for variable in group.variables)
        if not self._variables or len(set(self._variables)) < len(self._variables):
            raise ArgumentError("an optimiser needs at least one Variable, and each in one group only.")
        self._steps = Variable(np.int64(0), trainable=False)
        for variable in (self._steps, self._rate.variable):
            variable.to_device(self._variables[0].device)

    def _group(self, options: dict[str, Any]) -> Group:
        variables = options.pop("params", None)
        listed = isinstance(variables, Iterable) and not isinstance(variables, Tensor)
        variables = list(variables) if listed else [variables]
        if not all(isinstance(variable, Variable) for variable in variables):
            raise ArgumentError("an optimiser updates Variables only. Pass model.parameters().")
        rate = Rate(options.pop("lr")) if "lr" in options else self._rate
        if unknown := options.keys() - self._checks.keys():
            known = ", ".join(["params", "lr", *self._checks])
            raise ArgumentError(
                f"a group of {type(self).__name__} takes {known}, but got {', '.join(sorted(map(str, unknown)))}."
            )
        checked = {name: self._checks[name](value) for name, value in options.items()}
        return Group(tuple(dict.fromkeys(variables)), rate, checked)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, self._checks[name](value) if name in self._checks else value)

    @property
    def lr(self) -> Any:
        """The rate or the schedule of every group that has none of its own."""
        return self._rate.schedule or self._rate.variable.item()

    @lr.setter
    def lr(self, lr: float | Tensor | Schedule) -> None:
        if tracing.get() is not None:
            self._rate.variable.to_device(self._variables[0].device)
        self._rate.set(lr)

    def step(self, grads: Mapping[Any, Any]) -> None:
        """Update each of this optimiser's trainable Variables that has a gradient, and advance the schedule once."""
        if not isinstance(grads, Mapping):
            raise ArgumentError(f"step takes a dict from Variables to gradients, but got {type(grads).__name__}.")
        own = {v: gradient_for(v, grads[v]) for v in self._variables if v in grads and v.trainable}
        if not own:
            raise ArgumentError(
                "none of the gradients belongs to a trainable Variable of this optimiser. "
                "Are they from another model, or is this one frozen?"
            )
        self._steps.to_device(next(iter(own)).device)
        with untaped():
            updates = [(self._steps, self._steps + 1)]
            for group in self._groups:
                options, rate = self._options(group), group.rate.at(self._steps)
                rates: dict[DType, Tensor] = {}
                for variable in (variable for variable in group.variables if variable in own):
                    dtype, slots = widened(variable.dtype), self._slots_of(variable, options)
                    if dtype not in rates:
                        rates[dtype] = rate.astype(dtype)
                    updates += self._update(variable, own[variable], rates[dtype], slots, **options)
            assign_unless_overflowed(updates, own)

    def _options(self, group: Group) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._checks} | group.options

    def _slot_specs(self, like: Spec, options: Mapping[str, Any]) -> dict[str, Spec]:
        """The state that one Variable needs. It starts as zeros."""
        raise NotImplementedError

    def _update(
        self, weight: Variable, gradient: Tensor, lr: Tensor, slots: Mapping[str, Variable], **options: Any
    ) -> list[tuple[Variable, Tensor]]:
        """New values for a Variable and its state."""
        raise NotImplementedError

    def _slots_of(self, variable: Variable, options: Mapping[str, Any]) -> dict[str, Variable]:
        slots = variable._slots.setdefault(self, {})
        for name, spec in self._slot_specs(Spec(variable.shape, widened(variable.dtype)), options).items():
            if name not in slots:
                slots[name] = Variable(spec.zeros(), trainable=False, device=variable.device)
        return slots

    def _state(self) -> dict[str, Variable]:
        state = {"steps": self._steps} | {f"lr.{n}": group.rate.variable for n, group in enumerate(self._groups)}
        slots = [self._slots_of(v, self._options(group)) for group in self._groups for v in group.variables]
        return state | {f"{name}.{n}": slot for n, named in enumerate(slots) for name, slot in named.items()}

    def state_dict(self) -> dict[str, Array]:
        """A copy of the step count, the rates, and each Variable's state by its position among the parameters."""
        return {name: np.asarray(value) for name, value in self._uncopied().items()}

    def _uncopied(self) -> dict[str, Variable | Array]:
        """What `state_dict` copies, with each Variable standing for its values."""
        scheduled = {f"lr.{n}": np.array(SCHEDULED) for n, group in enumerate(self._groups) if group.rate.schedule}
        return {**self._state(), **scheduled}

    def load_state_dict(self, values: Mapping[str, Any]) -> None:
        """Take over every value or, if a name or a shape does not match, raise and change nothing.

        A schedule is not state: a group that follows one, or that was saved following one, keeps its own `lr`.
        """
        with self._loading(values):
            pass

    @contextmanager
    def _loading(self, values: Mapping[str, Any]) -> Iterator[None]:
        """Check the values on entry, and take them over when the block ends."""
        arrays, state = as_arrays(values), self._state()
        require_match({name: variable._spec for name, variable in state.items()}, arrays)
        yield
        for name, variable in state.items():
            if not (name.startswith("lr.") and arrays[name] == SCHEDULED):
                variable.assign(arrays[name])
