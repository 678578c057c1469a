"""Calling a function on stand-ins for its arguments, to record its graph, what it read and what it changed."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from minidl.compiler.arguments import AnyOf, Flat, Input, Key, constant_key
from minidl.compiler.guards import Guards
from minidl.compiler.modules import is_installed
from minidl.compiler.objects import is_traced
from minidl.compiler.observer import Observer
from minidl.compiler.places import ABSENT, PLAIN, Cached, Draws, Field, Mode, Place, Source, equivalent
from minidl.compiler.reads import Reads
from minidl.compiler.refusals import Effect
from minidl.compiler.results import Outcome, places_in
from minidl.compiler.spares import Arithmetic, Spare, Step, with_results
from minidl.compiler.stand_ins import as_host_value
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
    carried: tuple[Place, ...] = ()  # The places whose tensors are inputs.
    fixed: tuple[int, ...] = ()  # The positions of the float arguments that are not inputs.
    by_line: bool = False  # Whether to follow only the lines that run, which takes longer.
    open_state: bool = False  # Whether the numbers in the carried places are left open, as they are only overwritten.


class Change(NamedTuple):
    place: Place
    before: Any
    after: Any

    @property
    def is_private(self) -> bool:
        """Whether it is an installed library's own business, as filling a cache is. To undo it could do harm."""
        if not is_installed(self.place.source.file) or isinstance(self.place, Mode | Draws):
            return False
        return not any(map(is_traced, tree.leaves_of(self.after)))

    @property
    def repeatable(self) -> bool:
        return self.place.repeatable and not self.is_private


class Replay(NamedTuple):
    """When a trace serves a call, how the call's values become its inputs, and how its outputs become the result."""

    arguments: Flat
    fixed: list[tuple[int, Key]]  # The float arguments whose values it has taken as fixed, by position.
    carried: list[Place]  # The places that the function changes. What they hold counts as further arguments.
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
            state = Flat.of_state([place.read() for place in self.carried])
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
        originals = [place.read() for place in carried]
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
                change.place.write(change.before)

    def spares_used(self) -> set[int]:
        """The positions of the leaves that were left open, but whose values turned out to matter."""
        # `type` sees through a stand-in, and a handler could hide that a builtin has rejected one.
        if self._reads.catches_errors or any(place.key == "type" for place in self._reads.places.values()):
            return {stand_in.position for stand_in in self._stand_ins if type(stand_in) is Spare}
        return self._arithmetic.used

    def changes_arguments(self) -> bool:
        return not all(place.holds() for place in self._argument_places)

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
                stand_ins[position] = Spare(leaf, position, self._arithmetic, frozenset({position}))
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
            if type(leaf) not in (*PLAIN, Spare) and not is_traced(leaf):
                self._reads.take(leaf, f"(the {type(leaf).__name__} passed in)")

    def _install_state(self, originals: Sequence[Any]) -> list[Any]:
        """Put stand-ins in place of the tensors that the function carries from call to call."""
        assert self._state.structure is not None
        values = self._state.structure.unflatten(self._stand_ins[len(self._arguments.leaves) :])
        for place, value in zip(self._carried, values, strict=True):
            if any(type(leaf) is Spare or is_traced(leaf) for leaf in tree.leaves_of(value)):
                place.write(value)
        return [place.read() for place in self._carried]

    def _run(self, function: Callable[..., Any], observer: Observer) -> Any:
        structure, given = self._arguments.structure, self._stand_ins[: len(self._arguments.leaves)]
        args, kwargs = structure.unflatten(given) if structure is not None else (tuple(given), {})
        # The function gets copies of the containers among its arguments. A replay makes its changes in the caller's.
        self._containers = tree.mutable_containers((args, kwargs)) if structure is not None else []
        self._argument_places = [place.noted(self._reads.source) for place in places_in(self._containers)]
        token = tracing.set(self._trace)
        try:
            return observer.call(self._trace, function, args, kwargs)
        finally:
            tracing.reset(token)
            self._trace.records.clear()
            self._trace.examples.clear()

    def _collect_changes(self, originals: Sequence[Any], installed: Sequence[Any]) -> None:
        self.changes: list[Change] = []
        carried = {place.identity for place in self._carried}
        for place in list(self._reads.places.values()):
            if place.identity in carried or place.holds():
                continue
            if place.seen is ABSENT and isinstance(place.read(), ModuleType):  # An import happens once, and stays.
                self._reads.take(place.noted(place.source).seen, place.path)
            elif self._is_own_change(place):
                self.changes.append(Change(place, place.seen, place.read()))
        afters = [place.read() for place in self._carried]
        for place, original, value, after in zip(self._carried, originals, installed, afters, strict=True):
            if equivalent(after, value):
                place.write(original)
            elif self._is_own_change(place):
                self.changes.append(Change(place, original, after))

    def _is_own_change(self, place: Place) -> bool:
        """Whether the function, rather than another thread, has changed a place."""
        return self._reads.could_have_changed(place) or any(map(is_traced, tree.leaves_of(place.read())))

    def outcome(self) -> Outcome:
        """Make the graph's outputs of the result, and of what the function left in places that a replay can write."""
        writes: list[tuple[Place | int, Any]] = [(each.place, each.after) for each in self.changes if each.repeatable]
        writes += [(n, place.read()) for n, place in enumerate(self._argument_places) if not place.holds()]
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

        carried = {place.identity for place in self._carried}
        places = [place for place in reads.places.values() if place.identity not in carried]
        places += [Cached(cache, None, reads.path_of(cache)).noted(reads.source) for cache in reads.caches]
        # A Variable may have been moved during the trace, before anything read it, so its buffer is noted only now.
        variables = dict.fromkeys([*self.graph.reads, *(x for x in tensors if isinstance(x, Variable))])
        for variable in variables:
            path = reads.path_of(variable) if id(variable) in reads.known else "a Variable"
            places.append(Field(variable, "_buffer", f"the device or dtype of {path}").noted(reads.source))
            if variable in self.graph.writes:  # These tell an optimiser whether to check a gradient, and are set once.
                for mark, what in (("_loss_scale", "the loss scale"), ("_may_be_idle", "the accumulation")):
                    places.append(Field(variable, mark, f"{what} of {path}").noted(reads.source))
        for scale in dict.fromkeys(x._loss_scale for x in self.graph.writes if x._loss_scale is not None):
            places.append(Field(scale, "statistics", "the statistics of a model in fp16").noted(reads.source))
        return Replay(
            self._arguments.with_floats_at(self._fixed).without_values(),
            [(position, self._arguments.keys[position]) for position in self._fixed],
            self._carried,
            self._state.without_values() if self._carried else None,
            tuple(self._arithmetic.steps),
            Guards(places, reads.reporting | set(map(id, variables))),
            constants,
            positions,
            _aliases(self.leaves, positions, constants),
            self._positions,
            checks,
            [(inputs[value], is_excluded) for value, is_excluded in trace.exclusions],
            trace.draws,
            outcome,
        )
