"""What every optimiser shares: parameter groups, the learning rate, and state that travels with each Variable."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any, ClassVar

import numpy as np

from minidl.core.device import Device
from minidl.core.dispatch import untaped, untraced
from minidl.core.shapes import snapshot
from minidl.core.state_checks import as_arrays, loading_by_own_method, require_match
from minidl.core.tensor import Tensor, Variable
from minidl.core.trace import unobserved
from minidl.ir.dtypes import HALVES, INT64, Array, widened
from minidl.ir.spec import Shape, Spec
from minidl.optim.gradients import gradient_for
from minidl.optim.groups import Group, Rate, Schedule, listed_variables
from minidl.optim.slots import SlotOwner, idle_flags
from minidl.optim.stepping import MASTER, GroupStep, Update, take_step
from minidl.support import containers, torch_names
from minidl.support.arguments import sizes
from minidl.support.errors import ArgumentError, StateError
from minidl.support.interrupts import uninterrupted

StateShapes = Mapping[str, Shape | type[int]]
Params = Iterable[Variable] | Iterable[Mapping[str, Any]]

SCHEDULED = -1.0  # This is saved as the rate of a group that follows a schedule.
STATELESS = "no state"  # This is saved in place of the slots of a frozen Variable that has never needed them.


class Optimizer(SlotOwner):
    """The base of the optimisers, which update Variables from their gradients. A subclass writes `update`.

    `params` lists Variables, or groups as dicts such as `{"params": [...], "lr": 0.01, "weight_decay": 0}`. `lr` is a
    number or a schedule: a function, written in ops, from the number of steps taken to the rate. `lr` and the other
    options, such as `momentum`, are attributes that can be assigned between steps, and `param_groups` has each group's.
    """

    _checks: ClassVar[dict[str, Callable[[Any], Any]]] = {}  # What validates each of the options that minidl knows.
    _options: tuple[str, ...]
    _variables: tuple[Variable, ...]

    def __init__(self, params: Params, lr: float | Schedule, **options: Any) -> None:
        if type(self).update is Optimizer.update and (type(self).step is Optimizer.step or callable(lr)):
            raise ArgumentError(
                f"{type(self).__name__} has no update rule. Use SGD or Adam, or subclass Optimizer and write `update`. "
                "A `step` of your own will do instead, but not with a schedule."
            )
        if isinstance(lr, Mapping):
            raise ArgumentError("an optimiser's options are keywords, as in super().__init__(params, lr, beta=0.9).")
        self._options = tuple(options)
        for name, value in options.items():
            setattr(self, name, value)
        if not isinstance(params, Iterable) or isinstance(params, Tensor):
            raise ArgumentError(
                f"an optimiser takes a list of Variables, but got {type(params).__name__}. Try model.parameters()."
            )
        listed: Any = params if isinstance(params, set | frozenset) else list(params)
        grouped = listed and all(isinstance(item, Mapping) for item in listed)
        groups = [dict(group) for group in listed] if grouped else [{"params": listed}]
        self._variables, self._groups = (), tuple[Group, ...]()
        self._add_groups(groups)
        self._rate = Rate(lr, self._device)
        self._steps = Variable(np.int64(0), trainable=False, device=self._device)

    def add_param_group(self, group: Mapping[str, Any]) -> None:
        """Train more Variables from now on, given as a dict such as `{"params": head.parameters(), "lr": 0.01}`."""
        if not isinstance(group, Mapping):
            raise ArgumentError(f'a group is a dict such as {{"params": [...]}}, but got {type(group).__name__}.')
        self._add_groups([dict(group)])

    def _add_groups(self, groups: list[dict[str, Any]]) -> None:
        members = [listed_variables(group.pop("params", None)) for group in groups]
        variables = (*self._variables, *(variable for each in members for variable in each))
        if not variables or len(set(variables)) < len(variables):
            raise ArgumentError("an optimiser needs at least one Variable, and each in one group only.")
        added = [Group(each, variables[0].device) for each in members]
        for group, given in zip(added, groups, strict=True):
            for name, value in given.items():
                self._override(group, name, value, variables[0].device)
        self._variables, self._groups = variables, (*self._groups, *added)
        for variable in variables:
            variable._missing_from = ()

    def _take_latecomers(self, variables: Iterable[Any]) -> None:
        """Train the Variables of layers that were built after `parameters()` had listed this optimiser's."""
        latecomers = [x for x in variables if isinstance(x, Variable) and x._missing_from and x.trainable]
        own = set(self._variables if latecomers else ())
        for late in [x for x in latecomers if x not in own]:
            listed = {x for x in late._missing_from if x.trainable}
            groups = [group for group in self._groups if not listed.isdisjoint(group.variables)]
            if len(groups) == 1 and listed.issubset(groups[0].variables):
                groups[0].variables += (late,)
                self._variables = tuple(x for group in self._groups for x in group.variables)
            elif groups:
                raise StateError(
                    f"a Variable of shape {late.shape} has a gradient but no optimiser, as its layer was first used "
                    "after parameters() was called. Add it, as in optimizer.add_param_group({'params': "
                    "head.parameters()}), or freeze it."
                )

    @property
    def _device(self) -> Device:
        return self._variables[0].device

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, self._checks[name](value) if name in self._checks else value)

    @property
    def lr(self) -> Any:
        """The rate or the schedule of every group that has none of its own."""
        return self._rate.get(self._device)

    @lr.setter
    def lr(self, lr: float | Tensor | Schedule) -> None:
        if all(group.has_own_rate for group in self._groups):
            raise ArgumentError(
                "every group of this optimiser has a rate of its own, so this one would not be used. "
                'Set theirs, as in optimizer.param_groups[0]["lr"] = 0.1.'
            )
        self._rate.set(lr, self._device)

    @property
    def param_groups(self) -> list[ParameterGroup]:
        """The groups, each like a dict whose options can be read and set: `param_groups[1]["lr"] = 0.1`."""
        return [ParameterGroup(self, group) for group in self._groups]

    @property
    def current_lr(self) -> Any:
        """The rate of the next step as a number, under a schedule too. Each of `param_groups` has its own."""
        groups = self.param_groups
        return next((each for each in groups if not each._group.has_own_rate), groups[0]).current_lr

    def _rate_of(self, group: Group) -> Rate:
        return group.own_rate if group.has_own_rate else self._rate

    def _options_of(self, group: Group) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._options} | group.own_options

    def _override(self, group: Group, name: str, value: Any, device: Device | None = None) -> None:
        """Give a group an option, or a rate, of its own."""
        if name == "lr":
            group.own_rate.set(value, device or self._device)
            group.has_own_rate = True
        elif name in self._options:
            group.own_options[name] = self._checks[name](value) if name in self._checks else value
        else:
            known = ", ".join(["lr", *self._options])
            raise ArgumentError(f"a group of {type(self).__name__} has the options {known}, but got {name}.")

    def step(self, grads: Mapping[Any, Any] | None = None) -> None:
        """Update each of this optimiser's trainable Variables that has a gradient, and advance the schedule once.

        Ctrl-C leaves all of the step or none of it.
        """
        if not isinstance(grads, Mapping):
            raise ArgumentError(
                f"step takes a dict from Variables to gradients, but got {type(grads).__name__}. "
                "Write optimizer.step(tape.gradients(loss))."
            )
        self._take_latecomers(grads)
        own = {v: gradient_for(v, grads[v]) for v in self._variables if v in grads and v.trainable}
        if not own:
            raise ArgumentError(
                "none of the gradients belongs to a trainable Variable of this optimiser. "
                "Are they from another model, or is this one frozen?"
            )
        self._steps.to_device(next(iter(own)).device)
        with untaped():
            groups = [self._step_of(group, own) for group in self._groups]
            scaled = {x: gradient for x, gradient in own.items() if x._loss_scale is not None}
            take_step(self.update, self._steps, groups, scaled)

    def _step_of(self, group: Group, gradients: Mapping[Variable, Tensor]) -> GroupStep:
        options, rate = self._options_of(group), self._rate_of(group).at(self._steps)
        variables = [variable for variable in group.variables if variable in gradients]
        with unobserved(type(self).__module__.startswith("minidl.")):  # Our own classes read only their arguments.
            needs = {spec: self._needs(spec, options) for spec in dict.fromkeys([x._spec for x in variables])}
            parts = [(x, snapshot(gradients[x]), self._slots_for(x, needs[x._spec]), idle_flags(x)) for x in variables]
        return rate, options, parts

    def state_shapes(self, shape: Shape, options: Mapping[str, Any]) -> StateShapes:
        """The shape of each part of the state for a weight of this shape, or `int` for a counter. All start at 0."""
        return {}

    def update(
        self, weight: Tensor, gradient: Tensor, lr: Tensor, state: Mapping[str, Variable], **options: Any
    ) -> Update:
        """The rule, written in ops: it returns a weight's new value, and a dict with that of its state.

        The weight, the gradient and the rate have one type, of at least 32 bits. `options` are the group's.
        """
        raise NotImplementedError

    def state_of(self, variable: Variable) -> dict[str, Variable]:
        """A parameter's state, such as Adam's "mean". It moves with the parameter, and is saved with the optimiser."""
        group = next((group for group in self._groups if any(x is variable for x in group.variables)), None)
        if group is None:
            raise ArgumentError("state_of takes one of this optimiser's Variables.")
        return self._slots_of(variable, self._options_of(group))

    def _slots_of(self, variable: Variable, options: Mapping[str, Any]) -> dict[str, Variable]:
        """The slots that a Variable needs, in its present type and under these options."""
        return self._slots_for(variable, self._needs(variable._spec, options))

    def _needs(self, weight: Spec, options: Mapping[str, Any]) -> dict[str, Spec]:
        """The specs of a weight's slots, with that of its master copy if it has one."""
        like, specs = weight._replace(dtype=widened(weight.dtype)), {}
        for name, shape in self.state_shapes(like.shape, options).items():
            if not name.isidentifier() or name in ("lr", MASTER):
                raise ArgumentError(f"state is named by a word other than lr and {MASTER}, not {name!r}.")
            if shape is int:
                specs[name] = Spec((), INT64)
            else:
                specs[name] = like if shape == like.shape else Spec(sizes("a state's shape", shape), like.dtype)
        if weight.dtype in HALVES:
            specs[MASTER] = like
        return specs

    def _slots_for(self, variable: Variable, specs: Mapping[str, Spec]) -> dict[str, Variable]:
        slots, found = variable._slots.get(self) or variable._slots.setdefault(self, {}), {}
        for name in specs:
            if name not in slots:
                # Optimisers that share a weight share its master copy, or each would discard the other's small updates.
                masters = [other[MASTER] for other in variable._slots.values() if name == MASTER and MASTER in other]
                with untraced():
                    slots[name] = masters[0] if masters else Variable._zeros(specs[name], variable.device)
            found[name] = slots[name]
        return found

    def _rates(self) -> dict[str, Rate]:
        """Each group's rate and, if some group has one of its own, the optimiser's."""
        rates = {f"lr.{n}": self._rate_of(group) for n, group in enumerate(self._groups)}
        return rates | ({"lr": self._rate} if any(group.has_own_rate for group in self._groups) else {})

    def _state(self, left_out: Container[int]) -> dict[str, Variable]:
        """The step count, and the slots of the Variables whose positions are not left out."""
        members = enumerate((x, group) for group in self._groups for x in group.variables)
        slots = {n: self._slots_of(x, self._options_of(group)) for n, (x, group) in members if n not in left_out}
        return {"steps": self._steps} | {f"{name}.{n}": slot for n in slots for name, slot in slots[n].items()}

    def state_dict(self) -> dict[str, Array]:
        """A copy of the step count, the rates, and each Variable's state by its position among the parameters."""
        return {name: x.numpy() if isinstance(x, Tensor) else x for name, x in self._uncopied().items()}

    def _uncopied(self) -> dict[str, Variable | Array]:
        """What `state_dict` copies, with each Variable standing for its values."""
        if not self._checks and type(self).state_dict is Optimizer.state_dict:
            self._refuse_loose_state()
        rates = {name: np.array(SCHEDULED) if r.schedule else r.variable for name, r in self._rates().items()}
        stateless = {n: x for n, x in enumerate(self._variables) if not (x.trainable or x._slots.get(self))}
        return {**self._state(stateless), **{f"{STATELESS}.{n}": np.array(True) for n in stateless}, **rates}

    def _refuse_loose_state(self) -> None:
        """Raise if an optimiser of the user's keeps tensors where no checkpoint would have them."""
        own = set(self._variables)
        for name, held in containers.search(Tensor, vars(self).items()):
            if held not in own and held is not self._steps and name not in self._options:
                raise StateError(
                    f"{type(self).__name__}.{name.partition('.')[0]} holds a tensor that would not be saved. "
                    "Name it in state_shapes, and take it from state_of(variable)."
                )

    def load_state_dict(self, values: Mapping[str, Any]) -> None:
        """Take over every value or, if a name or a shape does not match, raise and change nothing.

        A schedule is not state: a group that follows one, or that was saved following one, keeps its own `lr`.
        """
        with self._loading(values):
            pass

    def _restoring(self, values: Mapping[str, Any]) -> AbstractContextManager[None]:
        """Return a context that loads the values unless its block fails, by any `load_state_dict` of a subclass."""
        is_inherited = type(self).load_state_dict is Optimizer.load_state_dict
        return self._loading(values) if is_inherited else loading_by_own_method(self, values)

    @contextmanager
    def _loading(self, values: Mapping[str, Any]) -> Iterator[None]:
        """Check the values on entry, and take them over when the block ends."""
        arrays = as_arrays(values)
        stateless = {n: x for n, x in enumerate(self._variables) if arrays.pop(f"{STATELESS}.{n}", None) is not None}
        state = self._state(stateless)
        # The weights may have had another type when they were saved. A master copy of zeros yields to its weight.
        masters = {name: arrays.pop(name) for name in list(arrays) if name.startswith(f"{MASTER}.")}
        arrays |= {n: masters.get(n, slot._spec.zeros()) for n, slot in state.items() if n.startswith(f"{MASTER}.")}
        rates = [f"lr.{n}" for n in range(len(self._groups))] + (["lr"] if "lr" in arrays else [])
        specs = {name: x._spec for name, x in state.items()} | dict.fromkeys(rates, self._rate.variable._spec)
        require_match(specs, arrays)
        yield
        with untaped(), uninterrupted():
            for name, variable in state.items():
                variable.assign(arrays[name])
            for slot in (slot for x in stateless.values() for slot in x._slots.get(self, {}).values()):
                slot.assign(0)
            self._load_rates([float(arrays[name]) for name in rates])

    def _load_rates(self, saved: list[float]) -> None:
        """Take each group's rate, and then the optimiser's if it was saved. A group whose rate differs keeps that."""
        rates = list(zip(self._groups, saved, strict=False))
        shared = [*saved[len(rates) :], *(lr for group, lr in rates if not group.has_own_rate), SCHEDULED][0]
        if shared != SCHEDULED:
            self._rate.variable.assign(shared)
        for group, lr in rates:
            if lr != SCHEDULED and not self._rate_of(group).schedule and (group.has_own_rate or lr != shared):
                self._override(group, "lr", lr)


torch_names.refuse_on(Optimizer, "an optimiser", torch_names.OPTIMIZER)


class ParameterGroup(Mapping[str, Any]):
    """A group as users read and set it: a dict of "params", "lr", "momentum" and so on."""

    def __init__(self, optimizer: Optimizer, group: Group) -> None:
        self._optimizer, self._group = optimizer, group

    @property
    def current_lr(self) -> Any:
        """The rate of the group's next step, as a number."""
        optimizer = self._optimizer
        return optimizer._rate_of(self._group).now(optimizer._steps.to_device(optimizer._device))

    def __setitem__(self, name: str, value: Any) -> None:
        optimizer, group = self._optimizer, self._group
        inherited = not group.has_own_rate if name == "lr" else name in {*optimizer._options} - {*group.own_options}
        if inherited and len(optimizer._groups) == 1:  # The only group's options stay the optimiser's.
            setattr(optimizer, name, value)
        else:
            optimizer._override(group, name, value)

    def __getitem__(self, name: str) -> Any:
        optimizer, group = self._optimizer, self._group
        if name == "params":
            return list(group.variables)
        return optimizer._rate_of(group).get(optimizer._device) if name == "lr" else optimizer._options_of(group)[name]

    def __iter__(self) -> Iterator[str]:
        return iter(["params", "lr", *self._optimizer._options])

    def __len__(self) -> int:
        return 2 + len(self._optimizer._options)

    def __repr__(self) -> str:
        return repr({**self, "params": f"{len(self._group.variables)} Variables"})
