"""What a replay hands back: the function's result, and the values that it leaves in Python's objects."""

from __future__ import annotations

import enum
import gc
from collections.abc import Container, Mapping, Sequence
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from minidl.compiler.guards.introspection import holds_traced, is_traced
from minidl.compiler.guards.locations import PLAIN, Attributes, Contents, Location
from minidl.compiler.guards.roles import is_users
from minidl.compiler.stand_ins.host_values import is_scalar
from minidl.compiler.stand_ins.symbols import Symbol, is_stand_in
from minidl.compiler.tracing.result_objects import closed, opened
from minidl.core.tensor import Origin, Tensor, Variable
from minidl.core.trace import Trace
from minidl.layers.backward import forget_call
from minidl.support import tree
from minidl.support.errors import TraceError

# A new value with its location or, for one in the arguments, with its number in `locations_in`.
Write = tuple[Location | int, Any]


def locations_in(containers: Sequence[Any]) -> list[Location]:
    """The locations of the containers among a call's arguments: the items of each, and its attributes."""
    locations: list[Location] = [
        Contents(each, None, "an argument") for each in containers if isinstance(each, Contents.KINDS)
    ]
    return locations + [
        Attributes(each, None, "an argument") for each in containers if type(each) not in Contents.KINDS
    ]


class _Computed(NamedTuple):
    """An output of the graph."""

    number: int


class _Float(NamedTuple):
    """An output of the graph that Python's or NumPy's arithmetic gave, from floats among the arguments."""

    number: int
    is_pythons: bool


class _Passed(NamedTuple):
    """A leaf of the arguments or of the carried state, or a step's result; or, after those, an argument's container."""

    position: int


class _Fresh(NamedTuple):
    """An array or a set that the function makes anew at each call, so that the caller may change it."""

    value: Any


def _hides_traced_tensor(thing: Any, known: Container[int]) -> bool:
    """Whether an object that the function made, and that cannot be made again from parts, holds a traced tensor."""
    waiting, seen = [thing], set[int]()
    while waiting:
        thing = waiting.pop()
        if is_stand_in(thing):
            return True
        if id(thing) not in seen and id(thing) not in known and not isinstance(thing, type | ModuleType | Tensor):
            seen.add(id(thing))
            waiting += (thing.__closure__ or ()) if isinstance(thing, FunctionType) else gc.get_referents(thing)
    return False


class Outcome:
    """A function's result and assignments, with a mark in place of each leaf that differs from call to call.

    `passed` gives the position of each stand-in by its identity. `known` has the objects from before the call.
    """

    def __init__(
        self,
        result: Any,
        writes: Sequence[Write],
        trace: Trace,
        passed: Mapping[int, int],
        leaf_count: int,
        known: Container[int],
    ) -> None:
        def is_from_outside(value: Any) -> bool:
            return id(value) in passed or (id(value) in known and not holds_traced(value))

        writes = [*writes, *trace.printed]
        self._locations, self._called_layers = (
            [location for location, _ in writes],
            list(trace.outermost_layers.values()),
        )
        self.repeatable = True  # Whether it holds no object that every call of the function would make anew.
        whole = (result, *(value for _, value in writes)) if writes else result
        in_parts = opened(whole, known)
        self._was_opened, whole = in_parts is not whole, in_parts
        self._leaves, self._structure = tree.flatten(whole, is_from_outside)
        # A float that is kept in another location stays a tensor, or each of its values would need a trace of its own.
        handed_back = [result, *(value for location, value in writes if isinstance(location, int))]
        floats = {id(leaf) for leaf in tree.leaves_of(handed_back) if is_scalar(leaf)}
        outputs: dict[int, _Computed] = {}
        gradients: dict[int, tuple[tuple[Variable, ...], list[int]]] = {}  # By origin: its Variables and its outputs.
        for position, leaf in enumerate(self._leaves):
            if id(leaf) in passed:
                self._leaves[position] = _Passed(passed[id(leaf)])
            elif type(leaf) is Symbol:
                self._leaves[position] = _Passed(leaf.position)
            elif is_traced(leaf):
                if id(leaf) not in outputs:
                    outputs[id(leaf)] = _Computed(len(outputs))
                    trace.graph.outputs.append(trace.value_of(leaf))
                    if (origin := leaf._origin) is not None:
                        gradients.setdefault(id(origin), (origin.unchanged(), []))[1].append(len(outputs) - 1)
                output = outputs[id(leaf)]
                self._leaves[position] = _Float(*output, leaf._is_python_number) if id(leaf) in floats else output
            elif type(leaf) in PLAIN or id(leaf) in known or isinstance(leaf, Tensor):
                continue
            elif _hides_traced_tensor(leaf, known):
                raise TraceError(
                    f"a compiled function returns or keeps a {type(leaf).__name__} that holds tensors, which a replay "
                    "cannot make again. Put them in a dataclass, a tuple or a dict."
                )
            elif isinstance(leaf, set | bytearray) or (isinstance(leaf, np.ndarray) and id(leaf.base) not in known):
                self._leaves[position] = _Fresh(leaf)
            elif is_users(type(leaf).__module__) and not isinstance(leaf, enum.Enum):
                self.repeatable = False
        self._needs_containers = any(isinstance(location, int) for location in self._locations) or any(
            type(leaf) is _Passed and leaf.position >= leaf_count for leaf in self._leaves
        )
        self._gradients = list(gradients.values())
        self._is_one_output = bool(outputs) and not floats and self._structure.is_leaf()

    def deliver(self, outputs: Sequence[Tensor], given: Sequence[Any], arguments: Any) -> Any:
        """Make the function's assignments, and return its result."""
        for layer in self._called_layers:  # Otherwise `backward` would take the latest plain call for this one.
            forget_call(layer)
        for variables, numbers in self._gradients:  # A later Tape must not take these for constants.
            origin = Origin.of(variables, [x._id for x in given if isinstance(x, Tensor)])
            for number in numbers:
                outputs[number]._origin = origin
        if self._is_one_output:
            return outputs[0]
        leaves, argument_locations = [], []
        if self._needs_containers:
            containers = tree.mutable_containers(arguments)
            given, argument_locations = [*given, *containers], locations_in(containers)
        for leaf in self._leaves:
            kind = type(leaf)
            if kind is _Computed:
                leaf = outputs[leaf.number]
            elif kind is _Float:
                leaf = outputs[leaf.number].item() if leaf.is_pythons else outputs[leaf.number].numpy()[()]
            elif kind is _Passed:
                leaf = given[leaf.position]
            elif kind is _Fresh:
                leaf = leaf.value.copy()
            leaves.append(leaf)
        whole = self._structure.unflatten(leaves)
        if self._was_opened:
            whole = closed(whole)
        if not self._locations:
            return whole
        for location, value in zip(self._locations, whole[1:], strict=True):
            (argument_locations[location] if isinstance(location, int) else location).write(value)
        return whole[0]
