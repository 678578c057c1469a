"""What a replay hands back: the function's result, and the values that it leaves in Python's objects."""

from __future__ import annotations

import enum
import gc
from collections import Counter
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from minidl.compiler.guards.introspection import holds_traced, is_traced
from minidl.compiler.guards.locations import PLAIN, Attributes, Contents, Location
from minidl.compiler.guards.roles import is_users
from minidl.compiler.stand_ins.host_values import is_scalar
from minidl.compiler.stand_ins.symbols import Symbol, is_stand_in
from minidl.compiler.tracing.result_objects import repacked, unpacked
from minidl.core.tape import Origin
from minidl.core.tensor import Tensor, Variable
from minidl.core.trace import Trace
from minidl.layers.backward import forget_call
from minidl.support import tree
from minidl.support.errors import TraceError

# A new value with its location or, for one in the arguments, with its number in `locations_in`.
Write = tuple[Location | int, Any]


def locations_in(containers: Sequence[Any]) -> list[Location]:
    """The locations of the containers among a call's arguments: the items of each, and its attributes."""
    items = [Contents(each, None, "an argument") for each in containers if isinstance(each, Contents.KINDS)]
    attributes = [Attributes(each, None, "an argument") for each in containers if type(each) not in Contents.KINDS]
    return [*items, *attributes]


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


class _Shared(NamedTuple):
    """A container or an array that the result holds in several places, and that a replay makes only once."""

    number: int


def _repeated(result: Any) -> set[int]:
    """The identities of the containers and arrays that occur in a result more than once."""
    mutable = [leaf for leaf in tree.leaves_of(result) if isinstance(leaf, set | bytearray | np.ndarray)]
    counts = Counter(map(id, [*tree.mutable_containers(result), *mutable]))
    return {identity for identity, count in counts.items() if count > 1}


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


def _gradients_among(outputs: Iterable[tuple[int, Tensor]]) -> list[tuple[tuple[Variable, ...], list[int]]]:
    """For each backward pass that gave some of the outputs, return its Variables and those outputs' numbers."""
    passes: dict[int, tuple[tuple[Variable, ...], list[int]]] = {}
    for number, tensor in outputs:
        if (origin := tensor._origin) is not None:
            passes.setdefault(id(origin), (origin.unchanged(), []))[1].append(number)
    return list(passes.values())


def _add_part(
    value: Any,
    parts: list[tuple[tree.Structure, list[Any]]],
    shared: dict[int, _Shared | None],
    is_from_outside: Callable[[Any], bool],
    marked: Callable[[Any], Any],
) -> _Shared:
    """Add a value's structure and marked leaves to `parts`, after those of the `shared` objects that it holds."""

    def is_shared(node: Any) -> bool:
        return node is not value and id(node) in shared and not is_from_outside(node)

    leaves, structure = tree.flatten(value, lambda node: is_from_outside(node) or is_shared(node))
    for leaf in filter(is_shared, leaves):
        shared[id(leaf)] = shared[id(leaf)] or _add_part(leaf, parts, shared, is_from_outside, marked)
    parts.append((structure, [shared[id(leaf)] if is_shared(leaf) else marked(leaf) for leaf in leaves]))
    return _Shared(len(parts) - 1)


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

        def marked(leaf: Any) -> Any:
            if id(leaf) in passed:
                return _Passed(passed[id(leaf)])
            if type(leaf) is Symbol:
                return _Passed(leaf.position)
            if is_traced(leaf):
                number = outputs.setdefault(id(leaf), (len(outputs), leaf))[0]
                return _Float(number, leaf._is_python_number) if id(leaf) in floats else _Computed(number)
            return self._constant(leaf, known)

        writes = [*writes, *trace.printed]
        self._locations = [location for location, _ in writes]
        self._called_layers = list(trace.outermost_layers.values())
        self.repeatable = True  # Whether it holds no object that every call of the function would make anew.
        # A float that is kept in another location stays a tensor, or each of its values would need a trace of its own.
        handed_back = [result, *(value for location, value in writes if isinstance(location, int))]
        floats = {id(leaf) for leaf in tree.leaves_of(handed_back) if is_scalar(leaf)}
        outputs: dict[int, tuple[int, Tensor]] = {}  # Each traced tensor by its identity, with its number.

        whole = (result, *(value for _, value in writes)) if writes else result
        in_parts = unpacked(whole, known, {})
        self._was_unpacked = in_parts is not whole
        self._parts: list[tuple[tree.Structure, list[Any]]] = []  # What is shared comes first, and the whole last.
        _add_part(in_parts, self._parts, dict.fromkeys(_repeated(in_parts)), is_from_outside, marked)
        marks = [mark for _, part in self._parts for mark in part]
        trace.graph.outputs += [trace.value_of(tensor) for _, tensor in outputs.values()]
        self._gradients = _gradients_among(outputs.values())
        self._is_one_output = bool(outputs) and not floats and self._parts[-1][0].is_leaf()
        returns_container = any(type(leaf) is _Passed and leaf.position >= leaf_count for leaf in marks)
        self._needs_containers = returns_container or any(isinstance(location, int) for location in self._locations)

    def _constant(self, leaf: Any, known: Container[int]) -> Any:
        """Return what stands for a leaf that is not traced, and so is alike at every call."""
        if type(leaf) in PLAIN or id(leaf) in known or isinstance(leaf, Tensor):
            return leaf
        if _hides_traced_tensor(leaf, known):
            raise TraceError(
                f"a compiled function returns or keeps a {type(leaf).__name__} that holds tensors, which a replay "
                "cannot make again. Put them in a dataclass, a tuple or a dict."
            )
        if isinstance(leaf, set | bytearray) or (isinstance(leaf, np.ndarray) and id(leaf.base) not in known):
            return _Fresh(leaf)
        if is_users(type(leaf).__module__) and not isinstance(leaf, enum.Enum):
            self.repeatable = False
        return leaf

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
        made, argument_locations = list[Any](), []
        if self._needs_containers:
            containers = tree.mutable_containers(arguments)
            given, argument_locations = [*given, *containers], locations_in(containers)
        for structure, marks in self._parts:
            leaves = []
            for leaf in marks:
                kind = type(leaf)
                if kind is _Computed:
                    leaf = outputs[leaf.number]
                elif kind is _Float:
                    leaf = outputs[leaf.number].item() if leaf.is_pythons else outputs[leaf.number].numpy()[()]
                elif kind is _Passed:
                    leaf = given[leaf.position]
                elif kind is _Fresh:
                    leaf = leaf.value.copy()
                elif kind is _Shared:
                    leaf = made[leaf.number]
                leaves.append(leaf)
            made.append(structure.unflatten(leaves))
        whole = repacked(made[-1], {}) if self._was_unpacked else made[-1]
        if not self._locations:
            return whole
        for location, value in zip(self._locations, whole[1:], strict=True):
            (argument_locations[location] if isinstance(location, int) else location).write(value)
        return whole[0]
