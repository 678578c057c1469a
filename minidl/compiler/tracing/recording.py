"""Calling a function on stand-ins for its arguments, to record its graph, what it read and what it changed."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from minidl.compiler.guards.check import Guards
from minidl.compiler.guards.introspection import is_traced
from minidl.compiler.guards.locations import PLAIN, Cached, Field, Location, Source
from minidl.compiler.guards.observer import Observer
from minidl.compiler.guards.reads import Reads
from minidl.compiler.guards.roles import is_installed, is_users, module_of
from minidl.compiler.stand_ins.host_values import as_host_value
from minidl.compiler.stand_ins.symbols import Arithmetic, Symbol, is_stand_in
from minidl.compiler.tracing.arguments import AnyOf, Flat, Input, Key
from minidl.compiler.tracing.changes import Carried, changes_made
from minidl.compiler.tracing.replay import Replay, aliases_among
from minidl.compiler.tracing.results import Outcome, Write, locations_in
from minidl.core.device import Device
from minidl.core.device import device as find_device
from minidl.core.status import record_checks
from minidl.core.tensor import Tensor, Variable
from minidl.core.trace import Trace, tracing
from minidl.ir.graph import Graph, Value, needed_for
from minidl.support import tree
from minidl.support.errors import TraceError


class TracePlan(NamedTuple):
    """How a call is to be traced."""

    arguments: Flat
    carried: tuple[Location, ...] = ()  # The locations whose tensors are inputs.
    fixed: tuple[int, ...] = ()  # The positions of the float arguments that are not inputs.
    by_line: bool = False  # Whether to follow only the lines that run, which takes longer.
    open_state: bool = False  # Whether the numbers in the carried locations are symbols, as they are only overwritten.


def _source_of(function: Any) -> Source:
    function = inspect.unwrap(getattr(function, "forward", function))
    code = getattr(function, "__code__", None)
    return Source(code.co_filename, code.co_firstlineno) if code else Source(type(function).__name__, 0)


def _was_caught_by_user(error: BaseException) -> bool:
    """Whether an error's traceback ends in the user's own program, and not in a library that tries out conversions."""
    frame = error.__traceback__ and error.__traceback__.tb_frame
    return frame is not None and is_users(module_of(frame)) and not is_installed(frame.f_code.co_filename)


class Recording:
    """One run of a function on stand-ins. Its changes to Python's objects stay until they are undone."""

    def __init__(self, function: Callable[..., Any], plan: TracePlan) -> None:
        self._plan, self._trace, self._reads = plan, Trace(), Reads(_source_of(function))
        self._trace.as_float, self._trace.checks_may_wait = as_host_value, True
        originals = [location.read() for location in plan.carried]
        self._state = Flat.of_state(originals, open_numbers=plan.open_state)
        self.leaves = [*plan.arguments.leaves, *self._state.leaves]
        self._input_positions: list[int] = []  # Where each input of the graph is among the leaves.
        self._arithmetic = Arithmetic(self._trace, self.leaves, self._input_positions)
        self._stand_ins = self._make_stand_ins([*plan.arguments.keys, *self._state.keys])
        observer, carried = Observer(self._reads, plan.by_line), self._install_state(originals)
        try:
            self._add_roots(function)
            self._result = self._run(function, observer)
            if self._reads.catches_errors and self._floats_wanted():
                raise TraceError("a compiled function has caught the error that asks for a float to be fixed.")
            # A replay would take the handler's path at every call, where the plain function never does.
            if caught := next(filter(_was_caught_by_user, self._trace.refusals), None):
                raise caught
        except BaseException as error:
            self.changes = changes_made(self._reads, carried)
            self.undo()
            if isinstance(error, TraceError):
                error.wanted_inputs = self._floats_wanted() | self._arithmetic.used
            raise
        finally:
            self._trace.wanted.clear()  # They point back to the trace.
            self._trace.refusals.clear()
            self._arithmetic.end()
        self.changes = changes_made(self._reads, carried)
        self.effects = observer.effects

    @property
    def graph(self) -> Graph:
        return self._trace.graph

    @property
    def device(self) -> Device:
        return self._trace.device or find_device("cpu")

    def undo(self, only_repeatable: bool = False) -> None:
        """Put back what the function has changed, or only what a replay is about to change in the same way."""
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
        return self._reads.knows(container)

    def _floats_wanted(self) -> frozenset[int]:
        """The positions of the float arguments whose values the function has asked for in vain."""
        return frozenset[int]().union(*map(self._floats_behind, filter(is_traced, self._trace.wanted)))

    def _floats_behind(self, tensor: Any) -> frozenset[int]:
        """The positions of the floats from which a value is computed; none if it has another input or a Variable."""
        nodes, needed = needed_for([tensor._value], self.graph.nodes)
        sources = needed.difference(self.graph.constants, *(node.outputs for node in nodes))
        inputs = zip(self.graph.inputs, self._input_positions, strict=True)
        floats = {value: n for value, n in inputs if n < len(self._stand_ins) and self._stand_ins[n]._number}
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
            self._input_positions.append(position)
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

    def _add_roots(self, function: Callable[..., Any]) -> None:
        """Make the function known, and the objects that reach it as they are: leaves, dicts' keys and classes."""
        self._reads.add_root(function, getattr(function, "__name__", "model"))
        given = list(self._stand_ins)
        if (structure := self._plan.arguments.structure) is not None:
            given += [key for path in structure.paths() for key in path]
            for kind in tree.classes_in(structure):
                self._reads.add_root(kind, kind.__name__)
        for leaf in given:
            if type(leaf) not in PLAIN and not is_stand_in(leaf):
                self._reads.add_root(leaf, f"(the {type(leaf).__name__} passed in)")

    def _install_state(self, originals: Sequence[Any]) -> list[Carried]:
        """Put stand-ins in place of the tensors that the function carries from call to call."""
        assert self._state.structure is not None
        locations = self._plan.carried
        values = self._state.structure.unflatten(self._stand_ins[len(self._plan.arguments.leaves) :])
        for location, value in zip(locations, values, strict=True):
            if any(map(is_stand_in, tree.leaves_of(value))):
                location.write(value)
        return list(map(Carried, locations, originals, [location.read() for location in locations]))

    def _run(self, function: Callable[..., Any], observer: Observer) -> Any:
        structure = self._plan.arguments.structure
        given = self._stand_ins[: len(self._plan.arguments.leaves)]
        args, kwargs = structure.unflatten(given) if structure is not None else (tuple(given), {})
        # The function gets copies of the containers among its arguments. A replay makes its changes in the caller's.
        self._containers = tree.mutable_containers((args, kwargs)) if structure is not None else []
        self._argument_locations = [location.noted(self._reads.source) for location in locations_in(self._containers)]
        token = tracing.set(self._trace)
        try:
            result = observer.call(self._trace, function, args, kwargs)
            record_checks(self._trace)
            return result
        finally:
            tracing.reset(token)
            self._trace.records.clear()
            self._trace.examples.clear()

    def outcome(self) -> Outcome:
        """Make the graph's outputs of the result, and of what the function left where a replay can write."""
        writes: list[Write] = [(change.location, change.after) for change in self.changes if change.repeatable]
        writes += [(n, location.read()) for n, location in enumerate(self._argument_locations) if not location.holds()]
        passed = {id(leaf): position for position, leaf in enumerate(self._stand_ins) if is_traced(leaf)}
        passed |= {id(container): position for position, container in enumerate(self._containers, len(self.leaves))}
        return Outcome(self._result, writes, self._trace, passed, len(self.leaves), self._reads.known)

    def replay(self, outcome: Outcome) -> Replay:
        """Complete the graph's inputs, and return all that later calls need besides the graph."""
        trace, plan = self._trace, self._plan
        positions = dict(zip(self.graph.inputs, self._input_positions, strict=True))
        self.graph.inputs += [trace.value_of(part) for part in trace.random_state or ()]
        arrays = {value for value, position in positions.items() if isinstance(self.leaves[position], np.ndarray)}
        reached = [*(thing for thing, _ in self._reads.known.values()), *self.graph.constants.values()]
        tensors = [x for x in reached if isinstance(x, Tensor) and not is_traced(x)]
        constants = frozenset(x._id for x in tensors if not isinstance(x, Variable))
        tensor_positions = [
            n for n, leaf in enumerate(self.leaves) if isinstance(leaf, Tensor) and is_traced(self._stand_ins[n])
        ]
        return Replay(
            arguments=plan.arguments.with_floats_at(plan.fixed).without_values(),
            fixed=[(position, plan.arguments.keys[position]) for position in plan.fixed],
            carried=list(plan.carried),
            state=self._state.without_values() if plan.carried else None,
            steps=tuple(self._arithmetic.steps),
            guards=self._guards([*self.graph.reads, *(x for x in tensors if isinstance(x, Variable))]),
            constants=constants,
            tensor_positions=tensor_positions,
            aliases=aliases_among(self.leaves, tensor_positions, constants),
            input_positions=self._input_positions,
            host_checks=[(positions[value], check) for value, check in trace.host_checks if value in arrays],
            exclusions=[(positions[value], is_excluded) for value, is_excluded in trace.exclusions],
            draws=trace.draws,
            outcome=outcome,
        )

    def _guards(self, variables: Sequence[Variable]) -> Guards:
        """Return the guards on what the function read, and on the caches and Variables as it has left them."""
        reads, carried = self._reads, {location.identity for location in self._plan.carried}
        # A cache may have been filled during the trace, and a Variable moved before anything read it.
        late: list[Location] = [Cached(cache, None, reads.path_of(cache)) for cache in reads.caches]
        for variable in dict.fromkeys(variables):
            path = reads.path_of(variable) if reads.knows(variable) else "a Variable"
            late.append(Field(variable, "_buffer", f"the device or dtype of {path}"))
            if variable in self.graph.writes:  # These tell an optimiser whether to check a gradient, and are set once.
                late.append(Field(variable, "_loss_scale", f"the loss scale of {path}"))
                late.append(Field(variable, "_may_be_idle", f"the accumulation of {path}"))
        for scale in dict.fromkeys(x._loss_scale for x in self.graph.writes if x._loss_scale is not None):
            late.append(Field(scale, "statistics", "the statistics of a model in fp16"))
        locations = [location for location in reads.locations.values() if location.identity not in carried]
        locations += [location.noted(reads.source) for location in late]
        return Guards(locations, reads.reporting | set(map(id, variables)))
