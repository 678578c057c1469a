"""Calling a function on stand-ins for its arguments, to record its graph, what it read and what it changed."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from minidl.compiler.guards.check import Guards
from minidl.compiler.guards.introspection import is_traced
from minidl.compiler.guards.locations import ABSENT, PLAIN, Cached, Draws, Field, Location, Mode, Source, equivalent
from minidl.compiler.guards.observer import Observer
from minidl.compiler.guards.reads import Reads
from minidl.compiler.guards.roles import is_installed
from minidl.compiler.guards.side_effects import Effect
from minidl.compiler.stand_ins.host_values import as_host_value
from minidl.compiler.stand_ins.symbols import Arithmetic, Step, Symbol, with_results
from minidl.compiler.tracing.arguments import AnyOf, Flat, Input, Key, constant_key
from minidl.compiler.tracing.results import Outcome, locations_in
from minidl.core import random
from minidl.core.device import Device
from minidl.core.device import device as find_device
from minidl.core.tensor import Tensor, Variable
from minidl.core.trace import Trace, tracing
from minidl.ir.dtypes import Array
from minidl.ir.graph import Graph, Value
from minidl.support import tree
from minidl.support.errors import TraceError


class TracePlan(NamedTuple):
    """How a call is to be traced."""

    arguments: Flat
    carried: tuple[Location, ...] = ()  # The locations whose tensors are inputs.
    fixed: tuple[int, ...] = ()  # The positions of the float arguments that are not inputs.
    by_line: bool = False  # Whether to follow only the lines that run, which takes longer.
    open_state: bool = (
        False  # Whether the numbers in the carried locations are left open, as they are only overwritten.
    )


class Change(NamedTuple):
    location: Location
    before: Any
    after: Any

    @property
    def is_private(self) -> bool:
        """Whether it is an installed library's own business, as filling a cache is. To undo it could do harm."""
        if not is_installed(self.location.source.file) or isinstance(self.location, Mode | Draws):
            return False
        return not any(map(is_traced, tree.leaves_of(self.after)))

    @property
    def repeatable(self) -> bool:
        return self.location.repeatable and not self.is_private


class Replay(NamedTuple):
    """When a trace serves a call, how the call's values become its inputs, and how its outputs become the result."""

    arguments: Flat
    fixed: list[tuple[int, Key]]  # The float arguments whose values it has taken as fixed, by position.
    carried: list[Location]  # The locations that the function changes. What they hold counts as further arguments.
    state: Flat | None
    steps: tuple[Step, ...]  # The arithmetic on open arguments. Its results count as further leaves.
    guards: Guards
    constants: frozenset[int]  # The numbers of the tensors that the function has from elsewhere.
    tensor_positions: list[int]
    aliases: list[int]
    positions: list[int]  # Of the graph's inputs among the leaves.
    host_checks: list[tuple[int, Callable[[Array], None]]]
    exclusions: list[tuple[int, Callable[[Any], bool]]]  # Tests for the leaves whose values it does not serve.
    draws: int
    outcome: Outcome

    def leaves_for(self, arguments: Flat) -> Sequence[Any] | None:
        """The leaves of the arguments and of the carried state, or None if this trace does not serve the call."""
        leaves = arguments.leaves
        if not self.arguments.matches(arguments):
            return None
        if self.fixed and any(constant_key(leaves[position]) != key for position, key in self.fixed):
            return None
        if self.state is not None:
            state = Flat.of_state([location.read() for location in self.carried])
            if not self.state.matches(state):
                return None
            leaves = [*leaves, *state.leaves]
        if self.steps:
            if (extended := with_results(self.steps, leaves)) is None:
                return None
            leaves = extended
        positions = self.tensor_positions
        if (len(positions) > 1 or self.constants) and _aliases(leaves, positions, self.constants) != self.aliases:
            return None
        for position, is_excluded in self.exclusions:
            if is_excluded(leaves[position]):
                return None
        return leaves if self.guards.hold() else None

    def inputs_from(self, leaves: Sequence[Any]) -> list[Any]:
        for position, check in self.host_checks:
            check(leaves[position])
        inputs = [leaves[position] for position in self.positions]
        return [*inputs, *random.state.advance(self.draws)] if self.draws else inputs


def _aliases(leaves: Sequence[Any], positions: Sequence[int], constants: frozenset[int]) -> list[int]:
    """Which input tensors are one and the same, or are one of the constants. A gradient depends on that."""
    numbers = [leaves[position]._id for position in positions]
    if len(set(numbers)) == len(numbers) and constants.isdisjoint(numbers):
        return []
    firsts: dict[int, int] = {}
    return [n if n in constants else firsts.setdefault(n, -1 - position) for position, n in enumerate(numbers)]


def _source_of(function: Any) -> Source:
    function = inspect.unwrap(getattr(function, "forward", function))
    code = getattr(function, "__code__", None)
    return Source(code.co_filename, code.co_firstlineno) if code else Source(type(function).__name__, 0)


class Recording:
    """One run of a function on stand-ins. Its changes to Python's objects stay until they are undone."""

    def __init__(self, function: Callable[..., Any], plan: TracePlan) -> None:
        arguments, carried, self._fixed, by_line, open_state = plan
        self._trace, self._reads = Trace(), Reads(_source_of(function))
        self._trace.as_float = as_host_value
        self._arguments, self._carried = arguments, list(carried)
        self._positions: list[int] = []
        originals = [location.read() for location in carried]
        self._state = Flat.of_state(originals)
        if open_state:
            keyed = zip(self._state.leaves, self._state.keys, strict=True)
            keys = [AnyOf(type(x)) if type(x) in (int, float) else key for x, key in keyed]
            self._state = self._state._replace(keys=keys)
        self.leaves = [*arguments.leaves, *self._state.leaves]
        self._arithmetic = Arithmetic(self._trace, self.leaves, self._positions)
        self._stand_ins = self._make_stand_ins([*arguments.keys, *self._state.keys])
        observer, installed = Observer(self._reads, by_line), self._install_state(originals)
        try:
            self._take_roots(function)
            self._result = self._run(function, observer)
            if self._reads.catches_errors and self._floats_wanted():
                raise TraceError("a compiled function has caught the error that asks for a float to be fixed.")
        except BaseException as error:
            self._collect_changes(originals, installed)
            self.undo()
            if isinstance(error, TraceError):
                error.wanted_inputs = self._floats_wanted() | self._arithmetic.used
            raise
        finally:
            self._trace.wanted.clear()  # They point back to the trace.
            self._arithmetic.end()
        self._collect_changes(originals, installed)
        self.effects: list[Effect] = observer.effects

    @property
    def graph(self) -> Graph:
        return self._trace.graph

    @property
    def device(self) -> Device:
        return self._trace.device or find_device("cpu")

    def undo(self, only_repeatable: bool = False) -> None:
        for change in reversed(self.changes):
            if change.repeatable if only_repeatable else not change.is_private:
                change.location.write(change.before)

    def symbols_used(self) -> set[int]:
        """The positions of the leaves that were left open, but whose values turned out to matter."""
        # `type` sees through a stand-in, and a handler could hide that a builtin has rejected one.
        if self._reads.catches_errors or any(location.key == "type" for location in self._reads.locations.values()):
            return {stand_in.position for stand_in in self._stand_ins if type(stand_in) is Symbol}
        return self._arithmetic.used

    def changes_arguments(self) -> bool:
        return not all(location.holds() for location in self._argument_locations)

    def reaches(self, container: object) -> bool:
        """Whether the function has a container from elsewhere than its arguments."""
        return id(container) in self._reads.known

    def _floats_wanted(self) -> frozenset[int]:
        return frozenset[int]().union(*map(self._floats_behind, filter(is_traced, self._trace.wanted)))

    def _floats_behind(self, tensor: Any) -> frozenset[int]:
        """The positions of the floats from which a value is computed; none if it has another input or a Variable."""
        sources = {tensor._value}
        for node in reversed(self.graph.nodes):
            if not sources.isdisjoint(node.outputs):
                sources = sources.difference(node.outputs).union(node.inputs)
        inputs = zip(self.graph.inputs, self._positions, strict=True)
        floats = {value: n for value, n in inputs if n < len(self._stand_ins) and self._stand_ins[n]._number}
        sources -= self.graph.constants.keys()
        return frozenset(floats[value] for value in sources) if sources <= floats.keys() else frozenset()

    def _make_stand_ins(self, keys: Sequence[Key]) -> list[Any]:
        stand_ins, by_number = list(self.leaves), dict[int, Tensor]()
        for position, (leaf, key) in enumerate(zip(self.leaves, keys, strict=True)):
            if isinstance(key, AnyOf):
                stand_ins[position] = Symbol(leaf, position, self._arithmetic, frozenset({position}))
            if not isinstance(key, Input):
                continue
            if isinstance(leaf, Tensor) and leaf._id in by_number:
                stand_ins[position] = by_number[leaf._id]
                continue
            self._positions.append(position)
            self.graph.inputs.append(Value(key.spec_for(leaf)))
            self._trace.examples[self.graph.inputs[-1]] = leaf
            stand_in = stand_ins[position] = Tensor._traced(self._trace, self.graph.inputs[-1], key.device, key.number)
            if isinstance(leaf, Tensor):
                self._trace.place(leaf.device)
                stand_in._id = leaf._id  # To a tape it is that tensor, which the function may also have from elsewhere.
                stand_in._origin = leaf._origin
                by_number[leaf._id] = stand_in
            else:
                stand_ins[position] = as_host_value(stand_in, key.numpy_scalar)
        return stand_ins

    def _take_roots(self, function: Callable[..., Any]) -> None:
        self._reads.take(function, getattr(function, "__name__", "model"))
        structure = self._arguments.structure
        dict_keys = [key for path in structure.paths() for key in path] if structure is not None else []
        for kind in tree.classes_in(structure) if structure is not None else ():
            self._reads.take(kind, kind.__name__)
        for leaf in (*self._stand_ins, *dict_keys):
            if type(leaf) not in (*PLAIN, Symbol) and not is_traced(leaf):
                self._reads.take(leaf, f"(the {type(leaf).__name__} passed in)")

    def _install_state(self, originals: Sequence[Any]) -> list[Any]:
        """Put stand-ins in place of the tensors that the function carries from call to call."""
        assert self._state.structure is not None
        values = self._state.structure.unflatten(self._stand_ins[len(self._arguments.leaves) :])
        for location, value in zip(self._carried, values, strict=True):
            if any(type(leaf) is Symbol or is_traced(leaf) for leaf in tree.leaves_of(value)):
                location.write(value)
        return [location.read() for location in self._carried]

    def _run(self, function: Callable[..., Any], observer: Observer) -> Any:
        structure, given = self._arguments.structure, self._stand_ins[: len(self._arguments.leaves)]
        args, kwargs = structure.unflatten(given) if structure is not None else (tuple(given), {})
        # The function gets copies of the containers among its arguments. A replay makes its changes in the caller's.
        self._containers = tree.mutable_containers((args, kwargs)) if structure is not None else []
        self._argument_locations = [location.noted(self._reads.source) for location in locations_in(self._containers)]
        token = tracing.set(self._trace)
        try:
            return observer.call(self._trace, function, args, kwargs)
        finally:
            tracing.reset(token)
            self._trace.records.clear()
            self._trace.examples.clear()

    def _collect_changes(self, originals: Sequence[Any], installed: Sequence[Any]) -> None:
        self.changes: list[Change] = []
        carried = {location.identity for location in self._carried}
        for location in list(self._reads.locations.values()):
            if location.identity in carried or location.holds():
                continue
            if location.seen is ABSENT and isinstance(
                location.read(), ModuleType
            ):  # An import happens once, and stays.
                self._reads.take(location.noted(location.source).seen, location.path)
            elif self._is_own_change(location):
                self.changes.append(Change(location, location.seen, location.read()))
        afters = [location.read() for location in self._carried]
        for location, original, value, after in zip(self._carried, originals, installed, afters, strict=True):
            if equivalent(after, value):
                location.write(original)
            elif self._is_own_change(location):
                self.changes.append(Change(location, original, after))

    def _is_own_change(self, location: Location) -> bool:
        """Whether the function, rather than another thread, has changed a location."""
        return self._reads.could_have_changed(location) or any(map(is_traced, tree.leaves_of(location.read())))

    def outcome(self) -> Outcome:
        """Make the graph's outputs of the result, and of what the function left where a replay can write."""
        writes: list[tuple[Location | int, Any]] = [
            (each.location, each.after) for each in self.changes if each.repeatable
        ]
        writes += [(n, location.read()) for n, location in enumerate(self._argument_locations) if not location.holds()]
        passed = {id(leaf): position for position, leaf in enumerate(self._stand_ins) if is_traced(leaf)}
        passed |= {id(container): position for position, container in enumerate(self._containers, len(self.leaves))}
        return Outcome(self._result, writes, self._trace, passed, len(self.leaves), self._reads.known)

    def replay(self, outcome: Outcome) -> Replay:
        trace, reads = self._trace, self._reads
        self.graph.inputs += [trace.value_of(part) for part in trace.random_state or ()]
        inputs = dict(zip(self.graph.inputs, self._positions, strict=False))
        arrays = {
            value: position for value, position in inputs.items() if isinstance(self.leaves[position], np.ndarray)
        }
        checks = [(arrays[value], check) for value, check in trace.host_checks if value in arrays]

        tensors = [x for x, _ in reads.known.values() if isinstance(x, Tensor) and not is_traced(x)]
        tensors += [x for x in self.graph.constants.values() if isinstance(x, Tensor)]
        constants = frozenset(x._id for x in tensors if not isinstance(x, Variable))
        positions = [
            n for n, leaf in enumerate(self.leaves) if isinstance(leaf, Tensor) and is_traced(self._stand_ins[n])
        ]

        carried = {location.identity for location in self._carried}
        locations = [location for location in reads.locations.values() if location.identity not in carried]
        locations += [Cached(cache, None, reads.path_of(cache)).noted(reads.source) for cache in reads.caches]
        # A Variable may have been moved during the trace, before anything read it, so its buffer is noted only now.
        variables = dict.fromkeys([*self.graph.reads, *(x for x in tensors if isinstance(x, Variable))])
        for variable in variables:
            path = reads.path_of(variable) if id(variable) in reads.known else "a Variable"
            locations.append(Field(variable, "_buffer", f"the device or dtype of {path}").noted(reads.source))
            if variable in self.graph.writes:  # These tell an optimiser whether to check a gradient, and are set once.
                for mark, what in (("_loss_scale", "the loss scale"), ("_may_be_idle", "the accumulation")):
                    locations.append(Field(variable, mark, f"{what} of {path}").noted(reads.source))
        for scale in dict.fromkeys(x._loss_scale for x in self.graph.writes if x._loss_scale is not None):
            locations.append(Field(scale, "statistics", "the statistics of a model in fp16").noted(reads.source))
        return Replay(
            self._arguments.with_floats_at(self._fixed).without_values(),
            [(position, self._arguments.keys[position]) for position in self._fixed],
            self._carried,
            self._state.without_values() if self._carried else None,
            tuple(self._arithmetic.steps),
            Guards(locations, reads.reporting | set(map(id, variables))),
            constants,
            positions,
            _aliases(self.leaves, positions, constants),
            self._positions,
            checks,
            [(inputs[value], is_excluded) for value, is_excluded in trace.exclusions],
            trace.draws,
            outcome,
        )
